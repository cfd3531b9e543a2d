//! One seed: found a cluster, load it while faults come and go, repair it, and check how it ends.
//!
//! The seed chooses the shard key, the conflict rule, the number of shards and whether there is a
//! router. Two seeds in three have alerts. In half of the seeds the readings cover a week, so that
//! corrections and moves meet wide segments, and the oldest days may expire.
//!
//! After the repair, groups must be whole, moves must end, and secondaries must equal their
//! primaries. The job's rows and the alerts' episodes must equal the data, and the webhook must
//! have each episode's last state. At no time may a node stop, get a message that it cannot read,
//! or stop a replica that was not damaged.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Document, bson};
use rand::{random_bool, random_range};
use sonde_cluster::{Change, ReadFrom, Role, admin};
use sonde_model::{OnConflict, ReadingsSpec, ShardKey};
use sonde_query::{JobSettings, Request};

use crate::checker::{HISTORY, Promise};
use crate::clients::{self, HAS_HISTORY, HOUR_MILLIS, IS_LOADED, Server};
use crate::cluster::{Cluster, Topology};
use crate::world::{self, pick, trace};
use crate::{alerts, faults, threads};

const LOAD_MILLIS: u64 = 11_000;
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub fn run(seed: u64, bug: Option<&str>) -> ! {
    world::begin(seed);
    sonde_cluster::clock::simulate(&threads::Machines);
    for fail_point in ["no-background-compaction"].into_iter().chain(bug) {
        fail::cfg(fail_point, "return").unwrap();
    }
    let topology = Topology {
        data_nodes: pick(&[3, 3, 4]),
        has_router: random_bool(0.3),
        shards: pick(&[2, 2, 3]),
    };
    HAS_HISTORY.store(random_bool(0.5), Relaxed);
    trace!("seed {seed}: {topology:?}, with a history: {HAS_HISTORY:?}");
    let mut cluster = Cluster::new(topology);
    cluster.start_all();
    for machine in cluster.machines() {
        cluster.server(machine);
    }
    cluster.run_on(0, "the collection and its job exist", create);

    let has_alerts = seed % 3 != 2;
    if has_alerts {
        cluster.run_on(0, "the alerts exist", async |server| alerts::create(&server).await);
    }
    IS_LOADED.store(true, Relaxed);
    let end = world::now() + LOAD_MILLIS;
    // The first faults may meet groups that are still gaining their members.
    cluster.run_for(random_range(500..2000));
    while world::now() < end {
        for _ in 0..pick(&[1, 1, 2, 3]) {
            faults::inject(&mut cluster);
            cluster.run_for(random_range(0..pick(&[300, 2000, 5000])));
        }
        faults::repair(&mut cluster);
        cluster.run_for(random_range(0..2000));
    }
    IS_LOADED.store(false, Relaxed);

    cluster.run_on(0, "the cluster is healthy", |server| eventually(server, is_healthy));
    for machine in cluster.machines() {
        let owners = |server| eventually(server, |server| clients::check_owners(server, 1.0));
        cluster.run_on(machine, "each chunk has one owner", owners);
        cluster.run_on(machine, "the replicas agree", |server| eventually(server, replicas_agree));
    }
    cluster.run_on(0, "the job has caught up", |server| eventually(server, job_is_current));
    if has_alerts {
        cluster.run_on(0, "the alerts have caught up", |server| {
            eventually(server, alerts::are_current)
        });
    }
    world::end(true, &format!("passed, with {} readings", HISTORY.lock().readings.len()))
}

fn totals_by_device() -> bson::Bson {
    bson!({ "$group": { "_id": "$deviceId", "count": { "$sum": 1 }, "sum": { "$sum": "$value" } } })
}

