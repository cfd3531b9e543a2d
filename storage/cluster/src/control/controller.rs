//! A node's background loops, and its handover when it stops.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use super::leader_tasks::{self, LeaderTasks};
use super::pings::{self, ping_all};
use super::placement::{self, NodeFacts};
use super::{balancer_runner, migration, repair, scrub};
use crate::catalog::{Catalog, Change};
use crate::clock::Instant;
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::router::Router;
use crate::rpc::{Connection, StoppedReplica};
use crate::shard::{Command, Shard};
use crate::{admin, version};

const TICK: Duration = Duration::from_millis(200);
/// How long a stopping node waits for others to take over its groups.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// It then stays this long, to take the new primaries' first entries and to answer two more pings.
const LINGER: Duration = Duration::from_millis(700);

pub(crate) struct Controller {
    pub router: Router,
    pub zone: Option<String>,
    pub rack: Option<String>,
    pub chunk_size: Option<u64>,
    pub scrub_percent: u32,
}

impl Controller {
    /// Starts the node's members. Groups that have no other voter are ready when this returns.
    pub async fn open(&self) -> Result<()> {
        let (router, members) = (&self.router, &self.router.host.replicas);
        let catalog = router.catalog();
        if self.awaits_witnesses(&catalog).await? {
            return Ok(());
        }
        members.follow(&catalog).await?;
        let is_only = |group| catalog.placement(group).is_some_and(|at| at.all().count() == 1);
        let is_hopeless = |it: &StoppedReplica| it.is_lost || it.group == GroupId::Catalog;
        if let Some(stopped) =
            members.stopped().into_iter().find(|it| is_only(it.group) && is_hopeless(it))
        {
            return Err(Error::DataFolder(format!(
                "{} cannot start: {}",
                stopped.group, stopped.why
            )));
        }
        let groups = members.groups();
        futures::future::try_join_all(groups.iter().map(|group| group.recover_alone())).await?;
        if members.leads(GroupId::Catalog) {
            self.register().await?;
            members.follow(&router.catalog()).await?;
        }
        if router.node_id().is_none() {
            ping_all(router).await;
        } else if router.catalog().nodes.len() == 1 {
            // Staged documents are of writers that ended when this node last stopped.
            for group in groups.iter().filter(|group| group.leads().is_some()) {
                if let (GroupId::Shard(id), Some(shard)) = (group.id, group.machine_as::<Shard>())
                    && !shard.staged().is_empty()
                {
                    router.command(id, &Command::DiscardStaged { staging: None }).await?;
                }
            }
        }
        Ok(())
    }

    /// Whether the node's folder is a copy, and some other node has yet to check how old it is. Any of
    /// them may be the only one to know.
    async fn awaits_witnesses(&self, catalog: &Catalog) -> Result<bool> {
        let host = &self.router.host;
        let Some(disk) = &host.replicas.disk else { return Ok(false) };
        let others = catalog.nodes.iter().filter(|node| node.id != disk.node && !node.is_leaving);
        let unheard = others.filter(|node| !host.peers.has_been_pinged_by(node.id));
        let unheard = Vec::from_iter(unheard.map(|node| node.address.as_str())).join(" and ");
        let why = (disk.folder.is_copy() && !unheard.is_empty())
            .then(|| disk.folder.explain_wait(&unheard));
        let was_waiting = std::mem::replace(&mut *host.state.waiting.lock(), why.clone()).is_some();
        match why {
            Some(why) if !was_waiting => tracing::warn!("this node is waiting: {why}"),
            Some(_) => {}
            None => return disk.folder.mark_original().await.map(|()| false),
        }
        Ok(true)
    }

    /// Runs until the node has been retired, or can no longer be part of the cluster.
    pub async fn run(self, seeds: Vec<Connection>) -> Result<()> {
        tokio::select! {
            biased;
            end = self.follow_catalog() => end,
            never = pings::run(self.router.clone(), seeds) => Err(never),
            never = self.run_leader_tasks() => Err(never),
            never = self.run_migrations() => Err(never),
            never = self.maintain_catalog() => Err(never),
            never = balancer_runner::run(&self.router) => Err(never),
            never = repair::run(&self.router) => Err(never),
            never = scrub::run(&self.router, self.scrub_percent) => Err(never),
        }
    }

