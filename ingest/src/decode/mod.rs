//! Turns messages (JSON, BSON, Avro, Protobuf, line protocol) into the rows of a batch.
//!
//! A [`Decoder`] gathers many messages into one batch. For each, a [`MessageReader`] finds the
//! readings and tries these routes in order:
//!
//! | Route | Takes | Files |
//! |---|---|---|
//! | Typed template | JSON with the keys and types of the last messages | `typed_template` |
//! | Template | JSON with keys seen before | `template`, `row` |
//! | BSON reader | Most BSON, with its keys in any order | `raw_bson`, `name_tree`, `row` |
//! | Series | Line protocol with no escapes | `series`, `row` |
//! | Compiled pipeline | JSON under a `--pipeline`, with keys seen before | `transform`, `row` |
//! | General | Anything, by way of a `Document` | `json`, `general` |
//!
//! The general route defines what every input means, and words every rejection. The fast paths
//! write straight into columns and never reject a reading: they decline it, and the next route
//! decides. Property tests hold the routes equal.
//!
//! For example, `[{"deviceId":"a","timestamp":1}, {"timestamp":2}]` teaches the decoder a template
//! and adds one row through it. The second item has no device, so it reaches the general route and
//! becomes a [`Rejection`] with `item: 1`.

mod avro;
mod avro_schema;
mod documents;
mod envelope;
mod error;
mod general;
pub(crate) mod json;
mod limits;
pub mod line_protocol;
mod measurements;
mod message;
mod name_tree;
mod protobuf;
mod protobuf_schema;
mod raw_bson;
mod record_key;
mod repeated_hour;
pub(crate) mod reshape;
mod row;
pub(crate) mod scalar;
mod schema;
mod series;
mod template;
#[cfg(test)]
mod tests;
mod transform;
mod typed_template;
mod unwind;

use std::mem;
use std::sync::Arc;

use jiff::tz::TimeZone;
use sonde_cluster::memory::charge;
use sonde_model::{Batch, Precision, ReadingsSpec};
use sonde_query::Transform;

pub use self::avro::{AvroFile, AvroSchema, avro_file};
pub use self::documents::{BsonParser, Documents};
pub(crate) use self::documents::{bson_length, set};
pub use self::envelope::{Envelope, Headers, OwnedHeaders, SchemaId};
pub(crate) use self::envelope::{KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER};
pub use self::error::{DecodeError, Rejection, RejectionKind};
pub use self::limits::MAX_MESSAGE_BYTES;
pub use self::measurements::{Measurement, Measurements};
pub(crate) use self::message::MessageReader;
pub use self::protobuf::ProtobufType;
pub use self::protobuf_schema::descriptor_set;
pub(crate) use self::row::{Role, RowWriter, Slot};
pub use self::schema::Schema;
pub use self::transform::parse_pipeline;

pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug)]
pub enum Rows {
    /// In the order sent, with any duplicates.
    Readings(Batch),
    /// For a plain collection.
    Documents(Documents),
}

