use std::cell::{Cell, RefCell};

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, doc};
use futures::executor::block_on;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sonde_model::order::compare;

use super::strategies::MAX_MATCHED_SAMPLE;
use super::*;
use crate::migrate::error::Error;

const DOCUMENTS: u32 = 6000;
/// Slices of 300.
const PERCENT: f64 = 0.3;
const BALANCED: [Strategy; 4] =
    [Strategy::Auto, Strategy::Sample, Strategy::AdjustedTime, Strategy::Pagination];

struct Simulated {
    keys: Vec<Bson>,
    /// The keys that pass the filter.
    matching: Vec<Bson>,
    size: Option<u64>,
    /// A count of more than this times out.
    countable: Option<usize>,
    failing_samples: Cell<u32>,
    samples: RefCell<Vec<(u64, bool)>>,
    scans: Cell<u32>,
    random: RefCell<StdRng>,
}

impl Simulated {
    fn new(mut keys: Vec<Bson>, seed: u64) -> Self {
        keys.sort_by(compare);
        Self {
            matching: keys.clone(),
            size: Some(keys.len() as u64),
            keys,
            countable: Some(usize::MAX),
            failing_samples: Cell::new(0),
            samples: RefCell::default(),
            scans: Cell::new(0),
            random: RefCell::new(StdRng::seed_from_u64(seed)),
        }
    }

    /// Keeps the first tenth, and a third of the rest.
    fn filtered(mut self) -> Self {
        let kept = self.keys.iter().enumerate();
        let kept = kept.filter(|(at, _)| at.is_multiple_of(3) || *at < self.keys.len() / 10);
        self.matching = kept.map(|(_, key)| key.clone()).collect();
        self
    }

    fn plan(&self, options: PlanOptions) -> Plan {
        block_on(plan(self, options, &[])).unwrap()
    }

    /// The slices' real sizes, once it is checked that they hold every key once.
    fn sizes(&self, slices: &[Slice]) -> Vec<usize> {
        let held: Vec<_> = slices.iter().map(|it| within(&self.matching, &it.range)).collect();
        let mut all = held.concat();
        all.sort_by(compare);
        assert_eq!(all.len(), self.matching.len());
        assert!(all.iter().zip(&self.matching).all(|(a, b)| compare(a, b).is_eq()));
        held.iter().map(|keys| keys.len()).collect()
    }
}

/// Evaluates the very condition that a server is sent, on sorted keys.
fn within<'k>(mut keys: &'k [Bson], range: &Range) -> &'k [Bson] {
    for (operator, operand) in range.condition() {
        let below = keys.partition_point(|key| compare(key, &operand).is_lt());
        let through = keys.partition_point(|key| compare(key, &operand).is_le());
        let is_alike = |key: &Bson| IdType::of(key) == IdType::of(&operand);
        let first = keys[..below].partition_point(|key| !is_alike(key));
        let end = through + keys[through..].partition_point(is_alike);
        keys = match operator.as_str() {
            "$eq" => &keys[below..through],
            "$gte" => &keys[below..end],
            "$gt" => &keys[through..end],
            "$lte" => &keys[first..through],
            _ => &keys[first..below],
        };
    }
    keys
}

fn timeout() -> Error {
    Error::Transient("operation exceeded time limit".into())
}

impl KeyIndex for Simulated {
    fn is_filtered(&self) -> bool {
        self.matching.len() < self.keys.len()
    }

    async fn ends(&self, range: Option<&Range>) -> Result<Option<(Bson, Bson)>> {
        let keys = range.map_or(&self.keys[..], |range| within(&self.keys, range));
        Ok(keys.first().cloned().zip(keys.last().cloned()))
    }

    async fn size(&self) -> Result<u64> {
        self.size.ok_or_else(timeout)
    }

    async fn count(&self, range: &Range) -> Result<u64> {
        self.scans.set(self.scans.get() + 1);
        let count = within(&self.matching, range).len();
        self.countable.filter(|&most| count <= most).map(|_| count as u64).ok_or_else(timeout)
    }

