//! This node's member of a source's consumer group, on a thread of its own.
//!
//! Whatever goes wrong, the remedy is the same: end the session, forget what was gathered, and read
//! on from the committed offsets. That is always safe, since a reading that is stored twice counts
//! once.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sonde_cluster::clock::Instant;
use sonde_cluster::{GroupId, NodeId, Router};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::commits::Commits;
use super::epochs::Epochs;
use super::events::Failure;
use super::health::{Health, Trouble};
use super::ledger::Ledger;
use super::lookout::Lookout;
use super::session::{Ending, Session, TICK};
use super::settings::{self, SourceSettings};
use super::stalls::Skip;
use crate::Source;

pub(super) const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Phase {
    /// It has no session, and the next will look at its orders before it writes.
    Idle,
    Writing,
    /// Its session will write no more, and is saying goodbye to a broker that may not answer.
    Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Order {
    Run,
    /// After the write in flight, so that nothing is stored later.
    Stop,
    /// The node is shutting down, and does not wait long for that write.
    Close,
}

/// What a member shares with the rest of the node.
pub(super) struct Member {
    pub router: Router,
    pub node: NodeId,
    pub source: Source,
    pub settings: SourceSettings,
    pub health: Arc<Health>,
    pub ledger: Arc<Ledger>,
    pub lookout: OnceLock<Weak<Lookout>>,
    pub order: Mutex<Order>,
    /// For its session to carry out.
    pub skips: Mutex<Vec<Skip>>,
    /// Closed when the thread ends.
    pub phase: watch::Receiver<Phase>,
}

impl Member {
    pub(super) fn start(router: Router, node: NodeId, source: Source) -> Arc<Self> {
        let (phase_sender, phase) = watch::channel(Phase::Idle);
        let settings = SourceSettings::from_document(&source.settings);
        let member = Arc::new(Self {
            health: Arc::new(Health::new(&source.name)),
            ledger: Arc::new(Ledger::new(router.clone(), source.id, &settings)),
            settings,
            router,
            node,
            source,
            lookout: OnceLock::new(),
            order: Mutex::new(Order::Run),
            skips: Mutex::default(),
            phase,
        });
        let (this, runtime) = (member.clone(), Handle::current());
        let thread = std::thread::Builder::new().name("kafka-source".into());
        if let Err(error) = thread.spawn(move || this.run(&runtime, &phase_sender)) {
            member.health.report(Trouble::Source, format!("cannot start a thread: {error}"));
        }
        member
    }

    pub(super) fn order(&self) -> Order {
        *self.order.lock()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.order() != Order::Run
    }

    /// While it is, the member stays out of its group.
    pub(super) fn is_paused(&self) -> bool {
        self.router.catalog().records::<Source>().any(|it| it.id == self.source.id && it.is_paused)
    }

    pub(super) fn should_consume(&self) -> bool {
        !self.is_stopping() && !self.is_paused()
    }

    pub(super) fn group(&self) -> String {
        self.settings.group(&self.router.catalog().cluster_id, self.source.id)
    }

    pub(super) fn commits(&self) -> Commits {
        let label = settings::label(&self.router.catalog().cluster_id, self.source.id);
        Commits { label }
    }

    fn run(&self, runtime: &Handle, phase: &watch::Sender<Phase>) {
        let Some(lookout) = self.open_lookout() else { return };
        let mut epochs = Epochs::new(self.router.clone(), self.source.id);
        while !self.is_stopping() {
            if self.is_paused() {
                self.health.paused();
                lookout.drain();
                std::thread::sleep(TICK);
                continue;
            }
            let partitions = match lookout.partitions() {
                Ok(partitions) => partitions,
                Err(why) => {
                    self.rest(Trouble::Topic, why);
                    continue;
                }
            };
            fail::fail_point!("source-before-join");
            epochs.begin_session();
            phase.send_replace(Phase::Writing);
            let outcome = Session::join(self, &lookout, runtime, partitions).and_then(|session| {
                let outcome = session.consume(&mut epochs);
                session.finish();
                phase.send_replace(Phase::Leaving);
                if self.should_leave(&outcome) {
                    session.leave();
                }
                outcome
            });
            self.health.revoked();
            phase.send_replace(Phase::Idle);
            match outcome {
                _ if !self.should_consume() => {}
                Ok(_) => {}
                Err(Failure::Fenced(epoch)) => {
                    let source = &self.source.name;
                    tracing::info!(source, "a write was fenced: its partition has a newer owner");
                    epochs.note_fence(epoch);
                }
                Err(Failure::Other(why)) => self.rest(Trouble::Source, why),
                Err(Failure::DiskFull(why)) => {
                    self.rest(Trouble::Source, why);
                    // Trying sooner would store the other shards' parts again and again.
                    let full = self.router.host().full_nodes();
                    while !full.is_empty()
                        && self.router.host().full_nodes() == full
                        && self.should_consume()
                    {
                        lookout.drain();
                        std::thread::sleep(TICK);
                    }
                    self.health.clear(&[Trouble::Source]);
                }
                Err(Failure::Storage(why)) => {
                    self.rest(Trouble::Source, why);
                    // A node that is cut off would take partitions only to hold them up.
                    while self.is_cut_off() && self.should_consume() {
                        lookout.drain();
                        std::thread::sleep(TICK);
                    }
                }
            }
        }
    }

    /// `None` if the member is stopped first.
    fn open_lookout(&self) -> Option<Arc<Lookout>> {
        while !self.is_stopping() {
            match Lookout::new(&self.settings, &self.group(), self.commits()).map(Arc::new) {
                Ok(lookout) => {
                    self.lookout.get_or_init(|| Arc::downgrade(&lookout));
                    return Some(lookout);
                }
                Err(error) => self.rest(Trouble::Source, error.to_string()),
            }
        }
        None
    }

    /// Whether to free the partitions now. A lone node keeps its place instead, since a broker
    /// makes the first member of an empty group wait.
    fn should_leave(&self, outcome: &Result<Ending, Failure>) -> bool {
        let has_heirs = self.router.catalog().nodes.len() > 1;
        match (self.order(), outcome) {
            (Order::Stop, _) => true,
            (Order::Close, _) => has_heirs,
            _ if self.is_paused() => true,
            (_, Err(Failure::Storage(_) | Failure::DiskFull(_))) => has_heirs,
            // With other partitions it is another member, which would wait for this one to time out.
            (_, Ok(Ending::NewPartitions)) => true,
            (_, Err(Failure::Other(_))) => self.settings.is_pattern(),
            _ => false,
        }
    }

    fn is_cut_off(&self) -> bool {
        let catalog = self.router.catalog();
        catalog.shards.iter().all(|shard| self.router.primary(GroupId::Shard(shard.id)).is_err())
    }

    fn rest(&self, trouble: Trouble, why: String) {
        self.health.report(trouble, why);
        let failed = Instant::now();
        while failed.elapsed() < RETRY_AFTER && !self.is_stopping() {
            std::thread::sleep(TICK);
        }
    }
}
