//! Format tags, varints and length-prefixed sections.

use crate::error::{Error, Result, ensure};

/// The first byte of every stored value and log entry.
pub(crate) const FORMAT: u8 = 1;

/// The most values that one decode may produce, since a run of equal ones takes almost no bytes.
pub(crate) const MAX_VALUES: usize = 1 << 25;

#[inline]
pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(crate) fn put_count(out: &mut Vec<u8>, count: usize) {
    put_varint(out, count as u64);
}

#[inline]
pub(crate) fn put_signed(out: &mut Vec<u8>, value: i64) {
    put_varint(out, ((value << 1) ^ (value >> 63)) as u64);
}

/// Prefixes what `write` appends with its length, so that a reader can step over it.
pub(crate) fn put_section<T>(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let start = out.len();
    let result = write(out);
    let len = out.len() - start;
    put_count(out, len);
    let prefix = out.len() - start - len;
    out[start..].rotate_right(prefix);
    result
}

/// Appends bytes after their length.
pub(crate) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_count(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// An opaque value after the format tag.
pub(crate) fn tag(value: &[u8]) -> Vec<u8> {
    [&[FORMAT], value].concat()
}

pub(crate) fn untag(tagged: &[u8]) -> Result<Vec<u8>> {
    Ok(Reader::tagged(tagged)?.rest().to_vec())
}

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Starts on a value that leads with a format tag.
    pub fn tagged(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Self(bytes);
        match reader.byte()? {
            FORMAT => Ok(reader),
            other => Err(Error::UnknownFormat(other)),
        }
    }

    pub fn rest(self) -> &'a [u8] {
        self.0
    }

    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        match self.0.split_off(..len) {
            Some(bytes) => Ok(bytes),
            None => Err(Error::Corrupt("a value ends early")),
        }
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Error::Corrupt("a varint is too long"))
    }

    #[inline]
    pub fn signed(&mut self) -> Result<i64> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline]
    pub fn count(&mut self) -> Result<usize> {
        let count = self.varint()?;
        ensure(count <= MAX_VALUES as u64, "a count is too large")?;
        Ok(count as usize)
    }

    /// Reads what [`put_bytes`] or [`put_section`] appended.
    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.varint()?;
        self.take(len as usize)
    }

    #[inline]
    pub fn section(&mut self) -> Result<Self> {
        self.bytes().map(Self)
    }
}
