//! Checks the passwords that gRPC and HTTP send with every request.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use sonde_cluster::User;
use tokio::sync::Semaphore;

use super::scram::Verifier;

/// Wrong passwords from any number of addresses take one core at most.
const SLOW_CHECKS: usize = 1;
/// Past this, all are forgotten, and each client is checked once more.
const MAX_ACCEPTED: usize = 50_000;

pub struct Passwords {
    key: hmac::Key,
    /// A keyed hash of each verifier, password and client's address that have matched.
    accepted: Mutex<HashSet<Vec<u8>>>,
    turns: Arc<Semaphore>,
}

impl Default for Passwords {
    fn default() -> Self {
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, &rand::random::<[u8; 32]>()),
            accepted: Mutex::default(),
            turns: Arc::new(Semaphore::new(SLOW_CHECKS)),
        }
    }
}

impl Passwords {
    fn tag(&self, user: &User, password: &str, address: IpAddr) -> hmac::Tag {
        hmac::sign(&self.key, format!("{} {address} {password}", user.verifier).as_bytes())
    }

    /// Quick. A no means only that [`Self::check`] must decide. It goes by the address too, or its
    /// speed would confirm a guess from anywhere, past the [`super::Throttle`].
    pub fn remembers(&self, user: &User, password: &str, address: IpAddr) -> bool {
        let tag = self.tag(user, password, address);
        self.accepted.lock().contains(tag.as_ref())
    }

    /// It takes as long with no such user.
    pub async fn check(&self, user: Option<&User>, password: &str, address: IpAddr) -> bool {
        let turn = self.turns.clone().acquire_owned().await;
        let verifier = user.and_then(|user| Verifier::parse(&user.verifier));
        let (verifier, given) =
            (verifier.unwrap_or_else(|| Verifier::decoy("", "")), password.to_owned());
        // The turn goes with the work, which goes on if the client leaves.
        let checked = tokio::task::spawn_blocking(move || (verifier.accepts(&given), turn)).await;
        let (Some(user), Ok((true, _turn))) = (user, checked) else { return false };
        let mut accepted = self.accepted.lock();
        if accepted.len() >= MAX_ACCEPTED {
            accepted.clear();
        }
        accepted.insert(self.tag(user, password, address).as_ref().into());
        true
    }
}
