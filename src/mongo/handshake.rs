//! What a client asks before it asks for data.

use bson::{DateTime, Document, doc};

use super::command::{Command, number};
use super::errors::{self, error};
use super::{MAX_DOCUMENT_BYTES, MAX_MESSAGE_BYTES, MAX_WRITES};
use crate::operations::Result;

/// Clients choose their commands by these, which must name the same release.
pub const VERSION: &str = "7.0.0";
const WIRE_VERSION: i32 = 21;

pub fn is_hello(command: Command<'_>) -> bool {
    matches!(command.fields.name, "hello" | "isMaster" | "ismaster")
}

/// It has no `logicalSessionTimeoutMinutes`, which would turn retryable writes on, and no
/// `topologyVersion`, so drivers poll.
pub fn hello(command: Command<'_>) -> Document {
    let role = if command.fields.name == "hello" { "isWritablePrimary" } else { "ismaster" };
    doc! {
        role: true,
        "helloOk": true,
        "msg": "isdbgrid",
        "maxBsonObjectSize": number(MAX_DOCUMENT_BYTES),
        "maxMessageSizeBytes": number(MAX_MESSAGE_BYTES),
        "maxWriteBatchSize": number(MAX_WRITES),
        "localTime": DateTime::now(),
        "minWireVersion": 0,
        "maxWireVersion": WIRE_VERSION,
    }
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

pub fn parameters(command: Command<'_>) -> Result<Document> {
    let all = doc! {
        "featureCompatibilityVersion": {"version": "7.0"},
        "authenticationMechanisms": [],
    };
    let wants_all = command.subject().is_ok_and(|which| which == "*");
    let is_wanted = |name: &str| wants_all || command.fields.all.contains_key(name);
    let wanted: Document = all.into_iter().filter(|(name, _)| is_wanted(name)).collect();
    match wanted.is_empty() {
        true => Err(error(errors::INVALID_OPTIONS, "no option found to get")),
        false => Ok(wanted),
    }
}

pub fn connection_status() -> Document {
    doc! {
        "authInfo": {
            "authenticatedUsers": [],
            "authenticatedUserRoles": [],
            "authenticatedUserPrivileges": [],
        },
    }
}

pub fn host_info() -> Document {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    doc! {
        "system": {
            "currentTime": DateTime::now(),
            "numCores": number(cores),
            "cpuArch": std::env::consts::ARCH,
        },
        "os": {"type": std::env::consts::OS},
        "extra": {},
    }
}
