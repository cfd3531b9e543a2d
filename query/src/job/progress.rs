//! What a job keeps in the catalog, so that it resumes where it stopped.

use bson::DateTime;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Revision};
use sonde_model::ShardId;

use crate::schedule::{LogIndexes, index_of};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    /// Every change up to these is in the output, but for the windows in `failed`.
    pub seen: LogIndexes,
    pub unfinished: Option<PartialPass>,
    /// The collections that the pipeline looks up, in order of name, as they were before any of
    /// the windows in `seen` and `unfinished` ran.
    pub looked_up: Vec<Revision>,
    /// The starts of windows to try again.
    pub failed: Vec<i64>,
    /// Windows that start before this have been deleted.
    pub kept_from: Option<i64>,
    /// The end of the latest window that was behind, and whose raw readings had expired.
    pub frozen_before: Option<i64>,
    /// With `$resample`, rows change as time passes, so each window from this on runs once it has ended.
    pub closed_until: Option<i64>,
    /// When the last pass that left nothing behind began.
    pub current_at: Option<DateTime>,
    pub windows_run: u64,
    /// The cluster in which the last pass ended. A restored one has another id.
    pub cluster_id: Option<String>,
    pub last_error: Option<String>,
}

/// A pass that is under way, newest window first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct PartialPass {
    /// What `seen` becomes when it ends.
    pub goal: LogIndexes,
    /// It has run the windows from this start on.
    pub reached: i64,
}

impl Progress {
    /// Makes every window pending. The shards stay listed, so that the removal of one is noticed.
    pub fn start_over(&mut self) {
        self.seen.iter_mut().for_each(|(_, index)| *index = 0);
        self.unfinished = None;
    }

    /// Whether it has yet to run a window.
    pub fn is_fresh(&self) -> bool {
        self.seen.is_empty() && self.unfinished.is_none() && self.windows_run == 0
    }

    /// Whether it came from a backup, and has not caught up since. A backup copies shards moments
    /// apart, so any row may count readings that the copy of their shard lacks.
    pub fn is_restored(&self, catalog: &Catalog) -> bool {
        self.cluster_id.as_ref().is_some_and(|id| *id != catalog.cluster_id)
    }

    /// Whether the unfinished pass has dealt with a shard's change to the window at `start`.
    pub fn has_run(&self, shard: ShardId, index: u64, start: i64) -> bool {
        let covers =
            |pass: &PartialPass| start >= pass.reached && index <= index_of(&pass.goal, shard);
        self.unfinished.as_ref().is_some_and(covers)
    }
}
