//! Raft's messages between the members of a group, in Sonde's own encoding.

use std::sync::Arc;

use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, v2::RaftNetworkV2};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse};
use openraft::raft::{TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse};
use serde::{Deserialize, Serialize};

use super::encoding::{self, LogIdRecord, Vote, VoteRecord};
use super::machine::{Snapshot, SnapshotData};
use super::progress::Progress;
use super::replica_folder::ReplicaFolder;
use super::{Group, Types, snapshot};
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};
use crate::rpc::{Lane, LogMark, Method, Peers};

/// A request for one member of a group.
#[derive(Serialize, Deserialize)]
pub(crate) struct ToMember<M> {
    pub group: GroupId,
    pub member: MemberId,
    pub from: Option<(NodeId, LogMark)>,
    pub request: M,
}

impl<M: Method> Method for ToMember<M> {
    const NAME: &str = M::NAME;
    /// With how far the member's log has got, once it has done what it answers.
    type Response = (M::Response, Option<LogMark>);

    fn lane(&self) -> Lane {
        self.request.lane()
    }
}

/// With no entries, it is a heartbeat.
#[derive(Serialize, Deserialize)]
pub(crate) struct AppendEntries {
    vote: VoteRecord,
    previous: Option<LogIdRecord>,
    committed: Option<LogIdRecord>,
    /// How many entries every member has.
    replicated: u64,
    pub entries: Vec<Bytes>,
}

impl Method for AppendEntries {
    const NAME: &str = "raft-append";
    type Response = AppendReply;

