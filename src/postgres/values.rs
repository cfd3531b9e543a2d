//! Values in the protocol's text and binary formats.

use arrow::array::{Array, ArrayRef, AsArray, ListArray};
use arrow::datatypes::DataType;
use bytes::{Buf, BufMut, BytesMut};
use pgwire::api::Type as PgType;
use sonde_sql::{Error, Interval, Parameter, Type, Value, Zone, state};

use super::Result;

/// The binary formats count from the year 2000.
const EPOCH_DAYS: i32 = 10_957;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;

const ARRAYS: [(Type, PgType); 9] = [
    (Type::Bool, PgType::BOOL_ARRAY),
    (Type::Integer, PgType::INT8_ARRAY),
    (Type::Double, PgType::FLOAT8_ARRAY),
    (Type::Text, PgType::TEXT_ARRAY),
    (Type::Date, PgType::DATE_ARRAY),
    (Type::Time, PgType::TIME_ARRAY),
    (Type::Timestamp, PgType::TIMESTAMP_ARRAY),
    (Type::TimestampTz, PgType::TIMESTAMPTZ_ARRAY),
    (Type::Interval, PgType::INTERVAL_ARRAY),
];

fn item_type(arrow: &DataType) -> Option<Type> {
    if let DataType::List(item) = arrow { Type::of(item.data_type()) } else { None }
}

/// A column of any other type is sent as text.
pub fn oid_of(arrow: &DataType) -> u32 {
    let array = ARRAYS.into_iter().find(|it| Some(it.0) == item_type(arrow));
    array.map_or_else(|| Type::of(arrow).unwrap_or(Type::Text).oid(), |it| it.1.oid())
}

/// The type that holds a parameter's values. An array or a rarer type is read as its text.
pub fn type_of(oid: u32) -> Option<Type> {
    match PgType::from_oid(oid)? {
        PgType::UNKNOWN => None,
        PgType::INT2 | PgType::INT4 | PgType::OID => Some(Type::Integer),
        PgType::FLOAT4 | PgType::NUMERIC => Some(Type::Double),
        _ => Some(Type::ALL.into_iter().find(|it| it.oid() == oid).unwrap_or(Type::Text)),
    }
}

pub fn parameter(oid: u32, bytes: Option<&[u8]>, is_binary: bool) -> Result<Parameter> {
    let text = |bytes| match is_binary {
        true => Some(read(oid, bytes)?.to_text(&Zone::default())),
        false => str::from_utf8(bytes).ok().map(String::from),
    };
    let unreadable = || {
        Error::new(
            state::INVALID_BINARY_REPRESENTATION,
            format!(
                "cannot read a parameter whose type has the OID {oid}; send it as text, in UTF-8"
            ),
        )
    };
    Ok(Parameter {
        kind: type_of(oid),
        text: bytes.map(|it| text(it).ok_or_else(unreadable)).transpose()?,
    })
}

fn read(oid: u32, mut bytes: &[u8]) -> Option<Value> {
    let micros =
        |bytes: &[u8]| i64::from_be_bytes(bytes.try_into().ok()?).checked_add(EPOCH_MICROS);
    let value = match PgType::from_oid(oid).unwrap_or(PgType::TEXT) {
        PgType::BOOL => Value::Bool(bytes.try_get_u8().ok()? != 0),
        PgType::INT2 | PgType::INT4 | PgType::INT8 if (1..=8).contains(&bytes.len()) => {
            Value::Integer(bytes.get_int(bytes.len()))
        }
        PgType::OID => Value::Integer(bytes.try_get_u32().ok()?.into()),
        PgType::FLOAT4 => Value::Double(bytes.try_get_f32().ok()?.into()),
        PgType::FLOAT8 => Value::Double(bytes.try_get_f64().ok()?),
        PgType::NUMERIC => Value::Double(read_numeric(&mut bytes)?),
        PgType::DATE => Value::Date(bytes.try_get_i32().ok()?.checked_add(EPOCH_DAYS)?),
        PgType::TIME => Value::Time(bytes.try_get_i64().ok()?),
        PgType::TIMESTAMP => return micros(bytes).map(Value::Timestamp),
        PgType::TIMESTAMPTZ => return micros(bytes).map(Value::TimestampTz),
        PgType::INTERVAL => {
            let (micros, days) = (bytes.try_get_i64().ok()?, bytes.try_get_i32().ok()?);
            Value::Interval(Interval { micros, days, months: bytes.try_get_i32().ok()? })
        }
        PgType::TEXT | PgType::VARCHAR | PgType::BPCHAR | PgType::NAME | PgType::UNKNOWN => {
            return Some(Value::Text(str::from_utf8(bytes).ok()?.into()));
        }
        other if other.name().starts_with('_') => {
            Value::Text(Value::list_text(&read_array(&mut bytes)?, &Zone::default()))
        }
        _ => return None,
    };
    bytes.is_empty().then_some(value)
}

