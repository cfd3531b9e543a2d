//! Adds summaries to groups, with the result that adding their readings would have.

use foldhash::HashMap;
use sonde_engine::Blocks;
use sonde_model::{Kind, Span, Summary, TimeRange};

use crate::accumulator::{Accumulator, Reads};
use crate::error::Result;
use crate::expression::Expr;
use crate::plan::whole_buckets;
use crate::scan::parallel::{SUMMARY_COST, Sink};
use crate::scan::stats::RawReason;
use crate::scan::summary_view::SummaryView;
use crate::scan::{Scan, bounds};
use crate::stage::{Group, GroupTable, TopKThreshold};
use crate::value::{Scalar, Value};

/// Each thread has groups of its own to merge, which only pays while they are few.
const MAX_PARALLEL_GROUPS: usize = 50_000;
/// Hours come one after another, so few keys of the time are worth caching at once.
const MAX_CACHED_KEYS: usize = 1_000;

/// An end of a device's readings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Earliest,
    Latest,
}

impl End {
    pub fn of(self, time: TimeRange) -> i64 {
        self.pick(time.first, time.last)
    }

    pub fn pick<T>(self, earliest: T, latest: T) -> T {
        if self == Self::Earliest { earliest } else { latest }
    }
}

/// Part of what a summary gives one accumulator.
enum Contribution {
    Summary(Kind, Summary),
    Repeated(Scalar, u32),
    /// The value of the reading at this time.
    Endpoint(Scalar, i64),
}

pub(super) struct Aggregator<'s, 'g> {
    pub scan: &'s Scan<'s>,
    pub group: &'g Group,
    pub groups: GroupTable<'g>,
    /// The `_id` is the device, so a device's key is its group's.
    pub by_device: bool,
    /// Given only if the scan has one hour, and nothing else adds to its groups.
    pub top_k: Option<&'s TopKThreshold>,
    /// A buffer for one rank.
    pub rank: Vec<u8>,
    /// Each with its accumulator's index. They wait until a summary is known to serve them all.
    pending: Vec<(usize, Contribution)>,
    /// The parts of the key that the time alone decides, by their index and a range of buckets.
    time_keys: HashMap<(usize, i64, i64), Option<Scalar>>,
}

impl Sink for Aggregator<'_, '_> {
    fn add(&mut self, blocks: &Blocks<'_>) -> Result<usize> {
        let groups_before = self.groups.len();
        let decoded = self.add_blocks(blocks)?;
        // More threads save nothing on a summary whose group must then be merged, which takes
        // several times as long as the summary did.
        let new_groups = self.groups.len().saturating_sub(groups_before);
        let summaries = match self.by_device && !(self.top_k.is_some() && blocks.are_whole()) {
            true => 0,
            false => blocks.len().saturating_sub(2 * new_groups),
        };
        Ok(decoded + SUMMARY_COST * summaries)
    }

    fn is_cheap_to_merge(&self) -> bool {
        self.groups.len() <= MAX_PARALLEL_GROUPS
    }
}

impl<'s, 'g> Aggregator<'s, 'g> {
    pub fn new(scan: &'s Scan<'s>, group: &'g Group, top_k: Option<&'s TopKThreshold>) -> Self {
        let by_device =
            matches!(&scan.readings.spec.device_fields[..], [only] if group.is_by(only));
        let groups = GroupTable::new(group, scan.host.budget());
        let (rank, pending, time_keys) = Default::default();
        Self { scan, group, groups, by_device, top_k, rank, pending, time_keys }
    }

    /// The end of a device's readings that an accumulator takes its value from, if it does so.
    pub fn end(&self, accumulator: &Accumulator) -> Option<End> {
        match (accumulator.reads(), self.scan.readings.newest_first) {
            (Reads::First, false) | (Reads::Last, true) => Some(End::Earliest),
            (Reads::First, true) | (Reads::Last, false) => Some(End::Latest),
            _ => None,
        }
    }

