//! `sonde status`.

use anyhow::Result;
use bson::{Document, doc};

use super::cluster::NODE_COLUMNS;
use super::output::{Format, heading, integer, line};
use super::{Session, collection, source};
use crate::v1::{ReplicaSet, ShardStatus};

const SHARD_COUNTS: &str = "chunks, readings, documents, overwrites, bytes, writes, draining";

pub async fn run(session: &Session) -> Result<()> {
    let status = session.connect().await?.status().await?;
    let output = session.output;
    let members = match output.format() {
        Format::Json => "primary, members, replicas, term, lag",
        Format::Csv | Format::Parquet => "primary, members, lag",
        Format::Table => "primary, secondaries, lag",
    };
    let shard_row = |shard: &ShardStatus| {
        let columns = format!("id, zone, {members}, {SHARD_COUNTS}");
        let message = (replica_summary(shard.replica_set.as_ref()), shard);
        output.row_of_counts(&message, &columns, shard.uncounted.as_deref())
    };
    let shards = Vec::from_iter(status.shards.iter().map(shard_row));
    let nodes = Vec::from_iter(status.nodes.iter().map(|node| output.row(node, NODE_COLUMNS)));
    let sources = Vec::from_iter(status.sources.iter().map(|it| source::row(output, it)));
    let catalog = output.row(&(replica_summary(status.catalog.as_ref()), &status.catalog), members);
    let backups = status
        .backups
        .as_ref()
        .map(|it| output.row(it, "store, every, keepNewest, lastGood, ageSeconds, error"));
    let mut warnings = status.warnings.clone();
    warnings.extend(status.sources.iter().flat_map(source::remarks));
    match output.format() {
        Format::Json => {
            let collections = status.collections.iter().map(|it| collection::row(output, it));
            output.print([doc! {
                "clusterId": &status.cluster_id,
                "clusterVersion": integer(status.cluster_version),
                "replicas": integer(status.replicas),
                "catalog": catalog,
                "nodes": nodes,
                "shards": shards,
                "collections": Vec::from_iter(collections),
                "sources": sources,
                "backups": backups,
                "warnings": warnings,
            }])
        }
        Format::Csv | Format::Parquet => output.print(shards),
        Format::Table => {
            line("Nodes")?;
            output.print(nodes)?;
            output.section("Shards", shards)?;
            if status.nodes.len() > 1 {
                output.section("Catalog", vec![catalog])?;
            }
            output.section("Sources", sources)?;
            output.section("Backups", Vec::from_iter(backups))?;
            if !warnings.is_empty() {
                heading("Warnings")?;
            }
            warnings.iter().try_for_each(|warning| line(warning))
        }
    }
}

/// The columns that sum up a replica set: the members but for the primary, and the greatest lag.
fn replica_summary(set: Option<&ReplicaSet>) -> Document {
    let replicas = set.iter().flat_map(|set| &set.replicas);
    let others = replicas.clone().filter_map(|replica| match replica.role.as_str() {
        "primary" => None,
        "secondary" => Some(replica.address.clone()),
        role => Some(format!("{} ({role})", replica.address)),
    });
    let lag = replicas.filter_map(|replica| replica.lag).max();
    doc! { "secondaries": Vec::from_iter(others).join(", "), "lag": lag.map(integer) }
}
