//! Finds the rows of a job that a delete takes readings from.
//!
//! A job cannot rerun a window whose readings have expired, so a delete removes those rows itself. It
//! follows each field that it selects devices by through the job's pipeline, to where the rows have
//! it. After `{$group: {_id: {sensor: "$deviceId"}}}`, a delete of `{deviceId: "a"}` takes the rows
//! that match `{"_id.key.sensor": "a"}`, in the windows that its time range covers whole. A row
//! that stands for other readings too can be neither removed nor corrected, so it stops the delete.
//!
//! Rows outlast even the summaries, and then nothing says which devices they count. Those stop only
//! the delete of a device that is known to be so old.

use std::iter::repeat;

use bson::{Bson, DateTime, Document, bson, doc};
use sonde_cluster::{Swap, SwapOptions, clock, data};
use sonde_model::{Expiry, HOUR_NANOS, MAX_TIME, MILLI_NANOS, MIN_TIME, ReadingsSpec, TimeRange};

use super::window::{Window, variables};
use super::{Job, JobSettings};
use crate::error::{Error, ErrorKind, Result, code};
use crate::expression::Variables;
use crate::plan::{OnExpired, Query};
use crate::run::{Context, Cursor};
use crate::stage::{Stage, parse_pipeline, root};
use crate::value::{date, is_operator};
use crate::write::{BATCH_BYTES, open_rows, read_batch};

/// How many copies of one field are followed.
const MAX_PLACES: usize = 16;

/// A delete of readings that match a filter, in its context's collection.
pub(crate) struct Deletion<'a> {
    pub context: &'a Context,
    pub spec: &'a ReadingsSpec,
    pub filter: &'a Document,
    pub variables: &'a Variables,
    /// Whether it takes every match, and not only the first.
    pub is_multi: bool,
    /// The times that the filter can match.
    pub time: TimeRange,
    pub expiry: Expiry,
}

/// A job on the collection, with the two filters of [`Deletion::affected_rows`].
struct AffectedJob<'a> {
    job: &'a Job,
    own: Option<Document>,
    shared: Document,
}

