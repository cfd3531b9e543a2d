//! Durations and sizes as people write them.

use jiff::{Span, SpanRelativeTo};

/// Reads `5m`, `30d` or `1h30m`, as milliseconds.
pub fn parse_duration(text: &str) -> Result<u64, String> {
    let span = text.trim().parse::<Span>();
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match duration.map(|duration| duration.as_millis()) {
        Ok(millis @ 1..) => Ok(millis as u64),
        _ => Err("this is not a duration; write it like 30s, 5m, 1h or 30d".into()),
    }
}

/// Reads `1mo`, `3 months` or `1y`. `None` for anything else.
pub fn parse_months(text: &str) -> Option<u32> {
    let span = text.trim().parse::<Span>().ok().filter(|span| span.years(0).months(0).is_zero())?;
    u32::try_from(12 * i32::from(span.get_years()) + span.get_months()).ok()
}

/// Writes milliseconds in the largest unit, up to days, that keeps them whole.
pub fn format_duration(millis: u64) -> String {
    let units = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1_000)];
    let whole = units.into_iter().find(|&(_, scale)| millis.is_multiple_of(scale));
    let (name, scale) = whole.unwrap_or(("ms", 1));
    format!("{}{name}", millis / scale)
}

/// Reads `64MiB`, `1.5GB`, `512m` or a count of bytes. `M` and `Mi` are short for `MiB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let units = parse_size::Config::new();
    let units = if text.trim().ends_with(['b', 'B']) { units } else { units.with_binary() };
    let bytes = units.parse_size(text).ok().filter(|&bytes| i64::try_from(bytes).is_ok());
    bytes.ok_or_else(|| "this is not a size; write it like 512MiB or 2GiB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_durations_and_writes_them_back() {
        let round_trip = |text| parse_duration(text).map(format_duration);
        for (text, plain) in [("5m", "5m"), ("1h30m", "90m"), ("2w", "14d"), ("250ms", "250ms")] {
            assert_eq!(round_trip(text).as_deref(), Ok(plain));
        }
        for text in ["", "5", "m", "0s", "-1h", "1.5d", "1mo", "5x", "99999999999999999999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn reads_binary_and_decimal_sizes() {
        for text in ["512MiB", "512m", "512Mi", "512 mib", "0.5GiB", "536870912"] {
            assert_eq!(parse_size(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(parse_size("1.5GB"), Ok(1_500_000_000));
        for text in ["", "MiB", "-1GiB", "1.2.3GiB", "4 parsecs", "99999999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
