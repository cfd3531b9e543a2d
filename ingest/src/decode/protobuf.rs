//! Reads Protobuf messages, and converts them to BSON.
//!
//! In Confluent's framing the schema's id names a file, and *message indexes* follow it to name a type
//! in that file: `[1, 0]` is the first type nested in the second. They are zigzag varints after their
//! count, and a count of 0 stands for `[0]`.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document};
use jiff::Timestamp;
use prost::encoding::decode_varint;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FileDescriptor, Kind, MapKey, MessageDescriptor,
    ReflectMessage, Value,
};
use sonde_cluster::memory::{charge, charge_value};
use sonde_model::ReadingsSpec;
use sonde_model::value::parsed_bytes;

use super::protobuf_schema::MAX_SCHEMA_BYTES;
use super::scalar::{self, Scalar};

const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// What one byte of a message can grow to as the library reads it.
const GROWTH: usize = size_of::<Value>();
/// An empty message takes two bytes, and has a default for each field of its type.
const MAX_VALUES: usize = 1_000_000;
const MAX_DEPTH: usize = 32;
/// Keeps the fields that the schema lacks, as they came.
const UNKNOWN_FIELDS: &str = "_unknownFields";

#[derive(Clone, Debug)]
pub struct ProtobufType(MessageDescriptor);

impl ProtobufType {
    /// A type in an encoded `FileDescriptorSet`. With no name, it is the only one of the last file
    /// that no other refers to.
    pub fn new(descriptors: &[u8], name: Option<&str>) -> Result<Self, String> {
        if descriptors.len() > MAX_SCHEMA_BYTES {
            return Err(
                "--proto is over the limit of 1 MiB; describe only the messages sent".into()
            );
        }
        let pool = DescriptorPool::decode(descriptors).map_err(|why| {
            format!(
                "--proto cannot be read ({:.200}); give a .proto file, or one from protoc \
                 --include_imports --descriptor_set_out",
                why.to_string()
            )
        })?;
        let own = Vec::from_iter(pool.files().last().iter().flat_map(FileDescriptor::messages));
        let is_part = |part: &MessageDescriptor| {
            let mut fields = own.iter().filter(|it| *it != part).flat_map(|it| it.fields());
            fields.any(|field| field.kind().as_message() == Some(part))
        };
        let found: Vec<_> = match name.map(|name| name.trim_start_matches('.')) {
            Some(name) if let Some(exact) = pool.get_message_by_name(name) => vec![exact],
            Some(name) => pool.all_messages().filter(|it| it.name() == name).collect(),
            None => own.iter().filter(|it| !is_part(it)).cloned().collect(),
        };
        if let [only] = &found[..] {
            return Ok(Self(only.clone()));
        }
        let names = Vec::from_iter(own.iter().map(MessageDescriptor::full_name));
        Err(format!("name the messages' type with --proto-message; --proto has {names:?}"))
    }

    /// `spec` and `unwind` locate the readings' own devices and times.
    pub(super) fn read(
        &self,
        body: &[u8],
        spec: Option<&ReadingsSpec>,
        unwind: Option<&str>,
    ) -> Result<Document, String> {
        if body.len() > MAX_MESSAGE_BYTES {
            return Err("the Protobuf message is over the limit of 4 MiB; divide it".into());
        }
        charge_value(body.len() * GROWTH).map_err(|why| why.to_string())?;
        let message = DynamicMessage::decode(self.0.clone(), body).map_err(|why| {
            format!(
                "invalid Protobuf: {:.300}; check that it is a {}",
                why.to_string(),
                self.0.full_name()
            )
        })?;
        Conversion { spec, unwind, path: String::new(), values: 0 }.fields(&message, 0)
    }
}

/// The message indexes, from the schema's header if that has them, and the message itself.
pub(super) fn split_indexes<'m>(
    header: Option<&'m [u8]>,
    payload: &'m [u8],
) -> Result<(Vec<usize>, &'m [u8]), String> {
    let mut rest = header.unwrap_or(payload);
    let mut next = || {
        let zigzag = decode_varint(&mut rest).ok().filter(|number| number % 2 == 0)?;
        usize::try_from(zigzag / 2).ok()
    };
    let indexes = match next() {
        Some(0) => Some(vec![0]),
        Some(count @ ..=MAX_DEPTH) => (0..count).map(|_| next()).collect(),
        _ => None,
    };
    let indexes = indexes.ok_or("invalid Protobuf: no message indexes follow the schema's id")?;
    Ok((indexes, if header.is_some() { payload } else { rest }))
}

/// The type that a framed message names in its schema's file, and the message itself.
pub(super) fn find<'m>(
    file: &FileDescriptor,
    header: Option<&'m [u8]>,
    payload: &'m [u8],
) -> Result<(ProtobufType, &'m [u8]), String> {
    let (indexes, body) = split_indexes(header, payload)?;
    let outermost = file.messages().nth(indexes[0]);
    let found = indexes[1..].iter().fold(outermost, |outer, &at| outer?.child_messages().nth(at));
    let missing =
        || format!("its schema has no message at the indexes {indexes:?}; check the producer");
    Ok((ProtobufType(found.ok_or_else(missing)?), body))
}

struct Conversion<'a> {
    spec: Option<&'a ReadingsSpec>,
    unwind: Option<&'a str>,
    /// Of the value at hand, with a dot before each name.
    path: String,
    values: usize,
}

