//! The names of months in the languages of western Europe, for a `%b` in `--time-format`.

/// English, then German, French, Spanish, Italian, Portuguese, Dutch and Scandinavian where they
/// differ.
const MONTHS: [&str; 12] = [
    "january jänner janvier enero gennaio janeiro januari",
    "february février fevrier febrero febbraio fevereiro februari",
    "march märz maerz mrz mars marzo março maart mrt marts",
    "april avril abril aprile",
    "may mai mayo maggio maio mei maj",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août aout agosto augustus augusti",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre decembre diciembre dicembre dezembro desember",
];

/// `oct` for `Okt` or `octobre`: the one month that a word names or abbreviates.
pub(super) fn in_english(word: &str) -> Option<&'static str> {
    let word = Some(word.to_lowercase()).filter(|word| word.chars().count() >= 3)?;
    let mut months = MONTHS.iter().filter(|names| names.split(' ').any(|it| it.starts_with(&word)));
    let (Some(names), None) = (months.next(), months.next()) else { return None };
    Some(&names[..3])
}
