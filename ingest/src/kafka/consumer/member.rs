//! The state that a consumer's thread shares with the rest of its node.

use std::sync::{OnceLock, Weak};

use parking_lot::Mutex;
use sonde_cluster::{NodeId, Router};
use tokio::sync::watch;

use super::catalog::CatalogEntry;
use super::health::Health;
use super::stall::Skip;
use crate::kafka::record::Source;
use crate::kafka::settings::SourceSettings;
use crate::kafka::watcher::TopicWatcher;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// There is no session, and the next one will check for a stop or a pause before it writes.
    Idle,
    Writing,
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

/// This node's member of one source's consumer group.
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
    /// The thread owns the watcher, since closing a client blocks.
    pub watcher: OnceLock<Weak<TopicWatcher>>,
    pub command: Mutex<Command>,
    /// The user's skips, until the session carries them out.
    pub skips: Mutex<Vec<Skip>>,
    /// Closed when the thread ends.
    pub phase: watch::Receiver<Phase>,
}

impl Member {
    pub fn is_stopping(&self) -> bool {
        *self.command.lock() != Command::Run
    }

    pub fn should_consume(&self) -> bool {
        !self.is_stopping() && !self.entry.is_paused()
    }
}
