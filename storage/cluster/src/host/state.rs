//! What a node knows of its own place among the others.

use crate::clock::Instant;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Error, Result};

/// A change in who answers counts only after this long, so that a busy moment moves no primary.
const SETTLING: Duration = Duration::from_secs(2);
/// How long one call from another cluster is remembered.
const SUSPICION: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct NodeState {
    stopping_since: OnceLock<Instant>,
    /// Whether it is in touch with the others, and since when.
    touch: Mutex<Option<(bool, Instant)>>,
    /// When another cluster last took this one-node cluster for a node of its own.
    claimed: Mutex<Option<Instant>>,
    /// Whether another node knows of a later run than this one's folder does.
    pub is_outdated: AtomicBool,
}

impl NodeState {
    pub fn begin_stopping(&self) {
        self.stopping_since.get_or_init(Instant::now);
    }

    pub fn stopping_for(&self) -> Option<Duration> {
        self.stopping_since.get().map(Instant::elapsed)
    }

    pub fn note_connectivity(&self, is_connected: bool) {
        let mut touch = self.touch.lock();
        if touch.is_none_or(|(was, _)| was != is_connected) {
            *touch = Some((is_connected, Instant::now()));
        }
    }

    fn has_been(&self, in_touch: bool) -> bool {
        self.touch.lock().is_some_and(|(is, since)| is == in_touch && since.elapsed() >= SETTLING)
    }

    /// Whether others may make it a primary.
    pub fn is_fit(&self) -> bool {
        self.stopping_for().is_none() && self.has_been(true)
    }

    /// Whether it should find another primary for each group that it leads.
    pub fn should_yield(&self) -> bool {
        self.stopping_for().is_some() || self.has_been(false)
    }

    pub fn note_claim(&self) {
        if self.claimed.lock().replace(Instant::now()).is_none()
            && let Err(error) = self.check_unclaimed()
        {
            tracing::error!("{error}");
        }
    }

    pub fn check_unclaimed(&self) -> Result<()> {
        match self.claimed.lock().is_some_and(|at| at.elapsed() < SUSPICION) {
            false => Ok(()),
            true => Err(Error::Conflict(
                "this node has founded a cluster of its own, but nodes of another expect one of \
                 theirs at its address, so it serves nothing. If its disk was replaced, restart \
                 it with --join and the address of one of them; if not, give it another --listen"
                    .into(),
            )),
        }
    }
}
