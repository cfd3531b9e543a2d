//! One field's values.

use bson::{Bson, DateTime};

use super::{Dictionary, Field, Kind, Presence};
use crate::value;

/// The double that a cell of [`Kind::Double`] holds.
#[inline(always)]
pub fn cell_to_f64(cell: i64) -> f64 {
    f64::from_bits(cell as u64)
}

#[derive(Clone, Debug, Default)]
pub struct Column {
    pub field: Field,
    /// One for each row in `rows`, so a column as long as its batch is indexed by row.
    pub cells: Vec<i64>,
    pub rows: Presence,
    /// Has no entry twice, so equal cells mean equal values and the reverse.
    pub dictionary: Dictionary,
}

impl Column {
    pub fn new(field: Field) -> Self {
        Self { field, ..Self::default() }
    }

    #[inline(always)]
    pub fn push(&mut self, row: u32, cell: i64) {
        self.rows.push(row);
        self.cells.push(cell);
    }

    #[inline]
    pub fn cell(&self, row: usize) -> Option<i64> {
        self.rows.position(row as u32).map(|at| self.cells[at])
    }

    pub fn value(&self, row: usize) -> Option<Bson> {
        self.field.kind.value(self.cell(row)?, &self.dictionary)
    }

    /// Whether some of a batch's `rows` lack a cell in it.
    pub fn is_partial(&self, rows: usize) -> bool {
        self.field.kind.has_cells() && self.cells.len() < rows
    }

    /// Whether it holds any of its readings' values, and so has summaries.
    pub fn is_summarised(&self) -> bool {
        !self.cells.is_empty() && !self.field.kind.is_mark()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        // Allows for a builder's hash tables, and for the smallest allocation of each list.
        let fixed = 3 * size_of::<Self>() + 2 * self.field.path.joined().len();
        fixed + 8 * self.cells.len() + self.rows.heap_bytes() + self.dictionary.heap_bytes()
    }
}

impl Kind {
    /// An entry that is a decimal, in the dictionary of a column of this kind.
    pub fn find_decimal(self, dictionary: &Dictionary) -> Option<&[u8]> {
        let is_decimal =
            |entry: &&[u8]| matches!(value::from_bytes(entry), Some(Bson::Decimal128(_)));
        (self == Self::Other).then(|| dictionary.iter().find(is_decimal))?
    }

    /// What a cell of this kind stands for. `None` for a kind whose cells are no values.
    #[inline]
    pub fn value(self, cell: i64, dictionary: &Dictionary) -> Option<Bson> {
        Some(match self {
            Self::Double => Bson::Double(cell_to_f64(cell)),
            Self::Int32 => Bson::Int32(cell as i32),
            Self::Int64 => Bson::Int64(cell),
            Self::Bool => Bson::Boolean(cell != 0),
            Self::Date => Bson::DateTime(DateTime::from_millis(cell)),
            Self::Null => Bson::Null,
            Self::String => Bson::String(str::from_utf8(dictionary.get(cell as u32)).ok()?.into()),
            Self::Other => value::from_bytes(dictionary.get(cell as u32))?,
            Self::Time | Self::Device(_) | Self::ReplacedScalar => return None,
            Self::Missing | Self::Mark(_) => return None,
        })
    }
}
