//! Finds the readings in one message, and sends each down the first route that takes it.

use bson::{Bson, Document};
use sonde_model::value;

use super::avro::{self, AvroSchema};
use super::documents::{BsonParser, bson_length, is_bson};
use super::envelope::{Envelope, SchemaId};
use super::error::{DecodeError, Result};
use super::limits::{self, MAX_READING_BYTES, MAX_REJECTIONS};
use super::schema::Kind;
use super::{BYTE_ORDER_MARK, Decoder, general, json, line_protocol, unwind};

/// However many values a document of this size has, they take too little memory to reserve for.
const SMALL_BSON_BYTES: usize = 8 << 10;

/// Finds where to go on in JSON text that starts with a malformed value.
type Resume = fn(&[u8]) -> Option<usize>;

/// Adds the readings of one message to a decoder.
pub(crate) struct MessageReader<'a> {
    decoder: &'a mut Decoder,
    envelope: &'a Envelope<'a>,
    /// How many of the message's readings have been added or rejected.
    item: u32,
    /// How many of those were rejected.
    rejected: u32,
}

impl<'a> MessageReader<'a> {
    /// `bytes` is the message's length, which bounds how many field names it can have.
    #[inline]
    pub(crate) fn new(decoder: &'a mut Decoder, envelope: &'a Envelope<'a>, bytes: usize) -> Self {
        decoder.name_limit.begin(decoder.rows(), bytes);
        Self { decoder, envelope, item: 0, rejected: 0 }
    }

    /// Tells the format from the message's bytes and its headers.
    #[inline]
    pub(super) fn any_format(&mut self, bytes: &[u8]) {
        match bytes {
            // Finding a header takes time, and JSON needs none.
            [b'{', .., b'}'] if self.decoder.schemas.is_empty() => self.json(bytes),
            _ if let Some(frame) = self.envelope.value_frame(bytes) => self.framed(frame, bytes),
            _ if is_bson(bytes) => self.bson(bytes),
            [0, ..] => {
                let reason = "the value is binary, and too short for a schema's id; send JSON, \
                              BSON, Avro or line protocol";
                self.reject(reason.to_owned(), bytes);
            }
            // Producers written in C may send a string's terminator too.
            [.., b'}' | b']' | b'\n' | b'0'..=b'9', 0] => self.text(&bytes[..bytes.len() - 1]),
            _ => self.text(bytes),
        }
    }

    #[inline]
    fn text(&mut self, text: &[u8]) {
        match text {
            [b'{' | b'[', ..] => self.json(text),
            _ if line_protocol::is_meant(text) => self.line_protocol(text),
            _ => self.json(text),
        }
    }

    /// Adds a message that names its schema.
    fn framed(&mut self, (id, payload): (SchemaId, &[u8]), message: &[u8]) {
        let schema = self.decoder.schemas.get(&id).cloned();
        let reason = match schema.as_ref().map(|schema| &schema.0) {
            Some(_) if json::is_whole(payload) => return self.json(payload),
            Some(Kind::Avro(schema)) => match schema.read_message(payload) {
                Ok(value) => return self.avro(value, schema, message),
                Err(why) => format!("invalid Avro: {why:.300}; check it against its schema"),
            },
            Some(Kind::Unusable(reason)) => format!("its schema, {id}, cannot be used: {reason}"),
            None if !json::is_bracketed(payload) => format!(
                "the value is binary, perhaps Avro with the schema {id}; give the source \
                 --schema-registry, or send JSON or BSON"
            ),
            _ => return self.json(payload),
        };
        self.reject(reason, message);
    }

    /// Adds an object, an array of them, or several lines.
    #[inline]
    pub(crate) fn json(&mut self, text: &[u8]) {
        let mut rest = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_start();
        while let Some(&first) = rest.first() {
            let length = match first {
                b'[' => self.json_array(rest),
                _ => self.json_value(rest, next_unindented_object),
            };
            rest = rest[length..].trim_ascii_start();
        }
    }

