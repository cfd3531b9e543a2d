//! `$merge`: each result meets the stored document with the same `on` fields, if there is one.

use std::sync::Arc;

use bson::{Bson, Document, bson, doc};
use foldhash::HashMap;
use sonde_model::{Namespace, OnConflict, key, order};

use super::target::Target;
use super::{DUPLICATE_KEY, with_id_first};
use crate::Queries;
use crate::error::{Error, Result, code};
use crate::expression::Variables;
use crate::plan::Work;
use crate::run::Cursor;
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

/// Documents by the keys of their `on` fields, and whether each has to be written.
type Matches = HashMap<Vec<u8>, (Document, bool)>;

impl Merge {
    pub async fn write(self, results: &mut Cursor, queries: &Queries) -> Result<()> {
        let target = Arc::new(Target::open(&self.into, self.on.clone(), results.context()).await?);
        let (merge, mut batch, mut bytes) = (Arc::new(self), Vec::new(), 0);
        let mut has_written = false;
        loop {
            let documents = match results.next_batch().await {
                Ok(Some(documents)) => documents,
                Ok(None) => break,
                Err(error) if has_written => return Err(error),
                Err(_) => {
                    results.recover().await?;
                    (batch, bytes) = (Vec::new(), 0);
                    continue;
                }
            };
            bytes += documents.iter().map(document_footprint).sum::<usize>();
            batch.extend(documents);
            if bytes >= BATCH_BYTES {
                merge.write_batch(std::mem::take(&mut batch), &target, queries).await?;
                (bytes, has_written) = (0, true);
            }
        }
        if batch.is_empty() { Ok(()) } else { merge.write_batch(batch, &target, queries).await }
    }

    async fn write_batch(
        self: &Arc<Self>,
        mut results: Vec<Document>,
        target: &Arc<Target>,
        queries: &Queries,
    ) -> Result<()> {
        // The collection's rule applies as readings are stored, so nothing needs to be read.
        let is_by_rule = matches!(
            (&self.when_matched, target.on_conflict()),
            (WhenMatched::Default, Some(_)) | (WhenMatched::Merge, Some(OnConflict::Merge))
        );
        if is_by_rule && self.when_not_matched == WhenNotMatched::Insert {
            return target.write(results, false).await;
        }
        results.iter_mut().for_each(|result| target.sort_device(result));
        if !target.holds_readings() && target.on.iter().any(|path| path.as_str() == "_id") {
            results = results.into_iter().map(with_id_first).collect::<Result<_>>()?;
        }
        let turn = async { Ok(queries.merge_turn.lock().await) };
        let _turn = target.context.lifetime.in_time(turn).await?;
        let mut matches = self.fetch(&results, target).await?;
        let (merge, shared) = (self.clone(), target.clone());
        let resolve = move || {
            // As in MongoDB, what came before a failure is stored.
            let outcome =
                results.into_iter().try_for_each(|new| merge.resolve(new, &shared, &mut matches));
            (matches.into_values().filter(|found| found.1).map(|found| found.0).collect(), outcome)
        };
        let (changed, outcome) = queries.threads.run(resolve).await?;
        target.write(changed, true).await.and(outcome)
    }

    /// The stored documents that `results` match.
    async fn fetch(&self, results: &[Document], target: &Target) -> Result<Matches> {
        let (on, context) = (&target.on, target.context.target(self.into.clone()));
        let among = |path: &FieldPath| {
            let values: Vec<Bson> =
                results.iter().filter_map(|new| on_value(new, path).ok()).collect();
            (path.as_str().to_owned(), bson!({ "$in": values }))
        };
        let filter: Document = on.iter().map(among).collect();
        let work = Work::Pipeline(vec![doc! { "$match": filter }.into()], Variables::default());
        let mut stored = Cursor::open(context, work).await?;
        let wanted: foldhash::HashSet<_> =
            results.iter().filter_map(|new| on_key(new, on).ok()).collect();
        let mut matches = Matches::default();
        while let Some(documents) = stored.next_batch().await? {
            for old in documents {
                let Some(key) = on_key(&old, on).ok().filter(|key| wanted.contains(key)) else {
                    continue;
                };
                if let Some((twin, _)) = matches.insert(key, (old, false)) {
                    let (into, fields) = (&self.into, describe(&twin, on));
                    let message = format!(
                        "several documents of {into} have {fields}; merge on fields that are unique"
                    );
                    return Err(Error::invalid(51183, message));
                }
            }
        }
        Ok(matches)
    }

    fn resolve(&self, new: Document, target: &Target, matches: &mut Matches) -> Result<()> {
        let (on, into) = (&target.on, &self.into);
        let key = on_key(&new, on)?;
        let Some((old, _)) = matches.get(&key) else {
            if self.when_not_matched == WhenNotMatched::Fail {
                let message =
                    format!("$merge found no document of {into} with {}", describe(&new, on));
                return Err(Error::invalid(13113, message));
            } else if self.when_not_matched == WhenNotMatched::Insert {
                matches.insert(key, (new, true));
            }
            return Ok(());
        };
        let mut merged = match &self.when_matched {
            WhenMatched::Keep => return Ok(()),
            WhenMatched::Fail => {
                let message =
                    format!("duplicate key: {into} has a document with {}", describe(old, on));
                return Err(Error::invalid(DUPLICATE_KEY, message));
            }
            WhenMatched::Replace => new,
            WhenMatched::Default | WhenMatched::Merge => {
                old.clone().into_iter().chain(new).collect()
            }
            WhenMatched::Update(update) => {
                update.apply(old.clone(), &new, &|| target.context.check())?
            }
        };
        let immutable = |what: &str| {
            let message = format!("$merge cannot change {what} of a document of {into}");
            Error::invalid(code::IMMUTABLE_FIELD, message)
        };
        if let Some(id) = old.get("_id") {
            let given = merged.insert("_id", id.clone());
            if given.is_some_and(|given| order::compare(&given, id).is_ne()) {
                return Err(immutable("the _id (leave _id out of the results)"));
            }
        }
        if target.holds_readings() && on_key(&merged, on).ok().as_ref() != Some(&key) {
            return Err(immutable("the device or time"));
        }
        matches.insert(key, (merged, true));
        Ok(())
    }
}

/// As under a unique index, a missing field is null.
fn on_value(document: &Document, path: &FieldPath) -> Result<Bson> {
    match path.value(document).unwrap_or(Bson::Null) {
        Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined => {
            let message =
                format!("the \"on\" field {:?} of $merge must hold a single value", path.as_str());
            Err(Error::invalid(51185, message))
        }
        value => Ok(value),
    }
}

fn on_key(document: &Document, on: &[FieldPath]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for path in on {
        key::append(&on_value(document, path)?, &mut bytes);
    }
    Ok(bytes)
}

fn describe(document: &Document, on: &[FieldPath]) -> Document {
    on.iter()
        .map(|path| (path.as_str().into(), path.value(document).unwrap_or(Bson::Null)))
        .collect()
}
