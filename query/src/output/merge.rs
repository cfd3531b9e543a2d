//! `$merge`: each result meets the stored document with the same `on` fields, if there is one.
//!
//! It writes as an update does. It reads a batch's matches, works out what each becomes, and has
//! the shard store that only if the match is still as it was read, or still missing. The results
//! whose match has changed meanwhile go round again.

use std::sync::Arc;

use bson::{Bson, Document};
use foldhash::HashSet;
use sonde_model::{Namespace, OnConflict, ReadingsSpec, key, order};

use super::target::{Match, Matches, Target};
use super::writes::Writes;
use crate::edit::{DUPLICATE_KEY, Rivalry, duplicate, with_id_first};
use crate::error::{Error, ErrorKind, Result, code};
use crate::plan::Work;
use crate::run::{Context, Cursor};
use crate::stage::Update;
use crate::value::{FieldPath, document_footprint};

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
    pub async fn with_origins(&self, work: Work, context: &Context) -> Result<Work> {
        let target = context.router.find(&self.into).await?;
        let follows_rule = self.follows_rule(target.as_ref().and_then(|it| it.spec.as_ref()));
        Ok(match work {
            Work::Pipeline(stages, variables)
                if follows_rule && stages.iter().all(keeps_origin) =>
            {
                Work::WithOrigins(stages, variables)
            }
            other => other,
        })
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
        let mut stored = 0;
        let outcome = Arc::new(self).write_all(results, &target, &mut stored).await;
        outcome.map_err(|error| {
            let why = format!("$merge stored only {stored} of its documents: {error}");
            match error.kind() {
                _ if stored == 0 => error,
                // That kind tells the caller that it is safe to run the pipeline again.
                ErrorKind::Unavailable => sonde_cluster::Error::OutcomeUnknown(why).into(),
                kind => Error::new(kind, error.code(), why),
            }
        })
    }

    /// Adds to `stored` as it goes, so that holds after an error too.
    async fn write_all(
        self: &Arc<Self>,
        results: &mut Cursor,
        target: &Arc<Target>,
        stored: &mut u64,
    ) -> Result<()> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        loop {
            let documents = match results.next_batch().await {
                Ok(Some(documents)) => documents,
                Ok(None) => break,
                Err(error) if *stored > 0 => return Err(error),
                Err(_) => {
                    results.recover().await?;
                    (batch, bytes) = (Vec::new(), 0);
                    continue;
                }
            };
            bytes += documents.iter().map(document_footprint).sum::<usize>();
            batch.extend(documents);
            if bytes >= BATCH_BYTES {
                self.write_batch(std::mem::take(&mut batch), target, stored).await?;
                bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { self.write_batch(batch, target, stored).await }
    }

    async fn write_batch(
        self: &Arc<Self>,
        results: Vec<Document>,
        target: &Arc<Target>,
        stored: &mut u64,
    ) -> Result<()> {
        if self.follows_rule(target.spec.as_ref()) {
            let count = results.len() as u64;
            return target.write_readings(results).await.map(|()| *stored += count);
        }
        let pending = results.into_iter().map(|result| target.normalize(result));
        let mut pending = pending.collect::<Result<Vec<_>>>()?;
        let mut rivalry = Rivalry::new();
        let mut refused_ids = Vec::new();
        // As in MongoDB, what came before a failure is stored.
        let mut failure = None;
        loop {
            let guard = target.insert_guard().await?;
            let taken_ids = target.existing_ids(refused_ids).await?;
            let matches = target.fetch(&pending).await?;
            let (merge, shared) = (self.clone(), target.clone());
            let resolve = move || {
                let resolved = merge.resolve_all(&mut pending, &shared, matches, taken_ids);
                (resolved, pending)
            };
            let resolved;
            (resolved, pending) = target.context.threads.run(resolve).await?;
            let (writes, failed) = resolved?;
            failure = failed.or(failure);
            let lost = writes.commit(target, guard, stored).await?;
            if lost.keys.is_empty() {
                return failure.map_or(Ok(()), Err);
            }
            pending.retain(|result| target.key(result).is_ok_and(|key| lost.keys.contains(&key)));
            refused_ids = lost.inserted_ids;
            rivalry.pause(&self.into).await?;
        }
    }

    /// Stops at a result that fails, drops it and all that follow, and gives its error too.
    fn resolve_all(
        &self,
        results: &mut Vec<Document>,
        target: &Target,
        mut matches: Matches,
        mut taken_ids: HashSet<Vec<u8>>,
    ) -> Result<(Writes, Option<Error>)> {
        let failed = results.iter().enumerate().find_map(|(at, new)| {
            Some((at, self.resolve(new, target, &mut matches, &mut taken_ids).err()?))
        });
        let (end, failure) = failed.unzip();
        results.truncate(end.unwrap_or(results.len()));
        Ok((Writes::new(matches, target)?, failure))
    }

    fn resolve(
        &self,
        new: &Document,
        target: &Target,
        matches: &mut Matches,
        taken_ids: &mut HashSet<Vec<u8>>,
    ) -> Result<()> {
        let (key, into) = (target.key(new)?, &self.into);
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
                let message = format!("$merge found no document of {into} with {fields}");
                return Err(Error::invalid(13113, message));
            }
            WhenNotMatched::Insert if target.spec.is_some() => new.clone(),
            WhenNotMatched::Insert => with_id_first(new.clone())?,
        };
        if let Some(id) = new.get("_id").filter(|_| target.is_searched())
            && !taken_ids.insert(key::of(id))
        {
            return Err(duplicate(into, id));
        }
        matches.insert(key, Match { new: Some(new), ..Match::default() });
        Ok(())
    }

    /// What `old` becomes when `new` matches it, or `None` if it stays.
    fn merged(&self, old: &Document, new: &Document, target: &Target) -> Result<Option<Document>> {
        let mut merged = match &self.when_matched {
            WhenMatched::Keep => return Ok(None),
            WhenMatched::Fail => {
                let (into, fields) = (&self.into, target.describe(old));
                let message = format!("duplicate key: {into} has a document with {fields}");
                return Err(Error::invalid(DUPLICATE_KEY, message));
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
        let message = format!("$merge cannot change {what} of a document of {}", self.into);
        Error::invalid(code::IMMUTABLE_FIELD, message)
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