impl Deletion<'_> {
    /// Deletes each job's rows that will have no readings, in the windows that it can no longer
    /// rerun. It first refuses the delete if any other row of those would go on counting a deleted
    /// reading. `has_buckets` says whether the filter matches any expired readings' summaries.
    pub async fn delete_job_rows(&self, has_buckets: bool, is_dry_run: bool) -> Result<()> {
        let Self { context, filter, expiry, .. } = *self;
        if self.time.is_empty() {
            return Ok(());
        }
        let catalog = context.router.latest_or_cached_catalog().await;
        let mut jobs = Vec::new();
        for job in catalog.records::<Job>().filter(|job| job.from == context.collection) {
            let (own, shared) = self.affected_rows(&job.settings)?;
            jobs.push(AffectedJob { job, own, shared });
        }
        if jobs.is_empty() {
            return Ok(());
        }
        let (oldest, raw) = (expiry.summaries.start().max(MIN_TIME), expiry.raw.start());
        let first_bucket =
            if has_buckets { self.first_hour(filter, oldest, raw).await? } else { None };
        let is_older = first_bucket == Some(oldest) || self.predates_summaries(&jobs).await?;
        let mut deletes = Vec::new();
        for AffectedJob { job, own, shared } in jobs {
            if is_older {
                self.check_rerun(job, before(oldest, shared.clone())).await?;
            }
            let mut first = first_bucket;
            if first.is_none()
                && let Some(window) = straddling_window(&job.settings, expiry)?
            {
                let end = window.end.saturating_mul(MILLI_NANOS);
                first = self.first_hour(filter, raw, end).await?.map(|_| raw);
            }
            if let Some(first) = first {
                let start = job.settings.windows()?.containing(first / MILLI_NANOS)?.dates().0;
                let rows = doc! { "$and": [shared, { "_id.window": { "$gte": start } }] };
                self.check_rerun(job, before(raw, rows)).await?;
            }
            deletes.extend(own.map(|own| (&job.into, before(raw, own))));
        }
        for (name, filter) in if is_dry_run { Vec::new() } else { deletes } {
            let output = catalog.existing(name)?;
            let mut rows = open_rows(context, name, None, filter, &Variables::default()).await?;
            while let Some(batch) = read_batch(&mut rows, BATCH_BYTES).await? {
                let swaps: Result<Vec<_>, _> =
                    batch.iter().map(|row| Swap::new(row, None)).collect();
                data::swap_documents(&context.router, output, &swaps?, SwapOptions::default())
                    .await?;
            }
        }
        Ok(())
    }

    /// The time from which a delete reaches no expired reading, nor a job's window that has some.
    pub fn unchecked_from(context: &Context, expiry: Expiry) -> Result<i64> {
        let (catalog, mut from) = (context.router.catalog(), expiry.raw.start());
        for job in catalog.records::<Job>().filter(|job| job.from == context.collection) {
            if let Some(window) = straddling_window(&job.settings, expiry)? {
                from = from.max(window.end.saturating_mul(MILLI_NANOS));
            }
        }
        Ok(from)
    }

    /// Whether the delete's devices are known to have had readings whose summaries have expired: they
    /// have some in the oldest hour that is kept, or an earlier row names them.
    async fn predates_summaries(&self, jobs: &[AffectedJob<'_>]) -> Result<bool> {
        let oldest = self.expiry.summaries.start();
        let devices = self.devices(&|path| Some(path.to_owned()));
        let Some(devices) = devices.filter(|_| self.time.first < oldest) else { return Ok(false) };
        for AffectedJob { job, own, shared, .. } in jobs {
            let Some(own) = own else { continue };
            if self.span(job, before(oldest, doc! { "$or": [own, shared] })).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(self.first_hour(&devices, oldest, oldest + HOUR_NANOS).await?.is_some())
    }

    /// The start of the first hour in which `filter` matches a reading from `start` up to `end`.
    async fn first_hour(&self, filter: &Document, start: i64, end: i64) -> Result<Option<i64>> {
        let field = &self.spec.time_field;
        let within = doc! { field: { "$gte": date(start), "$lt": date(end) } };
        let hour = doc! { "$dateTrunc": { "date": format!("${field}"), "unit": "hour" } };
        let stages = vec![
            bson!({ "$match": { "$and": [within, filter] } }),
            bson!({ "$group": { "_id": hour, "readings": { "$sum": 1_i64 } } }),
            bson!({ "$group": { "_id": null, "first": { "$min": "$_id" } } }),
        ];
        let target = self.context.target(self.context.collection.clone());
        let query =
            Query { on_expired: OnExpired::Delete, ..Query::new(stages, self.variables.clone()) };
        let mut cursor = Cursor::open(target, query).await?;
        let row = cursor.next_batch().await?.into_iter().flatten().next().unwrap_or_default();
        let first = row.get_datetime("first").ok();
        Ok(first.map(|first| first.timestamp_millis().saturating_mul(MILLI_NANOS)))
    }

    /// The conditions on devices, each at its `place`, if the delete takes all of their readings in
    /// its time range.
    fn devices(&self, place: &dyn Fn(&str) -> Option<String>) -> Option<Document> {
        translate(self.spec, self.filter, true, place).filter(|_| self.is_multi)
    }

    /// Filters for the rows that stand for deleted readings alone, and for the others that may stand
    /// for one. The first is `None` unless the delete selects by device and time alone, and the rows
    /// tell its devices apart.
    fn affected_rows(&self, settings: &JobSettings) -> Result<(Option<Document>, Document)> {
        let Self { spec, time, .. } = *self;
        let sources = settings
            .stages(&spec.time_field, (clock::now(), clock::now()))
            .unwrap_or_else(|| vec![group_by_device(spec)]);
        let stages = parse_pipeline(&sources, &variables(clock::now(), clock::now()))?;
        let lineage = Lineage { stages: stages.iter().zip(&sources).collect() };
        let devices = self.devices(&|path| lineage.place_in_rows(path));

        let windows = settings.windows()?;
        let dates = |millis| windows.containing(millis).map(|window| window.dates());
        let mut whole = vec![devices.clone().unwrap_or_default()];
        let mut touched = whole.clone();
        if time.first > MIN_TIME {
            whole.push(doc! { "_id.window": { "$gte": dates(time.first / MILLI_NANOS - 1)?.1 } });
            touched.push(doc! { "_id.window": { "$gte": dates(time.first / MILLI_NANOS)?.0 } });
        }
        if time.last < MAX_TIME {
            whole.push(doc! { "_id.window": { "$lt": dates((time.last + 1) / MILLI_NANOS)?.0 } });
            touched.push(doc! { "_id.window": { "$lte": dates(time.last / MILLI_NANOS)?.0 } });
        }
        let own = devices.map(|_| doc! { "$and": whole });
        touched.extend(own.iter().map(|own| doc! { "$nor": [own] }));
        Ok((own, doc! { "$and": touched }))
    }

    /// The first and last windows of the job's rows that match `rows`.
    async fn span(&self, job: &Job, rows: Document) -> Result<Option<(DateTime, DateTime)>> {
        let span = bson!({ "$group": {
            "_id": null, "first": { "$min": "$_id.window" }, "last": { "$max": "$_id.window" },
        } });
        let query = Query::new(vec![bson!({ "$match": rows }), span], Variables::default());
        let mut cursor = Cursor::open(self.context.target(job.into.clone()), query).await?;
        let span = cursor.next_batch().await?.into_iter().flatten().next().unwrap_or_default();
        let window = |name| span.get_datetime(name).ok().copied();
        Ok(window("first").zip(window("last")))
    }

    /// Refuses the delete unless the job can rerun the windows of the rows that match `rows`.
    async fn check_rerun(&self, job: &Job, rows: Document) -> Result<()> {
        let Some((first, last)) = self.span(job, rows).await? else { return Ok(()) };
        let time_field = &self.spec.time_field;
        let end = job.settings.windows()?.containing(last.timestamp_millis())?.dates().1;
        let counting = JobSettings {
            pipeline: Some(vec![bson!({ "$count": "n" })]),
            ..JobSettings::default()
        };
        let stages = [&job.settings, &counting]
            .iter()
            .find_map(|it| it.stages(time_field, (first, end)))
            .unwrap_or_default();
        let trial = async {
            let context = self.context.target(job.from.clone());
            let query =
                Query { on_expired: OnExpired::Job, ..Query::new(stages, variables(first, end)) };
            let mut cursor = Cursor::open(context, query).await?;
            while cursor.next_batch().await?.is_some() {}
            Ok::<_, Error>(())
        };
        match trial.await {
            Err(error) if error.code() == code::EXPIRED => {}
            outcome => return outcome,
        }
        let Job { name, into, .. } = job;
        let end = end.try_to_rfc3339_string().unwrap_or_default();
        let message = format!(
            "the job {name:?} has rows in {into} that may count these readings beside others, and \
             cannot compute them again, since their raw readings have expired. Run `sonde job drop \
             {name}`, repeat this delete, delete or correct those rows, and create the job again; \
             or to spare them, add {time_field:?}: {{\"$gte\": {{\"$date\": \"{end}\"}}}} to the filter"
        );
        Err(Error::new(ErrorKind::Conflict, code::ILLEGAL_OPERATION, message))
    }
}

/// Those of `rows` whose windows start before a time.
fn before(nanos: i64, rows: Document) -> Document {
    doc! { "$and": [rows, { "_id.window": { "$lt": date(nanos) } }] }
}

/// The job's window that begins among expired readings and ends among raw ones.
fn straddling_window(settings: &JobSettings, expiry: Expiry) -> Result<Option<Window>> {
    let raw = expiry.raw.start() / MILLI_NANOS;
    Ok(Some(settings.windows()?.containing(raw)?).filter(|window| window.start < raw))
}

/// A stage that has the keys of a job with no pipeline.
fn group_by_device(spec: &ReadingsSpec) -> Bson {
    let mut key = Document::new();
    for field in &spec.device_fields {
        nest(&mut key, field, format!("${field}").into());
    }
    match &spec.device_fields[..] {
        [only] => doc! { "$group": { "_id": format!("${only}") } }.into(),
        _ => doc! { "$group": { "_id": key } }.into(),
    }
}

fn nest(document: &mut Document, path: &str, value: Bson) {
    let Some((name, rest)) = path.split_once('.') else {
        return drop(document.insert(path, value));
    };
    if let Bson::Document(inner) = document.entry(name).or_insert(Document::new().into()) {
        nest(inner, rest, value);
    }
}

/// A filter's conditions on devices, with each field at its `place`. Where all of them must hold
/// (`is_conjunct`), a range of time is left out. `None` if it has any other condition.
fn translate(
    spec: &ReadingsSpec,
    filter: &Document,
    is_conjunct: bool,
    place: &dyn Fn(&str) -> Option<String>,
) -> Option<Document> {
    let mut conditions = vec![Document::new()];
    for (name, operand) in filter {
        if matches!(name.as_str(), "$and" | "$or" | "$nor") {
            let part = |part: &Bson| {
                translate(spec, part.as_document()?, is_conjunct && name == "$and", place)
            };
            let parts: Option<Vec<_>> = operand.as_array()?.iter().map(part).collect();
            conditions.push(doc! { name: parts? });
        } else if spec.device_fields.iter().any(|field| below(field, name).is_some()) {
            let place = place(name)?;
            conditions.push(doc! { place: operand.clone() });
        } else if !(is_conjunct && *name == spec.time_field && is_range(operand)) {
            return None;
        }
    }
    Some(doc! { "$and": conditions })
}

struct Lineage<'a> {
    /// Each parsed, and as it was written.
    stages: Vec<(&'a Stage, &'a Bson)>,
}

