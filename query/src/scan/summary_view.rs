//! What one summary tells of the fields of its readings. Throughout, `None` means that it cannot
//! tell.

use std::cell::Cell;

use bson::{Bson, DateTime};
use sonde_engine::{Blocks, Series};
use sonde_model::series::SeriesSummary;
use sonde_model::{ColumnSummaries, Dictionary, Kind, Projection, Sum, Summaries, Summary};
use sonde_model::{TimeRange, Width, key};

use super::bounds::Bounds;
use super::layout::{Layout, Layouts, Paths, Role, is_kept_by_key};
use super::stats::{Counter, QueryStats};
use crate::error::Result;
use crate::expression::Expr;
use crate::value::{FieldPath, Value, millis};

/// The readings of one block within a time range.
#[derive(Clone, Copy)]
pub(super) struct BlockSlice {
    pub block: u32,
    pub time: TimeRange,
    /// Whether it is known that they all pass the filter, its time range apart.
    pub passes_filter: bool,
}

/// The summaries of one width, of some blocks.
pub(super) struct BlockSummaries<'a> {
    pub summaries: Summaries,
    pub blocks: &'a Blocks<'a>,
    pub width: Width,
    /// How many of them [`Self::within`] has given.
    pub offered: Cell<usize>,
    layouts: Layouts<'a>,
}

/// The summary of one device's readings in one span, day, hour or five minutes.
pub(super) struct SummaryView<'a> {
    of: &'a BlockSummaries<'a>,
    at: usize,
}

/// The values of one type that a field has in a summary.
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

impl<'a> BlockSummaries<'a> {
    pub fn read(
        blocks: &'a Blocks<'a>,
        width: Width,
        (columns, series): (&Projection, Series),
        paths: &Paths<'a>,
    ) -> Result<Self> {
        let summaries = blocks.summaries_with(width, columns, series)?;
        let layouts = Layouts::new(paths, summaries.columns.iter().map(|it| &it.field));
        Ok(Self { summaries, blocks, width, offered: Cell::new(0), layouts })
    }

    /// The index and slice of each entry that lies in one of the sorted `slices` and touches `range`.
    /// These count as read.
    pub fn within(
        &self,
        mut slices: &[BlockSlice],
        range: TimeRange,
        stats: &QueryStats,
    ) -> Vec<(usize, BlockSlice)> {
        let mut entries = Vec::with_capacity(slices.len());
        for (at, &block) in self.summaries.device.iter().enumerate() {
            let time = self.get(at).time();
            while let [passed, rest @ ..] = slices
                && (passed.block, passed.time.last) < (block, time.first)
            {
                slices = rest;
            }
            if let Some(slice) =
                slices.first().filter(|it| it.block == block && it.time.first <= time.first)
                && time.overlaps(range)
            {
                entries.push((at, BlockSlice { time, ..*slice }));
            }
        }
        self.offered.set(entries.len());
        stats.add(Counter::summaries(self.width), entries.len());
        if !self.blocks.store_summaries(self.width) && !self.summaries.columns.is_empty() {
            let readings = entries.iter().map(|&(at, _)| self.summaries.readings[at] as usize);
            stats.add(Counter::ReadingsSummarised, readings.sum());
        }
        entries
    }

    /// The only column of an ordinary field, if every entry has it.
    pub fn only_column(&self, path: &FieldPath) -> Option<&ColumnSummaries> {
        let layout = self.layouts.get(path);
        let (Role::Ordinary, &[only], []) = (layout.role, &layout.exact[..], &layout.nested[..])
        else {
            return None;
        };
        Some(&self.summaries.columns[only]).filter(|column| column.len() == self.summaries.len())
    }

    /// The same if it needs no dictionary.
    pub fn uniform(&self, path: &FieldPath) -> Option<&ColumnSummaries> {
        self.only_column(path).filter(|column| !column.field.kind.has_dictionary())
    }

    pub fn role(&self, path: &FieldPath) -> Role {
        self.layouts.get(path).role
    }

    /// Whether the path is a device field that no reading spells otherwise than its key.
    pub fn is_plain_device(&self, path: &FieldPath) -> bool {
        let layout = self.layouts.get(path);
        let mut columns = layout.exact.iter().chain(&layout.nested);
        matches!(layout.role, Role::Device(_))
            && columns.all(|&at| is_kept_by_key(self.summaries.columns[at].field.kind))
    }

    #[inline]
    pub fn get(&self, at: usize) -> SummaryView<'_> {
        SummaryView { of: self, at }
    }
}

