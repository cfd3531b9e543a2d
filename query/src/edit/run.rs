//! Reads, rewrites and swaps, again for each document that someone else changed first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, DateTime, Document};
use sonde_cluster::clock::Instant;
use sonde_cluster::data;
use sonde_cluster::{Collection, Router};
use sonde_model::Namespace;

use super::rewrite::{Proposal, Rewrite};
use super::{Edit, Edited, duplicate, editable, ensure_editable};
use crate::Queries;
use crate::error::{Error, ErrorKind, Result};
use crate::expression::Variables;
use crate::lifetime::TimeLimit;
use crate::plan::Work;
use crate::run::{Cursor, Owned, Terms};
use crate::value::document_footprint;

/// Of documents that are read before any is changed, and of swaps before they are sent.
const BATCH_BYTES: usize = 4 << 20;
/// What an edit of one document is taken to hold.
const SINGLE_EDIT_BYTES: usize = 256 << 10;
/// How long it goes on losing a document to other writers.
const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const WRITE_CONFLICT: i32 = 112;

impl Queries {
    /// Updates or deletes documents or readings, within `router`'s deadline and with its write
    /// concern. After an error, those that were changed before it stay changed.
    pub async fn edit(
        &self,
        router: &Router,
        name: &Namespace,
        edit: Edit,
    ) -> Result<Edited, Error> {
        let deadline = router.deadline();
        let limit = deadline.map(|end| {
            let left = end.saturating_duration_since(Instant::now());
            TimeLimit { end, given: Duration::from_millis(left.as_millis() as u64) }
        });
        let queries = Self { router: router.clone(), ..self.clone() };
        let context =
            Owned::new(&queries, name.clone(), Terms { limit, deadline, ..Terms::default() });
        let bytes = if edit.multi { BATCH_BYTES } else { SINGLE_EDIT_BYTES };
        let _reserved = context.lifetime.in_time(self.admission.reserve(bytes)).await?;
        let now = Some(DateTime::now().into());
        let variables = Variables::within(context.lifetime.clone()).with_constant("NOW", now);
        let rewrite = Arc::new(self.threads.run(move || Rewrite::parse(edit, variables)).await??);
        let mut run = Run { context, rewrite, edited: Edited::default() };
        let mut outcome = Box::pin(run.all()).await;
        if outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound) {
            // It was dropped through another node, which the cached catalog did not show.
            router.sync().await?;
            outcome = Box::pin(run.all()).await;
        }
        let made = if run.rewrite.edit.is_dry_run { 0 } else { run.edited.modified };
        outcome.map(|()| run.edited).map_err(|error| after(made, error))
    }
}

/// An error that came after `made` changes, which stay.
fn after(made: u64, error: Error) -> Error {
    let why = match (error.kind(), made) {
        // The router's advice is for inserts.
        (ErrorKind::OutcomeUnknown, _) => format!(
            "{}. At least {made} of the matches were changed; look at them before repeating an \
             $inc, $mul or $push",
            error.to_string().trim_end_matches(". Sending readings again is harmless")
        ),
        (_, 0) => return error,
        _ => format!("only {made} of the matches were changed: {error}"),
    };
    match error.kind() {
        ErrorKind::Unavailable => sonde_cluster::Error::OutcomeUnknown(why).into(),
        kind => Error::new(kind, error.code(), why),
    }
}

pub(super) struct Run {
    pub context: Owned,
    pub rewrite: Arc<Rewrite>,
    pub edited: Edited,
}

impl Run {
    async fn all(&mut self) -> Result<()> {
        let (router, name) = (self.context.router.clone(), self.context.collection.clone());
        let (mut rivalry, mut taken) = (Rivalry::new(), None);
        loop {
            if let Some(collection) = editable(&router, &name).await?
                && !self.matches(&collection).await?
            {
                rivalry.pause(&name).await?;
                continue;
            } else if self.edited.matched > 0
                || !self.rewrite.edit.upsert
                || self.rewrite.edit.is_dry_run
            {
                return Ok(());
            }
            let rewrite = self.rewrite.clone();
            let upsert = self.context.threads.run(move || rewrite.upsert()).await??;
            let Some(Proposal { id, swap, returned }) = upsert else { return Ok(()) };
            let collection = ensure_editable(&router, &name).await?;
            if data::swap_documents(&router, &collection, &[swap], true).await?.is_empty() {
                (self.edited.upserted, self.edited.document) = (Some(id), returned);
                return Ok(());
            }
            // A rival's upsert may have come first, and then its document matches now.
            if let Some(id) = taken.replace(id) {
                return Err(duplicate(&name, &id));
            }
        }
    }

