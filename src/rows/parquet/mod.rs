//! Documents as a Parquet file.
//!
//! A Parquet file has one schema, and any document may add a field or give one another type. So the
//! documents wait in a spool while `column` widens the schema to hold each. `arrays` then writes
//! them in row groups of bounded size.
//!
//! `{a: 1, b: 2}` and `{a: 1.5, b: "off", c: {d: true}}` make a column `a` of doubles, a column `b`
//! of JSON, and a struct `c`. An export also records, in `shape`, that the first `a` was an integer.

mod arrays;
mod column;
mod schema;
mod shape;

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use bson::Document;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use sonde_ingest::{ExportedFields, SHAPE_COLUMN};
use sonde_model::ReadingsSpec;
use tempfile::SpooledTempFile;

use self::column::{Column, Fields};
use super::spool::{Spool, SpoolReader};

/// Each column has buffers and a dictionary in memory while a row group is written.
const MAX_COLUMNS: usize = 4096;
/// A row group is held in memory, encoded, until it is this large.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// Rows are converted together until they have so many cells, or so many bytes of BSON.
const BATCH_CELLS: usize = 1 << 16;
const BATCH_BYTES: usize = 256 << 10;
/// Readers refuse a file with no column, so a result with no fields has this one.
const PLACEHOLDER_COLUMN: &str = "_id";

pub struct Parquet {
    fields: Fields,
    spool: Spool,
    /// Whether the file must import back to the very same documents.
    is_export: bool,
    exported_fields: Option<ExportedFields>,
}

impl Parquet {
    /// For a query's results. Those of SQL have known columns, with PostgreSQL's names for their types.
    pub fn new(spool: SpooledTempFile, names: &[String], types: &[String]) -> Self {
        let fields =
            names.iter().cloned().zip(types.iter().map(|it| Column::of_sql_type(it))).collect();
        Self { fields, spool: Spool::new(spool), is_export: false, exported_fields: None }
    }

    /// For a collection. If it has a `spec`, each reading's time must be an int64 of nanoseconds.
    pub fn for_export(spool: SpooledTempFile, spec: Option<&ReadingsSpec>) -> Self {
        let exported_fields = spec.map(|spec| ExportedFields {
            device_fields: spec.device_fields.clone(),
            time_field: spec.time_field.clone(),
        });
        let fields = spec.map_or_else(Fields::default, |it| Fields::with_time(&it.time_field));
        Self { fields, spool: Spool::new(spool), is_export: true, exported_fields }
    }

    /// An error of the kind `InvalidInput` says why the documents have no Parquet schema. Any other
    /// is the spool's.
    pub fn push(&mut self, document: &Document) -> io::Result<()> {
        if self.is_export && document.contains_key(SHAPE_COLUMN) {
            return Err(unfit(format!("a field has the reserved name {SHAPE_COLUMN}")));
        }
        self.fields.add(document, 0);
        if self.fields.len() > MAX_COLUMNS {
            return Err(unfit(format!("the rows have more than {MAX_COLUMNS} top-level fields")));
        }
        self.spool.push(document)
    }

    pub fn write(self, out: &mut (impl Write + Send)) -> io::Result<()> {
        let Self { mut fields, spool, is_export, exported_fields } = self;
        fields.settle(MAX_COLUMNS);
        if fields.len() == 0 {
            fields = Fields::only(PLACEHOLDER_COLUMN, Column::Text);
        }
        let mut documents = spool.into_reader()?;
        let has_shapes = is_export && needs_shapes(&fields, &mut documents)?;
        let schema = schema::of_file(&fields, has_shapes).map_err(io_cause)?;
        let most_rows = BATCH_CELLS.div_ceil(schema.num_columns());
        let options = ArrowWriterOptions::new()
            .with_properties(properties(exported_fields)?)
            .with_parquet_schema(schema)
            .with_skip_arrow_metadata(true);
        let arrow_schema = batch(&fields, &[], has_shapes)?.schema();
        let mut writer =
            ArrowWriter::try_new_with_options(out, arrow_schema, options).map_err(io_cause)?;
        loop {
            let rows = next_rows(&mut documents, most_rows)?;
            if rows.is_empty() {
                return writer.close().map(drop).map_err(io_cause);
            }
            writer.write(&batch(&fields, &rows, has_shapes)?).map_err(io_cause)?;
        }
    }
}

fn unfit(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("{why}; use JSON in place of Parquet"))
}

fn needs_shapes(fields: &Fields, documents: &mut SpoolReader) -> io::Result<bool> {
    let mut is_needed = false;
    while !is_needed && let Some(document) = documents.next_document()? {
        is_needed = shape::of_row(&document, fields).is_some();
    }
    documents.rewind().map(|()| is_needed)
}

fn properties(exported: Option<ExportedFields>) -> io::Result<WriterProperties> {
    let exported = exported.as_ref().map(serde_json::to_string).transpose()?;
    let metadata = exported.map(|json| vec![KeyValue::new(ExportedFields::KEY.into(), json)]);
    // An index of pages would stay in memory until the footer is written.
    Ok(WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_key_value_metadata(metadata)
        .build())
}

fn next_rows(documents: &mut SpoolReader, most: usize) -> io::Result<Vec<Document>> {
    let mut rows = Vec::new();
    let end = documents.bytes_read() + BATCH_BYTES;
    while rows.len() < most
        && documents.bytes_read() < end
        && let Some(document) = documents.next_document()?
    {
        rows.push(document);
    }
    Ok(rows)
}

fn batch(fields: &Fields, rows: &[Document], has_shapes: bool) -> io::Result<RecordBatch> {
    let cells = Vec::from_iter(rows.iter().map(Some));
    let mut columns = arrays::of_fields(fields, &cells).map_err(io::Error::other)?;
    if has_shapes {
        let shapes = StringArray::from_iter(rows.iter().map(|row| shape::of_row(row, fields)));
        columns.push((SHAPE_COLUMN, Arc::new(shapes) as ArrayRef));
    }
    let nullable = columns.into_iter().map(|(name, array)| (name, array, true));
    RecordBatch::try_from_iter_with_nullable(nullable).map_err(io::Error::other)
}

/// The output's own error, if that is the cause: a closed pipe is not a failure.
fn io_cause(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(cause) => cause.downcast().map_or_else(io::Error::other, |it| *it),
        other => io::Error::other(other),
    }
}

#[cfg(test)]
mod tests;
