//! PostgreSQL's names of types.

use datafusion::arrow::datatypes::{Field, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast::DataType;

use crate::error::refuse;
use crate::value::Type;

/// Its name in `pg_type`, and the numbers in brackets after it.
pub fn name_and_size(data_type: &DataType) -> (String, Vec<i64>) {
    let text = data_type.to_string().to_lowercase().replace("pg_catalog.", "").replace('"', "");
    let (before, rest) = text.split_once('(').unwrap_or((&text, ""));
    let (sizes, after) = rest.split_once(')').unwrap_or_default();
    let name = format!("{before}{after}");
    let short = match name.as_str() {
        "boolean" => "bool",
        "smallint" => "int2",
        "int" | "integer" => "int4",
        "bigint" => "int8",
        "real" => "float4",
        "float" | "double precision" => "float8",
        "decimal" | "dec" => "numeric",
        "character varying" => "varchar",
        "timestamp without time zone" => "timestamp",
        "timestamp with time zone" => "timestamptz",
        "time without time zone" => "time",
        other => other,
    };
    (short.into(), sizes.split(',').filter_map(|it| it.trim().parse().ok()).collect())
}

/// Plans each name as the type that holds its values. `operators` adds what narrows them.
#[derive(Debug)]
pub struct Types {
    /// Whether the types of `pg_catalog`'s columns are allowed too.
    pub is_for_catalog: bool,
}

impl TypePlanner for Types {
    fn plan_type_field(&self, data_type: &DataType) -> Result<Option<FieldRef>> {
        let (name, sizes) = name_and_size(data_type);
        let kind = match name.as_str() {
            _ if matches!(data_type, DataType::Array(_)) => return Ok(None),
            "int2" | "int4" | "int8" => Type::Integer,
            "float4" | "float8" | "numeric" => Type::Double,
            "text" | "varchar" | "name" => Type::Text,
            "bool" => Type::Bool,
            "date" => Type::Date,
            "time" if sizes.is_empty() => Type::Time,
            "timestamp" if sizes.is_empty() => Type::Timestamp,
            "timestamptz" if sizes.is_empty() => Type::TimestampTz,
            "interval" => Type::Interval,
            _ if self.is_for_catalog && (name == "oid" || name.starts_with("reg")) => Type::Integer,
            _ if self.is_for_catalog => Type::Text,
            _ => refuse!(
                FEATURE_NOT_SUPPORTED,
                "the type {data_type} is not supported; see docs/sql.md for those that are"
            ),
        };
        Ok(Some(Field::new("", kind.arrow(), true).into()))
    }
}
