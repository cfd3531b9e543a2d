//! Divides a collection into slices of about one size. A migration is as slow as its worst slice.
//!
//! For 450,000 documents and a floor of 100,000, the plan has four slices of about 112,500. A
//! [`Strategy`] finds their boundaries, and a slice above 1.5 times that size is split again.
//!
//! The planner knows the source only through a [`KeyIndex`]. Counts and samples may fail, and the
//! plan is then spread by other means; only a source that cannot walk its index stops it.

mod strategies;
#[cfg(test)]
mod tests;

use std::ops::Bound;
use std::str::FromStr;

use bson::Bson;

use super::error::Result;
use super::range::{IdType, Range, Start, position};

/// Below this, a slice's cursor and bookkeeping cost more than parallel workers gain.
const FLOOR: u64 = 100_000;
const LARGE_FLOOR: u64 = 1_000_000;
const LARGE_COLLECTION: u64 = 100_000_000;
/// Beyond this many, slices grow instead.
const PLANNED_SLICES: u64 = 4096;
/// The safety limit: nothing is split further once a type has so many ranges.
const MAX_SLICES: usize = 20_000;
/// How many floors a collection is taken to hold when nothing tells its size.
const FLOORS_IF_UNKNOWN: u64 = 64;
/// After so many counts in a row have failed, the rest are not worth their time limits.
const MAX_FAILED_COUNTS: u32 = 5;
const SAMPLES_PER_SLICE: u64 = 10;

/// What the partitioner asks of a source. All but `ends` and `size` heed the user's filter.
pub(super) trait KeyIndex {
    fn is_filtered(&self) -> bool;
    /// The least and greatest key in a range, or in the whole collection.
    async fn ends(&self, range: Option<&Range>) -> Result<Option<(Bson, Bson)>>;
    /// About how many documents the collection has, without reading them.
    async fn size(&self) -> Result<u64>;
    async fn count(&self, range: &Range) -> Result<u64>;
    /// Random keys of a range, in order. `is_whole` says that the range leaves nothing out.
    async fn sample(&self, range: &Range, size: u64, is_whole: bool) -> Result<Vec<Bson>>;
    /// The key that follows the first `skip` of a range.
    async fn skip(&self, range: &Range, skip: u64) -> Result<Option<Bson>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Auto,
    Sample,
    Time,
    AdjustedTime,
    Pagination,
}

impl Strategy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Sample => "sample",
            Self::Time => "time",
            Self::AdjustedTime => "adjusted-time",
            Self::Pagination => "pagination",
        }
    }
}

impl FromStr for Strategy {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        let all = [Self::Auto, Self::Sample, Self::Time, Self::AdjustedTime, Self::Pagination];
        let found = all.into_iter().find(|it| it.name() == name);
        found.ok_or("use auto, sample, time, adjusted-time or pagination")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PlanOptions {
    pub strategy: Strategy,
    /// Scales the floor of a slice's size.
    pub percent: f64,
    /// The only type to copy.
    pub id_type: Option<IdType>,
    /// Whether the plan is only to be shown. `time` then counts no slice.
    pub is_preview: bool,
}

#[derive(Clone, Debug)]
pub struct Slice {
    pub range: Range,
    pub estimate: u64,
    pub(super) is_counted: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub slices: Vec<Slice>,
    /// What was chosen and why, for the user.
    pub notes: Vec<String>,
}

/// Plans all that lies beyond `cutoffs`, where earlier plans ended; a type's last one holds.
pub(super) async fn plan(
    index: &impl KeyIndex,
    options: PlanOptions,
    cutoffs: &[Bson],
) -> Result<Plan> {
    let mut planner = Planner { index, options, notes: Vec::new(), failed_counts: 0 };
    let Some((first, last)) = index.ends(None).await? else { return Ok(Plan::default()) };
    // Types sort apart, so ends of one type leave room for no other.
    let only = Some(IdType::of(&first)).filter(|it| *it == IdType::of(&last));
    if let Some(chosen) = options.id_type.filter(|chosen| Some(*chosen) != only) {
        planner.note(format!(
            "warning: some _ids are not of type {}, and --id-type leaves their documents out",
            chosen.name()
        ));
    }
    let mut slices = Vec::new();
    for least in IdType::minimums() {
        let id_type = IdType::of(&least);
        let cutoff = cutoffs.iter().rfind(|it| IdType::of(it) == id_type);
        let is_left_out = [options.id_type, only].into_iter().flatten().any(|it| it != id_type);
        if is_left_out || (cutoff.is_some() && id_type.has_one_value()) {
            continue;
        }
        let (min, start) = cutoff.map_or((least, Start::At), |it| (it.clone(), Start::After));
        let mut range = Range { min, start, end: Bound::Unbounded };
        let is_all = only.is_some() && cutoff.is_none();
        let ends = match is_all {
            true => Some((first.clone(), last.clone())),
            false => index.ends(Some(&range)).await?,
        };
        let Some((least, greatest)) = ends else { continue };
        if cutoff.is_none() {
            (range.min, range.start) = (least, Start::Open);
        }
        range.end = Bound::Included(greatest);
        slices.extend(planner.divide(range, is_all && !index.is_filtered()).await?);
    }
    Ok(Plan { slices, notes: planner.notes })
}

/// How large the slices of some documents should be.
#[derive(Clone, Copy, Debug, PartialEq)]
struct SliceSizes {
    pieces: u64,
    target: u64,
}

impl SliceSizes {
    fn floor(documents: u64, percent: f64) -> u64 {
        let floor = if documents > LARGE_COLLECTION { LARGE_FLOOR } else { FLOOR };
        ((floor as f64 * percent / 100.0).round() as u64).max(1)
    }

