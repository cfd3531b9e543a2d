//! Describes a plan, for explain.

use bson::{Bson, Document, doc};
use sonde_model::{DeviceSet, MAX_TIME, MIN_TIME, Projection, TimeRange};

use super::{Input, Merge, Plan, ScanSpec, Step};
use crate::value::date;

impl Plan {
    pub fn describe(&self) -> Document {
        let sources = |steps: &[Step]| -> Vec<Bson> {
            steps.iter().flat_map(|step| step.source.clone()).collect()
        };
        let shards_part = [self.input_source.clone(), sources(&self.shard_part)].concat();
        let mut merger_part = sources(&self.merger_part);
        let merge_type = match self.merge {
            Merge::Concatenate => "concatenate",
            Merge::ByRank => "mergeSorted",
            Merge::Groups => {
                merger_part.splice(..0, shards_part.last().cloned());
                "mergeGroups"
            }
        };
        // A plain collection is on one shard.
        let targeted = self.input.readings().is_none_or(ScanSpec::is_targeted);
        let shards: Vec<i64> =
            self.routing.targets.iter().map(|(shard, _)| shard.0.into()).collect();
        doc! {
            "targeted": targeted,
            "shards": shards,
            "reads": self.input.describe(),
            "shardsPart": shards_part,
            "mergerPart": merger_part,
            "mergeType": merge_type,
        }
    }
}

impl Input {
    fn describe(&self) -> String {
        match self {
            Self::Readings(readings) => readings.describe(),
            Self::Summaries(readings, _) => format!("summaries of {}", readings.describe()),
            Self::Documents(ids) if ids.is_all() => "all documents".into(),
            Self::Documents(_) => "the documents whose _id can match".into(),
        }
    }
}

impl ScanSpec {
    /// Whether the shard key rules out some keys, wherever the chunks happen to be cut.
    fn is_targeted(&self) -> bool {
        self.spec.ranges(&self.devices, self.time)
            != self.spec.ranges(&DeviceSet::all(), TimeRange::ALL)
    }

    fn describe(&self) -> String {
        let fields = match self.fields.projection() {
            Projection::All => "all fields".into(),
            Projection::Only(paths) if paths.is_empty() => "no fields".into(),
            Projection::Only(paths) => {
                Vec::from_iter(paths.iter().map(ToString::to_string)).join(", ")
            }
        };
        let devices = match self.devices.ranges().len() {
            _ if self.devices.is_all() => "all devices".into(),
            1 => "1 device or range of devices".into(),
            count => format!("{count} devices or ranges of devices"),
        };
        let text = |time: i64| date(time).try_to_rfc3339_string().unwrap_or_default();
        let time = match (self.time.first, self.time.last) {
            _ if self.time.is_empty() => "at no time".into(),
            (MIN_TIME, MAX_TIME) => "at any time".into(),
            (MIN_TIME, last) => format!("before {}", text(last + 1)),
            (first, MAX_TIME) => format!("from {}", text(first)),
            (first, last) => format!("from {} until {}", text(first), text(last + 1)),
        };
        format!("{fields}; for {devices}; {time}")
    }
}