    /// Edits what matches. Returns false if it lost its only document, and must choose again.
    async fn matches(&mut self, collection: &Collection) -> Result<bool> {
        if let Some(spec) = &collection.spec {
            return Box::pin(self.readings(collection, spec)).await;
        }
        let mut candidates = self.open(None).await?;
        while let Some(batch) = next_batch(&mut candidates).await? {
            let (mut lost, mut rivalry) = (self.change(collection, batch).await?, Rivalry::new());
            if !self.rewrite.edit.multi {
                return Ok(lost.is_empty());
            }
            while !lost.is_empty() {
                rivalry.pause(&collection.name).await?;
                let mut again = self.open(Some(std::mem::take(&mut lost))).await?;
                while let Some(batch) = next_batch(&mut again).await? {
                    lost.extend(self.change(collection, batch).await?);
                }
            }
        }
        Ok(true)
    }

    pub async fn open(&self, among: Option<Vec<Bson>>) -> Result<Cursor> {
        let work = Work::Pipeline(self.rewrite.candidates(among), self.rewrite.variables.clone());
        Cursor::open(self.context.target(self.context.collection.clone()), work).await
    }

    /// Returns the `_id`s of the documents that were no longer as they were read.
    async fn change(
        &mut self,
        collection: &Collection,
        mut rest: VecDeque<Document>,
    ) -> Result<Vec<Bson>> {
        let mut lost = Vec::new();
        while !rest.is_empty() {
            let rewrite = self.rewrite.clone();
            let propose = move || (propose(&rewrite, &mut rest), rest);
            let (proposals, outcome);
            ((proposals, outcome), rest) = self.context.threads.run(propose).await?;
            let (mut swaps, mut ids) = (Vec::new(), Vec::new());
            for Proposal { id, swap, returned } in proposals {
                self.edited.document = returned;
                if swap.is_idle() {
                    self.edited.matched += 1;
                } else {
                    swaps.push(swap);
                    ids.push(id);
                }
            }
            let unmet = match self.rewrite.edit.is_dry_run {
                true => Vec::new(),
                false => {
                    data::swap_documents(&self.context.router, collection, &swaps, false).await?
                }
            };
            let made = (swaps.len() - unmet.len()) as u64;
            self.edited.matched += made;
            self.edited.modified += made;
            if !unmet.is_empty() {
                self.edited.document = None;
            }
            lost.extend(unmet.into_iter().map(|at| std::mem::take(&mut ids[at])));
            // As in MongoDB, what came before a failure is stored.
            outcome?;
        }
        Ok(lost)
    }
}

/// Takes documents from the front until it has a batch of swaps, or one fails.
fn propose(rewrite: &Rewrite, documents: &mut VecDeque<Document>) -> (Vec<Proposal>, Result<()>) {
    let (mut proposals, mut bytes) = (Vec::new(), 0);
    while bytes < BATCH_BYTES
        && let Some(old) = documents.pop_front()
    {
        match rewrite.variables.check().and_then(|()| rewrite.change(old)) {
            Ok(proposal) => {
                bytes += proposal.swap.bytes();
                proposals.push(proposal);
            }
            Err(error) => return (proposals, Err(error)),
        }
    }
    (proposals, Ok(()))
}

/// Joins a cursor's batches, since each batch of swaps waits for a disk.
pub(super) async fn next_batch(cursor: &mut Cursor) -> Result<Option<VecDeque<Document>>> {
    let (mut batch, mut bytes) = (VecDeque::new(), 0);
    while bytes < BATCH_BYTES
        && let Some(documents) = cursor.next_batch().await?
    {
        bytes += documents.iter().map(document_footprint).sum::<usize>();
        batch.extend(documents);
    }
    Ok((!batch.is_empty()).then_some(batch))
}

/// Spreads out writers that want the same document.
pub(crate) struct Rivalry {
    since: Option<Instant>,
    longest: Duration,
}

impl Rivalry {
    pub fn new() -> Self {
        Self { since: None, longest: Duration::from_millis(2) }
    }

    pub async fn pause(&mut self, name: &Namespace) -> Result<()> {
        if self.since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            let message = format!(
                "other writers kept changing a document of {name} first for {PATIENCE:?}; try \
                 again, or spread the writes over more documents"
            );
            return Err(Error::new(ErrorKind::Conflict, WRITE_CONFLICT, message));
        }
        tokio::time::sleep(self.longest.mul_f64(rand::random())).await;
        self.longest = LONGEST_PAUSE.min(2 * self.longest);
        Ok(())
    }
}
