//! Sonde's vocabulary, with no I/O.
//!
//! A *reading* is a document with a device and a time. [`OnConflict`] says when two are the same.
//! Readings travel and rest in
//! columnar [`Batch`]es. A [`ReadingsSpec`] names a collection's device and time fields, and its
//! [`ShardKey`] puts every device-hour at one [`Point`] of a line, which a [`ChunkMap`] cuts into
//! ranges. [`Summaries`] describe a batch by device and hour, or by device and five minutes.
//!
//! All ordering is MongoDB's: [`order`] compares values, and [`key`] encodes them as bytes that
//! compare the same way.

mod batch;
mod bound;
mod chunk;
mod collection;
mod decimal;
pub mod key;
pub mod order;
mod range;
mod region;
mod retention;
mod selection;
mod shard_key;
mod summary;
mod time;
pub mod value;

pub use batch::{
    Batch, BatchBuilder, Column, Dictionary, Field, FieldId, Kind, MAX_FIELDS, MAX_PATH_BYTES,
    MalformedBatch, Mark, ORIGIN_FIELD, Origin, Path, Presence, Projection, Settled, ShapeId,
    is_same,
};
pub use chunk::{Chunk, ChunkMap, ShardId};
pub use collection::{CollectionId, InvalidSpec, Namespace, OnConflict, ReadingsSpec};
pub use decimal::Decimal;
pub use range::KeyRange;
pub use region::Region;
pub use retention::{Expiry, Keep, Retention};
pub use selection::{DeviceSet, TimeRange};
pub use shard_key::{Point, ShardKey};
pub use summary::{ColumnSummaries, Span, Sum, Summaries, Summary};
pub use time::{BUCKET_NANOS, HOUR_NANOS, Hour, MAX_TIME, MILLI_NANOS, MIN_TIME, Precision};
