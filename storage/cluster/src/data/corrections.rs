//! Divides changes to stored readings into entries that their shards can apply in bounded memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Hour, ShardId};

use crate::catalog::Collection;
use crate::error::{Error, Result, blocking};
use crate::ids::GroupId;
use crate::record;
use crate::router::Router;
use crate::router::delivery::{
    cached_collection, chunk_map, compare_and_set, readings_spec, retry_stale,
};
use crate::router::read::caught_up_primary;
use crate::rpc::Method;
use crate::shard::{Buckets, Command, Corrections, DeviceHour, Identity, Readings};

/// For one entry. Each device-hour is a range to delete, and each hour a scan.
const MAX_DEVICE_HOURS: usize = 4096;
const MAX_HOURS: i32 = 168;

/// Asks a shard how many of some device-hours one entry may rewrite.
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
        let Self { shard, collection, device_hours } = self;
        let shard = caught_up_primary(&router, shard).await?;
        let memory = router.host.memory.total();
        blocking(move || Readings { shard: &shard, collection }.rewritable(&device_hours, memory))
            .await
    }
}

/// Makes the corrections that find what they expect, and returns the readings of the others. It adds
/// to `made` as it goes, so that count holds after an error too.
pub async fn correct_readings(
    router: &Router,
    collection: &Collection,
    corrections: Corrections,
    made: &mut u64,
) -> Result<Vec<Identity>> {
    let corrections = Arc::new(corrections);
    let mut pending = corrections.by_device_hour();
    let mut conflicts = Vec::new();
    while !pending.is_empty() {
        let attempt = || propose_first(router, collection, &corrections, &pending);
        let (mut settled, unmet) = retry_stale(router, attempt).await?;
        if unmet.is_empty() {
            *made += settled.len() as u64;
        } else {
            settled = unmet.iter().filter_map(|&at| settled.get(at as usize).copied()).collect();
            let identities = settled.iter().map(|&row| corrections.expected.identity(row as usize));
            conflicts.extend(identities.map(|(device, time)| (device.to_vec(), time)));
        }
        settled.sort_unstable();
        pending.retain(|_, rows| {
            rows.retain(|row| settled.binary_search(row).is_err());
            !rows.is_empty()
        });
    }
    Ok(conflicts)
}

/// Proposes the first entry's worth. Returns its rows, and the indexes of the unmet ones among them.
async fn propose_first(
    router: &Router,
    collection: &Collection,
    corrections: &Arc<Corrections>,
    pending: &BTreeMap<DeviceHour, Vec<u32>>,
) -> Result<(Vec<u32>, Vec<u32>)> {
    let current = cached_collection(router, collection)?;
    let (shard, device_hours) = first_part(&current, pending)?;
    let call = Rewritable { shard, collection: collection.id, device_hours };
    let fitting = router.call_primary(GroupId::Shard(shard), call.clone()).await?;
    let chosen = call.device_hours.iter().take(fitting);
    let rows: Vec<u32> = chosen.flat_map(|it| &pending[it]).copied().collect();
    let command = Command::CorrectReadings { collection: collection.id };
    let (all, taken) = (corrections.clone(), rows.clone());
    let entry = blocking(move || record::encode(&command, &all.take(&taken).encode()?)).await?;
    Ok((rows, compare_and_set(router, &current, shard, &entry.into()).await?))
}

/// Deletes five-minute buckets whole. Each is given as its device and any time in it.
pub async fn delete_buckets(
    router: &Router,
    collection: &Collection,
    all: Vec<Identity>,
) -> Result<()> {
    let mut pending = BTreeMap::<_, u16>::new();
    for (device, time) in all {
        let of = DeviceHour { hour: Hour::of(time), device: device.into() };
        *pending.entry(of).or_default() |= Buckets::bit(time);
    }
    while !pending.is_empty() {
        let attempt = || async {
            let current = cached_collection(router, collection)?;
            let (shard, part) = first_part(&current, &pending)?;
            let buckets =
                part.iter().map(|of| Buckets { of: of.clone(), bits: pending[of] }).collect();
            let command = Command::DeleteBuckets { collection: collection.id, buckets };
            compare_and_set(router, &current, shard, &record::encode(&command, &[])?.into())
                .await?;
            Ok(part)
        };
        for deleted in retry_stale(router, attempt).await? {
            pending.remove(&deleted);
        }
    }
    Ok(())
}

/// The shard of the first of `pending`, which is not empty, and the device-hours for its entry.
fn first_part<T>(
    collection: &Collection,
    pending: &BTreeMap<DeviceHour, T>,
) -> Result<(ShardId, Vec<DeviceHour>)> {
    let map = chunk_map(collection)?;
    let key = readings_spec(collection)?.shard_key;
    let owner = |it: &DeviceHour| map.containing(&key.point(&it.device, it.hour)).shard;
    let first = pending.keys().next().ok_or_else(|| Error::storage("no change is pending"))?;
    let shard = owner(first);
    let near = pending.keys().take_while(|it| it.hour.0 - first.hour.0 < MAX_HOURS);
    Ok((shard, near.filter(|it| owner(it) == shard).take(MAX_DEVICE_HOURS).cloned().collect()))
}
