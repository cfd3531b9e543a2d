//! Reads a value from text, as a cast or a quoted constant does.

use jiff::civil::Date;

use super::interval::clock_micros;
use super::zone::offset_seconds;
use super::{DAY, HOUR, Interval, SECOND, Type, Value, Zone, micros_of};
use crate::error::{Error, Result, state};

impl Type {
    /// A `timestamptz` that names no zone is in `zone`.
    pub(crate) fn parse(self, text: &str, zone: &Zone) -> Result<Value> {
        let trimmed = text.trim();
        let value = match self {
            Self::Text => Some(Value::Text(text.into())),
            Self::Bool => truth(trimmed).map(Value::Bool),
            Self::Integer => trimmed.parse().ok().map(Value::Integer),
            Self::Double => trimmed.parse().ok().map(Value::Double),
            Self::Interval => Interval::parse(trimmed).map(Value::Interval),
            Self::Time => {
                clock_micros(trimmed).filter(|it| (0..=DAY).contains(it)).map(Value::Time)
            }
            Self::Date => datetime(trimmed).map(|it| Value::Date(it.0.div_euclid(DAY) as i32)),
            Self::Timestamp => datetime(trimmed).map(|it| Value::Timestamp(it.0)),
            Self::TimestampTz => match datetime(trimmed) {
                Some((local, "")) => Some(zone.instant(local)?),
                Some((local, offset)) if offset.starts_with(['+', '-']) => {
                    offset_seconds(offset).map(|seconds| local - i64::from(seconds) * SECOND)
                }
                Some((local, name)) => Some(Zone::parse(name)?.instant(local)?),
                None => None,
            }
            .map(Value::TimestampTz),
        };
        value.ok_or_else(|| {
            let (state, example) = match self {
                Self::Interval => (state::INVALID_DATETIME_FORMAT, "; write it like '90 minutes'"),
                Self::Time => (state::INVALID_DATETIME_FORMAT, "; write it like '12:30:00'"),
                _ if self.is_datetime() => {
                    (state::INVALID_DATETIME_FORMAT, "; write it like '2024-06-15 12:30:00+02'")
                }
                _ => (state::INVALID_TEXT_REPRESENTATION, ""),
            };
            let shown = &text[..text.floor_char_boundary(100)];
            let name = self.name();
            Error::new(state, format!("invalid input syntax for type {name}: {shown:?}{example}"))
        })
    }
}

fn truth(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "t" | "true" | "y" | "yes" | "on" | "1" => Some(true),
        "f" | "false" | "n" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// A date that starts with its year, and perhaps a time. Gives those as a local time, and the zone.
fn datetime(text: &str) -> Option<(i64, &str)> {
    if text.eq_ignore_ascii_case("epoch") {
        return Some((0, "UTC"));
    }
    let (date, rest) = text.split_once([' ', 'T', 't']).unwrap_or((text, ""));
    let [year, month, day] = match Vec::from_iter(date.split(['-', '/']))[..] {
        [year, month, day] if year.len() == 4 => [year, month, day],
        [all] if all.len() == 8 => [all.get(..4)?, all.get(4..6)?, all.get(6..)?],
        _ => return None,
    };
    let date = Date::new(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?).ok()?;
    let rest = rest.trim_start();
    let is_clock = |c: char| c.is_ascii_digit() || c == ':' || c == '.';
    let (clock, zone) = rest.split_at(rest.find(|c| !is_clock(c)).unwrap_or(rest.len()));
    let mut time =
        if clock.is_empty() { 0 } else { clock_micros(clock).filter(|&it| it <= DAY)? };
    let mut zone = zone.trim_start();
    for (half, start) in [("am", 0), ("pm", 12 * HOUR)] {
        let (word, after) = zone.split_once(' ').unwrap_or((zone, ""));
        if word.eq_ignore_ascii_case(half) && time < 13 * HOUR {
            (time, zone) = (time % (12 * HOUR) + start, after);
        }
    }
    Some((micros_of(date.into()).ok()? + time, zone))
}

/// The items of a flat array's text, such as `{a,"b c",NULL}`.
pub(crate) fn array_items(text: &str) -> Option<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix('{')?.strip_suffix('}')?.trim();
    let (mut items, mut item) = (Vec::new(), String::new());
    let (mut is_quoted, mut was_quoted) = (false, false);
    let mut characters = inner.chars().chain((!inner.is_empty()).then_some(','));
    while let Some(character) = characters.next() {
        match character {
            '\\' => item.push(characters.next()?),
            '"' => (is_quoted, was_quoted) = (!is_quoted, true),
            _ if is_quoted => item.push(character),
            '{' | '}' => return None,
            ',' => {
                let item = std::mem::take(&mut item);
                items.push(match std::mem::take(&mut was_quoted) {
                    true => Some(item),
                    false => Some(item.trim_end().to_owned())
                        .filter(|it| !it.eq_ignore_ascii_case("null")),
                });
            }
            ' ' if item.is_empty() || was_quoted => {}
            _ => item.push(character),
        }
    }
    (!is_quoted).then_some(items)
}
