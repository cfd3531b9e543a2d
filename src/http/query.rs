//! `POST /v1/query/DB.COLL`: a pipeline, with a dashboard's range, interval and devices as its
//! variables.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bson::{Bson, DateTime, Document, bson, doc};
use sonde_cluster::ReadFrom;
use sonde_model::{BUCKET_NANOS, MILLI_NANOS, Namespace};
use sonde_query::{OnExpired, Request};

use super::answer::{self, Format};
use super::body::read;
use super::errors::with_status;
use crate::error::{Error, Kind, Result, refuse};
use crate::operations::{Context, queries};
use crate::units::parse_duration;

const MAX_BODY_BYTES: usize = 16 << 20;
const EXAMPLE: &str = r#"{"pipeline": [{"$count": "n"}]}"#;
const KEYS: &str = "pipeline, from, to, interval, devices, let, snap, ignore-expired, format, limit, \
                    explain, timeout or read";

pub async fn query(
    State(cx): State<Context>,
    Path(collection): Path<String>,
    Query(parameters): Query<Vec<(String, String)>>,
    body: Body,
) -> Result<Response> {
    let collection: Namespace = collection.parse()?;
    let Some((body, memory)) = read(&cx, body, MAX_BODY_BYTES).await? else {
        let why = format!("the body is over {} MiB; send a shorter query", MAX_BODY_BYTES >> 20);
        return Ok(with_status(StatusCode::PAYLOAD_TOO_LARGE, &Kind::Invalid.error(why)));
    };
    let parse = move || QueryOptions::parse(collection, options(&body, parameters)?);
    let QueryOptions { request, format, is_explained } = memory.parse(parse).await??;
    if is_explained {
        let plan = Bson::Document(queries::explain(&cx, request).await?);
        return Ok(Json(plan.into_relaxed_extjson()).into_response());
    }
    let cursor = queries::aggregate(&cx, request).await?;
    let batches = futures::stream::try_unfold(cursor, |mut cursor| async move {
        Ok::<_, Error>(cursor.next_batch().await?.map(|batch| (batch, cursor)))
    });
    answer::respond(&cx, Box::pin(batches), (&[], &[]), format).await
}

/// The body's keys, and the URL's parameters as more of them.
fn options(body: &[u8], parameters: Vec<(String, String)>) -> Result<Document> {
    let refuse = |why: &str| Kind::Invalid.error(format!("{why}; write it like {EXAMPLE}"));
    let text = str::from_utf8(body).map_err(|_| refuse("the body is not UTF-8"))?;
    Request::check_text(text)?;
    let mut options = match sonde_ingest::parse_json(text.trim_start_matches('\u{feff}')) {
        Ok(Bson::Document(options)) => options,
        Ok(Bson::Array(stages)) => doc! { "pipeline": stages },
        Ok(_) => return Err(refuse("the body is neither an object nor an array of stages")),
        Err(error) => return Err(refuse(&format!("cannot read the query: {error}"))),
    };
    let (devices, others): (Vec<_>, Vec<_>) =
        parameters.into_iter().partition(|(key, _)| key == "devices");
    let devices = Vec::from_iter(devices.into_iter().map(|(_, device)| Bson::String(device)));
    let devices = (!devices.is_empty()).then(|| (String::from("devices"), Bson::Array(devices)));
    let others = others.into_iter().map(|(key, text)| (key, Bson::String(text)));
    for (key, value) in others.chain(devices) {
        if options.insert(key.as_str(), value).is_some() {
            refuse!(Kind::Invalid, "{key:?} is given twice; leave one out");
        }
    }
    if options.get_array("pipeline").is_err() {
        return Err(refuse("the body has no pipeline, which is an array of stages"));
    }
    Ok(options)
}

struct QueryOptions {
    request: Request,
    format: Format,
    is_explained: bool,
}

