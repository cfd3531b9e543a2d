//! A job's record in the catalog, and the changes that can be made to it.

use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Entity, Error, NodeId, References, Result, Router, admin};
use sonde_model::Namespace;

use super::JobSettings;
use super::progress::Progress;
use crate::schedule::{Assigned, named};

/// A pipeline that keeps one collection up to date from another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Never reused.
    pub id: u32,
    pub name: String,
    pub from: Namespace,
    pub into: Namespace,
    /// Rises each time that the job is assigned, which fences its earlier runners.
    pub epoch: u32,
    /// The node that it was assigned to last.
    pub runner: Option<NodeId>,
    pub settings: JobSettings,
    pub(super) progress: Progress,
}

impl Entity for Job {
    const KIND: &str = "job";

    fn references(&self) -> References {
        let uses = vec![self.from.clone(), self.into.clone()];
        References { uses, output: Some(self.into.clone()), removal: "sonde job drop".into() }
    }
}

impl Assigned for Job {
    fn id(&self) -> u32 {
        self.id
    }

    fn name(&self) -> &str {
        &self.name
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

impl Job {
    pub fn named<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Self> {
        named(catalog, name)
    }

    /// Also creates `into`, as a plain collection, if it is missing.
    pub(crate) async fn create(
        router: &Router,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: JobSettings,
    ) -> Result<()> {
        check_new(&*router.latest_catalog().await?, name, from, into)?;
        admin::ensure_collection(router, into, None).await?;
        let create = |catalog: &Catalog, _| {
            check_new(catalog, name, from, into)?;
            catalog.existing(into)?;
            Ok(Some(Self {
                id: catalog.next_id(),
                name: name.into(),
                from: from.clone(),
                into: into.clone(),
                epoch: catalog.next_id(),
                runner: None,
                settings: settings.clone(),
                progress: Progress::default(),
            }))
        };
        router.update_record(name, create).await
    }

    /// Durably replaces the progress, unless the job has been assigned again since this.
    pub(super) async fn record_progress(&self, router: &Router, progress: &Progress) -> Result<()> {
        let replace = |old| Ok(Self { progress: progress.clone(), ..self.same_epoch(old)? });
        router.update_progress(&self.name, replace).await
    }

    pub(super) async fn remove(router: &Router, name: &str) -> Result<()> {
        router
            .update_record(name, |catalog, _| Self::named(catalog, name).map(|_| None::<Self>))
            .await
    }

    /// Parts the jobs of a restored cluster from the nodes of the original.
    pub fn detach_all(catalog: &mut Catalog) -> Result<()> {
        catalog.edit_records(|job: &mut Self| job.runner = None)
    }
}

fn check_new(catalog: &Catalog, name: &str, from: &Namespace, into: &Namespace) -> Result<()> {
    if catalog.record::<Job>(name).is_some() {
        let message = format!("a job named {name:?} exists; choose another name, or drop it");
        Err(Error::AlreadyExists(message))
    } else if catalog.existing(from)?.spec.is_none() {
        let message = format!("{from} is a plain collection; a job reads a readings collection");
        Err(Error::Invalid(message))
    } else if let Some(other) = catalog.owner_of(into) {
        let message =
            format!("the {} {:?} writes to {into}; choose another --into", other.kind, other.name);
        Err(Error::Conflict(message))
    } else if catalog.collection(into).is_some_and(|existing| existing.spec.is_some()) {
        Err(Error::Invalid(format!("{into} holds readings; give --into a new or plain collection")))
    } else {
        Ok(())
    }
}
