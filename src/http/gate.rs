//! Stands before every route of a node that has `--auth`.

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::response::{IntoResponse, Response};
use tonic::codegen::Service;

use crate::access::rules;
use crate::operations::{Operations, Result};

/// Gives the routes their state: the operations of whoever is calling.
pub fn guard(routes: Router<Operations>, operations: Operations) -> Router {
    match operations.checks_rights() {
        true => Router::new().fallback(admit).with_state((routes, operations)),
        false => routes.with_state(operations),
    }
}

async fn admit(
    State((routes, operations)): State<(Router<Operations>, Operations)>,
    request: Request,
) -> Result<Response> {
    let rule = rules::of_route(request.method().as_str(), request.uri().path());
    let authorization = request.headers().get(AUTHORIZATION).cloned();
    let operations = operations.enter(rule, authorization.as_ref().map(|it| it.as_bytes())).await?;
    let mut routes: Router = routes.with_state(operations);
    Ok(routes.call(request).await.into_response())
}
