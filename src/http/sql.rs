//! `GET /v1/sql/DB?q=..`, whose CSV a spreadsheet can open by its address, and `POST /v1/sql/DB`.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use bson::{Bson, Document};
use futures::{StreamExt, stream};
use sonde_sql::MAX_TEXT_BYTES;

use super::answer::{self, Format};
use super::body::read;
use crate::error::{Error, Kind, Result, refuse};
use crate::operations::{Context, sql};
use crate::rows::Csv;
use crate::units::parse_duration;
use crate::v1::{ReadFrom, SqlRequest};

const KEYS: &str = "q, param, format, limit, timezone, timeout, read, ignore-expired or explain";

type Parameters = Query<Vec<(String, String)>>;

pub async fn get(
    State(cx): State<Context>,
    Path(database): Path<String>,
    Query(parameters): Parameters,
) -> Result<Response> {
    answer(&cx, SqlRequest { database, ..SqlRequest::default() }, parameters, Format::Csv).await
}

pub async fn post(
    State(cx): State<Context>,
    Path(database): Path<String>,
    Query(parameters): Parameters,
    body: Body,
) -> Result<Response> {
    let Some((body, _memory)) = read(&cx, body, MAX_TEXT_BYTES).await? else {
        refuse!(Kind::Invalid, "the statement is over 1 MiB; put long lists in a plain collection");
    };
    let sql =
        str::from_utf8(&body).map_err(|_| Kind::Invalid.error("the body is not UTF-8"))?.into();
    answer(&cx, SqlRequest { database, sql, ..SqlRequest::default() }, parameters, Format::Json)
        .await
}

async fn answer(
    cx: &Context,
    mut request: SqlRequest,
    parameters: Vec<(String, String)>,
    mut format: Format,
) -> Result<Response> {
    let mut is_explained = false;
    let mut limit = usize::MAX;
    for (key, value) in parameters {
        match (key.as_str(), value.as_str()) {
            ("q", _) if request.sql.is_empty() => request.sql = value,
            ("param", _) => request.parameters.push(value),
            ("timezone", _) => request.timezone = Some(value),
            ("timeout", _) => {
                request.timeout_millis =
                    parse_duration(&value).map_err(|why| Kind::Invalid.error(why))?
            }
            ("limit", _) if let Ok(rows) = value.parse() => limit = rows,
            ("read", "primary") => request.set_read(ReadFrom::Primary),
            ("read", "secondary") => request.set_read(ReadFrom::Secondary),
            ("ignore-expired", "" | "true" | "false") => request.ignore_expired = value != "false",
            ("explain", "" | "true" | "false") => is_explained = value != "false",
            ("format", "csv") => format = Format::Csv,
            ("format", "json") => format = Format::Json,
            ("format", "canonical") => format = Format::Canonical,
            ("format", "parquet") => format = Format::Parquet,
            _ => refuse!(
                Kind::Invalid,
                "{key}={value} is unknown or given twice; use {KEYS}, as in docs/sql.md"
            ),
        }
    }
    if is_explained {
        return Ok(Json(Bson::from(sql::explain(cx, request).await?).into_relaxed_extjson())
            .into_response());
    }
    let mut cursor = sql::run_request(cx, request).await?;
    let (names, types) = (cursor.field_names(), cursor.type_names());
    cursor.limit(limit);
    let first = cursor.next_documents().await?;
    if first.is_none() && matches!(format, Format::Csv) {
        let text = Csv::header(&names).map_err(|why| Kind::Internal.error(why))?;
        return Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], text).into_response());
    }
    let rest = stream::try_unfold(cursor, |mut cursor| async move {
        Ok::<Option<(Vec<Document>, _)>, Error>(
            cursor.next_documents().await?.map(|batch| (batch, cursor)),
        )
    });
    let batches = stream::iter(first.map(Ok)).chain(rest).boxed();
    answer::respond(cx, batches, (&names, &types), format).await
}
