//! A plan, for people.

use bson::{Bson, Document, doc};

use super::{Merge, Plan, Step};

impl Plan {
    pub fn describe(&self) -> Document {
        let sources = |steps: &[Step]| -> Vec<Bson> {
            steps.iter().flat_map(|step| step.source.clone()).collect()
        };
        let part = &self.shard_part;
        let shards_part = [part.filter_source.clone(), sources(&part.steps)].concat();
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
        let targeted = part.input.readings().is_none_or(|readings| !readings.devices.is_all());
        let shards: Vec<i64> = self.targets.iter().map(|(shard, _)| shard.0.into()).collect();
        doc! {
            "targeted": targeted,
            "shards": shards,
            "shardsPart": shards_part,
            "mergerPart": merger_part,
            "mergeType": merge_type,
        }
    }
}
