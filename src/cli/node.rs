//! `sonde node` and `sonde replicas`.

use anyhow::Result;
use bson::{Document, doc};
use clap::{Args, Subcommand, value_parser};
use sonde_cluster::MAX_REPLICAS;

use super::{Session, counted, integer};
use crate::client::Answer;
use crate::v1::{ListNodesRequest, NodeStatus, RemoveNodeRequest, SetReplicasRequest};

#[derive(Subcommand)]
pub enum Command {
    /// List the nodes that hold data. Routers are not recorded
    #[command(alias = "ls")]
    List,
    /// Take a node, dead or alive, out of the cluster; returns once others have its replicas
    Remove {
        /// Its address or its id
        node: String,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.connect().await?.admin();
        match self {
            Self::List => {
                let nodes = admin.list_nodes(ListNodesRequest {}).await.answer()?.nodes;
                session.output.print(nodes.iter().map(|node| row(session, node)))
            }
            Self::Remove { node } => {
                admin.remove_node(RemoveNodeRequest { node: node.clone() }).await.answer()?;
                session.output.report(&format!("Removed node {node}"), doc! { "removed": node })
            }
        }
    }
}

pub fn row(session: &Session, node: &NodeStatus) -> Document {
    doc! {
        "id": integer(node.id.into()),
        "address": &node.address,
        "up": node.up,
        "version": session.optional(node.version.as_deref()),
        "zone": session.optional(node.zone.as_deref()),
        "replicas": integer(node.replicas.into()),
        "primaries": integer(node.primaries.into()),
        "leaving": node.leaving,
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
        let mut admin = session.connect().await?.admin();
        if let Some(replicas) = self.count {
            admin.set_replicas(SetReplicasRequest { replicas }).await.answer()?;
        }
        let listed = admin.list_nodes(ListNodesRequest {}).await.answer()?;
        let sentence = format!(
            "Each shard gets up to {}, and the cluster has {}",
            counted(listed.replicas.into(), "replica"),
            counted(listed.nodes.len() as u64, "node")
        );
        session.output.report(&sentence, doc! { "replicas": integer(listed.replicas.into()) })
    }
}
