//! Parses a file on several threads, and delivers it in order.
//!
//! Each thread takes its turn to cut the next stretch of whole records from the input, and while
//! it holds that turn, queues the place where its result will arrive. The queue is short, which
//! bounds memory and stops the threads when nobody takes their parts.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;

use super::{Import, Layout, Text, format};
use crate::decode::{Decoded, Rejection, Rows, UNCLOSED_ARRAY};
use crate::{Error, Result};

/// More would outrun any server.
const MAX_THREADS: usize = 4;
/// Four times the largest document that MongoDB stores.
const MAX_RECORD: usize = 64 << 20;

/// A stretch of a file.
#[derive(Debug)]
pub struct Part {
    /// May be empty.
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
    /// How many bytes of the file it covers.
    pub bytes: u64,
}

enum Parsed {
    /// Its lines are numbered from 0, since only the order of delivery tells where it starts.
    Stretch {
        decoded: Decoded,
        bytes: usize,
        lines: u64,
    },
    TooLong,
    Failed(std::io::Error),
}

/// A file's parts, in order. `next` blocks.
pub struct Parts {
    name: String,
    queue: Receiver<Receiver<Parsed>>,
    next_line: u64,
    /// The header's, which count towards the first part.
    header_bytes: u64,
}

impl Parts {
    pub(super) fn start(import: Import) -> Self {
        let Import { name, layout, text, header_bytes, first_line, is_array, stretch, .. } = import;
        // A repeated hour is told apart by the order of the whole file.
        let threads = match layout.zone.to_fixed_offset() {
            Ok(_) => std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            Err(_) => 1,
        };
        let (sender, queue) = mpsc::sync_channel(threads);
        let cutter = Arc::new(Mutex::new(Cutter { text, is_array, stretch, queue: sender }));
        for _ in 0..threads {
            let (cutter, layout) = (Arc::clone(&cutter), layout.clone());
            std::thread::spawn(move || parse(&cutter, &layout));
        }
        Self { name, queue, next_line: first_line, header_bytes }
    }
}

impl Iterator for Parts {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Result<Part>> {
        let parsed = self.queue.recv().ok()?.recv();
        Some(match parsed.unwrap_or_else(|lost| Parsed::Failed(std::io::Error::other(lost))) {
            Parsed::Stretch { decoded: Decoded { rows, mut rejections }, bytes, lines } => {
                rejections.iter_mut().for_each(|rejection| rejection.origin += self.next_line);
                self.next_line += lines;
                let bytes = bytes as u64 + std::mem::take(&mut self.header_bytes);
                Ok(Part { rows, rejections, bytes })
            }
            Parsed::TooLong => Err(Error::Invalid(format!(
                "the record at line {} of {} goes on for more than {} MiB; check its line end, \
                 brackets and quotes",
                self.next_line,
                self.name,
                MAX_RECORD >> 20
            ))),
            Parsed::Failed(cause) => Err(Error::Read { name: self.name.clone(), cause }),
        })
    }
}

fn parse(cutter: &Mutex<Cutter>, layout: &Layout) {
    let (mut decoder, mut buffer) = (layout.decoder(), Vec::new());
    loop {
        let Some(Turn { result, is_cut_off }) = cutter.lock().take_turn(layout, &mut buffer) else {
            return;
        };
        let lines = layout.decode(&buffer, &mut decoder);
        if is_cut_off {
            let (reason, bytes) = (UNCLOSED_ARRAY.into(), Vec::new());
            let origin = format::line_ends(buffer.trim_ascii_end());
            decoder.rejections().push(Rejection { origin, item: 0, reason, bytes });
        }
        let parsed = Parsed::Stretch { decoded: decoder.finish(), bytes: buffer.len(), lines };
        if result.send(parsed).is_err() {
            return;
        }
    }
}

struct Turn {
    result: SyncSender<Parsed>,
    /// Whether the file ends with this stretch, and leaves its array open.
    is_cut_off: bool,
}

struct Cutter {
    text: Text,
    /// Until the array's end has been looked at.
    is_array: bool,
    stretch: usize,
    queue: SyncSender<Receiver<Parsed>>,
}

impl Cutter {
    /// Fills `buffer` with whole records, and returns where their result is to go.
    fn take_turn(&mut self, layout: &Layout, buffer: &mut Vec<u8>) -> Option<Turn> {
        let cut = self.cut(layout, buffer);
        let is_cut_off = !self.text.has_more
            && std::mem::take(&mut self.is_array)
            && format::is_cut_between_items(buffer);
        if cut.is_ok() && buffer.is_empty() && !is_cut_off {
            return None;
        }
        let (sender, receiver) = mpsc::sync_channel(1);
        self.queue.send(receiver).ok()?;
        let Err(failure) = cut else { return Some(Turn { result: sender, is_cut_off }) };
        (self.text.has_more, self.is_array) = (false, false);
        sender.send(*failure).ok().and(None)
    }

    fn cut(&mut self, layout: &Layout, buffer: &mut Vec<u8>) -> Result<(), Box<Parsed>> {
        let Text { input, unread, has_more } = &mut self.text;
        buffer.clear();
        buffer.append(unread);
        // What was read to tell the format must not wait for a slow pipe's next line.
        let mut whole = if input.is_pipe() { layout.format.whole_records(buffer) } else { 0 };
        while *has_more && whole == 0 {
            if buffer.len() > MAX_RECORD {
                return Err(Parsed::TooLong.into());
            }
            // A record longer than a stretch doubles the buffer, so that it is scanned few times.
            let wanted = self.stretch.saturating_sub(buffer.len()).max(buffer.len());
            *has_more = input.fill(buffer, wanted).map_err(Parsed::Failed)?;
            whole = layout.format.whole_records(buffer);
        }
        if *has_more {
            unread.extend(buffer.drain(whole..));
        }
        Ok(())
    }
}
