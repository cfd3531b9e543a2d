//! Runs one statement: finds its matches, computes their changes, and upserts if there were none.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, doc};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Collection, OnMismatch, Router, Swap};
use sonde_model::{Expiry, Namespace, ReadingsSpec, key, value};

use super::insert::insert_new;
use super::statement::Statement;
use super::{Edit, Edited, find_writable};
use crate::Queries;
use crate::error::{Error, ErrorKind, Result};
use crate::lifetime::TimeLimit;
use crate::plan::Query;
use crate::run::{Context, ContextGuard, Cursor, QueryOptions};
use crate::value::date;
use crate::write::{
    BATCH_BYTES, ChangeSet, ConflictBackoff, Conflicts, Mutation, Row, Writer, after_partial_write,
    duplicate_key, open_rows, read_batch,
};

/// The memory that an edit of one document reserves.
const SINGLE_EDIT_BYTES: usize = 256 << 10;

impl Queries {
    /// Updates or deletes documents or readings, within `router`'s deadline and with its write
    /// concern. After an error, those that were changed before it stay changed.
    pub async fn edit(
        &self,
        router: &Router,
        name: &Namespace,
        edit: Edit,
    ) -> Result<Edited, Error> {
        let context = edit_context(self, router, name);
        let bytes = if edit.multi { BATCH_BYTES } else { SINGLE_EDIT_BYTES };
        let _reserved = context.lifetime.in_time(self.admission.reserve(bytes)).await?;
        let mut run = Run::new(&context, parse(edit, &context).await?);
        let mut writer = Writer::new(&context);
        let mut outcome = Box::pin(run.edit_or_upsert(&mut writer)).await;
        if outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound) {
            // It was dropped through another node, which the cached catalog did not show.
            router.latest_catalog().await?;
            outcome = Box::pin(run.edit_or_upsert(&mut writer)).await;
        }
        run.edited.add_modified(writer.applied);
        let changed = if run.statement.edit.is_dry_run { 0 } else { run.edited.modified };
        outcome.map(|()| run.edited).map_err(|error| with_count(error, changed))
    }
}

pub(super) fn edit_context(queries: &Queries, router: &Router, name: &Namespace) -> ContextGuard {
    let deadline = router.deadline();
    let limit = deadline.map(|end| {
        let left = end.saturating_duration_since(Instant::now());
        TimeLimit { end, given: Duration::from_millis(left.as_millis() as u64) }
    });
    let queries = Queries { router: router.clone(), ..queries.clone() };
    ContextGuard::new(
        &queries,
        name.clone(),
        QueryOptions { limit, deadline, ..QueryOptions::default() },
    )
}

pub(super) async fn parse(edit: Edit, context: &Context) -> Result<Arc<Statement>> {
    let lifetime = context.lifetime.clone();
    context.threads.run(move || Statement::parse(edit, lifetime).map(Arc::new)).await?
}

/// Adds to an error how many rows were `changed` before it.
pub(super) fn with_count(error: Error, changed: u64) -> Error {
    let message = match (error.kind(), changed) {
        (ErrorKind::OutcomeUnknown, _) => format!(
            "{error}. At least {changed} of the matches were changed; look at them before \
             repeating an $inc, $mul or $push"
        ),
        (_, 0) => return error,
        _ => format!("only {changed} of the matches were changed: {error}"),
    };
    after_partial_write(&error, message)
}

pub(super) struct Run<'a> {
    pub context: &'a Context,
    pub statement: Arc<Statement>,
    /// `None` for a plain collection.
    pub spec: Option<ReadingsSpec>,
    /// Its counts lack the changes that the writer has applied.
    pub edited: Edited,
}

impl<'a> Run<'a> {
    pub fn new(context: &'a Context, statement: Arc<Statement>) -> Self {
        Self { context, statement, spec: None, edited: Edited::default() }
    }

