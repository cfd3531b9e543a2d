//! The fast path for line protocol. It takes lines with a timestamp and no escapes.
//!
//! The text before a line's first space names its series, and so decides its device and its tags. Those
//! cells are made once for each series in a batch, and only the fields are read from each line.

use foldhash::HashMap;
use sonde_model::Path;

use super::Envelope;
use super::limits::SURELY_SMALL_BYTES;
use super::line_protocol::{MEASUREMENT, SERIES, TAGS, TIME};
use super::row::{Role, RowPrefix, RowWriter, Slot};
use super::scalar::{self, Scalar};
use crate::time;

/// These bound the memory that ever-changing series and field names can take.
const MAX_SERIES: usize = 20_000;
const MAX_FIELD_LISTS: usize = 16;

/// Each field's `name=`, and its slot.
type FieldList = Vec<(Box<[u8]>, Slot)>;

/// It is valid for one batch only.
#[derive(Default)]
pub(super) struct SeriesCache {
    prefixes: HashMap<Box<[u8]>, RowPrefix>,
    /// For the device, the time and the measurement.
    own_slots: Option<[Slot; 3]>,
    tag_slots: HashMap<Box<str>, Slot>,
    /// The last that fitted comes first.
    field_lists: Vec<FieldList>,
}

impl SeriesCache {
    /// Adds the line that `text` starts with, and returns its length.
    pub(super) fn decode(
        &mut self,
        text: &[u8],
        row: &mut RowWriter,
        envelope: &Envelope<'_>,
    ) -> Option<usize> {
        let is_usual = row.spec.device_fields == [SERIES] && row.spec.time_field == TIME;
        let length = memchr::memchr(b'\n', text).unwrap_or(text.len());
        if !is_usual || row.decoding.transform.is_some() || length > SURELY_SMALL_BYTES {
            return None;
        }
        let line = text[..length].trim_ascii_end();
        let (first, last) = (memchr::memchr(b' ', line)?, memchr::memrchr(b' ', line)?);
        let (series, fields) =
            (&line[..first], line.get(first + 1..=last).filter(|it| !it.is_empty())?);
        let stated = match scalar::whole_integer(&line[last + 1..])? {
            Scalar::Int32(number) => number.into(),
            Scalar::Int64(number) => number,
            _ => return None,
        };
        let stated = stated.checked_mul(row.decoding.line_time_step)?;
        let time = time::from_integer(stated, row.decoding.time_unit).ok()?;
        let prefix = match self.prefixes.get(series) {
            Some(prefix) => prefix,
            None => {
                self.learn_series(series, row)?;
                self.prefixes.get(series)?
            }
        };
        let mut fits = |list: &mut FieldList| {
            row.begin_with(prefix, time);
            put_fields(list, fields, row).is_some()
        };
        match self.field_lists.iter_mut().position(&mut fits) {
            Some(at) => self.field_lists[..=at].rotate_right(1),
            None => {
                let mut list = learn_fields(fields, row)?;
                row.begin_with(prefix, time);
                put_fields(&mut list, fields, row)?;
                self.field_lists.truncate(MAX_FIELD_LISTS - 1);
                self.field_lists.insert(0, list);
            }
        }
        row.commit(envelope).map(|()| length)
    }

    fn learn_series(&mut self, text: &[u8], row: &mut RowWriter) -> Option<()> {
        let mut parts = str::from_utf8(text).ok()?.split(',');
        let measurement = parts.next().filter(|name| is_plain(name) && !name.starts_with('#'))?;
        let tags =
            parts.map(|tag| tag.split_once('=').filter(|it| is_plain(it.0) && is_plain(it.1)));
        let mut tags = tags.collect::<Option<Vec<_>>>()?;
        tags.sort_unstable();
        if tags.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return None;
        }
        let mut series = measurement.to_owned();
        tags.iter().for_each(|(name, value)| series.extend([",", name, "=", value]));

        let own = || [SERIES, TIME, MEASUREMENT].map(|it| Slot::new(Path::dotted(it), &row.spec));
        let [device, time, name] = self.own_slots.get_or_insert_with(own);
        row.begin();
        row.put(device, Scalar::Text(series.as_bytes()))?;
        row.put_time(time, 0);
        row.put(name, Scalar::Text(measurement.as_bytes()))?;
        for (name, value) in tags {
            if !self.tag_slots.contains_key(name) {
                let path = Some(Path::from_names([TAGS, name])).filter(|it| !it.is_too_long())?;
                self.tag_slots.insert(name.into(), Slot::new(path, &row.spec));
            }
            row.put(self.tag_slots.get_mut(name)?, Scalar::Text(value.as_bytes()))?;
        }
        if self.prefixes.len() == MAX_SERIES {
            self.prefixes.clear();
        }
        self.prefixes.insert(text.into(), row.prefix());
        Some(())
    }
}

/// Whether a name or a tag's value needs no parser.
fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && !text.bytes().any(|byte| matches!(byte, 0..=b' ' | b',' | b'=' | b'"' | b'\\'))
}

/// `text` ends with the space before the timestamp.
fn learn_fields(mut text: &[u8], row: &RowWriter) -> Option<FieldList> {
    let mut list = FieldList::new();
    let mut seen = foldhash::HashSet::default();
    while !text.is_empty() {
        let (literal, rest) = text.split_at(memchr::memchr(b'=', text)? + 1);
        let name = str::from_utf8(&literal[..literal.len() - 1]).ok()?;
        let slot = Slot::new(Path::from_names([name]), &row.spec);
        let is_free = slot.role == Role::Value && ![MEASUREMENT, TAGS].contains(&name);
        if !is_plain(name) || !is_free || slot.path().is_too_long() || !seen.insert(name) {
            return None;
        }
        list.push((literal.into(), slot));
        text = rest.get(read_value(rest)?.1 + 1..)?;
    }
    Some(list)
}

#[inline]
fn put_fields(list: &mut FieldList, mut text: &[u8], row: &mut RowWriter) -> Option<()> {
    let count = list.len();
    for (at, (literal, slot)) in list.iter_mut().enumerate() {
        text = text.strip_prefix(&**literal)?;
        let (value, length) = read_value(text)?;
        row.put_value(slot, value);
        text = text[length..].strip_prefix(if at + 1 == count { b" " } else { b"," })?;
    }
    text.is_empty().then_some(())
}

/// The field value that `text` starts with, and its length.
#[inline(always)]
fn read_value(text: &[u8]) -> Option<(Scalar<'_>, usize)> {
    match text {
        [b'"', ..] => scalar::plain_string(text).map(|it| (Scalar::Text(it), it.len() + 2)),
        [b't', b'r', b'u', b'e', ..] => Some((Scalar::Bool(true), 4)),
        [b'f', b'a', b'l', b's', b'e', ..] => Some((Scalar::Bool(false), 5)),
        _ => {
            let (number, length) = scalar::short_number(text).or_else(|| scalar::number(text))?;
            match (number, text.get(length)?) {
                (Scalar::Int32(_) | Scalar::Int64(_), b'i') => Some((number, length + 1)),
                (Scalar::Int32(0), _) if text[0] == b'-' => None,
                (Scalar::Int32(whole), _) => Some((Scalar::Double(whole.into()), length)),
                (Scalar::Int64(whole), _) => Some((Scalar::Double(whole as f64), length)),
                (Scalar::Double(value), _) if value.is_finite() => Some((number, length)),
                _ => None,
            }
        }
    }
}
