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
/// When a gateway or a server got a reading, which is the next best to when it was taken.
pub(crate) const RECEIPT_NAMES: &[&str] = &[
    "receivedat",
    "received",
    "receivedtime",
    "receivetime",
    "rxtime",
    "publishedat",
    "servertime",
    "servertimestamp",
    "ingestedat",
    "enqueuedtime",
];
/// The time field of a collection that goes by its Kafka records' timestamps, whatever other times
/// the messages seem to have.
pub(crate) const RECORD_TIME_FIELD: &str = "recordTime";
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

/// The ranks whose names leave little doubt of what a field holds.
pub(crate) const SURE_TIME_NAMES: &[&[&str]] = TIME_NAMES.split_at(2).0;
pub(crate) const SURE_DEVICE_NAMES: &[&[&str]] = DEVICE_NAMES.split_at(3).0;

/// The field that says what a narrow table's `value` is.
pub(crate) const METRIC_NAMES: &[&str] =
    &["metric", "field", "variable", "parameter", "tag", "tagname", "key", "name", "topic"];

/// The column that holds the values of all of a narrow table's series.
pub(crate) const VALUE_NAMES: &[&str] = &["value", "val", "state", "reading", "wert", "valor"];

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
/// What may count the parts of a day, though too vaguely to be joined to a date unasked.
pub(crate) const PERIOD_NAMES: &[&str] =
    &["h", "he", "hhmm", "hrmn", "lst", "period", "settlementperiod", "interval", "slot"];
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

/// The name in lower case, without punctuation.
pub(crate) fn normalize(name: &str) -> String {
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
    let name = normalize(undecorated(one));
    one == other || !name.is_empty() && name == normalize(undecorated(other))
}

/// Whether a name is a time's, apart from any unit or zone.
pub(crate) fn hints_at_time(name: &str) -> bool {
    is_time_name(undecorated(name))
}

/// The words of a path's last name, in lower case: `gpsTime` and `GPS_time` are `gps` and `time`.
fn words(path: &str) -> Vec<String> {
    let name = undecorated(path);
    let mut spaced = String::new();
    let mut is_after_lower = false;
    for letter in name.rsplit('.').find(|it| !it.is_empty()).unwrap_or(name).chars() {
        spaced.extend((is_after_lower && letter.is_uppercase()).then_some(' '));
        spaced.extend(letter.to_lowercase());
        is_after_lower = letter.is_lowercase();
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !word.is_empty()).map(String::from).collect()
}

/// Whether any word of a name is a time's: `sample_time`, `gpsTimestamp`, `taken_at`.
pub(crate) fn mentions_time(path: &str) -> bool {
    let is_time = |word: &String| is_time_name(word) || CLOCK_NAMES.contains(&word.as_str());
    let words = words(path);
    words.iter().any(is_time) || words.len() > 1 && words.last().is_some_and(|last| last == "at")
}

/// Whether a name is an identifier's, whose digits are no quantity: `serial_no`, `firmware`.
pub(crate) fn is_code_name(name: &str) -> bool {
    let usual = ["id", "serial", "sn", "code", "version", "firmware", "zip", "postcode", "mac"];
    words(name).iter().any(|word| usual.contains(&word.as_str()))
}

/// Whether a name is a version's, for which `1.10` is not `1.1`.
pub(crate) fn is_version_name(name: &str) -> bool {
    let usual = ["version", "ver", "firmware", "fw", "revision"];
    words(name).last().is_some_and(|word| usual.contains(&word.as_str()))
}

/// Whether a name is that of a state or a kind, which digits may stand for: `error`, `unit_type`.
pub(crate) fn is_label_name(name: &str) -> bool {
    let usual = ["status", "error", "fault", "alarm", "flag", "flags", "type", "mode", "channel"];
    is_code_name(name) || words(name).iter().any(|word| usual.contains(&word.as_str()))
}

/// Whether a name is that of something measured or counted: `wind_dir`, `Energy (kWh)`.
pub(crate) fn is_quantity_name(name: &str) -> bool {
    let usual = "dir direction wd wdir winddir deg degrees heading bearing course azimuth angle \
                 speed wspd gust rpm temp temperature humidity rh pressure rain level depth \
                 altitude distance flow volume weight voltage current power energy kwh count total";
    let has_unit = name.trim_end().ends_with([')', ']']);
    has_unit || words(name).iter().any(|word| usual.split(' ').any(|it| it == word))
}

/// Whether a path lies in what a LoRaWAN gateway says about a packet. The clocks there are the
/// gateway's, and many gateways have only a counter.
pub(crate) fn is_radio_metadata(path: &str) -> bool {
    let parents = ["settings", "rxinfo", "txinfo", "rxmetadata", "rxpk"];
    path.rsplit('.').skip(1).any(|parent| parents.contains(&normalize(parent).as_str()))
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
        let name = normalize(name);
        ranks.iter().any(|rank| rank.contains(&name.as_str()))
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
    let mut leaves = Vec::new();
    let mut pending = vec![(String::new(), document)];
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