    async fn sample(&self, range: &Range, size: u64, is_whole: bool) -> Result<Vec<Bson>> {
        self.samples.borrow_mut().push((size, is_whole));
        if self.failing_samples.replace(self.failing_samples.get().saturating_sub(1)) > 0 {
            return Err(timeout());
        }
        let (keys, mut random) = (within(&self.matching, range), self.random.borrow_mut());
        let mut sample: Vec<_> = (0..size).filter_map(|_| keys.choose(&mut *random)).collect();
        sample.sort_by(|a, b| compare(a, b));
        Ok(sample.into_iter().cloned().collect())
    }

    async fn skip(&self, range: &Range, skip: u64) -> Result<Option<Bson>> {
        self.scans.set(self.scans.get() + 1);
        Ok(within(&self.matching, range).get(skip as usize).cloned())
    }
}

fn options(strategy: Strategy) -> PlanOptions {
    PlanOptions { strategy, percent: PERCENT, id_type: None, is_preview: false }
}

fn object_id(second: u32, counter: u32) -> Bson {
    ObjectId::from_parts(1_700_000_000 + second, [7; 5], [0, (counter >> 8) as u8, counter as u8])
        .into()
}

fn steady() -> Vec<Bson> {
    (0..DOCUMENTS).map(|n| object_id(n * 60, n)).collect()
}

/// 80% within one second.
fn burst(seed: u64) -> Vec<Bson> {
    let mut random = StdRng::seed_from_u64(seed);
    let peak = random.random_range(0..1_000_000);
    let mut second =
        |n: u32| if n.is_multiple_of(5) { random.random_range(0..1_000_000) } else { peak };
    (0..DOCUMENTS).map(|n| object_id(second(n), n)).collect()
}

fn rare_strings() -> Vec<Bson> {
    let key =
        |n: u32| if n.is_multiple_of(1000) { format!("id-{n}").into() } else { object_id(n, n) };
    (0..DOCUMENTS).map(key).collect()
}

fn mixed() -> Vec<Bson> {
    let key = |n: u32| match n % 4 {
        0 => Bson::Int32(n as i32),
        1 => Bson::Int64(i64::from(n) << 40),
        2 => Binary { subtype: BinarySubtype::Generic, bytes: n.to_le_bytes().into() }.into(),
        _ => doc! { "site": n % 7, "n": n }.into(),
    };
    (0..DOCUMENTS).map(key).collect()
}

#[track_caller]
fn assert_balanced(sizes: &[usize], case: impl std::fmt::Debug) {
    let (largest, total) = (sizes.iter().max().unwrap(), sizes.iter().sum::<usize>());
    assert!(sizes.len() > 5 && largest * sizes.len() <= 2 * total, "{case:?}: {sizes:?}");
}

#[test]
fn every_strategy_covers_every_shape_once_and_leaves_no_slice_oversized() {
    let with_every_type = [steady(), IdType::minimums(), vec![1.5.into(), true.into()]].concat();
    for keys in [steady(), burst(1), rare_strings(), mixed(), with_every_type] {
        for source in [Simulated::new(keys.clone(), 1), Simulated::new(keys, 2).filtered()] {
            for strategy in BALANCED.into_iter().chain([Strategy::Time]) {
                let sizes = source.sizes(&source.plan(options(strategy)).slices);
                assert!(sizes.len() > 3 && sizes.iter().all(|&it| it < 900), "{sizes:?}");
            }
        }
    }
}

#[test]
fn on_a_burst_the_largest_slice_is_at_most_twice_the_mean() {
    for seed in 0..8 {
        let source = Simulated::new(burst(seed), seed);
        for strategy in BALANCED {
            let slices = source.plan(options(strategy)).slices;
            assert_balanced(&source.sizes(&slices), (seed, strategy));
        }
    }
}

#[test]
fn pagination_is_exact_and_a_preview_of_time_scans_nothing() {
    let source = Simulated::new(steady(), 1);
    let slices = source.plan(PlanOptions { is_preview: true, ..options(Strategy::Time) }).slices;
    assert_eq!((source.scans.get(), slices.len()), (0, 20));
    assert_balanced(&source.sizes(&slices), "time");
    let source = Simulated::new(burst(1), 1);
    assert_eq!(source.sizes(&source.plan(options(Strategy::Pagination)).slices), [300; 20]);
}