    /// Adds the items of the array that `text` starts with, and returns its length.
    fn json_array(&mut self, text: &[u8]) -> usize {
        let mut rest = &text[1..];
        loop {
            rest = rest.trim_ascii_start();
            match rest.first() {
                Some(b']') => return text.len() - rest.len() + 1,
                Some(b',') => rest = &rest[1..],
                Some(_) => {
                    let rejected_before = self.rejected;
                    rest = &rest[self.json_value(rest, json::extent)..];
                    if rest.is_empty() && self.rejected > rejected_before {
                        return text.len();
                    }
                }
                None => {
                    self.reject(DecodeError::UnclosedArray, text);
                    return text.len();
                }
            }
        }
    }

    /// Adds the value that `text` starts with, unwound if the user asked. Returns its length.
    #[inline]
    pub(super) fn json_value(&mut self, text: &[u8], resume: Resume) -> usize {
        let unwind = self.decoder.decoding.unwind.as_ref().filter(|_| text.starts_with(b"{"));
        let Some(path) = unwind.cloned() else { return self.json_reading(text, resume) };
        let length = match json::value_length(text) {
            Ok(length) => length,
            Err(error) => return self.reject_first(error, text, resume(text)),
        };
        let unwound = unwind::json(&text[..length], &path, self.shares_id(), |item| match item {
            Ok(reading) => _ = self.json_reading(reading, |_| None),
            Err((bytes, error)) => self.reject(error, bytes),
        });
        unwound.map_or_else(|error| self.reject_first(error, text, Some(length)), |()| length)
    }

    /// Adds the value that `text` starts with as one reading, and returns its length.
    #[inline]
    fn json_reading(&mut self, text: &[u8], resume: Resume) -> usize {
        let Decoder { row, templates, name_limit, .. } = &mut *self.decoder;
        if let Some(row) = row.as_mut().filter(|row| !name_limit.is_near(row.builder.batch())) {
            row.item = self.item;
            for is_retry in [false, true] {
                if let Some(length) = templates.decode(text, row, self.envelope) {
                    self.item += 1;
                    return length;
                }
                if is_retry || templates.learn(text, &row.spec).is_none() {
                    break;
                }
            }
        }
        self.general_json(text, resume)
    }

    pub(super) fn general_json(&mut self, text: &[u8], resume: Resume) -> usize {
        match json::first_value(text, 0) {
            Ok((Bson::Document(document), length)) => {
                let added = self.push(document, Some(&text[..length]));
                self.record(added, text, length)
            }
            Ok((other, _)) => self.reject_first(not_an_object(&other), text, resume(text)),
            Err(error) => self.reject_first(error, text, resume(text)),
        }
    }

    /// Adds one document, or several end to end.
    pub(crate) fn bson(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() {
            let length = bson_length(rest).unwrap_or(rest.len());
            rest = &rest[self.bson_value(rest, length)..];
        }
    }

    /// Adds the document in the first `length` of `bytes`. Returns how many bytes are dealt with.
    fn bson_value(&mut self, bytes: &[u8], length: usize) -> usize {
        let Some(path) = self.decoder.decoding.unwind.clone() else {
            let added = self.bson_reading(&bytes[..length]);
            return self.record(added, bytes, length);
        };
        let unwound = unwind::bson(&bytes[..length], path, self.shares_id(), |item| match item {
            Ok(reading) => {
                let added = self.bson_reading(reading);
                self.record(added, reading, reading.len());
            }
            Err((bytes, error)) => self.reject(error, bytes),
        });
        unwound.map_or_else(|error| self.reject_first(error, bytes, Some(length)), |()| length)
    }

    fn bson_reading(&mut self, bytes: &[u8]) -> Result {
        limits::check_size(bytes.len(), MAX_READING_BYTES)?;
        if bytes.len() > SMALL_BSON_BYTES {
            BsonParser::default().reserve(bytes)?;
        }
        let Decoder { row, bson_reader, name_limit, .. } = &mut *self.decoder;
        if let Some(row) = row.as_mut().filter(|row| !name_limit.is_near(row.builder.batch())) {
            row.item = self.item;
            if bson_reader.decode(bytes, row, self.envelope).is_some() {
                return Ok(());
            }
        }
        self.push(value::parse_document(bytes)?, None)
    }

