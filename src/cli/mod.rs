//! The command line. Results go to stdout, and everything else to stderr.

mod access;
mod backup;
mod balancer;
mod chunk;
mod clock;
mod collection;
mod completions;
mod demo;
mod edit;
mod export;
mod import;
mod job;
mod migrate;
mod node;
mod output;
mod process;
mod query;
mod rejected;
mod serve;
mod settings;
mod shard;
mod size;
mod source;
mod status;
mod user;
mod zone;

use std::time::Duration;

use anyhow::Result;
use bson::{Bson, doc};
use clap::{Parser, Subcommand};
use indicatif::{HumanBytes, HumanCount};

use crate::client::{Answer, Client};
use crate::duration;
use crate::v1::CompactRequest;
use output::{Format, Output};

const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";

/// A time-series telemetry engine: Kafka in, MongoDB aggregation pipelines out
#[derive(Parser)]
#[command(name = "sonde", version, after_help = "New here? `sonde demo` shows it all at work.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Client options")]
    session: Session,
}

/// What every client command shares.
#[derive(clap::Args)]
struct Session {
    /// Any node's --listen address
    #[arg(long, global = true, value_name = "ADDR", env = "SONDE_SERVER", default_value = DEFAULT_ADDRESS)]
    server: String,
    #[command(flatten)]
    login: access::LoginFlags,
    #[command(flatten)]
    output: Output,
}

impl Session {
    async fn connect(&self) -> Result<Client> {
        Client::connect_as(&self.server, self.login.login()?).await
    }

    /// Null in JSON, and an empty cell elsewhere.
    fn optional(&self, text: Option<&str>) -> Bson {
        match text {
            None if self.output.format() == Format::Json => Bson::Null,
            text => text.unwrap_or_default().into(),
        }
    }

    /// A size that people can read in a table, and programs elsewhere.
    fn bytes(&self, bytes: u64) -> Bson {
        match self.output.format() {
            Format::Table => HumanBytes(bytes).to_string().into(),
            Format::Json | Format::Csv => integer(bytes),
        }
    }
}

#[derive(Subcommand)]
enum Command {
    /// Stream a simulated fleet through Kafka into 4 shards, and query it
    Demo(demo::Demo),
    /// Run a node
    Serve(Box<serve::Serve>),
    /// Show the nodes, shards and sources
    Status,
    /// List and remove nodes
    #[command(subcommand)]
    Node(node::Command),
    /// Add, list and remove users, and change their rights and passwords
    #[command(subcommand)]
    User(user::Command),
    /// Show or change how many replicas each shard has
    Replicas(node::Replicas),
    /// Create, list and drop collections, and set their retention
    #[command(subcommand)]
    Collection(collection::Command),
    /// Add, list, pause, resume and remove Kafka sources
    #[command(subcommand)]
    Source(source::Command),
    /// Load a file of CSV, JSON, BSON, line protocol or Avro
    Import(import::Import),
    /// Write a collection as JSON Lines that import back unchanged
    Export(export::Export),
    /// List, replay and cap dead letters
    #[command(subcommand)]
    Rejected(rejected::Command),
    /// Copy a collection from MongoDB
    Migrate(Box<migrate::Migrate>),
    /// Run a MongoDB aggregation pipeline
    Query(query::Query),
    /// Change the readings or documents that match a filter
    Update(edit::Update),
    /// Delete the readings or documents that match a filter
    Delete(edit::Delete),
    /// Create, list, run and drop jobs, which keep a pipeline's results for each time window
    #[command(subcommand)]
    Job(job::Command),
    /// List, split and move a collection's chunks
    #[command(subcommand)]
    Chunk(chunk::Command),
    /// Add and drain shards
    #[command(subcommand)]
    Shard(shard::Command),
    /// Pin ranges of a collection to the shards of a zone
    #[command(subcommand)]
    Zone(zone::Command),
    /// Turn the balancer on or off, or show what it has moved
    #[command(subcommand)]
    Balancer(balancer::Command),
    /// Confirm the time that expiry goes by
    #[command(subcommand)]
    Clock(clock::Command),
    /// Flush, compact and trim the logs
    Compact,
    /// Copy the whole cluster into a folder, while it runs
    Backup(backup::Backup),
    /// Make a backup into the data folder of a new cluster
    Restore(backup::Restore),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Completions),
}

pub fn main() -> ! {
    let Arguments { command, session } = settings::parse();
    match run(command, &session) {
        Ok(()) => process::exit(0),
        Err(error) if output::is_closed_stdout(&error) => process::exit(0),
        Err(error) => {
            process::report_failure(&error);
            process::exit(1)
        }
    }
}

fn run(command: Command, session: &Session) -> Result<()> {
    let mut runtime = match command {
        Command::Demo(_) | Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    // Only the pages in use take memory. An unoptimised edit needs more than the usual 2 MiB.
    let runtime = runtime.thread_stack_size(8 << 20).enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Demo(demo) => demo.run().await,
            Command::Serve(serve) => serve.run().await,
            Command::Status => status::run(session).await,
            Command::Node(command) => command.run(session).await,
            Command::User(command) => command.run(session).await,
            Command::Replicas(replicas) => replicas.run(session).await,
            Command::Collection(command) => command.run(session).await,
            Command::Source(command) => command.run(session).await,
            Command::Import(import) => import.run(session).await,
            Command::Export(export) => export.run(session).await,
            Command::Rejected(command) => command.run(session).await,
            Command::Migrate(migrate) => migrate.run(session).await,
            Command::Query(query) => query.run(session).await,
            Command::Update(update) => update.run(session).await,
            Command::Delete(delete) => delete.run(session).await,
            Command::Job(command) => command.run(session).await,
            Command::Chunk(command) => command.run(session).await,
            Command::Shard(command) => command.run(session).await,
            Command::Zone(command) => command.run(session).await,
            Command::Balancer(command) => command.run(session).await,
            Command::Clock(command) => command.run(session).await,
            Command::Compact => compact(session).await,
            Command::Backup(backup) => backup.run(session).await,
            Command::Restore(restore) => restore.run(session).await,
            Command::Completions(completions) => completions.run(),
        }
    });
    // Dropping the tasks closes a node's databases. A thread that waits for input never ends.
    runtime.shutdown_timeout(Duration::from_secs(2));
    outcome
}

async fn compact(session: &Session) -> Result<()> {
    let client = session.connect().await?;
    client.admin().compact(CompactRequest {}).await.answer()?;
    let tallies = client.collections().await?.into_iter().filter_map(|status| status.tally);
    let (bytes, on_disk) =
        tallies.fold((0, 0), |sum, it| (sum.0 + it.bytes, sum.1 + it.disk_bytes));
    let sentence =
        format!("Compacted: a replica of the collections takes {} of disk", HumanBytes(on_disk));
    session
        .output
        .report(&sentence, doc! { "bytes": integer(bytes), "diskBytes": integer(on_disk) })
}

/// BSON has no unsigned integers.
fn integer(count: u64) -> Bson {
    Bson::Int64(count.try_into().unwrap_or(i64::MAX))
}

/// A rate per second, to the tenth.
fn rate(per_second: f64) -> Bson {
    Bson::Double((per_second * 10.0).round() / 10.0)
}

/// `1 reading`, `7,200 readings`.
fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}
