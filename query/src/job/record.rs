//! A job's record in the catalog, and the changes that can be made to it.

use bson::Document;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Entity, Error, NodeId, References, Result, Router, admin};
use sonde_model::Namespace;

/// A pipeline that keeps one collection up to date from another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Never reused.
    pub id: u32,
    pub name: String,
    pub from: Namespace,
    pub into: Namespace,
    /// Rises each time that a runner takes the job on, which fences the earlier ones.
    pub epoch: u32,
    /// The node that took it on last.
    pub runner: Option<NodeId>,
    pub settings: Document,
    pub progress: Document,
}

impl Entity for Job {
    const KIND: &str = "job";

    fn references(&self) -> References {
        let uses = vec![self.from.clone(), self.into.clone()];
        References { uses, output: Some(self.into.clone()), removal: "sonde job drop".into() }
    }
}

impl Job {
    pub fn named<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Self> {
        let missing = || Error::NotFound(format!("there is no job {name:?}; see `sonde job list`"));
        catalog.record(name).ok_or_else(missing)
    }

    /// Also creates `into`, as a plain collection, if it is missing.
    pub(crate) async fn create(
        router: &Router,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: Document,
    ) -> Result<()> {
        check_new(&*router.sync().await?, name, from, into)?;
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
                progress: Document::new(),
            }))
        };
        router.update_record(name, create).await
    }

    /// The job under a new epoch, which fences whoever ran it before.
    pub(super) async fn claim(router: &Router, name: &str) -> Result<Self> {
        let runner = router.node_id();
        let claim = |catalog: &Catalog, _| {
            let job = Self::named(catalog, name)?.clone();
            Ok(Some(Self { epoch: catalog.next_id(), runner, ..job }))
        };
        router.update_record(name, claim).await?;
        let job = Self::named(&router.catalog(), name)?.clone();
        match job.runner == runner {
            true => Ok(job),
            false => Err(Error::Conflict(format!("another node has taken the job {name:?} on"))),
        }
    }

    /// Durably replaces the progress, unless the job has been claimed again since this.
    pub(super) async fn record_progress(&self, router: &Router, progress: Document) -> Result<()> {
        let replace = |old: Option<Self>| match old.filter(|old| old.epoch == self.epoch) {
            Some(job) => Ok(Self { progress: progress.clone(), ..job }),
            None => Err(Error::Conflict("the job was dropped, or a newer run has it".into())),
        };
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
        let message = format!("the job {:?} writes to {into}; choose another --into", other.name);
        Err(Error::Conflict(message))
    } else if catalog.collection(into).is_some_and(|existing| existing.spec.is_some()) {
        Err(Error::Invalid(format!("{into} holds readings; give --into a new or plain collection")))
    } else {
        Ok(())
    }
}
