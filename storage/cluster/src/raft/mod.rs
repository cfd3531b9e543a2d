//! One member of a Raft group. openraft stays inside this module, and what is stored and sent is in
//! Sonde's own encoding, so upgrading openraft changes no data.

mod bootstrap;
mod encoding;
mod log;
mod machine;
mod membership;
mod network;
mod progress;
mod recovery;
mod replica_folder;
mod sessions;
mod snapshot;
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
use openraft::{Config, EmptyNode, Instant, Raft, RaftMetrics, ReadPolicy, SnapshotPolicy};

pub(crate) use self::bootstrap::{bootstrap, first_replica};
use self::encoding::LogId;
pub(crate) use self::log::Log;
use self::machine::Applier;
pub(crate) use self::machine::{Refusal, Reply, StateMachine};
pub(crate) use self::membership::MembershipView;
use self::network::Network;
pub(crate) use self::network::{AppendEntries, RequestVote, ToMember, TransferLeader};
use self::progress::Progress;
use self::replica_folder::ReplicaFolder;
pub(crate) use self::replica_folder::{MakeMachine, ReplicaConfig};
pub(crate) use self::sessions::{ClientSession, RequestId};
pub(crate) use self::snapshot::{InstallSnapshot, TempFolder, file_in};
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, MemberId};
use crate::rpc::Peers;

openraft::declare_raft_types!(pub(crate) Types: D = Command, R = Reply, Node = EmptyNode);

/// A primary that no majority has answered for this long gives up on what it was asked.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(2);
/// So does one whose members answer heartbeats, but have taken no entry for this long.
const STALLED: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How much flushed log is kept for a member that is away, and for one that is catching up.
const KEEP_FOR_ABSENT: u64 = 128 << 20;
const KEEP_FOR_PRESENT: u64 = 4 << 30;

