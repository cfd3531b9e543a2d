//! Values as Arrow arrays. Each column was widened to hold all its values, so only a null or a
//! missing field becomes a null here.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, Decimal128Array, Float64Array, Int32Array, Int64Array,
    ListArray, StringArray, StructArray, TimestampMillisecondArray, TimestampNanosecondArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, TimeUnit};
use arrow::error::Result;
use bson::{Bson, Document};
use sonde_model::value::Decimal;

use super::column::{Column, Fields};
use super::schema::{DECIMAL_PRECISION, LIST_ITEM};
use crate::documents::to_exact_json;

/// Each field's name, and its values in `documents`.
pub(super) fn of_fields<'f>(
    fields: &'f Fields,
    documents: &[Option<&Document>],
) -> Result<Vec<(&'f str, ArrayRef)>> {
    let array = |(name, column)| {
        let values = documents.iter().map(|document| (*document)?.get(name));
        Ok((name, of_column(column, &Vec::from_iter(values))?))
    };
    fields.iter().map(array).collect()
}

fn of_column(column: &Column, values: &[Option<&Bson>]) -> Result<ArrayRef> {
    Ok(match column {
        Column::Struct(fields) => {
            let documents: Vec<_> = gather(values, Bson::as_document);
            let (names, arrays): (Vec<_>, Vec<_>) =
                of_fields(fields, &documents)?.into_iter().unzip();
            let fields = names.into_iter().zip(&arrays).map(|(name, array)| field(name, array));
            Arc::new(StructArray::try_new(fields.collect(), arrays, validity(&documents))?)
        }
        Column::List(item) => {
            let lists: Vec<_> = gather(values, Bson::as_array);
            let lengths = lists.iter().map(|list| list.map_or(0, Vec::len));
            let items = Vec::from_iter(lists.iter().copied().flatten().flatten().map(Some));
            let items = of_column(item, &items)?;
            let item = field(LIST_ITEM, &items).into();
            let offsets = OffsetBuffer::from_lengths(lengths);
            Arc::new(ListArray::try_new(item, offsets, items, validity(&lists))?)
        }
        Column::Boolean => Arc::new(gather::<BooleanArray, _>(values, Bson::as_bool)),
        Column::Int32 => Arc::new(gather::<Int32Array, _>(values, Bson::as_i32)),
        Column::Int64 { .. } => Arc::new(gather::<Int64Array, _>(values, integer)),
        Column::Double => {
            let double = |value: &Bson| value.as_f64().or(integer(value).map(|it| it as f64));
            Arc::new(gather::<Float64Array, _>(values, double))
        }
        &Column::Decimal { scale, .. } => {
            let digits: Decimal128Array = gather(values, |value| decimal_digits(value, scale));
            Arc::new(digits.with_precision_and_scale(DECIMAL_PRECISION, scale as i8)?)
        }
        Column::Null | Column::Text => Arc::new(gather::<StringArray, _>(values, Bson::as_str)),
        Column::ObjectId => {
            Arc::new(gather::<StringArray, _>(values, |id| Some(id.as_object_id()?.to_hex())))
        }
        Column::Binary => Arc::new(gather::<BinaryArray, _>(values, bytes)),
        Column::Date => {
            let millis = |date: &Bson| Some(date.as_datetime()?.timestamp_millis());
            Arc::new(gather::<TimestampMillisecondArray, _>(values, millis).with_timezone_utc())
        }
        Column::Day => parse(values, &DataType::Date32)?,
        Column::LocalTime => parse(values, &DataType::Timestamp(TimeUnit::Microsecond, None))?,
        Column::Time => {
            let nanos: TimestampNanosecondArray = gather(values, Bson::as_i64);
            Arc::new(nanos.with_timezone_utc())
        }
        Column::Json => {
            let json = |it: &Bson| (*it != Bson::Null).then(|| to_exact_json(it.clone()));
            Arc::new(gather::<StringArray, _>(values, json))
        }
    })
}

fn gather<'v, A: FromIterator<Option<T>>, T>(
    values: &[Option<&'v Bson>],
    convert: impl Fn(&'v Bson) -> Option<T>,
) -> A {
    values.iter().map(|value| value.and_then(&convert)).collect()
}

fn parse(texts: &[Option<&Bson>], to: &DataType) -> Result<ArrayRef> {
    let strictly = CastOptions { safe: false, ..CastOptions::default() };
    cast_with_options(&gather::<StringArray, _>(texts, Bson::as_str), to, &strictly)
}

fn field(name: &str, array: &ArrayRef) -> Field {
    Field::new(name, array.data_type().clone(), true)
}

fn validity<T>(values: &[Option<T>]) -> Option<NullBuffer> {
    Some(values.iter().map(Option::is_some).collect())
}

fn integer(value: &Bson) -> Option<i64> {
    value.as_i64().or(value.as_i32().map(i64::from))
}

fn bytes(value: &Bson) -> Option<&[u8]> {
    if let Bson::Binary(binary) = value { Some(&binary.bytes) } else { None }
}

/// A decimal as a count of units of `10^-scale`.
fn decimal_digits(value: &Bson, scale: i32) -> Option<i128> {
    let Bson::Decimal128(number) = value else { return None };
    let Decimal { negative, coefficient, exponent } = Decimal::unpack(number).ok()?;
    let digits = coefficient as i128 * 10i128.pow((scale + exponent).unsigned_abs());
    Some(if negative { -digits } else { digits })
}
