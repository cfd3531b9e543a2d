//! Rows made from the server's messages, by naming their columns.
//!
//! `output.row(&chunk, "min, max, shard, bytes")` finds each name among the message's fields and
//! those of the messages inside it, here as `range.minJson`, `range.maxJson`, `shard` and `bytes`.
//! To add or replace a column, pass a pair: `&(doc! { "kind": "plain" }, &collection)`.

use bson::{Bson, DateTime, Document};
use indicatif::HumanBytes;
use serde::Serialize;

use super::{Format, Output};
use crate::rows::cell;
use crate::units::format_duration;

const COUNTS: [&str; 6] = ["readings", "documents", "overwrites", "bytes", "diskBytes", "writes"];

impl Output {
    pub fn row(self, message: &impl Serialize, columns: &str) -> Document {
        let message = bson::serialize_to_bson(message).unwrap_or_default();
        let cell = |name: &str| {
            let value = find(&message, name);
            debug_assert!(value.is_some(), "no column {name} in {message}");
            (name.into(), self.present(name, value.cloned().unwrap_or_default()))
        };
        columns.split(", ").map(cell).collect()
    }

    /// A row with counts, which are too low if there is a cause in `uncounted`. A table then shows them
    /// as unknown, and JSON adds the cause.
    pub fn row_of_counts(
        self,
        message: &impl Serialize,
        columns: &str,
        uncounted: Option<&str>,
    ) -> Document {
        let mut row = self.row(message, columns);
        match (uncounted, self.format()) {
            (Some(_), Format::Table) => {
                let counts = row.iter_mut().filter(|(name, _)| COUNTS.contains(&name.as_str()));
                counts.for_each(|(_, count)| *count = "unknown".into());
            }
            (Some(cause), Format::Json) => drop(row.insert("uncounted", cause)),
            _ => {}
        }
        row
    }

    /// Gives a value the form that suits the format. A column's name means the same everywhere.
    fn present(self, column: &str, value: Bson) -> Bson {
        let is_json = self.format() == Format::Json;
        match (column, value) {
            ("bytes" | "diskBytes", Bson::Int64(bytes)) if self.is_table() => {
                HumanBytes(bytes as u64).to_string().into()
            }
            ("writes", Bson::Double(rate)) => Bson::Double((rate * 10.0).round() / 10.0),
            ("window" | "refresh" | "every" | "keep" | "for" | "silent", Bson::Int64(ms)) => {
                format_duration(ms as u64).into()
            }
            ("at" | "frozenBefore" | "rawFrom" | "summariesFrom", Bson::Int64(millis)) => {
                DateTime::from_millis(millis).into()
            }
            // Outside JSON it stays one cell, which can be pasted into a command.
            ("min" | "max" | "at" | "shardKey" | "pipeline" | "when", Bson::String(json))
                if is_json =>
            {
                let unparsed = |_| if json.is_empty() { Bson::Null } else { json.as_str().into() };
                sonde_ingest::parse_json(&json).unwrap_or_else(unparsed)
            }
            ("deviceFields" | "members" | "shards", Bson::Array(items)) if !is_json => {
                Vec::from_iter(items.iter().map(|item| cell::text(item, false))).join(",").into()
            }
            (
                "zone" | "rack" | "keepNewest" | "version" | "primary" | "waitingFor" | "when"
                | "for" | "silent" | "webhook" | "webhookError",
                Bson::Null,
            ) if !is_json => "".into(),
            (_, value) => value,
        }
    }
}

fn find<'a>(message: &'a Bson, column: &str) -> Option<&'a Bson> {
    if let Bson::Array(pair) = message {
        return pair.iter().find_map(|message| find(message, column));
    }
    let fields = message.as_document()?;
    let own = ["", "Json", "Millis"].iter().find_map(|unit| fields.get(format!("{column}{unit}")));
    let mut nested = fields.values().filter(|value| value.as_document().is_some());
    own.or_else(|| nested.find_map(|message| find(message, column)))
}
