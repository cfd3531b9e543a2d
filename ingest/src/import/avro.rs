//! Avro container files, which carry their schema.

use apache_avro::types::Value;

use super::unpack::Reader;
use crate::decode::{Decoder, Envelope};

/// A record's size is not known, so this many make a part, and the sample.
const PART_BYTES: usize = 16 << 20;
const PART_RECORDS: usize = 4096;

pub(super) struct Container {
    reader: crate::decode::AvroFile<Reader>,
    schema: crate::decode::AvroSchema,
    next: Vec<Value>,
    /// Why no more could be read, which is told after the records before that.
    failure: Option<String>,
}

impl Container {
    pub(super) fn open(file: Reader) -> Result<Self, String> {
        let (reader, schema) = crate::decode::avro_file(file)?;
        let mut container = Self { reader, schema, next: Vec::new(), failure: None };
        container.read_ahead();
        Ok(container)
    }

    fn read_ahead(&mut self) {
        let mut bytes = 0;
        while self.next.len() < PART_RECORDS && bytes < PART_BYTES {
            let Some(value) = self.reader.next() else { return };
            match value {
                Ok(value) => {
                    bytes += footprint(&value);
                    self.next.push(value);
                }
                Err(why) => {
                    let why = format!("its Avro is damaged or cut off ({why}); get a whole copy");
                    return self.failure = Some(why);
                }
            }
        }
    }

    fn add(&self, values: Vec<Value>, decoder: &mut Decoder, envelope: Envelope<'_>) {
        for (origin, value) in (0..).zip(values) {
            decoder.avro(value, &self.schema, &Envelope { origin, ..envelope });
        }
    }

    /// Adds the first records, and keeps them.
    pub(super) fn preview(&self, decoder: &mut Decoder) {
        self.add(self.next.clone(), decoder, Envelope::default());
    }

    /// Adds the next records, numbering them from 0. Returns how many, which at the end is 0.
    pub(super) fn decode(
        &mut self,
        decoder: &mut Decoder,
        envelope: Envelope<'_>,
    ) -> Result<u64, String> {
        if self.next.is_empty() && self.failure.is_none() {
            self.read_ahead();
        }
        let values = std::mem::take(&mut self.next);
        let count = values.len() as u64;
        self.add(values, decoder, envelope);
        self.failure.take_if(|_| count == 0).map_or(Ok(count), Err)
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
