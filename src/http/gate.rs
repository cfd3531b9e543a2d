//! Stands before every route, and admits only users while the cluster requires authentication.

use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::response::{IntoResponse, Response};
use tonic::codegen::Service;

use super::listener::RemoteAddress;
use crate::access::rules;
use crate::operations::{Operations, Result};

#[derive(Clone)]
struct Gate {
    routes: Router<Operations>,
    operations: Operations,
    /// The routes with a stranger's operations, made once.
    anonymous: Router,
}

/// Gives the routes their state: the operations of whoever is calling.
pub fn guard(routes: Router<Operations>, operations: Operations) -> Router {
    let anonymous = routes.clone().with_state(operations.clone());
    Router::new().fallback(admit).with_state(Gate { routes, operations, anonymous })
}

async fn admit(
    State(Gate { routes, operations, mut anonymous }): State<Gate>,
    ConnectInfo(RemoteAddress(address)): ConnectInfo<RemoteAddress>,
    request: Request,
) -> Result<Response> {
    if !operations.checks_rights() {
        return Ok(anonymous.call(request).await.into_response());
    }
    let rule = rules::of_route(request.method().as_str(), request.uri().path());
    let authorization = request.headers().get(AUTHORIZATION).cloned();
    let authorization = authorization.as_ref().map(|it| it.as_bytes());
    let mut routes: Router =
        routes.with_state(operations.enter(rule, authorization, address).await?);
    Ok(routes.call(request).await.into_response())
}
