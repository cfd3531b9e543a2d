//! `sonde shard`.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use bson::doc;
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{ProgressBar, ProgressFinish};

use super::output::note;
use super::{Session, counted, integer};
use crate::client::{Answer, Client};
use crate::v1::{AddShardRequest, DrainShardRequest, GetBalancerRequest};

const LOOK_EVERY: Duration = Duration::from_millis(500);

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
                let zone = session.optional(zone.as_deref());
                session.output.report(&sentence, doc! { "id": integer(id.into()), "zone": zone })
            }
            Self::Drain { shard } => {
                tokio::select! {
                    reply = admin.drain_shard(DrainShardRequest { shard: Some(shard) }) => reply.answer()?,
                    never = show_progress(&client, shard) => match never {},
                };
                let sentence = format!("Drained and removed shard {shard}");
                session.output.report(&sentence, doc! { "drained": integer(shard.into()) })
            }
        }
    }
}

/// The count is drawn only on a terminal. What holds the drain up is said anywhere.
async fn show_progress(client: &Client, shard: u32) -> Infallible {
    let (bar, mut said) = (ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear), None);
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        // If the server has gone, the drain's own call says so.
        let Ok(balancer) = client.admin().get_balancer(GetBalancerRequest {}).await else {
            continue;
        };
        let mut drains = balancer.into_inner().drains.into_iter();
        let Some(drain) = drains.find(|drain| drain.shard == shard) else { continue };
        let left = counted(drain.chunks.into(), "chunk");
        bar.set_message(format!("Draining shard {shard}: {left} to go"));
        if let Some(what) = drain.waiting_for.as_ref().filter(|_| drain.waiting_for != said) {
            bar.suspend(|| note(&format!("Waiting for {what}. The drain goes on if you leave.")));
        }
        said = drain.waiting_for;
    }
}
