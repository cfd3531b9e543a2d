//! InfluxDB's write API, versions 1 and 2.
//!
//! Its clients go by the status. Telegraf drops a batch at most of the 4xx, divides it at 413, and sends it
//! again at 401, 403 and any 5xx. So a failure that is not the lines' own fault is never a 4xx.

use std::collections::HashMap;
use std::sync::LazyLock;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use base64::prelude::{BASE64_STANDARD, Engine};
use regex::Regex;
use serde_json::{Value, json};
use sonde_model::Precision;

use super::body::read;
use crate::error::{Error, Kind, Result, refuse};
use crate::operations::write::MAX_WRITE_BYTES;
use crate::operations::{Context, SMALL_REQUEST_BYTES, influx};

/// The first version of InfluxDB with both of the APIs. Some clients refuse a server that names none.
const VERSION: &str = "1.8.0-sonde";

/// `CREATE DATABASE name`, and perhaps a retention policy.
static CREATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r#"(?is)^create\s+database\s+(?:"([^"]*)"|([^\s";]+))(\s+with\s[^;]*)?$"#).ok()
});

type Parameters = HashMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    One,
    Two,
}

pub fn routes() -> Router<Context> {
    let health = async || {
        Json(json!({ "name": "influxdb", "status": "pass", "version": VERSION, "checks": [] }))
    };
    Router::new()
        .route("/ping", get(async || StatusCode::NO_CONTENT))
        .route("/health", get(health))
        .route("/query", get(query).post(query))
        .route("/write", post(write))
        .route("/api/v2/write", post(write))
        .layer(middleware::map_response(async |mut response: Response| {
            response.headers_mut().insert("x-influxdb-version", HeaderValue::from_static(VERSION));
            response.headers_mut().insert("x-influxdb-build", HeaderValue::from_static("OSS"));
            response
        }))
}

impl Api {
    pub fn of(uri: &Uri) -> Option<Self> {
        match uri.path() {
            "/write" | "/query" => Some(Self::One),
            "/api/v2/write" => Some(Self::Two),
            _ => None,
        }
    }