impl Lineage<'_> {
    /// Where a row has the value that all its readings had at `path`.
    fn place_in_rows(&self, path: &str) -> Option<String> {
        let mut places = vec![path.to_owned()];
        for (stage, source) in &self.stages {
            let (name, operand) = source.as_document()?.iter().next()?;
            let (expression, at) = match name.as_str() {
                "$group" => (operand.as_document()?.get("_id"), "_id"),
                "$sortByCount" => (Some(operand), "_id"),
                "$replaceRoot" => (operand.as_document()?.get("newRoot"), ""),
                "$project" | "$set" | "$addFields" | "$replaceWith" => (Some(operand), ""),
                // These add fields or rows beside what is there.
                "$setWindowFields" | "$fill" | "$densify" | "$resample" => continue,
                _ => (None, ""),
            };
            let mut next =
                Vec::from_iter(places.iter().filter(|it| stage.keeps(root(it))).cloned());
            for (expression, place) in expression.into_iter().flat_map(|it| repeat(it).zip(&places))
            {
                add_copies(expression, at, place, &mut next);
            }
            // Copies of copies could otherwise double with each stage.
            next.truncate(MAX_PLACES);
            places = next;
        }
        let place = places.into_iter().find(|place| !place.is_empty())?;
        Some(below("_id", &place).map_or_else(|| place.clone(), |rest| join("_id.key", rest)))
    }
}

