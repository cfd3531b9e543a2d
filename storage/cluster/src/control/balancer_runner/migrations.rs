//! Carries out a plan's moves: each shard's in order, and those of different shards at once.

use crate::admin;
use crate::clock::Instant;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::TICK;
use super::monitor::Observation;
use crate::catalog::{Catalog, Collection, Migration};
use crate::control::balancer::PlannedMove;
use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::router::Router;

/// No migration begins on an older plan, so that the next round's splits are not held up either.
const MAX_PLAN_AGE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Outcome {
    /// The chunks that have moved, or may yet.
    pub begun: Vec<Range<usize>>,
    pub has_failed: bool,
}

/// Whether two catalogs have the same shards, zones and balancer settings.
pub(super) fn has_same_goals(old: &Catalog, new: &Catalog) -> bool {
    fn zones(catalog: &Catalog) -> impl Iterator<Item = impl PartialEq> {
        let pinned = catalog.collections.iter().map(|it| -> &Collection { it });
        pinned.filter(|it| !it.zones.is_empty()).map(|it| (it.id, &it.zones))
    }
    let settings = |it: &Catalog| (it.balancing.is_off, it.balancing.chunk_size);
    settings(old) == settings(new) && old.shards == new.shards && zones(old).eq(zones(new))
}

pub(super) async fn carry_out(
    router: &Router,
    observation: &Observation,
    moves: &[PlannedMove],
) -> Outcome {
    let (mut waiting, mut running) = (Vec::from_iter(moves), FuturesUnordered::new());
    let (mut busy, mut outcome, began) = (BTreeSet::new(), Outcome::default(), Instant::now());
    let ends = |it: &PlannedMove| [observation.survey.chunks[it.chunks.start].shard, it.to];
    loop {
        let is_current = began.elapsed() < MAX_PLAN_AGE
            && router.host.replicas.leads(GroupId::Catalog)
            && has_same_goals(&observation.catalog, &router.catalog());
        waiting.retain(|&transfer| {
            let is_ready = ends(transfer).iter().all(|shard| !busy.contains(shard));
            if is_current && is_ready {
                busy.extend(ends(transfer));
                outcome.begun.push(transfer.chunks.clone());
                running
                    .push(async move { (transfer, migrate(router, observation, transfer).await) });
            }
            is_current && !is_ready
        });
        match running.next().await {
            None => return outcome,
            Some((transfer, Ok(()))) => busy.retain(|shard| !ends(transfer).contains(shard)),
            // Its shards stay busy, so the rest of their moves wait for another survey.
            Some((_, Err(error))) => {
                tracing::debug!("the balancer's move did not end: {error}");
                outcome.has_failed |= !matches!(error, Error::Stale(_));
            }
        }
    }
}

/// Stops waiting when either shard has no primary. The migration then goes on by itself.
async fn migrate(router: &Router, observation: &Observation, transfer: &PlannedMove) -> Result<()> {
    let (collection, range) = observation.range(&transfer.chunks);
    let from = observation.chunk(transfer.chunks.start).1.shard;
    let (to, reason) = (observation.survey.shards[transfer.to].id, transfer.reason.clone());
    let outage = async {
        loop {
            router.primary(GroupId::Shard(from))?;
            router.primary(GroupId::Shard(to))?;
            tokio::time::sleep(TICK).await;
        }
    };
    let moving = async {
        let what = collection.describe(&range);
        tracing::info!("moving {what} from shard {from} to shard {to}: {reason}");
        admin::migrate(
            router,
            Migration { id: 0, collection: collection.id, range, from, to, reason },
        )
        .await
    };
    tokio::select! {
        biased;
        failed = outage => failed,
        moved = moving => moved,
    }
}