/// Digits of base 10,000, after their count, the first one's exponent, the sign and the scale.
fn read_numeric(bytes: &mut &[u8]) -> Option<f64> {
    let mut next = || bytes.try_get_i16().ok();
    let (count, weight, sign, _scale) = (next()?, next()?, next()?, next()?);
    let digits = (0..count).map(|_| Some(format!("{:04}", next()?))).collect::<Option<String>>()?;
    let size: f64 = format!("0.{digits}e{}", 4 * (i32::from(weight) + 1)).parse().ok()?;
    Some(match sign as u16 {
        0 => size,
        0x4000 => -size,
        0xd000 => f64::INFINITY,
        0xf000 => f64::NEG_INFINITY,
        _ => f64::NAN,
    })
}

/// Of one dimension.
fn read_array(bytes: &mut &[u8]) -> Option<Vec<Value>> {
    let (dimensions, _has_nulls, oid) =
        (bytes.try_get_u32().ok()?, bytes.try_get_u32().ok()?, bytes.try_get_u32().ok()?);
    (dimensions <= 1 && !PgType::from_oid(oid)?.name().starts_with('_')).then_some(())?;
    // Its length, and then its first index.
    let count = if dimensions == 0 { 0 } else { bytes.try_get_u64().ok()? >> 32 };
    let item = |_| match usize::try_from(bytes.try_get_i32().ok()?) {
        Ok(length) => read(oid, bytes.split_off(..length)?),
        Err(_) => Some(Value::Null),
    };
    (0..count).map(item).collect()
}

/// Writes one column's values, each after its length.
pub struct Encoder<'a> {
    source: Source,
    is_binary: bool,
    zone: &'a Zone,
    text: String,
}

enum Source {
    Values(Vec<Value>),
    /// Lists that are sent as binary.
    Lists(ListArray, Type),
}

impl<'a> Encoder<'a> {
    pub fn new(array: &ArrayRef, is_binary: bool, zone: &'a Zone) -> Result<Self> {
        let source = match item_type(array.data_type()).filter(|_| is_binary) {
            Some(kind) => Source::Lists(array.as_list().clone(), kind),
            None => Source::Values(Value::all_of(array, zone)?),
        };
        Ok(Self { source, is_binary, zone, text: String::new() })
    }

    pub fn write(&mut self, row: usize, out: &mut BytesMut) -> Result<()> {
        match &self.source {
            Source::Values(values) if self.is_binary || values[row] == Value::Null => {
                write_binary(&values[row], out)
            }
            Source::Values(values) => {
                self.text.clear();
                values[row].write(self.zone, &mut self.text);
                with_length(out, |out| out.put(self.text.as_bytes()));
            }
            Source::Lists(lists, _) if lists.is_null(row) => write_binary(&Value::Null, out),
            Source::Lists(lists, kind) => {
                let items = Value::all_of(&lists.value(row), self.zone)?;
                let header =
                    [1, items.contains(&Value::Null).into(), kind.oid(), items.len() as u32, 1];
                with_length(out, |out| {
                    header.into_iter().for_each(|word| out.put_u32(word));
                    items.iter().for_each(|item| write_binary(item, out));
                });
            }
        }
        Ok(())
    }
}

fn with_length(out: &mut BytesMut, write: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.put_u32(0);
    write(out);
    let length = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

fn write_binary(value: &Value, out: &mut BytesMut) {
    if *value == Value::Null {
        return out.put_i32(-1);
    }
    with_length(out, |out| match *value {
        Value::Null => {}
        Value::Bool(truth) => out.put_u8(truth.into()),
        Value::Integer(number) | Value::Time(number) => out.put_i64(number),
        Value::Double(number) => out.put_f64(number),
        Value::Text(ref text) => out.put(text.as_bytes()),
        Value::Date(days) => out.put_i32(days.saturating_sub(EPOCH_DAYS)),
        Value::Timestamp(micros) | Value::TimestampTz(micros) => {
            out.put_i64(micros.saturating_sub(EPOCH_MICROS))
        }
        Value::Interval(Interval { months, days, micros }) => {
            out.put_i64(micros);
            out.put_i32(days);
            out.put_i32(months);
        }
    });
}