    fn lane(&self) -> Lane {
        if self.entries.is_empty() { Lane::Control } else { Lane::Bulk }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RequestVote {
    vote: VoteRecord,
    last: Option<LogIdRecord>,
    is_leader_transfer: bool,
    /// A pre-vote only asks whether the vote would be granted, and changes no term.
    is_pre_vote: bool,
}

impl Method for RequestVote {
    const NAME: &str = "raft-vote";
    type Response = VoteReply;

    fn lane(&self) -> Lane {
        Lane::Control
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TransferLeader {
    vote: VoteRecord,
    to: u64,
    last: Option<LogIdRecord>,
}

impl Method for TransferLeader {
    const NAME: &str = "raft-transfer-leader";
    type Response = ();

    fn lane(&self) -> Lane {
        Lane::Control
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum AppendReply {
    All,
    UpTo(Option<LogIdRecord>),
    Conflict,
    HigherVote(VoteRecord),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct VoteReply {
    vote: VoteRecord,
    is_granted: bool,
    last: Option<LogIdRecord>,
}

/// Sends Raft's messages to the member `to`.
#[derive(Clone)]
pub(super) struct Network {
    pub group: GroupId,
    pub to: MemberId,
    pub peers: Arc<Peers>,
    pub folder: Arc<ReplicaFolder>,
    pub progress: Arc<Progress>,
}

fn unreachable<E: From<Unreachable<Types>>>(error: Error) -> E {
    Unreachable::new(&error).into()
}

impl Network {
    async fn send<M: Method>(&self, request: M) -> Result<M::Response> {
        let from = self.peers.own.zip(self.peers.witness.own_mark());
        let request = ToMember { group: self.group, member: self.to, from, request };
        let (response, mark) = self.peers.call(self.to.node(), &request).await?;
        self.peers.witness.note_answer(self.to.node(), mark);
        Ok(response)
    }

    async fn request_vote(
        &self,
        request: VoteRequest<Types>,
        is_pre_vote: bool,
    ) -> Result<VoteResponse<Types>> {
        let request = RequestVote {
            vote: request.vote.into(),
            last: request.last_log_id.map(Into::into),
            is_leader_transfer: request.leadership_transfer,
            is_pre_vote,
        };
        let VoteReply { vote, is_granted, last } = self.send(request).await?;
        Ok(VoteResponse::new(Vote::from(vote), last.map(Into::into), is_granted))
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Self;

    async fn new_client(&mut self, target: u64, _: &openraft::EmptyNode) -> Self {
        Self { to: MemberId(target), ..self.clone() }
    }
}

type Outcome<T> = std::result::Result<T, RPCError<Types>>;

impl RaftNetworkV2<Types> for Network {
    type SnapshotData = SnapshotData;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Outcome<AppendEntriesResponse<Types>> {
        let entries = request.entries.iter().map(|entry| Ok(encoding::encode_entry(entry)?.into()));
        let request = AppendEntries {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            replicated: self.progress.replicated(),
            entries: entries.collect::<Result<_>>().map_err(unreachable::<RPCError<Types>>)?,
        };
        let lane = request.lane();
        let this = self.clone();
        let send = async move { this.send(request).await };
        let sent = match lane {
            Lane::Bulk => send.await,
            // openraft gives up on a late heartbeat, but a busy member should still get it.
            Lane::Control => tokio::spawn(send).await.unwrap_or_else(|e| Err(Error::storage(e))),
        };
        Ok(match sent.map_err(unreachable::<RPCError<Types>>)? {
            AppendReply::All => AppendEntriesResponse::Success,
            AppendReply::UpTo(last) => AppendEntriesResponse::PartialSuccess(last.map(Into::into)),
            AppendReply::Conflict => AppendEntriesResponse::Conflict,
            AppendReply::HigherVote(vote) => AppendEntriesResponse::HigherVote(vote.into()),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Outcome<VoteResponse<Types>> {
        self.request_vote(request, false).await.map_err(unreachable)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Outcome<VoteResponse<Types>> {
        self.request_vote(request, true).await.map_err(unreachable)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Outcome<TransferLeaderResponse<Types>> {
        let (vote, to) = ((*request.from_leader()).into(), *request.to_node_id());
        let last = request.last_log_id().map(|&id| id.into());
        self.send(TransferLeader { vote, to, last }).await.map(Ok).map_err(unreachable)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        _: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> std::result::Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = |step| self.send(step);
        let sending = snapshot::send(&self.folder, (self.group, self.to), vote, send);
        tokio::select! {
            biased;
            sent = sending => sent.map(SnapshotResponse::new).map_err(unreachable),
            closed = cancel => Err(closed.into()),
        }
    }
}

impl AppendEntries {
    /// Whether any of its entries is a command that `is_it` says.
    pub fn has_command(&self, is_it: impl Fn(&[u8]) -> bool) -> bool {
        self.entries.iter().filter_map(|entry| encoding::decode_entry(entry).ok()).any(|entry| {
            matches!(entry.payload, openraft::EntryPayload::Normal(command) if is_it(&command.bytes))
        })
    }

    pub async fn handle(self, group: Arc<Group>) -> Result<AppendReply> {
        // Taking entries faster than they are applied would let the head outgrow memory. But after a
        // change of term, openraft applies nothing until it has taken entries of the new primary.
        if !self.entries.is_empty() && !group.progress.await_while_applying(group.committed()).await
        {
            tracing::info!(
                "{} takes more entries, though it is slow to apply those it has",
                group.id
            );
        }
        if group.lag().is_none() {
            group.machine().note_backlog(super::entries(self.committed.map(Into::into)));
        }
        group.progress.set_replicated(self.replicated);
        let request = AppendEntriesRequest {
            vote: self.vote.into(),
            prev_log_id: self.previous.map(Into::into),
            entries: self.entries.iter().map(encoding::decode_entry).collect::<Result<_>>()?,
            leader_commit: self.committed.map(Into::into),
        };
        Ok(match group.raft.append_entries(request).await.map_err(Error::storage)? {
            AppendEntriesResponse::Success => AppendReply::All,
            AppendEntriesResponse::PartialSuccess(id) => AppendReply::UpTo(id.map(Into::into)),
            AppendEntriesResponse::Conflict => AppendReply::Conflict,
            AppendEntriesResponse::HigherVote(vote) => AppendReply::HigherVote(vote.into()),
        })
    }
}

impl RequestVote {
    pub async fn handle(self, group: Arc<Group>) -> Result<VoteReply> {
        let mut request = VoteRequest::new(self.vote.into(), self.last.map(Into::into));
        request.leadership_transfer = self.is_leader_transfer;
        let response = match self.is_pre_vote {
            true => group.raft.pre_vote(request).await,
            false => group.raft.vote(request).await,
        };
        let VoteResponse { vote, vote_granted, last_log_id } = response.map_err(Error::storage)?;
        let last = last_log_id.map(Into::into);
        Ok(VoteReply { vote: vote.into(), is_granted: vote_granted, last })
    }
}

impl TransferLeader {
    pub async fn handle(self, group: Arc<Group>) -> Result<()> {
        let last = self.last.map(Into::into);
        let request = TransferLeaderRequest::new(self.vote.into(), self.to, last);
        let taken = group.raft.handle_transfer_leader(request).await.map_err(Error::storage)?;
        taken.map_err(Error::storage)
    }
}
