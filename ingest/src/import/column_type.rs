//! A column's type, from all of its cells.
//!
//! One cell cannot tell it. `317205E3` is a serial number among `31AF09C2` and `4B00D1EE`. And
//! `unavailable` among temperatures must not be stored as one: text sorts above every number, so
//! it would be their `$max`.

use bson::{Bson, Document, bson};
use foldhash::HashMap;

use super::numbers::{self, Marks};
use crate::decode::scalar::{self, Scalar};
use crate::names;

/// Beyond this many series, the rest are not told apart, which bounds memory.
const MAX_SERIES: usize = 4096;
/// This many of a collection's devices show the type of its ids.
const STORED_IDS: i32 = 10_000;

/// What loggers and spreadsheets write where they have no number, in lower case.
const PLACEHOLDERS: [&str; 17] = [
    "unavailable",
    "unknown",
    "undefined",
    "none",
    "nil",
    "missing",
    "no data",
    "nodata",
    "n.a.",
    "m",
    "mm",
    "err",
    "error",
    "invalid",
    "offline",
    "\\n",
    "<na>",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ColumnType {
    /// Nothing is known, so each cell has the type that it looks like.
    Any,
    /// Every cell is text, whatever it looks like.
    Text,
    /// A placeholder is missing, and other text goes into a field of its own.
    Numbers,
    /// Numbers for some series and text or booleans for others, as in a `value` column beside
    /// `metric`. A placeholder is missing.
    Mixed,
}

impl ColumnType {
    /// Finds a collection's values of a device field, for [`Self::of_stored_ids`].
    pub(super) fn stored_ids_pipeline(field: &str) -> Vec<Bson> {
        vec![bson!({ "$group": { "_id": format!("${field}") } }), bson!({ "$limit": STORED_IDS })]
    }

    /// The type in which an id such as `7` is the collection's device of that name.
    pub(super) fn of_stored_ids(rows: &[Document]) -> Option<Self> {
        let (mut numbers, mut texts, mut digit_texts) = (0, 0, 0);
        for id in rows.iter().filter_map(|row| row.get("_id")) {
            match id {
                Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_) => {
                    numbers += 1;
                }
                Bson::String(text) => {
                    texts += 1;
                    digit_texts += usize::from(is_integer(text.as_bytes()));
                }
                _ => {}
            }
        }
        match (numbers, texts) {
            (0, 0) => None,
            (_, 0) => Some(Self::Numbers),
            _ if numbers > digit_texts => Some(Self::Any),
            _ => Some(Self::Text),
        }
    }
}

/// `7` or `-7`, but not `007`.
pub(super) fn is_integer(cell: &[u8]) -> bool {
    matches!(scalar::number(cell), Some((Scalar::Int32(_) | Scalar::Int64(_), end)) if end == cell.len())
}

/// `unavailable`, `---`, `?` or `#DIV/0!`.
pub(super) fn is_placeholder(cell: &[u8]) -> bool {
    let cell = cell.trim_ascii();
    PLACEHOLDERS.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()))
        || cell.iter().all(|byte| b"-?*.#/".contains(byte))
        || matches!(cell, [b'#', .., b'!' | b'?'])
        || ["–", "—"].iter().any(|dash| cell == dash.as_bytes())
}

pub(super) fn boolean(cell: &[u8]) -> Option<bool> {
    match cell {
        b"true" | b"True" | b"TRUE" => Some(true),
        b"false" | b"False" | b"FALSE" => Some(false),
        _ => None,
    }
}

pub(super) fn is_infinity(cell: &[u8]) -> bool {
    matches!(cell.strip_prefix(b"-").unwrap_or(cell), b"inf" | b"Inf" | b"INF" | b"Infinity")
}

