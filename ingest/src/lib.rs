//! Turns bytes into batches: one [`Decoder`], and the sources that feed it.
//!
//! ```text
//! Kafka ------> Sources -+             +- a fast path fits -> RowWriter -+
//! files, HTTP -> Import -+-> Decoder --+                                 +-> Batch
//! gRPC, MongoDB ---------+             +- otherwise -> Document ---------+
//!                                                         `-> Rejection
//! ```
//!
//! | Folder | Job |
//! |---|---|
//! | `decode/` | Messages in JSON, BSON, Avro or line protocol to rows |
//! | `import/` | Finds a file's format and fields, and reads CSV |
//! | `kafka/` | Consumes topics, and writes their rows through the router |
//! | `letters/` | Dead letters: how rejected readings are kept |
//! | `migrate/` | Copies a MongoDB collection |
//! | `replay/` | Decodes dead letters again |
//!
//! A bad reading never takes others with it. It becomes a [`Rejection`], with its bytes, origin
//! and reason, which an [`Import`] names by line and [`Sources`] keep as a dead letter.
//!
//! A source commits a Kafka offset only when every reading and dead letter before it is durable.
//! After a crash some messages come again, and change nothing: a reading is identified by its
//! contents, with its place in the broker if it has no time of its own, and a dead letter by its
//! origin. Neither ever depends on the wall clock.
//! Every data node consumes each source, and the shards refuse the writes of a consumer that has
//! lost its partitions without knowing it.

mod dates;
mod decode;
mod import;
mod kafka;
mod letters;
pub mod migrate;
mod names;
mod replay;
mod time;
mod width;

pub use dates::DateOrder;
pub use decode::json::parse_json;
pub use decode::{
    AvroFile, AvroSchema, BsonParser, DecodeError, Decoded, Decoder, Decoding, Documents, Envelope,
    Headers, MAX_MESSAGE_BYTES, Rejection, RejectionKind, Rows, Schema, SchemaId, avro_file,
    line_protocol,
};
pub use import::may_inflate;
pub use import::{Decimal, Destination, Import, ImportOptions, InputFormat, Part, Parts};
pub use kafka::Source;
pub use kafka::{Counters, Position, Sample, SourceConsumer, SourcePartition, TopicOffset};
pub use kafka::{SourceSettings, SourceState, SourceStatus, Sources};
pub use letters::{LetterCap, LetterCaps};
pub use names::{is_time_name, leaves, likely_device_field, likely_time_field};
pub use replay::{Reason, Reasons, Replay, ReplayOptions, ReplayReport};
pub use time::parse_date;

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
