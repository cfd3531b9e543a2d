//! The time zone that a table states: `Date Time, GMT-04:00`, `Time (Europe/Brussels)`.

use jiff::tz::{Offset, TimeZone};

use crate::dates;

/// Abbreviations that have one usual meaning, with its minutes east of UTC.
const OFFSETS: [(&str, i32); 28] = [
    ("ACDT", 630),
    ("ACST", 570),
    ("AEDT", 660),
    ("AEST", 600),
    ("AKDT", -480),
    ("AKST", -540),
    ("AWST", 480),
    ("CDT", -300),
    ("CEST", 120),
    ("CET", 60),
    ("EDT", -240),
    ("EEST", 180),
    ("EET", 120),
    ("EST", -300),
    ("GMT", 0),
    ("HST", -600),
    ("JST", 540),
    ("KST", 540),
    ("MDT", -360),
    ("MESZ", 120),
    ("MEZ", 60),
    ("MSK", 180),
    ("MST", -420),
    ("NZDT", 780),
    ("NZST", 720),
    ("PDT", -420),
    ("PST", -480),
    ("UTC", 0),
];
/// Each of these stands for several zones.
const AMBIGUOUS: [&str; 4] = ["AST", "BST", "CST", "IST"];

/// The offset that an abbreviation such as `CEST` stands for.
pub(super) fn abbreviated(word: &str) -> Option<Offset> {
    let (_, minutes) = OFFSETS.iter().find(|(name, _)| name.eq_ignore_ascii_case(word))?;
    Offset::from_seconds(minutes * 60).ok()
}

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
    // A column that is named after its zone keeps to it all year. Elsewhere, `CET` is often
    // loosely used for its summer time too.
    if let Some(offset) = abbreviated(label) {
        return Some(Ok((TimeZone::fixed(offset), format!("{label}, which is UTC{offset}"))));
    }
    let mut words = label.split(|c: char| !c.is_ascii_alphabetic());
    let is_abbreviation = |word: &str| {
        abbreviated(word).is_some() || AMBIGUOUS.iter().any(|it| it.eq_ignore_ascii_case(word))
    };
    words.any(is_abbreviation).then_some(Err(label))
}
