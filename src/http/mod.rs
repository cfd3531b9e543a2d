//! The routes on `--http`. They only translate to [`Operations`].

mod answer;
mod console;
mod errors;
mod monitoring;
mod origin;
mod query;
mod reports;
mod write;

use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::operations::{Kind, Operations};

pub async fn serve(listener: TcpListener, operations: Operations, mut stop: watch::Receiver<bool>) {
    let is_loopback = listener.local_addr().is_ok_and(|address| address.ip().is_loopback());
    let unknown = async || Kind::NotFound.error("there is no such route; see docs/http.md");
    let routes = Router::new()
        .route("/v1/write/{collection}", post(write::write))
        .merge(console::routes())
        .merge(monitoring::routes())
        .fallback(unknown)
        .layer(middleware::from_fn_with_state(is_loopback, origin::refuse_foreign_pages))
        .with_state(operations);
    // Without it, an answer only waits a little longer.
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    let stopping = async move { drop(stop.wait_for(|&stopping| stopping).await) };
    if let Err(error) = axum::serve(listener, routes).with_graceful_shutdown(stopping).await {
        tracing::error!("no longer serving HTTP: {error}");
    }
}
