//! Finds where a corrupt batch ends, so that a skip gives up nothing else.
//!
//! The batch's own count of its records cannot be trusted, and librdkafka does not pass it on. But a
//! fetch from any offset within the batch fails in the same way, so its end is found by bisection.

use sonde_cluster::clock::Instant;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Offset;

use super::SourceSettings;
use super::queue::{Fetched, RecordQueue};
use super::session::TICK;
use super::stalls::TopicOffset;
use super::topic::{self, Partitions};
use crate::{Error, Result};

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// What a fetch from some offset meets first.
#[derive(PartialEq)]
enum Probe {
    Readable,
    BadBatch { base_offset: Option<i64> },
}

/// The first offset after the bad batch that a fetch from `at` meets. It blocks.
pub(super) fn find(settings: &SourceSettings, group: &str, at: &TopicOffset) -> Result<i64> {
    let probe = |offset| probe(settings, group, &TopicOffset { offset, ..at.clone() });
    let bad_batch = probe(at.offset)?;
    if bad_batch == Probe::Readable {
        return Err(Error::Invalid(format!(
            "{at} can be read now, so nothing was skipped; the source will go on by itself"
        )));
    }
    let partition = Partitions::from([(at.topic.clone(), vec![at.partition])]);
    let ends = topic::offsets(&settings.onlooker(group)?, &partition, Offset::End, FETCH_TIMEOUT);
    let end = ends.map_err(|error| unanswered(at, error))?.into_values().next();
    let (mut within, mut beyond) = (at.offset, end.unwrap_or_default().max(at.offset + 1));
    while within + 1 < beyond {
        let middle = within.midpoint(beyond);
        if probe(middle)? == bad_batch { within = middle } else { beyond = middle }
    }
    Ok(beyond)
}

/// Each probe has a new client, since a bad batch can leave librdkafka with a wrong position.
fn probe(settings: &SourceSettings, group: &str, at: &TopicOffset) -> Result<Probe> {
    let client = Arc::new(settings.onlooker(group)?);
    let queue = at.to_list().and_then(|list| RecordQueue::assign(client, &list));
    let queue = queue.map_err(|error| unanswered(at, error))?;
    let (mut reader, mut first, began) = (queue.reader(), None, Instant::now());
    while first.is_none() && began.elapsed() < FETCH_TIMEOUT {
        reader.take(TICK, |fetched| {
            first = first.take().or(match fetched {
                Fetched::Topic(_) => None,
                Fetched::Record(_) | Fetched::End { .. } => Some(Ok(Probe::Readable)),
                Fetched::BadBatch(it) => Some(Ok(Probe::BadBatch { base_offset: it.base_offset })),
                Fetched::Error(why) => Some(Err(unanswered(at, why))),
            });
            true
        });
    }
    first.unwrap_or_else(|| Err(unanswered(at, "nothing came")))
}

fn unanswered(at: &TopicOffset, why: impl std::fmt::Display) -> Error {
    let why = format!(
        "cannot find where the batch ends, since a fetch from {at} failed: {why}; try again, or \
         pause the source and move its group's offset with Kafka's own tools"
    );
    sonde_cluster::Error::Unavailable(why).into()
}
