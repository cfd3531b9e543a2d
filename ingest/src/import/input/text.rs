//! The part of an input that is still to be parsed, cut into whole records.

use std::io;

use bytes::Bytes;
use encoding_rs::Encoding;

use super::Location;
use super::reader::{ByteStream, Wait, edit};
use super::unpack::Unpacked;

/// How much of a file is read to tell its format and fields.
pub(crate) const HEAD_BYTES: usize = 256 << 10;
/// Four times the largest document that MongoDB stores.
pub(crate) const MAX_RECORD_BYTES: usize = 64 << 20;

/// Why no more records can be taken from an input.
pub(crate) enum CutError {
    RecordTooLong,
    OtherHeader,
    Io(io::Error),
}

/// `unread`, then the rest of the input.
pub(crate) struct Text {
    pub unread: Bytes,
    pub has_more: bool,
    /// These two are as in [`Unpacked`].
    pub is_verbatim: bool,
    pub encoding: Option<&'static Encoding>,
    stream: ByteStream,
    /// Whether lines end in a carriage return alone.
    has_bare_returns: bool,
    /// The error that the input is truncated, which is reported after the records before that.
    failure: Option<io::Error>,
}

impl Text {
    pub(crate) fn new(
        location: &Location,
        Unpacked { reader, is_verbatim, encoding, .. }: Unpacked,
    ) -> Self {
        let stream = match (location, encoding) {
            (Location::Pipe, _) => ByteStream::pipe(reader),
            // A request that needs no unpacking is not copied.
            (Location::Bytes(text), None) if is_verbatim => {
                ByteStream::Memory { text: text.clone(), read: 0 }
            }
            _ => ByteStream::Stored(reader),
        };
        let (unread, has_bare_returns, failure) = Default::default();
        Self { unread, has_more: true, is_verbatim, encoding, stream, has_bare_returns, failure }
    }

    pub(crate) fn is_done(&self) -> bool {
        !self.has_more && self.unread.is_empty()
    }

    /// Whether all that is left of the input is the error that it was cut off.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.failure.is_some()
    }

    /// Adds about `wanted` bytes to what is unread, or what a slow pipe has.
    pub(crate) fn fill(&mut self, wanted: usize, wait: Wait) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        match self.stream.fill(&mut self.unread, wanted, wait) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.failure = Some(error)
            }
            filled => self.has_more = filled?,
        }
        if self.has_bare_returns {
            edit(&mut self.unread, |text| end_lines(text));
        }
        Ok(())
    }

    /// Reads until `length` finds whole records or the input ends. They stay unread.
    pub(crate) fn read_until(&mut self, length: impl Fn(&[u8]) -> usize) -> io::Result<&[u8]> {
        while self.has_more && length(&self.unread) == 0 && self.unread.len() < MAX_RECORD_BYTES {
            self.fill(HEAD_BYTES.max(self.unread.len()), Wait::ForBytes)?;
        }
        Ok(if self.has_more { &self.unread[..length(&self.unread)] } else { &self.unread })
    }

    /// Reads enough text to tell its format, and settles what ends its lines.
    pub(crate) fn read_head(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> io::Result<&[u8]> {
        while self.has_more && self.unread.len() < HEAD_BYTES / 2 && !is_enough(&self.unread) {
            self.fill(HEAD_BYTES, Wait::ForBytes)?;
            let text = &self.unread;
            let is_bare = |at: &usize| !matches!(text.get(at + 1), None | Some(b'\r' | b'\n'));
            let bare = memchr::memchr_iter(b'\r', text).filter(is_bare).count();
            if bare > memchr::memchr_iter(b'\n', text).count() {
                self.has_bare_returns = true;
                edit(&mut self.unread, |text| end_lines(text));
            }
        }
        let whole = memchr::memrchr(b'\n', &self.unread).filter(|_| self.has_more);
        Ok(&self.unread[..whole.map_or(self.unread.len(), |at| at + 1)])
    }

    /// Turns bare carriage returns into line feeds in another piece of the file, if it uses them.
    pub(crate) fn end_lines(&self, piece: &mut [u8]) {
        if self.has_bare_returns {
            end_lines(piece);
        }
    }

    /// Takes about `size` bytes of whole records, or none at the end.
    pub(crate) fn cut(
        &mut self,
        size: usize,
        whole_records: impl Fn(&[u8]) -> usize,
    ) -> Result<Bytes, CutError> {
        let mut whole =
            if self.unread.len() > size { whole_records(&self.unread[..size]) } else { 0 };
        if whole > 0 {
            return Ok(self.unread.split_to(whole));
        }
        // What was read to tell the format must not wait for a slow pipe's next line.
        if matches!(self.stream, ByteStream::Pipe(_)) || self.failure.is_some() {
            whole = whole_records(&self.unread);
        }
        while self.has_more && whole == 0 {
            let length = self.unread.len();
            if length > MAX_RECORD_BYTES {
                return Err(CutError::RecordTooLong);
            }
            // A record longer than `size` doubles the buffer, so that it is scanned few times.
            let wanted = size.saturating_sub(length).max(length);
            self.fill(wanted, Wait::ForBytes).map_err(CutError::Io)?;
            whole = whole_records(&self.unread);
        }
        Ok(self.unread.split_to(if self.has_more { whole } else { self.unread.len() }))
    }
}

fn end_lines(text: &mut [u8]) {
    for at in 0..text.len() {
        if text[at] == b'\r' && text.get(at + 1) != Some(&b'\n') {
            text[at] = b'\n';
        }
    }
}
