//! A replicated state machine of any kind, on openraft. A [`Group`] is this node's member of one.
//!
//! A command takes this path, here in a group of three:
//!
//! ```text
//! Group::propose ─ log: append ─┬─ fsync here ───────────────────────┬─ any two: committed
//!                               └─ network ─ append and fsync there ─┘        │
//!        the reply ─ sessions: keep the reply ─ StateMachine::apply ─ machine ┘
//! ```
//!
//! The log is the only write-ahead log, since applying an entry changes only memory. A *flush* writes
//! the replica to disk with the index of its last entry, and is Raft's snapshot. If entries 1 to 90
//! are flushed and 100 are applied, a restart replays 91 to 100, and [`Group::trim`] may delete 1 to
//! 90. A member that still needs those is sent the replica's files instead (`snapshot`).
//!
//! A read calls [`Group::catch_up`] first, which is Raft's read index. No promise depends on a clock.
//! Sonde calls the leader the *primary*, as MongoDB does.
//!
//! openraft's types stay inside this folder, and `encoding` defines all that is stored or sent. So
//! upgrading openraft changes no data.
//!
//! The fail points `acknowledge-early`, `read-without-quorum`, `apply-retries-again` and `skip-fsync`
//! plant bugs, which the simulation must catch. A release build has no fail points.

mod bootstrap;
mod encoding;
mod log;
mod machine;
mod membership;
mod network;
mod progress;
mod recovery;
mod repair;
mod replica_folder;
mod sessions;
mod snapshot;
mod takeover;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::rt::WatchReceiver;
use openraft::{Config, EmptyNode, Instant as _, Raft, RaftMetrics, ReadPolicy};
use openraft::{ServerState, SnapshotPolicy};

pub(crate) use self::bootstrap::{bootstrap, first_replica, flush_changed, load};
use self::encoding::LogId;
pub(crate) use self::log::Log;
use self::machine::Applier;
pub(crate) use self::machine::{Refusal, Reply, StateMachine};
pub(crate) use self::membership::MembershipView;
use self::network::Network;
pub(crate) use self::network::{AppendEntries, RequestVote, ToMember, TransferLeader};
use self::progress::Progress;
pub(crate) use self::repair::{FilePiece, Replacement};
use self::replica_folder::ReplicaFolder;
pub(crate) use self::replica_folder::{MakeMachine, ReplicaConfig};
pub(crate) use self::sessions::{ClientSession, RequestId};
pub(crate) use self::snapshot::{InstallSnapshot, TempFolder};
pub(crate) use self::takeover::replay_alone;
use crate::clock::Instant;
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, MemberId};
use crate::rpc::Peers;

openraft::declare_raft_types!(pub(crate) Types: D = Command, R = Reply, Node = EmptyNode);

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// A primary fails its pending requests when no majority has answered it for this long.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(2);
/// It also fails them when its members answer heartbeats, but nothing is applied for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How much flushed log is kept for a member that does not answer.
const LOG_BYTES_FOR_ABSENT: u64 = 128 << 20;
/// How much is kept for a member that answers, and is catching up.
const LOG_BYTES_FOR_LAGGING: u64 = 4 << 30;

/// An entry's payload, whose bytes only the group's [`StateMachine`] understands.
#[derive(Clone)]
pub(crate) struct Command {
    pub request_id: RequestId,
    pub bytes: Bytes,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.bytes.len())
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The length of a log that ends at this id.
fn entries(last: Option<LogId>) -> u64 {
    last.map_or(0, |id| id.index + 1)
}

fn raft_config() -> Result<Config> {
    let config = Config {
        // An election starts 1.6 to 2 s after the last heartbeat: openraft waits out the maximum as
        // a lease, and then a random timeout. Shorter ones fail with three nodes on two busy cores.
        election_timeout_min: 600,
        election_timeout_max: 1000,
        // Also how long a heartbeat's answer may take and still count.
        heartbeat_interval: 400,
        // A member that was cut off must not depose a working primary when it returns.
        enable_pre_vote: Some(true),
        // A primary that can send but not receive stops its heartbeats, so that another is elected.
        quorum_loss_probe_interval: Some(3000),
        backoff: "20ms 50ms 100ms ...200ms".into(),
        // The node's flush scheduler decides when to flush, and `trim` how much log to keep.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX / 2,
        // A restarted primary must win a new term, whose first entry tells reads that the replay ended.
        enable_leader_restore: Some(false),
        // The defaults reserve room for 65,536 messages in each of a node's many groups.
        api_channel_size: Some(1024),
        notification_channel_size: Some(4096),
        ..Config::default()
    };
    config.validate().map_err(Error::storage)
}

