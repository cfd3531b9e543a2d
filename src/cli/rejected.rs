//! `sonde rejected`.

use anyhow::{Context, Result};
use bson::{Bson, Document, bson, doc};
use clap::{Args, Subcommand, ValueEnum};
use indicatif::HumanBytes;
use sonde_ingest::Reasons;
use sonde_model::{Namespace, Precision};

use super::Session;
use super::output::{counted, integer, note};
use crate::client::{Answer, Client, Results};
use crate::documents::{json_object, to_json};
use crate::units::parse_size;
use crate::v1::{CapDeadLettersRequest, GetCollectionRequest, ReplayDeadLettersRequest};

/// How many causes a table or a replay names. A summary names all.
const TOP_REASONS: usize = 10;
/// A table's row must fit a terminal, more or less.
const PREVIEW_CHARS: usize = 60;

#[derive(Subcommand)]
pub enum Command {
    /// Show a collection's newest dead letters, and why they were rejected
    #[command(alias = "ls")]
    List(List),
    /// Decode dead letters again, store what now passes, and delete those letters
    ///
    /// Each is decoded with its key, its record's time and its source's settings. The flags say
    /// what was wrong. Replaying twice changes nothing.
    Replay(Replay),
    /// Show or change how much room dead letters have, and what happens when it is full
    Cap(Cap),
}

