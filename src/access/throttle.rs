//! Slows the guessing of passwords, for each address and across all protocols.
//!
//! An address signs in one attempt at a time. After a few wrong passwords, each further one makes
//! the next attempt wait, up to a second. The wait comes before the check and not after it, so a
//! client learns nothing sooner by hanging up, or by opening more connections. A right password
//! forgives nothing, or any user could guess at another's.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use sonde_cluster::clock::Instant;
use tokio::sync::{Mutex, OwnedMutexGuard};

/// Enough for someone who mistypes.
const FREE_FAILURES: u32 = 5;
/// The delay doubles with each further failure.
const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(1);
pub(super) const FAILURE_TTL: Duration = Duration::from_secs(60);
/// Bounds the queue of an address that sends faster than it is served.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Throttle(parking_lot::Mutex<Addresses>);

#[derive(Default)]
struct Addresses {
    /// Each lock is held for the whole of an attempt.
    failures: HashMap<IpAddr, Arc<Mutex<Failures>>>,
    swept_at: Option<Instant>,
}

#[derive(Default)]
struct Failures {
    count: u32,
    last: Option<Instant>,
}

/// An address's turn to sign in. It counts as a wrong password unless it is told otherwise.
pub struct Attempt {
    address: IpAddr,
    failures: OwnedMutexGuard<Failures>,
    has_succeeded: bool,
}

impl Throttle {
    /// Waits for the address's turn. `None` if that takes too long.
    pub async fn begin(&self, address: IpAddr) -> Option<Attempt> {
        let failures = self.0.lock().of(address, Instant::now());
        let turn = async {
            let failures = failures.lock_owned().await;
            let delay = failures.delay(Instant::now());
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            Attempt { address, failures, has_succeeded: false }
        };
        tokio::time::timeout(QUEUE_TIMEOUT, turn).await.ok()
    }
}

impl Addresses {
    fn of(&mut self, address: IpAddr, now: Instant) -> Arc<Mutex<Failures>> {
        if self.swept_at.is_none_or(|at| now - at >= FAILURE_TTL) {
            self.swept_at = Some(now);
            self.failures.retain(|_, failures| {
                let unused = Arc::get_mut(failures).map(Mutex::get_mut);
                unused.is_none_or(|failures| failures.recent(now) > 0)
            });
        }
        self.failures.entry(network(address)).or_default().clone()
    }
}

/// An IPv6 host can choose any address in its /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() & (u128::MAX << 64)).into(),
        address => address,
    }
}

impl Failures {
    fn recent(&self, now: Instant) -> u32 {
        if self.last.is_some_and(|last| now - last < FAILURE_TTL) { self.count } else { 0 }
    }

    fn add(&mut self, now: Instant) {
        *self = Self { count: self.recent(now).saturating_add(1), last: Some(now) };
    }

    /// How long the next attempt has yet to wait.
    fn delay(&self, now: Instant) -> Duration {
        let excess = self.count.checked_sub(FREE_FAILURES);
        let Some((excess, last)) = excess.zip(self.last) else { return Duration::ZERO };
        let whole = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(excess)).min(MAX_DELAY);
        whole.saturating_sub(now - last)
    }
}

impl Attempt {
    pub fn succeed(mut self) {
        self.has_succeeded = true;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if self.has_succeeded {
            return;
        }
        self.failures.add(Instant::now());
        if self.failures.count == FREE_FAILURES {
            let address = self.address;
            tracing::warn!(
                "slowing the sign-ins from {address}, which keeps sending wrong passwords"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_second_and_a_quiet_minute_ends_it() {
        let (mut failures, now) = (Failures::default(), Instant::now());
        let delays = [(); 11].map(|()| {
            failures.add(now);
            failures.delay(now).as_millis()
        });
        assert_eq!(delays, [0, 0, 0, 0, 100, 200, 400, 800, 1000, 1000, 1000]);
        failures.add(now + FAILURE_TTL);
        assert_eq!(failures.delay(now + FAILURE_TTL), Duration::ZERO);
    }

    #[test]
    fn a_host_has_one_record_which_goes_once_it_is_quiet_and_unused() {
        let (mut addresses, now) = (Addresses::default(), Instant::now());
        let mut of = |address: &str, now| addresses.of(address.parse().unwrap(), now);
        assert!(Arc::ptr_eq(&of("2001:db8::1", now), &of("2001:db8::2:2", now)));
        assert!(Arc::ptr_eq(&of("192.0.2.1", now), &of("::ffff:192.0.2.1", now)));
        assert!(!Arc::ptr_eq(&of("::ffff:192.0.2.2", now), &of("::ffff:192.0.2.1", now)));

        let _in_use = of("192.0.2.3", now);
        of("192.0.2.4", now).try_lock().unwrap().add(now + FAILURE_TTL / 2);
        of("192.0.2.5", now + FAILURE_TTL);
        let mut kept = Vec::from_iter(addresses.failures.keys().map(IpAddr::to_string));
        kept.sort();
        assert_eq!(kept, ["192.0.2.3", "192.0.2.4", "192.0.2.5"]);
    }
}
