//! Fits a query's time range to what retention has left.
//!
//! | The query needs | With no start, it reads | With a start, it fails |
//! |---|---|---|
//! | Only summaries | From the first hour that has them | If that is before the first such hour |
//! | Raw readings | From the first hour that has those | Also when it meets an expired one |
//!
//! Only a scan can tell whether summaries are enough for a `$group`. One with no start that finds
//! they are not is run again on the hours with raw readings, so no hour is ever counted in part.

use sonde_model::{BUCKET_NANOS, Expiry, MIN_TIME, Span, TimeRange};

use super::{Input, Readings, Step, Subject};
use crate::error::{Error, Result};

impl Input {
    pub(super) fn fit_to_retention(&mut self, subject: &Subject, steps: &[Step]) -> Result<()> {
        let (readings, may_use_summaries) = match self {
            Self::Readings(readings) => {
                (readings, steps.first().and_then(Step::as_group).is_some())
            }
            Self::Digest(readings, ..) => (readings, true),
            Self::Documents(_) => return Ok(()),
        };
        if subject.snaps && !readings.time.is_empty() {
            let TimeRange { first, last } = readings.time;
            let last = Span::Bucket.start(last) + BUCKET_NANOS - 1;
            readings.time = TimeRange { first: Span::Bucket.start(first), last };
        }
        readings.fit_to_retention(may_use_summaries && !subject.skips_expired)
    }
}

impl Readings {
    pub(super) fn fit_to_retention(&mut self, may_use_summaries: bool) -> Result<()> {
        let Expiry { raw, summaries } = self.spec.retention.expiry;
        self.is_open_ended = self.time.first == MIN_TIME;
        if self.is_open_ended {
            let first = if may_use_summaries { summaries } else { raw };
            self.time.first = first.start().max(MIN_TIME);
        } else if !self.time.is_empty() && self.time.first < summaries.start() {
            let why = format!(
                "the collection keeps nothing before {summaries} (--keep-summaries); start the \
                 range there or later, or leave its start out to read what remains"
            );
            return Err(Error::expired(why, false));
        }
        Ok(())
    }

    /// Refuses to read raw readings of a time that has expired, whether or not they are gone yet.
    pub fn check_raw(&self, time: i64) -> Result<()> {
        let expiry = self.spec.retention.expiry;
        if !expiry.refuses(time) {
            return Ok(());
        }
        let why = format!(
            "before {} the collection keeps only 5-minute summaries (--keep-raw), and they cannot \
             answer this pipeline; start the range there or later. If it is a $group whose range \
             starts or ends inside a bucket, use --snap",
            expiry.raw
        );
        Err(Error::expired(why, self.is_open_ended))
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
