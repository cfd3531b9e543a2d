//! Inserts that refuse an `_id` which is taken.

use bson::{Bson, Document};
use sonde_cluster::data;
use sonde_cluster::{Error as Cluster, Router, Swap};
use sonde_model::Namespace;

use super::{duplicate, ensure_editable, storable};
use crate::Queries;
use crate::error::{Error, Result};

impl Queries {
    /// Inserts into a plain collection, which is created if it is missing, on `router`'s terms.
    /// Returns how many documents were stored, and the places of those that were refused, with the
    /// reasons. If `ordered`, it stops at the first of those.
    pub async fn insert(
        &self,
        router: &Router,
        name: &Namespace,
        documents: Vec<Document>,
        ordered: bool,
    ) -> Result<(usize, Vec<(usize, Error)>), Error> {
        let Prepared { swaps, origins, mut failures } =
            self.threads.run(move || Prepared::new(documents, ordered)).await?;
        if swaps.is_empty() {
            return Ok((0, failures));
        }
        let collection = ensure_editable(router, name).await?;
        let taken = match data::swap_documents(router, &collection, &swaps, ordered).await {
            // It was dropped through another node, which the cached catalog did not show.
            Err(Cluster::NotFound(_)) => {
                router.sync().await?;
                let collection = ensure_editable(router, name).await?;
                data::swap_documents(router, &collection, &swaps, ordered).await?
            }
            outcome => outcome?,
        };
        let mut stored = swaps.len() - taken.len();
        if let (true, Some(&first)) = (ordered, taken.first()) {
            (stored, failures) = (first, Vec::new());
        }
        failures.extend(taken.iter().map(|&at| (origins[at].0, duplicate(name, &origins[at].1))));
        failures.sort_by_key(|failure| failure.0);
        Ok((stored, failures))
    }
}

#[derive(Default)]
struct Prepared {
    swaps: Vec<Swap>,
    /// Each swap's place among the documents, and its `_id`.
    origins: Vec<(usize, Bson)>,
    failures: Vec<(usize, Error)>,
}

impl Prepared {
    fn new(documents: Vec<Document>, ordered: bool) -> Self {
        let mut prepared = Self::default();
        for (at, document) in documents.into_iter().enumerate() {
            match storable(document).and_then(|(new, id)| Ok((Swap::insert(new)?, id))) {
                Ok((swap, id)) => {
                    prepared.swaps.push(swap);
                    prepared.origins.push((at, id));
                }
                Err(error) => prepared.failures.push((at, error)),
            }
            if ordered && !prepared.failures.is_empty() {
                break;
            }
        }
        prepared
    }
}
