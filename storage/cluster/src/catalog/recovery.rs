//! The catalog of the cluster that one surviving node becomes.
//!
//! Its replicas may each be behind by a different amount, so the chunk map is made to fit what they
//! hold. A range that none of them holds whole becomes a [`Loss`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sonde_model::{CollectionId, KeyRange, ShardId};

use super::{Catalog, Collection, Loss, Placement};
use crate::clock;
use crate::error::Result;
use crate::ids::{GroupId, MemberId, NodeId};

/// More ids than the lost nodes can have given out unseen. Shards may know of some as epochs.
const SKIPPED_IDS: u32 = 1 << 16;

/// For each shard with a whole replica: the ranges that it holds of each collection that it knows.
pub(crate) type Holdings = BTreeMap<ShardId, BTreeMap<CollectionId, Vec<KeyRange>>>;

/// `kept` are the shards of which the node has any replica, whole or not.
pub(crate) fn recovered(
    old: Catalog,
    node: NodeId,
    kept: &BTreeSet<ShardId>,
    holdings: &Holdings,
) -> Result<Catalog> {
    let generation = old.stamp();
    let mut new = Catalog { version: 0, last_removal: 0, generation, ..old };
    let former = std::mem::replace(&mut new.cluster_id, clock::object_id().to_hex());
    new.former_ids.push(former);
    new.next_id += SKIPPED_IDS;
    new.nodes.retain(|it| it.id == node);
    new.nodes.iter_mut().for_each(|it| it.is_leaving = false);
    new.balancing.migrations.clear();
    for placement in &mut new.placements {
        let is_kept = matches!(placement.group, GroupId::Shard(shard) if kept.contains(&shard));
        let member = placement.member_on(node).filter(|_| is_kept);
        *placement =
            Placement::new(placement.group, member.unwrap_or(MemberId::new(node, generation)));
    }
    // The new catalog's log starts again from 0.
    for record in new.records.iter_mut().map(Arc::make_mut) {
        (record.created, record.version) = (0, 0);
    }
    for collection in Vec::from(new.collections.clone()) {
        let mut collection = Collection::clone(&collection);
        let missing = fit_chunks(&mut collection, holdings, generation);
        if !missing.is_empty() {
            let loss = loss_of(&collection, missing, new.record(collection.name.as_str()));
            new.add_record(collection.name.as_str(), &loss)?;
        }
        new.collections.put(Arc::new(collection));
    }
    Ok(new)
}

/// Gives each chunk to a shard that holds it. Returns those that none does, each with its shard.
fn fit_chunks(
    collection: &mut Collection,
    holdings: &Holdings,
    stamp: u32,
) -> Vec<(ShardId, KeyRange)> {
    let (id, Some(map)) = (collection.id, &mut collection.chunks) else { return Vec::new() };
    let held =
        Vec::from_iter(holdings.iter().filter_map(|(&shard, all)| Some((shard, all.get(&id)?))));
    let is_as_first_cut = map.chunks().iter().all(|it| it.stamp == map.chunks()[0].stamp)
        && held.iter().all(|it| !it.1.is_empty());
    for range in held.iter().flat_map(|it| it.1) {
        [&range.min, &range.max].into_iter().for_each(|point| map.split(point, stamp));
    }
    let mut missing = Vec::new();
    for chunk in map.chunks().to_vec() {
        let holders = held.iter().filter(|it| it.1.iter().any(|range| range.covers(&chunk.range)));
        let holder = holders.map(|it| it.0).max_by_key(|&shard| shard == chunk.shard);
        let is_missing = match (holdings.get(&chunk.shard), holder) {
            (None, _) => true,
            // A shard adopts its ranges with their first write, so until then they are empty, unless
            // one has moved there since.
            (Some(own), None) => own.contains_key(&id) || !is_as_first_cut,
            (Some(_), Some(_)) => false,
        };
        holder.into_iter().for_each(|holder| map.reassign(&chunk.range, holder, stamp));
        missing.extend(is_missing.then_some((chunk.shard, chunk.range)));
    }
    missing
}

fn loss_of(
    collection: &Collection,
    missing: Vec<(ShardId, KeyRange)>,
    earlier: Option<&Loss>,
) -> Loss {
    let (shards, mut ranges): (BTreeSet<_>, Vec<_>) = missing.into_iter().unzip();
    ranges.extend(earlier.iter().flat_map(|loss| loss.ranges.clone()));
    let shards = Vec::from_iter(shards.iter().map(|shard| format!("shard {shard}"))).join(", ");
    let name = &collection.name;
    let explanation = format!(
        "{name} lacks what {shards} held before `sonde recover`, so queries that need that part fail. \
         Run `sonde restore STORE --collection {name}` or import it again, and then `sonde \
         collection accept-loss {name}`"
    );
    Loss {
        collection: name.clone(),
        ranges: KeyRange::union(ranges),
        explanation,
        is_restoring: false,
    }
}
