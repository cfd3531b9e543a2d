//! Messages to rows: finds the readings in a message, and sends each down a fast path or, when
//! that declines, the general one.

mod general;
mod raw_bson;
mod row;
pub(crate) mod scalar;
mod template;
#[cfg(test)]
mod tests;

use bson::{Bson, Document};
use jiff::tz::TimeZone;
use sonde_model::{Batch, ReadingsSpec, value};

pub(crate) use self::general::set;
pub(crate) use self::row::{Role, RowWriter, Slot};
use crate::json;

pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
pub(crate) const UNCLOSED_ARRAY: &str =
    "invalid JSON: the array is not closed, so its end may be missing";
/// A plain collection's limit, less room for an `_id` that is added later.
const MAX_DOCUMENT_BYTES: usize = (16 << 20) - 512;

#[derive(Debug)]
pub enum Rows {
    /// Unsettled, in the order sent.
    Readings(Batch),
    /// For a plain collection.
    Documents(Vec<Document>),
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
pub(crate) struct Envelope<'a> {
    pub origin: u64,
    /// The device of a reading that names none.
    pub key: Option<&'a [u8]>,
    /// The time of a reading that has none.
    pub millis: Option<i64>,
    /// A Kafka record's key and time were not chosen by the user, so they do not stand in for a
    /// field that the reading seems to have under another name.
    pub is_record: bool,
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
    documents: Vec<Document>,
    rejections: Vec<Rejection>,
    templates: template::Templates,
    names: raw_bson::Names,
    repeated: general::RepeatedHour,
    /// How many readings of the current message have been added or rejected.
    item: u32,
}

impl Decoder {
    /// For a readings collection, or with `None` for a plain one.
    pub fn new(spec: Option<&ReadingsSpec>) -> Self {
        Self::in_zone(spec, TimeZone::UTC)
    }

    pub(crate) fn in_zone(spec: Option<&ReadingsSpec>, zone: TimeZone) -> Self {
        Self { row: spec.map(|spec| RowWriter::new(spec.clone(), zone)), ..Self::default() }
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
        (self.templates, self.names) = Default::default();
        let rows = match &mut self.row {
            Some(row) => {
                let full =
                    std::mem::replace(row, RowWriter::new(row.spec.clone(), row.zone.clone()));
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

    pub(crate) fn counts(&self) -> Counts {
        self.row.as_ref().map(|row| row.counts).unwrap_or_default()
    }

    pub(crate) fn rejections(&mut self) -> &mut Vec<Rejection> {
        &mut self.rejections
    }

    pub(crate) fn documents(&mut self) -> &mut [Document] {
        &mut self.documents
    }

    /// For a format that finds its own leaves.
    pub(crate) fn row_writer(&mut self) -> Option<&mut RowWriter> {
        self.row.as_mut()
    }

    /// Adds a message whose format is not known.
    #[inline]
    pub(crate) fn message(&mut self, bytes: &[u8], envelope: &Envelope<'_>) {
        // As a length, the first four bytes of any JSON text exceed 150 MB.
        if bytes.ends_with(&[0]) && bson_length(bytes).is_some() {
            return self.bson_in(bytes, envelope);
        }
        match bytes {
            // Confluent's framing: a zero and a schema's id.
            [0, _, _, _, _, text @ ..]
                if matches!(text, [b'{' | b'[', .., b'}' | b']' | b'\n']) =>
            {
                self.json_in(text, envelope);
            }
            [0, ..] => {
                self.item = 0;
                let reason = "the value is binary, perhaps Avro or Protobuf; send JSON or BSON";
                self.reject(reason.into(), bytes, envelope);
            }
            // Producers written in C may send a string's terminator too.
            [text @ .., b'}' | b']' | b'\n', 0] => self.json_in(&bytes[..=text.len()], envelope),
            _ => self.json_in(bytes, envelope),
        }
    }

    #[inline]
    pub(crate) fn json_in(&mut self, text: &[u8], envelope: &Envelope<'_>) {
        self.item = 0;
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
        self.item = 0;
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
        if let Some(row) = &mut self.row {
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
        self.settle(added, &text[..length], envelope);
        length
    }

    fn bson_in(&mut self, mut rest: &[u8], envelope: &Envelope<'_>) {
        self.item = 0;
        while !rest.is_empty() {
            let (bytes, after) = rest.split_at(bson_length(rest).unwrap_or(rest.len()));
            let added =
                match self.row.as_mut().and_then(|row| self.names.decode(bytes, row, envelope)) {
                    Some(()) => Ok(()),
                    None => value::parse_document(bytes)
                        .map_err(|error| error.to_string())
                        .and_then(|document| self.push(document, None, envelope)),
                };
            self.settle(added, bytes, envelope);
            rest = after;
        }
    }

    /// Adds a document by the general route, or says why it cannot be stored.
    pub(crate) fn push(
        &mut self,
        document: Document,
        text: Option<&[u8]>,
        envelope: &Envelope<'_>,
    ) -> Result<(), String> {
        if let Some(row) = &mut self.row {
            return general::push(row, &mut self.repeated, document, text, envelope);
        }
        if let Some(Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) =
            document.get("_id")
        {
            return Err(
                "the _id is an array, a regular expression or undefined; send one value".into()
            );
        }
        if document.to_vec().map_err(|error| error.to_string())?.len() > MAX_DOCUMENT_BYTES {
            return Err("the document reaches the limit of 16 MiB; divide it".into());
        }
        self.documents.push(document);
        Ok(())
    }

    fn settle(&mut self, added: Result<(), String>, bytes: &[u8], envelope: &Envelope<'_>) {
        match added {
            Ok(()) => self.item += 1,
            Err(reason) => self.reject(reason, bytes, envelope),
        }
    }

    fn reject(&mut self, reason: String, bytes: &[u8], envelope: &Envelope<'_>) {
        let (origin, item) = (envelope.origin, self.item);
        self.rejections.push(Rejection { origin, item, reason, bytes: bytes.to_vec() });
        self.item += 1;
    }
}

/// The length of the BSON document that `bytes` start with, if they hold that many.
fn bson_length(bytes: &[u8]) -> Option<usize> {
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
