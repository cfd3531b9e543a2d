//! A node's thread for one source, and the state that it shares with the rest of the node.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_cluster::clock::Instant;
use sonde_cluster::{NodeId, Router};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::catalog::CatalogEntry;
use super::health::{Component, Health};
use super::progress::{ProgressMap, TopicPartition};
use super::record::Source;
use super::settings::{self, SourceSettings};
use super::stall::Skip;

/// The longest that a member's thread blocks before it looks at its other work.
pub const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// How long a member, a status or a stop waits for the broker's answer.
pub const BROKER_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// How far a source is from a partition's end.
#[derive(Serialize, Deserialize)]
pub struct Lag {
    pub key: TopicPartition,
    pub messages: u64,
    /// Where an open transaction begins, if the group has read all before it and can go no further.
    pub open_transaction: Option<i64>,
}

pub trait LagProbe: Send + Sync {
    /// It may block, and may add to the progress that is `known`. It fails with `None` if the broker
    /// does not say.
    fn lags(&self, label: &str, known: &mut ProgressMap) -> Result<Vec<Lag>, Option<String>>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// There is no session, and the next one will check for a stop or a pause before it writes.
    Idle,
    /// With the settings of this revision.
    Writing(u32),
    /// The session will write no more, and is closing its connection to a broker that may be down.
    Leaving,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Run,
    /// Stop after the write in flight, so that nothing is stored later.
    Stop,
    /// The node is shutting down, and waits only briefly for that write.
    Shutdown,
}

/// This node's part in one source.
pub struct Member {
    pub router: Router,
    pub node: NodeId,
    /// The source as it was when the member started. `entry` has what changes.
    pub source: Source,
    pub entry: CatalogEntry,
    pub settings: SourceSettings,
    pub group: String,
    /// Marks this source's commits.
    pub label: String,
    pub health: Health,
    /// The thread owns it, since closing a client blocks.
    pub lag_probe: OnceLock<Weak<dyn LagProbe>>,
    pub command: Mutex<Command>,
    /// The user's skips, until the session carries them out.
    pub skips: Mutex<Vec<Skip>>,
    /// Closed when the thread ends.
    pub phase: watch::Receiver<Phase>,
}

impl Member {
    /// Starts a thread that calls `run` until the member is stopped. Call it inside the tokio runtime.
    pub fn start(
        router: Router,
        node: NodeId,
        source: Source,
        run: fn(&Arc<Self>, &watch::Sender<Phase>),
    ) -> Arc<Self> {
        let (phase_sender, phase) = watch::channel(Phase::Idle);
        let settings = SourceSettings::from_document(&source.settings);
        let cluster = router.catalog().cluster_id.clone();
        let member = Arc::new(Self {
            entry: CatalogEntry::new(router.clone(), source.id, settings.start_progress()),
            group: settings.group(&cluster, source.id),
            label: settings::label(&cluster, source.id),
            health: Health::new(&source.name),
            settings,
            router,
            node,
            source,
            lag_probe: OnceLock::new(),
            command: Mutex::new(Command::Run),
            skips: Mutex::default(),
            phase,
        });
        let shared = member.clone();
        let runtime = Handle::current();
        let spawned = std::thread::Builder::new().name("source".into()).spawn(move || {
            let _entered = runtime.enter();
            while !shared.is_stopping() {
                run(&shared, &phase_sender);
            }
        });
        if let Err(error) = spawned {
            member.health.report(Component::Consumer, format!("cannot start a thread: {error}"));
        }
        member
    }

    /// What each of the node's sources may use.
    pub fn memory_bytes(&self) -> usize {
        self.router.host().memory.sources()
            / self.router.catalog().records::<Source>().count().max(1)
    }

    /// Reports a failure, and waits before the next try.
    pub fn back_off(&self, failed: Component, why: String) {
        self.health.report(failed, why);
        let began = Instant::now();
        while began.elapsed() < RETRY_DELAY && !self.is_stopping() {
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Whether a session that began with this revision of the settings should go on.
    pub fn should_continue(&self, revision: u32) -> bool {
        self.should_consume() && self.entry.revision() == revision
    }

    pub fn is_stopping(&self) -> bool {
        *self.command.lock() != Command::Run
    }

    pub fn should_consume(&self) -> bool {
        !self.is_stopping() && !self.entry.is_paused()
    }
}
