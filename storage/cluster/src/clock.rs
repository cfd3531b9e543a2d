//! The time and randomness. Nothing else reads them from the system, so a simulation can supply both.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bson::DateTime;
use bson::oid::ObjectId;
use rand::distr::{Distribution, StandardUniform};
/// Monotonic time, which a simulation pauses and advances.
pub use tokio::time::Instant;

/// The wall clock. It may step either way.
pub fn now() -> DateTime {
    DateTime::now()
}

/// Not for secrets.
pub fn random<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    rand::random()
}

/// As `ObjectId::new`, which panics on a clock before 1970 or after 2106. Here the seconds wrap.
pub fn object_id() -> ObjectId {
    static PROCESS: LazyLock<[u8; 5]> = LazyLock::new(random);
    static COUNTER: AtomicU32 = AtomicU32::new(0);
    let [_, count @ ..] = COUNTER.fetch_add(1, Relaxed).to_be_bytes();
    ObjectId::from_parts((now().timestamp_millis() / 1000) as u32, *PROCESS, count)
}
