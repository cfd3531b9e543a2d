//! Messages to rows: finds the readings in a message, and sends each down a fast path or, when
//! that declines, the general one.

mod avro;
mod avro_schema;
mod documents;
mod framing;
mod general;
mod groove;
mod limits;
pub mod line_protocol;
mod raw_bson;
mod record_key;
mod repeated_hour;
pub(crate) mod reshape;
mod row;
pub(crate) mod scalar;
mod template;
#[cfg(test)]
mod tests;
mod unwind;

use std::sync::Arc;

use bson::{Bson, Document};
use jiff::tz::TimeZone;
use sonde_cluster::memory::{charge, charge_value};
use sonde_model::{Batch, Origin, Precision, ReadingsSpec, value};

pub use self::avro::{AvroFile, avro_file};
pub use self::documents::Documents;
pub use self::framing::{Headers, Schema, SchemaId};
pub(crate) use self::framing::{KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER};
pub(crate) use self::general::set;
pub use self::limits::MAX_MESSAGE_BYTES;
pub(crate) use self::limits::MAX_READING_BYTES;
use self::limits::{MAX_DOCUMENT_BYTES, MAX_REJECTIONS, Vocabulary};
pub(crate) use self::row::{Role, RowWriter, Slot};
use crate::json;

/// However many values a document of this size has, they take too little memory to reserve for.
const SMALL_BSON_BYTES: usize = 8 << 10;
pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
pub(crate) const UNCLOSED_ARRAY: &str =
    "invalid JSON: the array is not closed, so its end may be missing";

#[derive(Debug)]
pub enum Rows {
    /// Unsettled, in the order sent.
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

/// A reading that cannot be stored.
#[derive(Debug, PartialEq)]
pub struct Rejection {
    /// The `origin` given with its message; in a file, its line, from 1.
    pub origin: u64,
    /// Its place among its message's readings, from 0.
    pub item: u32,
    pub reason: String,
    pub bytes: Vec<u8>,
}

#[derive(Debug)]
pub struct Decoded {
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
}

/// What is known of a message apart from its value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope<'a> {
    pub origin: u64,
    /// The device of a reading that names none.
    pub key: Option<&'a [u8]>,
    /// The time of a reading that has none.
    pub millis: Option<i64>,
    /// The place in a broker of the message's first reading. It goes with `millis`.
    pub place: Option<Origin>,
    /// A Kafka record's key and time were not chosen by the user, so they do not stand in for a
    /// field that the reading seems to have under another name.
    pub is_record: bool,
    /// A Kafka record's, which may name the schemas of its key and its value.
    pub headers: Option<&'a dyn Headers>,
}

impl Envelope<'_> {
    /// The key as a number, if the user gave it and a table's cell would be one: `7`, not `007`.
    #[inline]
    fn numbered_device(&self, is_key_text: bool) -> Option<bson::Bson> {
        use scalar::Scalar::{Int32, Int64};

        let key = self.key.filter(|_| !self.is_record && !is_key_text)?;
        match scalar::number(key)? {
            (number @ (Int32(_) | Int64(_)), length) if length == key.len() => {
                Some(number.to_bson())
            }
            _ => None,
        }
    }
}

/// What the user said about how to read messages.
#[derive(Clone, Debug)]
pub struct Decoding {
    /// For times that state none.
    pub zone: TimeZone,
    /// Of times that are numbers. With `None`, a number's size tells it.
    pub time_unit: Option<Precision>,
    /// The dotted path of an array of readings. Each also gets its message's other fields.
    pub unwind: Option<String>,
    /// Whether a device that the user gave is text even if it is all digits.
    pub is_key_text: bool,
    /// Whether the readings are history, in which a time such as 1970-01-01 is real.
    pub is_historical: bool,
}

impl Default for Decoding {
    fn default() -> Self {
        Self {
            zone: TimeZone::UTC,
            time_unit: None,
            unwind: None,
            is_key_text: false,
            is_historical: false,
        }
    }
}