impl Conversion<'_> {
    /// The path of the value at hand within its reading.
    fn field(&self) -> &str {
        let path = self.path.strip_prefix('.').unwrap_or_default();
        self.unwind.and_then(|it| path.strip_prefix(it)?.strip_prefix('.')).unwrap_or(path)
    }

    /// A field with no presence is not sent when it is zero, so it gets that value here.
    fn fields(&mut self, message: &DynamicMessage, depth: usize) -> Result<Document, String> {
        let mut document = Document::new();
        let above = self.path.len();
        for field in message.descriptor().fields() {
            self.path.extend([".", field.name()]);
            let value = message.get_field(&field);
            let is_device =
                |spec: &ReadingsSpec| spec.device_fields.iter().any(|it| it == self.field());
            let is_absent = !message.has_field(&field)
                && (field.supports_presence()
                    || value.as_str().is_some() && self.spec.is_some_and(is_device));
            if !is_absent {
                document.insert(field.name(), self.value(&value, &field.kind(), depth + 1)?);
            }
            self.path.truncate(above);
        }
        for (extension, value) in message.extensions() {
            document.insert(extension.name(), self.value(value, &extension.kind(), depth + 1)?);
        }
        let mut unknown = Vec::new();
        message.unknown_fields().for_each(|field| field.encode(&mut unknown));
        document.extend((!unknown.is_empty()).then(|| (UNKNOWN_FIELDS.into(), binary(unknown))));
        Ok(document)
    }

    fn value(&mut self, value: &Value, kind: &Kind, depth: usize) -> Result<Bson, String> {
        self.values += 1;
        if depth > MAX_DEPTH || self.values > MAX_VALUES {
            return Err(format!(
                "the Protobuf message has over {MAX_VALUES} values, or nests over {MAX_DEPTH} levels \
                 deep; divide it"
            ));
        } else if self.values.is_multiple_of(1 << 12) {
            charge(self.values * (parsed_bytes::FIELD + parsed_bytes::VALUE));
        }
        Ok(match value {
            Value::Bool(flag) => (*flag).into(),
            Value::I32(number) => (*number).into(),
            Value::I64(number) => Scalar::integer(*number).to_bson(),
            Value::U32(number) => scalar::unsigned((*number).into()),
            Value::U64(number) => scalar::unsigned(*number),
            Value::F32(number) => scalar::widen(*number).into(),
            Value::F64(number) => (*number).into(),
            Value::String(text) => text.into(),
            Value::Bytes(bytes) => binary(bytes.to_vec()),
            Value::EnumNumber(number) => {
                match kind.as_enum().and_then(|it| it.get_value(*number)) {
                    Some(known) if known.full_name() == "google.protobuf.NULL_VALUE" => Bson::Null,
                    Some(known) => known.name().into(),
                    None => (*number).into(),
                }
            }
            Value::Message(message) => self.message(message, depth)?,
            Value::List(items) => items
                .iter()
                .map(|item| self.value(item, kind, depth + 1))
                .collect::<Result<_, _>>()?,
            Value::Map(entries) => {
                let of =
                    kind.as_message().map_or(Kind::Bool, |it| it.map_entry_value_field().kind());
                // The library's order is random, and a replay must give the same reading.
                let mut entries = Vec::from_iter(entries);
                entries.sort_unstable_by_key(|entry| entry.0);
                let fields = entries
                    .into_iter()
                    .map(|(key, value)| Ok((key_text(key), self.value(value, &of, depth + 1)?)));
                fields.collect::<Result<Document, String>>()?.into()
            }
        })
    }

    /// Google's well-known types become the values that they stand for.
    fn message(&mut self, message: &DynamicMessage, depth: usize) -> Result<Bson, String> {
        let fields = self.fields(message, depth)?;
        let number =
            |name| fields.get(name).and_then(|it| it.as_i64().or(it.as_i32().map(i64::from)));
        let nanos = number("seconds").zip(number("nanos"));
        let nanos =
            nanos.map(|(seconds, nanos)| i128::from(seconds) * 1_000_000_000 + i128::from(nanos));
        Ok(match (message.descriptor().full_name().strip_prefix("google.protobuf."), nanos) {
            (Some("Timestamp"), Some(nanos)) => self.time(nanos),
            (Some("Duration"), Some(nanos)) => (nanos as f64 / 1e9).into(),
            (Some(name), _)
                if (name.ends_with("Value") || name == "Struct") && fields.len() <= 1 =>
            {
                fields.into_iter().next().map_or(Bson::Null, |(_, only)| only)
            }
            _ => fields.into(),
        })
    }

    /// A date, but text for a reading's own time that has more than milliseconds.
    fn time(&self, nanos: i128) -> Bson {
        let is_own = self.spec.is_some_and(|spec| spec.time_field == self.field());
        let exact = i64::try_from(nanos).ok().filter(|nanos| is_own && nanos % 1_000_000 != 0);
        match exact.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok()) {
            Some(time) => time.to_string().into(),
            None => {
                let millis = nanos.div_euclid(1_000_000).clamp(i64::MIN.into(), i64::MAX.into());
                DateTime::from_millis(millis as i64).into()
            }
        }
    }
}

fn key_text(key: &MapKey) -> String {
    match key {
        MapKey::Bool(flag) => flag.to_string(),
        MapKey::I32(number) => number.to_string(),
        MapKey::I64(number) => number.to_string(),
        MapKey::U32(number) => number.to_string(),
        MapKey::U64(number) => number.to_string(),
        MapKey::String(text) => text.clone(),
    }
}

fn binary(bytes: Vec<u8>) -> Bson {
    Binary { subtype: BinarySubtype::Generic, bytes }.into()
}
