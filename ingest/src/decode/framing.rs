//! Confluent's framing: a zero, a schema's id in four bytes, then Avro or JSON.

use std::sync::Arc;

use super::avro::AvroSchema;
use super::{Decoder, Envelope, is_bson};
use crate::json;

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

impl Decoder {
    /// The id of the schema that a message needs, if it has not been added.
    #[inline]
    pub fn wanted_schema(&self, message: &[u8]) -> Option<u32> {
        let (id, payload) = unframe(message)?;
        (!self.schemas.contains_key(&id) && !is_bson(message) && !is_json(payload)).then_some(id)
    }

    pub fn add_schema(&mut self, id: u32, schema: Arc<Schema>) {
        self.schemas.insert(id, schema);
    }

    /// Adds a message that starts with a zero.
    pub(super) fn framed(&mut self, message: &[u8], envelope: &Envelope<'_>) {
        if !self.begin(message, envelope) {
            return;
        }
        let Some((id, payload)) = unframe(message) else {
            let reason = "the value is binary, and too short for a schema's id; send JSON, BSON, \
                          Avro or line protocol";
            return self.reject(reason.into(), message, envelope);
        };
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

#[inline]
fn unframe(message: &[u8]) -> Option<(u32, &[u8])> {
    let (id, payload) = message.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), payload))
}

fn is_bracketed(payload: &[u8]) -> bool {
    matches!(payload.trim_ascii(), [b'{' | b'[', .., b'}' | b']'])
}

/// Avro may well start and end with brackets, but will not be well-formed between them.
fn is_json(payload: &[u8]) -> bool {
    let mut jiter = json::parser(payload);
    is_bracketed(payload) && jiter.next_skip().and_then(|()| jiter.finish()).is_ok()
}
