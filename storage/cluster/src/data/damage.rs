//! Readings that are lost or damaged, getting them from another replica, and giving them up.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_engine::{Damage, encode_batch};
use sonde_model::{CollectionId, Namespace, Projection, ShardId};

use crate::catalog::{Collection, Loss};
use crate::error::{Error, Result, blocking};
use crate::ids::GroupId;
use crate::raft::{Group, StateMachine};
use crate::router::{Router, read};
use crate::rpc::Method;

/// Asks a primary for a collection's segments that no replica can read.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LostSegments {
    shard: ShardId,
    collection: CollectionId,
    /// Whether it should then answer without them. The other replicas are mended from it.
    gives_up: bool,
}

impl Method for LostSegments {
    const NAME: &str = "lost-segments";
    type Response = Vec<Damage>;
}

impl LostSegments {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<Damage>> {
        let (shard, group) =
            (read::caught_up_primary(&router, self.shard).await?, GroupId::Shard(self.shard));
        let mut lost = shard.replica().lost_segments();
        lost.retain(|it| it.collection == self.collection);
        let unsound = router.host.peers.reports(|it| (!it.is_sound(group)).then_some(()));
        let others = router.host.replicas.group(group)?.voters().len().saturating_sub(1);
        if shard.replica().read_failure().is_some() || (!lost.is_empty() && unsound.len() < others)
        {
            return Err(Error::Unavailable(
                "it is being mended, or another replica may be whole".into(),
            ));
        } else if self.gives_up {
            rewrite_from_others(&router, self.shard, &*router.host.replicas.group(group)?).await?;
            blocking(move || Ok(shard.replica().accept_loss(self.collection)?)).await?;
        }
        Ok(lost)
    }
}

/// Asks a member for the readings within a segment that the caller has lost.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ReadExtent {
    shard: ShardId,
    extent: Damage,
    /// How many log entries it must have applied.
    entries: u64,
}

impl Method for ReadExtent {
    const NAME: &str = "read-extent";
    /// Encoded batches. There are none if it has lost some of those readings too.
    type Response = Vec<Bytes>;
}

impl ReadExtent {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<Bytes>> {
        let Self { shard, extent, entries } = self;
        let (group, shard) = router.host.replicas.shard(shard)?;
        group.await_applied_soon(entries).await?;
        blocking(move || {
            let (collection, devices) = (extent.collection, extent.device_set());
            let ranges = shard.holdings().remove(&collection).unwrap_or_default();
            let (snapshot, mut batches) = (shard.snapshot(collection, &ranges)?, Vec::new());
            let (time, expiry) = (extent.time, snapshot.expiry());
            let is_wanted = |_: &[u8], at: i64| time.contains(at) && !expiry.refuses(at);
            let mut read = || {
                for period in snapshot.periods(collection, time)? {
                    for blocks in
                        snapshot.scan(collection, period, &devices, time, &Projection::All)?
                    {
                        batches.push(encode_batch(&blocks?.extract_where(is_wanted)?).into());
                    }
                }
                Ok(())
            };
            match read() {
                Err(sonde_engine::Error::Damaged(..)) => Ok(Vec::new()),
                outcome => Ok(outcome.map(|()| batches)?),
            }
        })
        .await
    }
}

/// For a shard whose replicas are all damaged: writes again what this one has lost and another can read.
pub(crate) async fn rewrite_from_others(
    router: &Router,
    shard: ShardId,
    group: &Group,
) -> Result<()> {
    let catalog = router.catalog();
    for extent in group.machine().replica().lost_segments() {
        let Ok(collection) = catalog.collection_with(extent.collection) else { continue };
        for other in group.voters().into_iter().filter(|&it| it != group.member) {
            let call = ReadExtent { shard, extent: extent.clone(), entries: group.applied() };
            for batch in router.call(other.node(), call).await? {
                super::write_encoded(router, collection, batch).await?;
            }
        }
    }
    Ok(())
}

async fn ask_primaries(
    router: &Router,
    collection: &Collection,
    gives_up: bool,
) -> Result<Vec<Damage>> {
    let mut all = Vec::new();
    for shard in router.catalog().shards.iter().map(|shard| shard.id) {
        let call = LostSegments { shard, collection: collection.id, gives_up };
        all.extend(router.call_primary(GroupId::Shard(shard), call).await?);
    }
    Ok(all)
}

pub(crate) async fn lost_segments(router: &Router, collection: &Collection) -> Result<Vec<Damage>> {
    ask_primaries(router, collection, false).await
}

/// Has queries answer without what a collection has lost. Returns whether it had lost anything.
pub async fn accept_loss(router: &Router, name: &Namespace) -> Result<bool> {
    let catalog = router.latest_catalog().await?;
    let loss = catalog.record::<Loss>(name.as_str());
    if let Some(loss) = loss.filter(|loss| loss.is_restoring) {
        return Err(Error::Conflict(loss.explanation.clone()));
    }
    let segments = ask_primaries(router, catalog.existing(name)?, true).await?;
    let has_loss = loss.is_some();
    if has_loss {
        router.update_record::<Loss>(name.as_str(), |_, _| Ok(None)).await?;
    }
    Ok(has_loss || !segments.is_empty())
}
