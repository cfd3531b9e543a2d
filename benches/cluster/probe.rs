//! A client that makes small requests to every shard, one after another, and times them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::Result;
use sonde::client::Client;
use sonde::fleet::{START_MILLIS, device_id};
use tokio::runtime::Runtime;

use crate::process::Sonde;
use crate::{COLLECTION, write};

pub const DEVICES: u32 = 256;
const PACE: Duration = Duration::from_millis(5);

/// Counts across probes, so that every write is of new readings.
static ROUND: AtomicU64 = AtomicU64::new(0);

pub struct Probe {
    runtime: Runtime,
    client: Client,
}

pub struct Sample {
    pub began: Instant,
    pub ended: Instant,
    pub failure: Option<String>,
}

impl Probe {
    /// Returns after one write, which spreads a new collection over the shards.
    pub fn connect(sonde: &Sonde) -> Result<Self> {
        let runtime = Runtime::new()?;
        let probe = Self { client: runtime.block_on(Client::connect(&sonde.address))?, runtime };
        probe.write().map(|()| probe)
    }

    pub fn write(&self) -> Result<()> {
        let time = START_MILLIS as u64 + 1000 * ROUND.fetch_add(1, Ordering::Relaxed);
        let line = |id| format!("{{\"deviceId\":\"{id}\",\"timestamp\":{time},\"t\":21.5}}\n");
        let lines = (0..DEVICES).map(device_id).map(line).collect();
        self.runtime.block_on(write::json_lines(&self.client, lines)).map(drop)
    }

    pub fn read(&self) -> Result<()> {
        let count =
            async { self.client.aggregate(COLLECTION, r#"[{"$count": "n"}]"#).await?.all().await };
        self.runtime.block_on(count).map(drop)
    }

    /// Repeats a request for as long as `event` takes.
    pub fn during<T>(
        &self,
        request: fn(&Self) -> Result<()>,
        event: impl FnOnce() -> T,
    ) -> (Vec<Sample>, T) {
        let is_over = AtomicBool::new(false);
        let repeat = || {
            let mut samples = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                let began = Instant::now();
                let failure = request(self).err().map(|error| error.to_string());
                samples.push(Sample { began, ended: Instant::now(), failure });
                thread::sleep(PACE);
            }
            samples
        };
        thread::scope(|scope| {
            let samples = scope.spawn(repeat);
            // The requests must end even if the event panics.
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(event));
            is_over.store(true, Ordering::Relaxed);
            let both = samples.join().and_then(|samples| Ok((samples, outcome?)));
            both.unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }
}
