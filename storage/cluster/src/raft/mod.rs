//! One member of a Raft group. openraft stays inside this module, and what is stored is in Sonde's
//! own encoding, so upgrading openraft changes no data.

mod encoding;
mod log;
mod machine;
mod network;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use openraft::errors::RaftError;
use openraft::rt::WatchReceiver;
use openraft::{Config, EmptyNode, Raft, ReadPolicy, SnapshotPolicy};
use sonde_model::ShardId;

pub(crate) use self::log::Log;
use self::machine::{Applier, Progress};
pub(crate) use self::machine::{Machine, Refusal, Reply};
use crate::error::{Error, Result};

openraft::declare_raft_types!(pub(crate) Types: D = Command, R = Reply, Node = EmptyNode);

/// An entry's payload, which only the group's [`Machine`] understands.
#[derive(Clone)]
pub(crate) struct Command(Bytes);

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GroupId {
    Catalog,
    Shard(ShardId),
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Catalog => f.write_str("the catalog"),
            Self::Shard(shard) => write!(f, "shard {shard}"),
        }
    }
}

pub(crate) struct Group {
    id: GroupId,
    raft: Raft<Types, Applier>,
    machine: Arc<dyn Machine>,
    progress: Arc<Progress>,
}

impl Group {
    /// Starts this node's member, founding the group if it is new, and replays its log.
    pub async fn start(
        id: GroupId,
        node: u64,
        log: &Log,
        machine: Arc<dyn Machine>,
    ) -> Result<Self> {
        let config = Config {
            // The defaults suit idle machines; these survive two busy cores.
            heartbeat_interval: 250,
            election_timeout_min: 1000,
            election_timeout_max: 2000,
            // Flushes follow memory, which only the node as a whole can judge.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: 0,
            purge_batch_size: 1,
            // A new term's first entry is what tells a read that the replay is complete.
            enable_leader_restore: Some(false),
            ..Config::default()
        };
        let config = Arc::new(config.validate().map_err(Error::storage)?);
        let (log, applier) = (log.of(id), Applier::new(machine.clone())?);
        let progress = applier.progress();
        if log.purged()?.is_some_and(|purged| progress.applied() <= purged.index) {
            return Err(Error::DataFolder(format!(
                "the files of {id} are missing or older than its log; restore the whole data folder"
            )));
        }
        let fault =
            |error: &dyn fmt::Display| Error::Storage(format!("{id} cannot start: {error}"));
        let raft = Raft::new(node, config, network::NoPeers, log, applier).await;
        let raft = raft.map_err(|error| fault(&error))?;
        if raft.is_initialized().await.map_err(|error| fault(&error))? {
            raft.trigger().elect(false).await.map_err(|error| fault(&error))?;
        } else {
            raft.initialize(BTreeSet::from([node])).await.map_err(|error| fault(&error))?;
        }
        raft.wait(None).current_leader(node, "start").await.map_err(|error| fault(&error))?;
        raft.ensure_linearizable(ReadPolicy::ReadIndex).await.map_err(|error| fault(&error))?;
        Ok(Self { id, raft, machine, progress })
    }

    pub fn machine(&self) -> &Arc<dyn Machine> {
        &self.machine
    }

    /// Returns once the command is durable and applied.
    pub async fn propose(&self, command: Bytes) -> Result<Reply> {
        match self.raft.client_write(Command(command)).await {
            Ok(response) => Ok(response.data),
            Err(RaftError::APIError(error)) => Err(self.unavailable(error)),
            Err(RaftError::Fatal(error)) => Err(Error::OutcomeUnknown(format!(
                "{} stopped during the write ({error}); send it again once the server is back",
                self.id
            ))),
        }
    }

    /// Returns once everything that was acknowledged before the call is applied here.
    pub async fn catch_up(&self) -> Result<()> {
        let read = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        read.map(drop).map_err(|error| self.unavailable(error))
    }

    fn unavailable(&self, cause: impl fmt::Display) -> Error {
        Error::Unavailable(format!("{} is not available ({cause}); try again", self.id))
    }

    /// Makes all that is applied durable in the replica, and trims the log up to there.
    pub async fn flush(&self) -> Result<()> {
        let Some(applied) = self.progress.applied().checked_sub(1) else { return Ok(()) };
        let reaches = |id: &Option<encoding::LogId>| id.is_some_and(|id| id.index >= applied);
        let wait = self.raft.wait(None);
        loop {
            let last = self.raft.metrics().borrow_watched().snapshot;
            if reaches(&last) {
                break;
            }
            // openraft ignores this while it builds an earlier snapshot, hence the loop.
            self.raft.trigger().snapshot().await.map_err(|error| self.unavailable(error))?;
            let next = wait.metrics(|metrics| metrics.snapshot != last, "flush").await;
            next.map_err(|error| self.unavailable(error))?;
        }
        self.raft.trigger().purge_log(applied).await.map_err(|error| self.unavailable(error))?;
        let trimmed = wait.metrics(|metrics| reaches(&metrics.purged), "trim").await;
        trimmed.map(drop).map_err(|error| self.unavailable(error))
    }

    /// Roughly how much log a restart would replay.
    pub fn unflushed_bytes(&self) -> u64 {
        self.progress.unflushed_bytes()
    }

    /// The leader and the voters.
    pub fn members(&self) -> (Option<u64>, Vec<u64>) {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        (metrics.current_leader, metrics.membership_config.voter_ids().collect())
    }

    /// Resolves when the member has stopped, with the reason.
    pub async fn stopped(&self) -> Error {
        let mut metrics = self.raft.metrics();
        loop {
            let is_gone = metrics.changed().await.is_err();
            match &metrics.borrow_watched().running_state {
                Err(fatal) => return Error::Storage(format!("{} has stopped: {fatal}", self.id)),
                Ok(()) if is_gone => return Error::Storage(format!("{} has stopped", self.id)),
                Ok(()) => {}
            }
        }
    }

    pub async fn shutdown(&self) -> Result<()> {
        self.raft.shutdown().await.map_err(Error::storage)
    }
}