    async fn edit_or_upsert(&mut self, writer: &mut Writer<'_>) -> Result<()> {
        let Context { router, collection: name, .. } = self.context;
        let mut is_retry = false;
        loop {
            if let Some(collection) = find_writable(router, name).await? {
                self.spec.clone_from(&collection.spec);
                self.edit_matches(&collection, writer).await?;
            }
            let edit = &self.statement.edit;
            if self.edited.matched + writer.applied > 0 || !edit.upsert || edit.is_dry_run {
                return Ok(());
            }
            let statement = self.statement.clone();
            let upsert = move || -> Result<_> {
                let Some(new) = statement.upserted()? else { return Ok(None) };
                Ok(Some((statement.returned(None, Some(&new))?, Swap::insert(new)?)))
            };
            let Some((returned, insert)) = self.context.threads.run(upsert).await?? else {
                return Ok(());
            };
            let id = insert.id();
            if insert_new(router, name, &[insert], OnMismatch::Stop).await?.is_empty() {
                self.edited.upserted = Some(id);
                self.edited.document = returned;
                return Ok(());
            } else if is_retry {
                return Err(duplicate_key(name, &id));
            }
            // Another writer's upsert may have come first, and then its document matches now.
            is_retry = true;
        }
    }

    async fn edit_matches(
        &mut self,
        collection: &Collection,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        let expiry = Box::pin(self.edit_expired(collection, Expiry::NONE)).await?;
        let changes = if !self.statement.edit.multi {
            self.compute_first().await?
        } else if self.spec.is_some() {
            // Readings are all computed before any is changed. So the query can start again if it
            // loses a shard, an update that fails on one changes none, and no `$inc` meets its result.
            let changes = self.compute(ReadSet::Matches).await?;
            // The query may have been planned by later watermarks, and so have left an hour out.
            Box::pin(self.edit_expired(collection, expiry)).await?;
            changes
        } else {
            let mut cursor = self.open(&ReadSet::Matches).await?;
            while let Some(batch) = read_batch(&mut cursor, BATCH_BYTES).await? {
                let changes = self.compute_batch(batch).await?;
                writer.write(collection, changes, self).await?;
            }
            return Ok(());
        };
        writer.write(collection, changes, self).await
    }

    /// Computes the change to the statement's first match.
    async fn compute_first(&mut self) -> Result<ChangeSet> {
        let name = &self.context.collection;
        let mut backoff = ConflictBackoff::default();
        loop {
            let query =
                Query::new(self.statement.first_matches(1), self.statement.variables.clone());
            let mut cursor = Cursor::open(self.context.target(name.clone()), query).await?;
            let mut first = read_batch(&mut cursor, BATCH_BYTES).await?.unwrap_or_default();
            let Some(reading) = first.pop_if(|_| self.spec.is_some()) else {
                return self.compute_batch(first).await;
            };
            // Only a pipeline can sort, and only a second query gives the reading's exact time.
            let matched = self.edited.matched;
            let changes = self.compute(ReadSet::Reading(reading)).await?;
            if changes.count > 0 || self.edited.matched > matched {
                return Ok(changes);
            }
            backoff.wait(name).await?;
        }
    }

    /// Computes the changes to all the rows in `read_set`.
    async fn compute(&mut self, read_set: ReadSet) -> Result<ChangeSet> {
        let mut cursor = self.open(&read_set).await?;
        let read_set = Arc::new(read_set);
        let mut evaluator = Evaluator::new(self, read_set.clone());
        loop {
            evaluator = match cursor.next_batch().await {
                Ok(Some(batch)) => self.context.threads.run(|| evaluator.add_all(batch)).await??,
                Ok(None) => return Ok(evaluator.finish(&mut self.edited)),
                Err(_) => {
                    cursor.recover().await.map(|()| Evaluator::new(self, read_set.clone()))?
                }
            };
        }
    }

    async fn compute_batch(&mut self, batch: Vec<Document>) -> Result<ChangeSet> {
        let evaluator = Evaluator::new(self, Arc::new(ReadSet::Matches));
        let evaluator = self.context.threads.run(|| evaluator.add_all(batch)).await??;
        Ok(evaluator.finish(&mut self.edited))
    }

    async fn open(&self, read_set: &ReadSet) -> Result<Cursor> {
        let Self { context, statement, spec, .. } = self;
        let filter = read_set.filter(&statement.edit.filter, spec.as_ref());
        open_rows(context, &context.collection, spec.as_ref(), filter, &statement.variables).await
    }
}

impl Mutation for Run<'_> {
    /// A statement on one row chooses its first match anew, since that may be another by now.
    async fn recompute(&mut self, conflicts: Conflicts) -> Result<ChangeSet> {
        match self.statement.edit.multi {
            true => self.compute(ReadSet::Conflicts(conflicts)).await,
            false => self.compute_first().await,
        }
    }
}

