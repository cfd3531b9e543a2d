//! Who may do what.
//!
//! ```text
//! TLS -> the adapter's auth -> Authorizer
//!        who is calling?       may this caller do it to this database?
//!        rules: could they be allowed at all?
//! ```
//!
//! Each listener gets a `Context` whose caller is anonymous, and may do nothing while the cluster
//! requires authentication. Signing in gives one whose caller is a user. It holds the user's name,
//! and each check reads the rights and that setting from the node's catalog: so a change reaches
//! every node, and open connections.
//!
//! Nodes are not users. One is known by its certificate alone, and only to the peer service.

mod passwords;
pub mod rules;
pub(crate) mod scram;
mod throttle;
pub(crate) mod tls;
mod users;

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use sonde_cluster::Catalog;

use self::tls::Tls;

pub(crate) use self::passwords::Passwords;
pub(crate) use self::throttle::{Attempt, Throttle};
pub use self::users::{ALL_DATABASES, Right, User};
pub(crate) use self::users::{AuthSetting, UserChange};

pub(crate) const PEERS_NEED_TLS: &str = "under TLS or --auth, nodes know each other by their \
    certificates; give every node --tls-cert, --tls-key and the same --tls-ca";

/// Whether a node makes its clients sign in.
#[derive(Clone, Copy, Default)]
pub(crate) struct AuthPolicy {
    /// The node has `--auth`. That holds from its start, before the catalog has recorded it.
    pub is_forced: bool,
    /// Stands in for the setting in a catalog of format 2, until that has recorded one.
    pub is_presumed: bool,
}

impl AuthPolicy {
    pub fn requires_auth(self, catalog: &Catalog) -> bool {
        self.is_forced || AuthSetting::of(catalog).unwrap_or(self.is_presumed)
    }
}

/// How a node keeps strangers out. By default it does not, and listens only on loopback.
#[derive(Default)]
pub(crate) struct AccessOptions {
    pub tls: Option<Tls>,
    pub requires_auth: bool,
    /// The verifier for the user `admin`, whom a cluster with no users gets.
    pub first_admin: Option<String>,
    pub is_insecure: bool,
}

impl AccessOptions {
    /// Whether the node can tell other nodes from strangers.
    pub fn knows_peers(&self) -> bool {
        self.tls.as_ref().is_some_and(Tls::has_authority)
    }

    pub fn policy(&self, catalog: &Catalog) -> Result<AuthPolicy> {
        let can_require_auth = self.knows_peers() || catalog.nodes.len() == 1;
        ensure!(can_require_auth || !self.requires_auth, PEERS_NEED_TLS);
        // A cluster that ran with `--auth` has an admin, and has no way to lose its last one.
        let is_presumed = can_require_auth && catalog.records().any(User::can_manage_users);
        Ok(AuthPolicy { is_forced: self.requires_auth, is_presumed })
    }

    pub fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        let (risk, lacking) = match (self.tls.is_some(), self.requires_auth) {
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

/// For keys, salts and nonces. The generator is cryptographic, and seeded by the system.
#[expect(clippy::disallowed_methods, reason = "`clock` promises nothing about secrecy")]
fn secret_bytes<const N: usize>() -> [u8; N] {
    rand::random()
}

#[cfg(test)]
mod tests {
    use sonde_cluster::{Node, NodeOptions};

    use super::*;

    #[tokio::test]
    async fn a_catalog_of_format_2_requires_authentication_if_it_has_an_admin() {
        let data = tempfile::tempdir().unwrap();
        let node = Node::open(NodeOptions::alone(data.path().into(), 1, 32 << 20)).await.unwrap();
        let router = node.router();
        let requires_auth = || {
            let catalog = router.catalog();
            AccessOptions::default().policy(&catalog).unwrap().requires_auth(&catalog)
        };
        assert!(!requires_auth());
        let user = User::admin("admin".into(), String::new());
        UserChange::Add(user).commit(&router, "admin").await.unwrap();
        assert!(requires_auth());
        AuthSetting::update(&router, |_| false).await.unwrap();
        assert!(!requires_auth());
        node.shutdown().await.unwrap();
    }
}
