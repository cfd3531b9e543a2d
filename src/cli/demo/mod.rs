//! `sonde demo`: a node, a broker and a fleet in one process. It drives the node over gRPC, as any
//! client would.

mod alert;
mod dashboard;
mod kafka;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bson::doc;
use clap::{Args, value_parser};
use indicatif::HumanCount;
use sonde_cluster::NodeOptions;
use sonde_cluster::clock::Instant;

use super::output::{Output, counted, integer, line, progress_bar};
use super::{DEFAULT_ADDRESS, process, serve};
use crate::access::AccessOptions;
use crate::client::{Answer, Client};
use crate::fleet::Fleet;
use crate::server::{Port, Server, ServerOptions};
use crate::v1::{AddSourceRequest, ShardStatus};
use kafka::{Progress, Topic};

const DATABASE: &str = "plant";
const COLLECTION: &str = "plant.readings";
const SHARDS: u32 = 4;
const MEMORY: u64 = 1 << 30;
/// The fleet's hour is played in this time, or as fast as the machine allows if that is slower.
const PLAYBACK: Duration = Duration::from_secs(6);
/// With nothing stored for this long, something is wrong.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Demo {
    /// Use a real Kafka cluster, where a topic is created and then deleted
    /// [default: librdkafka's in-process broker]
    #[arg(long, value_name = "LIST")]
    brokers: Option<String>,
    /// Go on serving afterwards, until Ctrl-C
    #[arg(long)]
    keep: bool,
    /// Print each query's plan
    #[arg(long)]
    explain: bool,
    /// Where to serve gRPC [default: 127.0.0.1:7400 with --keep, or else a free port]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    listen: Option<String>,
    /// Where to serve MongoDB's drivers [default: 127.0.0.1:7402, if gRPC is on 127.0.0.1:7400]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    mongo: Option<String>,
    /// Where to serve HTTP and the console [default: 127.0.0.1:7401 if gRPC is on 127.0.0.1:7400,
    /// or else a free port with --keep]
    #[arg(long, value_name = "ADDR", value_parser = serve::address)]
    http: Option<String>,
    /// How many sensors report, every 5 seconds for an hour
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = value_parser!(u32).range(1..=100_000))]
    devices: u32,
    /// Allow listening beyond loopback, where anyone can read and write
    #[arg(long)]
    insecure: bool,
}

impl Demo {
    pub async fn run(self) -> Result<()> {
        process::Logs::default().start("warn");
        process::abort_on_panic();
        process::make_new_files_private();
        let stop_requested = process::stop_requested()?;
        let data = tempfile::Builder::new().prefix("sonde-demo-").tempdir();
        let data = data.context("cannot make a temporary folder; set TMPDIR to a writable one")?;
        let listen = if self.keep { DEFAULT_ADDRESS } else { "127.0.0.1:0" };
        let listen = self.listen.as_deref().unwrap_or(listen);
        // The console is worth a port of its own, wherever gRPC is.
        let any_port = || self.keep.then(|| Port::Required("127.0.0.1:0".into()));
        let server = Server::start(ServerOptions {
            access: AccessOptions { is_insecure: self.insecure, ..AccessOptions::default() },
            listen: listen.into(),
            mongo: serve::port(self.mongo.clone(), serve::DEFAULT_MONGO_ADDRESS, listen),
            postgres: serve::port(None, serve::DEFAULT_POSTGRES_ADDRESS, listen),
            http: serve::port(self.http.clone(), serve::DEFAULT_HTTP_ADDRESS, listen)
                .or_else(any_port),
            slow_query: None,
            node: NodeOptions {
                address: String::new(),
                ..NodeOptions::alone(data.path().into(), SHARDS, MEMORY)
            },
        })
        .await?;

        let address = server.address.to_string();
        let progress = Arc::new(Progress::default());
        let (mongo, http) = (server.mongo_address, server.http_address);
        // The topic outlives the server, whose source would otherwise complain of its loss.
        let mut topic = None;
        let show = async {
            let topic = topic.insert(Topic::create(self.brokers.as_deref()).await?);
            self.show(&address, mongo, http, topic, &progress).await
        };
        let until = async {
            let outcome =
                tokio::select! { outcome = show => outcome, () = stop_requested => Ok(()) };
            progress.is_cancelled.store(true, Relaxed);
            outcome
        };
        let outcome = server.run(until).await;
        if let Some(topic) = topic {
            topic.delete().await;
        }
        outcome
    }

