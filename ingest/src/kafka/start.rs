//! Where a new source begins.
//!
//! `latest` and a time become offsets when the source is added. Left to the consumer, they would
//! mean something else after each restart or rebalance until its first commit.

use std::time::Duration;

use rdkafka::Offset;
use sonde_cluster::clock;
use sonde_model::MILLI_NANOS;

use super::client::{MetadataError, TopicPartition, native, topics};
use super::commits;
use super::config::RESET;
use crate::source::settings::{Position, SourceSettings};
use crate::{Error, Result, time};

const TIMEOUT: Duration = Duration::from_secs(5);
/// A smaller number is more likely an offset or a date than seconds since 1970.
const LEAST_TIME: i64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    Earliest,
    Latest,
    /// The first record with this timestamp or a later one.
    Millis(i64),
}

impl SourceSettings {
    pub(super) fn start(&self) -> Result<Start> {
        let zone = self.decoding()?.zone;
        let reset = match RESET.iter().find_map(|name| self.property(name)) {
            None | Some("earliest" | "smallest" | "beginning") => Start::Earliest,
            Some("latest" | "largest" | "end") => Start::Latest,
            Some(_) => {
                let why = "-X auto.offset.reset is earliest or latest; better, use --start";
                return Err(Error::Invalid(why.into()));
            }
        };
        let text = match self.start.as_deref() {
            None => return Ok(reset),
            Some("earliest") => return Ok(Start::Earliest),
            Some("latest") => return Ok(Start::Latest),
            Some(text) => text,
        };
        let is_small = text.trim().parse::<i64>().is_ok_and(|number| number < LEAST_TIME);
        match time::from_text(text.as_bytes(), &zone, None) {
            Ok(nanos) | Err(time::BadTime::Twice { earlier: nanos, .. }) if !is_small => {
                Ok(Start::Millis((nanos / MILLI_NANOS).max(0)))
            }
            _ => Err(Error::Invalid(format!(
                "{text:?} is not a start; give --start earliest, latest, or a time like \
                 2024-06-15T12:00:00Z"
            ))),
        }
    }

    /// Turns `start` into `positions`, asking the broker if need be. It blocks.
    pub(crate) fn resolve_start(mut self) -> Result<Self> {
        let start = self.start()?;
        // A group's commits come before any start, so a user who names both must be told.
        let group = self.property("group.id").filter(|_| self.start.is_some());
        if start == Start::Earliest && group.is_none() {
            return Ok(self);
        }
        if matches!(start, Start::Millis(millis) if millis > clock::now().timestamp_millis()) {
            let why = "--start is in the future; give a past time, or latest";
            return Err(Error::Invalid(why.into()));
        }
        let client = self.client(group)?;
        let failed = |error| {
            let why = client.explain(MetadataError::Broker(error));
            Error::Invalid(format!("cannot find where to start at {}: {why}", self.brokers))
        };
        let partitions = match client.partitions(TIMEOUT) {
            Ok(partitions) => partitions,
            Err(MetadataError::Broker(error)) => return Err(failed(error)),
            // All that a later topic holds will be new.
            Err(_) => return Ok(self),
        };
        if let Some(group) = group {
            let commits = commits::fetch(&client.consumer, &partitions, "", TIMEOUT);
            if !commits.map_err(failed)?.is_empty() {
                return Err(Error::Invalid(format!(
                    "the group {group:?} has offsets already, and the source would go on from \
                     them; leave out --start, or choose another group.id"
                )));
            }
        }
        if start == Start::Earliest {
            return Ok(self);
        }

        // In this order, nothing that arrives in between is skipped.
        let ids = native::topic_ids(&client.consumer, topics(&partitions), TIMEOUT);
        let find = |at| client.offsets(&partitions, at, TIMEOUT).map_err(failed);
        let mut offsets = find(Offset::End)?;
        if let Start::Millis(millis) = start {
            offsets.extend(find(Offset::Offset(millis))?);
        }
        let positions = offsets.into_iter().map(|(TopicPartition { topic, partition }, offset)| {
            Position { topic_id: ids.get(&topic).cloned(), topic, partition, offset }
        });
        self.positions = positions.collect();
        Ok(self)
    }
}
