//! A column's type, from all of its cells.
//!
//! One cell cannot tell it. `317205E3` is a serial number among `31AF09C2` and `4B00D1EE`. And
//! `unavailable` among temperatures must not be stored as one: text sorts above every number, so
//! it would be their `$max`.
//!
//! A file cannot always tell it either, since the next may have the same rows and a few others. So
//! in an existing collection the stored values decide first, and a row is the same reading in both.

use std::hash::BuildHasher;

use bson::{Bson, Document, bson};
use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::numbers::{self, DecimalMarks};
use crate::decode::scalar;
use crate::names;

/// Beyond this many series, the rest are not told apart, which bounds memory.
const MAX_SERIES: usize = 4096;
/// This many of a collection's devices show the type of its ids.
const STORED_IDS: i32 = 10_000;

/// This many of a collection's latest readings show the types of its values.
const STORED_READINGS: i32 = 2000;

/// What loggers and spreadsheets write where they have no number, in lower case.
const PLACEHOLDERS: [&str; 10] = [
    "unavailable",
    "unknown",
    "undefined",
    "missing",
    "no data",
    "nodata",
    "n.a.",
    "err",
    "\\n",
    "<na>",
];
/// These are placeholders only in this case: `m` and `mm` are units.
const EXACT_PLACEHOLDERS: [&str; 3] = ["M", "MM", "None"];
/// These stand in for numbers too, so they do not make a column text. But they may be a device's
/// state, so they are never dropped.
const FAULTS: [&str; 5] = ["error", "invalid", "offline", "none", "nil"];
/// The last words of faults such as `Sensor fault`.
const FAULT_ENDINGS: [&str; 4] = ["fault", "error", "failure", "failed"];
/// With more different words than this, a column that is mostly words is text.
const MAX_MARKERS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ColumnType {
    /// Nothing is known, so each cell has the type that it looks like.
    #[default]
    Any,
    /// Every cell is text, whatever it looks like.
    Text,
    /// A placeholder is missing, and other text goes into a field of its own.
    Numbers,
    /// Numbers for some series and text or booleans for others, as in a `value` column beside
    /// `metric`. Text follows its [`SeriesType`].
    Mixed,
}

/// What becomes of text in one series of a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SeriesType {
    /// As in [`ColumnType::Numbers`].
    Numbers,
    /// It stays in its field.
    Text,
    /// The series has shown no value, so even a placeholder goes into the field for text.
    Unknown,
}

/// How a column's cells are read.
#[derive(Clone, Debug, Default)]
pub(super) struct ColumnRule {
    pub column_type: ColumnType,
    /// Whether `005` is a number.
    pub reads_padded: bool,
    /// For a mixed column, by [`series_hash`].
    series: HashMap<u64, SeriesType>,
}

impl ColumnRule {
    pub(super) fn of(column_type: ColumnType) -> Self {
        Self { column_type, ..Self::default() }
    }

    pub(super) fn series_type(&self, series: u64) -> SeriesType {
        match self.column_type {
            ColumnType::Numbers => SeriesType::Numbers,
            _ => self.series.get(&series).copied().unwrap_or(SeriesType::Text),
        }
    }
}

/// Adds the next of the cells that name a series to its hash, which starts at 0.
#[inline]
pub(super) fn series_hash(hash: u64, cell: Option<&[u8]>) -> u64 {
    FixedState::with_seed(hash).hash_one(cell)
}

impl ColumnType {
    /// Finds a collection's values of a device field, for [`Self::of_stored_ids`].
    pub(crate) fn stored_ids_pipeline(field: &str) -> Vec<Bson> {
        vec![bson!({ "$group": { "_id": format!("${field}") } }), bson!({ "$limit": STORED_IDS })]
    }

    /// The type in which an id such as `7` is the collection's device of that name.
    pub(crate) fn of_stored_ids(rows: &[Document]) -> Option<Self> {
        let ids = || rows.iter().filter_map(|row| row.get("_id"));
        let numbers = ids().filter(|id| is_number(id)).count();
        let texts = || ids().filter_map(Bson::as_str);
        let digit_texts = texts().filter_map(|id| scalar::whole_integer(id.as_bytes())).count();
        match (numbers, texts().count()) {
            (0, 0) => None,
            (_, 0) => Some(Self::Numbers),
            _ if numbers > digit_texts => Some(Self::Any),
            _ => Some(Self::Text),
        }
    }
}

