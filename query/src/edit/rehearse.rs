//! An edit that stores nothing, for the fuzzer and its property test.

use std::sync::Arc;
use std::time::Duration;

use bson::Document;

use super::Edit;
use super::rewrite::Rewrite;
use crate::Queries;
use crate::error::Error;
use crate::expression::{Scope, Variables};
use crate::lifetime::{Lifetime, TimeLimit};

impl Queries {
    /// Works out what becomes of each of `documents` that matches, and what an upsert would add.
    pub async fn rehearse(
        &self,
        edit: Edit,
        documents: Vec<Document>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let lifetime = Lifetime::new(TimeLimit::from_now(timeout, timeout), Arc::default());
        let rehearse = move || {
            let rewrite = Rewrite::parse(edit, Variables::within(Arc::new(lifetime)))?;
            let watch = || rewrite.variables.check();
            for document in documents {
                if rewrite.filter.matches_in(&Scope::cancellable(&document, &watch)?)? {
                    rewrite.change(document)?;
                }
            }
            rewrite.upsert().map(drop)
        };
        self.threads.run(rehearse).await?
    }
}
