//! The schemas that a registry has supplied.

use std::sync::Arc;

use foldhash::HashMap;
use prost_reflect::FileDescriptor;

use super::avro::AvroSchema;
use super::envelope::SchemaId;
use super::protobuf_schema;

pub(super) type Schemas = HashMap<SchemaId, Arc<Schema>>;

/// What a schema registry says of an id.
#[derive(Debug)]
pub struct Schema(pub(super) Kind);

#[derive(Debug)]
pub(super) enum Kind {
    Avro(Box<AvroSchema>),
    /// JSON describes itself, so the schema's text is not needed.
    Json,
    Protobuf(FileDescriptor),
    Unusable(String),
}

impl Schema {
    /// `kind` is the registry's `schemaType`. `references` are the names and texts of the schemas
    /// that this one names, directly or not, in any order.
    pub fn parse(kind: &str, text: &str, references: &[(String, String)]) -> Result<Self, String> {
        match kind.to_ascii_uppercase().as_str() {
            "AVRO" | "" => Ok(Self(Kind::Avro(AvroSchema::parse(text, references)?.into()))),
            "JSON" => Ok(Self(Kind::Json)),
            "PROTOBUF" => Ok(Self(Kind::Protobuf(protobuf_schema::compile(text, references)?))),
            _ => Err(format!(
                "the schema type \"{kind:.40}\" is not supported; send Avro, Protobuf or JSON"
            )),
        }
    }

    /// A schema whose messages are rejected, for this reason.
    pub fn unusable(reason: String) -> Self {
        Self(Kind::Unusable(reason))
    }
}
