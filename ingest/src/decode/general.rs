//! The general route, from a `Document` to a row. It takes whatever the fast paths decline.

use bson::{Bson, DateTime, Document, RawDocumentBuf};
use sonde_model::{MAX_PATH_BYTES, MILLI_NANOS, ORIGIN_FIELD, ReadingsSpec, value};

use super::documents::{get, set};
use super::error::Result;
use super::limits::{self, MAX_DOCUMENT_BYTES, MAX_READING_BYTES};
use super::row::RowWriter;
use super::{Counts, Decoder, Envelope, json, record_key};
use crate::names::{self, RECORD_TIME_FIELD, SURE_DEVICE_NAMES, SURE_TIME_NAMES};
use crate::time::{self, BadTime};

/// A row that has passed every check but those against its batch.
pub(super) enum Checked {
    Plain(RawDocumentBuf),
    /// A time that the clocks repeat has its second instant in `later`.
    Reading {
        document: Document,
        time: i64,
        later: Option<i64>,
        counts: Counts,
    },
}

/// Adds a row. `text` is the JSON that the document came from, if it did.
pub(super) fn push(
    decoder: &mut Decoder,
    document: Document,
    text: Option<&[u8]>,
    envelope: &Envelope<'_>,
) -> Result {
    check(decoder, document, text, envelope).and_then(|checked| add(decoder, checked))
}

pub(super) fn check(
    decoder: &Decoder,
    mut document: Document,
    text: Option<&[u8]>,
    envelope: &Envelope<'_>,
) -> Result<Checked> {
    let Some(row) = &decoder.row else { return encode_plain(&document).map(Checked::Plain) };
    let size = value::encode(&document)?.as_bytes().len();
    limits::charge_columns(row.builder.batch());
    limits::check_size(size, MAX_READING_BYTES)?;

    let spec = &row.spec;
    let field = &spec.time_field;
    let own_time = own_time(&document, text, row, envelope);
    let missing: Vec<_> =
        spec.device_fields.iter().filter(|f| get(&document, f).is_none()).collect();
    if envelope.is_record {
        if let ([field], false) = (&missing[..], spec.is_device_optional || envelope.is_key_chosen)
        {
            refuse_lookalike(&document, spec, "device", field, SURE_DEVICE_NAMES)?;
        }
        if get(&document, field).is_none() && field != RECORD_TIME_FIELD {
            refuse_lookalike(&document, spec, "time", field, SURE_TIME_NAMES)?;
        }
    }

    for field in &spec.device_fields {
        if let Some(digits) = text.and_then(|text| long_integer(&document, text, field)) {
            set(&mut document, field, digits.into())?;
        }
    }
    match (&missing[..], envelope.given_device(row.decoding.is_key_text)) {
        ([field], Some(_)) if envelope.is_record => {
            let device = record_key::id(envelope, field, &decoder.schemas).map_err(|why| {
                format!("no device: the field {field:?} is missing, and the record's key {why}")
            })?;
            set(&mut document, field, device)?
        }
        ([field], Some(device)) => set(&mut document, field, device.to_bson())?,
        ([field, ..], _) if !spec.is_device_optional => return Err(lacks("device", field).into()),
        _ => {}
    }

    if let (None, Some(millis)) = (own_time, envelope.millis) {
        set(&mut document, field, DateTime::from_millis(millis).into())?;
        if let Some(place) = envelope.place {
            document.insert(ORIGIN_FIELD, place.after(row.item).to_string());
        }
    }
    let time = own_time.or_else(|| envelope.millis.map(time::from_millis));
    let (value, time) = get(&document, field).zip(time).ok_or_else(|| lacks("time", field))?;
    let (time, later) = match time {
        Ok(time) => (time, None),
        // A record may come again, to any consumer, so only the record itself may decide.
        Err(BadTime::Twice { earlier, later }) if envelope.is_record => {
            let is_later = |sent: i64| sent >= later.midpoint(earlier) / MILLI_NANOS;
            (if envelope.millis.is_some_and(is_later) { later } else { earlier }, None)
        }
        Err(BadTime::Twice { earlier, later }) => (earlier, Some(later)),
        Err(why) => Err(format!("{:.80} in the field {field:?} {why}", value.to_string()))?,
    };
    if later.is_none() && row.is_expired(time) {
        return Err(spec.retention.expiry.refusal().into());
    }
    let counts = Counts {
        device_from_key: (missing.len() == 1 && envelope.key.is_some()).into(),
        time_from_record: own_time.is_none().into(),
    };
    Ok(Checked::Reading { document, time, later, counts })
}

pub(super) fn add(decoder: &mut Decoder, checked: Checked) -> Result {
    let (document, mut time, later, counts) = match checked {
        Checked::Reading { document, time, later, counts } => (document, time, later, counts),
        Checked::Plain(encoded) => {
            decoder.documents.push(encoded);
            return Ok(());
        }
    };
    let Some(row) = &mut decoder.row else { return Ok(()) };
    let spec = &row.spec;
    if let Some(later) = later {
        let device = spec.device_tuple(&spec.with_sorted_device(&document));
        let chosen = decoder.repeated_hour.choose(device, (time, later), row.builder.batch());
        time = chosen.ok_or_else(|| {
            format!(
                "{} happens twice as the clocks go back, and the rows' order does not tell which \
                 this is; write the times of that hour with their offsets",
                get(&document, &spec.time_field).unwrap_or(&Bson::Null)
            )
        })?;
        if row.is_expired(time) {
            return Err(spec.retention.expiry.refusal().into());
        }
    }
    decoder.name_limit.check(&document, row.builder.batch())?;
    row.builder.push_document(&document, time, spec).map_err(|why| why.to_string())?;
    row.counts.device_from_key += counts.device_from_key;
    row.counts.time_from_record += counts.time_from_record;
    Ok(())
}

/// Encodes a plain collection's document, if it can be stored.
fn encode_plain(document: &Document) -> Result<RawDocumentBuf> {
    let encoded = value::encode(document)?;
    if let Some(Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) = document.get("_id")
    {
        let reason = "the _id is an array, a regular expression or undefined; send one value";
        return Err(reason.to_owned().into());
    }
    limits::check_size(encoded.as_bytes().len(), MAX_DOCUMENT_BYTES).map(|()| encoded)
}

fn lacks(what: &str, field: &str) -> String {
    format!("no {what}: the field {field:?} is missing; send it in every reading")
}

/// The time that a reading states. `None` if it is to take its envelope's.
///
/// A time from a clock that was never set yields to a real one in another field. Failing that, it
/// yields to the envelope's if the clock stands still, since all its readings would have one time.
fn own_time(
    document: &Document,
    text: Option<&[u8]>,
    row: &RowWriter,
    envelope: &Envelope<'_>,
) -> Option<Result<i64, BadTime>> {
    let field = &row.spec.time_field;
    let value = get(document, field)?;
    let time = match text.and_then(|text| json::text_at(text, field)) {
        Some(text) => json::exact_time(value, text, &row.decoding),
        None => time::from_bson(value, &row.decoding.zone, row.decoding.time_unit),
    };
    let is_from_broker = envelope.is_record || envelope.place.is_some();
    let stands_still = match time {
        Ok(time) if row.is_unset(time) => {
            is_from_broker && time::is_clock_start(time, &row.decoding.zone)
        }
        Err(BadTime::OutOfRange) => time::is_year_one(value),
        _ => return Some(time),
    };
    let real = time::from_other_field(document, field, &row.decoding.zone);
    real.map(Ok).or((!stands_still || envelope.millis.is_none()).then_some(time))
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
