//! The names that time and device fields usually have.

use bson::{Bson, Document};
use sonde_model::Precision;

/// Names in lower case, without punctuation. A name in an earlier rank beats any in a later one.
pub(crate) const TIME_NAMES: [&[&str]; 3] = [
    &["timestamp"],
    &[
        "time",
        "ts",
        "datetime",
        "timehour",
        "eventtime",
        "epoch",
        "unixtime",
        "utc",
        "timeutc",
        "timestamputc",
        "datetimeutc",
        "timestampms",
        "timems",
        "tsms",
        "measuredat",
        "observedat",
        "recordedat",
        "zeitstempel",
    ],
    &["date", "createdat", "dt"],
];
pub(crate) const DEVICE_NAMES: [&[&str]; 4] = [
    &["deviceid"],
    &[
        "sensorid",
        "stationid",
        "machineid",
        "meterid",
        "nodeid",
        "assetid",
        "vehicleid",
        "devid",
        "deveui",
        "loggerid",
        "entityid",
    ],
    &["device", "devicename"],
    &[
        "sensor",
        "sensorname",
        "station",
        "machine",
        "meter",
        "node",
        "asset",
        "vehicle",
        "host",
        "hostname",
        "serial",
        "serialnumber",
        "mac",
        "imei",
    ],
];

/// Those that leave little doubt of what a field holds.
pub(crate) const SURE_TIME_NAMES: &[&[&str]] = TIME_NAMES.split_at(2).0;
pub(crate) const SURE_DEVICE_NAMES: &[&[&str]] = DEVICE_NAMES.split_at(3).0;

/// The columns of a date, and of the time of day that goes with it.
pub(crate) const DAY_NAMES: &[&str] =
    &["date", "day", "dateutc", "utcdate", "localdate", "datum", "fecha", "data"];
pub(crate) const CLOCK_NAMES: &[&str] = &[
    "time",
    "timeutc",
    "utctime",
    "localtime",
    "timeofday",
    "clock",
    "hour",
    "zeit",
    "uhrzeit",
    "heure",
    "hora",
    "ora",
    "tijd",
    "tid",
];
pub(crate) const HOUR_NAMES: &[&str] = &[
    "hour",
    "hr",
    "hh",
    "hourutc",
    "hourofday",
    "hourending",
    "stunde",
    "heure",
    "hora",
    "ora",
    "uur",
];

/// In lower case, without punctuation.
pub(crate) fn plain(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// A column's name without its unit or zone: `Time (s)`, `Date Time, GMT-04:00`.
pub(crate) fn undecorated(name: &str) -> &str {
    let zone = name.to_ascii_lowercase().find(" gmt");
    let end = name.find(['(', '[', ',', '（']).into_iter().chain(zone).min();
    &name[..end.filter(|&end| end > 0).unwrap_or(name.len())]
}

/// Whether two names differ only in case, punctuation, unit or zone.
pub(crate) fn are_alike(one: &str, other: &str) -> bool {
    let name = plain(undecorated(one));
    one == other || !name.is_empty() && name == plain(undecorated(other))
}

/// Whether a name is a time's, apart from any unit or zone.
pub(crate) fn hints_at_time(name: &str) -> bool {
    is_time_name(undecorated(name))
}

/// The unit below a second that a time's name ends with: `time_ms`, `Time (µs)`.
pub(crate) fn time_unit(name: &str) -> Option<Precision> {
    let units: [(&[&str], _); 3] = [
        (&["ms", "msec", "millis", "milliseconds"], Precision::Millisecond),
        (&["µs", "μs", "us", "usec", "micros", "microseconds"], Precision::Microsecond),
        (&["ns", "nsec", "nanos", "nanoseconds"], Precision::Nanosecond),
    ];
    let last_word = name.rsplit(|c: char| !c.is_alphanumeric()).find(|word| !word.is_empty())?;
    let last_word = last_word.to_lowercase();
    let ends_with = |unit: &&str| {
        last_word.strip_suffix(unit).is_some_and(|rest| rest.is_empty() || is_time_name(rest))
    };
    units.into_iter().find(|(spellings, _)| spellings.iter().any(ends_with)).map(|(_, unit)| unit)
}

pub(crate) fn is_identity_name(name: &str) -> bool {
    hints_at_time(name) || is_among(name, &DEVICE_NAMES)
}

/// Whether a dotted path, or its last name, is in one of `ranks`.
pub(crate) fn is_among(path: &str, ranks: &[&[&str]]) -> bool {
    let leaf = path.rsplit('.').next().unwrap_or(path);
    [path, leaf].iter().any(|name| {
        let plain = plain(name);
        ranks.iter().any(|rank| rank.contains(&plain.as_str()))
    })
}

pub fn is_time_name(path: &str) -> bool {
    is_among(path, &TIME_NAMES)
}

/// The field that is named most like a device.
pub fn likely_device_field(document: &Document) -> Option<String> {
    best_named(&leaves(document), &DEVICE_NAMES)
}

/// The field that is named most like a time, or else the only date.
pub fn likely_time_field(document: &Document) -> Option<String> {
    let mut leaves = leaves(document);
    best_named(&leaves, &TIME_NAMES).or_else(|| {
        leaves.retain(|(_, value)| value.as_datetime().is_some());
        leaves.pop().filter(|_| leaves.is_empty()).map(|(path, _)| path)
    })
}

/// The single values outside arrays and `_id`, by their dotted paths.
pub fn leaves(document: &Document) -> Vec<(String, &Bson)> {
    let (mut leaves, mut pending) = (Vec::new(), vec![(String::new(), document)]);
    while let Some((prefix, document)) = pending.pop() {
        for (name, value) in document.iter().filter(|(name, _)| *name != "_id") {
            match value {
                Bson::Document(inner) => pending.push((format!("{prefix}{name}."), inner)),
                Bson::Array(_) | Bson::Null => {}
                _ => leaves.push((format!("{prefix}{name}"), value)),
            }
        }
    }
    leaves
}

fn best_named(leaves: &[(String, &Bson)], ranks: &[&[&str]]) -> Option<String> {
    let named = |rank| leaves.iter().find(|(path, _)| is_among(path, rank));
    ranks.chunks(1).find_map(named).map(|(path, _)| path.clone())
}
