//! Conversions for the messages of `sharding.proto`.

use bson::{Bson, Document};

use super::messages::all;
use crate::documents::to_json;
use crate::operations::{
    BalancerStatus, Bounds, ChunkStatus, Drain, Kind, MoveStatus, Result, ZoneStatus,
};
use crate::v1;

pub fn bound(json: &str) -> Result<Document> {
    match sonde_ingest::parse_json(json) {
        Ok(Bson::Document(bound)) => Ok(bound),
        _ => Err(Kind::Invalid.error(format!(
            r#"the bound `{json}` is not a JSON object; write it like {{"deviceId": "pump-7"}}"#
        ))),
    }
}

pub fn optional_bound(json: &str) -> Result<Option<Document>> {
    (!json.is_empty()).then(|| bound(json)).transpose()
}

impl From<Bounds> for v1::KeyRange {
    fn from(Bounds { min, max }: Bounds) -> Self {
        Self { min_json: to_json(min, false), max_json: to_json(max, false) }
    }
}

impl From<ChunkStatus> for v1::Chunk {
    fn from(ChunkStatus { bounds, shard, zone, weight, .. }: ChunkStatus) -> Self {
        let tally = weight.stats.totals;
        Self {
            range: Some(bounds.into()),
            shard: shard.0,
            zone,
            readings: tally.readings,
            documents: tally.documents,
            bytes: tally.bytes,
            writes: weight.writes[0],
        }
    }
}

impl From<ZoneStatus> for v1::ZoneRange {
    fn from(ZoneStatus { collection, zone, bounds, shards, misplaced }: ZoneStatus) -> Self {
        Self {
            collection: collection.to_string(),
            zone,
            range: Some(bounds.into()),
            shards: shards.into_iter().map(|shard| shard.0).collect(),
            misplaced: misplaced as u32,
        }
    }
}

impl From<BalancerStatus> for v1::Balancer {
    fn from(status: BalancerStatus) -> Self {
        Self {
            on: status.is_on,
            chunk_size: status.chunk_size,
            under_way: all(status.under_way),
            recent: all(status.recent),
            moves: status.moves,
            bytes_moved: status.bytes_moved,
            drains: all(status.drains),
        }
    }
}

impl From<MoveStatus> for v1::Move {
    fn from(status: MoveStatus) -> Self {
        Self {
            collection: status.collection,
            range: Some(status.bounds.into()),
            from: status.from.0,
            to: status.to.0,
            reason: status.reason,
            ended_millis: status.ended.map(|at| at.timestamp_millis()),
            bytes: status.bytes,
            failure: status.failure,
        }
    }
}

impl From<Drain> for v1::Drain {
    fn from(Drain { shard, chunks, waiting_for }: Drain) -> Self {
        Self { shard: shard.0, chunks: chunks as u32, waiting_for }
    }
}
