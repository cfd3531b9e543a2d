//! Undoes a file's compression and its encoding, as it is read.

use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{ImportOptions, InputFormat};

pub(super) type Reader = Box<dyn Read + Send>;

/// Enough to tell what a file holds.
const SIGNATURE: u64 = 6;

/// How much of the file, as it is stored, has been read on any thread.
#[derive(Default)]
pub(super) struct Trace {
    bytes: AtomicU64,
}

impl Trace {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

/// What the text is known to be written in.
#[derive(Clone, Copy)]
pub(super) enum Charset {
    /// Nothing says, so it must be UTF-8.
    Unstated,
    /// A byte order mark or the user says.
    Stated(&'static Encoding),
}

impl Charset {
    /// Refuses decoded text that shows the file to be in another encoding. It starts on `line`.
    pub(super) fn check(self, text: &[u8], line: u64) -> Result<(), String> {
        let (at, name) = match self {
            Self::Unstated => (Encoding::utf8_valid_up_to(text), UTF_8.name()),
            // In a file that is known to be Unicode, a bad byte only damages its row.
            Self::Stated(encoding) if encoding.output_encoding() == UTF_8 => return Ok(()),
            Self::Stated(encoding) => {
                let replaced = memchr::memmem::find(text, "\u{fffd}".as_bytes());
                (replaced.unwrap_or(text.len()), encoding.name())
            }
        };
        if at == text.len() {
            return Ok(());
        }
        Err(format!(
            "line {} is not {name}; name the file's encoding, as in --encoding windows-1252, or \
             if it is damaged UTF-8, give --encoding utf-8 to store its other rows",
            line + super::format::line_ends(&text[..at])
        ))
    }
}

pub(super) struct Unpacked {
    /// Gives UTF-8, unless the format is binary.
    pub reader: Reader,
    /// The format that was named, or a binary one that was found.
    pub format: Option<InputFormat>,
    /// Whether a piece from the middle of the file can be read as it is.
    pub is_verbatim: bool,
    pub charset: Charset,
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
        (start, file) = peek(Box::new(Expanded {
            stream: Windowed { stream: zstd::Decoder::new(file)?, inflated: 0 },
            codec: "zstd",
        }))?;
    }
    let format = match options.input_format {
        None => binary_format(&start).map_err(io::Error::other)?,
        named => named,
    };
    if let Some(InputFormat::Bson | InputFormat::Avro) = format {
        let charset = Charset::Stated(UTF_8);
        return Ok(Unpacked { reader: file, format, is_verbatim: false, charset, trace });
    }
    let encoding = Encoding::for_bom(&start).map(|marked| marked.0).or(options.encoding);
    let text = DecodeReaderBytesBuilder::new()
        .encoding(encoding.filter(|&encoding| encoding != UTF_8))
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file);
    Ok(Unpacked {
        reader: Box::new(text),
        format,
        is_verbatim: !is_gzip && !is_zstd && encoding.is_none_or(Encoding::is_ascii_compatible),
        charset: encoding.map_or(Charset::Unstated, Charset::Stated),
        trace,
    })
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

/// Reserves for a zstd decoder's window, which holds the last of what it has inflated.
struct Windowed<R> {
    stream: R,
    inflated: usize,
}

impl<R: Read> Read for Windowed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const MAX_WINDOW: usize = 128 << 20;
        let length = self.stream.read(buffer)?;
        self.inflated = (self.inflated + length).min(MAX_WINDOW);
        sonde_cluster::memory::charge(self.inflated);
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
