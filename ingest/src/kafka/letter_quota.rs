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

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Error, Router};
use sonde_cluster::{admin, data};
use sonde_model::Namespace;
use tokio::runtime::Handle;

use super::CATALOG_PATIENCE;
use crate::letters::LetterCaps;

/// A measurement counts for this many times as long as it took, within the bounds below.
const LIFETIME_FACTOR: u32 = 20;
const MIN_LIFETIME: Duration = Duration::from_secs(1);
const MAX_LIFETIME: Duration = Duration::from_secs(30);
/// How long a record, and all that were fetched after it, wait for a new measurement.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a record's dead letters cannot be kept just now.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum NoRoom {
    Full { max_bytes: u64 },
    Unmeasured { cause: String },
}

impl NoRoom {
    pub(super) fn describe(&self, collection: &Namespace) -> String {
        let letters = collection.rejected();
        match self {
            Self::Full { max_bytes } => format!(
                "{letters} is full, at its cap of {max_bytes} bytes; make room with `sonde \
                 rejected replay {collection}` or `sonde delete {letters} --filter JSON`, raise the \
                 cap with `sonde rejected cap {collection} SIZE`, or give up the oldest letters \
                 with `sonde rejected cap {collection} --when-full drop-oldest`"
            ),
            Self::Unmeasured { cause } => format!("its dead letter cannot be kept yet: {cause}"),
        }
    }
}

#[derive(Clone, Copy)]
struct Limit {
    max_bytes: u64,
    /// How far [`LetterQuota::reserved`] may rise.
    reservable: u64,
}

pub(super) struct LetterQuota {
    router: Router,
    runtime: Handle,
    collection: Namespace,
    /// The bytes of all the letters that it has admitted, and of those that are durable.
    reserved: u64,
    durable: Arc<AtomicU64>,
    limit: Result<Limit, String>,
    expires: Instant,
    /// Gives the next `limit` and `expires`.
    measuring: Option<mpsc::Receiver<(Result<Limit, Error>, Instant)>>,
}

/// Goes with a write, to tell the quota when the letters admitted so far are durable.
pub(super) struct Reservation {
    reserved: u64,
    durable: Arc<AtomicU64>,
}

impl Reservation {
    pub(super) fn mark_durable(self) {
        self.durable.fetch_max(self.reserved, SeqCst);
    }
}

impl LetterQuota {
    pub(super) fn new(router: Router, runtime: Handle, collection: Namespace) -> Self {
        Self {
            router,
            runtime,
            collection,
            reserved: 0,
            durable: Arc::default(),
            limit: Err("its shard has yet to answer".into()),
            expires: Instant::now(),
            measuring: None,
        }
    }

    /// It may block for a moment.
    pub(super) fn reserve(&mut self, bytes: u64) -> Result<(), NoRoom> {
        self.check(bytes, MEASURE_TIMEOUT).inspect(|()| self.reserved += bytes)
    }

    /// Whether [`Self::reserve`] would succeed now. It does not block.
    pub(super) fn has_room(&mut self, bytes: u64) -> Result<(), NoRoom> {
        self.check(bytes, Duration::ZERO)
    }

    pub(super) fn reservation(&self) -> Reservation {
        Reservation { reserved: self.reserved, durable: self.durable.clone() }
    }

    fn check(&mut self, bytes: u64, timeout: Duration) -> Result<(), NoRoom> {
        self.receive(Duration::ZERO);
        if self.measuring.is_none() && Instant::now() >= self.expires {
            self.begin_measuring();
            self.receive(timeout);
        }
        match &self.limit {
            Ok(limit) if self.reserved + bytes <= limit.reservable => Ok(()),
            Ok(limit) => Err(NoRoom::Full { max_bytes: limit.max_bytes }),
            Err(cause) => Err(NoRoom::Unmeasured { cause: cause.clone() }),
        }
    }

    fn begin_measuring(&mut self) {
        // A letter that becomes durable from here on may count twice, until the next measurement.
        let durable = self.durable.load(SeqCst);
        let (router, collection) = (self.router.clone(), self.collection.clone());
        let (sender, receiver) = mpsc::channel();
        self.measuring = Some(receiver);
        self.runtime.spawn(async move {
            let began = Instant::now();
            let limit = measure(&router, &collection, durable).await;
            let lifetime =
                if limit.is_ok() { began.elapsed() * LIFETIME_FACTOR } else { MIN_LIFETIME };
            sender.send((limit, Instant::now() + lifetime.clamp(MIN_LIFETIME, MAX_LIFETIME))).ok();
        });
    }

    fn receive(&mut self, timeout: Duration) {
        let received = self.measuring.as_ref().and_then(|it| it.recv_timeout(timeout).ok());
        let Some((limit, expires)) = received else { return };
        self.expires = expires;
        self.measuring = None;
        // The last figure outlasts an election or a move of the letters, but not a lack of a zone.
        if matches!(limit, Ok(_) | Err(Error::Conflict(_))) || self.limit.is_err() {
            self.limit = limit.map_err(|error| error.to_string());
        }
    }
}

async fn measure(router: &Router, name: &Namespace, durable: u64) -> Result<Limit, Error> {
    admin::inherit_zone(router, &name.rejected(), std::slice::from_ref(name)).await?;
    let catalog = router.until(Some(Instant::now() + CATALOG_PATIENCE)).refresh().await;
    let mut caps = LetterCaps::default();
    if let Some(stored) =
        catalog.collections.iter().find(|it| it.name.as_str() == LetterCaps::COLLECTION)
    {
        caps.add(data::all_documents(router, stored).await?);
    }
    let cap = caps.of(catalog.existing(name)?, None);
    let room = match catalog.collection(&name.rejected()) {
        _ if cap.drops_oldest => u64::MAX,
        Some(letters) => cap.max_bytes.saturating_sub(data::plain_size(router, letters).await?),
        None => cap.max_bytes,
    };
    Ok(Limit { max_bytes: cap.max_bytes, reservable: durable.saturating_add(room) })
}
