//! Decodes a letter's bytes with its source's current settings, and the user's corrections.

use sonde_model::ReadingsSpec;

use super::ReplayOptions;
use crate::Result;
use crate::decode::{
    Decoded, Decoder, Decoding, Envelope, MessageReader, RejectionKind, bson_length,
};
use crate::letters::{Letter, LetterKind};
use crate::mqtt::TopicFilter;
use crate::source::registry::Registry;
use crate::source::settings::SourceSettings;

/// For the letters of one source, or those of migrations.
pub(super) struct Reader {
    /// For a message that was rejected whole, if the messages hold arrays of readings.
    unwinding: Option<Decoder>,
    /// For any other, and for an item that had been unwound when it was rejected.
    flat: Decoder,
    registry: Option<Registry>,
    /// For an MQTT source.
    filter: Option<TopicFilter>,
    /// The record's key and time stand in for missing fields, unless the user names the fields.
    uses_key: bool,
    uses_time: bool,
}

impl Reader {
    pub fn new(
        spec: Option<&ReadingsSpec>,
        source: Option<&SourceSettings>,
        options: &ReplayOptions,
    ) -> Result<Self> {
        let source = source.cloned().unwrap_or_default();
        let settings = SourceSettings {
            timezone: options.timezone.clone().or(source.timezone),
            time_unit: options.time_unit.or(source.time_unit),
            unwind: options.unwind.clone().or(source.unwind).filter(|path| !path.is_empty()),
            ..source
        };
        let decoding = settings.decoding()?;
        Ok(Self {
            unwinding: decoding.unwind.is_some().then(|| Decoder::with(spec, decoding.clone())),
            flat: Decoder::with(spec, Decoding { unwind: None, ..decoding }),
            registry: settings.registry()?,
            filter: settings.is_mqtt().then(|| TopicFilter::of(&settings)),
            uses_key: options.device_fields.is_empty(),
            uses_time: options.time_field.is_none(),
        })
    }

    /// Fails only if the schema registry does. It blocks.
    pub fn read(&mut self, letter: &Letter<'_>) -> Result<Decoded> {
        let named = self.filter.as_ref().zip(letter.topic);
        let envelope = Envelope {
            topic: letter.topic,
            value_field: named.and_then(|(filter, topic)| filter.names(topic, &letter.bytes).field),
            is_key_chosen: self.filter.as_ref().is_some_and(TopicFilter::is_device_chosen),
            key: letter.key.filter(|_| self.uses_key),
            millis: letter.millis.filter(|_| self.uses_time),
            place: letter.place(),
            is_record: letter.topic.is_some(),
            headers: Some(&letter.headers),
            ..Envelope::default()
        };
        let decode = |decoder: &mut Decoder| -> Result<Decoded> {
            if let Some(registry) = &self.registry {
                registry
                    .supply(decoder, &letter.bytes, &envelope)
                    .map_err(sonde_cluster::Error::Unavailable)?;
            }
            match letter.is_part && bson_length(&letter.bytes) == Some(letter.bytes.len()) {
                // An item of a message with a schema was kept as BSON.
                true => decoder.read(&letter.bytes, &envelope, MessageReader::bson),
                false => decoder.message(&letter.bytes, &envelope),
            }
            Ok(decoder.finish())
        };
        if let Some(unwinding) = &mut self.unwinding {
            let decoded = decode(unwinding)?;
            let has_no_array = decoded.rows.is_empty()
                && matches!(&decoded.rejections[..], [only] if only.kind == RejectionKind::NoArray);
            if !has_no_array || letter.kind == LetterKind::NoArray {
                return Ok(decoded);
            }
        }
        decode(&mut self.flat)
    }
}
