//! A JSON object's date and time of day, joined into one field before the object is decoded.

use super::format::{Format, time_in};
use super::joining::Joined;

#[derive(Clone, Debug)]
pub(super) struct JoinedFields {
    paths: [String; 2],
    joined: Joined,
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
        let mut values = [Vec::new(), Vec::new()];
        for (path, values) in paths.iter().zip(&mut values) {
            format.each_object(records, |_, object| {
                values.extend(time_in(object, path).map(|(_, value)| value.into_owned()));
            });
            if values.is_empty() && !records.trim_ascii().is_empty() {
                return Err(format!("it has no field {path:?} for --time-field"));
            }
        }
        let cells = values.each_ref().map(|values| values.iter().map(Vec::as_slice).collect());
        let joined = Joined::of_pair(cells, has_pattern);
        Ok(Self { paths: paths.clone(), joined, name: name.into() })
    }

    /// The object with the time in place of its two parts. As in a table, another field with the
    /// time's name is kept as `NAME_2`.
    pub(super) fn apply(&self, object: &[u8]) -> Result<Vec<u8>, String> {
        let (mut time, mut rest) = (Vec::new(), object.trim_ascii().to_vec());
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
    let (value, rest) = (object[value].to_vec(), [before, after].concat());
    *object = rest;
    Some(value)
}
