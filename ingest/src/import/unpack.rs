//! Undoes a file's compression and its encoding, as it is read.

use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use parking_lot::Mutex;

use super::{ImportOptions, InputFormat};

pub(super) type Reader = Box<dyn Read + Send>;

/// Enough to tell what a file holds.
const SIGNATURE: u64 = 6;
/// Western words have few accents in a row. Other scripts have nothing else.
const MAX_ACCENTS: usize = 3;
/// No UTF-8 has this byte, so the row that gets it in place of a damaged character is rejected.
const DAMAGED: u8 = 0xff;

/// What the readers have seen, on whichever thread they run.
#[derive(Default)]
pub(super) struct Trace {
    /// Of the file as it is stored.
    bytes: AtomicU64,
    notes: Mutex<Vec<String>>,
}

impl Trace {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut self.notes.lock())
    }
}

pub(super) struct Unpacked {
    /// Gives UTF-8, unless the format is binary.
    pub reader: Reader,
    /// The format that was named, or a binary one that was found.
    pub format: Option<InputFormat>,
    /// Whether a piece from the middle of the file can be read as it is.
    pub is_verbatim: bool,
    pub trace: Arc<Trace>,
}

pub(super) fn unpack(file: Reader, options: &ImportOptions) -> io::Result<Unpacked> {
    let trace = Arc::<Trace>::default();
    let (mut start, mut file) = peek(Box::new(Counted { file, trace: Arc::clone(&trace) }))?;
    let is_gzip = start.starts_with(&[0x1f, 0x8b, 8]);
    let is_zstd =
        matches!(start[..], [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]);
    if is_gzip {
        let stream = flate2::read::MultiGzDecoder::new(file);
        (start, file) = peek(Box::new(Expanded { stream, codec: "gzip" }))?;
    } else if is_zstd {
        (start, file) =
            peek(Box::new(Expanded { stream: zstd::Decoder::new(file)?, codec: "zstd" }))?;
    }
    let format = match options.input_format {
        None => binary_format(&start).map_err(io::Error::other)?,
        named => named,
    };
    if let Some(InputFormat::Bson | InputFormat::Avro) = format {
        return Ok(Unpacked { reader: file, format, is_verbatim: false, trace });
    }
    let marked = Encoding::for_bom(&start);
    io::copy(&mut file.by_ref().take(marked.map_or(0, |it| it.1 as u64)), &mut io::sink())?;
    let encoding = marked.map(|it| it.0).or(options.encoding).or(match start[..] {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    });
    let is_verbatim = !is_gzip && !is_zstd && encoding.is_none_or(Encoding::is_ascii_compatible);
    let mode = match encoding {
        Some(encoding) if encoding == UTF_8 => Mode::Utf8,
        Some(encoding) => Mode::Known(encoding.new_decoder_without_bom_handling()),
        None => Mode::Ascii(Arc::clone(&trace)),
    };
    let text = Transcoded { file, mode, held: Vec::new(), ready: Cursor::default() };
    Ok(Unpacked { reader: Box::new(text), format, is_verbatim, trace })
}

/// The first bytes, and a reader that still has them.
fn peek(mut file: Reader) -> io::Result<(Vec<u8>, Reader)> {
    let mut start = Vec::new();
    file.by_ref().take(SIGNATURE).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(file))))
}

fn binary_format(start: &[u8]) -> Result<Option<InputFormat>, &'static str> {
    Err(match start {
        [b'O', b'b', b'j', 1, ..] => return Ok(Some(InputFormat::Avro)),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "it is UTF-32; save it as UTF-8",
        // A length below 16 MiB, then a type and a name, or an empty document's end.
        [_, _, _, 0, 1..=0x13 | 0x7f | 0xff, 1..=255] | [5, 0, 0, 0, 0, ..] => {
            return Ok(Some(InputFormat::Bson));
        }
        [b'P', b'K', 3, 4, ..] => "it is a zip file or a workbook; unzip it, or save it as CSV",
        [0xd0, 0xcf, 0x11, 0xe0, ..] => "it is a workbook; save it as CSV",
        [b'B', b'Z', b'h', _, 0x31, 0x41] => "it is compressed; pipe it through `bzip2 -dc`",
        [0xfd, b'7', b'z', b'X', ..] => "it is compressed; pipe it through `xz -dc`",
        [b'P', b'A', b'R', b'1', 0x15, ..] => "it is Parquet; convert it to CSV or JSON",
        [0x6d, 0xe2, 0x99, 0x81, ..] => {
            "it is a mongodump archive; dump without --archive, and import the .bson file"
        }
        _ => return Ok(None),
    })
}

