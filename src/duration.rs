//! Durations as people write them.

use std::time::Duration;

/// Largest first, in milliseconds.
const UNITS: [(&str, u64); 6] = [
    ("w", 604_800_000),
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1_000),
    ("ms", 1),
];

/// Reads `5m`, `30d` or `1h30m`, as milliseconds.
pub fn parse(text: &str) -> Result<u64, String> {
    let add_up = || {
        let (mut rest, mut total) = (text.trim(), None);
        while !rest.is_empty() {
            let (number, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
            let unit;
            (unit, rest) =
                tail.split_at(tail.find(|c: char| c.is_ascii_digit()).unwrap_or(tail.len()));
            let scale = UNITS.iter().find(|known| known.0 == unit.trim())?.1;
            total = Some(
                number.parse::<u64>().ok()?.checked_mul(scale)?.checked_add(total.unwrap_or(0))?,
            );
        }
        total.filter(|&total| total > 0 && Duration::from_millis(total).as_secs() < 1 << 40)
    };
    add_up().ok_or_else(|| "this is not a duration; write it like 30s, 5m, 1h or 30d".into())
}

/// In the largest unit, up to days, that keeps it whole.
pub fn format(millis: u64) -> String {
    let whole = UNITS[1..].iter().find(|unit| millis.is_multiple_of(unit.1));
    whole.map_or_else(String::new, |(name, scale)| format!("{}{name}", millis / scale))
}

#[cfg(test)]
mod tests {
    use super::{format, parse};

    #[test]
    fn reads_units_and_writes_them_back() {
        let round_trip = |text| parse(text).map(format);
        for (text, plain) in [("5m", "5m"), ("1h30m", "90m"), ("2w", "14d"), ("250ms", "250ms")] {
            assert_eq!(round_trip(text).as_deref(), Ok(plain));
        }
        for text in ["", "5", "m", "0s", "-1h", "1.5h", "5x", "99999999999999999999d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
