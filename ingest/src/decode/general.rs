//! Documents to readings. This route takes whatever the fast paths decline, and words refusals.

use bson::{Bson, DateTime, Document};
use sonde_model::{MAX_PATH_BYTES, MILLI_NANOS, ORIGIN_FIELD, ReadingsSpec, value};

use super::framing::Schemas;
use super::limits::Vocabulary;
use super::repeated_hour::RepeatedHour;
use super::row::RowWriter;
use super::{Envelope, record_key};
use crate::json;
use crate::names::{self, RECORD_TIME_FIELD, SURE_DEVICE_NAMES, SURE_TIME_NAMES};
use crate::time::{self, BadTime};

/// Adds a reading. `text` is the JSON that the document came from, if it did.
pub(super) fn push(
    row: &mut RowWriter,
    repeated: &mut RepeatedHour,
    vocabulary: &mut Vocabulary,
    schemas: &Schemas,
    mut document: Document,
    text: Option<&[u8]>,
    envelope: &Envelope<'_>,
) -> Result<(), String> {
    let spec = &row.spec;
    let missing: Vec<_> =
        spec.device_fields.iter().filter(|f| get(&document, f).is_none()).collect();
    let field = &spec.time_field;
    let own =
        get(&document, field).map(|value| match text.and_then(|it| json::text_at(it, field)) {
            Some(text) => time::from_json(value, text, &row.zone, row.unit),
            None => time::from_bson(value, &row.zone, row.unit),
        });
    let own = match own {
        Some(time) if time.map_or_else(|why| why == BadTime::OutOfRange, |it| row.is_unset(it)) => {
            match time::from_other_field(&document, field, &row.zone) {
                Some(real) => Some(Ok(real)),
                None if takes_envelope_time(&document, time, row, envelope) => None,
                None => Some(time),
            }
        }
        own => own,
    };
    let lacks_time = own.is_none();
    if envelope.is_record {
        if let ([field], false) = (&missing[..], spec.is_device_optional) {
            refuse_lookalike(&document, spec, "device", field, SURE_DEVICE_NAMES)?;
        }
        if get(&document, field).is_none() && field != RECORD_TIME_FIELD {
            refuse_lookalike(&document, spec, "time", &spec.time_field, SURE_TIME_NAMES)?;
        }
    }
    for field in &spec.device_fields {
        if let Some(digits) = text.and_then(|text| long_integer(&document, text, field)) {
            set(&mut document, field, digits.into())?;
        }
    }
    let takes_key = missing.len() == 1 && envelope.key.is_some();
    match (&missing[..], envelope.key) {
        ([], _) => {}
        ([field], Some(_)) if envelope.is_record => {
            let device = record_key::id(envelope, field, schemas).map_err(|why| {
                format!("no device: the field {field:?} is missing, and the record's key {why}")
            })?;
            set(&mut document, field, device)?
        }
        ([field], Some(key)) => {
            let device = envelope.numbered_device(row.is_key_text);
            let device = device.unwrap_or_else(|| String::from_utf8_lossy(key).as_ref().into());
            set(&mut document, field, device)?
        }
        _ if spec.is_device_optional => {}
        ([field, ..], _) => {
            return Err(format!(
                "no device: the field {field:?} is missing; send it in every reading"
            ));
        }
    }
    if let (true, Some(millis)) = (lacks_time, envelope.millis) {
        set(&mut document, field, DateTime::from_millis(millis).into())?;
        if let Some(place) = envelope.place {
            document.insert(ORIGIN_FIELD, place.after(row.item).to_string());
        }
    }
    let time = own.or_else(|| envelope.millis.map(time::from_millis));
    let (value, time) = get(&document, field).zip(time).ok_or_else(|| {
        format!("no time: the field {field:?} is missing; send it in every reading")
    })?;
    let time = match time {
        Ok(time) => time,
        // A record may come again, to any consumer, so only the record itself may decide.
        Err(BadTime::Twice { earlier, later }) if envelope.is_record => {
            let is_later = |sent: i64| sent >= later.midpoint(earlier) / MILLI_NANOS;
            if envelope.millis.is_some_and(is_later) { later } else { earlier }
        }
        Err(BadTime::Twice { earlier, later }) => {
            let device = spec.device_tuple(&spec.with_sorted_device(&document));
            repeated.choose(device, (earlier, later), row.builder.batch()).ok_or_else(|| {
                format!(
                    "{value} happens twice as the clocks go back, and the rows' order does not \
                     tell which this is; write the times of that hour with their offsets"
                )
            })?
        }
        Err(why) => return Err(format!("{:.80} in the field {field:?} {why}", value.to_string())),
    };
    if row.is_expired(time) {
        return Err(spec.retention.expiry.refusal());
    }
    vocabulary.check(&document, row.builder.batch())?;
    row.builder.push_document(&document, time, spec).map_err(|why| why.to_string())?;
    row.counts.device_from_key += u64::from(takes_key);
    row.counts.time_from_record += u64::from(lacks_time);
    Ok(())
}

/// Whether the envelope's time replaces an unset one. It does for a clock that stands at its start,
/// whose readings would all have one time. A clock that runs tells its readings apart.
fn takes_envelope_time(
    document: &Document,
    own: Result<i64, BadTime>,
    row: &RowWriter,
    envelope: &Envelope<'_>,
) -> bool {
    let is_from_broker = envelope.is_record || envelope.place.is_some();
    envelope.millis.is_some()
        && match own {
            Ok(time) => is_from_broker && time::is_clock_start(time, &row.zone),
            Err(_) => get(document, &row.spec.time_field).is_some_and(time::is_year_one),
        }
}

/// The digits of an integer beyond int64. As doubles, two SIM numbers would be one device.
fn long_integer<'t>(document: &Document, text: &'t [u8], field: &str) -> Option<&'t str> {
    get(document, field).filter(|it| matches!(it, Bson::Double(_) | Bson::Decimal128(_)))?;
    let digits = str::from_utf8(json::text_at(text, field)?).ok()?;
    digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'-')).then_some(digits)
}

/// Refuses a reading that lacks `field`, if it has another with one of the names in `ranks`.
fn refuse_lookalike(
    document: &Document,
    spec: &ReadingsSpec,
    what: &str,
    field: &str,
    ranks: &[&[&str]],
) -> Result<(), String> {
    let mut pending = vec![(String::new(), document)];
    while let Some((prefix, document)) = pending.pop() {
        for (name, value) in document {
            let path = format!("{prefix}{name}");
            match value {
                _ if path == spec.time_field || spec.device_fields.contains(&path) => {}
                _ if path.len() > MAX_PATH_BYTES => {}
                Bson::Document(inner) => pending.push((format!("{path}."), inner)),
                Bson::Null => {}
                _ if time::is_year_one(value) || names::is_radio_metadata(&path) => {}
                _ if names::is_among(&path, ranks) => {
                    return Err(format!(
                        "no {what}: the field {field:?} is missing, but {path:?} looks like the \
                         {what}; send it as {field:?}, or add the source to a new collection with \
                         --{what}-field {path}"
                    ));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// The value at a dotted path. A null names no device and no time, so it counts as missing.
pub(super) fn get<'d>(document: &'d Document, path: &str) -> Option<&'d Bson> {
    value::at(document, path).filter(|found| **found != Bson::Null)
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