struct Counted {
    file: Reader,
    trace: Arc<Trace>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.trace.bytes.fetch_add(length as u64, Ordering::Relaxed);
        Ok(length)
    }
}

/// Words a codec's failures.
struct Expanded<R> {
    stream: R,
    codec: &'static str,
}

impl<R: Read> Read for Expanded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).map_err(|error| {
            let what = match error.kind() {
                _ if error.raw_os_error().is_some() => return error,
                io::ErrorKind::UnexpectedEof => "cut off".into(),
                _ => format!("damaged ({error})"),
            };
            let message = format!("its {} data is {what}; get a whole copy of it", self.codec);
            io::Error::new(error.kind(), message)
        })
    }
}

enum Mode {
    /// Only ASCII so far, which may go on for gigabytes before a `°` tells.
    Ascii(Arc<Trace>),
    Utf8,
    /// Windows-1252, except for what is valid UTF-8, since files get joined.
    Western,
    Known(encoding_rs::Decoder),
}

struct Transcoded {
    file: Reader,
    mode: Mode,
    /// Read, but perhaps only a part of a character.
    held: Vec<u8>,
    ready: Cursor<Vec<u8>>,
}

impl Read for Transcoded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let served = self.ready.read(buffer)?;
            if served > 0 || buffer.is_empty() {
                return Ok(served);
            }
            let length = self.file.read(buffer)?;
            let is_unchanged = match self.mode {
                Mode::Utf8 => true,
                Mode::Ascii(_) | Mode::Western => buffer[..length].is_ascii(),
                Mode::Known(_) => false,
            };
            if is_unchanged && self.held.is_empty() {
                return Ok(length);
            }
            self.held.extend(&buffer[..length]);
            self.ready = Cursor::new(match &mut self.mode {
                Mode::Known(decoder) => {
                    decode(decoder, &std::mem::take(&mut self.held), length == 0)
                }
                _ => self.mend(length == 0),
            });
            if length == 0 {
                // All that is left is the end, and a decoder must not be shown that twice.
                self.mode = Mode::Utf8;
            }
        }
    }
}

impl Transcoded {
    /// Takes what is held, with its Windows-1252 as UTF-8.
    fn mend(&mut self, is_last: bool) -> Vec<u8> {
        let open = self.held.iter().rev().take_while(|byte| !byte.is_ascii()).count();
        let end = self.held.len() - if is_last || open > 1 << 10 { 0 } else { open };
        let mut text = Vec::with_capacity(end);
        for run in self.held[..end].chunk_by(|one, next| one.is_ascii() == next.is_ascii()) {
            let is_utf8 = str::from_utf8(run).is_ok();
            if let (Mode::Ascii(trace), false) = (&self.mode, run[0].is_ascii()) {
                let is_western = !is_utf8 && run.len() <= MAX_ACCENTS;
                let note = "The text is read as Windows-1252. Change that with --encoding.";
                trace.notes.lock().extend(is_western.then(|| note.into()));
                self.mode = if is_western { Mode::Western } else { Mode::Utf8 };
            }
            match self.mode {
                Mode::Western if !is_utf8 && run.len() <= MAX_ACCENTS => {
                    text.extend(WINDOWS_1252.decode_without_bom_handling(run).0.bytes());
                }
                _ => text.extend(run),
            }
        }
        self.held.drain(..end);
        text
    }
}

fn decode(decoder: &mut encoding_rs::Decoder, mut bytes: &[u8], is_last: bool) -> Vec<u8> {
    let (mut text, mut block) = (Vec::new(), [0; 4096]);
    loop {
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(bytes, &mut block, is_last);
        text.extend(&block[..written]);
        bytes = &bytes[read..];
        match result {
            DecoderResult::InputEmpty => return text,
            DecoderResult::OutputFull => {}
            DecoderResult::Malformed(..) => text.push(DAMAGED),
        }
    }
}
