//! A whole file that a client sends, in any format that `sonde import` reads.

use std::sync::Arc;

use bson::Document;
use bytes::Bytes;
use sonde_cluster::memory::Reservation;
use sonde_cluster::{Collection, admin};
use sonde_ingest::{Destination, Import, ImportOptions, Part, Rows};
use sonde_model::{Namespace, ReadingsSpec};
use sonde_query::Request;

use super::{Context, SMALL_REQUEST_BYTES, blocking_within, queries, write};
use crate::access::Right;
use crate::documents::from_rows;
use crate::error::{Kind, Result};
use crate::v1::{self, ImportRequest, ImportResponse};

const PREVIEW_ROWS: usize = 10;
/// A larger row is not shown, since its JSON takes many times that in memory.
const MAX_PREVIEW_ROW_BYTES: usize = 32 << 10;

/// Stores the good rows durably and in order. A missing collection is created with the first.
pub async fn run(cx: &Context, request: ImportRequest) -> Result<ImportResponse> {
    let cx = &cx.with_concern(request.write_concern)?;
    let options = ImportOptions::try_from(&request)?;
    let name = &request.collection.parse()?;
    let file = request.file;
    cx.rights.allow(Right::Write, name)?;
    let writing = cx.router.host().traffic.begin_write(cx.protocol, file.len());
    let reserved = admit(cx, &file).await?;
    let mut collection = cx.router.latest_or_cached_catalog().await.collection(name).cloned();
    loop {
        let mut imported = ImportResponse::default();
        let (existed, known) = (collection.is_some(), collection.clone());
        let (file, options) = (file.clone(), options.clone());
        let open = move || open(file, &options, known.as_deref());
        let mut import = blocking_within(&reserved, open).await??;
        if existed {
            match_types(cx, name, &mut import).await?;
        }
        match store(cx, name, &mut collection, import, &reserved, &mut imported).await {
            Ok(()) => {
                writing.acknowledge(imported.stored as usize, imported.rejected as usize);
                return Ok(imported);
            }
            // Another writer created it meanwhile, so its fields hold.
            Err(error) if error.kind == Kind::AlreadyExists && !existed => {
                collection = Some(cx.collection(name).await?);
            }
            Err(error) => return Err(error.after(imported.stored as usize)),
        }
    }
}

/// How a file would be read.
pub struct Preview {
    /// What [`run`] would answer.
    pub report: ImportResponse,
    pub first_rows: Vec<Document>,
    /// `None` for a plain collection.
    pub spec: Option<ReadingsSpec>,
}

/// Reads the whole file as [`run`] would, and stores nothing.
pub async fn preview(cx: &Context, request: ImportRequest) -> Result<Preview> {
    let options = ImportOptions::try_from(&request)?;
    let name = &request.collection.parse()?;
    cx.rights.allow(Right::Write, name)?;
    let reserved = admit(cx, &request.file).await?;
    let collection = cx.router.latest_or_cached_catalog().await.collection(name).cloned();
    let exists = collection.is_some();
    let open = move || open(request.file, &options, collection.as_deref());
    let mut import = blocking_within(&reserved, open).await??;
    if exists {
        match_types(cx, name, &mut import).await?;
    }
    let read = move || {
        let report = ImportResponse { notes: import.notes(), ..ImportResponse::default() };
        let mut preview = Preview { report, first_rows: Vec::new(), spec: import.spec().cloned() };
        for part in import.parts() {
            let rows = note_refusals(part?, &mut preview.report);
            let wanted = PREVIEW_ROWS.saturating_sub(preview.report.stored as usize);
            preview.report.stored += rows.len() as u64;
            let is_small =
                |row: &Document| row.to_vec().is_ok_and(|it| it.len() <= MAX_PREVIEW_ROW_BYTES);
            preview.first_rows.extend(from_rows(rows).take(wanted).filter(is_small));
        }
        Ok(preview)
    };
    blocking_within(&reserved, read).await?
}

/// The import reserves more as it finds out how much text the file holds.
async fn admit(cx: &Context, file: &[u8]) -> Result<Reservation> {
    match file.len() > SMALL_REQUEST_BYTES || sonde_ingest::may_inflate(file) {
        true => write::admit_large(cx, 0).await,
        false => write::admit_blocking(cx, file.len()).await,
    }
}

/// Adds to a report what a part refused or skipped, and returns its good rows.
fn note_refusals(
    Part { rows, rejections, skipped, .. }: Part,
    report: &mut ImportResponse,
) -> Rows {
    report.skipped += skipped;
    report.rejected += rejections.len() as u64;
    let shown = rejections.into_iter().take(write::MAX_REJECTIONS - report.rejections.len());
    report
        .rejections
        .extend(shown.map(|it| v1::RejectedLine { line: it.origin, reason: it.reason }));
    rows
}

/// Gives a table's ids and values the types of those in the collection.
async fn match_types(cx: &Context, name: &Namespace, import: &mut Import) -> Result<()> {
    let stored = |pipeline| queries::all(cx, Request::new(name.clone(), pipeline));
    for (field, pipeline) in import.untyped_ids() {
        import.match_ids(&field, &stored(pipeline).await?);
    }
    if let Some(pipeline) = import.untyped_values() {
        import.match_values(&stored(pipeline).await?)?;
    }
    Ok(())
}

async fn store(
    cx: &Context,
    name: &Namespace,
    collection: &mut Option<Arc<Collection>>,
    import: Import,
    reserved: &Reservation,
    imported: &mut ImportResponse,
) -> Result<()> {
    imported.notes = import.notes();
    let spec = import.spec().cloned();
    let mut parts = import.parts();
    loop {
        let part;
        (part, parts) = blocking_within(reserved, move || (parts.next(), parts)).await?;
        let Some(part) = part.transpose()? else { return Ok(()) };
        let rows = note_refusals(part, imported);
        if rows.is_empty() {
            continue;
        }
        let into = match collection {
            Some(existing) => existing,
            None => {
                collection.insert(admin::create_collection(&cx.router, name, spec.clone()).await?)
            }
        };
        let stored = rows.len() as u64;
        write::rows(cx, into, rows).await?;
        imported.stored += stored;
    }
}

fn open(file: Bytes, options: &ImportOptions, into: Option<&Collection>) -> Result<Import> {
    let destination = Destination::of(into.map(|collection| &collection.spec));
    Ok(Import::from_bytes("the request", file, options, destination)?)
}
