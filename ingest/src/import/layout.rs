//! How a file is to be decoded: its format, its device and time, and how it writes them.

use std::borrow::Cow;

use sonde_model::ReadingsSpec;

use super::format::Format;
use super::input::line_ends;
use super::json_time::{self, JoinedFields};
use super::time_format::TimeFormat;
use crate::decode::{Decoder, Decoding, Envelope, MessageReader};

/// All that a thread needs to decode a part of the file.
#[derive(Default)]
pub(super) struct Layout {
    pub format: Format,
    /// `None` for a plain collection.
    pub spec: Option<ReadingsSpec>,
    /// The device of rows that name none.
    pub device: Option<String>,
    /// The field that says what each row measures, in a table with a row for each value.
    pub metric_field: Option<String>,
    pub decoding: Decoding,
    /// `None` if the decoder can read the times as they are.
    pub time_format: Option<TimeFormat>,
    pub joined_fields: Option<JoinedFields>,
}

impl Layout {
    pub(super) fn decoder(&self) -> Decoder {
        Decoder::with(self.spec.as_ref(), self.decoding.clone()).without_rejected_bytes()
    }

    /// The spec with the names that the file has for the device and the time, before the pipeline.
    pub(super) fn input_spec(&self) -> Option<ReadingsSpec> {
        let spec = self.spec.clone()?;
        let device_fields = spec.device_fields.iter().map(|it| self.input_field(it)).collect();
        Some(ReadingsSpec { device_fields, time_field: self.input_field(&spec.time_field), ..spec })
    }

    /// The file's name for a stored field. For one that the pipeline computes, no file has that name.
    pub(super) fn input_field(&self, stored: &str) -> String {
        self.decoding.source_of(stored).unwrap_or_else(|| format!("${stored}"))
    }

    pub(super) fn envelope(&self) -> Envelope<'_> {
        Envelope { key: self.device.as_deref().map(str::as_bytes), ..Envelope::default() }
    }

    /// Adds whole records, numbering their lines from 0. Returns how many lines they take.
    pub(super) fn decode(&self, records: &[u8], decoder: &mut Decoder) -> u64 {
        let envelope = self.envelope();
        let field = self.spec.as_ref().map(|spec| self.input_field(&spec.time_field));
        let time = self.time_format.as_ref().zip(field.as_deref());
        if let Format::Csv(table) = &self.format {
            return table.decode(records, self.time_format.as_ref(), decoder, envelope);
        } else if time.is_none() && self.joined_fields.is_none() {
            return self.format.decode(records, decoder, envelope);
        }
        self.format.each_object(records, |origin, object| {
            let object = self.with_joined_time(object).and_then(|object| match time {
                Some((format, field)) => json_time::to_iso(object, field, format),
                None => Ok(object),
            });
            match object {
                Ok(object) => {
                    decoder.read(&object, &Envelope { origin, ..envelope }, MessageReader::json)
                }
                Err(reason) => decoder.reject(origin, 0, reason.into(), &[]),
            }
        });
        line_ends(records)
    }

    /// A JSON object with its whole time in one field.
    pub(super) fn with_joined_time<'t>(&self, object: &'t [u8]) -> Result<Cow<'t, [u8]>, String> {
        match &self.joined_fields {
            Some(fields) => fields.apply(object).map(Cow::Owned),
            None => Ok(object.into()),
        }
    }
}
