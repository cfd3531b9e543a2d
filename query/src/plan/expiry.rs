//! Fits a query's time range to what retention has left.
//!
//! | The query | It reads from | It fails |
//! |---|---|---|
//! | Only lists readings, or ignores expired ones | The first hour with raw readings | |
//! | Aggregates them | The first hour with summaries | If it names an earlier start, or needs a raw reading that has expired |
//!
//! Only a scan can tell whether summaries are enough, so that last failure comes from the shards.

use bson::Bson;
use sonde_model::{Expiry, MIN_TIME};

use super::input::{ExpiryMessage, Input, ScanSpec, whole_buckets};
use super::query::{CollectionInfo, OnExpired, Query, viewed};
use crate::error::{Error, Result, RetryReason};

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

    /// The rule for the subqueries of `stages`.
    pub(crate) fn for_subqueries(&self, stages: &[Bson]) -> Self {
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
    pub(super) fn fit_to_retention(&mut self, query: &Query, of: &CollectionInfo) -> Result<()> {
        let (Self::Readings(readings) | Self::Summaries(readings, _)) = self else { return Ok(()) };
        if query.snaps && !readings.time.is_empty() {
            readings.time = whole_buckets(readings.time);
        }
        let viewed = viewed(&of.name);
        let message = |needed_by: &str| ExpiryMessage {
            needed_by: needed_by.into(),
            collection: viewed.as_ref().unwrap_or(&of.name).as_str().into(),
            remedy: if matches!(query.on_expired, OnExpired::Job) { JOB_REMEDY } else { REMEDY },
        };
        let Expiry { raw, summaries } = readings.spec.retention.expiry;
        match query.on_expired.needed_by(&query.stages) {
            Some(stage) => return readings.include_expired(message(stage)),
            None if viewed.is_some() && !matches!(query.on_expired, OnExpired::Ignore) => {
                readings.time.first = readings.time.first.max(summaries.start());
                readings.expiry_message = message("the .buckets view");
            }
            None => readings.time.first = readings.time.first.max(raw.start()),
        }
        Ok(())
    }
}

impl ScanSpec {
    /// Makes the range include the hours of which only summaries remain.
    fn include_expired(&mut self, message: ExpiryMessage) -> Result<()> {
        let summaries = self.spec.retention.expiry.summaries;
        self.expiry_message = message;
        if self.time.first == MIN_TIME {
            self.time.first = summaries.start().max(MIN_TIME);
        } else if !self.time.is_empty() {
            self.check_summaries(self.time.first)?;
        }
        Ok(())
    }

    /// Refuses a time of which not even summaries are kept, unless the query ignores what has expired.
    pub fn check_summaries(&self, time: i64) -> Result<()> {
        let summaries = self.spec.retention.expiry.summaries;
        let ExpiryMessage { needed_by, collection, remedy } = &self.expiry_message;
        if time >= summaries.start() || needed_by.is_empty() {
            return Ok(());
        }
        Err(Error::expired(format!(
            "{needed_by} needs the whole of it, but {collection} keeps nothing before \
             {summaries} (--keep-summaries); {remedy}"
        )))
    }

    /// Refuses to read raw readings of a time that has expired, whether or not they are gone yet.
    pub fn check_raw(&self, time: i64) -> Result<()> {
        self.check_raw_of(time, || self.expiry_message.remedy.into())
    }

    /// The same, for a caller that knows a better remedy.
    pub fn check_raw_of(&self, time: i64, remedy: impl FnOnce() -> String) -> Result<()> {
        let expiry = self.spec.retention.expiry;
        if !expiry.refuses(time) {
            return Ok(());
        }
        let (ExpiryMessage { needed_by, collection, .. }, remedy) =
            (&self.expiry_message, remedy());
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
        Err(Error::retryable(
            RetryReason::StaleCatalog,
            "more of the collection has just expired; try again",
        ))
    }
}
