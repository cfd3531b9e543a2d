//! A topic's first messages, to choose a new collection's fields by and to show in a dry run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, Offset};
use sonde_model::ReadingsSpec;

use super::SourceSettings;
use super::start::Start;
use super::topic::{self, Unanswered};
use crate::decode::{Decoded, Decoder, Decoding, Envelope, Rows, Schema, line_protocol};
use crate::import::Fields;
use crate::{Error, Result};

const SAMPLE_MESSAGES: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;
const PREVIEW_MESSAGES: usize = 10;

/// The default is that of an empty topic.
#[derive(Default)]
pub struct Sample {
    messages: Vec<OwnedMessage>,
    decoding: Decoding,
    /// All that the messages need.
    schemas: Vec<(u32, Arc<Schema>)>,
}

impl SourceSettings {
    /// Reads the first messages from the source's start, or if there are none yet, the last before
    /// it. It joins no group and commits nothing. It blocks.
    pub fn sample(&self, patience: Duration) -> Result<Sample> {
        self.check()?;
        let consumer = self.onlooker(self.property("group.id").unwrap_or("sonde-preview"))?;
        let failed = |why: Unanswered| {
            Error::Invalid(format!("cannot read from {}: {}", self.brokers, why.explain(&consumer)))
        };
        let start = Instant::now();
        let partitions = self.subscription()?.partitions(&consumer, patience).map_err(failed)?;
        let last = || topic::list(&partitions, Offset::OffsetTail(PREVIEW_MESSAGES as i64));
        let list = match self.start()? {
            Start::Earliest => topic::list(&partitions, Offset::Beginning),
            Start::Latest => last(),
            Start::Millis(millis) => topic::list(&partitions, Offset::Offset(millis))
                .and_then(|times| consumer.offsets_for_times(times, patience))
                .and_then(|found| {
                    let is_past_all = found.elements().iter().all(|it| it.offset() == Offset::End);
                    if is_past_all { last() } else { Ok(found) }
                }),
        };
        let list = list.map_err(|error| failed(error.into()))?;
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

        let (decoding, mut schemas) = (self.decoding()?, Vec::new());
        if let Some(registry) = self.registry()? {
            let mut decoder = Decoder::with(None, decoding.clone());
            for message in &messages {
                let value = message.payload().unwrap_or_default();
                schemas.extend(registry.supply(&mut decoder, value).map_err(Error::Invalid)?);
            }
        }
        Ok(Sample { messages, decoding, schemas })
    }
}

impl Sample {
    /// Finds the fields that the user did not name, as an import does, and says what it chose.
    pub fn choose(
        &self,
        device_fields: &[String],
        time_field: Option<&str>,
    ) -> Result<(ReadingsSpec, Vec<String>)> {
        let rows = match self.decode(SAMPLE_MESSAGES, None).rows {
            Rows::Documents(rows) => rows,
            Rows::Readings(_) => Vec::new(),
        };
        let (mut spec, notes) = Fields::new(&[], &rows)
            .choose_for_topic(device_fields, time_field)
            .map_err(|why| Error::Invalid(format!("in the topic's first messages, {why}")))?;
        let mut values = self.messages.iter().filter_map(|it| it.payload()).peekable();
        if values.peek().is_some() && values.all(line_protocol::looks_like) {
            spec.on_conflict = line_protocol::spec().on_conflict;
        }
        Ok((spec, notes))
    }

    /// A few of the messages, as they would be stored. A rejection's origin is its offset.
    pub fn preview(&self, spec: Option<&ReadingsSpec>) -> Decoded {
        self.decode(PREVIEW_MESSAGES, spec)
    }

    fn decode(&self, count: usize, spec: Option<&ReadingsSpec>) -> Decoded {
        let mut decoder = Decoder::with(spec, self.decoding.clone());
        self.schemas.iter().for_each(|(id, schema)| decoder.add_schema(*id, schema.clone()));
        for message in self.messages.iter().take(count) {
            let envelope = Envelope {
                origin: message.offset() as u64,
                key: message.key().filter(|key| !key.is_empty()),
                millis: message.timestamp().to_millis(),
                place: None,
                is_record: true,
            };
            decoder.message(message.payload().unwrap_or_default(), &envelope);
        }
        decoder.finish()
    }
}
