//! `POST /v1/write/DB.COLL`.

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use sonde_cluster::WriteConcern;

use super::body::read;
use super::errors::with_status;
use crate::operations::{Imported, Kind, MAX_WRITE_BYTES, Operations, Result, import_options};

const CONCERN: &str = "write-concern";

pub async fn write(
    State(operations): State<Operations>,
    Path(collection): Path<String>,
    Query(flags): Query<Vec<(String, String)>>,
    body: Body,
) -> Result<Response> {
    let name = collection.parse()?;
    let flags = flags.iter().map(|(flag, value)| (flag.as_str(), value.as_str()));
    let concern = match flags.clone().rfind(|flag| flag.0 == CONCERN) {
        Some((_, name)) => name
            .parse::<WriteConcern>()
            .map_err(|remedy| Kind::Invalid.error(format!("{CONCERN} is unknown; {remedy}")))?,
        None => WriteConcern::default(),
    };
    let options = import_options(flags.filter(|flag| flag.0 != CONCERN))?;
    let Some((file, _received)) = read(&operations, body, MAX_WRITE_BYTES).await? else {
        let why = format!(
            "the body is over {} MiB; compress it, send it in parts, or use `sonde import`",
            MAX_WRITE_BYTES >> 20
        );
        return Ok(with_status(StatusCode::PAYLOAD_TOO_LARGE, &Kind::Invalid.error(why)));
    };
    let Imported { stored, rejected, rejections, notes } =
        operations.with_concern(concern).import(&name, file.into(), options).await?;
    let rejections: Vec<_> =
        rejections.iter().map(|it| json!({ "line": it.origin, "reason": it.reason })).collect();
    let mut report =
        json!({ "stored": stored, "rejected": rejected, "rejections": rejections, "notes": notes });
    if rejected == 0 {
        return Ok(Json(report).into_response());
    }
    report["error"] = "some rows could not be stored; correct those and send them again".into();
    Ok((StatusCode::BAD_REQUEST, Json(report)).into_response())
}
