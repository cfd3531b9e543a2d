//! Lets a parser reserve what its input turns out to need.
//!
//! The size of a request says little of that: it may be compressed, and a parsed number takes fifty
//! times the room of its text. So a thread names the reservation that it is working for, and code at
//! any depth below adds to it. A thread that names none, as in the command line, has no limit.

use std::cell::RefCell;

use super::Reservation;

thread_local! {
    static CURRENT: RefCell<Option<Reservation>> = const { RefCell::new(None) };
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the document has so many values that it takes {} MiB to parse, which is over a quarter of the \
     server's --memory; divide it, or raise that",
    .0.div_ceil(1 << 20)
)]
pub struct TooLarge(usize);

impl Reservation {
    /// Runs `work`, whose calls of [`charge`] grow this reservation. The thread must be free to block.
    pub fn charging<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(Some(self.clone()));
        let outcome = work();
        CURRENT.set(outer);
        outcome
    }
}

/// Blocks until the thread may hold `bytes` beyond what its reservation began with. Charges do not
/// add up: the largest counts.
pub fn charge(bytes: usize) {
    if let Some(reservation) = CURRENT.with_borrow(Clone::clone) {
        // Within a task, tokio would soon ask this to yield, which a blocked thread never does.
        let grow = tokio::task::unconstrained(reservation.grow_to(reservation.base_bytes + bytes));
        futures::executor::block_on(grow);
    }
}

/// The same for a value that is about to be parsed, unless it is more than the node can ever hold.
pub fn charge_value(bytes: usize) -> Result<(), TooLarge> {
    let most = CURRENT.with_borrow(|current| current.as_ref().map(Reservation::max_value_bytes));
    if most.is_some_and(|most| bytes > most) {
        return Err(TooLarge(bytes));
    }
    charge(bytes);
    Ok(())
}
