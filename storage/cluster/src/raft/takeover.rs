//! Applies all of a stopped member's log without its group, for a group whose majority is gone.
//!
//! The end of the log may never have been committed. But it may have been, and acknowledged, so it
//! is applied too.

use std::sync::Arc;

use futures::stream;
use openraft::storage::{RaftLogReader, RaftSnapshotBuilder, RaftStateMachine};

use super::machine::Applier;
use super::progress::Progress;
use super::replica_folder::ReplicaFolder;
use super::{Log, ReplicaConfig, StateMachine, entries};
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId};

const FLUSH_BYTES: u64 = 32 << 20;

/// Returns the flushed machine, and whether the member ever became a voter. One that did not was still
/// being filled. `None` if it has nothing, or has lost its log or its files.
pub(crate) async fn replay_alone(
    (group, member): (GroupId, MemberId),
    config: ReplicaConfig,
    log: &Log,
) -> Result<Option<(Arc<dyn StateMachine>, bool)>> {
    let (mut log, progress) = (log.of(group), Arc::<Progress>::default());
    if log.member()? != Some(member) {
        return Ok(None);
    }
    let folder = Arc::new(ReplicaFolder::open(config, member)?);
    let mut applier = Applier::new(folder.clone(), progress.clone())?;
    if progress.applied() < entries(log.purged()?) {
        return Ok(None);
    } else if let Some(last) = progress.flushed().and_then(|flushed| flushed.last) {
        log.align_with(last).await?;
    }
    let replay = async {
        loop {
            let page = log.limited_get_log_entries(progress.applied(), u64::MAX).await?;
            let is_end = page.is_empty();
            applier.apply(stream::iter(page.into_iter().map(|entry| Ok((entry, None))))).await?;
            if is_end || progress.unflushed_bytes() >= FLUSH_BYTES {
                applier.get_snapshot_builder().await.build_snapshot().await?;
            }
            if is_end {
                return applier.applied_state().await;
            }
        }
    };
    let (last, membership) = replay.await.map_err(Error::storage)?;
    let is_voter = membership.voter_ids().any(|id| id == member.0);
    Ok(last.map(|_| (folder.machine(), is_voter)))
}
