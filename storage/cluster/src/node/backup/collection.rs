//! Restores one collection into a running cluster, through its ordinary writes.
//!
//! A collection that does not exist is created, and cannot be read until it is whole. One that exists
//! is *mended*: it gets only the readings within what it has lost, and what has been written there
//! since stays.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_engine::{Replica, Resources, SummarySegment, decode_batches};
use sonde_model::{
    CollectionId, DeviceSet, Expiry, Hour, KeyRange, Namespace, OnConflict, Projection,
    ReadingsSpec, Retention, ShardId, value,
};
use tempfile::TempDir;

use crate::catalog::{Change, Collection, Loss};
use crate::data::{self, Swap, damage};
use crate::error::{Error, Result, blocking};
use crate::raft::{self, StateMachine};
use crate::router::{Router, delivery};
use crate::shard::{Command, Corrections, Shard};
use crate::{admin, record};

/// What a client sends, in this order.
#[derive(Serialize, Deserialize)]
pub enum RestoreStep {
    /// `None` for a plain collection.
    Begin(Option<ReadingsSpec>),
    /// The data of a [`super::Part::Readings`], as it has not expired or has.
    Readings(Bytes),
    Summaries(Bytes),
    /// BSON, end to end.
    Documents(Bytes),
    /// What had expired in the backup.
    Finish(Expiry),
}

/// How many readings or documents a step stored, and how many that were lost it could not, since they
/// have expired.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stored {
    pub stored: u64,
    pub expired: u64,
}

impl RestoreStep {
    pub fn encode(&self) -> Result<Bytes> {
        record::wrap(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        record::unwrap(bytes).map_err(invalid)
    }

    pub async fn apply(self, router: &Router, name: &Namespace) -> Result<Stored> {
        let catalog = router.latest_catalog().await?;
        let loss = catalog.record::<Loss>(name.as_str());
        let is_new = loss.is_some_and(|loss| loss.is_restoring);
        let Some(collection) = catalog.collection(name) else {
            let Self::Begin(spec) = self else {
                return catalog.existing(name).map(|_| Stored::default());
            };
            return create(router, name, spec).await.map(|()| Stored::default());
        };
        match self {
            Self::Begin(spec) => check_mendable(router, collection, spec, loss).await?,
            Self::Readings(piece) => return write_readings(router, collection, loss, piece).await,
            Self::Summaries(piece) => {
                let segments = SummarySegment::decode_all(&piece).map_err(invalid)?;
                let readings = segments.iter().map(SummarySegment::readings).sum();
                // Summaries cannot be told from those that are there, so they would count twice.
                if !is_new {
                    return Ok(Stored { stored: 0, expired: readings });
                }
                write_summaries(router, collection, segments).await?;
                return Ok(Stored { stored: readings, expired: 0 });
            }
            Self::Documents(bytes) => {
                let (mut documents, mut rest) = (Vec::new(), &bytes[..]);
                while !rest.is_empty() {
                    let document;
                    (document, rest) = record::split_document(rest).map_err(invalid)?;
                    documents.push(value::parse_document(document).map_err(invalid)?);
                }
                let inserts =
                    documents.into_iter().map(Swap::insert).collect::<Result<Vec<_>>>()?;
                let newer =
                    data::swap_documents(router, collection, &inserts, Default::default()).await?;
                return Ok(Stored { stored: (inserts.len() - newer.len()) as u64, expired: 0 });
            }
            Self::Finish(expiry) if is_new => {
                if collection.spec.is_some() {
                    router.change(Change::Expired { collection: collection.id, expiry }).await?;
                }
                router.update_record::<Loss>(name.as_str(), |_, _| Ok(None)).await?;
            }
            Self::Finish(_) => {}
        }
        Ok(Stored::default())
    }
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!(
        "that is no part of a backup ({why}); use a `sonde` of the server's version"
    ))
}

/// With no retention, so that nothing expires before its owner has looked.
fn without_retention(spec: Option<ReadingsSpec>) -> Option<ReadingsSpec> {
    spec.map(|spec| ReadingsSpec { retention: Retention::default(), ..spec })
}

async fn create(router: &Router, name: &Namespace, spec: Option<ReadingsSpec>) -> Result<()> {
    let explanation = format!(
        "{name} is not whole until its restore has ended. If that was interrupted, drop it and restore it again"
    );
    let loss = Loss {
        collection: name.clone(),
        ranges: vec![KeyRange::all()],
        explanation,
        is_restoring: true,
    };
    router.update_record(name.as_str(), |_, _| Ok(Some(loss.clone()))).await?;
    let created = admin::create_collection(router, name, without_retention(spec)).await;
    if created.as_ref().is_err_and(|it| !matches!(it, Error::OutcomeUnknown(_))) {
        router.update_record::<Loss>(name.as_str(), |_, _| Ok(None)).await?;
    }
    created.map(drop)
}

