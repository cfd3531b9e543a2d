//! `sonde backup` and `sonde restore`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use bson::doc;
use clap::Args;
use indicatif::HumanBytes;
use sonde_cluster::{BackupWriter, Contents, Piece, Restored};
use sonde_ingest::Source;
use sonde_query::{Alert, Job};

use super::output::{counted, integer, note, progress_bar};
use super::{Session, process};
use crate::client::Answer;
use crate::v1::BackupPiece;
use crate::v1::backup_response::Part;

#[derive(Args)]
#[command(after_help = "Reads and writes go on meanwhile. It holds every write that was \
                        acknowledged before it began,\nand the sources' passwords.")]
pub struct Backup {
    /// A new or empty folder on this machine
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

#[derive(Args)]
#[command(after_help = "It needs no server. `sonde serve --data DIR` then starts a new cluster, \
                        whose sources go on\nfrom the backup's offsets in consumer groups of their \
                        own.")]
pub struct Restore {
    /// A folder that `sonde backup` made
    #[arg(value_name = "DIR")]
    backup: PathBuf,
    /// A new or empty folder, for the new cluster's first node
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Turn the collections' retention off. Without it, expiry goes on from the backup's time
    #[arg(long)]
    keep_all: bool,
}

impl Backup {
    pub async fn run(self, session: &Session) -> Result<()> {
        let stop_requested = process::stop_requested()?;
        let contents = tokio::select! {
            contents = self.copy(session) => contents?,
            () = stop_requested => bail!("the backup was interrupted, and has been deleted"),
        };
        let folder = self.folder.display();
        let taken_at = contents.taken_at.try_to_rfc3339_string()?;
        let bytes = contents.files.iter().map(|file| file.bytes).sum();
        let sentence = format!("Backed up {} into {folder}, as of {taken_at}", HumanBytes(bytes));
        let report = doc! {
            "folder": folder.to_string(),
            "clusterId": contents.cluster_id,
            "takenAt": taken_at,
            "bytes": integer(bytes),
        };
        session.output.report(&sentence, report)
    }

    async fn copy(&self, session: &Session) -> Result<Contents> {
        const GARBLED: &str = "the server's answer is no backup; use a `sonde` of its version";
        let mut admin = session.admin().await?;
        let mut writer = BackupWriter::create(&self.folder)?;
        let mut messages = admin.backup(()).await.answer()?;
        let mut next = async || -> Result<_> {
            let message = messages.message().await.map(tonic::Response::new).answer()?;
            Ok(message.and_then(|message| message.part))
        };
        let Some(Part::Contents(contents)) = next().await? else { bail!(GARBLED) };
        let contents = Contents::from(contents);
        writer.expect(&contents.files)?;
        let bar = progress_bar(Some(0), "{bar:30} {bytes} of {total_bytes}, {eta} to go")?;
        bar.set_length(contents.files.iter().map(|file| file.bytes).sum());
        while let Some(part) = next().await? {
            let Part::Piece(BackupPiece { path, data, crc32 }) = part else { bail!(GARBLED) };
            bar.inc(data.len() as u64);
            writer.write(Piece { path, data, crc32 })?;
        }
        writer.finish(&contents)?;
        Ok(contents)
    }
}

impl Restore {
    pub async fn run(self, session: &Session) -> Result<()> {
        let bar = progress_bar(Some(0), "{bar:30} {percent}%, {eta} to go")?;
        let report = move |done, total| {
            bar.set_length(total);
            bar.set_position(done);
        };
        let Restored { catalog, taken_at, bytes } = sonde_cluster::restore(
            &self.backup,
            &self.data,
            self.keep_all,
            |catalog| {
                Source::detach_all(catalog)
                    .and(Job::detach_all(catalog))
                    .and(Alert::detach_all(catalog))
            },
            report,
        )
        .await?;
        for collection in catalog.collections.iter() {
            let retention = collection.retention();
            if retention.raw.or(retention.summaries).is_some() {
                note(&format!(
                    "warning: {} goes on expiring from the backup's time, and `sonde status` tells \
                     how to bring that up to date; to keep it all, restore with --keep-all",
                    collection.name
                ));
            }
        }
        let data = self.data.display();
        let shards = catalog.shards.len() as u64;
        let collections = catalog.collections.len() as u64;
        let sentence = format!(
            "Restored {} on {}, as of {taken_at}. Start the new cluster with `sonde serve --data \
             {data}`",
            counted(collections, "collection"),
            counted(shards, "shard"),
        );
        let report = doc! {
            "data": data.to_string(),
            "clusterId": catalog.cluster_id,
            "takenAt": taken_at,
            "shards": integer(shards),
            "collections": integer(collections),
            "bytes": integer(bytes),
        };
        session.output.report(&sentence, report)
    }
}
