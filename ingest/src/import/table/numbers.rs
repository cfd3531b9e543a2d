//! Numbers in a table's cells: `2,5`, `1.234,5`, `1 234`, and which of `.` and `,` is the decimal
//! mark where a cell alone does not tell.

use super::cells::Separator;
use crate::decode::scalar::{self, Scalar};
use crate::import::Decimal;
use crate::width::to_half_width;

/// Marks that only ever group thousands.
const GROUPERS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// How a column writes its numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Notation {
    /// The column holds text, so only a number with no grouping and no comma counts as one.
    Plain,
    /// The user named the mark.
    Named(Decimal),
    /// The file showed the mark. A cell that makes sense only with the other mark is read with that.
    Shown(Decimal),
    /// Nothing has shown the mark, so `1,234` is refused. `1.234` is too, unless it `takes_points`.
    Open { takes_points: bool },
}

impl Default for Notation {
    fn default() -> Self {
        Self::Shown(Decimal::Point)
    }
}

impl Notation {
    /// Whether a number that JSON would allow means what it does there.
    #[inline]
    pub(super) fn takes_points(self) -> bool {
        use Decimal::Comma;
        !matches!(
            self,
            Self::Named(Comma) | Self::Shown(Comma) | Self::Open { takes_points: false }
        )
    }

    /// The number in a cell, if it is one. An error continues a sentence that names the cell.
    pub(super) fn read(self, cell: &str) -> Result<Option<Scalar<'static>>, String> {
        let cell = &*to_half_width(cell);
        let point = || read(cell, Decimal::Point);
        let comma = || read(cell, Decimal::Comma);
        Ok(match self {
            Self::Plain => point().filter(|_| !cell.contains(',') && !cell.contains(GROUPERS)),
            Self::Named(mark) => read(cell, mark),
            Self::Shown(Decimal::Point) => point().or_else(comma),
            Self::Shown(Decimal::Comma) => comma().or_else(point),
            Self::Open { takes_points } => match (point(), comma()) {
                (point @ Some(_), _) if takes_points && cell.contains('.') => point,
                (Some(point), Some(comma)) if point != comma => {
                    let [fraction, whole] = meanings(cell);
                    return Err(format!(
                        "may be {fraction} or {whole}, and nothing in the file settles which; \
                         give --decimal point or --decimal comma"
                    ));
                }
                (point, comma) => point.or(comma),
            },
        })
    }
}

/// `1.234` and `1234`, for a cell such as `1,234`.
pub(super) fn meanings(cell: &str) -> [String; 2] {
    [cell.replace(',', "."), cell.replace([',', '.'], "")]
}

/// The number in a cell, given its decimal mark. `007` is a code, and so is an integer too long
/// to keep its digits.
pub(super) fn read(cell: &str, decimal: Decimal) -> Option<Scalar<'static>> {
    let (mark, grouper) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = cell.strip_prefix(['-', '−', '+']).unwrap_or(cell);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == mark) {
        return None;
    }
    let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = match digits.split_once(mark) {
        Some((whole, "")) if whole.is_empty() || decimal == Decimal::Comma => return None,
        Some((whole, fraction)) => (whole, Some(fraction)),
        None if digits.len() > 1 && digits.starts_with('0') => return None,
        None => (digits, None),
    };
    let mut number = String::with_capacity(cell.len());
    number.extend(cell.starts_with(['-', '−']).then_some('-'));
    match whole.chars().find(|mark| !mark.is_ascii_digit()) {
        None => number.push_str(whole),
        Some(between) if between == grouper || GROUPERS.contains(&between) => {
            // Longer runs of groups are telephone numbers and network addresses.
            let most = match (between, fraction) {
                (' ', None) => 2,
                ('.', None) => 3,
                _ => usize::MAX,
            };
            for (index, group) in whole.split(between).enumerate() {
                let fits = match index {
                    0 => (1..=3).contains(&group.len()) && !group.starts_with('0'),
                    _ => group.len() == 3 && index < most,
                };
                number.push_str(Some(group).filter(|group| fits && is_digits(group))?);
            }
        }
        Some(_) => return None,
    }
    if fraction.is_none() && exponent.is_empty() {
        return scalar::whole_integer(number.as_bytes());
    }
    number.extend([".", Some(fraction.unwrap_or("")).filter(|it| is_digits(it))?, exponent]);
    number.parse().ok().map(Scalar::Double)
}

