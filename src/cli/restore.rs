//! `sonde restore` and `sonde recover`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bson::doc;
use clap::{ArgGroup, Args};
use sonde_backup::{Manifest, Store};
use sonde_cluster::backup::RestoreStep;
use sonde_cluster::{Catalog, Loss, Survivor};
use sonde_ingest::Source;
use sonde_model::{Namespace, ShardId};
use sonde_query::{Alert, Job};

use super::backup::from_client;
use super::output::{counted, integer, note, progress_bar};
use super::{Session, process};
use crate::client::Answer;
use crate::v1::RestoreCollectionRequest;

const PROGRESS: &str = "{bar:30} {percent}%, {eta} to go";

#[derive(Args)]
#[command(
    group(ArgGroup::new("target").required(true).args(["data", "collection"])),
    after_help = "With --data it needs no server. `sonde serve --data DIR` then starts a new cluster, \
                  whose sources\ngo on from the backup's offsets in consumer groups of their own."
)]
pub struct Restore {
    /// A folder, or s3://BUCKET/PREFIX
    store: String,
    /// One that `sonde backups` lists [default: the newest, or the newest with all of --collection]
    #[arg(long, value_name = "ID")]
    backup: Option<String>,
    /// A new or empty folder, for the new cluster's first node
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Turn the collections' retention off. Without it, expiry goes on from the backup's time
    #[arg(long, conflicts_with = "collection")]
    keep_all: bool,
    /// Restore only this, into the running cluster. If it exists, it gets back just what it has lost
    #[arg(long, value_name = "DB.COLL")]
    collection: Option<Namespace>,
    /// Give that collection another name
    #[arg(long, value_name = "DB.COLL", conflicts_with = "data")]
    into: Option<Namespace>,
}

#[derive(Args)]
#[command(
    after_help = "Use it only if the other nodes will not come back, and on one node only: the one \
                        with the most\nshards. Stop that node first. Any old node that reaches the new \
                        cluster stops for good."
)]
pub struct Recover {
    /// The folder of a node that has survived
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Only say what may be missing
    #[arg(long)]
    dry_run: bool,
}

/// Parts a new cluster's sources, jobs and alerts from the one that it came from.
fn detach(catalog: &mut Catalog) -> sonde_cluster::Result<()> {
    Source::detach_all(catalog).and(Job::detach_all(catalog)).and(Alert::detach_all(catalog))
}

impl Restore {
    pub async fn run(self, session: &Session) -> Result<()> {
        let store = Store::open(&self.store)?;
        let whole = match (&self.collection, &self.backup) {
            (Some(name), None) => sonde_backup::newest_with(&store, name).await?,
            _ => None,
        };
        let backup = match whole {
            Some(backup) => backup,
            None => Manifest::find(&store, self.backup.as_deref()).await?,
        };
        match &self.collection {
            Some(name) => {
                one_collection(session, (&store, &backup), name, self.into.as_ref().unwrap_or(name))
                    .await
            }
            None => {
                new_cluster(
                    session,
                    (&store, &backup),
                    &self.data.unwrap_or_default(),
                    self.keep_all,
                )
                .await
            }
        }
    }
}

async fn new_cluster(
    session: &Session,
    (store, backup): (&Store, &Manifest),
    data: &Path,
    keeps_all: bool,
) -> Result<()> {
    let bar = progress_bar(Some(backup.bytes()), PROGRESS)?;
    let catalog =
        sonde_backup::restore_cluster(store, backup, data, keeps_all, detach, move |it| {
            bar.inc(it)
        })
        .await?;
    warn_of_incomplete(&catalog);
    for collection in catalog.collections.iter() {
        let retention = collection.retention();
        if retention.raw.or(retention.summaries).is_some() {
            note(&format!(
                "warning: {} goes on expiring from the backup's time, and `sonde status` tells how to \
                 bring that up to date; to keep it all, restore with --keep-all",
                collection.name
            ));
        }
    }
    let (data, shards, collections) =
        (data.display(), catalog.shards.len(), catalog.collections.len());
    let sentence = format!(
        "Restored {} on {}, as of {}. Start the new cluster with `sonde serve --data {data}`",
        counted(collections, "collection"),
        counted(shards, "shard"),
        backup.taken_at,
    );
    let report = doc! {
        "data": data.to_string(),
        "backup": &backup.id,
        "clusterId": catalog.cluster_id,
        "takenAt": &backup.taken_at,
        "shards": integer(shards),
        "collections": integer(collections),
        "bytes": integer(backup.bytes()),
    };
    session.output.report(&sentence, report)
}

