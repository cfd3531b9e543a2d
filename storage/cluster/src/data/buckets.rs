//! Dividing a delete of expired readings' summaries into entries for their shards.

use std::collections::BTreeMap;

use sonde_model::Hour;

use super::corrections::{MAX_DEVICE_HOURS, MAX_HOURS};
use crate::catalog::Collection;
use crate::error::{Error, Result};
use crate::record;
use crate::router::Router;
use crate::router::delivery::{chunk_map, readings_spec};
use crate::shard::{Buckets, Command, DeviceHour, Identity};

/// Deletes five-minute buckets whole. Each is given as its device and any time in it.
pub async fn delete_buckets(
    router: &Router,
    collection: &Collection,
    all: Vec<Identity>,
) -> Result<()> {
    let mut by_device_hour = BTreeMap::<_, u16>::new();
    for (device, time) in all {
        let of = DeviceHour { hour: Hour::of(time), device: device.into() };
        *by_device_hour.entry(of).or_default() |= Buckets::bit(time);
    }
    let mut pending =
        Vec::from_iter(by_device_hour.into_iter().map(|(of, bits)| Buckets { of, bits }));
    let mut retries = router.retries();
    while let Some(first) = pending.first() {
        let current = crate::router::delivery::current(router, collection)?;
        let (map, key) = (chunk_map(&current)?, readings_spec(&current)?.shard_key);
        let owner = |it: &Buckets| map.containing(&key.point(&it.of.device, it.of.hour)).shard;
        let (shard, end) = (owner(first), Hour(first.of.hour.0 + MAX_HOURS));
        let near = pending.iter().take_while(|it| it.of.hour < end);
        let buckets: Vec<_> =
            near.filter(|it| owner(it) == shard).take(MAX_DEVICE_HOURS).cloned().collect();
        let command =
            Command::DeleteBuckets { collection: collection.id, buckets: buckets.clone() };
        let reply = crate::router::delivery::offer(
            router,
            &current,
            shard,
            &record::encode(&command, &[])?.into(),
        )
        .await;
        match reply.and_then(|reply| Ok(reply?)) {
            Err(stale @ Error::Stale(_)) => retries.after(stale).await?,
            outcome => {
                outcome?;
                pending.retain(|it| buckets.binary_search_by(|done| done.of.cmp(&it.of)).is_err());
                retries = router.retries();
            }
        }
    }
    Ok(())
}
