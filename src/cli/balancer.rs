//! `sonde balancer`.

use anyhow::Result;
use bson::{DateTime, Document, doc};
use clap::Subcommand;
use indicatif::HumanBytes;

use super::output::{Format, heading, line, note};
use super::{Session, chunk, counted, integer};
use crate::client::Answer;
use crate::v1::{Balancer, Drain, GetBalancerRequest, Move, SetBalancerRequest};

#[derive(Subcommand)]
pub enum Command {
    /// Let it even out the shards, as it does at first
    On,
    /// Stop it; returns once the moves under way have ended, or after 30 s. Drains go on
    Off,
    /// Show whether it is on, the moves under way, and the last moves with their reasons
    Status,
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.connect().await?.admin();
        if let Self::Status = self {
            return show(session, admin.get_balancer(GetBalancerRequest {}).await.answer()?);
        }
        let request = SetBalancerRequest { on: matches!(self, Self::On) };
        let balancer = admin.set_balancer(request).await.answer()?;
        if !balancer.on && !balancer.under_way.is_empty() {
            let moves = counted(balancer.under_way.len() as u64, "move");
            note(&format!("Still under way: {moves}. See `sonde balancer status`."));
        }
        let sentence = format!("The balancer is {}", state(&balancer));
        session.output.report(&sentence, summary(&balancer))
    }
}

fn state(balancer: &Balancer) -> &'static str {
    if balancer.on { "on" } else { "off" }
}

fn summary(balancer: &Balancer) -> Document {
    doc! {
        "state": state(balancer),
        "chunkSize": integer(balancer.chunk_size),
        "moves": integer(balancer.moves),
        "bytesMoved": integer(balancer.bytes_moved),
    }
}

fn show(session: &Session, balancer: Balancer) -> Result<()> {
    let moves = |moves: &[Move]| Vec::from_iter(moves.iter().map(|it| move_row(session, it)));
    let drains = balancer.drains.iter().map(|drain| drain_row(session, drain));
    let lists = [
        ("underWay", "Under way", moves(&balancer.under_way)),
        ("draining", "Draining", drains.collect()),
        ("recent", "Last moves", moves(&balancer.recent)),
    ];
    let mut summary = summary(&balancer);
    match session.output.format() {
        Format::Csv => session.output.print([summary]),
        Format::Json => {
            summary.extend(lists.map(|(key, _, rows)| (key.to_owned(), rows.into())));
            session.output.print([summary])
        }
        Format::Table => {
            line(&format!(
                "The balancer is {}. Chunks split past {}. So far: {} of {} in all.",
                state(&balancer),
                HumanBytes(balancer.chunk_size),
                counted(balancer.moves, "move"),
                HumanBytes(balancer.bytes_moved)
            ))?;
            for (_, title, rows) in lists.into_iter().filter(|(.., rows)| !rows.is_empty()) {
                heading(title)?;
                session.output.print(rows)?;
            }
            Ok(())
        }
    }
}

fn move_row(session: &Session, moved: &Move) -> Document {
    let mut row = Document::new();
    if let Some(millis) = moved.ended_millis {
        row.extend(
            doc! { "at": DateTime::from_millis(millis), "bytes": session.bytes(moved.bytes) },
        );
    }
    row.extend(doc! {
        "from": integer(moved.from.into()),
        "to": integer(moved.to.into()),
        "reason": &moved.reason,
        "collection": &moved.collection,
    });
    row.extend(chunk::bounds(session, moved.range.clone()));
    row.extend(moved.failure.as_ref().map(|why| ("failure".to_owned(), why.into())));
    row
}

fn drain_row(session: &Session, drain: &Drain) -> Document {
    doc! {
        "shard": integer(drain.shard.into()),
        "chunks": integer(drain.chunks.into()),
        "waitingFor": session.optional(drain.waiting_for.as_deref()),
    }
}