    /// Starts and stops this node's replicas as the catalog says.
    async fn follow_catalog(&self) -> Result<()> {
        let (node, mut catalog) = (&self.router.host, self.router.watch_catalog());
        let (mut followed, mut was_leaving) = (None, false);
        loop {
            let current = catalog.borrow_and_update().clone();
            version::check(&node.peers.versions, current.cluster_version)?;
            let superseded = node.state.superseded.get();
            let Some(disk) = &node.replicas.disk else {
                superseded.map_or(Ok(()), |why| Err(Error::Superseded(why.clone())))?;
                tokio::time::timeout(TICK, catalog.changed()).await.ok();
                continue;
            };
            let (own, is_waiting) = (current.node(disk.node), node.state.waiting.lock().is_some());
            if let Some(why) = disk.log.fault() {
                return Err(Error::Storage(format!(
                    "the log has failed ({why}), so nothing more can be made durable; mend the \
                     disk and start again"
                )));
            } else if node.state.is_outdated.load(Ordering::Relaxed) {
                return Err(disk.folder.mark_outdated().await);
            } else if superseded.is_some() {
                return Err(disk.folder.mark_superseded().await);
            } else if !(is_waiting && self.awaits_witnesses(&current).await?)
                && followed.replace(current.generation) != Some(current.generation)
            {
                node.replicas.follow(&current).await?;
            }
            match own {
                Some(own) => was_leaving = own.is_leaving,
                None if was_leaving => return Ok(()),
                None => {
                    return Err(Error::Conflict(
                        "this node has been removed from its cluster; to add it again, start it \
                         with --join and an empty --data"
                            .into(),
                    ));
                }
            }
            node.replicas.stop_faulty().await;
            tokio::time::timeout(TICK, catalog.changed()).await.ok();
        }
    }

    /// Gives each group that this node leads a round of its own, so that a slow one delays no other.
    /// Nearly every round finds nothing to do, so they share this task and wake no other thread.
    async fn run_leader_tasks(&self) -> Error {
        let mut tasks = BTreeMap::<_, Arc<Mutex<LeaderTasks>>>::new();
        let mut rounds = FuturesUnordered::new();
        loop {
            for group in self.router.host.replicas.groups() {
                let tasks = tasks.entry(group.id).or_default().clone().try_lock_owned();
                let (Some(_), Ok(mut tasks)) = (group.leads(), tasks) else { continue };
                rounds.push(async move {
                    if let Err(error) = tasks.round(&self.router, &group).await {
                        tracing::debug!("{}: {error}", group.id);
                    }
                });
            }
            let next_round = Instant::now() + TICK;
            tokio::time::timeout_at(next_round, rounds.by_ref().count()).await.ok();
            tokio::time::sleep_until(next_round).await;
        }
    }

    /// Carries out the migrations from the shards that this node leads.
    async fn run_migrations(&self) -> Error {
        let (mut changes, mut runs, mut running) =
            (self.router.watch_catalog(), JoinSet::new(), BTreeSet::new());
        loop {
            while let Some(Ok(ended)) = runs.try_join_next() {
                running.remove(&ended);
            }
            let catalog = changes.borrow_and_update().clone();
            for migration in &catalog.balancing.migrations {
                let is_donor = self.router.host.replicas.leads(GroupId::Shard(migration.from));
                if is_donor && running.insert(migration.id) {
                    let (router, migration) = (self.router.clone(), migration.clone());
                    runs.spawn(async move {
                        if let Err(error) = migration::carry_out(&router, &migration).await {
                            tracing::warn!("migration {} is held up: {error}", migration.id);
                            tokio::time::sleep(TICK).await;
                        }
                        migration.id
                    });
                }
            }
            tokio::time::timeout(TICK, changes.changed()).await.ok();
        }
    }

