//! A real `mongod` on loopback, and just enough of its wire protocol to run commands.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Deref;

use bson::{Document, doc};

use crate::answers::{Answer, Refusal, documents};
use crate::deployment::Server;

const OP_MSG: u32 = 2013;
/// The length, two ids, the operation and the flags, then the kind of the only section.
const HEADER_BYTES: usize = 21;

/// The server is killed, and its data removed, when this is dropped.
pub struct Mongod {
    connection: Connection,
    _server: Server,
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
        let server = Server::start("mongod", &[]);
        Self { connection: Connection::open(&server.address()), _server: server }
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
