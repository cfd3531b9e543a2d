//! Plans whose rows are summaries: the `.buckets` view, and a job's default output.

use sonde_model::{BUCKET_NANOS, DeviceSet, ReadingsSpec, Span, TimeRange};

use super::{Input, Merge, Plan, Readings, Recipe, ShardPart, Step, Straddlers, selection};
use crate::error::Result;
use crate::filter::Filter;
use crate::value::{FieldPath, FieldSet};

pub const BUCKET_START: &str = "bucketStart";

/// How much of a device's time one row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grain {
    Bucket,
    Whole,
}

impl Plan {
    pub(super) fn summary_by_device(recipe: Recipe, time: TimeRange) -> Result<Self> {
        let (devices, mut needs) = (DeviceSet::all(), FieldSet::default());
        let collection = recipe.subject.collection.as_ref().filter(|found| found.spec.is_some());
        let spec = collection.and_then(|found| found.spec.clone()).unwrap_or_default();
        let targets = collection.map_or_else(Vec::new, |it| it.target(&devices, time));
        needs.add_everything();
        let mut readings = Readings::within(spec, devices, time, needs);
        readings.include_expired(super::expiry::ExpiryMessage::of_job(&recipe.subject))?;
        let straddlers = Straddlers::of(&readings, &targets);
        Ok(Self {
            collection: collection.map(|found| found.id),
            targets,
            shard_part: ShardPart {
                input: Input::Digest(readings, Grain::Whole, straddlers),
                filter: Filter::And(Vec::new()),
                filter_source: Vec::new(),
                steps: Vec::new(),
                seam: None,
            },
            merge: Merge::ByRank,
            merger_part: Vec::new(),
            recipe,
        })
    }
}

impl Readings {
    /// Those behind the rows of the view that `filter` may match.
    pub(super) fn of_buckets(spec: &ReadingsSpec, filter: &Filter, steps: &[Step]) -> Self {
        let is_renamed = |field: &String| {
            matches!(FieldPath::lenient(field).stored().root(), "_id" | "count" | BUCKET_START)
        };
        let devices = match spec.device_fields.iter().any(is_renamed) {
            true => DeviceSet::all(),
            false => selection::devices(filter, spec),
        };
        let starts = selection::times(filter, BUCKET_START, TimeRange::ALL);
        let time = TimeRange {
            first: Span::Bucket.start(starts.first + BUCKET_NANOS - 1),
            last: Span::Bucket.start(starts.last) + BUCKET_NANOS - 1,
        };
        let mut needs = super::needs(filter, steps);
        // Such a name may stand for a stored field that had to give way.
        if needs.paths().iter().any(|path| path.as_str().split('.').any(|n| n.ends_with('_'))) {
            needs.add_everything();
        }
        Self::within(spec.clone(), devices, time, needs)
    }
}
