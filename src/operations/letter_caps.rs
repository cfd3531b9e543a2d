//! Sets the caps on dead letters, and drops the oldest where the user has chosen that.
//!
//! By default nothing is dropped here: sources wait for room. Otherwise the primary of the letters'
//! shard looks at their size every few seconds, so no write waits for it.

use std::time::Duration;

use bson::{Bson, Document, bson, doc};
use indicatif::HumanBytes;
use sonde_cluster::clock::Instant;
use sonde_cluster::data;
use sonde_cluster::{Catalog, Collection, ReadFrom};
use sonde_ingest::{LetterCap, LetterCaps};
use sonde_model::Namespace;
use sonde_query::{Edit, Request};

use super::{Caller, Kind, Operations, Result};
use crate::access::Right;

const MIN_CAP: u64 = 1 << 10;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Measuring reads the letters if they have changed, so it rests this many times as long.
const REST: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(30);
/// What is dropped, and counted, in one step. Their `_id`s must fit in one filter.
const PAGE_LETTERS: usize = 1_000;
const PAGE_BYTES: u64 = 8 << 20;
/// The status waits for no election.
const PATIENCE: Duration = Duration::from_secs(1);

/// Each collection that has dead letters, and those.
fn with_letters(catalog: &Catalog) -> impl Iterator<Item = (&Collection, &Collection)> {
    let all = catalog.collections.iter();
    all.filter_map(|it| Some((&**it, &**catalog.collection(&it.name.rejected())?)))
}

impl Operations {
    /// First changes what is given of the cap.
    pub async fn letter_cap(
        &self,
        name: &Namespace,
        max_bytes: Option<u64>,
        drops_oldest: Option<bool>,
    ) -> Result<LetterCap> {
        let is_change = max_bytes.is_some() || drops_oldest.is_some();
        self.allow(if is_change { Right::Admin } else { Right::Read }, name)?;
        // The caps are in another database.
        let own = self.on_behalf_of(Caller::Trusted);
        let collection = self.collection(name).await?;
        let mut changes =
            Document::from_iter(drops_oldest.map(|it| ("dropOldest".into(), it.into())));
        if let Some(bytes) = max_bytes {
            let bytes =
                i64::try_from(bytes).ok().filter(|_| bytes >= MIN_CAP).ok_or_else(|| {
                    Kind::Invalid
                        .error("a cap is at least 1KiB and under 8EiB; write it like 256MiB")
                })?;
            changes.insert("maxBytes", bytes);
        }
        if is_change {
            own.record(&collection, doc! { "$set": changes }).await?;
        }
        let letters = self.router.find(&name.rejected()).await?;
        Ok(own.letter_caps(ReadFrom::Primary).await?.of(&collection, letters.as_deref()))
    }

    pub(super) async fn dropped_letter_warnings(&self, catalog: &Catalog) -> Vec<String> {
        if catalog
            .collections
            .iter()
            .all(|collection| collection.name.as_str() != LetterCaps::COLLECTION)
        {
            return Vec::new();
        }
        let mut caps = LetterCaps::default();
        for from in [ReadFrom::Primary, ReadFrom::Secondary] {
            if let Ok(Ok(read)) = tokio::time::timeout(PATIENCE, self.letter_caps(from)).await {
                caps = read;
                break;
            }
        }
        let warning = |(collection, letters): (&Collection, &Collection)| {
            let LetterCap { max_bytes, dropped, .. } = caps.of(collection, Some(letters));
            (dropped > 0).then(|| {
                format!(
                    "{}: {dropped} of the oldest dead letters were dropped at the cap, which is {}. \
                     Replay or delete the rest, or raise it with `sonde rejected cap {} SIZE`",
                    letters.name,
                    HumanBytes(max_bytes),
                    collection.name
                )
            })
        };
        with_letters(catalog).filter_map(warning).collect()
    }

    /// Caps the dead letters on the shards that this node leads, for ever.
    pub async fn cap_letters(self) {
        let (mut rest, mut was_failing) = (LOOK_EVERY, false);
        loop {
            tokio::time::sleep(rest).await;
            let (catalog, mut measuring, mut is_failing) =
                (self.router.catalog(), Duration::ZERO, false);
            let all: Vec<_> = with_letters(&catalog).collect();
            for (collection, letters) in all {
                let start = Instant::now();
                let size = data::size_if_primary(&self.router, letters).await;
                measuring += start.elapsed();
                let outcome = match size {
                    Ok(Some(bytes)) if bytes > MIN_CAP => {
                        self.enforce(collection, letters, bytes).await
                    }
                    other => other.map(drop).map_err(Into::into),
                };
                if let (Err(error), false) = (&outcome, was_failing) {
                    tracing::warn!("cannot keep {} under its cap just now: {error}", letters.name);
                }
                is_failing |= outcome.is_err();
            }
            (rest, was_failing) = ((measuring * REST).clamp(LOOK_EVERY, LONGEST_REST), is_failing);
        }
    }

