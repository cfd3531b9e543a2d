//! Keeps a consumer's dead letters within their collection's cap.
//!
//! Measuring the letters reads them all, so it is done only now and then, and only while there are
//! new ones. In between, the consumer counts its own against the room that it last found.
//!
//! ```text
//! cap 100, measured 70, of its own 40 were durable by then   ->  it may reach 40 + 30 of its own
//! ```
//!
//! Other consumers spend the same room until they measure again, so together they can pass the cap.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Error, Router, data};
use sonde_model::Namespace;

use super::catalog;
use super::task::TaskSlot;
use crate::letters::LetterCaps;

/// A measurement is valid for this many times as long as it took, within the bounds below.
const LIFETIME_FACTOR: u32 = 20;
const MIN_LIFETIME: Duration = Duration::from_secs(1);
const MAX_LIFETIME: Duration = Duration::from_secs(30);
/// How long a record, and all that were fetched after it, wait for a new measurement.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a record's dead letters cannot be kept just now.
#[derive(Clone, Serialize, Deserialize)]
pub enum QuotaError {
    Full { max_bytes: u64 },
    Unmeasured { cause: String },
}

struct Limit {
    max_bytes: u64,
    /// How far [`LetterQuota::reserved`] may rise.
    reservable: u64,
}

pub struct LetterQuota {
    router: Router,
    collection: Namespace,
    /// The bytes of all the letters that it has admitted.
    reserved: u64,
    /// The bytes of those that are admitted but in no write yet, and of those that are durable.
    pub unwritten: u64,
    durable: u64,
    limit: Result<Limit, String>,
    expires: Instant,
    /// Gives the next `limit` and `expires`.
    measurement: TaskSlot<(Result<Limit, Error>, Instant)>,
}

impl LetterQuota {
    pub fn new(router: Router, collection: Namespace) -> Self {
        Self {
            router,
            collection,
            reserved: 0,
            unwritten: 0,
            durable: 0,
            limit: Err("its shard has yet to answer".into()),
            expires: Instant::now(),
            measurement: TaskSlot::new(),
        }
    }

    /// It may block for a moment.
    pub fn reserve(&mut self, bytes: u64) -> Result<(), QuotaError> {
        self.check(bytes, MEASURE_TIMEOUT)?;
        self.reserved += bytes;
        self.unwritten += bytes;
        Ok(())
    }

    /// Whether [`Self::reserve`] would succeed now. It does not block.
    pub fn has_room(&mut self, bytes: u64) -> Result<(), QuotaError> {
        self.check(bytes, Duration::ZERO)
    }

    /// Call it when every write so far is durable.
    pub fn mark_durable(&mut self) {
        self.durable = self.reserved - self.unwritten;
    }

    fn check(&mut self, bytes: u64, timeout: Duration) -> Result<(), QuotaError> {
        self.poll_measurement(Duration::ZERO);
        if self.measurement.is_idle() && Instant::now() >= self.expires {
            // A letter that becomes durable from here on may count twice in this measurement.
            let limit = measure(self.router.clone(), self.collection.clone(), self.durable);
            self.measurement.spawn(async move {
                let began = Instant::now();
                let limit = limit.await;
                let lifetime =
                    if limit.is_ok() { began.elapsed() * LIFETIME_FACTOR } else { MIN_LIFETIME };
                Ok((limit, Instant::now() + lifetime.clamp(MIN_LIFETIME, MAX_LIFETIME)))
            });
            self.poll_measurement(timeout);
        }
        match &self.limit {
            Ok(limit) if self.reserved + bytes <= limit.reservable => Ok(()),
            Ok(limit) => Err(QuotaError::Full { max_bytes: limit.max_bytes }),
            Err(cause) => Err(QuotaError::Unmeasured { cause: cause.clone() }),
        }
    }

    fn poll_measurement(&mut self, timeout: Duration) {
        let Ok(Some((limit, expires))) = self.measurement.poll(timeout) else { return };
        self.expires = expires;
        // The last figure outlasts an election or a move of the letters, but not a lack of a zone.
        if matches!(limit, Ok(_) | Err(Error::Conflict(_))) || self.limit.is_err() {
            self.limit = limit.map_err(|error| error.to_string());
        }
    }
}

async fn measure(router: Router, name: Namespace, durable: u64) -> Result<Limit, Error> {
    data::inherit_zone(&router, &name.rejected(), std::slice::from_ref(&name)).await?;
    let catalog = catalog::with_timeout(&router).latest_or_cached_catalog().await;
    let mut caps = LetterCaps::default();
    let stored = catalog.collections.iter().find(|it| it.name.as_str() == LetterCaps::COLLECTION);
    if let Some(stored) = stored {
        caps.add(data::all_documents(&router, stored).await?);
    }
    let cap = caps.of(catalog.existing(&name)?, None);
    let room = match catalog.collection(&name.rejected()) {
        _ if cap.drops_oldest => u64::MAX,
        Some(letters) => cap.max_bytes.saturating_sub(data::plain_size(&router, letters).await?),
        None => cap.max_bytes,
    };
    Ok(Limit { max_bytes: cap.max_bytes, reservable: durable.saturating_add(room) })
}