pub(crate) struct Group {
    pub id: GroupId,
    pub member: MemberId,
    raft: Raft<Types, Applier>,
    folder: Arc<ReplicaFolder>,
    progress: Arc<Progress>,
    /// The snapshot that is being received.
    incoming: tokio::sync::Mutex<Option<TempFolder>>,
    /// Shared by those who need the log from the last flush on, so that it is not trimmed.
    log_holds: Arc<()>,
    peers: Arc<Peers>,
    fault: OnceLock<String>,
}

impl Group {
    /// Starts a member from its last flush. A new one waits for the primary's call, unless it is
    /// the group's `founder`. Fails with [`Error::DataFolder`] if part of its files is gone.
    pub async fn start(
        id: GroupId,
        (member, founder): (MemberId, MemberId),
        config: ReplicaConfig,
        log: &Log,
        peers: Arc<Peers>,
    ) -> Result<Self> {
        let log = log.of(id);
        let progress = Arc::<Progress>::default();
        let lost = |what| Error::DataFolder(format!("{id} has lost its {what}"));
        if log.member()? != Some(member) {
            if config.last_copy_number(member).is_some() {
                return Err(lost("log"));
            }
            log.reset(Some(member)).await?;
        }
        let folder = Arc::new(blocking(move || ReplicaFolder::open(config, member)).await?);
        let applier = Applier::new(folder.clone(), progress.clone())?;
        if progress.applied() < entries(log.purged()?) {
            return Err(lost("files, or has older ones"));
        }
        if let Some(last) = progress.flushed().and_then(|flushed| flushed.last) {
            log.align_with(last).await?;
        }
        folder.machine().note_backlog(entries(log.state()?.last_log_id));
        let network = Network {
            group: id,
            to: member,
            peers: peers.clone(),
            folder: folder.clone(),
            progress: progress.clone(),
        };
        let raft = Raft::new(member.0, Arc::new(raft_config()?), network, log, applier).await;
        let raft = raft.map_err(Error::storage)?;
        if member == founder && !raft.is_initialized().await.map_err(Error::storage)? {
            raft.initialize(BTreeSet::from([member.0])).await.map_err(Error::storage)?;
        }
        Ok(Self {
            id,
            member,
            raft,
            folder,
            progress,
            incoming: None.into(),
            log_holds: Arc::default(),
            peers,
            fault: OnceLock::new(),
        })
    }

