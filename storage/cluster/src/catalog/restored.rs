//! The catalog of a backup, and of the cluster that is restored from it.

use std::sync::Arc;

use super::{Catalog, Placement};
use crate::error::Result;
use crate::ids::MemberId;

impl Catalog {
    /// Whether every chunk has stayed on its shard from `earlier` until this one.
    pub(crate) fn is_at_rest_since(&self, earlier: &Self) -> bool {
        let last_move = |it: &Self| it.balancing.history.last().map(|ended| ended.migration.id);
        [self, earlier].iter().all(|it| it.balancing.migrations.is_empty())
            && last_move(self) == last_move(earlier)
            && self.shards.iter().map(|it| it.id).eq(earlier.shards.iter().map(|it| it.id))
    }

    /// With its sources and jobs only as far on as they were in `earlier`.
    pub(crate) fn with_progress_of(mut self, earlier: &Self) -> Self {
        for source in &mut self.sources {
            let before = earlier.sources.iter().find(|it| it.id == source.id);
            source.progress = before.map(|it| it.progress.clone()).unwrap_or_default();
        }
        for job in &mut self.jobs {
            let before = earlier.jobs.iter().find(|it| it.id == job.id);
            job.progress = before.map(|it| it.progress.clone()).unwrap_or_default();
        }
        self
    }

    /// What has expired stays so.
    pub(crate) fn stop_expiry(&mut self) {
        for spec in self.collections.iter_mut().filter_map(|it| Arc::make_mut(it).spec.as_mut()) {
            (spec.retention.raw, spec.retention.summaries) = (None, None);
        }
    }

    /// A new cluster's with the same contents, all on its first node. That node gives its address
    /// when it starts.
    pub(crate) fn restored(mut self) -> Result<(Self, MemberId)> {
        let Self { cluster_id, nodes, nodes_joined, version, placements, .. } =
            Self::first("127.0.0.1:0".into(), None, 1, self.replicas)?;
        let founder = placements[0].founder;
        let placements =
            self.placements.iter().map(|at| Placement::new(at.group, founder)).collect();
        // A new consumer group counts its generations from 1, which the shards' fences would refuse.
        self.sources.iter_mut().for_each(|source| source.era = source.era.saturating_add(1));
        self.jobs.iter_mut().for_each(|job| job.runner = None);
        Ok((Self { cluster_id, nodes, nodes_joined, version, placements, ..self }, founder))
    }
}
