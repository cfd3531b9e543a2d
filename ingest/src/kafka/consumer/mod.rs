//! This node's consumer of one source, on a thread of its own. A reading passes three files:
//!
//! ```text
//! session.rs     Session::fetch     takes records from librdkafka, a few hundred at a time
//! batcher.rs     Batcher::add       decodes each into the next write's columns
//! writer.rs    Write::store       hands that write to the router, and waits for its shards
//! ```
//!
//! The next batch is decoded while the last is written, and `writer.rs` commits offsets behind
//! the writes. `resume.rs` and `epochs.rs` set up the partitions that a rebalance assigns.
//!
//! Whatever goes wrong, the remedy is the same: end the session, forget the batch, and read on from
//! the committed offsets. If offsets 100 to 199 were stored but not committed, they are stored
//! again. That is safe, since a reading that is stored twice counts once.

mod batcher;
pub mod catalog;
mod epochs;
mod health;
mod letter_quota;
mod member;
mod partition;
mod resume;
mod schemas;
mod session;
mod stall;
mod task;
mod writer;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use sonde_cluster::clock::Instant;
use sonde_cluster::{GroupId, NodeId, Router};
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::catalog::CatalogEntry;
use self::epochs::Epochs;
pub use self::health::Component;
use self::health::Health;
pub use self::member::{Command, Member, Phase};
use self::session::Session;
pub use self::stall::{Skip, Stall};
use self::writer::Interrupt;
use super::client::{BROKER_TIMEOUT, POLL_INTERVAL};
use super::record::Source;
use super::settings::{self, SourceSettings};
use super::watcher::TopicWatcher;

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// Starts a consumer's thread. Call it inside the tokio runtime.
pub fn start(router: Router, node: NodeId, source: Source) -> Arc<Member> {
    let (phase_sender, phase) = watch::channel(Phase::Idle);
    let settings = SourceSettings::from_document(&source.settings);
    let cluster = router.catalog().cluster_id.clone();
    let member = Arc::new(Member {
        entry: CatalogEntry::new(router.clone(), source.id, settings.start_progress()),
        group: settings.group(&cluster, source.id),
        label: settings::label(&cluster, source.id),
        health: Health::new(&source.name),
        settings,
        router,
        node,
        source,
        watcher: OnceLock::new(),
        command: Mutex::new(Command::Run),
        skips: Mutex::default(),
        phase,
    });
    let shared = member.clone();
    let runtime = Handle::current();
    let spawned = std::thread::Builder::new().name("kafka-source".into()).spawn(move || {
        let _entered = runtime.enter();
        while !shared.is_stopping() {
            match TopicWatcher::new(&shared.settings, &shared.group) {
                Ok(watcher) => run_sessions(&shared, &Arc::new(watcher), &phase_sender),
                Err(error) => back_off(&shared, Component::Consumer, error.to_string()),
            }
        }
    });
    if let Err(error) = spawned {
        member.health.report(Component::Consumer, format!("cannot start a thread: {error}"));
    }
    member
}

/// Runs one session after another, until the member is stopped.
fn run_sessions(member: &Arc<Member>, watcher: &Arc<TopicWatcher>, phase: &watch::Sender<Phase>) {
    member.watcher.get_or_init(|| Arc::downgrade(watcher));
    let Member { router, health, entry, .. } = &**member;
    let wait_while = |is_blocked: &dyn Fn() -> bool| {
        while is_blocked() && !member.is_stopping() {
            watcher.drain_events();
            std::thread::sleep(POLL_INTERVAL);
        }
    };
    let mut epochs = Epochs::default();
    while !member.is_stopping() {
        if entry.is_paused() {
            health.paused();
            wait_while(&|| entry.is_paused());
            continue;
        }
        watcher.drain_events();
        let partitions = match watcher.client.partitions(BROKER_TIMEOUT) {
            Ok(partitions) => partitions,
            Err(error) => {
                back_off(member, Component::Topic, watcher.client.explain(error));
                continue;
            }
        };
        fail::fail_point!("source-before-join");
        epochs.begin_session(member);
        phase.send_replace(Phase::Writing);
        let outcome = Session::join(member, watcher, partitions).and_then(|session| {
            let outcome = session.run(&mut epochs);
            phase.send_replace(Phase::Leaving);
            if should_leave(member, outcome.as_ref().err()) {
                session.leave();
            }
            outcome
        });
        health.revoked();
        phase.send_replace(Phase::Idle);
        match outcome {
            _ if !member.should_consume() => {}
            Ok(()) | Err(Interrupt::Rejoin | Interrupt::Resubscribe) => {}
            Err(Interrupt::Fenced(epoch)) => {
                let source = &member.source.name;
                tracing::info!(source, "a write was fenced: its partition has a newer owner");
                epochs.fenced_by = Some(epoch);
            }
            Err(Interrupt::Other(why)) => back_off(member, Component::Consumer, why),
            Err(Interrupt::DiskFull(why)) => {
                back_off(member, Component::Consumer, why);
                // Trying sooner would store the other shards' parts again and again.
                let full = router.host().full_nodes();
                wait_while(&|| {
                    !full.is_empty() && router.host().full_nodes() == full && !entry.is_paused()
                });
                health.clear(&[Component::Consumer]);
            }
            Err(Interrupt::Storage(why)) => {
                back_off(member, Component::Consumer, why);
                // A node that is cut off would take partitions only to hold them up.
                wait_while(&|| is_cut_off(router) && !entry.is_paused());
            }
        }
    }
}

/// Whether to leave the group, which frees the partitions at once. A lone node keeps its place
/// instead, since a broker makes the first member of an empty group wait.
fn should_leave(member: &Member, interrupt: Option<&Interrupt>) -> bool {
    let has_peers = member.router.catalog().nodes.len() > 1;
    let command = *member.command.lock();
    match (command, interrupt) {
        (Command::Stop, _) => true,
        (Command::Shutdown, _) => has_peers,
        _ if member.entry.is_paused() => true,
        (_, Some(Interrupt::Storage(_) | Interrupt::DiskFull(_))) => has_peers,
        // Other partitions give it another instance id, which would wait for this one to time out.
        (_, Some(Interrupt::Resubscribe)) => true,
        (_, Some(Interrupt::Other(_))) => member.settings.is_pattern(),
        _ => false,
    }
}

fn is_cut_off(router: &Router) -> bool {
    router.catalog().shards.iter().all(|shard| router.primary(GroupId::Shard(shard.id)).is_err())
}

/// Reports a failure, and waits before the next try.
fn back_off(member: &Member, failed: Component, why: String) {
    member.health.report(failed, why);
    let began = Instant::now();
    while began.elapsed() < RETRY_DELAY && !member.is_stopping() {
        std::thread::sleep(POLL_INTERVAL);
    }
}
