//! Where a new source begins.
//!
//! `latest` and a time become offsets when the source is added. Left to the consumer, they would
//! mean something else after each restart or rebalance until its first commit.

use std::time::Duration;

use bson::DateTime;
use rdkafka::Offset;
use serde::{Deserialize, Serialize};
use sonde_model::MILLI_NANOS;

use super::commits::Commits;
use super::progress::{Furthest, Progress};
use super::settings::{RESET, SourceSettings};
use super::topic::{self, Unanswered};
use super::topic_id;
use crate::{Error, Result, time};

const PATIENCE: Duration = Duration::from_secs(5);
/// A smaller number is more likely an offset or a date than seconds since 1970.
const LEAST_TIME: i64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    Earliest,
    Latest,
    /// The first record with this timestamp or a later one.
    Millis(i64),
}

/// The first offset to read of a partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// The offset does not hold for a later topic of the same name.
    pub topic_id: Option<String>,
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
    pub(super) fn fix_start(mut self) -> Result<Self> {
        let start = self.start()?;
        // A group's commits come before any start, so a user who names both must be told.
        let group = self.property("group.id").filter(|_| self.start.is_some());
        if start == Start::Earliest && group.is_none() {
            return Ok(self);
        }
        if matches!(start, Start::Millis(millis) if millis > DateTime::now().timestamp_millis()) {
            let why = "--start is in the future; give a past time, or latest";
            return Err(Error::Invalid(why.into()));
        }
        let client = self.onlooker(group.unwrap_or("sonde-preview"))?;
        let failed = |why: Unanswered| {
            let why = why.explain(&client);
            Error::Invalid(format!("cannot find where to start at {}: {why}", self.brokers))
        };
        let partitions = match self.subscription()?.partitions(&client, PATIENCE) {
            Ok(partitions) => partitions,
            Err(why @ Unanswered::Broker(_)) => return Err(failed(why)),
            // All that a later topic holds will be new.
            Err(_) => return Ok(self),
        };
        if let Some(group) = group {
            let commits = Commits { label: String::new() }.fetch(&client, &partitions, PATIENCE);
            if !commits.map_err(|error| failed(error.into()))?.is_empty() {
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
        let ids = topic_id::ask(&client, partitions.keys(), PATIENCE);
        let find = |what| {
            topic::offsets(&client, &partitions, what, PATIENCE)
                .map_err(|error| failed(error.into()))
        };
        let mut offsets = find(Offset::End)?;
        if let Start::Millis(millis) = start {
            offsets.extend(find(Offset::Offset(millis))?);
        }
        let position = |((topic, partition), offset): ((String, i32), i64)| Position {
            topic_id: ids.get(&topic).cloned(),
            topic,
            partition,
            offset,
        };
        self.positions = offsets.into_iter().map(position).collect();
        Ok(self)
    }

    /// The positions, as progress that has counted nothing.
    pub(super) fn start_progress(&self) -> Furthest {
        let mut start = Furthest::default();
        for Position { topic, partition, offset, topic_id } in &self.positions {
            start.offer(topic, *partition, Progress::starting(topic_id.clone(), *offset));
        }
        start
    }
}
