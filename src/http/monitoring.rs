//! The routes for Prometheus, load balancers and process supervisors.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use crate::operations::{Context, cluster, metrics};

pub fn routes() -> Router<Context> {
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || Json(json!({ "alive": true }))))
        .route("/readyz", get(readiness))
}

async fn metrics(State(cx): State<Context>) -> impl IntoResponse {
    let media_type = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (media_type, metrics::text(&cx).await)
}

async fn readiness(State(cx): State<Context>) -> impl IntoResponse {
    let reasons = cluster::obstacles(&cx);
    let status = if reasons.is_empty() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(json!({ "ready": reasons.is_empty(), "reasons": reasons })))
}
