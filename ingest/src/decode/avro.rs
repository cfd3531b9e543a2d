//! Reads Avro messages and container files, and converts their values to BSON.

use std::collections::HashMap;
use std::io::{Chain, Cursor, Read};
use std::sync::Once;

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{NamesRef, ResolvedSchema};
pub(super) use apache_avro::types::Value;
use apache_avro::validator::{self, EnumSymbolNameValidator, RecordFieldNameValidator};
use apache_avro::writer::datum::GenericDatumWriter;
use apache_avro::{AvroResult, BigDecimal, Reader, Schema as Type};
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use jiff::Timestamp;
use jiff::tz::Offset;
use sonde_model::MILLI_NANOS;
use sonde_model::value::{InvalidBson, MAX_DEPTH};

use super::{avro_schema, scalar};

/// What one value may take in memory. A few bytes can claim an array of any length.
const MAX_ALLOCATION: usize = 32 << 20;
/// The most that one value takes as the library reads it and as a document, together.
const MAX_VALUE_BYTES: usize = 3 * MAX_ALLOCATION;
/// What one byte of a message can grow to in those two forms.
const GROWTH: usize = size_of::<Value>() + size_of::<Bson>();
/// Records, arrays, maps, unions and references by name each count. The library recurses on them,
/// and 64 overflow a thread's stack in a debug build.
const MAX_TYPE_DEPTH: usize = 32;
/// Twice the digits of a Decimal128. Printing a longer number takes quadratic time.
const MAX_DECIMAL_BITS: u64 = 256;
const DAY_NANOS: i128 = 86_400_000_000_000;

/// A container file begins with four bytes, and then this map of its schema and its codec.
const FILE_METADATA: &str = r#"{"type": "map", "values": "bytes"}"#;

/// Takes any name for a field or a symbol, as JSON does.
struct AnyName;

impl RecordFieldNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

impl EnumSymbolNameValidator for AnyName {
    fn validate(&self, _: &str) -> AvroResult<()> {
        Ok(())
    }
}

/// The library keeps its settings for the whole process, and fixes them at their first use.
fn configure_library() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        apache_avro::util::max_allocation_bytes(MAX_ALLOCATION);
        apache_avro::util::max_decode_recursion_depth(MAX_TYPE_DEPTH);
        validator::set_record_field_name_validator(Box::new(AnyName)).ok();
        validator::set_enum_symbol_name_validator(Box::new(AnyName)).ok();
    });
}

/// A writer's schema, normalized.
#[derive(Clone, Debug)]
pub struct AvroSchema {
    root: Type,
}

impl AvroSchema {
    pub(super) fn parse(text: &str, references: &[(String, String)]) -> Result<Self, String> {
        configure_library();
        let invalid = |why: String| format!("invalid Avro schema: {why:.300}");
        let root = normalized(text.as_bytes(), references).map_err(invalid)?;
        let schema = Self { root: Type::parse_str(&root).map_err(|it| invalid(it.to_string()))? };
        schema.resolve().map_err(invalid)?;
        Ok(schema)
    }

    fn resolve(&self) -> Result<ResolvedSchema<'_>, String> {
        ResolvedSchema::try_from(&self.root).map_err(|error| error.to_string())
    }

    fn read(&self, mut bytes: &[u8]) -> Result<Value, String> {
        let reader = GenericDatumReader::builder(&self.root)
            .resolved_writer_schemata(self.resolve()?)
            .build();
        let value = reader.and_then(|reader| reader.read_value(&mut bytes));
        match (value, bytes.len()) {
            (Ok(value), 0) => Ok(value),
            (Ok(_), extra) => Err(format!("{extra} bytes follow its end")),
            (Err(error), _) => Err(error.to_string()),
        }
    }

    /// Decodes the payload of a framed message, once there is memory for it.
    pub(super) fn read_message(&self, payload: &[u8]) -> Result<Value, String> {
        sonde_cluster::memory::charge((payload.len() * GROWTH).min(MAX_VALUE_BYTES));
        self.read(payload)
    }

    /// Decodes a record's key. The error is worded to follow "the key".
    pub(super) fn read_key(&self, bytes: &[u8]) -> Result<Bson, String> {
        let key = self.read(bytes).and_then(|value| self.to_bson(value, None, None));
        key.map_err(|why| format!("is invalid Avro: {why:.300}"))
    }

    /// `time_field` and `unwind` locate the readings' own times, which keep their nanoseconds.
    pub(super) fn to_bson(
        &self,
        value: Value,
        time_field: Option<&str>,
        unwind: Option<&str>,
    ) -> Result<Bson, String> {
        let resolved = self.resolve()?;
        let names = resolved.get_names();
        let mut conversion = Conversion { names, time_field, unwind, path: String::new() };
        conversion.value(value, Some(&self.root), 0)
    }
}

