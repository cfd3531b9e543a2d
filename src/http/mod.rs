//! The routes on `--http`. They only translate to [`Operations`].

mod answer;
mod body;
mod console;
mod errors;
mod gate;
mod listener;
mod monitoring;
mod origin;
mod query;
mod reports;
mod write;

use axum::routing::post;
use axum::{Router, middleware};
use tokio::net::TcpListener;

use self::listener::{Listener, RemoteAddress};
use crate::access::tls::Tls;
use crate::operations::{Kind, Operations};
use crate::stopping::Stopping;

pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    operations: Operations,
    stopping: Stopping,
) {
    let is_loopback =
        listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    let unknown = async || Kind::NotFound.error("there is no such route; see docs/http.md");
    let routes = Router::new()
        .route("/v1/write/{collection}", post(write::write))
        .merge(console::routes())
        .merge(monitoring::routes())
        .fallback(unknown);
    let routes = gate::guard(routes, operations.clone())
        .layer(middleware::from_fn_with_state(is_loopback, origin::refuse_foreign_pages))
        .into_make_service_with_connect_info::<RemoteAddress>();
    let listener = Listener::new(listener, tls, operations);
    if let Err(error) = axum::serve(listener, routes).with_graceful_shutdown(stopping.wait()).await
    {
        tracing::error!("no longer serving HTTP: {error}");
    }
}
