//! A `$group` in progress on one thread.

use std::rc::Rc;

use sonde_engine::Blocks;
use sonde_model::{TimeRange, Width};

use super::entry::Contributions;
use crate::accumulator::{Accumulator, Reads};
use crate::error::Result;
use crate::scan::Scan;
use crate::scan::layout::is_within_device;
use crate::scan::parallel::Sink;
use crate::scan::rank::Ranker;
use crate::scan::stats::RawReason;
use crate::scan::summaries::Candidate;
use crate::scan::summary_view::{BlockSlice, BlockSummaries};
use crate::scan::table::Table;
use crate::stage::{Group, GroupTable, TopKThreshold};
use crate::value::FieldPath;

/// Each thread has groups of its own to merge, which only pays while they are few.
const MAX_PARALLEL_GROUPS: usize = 200_000;

/// Summaries that have stopped answering are tried again after this many segments.
const RETRY_SEGMENTS: usize = 32;

/// An end of a device's readings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::scan) enum End {
    Earliest,
    Latest,
}

impl End {
    pub fn read_by(accumulator: &Accumulator, runs_backward: bool) -> Option<Self> {
        let is_first = match accumulator.reads() {
            Reads::First => true,
            Reads::Last => false,
            _ => return None,
        };
        Some(if is_first == runs_backward { Self::Latest } else { Self::Earliest })
    }

    pub fn of(self, time: TimeRange) -> i64 {
        self.pick(time.first, time.last)
    }

    pub fn pick<T>(self, earliest: T, latest: T) -> T {
        if self == Self::Earliest { earliest } else { latest }
    }
}

pub(super) struct Aggregator<'s, 'g> {
    pub scan: &'s Scan<'s>,
    pub group: &'g Group,
    pub groups: GroupTable<'g>,
    /// The `_id` is the device field, so a device's key is its group's.
    pub by_device: bool,
    /// Given only if the scan has one period, and nothing else adds to its groups.
    pub top_k: Option<&'s TopKThreshold>,
    pub ranker: Ranker<'s>,
    pub pending: Contributions,
    /// In how many segments in a row the summaries within blocks have answered for next to nothing.
    fruitless_segments: usize,
}

impl Sink for Aggregator<'_, '_> {
    fn add_summaries(&mut self, blocks: &Blocks<'_>) -> Result<Vec<BlockSlice>> {
        let scan = self.scan;
        let is_identity = |path: &FieldPath| {
            path.as_str() == scan.time_field() || is_within_device(path, &scan.readings.spec)
        };
        // A shorter time is seldom any more constant than a block in what it measures.
        let needs_readings = |it: &Accumulator| {
            it.reads() == Reads::Sequence
                || it.argument.computes() && !it.argument.reads_only(&is_identity)
        };
        let skips_parts = self.group.accumulators.iter().any(needs_readings)
            || (self.fruitless_segments % RETRY_SEGMENTS >= 2 && !scan.stats.is_explained);
        let finest = if skips_parts { Width::Span } else { Width::Bucket };
        let mut reasons = Vec::new();
        let (mut offered, mut answered) = (0, 0);
        let left =
            scan.try_summaries(blocks, scan.slices(blocks), finest, |entries, candidates| {
                reasons.clear();
                let before = candidates.len();
                self.add_candidates(entries, candidates, &mut reasons)?;
                if entries.width < blocks.width() {
                    // Those that are no candidates have been ruled out, which is an answer too.
                    offered += before;
                    answered += entries.offered.get() - candidates.len();
                }
                Ok(())
            })?;
        if 8 * answered > offered {
            self.fruitless_segments = 0;
        } else if offered > 0 || (skips_parts && !left.is_empty()) {
            self.fruitless_segments += 1;
        }
        reasons.into_iter().for_each(|reason| scan.stats.note_raw(reason));
        Ok(left)
    }

    fn add_table(&mut self, table: &Rc<Table<'_>>) -> Result<()> {
        self.add_rows(table)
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
        let order = scan.stages.order_after(group.order.as_ref().map_or(&[], |sort| &sort.keys));
        let ranker = Ranker::new(scan.readings, order);
        Self {
            scan,
            group,
            groups,
            by_device,
            top_k,
            ranker,
            pending: Contributions::default(),
            fruitless_segments: 0,
        }
    }

    /// The end of a device's readings that an accumulator takes its value from, if it does so.
    pub fn end(&self, accumulator: &Accumulator) -> Option<End> {
        End::read_by(accumulator, self.runs_backward())
    }

    /// Whether a device's later readings have the lower ranks.
    pub fn runs_backward(&self) -> bool {
        let mut order = self.group.order.iter().flat_map(|sort| &sort.keys);
        let by_time = order.find(|key| key.path.as_str() == self.scan.time_field());
        by_time.map_or(self.scan.readings.newest_first, |key| key.descending)
    }

    /// Adds the summaries that answer, and leaves the rest. Explain gets the `reasons` for those.
    pub fn add_candidates(
        &mut self,
        entries: &BlockSummaries<'_>,
        candidates: &mut Vec<Candidate>,
        reasons: &mut Vec<RawReason<'g>>,
    ) -> Result<()> {
        let scan = self.scan;
        let is_settled = self.try_bulk(entries, candidates);
        // An expired summary must answer alike however its segment happens to be made up.
        let has_expired = scan.readings.spec.retention.expiry.refuses(scan.readings.time.first);
        if !is_settled || has_expired || scan.stats.is_explained {
            candidates.retain(|(at, slice)| {
                let added = match (scan.all_match(slice), scan.readings.time.covers(slice.time)) {
                    (true, _) => self.add_entry(&entries.get(*at)),
                    (false, true) => Err(RawReason::PartialMatch),
                    (false, false) => Err(RawReason::UnalignedRange),
                };
                let Err(reason) = added else { return false };
                if scan.stats.is_explained && !reasons.contains(&reason) {
                    reasons.push(reason);
                }
                true
            });
        }
        self.groups.account()
    }
}
