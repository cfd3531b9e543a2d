//! A source's first messages, to choose a new collection's fields by and to show in a dry run.

use std::sync::Arc;

use bson::{Bson, Document};
use sonde_model::{OnConflict, ReadingsSpec};

use super::settings::SourceSettings;
use crate::decode::{
    Decoded, Decoder, Decoding, Envelope, Headers, OwnedHeaders, Rows, Schema, SchemaId,
    line_protocol,
};
use crate::import::Fields;
use crate::{Error, Result};

const SAMPLE_MESSAGES: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;
pub const PREVIEW_MESSAGES: usize = 10;

/// A copy of a message and its envelope.
pub struct SampledMessage {
    /// Where it is in its broker, for the user.
    place: String,
    topic: Option<String>,
    millis: Option<i64>,
    key: Option<Vec<u8>>,
    value: Vec<u8>,
    value_field: Option<String>,
    is_key_chosen: bool,
    is_tombstone: bool,
    headers: OwnedHeaders,
}

impl SampledMessage {
    pub fn new(place: String, value: &[u8], envelope: &Envelope<'_>) -> Self {
        Self {
            place,
            topic: envelope.topic.map(String::from),
            millis: envelope.millis,
            key: envelope.key.map(Vec::from),
            value: value.into(),
            value_field: envelope.value_field.map(String::from),
            is_key_chosen: envelope.is_key_chosen,
            is_tombstone: envelope.is_tombstone,
            headers: envelope.headers.map(Headers::to_vec).unwrap_or_default(),
        }
    }

    pub fn are_enough(messages: &[Self]) -> bool {
        messages.len() >= SAMPLE_MESSAGES
            || messages.iter().map(|it| it.value.len()).sum::<usize>() >= SAMPLE_BYTES
    }

    fn envelope(&self) -> Envelope<'_> {
        Envelope {
            topic: self.topic.as_deref(),
            key: self.key.as_deref(),
            millis: self.millis,
            value_field: self.value_field.as_deref(),
            is_key_chosen: self.is_key_chosen,
            is_tombstone: self.is_tombstone,
            is_record: true,
            headers: Some(&self.headers),
            ..Envelope::default()
        }
    }
}

/// What one message would become.
pub struct Preview {
    pub place: String,
    /// Its documents before the pipeline, if there is one.
    pub before: Vec<Document>,
    pub decoded: Decoded,
}

/// The default is that of an empty topic.
#[derive(Default)]
pub struct Sample {
    messages: Vec<SampledMessage>,
    decoding: Decoding,
    /// The schemas that the messages need.
    schemas: Vec<(SchemaId, Arc<Schema>)>,
}

impl Sample {
    /// It fetches the messages' schemas, and blocks.
    pub(crate) fn new(settings: &SourceSettings, messages: Vec<SampledMessage>) -> Result<Self> {
        let decoding = settings.decoding()?;
        let mut schemas = Vec::new();
        if let Some(registry) = settings.registry()? {
            let mut decoder = Decoder::with(None, decoding.clone());
            for message in &messages {
                let supplied = registry.supply(&mut decoder, &message.value, &message.envelope());
                schemas.extend(supplied.map_err(Error::Invalid)?);
            }
        }
        Ok(Self { messages, decoding, schemas })
    }

    /// Finds the fields that the user did not name, as an import does, and says what it chose.
    pub fn choose(
        &self,
        device_fields: &[String],
        time_field: Option<&str>,
    ) -> Result<(ReadingsSpec, Vec<String>)> {
        let mut rows = Vec::new();
        let mut keys = Vec::new();
        for message in &self.messages {
            if let Rows::Documents(documents) = self.decode(message, None, &self.decoding).rows {
                rows.extend(documents);
            }
            let key = message.key.as_deref().unwrap_or_default();
            keys.resize(rows.len(), Bson::String(key.escape_ascii().to_string()));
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

    /// A few of the messages, as they would be stored.
    pub fn preview(&self, spec: Option<&ReadingsSpec>) -> Vec<Preview> {
        let untransformed = Decoding { transform: None, ..self.decoding.clone() };
        let preview = |message: &SampledMessage| {
            let before = match self.decode(message, None, &untransformed).rows {
                Rows::Documents(all) if self.decoding.transform.is_some() => Vec::from_iter(all),
                _ => Vec::new(),
            };
            Preview {
                place: message.place.clone(),
                before,
                decoded: self.decode(message, spec, &self.decoding),
            }
        };
        self.messages.iter().take(PREVIEW_MESSAGES).map(preview).collect()
    }

    fn decode(
        &self,
        message: &SampledMessage,
        spec: Option<&ReadingsSpec>,
        decoding: &Decoding,
    ) -> Decoded {
        let mut decoder = Decoder::with(spec, decoding.clone());
        self.schemas.iter().for_each(|(id, schema)| decoder.add_schema(*id, schema.clone()));
        decoder.message(&message.value, &message.envelope());
        decoder.finish()
    }
}
