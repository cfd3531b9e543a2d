//! Each shape's measurements, and the bounds that they must keep.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use sonde::client::Client;
use sonde::fleet::Fleet;

use crate::answers::Answers;
use crate::bounds::Bound::{AtLeast, AtMost, Unbounded};
use crate::bounds::Bounds;
use crate::cluster::Cluster;
use crate::ingest::{self, Ingest, Topic, check_count};
use crate::latency::{back_to_back, fsyncs_at_rate};
use crate::process::Sonde;
use crate::usage::{cpu_seconds, peak_memory};
use crate::workload::{Shape, Workload};
use crate::{COLLECTION, queries, steady};

const DENSE_DEVICES: u32 = 4;
const BUDGET_MIB: f64 = 512.0;
const QUERY_SECONDS: f64 = 1.0;
/// Seldom enough to add little to the disk's work.
const PROBE_INTERVAL: Duration = Duration::from_micros(5_100);

/// What a server does with a workload. That of the fleet on one shard is the base of most ratios.
pub struct Profile {
    ingest: Ingest,
    peak_mib: f64,
    recovery_seconds: f64,
    global_millis: f64,
    building_millis: f64,
}

impl Profile {
    pub async fn measure(workload: &Workload, flags: &[&str]) -> Result<Self> {
        let mut sonde = Sonde::start(flags);
        let ingest = ingest::from_file(&sonde, &workload.path)?;
        let peak_mib = peak_mib(&sonde)?;
        let recovery_seconds = ingest::recovery_seconds(&mut sonde, COLLECTION, workload)?;
        sonde.ok(&["compact"]);
        let global_millis = median_millis(&sonde, queries::global()).await?;
        let building_millis = median_millis(&sonde, queries::building()).await?;
        Ok(Self { ingest, peak_mib, recovery_seconds, global_millis, building_millis })
    }
}

fn peak_mib(sonde: &Sonde) -> Result<f64> {
    Ok((peak_memory(sonde.pid())? >> 20) as f64)
}

async fn median_millis(sonde: &Sonde, pipeline: Value) -> Result<f64> {
    let (client, pipeline) = (Client::connect(&sonde.address).await?, pipeline.to_string());
    let run = async || queries::run(&client, COLLECTION, &pipeline).await;
    Ok(back_to_back(QUERY_SECONDS, run).await?.millis(0.5))
}

fn import(workload: &Workload, flags: &[&str]) -> Result<(Sonde, Ingest)> {
    let sonde = Sonde::start(flags);
    let ingest = ingest::from_file(&sonde, &workload.path)?;
    check_count(&sonde, COLLECTION, workload)?;
    Ok((sonde, ingest))
}

/// As many readings as `devices` give in the fleet.
pub fn dense(devices: u32, base: &Profile, bounds: &mut Bounds) -> Result<()> {
    let rounds = Fleet::default().rounds / DENSE_DEVICES * devices;
    let (_, ingest) = import(&Shape::Dense.workload(Some(DENSE_DEVICES), Some(rounds))?, &[])?;
    let (rate, usual) = (ingest.per_second(), base.ingest.per_second());
    bounds.ratio("dense: readings/s, to the fleet's", rate, usual, AtLeast(0.7));
    Ok(())
}

pub fn late(devices: u32, base: &Profile, bounds: &mut Bounds) -> Result<()> {
    let run = |shape: Shape| -> Result<(f64, Answers)> {
        let (sonde, ingest) = import(&shape.workload(Some(devices), None)?, &[])?;
        Ok((ingest.per_second(), Answers::of(&sonde)))
    };
    let ((rate, answers), (sorted, expected)) = (run(Shape::Late)?, run(Shape::LateSorted)?);
    answers.check(&expected)?;
    bounds.ratio("late: readings/s, to the fleet's", rate, base.ingest.per_second(), AtLeast(0.5));
    bounds.ratio("late: readings/s, to the same sorted (same answers)", rate, sorted, Unbounded);
    Ok(())
}

pub async fn long(devices: u32, base: &Profile, bounds: &mut Bounds) -> Result<()> {
    let workload = Shape::Fleet.workload(Some(devices), Some(10 * Fleet::default().rounds))?;
    let long = Profile::measure(&workload, &[]).await?;
    // The peak should be the same, and a tenth allows for noise.
    bounds.ratio("long: peak MiB, to one hour's", long.peak_mib, base.peak_mib, AtMost(1.1));
    let (rate, usual) = (long.ingest.per_second(), base.ingest.per_second());
    bounds.ratio("long: readings/s, to one hour's", rate, usual, AtLeast(0.85));
    let (millis, usual) = (long.global_millis, base.global_millis);
    bounds.ratio("long: global ms, to one hour's", millis, usual, AtMost(1.3));
    bounds.figure("long: recovery seconds after kill -9", long.recovery_seconds, AtMost(10.0));
    Ok(())
}

