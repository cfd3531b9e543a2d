//! Nodes that join and leave, and how many replicas a group has.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Change};
use crate::error::{Error, Result};
use crate::ids::NodeId;
use crate::router::Router;
use crate::rpc::{Lane, Method};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Asks any node for the catalog, and to be recorded in it if there is a `token`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Join {
    pub token: Option<ObjectId>,
    pub address: String,
    pub zone: Option<String>,
    pub rack: Option<String>,
    pub versions: RangeInclusive<u32>,
}

impl Method for Join {
    const NAME: &str = "join";
    type Response = Arc<Catalog>;

    fn lane(&self) -> Lane {
        Lane::Control
    }
}

impl Join {
    pub(crate) async fn handle(self, router: Router) -> Result<Arc<Catalog>> {
        let Self { token, address, zone, rack, versions } = self;
        crate::version::check(&versions, router.catalog().cluster_version)?;
        if address == router.host.address {
            return Err(Error::Invalid(format!(
                "{address} is also the address of the node that was asked; give each node its \
                 own --advertise, where the others can reach it"
            )));
        }
        let own = router.host.address.parse::<SocketAddr>();
        if own.is_ok_and(|own| own.ip().is_unspecified()) && router.node_id().is_some() {
            return Err(Error::Invalid(format!(
                "the node that was asked calls itself {}, which others cannot reach; restart it \
                 with --advertise",
                router.host.address
            )));
        }
        // Being unavailable, it sends the caller on to its next seed.
        router.host.state.check_own_cluster().map_err(|why| Error::Unavailable(why.to_string()))?;
        if let Some(token) = token {
            let catalog = router.catalog();
            let mut there =
                catalog.nodes.iter().filter(|it| it.address == address && it.token != token);
            if let Some(node) = there.find(|node| router.is_up(node.id)) {
                return Err(Error::Unavailable(format!(
                    "node {} is running at {address}; give each node its own --advertise",
                    node.id
                )));
            }
            router.change(Change::Join { token, address, zone, rack }).await?;
        }
        Ok(router.catalog())
    }
}

/// Takes an id or an address. Returns once every group has done without the node, which takes
/// as long as copying its replicas to the others. If the caller leaves, that still goes on.
pub async fn remove_node(router: &Router, name: &str) -> Result<()> {
    let catalog = router.latest_catalog().await?;
    let named = catalog.nodes.iter().filter(|it| it.address == name || it.id.to_string() == name);
    // Of two that have had one address, the one that is gone is meant.
    let node =
        named.map(|node| node.id).min_by_key(|&id| (router.is_up(id), id)).ok_or_else(|| {
            Error::NotFound(format!("there is no node {name:?}; see `sonde node list`"))
        })?;
    await_primaries(router, node, "the node stays").await?;
    router.change(Change::RemoveNode { node }).await?;
    while router.catalog().node(node).is_some() {
        await_primaries(router, node, "the removal waits").await?;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Only a primary can change its group's members.
async fn await_primaries(router: &Router, node: NodeId, outcome: &str) -> Result<()> {
    let mut retries = router.retries();
    loop {
        let catalog = router.catalog();
        let mut held = catalog.placements.iter().filter(|at| at.member_on(node).is_some());
        let stuck = held.find_map(|at| Some((at.group, router.primary(at.group).err()?)));
        let Some((group, why)) = stuck else { return Ok(()) };
        retries.after(why).await.map_err(|why| {
            Error::Conflict(format!(
                "{group} cannot give up node {node} ({why}); start a majority of its members, \
                 and until then {outcome}"
            ))
        })?;
    }
}
