//! Who may do what.
//!
//! ```text
//! TLS -> the adapter's gate -> Operations
//!        who is calling?       may this caller do it to this database?
//!        rules: could they be allowed at all?
//! ```
//!
//! Under `--auth` the listeners get `Operations` that belong to a stranger, who may do nothing.
//! Signing in gives ones that belong to a user. They hold the user's name, not the rights, which
//! each check reads from the node's catalog: so a change reaches open connections.
//!
//! Nodes are not users. One is known by its certificate alone, and only to the peer service.

mod passwords;
pub mod rules;
pub(crate) mod scram;
pub(crate) mod tls;

use std::net::SocketAddr;

use anyhow::{Result, ensure};

pub(crate) use self::passwords::Passwords;
use self::tls::Tls;

/// How a node keeps strangers out. By default it does not, and listens only on loopback.
#[derive(Default)]
pub(crate) struct AccessOptions {
    pub tls: Option<Tls>,
    pub needs_sign_in: bool,
    /// The verifier for the user `admin`, whom a cluster with no users gets.
    pub first_admin: Option<String>,
    pub is_insecure: bool,
}

impl AccessOptions {
    pub fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        let (risk, lacking) = match (self.tls.is_some(), self.needs_sign_in) {
            _ if address.ip().to_canonical().is_loopback() => return Ok(()),
            (true, true) => return Ok(()),
            (true, false) => ("read, write and drop collections", "--auth"),
            (false, true) => ("overhear passwords and data", "--tls-cert and --tls-key"),
            (false, false) => {
                ("read, write and drop collections", "--tls-cert, --tls-key and --auth")
            }
        };
        let risk = format!("anyone who can reach {address} can {risk}");
        ensure!(
            self.is_insecure,
            "{risk}; listen on 127.0.0.1, serve with {lacking} (see docs/access.md), or accept \
             that with --insecure"
        );
        tracing::warn!("{risk}");
        Ok(())
    }
}