fn normalized(schema: &[u8], references: &[(String, String)]) -> Result<String, String> {
    let parse = |text: &[u8]| serde_json::from_slice(text).map_err(|error| error.to_string());
    let references: Result<Vec<_>, _> =
        references.iter().map(|it| parse(it.1.as_bytes())).collect();
    Ok(avro_schema::normalize(&parse(schema)?, &references?)?.to_string())
}

/// The values of a container file.
pub type AvroFile<R> = Reader<'static, Chain<Cursor<Vec<u8>>, R>>;

/// Opens an Avro container file. Its values go to [`super::Decoder::avro`], with its schema.
pub fn avro_file<R: Read>(mut input: R) -> Result<(AvroFile<R>, AvroSchema), String> {
    // Its blocks are compressed, so nothing tells beforehand how large its values are.
    sonde_cluster::memory::charge(MAX_VALUE_BYTES);
    configure_library();
    let reader = normalized_header(&mut input)
        .and_then(|header| Ok(Reader::new(Cursor::new(header).chain(input))?))
        .map_err(|error| format!("invalid Avro: {:.300}", error.to_string()))?;
    let schema = AvroSchema { root: reader.writer_schema().clone() };
    Ok((reader, schema))
}

/// Reads the start of a container file, and returns it with its schema normalized.
fn normalized_header(input: &mut impl Read) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let mut header = vec![0; 4];
    input.read_exact(&mut header)?;
    let of = Type::parse_str(FILE_METADATA)?;
    let mut entries = match GenericDatumReader::builder(&of).build()?.read_value(input)? {
        Value::Map(entries) => entries,
        _ => HashMap::new(),
    };
    if let Some(Value::Bytes(schema)) = entries.get_mut("avro.schema") {
        *schema = normalized(schema, &[])?.into();
    }
    header
        .extend(GenericDatumWriter::builder(&of).build()?.write_value_to_vec(Value::Map(entries))?);
    Ok(header)
}

/// Walks a value beside its type, which alone knows a decimal's scale.
struct Conversion<'a> {
    names: &'a NamesRef<'a>,
    time_field: Option<&'a str>,
    unwind: Option<&'a str>,
    /// Of the value at hand, with a dot before each name.
    path: String,
}

impl<'a> Conversion<'a> {
    fn value(&mut self, value: Value, of: Option<&'a Type>, depth: usize) -> Result<Bson, String> {
        let of = match of {
            Some(Type::Ref { name }) => self.names.get(name).copied(),
            other => other,
        };
        match value {
            Value::Record(_) | Value::Map(_) | Value::Array(_) if depth >= MAX_DEPTH => {
                Err(InvalidBson::TooDeep.to_string())
            }
            Value::Union(index, inner) => {
                let variant = match of {
                    Some(Type::Union(union)) => union.variants().get(index as usize),
                    _ => None,
                };
                self.value(*inner, variant, depth)
            }
            Value::Array(items) => {
                let of = if let Some(Type::Array(array)) = of { Some(&*array.items) } else { None };
                let items = items.into_iter().map(|item| self.value(item, of, depth + 1));
                items.collect::<Result<_, _>>().map(Bson::Array)
            }
            Value::Record(fields) => {
                let types = if let Some(Type::Record(it)) = of { &it.fields[..] } else { &[] };
                self.document(fields, &|at| types.get(at).map(|field| &field.schema), depth)
            }
            Value::Map(entries) => {
                let of = if let Some(Type::Map(map)) = of { Some(&*map.types) } else { None };
                // The library's order is random, and a replay must give the same reading.
                let mut entries = Vec::from_iter(entries);
                entries.sort_by(|a, b| a.0.cmp(&b.0));
                self.document(entries, &|_| of, depth)
            }
            leaf => self.leaf(leaf, of),
        }
    }

