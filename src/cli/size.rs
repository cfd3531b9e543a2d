//! Sizes as people write them.

const UNITS: [(&str, u64); 9] = [
    ("B", 1),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
];

/// Reads `64MiB`, `1.5GB`, `512m` or a count of bytes. `M` and `Mi` are short for `MiB`.
pub fn parse(text: &str) -> Result<u64, String> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let scale = ["", "B", "iB"].iter().find_map(|rest| {
        let unit = format!("{}{rest}", unit.trim());
        let is_meant = |name: &str| rest.is_empty() || name == "B" || name.ends_with("iB");
        UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&unit) && is_meant(name))
    });
    match (number.parse::<f64>(), scale) {
        (Ok(number), Some(&(_, scale))) if number * (scale as f64) < i64::MAX as f64 => {
            Ok((number * scale as f64) as u64)
        }
        _ => Err("this is not a size; write it like 512MiB or 2GiB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn reads_binary_and_decimal_units() {
        for text in ["512MiB", "512m", "512Mi", "512 mib", "0.5GiB", "536870912"] {
            assert_eq!(parse(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(parse("1.5GB"), Ok(1_500_000_000));
        for text in ["", "MiB", "-1GiB", "1.2.3GiB", "4 parsecs", "99999999999TiB"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