async fn one_collection(
    session: &Session,
    (store, backup): (&Store, &Manifest),
    name: &Namespace,
    into: &Namespace,
) -> Result<()> {
    let (client, bar) = (session.connect().await?, progress_bar(None, "{bytes} read")?);
    let (is_new, mut stored, mut expired) =
        (client.collection(into.as_str()).await?.is_none(), 0, 0);
    let send = async |step: RestoreStep| {
        let request =
            RestoreCollectionRequest { collection: into.to_string(), step: step.encode()? };
        let counts =
            client.admin().restore_collection(request).await.answer().map_err(from_client)?;
        (stored, expired) = (stored + counts.stored, expired + counts.expired);
        Ok(())
    };
    let saved =
        sonde_backup::restore_collection(store, backup, name, send, move |it| bar.inc(it)).await?;
    if is_new && saved.retention().raw.or(saved.retention().summaries).is_some() {
        note(&format!(
            "{into} has no retention now; give it one again with `sonde collection set`"
        ));
    }
    if expired > 0 {
        note(&format!(
            "warning: the backup has {} that had expired, which this cannot put back; restore with --into to get those",
            counted(expired, "reading")
        ));
    }
    let what = counted(stored, if saved.spec.is_some() { "reading" } else { "document" });
    let next = if is_new { "" } else { ". `sonde status` shows whether anything is still missing" };
    let report = doc! {
        "collection": into.as_str(),
        "backup": &backup.id,
        "takenAt": &backup.taken_at,
        "stored": integer(stored),
        "expired": integer(expired),
    };
    session
        .output
        .report(&format!("Restored {what} into {into}, as of {}{next}", backup.taken_at), report)
}

impl Recover {
    pub async fn run(self, session: &Session) -> Result<()> {
        process::make_new_files_private();
        let mut report = doc! { "data": self.data.display().to_string() };
        let announce = |survivor: &Survivor| {
            let numbers =
                |shards: &[ShardId]| Vec::from_iter(shards.iter().map(|it| integer(it.0)));
            report.extend(
                doc! { "shards": numbers(&survivor.kept), "lostShards": numbers(&survivor.lost) },
            );
            warn_of_losses(survivor);
            !self.dry_run
        };
        let Some(catalog) = sonde_cluster::recover(&self.data, announce, detach).await? else {
            return session.output.report("Nothing was changed", report);
        };
        warn_of_incomplete(&catalog);
        let incomplete =
            Vec::from_iter(catalog.records::<Loss>().map(|loss| loss.collection.as_str()));
        report.extend(doc! { "clusterId": &catalog.cluster_id, "incomplete": incomplete });
        let sentence = format!(
            "Recovered. Start this node with `sonde serve --data {}`, and others with empty folders and --join",
            self.data.display()
        );
        session.output.report(&sentence, report)
    }
}

fn warn_of_incomplete(catalog: &Catalog) {
    catalog.records::<Loss>().for_each(|loss| note(&format!("warning: {}", loss.explanation)));
}

fn warn_of_losses(Survivor { others, kept, lost }: &Survivor) {
    let names = |shards: &[ShardId]| {
        Vec::from_iter(shards.iter().map(|it| format!("shard {it}"))).join(", ")
    };
    if !kept.is_empty() && !others.is_empty() {
        note(&format!(
            "This node has {}. Writes may be missing that {} acknowledged without it: the last moments', or \
             more if it was down or behind. Sending them again is harmless.",
            names(kept),
            others.join(" and ")
        ));
    }
    if !lost.is_empty() {
        note(&format!(
            "Wholly lost, since this node has no replica: {}. Queries that need those will fail.",
            names(lost)
        ));
    }
}