/// How many readings took something from their envelope.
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
    /// About the memory that `rejections` take.
    rejected_bytes: usize,
    omits_rejected_bytes: bool,
    templates: template::Templates,
    names: raw_bson::Names,
    repeated: repeated_hour::RepeatedHour,
    /// How many readings of the current message have been added or rejected.
    item: u32,
    /// How many of those were rejected.
    rejected: u32,
    vocabulary: Vocabulary,
    decoding: Decoding,
    schemas: framing::Schemas,
    file_schema: Option<Arc<Schema>>,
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

    /// For a sender that still has what it sent, and is told only where the rejected readings are.
    pub fn without_rejected_bytes(self) -> Self {
        Self { omits_rejected_bytes: true, ..self }
    }

    /// Readings that are added from now on are rejected by its watermark.
    pub(crate) fn set_retention(&mut self, retention: sonde_model::Retention) {
        self.row.iter_mut().for_each(|row| row.spec.retention = retention);
    }

    /// Adds JSON text: an object, an array of them, or several lines.
    pub fn json(&mut self, text: &[u8], origin: u64) {
        self.json_in(text, &Envelope { origin, ..Envelope::default() });
    }

    /// Adds one BSON document, or several end to end.
    pub fn bson(&mut self, bytes: &[u8], origin: u64) {
        self.bson_in(bytes, &Envelope { origin, ..Envelope::default() });
    }

    /// Takes what was added so far.
    pub fn finish(&mut self) -> Decoded {
        // These remember the columns of the batch that is leaving.
        (self.templates, self.names, self.vocabulary) = Default::default();
        self.rejected_bytes = 0;
        let rows = match &mut self.row {
            Some(row) => {
                let full = std::mem::replace(row, RowWriter::new(row.spec.clone(), &self.decoding));
                Rows::Readings(full.builder.finish(full.spec.shard_key))
            }
            None => Rows::Documents(std::mem::take(&mut self.documents)),
        };
        Decoded { rows, rejections: std::mem::take(&mut self.rejections) }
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

    pub(crate) fn rejections(&mut self) -> &mut Vec<Rejection> {
        &mut self.rejections
    }

    pub(crate) fn documents(&mut self) -> &mut Documents {
        &mut self.documents
    }

    /// For a format that finds its own leaves.
    pub(crate) fn row_writer(&mut self) -> Option<&mut RowWriter> {
        self.row.as_mut()
    }

    /// Adds a message whose format is not known.
    #[inline]
    pub fn message(&mut self, bytes: &[u8], envelope: &Envelope<'_>) {
        match bytes {
            // Finding a header takes time, and JSON needs none.
            [b'{', .., b'}'] if self.schemas.is_empty() => self.json_in(bytes, envelope),
            _ if let Some(frame) = framing::frame(bytes, envelope) => {
                self.framed(frame, bytes, envelope)
            }
            _ if is_bson(bytes) => self.bson_in(bytes, envelope),
            [0, ..] => self.reject_short_frame(bytes, envelope),
            // Producers written in C may send a string's terminator too.
            [text @ .., b'}' | b']' | b'\n' | b'0'..=b'9', 0] => {
                self.text(&bytes[..=text.len()], envelope)
            }
            _ => self.text(bytes, envelope),
        }
    }

    #[inline]
    fn text(&mut self, text: &[u8], envelope: &Envelope<'_>) {
        match text {
            [b'{' | b'[', ..] => self.json_in(text, envelope),
            _ if line_protocol::is_meant(text) => self.line_protocol(text, envelope),
            _ => self.json_in(text, envelope),
        }
    }

    /// Starts on a message, or rejects it for its size.
    #[inline]
    fn begin(&mut self, message: &[u8], envelope: &Envelope<'_>) -> bool {
        self.restart(message.len());
        let fits = message.len() <= MAX_MESSAGE_BYTES;
        if !fits {
            let most = MAX_MESSAGE_BYTES >> 20;
            let reason = format!("the message is over the limit of {most} MiB; divide it");
            self.reject(reason, message, envelope);
        }
        fits
    }

    #[inline]
    fn restart(&mut self, message_bytes: usize) {
        (self.item, self.rejected) = (0, 0);
        self.vocabulary.begin(self.rows(), message_bytes);
    }

    #[inline]
    pub(crate) fn json_in(&mut self, text: &[u8], envelope: &Envelope<'_>) {
        if !self.begin(text, envelope) {
            return;
        }
        let mut rest = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_start();
        while let Some(&first) = rest.first() {
            let length = if first == b'[' {
                self.array(rest, envelope)
            } else {
                self.value(rest, envelope, next_unindented_object)
            };
            rest = rest[length..].trim_ascii_start();
        }
    }

    /// Adds the lines at the start of `text` that are one reading each, spelled like the last few.
    /// Returns their length and their number.
    #[inline]
    pub(crate) fn usual_lines(&mut self, text: &[u8]) -> (usize, u64) {
        match &mut self.row {
            Some(row) if self.decoding.unwind.is_none() => self.templates.decode_lines(text, row),
            _ => (0, 0),
        }
    }

    /// Adds the items of the array that `text` starts with, and returns its length.
    fn array(&mut self, text: &[u8], envelope: &Envelope<'_>) -> usize {
        let mut rest = &text[1..];
        loop {
            rest = rest.trim_ascii_start();
            match rest.first() {
                Some(b']') => return text.len() - rest.len() + 1,
                Some(b',') => rest = &rest[1..],
                Some(_) => {
                    let rejections = self.rejections.len();
                    rest = &rest[self.value(rest, envelope, json::extent)..];
                    if rest.is_empty() && self.rejections.len() > rejections {
                        return text.len();
                    }
                }
                None => {
                    self.reject(UNCLOSED_ARRAY.into(), text, envelope);
                    return text.len();
                }
            }
        }
    }

    /// Adds the value that `text` starts with as a message of its own, and returns its length.
    pub(crate) fn element(&mut self, text: &[u8], envelope: &Envelope<'_>) -> usize {
        // Only unwinding makes it more than one reading.
        self.restart(if self.decoding.unwind.is_some() { text.len() } else { 0 });
        self.value(text, envelope, json::extent)
    }

    /// Adds the value that `text` starts with, and returns its length. `resume` finds where to
    /// go on after a malformed one.
    #[inline]
    fn value(
        &mut self,
        text: &[u8],
        envelope: &Envelope<'_>,
        resume: fn(&[u8]) -> Option<usize>,
    ) -> usize {
        let Some(path) = self.decoding.unwind.as_ref().filter(|_| text.starts_with(b"{")) else {
            return self.reading(text, envelope, resume);
        };
        let path = path.clone();
        let (length, added) = match json::value_length(text) {
            Ok(length) => (length, self.unwind_json(&text[..length], &path, envelope)),
            Err(error) => (resume(text).unwrap_or(text.len()), Err(error.to_string())),
        };
        match added {
            Ok(()) => length,
            refused => self.settle_first(refused, text, length, envelope),
        }
    }

    /// The same for a value that is one reading.
    #[inline]
    fn reading(
        &mut self,
        text: &[u8],
        envelope: &Envelope<'_>,
        resume: fn(&[u8]) -> Option<usize>,
    ) -> usize {
        if let Some(row) = &mut self.row
            && !self.vocabulary.is_watching(row.builder.batch())
        {
            row.item = self.item;
            for is_retry in [false, true] {
                if let Some(length) = self.templates.decode(text, row, envelope) {
                    self.item += 1;
                    return length;
                }
                if is_retry || self.templates.learn(text, &row.spec).is_none() {
                    break;
                }
            }
        }
        self.general_value(text, envelope, resume)
    }

    fn general_value(
        &mut self,
        text: &[u8],
        envelope: &Envelope<'_>,
        resume: fn(&[u8]) -> Option<usize>,
    ) -> usize {
        let (length, added) = match json::first_value(text, 0) {
            Ok((Bson::Document(document), length)) => {
                (length, self.push(document, Some(&text[..length]), envelope))
            }
            Ok((other, _)) => (resume(text).unwrap_or(text.len()), Err(not_an_object(&other))),
            Err(error) => (resume(text).unwrap_or(text.len()), Err(error.to_string())),
        };
        self.settle_first(added, text, length, envelope)
    }

    pub(crate) fn bson_in(&mut self, mut rest: &[u8], envelope: &Envelope<'_>) {
        if !self.begin(rest, envelope) {
            return;
        }
        while !rest.is_empty() {
            let length = bson_length(rest).unwrap_or(rest.len());
            rest = &rest[self.bson_value(rest, length, envelope)..];
        }
    }

    /// Adds the document in the first `length` of `bytes`, and returns how many are dealt with.
    fn bson_value(&mut self, bytes: &[u8], length: usize, envelope: &Envelope<'_>) -> usize {
        let added = match self.decoding.unwind.clone() {
            Some(path) => match self.unwind_bson(&bytes[..length], &path, envelope) {
                Ok(()) => return length,
                refused => refused,
            },
            None => self.bson_reading(&bytes[..length], envelope),
        };
        self.settle_first(added, bytes, length, envelope)
    }

    fn bson_reading(&mut self, bytes: &[u8], envelope: &Envelope<'_>) -> Result<(), String> {
        limits::check_size(bytes.len(), MAX_READING_BYTES)?;
        if bytes.len() > SMALL_BSON_BYTES {
            let parsed_size = value::parsed_size(bytes).map_err(|error| error.to_string())?;
            charge_value(parsed_size).map_err(|error| error.to_string())?;
        }
        if let Some(row) = &mut self.row
            && !self.vocabulary.is_watching(row.builder.batch())
        {
            row.item = self.item;
            if self.names.decode(bytes, row, envelope).is_some() {
                return Ok(());
            }
        }
        let document = value::parse_document(bytes).map_err(|error| error.to_string())?;
        self.push(document, None, envelope)
    }

    /// Adds a document by the general route, or says why it cannot be stored.
    pub(crate) fn push(
        &mut self,
        document: Document,
        text: Option<&[u8]>,
        envelope: &Envelope<'_>,
    ) -> Result<(), String> {
        let encoded = value::encode(&document).map_err(|error| error.to_string())?;
        let size = encoded.as_bytes().len();
        if let Some(row) = &mut self.row {
            drop(encoded);
            limits::charge_columns(row.builder.batch());
            limits::check_size(size, MAX_READING_BYTES)?;
            row.item = self.item;
            let (repeated, vocabulary) = (&mut self.repeated, &mut self.vocabulary);
            return general::push(
                row,
                repeated,
                vocabulary,
                &self.schemas,
                document,
                text,
                envelope,
            );
        }
        if let Some(Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) =
            document.get("_id")
        {
            return Err(
                "the _id is an array, a regular expression or undefined; send one value".into()
            );
        }
        limits::check_size(size, MAX_DOCUMENT_BYTES)?;
        self.documents.push(encoded);
        Ok(())
    }

    /// Settles the reading in the first `length` bytes of what is left of a message, and returns
    /// how many are dealt with: all of them, once too many readings have been rejected.
    fn settle_first(
        &mut self,
        added: Result<(), String>,
        rest: &[u8],
        length: usize,
        envelope: &Envelope<'_>,
    ) -> usize {
        let (added, length) = match added {
            Err(why) if self.rejected >= MAX_REJECTIONS && length < rest.len() => {
                let also = format!("after {MAX_REJECTIONS} rejections, the rest was not read");
                (Err(format!("{why} ({also})")), rest.len())
            }
            added => (added, length),
        };
        self.settle(added, &rest[..length], envelope);
        length
    }

    fn settle(&mut self, added: Result<(), String>, bytes: &[u8], envelope: &Envelope<'_>) {
        match added {
            Ok(()) => self.item += 1,
            Err(reason) => self.reject(reason, bytes, envelope),
        }
    }

    /// For a format that finds its own records.
    pub(crate) fn reject_line(&mut self, line: u64, reason: String) {
        self.add_rejection(line, 0, reason, &[]);
    }

    fn add_rejection(&mut self, origin: u64, item: u32, reason: String, bytes: &[u8]) {
        self.rejected_bytes += size_of::<Rejection>() + reason.capacity() + bytes.len();
        charge(self.rejected_bytes);
        self.rejections.push(Rejection { origin, item, reason, bytes: bytes.to_vec() });
    }

    fn reject(&mut self, reason: String, bytes: &[u8], envelope: &Envelope<'_>) {
        let bytes = if self.omits_rejected_bytes { &[] } else { bytes };
        self.add_rejection(envelope.origin, self.item, reason, bytes);
        (self.item, self.rejected) = (self.item + 1, self.rejected + 1);
    }
}

/// As a length, the first four bytes of any text exceed 150 MB.
#[inline]
fn is_bson(message: &[u8]) -> bool {
    message.ends_with(&[0]) && bson_length(message).is_some()
}

/// The length of the BSON document that `bytes` start with, if they hold that many.
pub(crate) fn bson_length(bytes: &[u8]) -> Option<usize> {
    let length = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    (5..=bytes.len()).contains(&length).then_some(length)
}

/// An indented object is more likely a part of the malformed one than a reading.
fn next_unindented_object(text: &[u8]) -> Option<usize> {
    memchr::memmem::find(text, b"\n{").filter(|&at| at > 0)
}

fn not_an_object(value: &Bson) -> String {
    let what = match value {
        Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) => "a number",
        Bson::String(_) => "a string",
        Bson::Array(_) => "an array inside an array",
        Bson::Null => "null",
        _ => "a single value",
    };
    format!("this is {what}, not an object; send an object with named fields")
}
