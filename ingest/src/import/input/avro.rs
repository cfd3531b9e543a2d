//! Avro container files, which carry their schema.

use std::io;
use std::iter::{self, Peekable};

use apache_avro::types::Value;

use super::Reader;
use crate::decode::{AvroSchema, Decoder, Envelope, avro_file};

/// A part ends at whichever of these it reaches first.
const PART_BYTES: usize = 16 << 20;
const PART_RECORDS: usize = 4096;

pub(crate) struct Container {
    schema: AvroSchema,
    /// The records of each part. Damage is reported after the records before it.
    pub parts: Peekable<Box<dyn Iterator<Item = io::Result<Vec<Value>>> + Send>>,
}

impl Container {
    pub(crate) fn open(file: Reader) -> Result<Self, String> {
        let (records, schema) = avro_file(file)?;
        let mut records = records.peekable();
        let parts: Box<dyn Iterator<Item = _> + Send> = Box::new(iter::from_fn(move || {
            if let Some(Err(why)) = records.next_if(Result::is_err) {
                let why = format!("its Avro is damaged or cut off ({why}); get a whole copy");
                return Some(Err(io::Error::other(why)));
            }
            let mut part = Vec::new();
            let mut bytes = 0;
            while part.len() < PART_RECORDS
                && bytes < PART_BYTES
                && let Some(Ok(value)) = records.next_if(Result::is_ok)
            {
                bytes += footprint(&value);
                part.push(value);
            }
            (!part.is_empty()).then_some(Ok(part))
        }));
        Ok(Self { schema, parts: parts.peekable() })
    }

    /// Adds records, numbering them from 0.
    pub(crate) fn decode(
        &self,
        records: Vec<Value>,
        decoder: &mut Decoder,
        envelope: Envelope<'_>,
    ) {
        for (origin, value) in (0..).zip(records) {
            decoder.avro(value, &self.schema, &Envelope { origin, ..envelope });
        }
    }
}

/// About the memory that a value takes.
fn footprint(value: &Value) -> usize {
    let field = |(name, value): (&String, &Value)| name.len() + footprint(value);
    size_of::<Value>()
        + match value {
            Value::Bytes(bytes) | Value::Fixed(_, bytes) => bytes.len(),
            Value::String(text) => text.len(),
            Value::Union(_, value) => footprint(value),
            Value::Array(items) => items.iter().map(footprint).sum(),
            Value::Map(fields) => fields.iter().map(field).sum(),
            Value::Record(fields) => fields.iter().map(|(name, value)| field((name, value))).sum(),
            _ => 0,
        }
}
