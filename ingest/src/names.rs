//! The names that time and device fields usually have.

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