    fn document(
        &mut self,
        fields: Vec<(String, Value)>,
        type_at: &dyn Fn(usize) -> Option<&'a Type>,
        depth: usize,
    ) -> Result<Bson, String> {
        let mut document = Document::new();
        let above = self.path.len();
        for (at, (name, value)) in fields.into_iter().enumerate() {
            self.path.extend([".", name.as_str()]);
            document.insert(name, self.value(value, type_at(at), depth + 1)?);
            self.path.truncate(above);
        }
        Ok(document.into())
    }

    fn leaf(&self, value: Value, of: Option<&Type>) -> Result<Bson, String> {
        let nanos = |count: i64, unit: i128| i128::from(count) * unit;
        Ok(match value {
            Value::Boolean(flag) => flag.into(),
            Value::Int(number) | Value::TimeMillis(number) => number.into(),
            Value::Long(number) | Value::TimeMicros(number) => number.into(),
            Value::Float(number) => scalar::widen(number).into(),
            Value::Double(number) => number.into(),
            Value::String(text) | Value::Enum(_, text) => text.into(),
            Value::Uuid(id) => id.to_string().into(),
            Value::Bytes(bytes) | Value::Fixed(_, bytes) => {
                Binary { subtype: BinarySubtype::Generic, bytes }.into()
            }
            Value::Decimal(digits) => match of {
                Some(Type::Decimal(of)) => {
                    self.decimal(&BigDecimal::new(digits.into(), of.scale as i64))?
                }
                _ => return Err(format!("the decimal in \"{:.80}\" has no schema", self.field())),
            },
            Value::BigDecimal(number) => self.decimal(&number)?,
            Value::Date(days) => self.time(nanos(days.into(), DAY_NANOS), true),
            Value::TimestampMillis(count) => self.time(nanos(count, 1_000_000), false),
            Value::TimestampMicros(count) => self.time(nanos(count, 1_000), false),
            Value::TimestampNanos(count) => self.time(nanos(count, 1), false),
            Value::LocalTimestampMillis(count) => self.time(nanos(count, 1_000_000), true),
            Value::LocalTimestampMicros(count) => self.time(nanos(count, 1_000), true),
            Value::LocalTimestampNanos(count) => self.time(nanos(count, 1), true),
            Value::Duration(it) => {
                let parts = [it.months().into(), it.days().into(), it.millis().into()];
                let [months, days, millis] = parts.map(|part: u32| i64::from(part));
                doc! { "months": months, "days": days, "milliseconds": millis }.into()
            }
            Value::Null | Value::Union(..) | Value::Array(_) | Value::Map(_) | Value::Record(_) => {
                Bson::Null
            }
        })
    }

    fn field(&self) -> &str {
        self.path.strip_prefix('.').unwrap_or_default()
    }

    /// A date, but text for a reading's own time: that keeps its nanoseconds, and its lack of a zone.
    fn time(&self, nanos: i128, is_local: bool) -> Bson {
        let in_item = self.unwind.and_then(|it| self.field().strip_prefix(it)?.strip_prefix('.'));
        let is_own = self.time_field == Some(in_item.unwrap_or(self.field()));
        let has_more_than_a_date = is_local || nanos % i128::from(MILLI_NANOS) != 0;
        let exact = i64::try_from(nanos).ok().filter(|_| is_own && has_more_than_a_date);
        match exact.and_then(|nanos| Timestamp::from_nanosecond(nanos.into()).ok()) {
            Some(time) if is_local => Offset::UTC.to_datetime(time).to_string().into(),
            Some(time) => time.to_string().into(),
            None => DateTime::from_millis(nanos.div_euclid(MILLI_NANOS.into()) as i64).into(),
        }
    }

    /// A Decimal128, or a double if it has too many digits for one.
    fn decimal(&self, number: &BigDecimal) -> Result<Bson, String> {
        let (digits, scale) = number.as_bigint_and_exponent();
        let exponent = i32::try_from(-i128::from(scale)).ok();
        let exponent =
            exponent.filter(|it| it.abs_diff(0) < 6000 && digits.bits() <= MAX_DECIMAL_BITS);
        let text = exponent.map(|exponent| format!("{digits}E{exponent}")).unwrap_or_default();
        let number = text.parse().map(Bson::Decimal128).or_else(|_| text.parse().map(Bson::Double));
        number.map_err(|_| format!("the decimal in \"{:.80}\" is too long; round it", self.field()))
    }
}