/// An entry's payload, whose bytes only the group's [`StateMachine`] understands.
#[derive(Clone)]
pub(crate) struct Command {
    pub ticket: RequestId,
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

/// How many entries a log has up to an id.
fn entries(last: Option<LogId>) -> u64 {
    last.map_or(0, |id| id.index + 1)
}

fn raft_config() -> Result<Config> {
    let config = Config {
        // A member stands 1.6 to 2 s after its last heartbeat: the longest timeout, which is the
        // lease, and then one of these. Less would not survive three nodes on two busy cores.
        election_timeout_min: 600,
        election_timeout_max: 1000,
        // Also how long a heartbeat's answer may take and still count.
        heartbeat_interval: 400,
        // A member that was cut off must not depose a working primary when it returns.
        enable_pre_vote: Some(true),
        // A primary that is heard but cannot hear falls silent, so that another is elected.
        quorum_loss_probe_interval: Some(3000),
        backoff: "20ms 50ms 100ms ...200ms".into(),
        // Flushes follow memory, which only the node as a whole can judge, and `trim` the members.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX / 2,
        // A new term's first entry is what tells a read that the replay is complete.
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
    home: Arc<ReplicaFolder>,
    progress: Arc<Progress>,
    incoming: tokio::sync::Mutex<Option<TempFolder>>,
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
        let (log, progress) = (log.of(id), Arc::<Progress>::default());
        let lost = |what| Error::DataFolder(format!("{id} has lost its {what}"));
        if log.member()? != Some(member) {
            if config.last_generation(member).is_some() {
                return Err(lost("log"));
            }
            log.reset(Some(member)).await?;
        }
        let home = Arc::new(blocking(move || ReplicaFolder::open(config, member)).await?);
        let applier = Applier::new(home.clone(), progress.clone())?;
        if progress.applied() < entries(log.purged()?) {
            return Err(lost("files, or has older ones"));
        }
        let network = Network {
            group: id,
            to: member,
            peers,
            home: home.clone(),
            progress: progress.clone(),
        };
        let raft = Raft::new(member.0, Arc::new(raft_config()?), network, log, applier).await;
        let raft = raft.map_err(Error::storage)?;
        if member == founder && !raft.is_initialized().await.map_err(Error::storage)? {
            raft.initialize(BTreeSet::from([member.0])).await.map_err(Error::storage)?;
        }
        let (incoming, fault) = Default::default();
        Ok(Self { id, member, raft, home, progress, incoming, fault })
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
        let (wait, is_primary) = (self.raft.wait(None), openraft::ServerState::Leader);
        wait.state(is_primary, "start").await.map_err(Error::storage)?;
        while self.catch_up().await.is_err() {
            self.fault().map_or(Ok(()), |fault| Err(Error::Storage(fault)))?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(true)
    }

    pub fn machine(&self) -> Arc<dyn StateMachine> {
        self.home.machine()
    }

    pub fn machine_as<M: StateMachine>(&self) -> Option<Arc<M>> {
        (self.machine() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    fn measure<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    /// The term, if this member is the primary and a majority has answered it lately.
    pub fn leads(&self) -> Option<u64> {
        self.measure(|metrics| {
            let is_alone = metrics.membership_config.voter_ids().eq([self.member.0]);
            let is_backed =
                metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < QUORUM_TIMEOUT);
            (metrics.state.is_leader() && (is_alone || is_backed)).then_some(metrics.current_term)
        })
    }

    /// The term and the other member that this one follows.
    pub fn follows(&self) -> Option<(u64, MemberId)> {
        let (term, primary) =
            self.measure(|metrics| (metrics.current_term, metrics.current_leader));
        primary
            .map(MemberId)
            .filter(|primary| *primary != self.member)
            .map(|primary| (term, primary))
    }

    pub fn term(&self) -> u64 {
        self.measure(|metrics| metrics.current_term)
    }

    pub fn voters(&self) -> Vec<MemberId> {
        self.measure(|metrics| metrics.membership_config.voter_ids().map(MemberId).collect())
    }

    /// How many entries this member knows to be committed, and has.
    pub fn committed(&self) -> u64 {
        self.measure(|metrics| entries(metrics.local_committed))
    }

    pub fn applied(&self) -> u64 {
        self.progress.applied()
    }

    /// How many committed entries it knows of and has not applied. `None` until it has heard from
    /// a primary since it started.
    pub fn lag(&self) -> Option<u64> {
        let committed = self.measure(|metrics| metrics.cluster_committed)?;
        Some((committed.index + 1).saturating_sub(self.applied()))
    }

    /// Runs `work` until this member stops being the primary, which Raft alone might never say.
    async fn while_primary<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let deposed = async {
            let mut moved = (self.applied(), crate::clock::Instant::now());
            tokio::time::sleep(POLL_INTERVAL).await;
            while self.leads().is_some() && moved.1.elapsed() < STALLED {
                tokio::time::sleep(POLL_INTERVAL).await;
                if self.applied() != moved.0 {
                    moved = (self.applied(), crate::clock::Instant::now());
                }
            }
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = deposed => Err(Error::OutcomeUnknown("its primary has lost its majority".into())),
        }
    }

    /// Returns once the command is durable on a majority and applied here, with the entries so far.
    pub async fn propose(&self, command: Command) -> Result<(u64, Reply)> {
        // Lets the fault test show that it notices a broken promise.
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

    /// Makes all that is applied durable in the replica.
    pub async fn flush(&self) -> Result<()> {
        let (applied, wait) = (self.applied(), self.raft.wait(Some(POLL_INTERVAL)));
        loop {
            let last = self.measure(|metrics| metrics.snapshot);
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
        let membership_view = self
            .membership_view()
            .inspect(|membership_view| self.progress.set_settled(membership_view.settled));
        let keep_bytes = match membership_view {
            _ if all => 0,
            Some(membership_view) if membership_view.is_everyone_responsive() => KEEP_FOR_PRESENT,
            _ => KEEP_FOR_ABSENT,
        };
        let Some(last) = self.progress.trimmable(keep_bytes).checked_sub(1) else { return Ok(()) };
        let wait = self.raft.wait(Some(QUORUM_TIMEOUT));
        // openraft trims no further than the flush that it has heard of.
        wait.metrics(|metrics| entries(metrics.snapshot) > last, "flush").await.ok();
        self.raft.trigger().purge_log(last).await.map_err(|error| self.unavailable(error))?;
        if all {
            // Entries on their way to a member hold this up, and then it happens later.
            wait.metrics(|metrics| entries(metrics.purged) > last, "trim").await.ok();
        }
        Ok(())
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
            || self.measure(|metrics| Some(metrics.running_state.as_ref().err()?.to_string()));
        let machine = self.machine();
        machine
            .replica()
            .fault()
            .map(String::from)
            .or_else(|| self.fault.get().cloned())
            .or_else(stopped)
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
