//! The views `schemata`, `tables` and `columns`, with PostgreSQL's names for the types.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::{MemTable, TableProvider};

use super::{Contents, is_view};
use crate::error::Result;
use crate::value::{Type, Value};

pub(super) fn table(name: &str, contents: &Contents) -> Result<Option<Arc<dyn TableProvider>>> {
    let text = |value: &str| Value::Text(value.into());
    let of_table = |table: &str| vec![text(&contents.database), text("public"), text(table)];
    let mut rows = Vec::new();
    let names = match name {
        "schemata" => {
            rows.push(vec![text(&contents.database), text("public")]);
            "catalog_name schema_name"
        }
        "tables" => {
            rows.extend(contents.tables.keys().map(|it| {
                [
                    of_table(it),
                    vec![text(if is_view(it) { "VIEW" } else { "BASE TABLE" }), text("NO")],
                ]
                .concat()
            }));
            "table_catalog table_schema table_name table_type is_insertable_into"
        }
        "columns" => {
            for (table, schema) in &contents.tables {
                for (position, field) in (1..).zip(schema.fields()) {
                    let kind = Type::of(field.data_type()).unwrap_or(Type::Text);
                    let is_nullable = text(if field.is_nullable() { "YES" } else { "NO" });
                    let own = [
                        text(field.name()),
                        Value::Integer(position),
                        is_nullable,
                        text(kind.name()),
                        text(kind.short_name()),
                    ];
                    rows.push([of_table(table), own.into()].concat());
                }
            }
            "table_catalog table_schema table_name column_name ordinal_position is_nullable data_type \
             udt_name column_default character_maximum_length numeric_precision numeric_scale"
        }
        _ => return Ok(None),
    };
    let mut columns = Vec::new();
    for (at, name) in names.split(' ').enumerate() {
        let is_number =
            name.starts_with("numeric") || name.ends_with("position") || name.ends_with("length");
        let values =
            Vec::from_iter(rows.iter().map(|row| row.get(at).cloned().unwrap_or(Value::Null)));
        columns.push((
            name,
            if is_number { Type::Integer } else { Type::Text }.array(&values)?,
            true,
        ));
    }
    let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
    Ok(Some(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?)))
}
