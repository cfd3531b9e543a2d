//! Backups and restores. They are for a cluster's admins, since a backup has the catalog's secrets.

use std::num::NonZeroU32;

use sonde_backup::{Manifest, Schedule, Store};
use sonde_cluster::backup::{self, Backup, Part, RestoreStep, Stored};

use super::Context;
use crate::error::{Kind, Result};
use crate::v1::{
    BackupRequest, RestoreCollectionRequest, RestoreCollectionResponse, ScheduleBackupsRequest,
};

/// Each takes a read of its manifest.
const MAX_LISTED: usize = 30;

pub async fn take(cx: &Context, request: BackupRequest) -> Result<Backup> {
    let previous = request.previous.iter().map(|part| Part::decode(part)).collect::<Result<_, _>>();
    let previous =
        previous.map_err(|_| Kind::Invalid.error("`previous` is not of a backup; leave it out"))?;
    Ok(backup::take(&cx.router, previous).await?)
}

pub async fn schedule(cx: &Context, request: ScheduleBackupsRequest) -> Result<()> {
    let ScheduleBackupsRequest { store, every_millis, keep } = request;
    let every_millis = every_millis.min(1 << 50) as i64;
    if store.is_empty() {
        return Ok(Schedule::remove(&cx.router).await?);
    }
    Ok(Schedule::set(&cx.router, store, every_millis, NonZeroU32::new(keep)).await?)
}

/// The newest backups in the schedule's store, newest first. With no schedule, there are none.
pub async fn scheduled(cx: &Context) -> Result<Vec<Manifest>> {
    let catalog = cx.catalog().await;
    let Some(schedule) = Schedule::of(&catalog) else { return Ok(Vec::new()) };
    let store = Store::open(&schedule.store)?;
    let mut backups = Vec::new();
    for id in Manifest::ids(&store).await?.iter().rev().take(MAX_LISTED) {
        backups.extend(Manifest::read(&store, id).await?);
    }
    Ok(backups)
}

pub async fn restore_collection(
    cx: &Context,
    request: RestoreCollectionRequest,
) -> Result<RestoreCollectionResponse> {
    let (name, step) = (request.collection.parse()?, RestoreStep::decode(&request.step)?);
    let Stored { stored, expired } = Box::pin(step.apply(&cx.router, &name)).await?;
    Ok(RestoreCollectionResponse { stored, expired })
}
