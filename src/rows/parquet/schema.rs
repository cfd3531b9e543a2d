//! Columns as a Parquet schema. One that is derived from Arrow's could not mark a column as JSON.

use parquet::basic::{LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::errors::Result;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use sonde_ingest::SHAPE_COLUMN;

use super::column::{Column, Fields};

/// The name that the format prescribes for a list's item.
pub(super) const LIST_ITEM: &str = "element";
/// The most digits that 16 bytes hold.
pub(super) const DECIMAL_PRECISION: u8 = 38;
const DECIMAL_BYTES: i32 = 16;

pub(super) fn of_file(fields: &Fields, has_shapes: bool) -> Result<SchemaDescriptor> {
    let mut columns = of_fields(fields)?;
    if has_shapes {
        columns.push(of_column(SHAPE_COLUMN, &Column::Text)?);
    }
    let root = Type::group_type_builder("schema").with_fields(columns).build()?;
    Ok(SchemaDescriptor::new(root.into()))
}

fn of_fields(fields: &Fields) -> Result<Vec<TypePtr>> {
    fields.iter().map(|(name, column)| of_column(name, column)).collect()
}

fn of_column(name: &str, column: &Column) -> Result<TypePtr> {
    let group = Type::group_type_builder(name).with_repetition(Repetition::OPTIONAL);
    let leaf = |physical, logical| {
        let leaf = Type::primitive_type_builder(name, physical);
        leaf.with_repetition(Repetition::OPTIONAL).with_logical_type(logical)
    };
    let instant = |unit| leaf(Physical::INT64, Some(LogicalType::timestamp(true, unit)));
    let built = match column {
        Column::Struct(fields) => group.with_fields(of_fields(fields)?).build(),
        Column::List(item) => {
            let items = Type::group_type_builder("list").with_repetition(Repetition::REPEATED);
            let items = items.with_fields(vec![of_column(LIST_ITEM, item)?]).build()?;
            group.with_logical_type(Some(LogicalType::List)).with_fields(vec![items.into()]).build()
        }
        Column::Boolean => leaf(Physical::BOOLEAN, None).build(),
        Column::Int32 => leaf(Physical::INT32, None).build(),
        Column::Int64 { .. } => leaf(Physical::INT64, None).build(),
        Column::Double => leaf(Physical::DOUBLE, None).build(),
        &Column::Decimal { scale, .. } => {
            let precision = DECIMAL_PRECISION.into();
            leaf(Physical::FIXED_LEN_BYTE_ARRAY, Some(LogicalType::decimal(scale, precision)))
                .with_length(DECIMAL_BYTES)
                .with_precision(precision)
                .with_scale(scale)
                .build()
        }
        Column::Null | Column::Text | Column::ObjectId => {
            leaf(Physical::BYTE_ARRAY, Some(LogicalType::String)).build()
        }
        Column::Json => leaf(Physical::BYTE_ARRAY, Some(LogicalType::Json)).build(),
        Column::Binary => leaf(Physical::BYTE_ARRAY, None).build(),
        Column::Date => instant(TimeUnit::MILLIS).build(),
        Column::Day => leaf(Physical::INT32, Some(LogicalType::Date)).build(),
        Column::LocalTime => {
            leaf(Physical::INT64, Some(LogicalType::timestamp(false, TimeUnit::MICROS))).build()
        }
        Column::Time => instant(TimeUnit::NANOS).build(),
    };
    built.map(TypePtr::new)
}
