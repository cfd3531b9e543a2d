//! The command line. Results go to stdout, and everything else to stderr.
//!
//! Each command is a clap type with a `run` method. Most build one message of `v1` from their
//! flags, send it, and hand the answer to `output`, which prints it in the chosen `--format`:
//!
//! ```text
//! sonde chunk list a.b -> ListChunksRequest -> Chunk, ... -> output.row(chunk, "min, max, shard")
//! ```
//!
//! `serve` and `demo` run a node instead. `import` and `migrate` parse in this process, and send
//! columnar batches through `upload`.

mod access;
mod alert;
mod backup;
mod balancer;
mod chunk;
mod cluster;
mod collection;
mod demo;
mod edit;
mod import;
mod job;
mod migrate;
mod output;
mod process;
mod query;
mod rejected;
mod restore;
mod serve;
mod settings;
mod shard;
mod source;
mod sql;
mod status;
mod upload;
mod user;
mod zone;

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::client::{Channel, Client};
use crate::v1::admin_client::AdminClient;
use output::Output;

const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";

/// A time-series telemetry engine: Kafka in, SQL and MongoDB aggregation pipelines out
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

    async fn admin(&self) -> Result<AdminClient<Channel>> {
        Ok(self.connect().await?.admin())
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
    Node(cluster::Node),
    /// Add, list and remove users, and change their rights and passwords
    #[command(subcommand)]
    User(user::Command),
    /// Show or change how many replicas each shard has
    Replicas(cluster::Replicas),
    /// Create, list and drop collections, and set their retention
    #[command(subcommand)]
    Collection(collection::Command),
    /// Add, change, list, pause, resume and remove Kafka and MQTT sources
    #[command(subcommand)]
    Source(source::Command),
    /// Load a file of CSV, JSON, BSON, line protocol, Avro or Parquet
    Import(import::Import),
    /// Write a collection as JSON Lines or Parquet, to import back unchanged
    Export(query::Export),
    /// List, replay and cap dead letters
    #[command(subcommand)]
    Rejected(rejected::Command),
    /// Copy a collection from MongoDB
    Migrate(Box<migrate::Migrate>),
    /// Run a MongoDB aggregation pipeline
    Query(query::Query),
    /// Run a SELECT, or open a prompt for SQL
    Sql(sql::Sql),
    /// Change the readings or documents that match a filter
    Update(edit::Update),
    /// Delete the readings or documents that match a filter
    Delete(edit::Delete),
    /// Create, list, run and drop jobs, which keep a pipeline's results for each time window
    #[command(subcommand)]
    Job(job::Command),
    /// Create, list and drop alerts on thresholds and silences
    #[command(subcommand)]
    Alert(alert::Command),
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
    Clock(cluster::Clock),
    /// Flush, compact and trim the logs
    Compact,
    /// Back the running cluster up to a folder or S3, now or on a schedule
    Backup(backup::Backup),
    /// List, verify or prune the backups in a store
    Backups(backup::Backups),
    /// Make a backup into a new cluster, or restore one collection
    Restore(restore::Restore),
    /// Make a working cluster of one node, when most of the others are gone for good
    Recover(restore::Recover),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "To try it in bash: source <(sonde completions bash)")]
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ! {
    process::hide_contained_panics();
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
    session.output.check()?;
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
            Command::Sql(sql) => sql.run(session).await,
            Command::Update(update) => update.run(session).await,
            Command::Delete(delete) => delete.run(session).await,
            Command::Job(command) => command.run(session).await,
            Command::Alert(command) => command.run(session).await,
            Command::Chunk(command) => command.run(session).await,
            Command::Shard(command) => command.run(session).await,
            Command::Zone(command) => command.run(session).await,
            Command::Balancer(command) => command.run(session).await,
            Command::Clock(command) => command.run(session).await,
            Command::Compact => cluster::compact(session).await,
            Command::Backup(backup) => backup.run(session).await,
            Command::Backups(backups) => backups.run(session).await,
            Command::Recover(recover) => recover.run(session).await,
            Command::Restore(restore) => restore.run(session).await,
            Command::Completions { shell } => print_completions(shell),
        }
    });
    // Dropping the tasks closes a node's databases. A thread that waits for input never ends.
    runtime.shutdown_timeout(Duration::from_secs(2));
    outcome
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "sonde", &mut script);
    output::Stdout.write_all(&script)?;
    Ok(output::Stdout.flush()?)
}
