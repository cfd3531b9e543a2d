//! A topic's first messages, to choose a new collection's fields by and to show in a dry run.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, Offset};
use sonde_model::ReadingsSpec;

use super::SourceSettings;
use super::topic::{self, Quiet, Unanswered};
use crate::decode::{Decoded, Decoder, Envelope, Rows};
use crate::import::Fields;
use crate::{Error, Result};

const SAMPLE_MESSAGES: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;
const PREVIEW_MESSAGES: usize = 10;

/// The default is that of an empty topic.
#[derive(Default)]
pub struct Sample(Vec<OwnedMessage>);

impl SourceSettings {
    /// Reads the topic's first messages, joining no group and committing nothing. It blocks.
    pub fn sample(&self, patience: Duration) -> Result<Sample> {
        self.check()?;
        let failed =
            |why: Unanswered| Error::Invalid(format!("cannot read from {}: {why}", self.brokers));
        let mut config = self.config(0);
        // Assigning partitions takes a group's name, though the group is never joined.
        config.set("group.id", self.property("group.id").unwrap_or("sonde-preview"));
        config.set("enable.auto.commit", "false");
        let consumer: BaseConsumer<Quiet> =
            config.create_with_context(Quiet).map_err(|error| self.explain(error))?;
        let start = Instant::now();
        let list = topic::partitions(&consumer, &self.topic, Offset::Beginning, patience)
            .map_err(failed)?;
        consumer.assign(&list).map_err(|error| failed(error.into()))?;

        let (mut messages, mut bytes, mut ended) = (Vec::new(), 0, 0);
        while messages.len() < SAMPLE_MESSAGES
            && bytes < SAMPLE_BYTES
            && ended < list.count()
            && start.elapsed() < patience
        {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.payload_len() > 0 => {
                    bytes += message.payload_len();
                    messages.push(message.detach());
                }
                Some(Err(KafkaError::PartitionEOF(_))) => ended += 1,
                Some(Err(error)) if messages.is_empty() => return Err(failed(error.into())),
                _ => {}
            }
        }
        Ok(Sample(messages))
    }
}

impl Sample {
    /// Finds the fields that the user did not name, as an import does, and says what it chose.
    pub fn choose(
        &self,
        device_fields: &[String],
        time_field: Option<&str>,
    ) -> Result<(ReadingsSpec, Vec<String>)> {
        let rows = match decode(&self.0, None).rows {
            Rows::Documents(rows) => rows,
            Rows::Readings(_) => Vec::new(),
        };
        Fields::new(&[], &rows)
            .choose_for_topic(device_fields, time_field)
            .map_err(|why| Error::Invalid(format!("in the topic's first messages, {why}")))
    }

    /// A few of the messages, as they would be stored. A rejection's origin is its offset.
    pub fn preview(&self, spec: Option<&ReadingsSpec>) -> Decoded {
        decode(&self.0[..self.0.len().min(PREVIEW_MESSAGES)], spec)
    }
}

fn decode(messages: &[OwnedMessage], spec: Option<&ReadingsSpec>) -> Decoded {
    let mut decoder = Decoder::new(spec);
    for message in messages {
        let envelope = Envelope {
            origin: message.offset() as u64,
            key: message.key().filter(|key| !key.is_empty()),
            millis: message.timestamp().to_millis(),
            is_record: true,
        };
        decoder.message(message.payload().unwrap_or_default(), &envelope);
    }
    decoder.finish()
}
