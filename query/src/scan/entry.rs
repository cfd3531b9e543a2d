//! What one summary tells of the fields of its readings. Throughout, `None` means that it cannot.

use bson::{Bson, DateTime};
use sonde_engine::Blocks;
use sonde_model::{ColumnSummaries, Dictionary, Kind, Sum, Summaries, Summary, TimeRange, key};

use super::known::Known;
use super::layout::{Layout, Layouts, Paths, Role};
use crate::expression::Expr;
use crate::value::{FieldPath, Value, millis};

pub(super) struct Entries<'a> {
    pub summaries: &'a Summaries,
    pub blocks: &'a Blocks<'a>,
    layouts: Layouts<'a>,
}

/// The readings of one device in one hour or five minutes.
pub(super) struct Entry<'a> {
    of: &'a Entries<'a>,
    at: usize,
}

/// The values of one type that a field has in an entry.
pub(super) struct Part<'a> {
    pub kind: Kind,
    pub summary: Summary,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Column(&'a Dictionary),
    Time,
    Device(&'a [u8], u8),
}

impl<'a> Entries<'a> {
    pub fn new(summaries: &'a Summaries, blocks: &'a Blocks<'a>, paths: &Paths<'a>) -> Self {
        let fields = summaries.columns.iter().map(|column| &column.field).enumerate();
        Self { summaries, blocks, layouts: Layouts::new(paths, fields) }
    }

    /// The column of a field that every entry has, always in one type with no dictionary.
    pub fn uniform(&self, path: &FieldPath) -> Option<&'a ColumnSummaries> {
        let layout = self.layouts.get(path);
        let (Role::Ordinary, &[only], []) = (layout.role, &layout.exact[..], &layout.nested[..])
        else {
            return None;
        };
        let column = &self.summaries.columns[only];
        (column.len() == self.summaries.len() && !column.field.kind.has_dictionary())
            .then_some(column)
    }

    /// Whether the path is a device field that no reading spells otherwise than its key.
    pub fn is_plain_device(&self, path: &FieldPath) -> bool {
        let layout = self.layouts.get(path);
        matches!(layout.role, Role::Device(_))
            && layout.exact.is_empty()
            && layout.nested.is_empty()
    }

    #[inline]
    pub fn get(&self, at: usize) -> Entry<'_> {
        Entry { of: self, at }
    }
}

