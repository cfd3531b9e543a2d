//! What comes with a message apart from its value: its key, its time and its schema's id.
//!
//! Confluent's framing names a schema with a zero and an id of four bytes, before the payload.
//! Newer serializers put that in a header of the record instead, where it may also be a one and a
//! GUID of sixteen bytes.

use std::fmt;
use std::ops::Range;

use apache_avro::Uuid;
use sonde_model::Origin;

use super::documents::is_bson;
use super::scalar::{self, Scalar};

pub(crate) const KEY_SCHEMA_HEADER: &str = "__key_schema_id";
pub(crate) const VALUE_SCHEMA_HEADER: &str = "__value_schema_id";

/// Registries count their ids up from 1, or from 100,001 in Confluent's cloud.
const LIKELY_IDS: Range<u32> = 1..1 << 20;
/// One hash or UUID in 256 begins with a zero, and the registry should not be asked about each.
const POSSIBLE_IDS: Range<u32> = 0..1 << 24;

/// Each header's name and its value, which may be null.
pub type OwnedHeaders = Vec<(String, Option<Vec<u8>>)>;

/// A Kafka record's headers, or an MQTT message's user properties.
pub trait Headers: fmt::Debug {
    /// The value of the last header with this name, unless it is null.
    fn last(&self, name: &str) -> Option<&[u8]>;

    fn to_vec(&self) -> OwnedHeaders;
}

impl<Name: AsRef<str> + fmt::Debug, Value: AsRef<[u8]> + fmt::Debug> Headers
    for Vec<(Name, Option<Value>)>
{
    fn last(&self, name: &str) -> Option<&[u8]> {
        self.iter().rfind(|header| header.0.as_ref() == name)?.1.as_ref().map(Value::as_ref)
    }

    fn to_vec(&self) -> OwnedHeaders {
        let own = |(name, value): &(Name, Option<Value>)| {
            (name.as_ref().into(), value.as_ref().map(|value| value.as_ref().into()))
        };
        self.iter().map(own).collect()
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

#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope<'a> {
    /// Identifies the message in its rejections: an offset, or a line.
    pub origin: u64,
    /// The device of a reading that names none.
    pub key: Option<&'a [u8]>,
    /// The time of a reading that has none.
    pub millis: Option<i64>,
    /// The place in a broker of the message's first reading. It goes with `millis`.
    pub place: Option<Origin>,
    pub topic: Option<&'a str>,
    /// The field for a message that is a bare number, where one is a reading.
    pub value_field: Option<&'a str>,
    /// Whether the user said where a record's device is, which then is its key.
    pub is_key_chosen: bool,
    /// Whether this came from a broker. The user did not choose its key and time, so they do not
    /// stand in for a field that the reading seems to have under another name.
    pub is_record: bool,
    /// Whether the value is null. One that is only empty is a Protobuf message of all defaults.
    pub is_tombstone: bool,
    /// A Kafka record's headers, which may name the schemas of its key and its value.
    pub headers: Option<&'a dyn Headers>,
}

impl<'a> Envelope<'a> {
    /// The device that the user gave. As in a table's cell, `7` is a number and `007` is text.
    #[inline]
    pub(super) fn given_device(&self, is_key_text: bool) -> Option<Scalar<'a>> {
        let key = self.key?;
        Some(scalar::whole_integer(key).filter(|_| !is_key_text).unwrap_or(Scalar::Text(key)))
    }

    /// The schema that a value names, and its payload. A header wins, as in Confluent's clients.
    #[inline]
    pub(super) fn value_frame<'m>(&self, message: &'m [u8]) -> Option<(SchemaId, &'m [u8])> {
        if let Some(id) = self.schema_in(VALUE_SCHEMA_HEADER) {
            return (!message.is_empty()).then_some((id, message));
        }
        let (id, payload) = unframe(message).filter(|_| !is_bson(message))?;
        Some((SchemaId::Number(id), payload))
    }

    /// What follows the schema's id in the value's header, where Protobuf names its message type.
    pub(super) fn after_value_schema(&self) -> Option<&'a [u8]> {
        self.after_schema_in(VALUE_SCHEMA_HEADER)
    }

    pub(super) fn after_key_schema(&self) -> Option<&'a [u8]> {
        self.after_schema_in(KEY_SCHEMA_HEADER)
    }

    fn after_schema_in(&self, header: &str) -> Option<&'a [u8]> {
        let rest = match self.headers?.last(header)? {
            [1, guid @ ..] => guid.get(size_of::<Uuid>()..),
            name => unframe(name).map(|(_, rest)| rest),
        };
        rest.filter(|rest| !rest.is_empty())
    }

    /// The schema that the key names, in a header or in its first bytes, and its payload.
    #[inline]
    pub(super) fn key_frame(&self) -> Option<(SchemaId, &'a [u8])> {
        let key = self.key?;
        if let Some(schema) = self.schema_in(KEY_SCHEMA_HEADER) {
            return Some((schema, key));
        }
        match unframe(key)? {
            // Most Java longs begin with a zero too.
            (id, payload) if key.len() == size_of::<i64>() => {
                LIKELY_IDS.contains(&id).then_some((SchemaId::Unconfirmed(id), payload))
            }
            (_, []) => None,
            (id, payload) => POSSIBLE_IDS.contains(&id).then_some((SchemaId::Number(id), payload)),
        }
    }

    #[inline]
    fn schema_in(&self, header: &str) -> Option<SchemaId> {
        match self.headers?.last(header)? {
            [1, guid @ ..] => Some(SchemaId::Guid(Uuid::from_bytes(*guid.first_chunk()?))),
            name => unframe(name).map(|(id, _)| SchemaId::Number(id)),
        }
    }
}

/// The schema id that `bytes` start with, and the rest of them.
#[inline]
fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, payload) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), payload))
}
