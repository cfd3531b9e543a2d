//! Has DataFusion's operators take their memory from what the node's queries share.

use std::fmt;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryPool, MemoryReservation};
use parking_lot::Mutex;
use sonde_query::{Budget, Reservation};

/// One statement's. It holds one reservation, for the bytes beside it.
#[derive(Debug)]
pub struct Pool(Mutex<(Reservation, usize)>);

impl Pool {
    pub fn new(budget: &Budget) -> Self {
        Self(Mutex::new((budget.reserve("the statement"), 0)))
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "queries"
    }

    fn grow(&self, _: &MemoryReservation, more: usize) {
        let (reservation, bytes) = &mut *self.0.lock();
        *bytes += more;
        // The memory is in use already, so it is counted whether or not it fits.
        reservation.try_grow_to(*bytes);
    }

    fn shrink(&self, _: &MemoryReservation, less: usize) {
        let (reservation, bytes) = &mut *self.0.lock();
        *bytes = bytes.saturating_sub(less);
        reservation.shrink_to(*bytes);
    }

    fn try_grow(&self, consumer: &MemoryReservation, more: usize) -> Result<()> {
        let (reservation, bytes) = &mut *self.0.lock();
        let fits = match consumer.consumer().can_spill() {
            true => reservation.try_grow_to(*bytes + more),
            false => reservation.grow_to(*bytes + more).is_ok(),
        };
        if !fits {
            reservation.shrink_to(*bytes);
            return Err(DataFusionError::ResourcesExhausted(consumer.consumer().name().into()));
        }
        *bytes += more;
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.0.lock().1
    }
}
