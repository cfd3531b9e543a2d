//! Fits a query's time range to what retention has left.
//!
//! | The query | It reads from | It fails |
//! |---|---|---|
//! | Only lists readings, or ignores expired ones | The first hour with raw readings | |
//! | Aggregates them | The first hour with summaries | If it names an earlier start, or needs a raw reading that has expired |
//!
//! Only a scan can tell whether summaries are enough, so that last failure comes from the shards.

use bson::Bson;
use serde::{Deserialize, Serialize};
use sonde_model::{BUCKET_NANOS, Expiry, MIN_TIME, Span, TimeRange};

use super::{Input, Readings, Subject, Work};
use crate::error::{Error, Result};

/// Stages that compute nothing from the rows that they pass on.
const PASSING: &[&str] =
    &["$limit", "$sample", "$skip", "$sort", "$unionWith", "$unset", "$unwind"];
/// Stages that compute from one row at a time. Any stage in neither list aggregates.
const ROW_WISE: &[&str] =
    &["$addFields", "$lookup", "$match", "$project", "$replaceRoot", "$replaceWith", "$set"];

const REMEDY: &str = "start the range there or later, or add --ignore-expired to answer from the \
                      raw readings that remain (ignore-expired over HTTP, ignore_expired over gRPC, \
                      and ignoreExpired in a MongoDB command). If it needs raw readings only \
                      because the range starts or ends inside a bucket, use --snap";
const JOB_REMEDY: &str = "create the job again, with a $match on time that starts its lookup there \
                          or later, or with a --window and a --keep that this retention covers";

/// What to say if a query needs readings that have expired.
#[derive(Clone, Debug, Default)]
pub(super) struct ExpiryMessage {
    needed_by: String,
    collection: String,
    remedy: &'static str,
}

impl ExpiryMessage {
    fn new(needed_by: &str, subject: &Subject, on_expired: &OnExpired) -> Self {
        Self {
            needed_by: needed_by.into(),
            collection: subject.collection.iter().map(|it| it.name.as_str()).collect(),
            remedy: if matches!(on_expired, OnExpired::Job) { JOB_REMEDY } else { REMEDY },
        }
    }

    pub fn of_job(subject: &Subject) -> Self {
        Self::new("the job", subject, &OnExpired::Job)
    }
}

/// What a query does about readings that have expired.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum OnExpired {
    /// It leaves them out if it only lists readings. If it aggregates, it counts them or fails.
    #[default]
    ByStages,
    /// It leaves them out, even where their summaries could answer.
    Ignore,
    /// It counts them or fails, since its rows go on to this: an outer query's stage.
    NeededBy(String),
    /// The same for a job, which has no flags to leave them out.
    Job,
    /// It finds their buckets for a delete, which needs only the key of each device.
    Delete,
}

impl OnExpired {
    /// What needs the expired readings among the input of `stages`, if anything does.
    fn needed_by<'a>(&'a self, stages: &'a [Bson]) -> Option<&'a str> {
        let aggregating = names(stages).find(|it| !PASSING.contains(it) && !ROW_WISE.contains(it));
        match self {
            Self::ByStages | Self::Delete => aggregating,
            Self::Ignore => None,
            Self::NeededBy(outer) => aggregating.or(Some(outer)),
            Self::Job => Some("the job"),
        }
    }

    /// For the subqueries of a query that does this work.
    pub(crate) fn for_subqueries(&self, work: &Work) -> Self {
        let (Work::Pipeline(stages, _) | Work::WithOrigins(stages, _)) = work else {
            return self.clone();
        };
        let has_subquery = |name: &str| matches!(name, "$facet" | "$lookup" | "$unionWith");
        let Some(first) = names(stages).position(has_subquery) else { return self.clone() };
        let rest = &stages[first..];
        // A `$lookup` gathers rows in an array, which any later expression may add up.
        let mut after_lookup = names(rest).skip_while(|&name| name != "$lookup").skip(1);
        let is_gathered = after_lookup.any(|name| !PASSING.contains(&name));
        match self.needed_by(rest) {
            _ if matches!(self, Self::Job) => Self::Job,
            Some(stage) => Self::NeededBy(stage.into()),
            None if is_gathered && matches!(self, Self::ByStages) => {
                Self::NeededBy("$lookup".into())
            }
            None => self.clone(),
        }
    }
}

fn names(stages: &[Bson]) -> impl Iterator<Item = &str> {
    stages
        .iter()
        .map(|it| it.as_document().and_then(|it| it.keys().next()).map_or("", String::as_str))
}

impl Input {
    pub(super) fn fit_to_retention(&mut self, subject: &Subject, stages: &[Bson]) -> Result<()> {
        let (readings, is_view) = match self {
            Self::Readings(readings) => (readings, false),
            Self::Digest(readings, ..) => (readings, true),
            Self::Documents(_) => return Ok(()),
        };
        if subject.snaps && !readings.time.is_empty() {
            let TimeRange { first, last } = readings.time;
            let last = Span::Bucket.start(last) + BUCKET_NANOS - 1;
            readings.time = TimeRange { first: Span::Bucket.start(first), last };
        }
        readings.ignores_device_spelling = matches!(subject.on_expired, OnExpired::Delete);
        let Expiry { raw, summaries } = readings.spec.retention.expiry;
        let message = |needed_by| ExpiryMessage::new(needed_by, subject, &subject.on_expired);
        match subject.on_expired.needed_by(stages) {
            Some(stage) => return readings.include_expired(message(stage)),
            None if is_view && !matches!(subject.on_expired, OnExpired::Ignore) => {
                readings.time.first = readings.time.first.max(summaries.start());
                readings.expiry_message = message("the .buckets view");
            }
            None => readings.time.first = readings.time.first.max(raw.start()),
        }
        Ok(())
    }
}

impl Readings {
    /// Has the range take in the hours of which only summaries remain.
    pub(super) fn include_expired(&mut self, message: ExpiryMessage) -> Result<()> {
        let summaries = self.spec.retention.expiry.summaries;
        self.expiry_message = message;
        if self.time.first == MIN_TIME {
            self.time.first = summaries.start().max(MIN_TIME);
        } else if !self.time.is_empty() && self.time.first < summaries.start() {
            let ExpiryMessage { needed_by, collection, remedy } = &self.expiry_message;
            return Err(Error::expired(format!(
                "{needed_by} needs the whole of it, but {collection} keeps nothing before \
                 {summaries} (--keep-summaries); {remedy}"
            )));
        }
        Ok(())
    }

    /// Refuses to read raw readings of a time that has expired, whether or not they are gone yet.
    pub fn check_raw(&self, time: i64) -> Result<()> {
        let expiry = self.spec.retention.expiry;
        if !expiry.refuses(time) {
            return Ok(());
        }
        let ExpiryMessage { needed_by, collection, remedy } = &self.expiry_message;
        Err(Error::expired(format!(
            "{needed_by} needs raw readings, but {collection} keeps only 5-minute summaries before \
             {} (--keep-raw); {remedy}",
            expiry.raw
        )))
    }

    /// Refuses a shard that has expired part of the range since the plan's catalog was made.
    pub fn check_watermarks(&self, shard: Expiry) -> Result<()> {
        if self.spec.retention.expiry.has_reached(shard) || !shard.refuses(self.time.first) {
            return Ok(());
        }
        let why = "more of the collection has just expired; try again";
        Err(Error::of_read(sonde_cluster::Error::Stale(why.into())))
    }
}
