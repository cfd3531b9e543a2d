//! Numbers in a time field that do not count from 1970, though they could be read that way.

use bson::Bson;
use jiff::civil::DateTime;

/// Early in 1973. No logger's clock is below it, but most other ways to number a day are.
const EARLY: f64 = 1e8;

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

/// What the values seem to be instead. `has_date` tells that another field holds the day.
pub(super) fn disguise(values: &[Bson], has_date: bool) -> Option<&'static str> {
    let numbers = numbers(values);
    // A few may be damaged, or stand for a missing time.
    let are = |test: fn(f64) -> bool| {
        10 * numbers.iter().filter(|&&number| test(number)).count() > 9 * numbers.len()
    };
    if are(is_packed_date) {
        Some("dates written as digits")
    } else if has_date && are(|number| number <= 240_000.0) {
        Some("times of day, with the date in another field")
    } else if are(|number| (20_000.0..80_000.0).contains(&number)) {
        Some("a spreadsheet's day numbers")
    } else if are(|number| (1900.0..2100.0).contains(&number) || (1e5..EARLY).contains(&number)) {
        Some("years, months or days")
    } else {
        None
    }
}

/// Whether the values are so small that they probably count from the start of a run.
pub(super) fn are_early(values: &[Bson]) -> bool {
    numbers(values).into_iter().reduce(f64::max).is_some_and(|latest| latest < EARLY)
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
