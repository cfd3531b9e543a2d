//! `sonde shard`.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use bson::doc;
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{ProgressBar, ProgressFinish};

use super::Session;
use super::output::{counted, integer, note};
use crate::client::{Answer, Client};
use crate::v1::{AddShardRequest, DrainShardRequest};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// Add an empty shard, which the balancer fills, and print its id
    Add {
        /// Keep its replicas on the nodes of this zone, and give it the ranges pinned to the zone
        #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
        zone: Option<String>,
    },
    /// Move a shard's chunks to the others and remove it; returns when done
    Drain {
        /// Its id
        shard: u32,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let client = session.connect().await?;
        let mut admin = client.admin();
        match self {
            Self::Add { zone } => {
                let request = AddShardRequest { zone: zone.clone() };
                let id = admin.add_shard(request).await.answer()?.shard;
                let place = zone.as_ref().map(|zone| format!(" in the zone {zone}"));
                let sentence = format!("Added shard {id}{}", place.unwrap_or_default());
                let added = doc! { "id": integer(id), "zone": zone };
                session.output.report(&sentence, session.output.row(&added, "id, zone"))
            }
            Self::Drain { shard } => {
                tokio::select! {
                    reply = admin.drain_shard(DrainShardRequest { shard: Some(shard) }) => reply.answer()?,
                    never = show_progress(&client, shard) => match never {},
                };
                let sentence = format!("Drained and removed shard {shard}");
                session.output.report(&sentence, doc! { "drained": integer(shard) })
            }
        }
    }
}

/// Shows how many chunks remain, on a terminal, and says what the drain is waiting for.
async fn show_progress(client: &Client, shard: u32) -> Infallible {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    let mut said = None;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        // If the server has gone, the drain's own call says so.
        let Ok(balancer) = client.admin().get_balancer(()).await else {
            continue;
        };
        let mut drains = balancer.into_inner().drains.into_iter();
        let Some(drain) = drains.find(|drain| drain.shard == shard) else { continue };
        let left = counted(drain.chunks, "chunk");
        bar.set_message(format!("Draining shard {shard}: {left} to go"));
        if let Some(what) = drain.waiting_for.as_ref().filter(|_| drain.waiting_for != said) {
            bar.suspend(|| note(&format!("Waiting for {what}. The drain goes on if you leave.")));
        }
        said = drain.waiting_for;
    }
}
