//! `sonde status`.

use anyhow::Result;
use bson::{Bson, Document, doc};

use super::output::{Format, line};
use super::{Session, collection, counted, integer, source};
use crate::v1::{ShardStatus, StatusResponse};

pub async fn run(session: &Session) -> Result<()> {
    let status = session.connect().await?.status().await?;
    let nodes = status.nodes.iter().map(|node| doc! { "address": &node.address, "up": node.up });
    let shards = status.shards.iter().map(|shard| shard_row(session, shard));
    let output = session.output;
    match output.format() {
        Format::Json => {
            let collections = status.collections.iter().map(|each| collection::row(session, each));
            output.print([doc! {
                "clusterId": &status.cluster_id,
                "nodes": nodes.collect::<Vec<_>>(),
                "shards": shards.collect::<Vec<_>>(),
                "collections": collections.collect::<Vec<_>>(),
                "sources": status.sources.iter().map(source::details).collect::<Vec<_>>(),
            }])
        }
        Format::Csv => output.print(shards),
        Format::Table => {
            line("Nodes")?;
            output.print(nodes)?;
            heading("Shards")?;
            output.print(shards)?;
            if !status.sources.is_empty() {
                heading("Sources")?;
                output.print(status.sources.iter().map(source::row))?;
            }
            let remarks = remarks(&status);
            if !remarks.is_empty() {
                heading("Notes")?;
            }
            remarks.iter().try_for_each(|remark| line(remark))
        }
    }
}

fn heading(title: &str) -> Result<()> {
    line("")?;
    line(title)
}

fn shard_row(session: &Session, shard: &ShardStatus) -> Document {
    let tally = shard.tally.unwrap_or_default();
    let is_json = session.output.format() == Format::Json;
    let optional = |text: &Option<String>| match text {
        None if is_json => Bson::Null,
        text => text.as_deref().unwrap_or_default().into(),
    };
    doc! {
        "id": integer(shard.id.into()),
        "zone": optional(&shard.zone),
        "primary": optional(&shard.primary),
        "members": if is_json { Bson::from(&shard.members) } else { shard.members.join(",").into() },
        "chunks": integer(shard.chunks.into()),
        "readings": integer(tally.readings),
        "documents": integer(tally.documents),
        "overwrites": integer(tally.overwrites),
        "bytes": session.bytes(tally.bytes),
    }
}

/// What deserves the operator's attention.
fn remarks(status: &StatusResponse) -> Vec<String> {
    let overwritten = status.collections.iter().filter_map(|status| {
        let (name, overwrites) = (&status.collection.as_ref()?.name, status.tally?.overwrites);
        (overwrites > 0).then(|| format!("{name}: {}", overwrite_hint(overwrites)))
    });
    overwritten.chain(status.sources.iter().flat_map(source::remarks)).collect()
}

pub fn overwrite_hint(overwrites: u64) -> String {
    format!(
        "{} changed a value stored for the same device and time. Unless those are corrections, a \
         device field is missing: use a new collection with one more --device-field",
        counted(overwrites, "write")
    )
}
