//! Stored documents and readings, as a writer reads them.

use bson::{Bson, Document, bson};
use sonde_model::{Namespace, ORIGIN_FIELD, Origin, ReadingsSpec, key, value};

use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::plan::{Query, QueryKind};
use crate::run::{Context, Cursor};
use crate::value::{date, document_footprint, type_name};

/// A reading's device key and time in nanoseconds, or the key of a document's `_id` and 0. Readings
/// may share one.
pub type Key = (Vec<u8>, i64);

/// What a change expects to find.
#[derive(Clone, PartialEq)]
pub struct Row {
    pub key: Key,
    /// As filters and updates see it. It is empty if there is no such row.
    pub document: Document,
    /// A reading's place in a broker. No update sees it, but it tells equal readings apart.
    pub origin: Option<Bson>,
}

impl Row {
    /// Takes one of the results of [`open_rows`].
    pub fn stored(mut document: Document, spec: Option<&ReadingsSpec>) -> Result<Self> {
        let Some(spec) = spec else {
            return Ok(Self { key: id_key(id_of(&document)), document, origin: None });
        };
        let missing = || Error::internal("a stored reading has no time");
        let time_field = value::at_mut(&mut document, &spec.time_field).ok_or_else(missing)?;
        let time = time_field.as_i64().ok_or_else(missing)?;
        *time_field = date(time).into();
        let has_origin =
            document.get_str(ORIGIN_FIELD).is_ok_and(|it| it.parse::<Origin>().is_ok());
        let origin = if has_origin { document.remove(ORIGIN_FIELD) } else { None };
        Ok(Self { key: (device_key(&document, spec), time), document, origin })
    }

    /// What an insert expects.
    pub fn missing(key: Key) -> Self {
        Self { key, document: Document::new(), origin: None }
    }

    /// A version of the reading in the form that the shard stores.
    pub(super) fn with_origin(&self, mut reading: Document) -> Document {
        reading.extend(self.origin.clone().map(|origin| (ORIGIN_FIELD.to_owned(), origin)));
        reading
    }
}

pub fn id_of(document: &Document) -> &Bson {
    document.get("_id").unwrap_or(&Bson::Null)
}

pub fn id_key(id: &Bson) -> Key {
    (key::of(id), 0)
}

pub fn device_key(reading: &Document, spec: &ReadingsSpec) -> Vec<u8> {
    spec.shard_key.device_key(&spec.device_tuple(&spec.with_sorted_device(reading)))
}

/// A document as a plain collection stores it: its `_id`, generated if need be, comes first.
pub fn with_id_first(mut document: Document) -> Result<Document> {
    let id = document.remove("_id").unwrap_or_else(|| sonde_cluster::clock::object_id().into());
    if matches!(id, Bson::Array(_) | Bson::RegularExpression(_) | Bson::Undefined) {
        bail!(53, "an _id cannot be of type {}; wrap it in an object", type_name(&id));
    }
    Ok([("_id".to_owned(), id)].into_iter().chain(document).collect())
}

/// Reads the matching rows from their primaries. Readings come with their exact times and origins,
/// which a change must expect.
pub async fn open_rows(
    context: &Context,
    name: &Namespace,
    spec: Option<&ReadingsSpec>,
    filter: Document,
    variables: &Variables,
) -> Result<Cursor> {
    let kind = if spec.is_some() { QueryKind::Export } else { QueryKind::Pipeline };
    let query = Query::new(vec![bson!({ "$match": filter })], variables.clone());
    Cursor::open(context.target(name.clone()), Query { kind, ..query }).await
}

/// Joins a cursor's batches until they take `bytes` of memory. `None` at the end.
pub async fn read_batch(cursor: &mut Cursor, bytes: usize) -> Result<Option<Vec<Document>>> {
    let mut batch = Vec::new();
    let mut size = 0;
    while size < bytes
        && let Some(documents) = cursor.next_batch().await?
    {
        size += documents.iter().map(document_footprint).sum::<usize>();
        batch.extend(documents);
    }
    Ok((!batch.is_empty()).then_some(batch))
}
