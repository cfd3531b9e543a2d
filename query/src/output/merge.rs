//! `$merge`: each result meets the stored document with the same `on` fields, if there is one.
//!
//! It writes as an update does, a batch of results at a time. It reads their matches and computes
//! what each becomes, and the results whose match has changed meanwhile are tried again.

use std::sync::Arc;

use bson::{Bson, Document};
use foldhash::{HashMap, HashSet};
use sonde_cluster::data;
use sonde_model::{Namespace, OnConflict, ReadingsSpec, key, order};

use super::target::{Match, Matches, OnKey, Target};
use crate::error::{Error, Result, code};
use crate::plan::{Query, QueryKind};
use crate::run::{Context, Cursor};
use crate::stage::Update;
use crate::value::FieldPath;
use crate::write::{
    ChangeSet, Conflicts, DUPLICATE_KEY, Key, Mutation, Row, Writer, after_partial_write,
    duplicate_key, read_batch, with_id_first,
};

/// Matching on fields other than `_id` reads the whole target for each batch, so they are large.
const BATCH_BYTES: usize = 8 << 20;

pub struct Merge {
    pub into: Namespace,
    pub on: Option<Vec<FieldPath>>,
    pub when_matched: WhenMatched,
    pub when_not_matched: WhenNotMatched,
}

pub enum WhenMatched {
    /// The stage names none. Readings follow their collection's rule, and documents merge.
    Default,
    Merge,
    Replace,
    Keep,
    Fail,
    Update(Update),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenNotMatched {
    Insert,
    Discard,
    Fail,
}

impl Merge {
    /// Has readings bring their places in a broker, if they are written as readings and each stage
    /// passes them on whole. Otherwise equal pulses would become one, or land beside themselves.
    pub async fn with_origins(&self, mut query: Query, context: &Context) -> Result<Query> {
        let target = context.router.find(&self.into).await?;
        let follows_rule = self.follows_rule(target.as_ref().and_then(|it| it.spec.as_ref()));
        if follows_rule && query.stages.iter().all(keeps_origin) {
            query.kind = QueryKind::WithOrigins;
        }
        Ok(query)
    }

    /// Whether results are an ordinary write of readings, for which nothing needs to be read.
    fn follows_rule(&self, target: Option<&ReadingsSpec>) -> bool {
        self.when_not_matched == WhenNotMatched::Insert
            && matches!(
                (&self.when_matched, target.map(|spec| spec.on_conflict)),
                (WhenMatched::Default, Some(_)) | (WhenMatched::Merge, Some(OnConflict::Merge))
            )
    }

    pub async fn write(self, results: &mut Cursor) -> Result<()> {
        let target = Arc::new(Target::open(&self.into, self.on.clone(), results.context()).await?);
        let mut writer = Writer::new(&target.context);
        let outcome = Arc::new(self).write_all(results, &target, &mut writer).await;
        outcome.map_err(|error| match writer.applied {
            0 => error,
            stored => {
                let message = format!("$merge stored only {stored} of its documents: {error}");
                after_partial_write(&error, message)
            }
        })
    }

    async fn write_all(
        self: &Arc<Self>,
        results: &mut Cursor,
        target: &Arc<Target>,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        loop {
            match read_batch(results, BATCH_BYTES).await {
                Ok(Some(batch)) => self.write_batch(batch, target, writer).await?,
                Ok(None) => return Ok(()),
                Err(error) if writer.applied > 0 => return Err(error),
                Err(_) => results.recover().await?,
            }
        }
    }

    async fn write_batch(
        self: &Arc<Self>,
        results: Vec<Document>,
        target: &Arc<Target>,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        if self.follows_rule(target.spec.as_ref()) {
            let count = results.len() as u64;
            return target.write_readings(results).await.map(|()| writer.applied += count);
        }
        let results = results.into_iter().map(|result| target.normalize(result));
        let results = results.collect::<Result<_>>()?;
        let mut batch =
            MergeBatch { merge: self, target, results: Vec::new(), on_keys: HashMap::default() };
        let changes;
        (changes, batch.results) = batch.compute(results, Vec::new()).await?;
        if changes.count == 0 {
            return changes.failure.map_or(Ok(()), Err);
        }
        let collection = target.collection().await?;
        if target.spec.is_some() {
            let devices = HashSet::from_iter(batch.on_keys.keys().map(|key| &key.0[..]));
            data::create_initial_chunks(
                &target.context.router,
                &collection,
                Vec::from_iter(devices),
            )
            .await?;
        }
        writer.write(&collection, changes, &mut batch).await
    }

