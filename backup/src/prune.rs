//! Deletes old backups, and the files that no other needs.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use sonde_cluster::{Result, clock};

use crate::manifest::{self, Manifest};
use crate::store::{DATA, PENDING, Store};

/// A backup that has written nothing for so long was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);
const DELETES_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Pruned {
    pub backups: u64,
    pub bytes: u64,
}

/// Keeps each cluster's newest backups. It deletes nothing while any manifest cannot be read, or a
/// cluster's newest backup in a folder is damaged. S3 checks its own objects.
pub async fn prune(store: &Store, keep: NonZeroU32) -> Result<Pruned> {
    let (mut pruned, mut counts) = (Pruned::default(), HashMap::<String, u32>::new());
    let (mut newest, mut old) = (Vec::new(), Vec::new());
    for id in Manifest::ids(store).await?.into_iter().rev() {
        let Some(manifest) = Manifest::read(store, &id).await? else { continue };
        let count = counts.entry(manifest.cluster_id.clone()).or_default();
        *count += 1;
        old.extend((*count > keep.get()).then_some(id));
        newest.extend((*count == 1).then_some(manifest));
    }
    for manifest in newest.iter().filter(|_| store.is_folder() && !old.is_empty()) {
        crate::verify(store, manifest, &mut HashSet::new(), |_| ()).await?;
    }
    for id in old.iter().rev() {
        store.delete(&manifest::path_of(id)).await?;
        pruned.backups += 1;
    }
    fail::fail_point!("prune-before-files");

    // In this order: a file is written after its backup's pending file, which outlasts its manifest's write.
    let mut files = store.list(DATA).await?;
    let (mut needed, mut running) = (HashSet::<String>::new(), Vec::new());
    for pending in store.list(PENDING).await? {
        let id = pending.location.filename().unwrap_or_default().trim_end_matches(".json");
        let own = files.iter().filter(|file| file.location.as_ref().contains(id));
        if !own.chain([&pending]).any(is_recent) {
            store.delete(pending.location.as_ref()).await?;
        } else if let Some(paths) = store.get(pending.location.as_ref()).await? {
            needed.extend(serde_json::from_slice::<Vec<String>>(&paths).unwrap_or_default());
            running.push(id.to_owned());
        }
    }
    for id in Manifest::ids(store).await? {
        let files = Manifest::read(store, &id).await?.into_iter().flat_map(|it| it.files);
        needed.extend(files.map(|file| file.path));
    }
    files.retain(|file| {
        let path = file.location.as_ref();
        let is_being_written = running.iter().any(|id| path.contains(id))
            || (path.ends_with(".new") && is_recent(file));
        !needed.contains(path) && !is_being_written
    });
    let deletes = Vec::from_iter(files.iter().map(|file| store.delete(file.location.as_ref())));
    stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE).try_collect::<()>().await?;
    let folders = HashSet::<_>::from_iter(
        files.iter().filter_map(|file| file.location.as_ref().split('/').nth(1)),
    );
    folders.into_iter().for_each(|id| store.tidy(id));
    Ok(Pruned { bytes: files.iter().map(|file| file.size).sum(), ..pruned })
}

fn is_recent(file: &ObjectMeta) -> bool {
    let age = clock::now().timestamp_millis() - file.last_modified.timestamp_millis();
    age < ABANDONED_AFTER.as_millis() as i64
}