impl Part<'_> {
    /// Whether the summary's `first`, `last`, `min` and `max` stand for values.
    #[inline]
    pub fn has_values(&self) -> bool {
        !self.kind.has_dictionary() || self.summary.is_constant()
    }

    /// Whether the summary's cells are the values, with no dictionary or device to look them up in.
    #[inline]
    pub fn has_cells(&self) -> bool {
        self.kind.has_cells() && !self.kind.has_dictionary()
    }

    /// The value of the summary's `first`, `last`, `min` or `max`.
    pub fn value(&self, cell: i64) -> Option<Bson> {
        self.has_values().then(|| self.value_of_kept(cell))?
    }

    /// The first and last value, which text that varies may still have.
    pub fn ends(&self) -> [Option<Bson>; 2] {
        self.summary.ends(self.kind).map(|cell| self.value_of_kept(cell?))
    }

    fn value_of_kept(&self, cell: i64) -> Option<Bson> {
        match self.origin {
            Origin::Column(dictionary) => self.kind.value(cell, dictionary),
            Origin::Time => Some(DateTime::from_millis(cell).into()),
            Origin::Device(device, index) => key::value_at(device, index.into()),
        }
    }

    pub fn constant(&self) -> Option<Bson> {
        self.summary.is_constant().then(|| self.value(self.summary.min))?
    }
}

impl<'a> SummaryView<'a> {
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
        let summaries = &self.of.summaries;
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
            && columns
                .map(|&at| &self.of.summaries.columns[at])
                .all(|column| is_kept_by_key(column.field.kind) || column.get(self.at).is_none())
    }

    /// Calls `visit` with each part of a field, and stops if it gives `None`. Returns how many
    /// readings lack the field.
    #[inline]
    pub fn parts(
        &self,
        path: &FieldPath,
        mut visit: impl FnMut(Part<'a>) -> Option<()>,
    ) -> Option<u32> {
        let layout = self.of.layouts.get(path);
        let columns = &self.of.summaries.columns;
        let count = self.readings();
        let is_nested = || layout.nested.iter().any(|&at| columns[at].get(self.at).is_some());
        match layout.role {
            Role::Parent => return None,
            Role::Time => {
                let TimeRange { first, last } = self.time();
                let summary = ascending(count, millis(first), millis(last));
                return visit(Part { kind: Kind::Date, summary, origin: Origin::Time }).map(|()| 0);
            }
            Role::Device(index)
                if self.is_plain(layout) || (layout.ignores_spelling && is_nested()) =>
            {
                return visit(self.device_part(index, count)).map(|()| 0);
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
            return visit(self.device_part(index, lacking - marked_missing))
                .map(|()| marked_missing);
        }
        (lacking == marked_missing || layout.role == Role::Ordinary).then_some(lacking)
    }

    /// The summary of the series of a field's numbers, if it has been read.
    pub fn series(&self, path: &FieldPath) -> Option<SeriesSummary> {
        let mut columns =
            self.of.layouts.get(path).exact.iter().map(|&at| &self.of.summaries.columns[at]);
        columns.find_map(|column| *column.series.get(column.entries.position(self.at as u32)?)?)
    }

    /// A device field as the device's key has it, in `count` readings.
    #[inline]
    fn device_part(&self, index: u8, count: u32) -> Part<'a> {
        let origin = Origin::Device(self.device(), index);
        Part { kind: Kind::Device(index), summary: ascending(count, 0, 0), origin }
    }

    /// The expression's value, if every reading gives the same one and none fails.
    pub fn constant(&self, expr: &Expr) -> Option<Value> {
        match expr {
            Expr::Constant(value) => Some(value.clone()),
            _ => Bounds::of(expr, &|path| self.bounds(path))?.constant(),
        }
    }

    /// The bounds of a field that has one type in every reading, or is in none.
    fn bounds(&self, path: &FieldPath) -> Option<Bounds> {
        if let Layout { role: Role::Device(index), ignores_spelling: true, .. } =
            self.of.layouts.get(path)
        {
            return Some(Bounds::Constant(key::value_at(self.device(), (*index).into())));
        }
        let mut bounds = Bounds::Constant(None);
        self.parts(path, |part| {
            let Summary { count, min, max, .. } = part.summary;
            bounds = match part.summary.is_constant() {
                true => Bounds::Constant(Some(part.value(min)?)),
                false => Bounds::between(part.value(min)?, part.value(max)?)?,
            };
            (count == self.readings()).then_some(())
        })?;
        Some(bounds)
    }
}

/// A summary of values that rise from `first` to `last`, and have no sum.
fn ascending(count: u32, first: i64, last: i64) -> Summary {
    Summary { count, before: 0, after: 0, first, last, min: first, max: last, sum: Sum::NotNumeric }
}
