//! Deletes the raw readings of old hours, and in time their summaries.
//!
//! A watermark waits in the head, so the flush that stores it has stored every earlier write, and
//! the writer sends nothing below it afterwards. The next compaction merges each such hour into a
//! run of remnants, in one atomic step that also stores the summaries which were computed on read.
//! Nothing here hides data: a reader that keeps to the watermarks cannot tell when that happens.

use std::collections::BTreeSet;

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, Expiry, Hour};

use crate::codec::bytes::{FORMAT, Reader, put_signed};
use crate::directory::Run;
use crate::error::Result;
use crate::keys::{self, RunKey, Space};
use crate::replica::Replica;
use crate::segment::Remnant;

pub(crate) fn store(collection: CollectionId, age: u64, expiry: Expiry, commit: &mut WriteBatch) {
    let mut out = vec![FORMAT];
    put_signed(&mut out, expiry.raw.0.into());
    put_signed(&mut out, expiry.summaries.0.into());
    commit.put(Space::Expiries.key(collection, &age.to_be_bytes()), out);
}

fn decode(value: &[u8]) -> Result<Expiry> {
    let mut reader = Reader::tagged(value)?;
    Ok(Expiry { raw: Hour(reader.signed()? as i32), summaries: Hour(reader.signed()? as i32) })
}

impl Replica {
    /// No reading before `expiry.raw` may be written or read from now on.
    pub fn expire(&self, collection: CollectionId, expiry: Expiry) {
        let active = &mut self.heads.write().active;
        active.expiries.insert(collection, expiry);
        active.is_urgent = true;
    }

    /// Adds another replica's remnants. Their device-hours must have nothing else here, ever.
    pub fn write_remnants(&self, collection: CollectionId, remnants: Vec<Remnant>) {
        self.heads.write().active.add_remnants(collection, remnants);
    }

    /// Applies the stored watermarks, and then deletes them.
    pub(crate) fn apply_expiries(&self, should_stop: &dyn Fn() -> bool) -> Result<()> {
        let parse = |key: &[u8], value: &[u8]| Ok((key.to_vec(), decode(value)?));
        let due = self.store.view().range(Space::Expiries.bounds()).map_all(parse)?;
        // Newest first, which leaves the older ones nothing to do.
        for (key, expiry) in due.into_iter().rev() {
            let collection = keys::collection(&key)?;
            let before = keys::hours(collection, Hour(i32::MIN), expiry.raw);
            let hour_of = |key: &[u8], _: &[u8]| Ok(RunKey::decode(key)?.hour);
            let hours = BTreeSet::from_iter(self.store.view().range(before).map_all(hour_of)?);
            let mut changed = Vec::new();
            for &hour in hours.range(..expiry.raw) {
                if self.expire_hour(collection, hour, expiry, should_stop)? {
                    changed.push(hour);
                }
                if should_stop() {
                    return Ok(());
                }
            }
            // RocksDB would seldom get to these files by itself, since nothing new lands on them.
            for hours in changed.chunk_by(|a, b| (*a < expiry.summaries) == (*b < expiry.summaries))
            {
                let (first, last) = (hours[0], hours[hours.len() - 1]);
                for space in Space::SEGMENT {
                    self.store.reclaim_range(space.hour_bounds(collection, first, last))?;
                }
            }
            let mut done = WriteBatch::default();
            done.delete(key);
            self.store.write(done)?;
        }
        Ok(())
    }

    /// Returns whether it changed anything.
    fn expire_hour(
        &self,
        collection: CollectionId,
        hour: Hour,
        expiry: Expiry,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<bool> {
        let view = self.store.view();
        let mut runs = Run::list(&view, collection, hour, hour)?;
        if hour >= expiry.summaries {
            runs.retain(|run| !run.is_remnant);
            return self.merge(&view, &runs, true, should_stop);
        }
        let mut commit = WriteBatch::default();
        runs.iter().for_each(|run| run.delete(&mut commit));
        runs.last().map_or(Ok(false), |newest| self.replace_runs(newest, commit))
    }
}
