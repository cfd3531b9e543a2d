//! `sonde backup` and `sonde backups`.

use std::collections::HashSet;
use std::num::NonZeroU32;

use anyhow::{Result, ensure};
use bson::doc;
use clap::Args;
use futures::{StreamExt, TryStreamExt};
use indicatif::HumanBytes;
use sonde_backup::{Manifest, Pruned, Store};
use sonde_cluster::Error;
use sonde_cluster::backup::{self, Piece};

use super::output::{counted, integer, note, progress_bar};
use super::{Session, process};
use crate::client::{Answer, Client};
use crate::units::{format_duration, parse_duration};
use crate::v1::backup_response::Part;
use crate::v1::{BackupPiece, BackupRequest, ScheduleBackupsRequest};

#[derive(Args)]
#[command(
    after_help = "It adds only what the store's last backup lacks, and reads and writes go on \
                        meanwhile.\nIt holds every write that was acknowledged before it began, and \
                        the sources' passwords.\nFor S3, set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, \
                        and AWS_REGION or AWS_ENDPOINT_URL."
)]
pub struct Backup {
    /// A folder, or s3://BUCKET/PREFIX
    #[arg(required_unless_present = "unschedule")]
    store: Option<String>,
    /// Build on no earlier backup
    #[arg(long, conflicts_with = "every")]
    full: bool,
    /// Have the cluster take one now and then this often, like 1d. The store is then the server's
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    every: Option<u64>,
    /// Afterwards, prune all but the newest so many
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroU32>,
    /// End the schedule
    #[arg(long, conflicts_with_all = ["store", "full", "every", "keep"])]
    unschedule: bool,
}

#[derive(Args)]
#[command(after_help = "It needs no server.")]
pub struct Backups {
    /// A folder, or s3://BUCKET/PREFIX
    store: String,
    /// Read every file, and check it against its checksum
    #[arg(long)]
    verify: bool,
    /// First prune all but the newest so many of each cluster
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroU32>,
}

/// A client's error, for the library to hand back.
pub(super) fn from_client(error: impl std::fmt::Display) -> Error {
    Error::Unavailable(error.to_string())
}

impl Backup {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (client, name) = (session.connect().await?, self.store.unwrap_or_default());
        ensure!(self.unschedule || !name.is_empty(), "give a folder, or s3://BUCKET/PREFIX");
        if self.unschedule || self.every.is_some() {
            return schedule(session, &client, name, self.every, self.keep).await;
        }
        process::make_new_files_private();
        let (stop_requested, store) = (process::stop_requested()?, Store::create(&name).await?);
        let bar = progress_bar(None, "{bytes} added")?;
        let begin = |previous| begin(&client, previous);
        let taken =
            sonde_backup::take(&store, self.full, begin, |bytes| bar.inc(bytes), stop_requested)
                .await?;
        bar.finish_and_clear();
        let (Manifest { id, taken_at, cluster_id, .. }, bytes, added) =
            (&taken, taken.bytes(), taken.added_bytes());
        let sentence = format!(
            "Backed up {} into {store} as {id}, as of {taken_at}. It added {}",
            HumanBytes(bytes),
            HumanBytes(added)
        );
        let report = doc! {
            "id": id,
            "folder": &name,
            "clusterId": cluster_id,
            "takenAt": taken_at,
            "bytes": integer(bytes),
            "addedBytes": integer(added),
        };
        session.output.report(&sentence, report)?;
        prune(&store, self.keep).await
    }
}

async fn schedule(
    session: &Session,
    client: &Client,
    store: String,
    every: Option<u64>,
    keep: Option<NonZeroU32>,
) -> Result<()> {
    let sentence = match every.map(format_duration) {
        Some(every) => format!(
            "The cluster backs up into {store} now, and every {every}. `sonde status` shows the last"
        ),
        None => "The cluster takes no more backups by itself".into(),
    };
    let report = doc! { "store": every.map(|_| &store), "everyMillis": every.map(integer) };
    let request = ScheduleBackupsRequest {
        store,
        every_millis: every.unwrap_or(0),
        keep: keep.map_or(0, Into::into),
    };
    client.admin().schedule_backups(request).await.answer()?;
    session.output.report(&sentence, report)
}

async fn begin(client: &Client, previous: Vec<backup::Part>) -> Result<backup::Backup, Error> {
    let garbled = || from_client("the server's answer is no backup; use a `sonde` of its version");
    let request = BackupRequest {
        previous: previous.iter().map(backup::Part::encode).collect::<Result<_, _>>()?,
    };
    let messages = client.admin().backup(request).await.answer().map_err(from_client)?;
    let mut parts =
        messages.map(|it| it.map(|it| tonic::Response::new(it.part)).answer().map_err(from_client));
    let Some(Some(Part::Contents(contents))) = parts.try_next().await? else {
        return Err(garbled());
    };
    let pieces = parts.map(move |part| match part? {
        Some(Part::Piece(BackupPiece { data, crc32, description })) => {
            Ok(Piece::New(backup::Part::decode(&description).map_err(|_| garbled())?, data, crc32))
        }
        Some(Part::Unchanged(at)) => Ok(Piece::Unchanged(at as usize)),
        _ => Err(garbled()),
    });
    Ok(backup::Backup { contents: contents.into(), pieces: pieces.boxed() })
}

async fn prune(store: &Store, keep: Option<NonZeroU32>) -> Result<()> {
    let Some(keep) = keep else { return Ok(()) };
    let Pruned { backups, bytes } = sonde_backup::prune(store, keep).await?;
    note(&format!("Pruned {}, which freed {}", counted(backups, "backup"), HumanBytes(bytes)));
    Ok(())
}

impl Backups {
    pub async fn run(self, session: &Session) -> Result<()> {
        let store = Store::open(&self.store)?;
        prune(&store, self.keep).await?;
        let (mut rows, mut sound, mut damaged) = (Vec::new(), HashSet::new(), Vec::new());
        let bar = progress_bar(None, "{bytes} checked")?;
        for id in Manifest::ids(&store).await? {
            let read = async {
                let Some(backup) = Manifest::read(&store, &id).await? else { return Ok(()) };
                rows.push(doc! {
                    "id": &id,
                    "time": &backup.taken_at,
                    "bytes": integer(backup.bytes()),
                    "addedBytes": integer(backup.added_bytes()),
                    "clusterId": &backup.cluster_id,
                });
                match self.verify {
                    true => {
                        sonde_backup::verify(&store, &backup, &mut sound, |bytes| bar.inc(bytes))
                            .await
                    }
                    false => Ok(()),
                }
            };
            match read.await {
                Err(Error::Invalid(why)) => damaged.push(format!("{id}: {why}")),
                other => other?,
            }
        }
        bar.finish_and_clear();
        ensure!(
            !(self.verify && rows.is_empty() && damaged.is_empty()),
            "{store} has no backups to verify"
        );
        let count = counted(rows.len(), "backup");
        session.output.list(rows.into_iter(), "The store has no backups")?;
        ensure!(damaged.is_empty(), "these cannot be restored:\n{}", damaged.join("\n"));
        if self.verify {
            note(&format!("Verified {count}"));
        }
        Ok(())
    }
}
