//! Parses a file on several threads, and delivers it in order.
//!
//! Each thread takes its turn to cut the next stretch of whole records from the input, and while
//! it holds that turn, queues the place where its result will arrive. The queue is short, which
//! bounds memory and stops the threads when nobody takes their parts.

use std::sync::{Arc, mpsc};
use std::{io, iter};

use bytes::Bytes;
use parking_lot::Mutex;

use super::avro::Container;
use super::text::{MAX_RECORD, Stop, Text};
use super::unpack::Trace;
use super::{Import, Layout, Origin, Records, format};
use crate::decode::{DecodeError, Decoded, Decoder, Rejection, RejectionKind, Rows};
use crate::{Error, Result};

/// More would outrun any server.
const MAX_THREADS: usize = 4;

/// A stretch of a file.
#[derive(Debug)]
pub struct Part {
    /// May be empty.
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
    /// How many more bytes of the file, as it is stored, were read for it.
    pub bytes: u64,
}

/// Its lines are numbered from 0, since only the order of delivery tells where it starts.
struct Parsed {
    decoded: Decoded,
    lines: u64,
    /// How much of the file had been read when it was cut.
    position: u64,
}

type Stretches = Box<dyn Iterator<Item = Result<Parsed, Stop>> + Send>;

/// A file's parts, in order. `next` blocks, and an error is the last item.
pub struct Parts {
    name: String,
    unit: &'static str,
    replacing: Option<i64>,
    stretches: Stretches,
    next_line: u64,
    position: u64,
}

impl Parts {
    pub(super) fn start(import: Import) -> Self {
        let (unit, replacing) = (import.unit(), import.replacing);
        let Import { name, origin, layout, records, trace, first_line, is_array, stretch, .. } =
            import;
        let stretches = match records {
            Records::Avro(container) => of_avro(container, layout, trace),
            Records::Text(text) => {
                let cutter = Cutter { text, is_array, stretch, trace };
                match origin {
                    Origin::Bytes(_) => on_demand(cutter, layout),
                    _ => on_threads(cutter, &layout),
                }
            }
        };
        Self { name, unit, replacing, stretches, next_line: first_line, position: 0 }
    }
}

impl Iterator for Parts {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Result<Part>> {
        let error = match self.stretches.next()? {
            Ok(Parsed { decoded: Decoded { rows, mut rejections }, lines, position }) => {
                rejections.iter_mut().for_each(|rejection| rejection.origin += self.next_line);
                self.next_line += lines;
                if rejections.pop_if(|last| last.kind == RejectionKind::OtherHeader).is_some() {
                    self.stretches = Box::new(iter::once(Err(Stop::OtherHeader)));
                }
                let bytes = position - std::mem::replace(&mut self.position, position);
                let rows = match (rows, self.replacing) {
                    (Rows::Readings(batch), Some(import)) => {
                        Rows::Readings(batch.into_replacing_import(import))
                    }
                    (rows, _) => rows,
                };
                return Some(Ok(Part { rows, rejections, bytes }));
            }
            Err(Stop::TooLong) => Error::Invalid(format!(
                "{} {} of {} goes on for more than {} MiB; check its line end, brackets and quotes",
                self.unit,
                self.next_line,
                self.name,
                MAX_RECORD >> 20
            )),
            Err(Stop::OtherHeader) => Error::Invalid(format!(
                "line {} of {} is a header with other columns than the first; import the lines \
                 from there on as a file of their own",
                self.next_line, self.name
            )),
            Err(Stop::Failed(cause)) => Error::Read { name: self.name.clone(), cause },
        };
        self.stretches = Box::new(iter::empty());
        Some(Err(error))
    }
}

fn of_avro(mut container: Box<Container>, layout: Layout, trace: Arc<Trace>) -> Stretches {
    let mut decoder = layout.decoder();
    Box::new(iter::from_fn(move || match container.decode(&mut decoder, layout.envelope()) {
        Ok(0) => None,
        Ok(lines) => Some(Ok(Parsed { decoded: decoder.finish(), lines, position: trace.bytes() })),
        Err(why) => Some(Err(Stop::Failed(io::Error::other(why)))),
    }))
}

fn on_demand(mut cutter: Cutter, layout: Layout) -> Stretches {
    let mut decoder = layout.decoder();
    Box::new(iter::from_fn(move || {
        let cut = cutter.cut(&layout)?;
        Some(cut.map(|cut| cut.parse(&layout, &mut decoder)))
    }))
}

fn on_threads(cutter: Cutter, layout: &Layout) -> Stretches {
    // A repeated hour is told apart by the order of the whole file.
    let threads = match layout.decoding.zone.to_fixed_offset() {
        Ok(_) => std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
        Err(_) => 1,
    };
    let (sender, queue) = mpsc::sync_channel(threads);
    let shared = Arc::new(Mutex::new((cutter, sender)));
    for _ in 0..threads {
        let (shared, layout) = (Arc::clone(&shared), layout.clone());
        std::thread::spawn(move || -> Option<()> {
            let mut decoder = layout.decoder();
            loop {
                let mut turn = shared.lock();
                let cut = turn.0.cut(&layout)?;
                let (result, place) = mpsc::sync_channel(1);
                turn.1.send(place).ok()?;
                drop(turn);
                result.send(cut.map(|cut| cut.parse(&layout, &mut decoder))).ok()?;
            }
        });
    }
    Box::new(queue.into_iter().map(|place: mpsc::Receiver<Result<Parsed, Stop>>| {
        place.recv().unwrap_or_else(|lost| Err(Stop::Failed(io::Error::other(lost))))
    }))
}

struct Cut {
    records: Bytes,
    position: u64,
    /// Whether the file ends with this stretch, and leaves its array open.
    is_cut_off: bool,
}

impl Cut {
    fn parse(self, layout: &Layout, decoder: &mut Decoder) -> Parsed {
        let lines = layout.decode(&self.records, decoder);
        if self.is_cut_off {
            let origin = format::line_ends(self.records.trim_ascii_end());
            decoder.reject(origin, 0, DecodeError::UnclosedArray, &[]);
        }
        Parsed { decoded: decoder.finish(), lines, position: self.position }
    }
}

struct Cutter {
    text: Text,
    /// Until the array's end has been looked at.
    is_array: bool,
    stretch: usize,
    trace: Arc<Trace>,
}

impl Cutter {
    /// The next stretch. `None` at the end.
    fn cut(&mut self, layout: &Layout) -> Option<Result<Cut, Stop>> {
        let records = match self.text.cut(&layout.format, self.stretch) {
            Ok(records) => records,
            Err(stop) => {
                (self.text.has_more, self.is_array) = (false, false);
                self.text.unread.clear();
                return Some(Err(stop));
            }
        };
        let is_cut_off = self.text.is_done()
            && std::mem::take(&mut self.is_array)
            && format::is_cut_between_items(&records);
        (is_cut_off || !records.is_empty())
            .then(|| Ok(Cut { records, position: self.trace.bytes(), is_cut_off }))
    }
}