    /// Keeps this node's record current. The catalog's primary also places groups and advances expiry.
    async fn maintain_catalog(&self) -> Error {
        let mut chunk_size =
            self.chunk_size.filter(|&it| it != self.router.catalog().balancing.chunk_size);
        loop {
            if let Some(bytes) = chunk_size
                && self.router.change(Change::SetChunkSize { bytes }).await.is_ok()
            {
                chunk_size = None;
            }
            if let Err(error) = self.register().await.and(self.update_placements().await) {
                tracing::debug!("the catalog: {error}");
            }
            if let Err(error) = admin::keep_time(&self.router).await {
                tracing::debug!("the clock: {error}");
            }
            if self.router.host.replicas.leads(GroupId::Catalog)
                && let Err(error) = admin::advance_expiry(&self.router).await
            {
                tracing::debug!("retention: {error}");
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Has the catalog record a new cluster, and this start of the node, with its address, place and version.
    async fn register(&self) -> Result<()> {
        let (catalog, address) = (self.router.catalog(), &self.router.host.address);
        if catalog.version == 0 {
            self.router.change(Change::Found { catalog: Box::new((*catalog).clone()) }).await?;
        }
        let disk = self.router.host.replicas.disk.as_ref();
        // The catalog must not take a copy's word for the latest start before the copy is checked.
        let disk = disk.filter(|_| self.router.host.state.waiting.lock().is_none());
        match disk.and_then(|disk| catalog.node(disk.node).zip(disk.incarnations.last())) {
            Some((own, &incarnation)) if own.incarnation != Some(incarnation) => {
                let (node, address, zone) = (own.id, address.clone(), self.zone.clone());
                let (rack, version) = (self.rack.clone(), *self.router.host.peers.versions.end());
                self.router
                    .change(Change::UpdateNode { node, incarnation, address, zone, rack, version })
                    .await
            }
            _ if catalog.common_version() > catalog.cluster_version => {
                self.router.change(Change::RaiseVersion { version: catalog.common_version() }).await
            }
            _ => Ok(()),
        }
    }

    async fn update_placements(&self) -> Result<()> {
        let (router, catalog) = (&self.router, self.router.catalog());
        if !router.host.replicas.leads(GroupId::Catalog) {
            return Ok(());
        }
        let mut reports =
            router.host.peers.reports(|it| (!it.is_stopping).then(|| it.stopped.clone()));
        reports.extend(router.node_id().map(|own: NodeId| (own, router.host.replicas.stopped())));
        let lost = reports.iter().flat_map(|report| &report.1).filter(|stopped| stopped.is_lost);
        let facts = NodeFacts {
            lost: lost.map(|stopped| (stopped.group, stopped.member)).collect(),
            up: reports.iter().map(|report| report.0).collect(),
            full: router.host.full_nodes(),
        };
        let placements = placement::plan(&catalog, &facts);
        if placements == catalog.placements {
            return Ok(());
        }
        router.change(Change::Place { generation: catalog.generation, placements }).await
    }
}

/// Has other nodes take over the groups that this one leads, as far as any can.
pub(crate) async fn transfer_leadership(router: &Router) {
    router.host.state.begin_stopping();
    let (groups, began) = (router.host.replicas.groups(), Instant::now());
    groups
        .iter()
        .filter(|group| group.voters().len() > 1)
        .for_each(|group| group.disable_elections());
    if router.catalog().nodes.len() == 1 {
        return;
    }
    // Until the others have heard that it is stopping, one may still hand it a group.
    let hand_over = async |group: &Arc<crate::raft::Group>| {
        let (mut led, mut asked) = (began, None::<Instant>);
        while began.elapsed() < HANDOVER_TIMEOUT && led.elapsed() < LINGER {
            if let (Some(membership_view), Some(placement)) =
                (group.membership_view(), router.catalog().placement(group.id))
                && membership_view
                    .voters
                    .iter()
                    .any(|it| *it != group.member && router.is_up(it.node()))
            {
                led = Instant::now();
                if asked.is_none_or(|at| at.elapsed() > LINGER)
                    && let Some(successor) =
                        leader_tasks::successor(router, group, &membership_view, placement)
                {
                    tracing::info!(
                        "handing {} over to node {} before stopping",
                        group.id,
                        successor.node()
                    );
                    asked = group.hand_over(successor).await.ok().map(|()| led);
                }
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    futures::future::join_all(groups.iter().map(hand_over)).await;
}
