//! Files and pipes to rows. It runs in the client, so that a dry run needs no server.
//!
//! ```text
//! bytes -> unpack -> UTF-8 -> Text -> whole records -> Layout -> Decoder -> Part
//! ```
//!
//! [`Import`] first settles a `Layout` from the start of the file: the format, a table's header,
//! the device and the time. A `Survey` then reads on for the columns' types, the encoding and
//! what the start left open. Each
//! choice becomes a note, and what cannot be settled is an error that names the flag.

mod aligned;
mod avro;
mod calendar;
mod cells;
mod column_type;
mod columns;
mod csv;
mod fields;
mod format;
mod header;
mod input;
mod joining;
mod json_time;
mod layout;
mod months;
mod numbers;
mod options;
mod parts;
mod spelling;
mod stated_zone;
mod survey;
mod text;
mod time_choice;
mod time_field;
mod unpack;

use std::f64::consts::GOLDEN_RATIO;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bson::{Bson, Document};
use bytes::{Buf, Bytes};
use jiff::tz::TimeZone;
use sonde_model::{Batch, ReadingsSpec};

use self::avro::Container;
use self::column_type::{ColumnRule, ColumnType, StoredValues};
pub(crate) use self::fields::Fields;
use self::format::Format;
use self::input::{Input, Wait};
use self::layout::Layout;
pub use self::numbers::Decimal;
pub use self::options::{ImportOptions, InputFormat};
pub use self::parts::{Part, Parts};
use self::survey::{Survey, TableSurvey};
use self::text::Text;
use self::unpack::{Charset, Reader, Trace, Unpacked, unpack};
use crate::decode::{Decoding, Rows};
use crate::{Error, Result, time};

/// How much of a file is read to tell its format and fields.
const HEAD: usize = 256 << 10;
/// JSON and line protocol are UTF-8 by definition, so only this much is checked for another
/// encoding beforehand. A bad byte after it costs its row.
const CHECKED_MESSAGES: usize = 64 << 20;
/// How much of a pipe is held for the survey, and how often it may keep a doubt waiting.
const MAX_LOOKAHEAD: usize = 16 << 20;
const MAX_WAITS: usize = 8;
/// A part is large enough to spread the cost of a durable write, and small enough to hold several.
const PART_READINGS: usize = 60_000;
const MAX_PART_BYTES: usize = 8 << 20;
/// Documents take many times the room of their text, and a server decodes many requests at once.
const SMALL_PART_BYTES: usize = 1 << 20;
/// With more, values are being used as names. Each makes a column, so parts are kept small.
const MANY_FIELDS: usize = 2000;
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
}

enum Origin {
    File { path: PathBuf, size: u64 },
    Pipe,
    Bytes(Bytes),
}

impl Origin {
    /// The same bytes from their start, unless they can be read only once.
    fn reopen(&self) -> io::Result<Option<Reader>> {
        Ok(match self {
            Self::File { path, .. } => Some(Box::new(File::open(path)?)),
            Self::Bytes(bytes) => Some(Box::new(Cursor::new(bytes.clone()))),
            Self::Pipe => None,
        })
    }

    /// The text that `reader` gives. A request that needs no unpacking is not copied.
    fn text(&self, reader: Reader, is_verbatim: bool, charset: Charset) -> Text {
        Text::new(match (self, charset) {
            (Self::Pipe, _) => Input::pipe(reader),
            (Self::Bytes(text), Charset::Unstated) if is_verbatim => {
                Input::Memory { text: text.clone(), read: 0 }
            }
            _ => Input::Stored(reader),
        })
    }

    /// The file's name, without `.csv` or `.csv.gz`.
    fn stem(&self) -> Option<String> {
        let Self::File { path, .. } = self else { return None };
        let name = path.file_name()?.to_string_lossy();
        Some(Path::new(uncompressed(&name)).file_stem()?.to_string_lossy().into())
    }
}

fn uncompressed(name: &str) -> &str {
    let is_codec = |end: &str| ["gz", "gzip", "zst", "zstd"].contains(&&*end.to_ascii_lowercase());
    name.rsplit_once('.').filter(|(_, end)| is_codec(end)).map_or(name, |(name, _)| name)
}

enum Records {
    Text(Text),
    Avro(Box<Container>),
}

/// Why a file cannot be imported, before its name is added.
enum Refusal {
    Unreadable(io::Error),
    Invalid(String),
}

