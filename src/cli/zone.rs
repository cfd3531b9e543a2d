//! `sonde zone`.

use anyhow::Result;
use bson::doc;
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use sonde_model::Namespace;

use super::output::{counted, note};
use super::{Session, chunk};
use crate::client::Answer;
use crate::v1::{AssignZoneRequest, KeyRange, ListZonesRequest, RemoveZoneRequest};

const COLUMNS: &str = "collection, zone, min, max, shards, misplaced";

#[derive(Subcommand)]
pub enum Command {
    /// Pin a range to a zone's shards, in place of whatever pins it overlaps
    Assign {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        zone: String,
        /// Where the range begins, like {"region": "eu"} [default: the collection's start]
        #[arg(long, value_name = "JSON", value_parser = NonEmptyStringValueParser::new())]
        min: Option<String>,
        /// Where it ends, not included, like {"region": "eu", "deviceId": {"$maxKey": 1}}
        /// [default: the collection's end]
        #[arg(long, value_name = "JSON", value_parser = NonEmptyStringValueParser::new())]
        max: Option<String>,
    },
    /// List the pinned ranges, and how many of their chunks have yet to move
    #[command(alias = "ls")]
    List {
        /// [default: every collection]
        #[arg(value_name = "DB.COLL")]
        name: Option<Namespace>,
    },
    /// Unpin a collection's ranges from a zone
    Remove {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        zone: String,
    },
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.admin().await?;
        let output = session.output;
        match self {
            Self::Assign { name, zone, min, max } => {
                let (min_json, max_json) = (min.unwrap_or_default(), max.unwrap_or_default());
                let range = Some(KeyRange { min_json, max_json });
                let request = AssignZoneRequest { collection: name.to_string(), zone, range };
                let reply = admin.assign_zone(request).await.answer()?;
                let pinned = reply.assigned.unwrap_or_default();
                let range = chunk::describe(&name, &pinned.range);
                let sentence = format!("Pinned {range} to {}", pinned.zone);
                output.report(&sentence, output.row(&pinned, COLUMNS))?;
                if pinned.misplaced > 0 {
                    let when = match reply.balancer_on {
                        true => "in the background; see `sonde zone list`",
                        false => "after `sonde balancer on`",
                    };
                    let chunks = counted(pinned.misplaced, "chunk");
                    note(&format!("{chunks} outside the zone will move {when}."));
                }
                Ok(())
            }
            Self::List { name } => {
                let collection = name.map(|name| name.to_string()).unwrap_or_default();
                let zones = admin.list_zones(ListZonesRequest { collection }).await.answer()?.zones;
                let rows = zones.iter().map(|zone| output.row(zone, COLUMNS));
                output.list(rows, "Nothing is pinned. `sonde zone assign` pins a range.")
            }
            Self::Remove { name, zone } => {
                let sentence = format!("Unpinned {name} from {zone}");
                let report = doc! { "collection": name.as_str(), "removed": &zone };
                let request = RemoveZoneRequest { collection: name.to_string(), zone };
                admin.remove_zone(request).await.answer()?;
                output.report(&sentence, report)
            }
        }
    }
}
