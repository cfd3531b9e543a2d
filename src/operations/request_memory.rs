//! The memory that a request holds from its first byte until it is answered, in any protocol.

use std::time::Duration;

use sonde_cluster::clock::Instant;
use sonde_cluster::memory::Reservation;
use tokio::time::timeout;

use super::{Context, blocking_within};
use crate::error::{Kind, Result};

/// A request this small never waits to be read, so that a heartbeat is answered under any load. It
/// is also parsed in less time than it takes to hand it to another thread and back.
pub const SMALL_REQUEST_BYTES: usize = 32 << 10;
/// How long a request may pause as it arrives.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);
/// A request that is still arriving after this long is refused if others are starved of its memory.
const SLOW_TRANSFER: Duration = Duration::from_secs(10);

/// The memory reserved for a request, and since when. A small request has none.
#[derive(Clone, Default)]
pub struct RequestMemory(Option<(Reservation, Instant)>);

impl RequestMemory {
    /// Makes room for a request that is now known to have so many bytes. Call it before reading
    /// them.
    pub async fn reserve(&mut self, cx: &Context, bytes: usize) -> Result<()> {
        let pool = &cx.memory().requests;
        match &self.0 {
            Some((reservation, _)) => pool.queue().wait(reservation.grow_to(bytes)).await?,
            None if bytes <= SMALL_REQUEST_BYTES => {}
            None => self.0 = Some((pool.reserve(bytes).await?, Instant::now())),
        }
        Ok(())
    }

    /// Waits for the next piece of the request.
    pub async fn read_piece<T>(&self, cx: &Context, read: impl Future<Output = T>) -> Result<T> {
        let mut read = std::pin::pin!(read);
        let queue = cx.memory().requests.queue();
        for _ in 0..TRANSFER_TIMEOUT.as_secs() {
            let is_slow = self.0.as_ref().is_some_and(|(_, start)| start.elapsed() > SLOW_TRANSFER);
            if is_slow && queue.is_starved() {
                return Err(queue.refuse().into());
            } else if let Ok(piece) = timeout(Duration::from_secs(1), &mut read).await {
                return Ok(piece);
            }
        }
        Err(Kind::Invalid.error("the request stopped arriving; send it again"))
    }

    /// Runs a parser of the request, and reserves what its values take too.
    pub async fn parse<T: Send + 'static>(
        &self,
        parser: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        match &self.0 {
            Some((reservation, _)) => blocking_within(reservation, parser).await,
            None => Ok(parser()),
        }
    }
}