impl From<io::Error> for Refusal {
    fn from(cause: io::Error) -> Self {
        Self::Unreadable(cause)
    }
}

impl From<String> for Refusal {
    fn from(why: String) -> Self {
        Self::Invalid(why)
    }
}

/// A file whose format and fields are settled. Its calls block.
pub struct Import {
    name: String,
    origin: Origin,
    is_verbatim: bool,
    /// A random number for an import whose readings replace stored ones.
    replacing: Option<i64>,
    charset: Charset,
    layout: Layout,
    notes: Vec<String>,
    table: Option<TableSurvey>,
    records: Records,
    trace: Arc<Trace>,
    first_line: u64,
    /// Whether it is a JSON array, which must be closed.
    is_array: bool,
    /// How many bytes make a part.
    stretch: usize,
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
            return Self::start("standard input", Origin::Pipe, pipe, options, destination);
        }
        let name = path.display().to_string();
        let unreadable = |cause| Error::Read { name: name.clone(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let origin = match file.metadata().map_err(unreadable)? {
            stored if stored.is_file() => Origin::File { path: path.into(), size: stored.len() },
            _ => Origin::Pipe,
        };
        Self::start(&name, origin, Box::new(file), options, destination)
    }

    /// For a request's body, which errors call `name`. Like a pipe, it has no default device.
    pub fn from_bytes(
        name: &str,
        bytes: Bytes,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        Self::start(
            name,
            Origin::Bytes(bytes.clone()),
            Box::new(Cursor::new(bytes)),
            options,
            destination,
        )
    }

    fn start(
        name: &str,
        origin: Origin,
        file: Reader,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        let zone = options.timezone.as_deref().map_or(Ok(TimeZone::UTC), time::zone)?;
        let decoding = Decoding {
            zone,
            time_unit: options.time_unit,
            unwind: options.unwind.clone(),
            ..Decoding::default()
        };
        let settle = || -> Result<Self, Refusal> {
            let has_readings = !is_plain(options, destination)?;
            let mut import = Self::detect(name, origin, file, decoding, options, has_readings)?;
            if has_readings {
                let existing =
                    if let Destination::Readings(spec) = destination { Some(spec) } else { None };
                import.choose_fields(options, existing)?;
            }
            import.survey(options)?;
            Ok(import)
        };
        settle().map_err(|refusal| match refusal {
            Refusal::Unreadable(cause) => Error::Read { name: name.into(), cause },
            Refusal::Invalid(why) => Error::Invalid(format!("cannot import {name}: {why}")),
        })
    }

    /// Tells the format, and reads past any header.
    fn detect(
        name: &str,
        origin: Origin,
        file: Reader,
        decoding: Decoding,
        options: &ImportOptions,
        has_readings: bool,
    ) -> Result<Self, Refusal> {
        let Unpacked { reader, format, is_verbatim, charset, trace } = unpack(file, options)?;
        let text = |reader| origin.text(reader, is_verbatim, charset);
        let (mut notes, mut first_line, mut is_array) = (Vec::new(), 1, false);
        let (format, records) = match format {
            Some(InputFormat::Avro) => {
                (Format::Avro, Records::Avro(Container::open(reader)?.into()))
            }
            Some(InputFormat::Bson) => (Format::Bson, Records::Text(text(reader))),
            _ => {
                let mut text = text(reader);
                let head = text.read_head(format::is_enough_to_detect)?;
                // The head may end inside a character.
                let lines = memchr::memrchr(b'\n', head).map_or(0, |at| at + 1);
                charset.check(&head[..lines], 1)?;
                let mut format = Format::detect(head, uncompressed(name), options, has_readings)?;
                is_array = matches!(format, Format::JsonValues)
                    && head.trim_ascii_start().starts_with(b"[");
                if let Format::Csv(columns) = &mut format {
                    first_line += format::line_ends(&head[..columns.header.length]);
                    text.unread.advance(columns.header.length);
                    notes.append(&mut columns.header.notes);
                }
                (format, Records::Text(text))
            }
        };
        Ok(Self {
            name: name.into(),
            origin,
            is_verbatim,
            replacing: options.replace.then(rand::random),
            charset,
            layout: Layout {
                format,
                spec: None,
                device: None,
                metric_field: None,
                decoding,
                spelling: None,
                joined_fields: None,
            },
            notes,
            table: None,
            records,
            trace,
            first_line,
            is_array,
            stretch: SMALL_PART_BYTES,
        })
    }

    fn choose_fields(
        &mut self,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
    ) -> Result<(), Refusal> {
        let Self { layout, notes, .. } = self;
        layout.name_columns(options, existing, notes)?;
        let (mut decoder, mut length) = (layout.decoder(), 0);
        match &mut self.records {
            Records::Avro(container) => container.preview(&mut decoder),
            Records::Text(text) => {
                let records = text.read_until(|text| layout.format.whole_records(text))?;
                layout.join_fields(records, options, existing, notes)?;
                layout.decode(records, &mut decoder);
                length = records.len();
            }
        }
        let first = decoder.finish();
        let row_bytes = length.div_ceil((first.rows.len() + first.rejections.len()).max(1));
        let most =
            if let Origin::Bytes(_) = self.origin { SMALL_PART_BYTES } else { MAX_PART_BYTES };
        let Rows::Documents(rows) = first.rows else {
            return Err("its first rows did not decode to documents".to_owned().into());
        };
        let names =
            if let Format::Csv(columns) = &layout.format { columns.fields() } else { vec![] };
        let rows = Vec::from_iter(rows);
        let mut fields = Fields::new(&names, &rows);
        let is_crowded = fields.count() > names.len() + MANY_FIELDS;
        self.stretch =
            if is_crowded { HEAD } else { (row_bytes * PART_READINGS).clamp(HEAD, most) };
        let stem = self.origin.stem();
        let flat = layout.flatten_time(&mut fields, options, existing, notes);
        let time_field = flat.or_else(|| options.time_field.clone());
        let renamed = ImportOptions { time_field, ..options.clone() };
        layout.choose_fields(&fields, &renamed, existing, stem.as_deref(), notes)?;
        if let (Some(columns), Some(spec), false) =
            (layout.format.columns(), &layout.spec, options.names_time())
        {
            columns.check_whole(spec)?;
        }
        // A device with a wrong clock posts times that look like anything, and they are stored.
        let is_message = matches!(self.origin, Origin::Bytes(_))
            && existing.is_some()
            && !matches!(layout.format, Format::Csv(_));
        let is_guessed = existing.is_none() && !options.names_time();
        let read = layout.read_times(&fields, options, is_guessed, notes);
        Ok(read.or_else(|why| if is_message { Ok(()) } else { Err(why) })?)
    }

    /// Settles the encoding, the dates and the columns' types. A file is read twice for that, and
    /// a pipe is read ahead.
    fn survey(&mut self, options: &ImportOptions) -> Result<(), Refusal> {
        let (Records::Text(text), layout) = (&mut self.records, &self.layout) else {
            return Ok(());
        };
        let columns = layout.format.columns();
        let mut survey = Survey::new(layout, options, self.charset, self.first_line);
        let mut seen = text.read_until(|text| layout.format.whole_records(text))?.len();
        if !text.has_more || matches!(layout.format, Format::Bson) {
            survey.add(layout, &text.unread[..seen])?;
        } else if let Some(file) = self.origin.reopen()? {
            let reader = unpack(file, options)?.reader;
            let mut again = self.origin.text(reader, self.is_verbatim, self.charset);
            again.read_head(format::is_enough_to_detect)?;
            again.unread.advance(again.unread.len().min(columns.map_or(0, |it| it.header.length)));
            let mut read = 0;
            while !again.is_done()
                && (columns.is_some() || read < CHECKED_MESSAGES || survey.has_doubt(layout))
                // What stops this pass stops the import too, after the rows before it.
                && let Ok(records) = again.cut(&layout.format, HEAD)
            {
                survey.add(layout, &records)?;
                read += records.len();
            }
        } else {
            survey.add(layout, &text.unread[..seen])?;
            let mut waits = 0;
            while text.has_more && !text.is_cut_off() && text.unread.len() < MAX_LOOKAHEAD {
                let wait = match (survey.has_doubt(layout), waits) {
                    (true, ..MAX_WAITS) => Wait::ForBytes,
                    (false, 0) => Wait::Briefly,
                    _ => break,
                };
                let held = text.unread.len();
                text.fill(HEAD, wait)?;
                waits += usize::from(text.unread.len() < held + HEAD);
                let rest = &text.unread[seen..];
                let whole =
                    if text.has_more { layout.format.whole_records(rest) } else { rest.len() };
                survey.add(layout, &rest[..whole])?;
                seen += whole;
            }
        }
        self.table = survey.conclude(&mut self.layout, &mut self.notes)?;
        Ok(())
    }

    /// The device fields whose ids have no type of their own: `7` in a table or in `--device` may
    /// be a number or text. Each comes with a pipeline, whose rows in an existing collection go to
    /// [`Self::match_ids`].
    pub fn untyped_ids(&self) -> Vec<(String, Vec<Bson>)> {
        let Layout { format, spec, device, .. } = &self.layout;
        let is_given = device.as_ref().is_some_and(|id| column_type::is_integer(id.as_bytes()));
        let has_digits = |columns: &columns::Columns, field: &String| {
            let column = columns.names.iter().position(|name| name == field);
            // A pipe's later rows have not been seen.
            column.is_some_and(|it| columns.has_numbers[it] || matches!(self.origin, Origin::Pipe))
        };
        let fields = spec.iter().flat_map(|spec| &spec.device_fields);
        let fields =
            fields.filter(|it| is_given || format.columns().is_some_and(|c| has_digits(c, it)));
        fields.map(|field| (field.clone(), ColumnType::stored_ids_pipeline(field))).collect()
    }

    /// Gives a field's ids the type that they have in the collection, so that no device gets a twin.
    pub fn match_ids(&mut self, field: &str, stored: &[Document]) {
        let Some(id_type) = ColumnType::of_stored_ids(stored) else { return };
        let layout = &mut self.layout;
        if let Format::Csv(columns) = &mut layout.format
            && let Some(column) = columns.names.iter().position(|name| name == field)
        {
            columns.rules[column] = ColumnRule::of(id_type);
            if layout.spec.as_ref().is_some_and(|spec| spec.device_fields.len() > 1) {
                return;
            }
        }
        layout.decoding.is_key_text = id_type == ColumnType::Text;
    }

    /// For a table, whose cells have no types of their own: a pipeline whose rows in an existing
    /// collection go to [`Self::match_values`].
    pub fn untyped_values(&self) -> Option<Vec<Bson>> {
        self.table.as_ref().and(self.spec()).map(|spec| StoredValues::pipeline(&spec.time_field))
    }

    /// Gives a table's values the types that they have in the collection, so that a row that it
    /// already holds is the same reading again.
    pub fn match_values(&mut self, stored: &[Document]) -> Result<()> {
        let (Some(table), Format::Csv(columns)) = (&mut self.table, &mut self.layout.format) else {
            return Ok(());
        };
        let refuse = |why| Error::Invalid(format!("cannot import {}: {why}", self.name));
        table.match_values(columns, stored).map_err(refuse)
    }

    /// What a rejection's `origin` counts: `line`, or in a binary file, `record`.
    pub fn unit(&self) -> &'static str {
        if let Format::Bson | Format::Avro = self.layout.format { "record" } else { "line" }
    }

    /// What the rows are decoded for. `None`: a plain collection.
    pub fn spec(&self) -> Option<&ReadingsSpec> {
        self.layout.spec.as_ref()
    }

    /// The choices made on the user's behalf, to be shown to them.
    pub fn notes(&self) -> Vec<String> {
        let on_columns = self.table.iter().flat_map(|table| &table.notes);
        self.notes.iter().chain(on_columns).cloned().collect()
    }

    /// The file's size; `None` for a pipe.
    pub fn size(&self) -> Option<u64> {
        if let Origin::File { size, .. } = self.origin { Some(size) } else { None }
    }

    /// Readings from across the whole file, whose devices can cut a new collection evenly even if
    /// the file is sorted by device. `None` for a plain collection, if the file can only be read
    /// from its start, or if none is found.
    pub fn sample(&self) -> Result<Option<Batch>> {
        let (Origin::File { path, size }, Records::Text(text), Some(_), true) =
            (&self.origin, &self.records, self.spec(), self.is_verbatim)
        else {
            return Ok(None);
        };
        let unreadable = |cause| Error::Read { name: self.name.clone(), cause };
        let mut file = File::open(path).map_err(unreadable)?;
        let (mut decoder, mut window) = (self.layout.decoder(), Vec::new());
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

    /// Starts the parsing threads, which dropping the iterator stops. Bytes in memory are parsed
    /// by the caller's thread instead, a part at a time.
    pub fn parts(self) -> Parts {
        Parts::start(self)
    }
}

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
