//! Decodes a letter's bytes as its source would now, but for what the user says was wrong.

use sonde_model::ReadingsSpec;

use super::ReplayOptions;
use super::letter::{Letter, lacks_array};
use crate::decode::{Decoded, Decoder, Decoding, Envelope};
use crate::kafka::Registry;
use crate::{Result, SourceSettings};

/// For the letters of one topic, or those of migrations.
pub(super) struct Reader {
    /// For a message that was rejected whole, if the messages hold arrays of readings.
    unwinding: Option<Decoder>,
    /// For any other, and for an item that had been unwound when it was rejected.
    flat: Decoder,
    registry: Option<Registry>,
    /// Nothing stands in for a field that the user says is there.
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
            uses_key: options.device_fields.is_empty(),
            uses_time: options.time_field.is_none(),
        })
    }

    /// Fails only if the schema registry does. It blocks.
    pub fn read(&mut self, letter: &Letter<'_>) -> Result<Decoded> {
        let envelope = Envelope {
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
            decoder.message(&letter.bytes, &envelope);
            Ok(decoder.finish())
        };
        if let Some(unwinding) = &mut self.unwinding {
            let decoded = decode(unwinding)?;
            let has_no_array = decoded.rows.is_empty()
                && matches!(&decoded.rejections[..], [only] if lacks_array(&only.reason));
            if !has_no_array || lacks_array(letter.reason) {
                return Ok(decoded);
            }
        }
        decode(&mut self.flat)
    }
}
