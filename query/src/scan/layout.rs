//! Finds where the values of a path are kept: in the reading's device and time, or in columns.
//!
//! A device's key does not keep how its values were *spelled*: `2` and `2.0` are one device. A
//! reading whose spelling differs from the key's has a column for that field too.

use bson::Bson;
use sonde_model::{Batch, Field, Kind, Path, ReadingsSpec, is_same, key};

use crate::expression::Expr;
use crate::plan::ScanSpec;
use crate::stage::Sort;
use crate::value::{FieldPath, date};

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
    fn of(path: &FieldPath, spec: &ReadingsSpec) -> Self {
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

/// A path among the columns of one batch or one set of summaries.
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
    pub fn new<'f>(
        paths: &Paths<'a>,
        columns: impl Iterator<Item = (usize, &'f Field)> + Clone,
    ) -> Self {
        let locate = |(name, stored, role): &(&'a str, Path, Role)| {
            let (mut exact, mut nested) = (Vec::new(), Vec::new());
            for (at, Field { path: column, kind }) in columns.clone() {
                if column == stored {
                    exact.push(at);
                } else if stored.holds(column) || (*kind == Kind::Other && column.holds(stored)) {
                    nested.push(at);
                }
            }
            (*name, Layout { role: *role, exact, nested, ignores_spelling: paths.ignores_spelling })
        };
        Self(paths.all.iter().map(locate).collect())
    }

    #[inline]
    pub fn get(&self, path: &FieldPath) -> &Layout {
        let is_it = |known: &&(&str, Layout)| is_same(known.0.as_bytes(), path.as_str().as_bytes());
        self.0.iter().find(is_it).map_or(&UNKNOWN, |known| &known.1)
    }
}

/// Makes keys and ranks from a reading's device and time alone.
pub(super) struct KeyEncoder<'a> {
    readings: &'a ScanSpec,
    /// The length of what a hashed shard key puts before a device's values.
    hash_len: usize,
}

impl<'a> KeyEncoder<'a> {
    pub fn new(readings: &'a ScanSpec) -> Self {
        let tuple = key::of(&Bson::Null);
        Self { readings, hash_len: readings.spec.shard_key.device_key(&tuple).len() - tuple.len() }
    }

    /// The keys of a device's values.
    #[inline]
    pub fn tuple<'d>(&self, device: &'d [u8]) -> &'d [u8] {
        device.get(self.hash_len..).unwrap_or_default()
    }

    /// Whether the device alone decides the expression.
    pub fn reads_only_device(&self, expr: &Expr) -> bool {
        self.reads_only(expr, |role| matches!(role, Role::Device(_)))
    }

    /// Whether the device and the time decide it.
    pub fn reads_only_identity(&self, expr: &Expr) -> bool {
        self.reads_only(expr, |role| matches!(role, Role::Time | Role::Device(_)))
    }

    fn reads_only(&self, expr: &Expr, is_allowed: fn(Role) -> bool) -> bool {
        match expr {
            Expr::Field(path) => is_allowed(Role::of(path, &self.readings.spec)),
            Expr::Variable(_) => false,
            _ => expr.children().into_iter().all(|child| self.reads_only(child, is_allowed)),
        }
    }

    /// Whether [`Self::write_rank`] can apply the sort.
    pub fn can_rank_by(&self, sort: &Sort) -> bool {
        let role = |path| Role::of(path, &self.readings.spec);
        sort.keys.iter().all(|key| matches!(role(&key.path), Role::Time | Role::Device(_)))
    }

    /// As [`Self::write_rank`] for a row of a settled batch, which may share its device and time.
    #[inline]
    pub fn write_row_rank(
        &self,
        sort: Option<&Sort>,
        batch: &Batch,
        row: usize,
        rank: &mut Vec<u8>,
    ) {
        let (device, time) = batch.identity(row);
        self.write_rank(sort, device, time, rank);
        let tie = batch.tie(row);
        let place = if self.readings.newest_first { tie.end - 1 - row } else { row - tie.start };
        // No rank may be a prefix of another, since `$top` and `$lastN` compare them inverted.
        rank.push(u8::from(place > 0));
        if place > 0 {
            rank.extend((place as u32).to_be_bytes());
        }
    }

    /// Writes over `rank` the rank that a device's readings at one time have after `sort`.
    pub fn write_rank(&self, sort: Option<&Sort>, device: &[u8], time: i64, rank: &mut Vec<u8>) {
        rank.clear();
        for key in sort.into_iter().flat_map(|sort| &sort.keys) {
            let fields = &self.readings.spec.device_fields;
            match fields.iter().position(|field| field == key.path.as_str()) {
                Some(_) if fields.len() == 1 => key.append_key(self.tuple(device), rank),
                Some(at) => key.append(key::value_at(device, at).as_ref(), rank),
                None => key.append(Some(&date(time).into()), rank),
            }
        }
        let time = if self.readings.newest_first { !time } else { time };
        rank.extend((time ^ i64::MIN).to_be_bytes());
        rank.extend(self.tuple(device));
    }
}
