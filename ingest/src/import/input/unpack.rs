//! Undoes a file's compression and its encoding, as it is read.

use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::import::{ImportOptions, InputFormat};

pub(crate) type Reader = Box<dyn Read + Send>;
/// How much of the file, as it is stored, has been read on any thread.
pub(crate) type BytesRead = Arc<AtomicU64>;

/// Enough to tell what a file holds.
const SIGNATURE_BYTES: u64 = 6;
const MAX_ZSTD_WINDOW: usize = 128 << 20;

pub(crate) struct Unpacked {
    /// Gives UTF-8, unless the format is binary.
    pub reader: Reader,
    /// The format that the user named, or a binary one that was found.
    pub format: Option<InputFormat>,
    /// Whether a piece from the middle of the file can be read as it is.
    pub is_verbatim: bool,
    /// What a byte order mark or the user states. With `None`, the text must be UTF-8.
    pub encoding: Option<&'static Encoding>,
}

/// Whether a file that starts so is compressed, or is Avro or Parquet, whose blocks may be.
pub fn may_inflate(start: &[u8]) -> bool {
    is_gzip(start) || is_zstd(start) || is_avro(start) || is_parquet(start)
}

/// The fifth byte begins a page or a footer. Without it, this could be a column's name.
fn is_parquet(start: &[u8]) -> bool {
    start.starts_with(b"PAR1\x15")
}

fn is_avro(start: &[u8]) -> bool {
    start.starts_with(b"Obj\x01")
}

fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b, 8])
}

fn is_zstd(start: &[u8]) -> bool {
    matches!(start, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

pub(crate) fn unpack(file: Reader, options: &ImportOptions) -> io::Result<Unpacked> {
    let (mut start, mut file) = peek(file)?;
    let (is_gzip, is_zstd) = (is_gzip(&start), is_zstd(&start));
    if is_gzip {
        (start, file) = peek(explaining_errors(flate2::read::MultiGzDecoder::new(file), "gzip"))?;
    } else if is_zstd {
        (start, file) = peek(explaining_errors(unzstd(file)?, "zstd"))?;
    }
    let format = match options.input_format {
        None => binary_format(&start).map_err(io::Error::other)?,
        named => named,
    };
    if let Some(InputFormat::Bson | InputFormat::Avro | InputFormat::Parquet) = format {
        let is_verbatim = format == Some(InputFormat::Parquet) && !is_gzip && !is_zstd;
        return Ok(Unpacked { reader: file, format, is_verbatim, encoding: Some(UTF_8) });
    }
    let encoding = Encoding::for_bom(&start).map(|marked| marked.0).or(options.encoding);
    let text = DecodeReaderBytesBuilder::new()
        .encoding(encoding.filter(|&encoding| encoding != UTF_8))
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file);
    let is_verbatim = !is_gzip && !is_zstd && encoding.is_none_or(Encoding::is_ascii_compatible);
    Ok(Unpacked { reader: Box::new(text), format, is_verbatim, encoding })
}

/// Refuses unpacked text that shows the file to be in another encoding. The text starts on `line`.
pub(crate) fn check_encoding(
    stated: Option<&'static Encoding>,
    text: &[u8],
    line: u64,
) -> Result<(), String> {
    let first_bad = match stated {
        None => Some(Encoding::utf8_valid_up_to(text)).filter(|&at| at < text.len()),
        // In a file that is known to be Unicode, a bad byte only damages its row.
        Some(encoding) if encoding.output_encoding() == UTF_8 => None,
        Some(_) => memchr::memmem::find(text, "\u{fffd}".as_bytes()),
    };
    let Some(at) = first_bad else { return Ok(()) };
    Err(format!(
        "line {} is not {}; name the file's encoding, as in --encoding windows-1252, or if it is \
         damaged UTF-8, give --encoding utf-8 to store its other rows",
        line + super::line_ends(&text[..at]),
        stated.unwrap_or(UTF_8).name()
    ))
}

/// The first bytes, and a reader that still has them.
fn peek(mut file: Reader) -> io::Result<(Vec<u8>, Reader)> {
    let mut start = Vec::new();
    file.by_ref().take(SIGNATURE_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(file))))
}

fn binary_format(start: &[u8]) -> Result<Option<InputFormat>, &'static str> {
    Err(match start {
        _ if is_avro(start) => return Ok(Some(InputFormat::Avro)),
        _ if is_parquet(start) => return Ok(Some(InputFormat::Parquet)),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "it is UTF-32; save it as UTF-8",
        // A length below 16 MiB, then a type and a name, or an empty document's end.
        [_, _, _, 0, 1..=0x13 | 0x7f | 0xff, 1..=255] | [5, 0, 0, 0, 0, ..] => {
            return Ok(Some(InputFormat::Bson));
        }
        [b'P', b'K', 3, 4, ..] => "it is a zip file or a workbook; unzip it, or save it as CSV",
        [0xd0, 0xcf, 0x11, 0xe0, ..] => "it is a workbook; save it as CSV",
        [b'B', b'Z', b'h', _, 0x31, 0x41] => "it is compressed; pipe it through `bzip2 -dc`",
        [0xfd, b'7', b'z', b'X', ..] => "it is compressed; pipe it through `xz -dc`",
        [0x6d, 0xe2, 0x99, 0x81, ..] => {
            "it is a mongodump archive; dump without --archive, and import the .bson file"
        }
        _ => return Ok(None),
    })
}

/// A reader that passes the outcome of each read through a function.
struct MapReads<R, F>(R, F);

impl<R: Read, F: FnMut(io::Result<usize>) -> io::Result<usize>> Read for MapReads<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1(self.0.read(buffer))
    }
}

pub(crate) fn counted(file: Reader, total: BytesRead) -> Reader {
    let count = move |&length: &usize| _ = total.fetch_add(length as u64, Ordering::Relaxed);
    Box::new(MapReads(file, move |read: io::Result<usize>| read.inspect(&count)))
}

/// Also reserves memory for the decoder's window, which holds the last of what it has inflated.
fn unzstd(file: Reader) -> io::Result<impl Read> {
    let mut window = 0;
    Ok(MapReads(zstd::Decoder::new(file)?, move |read: io::Result<usize>| {
        read.inspect(|length| {
            window = MAX_ZSTD_WINDOW.min(window + length);
            sonde_cluster::memory::charge(window);
        })
    }))
}

/// Gives a codec's failures a cause and a remedy.
fn explaining_errors(stream: impl Read + Send + 'static, codec: &'static str) -> Reader {
    let explain = move |error: io::Error| {
        let what = match error.kind() {
            _ if error.raw_os_error().is_some() => return error,
            io::ErrorKind::UnexpectedEof => "cut off".into(),
            _ => format!("damaged ({error})"),
        };
        io::Error::new(error.kind(), format!("its {codec} data is {what}; get a whole copy of it"))
    };
    Box::new(MapReads(stream, move |read: io::Result<usize>| read.map_err(explain)))
}
