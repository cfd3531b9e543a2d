//! Checks the passwords that gRPC and HTTP send with every request.

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::hmac;
use parking_lot::Mutex;
use sonde_cluster::User;
use tokio::sync::Semaphore;

use super::scram::Verifier;

/// A flood of wrong passwords takes one core, and delays only those who have not signed in yet.
const SLOW_CHECKS: usize = 1;

pub struct Passwords {
    key: hmac::Key,
    /// By user, a keyed hash of the last verifier and password that matched.
    accepted: Mutex<HashMap<String, hmac::Tag>>,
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

fn pair(user: &User, password: &str) -> Vec<u8> {
    format!("{} {password}", user.verifier).into()
}

impl Passwords {
    /// Quick. A no means only that [`Self::check`] must decide.
    pub fn remembers(&self, user: &User, password: &str) -> bool {
        let Some(tag) = self.accepted.lock().get(&user.name).copied() else { return false };
        hmac::verify(&self.key, &pair(user, password), tag.as_ref()).is_ok()
    }

    /// It takes as long with no such user.
    pub async fn check(&self, user: Option<&User>, password: &str) -> bool {
        let turn = self.turns.clone().acquire_owned().await;
        // A client's first requests may all come at once.
        if user.is_some_and(|user| self.remembers(user, password)) {
            return true;
        }
        let verifier = user.and_then(|user| Verifier::parse(&user.verifier));
        let (verifier, given) =
            (verifier.unwrap_or_else(|| Verifier::decoy("", "")), password.to_owned());
        // The turn goes with the work, which goes on if the client leaves.
        let checked = tokio::task::spawn_blocking(move || (verifier.accepts(&given), turn)).await;
        let (Some(user), Ok((true, _turn))) = (user, checked) else { return false };
        let tag = hmac::sign(&self.key, &pair(user, password));
        self.accepted.lock().insert(user.name.clone(), tag);
        true
    }
}
