//! Reads BSON in place, for the paths that every inserted reading takes.
//!
//! The bson crate defines what is valid, and words every error. This reader accepts a subset of
//! that, several times as fast: it returns `None` for damaged bytes, and also for regular
//! expressions, code and the deprecated types. The caller then asks the bson crate.

const DOUBLE: u8 = 0x01;
const STRING: u8 = 0x02;
const DOCUMENT: u8 = 0x03;
const ARRAY: u8 = 0x04;
const BINARY: u8 = 0x05;
const OBJECT_ID: u8 = 0x07;
const BOOL: u8 = 0x08;
const DATE: u8 = 0x09;
const NULL: u8 = 0x0a;
const INT32: u8 = 0x10;
const TIMESTAMP: u8 = 0x11;
const INT64: u8 = 0x12;
const DECIMAL: u8 = 0x13;
/// A deprecated subtype of binary, which holds a second length.
const OLD_BINARY: u8 = 0x02;

/// A value's type and bytes. The contents of a document or an array have not been checked.
#[derive(Clone, Copy)]
pub struct Encoded<'a> {
    pub tag: u8,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Double(f64),
    Int32(i32),
    Int64(i64),
    Bool(bool),
    /// Milliseconds since the epoch.
    Date(i64),
    Null,
    /// UTF-8.
    String(&'a [u8]),
    ObjectId(&'a [u8]),
    Binary {
        subtype: u8,
        bytes: &'a [u8],
    },
    Document(Elements<'a>),
    Array(Elements<'a>),
    /// A timestamp or a decimal.
    Opaque,
}

/// A cursor over the elements of a document or an array.
#[derive(Clone, Copy)]
pub struct Elements<'a>(&'a [u8]);

impl<'a> Elements<'a> {
    #[inline]
    pub fn of(document: &'a [u8]) -> Option<Self> {
        let (length, [elements @ .., 0]) = document.split_first_chunk()? else { return None };
        (usize::try_from(i32::from_le_bytes(*length)) == Ok(document.len()))
            .then_some(Self(elements))
    }

    /// The bytes of the elements that are left.
    #[inline]
    pub fn rest(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// Takes the next element's name, which is UTF-8, and its value.
    #[inline(always)]
    pub fn take(&mut self) -> Option<(&'a [u8], Encoded<'a>)> {
        let (&tag, rest) = self.0.split_first()?;
        let (name, rest) = match rest.split_at(ascii_len(rest)) {
            (name, [0, rest @ ..]) => (name, rest),
            _ => split_unicode_name(rest)?,
        };
        let stated = || usize::try_from(i32::from_le_bytes(*rest.first_chunk()?)).ok();
        let length = match tag {
            DOUBLE | DATE | INT64 | TIMESTAMP => 8,
            STRING => {
                let length = stated()?;
                let [text @ .., 0] = rest[4..].get(..length)? else { return None };
                let is_utf8 = ascii_len(&rest[4..]) == text.len() || str::from_utf8(text).is_ok();
                is_utf8.then_some(4 + length)?
            }
            INT32 => 4,
            OBJECT_ID => 12,
            DOCUMENT | ARRAY => stated()?,
            BOOL if *rest.first()? <= 1 => 1,
            NULL => 0,
            DECIMAL => 16,
            BINARY if *rest.get(4)? != OLD_BINARY => 5 + stated()?,
            _ => return None,
        };
        let (bytes, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some((name, Encoded { tag, bytes }))
    }

    /// Checks the elements at every level. `levels` counts this one too.
    pub(super) fn check(mut self, levels: usize) -> Option<()> {
        let below = levels.checked_sub(1)?;
        while !self.is_empty() {
            if let (_, Encoded { tag: DOCUMENT | ARRAY, bytes }) = self.take()? {
                Self::of(bytes)?.check(below)?;
            }
        }
        Some(())
    }
}

impl<'a> Encoded<'a> {
    #[inline(always)]
    pub fn value(self) -> Option<Value<'a>> {
        let bytes = self.bytes;
        Some(match self.tag {
            DOUBLE => Value::Double(f64::from_le_bytes(*bytes.first_chunk()?)),
            INT32 => Value::Int32(i32::from_le_bytes(*bytes.first_chunk()?)),
            INT64 => Value::Int64(i64::from_le_bytes(*bytes.first_chunk()?)),
            BOOL => Value::Bool(bytes == [1]),
            DATE => Value::Date(i64::from_le_bytes(*bytes.first_chunk()?)),
            NULL => Value::Null,
            STRING => Value::String(bytes.get(4..)?.split_last()?.1),
            OBJECT_ID => Value::ObjectId(bytes),
            BINARY => Value::Binary { subtype: *bytes.get(4)?, bytes: &bytes[5..] },
            DOCUMENT => Value::Document(Elements::of(bytes)?),
            ARRAY => Value::Array(Elements::of(bytes)?),
            _ => Value::Opaque,
        })
    }

    /// Writes to `out` what [`super::to_bytes`] makes of the parsed value, if that is a copy of its
    /// bytes, and it nests at most `levels` deep.
    #[inline]
    pub fn to_bytes(self, levels: usize, out: &mut Vec<u8>) -> Option<()> {
        self.check_canonical(levels)?;
        out.clear();
        out.extend_from_slice(&(self.bytes.len() as u32 + 7).to_le_bytes());
        out.extend_from_slice(&[self.tag, 0]);
        out.extend_from_slice(self.bytes);
        out.push(0);
        Some(())
    }

    /// Checks that the value is valid, and that parsing and encoding it would change no byte.
    #[inline]
    fn check_canonical(self, levels: usize) -> Option<()> {
        match self.tag {
            DOCUMENT => check_distinct(Elements::of(self.bytes)?, levels.checked_sub(1)?),
            ARRAY => check_numbered(Elements::of(self.bytes)?, levels.checked_sub(1)?),
            _ => Some(()),
        }
    }
}

/// Parsing keeps only one of two fields that have the same name.
fn check_distinct(mut fields: Elements<'_>, levels: usize) -> Option<()> {
    /// Each name is compared with all before it, so a wider document is declined.
    const MAX_NAMES: usize = 32;
    let mut names: [&[u8]; MAX_NAMES] = Default::default();
    let mut count = 0;
    while !fields.is_empty() {
        let (name, value) = fields.take()?;
        if names[..count].contains(&name) {
            return None;
        }
        *names.get_mut(count)? = name;
        count += 1;
        value.check_canonical(levels)?;
    }
    Some(())
}

/// Encoding names an array's items `0`, `1` and so on, whatever they were named before.
fn check_numbered(mut items: Elements<'_>, levels: usize) -> Option<()> {
    let mut index = 0usize;
    while !items.is_empty() {
        let (mut name, value) = items.take()?;
        let mut rest = index;
        loop {
            name = name.strip_suffix(&[b'0' + (rest % 10) as u8])?;
            rest /= 10;
            if rest == 0 {
                break;
            }
        }
        name.is_empty().then_some(())?;
        value.check_canonical(levels)?;
        index += 1;
    }
    Some(())
}

/// How many leading bytes are ASCII, and not NUL.
#[inline(always)]
fn ascii_len(bytes: &[u8]) -> usize {
    const ONES: u128 = u128::from_le_bytes([1; 16]);
    let mut at = 0;
    // Sixteen bytes at a time, so that the length of most names decides no branch.
    while let Some(chunk) = bytes[at..].first_chunk() {
        let word = u128::from_le_bytes(*chunk);
        let stops = (word.wrapping_sub(ONES) | word) & (ONES << 7);
        if stops != 0 {
            return at + stops.trailing_zeros() as usize / 8;
        }
        at += 16;
    }
    at + bytes[at..].iter().take_while(|byte| (1..0x80).contains(*byte)).count()
}

/// The name that `bytes` start with, and what follows its NUL.
#[cold]
fn split_unicode_name(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == 0)?);
    str::from_utf8(name).is_ok().then(|| (name, &rest[1..]))
}
