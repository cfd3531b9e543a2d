//! Inserts in plain collections.

use bson::Document;
use sonde_model::Namespace;

use super::{Error, Operations, Result};

pub struct Inserted {
    pub stored: usize,
    /// Each refused document's place in the batch, ascending, and the reason.
    pub failures: Vec<(usize, Error)>,
}

impl Operations {
    /// Creates the collection if it is missing. A document replaces any with the same `_id`.
    pub async fn insert_documents(
        &self,
        name: &Namespace,
        documents: Vec<Document>,
        _ordered: bool,
    ) -> Result<Inserted> {
        let (collection, stored) =
            (self.router.ensure_collection(name, None).await?, documents.len());
        self.router.write_documents(&collection, documents).await?;
        Ok(Inserted { stored, failures: Vec::new() })
    }
}
