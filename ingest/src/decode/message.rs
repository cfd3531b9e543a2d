//! Finds the readings in one message, and sends each down the first route that takes it.

use bson::{Bson, Document};
use sonde_model::value;

use super::avro::{self, AvroSchema};
use super::documents::{BsonParser, bson_length, is_bson};
use super::envelope::{Envelope, SchemaId};
use super::error::{DecodeError, Result};
use super::limits::{self, MAX_READING_BYTES, MAX_REJECTIONS};
use super::protobuf::{self, ProtobufType};
use super::schema::Kind;
use super::{BYTE_ORDER_MARK, Decoder, general, json, line_protocol, scalar, transform, unwind};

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
    /// How many readings beyond one the pipeline made of the last.
    extra_items: u32,
}

impl<'a> MessageReader<'a> {
    /// `bytes` is the message's length, which bounds how many field names it can have.
    #[inline]
    pub(crate) fn new(decoder: &'a mut Decoder, envelope: &'a Envelope<'a>, bytes: usize) -> Self {
        decoder.name_limit.begin(decoder.rows(), bytes);
        Self { decoder, envelope, item: 0, rejected: 0, extra_items: 0 }
    }

    /// Tells the format from the message's bytes and its headers.
    #[inline]
    pub(super) fn any_format(&mut self, bytes: &[u8]) {
        match bytes {
            _ if self.decoder.decoding.protobuf.is_some() => self.described(bytes),
            // Finding a header takes time, and JSON needs none.
            [b'{', .., b'}'] if self.decoder.schemas.is_empty() => self.json(bytes),
            _ if let Some(frame) = self.envelope.value_frame(bytes) => self.framed(frame, bytes),
            _ if is_bson(bytes) => self.bson(bytes),
            _ if let Some(field) = self.envelope.value_field => self.bare(field, bytes),
            [0, ..] => {
                let reason = "the value is binary, and too short for a schema's id; send JSON, \
                              BSON, Avro, Protobuf or line protocol";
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

    /// Adds a number or a boolean that came alone, as the value of `field`.
    fn bare(&mut self, field: &str, message: &[u8]) {
        let name = serde_json::Value::from(field).to_string();
        let value = scalar::bare_value(message).unwrap_or_default();
        let before = self.decoder.rejections.len();
        self.json_reading(&[b"{", name.as_bytes(), b":", &value, b"}"].concat(), |_| None);
        self.keep_whole(before, message);
    }

    /// Adds a message of a source that was given a Protobuf descriptor.
    fn described(&mut self, message: &[u8]) {
        let Some(given) = self.decoder.decoding.protobuf.clone() else { return };
        match self.envelope.value_frame(message) {
            _ if self.envelope.is_tombstone => {}
            Some(frame) if self.decoder.schemas.contains_key(&frame.0) => {
                self.framed(frame, message)
            }
            Some((_, payload)) => {
                let body = protobuf::split_indexes(self.envelope.after_value_schema(), payload);
                self.protobuf(body.map(|(_, body)| (given, body)), message);
            }
            None => self.protobuf(Ok((given, message)), message),
        }
    }

    fn protobuf(&mut self, found: Result<(ProtobufType, &[u8]), String>, message: &[u8]) {
        let spec = self.decoder.row.as_ref().filter(|row| row.decoding.transform.is_none());
        let (spec, unwind) = (spec.map(|row| &row.spec), self.decoder.decoding.unwind.as_deref());
        match found.and_then(|(of, body)| of.read(body, spec, unwind)) {
            Ok(document) => self.converted(vec![document.into()], message),
            Err(reason) => self.reject(reason, message),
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
            Some(Kind::Protobuf(file)) => {
                let found = protobuf::find(file, self.envelope.after_value_schema(), payload);
                return self.protobuf(found, message);
            }
            Some(Kind::Unusable(reason)) => format!("its schema, {id}, cannot be used: {reason}"),
            None if !json::is_bracketed(payload) => format!(
                "the value is binary, perhaps Avro or Protobuf with the schema {id}; give the source \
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
        let Decoder { row, templates, transform_templates, name_limit, decoding, .. } =
            &mut *self.decoder;
        if let Some(row) = row.as_mut().filter(|row| !name_limit.is_near(row.builder.batch())) {
            row.item = self.item;
            if let Some(transform) = &decoding.transform {
                let Some((length, is_dropped)) =
                    transform_templates.decode(transform, text, row, self.envelope)
                else {
                    return self.general_json(text, resume);
                };
                self.decoder.skipped += u64::from(is_dropped);
                self.item += 1;
                return length;
            }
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
        let parsed = match self.decoder.decoding.transform {
            Some(_) => json::first_exact_value(text),
            None => json::first_value(text, 0),
        };
        match parsed {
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
        let Decoder { row, bson_reader, name_limit, decoding, .. } = &mut *self.decoder;
        if let Some(row) = row.as_mut().filter(|row| !name_limit.is_near(row.builder.batch()))
            && decoding.transform.is_none()
        {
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
        let row = self.decoder.row.as_ref().filter(|row| row.decoding.transform.is_none());
        let time_field = row.map(|row| row.spec.time_field.as_str());
        match schema.to_bson(value, time_field, self.decoder.decoding.unwind.as_deref()) {
            Ok(Bson::Array(items)) => self.converted(items, message),
            Ok(one) => self.converted(vec![one], message),
            Err(reason) => self.reject(reason, message),
        }
    }

    /// Adds the readings that a message with a schema was converted to.
    fn converted(&mut self, readings: Vec<Bson>, message: &[u8]) {
        // The field names are in the schema, so the message's length does not bound their number.
        self.decoder.name_limit.begin(self.decoder.rows(), usize::MAX);
        let (before, is_lone) = (self.decoder.rejections.len(), readings.len() == 1);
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
        // One of several readings has no bytes of its own in the message, so it keeps its BSON.
        if self.item == 1 || is_lone && self.decoder.decoding.unwind.is_none() {
            self.keep_whole(before, message);
        }
    }

    /// Gives the message's own bytes to its only rejection, which would be the one at `first`.
    fn keep_whole(&mut self, first: usize, message: &[u8]) {
        if let ([only], [_, ..]) = (&mut self.decoder.rejections[first..], message) {
            only.bytes = message.to_vec();
        }
    }

    /// Adds one line of InfluxDB's line protocol, or several.
    pub(crate) fn line_protocol(&mut self, text: &[u8]) {
        // A line names its own device, and a tag called `time` is not its time.
        let key = self.envelope.key.filter(|_| self.decoder.decoding.transform.is_some());
        let envelope = Envelope { key, is_record: false, ..*self.envelope };
        let mut reader = MessageReader::new(self.decoder, &envelope, text.len());
        let mut rest = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii();
        let mut lines = line_protocol::LineReader::default();
        while !rest.is_empty() {
            rest = rest[reader.line(rest, &mut lines)..].trim_ascii_start();
        }
    }

    /// Adds the line that `text` starts with, and returns its length.
    #[inline]
    pub(super) fn line(&mut self, text: &[u8], lines: &mut line_protocol::LineReader) -> usize {
        let Decoder { row, series, name_limit, .. } = &mut *self.decoder;
        if let Some(row) = row.as_mut().filter(|row| !name_limit.is_near(row.builder.batch()))
            && let Some(length) = series.decode(text, row, self.envelope)
        {
            self.item += 1;
            return length;
        }
        self.general_line(text, lines)
    }

    pub(super) fn general_line(
        &mut self,
        text: &[u8],
        lines: &mut line_protocol::LineReader,
    ) -> usize {
        let (document, length) = lines.read_first(text, self.decoder);
        let Some(document) = document else { return length };
        let added = document.and_then(|document| self.push(document, None));
        self.record(added, text, length)
    }

    /// Adds a document by the general route. `text` is the JSON that it came from, if it did.
    pub(crate) fn push(&mut self, mut document: Document, text: Option<&[u8]>) -> Result {
        if let Some(transform) = self.decoder.decoding.transform.clone() {
            if let Some((text, row)) = text.zip(self.decoder.row.as_ref()) {
                transform::keep_time_exact(&mut document, text, row);
            }
            let (made, outcome) =
                transform::push(self.decoder, &transform, document, self.item, self.envelope);
            self.extra_items = made.saturating_sub(1);
            return outcome;
        }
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
        self.next_item();
        length
    }

    #[inline]
    fn next_item(&mut self) {
        self.item += 1 + std::mem::take(&mut self.extra_items);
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
        self.next_item();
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
