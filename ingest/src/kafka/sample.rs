//! A topic's first messages, to choose a new collection's fields by and to show in a dry run.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use bson::Bson;
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use sonde_cluster::clock::Instant;
use sonde_model::{OnConflict, ReadingsSpec};

use super::client::{Fetched, MetadataClient, MetadataError, OwnedHeaders, Record, list};
use super::settings::{PREVIEW_GROUP, SourceSettings};
use super::start::Start;
use crate::decode::{Decoded, Decoder, Decoding, Envelope, Rows, Schema, SchemaId, line_protocol};
use crate::import::Fields;
use crate::{Error, Result};

const SAMPLE_MESSAGES: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;
const PREVIEW_MESSAGES: usize = 10;

/// A copy of a record.
struct Message {
    offset: i64,
    millis: Option<i64>,
    key: Vec<u8>,
    value: Vec<u8>,
    headers: OwnedHeaders,
}

impl Message {
    fn of(Record { offset, millis, key, value, headers }: Record<'_>) -> Self {
        Self { offset, millis, key: key.into(), value: value.into(), headers: headers.to_vec() }
    }

    fn envelope(&self) -> Envelope<'_> {
        Envelope {
            origin: self.offset as u64,
            key: Some(&self.key[..]).filter(|key| !key.is_empty()),
            millis: self.millis,
            is_record: true,
            headers: Some(&self.headers),
            place: None,
        }
    }
}

/// The default is that of an empty topic.
#[derive(Default)]
pub struct Sample {
    messages: Vec<Message>,
    decoding: Decoding,
    /// The schemas that the messages need.
    schemas: Vec<(SchemaId, Arc<Schema>)>,
}

impl SourceSettings {
    /// Reads the first messages from the source's start, or if there are none yet, the last before
    /// it. It joins no group and commits nothing. It blocks.
    pub fn sample(&self, timeout: Duration) -> Result<Sample> {
        self.check()?;
        let client = self.client(self.property("group.id").unwrap_or(PREVIEW_GROUP))?;
        let failed = |why| Error::Invalid(format!("cannot read from {}: {why}", self.brokers));
        let read = first_messages(&client, self.start()?, timeout);
        let (messages, error) = read.map_err(|error| failed(client.explain(error)))?;
        if let Some(why) = error.filter(|_| messages.is_empty()) {
            return Err(failed(why));
        }

        let decoding = self.decoding()?;
        let mut schemas = Vec::new();
        if let Some(registry) = self.registry()? {
            let mut decoder = Decoder::with(None, decoding.clone());
            for message in &messages {
                let supplied = registry.supply(&mut decoder, &message.value, &message.envelope());
                schemas.extend(supplied.map_err(Error::Invalid)?);
            }
        }
        Ok(Sample { messages, decoding, schemas })
    }
}

/// Returns the messages, and the fetch error that cut them short, if any.
fn first_messages(
    client: &MetadataClient,
    start: Start,
    timeout: Duration,
) -> Result<(Vec<Message>, Option<String>), MetadataError> {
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
    let mut bytes = 0;
    let mut ended = 0;
    let error = client.read(&from, timeout.saturating_sub(began.elapsed()), |fetched| {
        match fetched {
            Fetched::Record(record) if !record.value.is_empty() => {
                bytes += record.value.len();
                messages.push(Message::of(record));
            }
            Fetched::End(_) => ended += 1,
            Fetched::Corrupt(batch) => return ControlFlow::Break(Some(batch.cause)),
            Fetched::Error(why) => return ControlFlow::Break(Some(why)),
            Fetched::Record(_) | Fetched::Partition(..) => {}
        }
        match messages.len() >= SAMPLE_MESSAGES || bytes >= SAMPLE_BYTES || ended >= from.count() {
            true => ControlFlow::Break(None),
            false => ControlFlow::Continue(()),
        }
    })?;
    Ok((messages, error.flatten()))
}

impl Sample {
    /// Finds the fields that the user did not name, as an import does, and says what it chose.
    pub fn choose(
        &self,
        device_fields: &[String],
        time_field: Option<&str>,
    ) -> Result<(ReadingsSpec, Vec<String>)> {
        let mut decoder = self.decoder(None);
        let mut rows = Vec::new();
        let mut keys = Vec::new();
        for message in &self.messages {
            decoder.message(&message.value, &message.envelope());
            if let Rows::Documents(documents) = decoder.finish().rows {
                rows.extend(documents);
            }
            keys.resize(rows.len(), Bson::String(message.key.escape_ascii().to_string()));
        }
        Fields::new(&[], &rows)
            .with_keys(keys)
            .choose_for_topic(device_fields, time_field)
            .map_err(|why| Error::Invalid(format!("in the topic's first messages, {why}")))
    }

    /// The rule that the messages' format brings with it, if most of them have such a format.
    pub fn on_conflict(&self, device_fields: &[String]) -> Option<OnConflict> {
        let lines = self.messages.iter().filter(|it| line_protocol::looks_like(&it.value)).count();
        (2 * lines > self.messages.len()).then(|| line_protocol::on_conflict(device_fields))
    }

    /// A few of the messages, as they would be stored. A rejection's origin is its offset.
    pub fn preview(&self, spec: Option<&ReadingsSpec>) -> Decoded {
        let mut decoder = self.decoder(spec);
        for message in self.messages.iter().take(PREVIEW_MESSAGES) {
            decoder.message(&message.value, &message.envelope());
        }
        decoder.finish()
    }

    fn decoder(&self, spec: Option<&ReadingsSpec>) -> Decoder {
        let mut decoder = Decoder::with(spec, self.decoding.clone());
        self.schemas.iter().for_each(|(id, schema)| decoder.add_schema(*id, schema.clone()));
        decoder
    }
}
