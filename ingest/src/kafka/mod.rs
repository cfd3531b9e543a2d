//! Kafka sources. Every data node is a member of each one's consumer group.
//!
//! **`consumer/` has a reading's path from the broker to the shards**, and `client/` wraps librdkafka.
//! The other files serve both: a source's configuration, where it starts, the group's commits, its lag,
//! and its first messages.
//!
//! Three rules make every reading count once:
//!
//! 1. An offset is committed only after all the readings and dead letters before it are durable.
//! 2. Counters are saved with the offset that they count up to (`source/progress.rs`).
//! 3. Each write carries its consumer's epoch, and shards refuse a former owner of its partitions
//!    (`consumer/epochs.rs`).
//!
//! Say node A has committed offset 100 with a count of 100, stores offsets 100 to 149, and freezes.
//! Node B gets the partition, stores those 50 again, which changes nothing, and commits 150 with a
//! count of 150. When A wakes, a shard that B has written to refuses its next write, and it
//! rejoins.
//!
//! Dead letters and plain documents have the topic's id in their `_id`, so their write waits until
//! that id is confirmed. A write of readings does not. So readings that are in flight when their
//! topic is recreated may be stored without counting in `stored`.

mod client;
mod commits;
mod config;
mod consumer;
mod corrupt_batch;
mod sample;
mod start;
mod watcher;

pub use self::consumer::run;
pub use self::corrupt_batch::find_end;
pub use self::sample::sample;
