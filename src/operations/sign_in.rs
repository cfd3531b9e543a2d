//! Finds out who is calling, from a password or a SCRAM proof.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Caller, Context};
use crate::access::rules::Rule;
use crate::access::scram::Verifier;
use crate::access::{Attempt, User};
use crate::error::{Code, Error, Kind, Result};

/// The error for a wrong password, and for an unknown name too, so that it reveals no names.
pub fn wrong_password() -> Error {
    let why = "authentication failed: the user or the password is wrong; check both";
    Error { code: Code::AuthenticationFailed.into(), ..Kind::Unauthenticated.error(why) }
}

/// The context of whoever an `Authorization` header names, if `rule` admits them.
pub async fn authenticate(
    cx: &Context,
    rule: Rule,
    authorization: Option<&[u8]>,
    peer: SocketAddr,
) -> Result<Context> {
    let admitted = match authorization.filter(|_| rule != Rule::Open) {
        Some(header) => {
            cx.on_behalf_of(Caller::User(Arc::new(check_password(cx, header, peer).await?)))
        }
        None => cx.clone(),
    };
    admitted.rights.confirm(rule)?;
    admitted.rights.admit(rule).map(|()| admitted)
}

async fn check_password(cx: &Context, header: &[u8], peer: SocketAddr) -> Result<User> {
    let (name, password) = parse_basic(header).ok_or_else(|| {
        let why = "cannot read the credentials; send `Basic `, then USER:PASSWORD in base64. For \
                   InfluxDB's API, a token is USER:PASSWORD";
        Kind::Unauthenticated.error(why)
    })?;
    if let Some(user) = cx.router.catalog().record::<User>(&name)
        && cx.passwords.remembers(user, &password, peer)
    {
        return Ok(user.clone());
    }
    let attempt = begin(cx, peer.ip()).await?;
    let catalog = cx.catalog().await;
    let user = catalog.record::<User>(&name);
    let is_right = cx.passwords.check(user, &password, peer).await;
    let user = user.filter(|_| is_right).ok_or_else(wrong_password)?;
    attempt.succeed();
    Ok(user.clone())
}

/// A listener calls this for each connection that it accepts, before any of its requests.
pub fn note_connection(cx: &Context, peer: SocketAddr) {
    cx.passwords.forget_connection(peer);
}

/// Waits until a password from that address may be checked.
pub async fn begin(cx: &Context, address: IpAddr) -> Result<Attempt> {
    cx.throttle.begin(address).await.ok_or_else(|| {
        Kind::Unavailable.error(format!(
            "too many wrong passwords have come from {address}, so this one was not checked; \
             stop the client that sends them, and try again"
        ))
    })
}

/// The verifier that a SCRAM client must match, and the caller that it becomes if it does.
pub async fn verifier_of(cx: &Context, name: &str) -> (Verifier, Caller) {
    let catalog = cx.catalog().await;
    let known = catalog.record::<User>(name).and_then(|user| {
        Some((Verifier::parse(&user.verifier)?, Caller::User(Arc::new(user.clone()))))
    });
    known.unwrap_or_else(|| (Verifier::decoy(&catalog.cluster_id, name), Caller::Anonymous))
}

fn parse_basic(header: &[u8]) -> Option<(String, String)> {
    let (scheme, encoded) = std::str::from_utf8(header).ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (name.into(), password.into()))
}
