//! Confluent's framing, which names the schema of a record's value or key.
//!
//! The name is a zero and an id of four bytes, before the Avro or JSON. Newer serializers put it in
//! a header of the record instead, where it may also be a one and a GUID of sixteen bytes.

use std::fmt;
use std::sync::Arc;

use apache_avro::Uuid;
use foldhash::HashMap;

use super::avro::AvroSchema;
use super::{Decoder, Envelope, is_bson, record_key};
use crate::json;

pub(crate) const KEY_SCHEMA_HEADER: &str = "__key_schema_id";
pub(crate) const VALUE_SCHEMA_HEADER: &str = "__value_schema_id";

/// A Kafka record's headers.
pub trait Headers: fmt::Debug {
    /// The value of the last header with this name, unless it is null.
    fn last(&self, name: &str) -> Option<&[u8]>;
}

impl<Name: AsRef<str> + fmt::Debug, Value: AsRef<[u8]> + fmt::Debug> Headers
    for Vec<(Name, Option<Value>)>
{
    fn last(&self, name: &str) -> Option<&[u8]> {
        self.iter().rfind(|header| header.0.as_ref() == name)?.1.as_ref().map(Value::as_ref)
    }
}

/// How a registry knows a schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Number(u32),
    Guid(Uuid),
    /// The number in a key of eight bytes, which is a Java long if the registry does not know it.
    Unconfirmed(u32),
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(id) | Self::Unconfirmed(id) => id.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

pub(super) type Schemas = HashMap<SchemaId, Arc<Schema>>;

/// What a schema registry says of an id.
#[derive(Debug)]
pub struct Schema(pub(super) Kind);

#[derive(Debug)]
pub(super) enum Kind {
    Avro(Box<AvroSchema>),
    /// JSON describes itself, so the schema's text is not needed.
    Json,
    Unusable(String),
}

impl Schema {
    /// `kind` is the registry's `schemaType`. `references` are the texts of the schemas that this
    /// one names, directly or not, in any order.
    pub fn parse(kind: &str, text: &str, references: &[String]) -> Result<Self, String> {
        match kind.to_ascii_uppercase().as_str() {
            "AVRO" | "" => Ok(Self(Kind::Avro(AvroSchema::parse(text, references)?.into()))),
            "JSON" => Ok(Self(Kind::Json)),
            "PROTOBUF" => Err("Protobuf is not supported; send Avro or JSON".into()),
            _ => Err(format!("the schema type \"{kind:.40}\" is not supported; send Avro or JSON")),
        }
    }

    /// A schema whose messages are rejected, for this reason.
    pub fn unusable(reason: String) -> Self {
        Self(Kind::Unusable(reason))
    }
}

impl Envelope<'_> {
    /// The schema that the header of this name holds.
    #[inline]
    pub(super) fn schema_in(&self, header: &str) -> Option<SchemaId> {
        match self.headers?.last(header)? {
            [1, guid @ ..] => Some(SchemaId::Guid(Uuid::from_bytes(*guid.first_chunk()?))),
            name => unframe(name).map(|(id, _)| SchemaId::Number(id)),
        }
    }
}

impl Decoder {
    /// A schema that a message or its key needs, and that has not been added. Add it, and ask again.
    #[inline]
    pub fn wanted_schema(&self, message: &[u8], envelope: &Envelope<'_>) -> Option<SchemaId> {
        let is_wanted = |(id, payload): &(SchemaId, &[u8])| {
            !self.schemas.contains_key(id) && !is_json(payload) && !message.is_empty()
        };
        let of_value = frame(message, envelope).filter(is_wanted);
        of_value.or_else(|| record_key::frame(envelope).filter(is_wanted)).map(|(id, _)| id)
    }

    pub fn add_schema(&mut self, id: SchemaId, schema: Arc<Schema>) {
        self.schemas.insert(id, schema);
    }

    pub(super) fn reject_short_frame(&mut self, message: &[u8], envelope: &Envelope<'_>) {
        self.restart(message.len());
        let reason = "the value is binary, and too short for a schema's id; send JSON, BSON, Avro \
                      or line protocol";
        self.reject(reason.into(), message, envelope);
    }

    /// Adds a message that names its schema.
    pub(super) fn framed(
        &mut self,
        (id, payload): (SchemaId, &[u8]),
        message: &[u8],
        envelope: &Envelope<'_>,
    ) {
        if !self.begin(message, envelope) {
            return;
        }
        let schema = self.schemas.get(&id).cloned();
        let reason = match schema.as_ref().map(|schema| &schema.0) {
            Some(Kind::Avro(schema)) if !is_json(payload) => {
                return self.avro(payload, schema, message, envelope);
            }
            Some(Kind::Unusable(reason)) if !is_json(payload) => {
                format!("its schema, {id}, cannot be used: {reason}")
            }
            None if !is_bracketed(payload) => format!(
                "the value is binary, perhaps Avro with the schema {id}; give the source \
                 --schema-registry, or send JSON or BSON"
            ),
            _ => return self.json_in(payload, envelope),
        };
        self.reject(reason, message, envelope);
    }
}

/// The schema that a value names, and its payload. A header comes first, as in Confluent's clients.
#[inline]
pub(super) fn frame<'m>(
    message: &'m [u8],
    envelope: &Envelope<'_>,
) -> Option<(SchemaId, &'m [u8])> {
    match envelope.schema_in(VALUE_SCHEMA_HEADER) {
        Some(id) => (!message.is_empty()).then_some((id, message)),
        None => {
            let (id, payload) = unframe(message).filter(|_| !is_bson(message))?;
            Some((SchemaId::Number(id), payload))
        }
    }
}

/// The schema id that `bytes` start with, and the rest of them.
#[inline]
pub(super) fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, payload) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), payload))
}

fn is_bracketed(payload: &[u8]) -> bool {
    matches!(payload.trim_ascii(), [b'{' | b'[', .., b'}' | b']'])
}

/// Avro may well start and end with brackets, but will not be well-formed between them.
fn is_json(payload: &[u8]) -> bool {
    is_bracketed(payload)
        && json::value_length(payload).is_ok_and(|length| length == payload.trim_ascii_end().len())
}
