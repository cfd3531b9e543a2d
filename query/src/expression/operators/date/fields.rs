//! The parts of a date, as they are read from text.

use super::format::{MONTHS, Piece, pieces};
use crate::value::civil::{DAY, HOUR, MINUTE, SECOND, days_in_month, days_to, days_to_iso};

/// The abbreviations that have one common meaning, and their hours ahead of UTC.
const ABBREVIATIONS: [(&str, i64); 17] = [
    ("UTC", 0),
    ("GMT", 0),
    ("Z", 0),
    ("EST", -5),
    ("EDT", -4),
    ("CST", -6),
    ("CDT", -5),
    ("MST", -7),
    ("MDT", -6),
    ("PST", -8),
    ("PDT", -7),
    ("BST", 1),
    ("CET", 1),
    ("CEST", 2),
    ("EET", 2),
    ("EEST", 3),
    ("JST", 9),
];

#[derive(Clone, Copy, Default)]
pub(super) struct Fields {
    year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    /// Counted from 0, as MongoDB reads it.
    day_of_year: Option<i64>,
    iso_year: Option<i64>,
    iso_week: Option<i64>,
    iso_day: Option<i64>,
    hour: i64,
    minute: i64,
    second: i64,
    millisecond: i64,
    /// Milliseconds ahead of UTC.
    pub offset: Option<i64>,
    /// Whether the format is a guess, in which only four digits make a year.
    is_guess: bool,
}

impl Fields {
    /// Starts on a guessed format. A format without a day means the first of the month.
    pub fn lenient(format: &str) -> Self {
        Self { is_guess: true, day: (!format.contains("%d")).then_some(1), ..Self::default() }
    }

    /// Adds what the start of the text holds, and gives back the rest.
    pub fn read<'a>(mut self, mut text: &'a str, format: &str) -> Option<(Self, &'a str)> {
        let rest = &mut text;
        let least_year = if self.is_guess { 4 } else { 1 };
        for piece in pieces(format) {
            match piece {
                Piece::Literal(literal) => *rest = rest.strip_prefix(literal)?,
                Piece::Specifier(letter) => match letter? {
                    'Y' => self.year = Some(number(rest, least_year, 4)?),
                    'm' => self.month = Some(number(rest, 1, 2)?),
                    'b' | 'B' => self.month = Some(month(rest)?),
                    'd' => self.day = Some(number(rest, 1, 2)?),
                    'j' => self.day_of_year = Some(number(rest, 1, 3)?),
                    'G' => self.iso_year = Some(number(rest, least_year, 4)?),
                    'V' => self.iso_week = Some(number(rest, 1, 2)?),
                    'u' => self.iso_day = Some(number(rest, 1, 1)?),
                    'H' => self.hour = number(rest, 1, 2)?,
                    'M' => self.minute = number(rest, if self.is_guess { 1 } else { 2 }, 2)?,
                    'S' => self.second = number(rest, if self.is_guess { 1 } else { 2 }, 2)?,
                    'L' => self.millisecond = fraction(rest, if self.is_guess { 18 } else { 3 })?,
                    'z' => self.offset = Some(offset(rest)?),
                    'Z' => self.offset = Some(sign(rest)? * number(rest, 1, 4)? * MINUTE),
                    _ => *rest = rest.strip_prefix('%')?,
                },
            }
        }
        Some((self, text))
    }

    /// Reads all that may follow a time: `am` or `pm`, and a zone.
    pub fn read_ending(mut self, text: &str) -> Option<Self> {
        let mut rest = text.trim_start();
        for (name, hours) in [("am", 0), ("pm", 12)] {
            if (1..=12).contains(&self.hour) && take_word(&mut rest, name) {
                self.hour = self.hour % 12 + hours;
                rest = rest.trim_start();
            }
        }
        if !rest.is_empty() {
            self.offset = Some(offset(&mut rest)?);
        }
        rest.is_empty().then_some(self)
    }

    /// `None` unless the parts make a date.
    pub fn local(&self) -> Option<i64> {
        let within = |part: i64, most: i64| (1..=most).contains(&part).then_some(part);
        let days = match (self.year, self.iso_year, self.day_of_year) {
            (None, Some(year), None) => {
                let week = within(self.iso_week.unwrap_or(1), 53)?;
                days_to_iso(year, week, within(self.iso_day.unwrap_or(1), 7)?)
            }
            (Some(year), None, Some(day)) => days_to(year, 1, within(day + 1, 366)?),
            (Some(year), None, None) => {
                let month = within(self.month?, 12)?;
                days_to(year, month, within(self.day?, days_in_month(year, month))?)
            }
            _ => return None,
        };
        let time =
            self.hour * HOUR + self.minute * MINUTE + self.second * SECOND + self.millisecond;
        (self.hour < 24 && self.minute < 60 && self.second < 60).then_some(days * DAY + time)
    }
}

fn number(text: &mut &str, least: usize, most: usize) -> Option<i64> {
    let count = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let digits;
    (digits, *text) = text.split_at(count);
    digits.parse().ok().filter(|_| count >= least)
}

/// The milliseconds in a second's decimal places.
fn fraction(text: &mut &str, most: usize) -> Option<i64> {
    let before = text.len();
    let digits = i128::from(number(text, 1, most)?);
    Some((digits * 1_000 / 10_i128.pow((before - text.len()) as u32)) as i64)
}

/// Takes a word from the start of the text, in any case, if it is there.
fn take_word(text: &mut &str, word: &str) -> bool {
    let length = text.bytes().take_while(u8::is_ascii_alphabetic).count();
    let is_there = text[..length].eq_ignore_ascii_case(word);
    if is_there {
        *text = &text[length..];
    }
    is_there
}

fn month(text: &mut &str) -> Option<i64> {
    let at = MONTHS.iter().position(|name| take_word(text, name) || take_word(text, &name[..3]))?;
    Some(at as i64 + 1)
}

fn sign(text: &mut &str) -> Option<i64> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    *text = text.strip_prefix(['+', '-'])?;
    Some(sign)
}

/// `Z`, `EST`, `+02`, `+0200`, `+02:00` or `GMT+2`.
fn offset(text: &mut &str) -> Option<i64> {
    match ABBREVIATIONS.iter().find(|(name, _)| take_word(text, name)) {
        Some((_, 0)) if text.starts_with(['+', '-']) => {}
        Some((_, hours)) => return Some(hours * HOUR),
        None => {}
    }
    let sign = sign(text)?;
    let before = text.len();
    let digits = number(text, 1, 4)?;
    let (hours, minutes) = match text.strip_prefix(':') {
        _ if before - text.len() > 2 => (digits / 100, digits % 100),
        Some(rest) => {
            *text = rest;
            (digits, number(text, 2, 2)?)
        }
        None => (digits, 0),
    };
    (hours <= 24 && minutes < 60).then_some(sign * (hours * HOUR + minutes * MINUTE))
}
