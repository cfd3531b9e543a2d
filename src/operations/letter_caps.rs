//! Sets the caps on dead letters, and drops the oldest where the user has chosen that.
//!
//! By default nothing is dropped here: sources wait for room. Otherwise the primary of the letters'
//! shard looks at their size every few seconds, so no write waits for it.

use std::time::Duration;

use bson::{Bson, Document, bson, doc};
use indicatif::HumanBytes;
use sonde_cluster::clock::Instant;
use sonde_cluster::{Catalog, Collection, ReadFrom, data};
use sonde_ingest::{LetterCap, LetterCaps};
use sonde_query::{Edit, Request};

use super::{Caller, Context, edits, queries, replay};
use crate::access::Right;
use crate::error::{Kind, Result, refuse};
use crate::v1::{CapDeadLettersRequest, CapDeadLettersResponse};

const MIN_CAP: u64 = 1 << 10;
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Measuring reads the letters if they have changed, so the pause after it is this many times as
/// long.
const IDLE_RATIO: u32 = 20;
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// How many letters are dropped, and counted, in one step. Their `_id`s must fit in one filter.
const PAGE_LETTERS: usize = 1_000;
const PAGE_BYTES: u64 = 8 << 20;
/// The status must not wait for an election.
const WARNING_TIMEOUT: Duration = Duration::from_secs(1);

/// Each collection that has dead letters, paired with the collection that holds them.
fn with_letters(catalog: &Catalog) -> impl Iterator<Item = (&Collection, &Collection)> {
    let all = catalog.collections.iter();
    all.filter_map(|it| Some((&**it, &**catalog.collection(&it.name.rejected())?)))
}

/// Changes what the request gives of a collection's cap, and returns the cap.
pub async fn set(cx: &Context, request: CapDeadLettersRequest) -> Result<CapDeadLettersResponse> {
    let CapDeadLettersRequest { collection, max_bytes, drop_oldest: drops_oldest } = request;
    let name = &collection.parse()?;
    let is_change = max_bytes.is_some() || drops_oldest.is_some();
    cx.rights.allow(if is_change { Right::Admin } else { Right::Read }, name)?;
    // The caps are in another database.
    let own = &cx.on_behalf_of(Caller::Trusted);
    let collection = cx.collection(name).await?;
    let mut changes = Document::from_iter(drops_oldest.map(|it| ("dropOldest".into(), it.into())));
    if let Some(bytes) = max_bytes {
        if !(MIN_CAP..=i64::MAX as u64).contains(&bytes) {
            refuse!(Kind::Invalid, "a cap is at least 1KiB and under 8EiB; write it like 256MiB");
        }
        changes.insert("maxBytes", bytes as i64);
    }
    if is_change {
        record(own, &collection, doc! { "$set": changes }).await?;
    }
    let letters = cx.router.find(&name.rejected()).await?;
    let LetterCap { max_bytes, drops_oldest, dropped } =
        read_caps(own, ReadFrom::Primary).await?.of(&collection, letters.as_deref());
    Ok(CapDeadLettersResponse { max_bytes, dropped, drop_oldest: drops_oldest })
}

