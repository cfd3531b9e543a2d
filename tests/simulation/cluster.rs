//! Starts, steps and crashes real nodes.
//!
//! Each node has a tokio runtime of its own, whose clock is paused. A step delivers the packets that
//! are due, and lets each runtime in turn run for the same few simulated milliseconds. A crashed
//! node's runtime is never run or dropped again, and its next start opens a copy of its folder.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sonde_cluster::{Error, Node, NodeOptions};
use sonde_query::{Alerts, Jobs, Queries};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::alerts::Webhook;
use crate::checker::Promise;
use crate::clients::{self, Server};
use crate::network::{self, Interface, NETWORK};
use crate::world::{self, Machine, trace};
use crate::{disk, upgrades};

const STEP_MILLIS: u64 = 5;
/// How long a cluster with no faults may take over anything.
const TIMEOUT_MILLIS: u64 = 60_000;
const MEMORY_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub data_nodes: usize,
    /// Whether one more machine is only a router.
    pub has_router: bool,
    pub shards: u32,
}

struct Process {
    runtime: Runtime,
    /// Set once the node has opened.
    server: Arc<OnceLock<Server>>,
}

pub struct Cluster {
    topology: Topology,
    processes: Vec<Option<Process>>,
    crashes: Vec<u32>,
    /// How each machine starts from now on.
    pub is_full: Vec<bool>,
    pub is_upgraded: Vec<bool>,
    /// The one whose files may be damaged. It is not the founder, which at first has the only replicas.
    pub bad_disk: Machine,
}

impl Cluster {
    pub fn new(topology: Topology) -> Self {
        let machines = topology.data_nodes + usize::from(topology.has_router);
        let processes = (0..machines).map(|_| None).collect();
        // The catalog does not list routers, so they are upgraded first.
        let is_upgraded =
            |machine| machine >= topology.data_nodes || machine > 0 && rand::random_bool(0.8);
        Self {
            topology,
            processes,
            crashes: vec![0; machines],
            is_full: vec![false; machines],
            is_upgraded: (0..machines).map(is_upgraded).collect(),
            bad_disk: rand::random_range(1..topology.data_nodes),
        }
    }

    pub fn machines(&self) -> Vec<Machine> {
        (0..self.processes.len()).collect()
    }

    /// It is relative, so that no message in the trace depends on the temporary folder's name.
    fn folder(&self, machine: Machine) -> PathBuf {
        format!("./m{machine}/after-{}-crashes", self.crashes[machine]).into()
    }

    /// Starts every node that is not running.
    pub fn start_all(&mut self) {
        for machine in self.machines() {
            if self.processes[machine].is_none() {
                self.start(machine);
            }
        }
    }

    fn start(&mut self, machine: Machine) {
        trace!("start m{machine}");
        let is_founder = machine == 0 && self.crashes[0] == 0;
        let seeds = if is_founder { 0 } else { self.topology.data_nodes };
        let options = NodeOptions {
            address: network::address(machine),
            join: (0..seeds).map(network::address).collect(),
            is_router_only: machine >= self.topology.data_nodes,
            replicas: 3,
            disk_reserve: Some(if self.is_full[machine] { u64::MAX } else { 0 }),
            versions: 3..=3 + u32::from(self.is_upgraded[machine]),
            ..NodeOptions::alone(self.folder(machine), self.topology.shards, MEMORY_BYTES)
        };
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        let process = Process { runtime: runtime.unwrap(), server: Arc::default() };
        process.runtime.spawn(serve(machine, options, process.server.clone()));
        self.processes[machine] = Some(process);
    }

    /// Loses the node's memory, and all but the `kept` share of what it has not synced.
    pub fn crash(&mut self, machine: Machine, kept: f64) {
        let Some(process) = self.processes[machine].take() else { return };
        std::mem::forget(process);
        NETWORK.lock().disconnect(machine);
        let old = self.folder(machine);
        self.crashes[machine] += 1;
        disk::copy_after_crash(&old, &self.folder(machine), kept, rand::random_bool(0.3));
    }

    /// Kills a node, and starts it again at once.
    pub fn restart(&mut self, machine: Machine) {
        self.crash(machine, 1.0);
        self.start(machine);
    }

    /// The folders of a machine's replicas of the first groups. A later one may have no other yet.
    pub fn replica_folders(&self, machine: Machine) -> Vec<PathBuf> {
        let shards = (0..self.topology.shards).map(|shard| format!("shard-{shard}"));
        shards.chain(["catalog".into()]).map(|name| self.folder(machine).join(name)).collect()
    }

    fn step(&mut self) {
        NETWORK.lock().deliver();
        for (machine, process) in self.processes.iter().enumerate() {
            let Some(process) = process else { continue };
            let step = async { tokio::time::sleep(Duration::from_millis(STEP_MILLIS)).await };
            world::run_as(machine, || process.runtime.block_on(step));
        }
        world::advance(STEP_MILLIS);
    }

    pub fn run_for(&mut self, millis: u64) {
        for _ in 0..millis / STEP_MILLIS {
            self.step();
        }
    }

    fn run_until<T>(&mut self, goal: &str, mut reached: impl FnMut(&Self) -> Option<T>) -> T {
        let deadline = world::now() + TIMEOUT_MILLIS;
        loop {
            match reached(self) {
                Some(outcome) => return outcome,
                None if world::now() < deadline => self.step(),
                None => Promise::Recovers.fail(format!("timed out waiting until {goal}")),
            }
        }
    }

    /// Waits for a running node to open.
    pub fn server(&mut self, machine: Machine) -> Server {
        self.run_until(&format!("m{machine} opens"), |cluster| {
            cluster.processes[machine].as_ref()?.server.get().cloned()
        })
    }

    /// Runs the cluster until a task on one of its nodes has ended.
    pub fn run_on<F>(&mut self, machine: Machine, goal: &str, task: impl FnOnce(Server) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let task = task(self.server(machine));
        let (done, mut is_done) = oneshot::channel();
        let runtime = &self.processes[machine].as_ref().unwrap().runtime;
        runtime.spawn(async move {
            task.await;
            done.send(()).ok();
        });
        self.run_until(goal, |_| is_done.try_recv().ok());
        trace!("{goal}");
    }
}

/// What `sonde serve` does, with the clients in place of its protocols.
async fn serve(machine: Machine, options: NodeOptions, opened: Arc<OnceLock<Server>>) {
    let node = loop {
        match Node::open_with(options.clone(), Arc::new(Interface(machine))).await {
            Ok(node) => break node,
            Err(Error::Unavailable(why)) if options.is_router_only => trace!("{why}"),
            Err(why) => Promise::Recovers.fail(format!("the node cannot start: {why}")),
        }
    };
    upgrades::serve(&node.router(), *options.versions.end());
    let queries = Queries::new(node.router());
    let alerts = Alerts::start(queries.clone(), Arc::new(Webhook));
    let server =
        Server { router: node.router(), alerts, jobs: Jobs::start(queries.clone()), queries };
    NETWORK.lock().listen(machine, node.endpoint());
    trace!("opened");
    clients::spawn(opened.get_or_init(|| server));
    let end = node.end().await;
    Promise::Recovers.fail(format!("the node has stopped: {end:?}"));
}
