//! Sonde's vocabulary, with no I/O.
//!
//! A *reading* is a document with a device and a time, and readings travel and rest in columnar
//! [`Batch`]es. A [`ReadingsSpec`] names a collection's device and time fields. Its [`ShardKey`]
//! puts every device-hour at one [`Point`] of a key space, which a [`ChunkMap`] divides among
//! shards. [`Summaries`] describe a batch by device and by a [`Width`] of time, such as an hour.
//!
//! ```text
//! reading    {deviceId: "a", timestamp: 12:10, t: 25}
//! point      key("a") hour(12:00)
//! chunk      [key("a"), key("m")) on shard 2
//! summary    "a" from 12:00: t has count 1, min 25, max 25, sum 25
//! ```
//!
//! Each module imports only from those to its left:
//!
//! ```text
//! value, time, dictionary <- period, keyspace <- collection <- batch <- series, spread <- chunk, summary <- field_types
//! ```

mod batch;
mod chunk;
mod collection;
mod dictionary;
mod field_types;
mod keyspace;
mod period;
pub mod series;
mod spread;
mod summary;
mod time;
pub mod value;

pub use batch::{
    Batch, BatchBuilder, Column, Deduplicated, Field, FieldId, Kind, MAX_FIELDS, MAX_PATH_BYTES,
    MalformedBatch, Mark, ORIGIN_FIELD, Origin, Path, Presence, Projection, ShapeId, cell_to_f64,
};
pub use chunk::{Chunk, ChunkMap, ShardId};
pub use collection::{
    CollectionId, Expiry, InvalidSpec, Namespace, OnConflict, ReadingsSpec, Retention,
    RetentionChange,
};
pub use dictionary::{Dictionary, is_same};
pub use field_types::{FieldTypes, Types};
pub use keyspace::{DeviceSet, KeyRange, Point, Region, ShardKey};
pub use period::{Period, Width};
pub use spread::{Spread, sum_of};
pub use summary::{ColumnSummaries, Sum, Summaries, Summary};
pub use time::{
    BUCKET_NANOS, HOUR_NANOS, Hour, MAX_TIME, MILLI_NANOS, MIN_TIME, Precision, TimeRange,
};
pub use value::{Decimal, key, order};