#[derive(Args)]
pub struct Cap {
    #[arg(value_name = "DB.COLL", value_parser = owner)]
    collection: Namespace,
    /// Like 1GiB. A collection starts with 256MiB
    #[arg(value_parser = parse_size)]
    size: Option<u64>,
    /// What a bad message does once the letters fill the cap. A collection starts with wait
    #[arg(long, value_name = "ACTION")]
    when_full: Option<WhenFull>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum WhenFull {
    /// Its partition waits for room, and nothing is lost
    Wait,
    /// The oldest letters are deleted for good
    DropOldest,
}

/// Which letters a command is about.
#[derive(Args)]
struct Selection {
    /// The collection that they were meant for
    #[arg(value_name = "DB.COLL", value_parser = owner)]
    collection: Namespace,
    /// Only letters whose reason contains this text
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Only letters that match a MongoDB filter, like '{"partition": 0}'
    #[arg(long, value_name = "JSON", value_parser = object)]
    filter: Option<Document>,
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    selection: Selection,
    /// How many to show; 0 shows all
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: u32,
    /// Show only how many letters each reason has
    #[arg(long, conflicts_with = "limit")]
    summary: bool,
}

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    selection: Selection,
    /// Where these messages have the device; once for each of the collection's device fields
    #[arg(long, value_name = "PATH")]
    device_field: Vec<String>,
    /// Where these messages have the time
    #[arg(long, value_name = "PATH")]
    time_field: Option<String>,
    /// The zone of times that name none, like Europe/Brussels [default: the source's]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<String>,
    /// The unit of times that are numbers: s, ms, us or ns [default: the source's]
    #[arg(long, value_name = "UNIT")]
    time_unit: Option<Precision>,
    /// An array in each message whose items are the readings; '' for none [default: the source's]
    #[arg(long, value_name = "PATH")]
    unwind: Option<String>,
    /// Keep a migrated document's _id as a field of its reading
    #[arg(long)]
    keep_id: bool,
    /// Store the readings that pass from a letter whose others do not. The letter stays
    #[arg(long)]
    partial: bool,
    /// Print the first readings as they would be stored, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// The letters' own name will do too.
fn owner(name: &str) -> Result<Namespace> {
    let name: Namespace = name.parse()?;
    Ok(name.letters_owner().unwrap_or(name))
}

fn object(text: &str) -> Result<Document> {
    Ok(json_object("this", text, r#"'{"partition": 0}'"#)?)
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let client = session.connect().await?;
        match self {
            Self::List(list) => list.run(session, &client).await,
            Self::Replay(replay) => replay.run(session, &client).await,
            Self::Cap(flags) => cap(session, &client, flags).await,
        }
    }
}

impl Selection {
    fn filter(&self) -> Document {
        let contains = |text: &String| {
            doc! { "$expr": {"$gte": [{"$indexOfBytes": ["$reason", {"$literal": text}]}, 0]} }
        };
        let reason = self.reason.as_ref().map(contains).unwrap_or_default();
        doc! { "$and": [self.filter.clone().unwrap_or_default(), reason] }
    }

    async fn query(&self, client: &Client, stages: Vec<Bson>) -> Result<Results> {
        let pipeline: Bson =
            [bson!({ "$match": self.filter() })].into_iter().chain(stages).collect();
        let letters = self.collection.rejected();
        client.aggregate(letters.as_str(), &pipeline.into_canonical_extjson().to_string()).await
    }
}

impl List {
    async fn run(self, session: &Session, client: &Client) -> Result<()> {
        let name = &self.selection.collection;
        // A query would take a mistyped name for a collection with no letters.
        let request = GetCollectionRequest { collection: name.to_string() };
        client.admin().get_collection(request).await.answer()?;
        if self.summary {
            return session.output.print(self.reasons(client).await?.1);
        }
        let shown = self.print_letters(session, client).await?;
        if !session.output.is_table() {
            return Ok(());
        }
        if shown == 0 {
            let is_all = self.selection.reason.is_none() && self.selection.filter.is_none();
            let which = if is_all { "" } else { " that match" };
            note(&format!("{name} has no dead letters{which}."));
            return Ok(());
        }
        let (total, reasons) = self.reasons(client).await?;
        session.output.section("By reason", reasons.into_iter().take(TOP_REASONS).collect())?;
        if shown < total {
            let all = counted(total, "dead letter");
            note(&format!("These are the newest {shown} of {all}; --limit 0 shows all."));
        }
        Ok(())
    }

    async fn print_letters(&self, session: &Session, client: &Client) -> Result<u64> {
        let mut stages = vec![
            bson!({ "$project": {"reason": 1, "preview": 1, "length": 1} }),
            bson!({ "$sort": {"_id.timestamp": -1, "_id": -1} }),
        ];
        stages.extend((self.limit > 0).then(|| bson!({ "$limit": i64::from(self.limit) })));
        let mut results = self.selection.query(client, stages).await?;
        let mut printer = session.output.printer();
        let mut shown = 0;
        while let Some(letters) = results.next_batch().await? {
            shown += letters.len() as u64;
            letters.iter().try_for_each(|letter| printer.push(row(session, letter)))?;
        }
        printer.finish().map(|()| shown)
    }

    /// How many letters there are, and a row for each cause.
    async fn reasons(&self, client: &Client) -> Result<(u64, Vec<Document>)> {
        let group = bson!({ "$group": {"_id": "$reason", "letters": {"$sum": 1_i64}} });
        let mut results = self.selection.query(client, vec![group]).await?;
        let (mut reasons, mut total) = (Reasons::default(), 0);
        while let Some(groups) = results.next_batch().await? {
            for group in groups {
                let letters = group.get_i64("letters").context("the server sent no count")? as u64;
                reasons.add(group.get_str("_id").unwrap_or_default(), letters);
                total += letters;
            }
        }
        let rows = reasons.ranked().into_iter().map(|it| reason_row(it.letters, &it.example));
        Ok((total, rows.collect()))
    }
}

fn reason_row(letters: u64, reason: &str) -> Document {
    doc! { "letters": integer(letters), "reason": reason }
}

fn row(session: &Session, letter: &Document) -> Document {
    let field = |name| letter.get(name).cloned().unwrap_or(Bson::Null);
    if !session.output.is_table() {
        let mut row = doc! { "origin": field("_id") };
        row.extend(["reason", "length", "preview"].map(|name| (name.into(), field(name))));
        return row;
    }
    let id = letter.get_document("_id").cloned().unwrap_or_default();
    let part = |name| match id.get(name) {
        Some(Bson::String(text)) => text.clone(),
        other => other.map(Bson::to_string).unwrap_or_default(),
    };
    let mut origin = match id.contains_key("topic") {
        true => format!("{}/{}@{}", part("topic"), part("partition"), part("offset")),
        false => format!("{} {}", part("from"), part("id")),
    };
    for name in ["item", "piece"] {
        if let Ok(number @ 1..) = id.get_i32(name) {
            origin += &format!(" {name} {number}");
        }
    }
    let preview = match letter.get_str("preview") {
        Ok(text) if text.chars().count() > PREVIEW_CHARS => format!("{text:.PREVIEW_CHARS$}…"),
        Ok(text) => text.into(),
        Err(_) => format!("({} bytes of binary)", field("length")),
    };
    let time = id.get("timestamp").cloned().unwrap_or_else(|| "".into());
    doc! { "origin": origin, "time": time, "preview": preview, "reason": field("reason") }
}

impl Replay {
    async fn run(self, session: &Session, client: &Client) -> Result<()> {
        let request = ReplayDeadLettersRequest {
            collection: self.selection.collection.to_string(),
            filter_json: to_json(self.selection.filter(), true),
            dry_run: self.dry_run,
            device_fields: self.device_field,
            time_field: self.time_field,
            timezone: self.timezone,
            time_unit: self.time_unit.map(|unit| unit.name().into()),
            unwind: self.unwind,
            keep_id: self.keep_id,
            partial: self.partial,
        };
        let done = client.admin().replay_dead_letters(request).await.answer()?;
        let kept: u64 = done.kept.iter().map(|reason| reason.letters).sum();
        let (letters, readings) =
            (counted(done.replayed, "dead letter"), counted(done.stored, "reading"));
        if self.dry_run {
            let rows = done.preview_json.iter().map(|row| object(row));
            session.output.print(rows.collect::<Result<Vec<_>>>()?)?;
            note(&format!("Would replay {letters} as {readings}, and keep {kept}."));
        } else {
            let reasons = done.kept.iter().map(|it| reason_row(it.letters, &it.reason));
            session.output.report(
                &format!("Replayed {letters} as {readings}, and kept {kept}"),
                doc! {
                    "replayed": integer(done.replayed),
                    "stored": integer(done.stored),
                    "kept": integer(kept),
                    "reasons": reasons.collect::<Vec<_>>(),
                },
            )?;
        }
        for topic in &done.orphaned_topics {
            note(&format!(
                "No source reads {topic} now, so only the flags applied to its letters."
            ));
        }
        for kept in done.kept.iter().take(TOP_REASONS) {
            note(&format!("{} kept: {}", counted(kept.letters, "letter"), kept.reason));
        }
        Ok(())
    }
}

async fn cap(session: &Session, client: &Client, flags: Cap) -> Result<()> {
    let Cap { collection: name, size: max_bytes, when_full } = flags;
    let drop_oldest = when_full.map(|action| action == WhenFull::DropOldest);
    let request = CapDeadLettersRequest { collection: name.to_string(), max_bytes, drop_oldest };
    let cap = client.admin().cap_dead_letters(request).await.answer()?;
    let size = HumanBytes(cap.max_bytes);
    let dropped = counted(cap.dropped, "letter");
    let action = if cap.drop_oldest { "the oldest are dropped" } else { "sources wait" };
    let columns =
        if cap.drop_oldest { "maxBytes, dropped, dropOldest" } else { "maxBytes, dropped" };
    let letters = name.rejected();
    let sentence =
        format!("{letters} is capped at {size}, where {action}. It has dropped {dropped}");
    session.output.report(&sentence, session.output.row(&cap, columns))
}
