//! The device id that a Kafka record's key holds.
//!
//! A key is bytes, and no part of a record says which serializer wrote them. They are tried as
//! Confluent's framing, as JSON, as text, and as the big-endian `int` or `long` that Java writes.
//! Anything else is refused, since raw bytes would make a device that no other route could name.

use bson::{Bson, Document};

use super::documents::get;
use super::envelope::{Envelope, SchemaId};
use super::scalar::{self, Scalar};
use super::schema::{Kind, Schemas};
use super::{json, protobuf};

/// How Kafka Connect's StringConverter begins a key with fields: `Struct{id=a}`.
const STRUCT_START: &str = "Struct{";

/// The id in a key that needs neither a schema nor a parser. The fast paths take only these.
#[inline]
pub(super) fn simple_id<'k>(envelope: &Envelope<'k>) -> Option<Scalar<'k>> {
    let key = envelope.key?;
    if envelope.key_frame().is_some() {
        return None;
    }
    match text(key).map(str::as_bytes) {
        Some(quoted @ [b'"', ..]) => scalar::plain_string(quoted)
            .filter(|id| !id.is_empty() && id.len() + 2 == quoted.len())
            .map(Scalar::Text),
        Some([b'{' | b'[', ..] | [.., b'}'] | b"null") => None,
        Some(id) if id.starts_with(STRUCT_START.as_bytes()) => None,
        Some(id) => Some(Scalar::Text(id)),
        None => java_integer(key),
    }
}

/// The value that the key gives the device field `field`. The error says what is wrong with the key.
pub(super) fn id(envelope: &Envelope<'_>, field: &str, schemas: &Schemas) -> Result<Bson, String> {
    let key = envelope.key.unwrap_or_default();
    let Some((schema, payload)) = envelope.key_frame() else {
        return pick(unframed(key)?, field);
    };
    let kind = schemas.get(&schema).map(|schema| &schema.0);
    let framed = match kind {
        Some(Kind::Avro(avro)) => avro.read_key(payload),
        Some(Kind::Protobuf(file)) => protobuf::find(file, envelope.after_key_schema(), payload)
            .and_then(|(of, body)| of.read(body, None, None).map(Bson::Document))
            .map_err(|why| format!("cannot be read: {why}")),
        Some(Kind::Json) => whole_json(payload).ok_or_else(|| "is not valid JSON".into()),
        // Framed JSON needs no schema, but Avro's bytes can pass for a number.
        _ if let Some(value) = whole_json(payload).filter(|it| it.as_i32().is_none()) => Ok(value),
        Some(Kind::Unusable(why)) => {
            Err(format!("has the schema {schema}, which is unusable: {why}"))
        }
        None => Err(format!("may have the schema {schema}; give the source --schema-registry")),
    };
    match framed.and_then(|value| pick(value, field)) {
        // With no registry to ask, two letters of Avro or three digits of JSON stay in doubt.
        Err(_)
            if matches!(schema, SchemaId::Unconfirmed(_))
                && (kind.is_some() || !is_id(payload)) =>
        {
            unframed(key)
        }
        outcome => outcome,
    }
}

/// Whether the three bytes after a possible schema id look like a short id in Avro or JSON.
fn is_id(payload: &[u8]) -> bool {
    match payload {
        [4, letters @ ..] => letters.iter().all(u8::is_ascii_alphanumeric),
        digits => digits.iter().all(u8::is_ascii_digit),
    }
}

fn unframed(key: &[u8]) -> Result<Bson, String> {
    let Some(text) = text(key) else {
        let refusal = || "is binary, and not a Java int or long or in Confluent's framing".into();
        return java_integer(key).map(Scalar::to_bson).ok_or_else(refusal);
    };
    if let Some(members) = text.strip_prefix(STRUCT_START) {
        let refusal = || "is a Struct{..} that is cut off, empty or nested".into();
        return struct_fields(members).map(Bson::Document).ok_or_else(refusal);
    }
    // Digits stay text, as a string serializer sent them.
    let may_be_json = text.starts_with(['"', '{', '[']) || text == "null";
    match may_be_json.then(|| whole_json(text.as_bytes())).flatten() {
        Some(value) => Ok(value),
        // Brackets alone do not make JSON: a GUID may be written `{6f1c..}`.
        None if may_be_json && text.contains('"') => Err("is not valid JSON".into()),
        None => Ok(text.into()),
    }
}

/// The fields in `a=1,b=2}`, as text. Nothing is escaped, so a value may hold a comma.
fn struct_fields(members: &str) -> Option<Document> {
    let members = members.strip_suffix('}').filter(|it| !it.contains(STRUCT_START))?;
    let mut fields: Vec<(&str, String)> = Vec::new();
    for piece in members.split(',') {
        match piece.split_once('=') {
            Some((name, value)) => fields.push((name, value.into())),
            None => fields.last_mut()?.1.extend([",", piece]),
        }
    }
    Some(fields.into_iter().map(|(name, value)| (name.to_owned(), Bson::String(value))).collect())
}

/// The key as printable text, without the terminator that C or a shell may leave on it.
#[inline]
fn text(key: &[u8]) -> Option<&str> {
    let ([text @ .., b'\r', b'\n'] | [text @ .., 0 | b'\r' | b'\n'] | text) = key;
    let is_spacing = |byte: &u8| byte.is_ascii_whitespace() && text.starts_with(b"{");
    let is_printable = text.iter().all(|byte| !byte.is_ascii_control() || is_spacing(byte));
    str::from_utf8(text).ok().filter(|text| is_printable && !text.is_empty())
}

fn java_integer(key: &[u8]) -> Option<Scalar<'static>> {
    let int = key.try_into().map(|bytes| i32::from_be_bytes(bytes).into());
    int.or_else(|_| key.try_into().map(i64::from_be_bytes)).ok().map(Scalar::integer)
}

fn whole_json(text: &[u8]) -> Option<Bson> {
    let (value, length) = json::first_value(text, 0).ok()?;
    // As a double, an integer beyond 64 bits would be one device with its neighbours.
    let digits = || str::from_utf8(text.trim_ascii()).ok().map(Bson::from);
    let is_long = matches!(value, Bson::Double(_) | Bson::Decimal128(_))
        && text.trim_ascii().iter().all(u8::is_ascii_digit);
    if is_long { digits() } else { text[length..].trim_ascii().is_empty().then_some(value) }
}

/// The id in a decoded key: the key itself, its field named as the device's, or its only field.
fn pick(key: Bson, field: &str) -> Result<Bson, String> {
    match key {
        Bson::Document(fields) => {
            let leaf = field.rsplit('.').next().unwrap_or(field);
            // Kafka Connect's JsonConverter puts a schema beside the key itself.
            let payload = fields.get("payload").filter(|_| fields.contains_key("schema"));
            let only = fields.values().next().filter(|_| fields.len() == 1);
            let inner = get(&fields, field).or(get(&fields, leaf)).or(payload).or(only);
            pick(
                inner.cloned().ok_or_else(|| format!("has no field {leaf:?} among several"))?,
                field,
            )
        }
        Bson::Int64(number) => Ok(Scalar::integer(number).to_bson()),
        Bson::String(text) if !text.is_empty() => Ok(text.into()),
        id @ (Bson::Int32(_) | Bson::ObjectId(_)) => Ok(id),
        other => Err(format!("holds {:.80}, which is not an id", other.to_string())),
    }
}
