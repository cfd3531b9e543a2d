//! Keeps a node in step with the catalog, and the catalog in step with the nodes.
//!
//! Nothing here is an order to another node. The catalog's primary records where each group
//! should be. Every node starts the members placed on it, each group's primary changes its Raft
//! membership to match and reports who has been retired, and only then is their data deleted. Any
//! of them may crash at any point, and whoever comes next sees what is left to do.

mod balancing;
mod balancing_moves;
mod balancing_survey;
mod migration;
mod pings;
mod placement;
mod primary;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::task::JoinSet;

pub(crate) use self::pings::{Ping, greet};
use self::placement::Survey;
use self::primary::Duties;
use crate::catalog::Change;
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::peers::Link;
use crate::router::Router;
use crate::shard::{Command, Shard};

const TICK: Duration = Duration::from_millis(200);
/// How long a stopping node waits for others to take over its groups.
const HANDOVER_PATIENCE: Duration = Duration::from_secs(5);
/// How long it then stays, for the new primaries' first entries and the others' next two pings.
const FAREWELL: Duration = Duration::from_millis(700);

pub(crate) struct Steward {
    pub router: Router,
    pub zone: Option<String>,
    pub chunk_size: Option<u64>,
}

impl Steward {
    /// Starts the node's members. Groups that have no other voter are ready when this returns.
    pub async fn open(&self) -> Result<()> {
        let (router, members) = (&self.router, &self.router.node.members);
        let catalog = router.catalog();
        members.follow(&catalog).await?;
        let is_only = |group| catalog.placement(group).is_some_and(|at| at.all().count() == 1);
        if let Some(stopped) = members.stopped().into_iter().find(|it| is_only(it.group)) {
            return Err(Error::DataFolder(format!(
                "{} cannot start: {}",
                stopped.group, stopped.why
            )));
        }
        let groups = members.groups();
        futures::future::try_join_all(groups.iter().map(|group| group.recover_alone())).await?;
        if members.leads(GroupId::Catalog) {
            self.introduce().await?;
            members.follow(&router.catalog()).await?;
        }
        if router.node_id().is_none() {
            greet(router).await;
        } else if router.catalog().nodes.len() == 1 {
            // Their writers ended with this node's last run.
            for group in groups.iter().filter(|group| group.leads().is_some()) {
                if let (GroupId::Shard(id), Some(shard)) = (group.id, group.machine_as::<Shard>())
                    && !shard.drafts().is_empty()
                {
                    router.command(id, &Command::Abandon { draft: None }).await?;
                }
            }
        }
        Ok(())
    }

    /// Runs until the node has been retired, or can no longer be part of the cluster.
    pub async fn run(self, seeds: Vec<Link>) -> Result<()> {
        tokio::select! {
            end = self.host() => end,
            never = pings::run(self.router.clone(), seeds) => Err(never),
            never = self.lead() => Err(never),
            never = self.donate() => Err(never),
            never = self.administer() => Err(never),
            never = balancing::run(&self.router) => Err(never),
        }
    }