impl Rows {
    pub fn len(&self) -> usize {
        match self {
            Self::Readings(batch) => batch.len(),
            Self::Documents(documents) => documents.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

#[derive(Debug)]
pub struct Decoded {
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
    /// How many rows the pipeline dropped.
    pub skipped: u64,
}

/// The user's settings for reading messages.
#[derive(Clone, Debug)]
pub struct Decoding {
    /// For times that state no zone.
    pub zone: TimeZone,
    /// The unit of times that are numbers. With `None`, a number's size tells it.
    pub time_unit: Option<Precision>,
    /// The dotted path of an array of readings. Each also gets its message's other fields.
    pub unwind: Option<String>,
    /// Whether a device that the user gave is text even if it is all digits.
    pub is_key_text: bool,
    /// Whether the readings are history, in which a time such as 1970-01-01 is real.
    pub is_historical: bool,
    /// How many of `time_unit` a line's timestamp counts in, as 60 seconds for minutes.
    pub line_time_step: i64,
    /// The user's `--pipeline`.
    pub transform: Option<Arc<Transform>>,
    /// The type of the messages that name no schema, if they are Protobuf.
    pub protobuf: Option<ProtobufType>,
}

impl Default for Decoding {
    fn default() -> Self {
        Self {
            zone: TimeZone::UTC,
            time_unit: None,
            unwind: None,
            is_key_text: false,
            is_historical: false,
            line_time_step: 1,
            transform: None,
            protobuf: None,
        }
    }
}

impl Decoding {
    /// The field of a message that is stored as `field`. `None` if the pipeline computes that.
    pub(crate) fn source_of(&self, field: &str) -> Option<String> {
        self.transform.as_ref().map_or_else(|| Some(field.into()), |it| it.source_of(field))
    }
}

/// How many readings took their device or their time from their envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counts {
    pub device_from_key: u64,
    pub time_from_record: u64,
}

/// Gathers messages into rows. It can be used again after [`Self::finish`].
#[derive(Default)]
pub struct Decoder {
    /// `None` for a plain collection, whose rows are `documents`.
    row: Option<RowWriter>,
    documents: Documents,
    rejections: Vec<Rejection>,
    /// Roughly the memory that `rejections` take.
    rejected_bytes: usize,
    omits_rejected_bytes: bool,
    skipped: u64,
    /// Roughly the memory of the documents that the pipeline has made.
    transformed_bytes: usize,
    transform_templates: transform::Templates,
    series: series::SeriesCache,
    templates: template::Templates,
    bson_reader: raw_bson::BsonReader,
    repeated_hour: repeated_hour::RepeatedHour,
    name_limit: limits::NameLimit,
    decoding: Decoding,
    schemas: schema::Schemas,
}

impl Decoder {
    /// For a readings collection, or with `None` for a plain one.
    pub fn new(spec: Option<&ReadingsSpec>) -> Self {
        Self::with(spec, Decoding::default())
    }

    pub fn with(spec: Option<&ReadingsSpec>, decoding: Decoding) -> Self {
        let row = spec.map(|spec| RowWriter::new(spec.clone(), &decoding));
        Self { row, decoding, ..Self::default() }
    }

    /// Leaves [`Rejection::bytes`] empty, for a sender that still has what it sent.
    pub fn without_rejected_bytes(self) -> Self {
        Self { omits_rejected_bytes: true, ..self }
    }

    /// From now on, rejects the readings that have expired under `retention`.
    pub(crate) fn set_retention(&mut self, retention: sonde_model::Retention) {
        self.row.iter_mut().for_each(|row| row.spec.retention = retention);
    }

    /// Adds JSON text: an object, an array of them, or several lines.
    pub fn json(&mut self, text: &[u8], origin: u64) {
        self.read(text, &Envelope { origin, ..Envelope::default() }, MessageReader::json);
    }

    /// Adds one BSON document, or several end to end.
    pub fn bson(&mut self, bytes: &[u8], origin: u64) {
        self.read(bytes, &Envelope { origin, ..Envelope::default() }, MessageReader::bson);
    }

    /// Adds a message whose format is not known.
    #[inline]
    pub fn message(&mut self, bytes: &[u8], envelope: &Envelope<'_>) {
        self.read(bytes, envelope, MessageReader::any_format);
    }

    /// Adds a record of an Avro container file, or an array of them.
    pub fn avro(&mut self, value: avro::Value, schema: &AvroSchema, envelope: &Envelope<'_>) {
        MessageReader::new(self, envelope, 0).avro(value, schema, &[]);
    }

    /// Adds a message with the reader's method for its format, or rejects it for its size.
    #[inline]
    pub(crate) fn read<'a>(
        &'a mut self,
        message: &[u8],
        envelope: &'a Envelope<'a>,
        format: impl FnOnce(&mut MessageReader<'a>, &[u8]),
    ) {
        let mut reader = MessageReader::new(self, envelope, message.len());
        if message.len() > MAX_MESSAGE_BYTES {
            return reader.reject(DecodeError::MessageTooLarge, message);
        }
        format(&mut reader, message);
    }

    /// Adds the JSON value that `text` starts with as a message of its own. Returns its length.
    pub(crate) fn element(&mut self, text: &[u8], envelope: &Envelope<'_>) -> usize {
        // Only unwinding makes it more than one reading.
        let message_bytes = if self.decoding.unwind.is_some() { text.len() } else { 0 };
        MessageReader::new(self, envelope, message_bytes).json_value(text, json::extent)
    }

    /// Adds lines of JSON from the start of `text`, for as long as they fit the typed template.
    /// Returns their length and their number.
    #[inline]
    pub(crate) fn typed_lines(&mut self, text: &[u8]) -> (usize, u64) {
        match &mut self.row {
            Some(row) if self.decoding.unwind.is_none() => self.templates.decode_lines(text, row),
            _ => (0, 0),
        }
    }

    /// Records that the reading at `item` in the message from `origin` cannot be stored.
    pub(crate) fn reject(&mut self, origin: u64, item: u32, error: DecodeError, bytes: &[u8]) {
        let bytes = if self.omits_rejected_bytes { Vec::new() } else { bytes.to_vec() };
        let reason = error.to_string();
        self.rejected_bytes += size_of::<Rejection>() + reason.capacity() + bytes.len();
        charge(self.rejected_bytes);
        self.rejections.push(Rejection { origin, item, kind: error.kind(), reason, bytes });
    }

    /// A schema that a message or its key needs and the decoder lacks. Add it, and ask again.
    #[inline]
    pub fn wanted_schema(&self, message: &[u8], envelope: &Envelope<'_>) -> Option<SchemaId> {
        let is_wanted = |(id, payload): &(SchemaId, &[u8])| {
            !self.schemas.contains_key(id) && !json::is_whole(payload) && !message.is_empty()
        };
        let of_value = envelope.value_frame(message).filter(is_wanted);
        of_value.or_else(|| envelope.key_frame().filter(is_wanted)).map(|(id, _)| id)
    }

    pub fn add_schema(&mut self, id: SchemaId, schema: Arc<Schema>) {
        self.schemas.insert(id, schema);
    }

    /// Takes what was added so far.
    pub fn finish(&mut self) -> Decoded {
        // These refer to the columns of the batch that is leaving.
        (self.templates, self.bson_reader, self.name_limit) = Default::default();
        (self.transform_templates, self.series) = Default::default();
        (self.rejected_bytes, self.transformed_bytes) = (0, 0);
        let rows = match &mut self.row {
            Some(row) => {
                let full = mem::replace(row, RowWriter::new(row.spec.clone(), &self.decoding));
                let mut batch = full.builder.finish(full.spec.shard_key);
                if full.spec.sorts_fields {
                    batch.sort_fields(&full.spec);
                }
                Rows::Readings(batch)
            }
            None => Rows::Documents(mem::take(&mut self.documents)),
        };
        Decoded {
            rows,
            rejections: mem::take(&mut self.rejections),
            skipped: mem::take(&mut self.skipped),
        }
    }

    #[inline]
    pub(crate) fn rows(&self) -> usize {
        self.row.as_ref().map_or(self.documents.len(), |row| row.builder.batch().len())
    }

    /// Whether the rows have so many distinct field names that they should be taken now.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.row.as_ref().is_some_and(|row| limits::is_crowded(row.builder.batch()))
    }

    pub(crate) fn counts(&self) -> Counts {
        self.row.as_ref().map(|row| row.counts).unwrap_or_default()
    }

    pub(crate) fn transformed_bytes(&self) -> usize {
        self.transformed_bytes
    }

    pub(crate) fn skipped(&self) -> u64 {
        self.skipped
    }

    pub(crate) fn rejections(&mut self) -> &mut Vec<Rejection> {
        &mut self.rejections
    }

    pub(crate) fn documents(&mut self) -> &mut Documents {
        &mut self.documents
    }

    /// For CSV, whose fast path lies outside this module. `None` if rows must be documents first.
    pub(crate) fn row_writer(&mut self) -> Option<&mut RowWriter> {
        self.row.as_mut().filter(|_| self.decoding.transform.is_none())
    }
}
