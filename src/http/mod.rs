//! The routes on `--http`, which only translate to operations.
//!
//! ```text
//! listener: TLS -> origin: not another site's page -> auth: who is calling? -> a route
//! ```
//!
//! For example, `POST /v1/write/a.b?device-field=id` becomes an `ImportRequest` with the body as
//! its file, and the `ImportResponse` goes back as JSON.

mod answer;
mod auth;
mod body;
mod console;
mod errors;
mod influx;
mod listener;
mod monitoring;
mod origin;
mod query;
mod reports;
mod sql;
mod write;

use axum::routing::{get, post};
use axum::{Router, middleware};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::listener::{Listener, RemoteAddress};
use crate::access::tls::Tls;
use crate::error::Kind;
use crate::operations::Context;

pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    cx: Context,
    stopping: CancellationToken,
) -> anyhow::Result<()> {
    let is_loopback =
        listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback());
    let unknown = async || Kind::NotFound.error("there is no such route; see docs/http.md");
    let routes = Router::new()
        .route("/v1/write/{collection}", post(write::write))
        .route("/v1/sql/{database}", get(sql::get).post(sql::post))
        .merge(console::routes())
        .merge(influx::routes())
        .merge(monitoring::routes())
        .fallback(unknown);
    let routes = auth::guard(routes, cx.clone())
        .layer(middleware::from_fn_with_state(is_loopback, origin::refuse_foreign_pages))
        .into_make_service_with_connect_info::<RemoteAddress>();
    let listener = Listener::new(listener, tls, cx);
    Ok(axum::serve(listener, routes).with_graceful_shutdown(stopping.cancelled_owned()).await?)
}
