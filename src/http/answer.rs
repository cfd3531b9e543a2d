//! A query's rows as a response, in which a failure never passes for the end.
//!
//! JSON is streamed once it is long. If the query fails after that, the array is left open and the
//! connection is cut. CSV has no closing mark, and its header needs every row, so it is spooled and
//! then sent with its length. So is Parquet, whose schema needs every row.

use std::io::{self, Read, Seek};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bson::Document;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use tempfile::SpooledTempFile;

use crate::documents::to_json;
use crate::error::{Error, Kind, Result};
use crate::operations::{Context, blocking};
use crate::rows::{Csv, Parquet, flat_json};

/// How much is buffered. A JSON response that fails within this still gets an error status.
const HELD_BYTES: usize = 1 << 20;
/// A longer result must not use up the disk's reserve.
const MAX_ROWS_ON_A_FULL_DISK: usize = 10_000;

type Batches = BoxStream<'static, Result<Vec<Document>>>;

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Csv,
    Parquet,
    /// Whole documents, in canonical Extended JSON.
    Canonical,
}

/// `names` and `types` are those of the columns, if they are known before the rows.
pub async fn respond(
    cx: &Context,
    batches: Batches,
    (names, types): (&[String], &[String]),
    format: Format,
) -> Result<Response> {
    let json = "application/json";
    let (media_type, response) = match format {
        Format::Json => (json, array(batches, |row| flat_json(&row)).await?),
        Format::Canonical => (json, array(batches, |row| to_json(row, true)).await?),
        Format::Csv => {
            let write = |csv: Csv, file: &mut SpooledTempFile| csv.write(false, file);
            ("text/csv; charset=utf-8", spooled(cx, batches, Csv::new, Csv::push, write).await?)
        }
        Format::Parquet => {
            let new = |spool| Parquet::new(spool, names, types);
            let file = spooled(cx, batches, new, Parquet::push, Parquet::write);
            ("application/vnd.apache.parquet", file.await?)
        }
    };
    let headers = [(header::CONTENT_TYPE, media_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, response).into_response())
}

async fn array(batches: Batches, encode: fn(Document) -> String) -> Result<Response> {
    let mut lead = "\n";
    let rows = batches.and_then(move |batch| {
        let lead = std::mem::replace(&mut lead, ",\n");
        blocking(move || {
            let rows: Vec<_> = batch.into_iter().map(encode).collect();
            format!("{lead}{}", rows.join(",\n"))
        })
    });
    let mut rest = rows.chain(stream::iter([Ok(String::from("\n]\n"))])).boxed();
    let mut held = String::from("[");
    while held.len() < HELD_BYTES {
        match rest.try_next().await? {
            Some(piece) => held.push_str(&piece),
            None => return Ok(held.into_response()),
        }
    }
    let pieces = stream::iter([Ok(held)]).chain(rest).flat_map(|piece| match piece {
        Ok(piece) => stream::iter([Ok(piece)]).boxed(),
        Err(error) => abort_with(error),
    });
    Ok(Body::from_stream(pieces).into_response())
}

/// Ends a body with a line that holds the error, and then makes the server cut the connection.
fn abort_with(error: Error) -> BoxStream<'static, Result<String>> {
    let why = json!({ "error": error.message, "code": error.code });
    let cut = async move {
        // The server sends what it has whenever the body makes it wait.
        tokio::task::yield_now().await;
        Err(error)
    };
    stream::iter([Ok(format!("\n{why}\n"))]).chain(stream::once(cut)).boxed()
}

/// Gathers all the rows with `new` and `push`, and sends the file that `write` makes of them.
async fn spooled<R: Send + 'static>(
    cx: &Context,
    mut batches: Batches,
    new: impl FnOnce(SpooledTempFile) -> R,
    push: fn(&mut R, &Document) -> io::Result<()>,
    write: fn(R, &mut SpooledTempFile) -> io::Result<()>,
) -> Result<Response> {
    let spool = || SpooledTempFile::new_in(HELD_BYTES, cx.scratch());
    let mut rows = new(spool());
    let mut file = spool();
    let mut count = 0;
    while let Some(batch) = batches.try_next().await? {
        count += batch.len();
        if count > MAX_ROWS_ON_A_FULL_DISK && cx.is_short_of_disk() {
            return Err(spool_error(io::ErrorKind::StorageFull.into()));
        }
        let push = move || -> io::Result<_> {
            batch.iter().try_for_each(|row| push(&mut rows, row))?;
            Ok(rows)
        };
        rows = blocking(push).await?.map_err(spool_error)?;
    }
    let write = move || -> io::Result<_> {
        write(rows, &mut file)?;
        let length = file.stream_position()?;
        file.rewind()?;
        Ok((file, length))
    };
    let (file, length) = blocking(write).await?.map_err(spool_error)?;
    let pieces = stream::try_unfold(file, |mut file| async move {
        let read = move || -> io::Result<_> {
            let mut piece = Vec::new();
            (&mut file).take(HELD_BYTES as u64).read_to_end(&mut piece)?;
            Ok((!piece.is_empty()).then_some((piece, file)))
        };
        blocking(read).await?.map_err(spool_error)
    });
    Ok(([(header::CONTENT_LENGTH, length.to_string())], Body::from_stream(pieces)).into_response())
}

fn spool_error(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::InvalidInput {
        return Kind::Invalid.error(error);
    }
    Kind::Unavailable.error(format!(
        "cannot keep the rows in the data folder ({error}); ask for JSON, or for fewer rows"
    ))
}
