//! Imports a file, a pipe or a request's body. `sonde import` runs it in the client, so a dry run
//! needs no server. The server runs it on a request's body.
//!
//! [`Import::open`] settles a `Layout`, and [`Import::parts`] then decodes with it:
//!
//! | Step | Settles | Files |
//! |---|---|---|
//! | Unpack | Compression and encoding | `input/` |
//! | The first 256 KiB | The format, and a table's separator and header | `format`, `table/` |
//! | The first rows | The device and time fields | `detect`, `fields/` |
//! | The whole file | The order in dates, decimal marks and column types | `survey` |
//! | Decode | Rows, on several threads | `parts`, `layout` |
//!
//! Each guess becomes a note for the user, and what cannot be settled is an error that names the
//! flag to give. For `roof.csv` with the lines `Date;Time;Temp` and `15.06.2024;14:00;21,5`, the
//! notes say that the separator is `;`, two columns are joined as `timestamp`, the device is
//! `roof`, the day comes first, and numbers have a decimal comma.

mod detect;
mod fields;
mod format;
mod input;
mod json_time;
mod layout;
mod options;
mod parts;
mod stated_zone;
mod survey;
mod table;
mod time_format;

use std::f64::consts::GOLDEN_RATIO;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use bson::{Bson, Document};
use bytes::Bytes;
use jiff::tz::TimeZone;
use sonde_model::{Batch, ReadingsSpec};

pub(crate) use self::fields::Fields;
use self::format::{Format, Refusal};
use self::input::avro::Container;
pub use self::input::may_inflate;
use self::input::parquet::ParquetFile;
pub use self::input::parquet::{ExportedFields, SHAPE_COLUMN, StoredType};
use self::input::{BytesRead, HEAD_BYTES, Location, Reader, Text};
use self::layout::Layout;
pub use self::options::{Decimal, ImportOptions, InputFormat};
pub use self::parts::{Part, Parts};
use self::table::{ColumnType, StoredValues};
use crate::decode::{Decoder, Decoding, Rows, scalar};
use crate::{Error, Result, time};

/// Documents take many times the memory of their text, and a server decodes many requests at once.
const SMALL_PART_BYTES: usize = 1 << 20;
const SAMPLE_WINDOWS: u64 = 256;
const SAMPLE_WINDOW_BYTES: u64 = 16 << 10;

/// What an import goes into.
#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    /// The collection does not exist, or is unknown (a dry run). Create it with [`Import::spec`].
    New,
    Readings(&'a ReadingsSpec),
    Plain,
}

impl<'a> Destination<'a> {
    /// From the collection's spec, if the collection exists.
    pub fn of(existing: Option<&'a Option<ReadingsSpec>>) -> Self {
        existing.map_or(Self::New, |spec| spec.as_ref().map_or(Self::Plain, Self::Readings))
    }

    /// The spec of an existing readings collection.
    pub(crate) fn spec(self) -> Option<&'a ReadingsSpec> {
        if let Self::Readings(spec) = self { Some(spec) } else { None }
    }
}

enum Input {
    Text(Text),
    Avro(Box<Container>),
    Parquet(Box<ParquetFile>),
}

/// A file whose format and fields are settled. Its calls block.
pub struct Import {
    name: String,
    location: Location,
    input: Input,
    bytes_read: BytesRead,
    layout: Layout,
    notes: Vec<String>,
    part_bytes: usize,
    /// A random id for an import whose readings replace stored ones.
    replacing: Option<i64>,
}