/// `007`, `4B00D1EE` or `SN-1234`.
fn is_code(cell: &[u8]) -> bool {
    (cell.len() >= 4 || cell[0] == b'0')
        && cell.iter().any(u8::is_ascii_digit)
        && cell.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

/// Hexadecimal digits whose only letter is an `E`. No program writes a float as `317205E3`.
#[inline]
fn is_hex_like_float(cell: &[u8]) -> bool {
    let is_e = |byte: &u8| matches!(byte, b'e' | b'E');
    cell.len() >= 6
        && cell.iter().all(|byte| byte.is_ascii_digit() || is_e(byte))
        && cell.iter().any(is_e)
}

/// A count for each series, by its hash. A series is a device, and in a narrow table its metric.
#[derive(Clone, Debug, Default)]
pub(super) struct SeriesCounts(HashMap<u64, u64>);

impl SeriesCounts {
    pub(super) fn add(&mut self, series: u64) {
        if let Some(count) = self.0.get_mut(&series) {
            *count += 1;
        } else if self.0.len() < MAX_SERIES {
            self.0.insert(series, 1);
        }
    }
}

/// What a column's cells have been so far.
#[derive(Clone, Debug, Default)]
pub(super) struct ColumnStats {
    pub marks: Marks,
    numbers: u64,
    booleans: u64,
    /// Cells that are none of these, nor placeholders.
    words: u64,
    /// How many of the words look like codes, are digits after a zero, and have any digit.
    codes: u64,
    padded: u64,
    words_with_digits: u64,
    words_by_series: SeriesCounts,
    /// The shortest and the longest of the numbers and codes.
    widths: Option<(usize, usize)>,
    pub first_word: Option<String>,
    has_other_words: bool,
    has_zero_fractions: bool,
    pub first_placeholder: Option<String>,
}

impl ColumnStats {
    /// `cell` is not empty.
    #[inline]
    pub(super) fn add(&mut self, cell: &[u8], series: u64) {
        if !is_hex_like_float(cell) && self.marks.add(cell) || is_infinity(cell) {
            self.numbers += 1;
            self.add_width(cell);
        } else if boolean(cell).is_some() {
            self.booleans += 1;
        } else if is_placeholder(cell) {
            self.first_placeholder.get_or_insert_with(|| String::from_utf8_lossy(cell).into());
        } else {
            self.add_word(cell, series);
        }
    }

    /// For a device's column, which is text unless it has only integers.
    pub(super) fn add_id(&mut self, cell: &[u8]) {
        self.numbers += u64::from(scalar::number(cell).is_some_and(|it| it.1 == cell.len()));
        // Data frames write `7.0` in a column of integers that has gaps.
        let whole = cell.strip_suffix(b".0");
        self.has_zero_fractions |= whole.is_some();
        self.words += u64::from(!is_integer(whole.unwrap_or(cell)));
    }

    fn add_word(&mut self, cell: &[u8], series: u64) {
        self.words += 1;
        self.words_with_digits += u64::from(cell.iter().any(u8::is_ascii_digit));
        self.words_by_series.add(series);
        if is_code(cell) {
            self.codes += 1;
            self.padded += u64::from(cell.iter().all(u8::is_ascii_digit));
            self.add_width(cell);
        }
        let first = self.first_word.get_or_insert_with(|| String::from_utf8_lossy(cell).into());
        self.has_other_words |= first.as_bytes() != cell;
    }

    #[inline]
    fn add_width(&mut self, cell: &[u8]) {
        let (shortest, longest) = self.widths.unwrap_or((cell.len(), cell.len()));
        self.widths = Some((shortest.min(cell.len()), longest.max(cell.len())));
    }

    pub(super) fn id_type(&self) -> ColumnType {
        match (self.words, self.has_zero_fractions) {
            (1.., _) => ColumnType::Text,
            (0, true) => ColumnType::Numbers,
            (0, false) => ColumnType::Any,
        }
    }

    /// `rows` has the number of rows in each series.
    pub(super) fn column_type(&self, name: &str, rows: &SeriesCounts) -> ColumnType {
        let is_textual = |(series, words): &(&u64, &u64)| {
            rows.0.get(series).is_some_and(|&rows| 2 * **words > rows)
        };
        let textual_series = self.words_by_series.0.iter().filter(is_textual).count();
        let has_fractions = self.marks.has_fractions();
        let are_codes = !has_fractions && self.are_codes();
        if are_codes || self.words > 0 && names::is_code_name(name) {
            ColumnType::Text
        } else if self.numbers == 0 {
            match (self.booleans, self.words) {
                (0, _) => ColumnType::Any,
                (booleans, words) if booleans >= words => ColumnType::Mixed,
                _ => ColumnType::Text,
            }
        } else if self.booleans > self.words || (1..rows.0.len()).contains(&textual_series) {
            ColumnType::Mixed
        } else if self.words <= self.numbers || !self.has_other_words && self.words_with_digits == 0
        {
            ColumnType::Numbers
        } else if has_fractions && 2 * self.words_with_digits < self.words {
            ColumnType::Mixed
        } else {
            ColumnType::Text
        }
    }

    pub(super) fn has_numbers(&self) -> bool {
        self.numbers > 0
    }

    /// Whether its whole numbers are codes like its other cells, rather than counts among which
    /// an error such as `E101` stands.
    fn are_codes(&self) -> bool {
        let width = self.widths.filter(|(shortest, longest)| shortest == longest).map(|it| it.0);
        let is_padded = self.padded > 0 && (width.is_some() || 4 * self.padded >= self.numbers);
        let are_most = self.codes == self.words && self.codes > self.numbers;
        is_padded || are_most || self.codes > 0 && width.is_some_and(|width| width >= 6)
    }

    /// Whether the column has text and no number.
    pub(super) fn is_all_text(&self) -> bool {
        self.numbers == 0 && self.words > 0
    }

    /// Its first word, if that is a number with a unit: `2.5 kWh`.
    pub(super) fn quantity(&self) -> Option<&str> {
        self.first_word.as_deref().filter(|word| {
            let number = word.trim_end_matches(|mark: char| !mark.is_ascii_digit());
            numbers::is_number(number) && word[number.len()..].starts_with([' ', '%', '°'])
        })
    }
}