pub(super) fn is_number(cell: &str) -> bool {
    matches!(Notation::default().read(cell), Ok(Some(_)))
}

/// What a column's numbers have shown about their decimal mark.
#[derive(Clone, Debug, Default)]
pub(super) struct DecimalMarks {
    points: u64,
    commas: u64,
    /// The first cell that either mark fits, with different results.
    pub doubtful: Option<String>,
    /// The first two different whole numbers of three digits. One alone may be a sentinel.
    hundreds: [Option<i32>; 2],
}

impl DecimalMarks {
    /// Returns whether the cell is a number.
    #[inline]
    pub(super) fn add(&mut self, cell: &[u8]) -> bool {
        let has_three_decimals = || cell.iter().nth_back(3) == Some(&b'.');
        match scalar::whole_number(cell) {
            Some(Scalar::Int32(whole)) => self.add_whole(whole),
            Some(Scalar::Int64(_)) => {}
            // Another cell like `1.234` tells nothing new, but `0.123` and `1234.567` show a point.
            Some(_) if has_three_decimals() && self.doubtful.is_some() => {
                let digits = cell.strip_prefix(b"-").unwrap_or(cell);
                self.points += u64::from(digits[0] == b'0' || digits.len() > "123.456".len());
            }
            Some(_) if cell.contains(&b'.') && !has_three_decimals() => self.points += 1,
            _ if cell[0].is_ascii_alphabetic() => return false,
            _ => return self.add_unusual(cell),
        }
        true
    }

    fn add_unusual(&mut self, cell: &[u8]) -> bool {
        let Ok(cell) = str::from_utf8(cell) else { return false };
        let cell = &*to_half_width(cell.trim());
        match (read(cell, Decimal::Point), read(cell, Decimal::Comma)) {
            (None, None) => return false,
            (Some(_), None) => self.points += 1,
            (None, Some(_)) => self.commas += 1,
            (point, comma) if point != comma && self.doubtful.is_none() => {
                self.doubtful = Some(cell.into())
            }
            (Some(Scalar::Int32(whole)), _) => self.add_whole(whole),
            _ => {}
        }
        true
    }

    #[inline]
    fn add_whole(&mut self, whole: i32) {
        if (100..1000).contains(&whole) && self.hundreds[0] != Some(whole) {
            self.hundreds[usize::from(self.hundreds[0].is_some())].get_or_insert(whole);
        }
    }

    /// Whether any number has a point or a comma.
    pub(super) fn has_fractions(&self) -> bool {
        self.points + self.commas > 0 || self.doubtful.is_some()
    }

    /// A cell like `1,360` and a whole number like `948`, if the column looks grouped by the mark
    /// that only other columns show to be the decimal one.
    pub(super) fn seems_grouped(
        &self,
        notation: Notation,
        separator: Separator,
    ) -> Option<(&str, i32)> {
        let mark = match notation {
            _ if self.points + self.commas > 0 => return None,
            Notation::Shown(Decimal::Comma) => ',',
            Notation::Shown(Decimal::Point) if separator != Separator::COMMA => '.',
            _ => return None,
        };
        self.doubtful.as_deref().filter(|cell| cell.contains(mark)).zip(self.hundreds[1])
    }
}

/// Each column's notation: what it shows itself, or else what all the others agree on. A column
/// of text has no marks.
pub(super) fn notations(columns: &[Option<&DecimalMarks>], separator: Separator) -> Vec<Notation> {
    let has_points = columns.iter().flatten().any(|column| column.points > 0);
    let has_commas = columns.iter().flatten().any(|column| column.commas > 0);
    let notation = |column: &DecimalMarks| match (has_points, has_commas) {
        _ if column.commas > column.points => Notation::Shown(Decimal::Comma),
        _ if column.points > 0 => Notation::Shown(Decimal::Point),
        (true, false) => Notation::Shown(Decimal::Point),
        // Between commas, one column of `"1,2"` says little about the others.
        (false, true) if separator != Separator::COMMA => Notation::Shown(Decimal::Comma),
        // Semicolons are what a spreadsheet writes where the comma is the decimal mark.
        _ => Notation::Open { takes_points: separator != Separator::Mark(b';') && !has_commas },
    };
    columns.iter().map(|column| column.map_or(Notation::Plain, notation)).collect()
}
