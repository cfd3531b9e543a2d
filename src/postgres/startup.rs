//! The start of a connection: TLS, who is calling, and for which database.

use std::collections::BTreeMap;
use std::net::IpAddr;

use pgwire::messages::startup::{
    Authentication, NegotiateProtocolVersion, PasswordMessageFamily, Startup,
};
use pgwire::messages::{
    PgWireBackendMessage as Reply, PgWireFrontendMessage as Message, SslNegotiationMetaMessage,
};
use sonde_sql::{Session, Settings};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::TcpStream;

use super::wire::{self, Writer, broken};
use super::{Result, refuse};
use crate::access::Right;
use crate::access::scram::{ClientFirst, MECHANISM};
use crate::access::tls::{self, Stream, Tls};
use crate::operations::{Context, sign_in};

/// Answers requests for encryption. Gives the stream, its first real message, and whether the
/// client has left out TLS that the server requires.
pub async fn negotiate(
    mut stream: TcpStream,
    tls: Option<Tls>,
) -> Result<(Box<dyn Stream>, Message, bool)> {
    // A client may ask for GSSAPI, and then for TLS.
    for _ in 0..3 {
        let request = match wire::read_first(&mut stream, true).await? {
            Message::SslNegotiation(request) => request,
            first => return Ok((Box::new(stream), first, tls.is_some())),
        };
        let is_accepted =
            tls.is_some() && matches!(request, SslNegotiationMetaMessage::PostgresSsl(_));
        stream.write_u8(if is_accepted { b'S' } else { b'N' }).await.map_err(broken)?;
        if is_accepted {
            let mut stream = tls::accept(tls, stream).await.map_err(broken)?;
            let first = wire::read_first(&mut stream, false).await?;
            return Ok((stream, first, false));
        }
    }
    Err(broken("the client keeps asking for encryption"))
}

/// Signs the client in, and gives its context and its session.
pub async fn start(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut Writer,
    cx: &Context,
    address: IpAddr,
    Startup { protocol_number_minor, parameters, .. }: Startup,
) -> Result<(Context, Session)> {
    let extensions =
        Vec::from_iter(parameters.keys().filter(|it| it.starts_with("_pq_.")).cloned());
    if protocol_number_minor > 0 || !extensions.is_empty() {
        writer.send(Reply::NegotiateProtocolVersion(NegotiateProtocolVersion::new(
            Startup::PROTOCOL_VERSION_3_0,
            extensions,
        )))?;
    }
    let user = parameters.get("user").map_or("", String::as_str);
    let mut session = Session::new(parameters.get("database").map_or(user, String::as_str), user);
    let cx = match cx.rights.are_checked() {
        true => check_password(reader, writer, cx, address, user).await?,
        false => cx.clone(),
    };
    writer.send(Reply::Authentication(Authentication::Ok))?;
    cx.rights.allow_database(Right::Read, &session.database)?;
    for (name, value) in settings(&parameters) {
        session.settings.set(&name, Some(&value), &Settings::default())?;
    }
    Ok((cx, session))
}

/// Those that are parameters of their own, and those in `options`, as in `-c TimeZone=UTC`.
fn settings(parameters: &BTreeMap<String, String>) -> Vec<(String, String)> {
    let is_setting =
        |name: &str| !["user", "database", "options"].contains(&name) && !name.starts_with("_pq_.");
    let mut all = Vec::from_iter(parameters.clone().into_iter().filter(|it| is_setting(&it.0)));
    for word in parameters.get("options").into_iter().flat_map(|it| it.split_whitespace()) {
        let setting =
            word.strip_prefix("--").or(word.strip_prefix("-c")).unwrap_or(word).split_once('=');
        all.extend(setting.map(|(name, value)| (name.replace('-', "_"), value.into())));
    }
    all
}

async fn check_password(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut Writer,
    cx: &Context,
    address: IpAddr,
    user: &str,
) -> Result<Context> {
    let first = ask(reader, writer, Authentication::SASL(vec![MECHANISM.into()])).await?;
    let first =
        sonde_cluster::panics::contain(|| first.into_sasl_initial_response().ok()?.data).flatten();
    let Some(first) = first.and_then(|bytes| ClientFirst::parse(str::from_utf8(&bytes).ok()?))
    else {
        refuse!(
            INVALID_PASSWORD,
            "the client must sign in with {MECHANISM}, without channel binding"
        );
    };
    let (verifier, caller) = sign_in::verifier_of(cx, user).await;
    let (challenge, message) = first.challenge(verifier);
    let last = ask(reader, writer, Authentication::SASLContinue(message.into())).await?;
    let last = last.into_sasl_response().map_err(broken)?.data;
    let attempt = sign_in::begin(cx, address).await?;
    let proof = challenge
        .verify(str::from_utf8(&last).unwrap_or_default())
        .ok_or_else(sign_in::wrong_password)?;
    attempt.succeed();
    writer.send(Reply::Authentication(Authentication::SASLFinal(proof.into())))?;
    Ok(cx.on_behalf_of(caller))
}

async fn ask(
    reader: &mut (impl AsyncRead + Unpin),
    writer: &mut Writer,
    question: Authentication,
) -> Result<PasswordMessageFamily> {
    writer.send(Reply::Authentication(question))?;
    writer.flush().await?;
    match wire::read(reader, None).await?.0 {
        Message::PasswordMessageFamily(answer) => Ok(answer),
        _ => refuse!(
            INVALID_PASSWORD,
            "this server requires authentication; give a user and a password"
        ),
    }
}
