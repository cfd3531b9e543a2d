//! The time zone that a table states: `Date Time, GMT-04:00`, `Time (Europe/Brussels)`.

use jiff::tz::TimeZone;

use crate::dates;

/// Each stands for several zones, or is loosely used for its summer time too.
const ABBREVIATIONS: [&str; 30] = [
    "ACDT", "ACST", "AEDT", "AEST", "AKDT", "AKST", "AST", "AWST", "BST", "CDT", "CEST", "CET",
    "CST", "EDT", "EEST", "EET", "EST", "HST", "IST", "JST", "KST", "MDT", "MESZ", "MEZ", "MSK",
    "MST", "NZDT", "NZST", "PDT", "PST",
];

/// The zone in a label, and its name. The error is a label whose zone is unclear.
pub(super) fn find(label: &str) -> Option<Result<(TimeZone, String), &str>> {
    let mut words = label.split(|c: char| !c.is_ascii_alphanumeric() && !"/_+-".contains(c));
    let named = |word: &str| Some((TimeZone::get(word).ok()?, word.to_owned()));
    if let Some(zone) = words.find_map(|word| word.contains('/').then(|| named(word))?) {
        return Some(Ok(zone));
    }
    let fixed = |text: &str| {
        let offset = dates::leading_offset(text).ok_or(label);
        offset.map(|offset| (TimeZone::fixed(offset), format!("UTC{offset}")))
    };
    let lower = label.to_ascii_lowercase();
    let after = |name: &'static str| lower.match_indices(name).map(|(at, _)| &lower[at + 3..]);
    let mut after = after("utc").chain(after("gmt"));
    if let Some(rest) = after.find(|rest| !rest.starts_with(char::is_alphabetic)) {
        if let Some(rest) = rest.trim_start_matches([' ', '_']).strip_prefix("offset") {
            return Some(fixed(rest.trim_start_matches([' ', ':', '='])));
        }
        let rest = rest.trim_start();
        let has_offset = rest.starts_with(|c: char| c.is_ascii_digit() || "+-−".contains(c));
        return Some(if has_offset { fixed(rest) } else { Ok((TimeZone::UTC, "UTC".into())) });
    }
    let signs = label.match_indices(['+', '-']).map(|(at, _)| label.split_at(at));
    let mut signs = signs.filter(|(before, offset)| {
        before.ends_with([' ', '(', '[']) && offset.get(3..4) == Some(":")
    });
    if let Some(zone) = signs.find_map(|(_, offset)| fixed(offset).ok()) {
        return Some(Ok(zone));
    }
    let mut words = label.split(|c: char| !c.is_ascii_alphabetic());
    let is_abbreviation = |word: &str| ABBREVIATIONS.iter().any(|it| it.eq_ignore_ascii_case(word));
    words.any(is_abbreviation).then_some(Err(label))
}