    async fn host(&self) -> Result<()> {
        let (node, mut catalog) = (&self.router.node, self.router.watch_catalog());
        let Some(disk) = &node.members.disk else { return std::future::pending().await };
        let (mut followed, mut was_leaving) = (None, false);
        loop {
            let current = catalog.borrow_and_update().clone();
            let own = current.node(disk.node);
            if let Some(why) = disk.log.fault() {
                return Err(Error::Storage(format!(
                    "the log has failed ({why}), so nothing more can be made durable; mend the \
                     disk and start again"
                )));
            } else if node.standing.is_outdated.load(Ordering::Relaxed) {
                return Err(disk.folder.mark_outdated().await);
            } else if followed.replace(current.layout) != Some(current.layout) {
                node.members.follow(&current).await?;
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
            node.members.stop_faulty().await;
            tokio::time::timeout(TICK, catalog.changed()).await.ok();
        }
    }

    /// Gives each group that this node leads a round of its own, so that a slow one delays no other.
    async fn lead(&self) -> Error {
        let (mut duties, mut rounds) = (BTreeMap::<_, Arc<Mutex<Duties>>>::new(), JoinSet::new());
        loop {
            while rounds.try_join_next().is_some() {}
            for group in self.router.node.members.groups() {
                let duties = duties.entry(group.id).or_default().clone().try_lock_owned();
                let (Some(_), Ok(mut duties)) = (group.leads(), duties) else { continue };
                let router = self.router.clone();
                rounds.spawn(async move {
                    if let Err(error) = duties.round(&router, &group).await {
                        tracing::debug!("{}: {error}", group.id);
                    }
                });
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Carries out the migrations from the shards that this node leads.
    async fn donate(&self) -> Error {
        let (mut changes, mut runs, mut running) =
            (self.router.watch_catalog(), JoinSet::new(), BTreeSet::new());
        loop {
            while let Some(Ok(ended)) = runs.try_join_next() {
                running.remove(&ended);
            }
            let catalog = changes.borrow_and_update().clone();
            for migration in &catalog.balancing.migrations {
                let is_donor = self.router.node.members.leads(GroupId::Shard(migration.from));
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

    async fn administer(&self) -> Error {
        let mut chunk_size =
            self.chunk_size.filter(|&it| it != self.router.catalog().balancing.chunk_size);
        loop {
            if let Some(bytes) = chunk_size
                && self.router.change(Change::SetChunkSize { bytes }).await.is_ok()
            {
                chunk_size = None;
            }
            if let Err(error) = self.introduce().await.and(self.place().await) {
                tracing::debug!("the catalog: {error}");
            }
            if let Err(error) = self.router.keep_time().await {
                tracing::debug!("the clock: {error}");
            }
            if self.router.node.members.leads(GroupId::Catalog)
                && let Err(error) = self.router.advance_expiry().await
            {
                tracing::debug!("retention: {error}");
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Has the catalog record a new cluster, and this run of the node, with its address and zone.
    async fn introduce(&self) -> Result<()> {
        let (catalog, address) = (self.router.catalog(), &self.router.node.address);
        if catalog.version == 0 {
            self.router.change(Change::Found { catalog: Box::new((*catalog).clone()) }).await?;
        }
        let disk = self.router.node.members.disk.as_ref();
        match disk.and_then(|disk| catalog.node(disk.node).zip(disk.runs.last())) {
            Some((own, &run)) if own.run != Some(run) => {
                let (node, address, zone) = (own.id, address.clone(), self.zone.clone());
                self.router.change(Change::UpdateNode { node, run, address, zone }).await
            }
            _ => Ok(()),
        }
    }

    async fn place(&self) -> Result<()> {
        let (router, catalog) = (&self.router, self.router.catalog());
        if !router.node.members.leads(GroupId::Catalog) {
            return Ok(());
        }
        let mut reports =
            router.node.peers.reports(|it| (!it.is_stopping).then(|| it.stopped.clone()));
        reports.extend(router.node_id().map(|own: NodeId| (own, router.node.members.stopped())));
        let lost = reports.iter().flat_map(|report| &report.1).filter(|stopped| stopped.is_lost);
        let survey = Survey {
            lost: lost.map(|stopped| (stopped.group, stopped.member)).collect(),
            up: reports.iter().map(|report| report.0).collect(),
        };
        let placements = placement::plan(&catalog, &survey);
        if placements == catalog.placements {
            return Ok(());
        }
        router.change(Change::Place { layout: catalog.layout, placements }).await
    }
}

/// Has other nodes take over the groups that this one leads, as far as any can.
pub(crate) async fn step_aside(router: &Router) {
    router.node.standing.begin_stopping();
    let (groups, began) = (router.node.members.groups(), Instant::now());
    groups.iter().filter(|group| group.voters().len() > 1).for_each(|group| group.stand_down());
    if router.catalog().nodes.len() == 1 {
        return;
    }
    // Until the others have heard that it is stopping, one may still hand it a group.
    let hand_over = async |group: &Arc<crate::raft::Group>| {
        let (mut led, mut asked) = (began, None::<Instant>);
        while began.elapsed() < HANDOVER_PATIENCE && led.elapsed() < FAREWELL {
            if let (Some(roll), Some(placement)) =
                (group.roll(), router.catalog().placement(group.id))
                && roll.voters.iter().any(|it| *it != group.member && router.is_up(it.node()))
            {
                led = Instant::now();
                if asked.is_none_or(|at| at.elapsed() > FAREWELL)
                    && let Some(heir) = primary::heir(router, group, &roll, placement)
                {
                    tracing::info!(
                        "handing {} over to node {} before stopping",
                        group.id,
                        heir.node()
                    );
                    asked = group.hand_over(heir).await.ok().map(|()| led);
                }
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    futures::future::join_all(groups.iter().map(hand_over)).await;
}
