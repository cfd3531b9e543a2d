//! `sonde zone`.

use anyhow::Result;
use bson::{Bson, Document, doc};
use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use sonde_model::Namespace;

use super::output::{Format, note};
use super::{Session, chunk, counted, integer};
use crate::client::Answer;
use crate::v1::{AssignZoneRequest, KeyRange, ListZonesRequest, RemoveZoneRequest, ZoneRange};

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
        let mut admin = session.connect().await?.admin();
        match self {
            Self::Assign { name, zone, min, max } => {
                let (min_json, max_json) = (min.unwrap_or_default(), max.unwrap_or_default());
                let range = Some(KeyRange { min_json, max_json });
                let request = AssignZoneRequest { collection: name.to_string(), zone, range };
                let reply = admin.assign_zone(request).await.answer()?;
                let pinned = reply.assigned.unwrap_or_default();
                let range = chunk::describe(name.as_str(), &pinned.range);
                let (sentence, misplaced) =
                    (format!("Pinned {range} to {}", pinned.zone), pinned.misplaced);
                session.output.report(&sentence, row(session, pinned))?;
                if misplaced > 0 {
                    let when = match reply.balancer_on {
                        true => "in the background; see `sonde zone list`",
                        false => "after `sonde balancer on`",
                    };
                    let chunks = counted(misplaced.into(), "chunk");
                    note(&format!("{chunks} outside the zone will move {when}."));
                }
                Ok(())
            }
            Self::List { name } => {
                let collection = name.map(|name| name.to_string()).unwrap_or_default();
                let zones = admin.list_zones(ListZonesRequest { collection }).await.answer()?.zones;
                if zones.is_empty() && session.output.format() == Format::Table {
                    note("Nothing is pinned. `sonde zone assign` pins a range.");
                }
                session.output.print(zones.into_iter().map(|zone| row(session, zone)))
            }
            Self::Remove { name, zone } => {
                let request =
                    RemoveZoneRequest { collection: name.to_string(), zone: zone.clone() };
                admin.remove_zone(request).await.answer()?;
                let sentence = format!("Unpinned {name} from {zone}");
                session
                    .output
                    .report(&sentence, doc! { "collection": name.as_str(), "removed": zone })
            }
        }
    }
}

fn row(session: &Session, pinned: ZoneRange) -> Document {
    let shards: Bson = match session.output.format() {
        Format::Json => pinned.shards.iter().map(|&id| integer(id.into())).collect(),
        _ => Vec::from_iter(pinned.shards.iter().map(u32::to_string)).join(",").into(),
    };
    let mut row = doc! { "collection": pinned.collection, "zone": pinned.zone };
    row.extend(chunk::bounds(session, pinned.range));
    row.extend(doc! { "shards": shards, "misplaced": integer(pinned.misplaced.into()) });
    row
}
