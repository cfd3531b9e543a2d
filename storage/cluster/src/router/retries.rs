//! Trying again while shards elect their primaries or the map catches up.

use std::time::Duration;

use super::Router;
use crate::clock::Instant;
use crate::error::{Error, Result};

/// With no deadline. An election takes two seconds, and one may follow another.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Long enough for a stopping node's own handovers.
const STOPPING_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub struct Retries {
    router: Router,
    end: Option<Instant>,
    pause: Duration,
}

impl Router {
    pub fn retries(&self) -> Retries {
        Retries { router: self.clone(), end: None, pause: FIRST_PAUSE }
    }

    /// When a wait that begins now is to end, if the caller has set any limit.
    pub(super) fn retry_deadline(&self) -> Option<Instant> {
        let end =
            self.retry_timeout.and_then(|retry_timeout| Instant::now().checked_add(retry_timeout));
        end.into_iter().chain(self.deadline).min()
    }
}

impl Retries {
    /// Returns when it is time for another attempt. Gives the error back if another cannot help,
    /// or if there would be no time left to report it.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        let end = *self.end.get_or_insert_with(|| {
            self.router.retry_deadline().unwrap_or_else(|| Instant::now() + TIMEOUT)
        });
        let is_over = Instant::now() + 2 * self.pause >= end
            || self.router.host.state.stopping_for() > Some(STOPPING_TIMEOUT);
        match error {
            Error::Stale(why) if is_over => return Err(Error::Unavailable(why)),
            Error::Stale(_) => {
                let known = self.router.catalog().generation;
                if Box::pin(self.router.latest_or_cached_catalog()).await.generation != known {
                    return Ok(());
                }
            }
            Error::Unavailable(_) | Error::OutcomeUnknown(_) if !is_over => {}
            _ => return Err(error),
        }
        self.router.host.ping_now.notify_one();
        tokio::time::sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        Ok(())
    }
}
