//! Keeps other sites' pages from using the routes through a visitor's browser.
//!
//! A browser names the page behind a request in `Origin`. A page can also have its own name resolve
//! to loopback, which makes it the same origin, but `Host` then gives that name away.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::errors::with_status;
use crate::error::Kind;

pub async fn refuse_foreign_pages(
    State(is_loopback): State<bool>,
    request: Request,
    next: Next,
) -> Response {
    match refusal_reason(request.headers(), is_loopback) {
        Some(why) => with_status(StatusCode::FORBIDDEN, &Kind::Invalid.error(why)),
        None => next.run(request).await,
    }
}

fn refusal_reason(headers: &HeaderMap, is_loopback: bool) -> Option<&'static str> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST);
    let is_own = |origin: &str| {
        let pair = origin.split_once("://").zip(host);
        pair.is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host))
    };
    if is_loopback && !host.is_none_or(names_loopback) {
        Some("the Host header does not name this machine; use localhost or 127.0.0.1")
    } else if !text(header::ORIGIN).is_none_or(is_own) {
        Some("a page from another site may not use this server; call it from a program")
    } else {
        None
    }
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
    })
}
