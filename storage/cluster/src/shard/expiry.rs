//! A shard's watermarks. They advance through its log, so every member refuses the same writes.
//!
//! Summaries cannot be merged with readings, so a device-hour must be whole before it expires. A
//! shard therefore holds its watermarks still while a range arrives, and the donor sends as
//! remnants all the hours that either of the two has expired.

use sonde_model::{Batch, CollectionId, Expiry};

use super::Shard;
use super::state::Held;
use crate::error::Error;
use crate::raft::Reply;

impl Held {
    /// Refuses a batch that was decoded by older watermarks, and has readings below these.
    pub fn check_unexpired(&self, batch: &Batch) -> Reply {
        if self.expiry == Expiry::NONE || !batch.time.iter().any(|&it| self.expiry.refuses(it)) {
            return Ok(());
        }
        let message = format!(
            "some of the readings are before {}, and have expired (--keep-raw); send them again \
             to store the others, or leave those out",
            self.expiry.raw
        );
        Err(Error::Conflict(message).into())
    }
}

impl Shard {
    /// Each collection's watermarks, unless a range of it is arriving.
    pub fn expiries(&self) -> Vec<(CollectionId, Expiry)> {
        let state = self.state.read();
        let settled = state.held.iter().filter(|held| held.incoming.is_none());
        settled.map(|held| (held.holding.collection, held.expiry)).collect()
    }

    pub(super) fn expire(&self, collection: CollectionId, expiry: Expiry) -> Reply {
        let mut state = self.state.write();
        let held = state.get_mut(collection)?;
        if held.incoming.is_none() {
            self.advance_expiry(held, expiry);
        }
        Ok(())
    }

    pub(super) fn advance_expiry(&self, held: &mut Held, expiry: Expiry) {
        if !held.expiry.has_reached(expiry) {
            held.expiry = held.expiry.join(expiry);
            held.changes.forget_before(held.expiry.summaries);
            self.replica.expire(held.holding.collection, held.expiry);
        }
    }
}
