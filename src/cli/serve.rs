//! `sonde serve`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, value_parser};
use indicatif::HumanBytes;
use tracing::{info, warn};

use super::{DEFAULT_ADDRESS, process, size};
use crate::server::{Server, ServerOptions};

/// Below this, fixed costs leave too little for the heads, and every write would force a flush.
const MIN_MEMORY: u64 = 32 << 20;

#[derive(Args)]
#[command(after_help = "SIGTERM or Ctrl-C stops it cleanly. Logs go to stderr; SONDE_LOG=debug \
                        shows more.\nRestarting with the same command line is always right.")]
pub struct Serve {
    /// The folder that holds this node's data; created if missing
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADDRESS, value_parser = address)]
    listen: String,
    /// The address that others reach this node at [default: --listen]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    advertise: Option<String>,
    /// How many shards a new cluster has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=256))]
    shards: u32,
    /// The most members that a shard of a new cluster may have, one on each node
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=7))]
    replicas: u32,
    /// The memory for storage, sources and queries together; at least 32MiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = memory)]
    memory: u64,
    /// Reserved for HTTP, which this version does not serve: nothing is bound
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http: Option<String>,
    /// Reserved for the MongoDB protocol, which this version does not serve: nothing is bound
    #[arg(long, value_name = "ADDR", value_parser = address)]
    mongo: Option<String>,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        process::start_logs("info");
        process::abort_on_panic();
        let stop_requested = process::stop_requested()?;
        let Self { data, listen, advertise, shards, replicas, memory, http, mongo } = self;
        let server = Server::start(ServerOptions {
            data: data.clone(),
            listen,
            advertise,
            shards,
            replicas,
            memory,
        })
        .await?;

        let (address, shards) = (server.address(), server.shards());
        if http.is_some() || mongo.is_some() {
            warn!("--http and --mongo have no effect: this version serves only gRPC");
        }
        if !address.ip().is_loopback() {
            warn!("anyone who can reach {address} can read, write and drop collections");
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

pub fn address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("it needs a host and a port, like 127.0.0.1:7400"),
    }
}

fn memory(text: &str) -> Result<u64, String> {
    match size::parse(text)? {
        ..MIN_MEMORY => Err(format!("a node needs at least {}MiB", MIN_MEMORY >> 20)),
        bytes => Ok(bytes),
    }
}