    /// Merges one result into `matches`. `taken_ids` are the keys of `_id`s that it may not insert.
    fn resolve(
        &self,
        new: &Document,
        target: &Target,
        matches: &mut Matches,
        taken_ids: &mut HashSet<Vec<u8>>,
    ) -> Result<()> {
        let key = target.key(new)?;
        let into = &self.into;
        if let Some(found) = matches.get_mut(&key) {
            if let Some(merged) = self.merged(found.current(), new, target)? {
                if target.spec.is_some() && target.key(&merged).ok().as_ref() != Some(&key) {
                    return Err(self.immutable("the device or time"));
                }
                found.new = Some(merged);
            }
            return Ok(());
        }
        let new = match self.when_not_matched {
            WhenNotMatched::Discard => return Ok(()),
            WhenNotMatched::Fail => {
                let fields = target.describe(new);
                bail!(13113, "$merge found no document of {into} with {fields}");
            }
            WhenNotMatched::Insert if target.spec.is_some() => new.clone(),
            WhenNotMatched::Insert => with_id_first(new.clone())?,
        };
        if let Some(id) = new.get("_id").filter(|_| target.is_searched())
            && !taken_ids.insert(key::of(id))
        {
            return Err(duplicate_key(into, id));
        }
        matches.insert(key, Match { old: Row::missing(Key::default()), new: Some(new) });
        Ok(())
    }

    /// What `old` becomes when `new` matches it, or `None` if it stays.
    fn merged(&self, old: &Document, new: &Document, target: &Target) -> Result<Option<Document>> {
        let mut merged = match &self.when_matched {
            WhenMatched::Keep => return Ok(None),
            WhenMatched::Fail => {
                let (into, fields) = (&self.into, target.describe(old));
                bail!(DUPLICATE_KEY, "duplicate key: {into} has a document with {fields}");
            }
            WhenMatched::Replace => new.clone(),
            WhenMatched::Default | WhenMatched::Merge => {
                old.clone().into_iter().chain(new.clone()).collect()
            }
            WhenMatched::Update(update) => {
                update.apply(old.clone(), new, &|| target.context.check())?
            }
        };
        if let Some(id) = old.get("_id") {
            let given: Option<Bson> = merged.insert("_id", id.clone());
            if given.is_some_and(|given| order::compare(&given, id).is_ne()) {
                return Err(self.immutable("the _id (leave _id out of the results)"));
            }
        }
        Ok(Some(merged))
    }

    fn immutable(&self, what: &str) -> Error {
        invalid!(
            code::IMMUTABLE_FIELD,
            "$merge cannot change {what} of a document of {}",
            self.into
        )
    }
}

/// The results that are being written.
struct MergeBatch<'a> {
    merge: &'a Arc<Merge>,
    target: &'a Arc<Target>,
    results: Vec<Document>,
    /// Of each row that has been proposed.
    on_keys: HashMap<Key, OnKey>,
}

impl MergeBatch<'_> {
    /// Gives `results` back, less the first that fails and those after it. An insert that lost to
    /// one of `conflicting_ids` may have met a document that is no match.
    async fn compute(
        &mut self,
        mut results: Vec<Document>,
        conflicting_ids: Vec<Bson>,
    ) -> Result<(ChangeSet, Vec<Document>)> {
        let (merge, target) = (self.merge.clone(), self.target.clone());
        let mut changes = ChangeSet::new(target.spec.clone(), &target.context);
        let mut taken_ids = HashSet::default();
        if target.is_searched() {
            // The guard must be older than the search.
            let guard = data::insert_guard(&target.context.router, &merge.into).await?;
            changes.options.guard = Some(guard);
            taken_ids = target.existing_ids(conflicting_ids).await?;
        }
        let mut matches = target.fetch(&results).await?;
        let compute = move || -> Result<_> {
            let failed = results.iter().position(|new| {
                changes.failure = merge.resolve(new, &target, &mut matches, &mut taken_ids).err();
                changes.failure.is_some()
            });
            results.truncate(failed.unwrap_or(results.len()));
            Ok((target.push_changes(matches, &mut changes)?, changes, results))
        };
        let (on_keys, changes, results) = self.target.context.threads.run(compute).await??;
        self.on_keys.extend(on_keys);
        Ok((changes, results))
    }
}

impl Mutation for MergeBatch<'_> {
    async fn recompute(&mut self, conflicts: Conflicts) -> Result<ChangeSet> {
        let lost =
            HashSet::from_iter(conflicts.keys.iter().filter_map(|key| self.on_keys.get(key)));
        let is_lost =
            |result: &&Document| self.target.key(result).is_ok_and(|it| lost.contains(&it));
        let results = self.results.iter().filter(is_lost).cloned().collect();
        Ok(self.compute(results, conflicts.ids).await?.0)
    }
}

/// Whether a stage passes on the field that holds an origin, and cannot see it.
fn keeps_origin(stage: &Bson) -> bool {
    const STAGES: [&str; 8] =
        ["$addFields", "$limit", "$lookup", "$match", "$set", "$skip", "$sort", "$unset"];
    let name = stage.as_document().and_then(|stage| stage.keys().next());
    name.is_some_and(|name| STAGES.contains(&name.as_str())) && !names_whole_document(stage)
}

fn names_whole_document(value: &Bson) -> bool {
    match value {
        Bson::String(text) => text == "$$ROOT" || text == "$$CURRENT",
        Bson::Array(items) => items.iter().any(names_whole_document),
        Bson::Document(fields) => fields.values().any(names_whole_document),
        _ => false,
    }
}
