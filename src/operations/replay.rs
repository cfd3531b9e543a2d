//! Stores the dead letters that now pass, and then deletes them.

use bson::{Bson, Document, bson, doc};
use sonde_ingest::{Replay, ReplayOptions, ReplayReport, Rows};
use sonde_model::Namespace;
use sonde_query::{Edit, Request};

use super::{Operations, Result, blocking_within};
use crate::access::Right;

/// What one write, and the delete after it, take on. Their `_id`s must fit in one filter.
const PAGE_LETTERS: usize = 1_000;
const PAGE_BYTES: usize = 4 << 20;
const PREVIEW_ROWS: usize = 10;

pub struct Replayed {
    pub report: ReplayReport,
    /// A dry run's first rows.
    pub preview: Vec<Document>,
}

impl Operations {
    /// A letter is deleted only once its rows are durable, and storing them again changes nothing,
    /// so a replay may be cut short or repeated at any point.
    pub async fn replay(
        &self,
        name: &Namespace,
        filter: Document,
        options: ReplayOptions,
        is_dry_run: bool,
    ) -> Result<Replayed> {
        self.allow(Right::Write, name)?;
        let collection = self.collection(name).await?;
        let mut replay = Replay::new(&self.router.catalog(), &collection, options)?;
        // In order of `_id`, which is the order of each partition.
        let request = Request::new(name.rejected(), vec![bson!({ "$match": filter })]);
        let mut cursor = self.aggregate(request).await?;
        let (mut preview, mut waiting) = (Vec::new(), Vec::<Document>::new().into_iter());
        let mut is_read = false;
        let reserved = self.admit_write(PAGE_BYTES).await?;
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
                    preview.extend(first_rows(rows, PREVIEW_ROWS - preview.len()));
                } else {
                    if !rows.is_empty() {
                        self.write_rows(&collection, rows).await?;
                    }
                    fail::fail_point!("replay-before-delete");
                    self.delete_letters(&name.rejected(), settled).await?;
                }
            }
        }
        Ok(Replayed { report: replay.report, preview })
    }

    /// Returns how many were still there.
    pub(super) async fn delete_letters(&self, letters: &Namespace, ids: Vec<Bson>) -> Result<u64> {
        if ids.is_empty() {
            return Ok(0);
        }
        let edit = Edit { filter: doc! { "_id": {"$in": ids} }, multi: true, ..Edit::default() };
        Ok(self.edit(letters, edit).await?.modified)
    }
}

fn kept_bytes(letter: &Document) -> usize {
    ["bytes", "key"].iter().flat_map(|field| letter.get_binary_generic(field)).map(Vec::len).sum()
}

fn first_rows(rows: Rows, most: usize) -> Vec<Document> {
    match rows {
        Rows::Readings(batch) => (0..batch.len()).take(most).map(|it| batch.document(it)).collect(),
        Rows::Documents(documents) => documents.into_iter().take(most).collect(),
    }
}
