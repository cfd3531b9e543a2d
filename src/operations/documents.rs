//! Inserts in plain collections, and updates and deletes in any.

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
    /// Each document or reading changes atomically. Only an upsert creates a missing collection.
    pub async fn edit(&self, name: &Namespace, edit: Edit) -> Result<Edited> {
        self.allow(Right::Write, name)?;
        Ok(self.queries.edit(&self.router, name, edit).await?)
    }

    /// The outcome of each edit that was tried. Many share one commit.
    pub async fn edit_all(
        &self,
        name: &Namespace,
        edits: Vec<Edit>,
        ordered: bool,
    ) -> Vec<Result<Edited>> {
        if let Err(refusal) = self.allow(Right::Write, name) {
            return vec![Err(refusal); edits.len()];
        }
        let outcomes = self.queries.edit_all(&self.router, name, edits, ordered).await;
        outcomes.into_iter().map(|outcome| Ok(outcome?)).collect()
    }
}
