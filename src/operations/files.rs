//! A whole file that a client sends, in any format that `sonde import` reads.

use std::sync::Arc;

use bytes::Bytes;
use sonde_cluster::Collection;
use sonde_cluster::admin;
use sonde_cluster::memory::Reservation;
use sonde_ingest::{Destination, Import, ImportOptions, Part, Rejection};
use sonde_model::Namespace;
use sonde_query::Request;

use super::{Kind, Operations, Result, SMALL_REQUEST_BYTES, blocking_within};
use crate::access::Right;

/// A compressed file can hold any number of bad rows, so the rest are only counted.
const MAX_REJECTIONS: usize = 10_000;

#[derive(Default)]
pub struct Imported {
    pub stored: usize,
    pub rejected: usize,
    /// The first of them, without their bytes.
    pub rejections: Vec<Rejection>,
    /// The choices made on the sender's behalf.
    pub notes: Vec<String>,
}

/// The flags of `sonde import`, by their names without the dashes.
pub fn import_options<'a>(
    flags: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<ImportOptions> {
    let mut options = ImportOptions::default();
    flags.into_iter().try_for_each(|(flag, value)| options.set(flag, value))?;
    Ok(options)
}

impl Operations {
    /// Stores the good rows durably and in order. A missing collection is created with the first.
    pub async fn import(
        &self,
        name: &Namespace,
        file: Bytes,
        options: ImportOptions,
    ) -> Result<Imported> {
        self.allow(Right::Write, name)?;
        let writing = self.router.host().traffic.begin_write(self.door, file.len());
        // The import reserves more as it finds out how much text the file holds.
        let reserved = match file.len() > SMALL_REQUEST_BYTES || sonde_ingest::may_inflate(&file) {
            true => self.admit_large_write(0).await?,
            false => self.admit_write(file.len()).await?,
        };
        let mut collection = self.router.refresh().await.collection(name).cloned();
        loop {
            let mut imported = Imported::default();
            let (existed, known) = (collection.is_some(), collection.clone());
            let (file, options) = (file.clone(), options.clone());
            let open = move || open(file, &options, known.as_deref());
            let mut import = blocking_within(&reserved, open).await??;
            if existed {
                self.match_types(name, &mut import).await?;
            }
            match self.store(name, &mut collection, import, &reserved, &mut imported).await {
                Ok(()) => {
                    writing.acknowledge(imported.stored, imported.rejected);
                    return Ok(imported);
                }
                // Another writer created it meanwhile, so its fields hold.
                Err(error) if error.kind == Kind::AlreadyExists && !existed => {
                    collection = Some(self.collection(name).await?);
                }
                Err(error) => return Err(error.after(imported.stored)),
            }
        }
    }

    /// Gives a table's ids and values the types of those in the collection.
    async fn match_types(&self, name: &Namespace, import: &mut Import) -> Result<()> {
        for (field, pipeline) in import.untyped_ids() {
            import.match_ids(&field, &self.stored_rows(name, pipeline).await?);
        }
        if let Some(pipeline) = import.untyped_values() {
            import.match_values(&self.stored_rows(name, pipeline).await?)?;
        }
        Ok(())
    }

    async fn stored_rows(
        &self,
        name: &Namespace,
        pipeline: Vec<bson::Bson>,
    ) -> Result<Vec<bson::Document>> {
        let mut cursor = self.queries.aggregate(Request::new(name.clone(), pipeline)).await?;
        let mut stored = Vec::new();
        while let Some(rows) = cursor.next_batch().await? {
            stored.extend(rows);
        }
        Ok(stored)
    }

    async fn store(
        &self,
        name: &Namespace,
        collection: &mut Option<Arc<Collection>>,
        import: Import,
        reserved: &Reservation,
        imported: &mut Imported,
    ) -> Result<()> {
        imported.notes = import.notes();
        let (spec, mut parts) = (import.spec().cloned(), import.parts());
        loop {
            let part;
            (part, parts) = blocking_within(reserved, move || (parts.next(), parts)).await?;
            let Some(Part { rows, rejections, .. }) = part.transpose()? else { return Ok(()) };
            imported.rejected += rejections.len();
            let shown = rejections.into_iter().take(MAX_REJECTIONS - imported.rejections.len());
            imported.rejections.extend(shown);
            if rows.is_empty() {
                continue;
            }
            let into = match collection {
                Some(existing) => existing,
                None => collection
                    .insert(admin::create_collection(&self.router, name, spec.clone()).await?),
            };
            let stored = rows.len();
            self.write_rows(into, rows).await?;
            imported.stored += stored;
        }
    }
}

fn open(file: Bytes, options: &ImportOptions, into: Option<&Collection>) -> Result<Import> {
    let destination = Destination::of(into.map(|collection| &collection.spec));
    Ok(Import::from_bytes("the request", file, options, destination)?)
}
