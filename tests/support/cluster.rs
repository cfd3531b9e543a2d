//! A cluster of real `sonde` processes on loopback, and the faults that can befall it.
//!
//! Nodes and routers are numbered from 0 in the order they were added, and `cluster[n]` is the
//! [`Sonde`] that takes client commands. A failing test prints every log.

// The tests and the benchmark each use their own part of this module.
#![allow(dead_code)]

#[path = "network.rs"]
mod network;

use std::ops::{Index, IndexMut};
use std::{fs, iter};

use serde_json::Value;

use self::network::{Network, Proxy};
use crate::process::{Sonde, signal, until};

pub struct Cluster {
    nodes: Vec<Node>,
    flags: Vec<String>,
    addresses: Addresses,
    network: Option<Network>,
}

struct Node {
    sonde: Sonde,
    /// Where the others call it: its proxy, if it has one.
    advertised: String,
    proxy: Option<Proxy>,
    extra_flags: Vec<String>,
    /// Only the first node does not, and only until it loses its disk.
    joins: bool,
    is_paused: bool,
}

impl Cluster {
    /// Starts `count` data nodes, each with `flags`, and waits until they have settled.
    #[track_caller]
    pub fn start(count: usize, flags: &[&str]) -> Self {
        Self::found(count, flags, None)
    }

    /// The same with a proxy in front of each node, so that they can be cut off from each other.
    /// Clients reach every node whatever is cut.
    #[track_caller]
    pub fn partitionable(count: usize, flags: &[&str]) -> Self {
        Self::found(count, flags, Some(Network::default()))
    }

    #[track_caller]
    fn found(count: usize, flags: &[&str], network: Option<Network>) -> Self {
        let (flags, addresses) = (owned(flags), Addresses::new());
        let mut cluster = Self { nodes: Vec::new(), flags, addresses, network };
        for _ in 0..count {
            cluster.add_node(&[]);
        }
        cluster.settle();
        cluster
    }

    /// Starts a node with the cluster's flags and these, and waits until it serves.
    #[track_caller]
    pub fn add_node(&mut self, flags: &[&str]) -> usize {
        let node = self.prepare(flags);
        self.restart(node);
        node
    }

    #[track_caller]
    pub fn add_router(&mut self) -> usize {
        self.add_node(&["--router-only"])
    }

    /// Adds a node without starting it.
    pub fn prepare(&mut self, flags: &[&str]) -> usize {
        let (listen, advertised) = self.new_addresses();
        self.nodes.push(Node {
            sonde: Sonde::new(&listen, &[]),
            advertised,
            proxy: None,
            extra_flags: owned(flags),
            joins: !self.nodes.is_empty(),
            is_paused: false,
        });
        self.nodes.len() - 1
    }

    fn new_addresses(&mut self) -> (String, String) {
        let listen = self.addresses.take();
        let advertised = self.network.is_some().then(|| self.addresses.take());
        (listen.clone(), advertised.unwrap_or(listen))
    }

    /// The address that `status` shows for a node, and that `node remove` takes.
    pub fn address(&self, node: usize) -> String {
        self.nodes[node].advertised.clone()
    }

