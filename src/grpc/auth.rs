//! Stands before every RPC: it admits nodes to the peer service, and users to the others.

use std::net::SocketAddr;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sonde_cluster::rpc::PeerService;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};

use super::Service;
use crate::access::{rules, tls};
use crate::error::{Error, Kind};
use crate::operations::sign_in;

const PEERS: &str = <PeerService as NamedService>::NAME;
const PACKAGE: &str = "sonde.v1.";

pub(super) async fn guard(
    State(service): State<Service>,
    request: Request,
    next: Next,
) -> Response {
    let rpc = request.uri().path().trim_start_matches('/');
    if rpc.starts_with(PEERS) {
        let is_open = tls_info(&request).is_none() && !service.cx.rights.are_checked();
        if is_open || is_from_node(&request) {
            return next.run(request).await;
        }
        return refuse(Kind::Forbidden.error(
            "only a node's certificate may use the peer service; give every node --tls-cert, \
             --tls-key and the same --tls-ca",
        ));
    } else if !service.cx.rights.are_checked() {
        return next.run(request).await;
    }
    let rule = rules::of_rpc(rpc);
    let is_own = rpc.starts_with(PACKAGE);
    let authorization = request.headers().get(AUTHORIZATION).cloned();
    let authorization = authorization.as_ref().map(|it| it.as_bytes());
    let Some(address) = remote_address(&request) else {
        return refuse(Kind::Unavailable.error("the connection has closed; connect again"));
    };
    match sign_in::authenticate(&service.cx, rule, authorization, address).await {
        Err(error) => refuse(error),
        // The services are made anew around the caller's context, so no handler can use others.
        Ok(cx) if is_own => {
            let mut routes = Service { cx, ..service }.add_to(Routes::default());
            routes.call(request).await.into_response()
        }
        Ok(_) => next.run(request).await,
    }
}

fn tls_info(request: &Request) -> Option<&TlsConnectInfo<TcpConnectInfo>> {
    request.extensions().get()
}

fn remote_address(request: &Request) -> Option<SocketAddr> {
    let beneath_tls = tls_info(request).map(TlsConnectInfo::get_ref);
    let connection = beneath_tls.or_else(|| request.extensions().get::<TcpConnectInfo>());
    connection?.remote_addr()
}

/// The handshake has checked that `--tls-ca` signed any certificate that is here.
fn is_from_node(request: &Request) -> bool {
    let chain = tls_info(request).and_then(TlsConnectInfo::peer_certs);
    chain.is_some_and(|chain| chain.first().is_some_and(tls::names_a_node))
}

fn refuse(error: Error) -> Response {
    Status::from(error).into_http::<Body>().into_response()
}
