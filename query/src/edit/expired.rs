//! Refuses to correct hours of which only summaries remain, which would stay as they are.

use bson::{Bson, Document, bson, doc};
use sonde_model::{Expiry, MIN_TIME, ReadingsSpec, Span, TimeRange};

use super::illegal;
use super::run::Run;
use crate::error::{Error, Result};
use crate::plan::{self, BUCKET_START, Work};
use crate::run::Cursor;
use crate::value::date;

impl Run {
    /// The collection's watermarks, as the cached catalog has them.
    pub(super) fn expiry(&self) -> Expiry {
        let catalog = self.context.router.catalog();
        let collection = catalog.collection(&self.context.collection);
        collection.map_or(Expiry::NONE, |it| it.retention().expiry)
    }

    /// Fails if the filter's devices and times have such summaries. Returns the watermarks.
    pub(super) async fn check_unexpired(&self, spec: &ReadingsSpec) -> Result<Expiry> {
        let expiry = self.expiry();
        if expiry.raw <= expiry.summaries {
            return Ok(expiry);
        }
        let first = expiry.summaries.start().max(MIN_TIME);
        let summarised = TimeRange { first, last: expiry.raw.start().saturating_sub(1) };
        let reached = plan::times(&self.rewrite.filter, &spec.time_field, summarised);
        if reached.is_empty() {
            return Ok(expiry);
        }
        let (from, to) = (date(Span::Bucket.start(reached.first)), date(reached.last));
        let mut conditions = vec![doc! { BUCKET_START: { "$gte": from, "$lte": to } }];
        of_devices(&self.rewrite.edit.filter, spec, &mut conditions);
        let pipeline = vec![bson!({ "$match": { "$and": conditions } }), bson!({ "$limit": 1 })];
        let view = format!("{}.buckets", self.context.collection).parse();
        // A name too long to have a view is taken to have summaries.
        if let Ok(view) = view {
            let work = Work::Pipeline(pipeline, self.rewrite.variables.clone());
            if Cursor::open(self.context.target(view), work).await?.next_batch().await?.is_none() {
                return Ok(expiry);
            }
        }
        Err(refusal(expiry, spec))
    }
}

/// Gathers a filter's conditions that must hold of device fields.
fn of_devices(filter: &Document, spec: &ReadingsSpec, conditions: &mut Vec<Document>) {
    for (name, value) in filter {
        // The view has fields of its own by these names.
        let is_hidden = matches!(name.split('.').next(), Some("_id" | "count" | BUCKET_START));
        if spec.device_fields.contains(name) && !is_hidden {
            conditions.push(Document::from_iter([(name.clone(), value.clone())]));
        } else if let ("$and", Bson::Array(all)) = (name.as_str(), value) {
            let all = all.iter().filter_map(Bson::as_document);
            all.for_each(|inner| of_devices(inner, spec, conditions));
        }
    }
}

fn refusal(expiry: Expiry, spec: &ReadingsSpec) -> Error {
    let start = date(expiry.raw.start()).try_to_rfc3339_string().unwrap_or_default();
    illegal(format!(
        "the filter reaches readings that have expired (--keep-raw), and their summaries cannot be \
         corrected; to correct the rest, add {:?}: {{\"$gte\": {{\"$date\": \"{start}\"}}}} to the \
         filter",
        spec.time_field
    ))
}