pub async fn shards(fleet: &Workload, base: &Profile, bounds: &mut Bounds) -> Result<()> {
    let sharded = Profile::measure(fleet, &["--shards", "16"]).await?;
    let (rate, usual) = (sharded.ingest.per_second(), base.ingest.per_second());
    bounds.ratio("shards: readings/s on 16, to one's", rate, usual, AtLeast(0.7));
    let (millis, usual) = (sharded.building_millis, base.building_millis);
    bounds.ratio("shards: building ms on 16, to one's", millis, usual, AtMost(1.0));
    Ok(())
}

pub fn replicas(fleet: &Workload, bounds: &mut Bounds) -> Result<()> {
    let (three, one) = (replicated(fleet, 3)?, replicated(fleet, 1)?);
    let total = |ingest: Ingest| ingest.server_cpu + ingest.client_cpu;
    bounds.ratio("replicas: CPU seconds of three, to one's", total(three), total(one), AtMost(2.5));
    let name = "replicas: the same without the importer's parsing";
    bounds.ratio(name, three.server_cpu, one.server_cpu, Unbounded);
    Ok(())
}

/// The servers' CPU is that of every node, until the secondaries have applied everything.
fn replicated(fleet: &Workload, nodes: usize) -> Result<Ingest> {
    let mut cluster = Cluster::start(nodes, &["--replicas", &nodes.to_string()]);
    let cpu = |cluster: &Cluster| -> Result<f64> {
        (0..nodes).map(|node| cpu_seconds(cluster[node].pid())).sum()
    };
    let (primary, before) = (cluster.primary(0), cpu(&cluster)?);
    let ingest = ingest::from_file(&cluster[primary], &fleet.path)?;
    cluster.converge();
    let server_cpu = cpu(&cluster)? - before;
    check_count(&cluster[primary], COLLECTION, fleet)?;
    Ok(Ingest { server_cpu, ..ingest })
}

pub async fn steady(fleet: &Workload, seconds: f64, bounds: &mut Bounds) -> Result<()> {
    let (sonde, _) = import(fleet, &[])?;
    sonde.ok(&["compact"]);
    let client = Client::connect(&sonde.address).await?;
    let idle = steady::dashboards(&client, seconds / 4.0).await?.millis(0.5);
    let path = sonde.path("fsync");
    let alone = fsyncs_at_rate(&path, steady::BATCH_INTERVAL, seconds)?.millis(0.99);
    let batches = steady::batches(seconds);
    // The disk's stalls come and go, so this shows whether they were the cause of a miss.
    let probe = tokio::task::spawn_blocking(move || fsyncs_at_rate(&path, PROBE_INTERVAL, seconds));
    let busy = steady::run(&client, batches, seconds).await?;
    let fsync = probe.await??.millis(0.99);
    let (write, building) = (busy.writes.millis(0.99), busy.building.millis(0.99));
    bounds.excess("steady: write p99 ms, above the idle disk's", write, alone, AtMost(5.0));
    bounds.excess("steady: the same, above fsyncs meanwhile", write, fsync, Unbounded);
    bounds.ratio("steady: building p99 ms, to its idle median", building, idle, AtMost(5.0));
    Ok(())
}

pub async fn kafka(
    fleet: &Workload,
    topic: &Topic,
    base: &Profile,
    bounds: &mut Bounds,
) -> Result<()> {
    let sonde = Sonde::start(&[]);
    let (rate, usual) =
        (topic.consume(&sonde).await?.per_cpu_second(), base.ingest.per_cpu_second());
    check_count(&sonde, COLLECTION, fleet)?;
    bounds.ratio("kafka: readings per CPU second, to a file's", rate, usual, AtLeast(0.7));
    Ok(())
}

/// The peak over an import, a compaction, and the five queries before and after it.
pub fn memory(fleet: &Workload, bounds: &mut Bounds) -> Result<()> {
    let (sonde, _) = import(fleet, &["--memory", &format!("{BUDGET_MIB}MiB")])?;
    let fresh = Answers::of(&sonde);
    sonde.ok(&["compact"]);
    Answers::of(&sonde).check(&fresh)?;
    bounds.ratio("memory: peak MiB, to --memory", peak_mib(&sonde)?, BUDGET_MIB, AtMost(1.25));
    drop(sonde);
    let (sharded, _) = import(fleet, &["--memory", &format!("{BUDGET_MIB}MiB"), "--shards", "16"])?;
    bounds.ratio(
        "memory: the import's on 16 shards",
        peak_mib(&sharded)?,
        BUDGET_MIB,
        AtMost(1.25),
    );
    Ok(())
}
