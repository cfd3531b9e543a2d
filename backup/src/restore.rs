//! Reads a backup back: to check it, as a new cluster, or one collection into a running one.

use std::collections::HashSet;
use std::path::Path;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use sonde_cluster::backup::{NewCluster, Part, PlainCollection, RestoreStep, read_catalog};
use sonde_cluster::{Catalog, Collection, Error, Loss, Result};
use sonde_model::Namespace;

use crate::manifest::{Listed, Manifest};
use crate::store::Store;

const DOWNLOADS_AT_ONCE: usize = 4;
const PAGE_BYTES: usize = 1 << 20;

/// Checks each file that is not among the `sound` ones, and adds it to those. `report` is told its size.
pub async fn verify(
    store: &Store,
    backup: &Manifest,
    sound: &mut HashSet<String>,
    report: impl Fn(u64),
) -> Result<()> {
    let unchecked = Vec::from_iter(backup.files.iter().filter(|file| !sound.contains(&file.path)));
    let mut checks = Vec::new();
    for file in unchecked {
        checks.push(async move { file.check(store).await.map(|_| file) });
    }
    let mut checked = stream::iter(checks).buffered(DOWNLOADS_AT_ONCE);
    while let Some(file) = checked.try_next().await? {
        report(file.bytes);
        sound.insert(file.path.clone());
    }
    Ok(())
}

/// The wanted pieces, with each shard's together and its state first. `report` is told each file's size.
fn pieces<'a>(
    store: &'a Store,
    backup: &'a Manifest,
    is_wanted: impl Fn(&Part) -> bool,
    report: &'a impl Fn(u64),
) -> Result<impl Stream<Item = Result<(Part, Bytes)>> + Unpin + 'a> {
    let described = backup.files.iter().map(|file| Ok((file.part()?, file)));
    let mut files: Vec<(Part, &Listed)> = described.collect::<Result<_>>()?;
    files.retain(|(part, _)| is_wanted(part));
    files.sort_by_key(|(part, _)| (part.shard(), matches!(part, Part::Readings(..))));
    let read = move |(part, file): (Part, &'a Listed)| async move {
        file.read(store).await.map(|data| (part, data)).inspect(|_| report(file.bytes))
    };
    Ok(stream::iter(files).map(read).buffered(DOWNLOADS_AT_ONCE))
}

async fn catalog(store: &Store, backup: &Manifest) -> Result<Catalog> {
    let piece = pieces(store, backup, |part| *part == Part::Catalog, &|_| ())?.try_next().await?;
    read_catalog(
        &piece.ok_or_else(|| Error::Invalid("the backup has no catalog; use another".into()))?.1,
    )
}

/// Fills the new folder `data`, or else leaves nothing there. With `keeps_all`, nothing more expires in
/// the new cluster. `detach` is given its catalog, to part its sources and jobs from the original.
pub async fn restore_cluster(
    store: &Store,
    backup: &Manifest,
    data: &Path,
    keeps_all: bool,
    detach: impl Fn(&mut Catalog) -> Result<()>,
    report: impl Fn(u64),
) -> Result<Catalog> {
    let taken_at = bson::DateTime::parse_rfc3339_str(&backup.taken_at).ok();
    let mut cluster = NewCluster::create(data, catalog(store, backup).await?, taken_at, keeps_all)?;
    detach(&mut cluster.catalog)?;
    // It would write to the original's store, as well as the original.
    cluster.catalog.remove_records::<crate::Schedule>();
    let mut pieces = pieces(store, backup, |part| *part != Part::Catalog, &report)?;
    while let Some((part, data)) = pieces.try_next().await? {
        cluster.add(&part, &data)?;
    }
    cluster.finish().await
}

/// The newest backup that has all of a collection.
pub async fn newest_with(store: &Store, name: &Namespace) -> Result<Option<Manifest>> {
    for id in Manifest::ids(store).await?.iter().rev() {
        let Some(backup) = Manifest::read(store, id).await? else { continue };
        let catalog = catalog(store, &backup).await?;
        if catalog.collection(name).is_some() && catalog.record::<Loss>(name.as_str()).is_none() {
            return Ok(Some(backup));
        }
    }
    Ok(None)
}

/// Gives `send` each step for the cluster to apply. Returns the collection as the backup has it.
pub async fn restore_collection(
    store: &Store,
    backup: &Manifest,
    name: &Namespace,
    mut send: impl AsyncFnMut(RestoreStep) -> Result<()>,
    report: impl Fn(u64),
) -> Result<Collection> {
    if backup.format == 2 {
        return Err(Error::Invalid(format!(
            "a backup of format 2 restores only whole; restore it with --data, back that cluster up, \
             and take {name} from the new backup"
        )));
    }
    let catalog = catalog(store, backup).await?;
    let missing = || {
        Error::NotFound(format!(
            "the backup {} has no {name}; choose another with --backup",
            backup.id
        ))
    };
    let collection = catalog.collection(name).ok_or_else(missing)?;
    if let Some(loss) = catalog.record::<Loss>(name.as_str()) {
        let why = format!(
            "{} was incomplete in the backup {}; choose an earlier one with --backup",
            loss.collection, backup.id
        );
        return Err(Error::Conflict(why));
    }
    send(RestoreStep::Begin(collection.spec.clone())).await?;
    if collection.spec.is_some() {
        let is_own = |part: &Part| matches!(part, Part::Readings(_, extent) if extent.collection == collection.id);
        let mut pieces = pieces(store, backup, is_own, &report)?;
        while let Some((part, data)) = pieces.try_next().await? {
            let is_expired = matches!(part, Part::Readings(_, extent) if extent.is_expired);
            send(if is_expired {
                RestoreStep::Summaries(data)
            } else {
                RestoreStep::Readings(data)
            })
            .await?;
        }
    } else {
        let shard = collection.map()?.chunks()[0].shard;
        let (plain, mut page) = (PlainCollection::new(shard)?, Vec::new());
        let mut pieces = pieces(store, backup, |part| *part == Part::State(shard), &report)?;
        while let Some((_, data)) = pieces.try_next().await? {
            plain.add(&data)?;
        }
        let take = async |document: Vec<u8>| {
            if page.len() + document.len() > PAGE_BYTES && !page.is_empty() {
                send(RestoreStep::Documents(std::mem::take(&mut page).into())).await?;
            }
            page.extend(document);
            Ok(())
        };
        plain.read(collection.id, take).await?;
        send(RestoreStep::Documents(page.into())).await?;
    }
    send(RestoreStep::Finish(collection.retention().expiry)).await?;
    Ok(Collection::clone(collection))
}