impl QueryOptions {
    fn parse(collection: Namespace, options: Document) -> Result<Self> {
        let request = Request::new(collection, Vec::new());
        let mut parsed = Self { request, format: Format::Json, is_explained: false };
        let mut limit = None;
        for (key, value) in options {
            let refuse = |why: String| Kind::Invalid.error(format!("{key:?} {why}"));
            match key.as_str() {
                "limit" => {
                    let why = || refuse("is not a count; give a whole number above 0".into());
                    limit = Some(count(&value).ok_or_else(why)?);
                }
                _ => parsed.set(&key, value).map_err(refuse)?,
            }
        }
        let Request { pipeline, variables, snaps, .. } = &mut parsed.request;
        if let (Ok(from), Ok(to)) = (variables.get_datetime("from"), variables.get_datetime("to"))
            && from > to
        {
            return Err(Kind::Invalid.error(r#""from" is later than "to"; exchange them"#));
        }
        if *snaps {
            widen_range(variables);
        }
        // `$merge` and `$out` return no rows, and must stay the last stage.
        let stores = |stage: &Document| stage.contains_key("$merge") || stage.contains_key("$out");
        if !pipeline.last().and_then(Bson::as_document).is_some_and(stores) {
            pipeline.extend(limit.map(|limit| bson!({ "$limit": limit })));
        }
        Ok(parsed)
    }

    /// An error continues a sentence that names the key.
    fn set(&mut self, key: &str, value: Bson) -> std::result::Result<(), String> {
        let expected = |what: &str| Err(format!("must be {what}"));
        match (key, value) {
            ("pipeline", Bson::Array(stages)) => self.request.pipeline = stages,
            ("from" | "to", time) => self.bind(key, sonde_ingest::parse_date(&time)?.into())?,
            ("interval", length) => self.bind(key, millis(&length)?.into())?,
            // A variable is an expression, in which a device named `$x` would be a field.
            ("devices", Bson::Array(all)) => self.bind(key, bson!({ "$literal": all }))?,
            ("devices", one) => self.bind(key, bson!({ "$literal": [one] }))?,
            ("let", Bson::Document(variables)) => {
                variables.into_iter().try_for_each(|(name, value)| self.bind(&name, value))?;
            }
            ("let", _) => return expected(r#"an object in the body, like {"threshold": 60}"#),
            ("format", name) => match name.as_str() {
                Some("json") => self.format = Format::Json,
                Some("csv") => self.format = Format::Csv,
                Some("parquet") => self.format = Format::Parquet,
                Some("canonical") => self.format = Format::Canonical,
                _ => return expected("json, csv, parquet or canonical"),
            },
            ("explain", switch) => self.is_explained = is_on(&switch)?,
            ("snap", switch) => self.request.snaps = is_on(&switch)?,
            ("ignore-expired", switch) => {
                if is_on(&switch)? {
                    self.request.on_expired = OnExpired::Ignore;
                }
            }
            ("timeout", length) => {
                self.request.timeout = Some(Duration::from_millis(millis(&length)?.unsigned_abs()));
            }
            ("read", member) => match member.as_str() {
                Some("primary") => self.request.read_from = ReadFrom::Primary,
                Some("secondary") => self.request.read_from = ReadFrom::Secondary,
                _ => return expected("primary or secondary"),
            },
            _ => return Err(format!("is unknown; use {KEYS}")),
        }
        Ok(())
    }

    fn bind(&mut self, name: &str, value: Bson) -> std::result::Result<(), String> {
        match self.request.variables.insert(name, value) {
            None => Ok(()),
            Some(_) => Err(format!("binds $${name} a second time; rename the one in \"let\"")),
        }
    }
}

/// To whole buckets. The planner widens only what it scans, and an `$expr` would narrow that again.
fn widen_range(variables: &mut Document) {
    const BUCKET_MILLIS: i64 = BUCKET_NANOS / MILLI_NANOS;
    for (name, slack) in [("from", 0), ("to", BUCKET_MILLIS - 1)] {
        if let Some(Bson::DateTime(date)) = variables.get_mut(name) {
            let millis = date.timestamp_millis().saturating_add(slack);
            *date = DateTime::from_millis(millis.saturating_sub(millis.rem_euclid(BUCKET_MILLIS)));
        }
    }
}

/// A whole number above 0, which a URL or a dashboard's template may have made text.
fn count(value: &Bson) -> Option<i64> {
    let number = match value {
        Bson::Int32(number) => Some((*number).into()),
        Bson::Int64(number) => Some(*number),
        Bson::Double(number) => number.to_string().parse().ok(),
        Bson::String(text) => text.parse().ok(),
        _ => None,
    };
    number.filter(|&number| number > 0)
}

fn millis(value: &Bson) -> std::result::Result<i64, String> {
    let written = || i64::try_from(parse_duration(value.as_str()?).ok()?).ok();
    let why = "is not a duration; give milliseconds above 0, or write it like 30s, 5m or 1h";
    count(value).or_else(written).ok_or_else(|| why.into())
}

fn is_on(value: &Bson) -> std::result::Result<bool, String> {
    match (value.as_bool(), value.as_str()) {
        (Some(is_on), _) => Ok(is_on),
        (_, Some("" | "true")) => Ok(true),
        (_, Some("false")) => Ok(false),
        _ => Err("must be true or false".into()),
    }
}