async fn check_mendable(
    router: &Router,
    collection: &Collection,
    spec: Option<ReadingsSpec>,
    loss: Option<&Loss>,
) -> Result<()> {
    let problem = match loss {
        Some(loss) if loss.is_restoring => return Err(Error::Conflict(loss.explanation.clone())),
        _ if without_retention(spec) != without_retention(collection.spec.clone()) => {
            "is not laid out as the backup's"
        }
        None if damage::lost_segments(router, collection).await?.is_empty() => "has lost nothing",
        _ => return Ok(()),
    };
    Err(Error::AlreadyExists(format!(
        "{} exists, and {problem}; drop it first, or give --into another name",
        collection.name
    )))
}

async fn write_readings(
    router: &Router,
    collection: &Collection,
    loss: Option<&Loss>,
    piece: Bytes,
) -> Result<Stored> {
    let spec = delivery::readings_spec(collection)?.clone();
    let lost_ranges = DeviceSet::new(loss.map(|loss| loss.ranges.clone()).unwrap_or_default());
    let damage = if lost_ranges.is_all() {
        Vec::new()
    } else {
        damage::lost_segments(router, collection).await?
    };
    // A merge would put the backup's values over newer ones. A damaged segment cannot be asked for those.
    let only_inserts = spec.on_conflict == OnConflict::Merge
        && damage.is_empty()
        && loss.is_some_and(|loss| !loss.is_restoring);
    let select = blocking(move || {
        let (mut batches, mut counts) = (Vec::new(), Stored::default());
        for batch in decode_batches(&piece) {
            let batch = batch.map_err(invalid)?;
            batch.validate(&spec).map_err(invalid)?;
            let mut rows = batch.all_rows();
            rows.retain(|&row| {
                let (device, time) = batch.identity(row as usize);
                let is_lost = lost_ranges.is_all()
                    || damage.iter().any(|it| it.contains(device, time))
                    || lost_ranges
                        .contains(spec.shard_key.point(device, Hour::of(time)).as_bytes());
                let has_expired = spec.retention.expiry.refuses(time);
                counts.expired += u64::from(is_lost && has_expired);
                is_lost && !has_expired
            });
            counts.stored += rows.len() as u64;
            batches.push(batch.take(&rows, &Projection::All));
        }
        Ok((batches, counts))
    });
    let (batches, mut counts) = select.await?;
    for batch in batches {
        if only_inserts {
            let newer =
                data::correct_readings(router, collection, Corrections::inserting(batch), &mut 0)
                    .await?;
            counts.stored -= newer.len() as u64;
        } else {
            data::write_readings(router, collection, batch).await?;
        }
    }
    Ok(counts)
}

/// Gives each segment's blocks to the shards that own them. A shard takes all of an entry or none.
async fn write_summaries(
    router: &Router,
    collection: &Collection,
    mut left: Vec<SummarySegment>,
) -> Result<()> {
    let devices = left.iter().flat_map(SummarySegment::devices).collect();
    data::create_initial_chunks(router, collection, devices).await?;
    let (key, mut retries) = (delivery::readings_spec(collection)?.shard_key, router.retries());
    loop {
        let current = delivery::cached_collection(router, collection)?;
        let map = delivery::chunk_map(&current)?;
        let owner = |segment: &SummarySegment, device: &[u8]| {
            map.containing(&key.point(device, segment.hour())).shard
        };
        let first = left.first().and_then(|it| Some(owner(it, it.devices().next()?)));
        let Some(shard) = first else { return Ok(()) };
        let (mut payload, mut others) = (Vec::new(), Vec::new());
        for segment in &left {
            let own = segment.select(|device| owner(segment, device) == shard)?;
            own.into_iter().for_each(|own| own.encode(&mut payload));
            others.extend(segment.select(|device| owner(segment, device) != shard)?);
        }
        let entry =
            record::encode(&Command::WriteSummaries { collection: collection.id }, &payload)?
                .into();
        match delivery::propose_to_shard(router, &current, shard, &entry)
            .await?
            .map_err(Error::from)
        {
            Ok(()) => (left, retries) = (others, router.retries()),
            Err(stale @ Error::Stale(_)) => retries.after(stale).await?,
            Err(error) => return Err(error),
        }
    }
}

/// Reads a plain collection out of its shard's [`super::Part::State`]s, in a temporary folder. It blocks.
pub struct PlainCollection {
    shard: Shard,
    _folder: TempDir,
}

impl PlainCollection {
    pub fn new(shard: ShardId) -> Result<Self> {
        let folder = tempfile::tempdir().map_err(Error::storage)?;
        let replica = Replica::open(folder.path(), &Resources::new(16 << 20))?;
        Ok(Self { shard: Shard::new(shard, replica), _folder: folder })
    }

    pub fn add(&self, page: &[u8]) -> Result<()> {
        Ok(self.shard.replica().import_state(page)?)
    }

    /// Once it has every page, gives `take` the documents as BSON.
    pub async fn read(
        &self,
        collection: CollectionId,
        mut take: impl AsyncFnMut(Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        raft::load(&self.shard)?;
        let all = KeyRange::all();
        for document in self.shard.snapshot(collection, std::slice::from_ref(&all))?.documents(&all)
        {
            take(document?).await?;
        }
        Ok(())
    }
}
