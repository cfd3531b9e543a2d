//! Files and pipes to rows. It runs in the client, so that a dry run needs no server.

mod calendar;
mod csv;
mod fields;
mod format;
mod input;
mod parts;

use std::f64::consts::GOLDEN_RATIO;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use jiff::tz::TimeZone;
use sonde_model::{Batch, ReadingsSpec};

pub(crate) use self::fields::Fields;
use self::format::Format;
use self::input::Input;
pub use self::parts::{Part, Parts};
use crate::decode::{BYTE_ORDER_MARK, Decoder, Decoding, Rows};
use crate::{Error, Result, time};

/// How much of a file is read to tell its format and fields, and how far that may go on for want
/// of one whole record.
const HEAD: usize = 256 << 10;
const MAX_HEAD: usize = 64 << 20;
/// A part is large enough to spread the cost of a durable write, and small enough to hold several.
const PART_READINGS: usize = 60_000;
const MAX_PART_BYTES: usize = 8 << 20;
/// Documents take many times the room of their text.
const PLAIN_PART_BYTES: usize = 1 << 20;
const SAMPLE_WINDOWS: u64 = 256;
const SAMPLE_WINDOW_BYTES: u64 = 16 << 10;

/// What the user said about a file.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    pub device_fields: Vec<String>,
    /// The device of rows that name none.
    pub device: Option<String>,
    pub time_field: Option<String>,
    /// An IANA name or an offset, for times that have no zone. The default is UTC.
    pub timezone: Option<String>,
    pub plain: bool,
}

/// What an import goes into.
#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    /// The collection does not exist, or is unknown (a dry run). Create it with [`Import::spec`].
    New,
    Readings(&'a ReadingsSpec),
    Plain,
}

/// All that a thread needs to decode a stretch of the file.
#[derive(Clone)]
struct Layout {
    format: Format,
    spec: Option<ReadingsSpec>,
    device: Option<String>,
    zone: TimeZone,
}

impl Layout {
    fn decoder(&self) -> Decoder {
        Decoder::with(
            self.spec.as_ref(),
            Decoding { zone: self.zone.clone(), ..Decoding::default() },
        )
    }

    fn decode(&self, records: &[u8], decoder: &mut Decoder) -> u64 {
        self.format.decode(records, decoder, self.device.as_deref().map(str::as_bytes))
    }
}

/// What is left to parse: `unread`, then the rest of the input.
struct Text {
    unread: Vec<u8>,
    input: Input,
    has_more: bool,
}

impl Text {
    /// Reads on until `length` finds something, which it need not once the input has ended.
    fn read_until(&mut self, length: impl Fn(&[u8]) -> usize) -> io::Result<&[u8]> {
        while self.has_more && length(&self.unread) == 0 && self.unread.len() < MAX_HEAD {
            let wanted = HEAD.max(self.unread.len());
            self.has_more = self.input.fill(&mut self.unread, wanted)?;
        }
        Ok(if self.has_more { &self.unread[..length(&self.unread)] } else { &self.unread })
    }
}

/// A file whose format and fields are settled. Its calls block.
pub struct Import {
    name: String,
    /// With its size, for a file that can be read again.
    file: Option<(PathBuf, u64)>,
    layout: Layout,
    notes: Vec<String>,
    text: Text,
    header_bytes: u64,
    first_line: u64,
    /// Whether it is a JSON array, which must be closed.
    is_array: bool,
    /// How many bytes make a part.
    stretch: usize,
}

impl Import {
    /// Reads the file's start. A `path` of `-` is standard input.
    pub fn open(
        path: &Path,
        options: &ImportOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let unreadable = |cause| Error::Read { name: name.clone(), cause };
        let refuse = |why: String| Error::Invalid(format!("cannot import {name}: {why}"));
        let zone = options.timezone.as_deref().map_or(Ok(TimeZone::UTC), time::zone)?;
        let (input, size) = if is_stdin {
            (Input::pipe(io::stdin()), None)
        } else {
            open(path).map_err(unreadable)?
        };

        let mut text = Text { unread: Vec::new(), input, has_more: true };
        text.read_until(enough_to_detect).map_err(unreadable)?;
        let head = text.unread.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text.unread);
        let (format, header) = Format::detect(head, &name).map_err(refuse)?;
        let is_array =
            matches!(format, Format::JsonValues) && head.trim_ascii_start().starts_with(b"[");
        let first_line = 1 + format::line_ends(&head[..header]);
        let header_bytes = text.unread.len() - head.len() + header;
        text.unread.drain(..header_bytes);

