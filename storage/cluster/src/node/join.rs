//! How a starting node finds out who it is: from its folder, by joining, or by founding a cluster.

use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;

use super::NodeOptions;
use crate::admin::nodes::Join;
use crate::catalog::Catalog;
use crate::clock::{self, Instant};
use crate::error::{Error, Result};
use crate::host::folder::Folder;
use crate::ids::NodeId;
use crate::rpc::{self, Connection, PING_TIMEOUT, Request, Transport};
use crate::version;

/// Nodes that are started together come up in any order.
const TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(200);

/// The node's id, and a catalog to start from.
pub(crate) async fn identify(
    folder: &Folder,
    options: &NodeOptions,
    seeds: &[Connection],
    transport: &dyn Transport,
) -> Result<(NodeId, Catalog)> {
    folder.check_startable()?;
    if let Some((node, catalog)) = folder.owner()? {
        version::check(&options.versions, catalog.cluster_version)?;
        if folder.is_format_2() {
            check_others_are_upgraded(&catalog, node, options, transport).await?;
        }
        let asked = futures::future::join_all(seeds.iter().map(|seed| look(seed, options))).await;
        let answers: Vec<_> =
            seeds.iter().zip(asked).filter_map(|(at, it)| Some((at, it.ok()?))).collect();
        if answers.iter().any(|answer| answer.1.former_ids.contains(&catalog.cluster_id)) {
            return Err(folder.mark_superseded().await);
        }
        let is_home = answers.iter().any(|answer| answer.1.cluster_id == catalog.cluster_id);
        match answers.first().filter(|_| !is_home) {
            None => return folder.save_identity(node, &catalog).await.map(|()| (node, catalog)),
            // It was founded by mistake, and has never held anything.
            Some(_) if catalog.is_unused() => folder.release()?,
            Some((seed, _)) => {
                return Err(folder.problem(format!(
                    "belongs to another cluster than {}; to join that one, give an empty --data",
                    seed.address
                )));
            }
        }
    }
    let NodeOptions { address, zone, shards, replicas, .. } = options;
    let (node, catalog) = if options.join.is_empty() {
        let mut catalog = Catalog::first(address.clone(), zone.clone(), *shards, *replicas)?;
        catalog.cluster_version = *options.versions.end();
        (catalog.nodes[0].id, catalog)
    } else {
        let token = clock::object_id();
        let catalog = join(seeds, options, Some(token)).await?;
        let own = catalog.nodes.iter().find(|node| node.token == token);
        let removed = || Error::Conflict("this node was removed as it joined; start again".into());
        (own.ok_or_else(removed)?.id, catalog)
    };
    folder.claim(node, &catalog).await?;
    Ok((node, catalog))
}

/// Fails if a node of format 2 is running. Once this folder is upgraded, there is no way back.
async fn check_others_are_upgraded(
    catalog: &Catalog,
    own: NodeId,
    options: &NodeOptions,
    transport: &dyn Transport,
) -> Result<()> {
    for node in
        catalog.nodes.iter().filter(|node| node.id != own && node.address != options.address)
    {
        if let Err(Error::Incompatible(why)) =
            look(&Connection::new(transport, &node.address)?, options).await
        {
            return Err(Error::Incompatible(format!("{} is still running: {why}", node.address)));
        }
    }
    Ok(())
}

/// Gets the catalog from the first seed that can give it. Only a data node has a `token`.
pub(crate) async fn join(
    seeds: &[Connection],
    options: &NodeOptions,
    token: Option<ObjectId>,
) -> Result<Catalog> {
    let (began, mut cause) = (Instant::now(), None);
    for seed in seeds.iter().cycle().take_while(|_| began.elapsed() < TIMEOUT) {
        let joined = async {
            let catalog = look(seed, options).await?;
            if token.is_none() { Ok(catalog) } else { ask(seed, options, token, TIMEOUT).await }
        };
        match joined.await {
            Err(error @ (Error::Unavailable(_) | Error::OutcomeUnknown(_))) => {
                if cause.replace(error.to_string()).is_none() {
                    tracing::warn!("waiting to join: {error}");
                }
            }
            joined => return joined,
        }
        tokio::time::sleep(PAUSE).await;
    }
    Err(Error::Unavailable(format!(
        "cannot join a cluster ({}); give --join the --listen address of another node that runs, \
         with a majority of the catalog's members up, and give all nodes TLS or none",
        cause.as_deref().unwrap_or("--join names no other node")
    )))
}

async fn look(seed: &Connection, options: &NodeOptions) -> Result<Catalog> {
    ask(seed, options, None, PING_TIMEOUT).await
}

async fn ask(
    seed: &Connection,
    options: &NodeOptions,
    token: Option<ObjectId>,
    retry_timeout: Duration,
) -> Result<Catalog> {
    let NodeOptions { address, zone, rack, versions, .. } = options.clone();
    let header = Request { version: *versions.end(), ..Request::default() };
    let catalog = rpc::single(seed.call(header, &Join { token, address, zone, rack, versions }));
    let silent = |_| Error::Unavailable(format!("{} does not answer", seed.address));
    Ok(Arc::unwrap_or_clone(tokio::time::timeout(retry_timeout, catalog).await.map_err(silent)??))
}
