//! This node's consumer of one source, on a thread of its own. A reading passes three files:
//!
//! ```text
//! session.rs          Session::fetch    takes records from librdkafka, a few hundred at a time
//! source/batcher.rs   Batcher::add      decodes each into the next write's columns
//! source/write.rs     Write::store      hands that write to the router, and waits for its shards
//! ```
//!
//! The next batch is decoded while the last is written, and `writer.rs` commits offsets behind
//! the writes. `resume.rs` and `epochs.rs` set up the partitions that a rebalance assigns.
//!
//! Whatever goes wrong, the remedy is the same: end the session, forget the batch, and read on from
//! the committed offsets. If offsets 100 to 199 were stored but not committed, they are stored
//! again. That is safe, since a reading that is stored twice counts once.

mod epochs;
mod partition;
mod resume;
mod session;
mod writer;

use std::sync::{Arc, Weak};

use sonde_cluster::{GroupId, Router};
use tokio::sync::watch;

use self::epochs::Epochs;
use self::session::Session;
use super::client::{BROKER_TIMEOUT, POLL_INTERVAL};
use super::watcher::TopicWatcher;
use crate::source::health::Component;
use crate::source::member::{Command, Member, Phase};
use crate::source::write::Interrupt;

/// The body of a member's thread.
pub fn run(member: &Arc<Member>, phase: &watch::Sender<Phase>) {
    match TopicWatcher::new(&member.settings, &member.group) {
        Ok(watcher) => run_sessions(member, &Arc::new(watcher), phase),
        Err(error) => member.back_off(Component::Consumer, error.to_string()),
    }
}

/// Runs one session after another, until the member is stopped.
fn run_sessions(member: &Arc<Member>, watcher: &Arc<TopicWatcher>, phase: &watch::Sender<Phase>) {
    let probe: Weak<TopicWatcher> = Arc::downgrade(watcher);
    member.lag_probe.get_or_init(|| probe);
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
                member.back_off(Component::Topic, watcher.client.explain(error));
                continue;
            }
        };
        fail::fail_point!("source-before-join");
        epochs.begin_session(member);
        let revision = entry.revision();
        phase.send_replace(Phase::Writing(revision));
        let outcome = Session::join(member, watcher, partitions).and_then(|session| {
            let outcome = session.run(&mut epochs, revision);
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
            Err(Interrupt::Other(why)) => member.back_off(Component::Consumer, why),
            Err(Interrupt::DiskFull(why)) => {
                member.back_off(Component::Consumer, why);
                // Trying sooner would store the other shards' parts again and again.
                let full = router.host().full_nodes();
                wait_while(&|| {
                    !full.is_empty() && router.host().full_nodes() == full && !entry.is_paused()
                });
                health.clear(&[Component::Consumer]);
            }
            Err(Interrupt::Storage(why)) => {
                member.back_off(Component::Consumer, why);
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