        let records = text.read_until(|text| format.whole_records(text)).map_err(unreadable)?;
        let mut decoder = Decoder::new(None);
        format.decode(records, &mut decoder, None);
        let Rows::Documents(rows) = decoder.finish().rows else {
            return Err(refuse("its first rows did not decode to documents".into()));
        };
        let row_bytes = records.len().div_ceil(rows.len().max(1));

        let mut layout = Layout { format, spec: None, device: None, zone };
        let (mut notes, mut stretch) = (Vec::new(), PLAIN_PART_BYTES);
        if !is_plain(options, destination).map_err(refuse)? {
            let columns =
                if let Format::Csv(header) = &layout.format { &header.0[..] } else { &[] };
            let existing =
                if let Destination::Readings(spec) = destination { Some(spec) } else { None };
            let stem = size.and(path.file_stem()).map(|stem| stem.to_string_lossy());
            let choice = Fields::new(columns, &rows).choose(options, existing, stem.as_deref());
            let choice = choice.map_err(refuse)?;
            (layout.spec, layout.device, notes) = (Some(choice.spec), choice.device, choice.notes);
            stretch = (row_bytes * PART_READINGS).clamp(HEAD, MAX_PART_BYTES);
        }
        let (file, header_bytes) = (size.map(|size| (path.to_owned(), size)), header_bytes as u64);
        Ok(Self { name, file, layout, notes, text, header_bytes, first_line, is_array, stretch })
    }

    /// What the rows are decoded for. `None`: a plain collection.
    pub fn spec(&self) -> Option<&ReadingsSpec> {
        self.layout.spec.as_ref()
    }

    /// The choices made on the user's behalf, to be shown to them.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The file's size; `None` for a pipe.
    pub fn size(&self) -> Option<u64> {
        self.file.as_ref().map(|file| file.1)
    }

    /// Readings from across the whole file, whose devices can cut a new collection evenly even if
    /// the file is sorted by device. `None` for a pipe or a plain collection, or if none is found.
    pub fn sample(&self) -> Result<Option<Batch>> {
        let (Some((path, size)), Some(_)) = (&self.file, self.spec()) else { return Ok(None) };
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
            let records = match (start, &self.layout.format) {
                (0, Format::JsonLines) => &window,
                (_, format) => format.align(&window),
            };
            self.layout.decode(records, &mut decoder);
        }
        Ok(match decoder.finish().rows {
            Rows::Readings(batch) if !batch.is_empty() => Some(batch),
            _ => None,
        })
    }

    /// Starts the parsing threads. Dropping the iterator stops them.
    pub fn parts(self) -> Parts {
        Parts::start(self)
    }
}

fn open(path: &Path) -> io::Result<(Input, Option<u64>)> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok(match metadata.is_file() {
        true => (Input::File(file), Some(metadata.len())),
        false => (Input::pipe(file), None),
    })
}

/// A whole line shows the format, and so does the start of an array, which may have no line end.
fn enough_to_detect(head: &[u8]) -> usize {
    let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start();
    let is_enough = text.contains(&b'\n') || text.starts_with(b"[{") || text.len() >= HEAD / 2;
    if is_enough { head.len() } else { 0 }
}

pub(crate) fn is_plain(
    options: &ImportOptions,
    destination: Destination<'_>,
) -> Result<bool, String> {
    let names_fields = !options.device_fields.is_empty()
        || options.device.is_some()
        || options.time_field.is_some();
    match (destination, options.plain) {
        (Destination::Readings(_), true) => {
            Err("the collection holds readings; leave out --plain, or import into another".into())
        }
        (Destination::Plain, _) | (_, true) if names_fields => Err(
            "a plain collection has no device or time field; leave out the flags that name them"
                .into(),
        ),
        (Destination::Plain, _) | (_, true) => Ok(true),
        _ => Ok(false),
    }
}