    async fn enforce(&self, owner: &Collection, letters: &Collection, bytes: u64) -> Result<()> {
        let LetterCap { max_bytes: cap, drops_oldest, .. } =
            self.letter_caps(ReadFrom::Primary).await?.of(owner, None);
        if bytes <= cap || !drops_oldest {
            return Ok(());
        }
        let mut dropped = 0;
        // The spare tenth saves sorting them all again for each new letter.
        let outcome = self.drop_oldest(letters, cap - cap / 10, &mut dropped).await;
        if dropped > 0 {
            let (name, cap) = (&letters.name, HumanBytes(cap));
            tracing::warn!("dropped the {dropped} oldest dead letters of {name}, to fit in {cap}");
        }
        outcome
    }

    /// Keeps the newest letters that fit in `room`.
    async fn drop_oldest(&self, letters: &Collection, room: u64, dropped: &mut u64) -> Result<()> {
        // A migration's letters have no time and so go first, since MongoDB still has their
        // documents. Nothing else has a reading that it displaced, so those go last. A producer
        // whose clock is ahead must not push everyone else's out.
        let is_ahead = bson!({ "$gt": ["$_id.timestamp", { "$add": ["$$NOW", 3_600_000] }] });
        let newest_first = vec![
            bson!({ "$project": {"bytes": {"$bsonSize": "$$ROOT"}, "isAhead": is_ahead} }),
            bson!({ "$sort": {"_id.displaced": -1, "isAhead": 1, "_id.timestamp": -1, "_id": -1} }),
        ];
        let mut cursor =
            self.queries.aggregate(Request::new(letters.name.clone(), newest_first)).await?;
        let (mut seen, mut page, mut page_bytes) = (0, Vec::new(), 0);
        while let Some(batch) = cursor.next_batch().await? {
            for mut letter in batch {
                let bytes = letter.get_i32("bytes").unwrap_or(0) as u64;
                // One that could never fit takes no others with it.
                if bytes <= room {
                    seen += bytes;
                    if seen <= room {
                        continue;
                    }
                }
                page.extend(letter.remove("_id"));
                page_bytes += bytes;
                if page.len() == PAGE_LETTERS || page_bytes >= PAGE_BYTES {
                    *dropped += self.drop_page(letters, std::mem::take(&mut page)).await?;
                    page_bytes = 0;
                }
            }
        }
        if !page.is_empty() {
            *dropped += self.drop_page(letters, page).await?;
        }
        Ok(())
    }

    /// They are counted before they go, so a crash in between counts too many and never too few.
    async fn drop_page(&self, letters: &Collection, ids: Vec<Bson>) -> Result<u64> {
        let counted = ids.len() as i64;
        self.record(letters, doc! { "$inc": {"dropped": counted} }).await?;
        let outcome = self.delete_letters(&letters.name, ids).await;
        let spared = match &outcome {
            Ok(deleted) => counted - *deleted as i64,
            Err(error) if error.kind == Kind::Unavailable => counted,
            Err(_) => 0,
        };
        if spared > 0 {
            self.record(letters, doc! { "$inc": {"dropped": -spared} }).await?;
        }
        outcome
    }

    async fn record(&self, collection: &Collection, mut update: Document) -> Result<()> {
        update.insert("$setOnInsert", doc! { "collection": collection.name.as_str() });
        let filter = doc! { "_id": i64::from(collection.id.0) };
        let edit = Edit { filter, update: Some(update.into()), upsert: true, ..Edit::default() };
        self.edit(&LetterCaps::COLLECTION.parse()?, edit).await.map(drop)
    }

    async fn letter_caps(&self, from: ReadFrom) -> Result<LetterCaps> {
        let (name, mut caps) = (LetterCaps::COLLECTION.parse()?, LetterCaps::default());
        // A query would wait for the catalog to confirm that it is missing.
        if self.router.refresh().await.collection(&name).is_none() {
            return Ok(caps);
        }
        let mut request = Request::new(name, Vec::new());
        request.read_from = from;
        let mut cursor = self.queries.aggregate(request).await?;
        while let Some(batch) = cursor.next_batch().await? {
            caps.add(batch);
        }
        Ok(caps)
    }
}
