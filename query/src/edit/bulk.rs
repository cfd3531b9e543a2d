//! Runs a command's statements in groups, so that many share one commit on each shard.
//!
//! Each statement of a group reads as usual, and writes to a buffer, where the later ones see its
//! changes. The group ends before a statement that fails or does not fit, and that one runs alone.
//! So errors are those of single statements, and come in order.
//!
//! A group's documents are committed all or none, and after a conflict its statements run alone.
//! Readings may lie on several shards, so there only the conflicting ones are computed again.
//! If that fails, the error is that statement's, and the rest of its group stays stored.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use bson::{Bson, Document};
use sonde_cluster::{Collection, OnMismatch, Router};
use sonde_model::{Expiry, MIN_TIME, Namespace, ReadingsSpec, TimeRange};

use super::run::{Run, edit_context, parse, with_count};
use super::statement::Statement;
use super::{Edit, Edited, ensure_plain, find_writable};
use crate::Queries;
use crate::error::{Error, ErrorKind, Result};
use crate::job::Deletion;
use crate::plan::{self, Query};
use crate::run::{Context, Cursor};
use crate::value::document_footprint;
use crate::write::{
    BATCH_BYTES, ChangeSet, Conflicts, Key, Mutation, Row, Writer, after_partial_write, id_key,
    id_of, open_rows, read_batch,
};

/// Each statement is tried on every buffered row, so a group's work grows with the square of this.
const MAX_GROUP: usize = 1000;

impl Queries {
    /// Runs updates, or deletes, in order, as [`Self::edit`] does. None of them returns a document
    /// or is a dry run. Gives the outcome of each that it tried. It stops after a failure if it is
    /// `ordered`, or if the later ones would fail alike.
    pub async fn edit_all(
        &self,
        router: &Router,
        name: &Namespace,
        mut edits: Vec<Edit>,
        ordered: bool,
    ) -> Vec<Result<Edited, Error>> {
        let mut outcomes: Vec<Result<Edited>> = Vec::new();
        // The statements before this are done, or were in a group that was not committed.
        let mut grouped = 0;
        while outcomes.len() < edits.len() {
            let at = outcomes.len();
            if at >= grouped && at + 1 < edits.len() {
                let context = edit_context(self, router, name);
                let mut group = Group { context: &context, statements: Vec::new() };
                outcomes.extend(Box::pin(group.run(self, &edits[at..])).await);
                grouped = at + group.statements.len();
            }
            if outcomes.len() == at {
                outcomes.push(self.edit(router, name, take(&mut edits[at])).await);
            }
            if outcomes[at..].iter().any(|it| it.as_ref().is_err_and(|it| ordered || fails_all(it)))
            {
                break;
            }
        }
        outcomes
    }
}

/// Whether an error is about the command or the cluster, and not about one statement.
fn fails_all(error: &Error) -> bool {
    use ErrorKind::{Cancelled, Deadline, DiskFull, OutcomeUnknown, Unavailable};
    matches!(error.kind(), Cancelled | Deadline | DiskFull | OutcomeUnknown | Unavailable)
}

/// Adds to an error how many `later` statements ran in spite of it.
fn with_later(error: Error, later: usize) -> Error {
    if later == 0 {
        return error;
    }
    let message =
        format!("{error}. The next {later} of the statements ran too, in the same commit");
    after_partial_write(&error, message)
}

struct Group<'a> {
    context: &'a Context,
    statements: Vec<Buffered>,
}

/// A statement whose changes are in the buffer.
struct Buffered {
    /// Only kept for readings, whose conflicts it must recompute.
    statement: Option<Arc<Statement>>,
    /// Each match, and whether the statement changed it.
    matches: Vec<(Key, bool)>,
    upserted: Option<Bson>,
}

