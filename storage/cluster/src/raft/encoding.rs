//! Raft's records as Sonde stores them. Field names are part of the data format.

use std::collections::BTreeSet;

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use openraft::{EmptyNode, EntryPayload};
use serde::{Deserialize, Serialize};

use super::sessions::{RequestId, SessionTable};
use super::{Command, Types, entries};
use crate::error::Result;
use crate::record;

pub(super) type LogId = LogIdOf<Types>;
pub(super) type Entry = EntryOf<Types>;
pub(super) type Vote = VoteOf<Types>;
pub(super) type StoredMembership = StoredMembershipOf<Types>;
pub(super) type Membership = openraft::Membership<u64, EmptyNode>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LogIdRecord {
    term: u64,
    leader: u64,
    index: u64,
}

impl From<LogId> for LogIdRecord {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<LogIdRecord> for LogId {
    fn from(record: LogIdRecord) -> Self {
        Self::new(LeaderId { term: record.term, node_id: record.leader }, record.index)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VoteRecord {
    term: u64,
    leader: u64,
    committed: bool,
}

impl From<Vote> for VoteRecord {
    fn from(vote: Vote) -> Self {
        Self {
            term: vote.leader_id.term,
            leader: vote.leader_id.node_id,
            committed: vote.committed,
        }
    }
}

impl From<VoteRecord> for Vote {
    fn from(record: VoteRecord) -> Self {
        let leader_id = LeaderId { term: record.term, node_id: record.leader };
        Self { leader_id, committed: record.committed }
    }
}

#[derive(Serialize, Deserialize)]
struct MembershipRecord {
    /// Two sets while the membership changes.
    voters: Vec<BTreeSet<u64>>,
    learners: Vec<u64>,
}

impl From<&Membership> for MembershipRecord {
    fn from(membership: &Membership) -> Self {
        let voters = membership.get_joint_config().clone();
        Self { voters, learners: membership.learner_ids().collect() }
    }
}

impl From<MembershipRecord> for Membership {
    fn from(record: MembershipRecord) -> Self {
        Self::new_with_defaults(record.voters, record.learners)
    }
}

/// With a request id, a command follows as the payload. With neither field, the entry is blank.
#[derive(Serialize, Deserialize)]
struct EntryRecord {
    id: LogIdRecord,
    #[serde(skip_serializing_if = "Option::is_none")]
    membership: Option<MembershipRecord>,
    #[serde(rename = "ticket", skip_serializing_if = "Option::is_none")]
    request_id: Option<RequestId>,
}

pub(super) fn encode_entry(entry: &Entry) -> Result<Vec<u8>> {
    let (membership, request_id, command): (_, _, &[u8]) = match &entry.payload {
        EntryPayload::Blank => (None, None, &[]),
        EntryPayload::Normal(command) => (None, Some(command.request_id.clone()), &command.bytes),
        EntryPayload::Membership(membership) => (Some(membership.into()), None, &[]),
    };
    record::encode(&EntryRecord { id: entry.log_id.into(), membership, request_id }, command)
}

pub(super) fn decode_entry(bytes: &Bytes) -> Result<Entry> {
    let (EntryRecord { id, membership, request_id }, command) = record::decode(bytes)?;
    let payload = match (membership, request_id) {
        (Some(membership), _) => EntryPayload::Membership(membership.into()),
        (_, Some(request_id)) => {
            EntryPayload::Normal(Command { request_id, bytes: bytes.slice_ref(command) })
        }
        (None, None) => EntryPayload::Blank,
    };
    Ok(Entry { log_id: id.into(), payload })
}

/// How far a replica has applied its log.
#[derive(Clone, Default)]
pub(super) struct Applied {
    pub last: Option<LogId>,
    pub membership: StoredMembership,
    pub sessions: SessionTable,
}

/// The machine's own state follows as the payload.
#[derive(Serialize, Deserialize)]
struct AppliedRecord {
    last: Option<LogIdRecord>,
    membership_at: Option<LogIdRecord>,
    membership: MembershipRecord,
    sessions: SessionTable,
}

impl Applied {
    pub fn entries(&self) -> u64 {
        entries(self.last)
    }

    pub fn encode(&self, state: &[u8]) -> Result<Vec<u8>> {
        let record = AppliedRecord {
            last: self.last.map(Into::into),
            membership_at: self.membership.log_id().map(Into::into),
            membership: self.membership.membership().into(),
            sessions: self.sessions.clone(),
        };
        record::encode(&record, state)
    }

    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let (AppliedRecord { last, membership_at, membership, sessions }, state) =
            record::decode(bytes)?;
        let membership = StoredMembership::new(membership_at.map(Into::into), membership.into());
        Ok((Self { last: last.map(Into::into), membership, sessions }, state))
    }
}
