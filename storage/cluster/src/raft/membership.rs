//! A primary's view of its group, and the steps that take the group to the members it should have.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use openraft::raft::Precondition;
use openraft::type_config::alias::CommittedLeaderIdOf;
use openraft::{ChangeMembers, EmptyNode, Instant};

use super::{Group, Types, entries};
use crate::error::Result;
use crate::ids::MemberId;

/// A member that has acknowledged nothing for this long is unresponsive.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
/// A member this few entries behind can catch up at once.
const MAX_READY_LAG: u64 = 32;

type Set = BTreeSet<MemberId>;

#[derive(Debug, Default)]
pub(crate) struct MembershipView {
    /// A step that is based on this view fails if the term has changed since.
    leader_id: Option<CommittedLeaderIdOf<Types>>,
    /// In a joint configuration, the new set.
    pub voters: Set,
    learners: Set,
    is_joint: bool,
    is_committed: bool,
    responsive: Set,
    /// Responsive, and nearly current.
    pub ready: Set,
    /// How many entries every member has.
    pub(super) replicated: u64,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    AddLearners(Set),
    SetVoters(Set),
    RemoveLearners(Set),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, members) = match self {
            Self::AddLearners(members) => ("adding learners on nodes", members),
            Self::SetVoters(members) => ("changing its voters to nodes", members),
            Self::RemoveLearners(members) => ("dropping its learners on nodes", members),
        };
        write!(f, "{what} {:?}", BTreeSet::from_iter(members.iter().map(|it| it.node().0)))
    }
}

impl MembershipView {
    /// The next change towards the `wanted` members. No voter is removed until they all vote.
    pub fn next_step(&self, wanted: &[MemberId]) -> Option<Step> {
        let wanted = Set::from_iter(wanted.iter().copied());
        let missing = &(&wanted - &self.voters) - &self.learners;
        let unwanted = &self.learners - &wanted;
        let mut voters = &self.voters | &(&wanted & &self.ready);
        if wanted.is_subset(&voters) && 2 * (&wanted & &self.responsive).len() > wanted.len() {
            voters = wanted;
        }
        match () {
            () if !self.is_committed => None,
            () if self.is_joint => Some(Step::SetVoters(self.voters.clone())),
            () if !unwanted.is_empty() => Some(Step::RemoveLearners(unwanted)),
            () if !missing.is_empty() => Some(Step::AddLearners(missing)),
            () => (voters != self.voters).then_some(Step::SetVoters(voters)),
        }
    }

    /// Whether a membership without this member is committed.
    pub fn has_removed(&self, member: &MemberId) -> bool {
        let is_listed = self.voters.contains(member) || self.learners.contains(member);
        self.is_committed && !self.is_joint && !is_listed
    }

    pub fn is_same_term(&self, other: &Self) -> bool {
        self.leader_id == other.leader_id
    }

    pub(super) fn is_everyone_responsive(&self) -> bool {
        self.responsive.len() >= self.voters.len() + self.learners.len()
    }
}

impl Group {
    /// `None` unless this member is the primary.
    pub fn membership_view(&self) -> Option<MembershipView> {
        self.leads()?;
        self.read_metrics(|metrics| {
            let matched = metrics.replication.as_ref()?;
            let heard = metrics.heartbeat.as_ref()?;
            let has = |id: &u64| entries(matched.get(id).copied().flatten());
            let is_responsive = |id: &&u64| {
                let heard = heard.get(id).copied().flatten();
                **id == self.member.0 || heard.is_some_and(|at| at.elapsed() < RESPONSE_TIMEOUT)
            };
            let current = entries(metrics.local_committed).saturating_sub(MAX_READY_LAG);
            let responsive = || matched.keys().filter(is_responsive);
            let membership = metrics.membership_config.membership();
            let configs = membership.get_joint_config();
            Some(MembershipView {
                leader_id: Some(metrics.vote.leader_id),
                voters: configs.last()?.iter().copied().map(MemberId).collect(),
                learners: membership.learner_ids().map(MemberId).collect(),
                is_joint: configs.len() > 1,
                is_committed: metrics.membership_config == metrics.committed_membership_config,
                responsive: responsive().copied().map(MemberId).collect(),
                ready: responsive().filter(|id| has(id) > current).copied().map(MemberId).collect(),
                replicated: matched.keys().map(has).min()?,
            })
        })
    }

    pub async fn take(&self, step: Step, view: &MembershipView) -> Result<()> {
        let ids = |members: Set| members.into_iter().map(|member| member.0);
        let change = match step {
            Step::AddLearners(new) => {
                ChangeMembers::AddNodes(ids(new).map(|id| (id, EmptyNode {})).collect())
            }
            Step::SetVoters(voters) => ChangeMembers::ReplaceAllVoters(ids(voters).collect()),
            Step::RemoveLearners(learners) => ChangeMembers::RemoveNodes(ids(learners).collect()),
        };
        let leader_id =
            view.leader_id.map(|id| Precondition::CommittedLeaderId { committed_leader_id: id });
        let changed = self.while_primary(self.raft.change_membership_if(change, false, leader_id));
        changed.await?.map(drop).map_err(|error| self.unavailable(error))
    }

    /// Asks another voter to become the primary. Writes pause until it has.
    pub async fn hand_over(&self, to: MemberId) -> Result<()> {
        self.raft.trigger().transfer_leader(to.0).await.map_err(|error| self.unavailable(error))
    }

    /// Keeps this member from becoming a candidate. It still votes.
    pub fn disable_elections(&self) {
        self.raft.runtime_config().elect(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(ids: &[u64]) -> Set {
        ids.iter().copied().map(MemberId).collect()
    }

    fn step(voters: &[u64], learners: &[u64], ready: &[u64], wanted: &[u64]) -> Option<Step> {
        let (voters, learners, ready) = (set(voters), set(learners), set(ready));
        let (responsive, is_committed) = (ready.clone(), true);
        let view = MembershipView {
            voters,
            learners,
            responsive,
            ready,
            is_committed,
            ..MembershipView::default()
        };
        view.next_step(&Vec::from_iter(set(wanted)))
    }

    #[test]
    fn a_replacement_learns_and_catches_up_before_anyone_is_dropped() {
        assert_eq!(step(&[1, 2, 3], &[], &[1, 2], &[1, 2, 4]), Some(Step::AddLearners(set(&[4]))));
        assert_eq!(step(&[1, 2, 3], &[4], &[1, 2], &[1, 2, 4]), None);
        let replaced = Some(Step::SetVoters(set(&[1, 2, 4])));
        assert_eq!(step(&[1, 2, 3], &[4], &[1, 2, 4], &[1, 2, 4]), replaced);
    }

    #[test]
    fn a_group_does_not_shrink_to_voters_that_could_not_commit() {
        assert_eq!(step(&[1, 2, 3], &[], &[1, 3], &[1, 2]), None);
        assert_eq!(step(&[1, 2, 3], &[], &[1, 2], &[1, 2]), Some(Step::SetVoters(set(&[1, 2]))));
    }
}
