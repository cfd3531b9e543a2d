//! A real `mongod` on loopback, and just enough of its wire protocol to run commands.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Deref;
use std::process::{Child, Command};

use bson::{Document, doc};
use tempfile::TempDir;

use crate::answers::{Answer, Refusal, documents};
use crate::kafka::tools;
use crate::process::until;

const OP_MSG: u32 = 2013;
/// The length, two ids, the operation and the flags, then the kind of the only section.
const HEADER_BYTES: usize = 21;

/// The server is killed, and its data removed, when this is dropped.
pub struct Mongod {
    connection: Connection,
    process: Child,
    _folder: TempDir,
}

/// To mongod, or to Sonde's `--mongo` port.
pub struct Connection(TcpStream);

impl Deref for Mongod {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Mongod {
    pub fn start() -> Self {
        // Another test can take a free port before mongod binds it.
        Self::launch()
            .or_else(|_| Self::launch())
            .unwrap_or_else(|log| panic!("mongod did not start:\n{log}"))
    }

    fn launch() -> Result<Self, String> {
        let folder = tempfile::Builder::new().prefix("sonde-mongod-").tempdir().unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let log = folder.path().join("log");
        let mut process = Command::new(tools().join("bin/mongod"))
            .args(["--bind_ip", "127.0.0.1", "--port", &address.port().to_string()])
            .args(["--nounixsocket", "--wiredTigerCacheSizeGB", "0.25", "--dbpath"])
            .arg(folder.path())
            .stdout(File::create(&log).unwrap())
            .spawn()
            .expect("mongod to run");
        until("mongod to start", || {
            let log = fs::read_to_string(&log).unwrap_or_default();
            if log.contains("Waiting for connections") {
                return Some(Ok(()));
            }
            process.try_wait().unwrap().map(|_| Err(log))
        })?;
        Ok(Self { connection: Connection::open(&address.to_string()), process, _folder: folder })
    }
}

impl Connection {
    pub fn open(address: &str) -> Self {
        Self(TcpStream::connect(address).unwrap())
    }

    pub fn insert(&self, collection: &str, documents: &[Document]) {
        let reply = self.run(doc! { "insert": collection, "documents": documents }).unwrap();
        assert_eq!(reply.get_i32("n").unwrap() as usize, documents.len(), "{reply}");
    }

    pub fn aggregate(&self, collection: &str, pipeline: &[Document]) -> Answer {
        let cursor = doc! { "batchSize": i32::MAX };
        let reply =
            self.run(doc! { "aggregate": collection, "pipeline": pipeline, "cursor": cursor })?;
        let cursor = reply.get_document("cursor").unwrap();
        assert_eq!(cursor.get_i64("id").unwrap(), 0, "the answer must fit one reply");
        Ok(documents(cursor.get("firstBatch").unwrap()))
    }

    pub fn run(&self, mut command: Document) -> Result<Document, Refusal> {
        command.insert("$db", "plant");
        let body = command.to_vec().unwrap();
        let header = [(HEADER_BYTES + body.len()) as u32, 0, 0, OP_MSG, 0].map(u32::to_le_bytes);
        let mut stream = &self.0;
        stream.write_all(&[header.as_flattened(), &[0], &body].concat()).unwrap();
        stream.read_exact(&mut [0; HEADER_BYTES]).unwrap();
        let reply = Document::from_reader(stream).unwrap();
        match reply.get_i32("code") {
            Ok(code) => Err(Refusal { code, message: reply.get_str("errmsg").unwrap().into() }),
            Err(_) => Ok(reply),
        }
    }
}

impl Drop for Mongod {
    fn drop(&mut self) {
        // These fail only if it has already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
