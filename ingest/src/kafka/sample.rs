//! Reads a topic's first messages. It names no consumer group.

use std::ops::ControlFlow;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use sonde_cluster::clock::Instant;

use super::client::{Fetched, MetadataClient, MetadataError, list};
use super::start::Start;
use crate::source::sample::{PREVIEW_MESSAGES, SampledMessage};
use crate::source::settings::SourceSettings;
use crate::{Error, Result};

/// The first messages from the source's start, or if there are none yet, the last before it. It blocks.
pub fn sample(settings: &SourceSettings, timeout: Duration) -> Result<Vec<SampledMessage>> {
    let client = settings.client(None)?;
    let failed = |why| Error::Invalid(format!("cannot read from {}: {why}", settings.brokers));
    let read = first_messages(&client, settings.start()?, timeout);
    let (messages, error) = read.map_err(|error| failed(client.explain(error)))?;
    error.filter(|_| messages.is_empty()).map_or(Ok(messages), |why| Err(failed(why)))
}

/// Returns the messages, and the fetch error that cut them short, if any.
fn first_messages(
    client: &MetadataClient,
    start: Start,
    timeout: Duration,
) -> Result<(Vec<SampledMessage>, Option<String>), MetadataError> {
    let began = Instant::now();
    let partitions = client.partitions(timeout)?;
    let tail = list(&partitions, Offset::OffsetTail(PREVIEW_MESSAGES as i64))?;
    let from = match start {
        Start::Earliest => list(&partitions, Offset::Beginning)?,
        Start::Latest => tail,
        Start::Millis(millis) => {
            let times = list(&partitions, Offset::Offset(millis))?;
            let found = client.consumer.offsets_for_times(times, timeout)?;
            if found.elements().iter().all(|it| it.offset() == Offset::End) { tail } else { found }
        }
    };
    let mut messages = Vec::new();
    let mut topic = String::new();
    let mut ended = 0;
    let error = client.read(&from, timeout.saturating_sub(began.elapsed()), |fetched| {
        match fetched {
            Fetched::Record(record) if !record.value.is_empty() => {
                let place = format!("offset {}", record.offset);
                messages.push(SampledMessage::new(place, record.value, &record.envelope(&topic)));
            }
            Fetched::End(_) => ended += 1,
            Fetched::Corrupt(batch) => return ControlFlow::Break(Some(batch.cause)),
            Fetched::Error(why) => return ControlFlow::Break(Some(why)),
            Fetched::Partition(name, _) => topic = name.into(),
            Fetched::Record(_) => {}
        }
        match SampledMessage::are_enough(&messages) || ended >= from.count() {
            true => ControlFlow::Break(None),
            false => ControlFlow::Continue(()),
        }
    })?;
    Ok((messages, error.flatten()))
}
