//! The memory that a request holds from its first byte until it is answered, in any protocol.

use std::time::Duration;

use sonde_cluster::memory::Reservation;

use super::{Operations, Result, blocking};

/// A request this small never waits to be read, so that a heartbeat is answered under any load. It
/// is also parsed in less time than it takes to hand it to another thread and back.
pub const SMALL_REQUEST_BYTES: usize = 32 << 10;
/// How long a large request may take to arrive, since others may be waiting for its memory.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);

/// A small request has no reservation.
#[derive(Clone, Default)]
pub struct Received(Option<Reservation>);

impl Received {
    /// Makes room for a request that is now known to have so many bytes. Call it before reading them.
    pub async fn cover(&mut self, operations: &Operations, bytes: usize) -> Result<()> {
        match &self.0 {
            Some(reservation) => reservation.grow_to(bytes).await,
            None if bytes <= SMALL_REQUEST_BYTES => {}
            None => self.0 = Some(operations.memory().requests.reserve(bytes).await?),
        }
        Ok(())
    }

    /// Runs a parser of the request, and reserves what its values take too.
    pub async fn parse<T: Send + 'static>(
        &self,
        parser: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        match self.0.clone() {
            Some(reservation) => blocking(move || reservation.charging(parser)).await,
            None => Ok(parser()),
        }
    }
}