    async fn show(
        &self,
        address: &str,
        mongo: Option<SocketAddr>,
        http: Option<SocketAddr>,
        topic: &Topic,
        progress: &Arc<Progress>,
    ) -> Result<()> {
        let fleet = Fleet { devices: self.devices, ..Fleet::default() };
        let broker = match self.brokers {
            Some(_) => "your cluster",
            None => "librdkafka's in-process mock broker (--brokers takes a real one)",
        };
        let sensors = counted(fleet.devices, "simulated sensor");
        line(&format!("Fleet  {sensors}, a reading every 5 seconds for an hour"))?;
        line(&format!("Kafka  topic {} at {}, {broker}", topic.name, topic.brokers))?;
        line(&format!("Sonde  {SHARDS} shards at {address}, in a temporary folder"))?;
        line("")?;

        let client = Client::connect(address).await?;
        let source = AddSourceRequest {
            name: "fleet".into(),
            collection: COLLECTION.into(),
            brokers: topic.brokers.clone(),
            topic: topic.name.clone(),
            ..Default::default()
        };
        client.admin().add_source(source).await.answer()?;
        alert::create(&client).await?;
        stream(&client, fleet, topic, progress).await?;
        verify(&client, fleet).await?;
        dashboard::show(&client, fleet, self.explain).await?;
        alert::show(&client, fleet).await?;

        line("")?;
        let readings = counted(fleet.total(), "reading");
        line(&format!("Sonde took {readings} from Kafka, and stored each exactly once."))?;
        line("It answered from its summaries, and raised an alert for a sensor that stayed hot.")?;
        line("")?;
        if !self.keep {
            line("Try next (through make, as in `make demo ARGS=--keep`):")?;
            line("  sonde demo --keep       keep it running, with charts and SQL in your browser")?;
            line("  sonde demo --explain    see how each query was answered")?;
            return line("  docs/tutorial.md        do the same with your own file or topic");
        }
        let server = if address == DEFAULT_ADDRESS { "" } else { &format!(" --server {address}") };
        if let Some(http) = http {
            line(&format!("The console is at http://{http}/"))?;
        }
        line("Still serving. Ctrl-C stops it and deletes the data. In another terminal, try:")?;
        line(&format!("  sonde status{server}"))?;
        let alarms = r#"[{"$match": {"status": "alarm"}}, {"$sort": {"temperature": -1}}]"#;
        line(&format!("  sonde query {COLLECTION} '{alarms}'{server}"))?;
        line(&format!("  sonde sql {DATABASE} 'SELECT * FROM readings LIMIT 3'{server}"))?;
        if let Some(mongo) = mongo {
            line(&format!("  mongoexport mongodb://{mongo}/plant -c readings --limit 3"))?;
        }
        std::future::pending().await
    }
}

/// Sends the fleet's readings to Kafka, and watches them arrive.
async fn stream(
    client: &Client,
    fleet: Fleet,
    topic: &Topic,
    progress: &Arc<Progress>,
) -> Result<()> {
    let style = "{spinner} {bar:32} {human_pos} of {human_len} readings stored, {msg}";
    let bar = progress_bar(Some(fleet.total()), style)?;
    let (brokers, name, shared) = (topic.brokers.clone(), topic.name.clone(), progress.clone());
    let report = async {
        let report = move || kafka::report(fleet, &brokers, &name, PLAYBACK, &shared);
        tokio::task::spawn_blocking(report).await?
    };
    let watch = async {
        let mut last_advance = Instant::now();
        while progress.stored.load(Relaxed) < fleet.total() {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let source = client.sources().await?.pop().context("the source was removed")?;
            if progress.stored.swap(source.stored, Relaxed) < source.stored {
                last_advance = Instant::now();
            } else if last_advance.elapsed() > STALL_TIMEOUT {
                let cause = source.error.unwrap_or(source.state);
                bail!("readings stopped arriving after {}: {cause}", HumanCount(source.stored));
            }
            let waiting = progress.sent.load(Relaxed).saturating_sub(source.stored);
            bar.set_message(match source.stored {
                0 => "joining the consumer group".into(),
                _ => format!("{} waiting in Kafka", HumanCount(waiting)),
            });
            bar.set_position(source.stored);
        }
        Ok(())
    };
    tokio::try_join!(report, watch).map(drop)
}

async fn verify(client: &Client, fleet: Fleet) -> Result<()> {
    let counts = client.aggregate(COLLECTION, r#"[{"$count": "n"}]"#).await?.all().await?;
    let count = counts.first().and_then(|row| row.get("n"));
    let is_whole = |count| sonde_model::order::compare(count, &integer(fleet.total())).is_eq();
    ensure!(
        count.is_some_and(is_whole),
        "{} were sent, but a count gives {count:?}",
        fleet.total()
    );
    line(&format!("All {} arrived, each counted once:", counted(fleet.total(), "reading")))?;
    let output = Output::default();
    let row = |it: &ShardStatus| output.row(&(doc! { "shard": it.id }, it), "shard, readings");
    output.print(client.status().await?.shards.iter().map(row))
}
