//! The commands about the cluster as a whole: `sonde node`, `replicas`, `clock` and `compact`.

use anyhow::Result;
use bson::{DateTime, doc};
use clap::{Args, Subcommand, value_parser};
use indicatif::HumanBytes;
use sonde_cluster::MAX_REPLICAS;
use sonde_cluster::clock;

use super::Session;
use super::output::{counted, integer};
use crate::client::Answer;
use crate::v1::{ConfirmClockRequest, RemoveNodeRequest, SetReplicasRequest};

pub const NODE_COLUMNS: &str = "id, address, up, version, zone, rack, replicas, primaries, leaving";

#[derive(Subcommand)]
pub enum Node {
    /// List the nodes that hold data. Routers are not recorded
    #[command(alias = "ls")]
    List,
    /// Take a node, dead or alive, out of the cluster; returns once others have its replicas
    Remove {
        /// Its address or its id
        node: String,
    },
}

impl Node {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.admin().await?;
        match self {
            Self::List => {
                let nodes = admin.list_nodes(()).await.answer()?.nodes;
                session
                    .output
                    .print(nodes.iter().map(|node| session.output.row(node, NODE_COLUMNS)))
            }
            Self::Remove { node } => {
                admin.remove_node(RemoveNodeRequest { node: node.clone() }).await.answer()?;
                session.output.report(&format!("Removed node {node}"), doc! { "removed": node })
            }
        }
    }
}

#[derive(Args)]
pub struct Replicas {
    /// The new count. Members are added or retired in the background
    #[arg(value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_REPLICAS)))]
    count: Option<u32>,
}

impl Replicas {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.admin().await?;
        if let Some(replicas) = self.count {
            admin.set_replicas(SetReplicasRequest { replicas }).await.answer()?;
        }
        let listed = admin.list_nodes(()).await.answer()?;
        let sentence = format!(
            "Each shard gets up to {}, and the cluster has {}",
            counted(listed.replicas, "replica"),
            counted(listed.nodes.len(), "node")
        );
        session.output.report(&sentence, doc! { "replicas": integer(listed.replicas) })
    }
}

#[derive(Subcommand)]
pub enum Clock {
    /// Have expiry go by the server's clock again, after a jump or a long stop. What is too old by
    /// then is deleted for good
    Confirm {
        /// What time it is, like 2024-06-15T12:00:00Z. The server's clock must be within half an
        /// hour of it [default: this machine's time]
        #[arg(value_parser = time)]
        time: Option<DateTime>,
    },
}

fn time(text: &str) -> Result<DateTime, String> {
    sonde_ingest::parse_date(&text.into()).map_err(|why| format!("it {why}"))
}

impl Clock {
    pub async fn run(self, session: &Session) -> Result<()> {
        let Self::Confirm { time } = self;
        let time_millis = time.unwrap_or_else(clock::now).timestamp_millis();
        let mut admin = session.admin().await?;
        let confirmed = admin.confirm_clock(ConfirmClockRequest { time_millis }).await.answer()?;
        let time = DateTime::from_millis(confirmed.time_millis);
        let sentence =
            format!("Expiry goes by the clock, which said {}", time.try_to_rfc3339_string()?);
        session.output.report(&sentence, doc! { "time": time })
    }
}

pub async fn compact(session: &Session) -> Result<()> {
    let client = session.connect().await?;
    client.admin().compact(()).await.answer()?;
    let tallies = client.collections().await?.into_iter().filter_map(|status| status.tally);
    let (bytes, on_disk) =
        tallies.fold((0, 0), |sum, it| (sum.0 + it.bytes, sum.1 + it.disk_bytes));
    let sentence =
        format!("Compacted: a replica of the collections takes {} of disk", HumanBytes(on_disk));
    session
        .output
        .report(&sentence, doc! { "bytes": integer(bytes), "diskBytes": integer(on_disk) })
}