fn is_number(value: &Bson) -> bool {
    matches!(value, Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_))
}

/// `unavailable`, `---`, `?` or `#DIV/0!`.
pub(super) fn is_placeholder(cell: &[u8]) -> bool {
    let cell = cell.trim_ascii();
    PLACEHOLDERS.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()))
        || EXACT_PLACEHOLDERS.iter().any(|word| cell == word.as_bytes())
        || cell.iter().all(|byte| b"-?*.#/".contains(byte))
        || matches!(cell, [b'#', .., b'!' | b'?'])
        || ["–", "—"].iter().any(|dash| cell == dash.as_bytes())
}

/// `offline`, `Sensor fault`, or a value beyond a limit of detection: `<0.1`.
fn is_fault(cell: &[u8]) -> bool {
    let cell = cell.trim_ascii();
    let last_word = cell.rsplit(|byte| *byte == b' ').next().unwrap_or(cell);
    let signs = ["<=", ">=", "<", ">", "≤", "≥"];
    let limit = signs.iter().find_map(|sign| cell.strip_prefix(sign.as_bytes()));
    FAULTS.iter().any(|word| cell.eq_ignore_ascii_case(word.as_bytes()))
        || FAULT_ENDINGS.iter().any(|word| last_word.eq_ignore_ascii_case(word.as_bytes()))
        || limit.is_some_and(|it| str::from_utf8(it.trim_ascii()).is_ok_and(numbers::is_number))
}

/// `E101` or `E-04`.
fn is_error_code(cell: &[u8]) -> bool {
    let ([b'E', b'-', digits @ ..] | [b'E', digits @ ..]) = cell else { return false };
    (1..=3).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit)
}

/// `1.2.1`, but not two numbers that ran together: `20.520.6`.
fn is_version(cell: &[u8]) -> bool {
    let parts = || cell.split(|byte| *byte == b'.');
    parts().all(|part| !part.is_empty() && part.iter().all(u8::is_ascii_digit))
        && parts().count() >= 3
        && parts().take(2).all(|part| part.len() <= 2)
}

/// The value of digits after a zero: `005`, `-05`.
pub(super) fn padded_integer(cell: &[u8]) -> Option<i64> {
    let (&[b'0', _, ..] | &[b'-' | b'+', b'0', _, ..]) = cell else { return None };
    str::from_utf8(cell).ok()?.parse().ok()
}

/// Whether text would be a number, but for its column, its zeros or its length.
fn looks_numeric(text: &str) -> bool {
    numbers::is_number(text) || text.contains(char::is_numeric) && text.parse::<f64>().is_ok()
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
pub(super) fn is_hex_like_float(cell: &[u8]) -> bool {
    let is_e = |byte: &u8| matches!(byte, b'e' | b'E');
    cell.len() >= 6
        && cell.iter().all(|byte| byte.is_ascii_digit() || is_e(byte))
        && cell.iter().any(is_e)
}

/// The series of a table, numbered in the order that they come.
#[derive(Debug, Default)]
pub(super) struct SeriesIndex(HashMap<u64, usize>);

impl SeriesIndex {
    /// `None` for a series beyond the limit.
    pub(super) fn add(&mut self, hash: u64) -> Option<usize> {
        match self.0.len() {
            next @ ..MAX_SERIES => Some(*self.0.entry(hash).or_insert(next)),
            _ => self.0.get(&hash).copied(),
        }
    }
}

/// How many of a series' cells in one column are of each kind.
#[derive(Clone, Copy, Debug, Default)]
struct SeriesStats {
    /// Numbers and booleans.
    numbers: u32,
    padded: u32,
    words: u32,
    faults: u32,
    placeholders: u32,
    /// The low bits of the first padded integer.
    first_padded: Option<u16>,
}

impl SeriesStats {
    fn series_type(&self, reads_padded: bool, is_narrow: bool) -> SeriesType {
        let [mut numbers, padded, mut words, faults, placeholders] =
            [self.numbers, self.padded, self.words, self.faults, self.placeholders].map(u64::from);
        *(if reads_padded { &mut numbers } else { &mut words }) += padded;
        match numbers {
            0 if words > 0 || is_narrow && faults > 0 => SeriesType::Text,
            0 => SeriesType::Unknown,
            _ if words > numbers + faults + placeholders => SeriesType::Text,
            _ => SeriesType::Numbers,
        }
    }
}

fn count(counter: &mut u32) {
    *counter = counter.saturating_add(1);
}

/// What a collection's latest readings hold in a column's field.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoredValues {
    /// Numbers and booleans.
    numbers: u64,
    /// Texts other than placeholders and faults, and how many of those look like numbers.
    words: u64,
    numeric_words: u64,
    /// Whether `005` is text in the field, or in the one for its text.
    has_padded_text: bool,
    /// By [`series_hash`]. Placeholders count only where they are in the field for text.
    series: HashMap<u64, SeriesStats>,
}

