//! The metrics of the whole cluster. Every node gives them, so that they outlast any one.

use std::time::Duration;

use sonde_backup::Schedule;
use sonde_cluster::clock::Instant;
use sonde_cluster::{Balancing, ClusterStatus, DataStats, GroupStatus, NodeStatus, Role, admin};
use sonde_ingest::{SourceState, SourceStatus};
use sonde_query::{AlertStatus, Job, JobStatus};
use tokio::time::timeout;

use super::page::{Labels, Page, label};
use crate::operations::{Context, alerts};

/// Long enough to find out that a node or a broker is silent. By default Prometheus waits 10 s.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// The limit for the parts that may be waiting for an election.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn collect(cx: &Context) -> Page {
    let router = &cx.router;
    let cluster = async {
        let roles = timeout(PEER_TIMEOUT, admin::roles(router)).await.ok()?;
        let router = router.until(Some(Instant::now() + ELECTION_TIMEOUT));
        Some(admin::with_rough_counts(&router, roles).await)
    };
    let jobs = async {
        if router.catalog().records::<Job>().next().is_none() {
            return Some(Vec::new());
        }
        timeout(ELECTION_TIMEOUT, cx.jobs.status()).await.ok()?.ok()
    };
    let sources = async { timeout(PEER_TIMEOUT, cx.sources.status()).await.ok() };
    let (cluster, jobs, sources, alerts) =
        tokio::join!(cluster, jobs, sources, alerts::prompt_status(cx));

    let mut page = Page::default();
    let parts = [
        ("shards", cluster.is_some()),
        ("jobs", jobs.is_some()),
        ("sources", sources.is_some()),
        ("alerts", alerts.is_some()),
    ];
    let parts = parts.map(|(part, has_answered)| (label("part", part), has_answered));
    page.family("sonde_scrape_answered", "Whether this part answered in time.", parts);
    if let Some(cluster) = &cluster {
        nodes(&mut page, &cluster.nodes);
        replicas(&mut page, cluster);
        sizes(&mut page, cluster);
    }
    describe_sources(&mut page, &sources.unwrap_or_default());
    describe_jobs(&mut page, &jobs.unwrap_or_default());
    describe_alerts(&mut page, &alerts.unwrap_or_default());
    backups(&mut page, Schedule::of(&router.catalog()));
    balancer(&mut page, &router.catalog().balancing);
    page
}

fn backups(page: &mut Page, schedule: Option<&Schedule>) {
    let Some(schedule) = schedule else { return };
    page.single(
        "sonde_backup_failing",
        "Whether the last scheduled backup failed.",
        schedule.progress.failure.is_some(),
    );
    if let Some(millis) = schedule.age_millis() {
        page.single(
            "sonde_backup_age_seconds",
            "How old the last good scheduled backup is.",
            millis as u64 / 1000,
        );
    }
}

fn nodes(page: &mut Page, nodes: &[NodeStatus]) {
    // A node that replaces another may have its address, so that alone names no series.
    let name = |it: &NodeStatus| label("node", it.record.id).and("address", &it.record.address);
    let up = nodes.iter().map(|node| (name(node), node.is_up));
    page.family("sonde_node_up", "Whether a data node answers.", up);
    let info = |node: &NodeStatus| {
        let zone = node.record.zone.as_deref().unwrap_or_default();
        Some((name(node).and("zone", zone).and("version", node.version.as_ref()?), true))
    };
    page.family("sonde_node_info", "A node's zone and version.", nodes.iter().filter_map(info));
}

fn replicas(page: &mut Page, cluster: &ClusterStatus) {
    let wanted = u64::from(cluster.catalog.replicas);
    page.single("sonde_replicas_wanted", "The members that a shard should have.", wanted);
    let shards = cluster.shards.iter().map(|shard| (label("shard", shard.id), &shard.group));
    let groups: Vec<_> =
        shards.chain([(label("shard", "catalog"), &cluster.catalog_group)]).collect();
    let mut gauge = |name, help, pick: fn(&GroupStatus) -> u64| {
        page.family(name, help, groups.iter().map(|(shard, it)| (shard.clone(), pick(it))));
    };
    gauge("sonde_shard_has_primary", "Whether it has one.", |it| it.primary().is_some().into());
    gauge("sonde_shard_working_replicas", "Its primary and secondaries.", |it| {
        it.members.iter().filter(|member| member.role <= Role::Secondary).count() as u64
    });
    gauge("sonde_shard_term", "It rises with each election.", |it| it.term);

    let members = groups.iter().flat_map(|(shard, group)| {
        group.members.iter().map(|it| (shard.and("node", it.node).and("address", &it.address), it))
    });
    let roles = members.clone().map(|(name, it)| (name.and("role", it.role.name()), true));
    page.family("sonde_replica_role", "A replica's role just now.", roles);
    let lags = members.filter_map(|(name, it)| Some((name, it.lag?)));
    page.family("sonde_replica_lag_entries", "Committed entries not yet applied.", lags);
}

