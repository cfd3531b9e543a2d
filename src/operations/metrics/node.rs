//! The metrics that differ from node to node: its traffic, its memory and its disk.

use std::fs;
use std::path::{Path, PathBuf};

use sonde_cluster::memory::{MemoryBudget, Pool, Queue};
use sonde_cluster::{Protocol, Router, Traffic, admin};

use super::page::{Labels, Page, label};

pub fn describe(page: &mut Page, router: &Router) {
    let build = label("version", env!("CARGO_PKG_VERSION"));
    let build = build.and("cluster_id", &router.catalog().cluster_id);
    page.family("sonde_build_info", "This node's version and cluster.", [(build, true)]);
    page.single("sonde_ready", "Whether /readyz succeeds.", admin::obstacles(router).is_empty());

    let host = router.host();
    let traffic = |it: Protocol| (label("door", it.name()), host.traffic.of(it).clone());
    writes(page, &mut Protocol::ALL.map(traffic));
    let doors = [Protocol::Grpc, Protocol::Http, Protocol::Mongo, Protocol::Postgres];
    queries(page, &mut doors.map(traffic));

    let is_full = router.node_id().is_some_and(|own| host.full_nodes().contains(&own));
    page.single("sonde_disk_full", "Whether it refuses writes for lack of room.", is_full);
    let unflushed = host.unflushed();
    page.single("sonde_memory_budget_bytes", "The value of --memory.", host.memory.total());
    page.single("sonde_head_bytes", "Memory that holds unflushed writes.", unflushed.head_bytes);
    page.single("sonde_unflushed_log_bytes", "Log that a restart replays.", unflushed.log_bytes);
}

pub fn describe_queues(page: &mut Page, memory: &MemoryBudget, of_queries: [&Queue; 2]) {
    let pools = [
        &memory.requests,
        &memory.decoding,
        &memory.small_writes,
        &memory.queries,
        &memory.query_parts,
    ];
    let queues = || pools.into_iter().map(Pool::queue).chain(of_queries);
    let waiting = queues().map(|queue| (label("work", queue.work()), queue.waiting()));
    page.family("sonde_admission_waiting", "Requests that wait for memory.", waiting);
    let refused = queues().map(|queue| (label("work", queue.work()), queue.refused()));
    page.family("sonde_admission_refused_total", "Requests refused as too many.", refused);
}

fn writes(page: &mut Page, traffic: &mut [(Labels, Traffic)]) {
    let mut count = |name, help, pick: fn(&Traffic) -> u64| {
        page.family(name, help, traffic.iter().map(|(labels, it)| (labels.clone(), pick(it))));
    };
    count("sonde_written_readings_total", "Readings and documents stored.", |it| it.stored);
    count("sonde_rejected_readings_total", "Rows refused, or made dead letters.", |it| it.rejected);
    count("sonde_written_bytes_total", "Bytes of acknowledged writes, as sent.", |it| it.bytes);
    count("sonde_write_errors_total", "Writes that failed whole.", |it| it.writes.errors);
    count("sonde_writes_running", "Writes under way.", |it| it.writes.running);
    let latencies = traffic.iter_mut().map(|(labels, it)| (labels.clone(), &mut it.writes.latency));
    page.summary("sonde_write_duration_seconds", "Time until a write is durable.", latencies);
}

fn queries(page: &mut Page, traffic: &mut [(Labels, Traffic)]) {
    let mut count = |name, help, pick: fn(&Traffic) -> u64| {
        page.family(name, help, traffic.iter().map(|(labels, it)| (labels.clone(), pick(it))));
    };
    count("sonde_query_errors_total", "Queries that failed.", |it| it.queries.errors);
    count("sonde_slow_queries_total", "Queries that reached --slow-query.", |it| it.slow_queries);
    count("sonde_queries_running", "Queries under way, and cursors.", |it| it.queries.running);
    let latencies =
        traffic.iter_mut().map(|(labels, it)| (labels.clone(), &mut it.queries.latency));
    page.summary("sonde_query_duration_seconds", "Time that a query's caller waited.", latencies);
}

pub async fn collect_disk(folder: PathBuf) -> Page {
    let measure = move || {
        let mut page = Page::default();
        page.single("sonde_data_bytes", "The files in the data folder.", bytes_in(&folder));
        if let Ok(disk) = rustix::fs::statvfs(&folder) {
            let (size, free) = (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
            page.single("sonde_disk_size_bytes", "The size of the data's file system.", size);
            page.single("sonde_disk_available_bytes", "The room left on it.", free);
        }
        page
    };
    tokio::task::spawn_blocking(measure).await.unwrap_or_default()
}

/// Files come and go meanwhile, so one that cannot be read counts for nothing.
fn bytes_in(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let bytes = entries.map(|entry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_in(&entry.path()),
        found => found.map_or(0, |file| file.len()),
    });
    bytes.sum()
}