impl StoredValues {
    pub(crate) fn pipeline(time_field: &str) -> Vec<Bson> {
        vec![bson!({ "$sort": { time_field: -1 } }), bson!({ "$limit": STORED_READINGS })]
    }

    /// Takes a reading's value in the column's field, and in the one for its text.
    pub(super) fn add(&mut self, value: Option<&Bson>, stray: Option<&Bson>, series: u64) {
        let Some(either) = value.or(stray) else { return };
        let series = self.series.entry(series).or_default();
        let cell = either.as_str().unwrap_or_default().as_bytes();
        self.has_padded_text |= padded_integer(cell).is_some();
        match value {
            None if is_placeholder(cell) => count(&mut series.placeholders),
            Some(Bson::String(_)) if is_placeholder(cell) => {}
            Some(Bson::String(_)) if is_fault(cell) => count(&mut series.faults),
            Some(Bson::String(text)) => {
                count(&mut series.words);
                self.words += 1;
                self.numeric_words += u64::from(looks_numeric(text) || boolean(cell).is_some());
            }
            Some(value) if is_number(value) || value.as_bool().is_some() => {
                count(&mut series.numbers);
                self.numbers += 1;
            }
            _ => {}
        }
    }

    /// The type that gives a series' stored readings again. `own` is its type in the file.
    fn series_type(&self, hash: u64, own: SeriesType, is_narrow: bool) -> SeriesType {
        let Some(stored) = self.series.get(&hash) else { return own };
        match stored.series_type(false, is_narrow) {
            _ if stored.words > 0 => SeriesType::Text,
            SeriesType::Unknown if own == SeriesType::Text || stored.placeholders == 0 => own,
            SeriesType::Numbers if stored.placeholders > 0 => SeriesType::Unknown,
            stored => stored,
        }
    }
}

/// What a column's cells have been so far.
#[derive(Clone, Debug, Default)]
pub(super) struct ColumnStats {
    pub marks: DecimalMarks,
    numbers: u64,
    booleans: u64,
    /// Integers after a zero, which the other cells show to be numbers or codes.
    padded: u64,
    longest_padded: usize,
    /// Whether they change within a series, as a measurement does.
    do_padded_vary: bool,
    /// Cells that are none of these, nor placeholders or faults.
    words: u64,
    /// How many of the words look like codes, and have any digit.
    codes: u64,
    words_with_digits: u64,
    /// How many of the words are like `E101`, and like `1.2.1`.
    error_codes: u64,
    versions: u64,
    /// The different words, up to one more than [`MAX_MARKERS`].
    distinct_words: Vec<Vec<u8>>,
    /// By the series' number.
    series: Vec<SeriesStats>,
    /// The shortest and the longest of the numbers and codes.
    widths: Option<(usize, usize)>,
    has_zero_fractions: bool,
    pub examples: Examples,
    pub stored: StoredValues,
}

/// The first cell of each kind.
#[derive(Clone, Debug, Default)]
pub(super) struct Examples {
    pub number: Option<String>,
    pub padded: Option<String>,
    pub word: Option<String>,
    /// A word such as `317205E3`, or an integer that is too long for a number.
    pub numeric_word: Option<String>,
    pub fault: Option<String>,
    pub placeholder: Option<String>,
}

#[inline]
fn keep_first(example: &mut Option<String>, cell: &[u8]) {
    example.get_or_insert_with(|| String::from_utf8_lossy(cell).into());
}

