//! Documents to readings. This route takes whatever the fast paths decline, and words refusals.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document};
use foldhash::HashMap;
use sonde_model::{HOUR_NANOS, key};

use super::Envelope;
use super::row::RowWriter;
use crate::json;
use crate::time::{self, BadTime};

/// Tells apart the local times that happen twice as the clocks go back: a device's second pass
/// through them begins when its time stops rising.
#[derive(Default)]
pub(super) struct RepeatedHour {
    latest: HashMap<Vec<u8>, i64>,
}

impl RepeatedHour {
    fn choose(&mut self, device: Vec<u8>, earlier: i64, later: i64) -> i64 {
        let latest = self.latest.entry(device).or_insert(i64::MIN);
        let is_second_pass = (earlier..later + 2 * HOUR_NANOS).contains(latest);
        *latest = if is_second_pass { later } else { earlier };
        *latest
    }
}

/// Adds a reading. `text` is the JSON that the document came from, if it did.
pub(super) fn push(
    row: &mut RowWriter,
    repeated: &mut RepeatedHour,
    mut document: Document,
    text: Option<&[u8]>,
    envelope: &Envelope<'_>,
) -> Result<(), String> {
    let spec = &row.spec;
    let missing: Vec<_> =
        spec.device_fields.iter().filter(|f| get(&document, f).is_none()).collect();
    match (&missing[..], envelope.key) {
        ([], _) => {}
        ([field], Some(key)) => set(&mut document, field, device_from(key))?,
        ([field, ..], _) => {
            return Err(format!(
                "no device: the field {field:?} is missing; send it in every reading"
            ));
        }
    }
    let field = &spec.time_field;
    let lacks_time = get(&document, field).is_none();
    if let (true, Some(millis)) = (lacks_time, envelope.millis) {
        set(&mut document, field, DateTime::from_millis(millis).into())?;
    }
    let value = get(&document, field).ok_or_else(|| {
        format!("no time: the field {field:?} is missing; send it in every reading")
    })?;
    let time = match text.and_then(|text| json::text_at(text, field)) {
        Some(text) => time::from_json(value, text, &row.zone),
        None => time::from_bson(value, &row.zone),
    };
    let time = match time {
        Ok(time) => time,
        Err(BadTime::Twice { earlier, later }) => {
            let device = spec.device_fields.iter().filter_map(|field| get(&document, field));
            repeated.choose(device.flat_map(key::of).collect(), earlier, later)
        }
        Err(why) => return Err(format!("{:.80} in the field {field:?} {why}", value.to_string())),
    };
    row.builder.push_document(&document, time, spec).map_err(|why| why.to_string())?;
    row.counts.device_from_key += missing.len() as u64;
    row.counts.time_from_record += u64::from(lacks_time);
    Ok(())
}

fn device_from(key: &[u8]) -> Bson {
    let binary = |_| Binary { subtype: BinarySubtype::Generic, bytes: key.to_vec() }.into();
    str::from_utf8(key).map_or_else(binary, Bson::from)
}

/// The value at a dotted path. A null names no device and no time, so it counts as missing.
fn get<'d>(document: &'d Document, path: &str) -> Option<&'d Bson> {
    let mut names = path.split('.');
    let root = document.get(names.next()?);
    let value = names.fold(root, |value, name| value?.as_document()?.get(name));
    value.filter(|value| **value != Bson::Null)
}

pub(crate) fn set(mut document: &mut Document, path: &str, value: Bson) -> Result<(), String> {
    let mut names = path.split('.');
    let leaf = names.next_back().unwrap_or(path);
    for name in names {
        let inner = document.entry(name.to_owned()).or_insert_with(|| Document::new().into());
        document = inner.as_document_mut().ok_or_else(|| {
            format!(
                "the field {path:?} is missing, and {name:?} is not a document that could hold it"
            )
        })?;
    }
    document.insert(leaf, value);
    Ok(())
}
