//! `sonde status`.

use anyhow::Result;
use bson::{Bson, Document, doc};

use super::output::{Format, heading, line};
use super::{Session, collection, integer, node, rate, source};
use crate::v1::{ReplicaSet, ReplicaStatus, ShardStatus, StatusResponse};

pub async fn run(session: &Session) -> Result<()> {
    let status = session.connect().await?.status().await?;
    let nodes = status.nodes.iter().map(|each| node::row(session, each));
    let shards = status.shards.iter().map(|shard| shard_row(session, shard));
    let output = session.output;
    match output.format() {
        Format::Json => {
            let collections = status.collections.iter().map(|each| collection::row(session, each));
            output.print([doc! {
                "clusterId": &status.cluster_id,
                "replicas": integer(status.replicas.into()),
                "catalog": replica_set(session, status.catalog.clone().unwrap_or_default()),
                "nodes": nodes.collect::<Vec<_>>(),
                "shards": shards.collect::<Vec<_>>(),
                "collections": collections.collect::<Vec<_>>(),
                "sources": status.sources.iter().map(source::details).collect::<Vec<_>>(),
                "warnings": remarks(&status),
            }])
        }
        Format::Csv => output.print(shards),
        Format::Table => {
            line("Nodes")?;
            output.print(nodes)?;
            heading("Shards")?;
            output.print(shards)?;
            if status.nodes.len() > 1 {
                heading("Catalog")?;
                output.print([replica_set(session, status.catalog.clone().unwrap_or_default())])?;
            }
            if !status.sources.is_empty() {
                heading("Sources")?;
                output.print(status.sources.iter().map(source::row))?;
            }
            let remarks = remarks(&status);
            if !remarks.is_empty() {
                heading("Warnings")?;
            }
            remarks.iter().try_for_each(|remark| line(remark))
        }
    }
}

fn shard_row(session: &Session, shard: &ShardStatus) -> Document {
    let tally = shard.tally.unwrap_or_default();
    let mut row = doc! {
        "id": integer(shard.id.into()),
        "zone": session.optional(shard.zone.as_deref()),
    };
    row.extend(replica_set(session, shard.replica_set.clone().unwrap_or_default()));
    row.extend(doc! {
        "chunks": integer(shard.chunks.into()),
        "readings": integer(tally.readings),
        "documents": integer(tally.documents),
        "overwrites": integer(tally.overwrites),
        "bytes": session.bytes(tally.bytes),
        "writes": rate(shard.writes),
        "draining": shard.draining,
    });
    row
}

fn replica_set(session: &Session, set: ReplicaSet) -> Document {
    let primary = session.optional(set.primary.as_deref());
    let lag =
        set.replicas.iter().filter_map(|replica| replica.lag).max().map_or(Bson::Null, integer);
    match session.output.format() {
        Format::Json => {
            let replica = |ReplicaStatus { address, role, lag, error }| {
                doc! { "address": address, "role": role, "lag": lag.map(integer), "error": error }
            };
            doc! {
                "primary": primary,
                "members": set.members,
                "replicas": set.replicas.into_iter().map(replica).collect::<Vec<_>>(),
                "term": integer(set.term),
                "lag": lag,
            }
        }
        Format::Csv => doc! { "primary": primary, "members": set.members.join(","), "lag": lag },
        Format::Table => {
            let others = set.replicas.iter().filter(|replica| replica.role != "primary");
            let named = others.map(|replica| match replica.role.as_str() {
                "secondary" => replica.address.clone(),
                role => format!("{} ({role})", replica.address),
            });
            doc! { "primary": primary, "secondaries": named.collect::<Vec<_>>().join(", "), "lag": lag }
        }
    }
}

/// What deserves the operator's attention.
fn remarks(status: &StatusResponse) -> Vec<String> {
    let of_sources = status.sources.iter().flat_map(source::remarks);
    status.warnings.iter().cloned().chain(of_sources).collect()
}
