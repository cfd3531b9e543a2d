//! Recording and confirming the time that [expiry goes by](crate::catalog::expiry_clock).

use std::time::Duration;

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::ClusterStatus;
use super::retention;
use crate::catalog::Change;
use crate::catalog::expiry_clock::{MAX_STEP, distance};
use crate::clock;
use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::router::Router;
use crate::rpc::Method;

/// A restart sets the count back by at most this much, until it follows the wall clock again.
const RECORD_EVERY: Duration = Duration::from_secs(300);

/// Has the catalog's primary record its wall clock, if that says about this time.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ConfirmClock(DateTime);

impl Method for ConfirmClock {
    const NAME: &str = "confirm-clock";
    type Response = DateTime;
}

impl ConfirmClock {
    pub(crate) async fn handle(self, router: Router) -> Result<DateTime> {
        let time = clock::now();
        if distance(time, self.0) > MAX_STEP {
            return Err(Error::Conflict(format!(
                "the clock of the catalog's primary, {}, says {} and not {}; set that clock right, \
                 or give the time that it is now",
                router.host.address,
                spelled(time),
                spelled(self.0)
            )));
        }
        router.change(Change::ConfirmTime { time }).await?;
        retention::expire(&router).await?;
        Ok(time)
    }
}

/// Keeps this node's count going. The catalog's primary also records it now and then.
pub(crate) async fn keep_time(router: &Router) -> Result<()> {
    let catalog = router.catalog();
    let (from, to) = (catalog.expiry_time, router.host.expiry_clock.count(&catalog));
    if router.host.replicas.leads(GroupId::Catalog)
        && from.is_none_or(|from| distance(from, to) >= RECORD_EVERY)
    {
        router.change(Change::AdvanceTime { from, to }).await?;
    }
    Ok(())
}

/// Has expiry go by the wall clock again, given about what time it is. What is too old by then
/// expires at once. Returns the time that was recorded.
pub async fn confirm_clock(router: &Router, time: DateTime) -> Result<DateTime> {
    let time = router.call_primary(GroupId::Catalog, ConfirmClock(time)).await?;
    router.latest_catalog().await.map(|_| time)
}

/// Names each node whose wall clock expiry does not follow.
pub fn clock_warnings(router: &Router, status: &ClusterStatus) -> Vec<String> {
    let count = router.host.expiry_clock.count(&router.catalog());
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

/// To the second.
fn spelled(time: DateTime) -> String {
    let time = DateTime::from_millis(time.timestamp_millis() / 1000 * 1000);
    time.try_to_rfc3339_string().unwrap_or_else(|_| time.to_string())
}
