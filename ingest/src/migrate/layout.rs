//! Chooses how a source's documents become readings, from the flags and the first documents.

use std::collections::BTreeSet;

use bson::{Document, RawDocumentBuf};
use bytes::Bytes;
use sonde_model::{OnConflict, Precision, value};

use super::convert::Converter;
use super::error::{Error, Result};
use super::fingerprint::Digests;
use super::source::Source;
use crate::decode::reshape::{Reshape, names_id};
use crate::import::{Destination, Fields, ImportOptions, is_plain};
use crate::likely_time_field;

/// How many documents, and readings of them, tell the fields.
const SAMPLE_DOCUMENTS: usize = 1000;
const DEVICE_SAMPLE: i64 = 2000;

#[derive(Clone, Debug, Default)]
pub struct LayoutOptions {
    pub device_fields: Vec<String>,
    pub time_field: Option<String>,
    pub plain: bool,
    pub unwind: Option<String>,
    pub keep_id: bool,
    pub precision: Option<Precision>,
    pub on_conflict: Option<OnConflict>,
}

pub struct Layout {
    pub converter: Converter,
    /// The choices made on the user's behalf, to be shown to them.
    pub notes: Vec<String>,
    sample: Vec<RawDocumentBuf>,
}

impl Layout {
    pub async fn choose(
        source: &Source,
        options: LayoutOptions,
        destination: Destination<'_>,
    ) -> Result<Self> {
        let refuse =
            |why: String| Error::Permanent(format!("cannot migrate {}: {why}", source.name));
        let LayoutOptions { device_fields, time_field, plain, on_conflict, .. } = options;
        let mut named =
            ImportOptions { device_fields, time_field, plain, on_conflict, ..Default::default() };
        let mut layout = Self {
            converter: Converter {
                spec: None,
                reshape: Reshape { keeps_id: true, shares_id: true, unwind: options.unwind },
                from: source.name.clone(),
                has_unique_ids: !source.is_time_series,
            },
            notes: Vec::new(),
            sample: source.first(Document::new(), SAMPLE_DOCUMENTS as i64).await?,
        };
        if is_plain(&named, destination).map_err(refuse)? {
            if layout.converter.reshape.unwind.is_some() || source.is_time_series {
                let why = "its readings have no unique _id; copy them into a readings collection";
                return Err(refuse(why.into()));
            }
            return Ok(layout);
        }
        let existing = if let Destination::Readings(it) = destination { Some(it) } else { None };
        if source.is_time_series && existing.is_none() {
            named.time_field.get_or_insert_with(|| source.key.clone());
            // Its whole value tells the series apart.
            if let ([], Some(field)) = (&named.device_fields[..], &source.meta_field) {
                layout
                    .notes
                    .push(format!("The device field is {field:?}, the source's metaField."));
                named.device_fields.push(field.clone());
            }
        }
        if existing.is_none() && named.time_field.is_none() {
            named.time_field = layout.item_time();
            let note = |field| format!("The time field is {field:?}, from the unwound items.");
            layout.notes.extend(named.time_field.iter().map(note));
        }
        let fields = layout.fields().map_err(refuse)?;
        let (mut spec, notes) =
            fields.choose_for_migration(&named, existing, source.is_time_series).map_err(refuse)?;
        layout.notes.extend(notes);
        match options.precision {
            _ if existing.is_none() => spec.precision = options.precision.unwrap_or_default(),
            Some(asked) if asked != spec.precision => {
                let kept = spec.precision.name();
                let why = format!("the collection's precision is {kept}; leave out --precision");
                return Err(refuse(why));
            }
            _ => {}
        }
        layout.converter.reshape.keeps_id = options.keep_id || names_id(&spec);
        if !layout.converter.reshape.keeps_id {
            layout.notes.push("Each reading's _id is dropped. Keep it with --keep-id.".into());
        }
        layout.converter.spec = Some(spec);
        Ok(layout)
    }

    /// A bucket may have a time of its own, which all of its items would share.
    fn item_time(&self) -> Option<String> {
        let path = self.converter.reshape.unwind.as_ref()?;
        self.sample.iter().find_map(|bucket| {
            let bucket = value::parse_document(bucket.as_bytes()).ok()?;
            likely_time_field(value::at(&bucket, path)?.as_array()?.first()?.as_document()?)
        })
    }

    fn fields(&self) -> std::result::Result<Fields, String> {
        let mut rows = Vec::new();
        let mut refusal = None;
        for document in &self.sample {
            self.converter.reshape.apply(document, &mut Vec::new(), |item| match item {
                Ok(bytes) if rows.len() < SAMPLE_DOCUMENTS => {
                    rows.extend(value::parse_document(bytes).ok())
                }
                Ok(_) => {}
                Err((_, why)) => refusal = Some(why.to_string()),
            });
        }
        match refusal {
            Some(why) if rows.is_empty() => Err(why),
            _ => Ok(Fields::new(&[], &rows)),
        }
    }

    pub fn is_source_empty(&self) -> bool {
        self.sample.is_empty()
    }

    /// Device keys from all over the source, which cut a new collection evenly.
    pub async fn device_sample(&self, source: &Source) -> Vec<Bytes> {
        // The balancer evens out a poorer cut, so this is not worth failing for.
        let random = source.random_documents(DEVICE_SAMPLE).await.unwrap_or_default();
        let documents = if random.is_empty() { &self.sample } else { &random };
        let documents = Vec::from_iter(documents.iter().map(|it| &**it));
        let batches = self.converter.convert(&documents, &Digests::default()).batches;
        let keys = batches.iter().map(|batch| &batch.devices).flat_map(|devices| {
            (0..devices.len() as u32).map(|device| Bytes::copy_from_slice(devices.get(device)))
        });
        BTreeSet::from_iter(keys).into_iter().collect()
    }
}
