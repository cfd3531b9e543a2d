//! `sonde query`.

use anyhow::{Context, Result};
use clap::Args;
use sonde_model::Namespace;

use super::Session;
use super::output::{Format, note};

const EXAMPLES: &str = r#"Examples:
  sonde query plant.readings '[{"$count": "n"}]'
  sonde query plant.readings '[{"$group": {"_id": "$deviceId", "avg": {"$avg": "$temperature"}}},
                               {"$sort": {"avg": -1}}, {"$limit": 10}]'
  sonde query plant.readings @top.json --explain"#;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Query {
    #[arg(value_name = "DB.COLL")]
    collection: Namespace,
    /// An array of stages in Extended JSON; or @FILE, or - for standard input
    pipeline: String,
    /// Run it, and print its plan and what it read in place of its results
    #[arg(long)]
    explain: bool,
}

impl Query {
    pub async fn run(self, session: &Session) -> Result<()> {
        let pipeline = match self.pipeline.strip_prefix('@') {
            Some(path) => {
                std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?
            }
            None if self.pipeline == "-" => std::io::read_to_string(std::io::stdin())?,
            None => self.pipeline,
        };
        let (client, collection) = (session.connect().await?, self.collection.as_str());
        if self.explain {
            return session.output.describe(client.explain(collection, &pipeline).await?);
        }
        let mut results = client.aggregate(collection, &pipeline).await?;
        let (mut printer, mut is_empty) = (session.output.printer(), true);
        while let Some(batch) = results.next_batch().await? {
            is_empty &= batch.is_empty();
            batch.into_iter().try_for_each(|document| printer.push(document))?;
        }
        // As in MongoDB, a missing collection is an empty one. It is usually a typing mistake.
        if is_empty && client.collection(collection).await?.is_none() {
            note(&format!("There is no collection {collection}; see `sonde collection list`."));
        } else if is_empty && session.output.format() == Format::Table {
            note("No results.");
        }
        printer.finish()
    }
}
