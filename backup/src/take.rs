//! Adds a backup to a store, with only the pieces that the last one lacks.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt};
use sonde_cluster::backup::{Backup, Part, Piece};
use sonde_cluster::{Error, Result, clock};

use crate::manifest::{self, Listed, Manifest};
use crate::store::{DATA, PENDING, Store};

const UPLOADS_AT_ONCE: usize = 4;

/// `begin` asks the cluster for a backup, given the parts of the last one. With `is_full` it builds on
/// none. `report` is told the size of each file that is added. If `stop` resolves, the backup is given up.
pub async fn take<F: Future<Output = Result<Backup>>>(
    store: &Store,
    is_full: bool,
    begin: impl FnOnce(Vec<Part>) -> F,
    report: impl Fn(u64),
    stop: impl Future<Output = ()>,
) -> Result<Manifest> {
    let ids = Manifest::ids(store).await?;
    let id = new_id(ids.last());
    let pending = format!("{PENDING}/{id}.json");
    let base = match ids.last().filter(|_| !is_full) {
        Some(last) => match Manifest::read(store, last).await {
            // A damaged manifest only makes this backup a full one.
            Err(Error::Invalid(_)) => None,
            read => read?,
        },
        None => None,
    };
    let base = claim(store, &pending, base).await?;
    let write = async {
        let backup = begin(base.iter().map(Listed::part).collect::<Result<_>>()?).await?;
        write_files(store, &id, &base, backup, report).await
    };
    let written = tokio::select! {
        written = write => written,
        () = stop => Err(Error::Unavailable("the backup was interrupted, and has been deleted".into())),
    };
    match &written {
        Ok(manifest) => {
            fail::fail_point!("backup-before-manifest");
            manifest.write(store).await?;
        }
        // What this leaves, a prune deletes.
        Err(_) => drop(discard(store, &id).await),
    }
    let released = store.delete(&pending).await;
    written.and_then(|manifest| released.map(|()| manifest))
}

/// The time, and a random end. It follows the `last` id even if that one's clock was ahead.
fn new_id(last: Option<&String>) -> String {
    let time = clock::now().try_to_rfc3339_string().unwrap_or_default();
    let digits =
        String::from_iter(time.chars().filter(char::is_ascii_digit).chain(['0'; 3]).take(17));
    let number = |id: &str| id.split('-').next()?.parse::<u64>().ok();
    let after_last = last.and_then(|last| number(last)?.checked_add(1));
    format!("{:017}-{:04x}", number(&digits).max(after_last).unwrap_or(0), clock::random::<u16>())
}

/// Keeps the files of `base` from being pruned, and returns those that may be listed again.
async fn claim(store: &Store, pending: &str, base: Option<Manifest>) -> Result<Vec<Listed>> {
    let paths = Vec::from_iter(base.iter().flat_map(|it| &it.files).map(|file| file.path.as_str()));
    store.put(pending, serde_json::json!(paths).to_string().into()).await?;
    match base {
        Some(base) if store.get(&manifest::path_of(&base.id)).await?.is_some() => {
            present(store, base.files).await
        }
        _ => Ok(Vec::new()),
    }
}

/// The files that the store has, at their listed sizes.
async fn present(store: &Store, mut files: Vec<Listed>) -> Result<Vec<Listed>> {
    let stored = store.list(DATA).await?;
    let stored: HashSet<_> = stored.iter().map(|it| (it.location.as_ref(), it.size)).collect();
    files.retain(|file| stored.contains(&(file.path.as_str(), file.bytes)));
    Ok(files)
}

async fn write_files(
    store: &Store,
    id: &str,
    base: &[Listed],
    backup: Backup,
    report: impl Fn(u64),
) -> Result<Manifest> {
    let Backup { contents, pieces } = backup;
    let known: HashMap<_, _> =
        base.iter().map(|file| (file.sha256.as_str(), file.path.as_str())).collect();
    let (known, report) = (&known, &report);
    let garbled = || Error::Unavailable("the backup did not arrive intact; take it again".into());
    let uploads = pieces.enumerate().map(|(number, piece)| async move {
        let (part, data) = match piece? {
            Piece::Unchanged(at) => return base.get(at).cloned().ok_or_else(garbled),
            Piece::New(part, data, crc32) if crc32fast::hash(&data) == crc32 => (part, data),
            Piece::New(..) => return Err(garbled()),
        };
        let path = format!("{DATA}/{id}/{number}");
        let packed = tokio::task::spawn_blocking(move || Listed::pack(path, &part, &data)).await;
        let (mut file, packed) = packed.map_err(|why| Error::Storage(why.to_string()))??;
        match known.get(file.sha256.as_str()) {
            Some(&same) => file.path = same.into(),
            None => store.put(&file.path, packed).await.map(|()| report(file.bytes))?,
        }
        Ok(file)
    });
    let files: Vec<_> = uploads.buffered(UPLOADS_AT_ONCE).try_collect().await?;
    if present(store, files.clone()).await?.len() < files.len() {
        return Err(Error::Conflict(format!(
            "files of the backup have gone from {store}; take it again"
        )));
    }
    let taken_at = contents.taken_at.try_to_rfc3339_string().map_err(|_| garbled())?;
    Ok(Manifest {
        id: id.into(),
        format: contents.format,
        cluster_id: contents.cluster_id,
        taken_at,
        files,
    })
}

async fn discard(store: &Store, id: &str) -> Result<()> {
    for file in store.list(&format!("{DATA}/{id}")).await? {
        store.delete(file.location.as_ref()).await?;
    }
    store.tidy(id);
    Ok(())
}
