//! A member's folder, and the machine that runs on the replica in it.
//!
//! The replica lies in `STAMP-COPY_NUMBER`. A received snapshot becomes the next copy by one
//! rename, while running queries finish on the last.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use sonde_engine::{Replica, Resources};

use super::StateMachine;
use crate::disk_space::DiskSpace;
use crate::error::{Error, Result};
use crate::ids::MemberId;

pub(crate) type MakeMachine = Box<dyn Fn(Replica) -> Arc<dyn StateMachine> + Send + Sync>;

pub(crate) struct ReplicaConfig {
    pub path: PathBuf,
    pub resources: Resources,
    pub room: Arc<DiskSpace>,
    pub make: MakeMachine,
}

pub(super) struct ReplicaFolder {
    pub config: ReplicaConfig,
    member: MemberId,
    current: RwLock<(u32, Arc<dyn StateMachine>)>,
}

impl ReplicaConfig {
    fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.path).into_iter().flatten().flatten().map(|each| each.path()).collect()
    }

    pub(super) fn replica(&self, member: MemberId, copy_number: u32) -> PathBuf {
        replica_in(&self.path, member, copy_number)
    }

    pub(super) fn last_copy_number(&self, member: MemberId) -> Option<u32> {
        let prefix = format!("{}-", member.stamp());
        let copy_number =
            |path: PathBuf| path.file_name()?.to_str()?.strip_prefix(&prefix)?.parse().ok();
        self.entries().into_iter().filter_map(copy_number).max()
    }

    /// Where a member's replica lies, if it has one.
    pub fn current(&self, member: MemberId) -> Option<PathBuf> {
        Some(self.replica(member, self.last_copy_number(member)?))
    }

    fn open(&self, path: &Path) -> Result<Arc<dyn StateMachine>> {
        let replica = Replica::open(path, &self.resources)?;
        path.ancestors().skip(1).take(2).try_for_each(sync).map_err(Error::storage)?;
        Ok((self.make)(replica))
    }
}

pub(super) fn replica_in(folder: &Path, member: MemberId, copy_number: u32) -> PathBuf {
    folder.join(format!("{}-{copy_number}", member.stamp()))
}

pub(super) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

impl ReplicaFolder {
    /// Also deletes whatever else a crash, or an earlier member, left in the folder.
    pub fn open(config: ReplicaConfig, member: MemberId) -> Result<Self> {
        let copy_number = config.last_copy_number(member).unwrap_or(0);
        let path = config.replica(member, copy_number);
        fs::create_dir_all(&config.path).map_err(Error::storage)?;
        let machine = config.open(&path)?;
        for left in config.entries().into_iter().filter(|left| *left != path && left.is_dir()) {
            fs::remove_dir_all(left).map_err(Error::storage)?;
        }
        Ok(Self { config, member, current: RwLock::new((copy_number, machine)) })
    }

    pub fn machine(&self) -> Arc<dyn StateMachine> {
        self.current.read().1.clone()
    }

    /// Durably puts the replica at `received` in place of this one, once `restore` has run on it.
    pub fn replace<T>(
        &self,
        received: &Path,
        restore: impl FnOnce(&dyn StateMachine) -> Result<T>,
    ) -> Result<T> {
        let copy_number = self.current.read().0 + 1;
        let path = self.config.replica(self.member, copy_number);
        fs::rename(received, &path).map_err(Error::storage)?;
        let machine = self.config.open(&path)?;
        let restored = restore(&*machine)?;
        let (_, old) = std::mem::replace(&mut *self.current.write(), (copy_number, machine));
        old.replica().discard();
        Ok(restored)
    }
}