    pub fn node_at(&self, address: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.advertised == address)
    }

    /// Every node but this one, routers included.
    pub fn others(&self, node: usize) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&other| other != node).collect()
    }

    /// Kills a node if it runs, starts it with the same address and data, and waits until it serves.
    #[track_caller]
    pub fn restart(&mut self, node: usize) {
        self.restart_with(node, "");
    }

    #[track_caller]
    pub fn restart_with(&mut self, node: usize, fail_points: &str) {
        self.launch(node, fail_points);
        assert!(self[node].comes_up(), "node {node} did not start");
    }

    #[track_caller]
    pub fn restart_elsewhere(&mut self, node: usize) {
        self.kill(node);
        (self.nodes[node].sonde.listen, self.nodes[node].advertised) = self.new_addresses();
        self.restart(node);
    }

    /// Restarts a node with an empty disk and `--join`.
    #[track_caller]
    pub fn restart_empty(&mut self, node: usize) {
        self.wipe(node);
        self.nodes[node].joins = true;
        self.restart(node);
    }

    /// Kills a node and deletes its data. Node 0 still has no `--join` after this.
    pub fn wipe(&mut self, node: usize) {
        self.kill(node);
        fs::remove_dir_all(self[node].data()).expect("the node's data");
    }

    /// Like `restart_with`, without waiting.
    pub fn launch(&mut self, node: usize, fail_points: &str) {
        self.kill(node);
        let is_seed = |&other: &usize| {
            !self.nodes[other].extra_flags.iter().any(|flag| flag == "--router-only")
        };
        let seeds = self.others(node).into_iter().filter(is_seed).map(|seed| self.address(seed));
        let seeds = seeds.collect::<Vec<_>>().join(",");
        let Node { sonde, advertised, proxy, extra_flags, joins, .. } = &mut self.nodes[node];
        sonde.flags = [&self.flags[..], extra_flags].concat();
        if *joins {
            sonde.flags.extend(["--join".into(), seeds]);
        }
        let Some(network) = &self.network else { return sonde.launch(fail_points) };
        sonde.flags.extend(["--advertise".into(), advertised.clone()]);
        *proxy = Some(network.proxy(node, advertised, &sonde.listen));
        network.admit(node, || {
            sonde.launch(fail_points);
            sonde.pid()
        });
    }

    /// `kill -9`.
    pub fn kill(&mut self, node: usize) {
        let node = &mut self.nodes[node];
        node.sonde.kill();
        (node.proxy, node.is_paused) = (None, false);
    }

    /// Sends SIGTERM, and checks that the node stops cleanly.
    #[track_caller]
    pub fn stop(&mut self, node: usize) {
        self[node].stop("TERM");
        self.kill(node);
    }

    pub fn pause(&mut self, node: usize) {
        signal(self[node].pid(), "STOP");
        self.nodes[node].is_paused = true;
    }

    pub fn resume(&mut self, node: usize) {
        signal(self[node].pid(), "CONT");
        self.nodes[node].is_paused = false;
    }

    /// Nothing passes between the two, either way.
    pub fn partition(&self, one: usize, other: usize) {
        self.mute(one, other);
        self.mute(other, one);
    }

    /// Nothing passes between a node and any other, routers included.
    pub fn isolate(&self, node: usize) {
        self.others(node).into_iter().for_each(|other| self.partition(node, other));
    }

    /// Nothing that `from` sends reaches `to`, be it a call or an answer.
    pub fn mute(&self, from: usize, to: usize) {
        self.network().mute(from, to);
    }

    /// As a firewall would: `from` cannot call `to`, but answers its calls.
    pub fn block_calls(&self, from: usize, to: usize) {
        self.network().block_calls(from, to);
    }

    /// Ends every partition. What they held back arrives late.
    pub fn heal(&self) {
        self.network().heal();
    }

    fn network(&self) -> &Network {
        self.network.as_ref().expect("a cluster from `Cluster::partitionable`")
    }

    /// Waits until some node that runs gives a status from which `pick` makes a value.
    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut pick: impl FnMut(&Value) -> Option<T>) -> T {
        until(what, || {
            self.nodes.iter_mut().filter(|node| !node.is_paused).find_map(|node| {
                let sonde = node.sonde.is_running().then_some(&node.sonde)?;
                let output = sonde.run(&["status", "--format", "json"]);
                pick(&serde_json::from_slice(&output.stdout).ok()?)
            })
        })
    }

    /// Waits until every shard and the catalog have a primary and all their voters, all of them up.
    #[track_caller]
    pub fn settle(&mut self) -> Value {
        self.until("the cluster to settle", |status| is_settled(status).then(|| status.clone()))
    }

    /// The same, and until no node leads two shards more than another that holds any.
    #[track_caller]
    pub fn spread(&mut self) -> Value {
        self.until("the primaries to spread", |status| {
            let holders = items(&status["nodes"]).filter(|node| node["replicas"] != 0);
            // A node that has only just joined looks idle until it is given its share.
            let (nodes, shards) = (items(&status["nodes"]).len(), items(&status["shards"]).len());
            (holders.clone().count() >= nodes.min(shards)).then_some(())?;
            let led = holders.filter_map(|node| node["primaries"].as_u64());
            (is_settled(status) && led.clone().max()? <= led.min()? + 1).then(|| status.clone())
        })
    }

    /// Waits until the cluster has settled and no replica lags.
    #[track_caller]
    pub fn converge(&mut self) -> Value {
        self.until("the replicas to catch up", |status| {
            let is_level = groups(status).all(|group| group["lag"] == 0);
            (is_settled(status) && is_level).then(|| status.clone())
        })
    }

    /// Waits until a shard has a primary. A node that is cut off may still say that it is.
    #[track_caller]
    pub fn primary(&mut self, shard: usize) -> usize {
        self.primary_at(&format!("/shards/{shard}/primary"))
    }

    #[track_caller]
    pub fn catalog_primary(&mut self) -> usize {
        self.primary_at("/catalog/primary")
    }

    #[track_caller]
    fn primary_at(&mut self, pointer: &str) -> usize {
        let addresses: Vec<_> = self.nodes.iter().map(|node| node.advertised.clone()).collect();
        self.until("a primary", |status| {
            let primary = status.pointer(pointer)?;
            addresses.iter().position(|address| primary == address)
        })
    }
}

impl Index<usize> for Cluster {
    type Output = Sonde;

    fn index(&self, node: usize) -> &Sonde {
        &self.nodes[node].sonde
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, node: usize) -> &mut Sonde {
        &mut self.nodes[node].sonde
    }
}

/// The shards of a status, then its catalog.
pub fn groups(status: &Value) -> impl Iterator<Item = &Value> {
    items(&status["shards"]).chain(iter::once(&status["catalog"]))
}

fn is_settled(status: &Value) -> bool {
    let staying = items(&status["nodes"]).filter(|node| node["leaving"] == false).count();
    let wanted = staying.min(status["replicas"].as_u64().expect("a replica count") as usize);
    let works = |replica: &Value| replica["role"] == "primary" || replica["role"] == "secondary";
    groups(status).all(|group| {
        let has_voters = items(&group["members"]).count() == wanted;
        group["primary"].is_string() && has_voters && items(&group["replicas"]).all(works)
    })
}

fn items(array: &Value) -> std::slice::Iter<'_, Value> {
    array.as_array().expect("an array").iter()
}

fn owned(words: &[&str]) -> Vec<String> {
    words.iter().map(|&word| word.into()).collect()
}

/// Addresses that stay a cluster's own while its nodes are down, since a server that took one over
/// would be called by another cluster's nodes, and would refuse writes.
struct Addresses {
    host: String,
    port: u16,
}

impl Addresses {
    fn new() -> Self {
        let part = || rand::random_range(1..255);
        // Only Linux answers on the whole of 127.0.0.0/8.
        let host = match cfg!(target_os = "linux") {
            true => format!("127.{}.{}.{}", part(), part(), part()),
            false => "127.0.0.1".into(),
        };
        // Below the ports that the system hands out.
        Self { host, port: rand::random_range(10_000..32_000) }
    }

    fn take(&mut self) -> String {
        self.port += 1;
        format!("{}:{}", self.host, self.port)
    }
}
