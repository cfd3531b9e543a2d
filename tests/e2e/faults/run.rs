//! One run: three nodes and a router under load, from the first write to the finished history.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use sonde::client::Client;
use sonde::v1::ReadFrom;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use super::clients::Clients;
use super::edits::{self, DOCUMENTS};
use super::feed::{self, Feed};
use super::history::{Contents, Door, History, Key, Outcome};
use super::journal::Journal;
use super::mover;
use super::readings::{self, DEVICES, LANES};
use crate::cluster::{Cluster, groups};
use crate::kafka::Kafka;
use crate::process::{json_lines, success, until};
use crate::workload::READINGS;

pub const DATA_NODES: usize = 3;
pub const SHARDS: usize = 4;

pub struct Run {
    pub cluster: Cluster,
    pub rng: StdRng,
    /// Holding it keeps the mover from giving orders.
    pub movers_turn: Arc<Mutex<()>>,
    /// What a data node is restarted with.
    fail_points: &'static str,
    clients: Clients,
    tasks: JoinSet<()>,
    feed: Option<thread::JoinHandle<()>>,
    mover: Option<thread::JoinHandle<()>>,
    runtime: Runtime,
}

impl Run {
    pub fn start(seed: u64, kafka: Option<&Kafka>, fail_points: &'static str) -> Self {
        let flags = ["--shards", &SHARDS.to_string(), "--memory", "128MiB"];
        let mut cluster = Cluster::partitionable(DATA_NODES, &flags);
        let router = cluster.add_router();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let connect = |node| runtime.block_on(Client::connect(&cluster[node].address)).unwrap();
        let (nodes, journal) = ((0..=router).map(connect).collect(), Arc::new(Journal::new()));
        let (clients, rng) = (Clients { nodes, journal }, StdRng::seed_from_u64(seed));
        let tasks = JoinSet::new();
        let mut run = Self {
            cluster,
            rng,
            fail_points,
            clients,
            tasks,
            feed: None,
            mover: None,
            movers_turn: Arc::default(),
            runtime,
        };
        run.cut_collection();
        if !fail_points.is_empty() {
            (0..DATA_NODES).for_each(|node| run.restart(node));
        }
        run.start_clients(kafka);
        run.await_recovery();
        run
    }

    /// The first write spreads the devices over the shards.
    fn cut_collection(&mut self) {
        self.cluster[0].ok(&["collection", "create", READINGS, "--on-conflict", "merge"]);
        let devices = (0..DEVICES).filter(|device| device % LANES != feed::LANE);
        let keys: Vec<_> = devices.map(|device| Key { device, slot: 0 }).collect();
        let write = self.clients.write(0, &keys, 0, Duration::from_secs(120));
        assert_eq!(self.runtime.block_on(write), Outcome::Acknowledged);
    }

    fn start_clients(&mut self, kafka: Option<&Kafka>) {
        let (runtime, mut rng) =
            (self.runtime.handle(), || StdRng::seed_from_u64(self.rng.random()));
        if let Some(kafka) = kafka {
            let feed = Feed::start(kafka, &self.cluster[0]);
            let (journal, rng) = (self.clients.journal.clone(), rng());
            self.feed = Some(thread::spawn(move || feed.run(&journal, rng)));
        }
        for lane in 0..feed::LANE {
            self.tasks.spawn_on(self.clients.clone().keep_writing(lane, rng()), runtime);
        }
        for node in 0..self.clients.nodes.len() {
            self.tasks.spawn_on(self.clients.clone().keep_reading(node, rng()), runtime);
        }
    }

    pub fn start_editing(&mut self) {
        success(self.cluster[0].import(DOCUMENTS, edits::LIST, &["--plain"]));
        for kind in edits::KINDS {
            let rng = StdRng::seed_from_u64(self.rng.random());
            let editor = edits::keep_editing(self.clients.clone(), kind, rng);
            self.tasks.spawn_on(editor, self.runtime.handle());
        }
    }

    pub fn start_moving_chunks(&mut self) {
        let (router, journal) =
            (self.cluster[DATA_NODES].address.clone(), self.clients.journal.clone());
        let (turn, rng) = (self.movers_turn.clone(), StdRng::seed_from_u64(self.rng.random()));
        self.mover = Some(thread::spawn(move || mover::keep_moving(&router, &journal, &turn, rng)));
    }

    pub fn note(&self, what: String) {
        let now = self.clients.journal.now();
        println!("{now:6.1?} {what}");
        self.clients.journal.history().faults.push((now, what));
    }

    pub fn restart(&mut self, node: usize) {
        self.cluster.restart_with(node, self.fail_points);
    }

