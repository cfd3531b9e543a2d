//! What a client asks before it asks for data.

use bson::{Document, doc};
use sonde_cluster::clock;

use super::command::{Command, number};
use super::{MAX_DOCUMENT_BYTES, MAX_MESSAGE_BYTES, MAX_WRITES};
use crate::access::scram::MECHANISM;
use crate::error::{Code, Result};
use crate::operations::Context;

/// Clients choose their commands by these, which must name the same release.
pub const VERSION: &str = "7.0.0";
const WIRE_VERSION: i32 = 21;

pub fn is_hello(command: Command<'_>) -> bool {
    matches!(command.fields.name, "hello" | "isMaster" | "ismaster")
}

/// The reply has no `logicalSessionTimeoutMinutes`, which would turn retryable writes on, and no
/// `topologyVersion`, so drivers poll.
pub fn hello(cx: &Context, command: Command<'_>) -> Document {
    let role = if command.fields.name == "hello" { "isWritablePrimary" } else { "ismaster" };
    let mut reply = doc! {
        role: true,
        "helloOk": true,
        "msg": "isdbgrid",
        "maxBsonObjectSize": number(MAX_DOCUMENT_BYTES),
        "maxMessageSizeBytes": number(MAX_MESSAGE_BYTES),
        "maxWriteBatchSize": number(MAX_WRITES),
        "localTime": clock::now(),
        "minWireVersion": 0,
        "maxWireVersion": WIRE_VERSION,
    };
    // The answer is the same for any user's name, so that it reveals none.
    if command.fields.get("saslSupportedMechs").is_some() && cx.rights.are_checked() {
        reply.insert("saslSupportedMechs", vec![MECHANISM]);
    }
    reply
}

pub fn build_info() -> Document {
    doc! {
        "version": VERSION,
        "versionArray": [7, 0, 0, 0],
        "sonde": env!("CARGO_PKG_VERSION"),
        "gitVersion": "",
        "modules": [],
        "bits": 64,
        "debug": cfg!(debug_assertions),
        "maxBsonObjectSize": number(MAX_DOCUMENT_BYTES),
    }
}

pub fn parameters(cx: &Context, command: Command<'_>) -> Result<Document> {
    let mechanisms = Vec::from_iter(cx.rights.are_checked().then_some(MECHANISM));
    let all = doc! {
        "featureCompatibilityVersion": {"version": "7.0"},
        "authenticationMechanisms": mechanisms,
    };
    let wants_all = command.subject().is_ok_and(|which| which == "*");
    let is_wanted = |name: &str| wants_all || command.fields.all.contains_key(name);
    let wanted: Document = all.into_iter().filter(|(name, _)| is_wanted(name)).collect();
    match wanted.is_empty() {
        true => Err(Code::InvalidOptions.error("no option found to get")),
        false => Ok(wanted),
    }
}

pub fn connection_status(cx: &Context) -> Document {
    let users = Vec::from_iter(cx.rights.user_name().map(|it| doc! { "user": it, "db": "admin" }));
    doc! {
        "authInfo": {
            "authenticatedUsers": users,
            "authenticatedUserRoles": [],
            "authenticatedUserPrivileges": [],
        },
    }
}

pub fn host_info() -> Document {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    doc! {
        "system": {
            "currentTime": clock::now(),
            "numCores": number(cores),
            "cpuArch": std::env::consts::ARCH,
        },
        "os": {"type": std::env::consts::OS},
        "extra": {},
    }
}
