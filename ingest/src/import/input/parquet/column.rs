//! A Parquet file's columns, with what their Arrow types do not tell.

use std::slice;

use arrow::datatypes::{DataType, Fields};
use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::footer::Footer;

pub(super) enum Column {
    Struct(Vec<(String, Column)>),
    List(Box<Column>),
    /// The keys and the values.
    Map(Box<[Column; 2]>),
    /// A leaf that its Arrow type describes. The other leaves come from the library as bytes or text.
    Plain,
    Enum,
    Int96,
    Interval,
    Json,
    Uuid,
}

/// The schema's leaves that are still to be met. Arrow's schema has them in the same order.
type Leaves<'a> = slice::Iter<'a, ColumnDescPtr>;

pub(super) fn of_file(footer: &Footer) -> Vec<(String, Column)> {
    named(footer.arrow.schema().fields(), &mut footer.schema.columns().iter())
}

/// As in a table, a name that comes again becomes `NAME_2`.
fn named(fields: &Fields, leaves: &mut Leaves<'_>) -> Vec<(String, Column)> {
    let mut taken = foldhash::HashSet::from_iter(fields.iter().map(|it| it.name().clone()));
    let mut counts = foldhash::HashMap::<&str, usize>::default();
    let mut columns = Vec::new();
    for field in fields {
        let mut name = field.name().clone();
        let count = counts.entry(field.name()).or_default();
        *count += 1;
        if *count > 1 {
            name = format!("{name}_{count}");
            while !taken.insert(name.clone()) {
                name.push('_');
            }
        }
        columns.push((name, Column::new(field.data_type(), leaves)));
    }
    columns
}

impl Column {
    fn new(of: &DataType, leaves: &mut Leaves<'_>) -> Self {
        match of {
            DataType::Struct(fields) => Self::Struct(named(fields, leaves)),
            DataType::List(item) => Self::List(Self::new(item.data_type(), leaves).into()),
            DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => {
                Self::Map([0, 1].map(|at| Self::new(pair[at].data_type(), leaves)).into())
            }
            _ => leaves.next().map_or(Self::Plain, |leaf| Self::leaf(leaf)),
        }
    }

    fn leaf(leaf: &ColumnDescriptor) -> Self {
        match (leaf.logical_type_ref(), leaf.converted_type()) {
            _ if leaf.physical_type() == PhysicalType::INT96 => Self::Int96,
            (Some(LogicalType::Uuid), _) => Self::Uuid,
            (Some(LogicalType::Enum), _) | (_, ConvertedType::ENUM) => Self::Enum,
            (Some(LogicalType::Json), _) | (_, ConvertedType::JSON) => Self::Json,
            (_, ConvertedType::INTERVAL) => Self::Interval,
            _ => Self::Plain,
        }
    }
}