impl Group<'_> {
    /// Gives the outcomes of the first of `edits`, or none if they must run alone.
    async fn run(&mut self, queries: &Queries, edits: &[Edit]) -> Vec<Result<Edited>> {
        let mut writer = Writer::new(self.context);
        let run = async {
            let reserve = queries.admission.reserve(BATCH_BYTES);
            let _reserved = self.context.lifetime.in_time(reserve).await?;
            let collection = find_writable(&self.context.router, &self.context.collection).await?;
            let changes = self.fill(collection.as_deref(), edits).await?;
            self.commit(collection, changes, &mut writer).await
        };
        let error = match run.await {
            Ok(all) => return all,
            Err(error) => with_count(error, writer.applied),
        };
        let is_late = matches!(error.kind(), ErrorKind::Deadline | ErrorKind::Cancelled);
        if !is_late && (writer.applied > 0 || error.kind() == ErrorKind::OutcomeUnknown) {
            let unknown = sonde_cluster::Error::OutcomeUnknown(error.to_string());
            return vec![Err(unknown.into()); self.statements.len()];
        }
        Vec::from_iter(fails_all(&error).then_some(Err(error)))
    }

    /// Buffers as many of `edits` as it can, and returns what they change between them.
    async fn fill(&mut self, collection: Option<&Collection>, edits: &[Edit]) -> Result<ChangeSet> {
        let context = self.context;
        let spec = collection.and_then(|it| it.spec.clone());
        let mut buffer = WriteBuffer { spec: spec.clone(), ..WriteBuffer::default() };
        for edit in edits.iter().take(MAX_GROUP) {
            let (statement, found) = match buffer.read(edit.clone(), context).await {
                Ok(Some(read)) => read,
                Err(error) if fails_all(&error) => return Err(error),
                _ => break,
            };
            let buffered;
            let add = move || (buffer.add(statement, found), buffer);
            (buffered, buffer) = context.threads.run(add).await?;
            let Ok(Some(buffered)) = buffered else { break };
            self.statements.push(buffered);
        }
        let mut changes = ChangeSet::new(spec, context);
        if changes.spec.is_none() {
            changes.options.on_mismatch = OnMismatch::Abort;
        }
        let diff = move || {
            for (stored, current) in buffer.rows.into_values() {
                changes.push(&stored, current)?;
            }
            Ok(changes)
        };
        context.threads.run(diff).await?
    }

    /// Gives no outcomes if the statements must run alone.
    async fn commit(
        &self,
        mut collection: Option<Arc<Collection>>,
        changes: ChangeSet,
        writer: &mut Writer<'_>,
    ) -> Result<Vec<Result<Edited>>> {
        let Context { router, collection: name, .. } = self.context;
        if collection.is_none() && changes.count > 0 {
            collection = Some(ensure_plain(router, name).await?);
        }
        let Some(collection) = collection else { return Ok(Vec::new()) };
        let conflicts = writer.commit(&collection, changes).await?.keys;
        if collection.spec.is_none() && !conflicts.is_empty() {
            return Ok(Vec::new());
        }
        let mut all = Vec::new();
        for Buffered { statement, matches, upserted } in &self.statements {
            let mut edited = Edited { upserted: upserted.clone(), ..Edited::default() };
            let mut lost = Conflicts::default();
            for (key, is_changed) in matches {
                if conflicts.contains(key) {
                    lost.keys.insert(key.clone());
                } else {
                    edited.matched += 1;
                    edited.modified += u64::from(*is_changed);
                }
            }
            if let Some(statement) = statement.clone().filter(|_| !lost.keys.is_empty()) {
                let spec = collection.spec.clone();
                let mut run = Run { context: self.context, statement, spec, edited };
                let applied = writer.applied;
                let rerun =
                    async { writer.write(&collection, run.recompute(lost).await?, &mut run).await };
                let outcome = rerun.await;
                edited = run.edited;
                edited.add_modified(writer.applied - applied);
                if let Err(error) = outcome {
                    if writer.applied == 0 || fails_all(&error) {
                        return Err(error);
                    }
                    let later = self.statements.len() - all.len() - 1;
                    all.push(Err(with_later(with_count(error, edited.modified), later)));
                    continue;
                }
            }
            all.push(Ok(edited));
        }
        Ok(all)
    }
}

/// The rows that a group has changed.
#[derive(Default)]
struct WriteBuffer {
    spec: Option<ReadingsSpec>,
    /// Each as it is stored, and as it is now. `None` if it is deleted.
    rows: BTreeMap<Key, (Row, Option<Document>)>,
    /// The memory of all the versions that the group has computed, and of its kept statements' `let`.
    bytes: usize,
}

