//! The names that time and device fields usually have.

use bson::{Bson, Document};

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

/// Whether a dotted path, or its last name, is in one of `ranks`.
pub(crate) fn is_among(path: &str, ranks: &[&[&str]]) -> bool {
    let leaf = path.rsplit('.').next().unwrap_or(path);
    [path, leaf].iter().any(|name| {
        let plain = name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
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
