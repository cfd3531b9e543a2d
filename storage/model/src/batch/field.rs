//! What a column holds, and which columns a reader wants.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Mark;

/// Field names from the root down. A name may hold dots, so NUL, which BSON forbids, joins them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Path(String);

impl Path {
    /// From MongoDB's dotted notation.
    pub fn dotted(path: &str) -> Self {
        Self(path.replace('.', "\0"))
    }

    /// From names that hold no NUL.
    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().collect::<Vec<_>>().join("\0"))
    }

    /// From what [`Self::joined`] returned.
    pub fn from_joined(joined: &str) -> Self {
        Self(joined.to_owned())
    }

    pub fn joined(&self) -> &str {
        &self.0
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &str> + Clone {
        self.0.split('\0')
    }

    pub fn is_too_long(&self) -> bool {
        self.0.len() > super::MAX_PATH_BYTES
    }

    /// The top-level name.
    pub fn root(&self) -> &str {
        self.0.split_once('\0').map_or(&self.0, |(root, _)| root)
    }

    /// Whether `other` is this path or lies below it.
    pub fn holds(&self, other: &Self) -> bool {
        other.0.strip_prefix(&self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('\0'))
    }

    /// Whether either path holds the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.holds(other) || other.holds(self)
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.replace('\0', "."))
    }
}

/// A field's type, which says what its cells mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The cell is the double's bits.
    Double,
    Int32,
    Int64,
    Bool,
    /// The cell is milliseconds since the epoch.
    Date,
    /// The cell is 0.
    #[default]
    Null,
    /// The cell indexes the column's dictionary of UTF-8.
    String,
    /// An array, an empty document or a rarer type. The cell indexes the column's dictionary of
    /// [`crate::value::to_bytes`].
    Other,
    /// The reading's time. No cells.
    Time,
    /// This value of the device's tuple, as [`crate::key::value_at`] spells it. No cells. A device
    /// sent in another spelling, such as `512.0`, has an ordinary column at its path instead.
    Device(u8),
    /// Marks a document that replaced a scalar in a merge, so that fields older than the scalar
    /// never come back. It makes merging associative. No cells, and readers ignore it.
    ReplacedScalar,
    /// Stands for a device field that the reading lacks, where the device's key has a null. The
    /// cell is 0.
    Missing,
    /// Not a field of the reading, and readers ignore it.
    Mark(Mark),
}

impl Kind {
    #[inline]
    pub fn has_cells(self) -> bool {
        !matches!(
            self,
            Self::Time | Self::Device(_) | Self::ReplacedScalar | Self::Mark(Mark::ReplacesAll)
        )
    }

    #[inline]
    pub fn is_mark(self) -> bool {
        matches!(self, Self::Mark(_))
    }

    #[inline]
    pub fn has_dictionary(self) -> bool {
        matches!(self, Self::String | Self::Other)
    }

    #[inline]
    pub fn is_number(self) -> bool {
        matches!(self, Self::Double | Self::Int32 | Self::Int64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Field {
    pub path: Path,
    pub kind: Kind,
}

impl Field {
    /// Whether it is `_id` or lies inside that.
    pub(super) fn is_id(&self) -> bool {
        self.path.root() == "_id"
    }
}

/// The fields that a reader wants. Every row keeps its device and time regardless.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Projection {
    All,
    /// These paths, what lies below them, and any array or scalar on the way to them.
    Only(Vec<Path>),
}

impl Projection {
    pub const NONE: Self = Self::Only(Vec::new());

    pub fn wants(&self, path: &Path) -> bool {
        match self {
            Self::All => true,
            Self::Only(paths) => paths.iter().any(|wanted| wanted.overlaps(path)),
        }
    }

    /// Only [`Self::All`] keeps marks.
    pub fn keeps(&self, field: &Field) -> bool {
        if field.kind.is_mark() { *self == Self::All } else { self.wants(&field.path) }
    }
}