fn sizes(page: &mut Page, ClusterStatus { shards, catalog, .. }: &ClusterStatus) {
    let chunks = shards.iter().map(|it| (label("shard", it.id), it.chunks));
    page.family("sonde_shard_chunks", "The chunks that it holds.", chunks);
    let writes = shards.iter().map(|it| (label("shard", it.id), it.writes));
    page.family("sonde_shard_write_rate", "Readings a second, over ten seconds.", writes);
    let draining = shards.iter().map(|it| (label("shard", it.id), it.is_draining));
    page.family("sonde_shard_draining", "Whether it is being emptied.", draining);

    let mut held: Vec<(Labels, DataStats)> = Vec::new();
    for shard in shards {
        held.extend(shard.collections.iter().filter_map(|&(id, tally)| {
            let name = &catalog.collection_with(id).ok()?.name;
            Some((label("shard", shard.id).and("collection", name), tally))
        }));
    }
    let mut gauge = |name, help, pick: fn(&DataStats) -> u64| {
        page.family(name, help, held.iter().map(|(place, it)| (place.clone(), pick(it))));
    };
    gauge("sonde_stored_bytes", "The size of one replica's part.", |it| it.bytes);
    gauge("sonde_stored_readings", "Readings; a resend counts until compacted.", |it| it.readings);
    gauge("sonde_stored_documents", "Documents of a plain collection.", |it| it.documents);
}

fn describe_sources(page: &mut Page, sources: &[SourceStatus]) {
    use SourceState::{Paused, Running, Starting, Waiting};
    let name = |it: &SourceStatus| label("source", &it.name).and("collection", &it.collection);
    let states = sources.iter().flat_map(|it| {
        let states = [Starting, Running, Waiting, Paused];
        states.map(|state| (name(it).and("state", state.name()), it.state == state))
    });
    page.family("sonde_source_state", "1 for the state that it is in.", states);
    let lags = sources.iter().filter_map(|it| Some((name(it), it.lag?)));
    page.family("sonde_source_lag_messages", "Messages that are not yet durable.", lags);
    let lags = sources.iter().flat_map(|source| {
        source.partitions.iter().filter_map(move |it| {
            Some((name(source).and("topic", &it.topic).and("partition", it.partition), it.lag?))
        })
    });
    page.family("sonde_source_partition_lag_messages", "The same for a partition.", lags);
    let mut count = |metric, help, pick: fn(&SourceStatus) -> u64| {
        page.family(metric, help, sources.iter().map(|it| (name(it), pick(it))));
    };
    count("sonde_source_stored_total", "Readings stored.", |it| it.counters.stored);
    count("sonde_source_rejected_total", "Dead letters.", |it| it.counters.rejected);
    count("sonde_source_skipped_total", "Empty messages, such as tombstones.", |it| {
        it.counters.skipped
    });
    count("sonde_source_missed_total", "Messages that aged out unread.", |it| it.counters.missed);
    count("sonde_source_corrupt_total", "Messages in skipped batches.", |it| it.counters.corrupt);
}

fn describe_jobs(page: &mut Page, jobs: &[JobStatus]) {
    // Prometheus keeps the label `job` for itself.
    let mut metric = |name, help, pick: fn(&JobStatus) -> u64| {
        page.family(name, help, jobs.iter().map(|it| (label("name", &it.name), pick(it))));
    };
    metric("sonde_job_pending_windows", "Windows that are behind.", |it| it.pending_windows);
    metric("sonde_job_stale_seconds", "Time since it was current.", |it| it.stale.as_secs());
    metric("sonde_job_failing", "Whether its last run failed.", |it| {
        it.last_error.is_some().into()
    });
    metric("sonde_job_windows_total", "Windows run.", |it| it.windows_run);
}

fn describe_alerts(page: &mut Page, alerts: &[AlertStatus]) {
    let mut metric = |name, help, pick: fn(&AlertStatus) -> u64| {
        page.family(name, help, alerts.iter().map(|it| (label("name", &it.alert.name), pick(it))));
    };
    metric("sonde_alert_firing", "Episodes that are open.", |it| it.firing);
    metric("sonde_alert_failing", "Whether it is not being evaluated.", |it| {
        it.last_error.is_some().into()
    });
    metric("sonde_alert_webhook_failing", "Whether its events wait for the webhook.", |it| {
        it.webhook_error.is_some().into()
    });
}

fn balancer(page: &mut Page, balancing: &Balancing) {
    let Balancing { is_off, migrations, moves, bytes_moved, history, .. } = balancing;
    page.single("sonde_balancer_on", "Whether the balancer is on.", !is_off);
    page.single("sonde_balancer_moves_running", "Chunks being moved.", migrations.len());
    page.single("sonde_balancer_moves_total", "Chunks moved.", *moves);
    page.single("sonde_balancer_moved_bytes_total", "Bytes of the chunks moved.", *bytes_moved);
    let failed = history.iter().filter(|ended| ended.failure.is_some()).count();
    page.single("sonde_balancer_recent_failures", "Of the last 20 moves, those undone.", failed);
}
