//! Numbers in a time field that do not count from 1970, though they could be read that way.

use bson::Bson;
use jiff::civil::DateTime;

use crate::{dates, time};

/// Early in 1973. No logger's clock is below it, but most other ways to number a day are.
pub(super) const EARLY: f64 = 1e8;

/// Ways to pack a date, by their digits. Ten digits are left out, as they are also seconds.
const PACKINGS: [(usize, &str); 6] = [
    (8, "%Y%m%d"),
    (12, "%Y%m%d%H%M"),
    (12, "%y%m%d%H%M%S"),
    (12, "%d%m%y%H%M%S"),
    (12, "%m%d%y%H%M%S"),
    (14, "%Y%m%d%H%M%S"),
];
/// Those that a small count of seconds fits too often for them to be read unasked.
const SHORT_PACKINGS: [(usize, &str); 6] =
    [(6, "%y%m%d"), (6, "%d%m%y"), (6, "%m%d%y"), (7, "%Y%j"), (8, "%d%m%Y"), (8, "%m%d%Y")];

/// Whether a value is written as a date, rather than as a number.
pub(super) fn is_date(value: &Bson) -> bool {
    match value {
        Bson::String(text) => {
            dates::is_date(text.as_bytes())
                || text.contains('-') && time::from_date(text.as_bytes()).is_ok()
        }
        other => other.as_datetime().is_some(),
    }
}

/// The values as numbers, or none if most of them are something else.
fn numbers(values: &[Bson]) -> Vec<f64> {
    let number = |value: &Bson| match value {
        Bson::Int32(number) => Some(f64::from(*number)),
        Bson::Int64(number) => Some(*number as f64),
        Bson::Double(number) => Some(*number),
        Bson::String(text) => text.trim().parse().ok(),
        _ => None,
    };
    let numbers: Vec<f64> = values.iter().filter_map(number).collect();
    if 2 * numbers.len() > values.len() { numbers } else { Vec::new() }
}

/// What the values seem to be instead. `has_date` tells that another field holds the day. A field
/// that `is_guessed` gets less benefit of the doubt.
pub(super) fn other_meaning(
    values: &[Bson],
    has_date: bool,
    is_guessed: bool,
) -> Option<&'static str> {
    let numbers = numbers(values);
    // A few may be damaged, or stand for a missing time.
    let are = |test: fn(f64) -> bool| {
        10 * numbers.iter().filter(|&&number| test(number)).count() > 9 * numbers.len()
    };
    if are(is_packed_date) || !patterns(values).is_empty() {
        Some("dates written as digits")
    } else if has_date && are(|number| number <= 240_000.0) {
        Some("times of day, with the date in another field")
    } else if are(|number| (20_000.0..80_000.0).contains(&number)) {
        Some("a spreadsheet's day numbers")
    } else if are(is_short_date)
        || is_guessed
            && are(|number| (1900.0..2100.0).contains(&number) || (1e5..EARLY).contains(&number))
    {
        Some("years, months or days")
    } else {
        None
    }
}

pub(super) fn latest(values: &[Bson]) -> Option<f64> {
    numbers(values).into_iter().reduce(f64::max)
}

fn unpack(digits: &str, (length, pattern): (usize, &str)) -> Option<DateTime> {
    let time = DateTime::strptime(pattern, Some(digits).filter(|it| it.len() == length)?);
    time.ok().filter(|time| (1900..2100).contains(&time.year()))
}

/// The patterns that the values may be dates in. Rows that run across midnight tell them apart.
pub(super) fn patterns(values: &[Bson]) -> Vec<&'static str> {
    let digits = |value: &Bson| match value {
        Bson::Int32(_) | Bson::Int64(_) => Some(value.to_string()),
        Bson::String(text) if text.bytes().all(|it| it.is_ascii_digit()) => Some(text.clone()),
        _ => None,
    };
    let digits: Vec<_> = values.iter().filter_map(digits).collect();
    let trial = |packing: (usize, &'static str)| {
        let times: Vec<_> = digits.iter().filter_map(|it| unpack(it, packing)).collect();
        let has_midnight = times.windows(2).any(|pair| dates::is_overnight(pair[0], pair[1]));
        (10 * times.len() > 9 * values.len()).then_some((packing.1, has_midnight))
    };
    let mut fitting: Vec<_> = PACKINGS.into_iter().filter_map(trial).collect();
    if fitting.iter().any(|&(_, has_midnight)| has_midnight) {
        fitting.retain(|&(_, has_midnight)| has_midnight);
    }
    fitting.into_iter().map(|(pattern, _)| pattern).collect()
}

/// `202406`, `240615`, `2024167` or `15062024`, perhaps without its first zero.
fn is_short_date(number: f64) -> bool {
    let digits = number.to_string();
    let fits = |digits: &str| SHORT_PACKINGS.iter().any(|&it| unpack(digits, it).is_some());
    (1e5..EARLY).contains(&number)
        && (fits(&digits)
            || fits(&format!("0{digits}"))
            || unpack(&format!("{digits}01"), PACKINGS[0]).is_some())
}

/// `20240615`, perhaps followed by the hour, the minute and the second.
fn is_packed_date(number: f64) -> bool {
    let digits = (number as u64).to_string();
    // Ten digits below these are also seconds in the years about now.
    let years = if digits.len() == 10 { 1990..2100 } else { 1900..2100 };
    let parse = |text: String| DateTime::strptime("%Y%m%d%H%M%S", text);
    // As milliseconds, twelve digits with a two-digit year would lie in the 1970s.
    let has_short_year =
        digits.len() == 12 && number < 4e11 && parse(format!("20{digits}")).is_ok();
    has_short_year
        || matches!(digits.len(), 8 | 10 | 12 | 14)
            && parse(format!("{digits:0<14}")).is_ok_and(|time| years.contains(&time.year()))
}