impl Import {
    /// Reads the file's start, or more if that leaves a doubt. A `path` of `-` is standard input.
    pub fn open(
        path: &Path,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        if path == Path::new("-") {
            let pipe = Box::new(io::stdin());
            return Self::start("standard input", Location::Pipe, pipe, options, destination);
        }
        let name = path.display().to_string();
        let unreadable = |cause| Error::Read { name: name.clone(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let location = match file.metadata().map_err(unreadable)? {
            stored if stored.is_file() => Location::File { path: path.into(), size: stored.len() },
            _ => Location::Pipe,
        };
        Self::start(&name, location, Box::new(file), options, destination)
    }

    /// For a request's body, which errors call `name`. Like a pipe, it has no default device.
    pub fn from_bytes(
        name: &str,
        bytes: Bytes,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        let body = Box::new(Cursor::new(bytes.clone()));
        Self::start(name, Location::Bytes(bytes), body, options, destination)
    }

    fn start(
        name: &str,
        location: Location,
        file: Reader,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        let zone = options.timezone.as_deref().map_or(Ok(TimeZone::UTC), time::zone)?;
        let mut decoding = Decoding { zone, time_unit: options.time_unit, ..Decoding::default() };
        decoding.unwind.clone_from(&options.unwind);
        decoding.transform.clone_from(&options.transform);
        let settle = || -> Result<Self, Refusal> {
            let has_readings = !is_plain(options, destination)?;
            let bytes_read = BytesRead::default();
            let file = input::unpack(input::counted(file, bytes_read.clone()), options)?;
            // The name tells a Parquet file whose start is lost or encrypted from a table.
            let is_named_parquet = input::uncompressed(name).ends_with(".parquet");
            let (format, input) = match file
                .format
                .or(is_named_parquet.then_some(InputFormat::Parquet))
            {
                Some(InputFormat::Parquet) => {
                    (Format::Parquet, Input::Parquet(ParquetFile::open(&location, file)?.into()))
                }
                Some(InputFormat::Avro) => {
                    (Format::Avro, Input::Avro(Container::open(file.reader)?.into()))
                }
                Some(InputFormat::Bson) => (Format::Bson, Input::Text(Text::new(&location, file))),
                _ => {
                    let mut text = Text::new(&location, file);
                    (Format::detect(&mut text, name, options, has_readings)?, Input::Text(text))
                }
            };
            let mut import = Self {
                name: name.into(),
                location,
                input,
                bytes_read,
                layout: Layout { format, decoding, ..Layout::default() },
                notes: Vec::new(),
                part_bytes: SMALL_PART_BYTES,
                replacing: options.replace.then(sonde_cluster::clock::random),
            };
            if has_readings {
                let options = match &import.input {
                    Input::Parquet(file) => &file.with_exported_fields(options, destination),
                    _ => options,
                };
                detect::choose_fields(&mut import, options, destination.spec())?;
            }
            survey::run(&mut import, options)?;
            Ok(import)
        };
        settle().map_err(|refusal| match refusal.downcast() {
            Ok(cause) => Error::Read { name: name.into(), cause: *cause },
            Err(why) => Error::Invalid(format!("cannot import {name}: {why}")),
        })
    }

    /// The device fields whose ids have no type of their own: `7` in a table or in `--device` may
    /// be a number or text. Each comes with a pipeline, whose rows in an existing collection go to
    /// [`Self::match_ids`].
    pub fn untyped_ids(&self) -> Vec<(String, Vec<Bson>)> {
        let Layout { format, spec, device, decoding, .. } = &self.layout;
        let is_given =
            device.as_ref().and_then(|id| scalar::whole_integer(id.as_bytes())).is_some();
        // A pipe's later rows have not been seen.
        let is_pipe = matches!(self.location, Location::Pipe);
        let may_have_numbers = |field| {
            let column = format.table().zip(decoding.source_of(field));
            column
                .and_then(|(table, name)| table.has_numbers(&name))
                .is_some_and(|has| has || is_pipe)
        };
        let fields = spec.iter().flat_map(|spec| &spec.device_fields);
        let fields = fields.filter(|field| is_given || may_have_numbers(field));
        fields.map(|field| (field.clone(), ColumnType::stored_ids_pipeline(field))).collect()
    }

    /// Gives a field's ids the type that they have in the collection, so that no device gets a twin.
    pub fn match_ids(&mut self, field: &str, stored: &[Document]) {
        let Some(id_type) = ColumnType::of_stored_ids(stored) else { return };
        let layout = &mut self.layout;
        let is_column = match (&mut layout.format, layout.decoding.source_of(field)) {
            (Format::Csv(table), Some(column)) => table.set_type(&column, id_type),
            _ => false,
        };
        // Of several device fields, `--device` stands in for the one that has no column.
        if !is_column || layout.spec.as_ref().is_none_or(|spec| spec.device_fields.len() <= 1) {
            layout.decoding.is_key_text = id_type == ColumnType::Text;
        }
    }

    /// For a table, whose cells have no types of their own: a pipeline whose rows in an existing
    /// collection go to [`Self::match_values`].
    pub fn untyped_values(&self) -> Option<Vec<Bson>> {
        let table = self.layout.format.table().filter(|_| self.layout.decoding.transform.is_none());
        let spec = table.and(self.spec())?;
        Some(StoredValues::pipeline(&spec.time_field))
    }

    /// Gives a table's values the types that they have in the collection, so that a row that it
    /// already holds is the same reading again.
    pub fn match_values(&mut self, stored: &[Document]) -> Result<()> {
        let Format::Csv(table) = &mut self.layout.format else { return Ok(()) };
        let refuse = |why| Error::Invalid(format!("cannot import {}: {why}", self.name));
        table.match_values(stored).map_err(refuse)
    }

    /// The file's first rows, as the pipeline gets them.
    pub fn first_rows(&mut self) -> Result<Vec<Document>> {
        let mut decoder =
            Decoder::with(None, Decoding { transform: None, ..self.layout.decoding.clone() });
        match &mut self.input {
            Input::Avro(file) => {
                let records = file.parts.peek().and_then(|part| part.as_ref().ok()).cloned();
                file.decode(records.unwrap_or_default(), &mut decoder, self.layout.envelope());
            }
            Input::Parquet(file) => {
                let read = file.decode(&mut file.start(), HEAD_BYTES, &self.layout, &mut decoder);
                read.map_err(|cause| Error::Read { name: self.name.clone(), cause })?;
            }
            Input::Text(text) => {
                let records = text.read_until(|text| self.layout.format.whole_records(text));
                let unreadable =
                    |why| Error::Invalid(format!("cannot import {}: {why}", self.name));
                self.layout.decode(records.map_err(unreadable)?, &mut decoder);
            }
        }
        Ok(match decoder.finish().rows {
            Rows::Documents(rows) => rows.into_iter().collect(),
            Rows::Readings(_) => Vec::new(),
        })
    }

    /// What a rejection's `origin` counts: `line`, or in a binary file, `record`.
    pub fn unit(&self) -> &'static str {
        match self.layout.format {
            Format::Bson | Format::Avro | Format::Parquet => "record",
            _ => "line",
        }
    }

    /// What the rows are decoded for. `None`: a plain collection.
    pub fn spec(&self) -> Option<&ReadingsSpec> {
        self.layout.spec.as_ref()
    }

    /// The choices made on the user's behalf, to be shown to them.
    pub fn notes(&self) -> Vec<String> {
        let Some(table) = self.layout.format.table() else { return self.notes.clone() };
        [&table.columns.header.notes[..], &self.notes, &table.notes].concat()
    }

    /// The file's size; `None` for a pipe.
    pub fn size(&self) -> Option<u64> {
        if let Location::File { size, .. } = self.location { Some(size) } else { None }
    }

    /// Readings from across the whole file, whose devices can cut a new collection evenly even if
    /// the file is sorted by device. `None` for a plain collection, if the file can only be read
    /// from its start, or if none is found.
    pub fn sample(&self) -> Result<Option<Batch>> {
        let (
            Location::File { path, size },
            Input::Text(text @ Text { is_verbatim: true, .. }),
            Some(_),
        ) = (&self.location, &self.input, self.spec())
        else {
            return Ok(None);
        };
        let unreadable = |cause| Error::Read { name: self.name.clone(), cause };
        let mut file = File::open(path).map_err(unreadable)?;
        let mut decoder = self.layout.decoder();
        let mut window = Vec::new();
        let step = (size / SAMPLE_WINDOWS).max(SAMPLE_WINDOW_BYTES);
        for index in 0..size.div_ceil(step) {
            // At even steps, every window could meet the same few devices of a regular cycle.
            let jitter =
                (index as f64 * GOLDEN_RATIO).fract() * (step - SAMPLE_WINDOW_BYTES) as f64;
            let start = index * step + jitter as u64;
            window.clear();
            file.seek(SeekFrom::Start(start)).map_err(unreadable)?;
            (&file).take(SAMPLE_WINDOW_BYTES).read_to_end(&mut window).map_err(unreadable)?;
            text.end_lines(&mut window);
            let records = match (start, &self.layout.format) {
                (0, Format::JsonLines | Format::LineProtocol) => &window,
                (_, format) => format.align(&window),
            };
            self.layout.decode(records, &mut decoder);
        }
        Ok(match decoder.finish().rows {
            Rows::Readings(batch) if !batch.is_empty() => Some(batch),
            _ => None,
        })
    }
}

/// Whether the rows go into a plain collection. Refuses options that contradict the destination.
pub(crate) fn is_plain(
    options: &ImportOptions,
    destination: Destination<'_>,
) -> Result<bool, String> {
    let names_fields = !options.device_fields.is_empty()
        || options.on_conflict.is_some()
        || options.device.is_some()
        || options.names_time();
    match (destination, options.plain) {
        (Destination::Readings(_), true) => {
            Err("the collection holds readings; leave out --plain, or import into another".into())
        }
        (Destination::Plain, _) | (_, true) if names_fields => Err(
            "a plain collection has no device, time field or conflict rule; leave out those flags"
                .into(),
        ),
        (Destination::Plain, _) | (_, true) => Ok(true),
        _ => Ok(false),
    }
}
