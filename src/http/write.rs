//! `POST /v1/write/DB.COLL`.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bson::Bson;
use serde_json::{Value, json};
use sonde_cluster::WriteConcern;

use super::body::read;
use super::errors::with_status;
use crate::error::{Kind, Result};
use crate::operations::import::Preview;
use crate::operations::write::MAX_WRITE_BYTES;
use crate::operations::{Context, import};
use crate::v1;

const CONCERN: &str = "write-concern";

pub async fn write(
    State(cx): State<Context>,
    Path(collection): Path<String>,
    Query(flags): Query<Vec<(String, String)>>,
    body: Body,
) -> Result<Response> {
    let mut request = v1::ImportRequest { collection, ..Default::default() };
    let mut is_dry_run = false;
    for (key, value) in flags {
        if key == "dry-run" {
            is_dry_run = !matches!(value.as_str(), "false" | "0");
        } else if key == CONCERN {
            let unknown = |remedy| Kind::Invalid.error(format!("{CONCERN} is unknown; {remedy}"));
            request.set_write_concern(value.parse::<WriteConcern>().map_err(unknown)?.into());
        } else {
            request.options.push(v1::Property { key, value });
        }
    }
    let Some((file, _memory)) = read(&cx, body, MAX_WRITE_BYTES).await? else {
        let why = format!(
            "the body is over {} MiB; compress it, send it in parts, or use `sonde import`",
            MAX_WRITE_BYTES >> 20
        );
        return Ok(with_status(StatusCode::PAYLOAD_TOO_LARGE, &Kind::Invalid.error(why)));
    };
    request.file = file.into();
    if is_dry_run {
        return Ok(Json(describe(import::preview(&cx, request).await?)).into_response());
    }
    let imported = import::run(&cx, request).await?;
    let mut report = json!(imported);
    if imported.rejected == 0 {
        return Ok(Json(report).into_response());
    }
    report["error"] = "some rows could not be stored; correct those and send them again".into();
    Ok((StatusCode::BAD_REQUEST, Json(report)).into_response())
}

fn describe(Preview { report, first_rows, spec }: Preview) -> Value {
    let mut described = json!(report);
    described["options"] = json!(v1::CollectionOptions::from(spec.as_ref()));
    described["firstRows"] =
        first_rows.into_iter().map(|it| Bson::from(it).into_canonical_extjson()).collect();
    described
}
