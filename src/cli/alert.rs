//! `sonde alert`.

use anyhow::Result;
use bson::doc;
use clap::{ArgGroup, Args, Subcommand};
use sonde_model::Namespace;

use super::Session;
use super::output::{counted, note};
use super::query::read_argument;
use crate::client::Answer;
use crate::documents::json_object;
use crate::units::parse_duration;
use crate::v1::{CreateAlertRequest, DropAlertRequest};

const COLUMNS: &str =
    "name, from, when, for, silent, webhook, node, firing, current, lastError, webhookError";
const EXAMPLES: &str = r#"Examples:
  sonde alert create warm --from shop.freezers --when '{"temperature": {"$gt": -15}}' --for 10m \
    --webhook https://hooks.example.com/sonde
  sonde alert create silent --from shop.freezers --silent 15m --dry-run"#;

#[derive(Subcommand)]
pub enum Command {
    /// Watch for readings that go on matching a filter, or for devices that fall silent
    ///
    /// Episodes are kept in DB.COLL.alerts. Those of old readings are recorded too, and page nobody.
    Create(Create),
    /// List the alerts, how many episodes are open, and what fails
    #[command(alias = "ls")]
    List,
    /// Stop an alert. Its episodes stay
    #[command(alias = "rm")]
    Drop { name: String },
}

#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("rule").required(true))]
pub struct Create {
    /// A name of your choice
    name: String,
    /// The readings
    #[arg(long, value_name = "DB.COLL")]
    from: Namespace,
    /// A filter, as in $match; or @FILE
    #[arg(long, value_name = "JSON", group = "rule")]
    when: Option<String>,
    /// How far apart a device's first and last matching readings must be [default: one is enough]
    #[arg(long = "for", value_name = "DURATION", conflicts_with = "silent", value_parser = parse_duration_or_zero)]
    lasts: Option<u64>,
    /// How long a device may go without a reading
    #[arg(long, value_name = "DURATION", group = "rule", value_parser = parse_duration)]
    silent: Option<u64>,
    /// Where to post events; or @FILE, which keeps a secret off the command line
    #[arg(long, value_name = "URL")]
    webhook: Option<String>,
    /// Create nothing, and show what it would have fired on in the last week
    #[arg(long)]
    dry_run: bool,
}

fn parse_duration_or_zero(text: &str) -> Result<u64, String> {
    if matches!(text, "0" | "0s" | "0m") { Ok(0) } else { parse_duration(text) }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.admin().await?;
        let output = session.output;
        match self {
            Self::Create(Create { name, from, when, lasts, silent, webhook, dry_run }) => {
                let request = CreateAlertRequest {
                    name: name.clone(),
                    from: from.to_string(),
                    when_json: when.map(read_argument).transpose()?,
                    for_millis: lasts.unwrap_or(0),
                    silent_millis: silent,
                    webhook: webhook.map(read_argument).transpose()?.map(|url| url.trim().into()),
                    dry_run,
                };
                let found = admin.create_alert(request).await.answer()?;
                if !dry_run {
                    let sentence =
                        format!("Created alert {name}. Its episodes are in {from}.alerts");
                    return output
                        .report(&sentence, doc! { "name": name, "from": from.to_string() });
                }
                let rows =
                    found.latest_json.iter().map(|json| json_object("an episode", json, "{}"));
                output.print(rows.collect::<Result<Vec<_>, _>>()?)?;
                let shown = if found.episodes > found.latest_json.len() as u64 {
                    ", of which these are the latest"
                } else {
                    ""
                };
                note(&format!(
                    "It would have had {} in the last week{shown}. Nothing was created.",
                    counted(found.episodes, "episode")
                ));
                Ok(())
            }
            Self::List => {
                let alerts = admin.list_alerts(()).await.answer()?.alerts;
                output.list(
                    alerts.iter().map(|it| output.row(it, COLUMNS)),
                    "There are no alerts. `sonde alert create` makes one.",
                )
            }
            Self::Drop { name } => {
                admin.drop_alert(DropAlertRequest { name: name.clone() }).await.answer()?;
                output.report(
                    &format!("Dropped alert {name}; its episodes stay"),
                    doc! { "dropped": name },
                )
            }
        }
    }
}
