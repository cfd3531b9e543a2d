//! The planner: which shards to ask, what each reads, and which stages run where.

mod digest;
mod expiry;
mod explain;
mod ids;
mod pushdown;
mod recipe;
mod rewrite;
mod selection;
mod split;
mod straddlers;
mod substitute;

use bson::Bson;
use sonde_model::{CollectionId, DeviceSet, KeyRange, ReadingsSpec, ShardId, TimeRange};

pub use digest::{BUCKET_START, Grain};
pub use expiry::OnExpired;
pub use ids::Ids;
pub use recipe::{Recipe, Subject, Work, viewed};
pub use selection::times;
pub use split::Seam;
pub use straddlers::Straddlers;

use crate::error::Result;
use crate::filter::Filter;
use crate::stage::{Group, Sort, Stage, parse_pipeline};
use crate::value::FieldSet;
use split::{Origin, Split};

/// How many stages one rewrite looks back over, so that planning takes linear time.
const REACH: usize = 50;
/// Summarising this many blocks takes about as long as handing them to another thread.
const FEW_BLOCKS: usize = 500;

pub struct Plan {
    pub recipe: Recipe,
    /// `None` if the collection does not exist.
    pub collection: Option<CollectionId>,
    pub targets: Vec<(ShardId, Vec<KeyRange>)>,
    pub shard_part: ShardPart,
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

/// What every targeted shard does. It is data alone, and holds nothing of the node that made it.
#[derive(Clone, Debug)]
pub struct ShardPart {
    pub input: Input,
    /// The leading `$match`, less the conditions that `input` already meets.
    pub filter: Filter,
    filter_source: Vec<Bson>,
    pub steps: Vec<Step>,
    pub seam: Option<Seam>,
}

#[derive(Clone, Debug)]
pub enum Input {
    Readings(Readings),
    /// The summaries of these readings, as documents. A straddler's comes in fragments.
    Digest(Readings, Grain, Option<Straddlers>),
    /// A plain collection's documents.
    Documents(Ids),
}

#[derive(Clone, Debug)]
pub struct Readings {
    pub spec: ReadingsSpec,
    pub devices: DeviceSet,
    pub time: TimeRange,
    pub needs: FieldSet,
    /// Ranks run backward in time. A sort sees only milliseconds, so one by descending time needs
    /// this to put the latest reading of a millisecond first.
    pub newest_first: bool,
    /// Rows have their time as an int64 of nanoseconds, in place of a date.
    pub has_exact_times: bool,
    pub has_origins: bool,
    /// Summaries may give a device as its key spells it, such as `{id: 2}` for `{id: 2.0}`.
    pub ignores_device_spelling: bool,
    /// For when `time` includes expired hours, and their summaries are not enough.
    expiry_message: expiry::ExpiryMessage,
}

/// How the shards' outputs become one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    Concatenate,
    /// Each shard's rows are in order of rank, after any fragments of groups.
    ByRank,
    /// The shard part's last step is a `$group`, which the merger finishes.
    Groups,
}

impl Input {
    pub fn readings(&self) -> Option<&Readings> {
        match self {
            Self::Readings(readings) | Self::Digest(readings, ..) => Some(readings),
            Self::Documents(_) => None,
        }
    }

    /// Whether it is sure to be a few devices' few hours.
    pub fn is_small(&self) -> bool {
        let Some(Readings { devices, time, .. }) = self.readings() else { return false };
        let (first, last) = time.hours();
        let hours = usize::try_from(last.0 - first.0 + 1).unwrap_or(0);
        let is_point = |range: &KeyRange| range.max.as_bytes().starts_with(range.min.as_bytes());
        !devices.is_all()
            && devices.ranges().len().saturating_mul(hours) <= FEW_BLOCKS
            && devices.ranges().iter().all(is_point)
    }
}

impl ShardPart {
    /// The `$group` whose straddlers the merger finishes.
    pub fn seamed_group(&self) -> Option<(&Seam, &Group)> {
        let seam = self.seam.as_ref()?;
        Some((seam, self.steps[seam.step].as_group()?))
    }

    pub fn is_limited(&self) -> bool {
        self.steps.last().is_some_and(|step| matches!(step.stage, Stage::Limit(_)))
    }
}

impl Step {
    pub fn as_group(&self) -> Option<&Group> {
        if let Stage::Group(group) = &self.stage { Some(group) } else { None }
    }

    pub fn as_sort(&self) -> Option<&Sort> {
        if let Stage::Sort(sort) = &self.stage { Some(sort) } else { None }
    }
}

