//! The catalog of a backup, and of the cluster that is restored from it.

use std::sync::Arc;

use super::records::{self, PROGRESS};
use super::{Catalog, Collection, Placement};
use crate::error::Result;
use crate::ids::MemberId;

/// Whether every chunk has stayed on its shard from one catalog until the other.
pub(crate) fn has_no_migration_between(earlier: &Catalog, later: &Catalog) -> bool {
    let last = |it: &Catalog| it.balancing.history.last().map(|ended| ended.migration.id);
    [later, earlier].iter().all(|it| it.balancing.migrations.is_empty())
        && last(later) == last(earlier)
        && later.shards.iter().map(|it| it.id).eq(earlier.shards.iter().map(|it| it.id))
}

/// `later`, with each record only as far on as it was in `earlier`.
pub(crate) fn with_progress_of(earlier: &Catalog, mut later: Catalog) -> Catalog {
    for record in later.records.iter_mut().filter(|record| record.value.contains_key(PROGRESS)) {
        let before = records::position(earlier, &record.kind, &record.name).ok();
        let before =
            before.map(|at| &earlier.records[at]).filter(|it| it.created == record.created);
        let progress = before.and_then(|before| before.value.get_document(PROGRESS).ok()).cloned();
        Arc::make_mut(record).value_mut().insert(PROGRESS, progress.unwrap_or_default());
    }
    later
}

/// What has expired stays so.
pub(crate) fn stop_expiry(catalog: &mut Catalog) {
    for collection in Vec::from(catalog.collections.clone()) {
        let mut collection = Collection::clone(&collection);
        if let Some(spec) = &mut collection.spec {
            (spec.retention.raw, spec.retention.summaries) = (None, None);
        }
        catalog.collections.put(Arc::new(collection));
    }
}

/// A new cluster's catalog with the same contents, all on its first node. That node gives its
/// address when it starts.
pub(crate) fn restored(mut backup: Catalog) -> Result<(Catalog, MemberId)> {
    let Catalog { cluster_id, nodes, nodes_joined, version, placements, .. } =
        Catalog::first("127.0.0.1:0".into(), None, 1, backup.replicas)?;
    let founder = placements[0].founder;
    let placements = backup.placements.iter().map(|at| Placement::new(at.group, founder)).collect();
    // The new catalog's log starts again from 0.
    for record in backup.records.iter_mut().map(Arc::make_mut) {
        (record.created, record.version) = (version, version);
    }
    backup.last_removal = version;
    backup.former_ids.clear();
    Ok((Catalog { cluster_id, nodes, nodes_joined, version, placements, ..backup }, founder))
}
