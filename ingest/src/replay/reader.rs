//! Decodes a letter's bytes with its source's current settings, and the user's corrections.

use sonde_model::ReadingsSpec;

use super::ReplayOptions;
use crate::Result;
use crate::decode::{Decoded, Decoder, Decoding, Envelope, RejectionKind};
use crate::kafka::{Registry, SourceSettings};
use crate::letters::{Letter, LetterKind};

/// For the letters of one topic, or those of migrations.
pub(super) struct Reader {
    /// For a message that was rejected whole, if the messages hold arrays of readings.
    unwinding: Option<Decoder>,
    /// For any other, and for an item that had been unwound when it was rejected.
    flat: Decoder,
    registry: Option<Registry>,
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
                && matches!(&decoded.rejections[..], [only] if only.kind == RejectionKind::NoArray);
            if !has_no_array || letter.kind == LetterKind::NoArray {
                return Ok(decoded);
            }
        }
        decode(&mut self.flat)
    }
}