impl Plan {
    pub fn new(recipe: Recipe) -> Result<Self> {
        let (pipeline, variables) = match &*recipe.work {
            Work::Pipeline(pipeline, variables)
            | Work::WithOrigins(pipeline, variables)
            | Work::Export(pipeline, variables) => (pipeline, variables),
            &Work::SummaryByDevice(time) => {
                return Self::summary_by_device(recipe, time);
            }
        };
        let stages = parse_pipeline(pipeline, &variables.for_reparse())?.into_iter().zip(pipeline);
        let steps = stages.map(|(stage, source)| Step { stage, source: vec![source.clone()] });
        let mut steps = rewrite::simplify(steps);
        let (mut filter, filter_source) = rewrite::take_filter(&mut steps);

        let Subject { collection, is_view, is_job_output, .. } = &recipe.subject;
        let collection = collection.as_ref();
        let mut input = match collection.and_then(|collection| collection.spec.as_ref()) {
            Some(spec) if *is_view => {
                Input::Digest(Readings::of_buckets(spec, &filter, &steps), Grain::Bucket, None)
            }
            Some(spec) => Input::Readings(Readings {
                has_exact_times: matches!(*recipe.work, Work::Export(..)),
                has_origins: matches!(*recipe.work, Work::Export(..) | Work::WithOrigins(..)),
                ..Readings::new(spec, &mut filter, &mut steps)
            }),
            None => Input::Documents(Ids::new(&filter, *is_job_output)),
        };
        input.fit_to_retention(&recipe.subject, pipeline)?;
        let targets = collection.map_or_else(Vec::new, |collection| match input.readings() {
            Some(readings) => collection.target(&readings.devices, readings.time),
            None => collection.target(&DeviceSet::all(), TimeRange::ALL),
        });
        let origin = match &input {
            Input::Readings(readings) => Origin {
                device_fields: Some(&readings.spec.device_fields[..]).filter(|it| !it.is_empty()),
                time_field: Some(&readings.spec.time_field),
                straddlers: Straddlers::of(readings, &targets),
            },
            _ => Origin::default(),
        };
        let Split { shard_steps: steps, seam, merge, merger_steps: merger_part } =
            split::split(steps, origin, targets.len());
        let shard_part = ShardPart { input, filter, filter_source, steps, seam };
        let collection = collection.map(|found| found.id);
        Ok(Self { recipe, collection, targets, shard_part, merge, merger_part })
    }

    /// The `$group` that the shards start and the merger finishes.
    pub fn unfinished_group(&self) -> Option<&Group> {
        self.shard_part.steps.last()?.as_group().filter(|_| self.merge == Merge::Groups)
    }
}

impl Readings {
    /// Takes from `filter` the conditions that the time range stands for.
    fn new(spec: &ReadingsSpec, filter: &mut Filter, steps: &mut [Step]) -> Self {
        // Readings are ranked by time already, so a `$top` by time is a `$first` or `$last`.
        if let Some(Step { stage: Stage::Group(group @ Group { order: None, .. }), .. }) =
            steps.first_mut()
        {
            for accumulator in &mut group.accumulators {
                if let Some(edge) = accumulator.as_first_or_last(&spec.time_field) {
                    *accumulator = edge;
                }
            }
        }
        let devices = selection::devices(filter, spec);
        let time = selection::take_time(filter, &spec.time_field);
        let needs = needs(filter, steps);
        let sort = steps.first().and_then(|s| s.as_sort().or_else(|| s.as_group()?.order.as_ref()));
        let mut keys = sort.into_iter().flat_map(|sort| &sort.keys);
        let newest_first = keys.any(|key| key.descending && key.path.as_str() == spec.time_field);
        Self { newest_first, ..Self::within(spec.clone(), devices, time, needs) }
    }

    fn within(spec: ReadingsSpec, devices: DeviceSet, time: TimeRange, needs: FieldSet) -> Self {
        let (newest_first, has_exact_times, has_origins, ignores_device_spelling, expiry_message) =
            Default::default();
        Self {
            spec,
            devices,
            time,
            needs,
            newest_first,
            has_exact_times,
            has_origins,
            ignores_device_spelling,
            expiry_message,
        }
    }
}

/// The fields of its input that a pipeline reads.
fn needs(filter: &Filter, steps: &[Step]) -> FieldSet {
    let mut needs = FieldSet::default();
    filter.add_fields_read(&mut needs);
    if steps.iter().all(|step| step.stage.add_fields_read(&mut needs)) {
        needs.add_everything();
    }
    needs
}
