//! Parquet files, read as documents.
//!
//! A file's schema and the places of its rows are in a footer at its end, so it cannot be read as a
//! stream. It is read in place, a page of each column at a time:
//!
//! | Step | Files |
//! |---|---|
//! | Reach any byte, copying a pipe to a temporary file | `source` |
//! | Check and parse the footer | `footer`, `thrift` |
//! | Decode the row groups into Arrow batches | `batches` |
//! | Make a document of each row | `column`, `row` |
//! | In an export, restore what the columns do not tell | `shape` |

mod batches;
mod column;
mod footer;
mod row;
mod shape;
mod source;
mod thrift;

use std::io;

use bson::{Bson, Document};
use parquet::file::reader::Length;
use serde::{Deserialize, Serialize};
use sonde_model::value;

use self::batches::Batches;
use self::column::Column;
use self::footer::Footer;
use self::row::{RowReader, TextTimes};
pub use self::shape::{SHAPE_COLUMN, StoredType};
use self::source::Source;
use super::Location;
use super::unpack::Unpacked;
use crate::decode::{Decoder, Envelope, MessageReader};
use crate::import::layout::Layout;
use crate::import::{Destination, ImportOptions};

/// What pandas calls an index that has no name.
const PANDAS_INDEX: &str = "__index_level_0__";

/// The device and time fields of the collection that a file was exported from.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExportedFields {
    pub device_fields: Vec<String>,
    pub time_field: String,
}

impl ExportedFields {
    /// The key in the file's metadata that holds them, as JSON.
    pub const KEY: &str = "sonde.fields";
}

/// A column of dates and one of times of day, which become the field `name`.
struct JoinedColumns {
    columns: [String; 2],
    name: String,
}

pub(crate) struct ParquetFile {
    source: Source,
    footer: Footer,
    columns: Vec<(String, Column)>,
    joined: Option<JoinedColumns>,
}

/// How far a pass over a file has come.
pub(crate) struct Position {
    batches: Batches,
    pub rows_read: u64,
    /// Whether the rows only serve to choose the device and time fields.
    is_sample: bool,
}

impl ParquetFile {
    pub(crate) fn open(location: &Location, file: Unpacked) -> io::Result<Self> {
        let source = Source::open(location, file)?;
        let footer = Footer::read(&source)?;
        let columns = column::of_file(&footer);
        if columns.is_empty() && footer.rows() > 0 {
            return Err(io::Error::other("it has rows but no columns; write it again"));
        }
        Ok(Self { source, footer, columns, joined: None })
    }

