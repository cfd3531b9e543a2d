//! Writes a value as PostgreSQL does with `DateStyle = ISO` and `IntervalStyle = postgres`.

use std::fmt::Write;

use super::interval::write_clock;
use super::{DAY, HOUR, MINUTE, SECOND, Value, Zone, civil};

impl Value {
    pub fn to_text(&self, zone: &Zone) -> String {
        let mut text = String::new();
        self.write(zone, &mut text);
        text
    }

    /// A null writes nothing.
    pub fn write(&self, zone: &Zone, out: &mut String) {
        match *self {
            Self::Null => {}
            Self::Bool(value) => out.push(if value { 't' } else { 'f' }),
            Self::Integer(value) => drop(write!(out, "{value}")),
            Self::Double(value) => write_double(value, out),
            Self::Text(ref value) => out.push_str(value),
            Self::Date(days) => write_date(i64::from(days).saturating_mul(DAY), out),
            Self::Time(micros) => write_clock(micros, out),
            Self::Timestamp(local) => write_timestamp(local, out),
            Self::TimestampTz(instant) => {
                let offset = zone.offset(instant).unwrap_or(0);
                write_timestamp(instant + offset, out);
                write_offset(offset, out);
            }
            Self::Interval(length) => length.write(out),
        }
    }

    /// An array of these items, as in `{1,NULL,"a b"}`.
    pub fn list_text(items: &[Self], zone: &Zone) -> String {
        let item = |value: &Self| {
            let text = value.to_text(zone);
            let is_special = |c: char| c.is_whitespace() || "{},\"\\".contains(c);
            match value {
                Self::Null => "NULL".into(),
                _ if text.is_empty()
                    || text.contains(is_special)
                    || text.eq_ignore_ascii_case("null") =>
                {
                    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
                }
                _ => text,
            }
        };
        format!("{{{}}}", Vec::from_iter(items.iter().map(item)).join(","))
    }
}

fn write_double(value: f64, out: &mut String) {
    if value.is_nan() {
        out.push_str("NaN");
    } else if value.is_infinite() {
        out.push_str(if value > 0.0 { "Infinity" } else { "-Infinity" });
    } else if value == 0.0 || (1e-4..1e15).contains(&value.abs()) {
        let _ = write!(out, "{value}");
    } else if let Some((digits, exponent)) = format!("{value:e}").split_once('e') {
        let _ = write!(out, "{digits}e{:+03}", exponent.parse().unwrap_or(0));
    }
}

fn write_date(local: i64, out: &mut String) {
    let _ = match civil(local) {
        Ok(time) => write!(out, "{}", time.date()),
        Err(_) => write!(out, "{}infinity", if local < 0 { "-" } else { "" }),
    };
}

fn write_timestamp(local: i64, out: &mut String) {
    write_date(local, out);
    out.push(' ');
    write_clock(local.rem_euclid(DAY), out);
}

/// Writes `+02`, or `-03:30`.
pub(crate) fn write_offset(offset: i64, out: &mut String) {
    let size = offset.abs();
    let _ = write!(out, "{}{:02}", if offset < 0 { '-' } else { '+' }, size / HOUR);
    for (unit, larger) in [(MINUTE, HOUR), (SECOND, MINUTE)] {
        if size % larger != 0 {
            let _ = write!(out, ":{:02}", size / unit % 60);
        }
    }
}
