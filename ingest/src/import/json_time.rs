//! Rewrites the time in a JSON object's text, so that the decoder can read it.

use std::borrow::Cow;
use std::ops::Range;

use super::format::Format;
use super::table::JoinedTime;
use super::time_format::TimeFormat;
use crate::decode::json;

/// Two fields, a date and a time of day, that become one.
pub(super) struct JoinedFields {
    paths: [String; 2],
    joined: JoinedTime,
    /// The top-level field that takes the time.
    name: String,
}

impl JoinedFields {
    /// `records` are the file's first, which show how the two fields are written.
    pub(super) fn new(
        paths: &[String; 2],
        name: &str,
        format: &Format,
        records: &[u8],
        has_pattern: bool,
    ) -> Result<Self, String> {
        if paths[0] == paths[1] {
            return Err(format!("--time-field names {:?} twice; give it once", paths[0]));
        }
        if name.contains('.') {
            return Err(format!(
                "two fields cannot be joined into the collection's nested time field {name:?}; \
                 import into another collection"
            ));
        }
        let values = paths.each_ref().map(|path| {
            let mut values = Vec::new();
            format.each_object(records, |_, it| {
                values.extend(time_in(it, path).map(|it| it.1.into_owned()))
            });
            values
        });
        if let Some(at) =
            values.iter().position(Vec::is_empty).filter(|_| !records.trim_ascii().is_empty())
        {
            return Err(format!("it has no field {:?} for --time-field", paths[at]));
        }
        let cells = values.each_ref().map(|values| values.iter().map(Vec::as_slice).collect());
        let joined = JoinedTime::of_pair([0, 1], cells, has_pattern);
        Ok(Self { paths: paths.clone(), joined, name: name.into() })
    }

    /// The object with the time in place of its two parts. As in a table, another field with the
    /// time's name is kept as `NAME_2`.
    pub(super) fn apply(&self, object: &[u8]) -> Result<Vec<u8>, String> {
        let mut time = Vec::new();
        let mut rest = object.trim_ascii().to_vec();
        for (place, index) in self.joined.columns().enumerate() {
            let path = &self.paths[index];
            let unread = || format!("no time: the field {path:?} is missing, or is no part of one");
            let (_, value) = time_in(&rest, path).ok_or_else(unread)?;
            self.joined.append(place, &value, &mut time).ok_or_else(unread)?;
            remove(&mut rest, path).ok_or_else(unread)?;
        }
        let quoted = |text: &str| serde_json::Value::from(text).to_string().into_bytes();
        let time = quoted(&String::from_utf8_lossy(&time));
        let mut joined = [&b"{"[..], &quoted(&self.name), b":", &time].concat();
        if let Some(other) = remove(&mut rest, &self.name) {
            let name = quoted(&format!("{}_2", self.name));
            joined.extend([&b","[..], &name, b":", &other].concat());
        }
        let members = rest.strip_prefix(b"{").unwrap_or(&rest).trim_ascii_start();
        joined.extend((!members.starts_with(b"}")).then_some(b','));
        joined.extend(members);
        Ok(joined)
    }
}

/// Where a JSON object has its time, and that time's text or digits.
pub(super) fn time_in<'t>(object: &'t [u8], field: &str) -> Option<(Range<usize>, Cow<'t, [u8]>)> {
    let value = json::text_at(object, field)?;
    let start = value.as_ptr().addr() - object.as_ptr().addr();
    let time = match value {
        [b'"', ..] => json::parser(value).next_str().ok()?.as_bytes().to_vec().into(),
        _ => value.into(),
    };
    Some((start..start + value.len(), time))
}

/// The object with the time in `field` in ISO 8601.
pub(super) fn to_iso<'t>(
    object: Cow<'t, [u8]>,
    field: &str,
    format: &TimeFormat,
) -> Result<Cow<'t, [u8]>, String> {
    let Some((at, time)) = time_in(&object, field) else {
        // The decoder refuses a date that it cannot be sure of, but takes any number as a time.
        let refusal =
            || format!("this is not an object with a {field:?} for --time-format to read");
        return if let TimeFormat::Order(_) = format { Ok(object) } else { Err(refusal()) };
    };
    let Some(iso) = format.to_iso(&time)? else { return Ok(object) };
    Ok([&object[..at.start], b"\"", iso.as_bytes(), b"\"", &object[at.end..]].concat().into())
}

/// Takes a member out of an object's text, and returns its value's text.
fn remove(object: &mut Vec<u8>, path: &str) -> Option<Vec<u8>> {
    let (value, _) = time_in(object, path)?;
    let key = object[..value.start].trim_ascii_end().strip_suffix(b":")?.trim_ascii_end();
    let key = key.strip_suffix(b"\"")?;
    let start = 1 + key.windows(2).rposition(|pair| pair[0] != b'\\' && pair[1] == b'"')?;
    let (before, after) =
        (object[..start].trim_ascii_end(), object[value.end..].trim_ascii_start());
    let (before, after) = match after.strip_prefix(b",") {
        Some(after) => (before, after),
        None => (before.strip_suffix(b",").unwrap_or(before), after),
    };
    let value = object[value].to_vec();
    *object = [before, after].concat();
    Some(value)
}