impl ColumnStats {
    /// `cell` is not empty. `series` is its number in the [`SeriesIndex`].
    #[inline]
    pub(super) fn add(&mut self, cell: &[u8], series: Option<usize>) {
        // The series beyond the limit share a last place, which no index has.
        let series = series.unwrap_or(MAX_SERIES);
        if series >= self.series.len() {
            self.series.resize(series + 1, SeriesStats::default());
        }
        let in_series = &mut self.series[series];
        if !is_hex_like_float(cell) && self.marks.add(cell) || is_infinity(cell) {
            count(&mut in_series.numbers);
            self.numbers += 1;
            self.add_width(cell);
            keep_first(&mut self.examples.number, cell);
        } else if boolean(cell).is_some() {
            count(&mut in_series.numbers);
            self.booleans += 1;
        } else if let Some(integer) = padded_integer(cell) {
            count(&mut in_series.padded);
            let is_other = *in_series.first_padded.get_or_insert(integer as u16) != integer as u16;
            self.do_padded_vary |= is_other && series < MAX_SERIES;
            self.padded += 1;
            self.longest_padded = self.longest_padded.max(cell.len());
            self.add_width(cell);
            keep_first(&mut self.examples.padded, cell);
        } else if is_placeholder(cell) {
            count(&mut in_series.placeholders);
            keep_first(&mut self.examples.placeholder, cell);
        } else if is_fault(cell) {
            count(&mut in_series.faults);
            keep_first(&mut self.examples.fault, cell);
        } else {
            count(if is_error_code(cell) { &mut in_series.faults } else { &mut in_series.words });
            self.add_word(cell);
        }
    }

    /// For a device's column, which is text unless it has only integers.
    pub(super) fn add_id(&mut self, cell: &[u8]) {
        self.numbers += u64::from(scalar::whole_number(cell).is_some());
        // Data frames write `7.0` in a column of integers that has gaps.
        let whole = cell.strip_suffix(b".0");
        self.has_zero_fractions |= whole.is_some();
        self.words += u64::from(scalar::whole_integer(whole.unwrap_or(cell)).is_none());
    }

