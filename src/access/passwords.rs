//! Checks the passwords that gRPC and HTTP send with every request.
//!
//! A password that has been accepted skips the [`super::Throttle`] when it comes again. That tells
//! a guesser at once whether a guess is right, so a different password closes the shortcut for a
//! minute. There are two shortcuts, so that a guesser closes as few as possible:
//!
//! | Remembered for | Closed by a wrong password |
//! |---|---|
//! | A connection | On that connection |
//! | A user at an address | For that user, from that address |

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use sonde_cluster::clock::Instant;
use tokio::sync::Semaphore;

use super::scram::Verifier;
use super::throttle::FAILURE_TTL;
use crate::access::User;

/// Wrong passwords from any number of addresses take one core at most.
const SLOW_CHECKS: usize = 1;
/// Past this, all are forgotten, and each client is checked once more.
const MAX_ACCEPTED: usize = 25_000;

pub struct Passwords {
    key: hmac::Key,
    accepted: Mutex<HashMap<CacheKey, Accepted>>,
    slow_checks: Arc<Semaphore>,
}

#[derive(PartialEq, Eq, Hash)]
enum CacheKey {
    Connection(SocketAddr),
    User(String, IpAddr),
}

#[derive(Default)]
struct Accepted {
    /// A keyed hash of the verifier and the password that matched.
    tag: Vec<u8>,
    /// When the sender last gave another password.
    missed_at: Option<Instant>,
}

impl Accepted {
    fn admits(&mut self, tag: &[u8]) -> bool {
        if self.tag != tag {
            self.missed_at = Some(Instant::now());
        }
        self.missed_at.is_none_or(|at| at.elapsed() >= FAILURE_TTL)
    }
}

impl Default for Passwords {
    fn default() -> Self {
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, &super::secret_bytes::<32>()),
            accepted: Mutex::default(),
            slow_checks: Arc::new(Semaphore::new(SLOW_CHECKS)),
        }
    }
}

impl Passwords {
    fn tag(&self, user: &User, password: &str) -> Vec<u8> {
        hmac::sign(&self.key, format!("{} {password}", user.verifier).as_bytes()).as_ref().into()
    }

    /// Call it for each new connection, which must not inherit from an earlier one of that port.
    pub fn forget_connection(&self, peer: SocketAddr) {
        self.accepted.lock().remove(&CacheKey::Connection(peer));
    }

    /// Whether the password may skip the throttle. A no means only that [`Self::check`] must
    /// decide.
    pub fn remembers(&self, user: &User, password: &str, peer: SocketAddr) -> bool {
        let tag = self.tag(user, password);
        let admits =
            |sender| self.accepted.lock().get_mut(&sender).is_some_and(|it| it.admits(&tag));
        if admits(CacheKey::Connection(peer)) {
            return true;
        }
        let is_right = admits(CacheKey::User(user.name.clone(), peer.ip()));
        if is_right {
            self.remember(user, &tag, peer);
        }
        is_right
    }

    /// A wrong password takes as long with no such user.
    pub async fn check(&self, user: Option<&User>, password: &str, peer: SocketAddr) -> bool {
        let tagged = user.map(|user| (user, self.tag(user, password)));
        let is_known = tagged.as_ref().is_some_and(|(user, tag)| {
            let sender = CacheKey::User(user.name.clone(), peer.ip());
            self.accepted.lock().get(&sender).is_some_and(|it| it.tag == *tag)
        });
        let is_right = is_known || self.verify(user, password).await;
        tagged.filter(|_| is_right).map(|(user, tag)| self.remember(user, &tag, peer)).is_some()
    }

    async fn verify(&self, user: Option<&User>, password: &str) -> bool {
        let turn = self.slow_checks.clone().acquire_owned().await;
        let verifier = user.and_then(|user| Verifier::parse(&user.verifier));
        let verifier = verifier.unwrap_or_else(|| Verifier::decoy("", ""));
        let given = password.to_owned();
        // The turn goes with the work, which goes on if the client leaves.
        let checked = tokio::task::spawn_blocking(move || (verifier.accepts(&given), turn)).await;
        matches!(checked, Ok((true, _)))
    }

    fn remember(&self, user: &User, tag: &[u8], peer: SocketAddr) {
        let mut accepted = self.accepted.lock();
        if accepted.len() >= MAX_ACCEPTED {
            accepted.clear();
        }
        for sender in [CacheKey::Connection(peer), CacheKey::User(user.name.clone(), peer.ip())] {
            accepted.entry(sender).or_default().tag = tag.into();
        }
    }
}
