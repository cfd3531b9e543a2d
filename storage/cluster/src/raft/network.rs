//! Raft's messages between the members of a group, in Sonde's own encoding.

use std::sync::Arc;

use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{RPCOption, RaftNetworkFactory, v2::RaftNetworkV2};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse};
use openraft::raft::{TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::encoding::{self, LogIdRecord, Vote, VoteRecord};
use super::home::Home;
use super::machine::{Snapshot, SnapshotData};
use super::progress::Progress;
use super::transfer::{self, Step};
use super::{Group, Types};
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId};
use crate::peers::{Lane, Peers};
use crate::record;

#[derive(Serialize, Deserialize)]
pub(crate) struct Message {
    pub group: GroupId,
    pub to: MemberId,
    body: Body,
}

impl Message {
    pub const TOPIC: &str = "raft";

    /// Whether its payloads will end up in a shard's head.
    pub fn is_for_head(&self) -> bool {
        matches!((self.group, &self.body), (GroupId::Shard(_), Body::Append { .. }))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Body {
    Append {
        vote: VoteRecord,
        previous: Option<LogIdRecord>,
        committed: Option<LogIdRecord>,
        /// How many entries every member has.
        settled: u64,
    },
    Vote {
        vote: VoteRecord,
        last: Option<LogIdRecord>,
        is_handover: bool,
        /// It only asks whether the vote would be granted.
        is_trial: bool,
    },
    HandOver {
        vote: VoteRecord,
        to: u64,
        last: Option<LogIdRecord>,
    },
    Snapshot(bson::oid::ObjectId, Step),
}

#[derive(Serialize, Deserialize)]
enum Appended {
    All,
    UpTo(Option<LogIdRecord>),
    Conflict,
    Outvoted(VoteRecord),
}

#[derive(Serialize, Deserialize)]
struct Ballot {
    vote: VoteRecord,
    is_granted: bool,
    last: Option<LogIdRecord>,
}

/// A member's way to one of the others.
#[derive(Clone)]
pub(super) struct Network {
    pub group: GroupId,
    pub to: MemberId,
    pub peers: Arc<Peers>,
    pub home: Arc<Home>,
    pub progress: Arc<Progress>,
}

fn unreachable<E: From<Unreachable<Types>>>(error: Error) -> E {
    Unreachable::new(&error).into()
}

impl Network {
    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        lane: Lane,
        body: Body,
        payloads: Vec<Bytes>,
    ) -> Result<T> {
        let message = Message { group: self.group, to: self.to, body };
        self.peers.call(self.to.node(), lane, (Message::TOPIC, &message), payloads).await
    }

    async fn canvass(
        &self,
        request: VoteRequest<Types>,
        is_trial: bool,
    ) -> Result<VoteResponse<Types>> {
        let (vote, last) = (request.vote.into(), request.last_log_id.map(Into::into));
        let body = Body::Vote { vote, last, is_handover: request.leadership_transfer, is_trial };
        let Ballot { vote, is_granted, last } = self.send(Lane::Control, body, vec![]).await?;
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
        let body = Body::Append {
            vote: request.vote.into(),
            previous: request.prev_log_id.map(Into::into),
            committed: request.leader_commit.map(Into::into),
            settled: self.progress.settled(),
        };
        let lane = if request.entries.is_empty() { Lane::Control } else { Lane::Bulk };
        let entries = request.entries.into_iter().map(|e| Ok(encoding::encode_entry(&e)?.into()));
        let entries: Result<Vec<_>> = entries.collect();
        let this = self.clone();
        let send = async move { this.send(lane, body, entries?).await };
        let sent = match lane {
            Lane::Bulk => send.await,
            // openraft gives up on a late heartbeat, but a busy member should still get it.
            Lane::Control => tokio::spawn(send).await.unwrap_or_else(|e| Err(Error::storage(e))),
        };
        Ok(match sent.map_err(unreachable::<RPCError<Types>>)? {
            Appended::All => AppendEntriesResponse::Success,
            Appended::UpTo(last) => AppendEntriesResponse::PartialSuccess(last.map(Into::into)),
            Appended::Conflict => AppendEntriesResponse::Conflict,
            Appended::Outvoted(vote) => AppendEntriesResponse::HigherVote(vote.into()),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Outcome<VoteResponse<Types>> {
        self.canvass(request, false).await.map_err(unreachable)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Outcome<VoteResponse<Types>> {
        self.canvass(request, true).await.map_err(unreachable)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Outcome<TransferLeaderResponse<Types>> {
        let (vote, to) = ((*request.from_leader()).into(), *request.to_node_id());
        let body = Body::HandOver { vote, to, last: request.last_log_id().map(|&id| id.into()) };
        self.send(Lane::Control, body, vec![]).await.map(Ok).map_err(unreachable)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        _: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> std::result::Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            sent = transfer::send(self, vote) => sent.map(SnapshotResponse::new).map_err(unreachable),
            closed = cancel => Err(closed.into()),
        }
    }
}

impl Group {
    /// Answers another member.
    pub async fn receive(self: Arc<Self>, message: Message, payloads: Vec<Bytes>) -> Result<Bytes> {
        let raft = &self.raft;
        match message.body {
            Body::Append { vote, previous, committed, settled } => {
                if !payloads.is_empty() {
                    // Taking entries faster than they are applied would let the head outgrow memory.
                    self.await_applied(self.committed()).await?;
                }
                self.progress.set_settled(settled);
                let request = AppendEntriesRequest {
                    vote: vote.into(),
                    prev_log_id: previous.map(Into::into),
                    entries: payloads.iter().map(encoding::decode_entry).collect::<Result<_>>()?,
                    leader_commit: committed.map(Into::into),
                };
                record::wrap(&match raft.append_entries(request).await.map_err(Error::storage)? {
                    AppendEntriesResponse::Success => Appended::All,
                    AppendEntriesResponse::PartialSuccess(id) => Appended::UpTo(id.map(Into::into)),
                    AppendEntriesResponse::Conflict => Appended::Conflict,
                    AppendEntriesResponse::HigherVote(vote) => Appended::Outvoted(vote.into()),
                })
            }
            Body::Vote { vote, last, is_handover, is_trial } => {
                let mut request = VoteRequest::new(vote.into(), last.map(Into::into));
                request.leadership_transfer = is_handover;
                let ballot =
                    if is_trial { raft.pre_vote(request).await } else { raft.vote(request).await };
                let VoteResponse { vote, vote_granted, last_log_id } =
                    ballot.map_err(Error::storage)?;
                let last = last_log_id.map(Into::into);
                record::wrap(&Ballot { vote: vote.into(), is_granted: vote_granted, last })
            }
            Body::HandOver { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                let taken = raft.handle_transfer_leader(request).await.map_err(Error::storage)?;
                record::wrap(&taken.map_err(Error::storage)?)
            }
            Body::Snapshot(id, step) => {
                // A step runs to its end even if the sender leaves.
                let receive = async move { transfer::receive(&self, id, step, payloads).await };
                record::wrap(&tokio::spawn(receive).await.map_err(Error::storage)??)
            }
        }
    }
}
