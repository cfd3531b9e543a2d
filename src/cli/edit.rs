//! `sonde update` and `sonde delete`.

use anyhow::Result;
use bson::doc;
use clap::Args;
use indicatif::HumanCount;
use sonde_model::Namespace;

use super::Session;
use super::output::{counted, integer};
use super::query::read_argument;
use crate::client::Answer;
use crate::v1::{DeleteRequest, EditResponse, UpdateRequest};

const UPDATES: &str = r#"Examples:
  sonde update plant.readings --filter '{"deviceId": "s17"}' --update '{"$inc": {"temperature": -2}}'
  sonde update plant.readings --filter '{"humidity": -999}' --update '{"$unset": {"humidity": 1}}'
  sonde update plant.readings --filter '{"unit": "F"}' --update @celsius.json --dry-run"#;

const DELETES: &str = r#"A deleted reading comes back if it is sent again. A delete by device, or by whole 5-minute
buckets, also takes the summaries and the job rows of readings that have expired.

Examples:
  sonde delete plant.readings --filter '{"temperature": {"$gt": 200}}' --dry-run
  sonde delete plant.readings \
      --filter '{"deviceId": "s17", "timestamp": {"$gte": {"$date": "2024-06-15T00:00:00Z"}}}'"#;

#[derive(Args)]
struct Selection {
    #[arg(value_name = "DB.COLL")]
    collection: Namespace,
    /// What to match, as in a $match, or {} for everything; or @FILE
    #[arg(long, value_name = "JSON")]
    filter: String,
    /// Count what it would do, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
#[command(after_help = UPDATES)]
pub struct Update {
    #[command(flatten)]
    selection: Selection,
    /// MongoDB's update operators, or an array of stages; or @FILE
    #[arg(long, value_name = "JSON")]
    update: String,
}

#[derive(Args)]
#[command(after_help = DELETES)]
pub struct Delete {
    #[command(flatten)]
    selection: Selection,
}

impl Update {
    pub async fn run(self, session: &Session) -> Result<()> {
        let Selection { collection, filter, dry_run } = self.selection;
        let request = UpdateRequest {
            collection: collection.to_string(),
            filter_json: read_argument(filter)?,
            update_json: read_argument(self.update)?,
            dry_run,
            ..UpdateRequest::default()
        };
        let reply = session.connect().await?.ingest().update(request).await.answer()?;
        let verb = if dry_run { "would change" } else { "changed" };
        let changed = HumanCount(reply.modified);
        let sentence = format!("Matched {} in {collection}, and {verb} {changed}", matches(&reply));
        let (matched, modified) = (integer(reply.matched), integer(reply.modified));
        let counts = doc! { "matched": matched, "modified": modified, "dryRun": dry_run };
        session.output.report(&sentence, counts)
    }
}

impl Delete {
    pub async fn run(self, session: &Session) -> Result<()> {
        let Selection { collection, filter, dry_run } = self.selection;
        let request = DeleteRequest {
            collection: collection.to_string(),
            filter_json: read_argument(filter)?,
            dry_run,
            ..DeleteRequest::default()
        };
        let reply = session.connect().await?.ingest().delete(request).await.answer()?;
        let verb = if dry_run { "Would delete" } else { "Deleted" };
        let sentence = format!("{verb} {} from {collection}", matches(&reply));
        let counts = doc! { "deleted": integer(reply.modified), "dryRun": dry_run };
        session.output.report(&sentence, counts)
    }
}

fn matches(reply: &EditResponse) -> String {
    counted(reply.matched, if reply.plain { "document" } else { "reading" })
}
