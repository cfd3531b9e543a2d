//! Reads every block of the node's replicas, slowly and for ever, so that damage is found while
//! another replica can still mend it.

use std::time::Duration;

use crate::clock::Instant;
use crate::error::{Error, blocking};
use crate::ids::GroupId;
use crate::router::Router;

const STEP_BYTES: usize = 8 << 20;
/// A step that a busy machine has held up should not stop it for long.
const MAX_REST: Duration = Duration::from_secs(30);
const FIRST_PASS_AFTER: Duration = Duration::from_secs(3);
const BETWEEN_PASSES: Duration = Duration::from_secs(15);

/// It rests after each step, so that it works for `percent` of the time.
pub(super) async fn run(router: &Router, percent: u32) -> Error {
    let Some(rest) = 100_u32.saturating_sub(percent).checked_div(percent) else {
        return std::future::pending().await;
    };
    tokio::time::sleep(FIRST_PASS_AFTER).await;
    loop {
        let mut groups = Vec::from_iter(router.host.replicas.groups().iter().map(|group| group.id));
        // A node that restarts often still comes to all of them.
        let first = crate::clock::random::<u32>() as usize % groups.len().max(1);
        groups.rotate_left(first);
        for group in groups {
            scrub(router, group, rest).await;
        }
        tokio::time::sleep(BETWEEN_PASSES).await;
    }
}

/// The replica keeps any failure, for `repair` to find.
async fn scrub(router: &Router, group: GroupId, rest: u32) {
    let mut next = Some(Vec::new());
    while let Some(from) = next
        && let Ok(machine) = router.host.replicas.group(group).map(|it| it.machine())
    {
        let step = blocking(move || {
            let began = Instant::now();
            Ok((machine.replica().scrub(&from, STEP_BYTES)?, began.elapsed()))
        });
        let (position, took) = step.await.unwrap_or_default();
        next = position;
        tokio::time::sleep(MAX_REST.min(took * rest)).await;
    }
}