    /// `options`, with an export's own device and time fields where nothing else names them.
    pub(crate) fn with_exported_fields(
        &self,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> ImportOptions {
        let mut options = options.clone();
        let is_reshaped = options.transform.is_some() || options.unwind.is_some();
        let exported = self.footer.property(ExportedFields::KEY);
        let exported = exported.and_then(|json| serde_json::from_str::<ExportedFields>(json).ok());
        let (Some(exported), Destination::New, false) = (exported, destination, is_reshaped) else {
            return options;
        };
        // pyarrow keeps the metadata of a table whose columns were dropped or renamed.
        let is_kept = |path: &String| path.split('.').next().is_some_and(|top| self.has(top));
        if !options.names_time() && is_kept(&exported.time_field) {
            options.time_field = Some(exported.time_field);
        }
        if options.device_fields.is_empty()
            && options.device.is_none()
            && exported.device_fields.iter().all(is_kept)
        {
            options.device_fields = exported.device_fields;
        }
        options
    }

    fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|(own, _)| own == name)
    }

    /// Calls pandas' unnamed index of times `name`, unless a column has that name. Returns a note.
    pub(crate) fn name_index(&mut self, name: &str) -> Option<String> {
        let at = self.columns.iter().position(|(own, _)| own == PANDAS_INDEX)?;
        let is_time = self.footer.arrow.schema().field(at).data_type().is_temporal();
        (is_time && !self.has(name) && !name.contains('.')).then(|| {
            self.columns[at].0 = name.into();
            format!("The index that pandas wrote has no name, and is stored as {name:?}.")
        })
    }

    /// Joins a column of dates and one of times of day as the field `name`. Returns a note.
    pub(crate) fn join_time(&mut self, pair: &[String; 2], name: &str) -> Result<String, String> {
        let [date, clock] = pair;
        if let Some(missing) = pair.iter().find(|column| !self.has(column)) {
            return Err(format!("it has no column {missing:?} for --time-field"));
        } else if date == clock {
            return Err(format!("--time-field names {date:?} twice; give it once"));
        } else if name.contains('.') || self.has(name) && date != name && clock != name {
            return Err(format!(
                "two columns cannot be joined as {name:?}, which is nested or is another column; \
                 give --time-field once"
            ));
        }
        self.joined = Some(JoinedColumns { columns: pair.clone(), name: name.into() });
        Ok(format!("The columns {date:?} and {clock:?} are joined as {name:?}."))
    }

    /// A pass from the first row.
    pub(crate) fn start(&self) -> Position {
        let batches = Batches::new(self.source.clone(), self.footer.clone());
        Position { batches, rows_read: 0, is_sample: false }
    }

    /// The same for choosing the device and time fields.
    pub(crate) fn start_sample(&self) -> Position {
        Position { is_sample: true, ..self.start() }
    }

    /// About how many of a file's `size` bytes a pass has read.
    pub(crate) fn bytes_read(&self, position: &Position, size: Option<u64>) -> u64 {
        let size = u128::from(size.unwrap_or(self.source.len()));
        (size * u128::from(position.rows_read) / u128::from(self.footer.rows().max(1))) as u64
    }

    /// Adds the next rows, numbering them from 0, until they take `wanted` bytes as BSON. Returns
    /// the bytes that they take, which are 0 at the end. Damage is reported after the rows before it.
    pub(crate) fn decode(
        &self,
        position: &mut Position,
        wanted: usize,
        layout: &Layout,
        decoder: &mut Decoder,
    ) -> io::Result<usize> {
        let times = self.text_times(layout, position.is_sample);
        let mut reader = RowReader::new(&self.columns, &times);
        let (mut origin, mut bytes) = (0, 0);
        while bytes < wanted && !decoder.is_crowded() {
            let Some((batch, row)) = position.batches.next_row() else {
                return if bytes == 0 { position.batches.finish().map(|()| 0) } else { Ok(bytes) };
            };
            let encoded = reader.document(batch, row).and_then(|document| {
                value::encode(&self.with_joined_time(document)?).map_err(|why| why.to_string())
            });
            match encoded {
                Ok(encoded) => {
                    bytes += encoded.as_bytes().len();
                    let envelope = Envelope { origin, ..layout.envelope() };
                    decoder.read(encoded.as_bytes(), &envelope, MessageReader::bson);
                }
                Err(reason) => {
                    bytes += reason.len();
                    decoder.reject(origin, 0, reason.into(), &[]);
                }
            }
            origin += 1;
            position.rows_read += 1;
        }
        Ok(bytes)
    }

    fn text_times(&self, layout: &Layout, is_sample: bool) -> TextTimes {
        let mut paths = Vec::from_iter(self.joined.iter().flat_map(|it| it.columns.clone()));
        // A pipeline compares dates with dates.
        let has_pipeline = layout.decoding.transform.is_some();
        if let Some(spec) = layout.spec.as_ref().filter(|_| !has_pipeline) {
            let time = &spec.time_field;
            paths.push(time.clone());
            paths.extend(layout.decoding.unwind.iter().map(|array| format!("{array}.{time}")));
        }
        TextTimes { paths, has_all_days: is_sample && !has_pipeline }
    }

    fn with_joined_time(&self, mut document: Document) -> Result<Document, String> {
        let Some(JoinedColumns { columns, name }) = &self.joined else { return Ok(document) };
        let [date, clock] = columns.each_ref().map(|column| match document.remove(column) {
            Some(Bson::String(text)) => Ok(text),
            _ => Err(format!("no time: the field {column:?} is missing, or is no part of one")),
        });
        let mut joined = bson::doc! { name: format!("{} {}", date?, clock?) };
        joined.extend(document);
        Ok(joined)
    }
}

/// Runs a call into the library, which asserts on much of what a file states. Its error, or its
/// panic, means that the file is damaged.
fn checked<T, E: ToString>(call: impl FnOnce() -> Result<T, E>) -> io::Result<T> {
    let outcome = sonde_cluster::panics::contain(call);
    outcome.ok_or_else(|| damaged("its parts contradict each other"))?.map_err(damaged)
}

fn damaged(why: impl ToString) -> io::Error {
    let why = why.to_string();
    io::Error::other(format!("its Parquet is damaged ({why:.300}); get a whole copy"))
}
