//! `sonde balancer`.

use anyhow::Result;
use bson::{Document, doc};
use clap::Subcommand;
use indicatif::HumanBytes;

use super::Session;
use super::output::{Format, Output, counted, line, note};
use crate::client::Answer;
use crate::v1::{Balancer, Move, SetBalancerRequest};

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
        let mut admin = session.admin().await?;
        let balancer = match self {
            Self::On => admin.set_balancer(SetBalancerRequest { on: true }).await.answer()?,
            Self::Off => admin.set_balancer(SetBalancerRequest { on: false }).await.answer()?,
            Self::Status => admin.get_balancer(()).await.answer()?,
        };
        let state = if balancer.on { "on" } else { "off" };
        let sentence = format!("The balancer is {state}");
        let summary = (doc! { "state": state }, &balancer);
        let summary = session.output.row(&summary, "state, chunkSize, moves, bytesMoved");
        if let Self::Status = self {
            return show(session.output, &balancer, &sentence, summary);
        } else if !balancer.on && !balancer.under_way.is_empty() {
            let moves = counted(balancer.under_way.len(), "move");
            note(&format!("Still under way: {moves}. See `sonde balancer status`."));
        }
        session.output.report(&sentence, summary)
    }
}

fn show(output: Output, balancer: &Balancer, state: &str, mut summary: Document) -> Result<()> {
    let moves = |moves: &[Move]| Vec::from_iter(moves.iter().map(|it| move_row(output, it)));
    let drains = balancer.drains.iter().map(|it| output.row(it, "shard, chunks, waitingFor"));
    let lists = [
        ("underWay", "Under way", moves(&balancer.under_way)),
        ("draining", "Draining", drains.collect()),
        ("recent", "Last moves", moves(&balancer.recent)),
    ];
    match output.format() {
        Format::Csv | Format::Parquet => output.print([summary]),
        Format::Json => {
            summary.extend(lists.map(|(key, _, rows)| (key.to_owned(), rows.into())));
            output.print([summary])
        }
        Format::Table => {
            line(&format!(
                "{state}. Chunks split past {}. So far: {} of {} in all.",
                HumanBytes(balancer.chunk_size),
                counted(balancer.moves, "move"),
                HumanBytes(balancer.bytes_moved)
            ))?;
            lists.into_iter().try_for_each(|(_, title, rows)| output.section(title, rows))
        }
    }
}

fn move_row(output: Output, moved: &Move) -> Document {
    let ended = if moved.ended_millis.is_some() { "at, bytes, " } else { "" };
    let failure = if moved.failure.is_some() { ", failure" } else { "" };
    let columns = format!("{ended}from, to, reason, collection, min, max{failure}");
    output.row(&(doc! { "at": moved.ended_millis }, moved), &columns)
}
