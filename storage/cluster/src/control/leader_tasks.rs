//! What the primary of a group does for it, besides serving it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::oid::ObjectId;

use crate::catalog::{Catalog, Change, Placement};
use crate::clock::Instant;
use crate::error::Result;
use crate::ids::{GroupId, MemberId};
use crate::raft::{Group, MembershipView};
use crate::router::Router;
use crate::shard::{Command, Shard, Step};

/// A handover that fails pauses writes for an election, so the next waits this long.
const HANDOVER_EVERY: Duration = Duration::from_secs(5);
/// A staged range that has not grown for this long has lost its writer.
const STAGING_TIMEOUT: Duration = Duration::from_secs(3600);

/// What a primary remembers between its rounds.
#[derive(Default)]
pub(super) struct LeaderTasks {
    handed_over: Option<Instant>,
    /// Each staged range and its length, with when it was first seen so.
    staged: HashMap<(ObjectId, u32), Instant>,
}

impl LeaderTasks {
    pub async fn round(&mut self, router: &Router, group: &Arc<Group>) -> Result<()> {
        let (Some(membership_view), catalog) = (group.membership_view(), router.catalog()) else {
            return Ok(());
        };
        let Some(placement) = catalog.placement(group.id) else { return Ok(()) };
        // A node that is stopping hands over by itself, and two successors at once would compete.
        if router.host.state.stopping_for().is_none()
            && self.handed_over.is_none_or(|at| at.elapsed() >= HANDOVER_EVERY)
            && let Some(successor) = successor(router, group, &membership_view, placement)
        {
            tracing::info!("handing {} over to node {}", group.id, successor.node());
            self.handed_over = Some(Instant::now());
            return group.hand_over(successor).await;
        }
        let is_removed = |member| membership_view.has_removed(member);
        if membership_view.next_step(&placement.members).is_some()
            || placement.retiring.iter().any(is_removed)
        {
            change_members(router, group, &membership_view).await?;
        }
        if let (GroupId::Shard(id), Some(shard)) = (group.id, group.machine_as::<Shard>()) {
            for collection in shard.collections().into_iter().filter(|&it| catalog.has_dropped(it))
            {
                router.command(id, &Command::Drop { collection }).await?;
            }
            for (collection, own) in shard.expiries() {
                let expiry = catalog.retention(collection).unwrap_or_default().expiry;
                if !own.has_reached(expiry) {
                    router.command(id, &Command::Expire { collection, expiry }).await?;
                } else if own != expiry && catalog.collection_with(collection).is_ok() {
                    router.change(Change::Expired { collection, expiry: own }).await?;
                }
            }
            for (collection, attempt) in shard.incoming() {
                let is_over = |catalog: &Catalog| {
                    catalog.migration_of(id).is_none_or(|it| it.id != attempt.migration)
                };
                if is_over(&catalog) && is_over(&*router.latest_catalog().await?) {
                    router
                        .command(id, &Command::Migrate { collection, attempt, step: Step::Discard })
                        .await?;
                }
            }
            let since =
                |range| (range, self.staged.get(&range).copied().unwrap_or_else(Instant::now));
            self.staged = shard.staged().into_iter().map(since).collect();
            for (&(range, _), _) in self.staged.iter().filter(|it| it.1.elapsed() > STAGING_TIMEOUT)
            {
                router.command(id, &Command::DiscardStaged { staging: Some(range) }).await?;
            }
        }
        Ok(())
    }
}

/// The voter that should lead in this member's place, if there is one.
pub(super) fn successor(
    router: &Router,
    group: &Group,
    membership_view: &MembershipView,
    placement: &Placement,
) -> Option<MemberId> {
    let state = &router.host.state;
    let is_unfit =
        state.should_yield() || group.is_damaged() || router.host.replicas.shortage().is_some();
    let is_leaving = is_unfit || !placement.members.contains(&group.member);
    // A node that is stopping cannot wait for the others to settle.
    let is_hurried = state.stopping_for().is_some();
    let fit = router.host.peers.reports(|it| {
        (it.is_fit && it.is_sound(group.id) || is_hurried && !it.is_stopping).then_some(())
    });
    let successors = placement.members.iter().take(if is_leaving { usize::MAX } else { 1 });
    successors.copied().find(|member| {
        let is_ready =
            membership_view.voters.contains(member) && membership_view.ready.contains(member);
        is_ready && fit.iter().any(|peer| peer.0 == member.node())
    })
}

/// Reads the latest placement first, and stops if the Raft term changes: a removed member deletes its
/// data, so acting on an old placement could lose it.
async fn change_members(router: &Router, group: &Group, before: &MembershipView) -> Result<()> {
    let catalog = router.latest_catalog().await?;
    group.catch_up().await?;
    let membership_view =
        group.membership_view().filter(|membership_view| membership_view.is_same_term(before));
    let (Some(membership_view), Some(placement)) = (membership_view, catalog.placement(group.id))
    else {
        return Ok(());
    };
    let members: Vec<_> =
        placement.retiring.iter().copied().filter(|it| membership_view.has_removed(it)).collect();
    if !members.is_empty() {
        router.change(Change::Retired { group: group.id, members }).await?;
    }
    let Some(step) = membership_view.next_step(&placement.members) else { return Ok(()) };
    tracing::info!("{}: {step}", group.id);
    group.take(step, &membership_view).await
}
