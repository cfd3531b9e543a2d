//! Bytes to batches: one [`Decoder`], and the doors that feed it ([`Import`], [`Sources`]).
#![allow(unused)]

use std::path::PathBuf;

use bson::{Bson, Document};
use sonde_cluster::{Router, Source};
use sonde_model::{Batch, Namespace, ReadingsSpec};

/// Its message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("cannot read {name}: {cause}")]
    Read { name: String, cause: std::io::Error },
    #[error(transparent)]
    Cluster(#[from] sonde_cluster::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Extended JSON, with bounded depth and keys in order. Query operators are left alone.
pub fn parse_json(text: &str) -> Result<Bson> { todo!() }

pub enum Rows {
    /// Unsettled, in the order sent. `batch.document(row)` shows one as it would be stored.
    Readings(Batch),
    Documents(Vec<Document>),
}

impl Rows {
    pub fn len(&self) -> usize { todo!() }
    pub fn is_empty(&self) -> bool { todo!() }
}

/// A reading that cannot be stored.
#[derive(Debug, PartialEq)]
pub struct Rejection {
    /// The `origin` given with its message; in a file, its line, from 1.
    pub origin: u64,
    /// Its place among its message's readings, from 0.
    pub item: u32,
    pub reason: String,
    pub bytes: Vec<u8>,
}

pub struct Decoded {
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
}

/// Send. Gathers messages into rows; it can be used again after `finish`.
pub struct Decoder {}

impl Decoder {
    /// For a readings collection, or with `None` for a plain one.
    pub fn new(spec: Option<&ReadingsSpec>) -> Self { todo!() }
    /// Adds JSON text: an object, an array of them, or several lines.
    pub fn json(&mut self, text: &[u8], origin: u64) { todo!() }
    /// Adds one BSON document, or several end to end.
    pub fn bson(&mut self, bytes: &[u8], origin: u64) { todo!() }
    /// Takes what was added so far.
    pub fn finish(&mut self) -> Decoded { todo!() }
}

/// What the user said about a file.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    pub device_fields: Vec<String>,
    /// `--device`: the device of rows that name none.
    pub device: Option<String>,
    pub time_field: Option<String>,
    /// An IANA name or an offset, for times that have no zone. The default is UTC.
    pub timezone: Option<String>,
    pub plain: bool,
}

/// What an import goes into.
#[derive(Clone, Copy, Debug)]
pub enum Destination<'a> {
    /// The collection does not exist, or is unknown (a dry run). Create it with [`Import::spec`].
    New,
    Readings(&'a ReadingsSpec),
    Plain,
}

/// A file whose format and fields are settled. All calls block; none needs a server. Send.
pub struct Import {}

impl Import {
    /// Reads the file's start. A `path` of `-` is standard input.
    pub fn open(path: &std::path::Path, options: &ImportOptions, destination: Destination<'_>) -> Result<Self> { todo!() }
    /// What the rows are decoded for. `None`: a plain collection.
    pub fn spec(&self) -> Option<&ReadingsSpec> { todo!() }
    /// The choices made on the user's behalf, a sentence each. Print them to stderr.
    pub fn notes(&self) -> &[String] { todo!() }
    /// The file's size; `None` for a pipe.
    pub fn size(&self) -> Option<u64> { todo!() }
    /// Readings from across the whole file: give its `devices` to `Router::cut` if the collection
    /// is uncut. `None` for a pipe or a plain collection.
    pub fn sample(&self) -> Result<Option<Batch>> { todo!() }
    /// Starts the parsing threads. Dropping the iterator stops them.
    pub fn parts(self) -> Parts { todo!() }
}

/// A stretch of a file.
pub struct Part {
    /// May be empty.
    pub rows: Rows,
    pub rejections: Vec<Rejection>,
    /// How many bytes of the file it covers.
    pub bytes: u64,
}

/// A file's parts, in order. Send; `next` blocks.
pub struct Parts {}

impl Iterator for Parts {
    type Item = Result<Part>;
    fn next(&mut self) -> Option<Result<Part>> { todo!() }
}

/// How to reach a topic. Its `Debug` hides secrets.
#[derive(Clone, Debug)]
pub struct SourceSettings {
    pub brokers: String,
    pub topic: String,
    /// librdkafka's properties, from `-X`.
    pub properties: Vec<(String, String)>,
}

impl SourceSettings {
    /// Refuses unknown properties and those that would break a promise. It contacts no broker.
    /// Call it before creating the collection.
    pub fn check(&self) -> Result<()> { todo!() }
    /// For `Router::add_source`.
    pub fn to_document(&self) -> Document { todo!() }
    /// Decodes a few of the topic's first messages, joining no group: `source add --dry-run`.
    /// It blocks, for some seconds at most. A rejection's origin is its offset.
    pub fn preview(&self, spec: Option<&ReadingsSpec>) -> Result<Decoded> { todo!() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceState {
    Starting,
    Running,
    /// For the broker, the topic or storage: see `error`. It resumes by itself.
    Waiting,
}

impl SourceState {
    pub fn name(self) -> &'static str { todo!() }
}

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub name: String,
    pub collection: Namespace,
    pub brokers: String,
    pub topic: String,
    pub group: String,
    /// The `-X` settings, with secrets masked.
    pub properties: Vec<(String, String)>,
    pub state: SourceState,
    pub error: Option<String>,
    /// Messages not yet durable. `None` until known.
    pub lag: Option<u64>,
    pub stored: u64,
    pub rejected: u64,
    pub skipped: u64,
    pub device_from_key: u64,
    pub time_from_record: u64,
}

/// Runs the catalog's sources on this node. Clone + Send + Sync.
#[derive(Clone)]
pub struct Sources {}

impl Sources {
    /// Call it inside the tokio runtime. Add and remove sources through the `Router`.
    pub fn start(router: Router) -> Self { todo!() }
    /// Every source in the catalog. It asks the brokers for their latest offsets, waiting briefly.
    pub async fn status(&self) -> Vec<SourceStatus> { todo!() }
    /// Removes a source from the catalog, and returns once it has stopped writing.
    pub async fn remove(&self, name: &str) -> Result<()> { todo!() }
    /// Finishes the writes in flight and stops. Call it before `Node::shutdown`.
    pub async fn shutdown(&self) { todo!() }
}
