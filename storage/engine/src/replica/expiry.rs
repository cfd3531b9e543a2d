//! Deletes the raw readings of old hours, and in time their summaries.
//!
//! A watermark waits in the head, so the flush that stores it has stored every earlier write, and
//! the writer sends nothing below it afterwards. The next compaction merges each such hour into a
//! run of summary segments, in one atomic step. Nothing here hides data: a reader that keeps to the
//! watermarks cannot tell when that happens.

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, Expiry, Hour};

use super::compaction::Compaction;
use crate::codec::bytes::{FORMAT, Reader, put_signed};
use crate::directory::Run;
use crate::error::Result;
use crate::store::keys::{self, Table};

pub(super) fn store(id: CollectionId, sequence: u64, expiry: Expiry, commit: &mut WriteBatch) {
    let mut out = vec![FORMAT];
    put_signed(&mut out, expiry.raw.0.into());
    put_signed(&mut out, expiry.summaries.0.into());
    commit.put(Table::Expiries.key(id, &sequence.to_be_bytes()), out);
}

fn decode(value: &[u8]) -> Result<Expiry> {
    let mut reader = Reader::tagged(value)?;
    Ok(Expiry { raw: Hour(reader.signed()? as i32), summaries: Hour(reader.signed()? as i32) })
}

impl Compaction<'_> {
    /// Applies the stored watermarks, and then deletes them.
    pub fn apply_expiries(&self) -> Result<()> {
        let parse = |key: &[u8], value: &[u8]| Ok((key.to_vec(), decode(value)?));
        let due = self.store.view().range(Table::Expiries.bounds()).map_all(parse)?;
        // Newest first, which leaves the older ones nothing to do.
        for (key, expiry) in due.into_iter().rev() {
            let collection = keys::collection(&key)?;
            let hours = self.hours_to_expire(collection, expiry)?;
            for &hour in &hours {
                self.expire_hour(collection, hour, expiry)?;
                if (self.should_stop)() {
                    return Ok(());
                }
            }
            for same in hours.chunk_by(|a, b| (*a < expiry.summaries) == (*b < expiry.summaries)) {
                self.reclaim_hours(collection, (same[0], same[same.len() - 1]))?;
            }
            self.store.delete([key])?;
        }
        Ok(())
    }

    /// The hours that still have something which `expiry` deletes, ascending.
    fn hours_to_expire(&self, collection: CollectionId, expiry: Expiry) -> Result<Vec<Hour>> {
        let hour_if_due = |key: &[u8], value: &[u8]| {
            let run = Run::decode(key, value)?;
            let first_kept = if run.is_expired { expiry.summaries } else { expiry.raw };
            Ok(Some(run.key.hour).filter(|&hour| hour < first_kept))
        };
        let old = Table::Directory.hour_bounds(collection, (Hour::ALL.0, expiry.raw));
        let hours = self.store.view().range(old).map_all(hour_if_due)?;
        let mut hours = Vec::from_iter(hours.into_iter().flatten());
        hours.dedup();
        Ok(hours)
    }

    fn expire_hour(&self, collection: CollectionId, hour: Hour, expiry: Expiry) -> Result<()> {
        let view = self.store.view();
        let mut runs = Run::list(&view, collection, (hour, hour))?;
        if hour >= expiry.summaries {
            runs.retain(|run| !run.is_expired);
            self.merge(&view, &runs, true)?;
        } else if let Some(newest) = runs.last() {
            let mut commit = WriteBatch::default();
            runs.iter().for_each(|run| run.delete(&mut commit));
            self.commit(newest, commit)?;
        }
        Ok(())
    }
}
