//! Dividing corrections of readings into entries that their shards can apply in bounded memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, ShardId};

use crate::catalog::Collection;
use crate::error::{Error, Result, blocking};
use crate::ids::GroupId;
use crate::raft::Refusal;
use crate::record;
use crate::router::Router;
use crate::router::delivery::{chunk_map, readings_spec};
use crate::rpc::Method;
use crate::shard::{Command, Corrections, DeviceHour, Identity};

/// For one entry. Each device-hour is a range of its erasure, and each hour a scan.
pub(super) const MAX_DEVICE_HOURS: usize = 4096;
pub(super) const MAX_HOURS: i32 = 168;

/// The rows of some corrections that are yet to be made, in each device-hour.
type Pending = BTreeMap<DeviceHour, Vec<u32>>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rewritable {
    shard: ShardId,
    collection: CollectionId,
    device_hours: Vec<DeviceHour>,
}

impl Method for Rewritable {
    const NAME: &str = "rewritable";
    type Response = usize;
}

impl Rewritable {
    pub(crate) async fn handle(self, router: Router) -> Result<usize> {
        let shard = crate::router::read::current_shard(&router, self.shard).await?;
        let memory = router.host.memory.total();
        blocking(move || shard.rewritable(self.collection, &self.device_hours, memory)).await
    }
}

/// Makes the corrections that find what they expect, and returns the readings of the others.
/// It adds to `made` as it goes, so that holds after an error too.
pub async fn correct_readings(
    router: &Router,
    collection: &Collection,
    corrections: Corrections,
    made: &mut u64,
) -> Result<Vec<Identity>> {
    let corrections = Arc::new(corrections);
    let (mut pending, mut lost) = (corrections.by_device_hour(), Vec::new());
    let mut retries = router.retries();
    while !pending.is_empty() {
        let (mut settled, are_made) =
            match try_entry(router, collection, &corrections, &pending).await {
                Err(stale @ Error::Stale(_)) => {
                    retries.after(stale).await?;
                    continue;
                }
                outcome => outcome?,
            };
        retries = router.retries();
        settled.sort_unstable();
        pending.retain(|_, rows| {
            rows.retain(|row| settled.binary_search(row).is_err());
            !rows.is_empty()
        });
        if are_made {
            *made += settled.len() as u64;
        } else {
            let identities =
                settled.into_iter().map(|row| corrections.expected.identity(row as usize));
            lost.extend(identities.map(|(device, time)| (device.to_vec(), time)));
        }
    }
    Ok(lost)
}

/// Proposes the first entry's worth. Returns its rows and true, or the unmet ones and false.
async fn try_entry(
    router: &Router,
    collection: &Collection,
    corrections: &Arc<Corrections>,
    pending: &Pending,
) -> Result<(Vec<u32>, bool)> {
    let current = crate::router::delivery::current(router, collection)?;
    let Some(call) = first_part(&current, pending)? else { return Ok((Vec::new(), true)) };
    let fitting = router.call_primary(GroupId::Shard(call.shard), call.clone());
    let chosen = call.device_hours.iter().take(fitting.await?);
    let rows: Vec<u32> = chosen.filter_map(|it| pending.get(it)).flatten().copied().collect();
    let command = Command::CorrectReadings { collection: collection.id };
    let (all, taken) = (corrections.clone(), rows.clone());
    let entry = blocking(move || record::encode(&command, &all.take(&taken).encode()?)).await?;
    match crate::router::delivery::offer(router, &current, call.shard, &entry.into()).await? {
        Ok(()) => Ok((rows, true)),
        Err(Refusal::Unmet(places)) => {
            Ok((places.iter().filter_map(|&at| rows.get(at as usize).copied()).collect(), false))
        }
        Err(refusal) => Err(refusal.into()),
    }
}

/// The first device-hour, and those that may follow it to its shard.
fn first_part(collection: &Collection, pending: &Pending) -> Result<Option<Rewritable>> {
    let (map, key) = (chunk_map(collection)?, readings_spec(collection)?.shard_key);
    let owner = |it: &DeviceHour| map.containing(&key.point(&it.device, it.hour)).shard;
    Ok(pending.keys().next().map(|first| {
        let shard = owner(first);
        let near = pending.keys().take_while(|it| it.hour.0 - first.hour.0 < MAX_HOURS);
        let device_hours =
            near.filter(|it| owner(it) == shard).take(MAX_DEVICE_HOURS).cloned().collect();
        Rewritable { shard, collection: collection.id, device_hours }
    }))
}