    /// Waits until a write to a whole lane, and so to every shard, begins and is acknowledged.
    #[track_caller]
    pub fn await_writes(&self) {
        let lane = readings::devices(0).len();
        self.await_event("writes to go on", |history, since| {
            let calls = history.writes.iter().rev().filter(|it| it.door != Door::Kafka);
            calls.take_while(|it| it.ended > since).any(|it| {
                it.began > since && it.outcome == Outcome::Acknowledged && it.keys.len() > lane
            })
        });
    }

    /// Waits until the cluster is whole, and writes, every node's reads and Kafka all go on.
    #[track_caller]
    pub fn await_recovery(&mut self) {
        for node in 0..self.clients.nodes.len() {
            assert!(self.cluster[node].is_running(), "node {node} has ended by itself");
        }
        self.cluster.settle();
        self.await_event("reads through every node", |history, since| {
            let recent = history.reads.iter().rev().take_while(|it| it.ended > since);
            (0..self.clients.nodes.len()).all(|node| recent.clone().any(|it| it.node == node))
        });
        if self.feed.is_some() {
            self.await_event("Kafka offsets to be committed", |history, since| {
                let mut fed = history.writes.iter().rev().filter(|it| it.door == Door::Kafka);
                fed.any(|it| it.outcome == Outcome::Acknowledged && it.ended > since)
            });
        }
        self.await_writes();
    }

    #[track_caller]
    fn await_event(&self, what: &str, has_happened: impl Fn(&History, Duration) -> bool) {
        let (journal, since) = (&self.clients.journal, self.clients.journal.now());
        until(what, || has_happened(&journal.history(), since).then_some(()));
    }

    /// Stops the load, and adds what the replicas hold, before and after a compaction. The cluster
    /// stays, so that a failing test prints its logs.
    pub fn finish(&mut self) -> History {
        self.clients.journal.close();
        self.runtime.block_on(std::mem::take(&mut self.tasks).join_all());
        self.feed.take().into_iter().chain(self.mover.take()).for_each(|it| it.join().unwrap());
        self.cluster[0].ok(&["balancer", "off"]);
        let mut contents = until("the cluster to come to rest", || self.all_contents(""));
        self.cluster[0].ok(&["compact"]);
        contents.extend(until("the cluster to come to rest", || self.all_contents(", compacted")));
        let mut history = std::mem::take(&mut *self.clients.journal.history());
        if !history.edits.is_empty() {
            history.numbers_left = until("the edited documents", || self.numbers_left());
        }
        History { contents, ..history }
    }

    fn numbers_left(&self) -> Option<Vec<u32>> {
        let output = self.cluster[0].run(&["query", DOCUMENTS, "[]", "--format", "json"]);
        let documents = output.status.success().then(|| json_lines(&success(output)))?;
        let numbers = documents.iter().flat_map(|document| match &document["_id"] {
            Value::String(_) => document["numbers"].as_array().unwrap().as_slice(),
            id => std::slice::from_ref(id),
        });
        Some(numbers.map(|number| number.as_u64().unwrap() as u32).collect())
    }

    /// A node reads its own replica of each shard that it does not lead, so these cover every
    /// replica, unless a primary moves or a write in doubt lands meanwhile.
    fn all_contents(&mut self, state: &str) -> Option<Vec<Contents>> {
        let terms =
            |status: &Value| groups(status).map(|it| it["term"].clone()).collect::<Vec<_>>();
        let primaries = format!("the primaries{state}");
        let mut all = vec![self.contents(0, ReadFrom::Primary, primaries.clone())?];
        let before = terms(&self.cluster.converge());
        for node in 0..DATA_NODES {
            all.push(self.contents(node, ReadFrom::Secondary, format!("node {node}{state}"))?);
        }
        let is_still = all[0] == self.contents(0, ReadFrom::Primary, primaries)?;
        (is_still && before == terms(&self.cluster.converge())).then_some(all)
    }

    fn contents(&self, node: usize, from: ReadFrom, whose: String) -> Option<Contents> {
        let query = |pipeline: Value| {
            self.runtime.block_on(self.clients.query(node, &pipeline.to_string(), from)).ok()
        };
        let mut rows: Vec<_> = query(json!([]))?.iter().map(readings::parse).collect();
        rows.sort_unstable();
        let group = json!({"_id": "$deviceId", "n": {"$sum": 1}, "sum": {"$sum": "$version"}});
        let totals = query(json!([{"$group": group}, {"$sort": {"_id": 1}}]))?;
        let totals =
            totals.iter().map(|row| ["_id", "n", "sum"].map(|it| readings::integer(row, it)));
        let totals = totals.map(|[device, count, sum]| (device as u32, count, sum)).collect();
        let tally = crate::workload::shard_readings(&self.cluster[node]).iter().sum();
        Some(Contents { whose, rows, totals, tally })
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.clients.journal.close();
    }
}