    /// If this is the only voter, elects it and replays its log. Returns whether it is.
    pub async fn recover_alone(&self) -> Result<bool> {
        let own = self.member.0;
        let is_alone = self
            .raft
            .with_raft_state(move |state| state.membership_state.effective().voter_ids().eq([own]));
        if !is_alone.await.map_err(Error::storage)? {
            return Ok(false);
        }
        if !self.raft.is_leader() {
            self.raft.trigger().elect(false).await.map_err(Error::storage)?;
        }
        self.raft.wait(None).state(ServerState::Leader, "start").await.map_err(Error::storage)?;
        while self.catch_up().await.is_err() {
            self.fault().map_or(Ok(()), |fault| Err(Error::Storage(fault)))?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(true)
    }

    pub fn machine(&self) -> Arc<dyn StateMachine> {
        self.folder.machine()
    }

    pub fn machine_as<M: StateMachine>(&self) -> Option<Arc<M>> {
        (self.machine() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    fn read_metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    /// The term, if this member is the primary and a majority has answered it lately.
    pub fn leads(&self) -> Option<u64> {
        self.read_metrics(|metrics| {
            let is_alone = metrics.membership_config.voter_ids().eq([self.member.0]);
            let has_quorum =
                metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < QUORUM_TIMEOUT);
            (metrics.state.is_leader() && (is_alone || has_quorum)).then_some(metrics.current_term)
        })
    }

    /// The term and the other member that this one follows.
    pub fn follows(&self) -> Option<(u64, MemberId)> {
        self.read_metrics(|metrics| Some((metrics.current_term, MemberId(metrics.current_leader?))))
            .filter(|(_, primary)| *primary != self.member)
    }

    pub fn term(&self) -> u64 {
        self.read_metrics(|metrics| metrics.current_term)
    }

    pub fn voters(&self) -> Vec<MemberId> {
        self.read_metrics(|metrics| metrics.membership_config.voter_ids().map(MemberId).collect())
    }

    /// How many entries this member knows to be committed, and has.
    pub fn committed(&self) -> u64 {
        self.read_metrics(|metrics| entries(metrics.local_committed))
    }

    pub fn applied(&self) -> u64 {
        self.progress.applied()
    }

    /// How many committed entries it knows of and has not applied. `None` until it has heard from
    /// a primary since it started.
    pub fn lag(&self) -> Option<u64> {
        let committed = self.read_metrics(|metrics| metrics.cluster_committed)?;
        Some((committed.index + 1).saturating_sub(self.applied()))
    }

    /// Runs `work`, but fails if this member loses its majority. openraft would wait for ever there.
    async fn while_primary<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let deposed = async {
            let mut applied = self.applied();
            let mut last_progress = Instant::now();
            tokio::time::sleep(POLL_INTERVAL).await;
            while self.leads().is_some() && last_progress.elapsed() < STALL_TIMEOUT {
                tokio::time::sleep(POLL_INTERVAL).await;
                if std::mem::replace(&mut applied, self.applied()) != applied {
                    last_progress = Instant::now();
                }
            }
            if self.leads().is_some() {
                self.log_stall();
            }
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = deposed => Err(Error::OutcomeUnknown("its primary has lost its majority".into())),
        }
    }

    fn log_stall(&self) {
        let (logged, copied) = self.read_metrics(|metrics| {
            let members = metrics.replication.iter().flatten();
            let copied = members.map(|(&member, &last)| (MemberId(member).node(), entries(last)));
            (metrics.last_log_index.map_or(0, |index| index + 1), copied.collect::<Vec<_>>())
        });
        let (committed, applied) = (self.committed(), self.applied());
        tracing::warn!(
            logged,
            ?copied,
            committed,
            applied,
            "{} has applied nothing for {STALL_TIMEOUT:?}, though its replicas answer",
            self.id
        );
    }

    /// Returns once the command is durable on a majority and applied here, with the log's length.
    pub async fn propose(&self, command: Command) -> Result<(u64, Reply)> {
        fail::fail_point!(
            "acknowledge-early",
            self.id != GroupId::Catalog && self.leads().is_some() && command.bytes.len() > 256,
            |_| {
                let raft = self.raft.clone();
                let command = command.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(POLL_INTERVAL).await;
                    raft.client_write(command).await.is_ok()
                });
                Ok((0, Ok(())))
            }
        );
        match self.while_primary(self.raft.client_write(command)).await? {
            Ok(response) => Ok((entries(Some(response.log_id)), response.data)),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => Err(no_primary()),
            Err(RaftError::APIError(_)) => {
                Err(Error::OutcomeUnknown("its primary changed during the write".into()))
            }
            Err(RaftError::Fatal(error)) => {
                Err(Error::OutcomeUnknown(format!("its primary stopped during the write: {error}")))
            }
        }
    }

    /// Returns once a majority has confirmed that this member is the primary, and everything that
    /// was acknowledged before the call is applied here.
    pub async fn catch_up(&self) -> Result<()> {
        fail::fail_point!(
            "read-without-quorum",
            self.id != GroupId::Catalog && self.raft.is_leader(),
            |_| Ok(())
        );
        match self.while_primary(self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(no_primary()),
        }
    }

    pub async fn await_applied(&self, entries: u64) -> Result<()> {
        while tokio::time::timeout(POLL_INTERVAL, self.progress.await_applied(entries))
            .await
            .is_err()
        {
            self.fault().map_or(Ok(()), |fault| Err(self.unavailable(fault)))?;
        }
        Ok(())
    }

    fn unavailable(&self, cause: impl fmt::Display) -> Error {
        Error::Unavailable(format!("{} is not available ({cause}); try again", self.id))
    }

    /// Whether any entry has been applied since the last flush.
    pub fn can_flush(&self) -> bool {
        self.read_metrics(|metrics| entries(metrics.snapshot)) < self.applied()
    }

    /// Makes all that is applied durable in the replica.
    pub async fn flush(&self) -> Result<()> {
        let applied = self.applied();
        let wait = self.raft.wait(Some(POLL_INTERVAL));
        loop {
            let last = self.read_metrics(|metrics| metrics.snapshot);
            if entries(last) >= applied {
                return Ok(());
            }
            // openraft ignores this while it builds an earlier snapshot, hence the loop.
            self.raft.trigger().snapshot().await.map_err(|error| self.unavailable(error))?;
            wait.metrics(|metrics| metrics.snapshot != last, "flush").await.ok();
        }
    }

    /// Makes a new folder that opens as of the last flush.
    pub async fn checkpoint(&self, path: std::path::PathBuf) -> Result<TempFolder> {
        TempFolder::checkpoint(self.machine(), path).await
    }

    /// Deletes flushed log that no member needs, or `all` of it.
    pub async fn trim(&self, all: bool) -> Result<()> {
        let view =
            self.membership_view().inspect(|view| self.progress.set_replicated(view.replicated));
        // A member whose disk is full answers, but takes no entries.
        let full = self.peers.reports(|report| report.shortage);
        let is_any_full =
            || self.voters().iter().any(|it| full.iter().any(|full| full.0 == it.node()));
        let keep_bytes = match view {
            _ if Arc::strong_count(&self.log_holds) > 1 => return Ok(()),
            _ if all => 0,
            Some(view) if view.is_everyone_responsive() && !is_any_full() => LOG_BYTES_FOR_LAGGING,
            _ => LOG_BYTES_FOR_ABSENT,
        };
        let Some(last) = self.progress.trimmable(keep_bytes).checked_sub(1) else { return Ok(()) };
        let wait = self.raft.wait(Some(QUORUM_TIMEOUT));
        // openraft trims only up to the last flush that has been reported to it.
        wait.metrics(|metrics| entries(metrics.snapshot) > last, "flush").await.ok();
        self.raft.trigger().purge_log(last).await.map_err(|error| self.unavailable(error))?;
        if all {
            // openraft postpones the trim while it sends those entries, so a timeout is no error.
            wait.metrics(|metrics| entries(metrics.purged) > last, "trim").await.ok();
        }
        Ok(())
    }

    /// Keeps the log from being trimmed, until the result is dropped.
    pub fn hold_log(&self) -> Arc<()> {
        self.log_holds.clone()
    }

    /// For a member that another asks for its data.
    pub async fn await_applied_soon(&self, entries: u64) -> Result<()> {
        let behind = |_| Error::Unavailable("the other replica is behind".into());
        tokio::time::timeout(CATCH_UP_TIMEOUT, self.await_applied(entries)).await.map_err(behind)?
    }

    /// Whether its replica has blocks that cannot be read. It goes on as a member all the same.
    pub fn is_damaged(&self) -> bool {
        self.machine().replica().is_damaged()
    }

    /// Roughly how much log a restart would replay.
    pub fn unflushed_bytes(&self) -> u64 {
        self.progress.unflushed_bytes()
    }

    pub fn note_fault(&self, fault: &Error) {
        self.fault.get_or_init(|| fault.to_string());
    }

    /// Why this member cannot go on, if it cannot.
    pub fn fault(&self) -> Option<String> {
        let stopped =
            || self.read_metrics(|metrics| Some(metrics.running_state.as_ref().err()?.to_string()));
        self.fault.get().cloned().or_else(stopped)
    }

    pub async fn shutdown(&self) {
        // It fails only if the member has stopped already.
        self.raft.shutdown().await.ok();
        self.fault.get_or_init(|| "it has been shut down".into());
    }
}

fn no_primary() -> Error {
    Error::Unavailable("it has no primary that a majority follows".into())
}
