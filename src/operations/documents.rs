//! Inserts in plain collections, and updates and deletes in any.

use bson::Document;
use sonde_model::Namespace;
use sonde_query::{Edit, Edited};

use super::{Error, Operations, Result};
use crate::access::Right;

pub struct Inserted {
    pub stored: usize,
    /// Each refused document's place in the batch, ascending, and the reason.
    pub failures: Vec<(usize, Error)>,
}

impl Operations {
    /// Creates the collection if it is missing, and refuses an `_id` that is taken, with code
    /// 11000. If `ordered`, nothing after the first failure is stored. It checks no rights.
    pub(super) async fn insert_documents(
        &self,
        name: &Namespace,
        documents: Vec<Document>,
        ordered: bool,
    ) -> Result<Inserted> {
        let (stored, failures) =
            self.queries.insert(&self.router, name, documents, ordered).await?;
        let failures = failures.into_iter().map(|(at, error)| (at, error.into())).collect();
        Ok(Inserted { stored, failures })
    }

    /// Each document or reading changes atomically. Only an upsert creates a missing collection.
    pub async fn edit(&self, name: &Namespace, edit: Edit) -> Result<Edited> {
        self.allow(Right::Write, name)?;
        Ok(self.queries.edit(&self.router, name, edit).await?)
    }
}
