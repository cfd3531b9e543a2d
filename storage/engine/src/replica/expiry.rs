//! Deletes the raw readings of old hours, and in time their summaries.
//!
//! A watermark waits in the head, so the flush that stores it has stored every earlier write, and
//! the writer sends nothing below it afterwards. The next compaction merges each such hour into a
//! run of summary segments, in one atomic step. Nothing here hides data: a reader that keeps to the
//! watermarks cannot tell when that happens.
//!
//! Sparse readings are no larger than their summaries, so they stay as they are, in their wide runs.
//! Any other wide run is first split into hours.

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, Expiry, Hour, Period, Width};

use super::compaction::Compaction;
use super::merge::Output;
use super::policy::{self, Effort};
use crate::codec::bytes::{FORMAT, Reader, put_signed};
use crate::directory::{Run, Visibility};
use crate::error::Result;
use crate::store::View;
use crate::store::keys::{self, Table};

/// A wide run is rewritten without its deleted hours once they are this part of its time. Doing so
/// every hour would rewrite a span 768 times.
const DELETED_SHARE: i64 = 8;

pub(super) fn store(id: CollectionId, sequence: u64, expiry: Expiry, commit: &mut WriteBatch) {
    let (key, value) = entry(id, sequence, expiry);
    commit.put(key, value);
}

pub(super) fn entry(id: CollectionId, sequence: u64, expiry: Expiry) -> (Vec<u8>, Vec<u8>) {
    let mut out = vec![FORMAT];
    put_signed(&mut out, expiry.raw.0.into());
    put_signed(&mut out, expiry.summaries.0.into());
    (Table::Expiries.key(id, &sequence.to_be_bytes()), out)
}

fn decode(value: &[u8]) -> Result<Expiry> {
    let mut reader = Reader::tagged(value)?;
    Ok(Expiry { raw: Hour(reader.signed()? as i32), summaries: Hour(reader.signed()? as i32) })
}

/// A collection's latest flushed watermarks.
pub(super) fn stored(view: &View, collection: CollectionId) -> Result<Expiry> {
    let all =
        view.range(Table::Expiries.collection_bounds(collection)).map_all(|_, it| decode(it))?;
    Ok(all.into_iter().fold(Expiry::NONE, Expiry::join))
}

impl Compaction<'_> {
    /// Applies each collection's latest watermarks if they are new, and deletes its older ones.
    pub fn apply_expiries(&self) -> Result<()> {
        let parse =
            |key: &[u8], value: &[u8]| Ok((keys::collection(key)?, key.to_vec(), decode(value)?));
        let all = self.store.view().range(Table::Expiries.bounds()).map_all(parse)?;
        for same in all.chunk_by(|a, b| a.0 == b.0) {
            let Some((&(collection, _, expiry), older)) = same.split_last() else { continue };
            let applied = self.replica.applied_expiries.lock().get(&collection).copied();
            let is_applied = applied == Some(expiry) && older.is_empty();
            if (is_applied && self.effort < Effort::Full) || self.is_damaged(collection) {
                continue;
            }
            self.expire_within(collection, Hour::ALL, expiry, false)?;
            if (self.should_stop)() {
                return Ok(());
            }
            self.reclaim_emptied()?;
            self.store.delete(older.iter().map(|it| it.1.clone()))?;
            self.replica.applied_expiries.lock().insert(collection, expiry);
        }
        Ok(())
    }

    /// Expires the runs within some hours. With `must_narrow`, even sparse runs are split into
    /// hours, since their neighbours have been.
    fn expire_within(
        &self,
        collection: CollectionId,
        (first, last): (Hour, Hour),
        expiry: Expiry,
        must_narrow: bool,
    ) -> Result<()> {
        let due = (first, last.min(Hour(expiry.raw.0.saturating_sub(1))));
        for period in Period::outermost(Run::periods(&self.store.view(), collection, due)?) {
            if (self.should_stop)() {
                break;
            } else if period.first() < expiry.summaries {
                self.delete_before(collection, period, expiry.summaries)?;
            }
            let view = self.store.view().uncached();
            let mut runs = Run::list(&view, collection, period.hours())?;
            runs.retain(|run| !run.is_expired);
            if let Some(wider) = runs.iter().find(|run| !period.contains(run.period)) {
                // A flush has added it since the periods were listed.
                self.expire_within(collection, wider.period.hours(), expiry, must_narrow)?;
                continue;
            } else if runs.is_empty() || (!must_narrow && policy::are_sparse(&runs)) {
                continue;
            } else if period.width() == Width::Hour {
                self.merge(&view, &runs, Output::Expired)?;
                self.emptied.borrow_mut().push((collection, period.hours()));
                continue;
            }
            let mut are_all_split = true;
            for run in runs.iter().filter(|run| run.period == period) {
                are_all_split &= self.split(&view, run)?;
            }
            if are_all_split {
                self.expire_within(collection, period.hours(), expiry, true)?;
            }
        }
        Ok(())
    }

    /// Deletes what a period's runs have before an hour, but for a small part of a wide run.
    fn delete_before(
        &self,
        collection: CollectionId,
        period: Period,
        first_kept: Hour,
    ) -> Result<()> {
        let view = self.store.view().uncached();
        for run in Run::list(&view, collection, period.hours())? {
            let time = run.time();
            let deleted = first_kept.start().saturating_sub(time.first);
            let is_worth =
                self.effort == Effort::Full || deleted > (time.last - time.first) / DELETED_SHARE;
            if deleted > 0 && is_worth {
                let kept =
                    Visibility::new((first_kept, run.period.last()), None, std::iter::empty());
                self.retain(&view, &run, &kept)?;
                self.emptied.borrow_mut().push((collection, run.period.hours()));
            }
        }
        // Counts leave out the deleted hours, whether or not they are gone yet.
        self.replica.heads.write().changes(collection).periods.insert(period);
        Ok(())
    }
}
