//! The planner: which shards to ask, what each reads, and which stages run where. It does no I/O.
//!
//! [`Plan::new`] takes these steps, shown here for the ten hottest devices of one hour:
//!
//! | Step | Files | `[$sort by time, $match on time, $group by device, $sort, $limit: 10]` |
//! |---|---|---|
//! | Simplify the stages | `rewrite`, `pushdown`, `substitute` | The `$match` goes first, the `$group` absorbs the sort before it, and the other sort learns its limit |
//! | Choose the [`Input`] | `input`, `selection`, `ids` | The `$match` becomes a time range, and only the named columns are read |
//! | Apply retention | `expiry` | The range is checked against what has expired |
//! | Find the shards | `routing` | Those with a chunk of that hour |
//! | Divide the stages | `split` | Each shard groups, sorts and sends 10 rows. The merger keeps 10 |
//!
//! A plan is not sent between nodes. Another node is sent its [`Query`], its [`CollectionInfo`] and
//! a share of its [`Routing`], and makes the same plan of them whatever its own catalog says.
//!
//! `query/tests/plans/` has recorded examples.

mod expiry;
mod explain;
mod ids;
mod input;
mod pushdown;
mod query;
mod rewrite;
mod routing;
mod selection;
mod split;
mod substitute;

use std::sync::Arc;

use bson::Bson;
use sonde_model::MILLI_NANOS;

pub use ids::IdScan;
pub use input::{BUCKET_START, Grain, Input, ScanSpec, whole_buckets};
pub use query::{CollectionInfo, OnExpired, Query, QueryKind, viewed};
pub use routing::{Routing, SplitDevices};
pub use selection::times;

use crate::error::Result;
use crate::stage::resample::Resample;
use crate::stage::{Group, Sort, Stage, parse_pipeline};
use split::GroupSplit;

/// How many stages one rewrite looks back over, so that planning takes linear time.
const MAX_LOOKBACK: usize = 50;

pub struct Plan {
    pub query: Arc<Query>,
    pub collection: CollectionInfo,
    pub input: Input,
    pub routing: Routing,
    /// The stages of the pipeline that `input` stands for.
    input_source: Vec<Bson>,
    /// What each shard does with its input.
    pub shard_part: Vec<Step>,
    pub group_split: Option<GroupSplit>,
    pub merge: Merge,
    /// What the merger does with the merged rows.
    pub merger_part: Vec<Step>,
}

/// A stage, and the stages of the pipeline that it stands for.
#[derive(Clone, Debug)]
pub struct Step {
    pub stage: Stage,
    pub source: Vec<Bson>,
}

/// How the shards' outputs become one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Concatenate,
    /// Each shard's rows are in order of rank, after any groups of split devices.
    ByRank,
    /// The shard part's last step is a `$group`, which the merger finishes.
    Groups,
}

impl Step {
    pub fn as_group(&self) -> Option<&Group> {
        if let Stage::Group(group) = &self.stage { Some(group) } else { None }
    }

    pub fn as_resample(&self) -> Option<&Resample> {
        if let Stage::Resample(resample) = &self.stage { Some(resample) } else { None }
    }

    pub fn as_sort(&self) -> Option<&Sort> {
        if let Stage::Sort(sort) = &self.stage { Some(sort) } else { None }
    }
}

impl Plan {
    /// `route` finds the shards that hold the input.
    pub fn new(
        query: Arc<Query>,
        collection: CollectionInfo,
        route: impl FnOnce(&Input) -> Routing,
    ) -> Result<Self> {
        let stages = parse_pipeline(&query.stages, &query.variables.for_reparse())?;
        let step = |(stage, source): (Stage, &Bson)| Step { stage, source: vec![source.clone()] };
        let mut steps = rewrite::simplify(stages.into_iter().zip(&query.stages).map(step));
        rewrite::bind_resample(&mut steps, &collection)?;
        let (mut input, input_source) = Input::choose(&query, &collection, &mut steps);
        input.fit_to_retention(&query, &collection)?;
        if let Some((readings, resample)) =
            input.readings().zip(steps.iter().find_map(Step::as_resample))
        {
            readings.check_summaries(resample.grid.start().saturating_mul(MILLI_NANOS))?;
        }
        let merge = match query.kind {
            QueryKind::SummaryByDevice(_) => Merge::ByRank,
            _ => Merge::Concatenate,
        };
        let mut plan = Self {
            routing: route(&input),
            query,
            collection,
            input,
            input_source,
            shard_part: steps,
            group_split: None,
            merge,
            merger_part: Vec::new(),
        };
        plan.split();
        Ok(plan)
    }

    /// The shard part's last step, if it is a `$group` that the merger finishes.
    pub fn partial_group(&self) -> Option<(usize, &Group)> {
        let group = self.shard_part.last()?.as_group().filter(|_| self.merge == Merge::Groups)?;
        Some((self.shard_part.len() - 1, group))
    }

    /// The step, if any, that is a `$group` of which the merger finishes only the split devices.
    pub fn split_group(&self) -> Option<(usize, &Group)> {
        let step = self.group_split.as_ref()?.step;
        Some((step, self.shard_part[step].as_group()?))
    }

    /// Whether the merger only passes on the shards' rows.
    pub fn passes_readings_on(&self) -> bool {
        matches!(self.input, Input::Readings(_))
            && self.merge != Merge::Groups
            && self.group_split.is_none()
            && self.merger_part.is_empty()
    }

    pub fn shards_have_limit(&self) -> bool {
        self.shard_part.last().is_some_and(|step| matches!(step.stage, Stage::Limit(_)))
    }
}
