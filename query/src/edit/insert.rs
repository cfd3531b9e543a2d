//! Inserts that refuse an `_id` which is taken.

use bson::Document;
use sonde_cluster::{OnMismatch, Router, Swap, SwapOptions, data};
use sonde_model::Namespace;

use super::{ensure_plain, storable};
use crate::Queries;
use crate::error::{Error, ErrorKind, Result};
use crate::write::duplicate_key;

impl Queries {
    /// Inserts into a plain collection, which is created if it is missing, within `router`'s
    /// deadline and with its write concern. Returns how many documents were stored, and the index
    /// of each that was refused, with the reason. If `ordered`, it stops at the first of those.
    pub async fn insert(
        &self,
        router: &Router,
        name: &Namespace,
        documents: Vec<Document>,
        ordered: bool,
    ) -> Result<(usize, Vec<(usize, Error)>), Error> {
        let encode = move || {
            let (mut swaps, mut indexes, mut failures) = (Vec::new(), Vec::new(), Vec::new());
            for (at, document) in documents.into_iter().enumerate() {
                match storable(document).and_then(|new| Ok(Swap::insert(new)?)) {
                    Ok(swap) => {
                        swaps.push(swap);
                        indexes.push(at);
                    }
                    Err(error) if ordered => return (swaps, indexes, vec![(at, error)]),
                    Err(error) => failures.push((at, error)),
                }
            }
            (swaps, indexes, failures)
        };
        let (swaps, indexes, mut failures) = self.threads.run(encode).await?;
        if swaps.is_empty() {
            return Ok((0, failures));
        }
        let on_mismatch = if ordered { OnMismatch::Stop } else { OnMismatch::Skip };
        let taken = insert_new(router, name, &swaps, on_mismatch).await?;
        let mut stored = swaps.len() - taken.len();
        if let (true, Some(&first)) = (ordered, taken.first()) {
            stored = first;
            failures.clear();
        }
        failures
            .extend(taken.iter().map(|&at| (indexes[at], duplicate_key(name, &swaps[at].id()))));
        failures.sort_by_key(|failure| failure.0);
        Ok((stored, failures))
    }
}

/// Returns the indexes of the inserts whose `_id`s are taken.
pub(super) async fn insert_new(
    router: &Router,
    name: &Namespace,
    inserts: &[Swap],
    on_mismatch: OnMismatch,
) -> Result<Vec<usize>> {
    let options = SwapOptions { on_mismatch, guard: None };
    let insert = || async {
        let collection = ensure_plain(router, name).await?;
        Ok(data::swap_documents(router, &collection, inserts, options).await?)
    };
    let outcome: Result<_> = insert().await;
    match outcome {
        // It was dropped through another node, which the cached catalog did not show.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            router.latest_catalog().await?;
            insert().await
        }
        outcome => outcome,
    }
}
