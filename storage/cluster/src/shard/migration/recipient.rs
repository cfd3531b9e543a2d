//! The shard that a range is arriving at. It repeats what the donor has checked and applied.

use sonde_engine::SummarySegment;
use sonde_model::{CollectionId, KeyRange};

use super::superseded;
use crate::shard::changes::Changes;
use crate::shard::command::Step;
use crate::shard::corrections::{Buckets, Corrections};
use crate::shard::documents::Documents;
use crate::shard::readings::{Readings, decode_batch};
use crate::shard::state::{Attempt, Incoming};
use crate::shard::{Applied, Shard, refuse};

pub(super) struct Recipient<'a> {
    pub shard: &'a Shard,
    pub collection: CollectionId,
    pub attempt: Attempt,
}

impl Recipient<'_> {
    /// Applies a step that carries no data.
    pub fn advance(&self, index: u64, step: Step) -> Applied {
        let Self { shard: Shard { replica, .. }, attempt, .. } = *self;
        let mut state = self.shard.collection_mut(self.collection)?;
        let is_sealed = state.incoming.as_ref().map(|incoming| incoming.is_sealed);
        let is_arriving = state.received.migration == attempt.migration && is_sealed.is_some();
        match step {
            Step::Receive { range }
                if state.received < attempt
                    && !state.ownership.ranges.iter().any(|own| own.overlaps(&range)) =>
            {
                let incoming = Incoming { range, changes: Changes::default(), is_sealed: false };
                if let Some(abandoned) = state.incoming.replace(incoming) {
                    state.delete_range(replica, abandoned.range);
                }
                state.received = attempt;
            }
            Step::Seal { metadata } if is_arriving && state.received == attempt => {
                state.incoming.iter_mut().for_each(|incoming| incoming.is_sealed = true);
                state.absorb(replica, metadata);
            }
            Step::Own if state.received == attempt && is_sealed == Some(true) => {
                if let Some(Incoming { range, changes, .. }) = state.incoming.take() {
                    let ranges = state.ownership.ranges.drain(..).chain([range]).collect();
                    state.ownership.ranges = KeyRange::union(ranges);
                    // Jobs run these windows again, in case the donor's last changes escaped them.
                    state.changes.absorb(&changes, index);
                    state.removed_at = index;
                    if state.ownership.shard_key.is_none() {
                        state.documents_changed_at = index;
                    }
                    replica.request_flush();
                }
            }
            Step::Discard if is_arriving => {
                if let Some(abandoned) = state.incoming.take() {
                    state.delete_range(replica, abandoned.range);
                }
            }
            Step::Own | Step::Discard if !is_arriving && state.received >= attempt => {}
            _ => return superseded(),
        }
        Ok(())
    }

    pub fn copy(&self, cleared: Option<KeyRange>, is_snapshot: bool, payload: &[u8]) -> Applied {
        let Self { shard, collection, .. } = *self;
        self.check_writable(|_| ())?;
        if shard.shard_key(collection).is_none() {
            if let Some(ids) = cleared {
                shard.collection_mut(collection)?.point_at(&shard.replica, ids, None);
            }
            return Ok(Documents { shard, collection }.store(payload)?);
        }
        let batch = decode_batch(payload)?;
        // A later write may repeat a reading, which summaries could not tell. A snapshot has each once.
        if !is_snapshot {
            shard.collection(collection)?.check_unexpired(&batch)?;
        }
        self.check_writable(|changes| changes.record(&batch, 0))?.store(&batch)
    }

    pub fn copy_summaries(&self, payload: &[u8]) -> Applied {
        let summaries =
            SummarySegment::decode_all(payload).or_else(|error| refuse(error.into()))?;
        self.check_writable(|changes| {
            summaries.iter().for_each(|it| changes.record_hour(it.hour(), 0))
        })?;
        self.shard.collection_mut(self.collection)?.fields.mark_incomplete();
        self.shard.replica.write_summary_segments(self.collection, summaries);
        Ok(())
    }

    pub fn correct(&self, payload: &[u8]) -> Applied {
        let corrections = Corrections::decode(payload)?;
        self.shard.collection(self.collection)?.check_unexpired(&corrections.expected)?;
        self.check_writable(|changes| changes.record(&corrections.expected, 0))?
            .rewrite(&corrections, false)
    }

    pub fn delete_buckets(&self, buckets: &[Buckets]) -> Applied {
        let record = |changes: &mut Changes| {
            buckets.iter().for_each(|it| changes.record_hour(it.of.hour, 0))
        };
        self.check_writable(record)?.rewrite_without(buckets)
    }

    /// Refuses data unless this attempt is still copying, and has `record` note which times it has.
    fn check_writable(&self, record: impl FnOnce(&mut Changes)) -> Applied<Readings<'_>> {
        let mut state = self.shard.collection_mut(self.collection)?;
        let is_current = state.received == self.attempt;
        match state.incoming.as_mut().filter(|incoming| is_current && !incoming.is_sealed) {
            Some(incoming) => record(&mut incoming.changes),
            None => return superseded(),
        }
        Ok(Readings { shard: self.shard, collection: self.collection })
    }
}