pub(super) async fn warnings(cx: &Context, catalog: &Catalog) -> Vec<String> {
    if catalog.collections.iter().all(|it| it.name.as_str() != LetterCaps::COLLECTION) {
        return Vec::new();
    }
    let mut caps = LetterCaps::default();
    for from in [ReadFrom::Primary, ReadFrom::Secondary] {
        if let Ok(Ok(read)) = tokio::time::timeout(WARNING_TIMEOUT, read_caps(cx, from)).await {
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
pub async fn enforce_forever(cx: Context) {
    let cx = &cx;
    let mut rest = POLL_INTERVAL;
    let mut was_failing = false;
    loop {
        tokio::time::sleep(rest).await;
        let catalog = cx.router.catalog();
        let mut measuring = Duration::ZERO;
        let mut is_failing = false;
        let all: Vec<_> = with_letters(&catalog).collect();
        for (collection, letters) in all {
            let start = Instant::now();
            let size = data::size_if_primary(&cx.router, letters).await;
            measuring += start.elapsed();
            let outcome = match size {
                Ok(Some(bytes)) if bytes > MIN_CAP => enforce(cx, collection, letters, bytes).await,
                other => other.map(drop).map_err(Into::into),
            };
            if let (Err(error), false) = (&outcome, was_failing) {
                tracing::warn!("cannot keep {} under its cap just now: {error}", letters.name);
            }
            is_failing |= outcome.is_err();
        }
        (rest, was_failing) =
            ((measuring * IDLE_RATIO).clamp(POLL_INTERVAL, MAX_POLL_INTERVAL), is_failing);
    }
}

async fn enforce(cx: &Context, owner: &Collection, letters: &Collection, bytes: u64) -> Result<()> {
    let LetterCap { max_bytes: cap, drops_oldest, .. } =
        read_caps(cx, ReadFrom::Primary).await?.of(owner, None);
    if bytes <= cap || !drops_oldest {
        return Ok(());
    }
    let mut dropped = 0;
    // The spare tenth saves sorting them all again for each new letter.
    let outcome = drop_oldest(cx, letters, cap - cap / 10, &mut dropped).await;
    if dropped > 0 {
        let name = &letters.name;
        let cap = HumanBytes(cap);
        tracing::warn!("dropped the {dropped} oldest dead letters of {name}, to fit in {cap}");
    }
    outcome
}

/// Keeps the newest letters that fit in `room`.
async fn drop_oldest(
    cx: &Context,
    letters: &Collection,
    room: u64,
    dropped: &mut u64,
) -> Result<()> {
    // A migration's letters have no time and so go first, since MongoDB still has their
    // documents. Letters that hold an overwritten reading are its only copy, so they go last.
    // A producer
    // whose clock is ahead must not push everyone else's out.
    let is_ahead = bson!({ "$gt": ["$_id.timestamp", { "$add": ["$$NOW", 3_600_000] }] });
    let newest_first = vec![
        bson!({ "$project": {"bytes": {"$bsonSize": "$$ROOT"}, "isAhead": is_ahead} }),
        bson!({ "$sort": {"_id.displaced": -1, "isAhead": 1, "_id.timestamp": -1, "_id": -1} }),
    ];
    let mut cursor = cx.queries.aggregate(Request::new(letters.name.clone(), newest_first)).await?;
    let (mut seen, mut page, mut page_bytes) = (0, Vec::new(), 0);
    while let Some(batch) = cursor.next_batch().await? {
        for mut letter in batch {
            let bytes = letter.get_i32("bytes").unwrap_or(0) as u64;
            // A letter that could never fit is dropped without pushing older ones out.
            if bytes <= room {
                seen += bytes;
                if seen <= room {
                    continue;
                }
            }
            page.extend(letter.remove("_id"));
            page_bytes += bytes;
            if page.len() == PAGE_LETTERS || page_bytes >= PAGE_BYTES {
                *dropped += drop_page(cx, letters, std::mem::take(&mut page)).await?;
                page_bytes = 0;
            }
        }
    }
    if !page.is_empty() {
        *dropped += drop_page(cx, letters, page).await?;
    }
    Ok(())
}

/// Counts letters and then deletes them, so a crash in between counts too many, never too few.
async fn drop_page(cx: &Context, letters: &Collection, ids: Vec<Bson>) -> Result<u64> {
    let counted = ids.len() as i64;
    record(cx, letters, doc! { "$inc": {"dropped": counted} }).await?;
    let outcome = replay::delete_letters(cx, &letters.name, ids).await;
    let spared = match &outcome {
        Ok(deleted) => counted - *deleted as i64,
        Err(error) if error.kind == Kind::Unavailable => counted,
        Err(_) => 0,
    };
    if spared > 0 {
        record(cx, letters, doc! { "$inc": {"dropped": -spared} }).await?;
    }
    outcome
}

async fn record(cx: &Context, collection: &Collection, mut update: Document) -> Result<()> {
    update.insert("$setOnInsert", doc! { "collection": collection.name.as_str() });
    let filter = doc! { "_id": i64::from(collection.id.0) };
    let edit = Edit { filter, update: Some(update.into()), upsert: true, ..Edit::default() };
    edits::edit(cx, &LetterCaps::COLLECTION.parse()?, edit).await.map(drop)
}

async fn read_caps(cx: &Context, from: ReadFrom) -> Result<LetterCaps> {
    let name = LetterCaps::COLLECTION.parse()?;
    let mut caps = LetterCaps::default();
    // A query would wait for the catalog to confirm that it is missing.
    if cx.router.latest_or_cached_catalog().await.collection(&name).is_none() {
        return Ok(caps);
    }
    let mut request = Request::new(name, Vec::new());
    request.read_from = from;
    caps.add(queries::all(cx, request).await?);
    Ok(caps)
}
