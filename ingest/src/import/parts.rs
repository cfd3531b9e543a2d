//! Parses a file on several threads, and delivers it in order.
//!
//! A thread locks the input, cuts the next run of whole records from it, and queues a channel for
//! its result before it unlocks. The queue is thus in the file's order. It is short, which bounds
//! memory and stops the threads when nobody takes their parts.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::{io, iter, mem};

use bytes::Bytes;
use parking_lot::Mutex;

use super::format::{self, Format};
use super::input::{BytesRead, CutError, Location, MAX_RECORD_BYTES, Text, line_ends};
use super::layout::Layout;
use super::{Import, Input};
use crate::decode::{DecodeError, Decoded, Decoder, Rejection, RejectionKind, Rows};
use crate::{Error, Result};

/// More would outrun any server.
const MAX_THREADS: usize = 4;

/// The rows of a run of a file's records.
#[derive(Debug)]
pub struct Part {
    /// May be empty.
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
    /// How many rows the pipeline dropped.
    pub skipped: u64,
    /// How many more bytes of the file, as it is stored, were read for it.
    pub bytes: u64,
}

/// A part whose lines are numbered from 0, since only the order of delivery tells where it starts.
struct Parsed {
    decoded: Decoded,
    lines: u64,
    /// How much of the file had been read when it was cut.
    position: u64,
}

type ParsedParts = Box<dyn Iterator<Item = Result<Parsed, CutError>> + Send>;

/// A file's parts, in order. `next` blocks, and an error is the last item.
pub struct Parts {
    name: String,
    unit: &'static str,
    replacing: Option<i64>,
    parsed: ParsedParts,
    next_line: u64,
    position: u64,
}

impl Import {
    /// Starts the parsing threads, which dropping the iterator stops. Avro, Parquet and bytes in
    /// memory are parsed by the caller's thread instead, a part at a time.
    pub fn parts(self) -> Parts {
        let unit = self.unit();
        let size = self.size();
        let Self { name, layout, bytes_read, part_bytes, replacing, .. } = self;
        let next_line = layout.format.first_line();
        let mut decoder = layout.decoder();
        let parsed: ParsedParts = match self.input {
            Input::Avro(mut file) => Box::new(iter::from_fn(move || {
                Some(file.parts.next()?.map_err(CutError::Io).map(|records| {
                    let lines = records.len() as u64;
                    file.decode(records, &mut decoder, layout.envelope());
                    let position = bytes_read.load(Ordering::Relaxed);
                    Parsed { decoded: decoder.finish(), lines, position }
                }))
            })),
            Input::Parquet(file) => {
                let mut at = file.start();
                Box::new(iter::from_fn(move || {
                    let first = at.rows_read;
                    if let Err(error) = file.decode(&mut at, part_bytes, &layout, &mut decoder) {
                        return Some(Err(CutError::Io(error)));
                    }
                    let lines = at.rows_read - first;
                    let position = file.bytes_read(&at, size);
                    (lines > 0).then(|| Ok(Parsed { decoded: decoder.finish(), lines, position }))
                }))
            }
            Input::Text(text) => {
                let is_array = matches!(layout.format, Format::JsonValues)
                    && text.unread.trim_ascii_start().starts_with(b"[");
                let layout = Arc::new(layout);
                let cutter =
                    Cutter { text, layout: layout.clone(), is_array, part_bytes, bytes_read };
                match self.location {
                    Location::Bytes(_) => {
                        Box::new(cutter.map(move |cut| Ok(cut?.parse(&layout, &mut decoder))))
                    }
                    _ => on_threads(cutter, layout),
                }
            }
        };
        Parts { name, unit, replacing, parsed, next_line, position: 0 }
    }
}