    pub fn refusal(self, error: Error) -> Response {
        let (status, code) = match error.kind {
            Kind::Invalid => (StatusCode::BAD_REQUEST, "invalid"),
            Kind::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Kind::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            Kind::MemoryLimit => (StatusCode::PAYLOAD_TOO_LARGE, "request too large"),
            Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal error"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        };
        let body = match self {
            Self::One => json!({ "error": error.message }),
            Self::Two => json!({ "code": code, "message": error.message }),
        };
        // This has the usual headers, such as the one that asks for a password.
        let mut headers = error.into_response().into_parts().0.headers;
        if status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        (status, headers, Json(body)).into_response()
    }
}

/// As `Basic`, the credentials that only these routes take: `Token USER:PASSWORD`, or `u` and `p`.
pub fn credentials(uri: &Uri, authorization: Option<&HeaderValue>) -> Option<Vec<u8>> {
    let pair = match authorization {
        Some(header) => {
            let (scheme, token) = str::from_utf8(header.as_bytes()).ok()?.split_once(' ')?;
            ["token", "bearer"]
                .iter()
                .any(|it| scheme.eq_ignore_ascii_case(it))
                .then(|| token.to_owned())?
        }
        None => {
            let Query(parameters) = Query::<Parameters>::try_from_uri(uri).ok()?;
            format!("{}:{}", parameters.get("u")?, parameters.get("p")?)
        }
    };
    Some(format!("Basic {}", BASE64_STANDARD.encode(pair)).into())
}

async fn write(
    State(cx): State<Context>,
    uri: Uri,
    Query(parameters): Query<Parameters>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let api = Api::of(&uri).unwrap_or(Api::One);
    match store(&cx, api, &parameters, &headers, body).await {
        Ok(()) => StatusCode::NO_CONTENT.into_response(),
        Err(error) => api.refusal(error),
    }
}

async fn store(
    cx: &Context,
    api: Api,
    parameters: &Parameters,
    headers: &HeaderMap,
    body: Body,
) -> Result<()> {
    // A client that is still sending would see a broken connection, and not a refusal.
    let (body, _memory) = read(cx, body, MAX_WRITE_BYTES).await?.ok_or_else(influx::too_large)?;
    let key = if api == Api::One { "db" } else { "bucket" };
    // A bucket may be written `database/retention-policy`.
    let Some(database) =
        parameters.get(key).and_then(|it| it.split('/').next()).filter(|it| !it.is_empty())
    else {
        refuse!(Kind::Invalid, "database is required; add ?{key}=NAME");
    };
    let precision = match parameters.get("precision").map_or("", String::as_str) {
        "" | "n" | "ns" => (1, Precision::Nanosecond),
        "u" | "us" | "µ" => (1, Precision::Microsecond),
        "ms" => (1, Precision::Millisecond),
        "s" => (1, Precision::Second),
        "m" => (60, Precision::Second),
        "h" => (3600, Precision::Second),
        other => {
            refuse!(Kind::Invalid, "invalid precision {other:.20?}; use ns, us, ms, s, m or h")
        }
    };
    let is_gzip = match headers
        .get(header::CONTENT_ENCODING)
        .map(|it| it.as_bytes().to_ascii_lowercase())
        .as_deref()
    {
        Some(b"gzip" | b"x-gzip") => true,
        None | Some(b"identity" | b"") => false,
        Some(_) => {
            refuse!(Kind::Invalid, "that Content-Encoding is not supported; use gzip, or none")
        }
    };
    let request =
        influx::Request { database: database.into(), body: body.into(), is_gzip, precision };
    let influx::Written { stored, rejected, first_rejection } = influx::write(cx, request).await?;
    let Some((line, reason)) = first_rejection else { return Ok(()) };
    // Clients look for these words.
    let partial = if stored > 0 { "partial write: " } else { "" };
    refuse!(Kind::Invalid, "{partial}unable to parse line {line}: {reason} dropped={rejected}")
}

/// The two statements that writers begin with.
async fn query(
    State(cx): State<Context>,
    Query(mut parameters): Query<Parameters>,
    body: Body,
) -> Response {
    let answered = async {
        let too_long = || Kind::Invalid.error("the statement is over 32 KiB; send one at a time");
        let (form, _memory) = read(&cx, body, SMALL_REQUEST_BYTES).await?.ok_or_else(too_long)?;
        parameters.extend(form_urlencoded::parse(&form).into_owned());
        answer(&cx, parameters.get("q").map_or("", String::as_str)).await
    };
    match answered.await {
        Ok(result) => Json(json!({ "results": [result] })).into_response(),
        Err(error) => Api::One.refusal(error),
    }
}

async fn answer(cx: &Context, statement: &str) -> Result<Value> {
    let statement = statement.trim().trim_end_matches(';').trim_end();
    let mut result = json!({ "statement_id": 0 });
    if let Some(create) = CREATE.as_ref().and_then(|pattern| pattern.captures(statement)) {
        // A database exists once it has a collection.
        influx::check_database(cx, create.get(1).or(create.get(2)).map_or("", |it| it.as_str()))?;
        if create.get(3).is_some() {
            let text = "the retention policy is ignored; use `sonde collection set --keep-raw`";
            result["messages"] = json!([{ "level": "warning", "text": text }]);
        }
    } else if statement.to_ascii_lowercase().split_whitespace().eq(["show", "databases"]) {
        let values = Vec::from_iter(influx::databases(cx).await.into_iter().map(|name| [name]));
        result["series"] = json!([{ "name": "databases", "columns": ["name"], "values": values }]);
    } else {
        refuse!(
            Kind::Invalid,
            "of InfluxQL, only CREATE DATABASE and SHOW DATABASES are supported; send a pipeline to /v1/query"
        );
    }
    Ok(result)
}
