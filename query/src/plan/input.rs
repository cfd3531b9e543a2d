//! What a shard reads, before any stage runs.

use bson::Bson;
use sonde_model::{BUCKET_NANOS, DeviceSet, KeyRange, ReadingsSpec, TimeRange, Width};

use super::ids::IdScan;
use super::query::{CollectionInfo, OnExpired, Query, QueryKind, viewed};
use super::{Step, rewrite, selection};
use crate::filter::Filter;
use crate::stage::{Group, Stage};
use crate::value::{FieldPath, FieldSet};

pub const BUCKET_START: &str = "bucketStart";

/// Summarising this many hourly blocks takes about as long as handing them to another thread.
const FEW_BLOCKS: usize = 500;

pub enum Input {
    Readings(ScanSpec),
    /// The summaries of these readings, as documents.
    Summaries(ScanSpec, Grain),
    /// A plain collection's documents.
    Documents(IdScan),
}

/// How much of a device's time one summary row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grain {
    Bucket,
    Whole,
}

/// Which readings to scan, and in what form.
pub struct ScanSpec {
    pub spec: ReadingsSpec,
    pub kind: QueryKind,
    pub devices: DeviceSet,
    pub time: TimeRange,
    /// The leading `$match`, less the conditions that `time` stands for.
    pub filter: Filter,
    pub fields: FieldSet,
    /// Ranks run backward in time. A sort sees only milliseconds, so one by descending time needs
    /// this to put the latest reading of a millisecond first.
    pub newest_first: bool,
    /// Summaries may give a device as its key spells it, such as `{id: 2}` for `{id: 2.0}`.
    pub ignores_device_spelling: bool,
    /// What to say if `time` includes expired hours, and their summaries are not enough.
    pub(super) expiry_message: ExpiryMessage,
}

#[derive(Default)]
pub(super) struct ExpiryMessage {
    pub needed_by: String,
    pub collection: String,
    pub remedy: &'static str,
}

impl Input {
    /// Takes the leading `$match` from `steps` if the input applies it, and returns it as written.
    pub(super) fn choose(
        query: &Query,
        collection: &CollectionInfo,
        steps: &mut Vec<Step>,
    ) -> (Self, Vec<Bson>) {
        let (filter, source) = rewrite::take_filter(steps);
        let Some(spec) = &collection.spec else {
            return (Self::Documents(IdScan::new(filter, collection.is_job_output)), source);
        };
        let ignores_device_spelling = matches!(query.on_expired, OnExpired::Delete);
        let mut scan =
            ScanSpec { kind: query.kind, ignores_device_spelling, ..ScanSpec::new(spec) };
        if let QueryKind::SummaryByDevice(time) = query.kind {
            scan.time = time;
            scan.fields.add_everything();
            (Self::Summaries(scan, Grain::Whole), source)
        } else if viewed(&collection.name).is_some() {
            // The filter is of the view's rows, so it stays a step.
            scan.select_buckets(&filter, steps);
            steps.insert(0, Step { stage: Stage::Match(filter), source });
            (Self::Summaries(scan, Grain::Bucket), Vec::new())
        } else {
            scan.select_readings(filter, steps);
            (Self::Readings(scan), source)
        }
    }

    pub fn readings(&self) -> Option<&ScanSpec> {
        match self {
            Self::Readings(readings) | Self::Summaries(readings, _) => Some(readings),
            Self::Documents(_) => None,
        }
    }

    /// Whether it is sure to be a few devices' few hours.
    pub fn is_small(&self) -> bool {
        let Some(ScanSpec { devices, time, .. }) = self.readings() else { return false };
        let (first, last) = time.hours();
        let hours = usize::try_from(last.0 - first.0 + 1).unwrap_or(0);
        let is_point = |range: &KeyRange| range.max.as_bytes().starts_with(range.min.as_bytes());
        !devices.is_all()
            && devices.ranges().len().saturating_mul(hours) <= FEW_BLOCKS
            && devices.ranges().iter().all(is_point)
    }
}

impl ScanSpec {
    /// Of all readings, and none of their fields.
    pub fn new(spec: &ReadingsSpec) -> Self {
        Self {
            spec: spec.clone(),
            kind: QueryKind::Pipeline,
            devices: DeviceSet::all(),
            time: TimeRange::ALL,
            filter: Filter::And(Vec::new()),
            fields: FieldSet::default(),
            newest_first: false,
            ignores_device_spelling: false,
            expiry_message: ExpiryMessage::default(),
        }
    }

    /// Narrows the scan to the readings that `filter` may match, and the fields that are read.
    fn select_readings(&mut self, mut filter: Filter, steps: &mut [Step]) {
        let time_field = &self.spec.time_field;
        // Readings are ranked by time already, so a `$top` by time is a `$first` or `$last`.
        if let Some(Step { stage: Stage::Group(group @ Group { order: None, .. }), .. }) =
            steps.first_mut()
        {
            for accumulator in &mut group.accumulators {
                if let Some(simpler) = accumulator.as_first_or_last(time_field) {
                    *accumulator = simpler;
                }
            }
        }
        self.devices = selection::devices(&filter, &self.spec);
        self.time = selection::take_time(&mut filter, time_field);
        self.fields = fields_read(&filter, steps);
        self.filter = filter;
        let sort = steps.first().and_then(|s| s.as_sort().or_else(|| s.as_group()?.order.as_ref()));
        let mut keys = sort.into_iter().flat_map(|sort| &sort.keys);
        self.newest_first = keys.any(|key| key.descending && key.path.as_str() == time_field);
    }

    /// Narrows the scan to the readings behind the rows of the view that `filter` may match.
    fn select_buckets(&mut self, filter: &Filter, steps: &[Step]) {
        let is_renamed = |field: &String| {
            matches!(FieldPath::lenient(field).stored().root(), "_id" | "count" | BUCKET_START)
        };
        if !self.spec.device_fields.iter().any(is_renamed) {
            self.devices = selection::devices(filter, &self.spec);
        }
        let starts = selection::times(filter, BUCKET_START, TimeRange::ALL);
        self.time = whole_buckets(TimeRange { first: starts.first + BUCKET_NANOS - 1, ..starts });
        self.fields = fields_read(filter, steps);
        // A name that ends in an underscore may be that of a stored field which the view renames.
        let may_be_renamed =
            |path: &FieldPath| path.as_str().split('.').any(|it| it.ends_with('_'));
        if self.fields.paths().iter().any(may_be_renamed) {
            self.fields.add_everything();
        }
    }
}

/// The fields of its input that a pipeline reads.
fn fields_read(filter: &Filter, steps: &[Step]) -> FieldSet {
    let mut fields = FieldSet::default();
    filter.add_fields_read(&mut fields);
    if steps.iter().all(|step| step.stage.add_fields_read(&mut fields)) {
        fields.add_everything();
    }
    fields
}

/// The 5-minute buckets that a range touches.
pub fn whole_buckets(time: TimeRange) -> TimeRange {
    let [first, last] = [time.first, time.last].map(|time| Width::Bucket.start(time));
    TimeRange { first, last: last + (BUCKET_NANOS - 1) }
}