    fn add_word(&mut self, cell: &[u8]) {
        self.words += 1;
        self.words_with_digits += u64::from(cell.iter().any(u8::is_ascii_digit));
        if is_code(cell) {
            self.codes += 1;
            self.add_width(cell);
            if self.examples.numeric_word.is_none() && str::from_utf8(cell).is_ok_and(looks_numeric)
            {
                keep_first(&mut self.examples.numeric_word, cell);
            }
        }
        self.error_codes += u64::from(is_error_code(cell));
        self.versions += u64::from(is_version(cell));
        let distinct = &mut self.distinct_words;
        if distinct.len() <= MAX_MARKERS && distinct.iter().all(|word| word != cell) {
            distinct.push(cell.into());
        }
        keep_first(&mut self.examples.word, cell);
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

    /// Decides the column's type from its cells and the stored values. `has_metric` is whether
    /// another column says what each row measures.
    pub(super) fn rule(&self, name: &str, index: &SeriesIndex, has_metric: bool) -> ColumnRule {
        let is_value = names::is_among(name, &[names::VALUE_NAMES]);
        let is_narrow = has_metric && is_value;
        let reads_padded = self.are_padded_numbers(name);
        let in_file = |at: usize| {
            self.series.get(at).copied().unwrap_or_default().series_type(reads_padded, is_narrow)
        };
        let is_apart = |&&at: &&usize| match in_file(at) {
            SeriesType::Unknown => {
                is_narrow && self.series.get(at).is_some_and(|it| it.placeholders > 0)
            }
            other => other == SeriesType::Text,
        };
        let are_series_mixed =
            (1..index.0.len()).contains(&index.0.values().filter(is_apart).count());
        let own = self.type_in_file(name, reads_padded, are_series_mixed);
        let stored = &self.stored;
        let column_type = match own {
            _ if stored.numbers == 0 && stored.numeric_words > 0 && !is_narrow => ColumnType::Text,
            ColumnType::Text | ColumnType::Any if stored.numbers == 0 => own,
            ColumnType::Text if stored.words > 0 && self.are_codes(reads_padded) => own,
            _ if stored.words > 0 => ColumnType::Mixed,
            _ if stored.numbers == 0 => own,
            _ if is_narrow || is_value && self.words > 0 && own != ColumnType::Numbers => {
                ColumnType::Mixed
            }
            _ => ColumnType::Numbers,
        };
        let series = index.0.iter().filter(|_| column_type == ColumnType::Mixed);
        let series =
            series.map(|(&hash, &at)| (hash, stored.series_type(hash, in_file(at), is_narrow)));
        ColumnRule { column_type, reads_padded, series: series.collect() }
    }

    /// Whether `005` is a wind's direction, rather than a code.
    fn are_padded_numbers(&self, name: &str) -> bool {
        let is_measured = self.stored.numbers > 0 || self.do_padded_vary && self.codes == 0;
        self.padded > 0
            && !self.stored.has_padded_text
            && !names::is_label_name(name)
            && (names::is_quantity_name(name) || is_measured && self.longest_padded <= 3)
    }

    /// How many cells are numbers, and how many padded integers are not.
    fn numbers_and_padded(&self, reads_padded: bool) -> (u64, u64) {
        if reads_padded { (self.numbers + self.padded, 0) } else { (self.numbers, self.padded) }
    }

    /// The column's type from its cells alone.
    fn type_in_file(&self, name: &str, reads_padded: bool, are_series_mixed: bool) -> ColumnType {
        let (numbers, padded) = self.numbers_and_padded(reads_padded);
        let (words, words_with_digits) = (self.words + padded, self.words_with_digits + padded);
        if self.are_codes(reads_padded)
            || self.are_versions(name)
            || words > 0 && names::is_code_name(name)
        {
            ColumnType::Text
        } else if numbers == 0 {
            match (self.booleans, words) {
                (0, _) => ColumnType::Any,
                (booleans, words) if booleans >= words => ColumnType::Mixed,
                _ => ColumnType::Text,
            }
        } else if self.booleans > words || are_series_mixed {
            ColumnType::Mixed
        } else if words <= numbers
            || self.distinct_words.len() <= 1 && words_with_digits == 0
            || padded == 0 && self.are_markers(name, numbers)
        {
            ColumnType::Numbers
        } else if self.marks.has_fractions() && 2 * words_with_digits < words {
            ColumnType::Mixed
        } else {
            ColumnType::Text
        }
    }

    /// Whether its words are a few markers that repeat in place of numbers, as while a sensor is
    /// broken. With under one number for twenty words, they are more likely states.
    fn are_markers(&self, name: &str, numbers: u64) -> bool {
        self.distinct_words.len() as u64 <= numbers.min(MAX_MARKERS as u64)
            && 20 * numbers >= self.words
            && !names::is_label_name(name)
    }

    /// Whether its `1.10` is a version, going by its name or by other cells such as `1.2.1`.
    fn are_versions(&self, name: &str) -> bool {
        let has_commas = self.examples.number.as_ref().is_some_and(|it| it.contains(','));
        let are_common = self.versions > 0 && 10 * self.versions >= self.numbers && !has_commas;
        names::is_version_name(name) && (self.marks.has_fractions() || self.versions > 0)
            || are_common && !names::is_quantity_name(name)
    }

    pub(super) fn has_numbers(&self) -> bool {
        self.numbers > 0
    }

    /// Whether its whole numbers are codes like its other cells, rather than counts among which
    /// an error such as `E101` stands.
    fn are_codes(&self, reads_padded: bool) -> bool {
        let (numbers, padded) = self.numbers_and_padded(reads_padded);
        let codes = self.codes + padded;
        let width = self.widths.filter(|(shortest, longest)| shortest == longest).map(|it| it.0);
        let is_padded = padded > 0 && (width.is_some() || 4 * padded >= numbers);
        let are_errors = self.words > 0 && self.error_codes == self.words;
        let are_most = self.codes == self.words && codes > numbers && !are_errors;
        !self.marks.has_fractions()
            && (is_padded || are_most || codes > 0 && width.is_some_and(|width| width >= 6))
    }

    /// Whether the column has text and no number.
    pub(super) fn is_all_text(&self) -> bool {
        self.numbers == 0 && self.words > 0
    }

    /// Its first word, if that is a number with a unit: `2.5 kWh`.
    pub(super) fn quantity(&self) -> Option<&str> {
        self.examples.word.as_deref().filter(|word| {
            let number = word.trim_end_matches(|mark: char| !mark.is_ascii_digit());
            numbers::is_number(number) && word[number.len()..].starts_with([' ', '%', '°'])
        })
    }
}
