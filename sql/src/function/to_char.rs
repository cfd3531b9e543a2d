//! `to_char` of a time.

use super::forms;
use crate::error::{Result, refuse};
use crate::value::{Zone, civil, write_offset};

forms! {
    "to_char" (TimestampTz(at), Text(ref pattern)) [clock] -> Text = format(at, Some(&clock.zone), pattern)?;
    "to_char" (Timestamp(at), Text(ref pattern)) -> Text = format(at, None, pattern)?;
}

/// PostgreSQL's patterns, each before any that it starts with, and what `strftime` calls them.
/// Those with no such name are computed below, or refused.
const PATTERNS: &[(&str, &str)] = &[
    ("YYYY", "%Y"),
    ("IYYY", "%G"),
    ("YYY", ""),
    ("YY", "%y"),
    ("MONTH", "%B"),
    ("MON", "%b"),
    ("MM", "%m"),
    ("MI", "%M"),
    ("MS", "%3f"),
    ("US", "%6f"),
    ("DAY", "%A"),
    ("DY", "%a"),
    ("DDD", "%j"),
    ("DD", "%d"),
    ("HH24", "%H"),
    ("HH12", "%I"),
    ("HH", "%I"),
    ("SSSS", ""),
    ("SS", "%S"),
    ("IDDD", ""),
    ("ID", "%u"),
    ("IW", "%V"),
    ("AM", "%p"),
    ("PM", "%p"),
    ("Q", "%q"),
    ("TZH", ""),
    ("TZM", ""),
    ("TZ", ""),
    ("OF", ""),
    ("D", ""),
];
const UNSUPPORTED: [&str; 15] =
    ["Y", "I", "W", "J", "CC", "RM", "FF", "FX", "TH", "TM", "AD", "BC", "A.", "P.", "B."];

fn format(instant: i64, zone: Option<&Zone>, mut pattern: &str) -> Result<String> {
    let offset = zone.map_or(Ok(0), |zone| zone.offset(instant))?;
    let time = civil(instant + offset)?;
    let (mut out, mut is_quoted, mut is_padded) = (String::new(), false, true);
    while let Some(character) = pattern.chars().next() {
        let starts =
            |name: &str| pattern.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name));
        let mut taken = character.len_utf8();
        if character == '"' {
            is_quoted = !is_quoted;
        } else if is_quoted {
            out.push(character);
        } else if starts("FM") {
            (is_padded, taken) = (false, 2);
        } else if let Some(&(name, directive)) = PATTERNS.iter().find(|it| starts(it.0)) {
            let mut text = match name {
                "D" => time.weekday().to_sunday_one_offset().to_string(),
                "TZ" => zone.map_or(Ok(String::new()), |zone| zone.abbreviation(instant))?,
                "OF" => {
                    let mut text = String::new();
                    write_offset(offset, &mut text);
                    text
                }
                _ if directive.is_empty() => return unsupported(name),
                _ => time.strftime(directive).to_string(),
            };
            if is_padded && matches!(name, "MONTH" | "DAY") {
                text = format!("{text:9}");
            } else if !is_padded && !matches!(name, "MS" | "US") {
                let zeros = text.len() - text.trim_start_matches('0').len();
                text.drain(..zeros.min(text.len().saturating_sub(1)));
            }
            let written = &pattern[..name.len()];
            out += &match written {
                _ if character.is_lowercase() => text.to_lowercase(),
                _ if written == name => text.to_uppercase(),
                _ => text,
            };
            (is_padded, taken) = (true, name.len());
        } else if let Some(name) = UNSUPPORTED.into_iter().find(|it| starts(it)) {
            return unsupported(name);
        } else {
            out.push(character);
        }
        pattern = &pattern[taken..];
    }
    Ok(out)
}

fn unsupported(name: &str) -> Result<String> {
    refuse!(
        FEATURE_NOT_SUPPORTED,
        "to_char's pattern {name} is not supported; put plain text in double quotes"
    )
}
