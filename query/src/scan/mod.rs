//! Reads one shard's readings by the cheapest route that is exact.
//!
//! A [`Scan`] tries these sources for each block, and passes on only what a source cannot decide:
//!
//! 1. The block's summary may show that no reading matches, or may answer for them all.
//! 2. The summaries of its days, hours and five minutes get the same chance, where they are stored.
//! 3. The rest is decoded as a `table`, and is filtered and accumulated a column at a time. A value
//!    that columns cannot express, such as one inside an array, goes to the row-wise evaluator.
//!
//! Take a device's average from 10:00 until 11:12. The hourly summary answers for 10:00 to 11:00,
//! two 5-minute summaries answer until 11:10, and only the last two minutes use raw readings.
//!
//! Tables also go through the pipeline's first stages, as far as those can run on columns.
//!
//! | Entry point | Gives |
//! |---|---|
//! | [`Scan::group`] in `aggregate/` | The groups of a `$group` |
//! | [`Scan::top`] in `top` | The first k documents in some order |
//! | [`Scan::rows`] in `rows` | Documents |
//! | [`Scan::encoded_rows`] in `encoded` | Documents as BSON |
//! | [`Scan::summary_rows`] in `summary_rows/` | Summaries as documents |
//! | [`documents()`] | A plain collection's documents, which have no summaries |
//!
//! | Evaluates | On devices | On summaries (`summaries`, `summary_view`) | On tables |
//! |---|---|---|---|
//! | A filter | `devices` | `prune` | `mask` |
//! | An expression | | `bounds` | `evaluate`, and `calendar` for one of the time |
//!
//! `layout` finds a field's columns, `columns` makes a vector of them,
//! `rank` orders readings, `partitions` gathers each device's
//! readings for a window, `resample/` reduces them to intervals, `batch` filters readings that are not
//! stored, `parallel` spreads a long scan over threads, and `stats` counts what was
//! read.

mod aggregate;
mod batch;
mod bounds;
mod calendar;
mod columns;
mod devices;
mod documents;
mod encoded;
mod evaluate;
mod layout;
mod mask;
mod parallel;
mod partitions;
mod prune;
mod rank;
mod resample;
mod rows;
mod stages;
mod stats;
mod summaries;
mod summary_rows;
mod summary_view;
mod table;
mod top;

use std::borrow::Cow;

use itertools::Itertools;
use sonde_engine::{Blocks, Snapshot};
use sonde_model::{CollectionId, DeviceSet, Period, Projection};

pub use batch::BatchFilter;
pub use devices::device_document;
pub use documents::documents;
pub use stats::{Counter, QueryStats, StatsDelta};
pub use summary_rows::merge_partial_summaries;

use crate::error::Result;
use crate::filter::Filter;
use crate::plan::{self, ScanSpec, SplitDevices, Step};
use crate::stage::StageContext;

use layout::Paths;
use stages::TableStages;
use table::TableContext;

/// Trying this many periods costs less than asking the device index which of them to try.
const FEW_PERIODS: usize = 16;

/// What a scan needs of the query that runs it.
#[derive(Clone, Copy)]
pub struct ScanHost<'a> {
    pub context: &'a dyn StageContext,
    pub stats: &'a QueryStats,
    pub split_devices: Option<&'a SplitDevices>,
    /// How many threads a long scan may use.
    pub threads: usize,
}

pub struct Scan<'a> {
    snapshot: &'a Snapshot<'a>,
    collection: CollectionId,
    readings: &'a ScanSpec,
    /// Those of the plan's devices that the filter may match.
    devices: Cow<'a, DeviceSet>,
    stages: TableStages<'a>,
    host: &'a dyn StageContext,
    stats: &'a QueryStats,
    threads: usize,
    paths: Paths<'a>,
    split_devices: Option<&'a SplitDevices>,
    context: TableContext<'a>,
    /// The columns that the pipeline names, which are all that is read of a summary.
    named: Projection,
}

impl<'a> Scan<'a> {
    /// `steps` are those that its readings go on to.
    pub fn new(
        snapshot: &'a Snapshot<'a>,
        collection: CollectionId,
        readings: &'a ScanSpec,
        steps: &'a [Step],
        ScanHost { context, stats, split_devices, threads }: ScanHost<'a>,
    ) -> Result<Self> {
        let matching = devices::matching(snapshot, collection, readings)?;
        Ok(Self {
            snapshot,
            collection,
            readings,
            devices: matching.map_or(Cow::Borrowed(&readings.devices), Cow::Owned),
            stages: TableStages::new(steps, &readings.spec),
            host: context,
            stats,
            threads,
            paths: Paths::new(readings),
            split_devices,
            context: TableContext::new(readings, context),
            named: readings.fields.named(),
        })
    }

    /// How many of its steps the scan runs itself, before it groups, sorts or makes documents.
    pub fn steps_taken(&self) -> usize {
        self.stages.len()
    }

    fn filter(&self) -> &'a Filter {
        &self.readings.filter
    }

    fn time_field(&self) -> &'a str {
        &self.readings.spec.time_field
    }

    /// The periods that hold readings and whose times the filter allows, ascending.
    fn stored_periods(&self) -> Result<Vec<Period>> {
        let mut periods = self.snapshot.periods(self.collection, self.readings.time)?;
        periods.retain(|it| !plan::times(self.filter(), self.time_field(), it.time()).is_empty());
        Ok(periods)
    }

    /// The stored periods in which the selected devices may have readings, in order of rank.
    fn periods(&self) -> Result<Vec<Period>> {
        let mut periods = if self.devices.is_empty() { Vec::new() } else { self.stored_periods()? };
        if periods.len() > FEW_PERIODS && !self.devices.is_all() {
            let index = self.snapshot.device_index(self.collection, &self.devices)?;
            periods.retain(|period| {
                index.iter().any(|(_, first, last)| period.touches((first, last)))
            });
        }
        if self.readings.newest_first {
            periods.reverse();
        }
        Ok(periods)
    }

    /// The blocks of `devices` in `periods`, a segment or a part of the head at a time.
    fn blocks<'s>(
        &'s self,
        periods: Vec<Period>,
        devices: &'s DeviceSet,
    ) -> impl Iterator<Item = Result<Blocks<'s>>> + Send {
        let Self {
            snapshot,
            collection,
            readings,
            host,
            context: TableContext { projection, .. },
            ..
        } = self;
        let scan = move |period: Period| -> Result<_> {
            self.stats.add(Counter::Periods, 1);
            host.check()?;
            Ok(snapshot.scan(*collection, period, devices, readings.time, projection)?)
        };
        periods.into_iter().map(scan).flatten_ok().map(|blocks| host.check().and(Ok(blocks??)))
    }
}
