//! `$dateToString`, and the formats that it shares with `$dateFromString`.

use super::*;
use crate::value::civil::{Civil, MINUTE};

pub const OPERATORS: &[Operator] =
    &[Operator::short_circuit("$dateToString", Named(TO_STRING), to_string)
        .checked(check)
        .constant_if(is_constant)];

const TO_STRING: Signature = Signature::new(18629, 18534)
    .requires(&[("date", 18628)])
    .accepts(&["format", "timezone", "onNull"]);

const ISO_UTC: &str = "%Y-%m-%dT%H:%M:%S.%LZ";
const ISO_LOCAL: &str = "%Y-%m-%dT%H:%M:%S.%L";
const SPECIFIERS: &str = "bBdGHjLmMSuUVwYzZ%";

pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

#[derive(Clone, Copy)]
pub(super) enum Piece {
    Literal(char),
    /// The letter after a `%`, if the format does not end there.
    Specifier(Option<char>),
}

pub(super) fn pieces(format: &str) -> impl Iterator<Item = Piece> {
    let mut chars = format.chars();
    std::iter::from_fn(move || match chars.next()? {
        '%' => Some(Piece::Specifier(chars.next())),
        literal => Some(Piece::Literal(literal)),
    })
}

/// Reads the `format` argument, in which only `specifiers` may follow a `%`. `None` if it is null.
pub(super) fn read_format<'a>(
    value: Option<&'a Bson>,
    not_string: i32,
    specifiers: &str,
) -> Result<Option<&'a str>> {
    let format = Argument::new("format", value).nullable_string(not_string)?;
    for piece in pieces(format.unwrap_or_default()) {
        match piece {
            Piece::Specifier(None) => bail!(18535, "a date format ends in %; write %%"),
            Piece::Specifier(Some(letter)) if !specifiers.contains(letter) => {
                bail!(18536, "a date format has %{letter}; follow % with one of {specifiers}")
            }
            _ => {}
        }
    }
    Ok(format)
}

fn check(arguments: &[Expr]) -> Result<()> {
    check_zone(&arguments[2])?;
    read_format(constant(&arguments[1]), 18533, SPECIFIERS).map(drop)
}

/// The text changes no more often than its finest specifier.
fn is_constant(call: Call<'_>, first: i64, last: i64) -> Option<bool> {
    let format = call.arg(1).value.map_or(Some(ISO_UTC), Bson::as_str)?;
    let units = pieces(format).map(|piece| match piece {
        Piece::Literal(_) | Piece::Specifier(Some('Y' | 'z' | 'Z' | '%')) => Unit::Year,
        Piece::Specifier(Some('m' | 'b' | 'B')) => Unit::Month,
        Piece::Specifier(Some('d' | 'j' | 'u' | 'w' | 'U' | 'V' | 'G')) => Unit::Day,
        Piece::Specifier(Some('H')) => Unit::Hour,
        Piece::Specifier(Some('M')) => Unit::Minute,
        Piece::Specifier(Some('S')) => Unit::Second,
        Piece::Specifier(_) => Unit::Millisecond,
    });
    let finest = units.min().unwrap_or(Unit::Year);
    Some(zone(call.arg(2).value).ok()??.stays_within(first, last, finest))
}

fn to_string(_: usize, evaluate: Evaluate<'_>) -> Result<Value> {
    let (date, given) = (evaluate(0)?, evaluate(1)?);
    let format = read_format(given.as_ref(), 18533, SPECIFIERS)?;
    let zone = zone(evaluate(2)?.as_ref())?;
    let Some(date) = Argument::new("$dateToString", &date).present() else { return evaluate(3) };
    let (Some(zone), false) = (zone, given.is_some() && format.is_none()) else { return NULL };
    let default = if matches!(zone, Zone::Fixed(0)) { ISO_UTC } else { ISO_LOCAL };
    answer(write(millis(date, 16006)?, format.unwrap_or(default), &zone)?)
}

/// Writes a date as `$toString` does.
pub fn iso(date: i64) -> Result<String> {
    write(date, ISO_UTC, &Zone::UTC)
}

fn write(date: i64, format: &str, zone: &Zone) -> Result<String> {
    let at = Civil::of(zone.local(date));
    let mut text = String::with_capacity(format.len() + 8);
    for piece in pieces(format) {
        match piece {
            Piece::Literal(literal) => text.push(literal),
            Piece::Specifier(Some(letter @ ('b' | 'B'))) => {
                let name = MONTHS[at.month as usize - 1];
                text += if letter == 'b' { &name[..3] } else { name };
            }
            Piece::Specifier(Some('z')) => {
                let minutes = zone.offset(date) / MINUTE;
                text.push(if minutes < 0 { '-' } else { '+' });
                text += &format!("{:02}{:02}", minutes.abs() / 60, minutes.abs() % 60);
            }
            Piece::Specifier(Some('Z')) => text += &(zone.offset(date) / MINUTE).to_string(),
            Piece::Specifier(letter) => match letter.and_then(|letter| digits(letter, &at)) {
                Some((number @ 0..=9_999, width)) => text += &format!("{number:0width$}"),
                Some((year, _)) => {
                    bail!(18537, "only years from 0 to 9999 can be written, not {year}")
                }
                None => text.push('%'),
            },
        }
    }
    Ok(text)
}

/// The number that a specifier stands for, and its width.
fn digits(letter: char, at: &Civil) -> Option<(i64, usize)> {
    Some(match letter {
        'Y' => (at.year, 4),
        'm' => (at.month, 2),
        'd' => (at.day, 2),
        'H' => (at.hour, 2),
        'M' => (at.minute, 2),
        'S' => (at.second, 2),
        'L' => (at.millisecond, 3),
        'j' => (at.day_of_year(), 3),
        'w' => (at.day_of_week(), 1),
        'U' => (at.week(), 2),
        'G' => (at.iso_week_year(), 4),
        'V' => (at.iso_week(), 2),
        'u' => (at.iso_day_of_week(), 1),
        _ => return None,
    })
}