#[test]
fn the_plan_stays_spread_when_counts_samples_and_even_the_size_fail() {
    for keys in [steady(), burst(3), rare_strings(), mixed()] {
        for (countable, size) in [(None, Some(6000)), (None, None), (Some(200), Some(6000))] {
            for strategy in BALANCED.into_iter().chain([Strategy::Time]) {
                let source = Simulated { countable, size, ..Simulated::new(keys.clone(), 1) };
                source.failing_samples.set(u32::MAX);
                let slices = source.plan(options(strategy)).slices;
                let sizes = source.sizes(&slices);
                assert!(sizes.iter().all(|&it| it < 600), "{strategy:?}: {sizes:?}");
                if countable.is_none() {
                    assert!(slices.iter().map(|it| it.estimate).sum::<u64>() >= 6000);
                }
            }
        }
    }
}

#[test]
fn a_sample_is_tried_ten_times_and_is_capped_behind_a_match() {
    for (failures, is_paginated) in [(9, false), (10, true)] {
        let source = Simulated::new(steady(), 1);
        source.failing_samples.set(failures);
        let notes = source.plan(options(Strategy::Sample)).notes.concat();
        assert_eq!(*source.samples.borrow(), [(200, true); 10]);
        assert_eq!(notes.contains("pagination"), is_paginated, "{notes}");
    }
    let source = Simulated::new(steady(), 1).filtered();
    source.plan(PlanOptions { percent: 0.005, ..options(Strategy::Sample) });
    assert_eq!(*source.samples.borrow(), [(MAX_MATCHED_SAMPLE, false)]);
}

#[test]
fn auto_says_what_it_chose() {
    let said = |source: Simulated| source.plan(options(Strategy::Auto)).notes.concat();
    assert!(said(Simulated::new(steady(), 1)).contains("by sample: "));
    assert!(said(Simulated::new(steady(), 1).filtered()).contains("by adjusted-time: "));
    assert!(said(Simulated::new(mixed(), 1)).contains("binData keys are sliced by pagination: "));
}

#[test]
fn slices_keep_to_the_floor() {
    let pieces = |documents, percent| SliceSizes::new(documents, percent).pieces;
    assert_eq!([0, 99_999, 199_999, 200_000].map(|it| pieces(it, 100.0)), [1, 1, 1, 2]);
    assert_eq!([100_000_000, 100_000_001].map(|it| pieces(it, 100.0)), [1000, 100]);
    assert_eq!(pieces(100_000, 10.0), 10);
    assert_eq!(pieces(1 << 40, 100.0), PLANNED_SLICES);
    // A size that is far too low must not make one giant slice.
    let source = Simulated { size: Some(3), ..Simulated::new(steady(), 1) };
    assert_balanced(&source.sizes(&source.plan(options(Strategy::Auto)).slices), "stale");
}

#[test]
fn a_chosen_type_is_planned_alone_with_a_warning() {
    let chosen = PlanOptions { id_type: "string".parse().ok(), ..options(Strategy::Auto) };
    let Plan { slices, notes } = Simulated::new(rare_strings(), 1).plan(chosen);
    assert_eq!(slices.iter().map(|it| it.estimate).collect::<Vec<_>>(), [6]);
    assert!(notes[0].contains("--id-type"));
}

#[test]
fn times_that_repeat_are_covered_once() {
    let time = |n: u32| DateTime::from_millis(i64::from(n.saturating_sub(2000) / 50)).into();
    let source = Simulated::new((0..DOCUMENTS).map(time).collect(), 1);
    for strategy in BALANCED.into_iter().chain([Strategy::Time]) {
        assert!(source.sizes(&source.plan(options(strategy)).slices).len() > 5);
    }
}

#[test]
fn a_second_plan_adds_just_what_lies_beyond_the_cut_off() {
    let keys = [steady(), vec![Bson::Null]].concat();
    let before = Simulated::new(keys[1000..3000].iter().chain(keys.last()).cloned().collect(), 1);
    let mut slices = before.plan(options(Strategy::Auto)).slices;
    let cutoffs: Vec<_> = slices.iter().filter_map(|it| it.range.max().cloned()).collect();
    assert!(block_on(plan(&before, options(Strategy::Auto), &cutoffs)).unwrap().slices.is_empty());

    let after = Simulated::new([keys, vec!["new".into()]].concat(), 1);
    let added = block_on(plan(&after, options(Strategy::Auto), &cutoffs)).unwrap().slices;
    assert_eq!(added.iter().map(|it| it.estimate).sum::<u64>(), 3001);
    slices.extend(added);
    after.sizes(&slices);
}
