//! The web console: its files, which are in the binary, and the routes that it calls.

use axum::Router;
use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

use super::{query, reports};
use crate::error::{Kind, Result};
use crate::operations::Context;

/// Only the console's own files run or load, and the browser refuses to make markup of any string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const PAGE: &str = include_str!("../../console/index.html");

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../console/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "choice.js",
    "console.css",
    "devices.js",
    "dom.js",
    "download.js",
    "editor.js",
    "episodes.js",
    "format.js",
    "icon.svg",
    "main.js",
    "pages/alerts.js",
    "pages/backups.js",
    "pages/chart.js",
    "pages/chunks.js",
    "pages/cluster.js",
    "pages/device.js",
    "pages/import.js",
    "pages/jobs.js",
    "pages/letters.js",
    "pages/overview.js",
    "pages/query.js",
    "plan.js",
    "plot.js",
    "readings.js",
    "results.js",
    "series.js",
    "status.js",
    "storage.js",
    "trace.js",
    "upload.js",
    "vendor/codemirror.LICENSE",
    "vendor/codemirror.js",
    "vendor/uPlot.LICENSE",
    "vendor/uPlot.esm.js",
    "vendor/uPlot.min.css",
    "zone.js",
];

pub fn routes() -> Router<Context> {
    Router::new()
        .route("/", get(async || respond("text/html; charset=utf-8", PAGE)))
        .route("/console/{*file}", get(file))
        .route("/v1/status", get(reports::status))
        .route("/v1/collections", get(reports::collections))
        .route("/v1/chunks/{collection}", get(reports::chunks))
        .route("/v1/balancer", get(reports::balancer))
        .route("/v1/jobs", get(reports::jobs))
        .route("/v1/alerts", get(reports::alerts))
        .route("/v1/backups", get(reports::backups))
        .route("/v1/fields/{collection}", get(reports::fields))
        .route("/v1/query/{collection}", post(query::query))
}

async fn file(Path(name): Path<String>) -> Result<Response> {
    let missing = || Kind::NotFound.error("the console has no such file; it begins at /");
    let &(_, text) = FILES.iter().find(|file| file.0 == name).ok_or_else(missing)?;
    let media_type = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    Ok(respond(media_type, text))
}

fn respond(media_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // The files of two releases must not meet in one page.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
