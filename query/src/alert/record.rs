//! What the catalog keeps of alerts.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Entity, Error, NodeId, References, Result, Router, admin, data};
use sonde_model::Namespace;

use super::rule::{Rule, spec_of};
use crate::schedule::{Assigned, LogIndexes, named};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alert {
    /// Never reused.
    pub id: u32,
    pub name: String,
    pub from: Namespace,
    /// The collection of its episodes.
    pub into: Namespace,
    pub rule: Rule,
    /// It may hold a secret.
    pub webhook: Option<String>,
    pub(super) created_millis: i64,
    pub(super) progress: AlertProgress,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct AlertProgress {
    /// Events up to this sequence number are those of an earlier alert of its name.
    pub first_sequence: Option<i64>,
    /// Whether it has read the latest readings that came before it, and so takes others as new.
    pub has_started: bool,
    /// The webhook has taken every event up to this one.
    pub delivered: i64,
    /// Whether it has read the readings that came before it.
    pub is_backfilled: bool,
}

/// All the alerts on one collection, which one node evaluates together. It has the collection's name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RuleGroup {
    id: u32,
    pub from: Namespace,
    pub into: Namespace,
    pub epoch: u32,
    pub runner: Option<NodeId>,
    pub progress: GroupProgress,
}

/// Its times are milliseconds by the wall clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct GroupProgress {
    /// Every change up to these is in the episodes.
    pub seen: LogIndexes,
    /// So is every reading that was sent before this.
    pub current_at: Option<i64>,
    /// When all shards last answered.
    pub polled_at: Option<i64>,
    /// The times without an answer, oldest first, of which each is shorter than the one before.
    pub outages: Vec<Outage>,
    /// A restored cluster has another id.
    pub cluster_id: Option<String>,
    pub last_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Outage {
    pub end: i64,
    pub millis: i64,
}

impl Entity for Alert {
    const KIND: &str = "alert";

    fn references(&self) -> References {
        let uses = vec![self.from.clone(), self.into.clone()];
        References { uses, output: Some(self.into.clone()), removal: "sonde alert drop".into() }
    }
}

impl Entity for RuleGroup {
    const KIND: &str = "rule group";

    fn references(&self) -> References {
        References {
            uses: vec![self.from.clone()],
            output: None,
            removal: "sonde collection drop".into(),
        }
    }
}

impl Assigned for RuleGroup {
    fn id(&self) -> u32 {
        self.id
    }

    fn name(&self) -> &str {
        self.from.as_str()
    }

    fn epoch(&self) -> u32 {
        self.epoch
    }

    fn runner(&self) -> Option<NodeId> {
        self.runner
    }

    fn reassigned(self, epoch: u32, runner: NodeId) -> Self {
        Self { epoch, runner: Some(runner), ..self }
    }
}

impl Alert {
    pub fn named<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Self> {
        named(catalog, name)
    }

    /// Also creates the collection of episodes, if it is missing. Returns the id.
    pub(super) async fn create(
        router: &Router,
        name: &str,
        from: &Namespace,
        rule: Rule,
        webhook: Option<String>,
    ) -> Result<u32> {
        let into: Namespace = format!("{from}.alerts")
            .parse()
            .map_err(|why| Error::Invalid(format!("{from} cannot have alerts: {why}")))?;
        check_new(&*router.latest_catalog().await?, name, from, &into)?;
        admin::ensure_collection(router, &into, None).await?;
        Box::pin(data::inherit_zone(router, &into, std::slice::from_ref(from))).await?;
        let create = |catalog: &Catalog, _| {
            check_new(catalog, name, from, &into)?;
            catalog.existing(&into)?;
            Ok(Some(Self {
                id: catalog.next_id(),
                name: name.into(),
                from: from.clone(),
                into: into.clone(),
                rule: rule.clone(),
                webhook: webhook.clone(),
                created_millis: sonde_cluster::clock::now().timestamp_millis(),
                progress: AlertProgress::default(),
            }))
        };
        router.update_record(name, create).await?;
        Ok(Self::named(&router.catalog(), name)?.id)
    }

    /// Durably changes its progress, unless it has been dropped.
    pub(super) async fn advance(
        &self,
        router: &Router,
        change: impl Fn(&mut AlertProgress),
    ) -> Result<()> {
        let update = |latest: Option<Self>| {
            let mut latest = latest
                .filter(|it| it.id == self.id)
                .ok_or_else(|| Error::NotFound(String::new()))?;
            change(&mut latest.progress);
            Ok(latest)
        };
        match router.update_progress(&self.name, update).await {
            Err(Error::NotFound(_)) => Ok(()),
            outcome => outcome,
        }
    }

    /// Parts the alerts of a restored cluster from the nodes of the original.
    pub fn detach_all(catalog: &mut Catalog) -> Result<()> {
        catalog.edit_records(|group: &mut RuleGroup| group.runner = None)
    }
}

fn check_new(catalog: &Catalog, name: &str, from: &Namespace, into: &Namespace) -> Result<()> {
    spec_of(catalog, from)?;
    let is_a_jobs = catalog.owner_of(into).is_some_and(|owner| owner.kind != Alert::KIND);
    if catalog.record::<Alert>(name).is_some() {
        Err(Error::AlreadyExists(format!(
            "an alert named {name:?} exists; choose another name, or drop it"
        )))
    } else if is_a_jobs || catalog.collection(into).is_some_and(|it| it.spec.is_some()) {
        Err(Error::Conflict(format!(
            "the episodes belong in {into}, which holds readings or a job's rows; copy it elsewhere and drop it"
        )))
    } else {
        Ok(())
    }
}

impl RuleGroup {
    /// The collections that have alerts and no group, or the reverse.
    pub fn outdated(catalog: &Catalog) -> Vec<Namespace> {
        let wanted = BTreeSet::from_iter(catalog.records::<Alert>().map(|it| &it.from));
        let known = BTreeSet::from_iter(catalog.records::<Self>().map(|it| &it.from));
        wanted.symmetric_difference(&known).map(|&it| it.clone()).collect()
    }

    /// Gives a collection a group if it has alerts, and otherwise none.
    pub async fn update(router: &Router, from: &Namespace) -> Result<()> {
        if !Self::outdated(&*router.latest_catalog().await?).contains(from) {
            return Ok(());
        }
        let update = |catalog: &Catalog, old: Option<Self>| {
            let new = |alert: &Alert| {
                let (id, into) = (catalog.next_id(), alert.into.clone());
                Self {
                    id,
                    from: from.clone(),
                    into,
                    epoch: id,
                    runner: None,
                    progress: GroupProgress::default(),
                }
            };
            Ok(catalog
                .records::<Alert>()
                .find(|it| it.from == *from)
                .map(|alert| old.unwrap_or_else(|| new(alert))))
        };
        router.update_record(from.as_str(), update).await
    }

    /// Durably replaces the progress, unless the group has been assigned again since this.
    pub async fn record_progress(&self, router: &Router, progress: &GroupProgress) -> Result<()> {
        let replace = |old| Ok(Self { progress: progress.clone(), ..self.same_epoch(old)? });
        router.update_progress(self.name(), replace).await
    }
}
