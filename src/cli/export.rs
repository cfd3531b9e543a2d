//! `sonde export`.

use anyhow::{Result, ensure};
use clap::Args;
use sonde_model::Namespace;

use super::Session;
use super::output::{self, Format};
use crate::client::Answer;
use crate::v1::ExportRequest;

#[derive(Args)]
#[command(after_help = "It prints a line of Extended JSON for each reading or document, in no \
                        particular order.\n`sonde import` brings them back unchanged: types, field \
                        order and nanoseconds.")]
pub struct Export {
    #[arg(value_name = "DB.COLL")]
    collection: Namespace,
    /// Export only what matches, as in a $match
    #[arg(long, value_name = "JSON")]
    filter: Option<String>,
}

impl Export {
    pub async fn run(self, session: &Session) -> Result<()> {
        ensure!(
            session.output.format() != Format::Csv,
            "CSV would lose types and nanoseconds; for a spreadsheet, use `sonde query {} '[]' \
             --format csv`",
            self.collection
        );
        let request = ExportRequest {
            collection: self.collection.to_string(),
            filter_json: self.filter.unwrap_or_default(),
            canonical: session.output.is_canonical(),
        };
        let mut messages = session.connect().await?.query().export(request).await.answer()?;
        while let Some(message) = messages.message().await.map(tonic::Response::new).answer()? {
            output::json_lines(&message.documents_json)?;
        }
        Ok(())
    }
}
