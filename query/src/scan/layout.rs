//! Finds where the values of a path are kept: in the reading's device and time, or in columns.
//!
//! A device's key does not keep how its values were *spelled*: `2` and `2.0` are one device. A
//! reading whose spelling differs from the key's has a column for that field too.

use sonde_model::{Field, Kind, Path, ReadingsSpec, is_same};

use crate::plan::ScanSpec;
use crate::value::FieldPath;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Time,
    /// Columns at or below the path take precedence: they hold devices sent in another spelling,
    /// or mark the readings that lack the field.
    Device(u8),
    /// A document that holds the time or a device field.
    Parent,
    Ordinary,
}

impl Role {
    pub fn of(path: &FieldPath, spec: &ReadingsSpec) -> Self {
        let mut special = spec.identity();
        if path.as_str() == spec.time_field {
            Self::Time
        } else if let Some(at) = spec.device_fields.iter().position(|f| f == path.as_str()) {
            Self::Device(at as u8)
        } else if special.any(|field| path.stored().holds(&Path::dotted(field))) {
            Self::Parent
        } else {
            Self::Ordinary
        }
    }
}

/// A path among the columns of one table or one set of summaries.
pub(super) struct Layout {
    pub role: Role,
    /// The columns at the path, one for each type.
    pub exact: Vec<usize>,
    /// Columns that make the value a document, or may put an array on the way to it. Where a
    /// reading has one of these, only its document tells the value.
    pub nested: Vec<usize>,
    /// As [`ScanSpec::ignores_device_spelling`].
    pub ignores_spelling: bool,
}

/// Every path that a shard part names, with what is known of it before any column is seen.
pub(super) struct Paths<'a> {
    all: Vec<(&'a str, Path, Role)>,
    ignores_spelling: bool,
}

impl<'a> Paths<'a> {
    pub fn new(readings: &'a ScanSpec) -> Self {
        let describe =
            |path: &'a FieldPath| (path.as_str(), path.stored(), Role::of(path, &readings.spec));
        let all = readings.fields.paths().iter().map(describe).collect();
        Self { all, ignores_spelling: readings.ignores_device_spelling }
    }
}

/// The layout of each of the [`Paths`].
pub(super) struct Layouts<'a>(Vec<(&'a str, Layout)>);

static UNKNOWN: Layout =
    Layout { role: Role::Parent, exact: Vec::new(), nested: Vec::new(), ignores_spelling: false };

impl<'a> Layouts<'a> {
    pub fn new<'f>(paths: &Paths<'a>, columns: impl Iterator<Item = &'f Field> + Clone) -> Self {
        let ignores_spelling = paths.ignores_spelling;
        let locate = |(name, stored, role): &(&'a str, Path, Role)| {
            (*name, Layout { ignores_spelling, ..Layout::new(stored, *role, columns.clone()) })
        };
        Self(paths.all.iter().map(locate).collect())
    }

    #[inline]
    pub fn get(&self, path: &FieldPath) -> &Layout {
        let is_it = |known: &&(&str, Layout)| is_same(known.0.as_bytes(), path.as_str().as_bytes());
        self.0.iter().find(is_it).map_or(&UNKNOWN, |known| &known.1)
    }
}

impl Layout {
    pub fn new<'f>(path: &Path, role: Role, columns: impl Iterator<Item = &'f Field>) -> Self {
        let (mut exact, mut nested) = (Vec::new(), Vec::new());
        for (at, Field { path: column, kind }) in columns.enumerate() {
            if column == path {
                exact.push(at);
            } else if path.holds(column) || (*kind == Kind::Other && column.holds(path)) {
                nested.push(at);
            }
        }
        Self { role, exact, nested, ignores_spelling: false }
    }
}

/// Whether a path is a device field, or lies inside one.
pub(super) fn is_within_device(path: &FieldPath, spec: &ReadingsSpec) -> bool {
    let holds = |field: &String| {
        path.as_str()
            .strip_prefix(field)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    spec.device_fields.iter().any(holds)
}

/// Whether a device's key gives back a value of this kind as it was sent.
pub(super) fn is_kept_by_key(kind: Kind) -> bool {
    matches!(kind, Kind::String | Kind::Int32 | Kind::Bool | Kind::Date)
}
