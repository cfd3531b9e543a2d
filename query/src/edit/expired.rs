//! What an edit does about hours of which only summaries remain.
//!
//! An ordinary `$group` finds the buckets that its filter matches there. Summaries can answer that
//! only if each bucket matches whole or not at all, which is also when a delete can be exact. So
//! such a delete takes those buckets, and any other edit that may reach one is refused.

use bson::{Bson, Document, bson, doc};
use sonde_cluster::data;
use sonde_cluster::{Collection, Identity, Swap};
use sonde_model::{Expiry, MILLI_NANOS, MIN_TIME, ReadingsSpec, TimeRange, key};

use super::illegal;
use super::run::{Run, next_batch};
use crate::Job;
use crate::error::{Error, Result, code};
use crate::job::{affected_rows, is_by_device_and_time, trial_run};
use crate::plan::{self, OnExpired, Work};
use crate::run::Cursor;
use crate::value::date;

impl Run {
    /// The collection's watermarks, as the cached catalog has them.
    fn expiry(&self) -> Expiry {
        let catalog = self.context.router.catalog();
        let collection = catalog.collection(&self.context.collection);
        collection.map_or(Expiry::NONE, |it| it.retention().expiry)
    }

    /// Deletes what the filter matches of the hours that have expired since the watermarks were
    /// `earlier`, or refuses the edit with nothing changed. Returns the present watermarks.
    pub(super) async fn edit_expired(
        &mut self,
        collection: &Collection,
        spec: &ReadingsSpec,
        earlier: Expiry,
    ) -> Result<Expiry> {
        let (expiry, rewrite) = (self.expiry(), self.rewrite.clone());
        if expiry == earlier {
            return Ok(expiry);
        }
        let edit = &rewrite.edit;
        let is_delete = edit.multi && edit.update.is_none();
        let refuse = |error: Error| match error.code() {
            code::EXPIRED => refusal(expiry, spec),
            _ => error,
        };
        let first = expiry.summaries.max(earlier.raw).start().max(MIN_TIME);
        let summarised = TimeRange { first, last: expiry.raw.start().saturating_sub(1) };
        let (mut buckets, mut batch) = (None, None);
        if !plan::times(&rewrite.filter, &spec.time_field, summarised).is_empty() {
            let key = if is_delete { bucket_key(spec).into() } else { Bson::Null };
            let within = doc! { "$gte": date(first), "$lt": date(expiry.raw.start()) };
            let stages = vec![
                bson!({ "$match": { "$and": [{ &spec.time_field: within }, edit.filter.clone()] } }),
                bson!({ "$group": { "_id": key, "readings": { "$sum": 1_i64 } } }),
            ];
            let context = self.context.target_with(collection.name.clone(), OnExpired::Delete);
            let work = Work::Pipeline(stages, rewrite.variables.clone());
            let cursor = buckets.insert(Cursor::open(context, work).await.map_err(refuse)?);
            // A group gives its first row only once every shard has read all of its part.
            batch = next_batch(cursor).await.map_err(refuse)?;
        }
        if !is_delete {
            return if batch.is_some() { Err(refusal(expiry, spec)) } else { Ok(expiry) };
        }

        self.delete_job_rows(collection, spec, expiry, batch.is_some()).await?;
        while let (Some(rows), Some(cursor)) = (batch, &mut buckets) {
            let (mut found, mut readings) = (Vec::new(), 0);
            for row in &rows {
                let malformed = || Error::internal("a bucket's row is malformed");
                let (bucket, count) = read_bucket(row, spec).ok_or_else(malformed)?;
                found.push(bucket);
                readings += count;
            }
            if !edit.is_dry_run {
                data::delete_buckets(&self.context.router, collection, found).await?;
            }
            self.edited.matched += readings;
            self.edited.modified += readings;
            batch = next_batch(cursor).await?;
        }
        Ok(expiry)
    }

    /// Deletes from the output of each of the collection's jobs the rows that will have no readings,
    /// in the windows that it can no longer rerun. It first refuses the delete if any other row of
    /// those would go on counting a deleted reading.
    async fn delete_job_rows(
        &self,
        collection: &Collection,
        spec: &ReadingsSpec,
        expiry: Expiry,
        has_buckets: bool,
    ) -> Result<()> {
        let (router, rewrite) = (&self.context.router, &self.rewrite);
        let time = plan::times(&rewrite.filter, &spec.time_field, TimeRange::ALL);
        let filter = &rewrite.edit.filter;
        if time.is_empty() || !has_buckets && !is_by_device_and_time(spec, filter) {
            return Ok(());
        }
        // Rows outlast even the summaries, and then nothing says which devices they count.
        let doubtful = if has_buckets { expiry.raw } else { expiry.summaries };
        let before = |nanos: i64, rows: Document| bson!({ "$match": { "$and": [rows, { "_id.window": { "$lt": date(nanos) } }] } });
        let catalog = router.refresh().await;
        let mut deletes = Vec::new();
        for job in catalog.records::<Job>().filter(|job| job.from == collection.name) {
            let rows = affected_rows(job, spec, filter, time)?;
            self.check_rerun(job, spec, before(doubtful.start(), rows.shared)).await?;
            deletes.extend(rows.own.map(|own| (job, before(expiry.raw.start(), own))));
        }
        for (job, stage) in deletes.into_iter().filter(|_| !rewrite.edit.is_dry_run) {
            let output = catalog.existing(&job.into)?;
            let work = Work::Pipeline(vec![stage], rewrite.variables.clone());
            let mut rows = Cursor::open(self.context.target(job.into.clone()), work).await?;
            while let Some(batch) = next_batch(&mut rows).await? {
                let swaps = batch.iter().map(Swap::delete).collect::<Result<Vec<_>, _>>()?;
                data::swap_documents(router, output, &swaps, false).await?;
            }
        }
        Ok(())
    }

    /// Refuses the delete unless the job can rerun the windows of the rows that pass a `$match`.
    async fn check_rerun(&self, job: &Job, spec: &ReadingsSpec, rows: Bson) -> Result<()> {
        let span = bson!({ "$group": {
            "_id": null, "first": { "$min": "$_id.window" }, "last": { "$max": "$_id.window" },
        } });
        let work = Work::Pipeline(vec![rows, span], self.rewrite.variables.clone());
        let mut cursor = Cursor::open(self.context.target(job.into.clone()), work).await?;
        let span = next_batch(&mut cursor).await?.into_iter().flatten().next().unwrap_or_default();
        let (Ok(&first), Ok(&last)) = (span.get_datetime("first"), span.get_datetime("last"))
        else {
            return Ok(());
        };
        let (work, end) = trial_run(job, spec, first, last)?;
        let context = self.context.target_with(job.from.clone(), OnExpired::Job);
        let trial = async {
            let mut cursor = Cursor::open(context, work).await?;
            while next_batch(&mut cursor).await?.is_some() {}
            Ok(())
        };
        trial.await.map_err(|error: Error| match error.code() {
            code::EXPIRED => illegal(format!(
                "the job {0:?} has rows in {1} that may count these readings beside others, and \
                 cannot compute them again, since their raw readings have expired. Run `sonde job \
                 drop {0}`, repeat this delete, delete or correct those rows, and create the job \
                 again; or to spare them, add {2:?}: {{\"$gte\": {{\"$date\": \"{3}\"}}}} to the filter",
                job.name,
                job.into,
                spec.time_field,
                end.try_to_rfc3339_string().unwrap_or_default()
            )),
            _ => error,
        })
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
fn read_bucket(row: &Document, spec: &ReadingsSpec) -> Option<(Identity, u64)> {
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
