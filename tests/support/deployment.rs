//! A real MongoDB on loopback, alone or sharded, with the official driver connected.

// The tests and the benchmark each use their own part of this module.
#![allow(dead_code)]

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::thread;

use bson::{Document, doc};
use mongodb::Client;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::kafka::tools;
use crate::process::until;

pub const DATABASE: &str = "plant";

/// A `mongod` or `mongos`. It is killed, and its data removed, when this is dropped.
pub struct Deployment {
    /// `None` only while this is dropped.
    client: Option<Client>,
    runtime: Runtime,
    server: Server,
    /// The servers behind a `mongos`.
    members: Vec<Deployment>,
}

impl Deployment {
    pub fn start(flags: &[&str]) -> Self {
        Self::connect(Server::start("mongod", flags))
    }

    /// A `mongos` before two shards, `config` and `other`; the first is also the config server.
    pub fn sharded() -> Self {
        let replica_set = |name: &str, role: &str| {
            let member = Self::start(&["--replSet", name, role]);
            let address = member.server.address();
            let members = [doc! { "_id": 0, "host": &address }];
            member.admin(doc! { "replSetInitiate": { "_id": name, "members": members.to_vec() } });
            until("a primary", || {
                member
                    .admin(doc! { "hello": 1 })
                    .get_bool("isWritablePrimary")
                    .ok()
                    .filter(|it| *it)
            });
            (member, format!("{name}/{address}"))
        };
        let ((config, config_address), (other, other_address)) = thread::scope(|scope| {
            let other = scope.spawn(|| replica_set("other", "--shardsvr"));
            (replica_set("catalog", "--configsvr"), other.join().expect("a shard"))
        });
        let mut router = Self::connect(Server::start("mongos", &["--configdb", &config_address]));
        router.members = vec![config, other];
        router.admin(doc! { "transitionFromDedicatedConfigServer": 1 });
        router.admin(doc! { "addShard": other_address, "name": "other" });
        router
    }

    fn connect(server: Server) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().expect("a runtime");
        let uri = format!("mongodb://{}/?directConnection=true", server.address());
        let client = runtime.block_on(Client::with_uri_str(uri)).expect("a client");
        Self { client: Some(client), runtime, server, members: Vec::new() }
    }

    pub fn uri(&self) -> String {
        format!("mongodb://{}", self.server.address())
    }

    #[track_caller]
    pub fn admin(&self, command: Document) -> Document {
        self.run_in("admin", command)
    }

    #[track_caller]
    pub fn run(&self, command: Document) -> Document {
        self.run_in(DATABASE, command)
    }

    #[track_caller]
    fn run_in(&self, database: &str, command: Document) -> Document {
        let client = self.client.as_ref().expect("a client");
        let reply = async { client.database(database).run_command(command).await };
        self.runtime.block_on(reply).expect("the command to succeed")
    }

    #[track_caller]
    pub fn insert(&self, collection: &str, documents: impl IntoIterator<Item = Document>) {
        let documents: Vec<_> = documents.into_iter().collect();
        let count = documents.len() as i32;
        let reply = self.run(doc! { "insert": collection, "documents": documents });
        assert_eq!(reply.get_i32("n").ok(), Some(count), "{reply}");
    }

    /// `kill -9` once all is on disk, and a start on the same port and data.
    pub fn restart(&mut self) {
        self.admin(doc! { "fsync": 1 });
        self.server.kill();
        self.server.launch().unwrap_or_else(|log| panic!("mongod did not restart:\n{log}"));
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        // The driver starts a task as it is dropped.
        let _inside = self.runtime.enter();
        self.client = None;
    }
}

/// It is killed when this is dropped.
pub struct Server {
    program: &'static str,
    flags: Vec<String>,
    port: u16,
    process: Option<Child>,
    folder: TempDir,
}

impl Server {
    pub fn start(program: &'static str, flags: &[&str]) -> Self {
        let attempt = || {
            let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
            let mut server = Self {
                program,
                flags: flags.iter().map(|&flag| flag.into()).collect(),
                port: free.expect("a free port").port(),
                process: None,
                folder: TempDir::with_prefix("sonde-mongod-").expect("a folder"),
            };
            server.launch().map(|()| server)
        };
        // Another test can take a free port before the server binds it.
        attempt().or_else(|_| attempt()).unwrap_or_else(|log| panic!("no {program}:\n{log}"))
    }

    fn launch(&mut self) -> Result<(), String> {
        let mongod = tools().join("bin/mongod").canonicalize().expect("mongod's own folder");
        let log = self.folder.path().join("log");
        let mut command = Command::new(mongod.with_file_name(self.program));
        command.args([
            "--bind_ip",
            "127.0.0.1",
            "--nounixsocket",
            "--port",
            &self.port.to_string(),
        ]);
        command.args(["--setParameter", "enableTestCommands=1"]).args(&self.flags);
        if self.program == "mongod" {
            command.args(["--wiredTigerCacheSizeGB", "1", "--dbpath"]).arg(self.folder.path());
        }
        let process = command.stdout(File::create(&log).expect("a log file")).spawn();
        let process = self.process.insert(process.expect("the server to run"));
        until("MongoDB to start", || {
            let log = fs::read_to_string(&log).unwrap_or_default();
            if log.contains("Waiting for connections") {
                return Some(Ok(()));
            }
            process.try_wait().expect("the server's status").map(|_| Err(log))
        })
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            // These fail only if it has already gone.
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