impl WriteBuffer {
    /// Parses an edit, and reads its stored matches. `None` if it cannot join the group.
    async fn read(
        &self,
        edit: Edit,
        context: &Context,
    ) -> Result<Option<(Arc<Statement>, Vec<Document>)>> {
        let name = &context.collection;
        let statement = parse(edit, context).await?;
        let Statement { edit, variables, filter, .. } = &*statement;
        let mut cursor = if self.spec.is_none() && !edit.multi {
            // The first few may be in the buffer, and no longer match.
            let query = Query::new(statement.first_matches(self.rows.len() + 1), variables.clone());
            Cursor::open(context.target(name.clone()), query).await?
        } else {
            open_rows(context, name, self.spec.as_ref(), edit.filter.clone(), variables).await?
        };
        let found = read_batch(&mut cursor, BATCH_BYTES).await?.unwrap_or_default();
        // The watermarks are read last, since the query may have been planned by later ones.
        let expiry = context.router.catalog().collection(name).map(|it| it.retention().expiry);
        if let (Some(spec), Some(expiry)) = (&self.spec, expiry.filter(|it| *it != Expiry::NONE)) {
            let end = match edit.update {
                Some(_) => expiry.raw.start(),
                None => Deletion::unchecked_from(context, expiry)?,
            };
            let checked = TimeRange { first: MIN_TIME, last: end.saturating_sub(1) };
            if !plan::times(filter, &spec.time_field, checked).is_empty() {
                return Ok(None);
            }
        }
        Ok(cursor.next_batch().await?.is_none().then_some((statement, found)))
    }

    /// Applies a statement, given its stored matches. If it fails, or gives `None` since it cannot
    /// join the group, the rows are as they were.
    fn add(&mut self, statement: Arc<Statement>, found: Vec<Document>) -> Result<Option<Buffered>> {
        let Some(matches) = self.matches(&statement, found)? else { return Ok(None) };
        let mut buffered = Buffered { statement: None, matches: Vec::new(), upserted: None };
        let mut checked = ChangeSet::dry_run(self.spec.clone());
        let mut changed = Vec::new();
        if matches.is_empty()
            && let Some(new) = statement.upserted()?
        {
            let old = Row::missing(id_key(id_of(&new)));
            if self.spec.is_some() || self.rows.contains_key(&old.key) {
                return Ok(None);
            }
            buffered.upserted = Some(id_of(&new).clone());
            self.bytes += document_footprint(&new);
            checked.push(&old, Some(new.clone()))?;
            changed.push((old, Some(new)));
        }
        for old in matches {
            let new = statement.updated(&old, self.spec.as_ref())?;
            self.bytes += new.iter().chain([&old.document]).map(document_footprint).sum::<usize>();
            if self.bytes > BATCH_BYTES {
                break;
            }
            let is_changed = checked.push(&old, new.clone())?;
            buffered.matches.push((old.key.clone(), is_changed));
            changed.extend(is_changed.then_some((old, new)));
        }
        if self.spec.is_some() && !buffered.matches.is_empty() {
            self.bytes += document_footprint(&statement.edit.variables);
            buffered.statement = Some(statement);
        }
        if self.bytes > BATCH_BYTES {
            return Ok(None);
        }
        for (old, new) in changed {
            self.rows.entry(old.key.clone()).or_insert((old, None)).1 = new;
        }
        Ok(Some(buffered))
    }

    /// The current versions of the rows that a statement edits. `None` if only a query after the
    /// commit can tell which those are.
    fn matches(&self, statement: &Statement, found: Vec<Document>) -> Result<Option<Vec<Row>>> {
        let mut matches = BTreeMap::new();
        for document in found {
            let row = Row::stored(document, self.spec.as_ref())?;
            // Readings may share a key, and the buffer has room for only one of them.
            let shares_key = match self.rows.get(&row.key) {
                Some((stored, _)) => *stored != row,
                None => matches.insert(row.key.clone(), row).is_some(),
            };
            if shares_key {
                return Ok(None);
            }
        }
        for (key, (stored, current)) in &self.rows {
            if let Some(current) = current
                && statement.matches(current)?
            {
                let origin = stored.origin.clone();
                matches.insert(
                    key.clone(),
                    Row { key: key.clone(), document: current.clone(), origin },
                );
            }
        }
        let Edit { multi, sort, .. } = &statement.edit;
        let is_in_key_order = self.spec.is_none() && sort.is_empty();
        if !multi && !is_in_key_order && matches.len() > 1 {
            return Ok(None);
        }
        Ok(Some(matches.into_values().take(if *multi { usize::MAX } else { 1 }).collect()))
    }
}
