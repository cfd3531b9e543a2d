//! `sonde chunk`.

use anyhow::Result;
use bson::doc;
use clap::Subcommand;
use sonde_model::Namespace;

use super::Session;
use super::output::integer;
use crate::client::Answer;
use crate::v1::{KeyRange, ListChunksRequest, MoveChunkRequest, SplitChunkRequest};

const COLUMNS: &str = "min, max, shard, zone, readings, documents, bytes, writes";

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
        let mut admin = session.admin().await?;
        let output = session.output;
        match self {
            Self::List { name } => {
                let request = ListChunksRequest { collection: name.to_string() };
                let chunks = admin.list_chunks(request).await.answer()?.chunks;
                let rows = chunks.iter().map(|chunk| output.row(chunk, COLUMNS));
                output.list(rows, &format!("{name} has no chunks until its first write."))
            }
            Self::Split { name, at } => {
                let request = SplitChunkRequest { collection: name.to_string(), at_json: at };
                let reply = admin.split_chunk(request).await.answer()?;
                let sentence = match reply.split {
                    true => format!("Split {name} at {}", reply.at_json),
                    false => format!("A chunk of {name} already begins at {}", reply.at_json),
                };
                output.report(&sentence, output.row(&reply, "at, split"))
            }
            Self::Move { name, containing: containing_json, to } => {
                let request =
                    MoveChunkRequest { collection: name.to_string(), containing_json, to };
                let reply = admin.move_chunk(request).await.answer()?;
                let chunk = describe(&name, &reply.range);
                let sentence = match reply.from {
                    from if from == to => format!("Shard {to} already has {chunk}"),
                    from => format!("Moved {chunk}, which was on shard {from}, to shard {to}"),
                };
                let moved = (doc! { "to": integer(to) }, reply);
                output.report(&sentence, output.row(&moved, "min, max, from, to"))
            }
        }
    }
}

/// A range, to go in a sentence.
pub fn describe(collection: &Namespace, range: &Option<KeyRange>) -> String {
    let KeyRange { min_json, max_json } = range.clone().unwrap_or_default();
    format!("{collection} from {min_json} to {max_json}")
}