    fn new(documents: u64, percent: f64) -> Self {
        let pieces = (documents / Self::floor(documents, percent)).clamp(1, PLANNED_SLICES);
        Self { pieces, target: documents.div_ceil(pieces).max(1) }
    }

    /// A slice above this is oversized.
    fn cap(self) -> u64 {
        self.target + self.target / 2
    }
}

struct Planner<'a, S> {
    index: &'a S,
    options: PlanOptions,
    notes: Vec<String>,
    failed_counts: u32,
}

impl<S: KeyIndex> Planner<'_, S> {
    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Slices one type's range.
    async fn divide(&mut self, range: Range, is_whole: bool) -> Result<Vec<Slice>> {
        let all = self.measure(range, is_whole).await;
        let sizes = SliceSizes::new(all.estimate, self.options.percent);
        let name = all.range.id_type().name();
        if sizes.pieces == 1 {
            self.note(format!("The {name} keys are too few to divide, so they are one slice."));
            return Ok(vec![all]);
        }
        let (strategy, why) = self.choose(&all, sizes, is_whole);
        self.note(format!("The {name} keys are sliced by {}: {why}.", strategy.name()));
        match strategy {
            Strategy::Sample => self.by_sample(all, sizes, is_whole).await,
            Strategy::Time => self.by_time(all, sizes).await,
            Strategy::AdjustedTime => self.by_adjusted_time(all, sizes).await,
            Strategy::Pagination | Strategy::Auto => self.paginate(all, sizes.target).await,
        }
    }

    fn choose(&self, all: &Slice, sizes: SliceSizes, is_whole: bool) -> (Strategy, &'static str) {
        let ends = [Some(&all.range.min), all.range.max()];
        let has_steps = ends.into_iter().all(|end| end.and_then(position).is_some());
        // From 5% up, `$sample` scans and sorts the collection.
        let is_sample_cheap = is_whole && sizes.pieces * SAMPLES_PER_SLICE * 20 < all.estimate;
        match self.options.strategy {
            Strategy::Time | Strategy::AdjustedTime if !has_steps => {
                (Strategy::Pagination, "they cannot be divided into steps of time")
            }
            Strategy::Auto if is_sample_cheap => {
                (Strategy::Sample, "a sample needs no $match, and is under 5% of the collection")
            }
            Strategy::Auto if self.failed_counts > 0 => {
                (Strategy::Pagination, "a sample would scan, and counts are failing")
            }
            Strategy::Auto if has_steps => {
                (Strategy::AdjustedTime, "a sample would scan, and steps of them can be counted")
            }
            Strategy::Auto => (Strategy::Pagination, "a sample would scan, and they have no steps"),
            chosen => (chosen, "--strategy says so"),
        }
    }

    /// Counts a type's documents, or else errs high.
    async fn measure(&mut self, range: Range, is_whole: bool) -> Slice {
        let floor = SliceSizes::floor(0, self.options.percent);
        // A small size is checked, since it can be far too low after an unclean shutdown.
        if is_whole
            && let Ok(size) = self.index.size().await
            && size >= 2 * floor
        {
            return Slice { range, estimate: size, is_counted: false };
        }
        let mut all = self.counted(Slice { range, estimate: 0, is_counted: false }).await;
        if !all.is_counted {
            let size = self.index.size().await.ok().filter(|&size| size > 0);
            all.estimate = size.map_or(floor * FLOORS_IF_UNKNOWN, |size| size + size.div_ceil(4));
        }
        all
    }

    fn is_counting(&self) -> bool {
        self.failed_counts < MAX_FAILED_COUNTS
    }

    /// The slice with its count, or as it was if that fails.
    async fn counted(&mut self, slice: Slice) -> Slice {
        if slice.is_counted || !self.is_counting() {
            return slice;
        }
        match self.index.count(&slice.range).await {
            Ok(estimate) => {
                self.failed_counts = 0;
                Slice { estimate, is_counted: true, ..slice }
            }
            Err(_) => {
                self.failed_counts += 1;
                self.note("Some counts failed on the source, so estimates stand in.".into());
                slice
            }
        }
    }
}