impl Iterator for Parts {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Result<Part>> {
        let Self { name, unit, next_line, .. } = self;
        let error = match self.parsed.next()? {
            Ok(parsed) => return Some(Ok(self.deliver(parsed))),
            Err(CutError::RecordTooLong) => Error::Invalid(format!(
                "{unit} {next_line} of {name} goes on for more than {} MiB; check its line end, \
                 brackets and quotes",
                MAX_RECORD_BYTES >> 20
            )),
            Err(CutError::OtherHeader) => Error::Invalid(format!(
                "line {next_line} of {name} is a header with other columns than the first; import \
                 the lines from there on as a file of their own"
            )),
            Err(CutError::Io(cause)) => Error::Read { name: name.clone(), cause },
        };
        self.parsed = Box::new(iter::empty());
        Some(Err(error))
    }
}

impl Parts {
    fn deliver(&mut self, Parsed { decoded, lines, position }: Parsed) -> Part {
        let Decoded { rows, mut rejections, skipped } = decoded;
        rejections.iter_mut().for_each(|rejection| rejection.origin += self.next_line);
        self.next_line += lines;
        if rejections.pop_if(|last| last.kind == RejectionKind::OtherHeader).is_some() {
            self.parsed = Box::new(iter::once(Err(CutError::OtherHeader)));
        }
        let rows = match (rows, self.replacing) {
            (Rows::Readings(batch), Some(id)) => Rows::Readings(batch.into_replacing_import(id)),
            (rows, _) => rows,
        };
        Part {
            rows,
            rejections,
            skipped,
            bytes: position - mem::replace(&mut self.position, position),
        }
    }
}

fn on_threads(cutter: Cutter, layout: Arc<Layout>) -> ParsedParts {
    // A repeated hour is told apart by the order of the whole file.
    let threads = match layout.decoding.zone.to_fixed_offset() {
        Ok(_) => std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
        Err(_) => 1,
    };
    let (sender, queue) = mpsc::sync_channel(threads);
    let cutter = Arc::new(Mutex::new(cutter));
    for (cutter, sender, layout) in iter::repeat_n((cutter, sender, layout), threads) {
        std::thread::spawn(move || -> Option<()> {
            let mut decoder = layout.decoder();
            loop {
                let mut locked = cutter.lock();
                let cut = locked.next()?;
                let (result, receiver) = mpsc::sync_channel(1);
                sender.send(receiver).ok()?;
                drop(locked);
                result.send(cut.map(|cut| cut.parse(&layout, &mut decoder))).ok()?;
            }
        });
    }
    Box::new(queue.into_iter().map(|result: mpsc::Receiver<_>| {
        result.recv().unwrap_or_else(|lost| Err(CutError::Io(io::Error::other(lost))))
    }))
}

/// The records of one part.
struct Cut {
    records: Bytes,
    position: u64,
    /// Whether the file ends here, and leaves its array open.
    is_unclosed: bool,
}

impl Cut {
    fn parse(self, layout: &Layout, decoder: &mut Decoder) -> Parsed {
        let lines = layout.decode(&self.records, decoder);
        if self.is_unclosed {
            let last_line = line_ends(self.records.trim_ascii_end());
            decoder.reject(last_line, 0, DecodeError::UnclosedArray, &[]);
        }
        Parsed { decoded: decoder.finish(), lines, position: self.position }
    }
}

struct Cutter {
    text: Text,
    layout: Arc<Layout>,
    /// Whether the file is an array whose end has not been checked yet.
    is_array: bool,
    part_bytes: usize,
    bytes_read: BytesRead,
}

impl Iterator for Cutter {
    type Item = Result<Cut, CutError>;

    fn next(&mut self) -> Option<Self::Item> {
        let records = self.text.cut(self.part_bytes, |text| self.layout.format.whole_records(text));
        let cut = records.map(|records| {
            let is_unclosed = self.text.is_done()
                && mem::take(&mut self.is_array)
                && format::is_cut_between_items(&records);
            let position = self.bytes_read.load(Ordering::Relaxed);
            (is_unclosed || !records.is_empty()).then_some(Cut { records, position, is_unclosed })
        });
        cut.transpose()
    }
}
