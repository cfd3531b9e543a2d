//! Recording and confirming the time that [expiry goes by](crate::expiry_clock).

use std::time::Duration;

use bson::DateTime;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Call, ClusterStatus, Router};
use crate::catalog::Change;
use crate::error::{Error, Result};
use crate::expiry_clock::{MAX_STEP, distance};
use crate::ids::GroupId;

/// A restart sets the count back by at most this much, until it follows the wall clock again.
const RECORD_EVERY: Duration = Duration::from_secs(300);

/// Has the catalog's primary record its wall clock, if that says about this time.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ConfirmClock(DateTime);

impl Call for ConfirmClock {
    const TOPIC: &str = "confirm-clock";
    type Answer = DateTime;

    async fn answer(self, router: &Router, _: Bytes) -> Result<DateTime> {
        let time = DateTime::now();
        if distance(time, self.0) > MAX_STEP {
            return Err(Error::Conflict(format!(
                "the clock of the catalog's primary, {}, says {} and not {}; set that clock right, \
                 or give the time that it is now",
                router.node.address,
                spelled(time),
                spelled(self.0)
            )));
        }
        router.change(Change::ConfirmTime { time }).await?;
        router.expire().await?;
        Ok(time)
    }
}

impl Router {
    /// The time that expiry goes by. It is never after this node's wall clock.
    pub fn expiry_time(&self) -> DateTime {
        self.node.expiry_clock.count(&self.catalog()).min(DateTime::now())
    }

    /// Keeps this node's count going. The catalog's primary also records it now and then.
    pub(crate) async fn keep_time(&self) -> Result<()> {
        let catalog = self.catalog();
        let (from, to) = (catalog.expiry_time, self.node.expiry_clock.count(&catalog));
        if self.node.members.leads(GroupId::Catalog)
            && from.is_none_or(|from| distance(from, to) >= RECORD_EVERY)
        {
            self.change(Change::AdvanceTime { from, to }).await?;
        }
        Ok(())
    }

    /// Has expiry go by the wall clock again, given about what time it is. What is too old by then
    /// expires at once. Returns the time that was recorded.
    pub async fn confirm_clock(&self, time: DateTime) -> Result<DateTime> {
        let time = self.ask_primary(GroupId::Catalog, ConfirmClock(time), Bytes::new()).await?;
        self.sync().await.map(|_| time)
    }

    /// Names each node whose wall clock expiry does not follow.
    pub fn clock_warnings(&self, status: &ClusterStatus) -> Vec<String> {
        let count = self.node.expiry_clock.count(&self.catalog());
        let clocks = status.nodes.iter().filter_map(|it| Some((&it.record.address, it.clock?)));
        let warning = |(address, clock): (&String, DateTime)| {
            let (cause, effect) = match clock > count {
                true => ("jumped ahead, or the cluster was stopped", "Expiry keeps its own pace"),
                false => ("gone back", "Expiry may wait for that clock"),
            };
            let (clock, count) = (spelled(clock), spelled(count));
            format!(
                "the clock of {address} says {clock}, but by the time that has passed it is \
                 {count}: it has {cause}. {effect}. If the clock is wrong, set it right; if it is \
                 right, run `sonde clock confirm {clock}`"
            )
        };
        clocks.filter(|(_, clock)| distance(*clock, count) > MAX_STEP).map(warning).collect()
    }
}

/// To the second.
fn spelled(time: DateTime) -> String {
    let time = DateTime::from_millis(time.timestamp_millis() / 1000 * 1000);
    time.try_to_rfc3339_string().unwrap_or_else(|_| time.to_string())
}
