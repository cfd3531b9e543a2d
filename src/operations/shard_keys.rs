//! Making a readings collection from a shard key alone, as MongoDB's `shardCollection` does.
//!
//! A key such as `{sensor: "hashed"}` does not name the time, and `{ts: 1}` does not name the
//! device. The collection then has the default for that field, and no chunks. Every write begins by
//! cutting it into chunks, so until then the first insert can safely put another field in its
//! place.

use std::sync::Arc;

use bson::{Bson, Document};
use sonde_cluster::{Collection, admin};
use sonde_ingest::{is_time_name, leaves, likely_device_field, likely_time_field};
use sonde_model::{Namespace, ReadingsSpec, order, value};

use super::Context;
use crate::access::Right;
use crate::documents::{lengths, to_json};
use crate::error::{Kind, Result};
use crate::v1::CollectionOptions;

/// The collection must be missing or empty, or have that key already. `fields` names its device
/// and time, if the caller knows them.
pub async fn shard_collection(
    cx: &Context,
    name: &Namespace,
    key: &Document,
    fields: Option<CollectionOptions>,
) -> Result<Arc<Collection>> {
    cx.rights.allow(Right::Admin, name)?;
    if key.is_empty() || key.contains_key("_id") {
        return Err(Kind::Invalid.error(
            "only readings are sharded, by their device or time, and a plain collection lives \
             on one shard; use a key like {deviceId: 1, timestamp: 1}",
        ));
    }
    let existing = cx.router.latest_catalog().await?.collection(name).cloned();
    let earlier = existing.as_ref().and_then(|it| it.spec.clone());
    if let (Some(existing), Some(spec)) = (&existing, &earlier)
        && order::compare_documents(&spec.shard_key_document(), key).is_eq()
    {
        fields.unwrap_or_default().check(existing)?;
        return Ok(existing.clone());
    }
    let fields = fields.or(earlier.map(|spec| CollectionOptions {
        keep_raw_millis: 0,
        keep_summaries_millis: 0,
        ..Some(&spec).into()
    }));
    let are_fields_known = fields.is_some();
    let fields = fields.unwrap_or_else(|| CollectionOptions {
        time_field: key
            .keys()
            .filter(|field| is_time_name(field))
            .last()
            .cloned()
            .unwrap_or_default(),
        ..CollectionOptions::default()
    });
    let spec = CollectionOptions { shard_key_json: to_json(key.clone(), true), ..fields }.spec()?;
    Ok(match (existing, spec) {
        (Some(old), Some(spec)) => {
            admin::replace_empty(&cx.router, &old, spec, !are_fields_known).await?
        }
        (_, Some(spec)) if !are_fields_known => {
            admin::create_without_chunks(&cx.router, name, spec).await?
        }
        (_, spec) => admin::create_collection(&cx.router, name, spec).await?,
    })
}

/// Fills in the fields that the key left open from the first document, and returns the collection.
pub(super) async fn complete_key(
    cx: &Context,
    collection: &Arc<Collection>,
    documents: &[u8],
) -> Result<Option<Arc<Collection>>> {
    let open =
        collection.spec.as_ref().filter(|_| collection.is_tentative && collection.chunks.is_none());
    let first = || value::parse_document(&documents[..lengths(documents).next()?]).ok();
    let Some(spec) = open.and_then(|spec| completed(spec, &first()?)) else {
        return Ok(Some(collection.clone()));
    };
    admin::respecify(&cx.router, collection.id, spec).await?;
    Ok(cx.router.catalog().collection(&collection.name).cloned())
}

/// `None` if the spec should stay as it is.
fn completed(spec: &ReadingsSpec, first: &Document) -> Option<ReadingsSpec> {
    let key = spec.shard_key_document();
    let default = ReadingsSpec::default();
    let leaves = leaves(first);
    let (mut devices, mut time) = (spec.device_fields.clone(), spec.time_field.clone());
    if time == default.time_field && !key.contains_key(&time) {
        let is_keyed_date =
            |leaf: &&(String, &Bson)| key.contains_key(&leaf.0) && leaf.1.as_datetime().is_some();
        time = match leaves.iter().rfind(is_keyed_date) {
            Some((path, _)) => path.clone(),
            None if first.contains_key(&time) => time,
            None => likely_time_field(first)?,
        };
        devices.retain(|field| *field != time);
    }
    let is_absent = |field: &String| !key.contains_key(field) && !first.contains_key(field);
    if devices.is_empty() || devices == default.device_fields && devices.iter().all(is_absent) {
        devices = vec![likely_device_field(first)?];
    }
    let completed = ReadingsSpec::new(devices, Some(time), Some(&key), spec.precision).ok()?;
    let completed = ReadingsSpec {
        on_conflict: spec.on_conflict,
        keeps_key_order: spec.keeps_key_order,
        sorts_fields: spec.sorts_fields,
        ..completed
    };
    (completed != *spec).then_some(completed)
}
