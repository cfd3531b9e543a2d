//! Getting a command into a group's log, from any node.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use sonde_model::{Namespace, ShardId};

use super::Router;
use crate::catalog::{Catalog, CatalogDelta, Change, Collection, Entity, Position, RecordUpdate};
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::raft::{self, Reply, RequestId};
use crate::record;
use crate::rpc::Method;
use crate::shard::Command;

/// What must hold before a write is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WriteConcern {
    /// It is durable at a majority of its shard's voters, and visible at the primary.
    #[default]
    Majority,
    /// It is also visible at every voter.
    All,
}

/// For each shard, how many entries its voters must have applied, and who those are.
pub(super) type Unconfirmed = Arc<Mutex<BTreeMap<ShardId, (u64, Vec<NodeId>)>>>;

impl std::str::FromStr for WriteConcern {
    type Err = &'static str;

    /// MongoDB's `1` is served as a majority, so nothing acknowledged is ever rolled back.
    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        match name {
            "majority" | "1" => Ok(Self::Majority),
            "all" => Ok(Self::All),
            _ => Err("use majority or all"),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Propose {
    group: GroupId,
    request_id: RequestId,
    command: Bytes,
    /// The sender's catalog, if it wants that brought up to date.
    known: Option<Position>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Proposed {
    reply: Reply,
    entries: u64,
    voters: Vec<NodeId>,
    delta: Option<CatalogDelta>,
}

impl Method for Propose {
    const NAME: &str = "propose";
    const IS_WRITE: bool = true;
    type Response = Proposed;
}

impl Propose {
    pub(crate) async fn handle(self, router: Router) -> Result<Proposed> {
        let bytes = self.command;
        router.host.state.check_own_cluster()?;
        let group = router.host.replicas.group(self.group)?;
        check_room(&router, &group, &bytes)?;
        router.host.backups.admit(&router.catalog(), self.group, &bytes).await;
        if self.group != GroupId::Catalog {
            router.host.flush_scheduler.admit().await?;
        }
        let (entries, reply) =
            group.propose(raft::Command { request_id: self.request_id, bytes }).await?;
        let voters = group.voters().into_iter().map(|voter| voter.node()).collect();
        Ok(Proposed {
            reply,
            entries,
            voters,
            delta: self.known.map(|known| CatalogDelta::new(&router.catalog(), known)),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AwaitApplied {
    group: GroupId,
    entries: u64,
}

impl Method for AwaitApplied {
    const NAME: &str = "await-applied";
    type Response = ();
}

impl AwaitApplied {
    pub(crate) async fn handle(self, router: Router) -> Result<()> {
        let group = router.host.replicas.group(self.group)?;
        // A member that hears from no primary would wait for ever.
        let wait =
            tokio::time::timeout(crate::rpc::PING_TIMEOUT, group.await_applied(self.entries));
        wait.await.map_err(|_| Error::Unavailable("it is behind".into()))?
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FetchCatalog(Position);

impl Method for FetchCatalog {
    const NAME: &str = "catalog";
    type Response = Option<CatalogDelta>;
}

impl FetchCatalog {
    pub(crate) async fn handle(self, router: Router) -> Result<Option<CatalogDelta>> {
        router.host.state.check_own_cluster()?;
        router.host.replicas.group(GroupId::Catalog)?.catch_up().await?;
        let catalog = router.catalog();
        Ok((catalog.version > self.0.version).then(|| CatalogDelta::new(&catalog, self.0)))
    }
}

impl Router {
    /// Changes the catalog. Afterwards the cached one has the change, or whatever it conflicted with.
    pub async fn change(&self, change: Change) -> Result<()> {
        let bytes = record::encode(&change, &[])?.into();
        let known = Some(Position::of(&self.catalog()));
        let proposed = propose(self, GroupId::Catalog, bytes, known).await?;
        self.host.cache.apply(proposed.delta);
        Ok(proposed.reply?)
    }

    /// Writes the entity that `update` gives, or deletes it for `None`. `update` is given a catalog
    /// and the entity in that, and is called again unless that catalog proves to be the latest.
    pub async fn update_record<T: Entity>(
        &self,
        name: &str,
        update: impl Fn(&Catalog, Option<T>) -> Result<Option<T>>,
    ) -> Result<()> {
        self.latest_catalog().await?;
        compare_and_set(self, name, update, false).await
    }

    /// The same for a change that only says how far the entity has got. It depends on nothing else
    /// in the catalog, and other nodes hear of it only when they ask.
    pub async fn update_progress<T: Entity>(
        &self,
        name: &str,
        update: impl Fn(Option<T>) -> Result<T>,
    ) -> Result<()> {
        if !self.catalog().has_versioned(T::KIND, name) {
            self.latest_catalog().await?;
        }
        compare_and_set(self, name, |_, old| update(old).map(Some), true).await
    }

    pub(crate) async fn command(&self, shard: ShardId, command: &Command) -> Result<()> {
        Ok(self.submit(shard, record::encode(command, &[])?.into()).await??)
    }

    /// Gives a shard an encoded [`Command`], and meets the write concern.
    pub(crate) async fn submit(&self, shard: ShardId, entry: Bytes) -> Result<Reply> {
        let group = GroupId::Shard(shard);
        let Proposed { reply, entries, voters, .. } = propose(self, group, entry, None).await?;
        if reply.is_ok() && self.concern == WriteConcern::All {
            match &self.unconfirmed {
                Some(unconfirmed) => {
                    let mut unconfirmed = unconfirmed.lock();
                    let latest = unconfirmed.entry(shard).or_default();
                    if entries > latest.0 {
                        *latest = (entries, voters);
                    }
                }
                None => await_voters(self, shard, entries, voters).await?,
            }
        }
        Ok(reply)
    }

    /// Meets the write concern for all that was written since [`Self::deferring_concern`]. The
    /// writes stay if it fails.
    pub async fn await_concern(&self) -> Result<()> {
        let unconfirmed = self.unconfirmed.as_ref().map(|it| std::mem::take(&mut *it.lock()));
        let router = self.until(self.retry_deadline());
        for (shard, (entries, voters)) in unconfirmed.unwrap_or_default() {
            await_voters(&router, shard, entries, voters).await?;
        }
        Ok(())
    }

    /// The catalog with every change that was acknowledged before the call.
    pub async fn latest_catalog(&self) -> Result<Arc<Catalog>> {
        let call = FetchCatalog(Position::of(&self.catalog()));
        Ok(self.host.cache.apply(self.call_primary(GroupId::Catalog, call).await?))
    }

    /// The same if the catalog has a primary just now, and otherwise the cached one.
    pub async fn latest_or_cached_catalog(&self) -> Arc<Catalog> {
        let call = FetchCatalog(Position::of(&self.catalog()));
        let fetch = async { self.call(self.primary(GroupId::Catalog)?, call).await };
        self.host.cache.apply(fetch.await.ok().flatten())
    }

    /// The collection of that name. A cached one with chunks will do, since shards refuse an old
    /// map. One that seems to be missing, or to have no chunks, is fetched again.
    pub async fn find(&self, name: &Namespace) -> Result<Option<Arc<Collection>>> {
        match self.catalog().collection(name).filter(|known| known.chunks.is_some()) {
            Some(known) => Ok(Some(known.clone())),
            None => Ok(self.latest_catalog().await?.collection(name).cloned()),
        }
    }
}

/// Whether a command adds data to every member. Any other may be what frees some room.
pub(crate) fn has_payload(command: &[u8]) -> bool {
    record::decode::<IgnoredAny>(command).is_ok_and(|(_, payload)| !payload.is_empty())
}

/// Whether this primary may log a command. If it is full itself and most of the others are not, one of
/// those is about to take over.
fn check_room(router: &Router, group: &raft::Group, command: &[u8]) -> Result<()> {
    let host = &router.host;
    let is_voter = |node| group.voters().iter().any(|voter| voter.node() == node);
    let Some(why) = host.explain_full(is_voter).pop() else { return Ok(()) };
    let exhausted =
        host.replicas.disk.iter().try_for_each(|it| it.room.check_unexhausted(&host.address));
    let is_refused_here =
        exhausted.is_err() || (host.replicas.shortage().is_some() && has_payload(command));
    match host.has_majority_with_room(group) {
        true if is_refused_here => Err(Error::Unavailable(why)),
        false if has_payload(command) => exhausted.and(Err(Error::DiskFull(why))),
        _ => exhausted,
    }
}

/// Applies a command exactly once, however many attempts that takes.
async fn propose(
    router: &Router,
    group: GroupId,
    bytes: Bytes,
    known: Option<Position>,
) -> Result<Proposed> {
    let mut issued = router.host.session.issue(group);
    let call = Propose { group, request_id: issued.request_id.clone(), command: bytes, known };
    router.call_primary(group, call).await.inspect(|_| issued.is_answered = true)
}

async fn await_voters(
    router: &Router,
    shard: ShardId,
    entries: u64,
    voters: Vec<NodeId>,
) -> Result<()> {
    let call = AwaitApplied { group: GroupId::Shard(shard), entries };
    try_join_all(voters.into_iter().map(|voter| await_voter(router, voter, &call))).await.map(drop)
}

async fn await_voter(router: &Router, voter: NodeId, call: &AwaitApplied) -> Result<()> {
    let mut retries = router.retries();
    while let Err(error) = router.call(voter, call.clone()).await {
        retries.after(error).await.map_err(|why| {
            Error::OutcomeUnknown(format!(
                "the write is stored on a majority of {}, but its write concern is all, and \
                 node {voter} has not confirmed it ({why}); see `sonde status`",
                call.group
            ))
        })?;
    }
    Ok(())
}

async fn compare_and_set<T: Entity>(
    router: &Router,
    name: &str,
    update: impl Fn(&Catalog, Option<T>) -> Result<Option<T>>,
    is_progress: bool,
) -> Result<()> {
    loop {
        let seen = router.catalog();
        let new = update(&seen, seen.record(name).cloned())?;
        let update = RecordUpdate::new(&seen, name, new.as_ref(), is_progress)?;
        match router.change(Change::UpdateRecord { update }).await {
            // Another change has won, and the refusal has brought it to the cache.
            Err(Error::Stale(_)) => {}
            outcome => return outcome,
        }
    }
}