/// Adds the places where an expression that is stored at `at` has the value of `path` unchanged.
fn add_copies(expression: &Bson, at: &str, path: &str, places: &mut Vec<String>) {
    match expression {
        Bson::String(text) => {
            let rest = text.strip_prefix('$').and_then(|field| below(field, path));
            places.extend(rest.map(|rest| join(at, rest)));
        }
        Bson::Document(fields) => {
            for (name, inner) in fields.iter().filter(|(name, _)| !is_operator(name)) {
                add_copies(inner, &join(at, name), path, places);
            }
        }
        _ => {}
    }
}

/// The rest of `path`, if it is `outer` or lies inside that.
fn below<'a>(outer: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(outer)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

fn join(outer: &str, inner: &str) -> String {
    let dot = if outer.is_empty() || inner.is_empty() { "" } else { "." };
    format!("{outer}{dot}{inner}")
}

/// Whether a condition is only comparisons with dates.
fn is_range(condition: &Bson) -> bool {
    let is_bound = |(operator, operand): (&String, &Bson)| {
        matches!(operator.as_str(), "$gt" | "$gte" | "$lt" | "$lte")
            && operand.as_datetime().is_some()
    };
    condition.as_document().is_some_and(|it| !it.is_empty() && it.iter().all(is_bound))
}

#[cfg(test)]
mod tests {
    use bson::bson;

    use super::*;

    fn place(path: &str, pipeline: Bson) -> Option<String> {
        let sources = pipeline.as_array().unwrap();
        let stages = parse_pipeline(sources, &Variables::default()).unwrap();
        let stages = stages.iter().zip(sources).collect();
        Lineage { stages }.place_in_rows(path)
    }

    #[test]
    fn a_device_is_followed_only_where_it_is_copied_unchanged() {
        let by = |key: Bson| bson!({ "$group": { "_id": key, "any": { "$first": "$m" } } });
        for (pipeline, expected) in [
            (bson!([{ "$match": { "t": 1 } }, { "$limit": 5 }]), Some("m.id")),
            (bson!([by(bson!("$m"))]), Some("_id.key.id")),
            (bson!([by(bson!({ "s": "$m.id", "t": "$t" }))]), Some("_id.key.s")),
            (bson!([by(bson!("$m.id")), { "$project": { "_id": 0, "s": "$_id" } }]), Some("s")),
            (
                bson!([{ "$set": { "m": 1, "s": "$m" } }, { "$sortByCount": "$s" }]),
                Some("_id.key.id"),
            ),
            (bson!([by(bson!("$m.site"))]), None),
            (bson!([by(bson!({ "$toUpper": "$m.id" }))]), None),
            (bson!([{ "$set": { "m": "$mode" } }, by(bson!("$m"))]), None),
        ] {
            assert_eq!(place("m.id", pipeline.clone()).as_deref(), expected, "{pipeline}");
        }
    }
}
