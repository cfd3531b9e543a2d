//! The collection that a `$merge` writes to, and the documents that its results match there.

use std::borrow::Cow;
use std::sync::Arc;

use bson::{Bson, DateTime, Document, bson, doc};
use foldhash::{HashMap, HashSet};
use sonde_cluster::{Collection, admin, data};
use sonde_model::{BatchBuilder, MILLI_NANOS, Namespace, ReadingsSpec, key, value};

use crate::error::{Error, ErrorKind, Result, code};
use crate::expression::Variables;
use crate::run::{Context, Cursor};
use crate::value::FieldPath;
use crate::write::{ChangeSet, Key, Row, device_key, id_key, id_of, open_rows, with_id_first};

pub(super) struct Target {
    pub context: Context,
    name: Namespace,
    /// `None` for a plain collection, which the first write creates if it is missing.
    pub spec: Option<ReadingsSpec>,
    on: Vec<FieldPath>,
}

/// The key of a document's `on` fields.
pub(super) type OnKey = Vec<u8>;
pub(super) type Matches = HashMap<OnKey, Match>;

pub(super) struct Match {
    pub old: Row,
    /// What is to be stored, if anything.
    pub new: Option<Document>,
}

impl Match {
    pub fn current(&self) -> &Document {
        self.new.as_ref().unwrap_or(&self.old.document)
    }
}

impl Target {
    pub async fn open(
        name: &Namespace,
        on: Option<Vec<FieldPath>>,
        context: &Context,
    ) -> Result<Self> {
        let collection = context.router.find(name).await?;
        let (context, name) = (context.clone(), name.clone());
        let Some((collection, spec)) = collection.as_ref().and_then(|c| Some((c, c.spec.clone()?)))
        else {
            let on = on.unwrap_or_else(|| vec![FieldPath::lenient("_id")]);
            return Ok(Self { context, name, spec: None, on });
        };
        let fields: Vec<&String> = spec.identity().collect();
        let identity: Vec<FieldPath> = fields.iter().map(|name| FieldPath::lenient(name)).collect();
        if on.is_some_and(|on| {
            on.len() != identity.len() || !on.iter().all(|p| identity.contains(p))
        }) {
            bail!(
                51183,
                "readings of {name} are identified by {fields:?}; leave \"on\" out, or give those"
            );
        }
        // A result would land beside such a reading, which would then count twice.
        if sonde_cluster::has_fine_times(&context.router, collection).await? {
            bail!(
                code::BAD_VALUE,
                "{name} has times finer than the milliseconds that pipelines see, so $merge cannot \
                 match its readings; merge into another collection"
            );
        }
        Ok(Self { context, name, spec: Some(spec), on: identity })
    }

    /// Whether it is a plain collection whose matches are found by more than their `_id`.
    pub fn is_searched(&self) -> bool {
        self.spec.is_none() && self.on.iter().any(|path| path.as_str() != "_id")
    }

    /// Spells a result's `on` fields as they would be stored, so that it finds its match.
    pub fn normalize(&self, mut result: Document) -> Result<Document> {
        let Some(spec) = &self.spec else {
            let is_on_id = self.on.iter().any(|path| path.as_str() == "_id");
            return if is_on_id { with_id_first(result) } else { Ok(result) };
        };
        if let Cow::Owned(sorted) = spec.with_sorted_device(&result) {
            result = sorted;
        }
        if let Some(Bson::DateTime(time)) = value::at_mut(&mut result, &spec.time_field)
            && let Some(nanos) = time.timestamp_millis().checked_mul(MILLI_NANOS)
            && nanos >= sonde_model::TimeRange::ALL.first
        {
            *time = DateTime::from_millis(spec.precision.floor(nanos) / MILLI_NANOS);
        }
        Ok(result)
    }

    pub fn key(&self, document: &Document) -> Result<OnKey> {
        let mut bytes = Vec::new();
        for path in &self.on {
            key::append(&on_value(document, path)?, &mut bytes);
        }
        Ok(bytes)
    }

    /// A document's `on` fields, for a message.
    pub fn describe(&self, document: &Document) -> Document {
        let field = |path: &FieldPath| {
            (path.as_str().to_owned(), path.value(document).unwrap_or(Bson::Null))
        };
        self.on.iter().map(field).collect()
    }

    /// The keys of those `ids` that stored documents have.
    pub async fn existing_ids(&self, ids: Vec<Bson>) -> Result<HashSet<Vec<u8>>> {
        let mut existing = HashSet::default();
        if !ids.is_empty() {
            let mut stored = self.read(doc! { "_id": { "$in": ids } }).await?;
            while let Some(documents) = stored.next_batch().await? {
                existing.extend(documents.iter().filter_map(|it| it.get("_id")).map(key::of));
            }
        }
        Ok(existing)
    }

