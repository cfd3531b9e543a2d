//! Stores the dead letters that now pass, and then deletes them.

use bson::{Bson, Document, bson, doc};
use sonde_ingest::{Reason, Replay};
use sonde_model::Namespace;
use sonde_query::{Edit, Request};

use super::{Context, blocking_within, edits, queries, write};
use crate::access::Right;
use crate::documents::{from_rows, json_object, to_json};
use crate::error::Result;
use crate::v1::{self, ReplayDeadLettersRequest, ReplayDeadLettersResponse};

/// How many letters one write, and the delete after it, cover. Their `_id`s must fit in one filter.
const PAGE_LETTERS: usize = 1_000;
const PAGE_BYTES: usize = 4 << 20;
const PREVIEW_ROWS: usize = 10;

/// A letter is deleted only once its rows are durable, and storing them again changes nothing,
/// so a replay may be cut short or repeated at any point.
pub async fn run(
    cx: &Context,
    request: ReplayDeadLettersRequest,
) -> Result<ReplayDeadLettersResponse> {
    let name = &request.collection.parse()?;
    let filter = json_object("the filter", &request.filter_json, r#"{"partition": 0}"#)?;
    let is_dry_run = request.dry_run;
    let options = request.try_into()?;
    cx.rights.allow(Right::Write, name)?;
    let collection = cx.collection(name).await?;
    let mut replay = Replay::new(&cx.router.catalog(), &collection, options)?;
    // In order of `_id`, which is the order of each partition.
    let request = Request::new(name.rejected(), vec![bson!({ "$match": filter })]);
    let mut cursor = queries::aggregate(cx, request).await?;
    let mut preview = Vec::new();
    let mut waiting = Vec::<Document>::new().into_iter();
    let mut is_read = false;
    let reserved = write::admit(cx, PAGE_BYTES).await?;
    while !is_read {
        let (mut page, mut bytes) = (Vec::new(), 0);
        // The pieces of a long message stay together.
        let mut continues = false;
        while (continues || page.len() < PAGE_LETTERS && bytes < PAGE_BYTES) && !is_read {
            match waiting.next() {
                Some(letter) => {
                    bytes += kept_bytes(&letter);
                    continues = letter.get_bool("continues").unwrap_or(false);
                    page.push(letter);
                }
                None => match cursor.next_batch().await? {
                    Some(batch) => waiting = batch.into_iter(),
                    None => is_read = true,
                },
            }
        }
        // Joining the pieces copies them.
        reserved.grow_to(2 * bytes).await;
        let decoded;
        (decoded, replay) =
            blocking_within(&reserved, move || (replay.decode(&page), replay)).await?;
        for (rows, settled) in decoded? {
            if is_dry_run {
                preview.extend(from_rows(rows).take(PREVIEW_ROWS - preview.len()));
            } else {
                if !rows.is_empty() {
                    write::rows(cx, &collection, rows).await?;
                }
                fail::fail_point!("replay-before-delete");
                delete_letters(cx, &name.rejected(), settled).await?;
            }
        }
    }
    let report = replay.report;
    let reason = |Reason { example, letters }| v1::DeadLetterReason { reason: example, letters };
    Ok(ReplayDeadLettersResponse {
        replayed: report.replayed,
        stored: report.stored,
        kept: report.kept.ranked().into_iter().map(reason).collect(),
        orphaned_topics: report.orphaned_topics.into_iter().collect(),
        preview_json: preview.into_iter().map(|row| to_json(row, true)).collect(),
    })
}

/// Returns how many were still there.
pub(super) async fn delete_letters(
    cx: &Context,
    letters: &Namespace,
    ids: Vec<Bson>,
) -> Result<u64> {
    if ids.is_empty() {
        return Ok(0);
    }
    let edit = Edit { filter: doc! { "_id": {"$in": ids} }, multi: true, ..Edit::default() };
    Ok(edits::edit(cx, letters, edit).await?.modified)
}

fn kept_bytes(letter: &Document) -> usize {
    ["bytes", "key"].iter().flat_map(|field| letter.get_binary_generic(field)).map(Vec::len).sum()
}
