//! What an edit does about hours of which only summaries remain.
//!
//! An ordinary `$group` finds the buckets that its filter matches there. Summaries can answer that
//! only if each bucket matches whole or not at all, which is also when a delete can be exact. So
//! such a delete takes those buckets, and any other edit that may reach one is refused.

use bson::{Bson, Document, bson, doc};
use sonde_cluster::{Collection, data};
use sonde_model::{Expiry, MILLI_NANOS, MIN_TIME, ReadingsSpec, TimeRange, key};

use super::illegal;
use super::run::Run;
use super::statement::Statement;
use crate::error::{Error, Result, code};
use crate::job::Deletion;
use crate::plan::{self, OnExpired, Query};
use crate::run::Cursor;
use crate::value::date;
use crate::write::{BATCH_BYTES, Key, read_batch};

impl Run<'_> {
    /// Deletes what the filter matches of the hours that have expired since the watermarks were
    /// `earlier`, or refuses the edit with nothing changed. Returns the present watermarks.
    pub(super) async fn edit_expired(
        &mut self,
        collection: &Collection,
        earlier: Expiry,
    ) -> Result<Expiry> {
        let context = self.context;
        let latest = context.router.catalog().collection(&collection.name).cloned();
        let expiry = latest.map_or(Expiry::NONE, |it| it.retention().expiry);
        let Some(spec) = collection.spec.as_ref().filter(|_| expiry != earlier) else {
            return Ok(expiry);
        };
        let Statement { edit, filter, variables, .. } = &*self.statement;
        let is_delete = edit.multi && edit.update.is_none();
        let refuse = |error: Error| match error.code() {
            code::EXPIRED => refusal(expiry, spec),
            _ => error,
        };
        let first = expiry.summaries.max(earlier.raw).start().max(MIN_TIME);
        let summarised = TimeRange { first, last: expiry.raw.start().saturating_sub(1) };
        let (mut buckets, mut batch) = (None, None);
        if !plan::times(filter, &spec.time_field, summarised).is_empty() {
            let key = if is_delete { bucket_key(spec).into() } else { Bson::Null };
            let within = doc! { "$gte": date(first), "$lt": date(expiry.raw.start()) };
            let stages = vec![
                bson!({ "$match": { "$and": [{ &spec.time_field: within }, edit.filter.clone()] } }),
                bson!({ "$group": { "_id": key, "readings": { "$sum": 1_i64 } } }),
            ];
            let target = context.target(collection.name.clone());
            let query =
                Query { on_expired: OnExpired::Delete, ..Query::new(stages, variables.clone()) };
            let cursor = buckets.insert(Cursor::open(target, query).await.map_err(refuse)?);
            // A group gives its first row only once every shard has read all of its part.
            batch = read_batch(cursor, BATCH_BYTES).await.map_err(refuse)?;
        }
        if !is_delete && batch.is_some() {
            return Err(refusal(expiry, spec));
        } else if edit.update.is_some() {
            return Ok(expiry);
        }

        let time = plan::times(filter, &spec.time_field, TimeRange::ALL);
        let (filter, is_multi) = (&edit.filter, edit.multi);
        let deletion = Deletion { context, spec, filter, variables, is_multi, time, expiry };
        deletion.delete_job_rows(batch.is_some(), edit.is_dry_run).await?;
        while let (Some(rows), Some(cursor)) = (batch, &mut buckets) {
            let found = rows.iter().map(|row| read_bucket(row, spec));
            let found: Option<(Vec<Key>, Vec<u64>)> = found.collect();
            let (keys, counts) =
                found.ok_or_else(|| Error::internal("a bucket's row is malformed"))?;
            if !edit.is_dry_run {
                data::delete_buckets(&context.router, collection, keys).await?;
            }
            self.edited.add_modified(counts.iter().sum());
            batch = read_batch(cursor, BATCH_BYTES).await?;
        }
        Ok(expiry)
    }
}

/// A group's key for each device and bucket. The buckets of one device's hour are neighbours.
fn bucket_key(spec: &ReadingsSpec) -> Document {
    let start = |unit: &str, size: i32| {
        let time = format!("${}", spec.time_field);
        doc! { "$dateTrunc": { "date": time, "unit": unit, "binSize": size } }
    };
    let mut key = doc! { "hour": start("hour", 1) };
    for (at, field) in spec.device_fields.iter().enumerate() {
        key.insert(format!("device{at}"), format!("${field}"));
    }
    key.insert("bucket", start("minute", 5));
    key
}

/// The device and start of a group by [`bucket_key`], and how many readings it has.
fn read_bucket(row: &Document, spec: &ReadingsSpec) -> Option<(Key, u64)> {
    let (id, mut tuple) = (row.get_document("_id").ok()?, Vec::new());
    // With no device field, the one device is null.
    for at in 0..spec.device_fields.len().max(1) {
        key::append(id.get(format!("device{at}")).unwrap_or(&Bson::Null), &mut tuple);
    }
    let start = id.get_datetime("bucket").ok()?.timestamp_millis() * MILLI_NANOS;
    let readings = row.get_i64("readings").ok()?.unsigned_abs();
    Some(((spec.shard_key.device_key(&tuple), start), readings))
}

fn refusal(expiry: Expiry, spec: &ReadingsSpec) -> Error {
    let start = date(expiry.raw.start()).try_to_rfc3339_string().unwrap_or_default();
    illegal(format!(
        "the filter reaches readings that have expired (--keep-raw), and their summaries can only be \
         deleted, all matches at once, by device or by whole 5-minute buckets; to change the rest, \
         add {:?}: {{\"$gte\": {{\"$date\": \"{start}\"}}}} to the filter",
        spec.time_field
    ))
}