    /// The stored documents that `results` match.
    pub async fn fetch(&self, results: &[Document]) -> Result<Matches> {
        let among = |path: &FieldPath| {
            let values: Vec<Bson> =
                results.iter().filter_map(|new| on_value(new, path).ok()).collect();
            (path.as_str().to_owned(), bson!({ "$in": values }))
        };
        let filter: Document = self.on.iter().map(among).collect();
        let mut stored = self.read(filter).await?;
        let wanted: HashSet<_> = results.iter().filter_map(|new| self.key(new).ok()).collect();
        let mut matches = Matches::default();
        while let Some(documents) = stored.next_batch().await? {
            for document in documents {
                let old = Row::stored(document, self.spec.as_ref())?;
                if let Ok(key) = self.key(&old.document)
                    && wanted.contains(&key)
                    && let Some(twin) = matches.insert(key, Match { old, new: None })
                {
                    let (into, fields) = (&self.name, self.describe(&twin.old.document));
                    bail!(
                        51183,
                        "several documents of {into} have {fields}; merge on fields that are unique"
                    );
                }
            }
        }
        Ok(matches)
    }

    async fn read(&self, filter: Document) -> Result<Cursor> {
        open_rows(&self.context, &self.name, self.spec.as_ref(), filter, &Variables::default())
            .await
    }

    /// Adds what `matches` have become to `changes`, and returns which match each change is for.
    pub fn push_changes(
        &self,
        matches: Matches,
        changes: &mut ChangeSet,
    ) -> Result<Vec<(Key, OnKey)>> {
        let mut changed = Vec::new();
        for (on_key, Match { mut old, new }) in matches {
            let Some(mut new) = new else { continue };
            if let Some(spec) = &self.spec {
                old.key = (device_key(&new, spec), reading_time(&new, spec)?);
                if spec.retention.expiry.refuses(old.key.1) {
                    return Err(not_a_reading(spec.retention.expiry.refusal()));
                }
            } else {
                new = with_id_first(new)?;
                old.key = id_key(id_of(&new));
            }
            changed.push((old, new, on_key));
        }
        // Each page of readings rewrites the device-hours that it touches, so few should share one.
        changed.sort_unstable_by(|a, b| a.0.key.cmp(&b.0.key));
        let mut on_keys = Vec::new();
        for (old, new, on_key) in changed {
            changes.push(&old, Some(new)).map_err(|error| match error.kind() {
                ErrorKind::Invalid if self.spec.is_some() => not_a_reading(error),
                _ => error,
            })?;
            on_keys.push((old.key, on_key));
        }
        Ok(on_keys)
    }

    /// Creates it if it is missing.
    pub async fn collection(&self) -> Result<Arc<Collection>> {
        Ok(admin::ensure_collection(&self.context.router, &self.name, self.spec.clone()).await?)
    }

    /// An ordinary write, under the collection's conflict rule.
    pub async fn write_readings(&self, documents: Vec<Document>) -> Result<()> {
        let spec = self.spec.clone().ok_or_else(|| Error::internal("the target is plain"))?;
        let build = move || -> Result<_> {
            let mut builder = BatchBuilder::default();
            for document in &documents {
                let time = reading_time(document, &spec)?;
                builder.push_document(document, time, &spec).map_err(not_a_reading)?;
            }
            Ok(builder.finish(spec.shard_key))
        };
        let batch = self.context.threads.run(build).await??;
        Ok(data::write_readings(&self.context.router, &*self.collection().await?, batch).await?)
    }
}

/// A result's time, in nanoseconds.
fn reading_time(document: &Document, spec: &ReadingsSpec) -> Result<i64> {
    match value::at(document, &spec.time_field) {
        Some(Bson::DateTime(time)) => Ok(time.timestamp_millis().saturating_mul(MILLI_NANOS)),
        _ => Err(not_a_reading(format!("its field {:?} is not a date", spec.time_field))),
    }
}

fn not_a_reading(why: impl std::fmt::Display) -> Error {
    invalid!(51132, "$merge cannot store a result as a reading: {why}")
}

/// As under a unique index, a missing field is null.
fn on_value(document: &Document, path: &FieldPath) -> Result<Bson> {
    match path.value(document).unwrap_or(Bson::Null) {
        Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined => {
            bail!(51185, "the \"on\" field {:?} of $merge must hold a single value", path.as_str())
        }
        value => Ok(value),
    }
}
