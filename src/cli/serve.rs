//! `sonde serve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};
use indicatif::HumanBytes;
use sonde_cluster::{MAX_REPLICAS, MAX_SHARDS, NodeOptions};
use tracing::{info, warn};

use super::{DEFAULT_ADDRESS, process};
use crate::server::{Port, Server, ServerOptions};
use crate::units::{parse_duration, parse_size};

pub const DEFAULT_HTTP_ADDRESS: &str = "127.0.0.1:7401";
pub const DEFAULT_MONGO_ADDRESS: &str = "127.0.0.1:7402";
pub const DEFAULT_POSTGRES_ADDRESS: &str = "127.0.0.1:7403";
/// Below this, fixed costs leave too little for the heads, and every write would force a flush.
const MIN_MEMORY: u64 = 32 << 20;

#[derive(Args)]
#[command(
    after_help = "A flag that is left out is taken from its variable, like SONDE_CHUNK_SIZE, \
                        and then from --config.\nSIGTERM or Ctrl-C stops it cleanly. Restarting \
                        with the same command line is always right."
)]
pub struct Serve {
    /// A TOML file whose keys are these flags, like `chunk-size = "64MiB"`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder that holds this node's data; created if missing, and closed to other users
    #[arg(long, value_name = "DIR", required_unless_present = "router_only")]
    data: Option<PathBuf>,
    /// Where to serve gRPC, to clients and to other nodes
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = address)]
    listen: String,
    /// The address that others reach this node at [default: --listen]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    advertise: Option<String>,
    /// Nodes of the cluster to join, separated by commas [default: found a new cluster]
    #[arg(long, value_name = "ADDRS", value_delimiter = ',', value_parser = address)]
    join: Vec<String>,
    /// Hold no data, and only route requests to the nodes that do
    #[arg(long, requires = "join")]
    router_only: bool,
    /// The zone that this node is in
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    zone: Option<String>,
    /// What this node may fail together with. A shard's replicas go to different racks
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    rack: Option<String>,
    /// How many shards a new cluster has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(MAX_SHARDS)))]
    shards: u32,
    /// The most members that a shard of a new cluster may have, one on each node
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=i64::from(MAX_REPLICAS)))]
    replicas: u32,
    /// The memory for storage, sources and queries together; at least 32MiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = memory)]
    memory: u64,
    /// Refuse writes while less of the disk is free [default: 256MiB and half of --memory, up to
    /// half of the disk]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk_reserve: Option<u64>,
    /// The percentage of one core's time spent looking for damaged blocks; 0 turns that off
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(0..=100))]
    scrub_percent: u32,
    /// Split the cluster's chunks when they grow past this [default: as it was, at first 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = chunk_size)]
    chunk_size: Option<u64>,
    /// Log each query that takes this long, with its pipeline and plan [default: none]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slow_query: Option<u64>,
    #[command(flatten)]
    logs: process::Logs,
    /// Where to serve HTTP [default: 127.0.0.1:7401, if that is free and --listen is the default]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http: Option<String>,
    /// Where to serve MongoDB's drivers [default: 127.0.0.1:7402, if that is free and --listen is
    /// the default]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    mongo: Option<String>,
    /// Where to serve SQL to PostgreSQL's clients [default: 127.0.0.1:7403, if that is free and
    /// --listen is the default]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    postgres: Option<String>,
    #[command(flatten)]
    access: super::access::Flags,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        self.logs.start("info");
        process::abort_on_panic();
        process::make_new_files_private();
        if let Some(config) = &self.config {
            info!("read settings from {}", config.display());
        }
        let slow_query = self.slow_query.map(Duration::from_millis);
        let stop_requested = process::stop_requested()?;
        let access = self.access.options(!self.join.is_empty())?;
        let Self { listen, join, zone, shards, replicas, memory, http, mongo, .. } = self;
        let temporary = self.data.is_none().then(tempfile::tempdir).transpose()?;
        let data = temporary.as_ref().map(|it| it.path().into()).or(self.data).unwrap_or_default();
        let node = NodeOptions {
            data: data.clone(),
            address: self.advertise.unwrap_or_default(),
            join,
            zone,
            rack: self.rack,
            versions: sonde_cluster::version::supported(),
            is_router_only: self.router_only,
            shards,
            replicas,
            memory,
            pressure: crate::allocator::keep_within(memory),
            chunk_size: self.chunk_size,
            disk_reserve: self.disk_reserve,
            scrub_percent: self.scrub_percent,
        };
        let mongo = port(mongo, DEFAULT_MONGO_ADDRESS, &listen);
        let postgres = port(self.postgres, DEFAULT_POSTGRES_ADDRESS, &listen);
        let http = port(http, DEFAULT_HTTP_ADDRESS, &listen);
        if mongo.is_none() {
            warn!("not serving the MongoDB protocol: with another --listen, give --mongo too");
        }
        let mut stop_requested = std::pin::pin!(stop_requested);
        let scheme = if access.tls.is_some() { "https" } else { "http" };
        let options = ServerOptions { access, listen, mongo, postgres, http, slow_query, node };
        let server = tokio::select! {
            server = Server::start(options) => server?,
            // It may be waiting for a cluster to join, and any step of a start can be cut short.
            () = &mut stop_requested => return Ok(()),
        };

        let address = server.address;
        let shards = server.shards();
        if let Some(address) = server.http_address {
            info!("serving HTTP on {scheme}://{address}");
        }
        if let Some(address) = server.mongo_address {
            info!("serving MongoDB's drivers on mongodb://{address}");
        }
        if let Some(address) = server.postgres_address {
            info!("serving SQL on postgresql://{address}");
        }
        let memory = HumanBytes(memory);
        info!(data = %data.display(), shards, %memory, "serving gRPC on {address}");
        let until = async {
            stop_requested.await;
            info!("stopping");
            Ok(())
        };
        server.run(until).await?;
        info!("stopped");
        Ok(())
    }
}

/// The default port goes with the default `--listen`, so that drivers and the command line reach
/// the same server.
pub fn port(given: Option<String>, default: &str, listen: &str) -> Option<Port> {
    let default = || Port::IfFree(default.into());
    given.map(Port::Required).or_else(|| (listen == DEFAULT_ADDRESS).then(default))
}

pub fn address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("it needs a host and a port, like 127.0.0.1:7400"),
    }
}

fn chunk_size(text: &str) -> Result<u64, String> {
    let fits = |bytes: &u64| (1 << 10..=1 << 40).contains(bytes);
    Some(parse_size(text)?).filter(fits).ok_or_else(|| "it must be from 1KiB to 1TiB".into())
}

fn memory(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        ..MIN_MEMORY => Err(format!("a node needs at least {}MiB", MIN_MEMORY >> 20)),
        bytes => Ok(bytes),
    }
}