    /// Whether unwound items get their message's `_id`. In a plain collection they would then
    /// overwrite each other.
    fn shares_id(&self) -> bool {
        self.decoder.row.is_some()
    }

    /// Adds an Avro record, or an array of them. `message` is empty for a record of a file.
    pub(super) fn avro(&mut self, value: avro::Value, schema: &AvroSchema, message: &[u8]) {
        // Avro's field names are in its schema, so its length does not bound their number.
        self.decoder.name_limit.begin(self.decoder.rows(), usize::MAX);
        let time_field = self.decoder.row.as_ref().map(|row| row.spec.time_field.as_str());
        let unwind = self.decoder.decoding.unwind.as_deref();
        let readings = match schema.to_bson(value, time_field, unwind) {
            Ok(Bson::Array(items)) => items,
            Ok(one) => vec![one],
            Err(reason) => return self.reject(reason, message),
        };
        let before = self.decoder.rejections.len();
        for reading in readings {
            let bytes = match &reading {
                Bson::Document(document) => document.to_vec().map_err(|error| error.to_string()),
                other => Err(not_an_object(other)),
            };
            match bytes {
                Ok(bytes) => _ = self.bson_value(&bytes, bytes.len()),
                Err(reason) => self.reject(reason, reading.to_string().as_bytes()),
            }
        }
        // A lone reading's rejection keeps the message. One of several has no bytes of its own
        // there, so it keeps its BSON.
        let rejections = &mut self.decoder.rejections[before..];
        if let (1, [only], [_, ..]) = (self.item, rejections, message) {
            only.bytes = message.to_vec();
        }
    }

    /// Adds one line of InfluxDB's line protocol, or several.
    pub(crate) fn line_protocol(&mut self, text: &[u8]) {
        // A line names its own device, and a tag called `time` is not its time.
        let envelope = Envelope { key: None, is_record: false, ..*self.envelope };
        let mut reader = MessageReader::new(self.decoder, &envelope, text.len());
        let mut rest = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii();
        let mut lines = line_protocol::LineReader::default();
        while !rest.is_empty() {
            let (document, mut length) = lines.read_first(rest, reader.decoder);
            if let Some(document) = document {
                let added = document.and_then(|document| reader.push(document, None));
                length = reader.record(added, rest, length);
            }
            rest = rest[length..].trim_ascii_start();
        }
    }

    /// Adds a document by the general route. `text` is the JSON that it came from, if it did.
    pub(crate) fn push(&mut self, document: Document, text: Option<&[u8]>) -> Result {
        self.decoder.row.iter_mut().for_each(|row| row.item = self.item);
        general::push(self.decoder, document, text, self.envelope)
    }

    /// Counts the reading in the first `length` bytes of `rest` as added, or rejects it. Returns
    /// how many bytes are dealt with.
    #[inline]
    pub(super) fn record(&mut self, added: Result, rest: &[u8], length: usize) -> usize {
        if let Err(error) = added {
            return self.reject_first(error, rest, Some(length));
        }
        self.item += 1;
        length
    }

    /// Rejects the first `length` bytes of `rest`, and returns how many that is. All of `rest`
    /// goes if the length is unknown, or if too many readings have been rejected.
    fn reject_first(
        &mut self,
        error: impl Into<DecodeError>,
        rest: &[u8],
        length: Option<usize>,
    ) -> usize {
        let length = length.unwrap_or(rest.len());
        if self.rejected >= MAX_REJECTIONS && length < rest.len() {
            let also = format!("after {MAX_REJECTIONS} rejections, the rest was not read");
            self.reject(format!("{} ({also})", error.into()), rest);
            return rest.len();
        }
        self.reject(error, &rest[..length]);
        length
    }

    pub(super) fn reject(&mut self, error: impl Into<DecodeError>, bytes: &[u8]) {
        self.decoder.reject(self.envelope.origin, self.item, error.into(), bytes);
        self.item += 1;
        self.rejected += 1;
    }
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
