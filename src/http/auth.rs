//! Stands before every route, and admits only users while the cluster requires authentication.

use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::response::{IntoResponse, Response};
use tonic::codegen::Service;

use super::influx::{self, Api};
use super::listener::RemoteAddress;
use crate::access::rules;
use crate::error::Result;
use crate::operations::{Context, sign_in};

#[derive(Clone)]
struct AuthState {
    routes: Router<Context>,
    cx: Context,
    /// The routes with the anonymous context, made once.
    anonymous: Router,
}

/// Gives the routes their state: the context of whoever is calling.
pub fn guard(routes: Router<Context>, cx: Context) -> Router {
    let anonymous = routes.clone().with_state(cx.clone());
    Router::new().fallback(admit).with_state(AuthState { routes, cx, anonymous })
}

async fn admit(
    State(AuthState { routes, cx, mut anonymous }): State<AuthState>,
    ConnectInfo(RemoteAddress(address)): ConnectInfo<RemoteAddress>,
    request: Request,
) -> Result<Response> {
    if !cx.rights.are_checked() {
        return Ok(anonymous.call(request).await.into_response());
    }
    let rule = rules::of_route(request.method().as_str(), request.uri().path());
    let header = request.headers().get(AUTHORIZATION);
    let api = Api::of(request.uri());
    let credentials = api.and_then(|_| influx::credentials(request.uri(), header));
    let credentials = credentials.or_else(|| Some(header?.as_bytes().into()));
    match (sign_in::authenticate(&cx, rule, credentials.as_deref(), address).await, api) {
        (Err(refusal), Some(api)) => Ok(api.refusal(refusal)),
        (admitted, _) => {
            let mut routes: Router = routes.with_state(admitted?);
            Ok(routes.call(request).await.into_response())
        }
    }
}