impl Part<'_> {
    /// Whether the summary's `first`, `last`, `min` and `max` stand for values.
    #[inline]
    pub fn has_values(&self) -> bool {
        !self.kind.has_dictionary() || self.summary.is_constant()
    }

    /// Whether they are the values, with no dictionary or device to look them up in.
    #[inline]
    pub fn has_cells(&self) -> bool {
        self.kind.has_cells() && !self.kind.has_dictionary()
    }

    /// The value of one of those four.
    pub fn value(&self, cell: i64) -> Option<Bson> {
        match self.origin {
            _ if !self.has_values() => None,
            Origin::Column(dictionary) => self.kind.value(cell, dictionary),
            Origin::Time => Some(DateTime::from_millis(cell).into()),
            Origin::Device(device, index) => key::value_at(device, index.into()),
        }
    }

    pub fn constant(&self) -> Option<Bson> {
        self.summary.is_constant().then(|| self.value(self.summary.min))?
    }
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn block(&self) -> u32 {
        self.of.summaries.device[self.at]
    }

    #[inline]
    pub fn device(&self) -> &'a [u8] {
        self.of.blocks.device(self.block() as usize)
    }

    #[inline]
    pub fn readings(&self) -> u32 {
        self.of.summaries.readings[self.at]
    }

    #[inline]
    pub fn time(&self) -> TimeRange {
        let summaries = self.of.summaries;
        TimeRange { first: summaries.first_time[self.at], last: summaries.last_time[self.at] }
    }

    /// Whether the path is a device field that every reading spells as its key does.
    #[inline]
    pub fn is_plain_device(&self, path: &FieldPath) -> bool {
        self.is_plain(self.of.layouts.get(path))
    }

    #[inline]
    fn is_plain(&self, layout: &Layout) -> bool {
        let columns = layout.exact.iter().chain(&layout.nested);
        matches!(layout.role, Role::Device(_))
            && columns.map(|&at| &self.of.summaries.columns[at]).all(|column| {
                matches!(column.field.kind, Kind::String | Kind::Int32 | Kind::Bool | Kind::Date)
                    || column.get(self.at).is_none()
            })
    }

    /// Calls `visit` with each part of a field, and stops if it gives `None`. Returns how many
    /// readings lack the field.
    #[inline]
    pub fn parts(
        &self,
        path: &FieldPath,
        mut visit: impl FnMut(Part<'a>) -> Option<()>,
    ) -> Option<u32> {
        let (layout, columns) = (self.of.layouts.get(path), &self.of.summaries.columns);
        let count = self.readings();
        let mut whole = |kind, first, last, origin| {
            let (min, max, sum) = (first, last, Sum::NotNumeric);
            let summary = Summary { count, before: 0, after: 0, first, last, min, max, sum };
            visit(Part { kind, summary, origin }).map(|()| 0)
        };
        let is_nested = || layout.nested.iter().any(|&at| columns[at].get(self.at).is_some());
        match layout.role {
            Role::Parent => return None,
            Role::Time => {
                let TimeRange { first, last } = self.time();
                return whole(Kind::Date, millis(first), millis(last), Origin::Time);
            }
            Role::Device(index)
                if self.is_plain(layout) || (layout.ignores_spelling && is_nested()) =>
            {
                return whole(Kind::Device(index), 0, 0, Origin::Device(self.device(), index));
            }
            _ if is_nested() => return None,
            _ => {}
        }
        let (mut lacking, mut marked_missing) = (count, 0);
        for column in layout.exact.iter().map(|&at| &columns[at]) {
            match (column.get(self.at), column.field.kind) {
                (None, _) => {}
                (Some(summary), Kind::Missing) => marked_missing = summary.count,
                (Some(summary), kind) => {
                    lacking -= summary.count;
                    visit(Part { kind, summary, origin: Origin::Column(&column.dictionary) })?;
                }
            }
        }
        // A missing device is marked, so any other readings have it as their key spells it.
        if let Layout { role: Role::Device(index), ignores_spelling: true, .. } = *layout
            && lacking > marked_missing
        {
            let (count, sum) = (lacking - marked_missing, Sum::NotNumeric);
            let summary =
                Summary { count, before: 0, after: 0, first: 0, last: 0, min: 0, max: 0, sum };
            let origin = Origin::Device(self.device(), index);
            return visit(Part { kind: Kind::Device(index), summary, origin })
                .map(|()| marked_missing);
        }
        (lacking == marked_missing || layout.role == Role::Ordinary).then_some(lacking)
    }

    /// The expression's value, if every reading gives the same one and none fails.
    pub fn constant(&self, expr: &Expr) -> Option<Value> {
        match expr {
            Expr::Constant(value) => Some(value.clone()),
            _ => Known::of(expr, &|path| self.known(path))?.constant(),
        }
    }

    /// For a field that has one type in every reading, or is in none.
    fn known(&self, path: &FieldPath) -> Option<Known> {
        if let Layout { role: Role::Device(index), ignores_spelling: true, .. } =
            self.of.layouts.get(path)
        {
            return Some(Known::Always(key::value_at(self.device(), (*index).into())));
        }
        let mut known = Known::Always(None);
        self.parts(path, |part| {
            let Summary { count, min, max, .. } = part.summary;
            known = match part.summary.is_constant() {
                true => Known::Always(Some(part.value(min)?)),
                false => Known::between(part.value(min)?, part.value(max)?)?,
            };
            (count == self.readings()).then_some(())
        })?;
        Some(known)
    }
}
