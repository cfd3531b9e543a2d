//! One value as text. Stored strings come from anyone who can reach a topic, so they must not
//! be able to drive a terminal or a spreadsheet.

use bson::Bson;

pub fn is_number(value: &Bson) -> bool {
    matches!(value, Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_))
}

pub fn text(value: &Bson, canonical: bool) -> String {
    match value {
        Bson::String(text) => text.clone(),
        _ if canonical => value.clone().into_canonical_extjson().to_string(),
        Bson::ObjectId(id) => id.to_hex(),
        Bson::Decimal128(number) => number.to_string(),
        Bson::Double(number) if number.is_nan() => "NaN".into(),
        Bson::Double(f64::INFINITY) => "Infinity".into(),
        Bson::Double(f64::NEG_INFINITY) => "-Infinity".into(),
        Bson::DateTime(time) if let Ok(text) = time.try_to_rfc3339_string() => text,
        _ => value.clone().into_relaxed_extjson().to_string(),
    }
}

pub fn csv(value: &Bson, canonical: bool) -> String {
    match value {
        Bson::String(text) => inert(text),
        Bson::Null => String::new(),
        _ => text(value, canonical),
    }
}

/// Quotes text that a spreadsheet would run as a formula.
pub fn inert(text: &str) -> String {
    // East Asian editions take the full-width signs too.
    let signs = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(signs);
    if is_formula { format!("'{text}") } else { text.to_owned() }
}

/// Escapes control characters, and those that reverse the direction of text.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}
