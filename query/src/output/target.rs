//! The collection that a `$merge` writes to.

use std::borrow::Cow;

use bson::{Bson, Document};
use sonde_model::{Batch, BatchBuilder, MILLI_NANOS, Namespace, OnConflict, ReadingsSpec};

use super::with_id_first;
use crate::error::{Error, Result, code};
use crate::run::Context;
use crate::value::FieldPath;

pub(super) struct Target {
    pub context: Context,
    name: Namespace,
    /// `None` for a plain collection, which the first write creates if it is missing.
    spec: Option<ReadingsSpec>,
    pub on: Vec<FieldPath>,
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
            let message = format!(
                "readings of {name} are identified by {fields:?}; leave \"on\" out, or give those"
            );
            return Err(Error::invalid(51183, message));
        }
        // A result would land beside such a reading, which would then count twice.
        if context.router.has_fine_times(collection).await? {
            let message = format!(
                "{name} has times finer than the milliseconds that pipelines see, so $merge cannot \
                 match its readings; merge into another collection"
            );
            return Err(Error::invalid(code::BAD_VALUE, message));
        }
        Ok(Self { context, name, spec: Some(spec), on: identity })
    }

    pub fn holds_readings(&self) -> bool {
        self.spec.is_some()
    }

    /// `None` for a plain collection.
    pub fn on_conflict(&self) -> Option<OnConflict> {
        self.spec.as_ref().map(|spec| spec.on_conflict)
    }

    /// Spells a result's device as the stored readings do, so that it matches them.
    pub fn sort_device(&self, result: &mut Document) {
        if let Some(Cow::Owned(sorted)) = self.spec.as_ref().map(|it| it.with_sorted_device(result))
        {
            *result = sorted;
        }
    }

    /// A reading that is `whole` replaces the stored one, as a plain document always does.
    pub async fn write(&self, documents: Vec<Document>, whole: bool) -> Result<()> {
        if documents.is_empty() {
            return Ok(());
        }
        let Context { router, threads, .. } = &self.context;
        let collection = router.ensure_collection(&self.name, self.spec.clone()).await?;
        let Some(spec) = self.spec.clone() else {
            let documents = documents.into_iter().map(with_id_first).collect::<Result<_>>()?;
            return Ok(router.write_documents(&collection, documents).await?);
        };
        let batch = threads.run(move || readings(&documents, &spec, whole)).await??;
        Ok(router.write_readings(&collection, batch).await?)
    }
}

fn readings(documents: &[Document], spec: &ReadingsSpec, whole: bool) -> Result<Batch> {
    let (mut builder, time_field) = (BatchBuilder::default(), FieldPath::lenient(&spec.time_field));
    let refuse = |why: String| {
        Error::invalid(51132, format!("$merge cannot store a result as a reading: {why}"))
    };
    for document in documents {
        let Some(Bson::DateTime(time)) = time_field.value(document) else {
            return Err(refuse(format!("its field {:?} is not a date", spec.time_field)));
        };
        let time = time.timestamp_millis().saturating_mul(MILLI_NANOS);
        builder.push_document(document, time, spec).map_err(|why| refuse(why.to_string()))?;
    }
    let batch = builder.finish(spec.shard_key);
    Ok(if whole { batch.into_replacements() } else { batch })
}
