//! `sonde chunk`.

use anyhow::Result;
use bson::{Bson, Document, doc};
use clap::Subcommand;
use sonde_model::Namespace;

use super::output::{Format, note};
use super::{Session, integer, rate};
use crate::client::Answer;
use crate::v1::{Chunk, KeyRange, ListChunksRequest, MoveChunkRequest, SplitChunkRequest};

#[derive(Subcommand)]
#[command(after_help = r#"A bound is a JSON object of the shard key's leading fields:
  {"deviceId": "pump-7"}
  {"deviceId": "pump-7", "timestamp": {"$date": "2024-06-15T12:00:00Z"}}"#)]
pub enum Command {
    /// List a collection's chunks, with their shards and sizes
    #[command(alias = "ls")]
    List {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
    },
    /// Make a chunk begin at a bound. It moves no data
    Split {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        /// A bound, like {"deviceId": "pump-7"}. A time in it is floored to the hour
        #[arg(long, value_name = "JSON")]
        at: String,
    },
    /// Move a chunk to another shard; returns when it is there
    Move {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        /// A bound inside the chunk, like {"deviceId": "pump-7"}; {} for a plain collection
        #[arg(long, value_name = "JSON")]
        containing: String,
        /// The shard's id
        #[arg(long, value_name = "SHARD")]
        to: u32,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.connect().await?.admin();
        match self {
            Self::List { name } => {
                let request = ListChunksRequest { collection: name.to_string() };
                let chunks = admin.list_chunks(request).await.answer()?.chunks;
                if chunks.is_empty() && session.output.format() == Format::Table {
                    note(&format!("{name} has no chunks until its first write."));
                }
                session.output.print(chunks.into_iter().map(|chunk| row(session, chunk)))
            }
            Self::Split { name, at } => {
                let request = SplitChunkRequest { collection: name.to_string(), at_json: at };
                let reply = admin.split_chunk(request).await.answer()?;
                let sentence = match reply.split {
                    true => format!("Split {name} at {}", reply.at_json),
                    false => format!("A chunk of {name} already begins at {}", reply.at_json),
                };
                let at = bound(session, &reply.at_json);
                session.output.report(&sentence, doc! { "at": at, "split": reply.split })
            }
            Self::Move { name, containing, to } => {
                let request = MoveChunkRequest {
                    collection: name.to_string(),
                    containing_json: containing,
                    to,
                };
                let reply = admin.move_chunk(request).await.answer()?;
                let (chunk, from) = (describe(name.as_str(), &reply.range), reply.from);
                let sentence = match from == to {
                    true => format!("Shard {to} already has {chunk}"),
                    false => format!("Moved {chunk}, which was on shard {from}, to shard {to}"),
                };
                let mut moved = bounds(session, reply.range);
                moved.extend(doc! { "from": integer(from.into()), "to": integer(to.into()) });
                session.output.report(&sentence, moved)
            }
        }
    }
}

fn row(session: &Session, chunk: Chunk) -> Document {
    let mut row = bounds(session, chunk.range);
    row.extend(doc! {
        "shard": integer(chunk.shard.into()),
        "zone": session.optional(chunk.zone.as_deref()),
        "readings": integer(chunk.readings),
        "documents": integer(chunk.documents),
        "bytes": session.bytes(chunk.bytes),
        "writes": rate(chunk.writes),
    });
    row
}

/// A document in JSON, and elsewhere one cell that can be pasted into a command.
fn bound(session: &Session, json: &str) -> Bson {
    match session.output.format() {
        Format::Json => sonde_ingest::parse_json(json).unwrap_or_else(|_| json.into()),
        Format::Table | Format::Csv => json.into(),
    }
}

pub fn bounds(session: &Session, range: Option<KeyRange>) -> Document {
    let KeyRange { min_json, max_json } = range.unwrap_or_default();
    doc! { "min": bound(session, &min_json), "max": bound(session, &max_json) }
}

/// A range, to go in a sentence.
pub fn describe(collection: &str, range: &Option<KeyRange>) -> String {
    let KeyRange { min_json, max_json } = range.clone().unwrap_or_default();
    format!("{collection} from {min_json} to {max_json}")
}
