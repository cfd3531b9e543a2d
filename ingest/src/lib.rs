//! Turns bytes into batches: one [`Decoder`], and the sources that feed it.
//!
//! ```text
//! brokers ----> Sources -+             +- a fast path fits -> RowWriter -+
//! files, HTTP -> Import -+-> Decoder --+                                 +-> Batch
//! gRPC, MongoDB ---------+             +- otherwise -> Document ---------+
//!                                                         `-> Rejection
//! ```
//!
//! | Folder | Job |
//! |---|---|
//! | `decode/` | Messages in JSON, BSON, Avro, Protobuf or line protocol to rows, through any `--pipeline` |
//! | `import/` | Finds a file's format and fields, and reads CSV and Parquet |
//! | `letters/` | Dead letters: how rejected readings are kept |
//! | `source/` | What all sources share: their record, their batches and their writes |
//! | `kafka/`, `mqtt/` | Read from a broker, and tell it what is durable |
//! | `sources/` | Runs the sources of the catalog, and reports on them |
//! | `migrate/` | Copies a MongoDB collection |
//! | `replay/` | Decodes dead letters again |
//!
//! A bad reading never takes others with it. It becomes a [`Rejection`], with its bytes, origin
//! and reason, which an [`Import`] names by line and [`Sources`] keep as a dead letter.
//!
//! A source commits a Kafka offset, or acknowledges an MQTT message, only when every reading and dead
//! letter up to it is durable.
//! After a crash some messages come again, and change nothing: a reading is identified by its
//! contents, with its place in the broker if it has no time of its own, and a dead letter by its
//! origin. The shards refuse the writes of a node that has lost its partitions or its session
//! without knowing it.

mod dates;
mod decode;
mod import;
mod kafka;
mod letters;
pub mod migrate;
mod mqtt;
mod names;
mod replay;
mod source;
mod sources;
mod time;
mod width;

pub use dates::DateOrder;
pub use decode::json::{parse_exported, parse_json};
pub use decode::{
    AvroFile, AvroSchema, BsonParser, DecodeError, Decoded, Decoder, Decoding, Documents, Envelope,
    Headers, MAX_MESSAGE_BYTES, Rejection, RejectionKind, Rows, Schema, SchemaId, avro_file,
    line_protocol, parse_pipeline,
};
pub use decode::{Measurement, Measurements, ProtobufType, descriptor_set};
pub use import::{Decimal, Destination, Import, ImportOptions, InputFormat, Part, Parts};
pub use import::{ExportedFields, SHAPE_COLUMN, StoredType, may_inflate};
pub use letters::{LetterCap, LetterCaps};
pub use mqtt::{PacketReader, Version as MqttVersion};
pub use names::{is_time_name, leaves, likely_device_field, likely_time_field};
pub use replay::{Reason, Reasons, Replay, ReplayOptions, ReplayReport};
pub use source::progress::Counters;
pub use source::record::Source;
pub use source::sample::{Preview, Sample};
pub use source::settings::{Position, SourceSettings};
pub use source::stall::TopicOffset;
pub use sources::{SourceConsumer, SourcePartition, SourceState, SourceStatus, Sources};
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
