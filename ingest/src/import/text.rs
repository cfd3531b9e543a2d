//! The part of an input that is still to be parsed, cut into whole records.

use std::io;

use bytes::Bytes;

use super::HEAD;
use super::format::Format;
use super::input::{Input, Wait, edit};

/// Four times the largest document that MongoDB stores.
pub(super) const MAX_RECORD: usize = 64 << 20;

pub(super) enum Stop {
    TooLong,
    OtherHeader,
    Failed(io::Error),
}

/// `unread`, then the rest of the input.
pub(super) struct Text {
    pub unread: Bytes,
    pub has_more: bool,
    input: Input,
    /// Whether lines end in a carriage return alone.
    has_bare_returns: bool,
    /// That the input was cut off, which is told after the records before the cut.
    failure: Option<io::Error>,
}

impl Text {
    pub(super) fn new(input: Input) -> Self {
        Self { unread: Bytes::new(), has_more: true, input, has_bare_returns: false, failure: None }
    }

    pub(super) fn is_done(&self) -> bool {
        !self.has_more && self.unread.is_empty()
    }

    /// Whether all that is left of the input is the error that it was cut off.
    pub(super) fn is_cut_off(&self) -> bool {
        self.failure.is_some()
    }

    /// Adds about `wanted` bytes to what is unread, or what a slow pipe has.
    pub(super) fn fill(&mut self, wanted: usize, wait: Wait) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        match self.input.fill(&mut self.unread, wanted, wait) {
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

    /// Reads on until `length` finds something, which it need not once the input has ended.
    pub(super) fn read_until(&mut self, length: impl Fn(&[u8]) -> usize) -> io::Result<&[u8]> {
        while self.has_more && length(&self.unread) == 0 && self.unread.len() < MAX_RECORD {
            self.fill(HEAD.max(self.unread.len()), Wait::ForBytes)?;
        }
        Ok(if self.has_more { &self.unread[..length(&self.unread)] } else { &self.unread })
    }

    /// Reads enough text to tell its format, and settles what ends its lines.
    pub(super) fn read_head(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> io::Result<&[u8]> {
        while self.has_more && self.unread.len() < HEAD / 2 && !is_enough(&self.unread) {
            self.fill(HEAD, Wait::ForBytes)?;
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

    /// Treats the line ends of a piece of the same file as it does its own.
    pub(super) fn end_lines(&self, piece: &mut [u8]) {
        if self.has_bare_returns {
            end_lines(piece);
        }
    }

    /// Takes about `stretch` bytes of whole records; none at the end.
    pub(super) fn cut(&mut self, format: &Format, stretch: usize) -> Result<Bytes, Stop> {
        let mut whole = match self.unread.len() > stretch {
            true => format.whole_records(&self.unread[..stretch]),
            false => 0,
        };
        if whole > 0 {
            return Ok(self.unread.split_to(whole));
        }
        // What was read to tell the format must not wait for a slow pipe's next line.
        if self.input.is_pipe() || self.failure.is_some() {
            whole = format.whole_records(&self.unread);
        }
        while self.has_more && whole == 0 {
            let length = self.unread.len();
            if length > MAX_RECORD {
                return Err(Stop::TooLong);
            }
            // A record longer than a stretch doubles the buffer, so that it is scanned few times.
            let wanted = stretch.saturating_sub(length).max(length);
            self.fill(wanted, Wait::ForBytes).map_err(Stop::Failed)?;
            whole = format.whole_records(&self.unread);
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
