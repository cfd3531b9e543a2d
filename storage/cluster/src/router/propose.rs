//! Getting a command into a group's log, from any node.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_model::{Namespace, ShardId};

use super::{Call, Router};
use crate::catalog::{Catalog, Change, Collection, News};
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::raft::{self, Reply, Ticket};
use crate::record;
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
pub(super) struct Propose {
    group: GroupId,
    ticket: Ticket,
    /// The layout to bring up to date, if the sender wants that.
    known: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Proposed {
    reply: Reply,
    entries: u64,
    voters: Vec<NodeId>,
    news: Option<News>,
}

impl Call for Propose {
    const TOPIC: &str = "propose";
    const IS_WRITE: bool = true;
    type Answer = Proposed;

    async fn answer(self, router: &Router, bytes: Bytes) -> Result<Proposed> {
        router.node.standing.check_unclaimed()?;
        let group = router.node.members.group(self.group)?;
        router.check_room(self.group, &bytes)?;
        router.node.backups.admit(&router.catalog(), self.group, &bytes).await;
        if self.group != GroupId::Catalog {
            router.node.upkeep.admit().await?;
        }
        let (entries, reply) = group.propose(raft::Command { ticket: self.ticket, bytes }).await?;
        let voters = group.voters().into_iter().map(|voter| voter.node()).collect();
        Ok(Proposed {
            reply,
            entries,
            voters,
            news: self.known.map(|known| router.catalog().news_since(known)),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AwaitApplied {
    group: GroupId,
    entries: u64,
}

impl Call for AwaitApplied {
    const TOPIC: &str = "await-applied";
    type Answer = ();

    async fn answer(self, router: &Router, _: Bytes) -> Result<()> {
        let group = router.node.members.group(self.group)?;
        // A member that hears from no primary would wait for ever.
        let wait = tokio::time::timeout(crate::peers::SILENCE, group.await_applied(self.entries));
        wait.await.map_err(|_| Error::Unavailable("it is behind".into()))?
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FetchCatalog {
    version: u64,
    layout: u32,
}

impl FetchCatalog {
    fn after(known: &Catalog) -> Self {
        Self { version: known.version, layout: known.layout }
    }
}

impl Call for FetchCatalog {
    const TOPIC: &str = "catalog";
    type Answer = Option<News>;

    async fn answer(self, router: &Router, _: Bytes) -> Result<Self::Answer> {
        router.node.standing.check_unclaimed()?;
        router.node.members.group(GroupId::Catalog)?.catch_up().await?;
        let catalog = router.catalog();
        Ok((catalog.version > self.version).then(|| catalog.news_since(self.layout)))
    }
}

impl Router {
    /// Applies a command exactly once, however many attempts that takes.
    async fn propose(&self, group: GroupId, bytes: Bytes, known: Option<u32>) -> Result<Proposed> {
        let mut issued = self.node.tickets.issue(group);
        let call = Propose { group, ticket: issued.ticket.clone(), known };
        self.ask_primary(group, call, bytes).await.inspect(|_| issued.is_answered = true)
    }

    /// Afterwards the cached catalog shows the change, or the reason why it was refused.
    pub(crate) async fn change(&self, change: Change) -> Result<()> {
        let bytes = record::encode(&change, &[])?.into();
        let known = (!change.is_progress()).then(|| self.catalog().layout);
        let proposed = self.propose(GroupId::Catalog, bytes, known).await?;
        self.node.cache.hear(proposed.news);
        Ok(proposed.reply?)
    }

    pub(crate) async fn command(&self, shard: ShardId, command: &Command) -> Result<()> {
        Ok(self.submit(shard, record::encode(command, &[])?.into()).await??)
    }

    /// Gives a shard an encoded [`Command`], and meets the write concern.
    pub(crate) async fn submit(&self, shard: ShardId, entry: Bytes) -> Result<Reply> {
        let group = GroupId::Shard(shard);
        let Proposed { reply, entries, voters, .. } = self.propose(group, entry, None).await?;
        if reply.is_ok() && self.concern == WriteConcern::All {
            match &self.unconfirmed {
                Some(unconfirmed) => {
                    let mut unconfirmed = unconfirmed.lock();
                    let latest = unconfirmed.entry(shard).or_default();
                    if entries > latest.0 {
                        *latest = (entries, voters);
                    }
                }
                None => self.await_voters(shard, entries, voters).await?,
            }
        }
        Ok(reply)
    }

    /// Meets the write concern for all that was written since [`Self::deferring_concern`]. The
    /// writes stay if it fails.
    pub async fn await_concern(&self) -> Result<()> {
        let unconfirmed = self.unconfirmed.as_ref().map(|it| std::mem::take(&mut *it.lock()));
        let router = self.until(self.end_of_patience());
        for (shard, (entries, voters)) in unconfirmed.unwrap_or_default() {
            router.await_voters(shard, entries, voters).await?;
        }
        Ok(())
    }

    async fn await_voters(&self, shard: ShardId, entries: u64, voters: Vec<NodeId>) -> Result<()> {
        let call = AwaitApplied { group: GroupId::Shard(shard), entries };
        try_join_all(voters.into_iter().map(|voter| self.await_voter(voter, &call))).await.map(drop)
    }

    async fn await_voter(&self, voter: NodeId, call: &AwaitApplied) -> Result<()> {
        let mut retries = self.retries();
        while let Err(error) = self.ask(voter, call.clone(), Bytes::new()).await {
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

    /// The catalog with every change that was acknowledged before the call.
    pub async fn sync(&self) -> Result<Arc<Catalog>> {
        let call = FetchCatalog::after(&self.catalog());
        Ok(self.node.cache.hear(self.ask_primary(GroupId::Catalog, call, Bytes::new()).await?))
    }

    /// The same if the catalog has a primary just now, and otherwise the cached one.
    pub async fn refresh(&self) -> Arc<Catalog> {
        let call = FetchCatalog::after(&self.catalog());
        let fetch = async { self.ask(self.primary(GroupId::Catalog)?, call, Bytes::new()).await };
        self.node.cache.hear(fetch.await.ok().flatten())
    }

    /// The collection of that name. A cached one with chunks will do, since shards refuse an old
    /// map. That it is missing or still uncut, only the catalog can confirm.
    pub async fn find(&self, name: &Namespace) -> Result<Option<Arc<Collection>>> {
        match self.catalog().collection(name).filter(|known| known.chunks.is_some()) {
            Some(known) => Ok(Some(known.clone())),
            None => Ok(self.sync().await?.collection(name).cloned()),
        }
    }
}
