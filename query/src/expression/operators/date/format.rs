//! `$dateToString`, and the formats that it shares with `$dateFromString`.

use super::super::{Argument, NULL, Operator, Syntax, answer, constant, is_null, lazy, string};
use super::{check_zone, millis, zone};
use crate::error::{Error, Result};
use crate::expression::Expr;
use crate::expression::syntax::Need::{Optional, OrNull, Required};
use crate::value::calendar::{Unit, Zone};
use crate::value::civil::{Civil, MINUTE};
use crate::value::{Value, present};

pub const OPERATORS: &[Operator] =
    &[lazy!("$dateToString", SYNTAX, to_string).checked(check).still_if(holds_still)];

const SYNTAX: Syntax = Syntax::named(
    18629,
    18534,
    &[("date", Required(18628)), ("format", Optional), ("timezone", Optional), ("onNull", OrNull)],
);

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

pub(super) fn check_format(format: &str, specifiers: &str) -> Result<()> {
    pieces(format).try_for_each(|piece| match piece {
        Piece::Specifier(None) => Err(Error::invalid(18535, "a date format ends in %; write %%")),
        Piece::Specifier(Some(letter)) if !specifiers.contains(letter) => {
            let message = format!("a date format has %{letter}; follow % with one of {specifiers}");
            Err(Error::invalid(18536, message))
        }
        _ => Ok(()),
    })
}

fn check(arguments: &[Expr]) -> Result<()> {
    check_zone(&arguments[2])?;
    let format = constant(&arguments[1]).map(|format| string("format", 18533, format));
    format.map_or(Ok(()), |format| check_format(format?, SPECIFIERS))
}

/// The text changes no more often than its finest specifier.
fn holds_still(arguments: &[Value], first: i64, last: i64) -> Option<bool> {
    let format = arguments[1].as_ref().map_or(Some(ISO_UTC), |format| format.as_str())?;
    let units = pieces(format).map(|piece| match piece {
        Piece::Literal(_) | Piece::Specifier(Some('Y' | 'z' | 'Z' | '%')) => Unit::Year,
        Piece::Specifier(Some('m' | 'b' | 'B')) => Unit::Month,
        Piece::Specifier(Some('d' | 'j' | 'u' | 'w' | 'U' | 'V' | 'G')) => Unit::Day,
        Piece::Specifier(Some('H')) => Unit::Hour,
        Piece::Specifier(Some('M')) => Unit::Minute,
        Piece::Specifier(Some('S')) => Unit::Second,
        Piece::Specifier(_) => Unit::Millisecond,
    });
    Some(zone(&arguments[2]).ok()??.stays_within(first, last, units.min().unwrap_or(Unit::Year)))
}

fn to_string(_: usize, argument: Argument<'_>) -> Result<Value> {
    let (date, given) = (argument(0)?, argument(1)?);
    let format =
        present(given.as_ref()).map(|format| string("format", 18533, format)).transpose()?;
    format.map(|format| check_format(format, SPECIFIERS)).transpose()?;
    let zone = zone(&argument(2)?)?;
    let Some(date) = present(date.as_ref()) else { return argument(3) };
    let (Some(zone), false) = (zone, is_null(&given)) else { return NULL };
    let default = if matches!(zone, Zone::Fixed(0)) { ISO_UTC } else { ISO_LOCAL };
    answer(write(millis("$dateToString", 16006, date)?, format.unwrap_or(default), &zone)?)
}

/// As a date is converted to a string.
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
                    let message = format!("only years from 0 to 9999 can be written, not {year}");
                    return Err(Error::invalid(18537, message));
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
