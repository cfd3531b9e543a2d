//! What a client has chosen: its database, and what `SET` changes.

use std::collections::BTreeMap;
use std::time::Duration;

use sonde_cluster::ReadFrom;

use crate::error::{Result, refuse};
use crate::system::Catalog;
use crate::value::{Type, Value, Zone};

/// Settings that have one value, and other spellings of that which `SET` accepts.
const FIXED: &[(&str, &str, &[&str])] = &[
    ("server_version", "18.0", &[]),
    ("server_version_num", "180000", &[]),
    ("server_encoding", "UTF8", &[]),
    ("client_encoding", "UTF8", &["utf-8", "unicode", "auto", "sql_ascii"]),
    ("DateStyle", "ISO, MDY", &["iso", "iso, ymd", "iso, dmy", "iso,mdy", "iso,ymd"]),
    ("IntervalStyle", "postgres", &[]),
    ("integer_datetimes", "on", &[]),
    ("standard_conforming_strings", "on", &[]),
    ("is_superuser", "off", &[]),
    ("max_identifier_length", "63", &[]),
    ("default_table_access_method", "heap", &[]),
    ("lc_collate", "C", &[]),
    ("transaction_isolation", "read committed", &[]),
    ("default_transaction_isolation", "read committed", &[]),
    ("transaction_read_only", "on", &["off"]),
    ("default_transaction_read_only", "on", &["off"]),
];
/// Settings that clients change by habit, and that change no answer here. Each has its default.
const KEPT: &[(&str, &str)] = &[
    ("application_name", ""),
    ("search_path", "public"),
    ("extra_float_digits", "1"),
    ("client_min_messages", "notice"),
    ("bytea_output", "hex"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("work_mem", "4MB"),
    ("jit", "off"),
];
const MAX_VALUE_BYTES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Session {
    pub database: String,
    pub user: String,
    /// The databases that the user may read, which `pg_database` lists.
    pub databases: Vec<String>,
    pub settings: Settings,
    pub(crate) catalog: Catalog,
}

impl Session {
    pub fn new(database: &str, user: &str) -> Self {
        Self { database: database.into(), user: user.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub zone: Zone,
    pub timeout: Option<Duration>,
    pub ignores_expired: bool,
    pub read_from: ReadFrom,
    kept: BTreeMap<&'static str, String>,
}

impl Settings {
    /// Those that a client is told of when it connects, and whenever they change.
    pub const REPORTED: [&str; 10] = [
        "server_version",
        "server_encoding",
        "client_encoding",
        "DateStyle",
        "IntervalStyle",
        "integer_datetimes",
        "standard_conforming_strings",
        "is_superuser",
        "application_name",
        "TimeZone",
    ];

    pub fn get(&self, name: &str) -> Result<String> {
        let name = name.to_ascii_lowercase();
        let fixed = FIXED.iter().find(|it| it.0.eq_ignore_ascii_case(&name)).map(|it| it.1);
        let default = KEPT.iter().find(|it| it.0 == name).map(|it| it.1);
        Ok(match (name.as_str(), self.kept.get(&*name).map(String::as_str).or(default).or(fixed)) {
            (_, Some(value)) => value.into(),
            ("timezone", _) => self.zone.name().into(),
            ("statement_timeout", _) => {
                self.timeout.map_or("0".into(), |it| format!("{}ms", it.as_millis()))
            }
            ("sonde.ignore_expired", _) => if self.ignores_expired { "on" } else { "off" }.into(),
            ("sonde.read", _) if self.read_from == ReadFrom::Primary => "primary".into(),
            ("sonde.read", _) => "secondary".into(),
            _ => return unknown(&name),
        })
    }

    /// With no value, it takes the one in `defaults`.
    pub fn set(&mut self, name: &str, value: Option<&str>, defaults: &Self) -> Result<()> {
        let name = name.trim_matches('"').to_ascii_lowercase();
        let Some(value) = value else {
            return self.set(&name, Some(&defaults.get(&name)?), defaults);
        };
        let lower = value.to_ascii_lowercase();
        match (name.as_str(), lower.as_str()) {
            _ if value.len() > MAX_VALUE_BYTES => {
                refuse!(PROGRAM_LIMIT_EXCEEDED, "the value of {name} is too long")
            }
            ("timezone", _) => self.zone = Zone::parse_setting(value)?,
            ("statement_timeout", _) => {
                let unit = if value.parse::<f64>().is_ok() { "ms" } else { "" };
                if let Value::Interval(length) =
                    Type::Interval.parse(&format!("{value}{unit}"), &self.zone)?
                {
                    self.timeout = u64::try_from(length.length())
                        .ok()
                        .filter(|&it| it > 0)
                        .map(Duration::from_micros);
                }
            }
            ("sonde.ignore_expired", _) => {
                self.ignores_expired = Type::Bool.parse(value, &self.zone)? == Value::Bool(true)
            }
            ("sonde.read", "primary") => self.read_from = ReadFrom::Primary,
            ("sonde.read", "secondary") => self.read_from = ReadFrom::Secondary,
            ("sonde.read", _) => {
                refuse!(INVALID_PARAMETER_VALUE, "sonde.read is primary or secondary")
            }
            _ => match (
                KEPT.iter().find(|it| it.0 == name),
                FIXED.iter().find(|it| it.0.eq_ignore_ascii_case(&name)),
            ) {
                (Some((name, _)), _) => drop(self.kept.insert(name, value.into())),
                (_, Some((_, only, spellings)))
                    if only.eq_ignore_ascii_case(value)
                        || spellings.contains(&lower.trim_matches('\'')) => {}
                (_, Some((name, only, _))) => {
                    refuse!(FEATURE_NOT_SUPPORTED, "{name} is always {only}")
                }
                _ => return unknown(&name),
            },
        }
        Ok(())
    }
}

fn unknown<T>(name: &str) -> Result<T> {
    refuse!(
        UNDEFINED_OBJECT,
        "unrecognized configuration parameter {name:?}; there are TimeZone, statement_timeout, \
         sonde.ignore_expired and sonde.read"
    )
}