    /// Returns how many readings it had to decode.
    fn add_blocks(&mut self, blocks: &Blocks<'_>) -> Result<usize> {
        let scan = self.scan;
        let hourly = scan.entries(blocks, Span::Hour)?;
        if self.try_bulk(&hourly) {
            return self.groups.account().map(|()| 0);
        }
        // Five minutes are seldom any more constant than an hour in what they measure.
        let needs_readings = |it: &Accumulator| {
            it.reads() == Reads::Sequence
                || it.argument.computes() && !scan.keys.reads_only_identity(&it.argument)
        };
        let tries_buckets = !self.group.accumulators.iter().any(needs_readings);
        let mut answer = |entry: &SummaryView<'_>, all_match: bool, is_last_chance: bool| {
            let added = if all_match { self.add_entry(entry) } else { Err(self.mismatch(entry)) };
            if is_last_chance && let Err(reason) = &added {
                scan.stats.note_raw(reason);
            }
            added.is_ok()
        };
        let mut left = scan.slices(blocks);
        left = scan.try_entries(&hourly, &left, |it, all| answer(it, all, !tries_buckets));
        if tries_buckets {
            left =
                scan.try_summaries(blocks, Span::Bucket, &left, |it, all| answer(it, all, true))?;
        }
        let matches = scan.decode(blocks, &left)?;
        matches.iter().try_for_each(|matches| self.add_matches(matches))?;
        self.groups.account()?;
        Ok(matches.map_or(0, |matches| matches.columns.batch.len()))
    }

    /// Why only some of an entry's readings may match.
    pub fn mismatch(&self, entry: &SummaryView<'_>) -> RawReason<'g> {
        match self.scan.readings.time.covers(entry.time()) {
            true => RawReason::PartialMatch,
            false => RawReason::UnalignedRange,
        }
    }

    /// Adds all the entry's readings, or none if its summary is not enough.
    pub fn add_entry(&mut self, entry: &SummaryView<'_>) -> Result<(), RawReason<'g>> {
        let group = self.group;
        self.pending.clear();
        for (index, accumulator) in group.accumulators.iter().enumerate() {
            let end = self.end(accumulator);
            let mut add = |contribution| self.pending.push((index, contribution));
            let served = match end {
                Some(end) => value_at_end(&accumulator.argument, end, entry)
                    .map(|value| add(Contribution::Endpoint(value.into(), end.of(entry.time())))),
                None if accumulator.needs_rank() => None,
                None => contributions(accumulator, entry, add),
            };
            served.ok_or_else(|| unserved(accumulator))?;
        }
        let at = match &group.key[0] {
            Expr::Field(path) if self.by_device && entry.is_plain_device(path) => {
                self.groups.find_key(self.scan.keys.tuple(entry.device()))
            }
            _ => {
                let values = (0..group.key.len()).map(|index| self.key_part(index, entry));
                let values = values.collect::<Option<Vec<_>>>().ok_or(RawReason::VaryingKey)?;
                self.groups.find(group.id(values.into_iter()))
            }
        };
        for (index, contribution) in &self.pending {
            let states = &mut self.groups.states[*index];
            match contribution {
                Contribution::Summary(kind, summary) => states.add_summary(at, *kind, summary),
                Contribution::Repeated(value, times) => {
                    states.add_repeated(at, value.value().as_ref(), *times);
                }
                Contribution::Endpoint(value, time) => {
                    let order = group.order.as_ref();
                    self.scan.keys.write_rank(order, entry.device(), *time, &mut self.rank);
                    states.add(at, value.value().as_ref(), &self.rank);
                }
            }
        }
        Ok(())
    }

    /// One part of an entry's key. Every device has the same hours, so a part that depends only on
    /// the time is cached.
    fn key_part(&mut self, index: usize, entry: &SummaryView<'_>) -> Option<Value> {
        let expr = &self.group.key[index];
        if !matches!(expr, Expr::Call(..)) {
            return entry.constant(expr);
        } else if self.time_keys.len() > MAX_CACHED_KEYS {
            self.time_keys.clear();
        }
        let time = whole_buckets(entry.time());
        let evaluate =
            || bounds::throughout(expr, time, |it| it.as_str() == self.scan.time_field());
        let cached = self.time_keys.entry((index, time.first, time.last)).or_insert_with(evaluate);
        cached.as_ref().map(Scalar::value).or_else(|| entry.constant(expr))
    }
}

/// Why a summary did not serve an accumulator.
fn unserved(accumulator: &Accumulator) -> RawReason<'_> {
    match (accumulator.reads(), &accumulator.argument) {
        (Reads::Sequence | Reads::Values, _) => RawReason::EveryValue(&accumulator.field),
        (_, Expr::Field(path)) => RawReason::UnsummarisedValues(path.as_str()),
        (_, argument) if argument.computes() => RawReason::Computed(&accumulator.field),
        _ => RawReason::WholeDocuments(&accumulator.field),
    }
}

/// An expression's value for the reading at one end of an entry.
fn value_at_end(expr: &Expr, end: End, entry: &SummaryView<'_>) -> Option<Value> {
    match expr {
        Expr::Field(path) => {
            let mut value = None;
            entry.parts(path, |part| {
                let Summary { before, after, first, last, .. } = part.summary;
                if let (0, cell) = end.pick((before, first), (after, last)) {
                    value = Some(part.value(cell)?);
                }
                Some(())
            })?;
            Some(value)
        }
        Expr::Object(_) | Expr::Array(_) => {
            bounds::assemble(expr, |inner| value_at_end(inner, end, entry))
        }
        _ => entry.constant(expr),
    }
}

/// Calls `add` with what an entry gives an accumulator that needs no ranks and ignores a missing
/// field. `None` if the summary is not enough.
#[inline]
fn contributions(
    accumulator: &Accumulator,
    entry: &SummaryView<'_>,
    mut add: impl FnMut(Contribution),
) -> Option<()> {
    let Expr::Field(path) = &accumulator.argument else {
        add(Contribution::Repeated(
            entry.constant(&accumulator.argument)?.into(),
            entry.readings(),
        ));
        return Some(());
    };
    let parts = entry.parts(path, |part| {
        if part.has_cells() && accumulator.reads() != Reads::Values {
            add(Contribution::Summary(part.kind, part.summary));
        } else if part.kind != Kind::String || accumulator.reads() != Reads::Total {
            add(Contribution::Repeated(Some(part.constant()?).into(), part.summary.count));
        }
        Some(())
    });
    parts.map(drop)
}