async fn create(Server { router, jobs, .. }: Server) {
    let shard_key = pick(&[
        ShardKey::DeviceAndTime,
        ShardKey::Device,
        ShardKey::HashedDevice,
        ShardKey::Time,
        ShardKey::HashedTime,
    ]);
    let on_conflict = pick(&[OnConflict::Keep, OnConflict::Merge]);
    let is_on = random_bool(0.5);
    trace!("sharded by {shard_key:?}, {on_conflict:?} on conflict, balancer on: {is_on}");
    let spec = ReadingsSpec { shard_key, on_conflict, ..ReadingsSpec::default() };
    let settings = JobSettings {
        refresh: Duration::from_secs(2),
        pipeline: Some(vec![totals_by_device()]),
        ..JobSettings::default()
    };
    router.change(Change::SetBalancer { is_on }).await.unwrap();
    admin::create_collection(&router, &clients::readings(), Some(spec)).await.unwrap();
    jobs.create("hourly", &clients::readings(), &clients::job_output(), settings).await.unwrap();
}

/// Tries a check until it passes. Operations that the faults held up may still be ending.
async fn eventually<F: Future<Output = Result<()>>>(server: Server, check: fn(Server) -> F) {
    while let Err(why) = check(server.clone()).await {
        trace!("not yet: {why}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn is_healthy(Server { router, .. }: Server) -> Result<()> {
    let status = admin::status(&router).await;
    let groups = status.shards.iter().map(|shard| &shard.group).chain([&status.catalog_group]);
    for group in groups {
        if let Some(fault) = group.members.iter().find_map(|member| member.fault.as_ref()) {
            ensure!(!faults::HAS_DAMAGE.load(Relaxed), "a replica is not mended yet");
            Promise::Recovers.fail(format!("a replica has stopped: {fault}"));
        }
        ensure!(group.members.iter().all(|it| it.damage.is_empty()), "a replica is damaged");
        let is_whole = group.members.len() == 3
            && group.members.iter().all(|member| member.is_voter && member.role <= Role::Secondary);
        ensure!(is_whole && group.primary().is_some(), "a group is incomplete: {group:?}");
    }
    let common = status.catalog.nodes.iter().map(|node| node.version).min();
    ensure!(common == Some(status.catalog.cluster_version), "the cluster version is behind");
    ensure!(status.catalog.balancing.migrations.is_empty(), "a chunk is moving");
    ensure!(status.shards.iter().all(|shard| !shard.is_draining), "a shard is draining");
    Ok(())
}

/// A read from secondaries prefers the node's own replicas.
async fn replicas_agree(server: Server) -> Result<()> {
    let primaries = clients::read(&server, None, ReadFrom::Primary).await?;
    let secondaries = clients::read(&server, None, ReadFrom::Secondary).await?;
    ensure!(primaries == secondaries, "the secondaries differ from the primaries");
    Ok(())
}

/// The job must get there by itself: nothing asks it to run.
async fn job_is_current(server: Server) -> Result<()> {
    let mut expected = BTreeMap::<_, (i64, i64)>::new();
    for (id, value) in clients::read(&server, None, ReadFrom::Primary).await? {
        let reading = &HISTORY.lock().readings[id];
        let window = reading.millis - reading.millis % HOUR_MILLIS;
        let (count, sum) = expected.entry((window, reading.device)).or_default();
        *count += 1;
        *sum += value;
    }
    let parse = |row: &Document| -> Result<_> {
        let id = row.get_document("_id")?;
        let key = (id.get_datetime("window")?.timestamp_millis(), id.get_i32("key")?);
        Ok((key, (i64::from(row.get_i32("count")?), row.get_i64("sum")?)))
    };
    let rows = clients::aggregate(&server, Request::new(clients::job_output(), Vec::new())).await?;
    let mut actual = rows.iter().map(parse).collect::<Result<BTreeMap<_, _>>>()?;
    actual.retain(|&(window, _), _| window >= HISTORY.lock().expires_before);
    ensure!(actual == expected, "the job's rows are {actual:?}, and should be {expected:?}");
    Ok(())
}
