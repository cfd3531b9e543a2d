//! Begins a new group from a copy of another's replica.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::RaftLogStorage;
use sonde_engine::{Replica, Resources};

use super::encoding::{Applied, LogId, Membership, StoredMembership, Vote};
use super::{Log, StateMachine, replica_folder};
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, MemberId};

/// Where in a member's folder its first replica lies.
pub(crate) fn first_replica(folder: &Path, member: MemberId) -> PathBuf {
    replica_folder::replica_in(folder, member, 0)
}

/// Flushes a stopped member's machine after it was changed outside its log.
pub(crate) fn flush_changed(machine: &dyn StateMachine) -> Result<()> {
    let (replica, saved) = (machine.replica(), machine.save()?);
    let flushed = replica.flushed_state()?.ok_or_else(|| Error::storage("a replica is empty"))?;
    Ok(replica.flush(replica.freeze(), &Applied::decode(&flushed)?.0.encode(&saved)?)?)
}

/// Puts a machine in the state of its replica's last flush.
pub(crate) fn load(machine: &dyn StateMachine) -> Result<()> {
    super::machine::restore(machine).map(drop)
}

/// Makes `founder` the only member of the replica at `path`, with a log that begins where the
/// replica ends. Log indexes continue from there, since shards and jobs have stored some.
pub(crate) async fn bootstrap(
    (group, founder): (GroupId, MemberId),
    path: PathBuf,
    resources: &Resources,
    log: &Log,
) -> Result<()> {
    let leader_id = LeaderId { term: 1, node_id: founder.0 };
    let resources = resources.clone();
    let last = blocking(move || {
        let replica = Replica::open(&path, &resources)?;
        let empty = || Error::storage(format!("the copy of {group} is empty"));
        let flushed = replica.flushed_state()?.ok_or_else(empty)?;
        let (applied, state) = Applied::decode(&flushed)?;
        let last = LogId::new(leader_id, applied.last.ok_or_else(empty)?.index);
        let alone = Membership::new_with_defaults(vec![BTreeSet::from([founder.0])], Vec::new());
        let membership = StoredMembership::new(Some(last), alone);
        let applied = Applied { last: Some(last), membership, ..Applied::default() };
        replica.flush(replica.freeze(), &applied.encode(state)?)?;
        path.ancestors().take(2).try_for_each(replica_folder::sync).map_err(Error::storage)?;
        Ok(last)
    });
    let last = last.await?;
    let mut log = log.of(group);
    log.reset(Some(founder)).await?;
    log.purge(last).await.map_err(Error::storage)?;
    log.save_vote(&Vote { leader_id, committed: false }).await.map_err(Error::storage)
}