/// Which of a statement's matches to read.
enum ReadSet {
    Matches,
    Conflicts(Conflicts),
    /// One that a pipeline has given. Others may share its millisecond.
    Reading(Document),
}

impl ReadSet {
    /// A filter that finds at least these rows, given the statement's `own`.
    fn filter(&self, own: &Document, spec: Option<&ReadingsSpec>) -> Document {
        let mut narrow = Document::new();
        match (self, spec) {
            (Self::Matches, _) | (Self::Reading(_), None) => return own.clone(),
            (Self::Conflicts(conflicts), None) => {
                narrow = doc! { "_id": { "$in": &conflicts.ids } }
            }
            (Self::Conflicts(Conflicts { keys, .. }), Some(spec)) => {
                let times = BTreeSet::from_iter(keys.iter().map(|key| date(key.1)));
                narrow.extend(one_of(&spec.time_field, times.into_iter().map(Bson::DateTime)));
                let devices = BTreeSet::from_iter(keys.iter().map(|key| &key.0));
                for (at, field) in spec.device_fields.iter().enumerate() {
                    let values = devices.iter().filter_map(|device| key::value_at(device, at));
                    narrow.extend(one_of(field, values));
                }
            }
            (Self::Reading(reading), Some(spec)) => {
                let value = |field| value::at(reading, field).cloned().unwrap_or(Bson::Null);
                return spec.identity().filter_map(|field| one_of(field, [value(field)])).collect();
            }
        }
        doc! { "$and": [narrow, own.clone()] }
    }

    /// Whether a row that passed [`Self::filter`] is one of them.
    fn includes(&self, row: &Row) -> bool {
        match self {
            Self::Matches => true,
            Self::Conflicts(conflicts) => conflicts.keys.contains(&row.key),
            // Bytes tell apart what `==` does not, and take NaN for itself.
            Self::Reading(reading) => reading.to_vec().ok() == row.document.to_vec().ok(),
        }
    }
}

/// `None` if `$in` might not take the values literally.
fn one_of(field: &str, values: impl IntoIterator<Item = Bson>) -> Option<(String, Bson)> {
    let values = Vec::from_iter(values);
    let is_literal = !values.iter().any(|it| matches!(it, Bson::Document(_) | Bson::Undefined));
    is_literal.then(|| (field.to_owned(), doc! { "$in": values }.into()))
}

/// Turns a query's rows into changes, on a query thread.
struct Evaluator {
    statement: Arc<Statement>,
    read_set: Arc<ReadSet>,
    changes: ChangeSet,
    matched: u64,
    returned: Option<Document>,
}

impl Evaluator {
    fn new(run: &Run<'_>, read_set: Arc<ReadSet>) -> Self {
        let changes = match run.statement.edit.is_dry_run {
            true => ChangeSet::dry_run(run.spec.clone()),
            false => ChangeSet::new(run.spec.clone(), run.context),
        };
        Self { statement: run.statement.clone(), read_set, changes, matched: 0, returned: None }
    }

    /// A failure on a reading drops all the changes, and one on a document only those after it.
    fn add_all(mut self, batch: Vec<Document>) -> Result<Self> {
        if self.changes.failure.is_none() {
            match batch.into_iter().try_for_each(|document| self.add(document)) {
                Err(error) if self.changes.spec.is_some() => return Err(error),
                outcome => self.changes.failure = outcome.err(),
            }
        }
        Ok(self)
    }

    fn add(&mut self, document: Document) -> Result<()> {
        let old = Row::stored(document, self.changes.spec.as_ref())?;
        if self.read_set.includes(&old) && (self.matched == 0 || self.statement.edit.multi) {
            let new = self.statement.updated(&old, self.changes.spec.as_ref())?;
            self.returned = self.statement.returned(Some(&old.document), new.as_ref())?;
            self.changes.push(&old, new)?;
            self.matched += 1;
        }
        Ok(())
    }

    /// Counts the matches that need no write, which in a dry run is all of them.
    fn finish(self, edited: &mut Edited) -> ChangeSet {
        edited.matched += self.matched - self.changes.count;
        if self.statement.edit.is_dry_run {
            edited.add_modified(self.changes.count);
        }
        edited.document = self.returned;
        self.changes
    }
}
