//! The files that say whether a node may start from its folder, and with what it has acknowledged.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use bson::oid::ObjectId;

use super::{
    CHECKPOINTS, Folder, INCARNATIONS, ORIGIN, OUTDATED, RECOVERING, SUPERSEDED, WITNESS, unusable,
};
use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::{clock, record};

impl Folder {
    /// Refuses a folder that has been marked as unfit to start from.
    pub fn check_startable(&self) -> Result<()> {
        match [RECOVERING, SUPERSEDED, OUTDATED].into_iter().find(|it| self.path.join(it).exists())
        {
            Some(mark) => Err(self.refusal(mark)),
            None => Ok(()),
        }
    }

    fn refusal(&self, mark: &str) -> Error {
        self.problem(match mark {
            RECOVERING => "is partly recovered; run `sonde recover` again",
            SUPERSEDED => {
                "belongs to a cluster that `sonde recover` has replaced; start with an empty --data \
                 and --join. To read what this folder holds, run `sonde recover` on it, which makes \
                 it a cluster of its own"
            }
            _ => {
                "is an older copy of this node's, and lacks what the node has since acknowledged; put \
                 the current one back, or start with an empty --data and --join"
            }
        })
    }

    /// Marks the folder as an older copy, so that no node starts from it, and returns the error to show.
    pub async fn mark_outdated(&self) -> Error {
        self.replace(OUTDATED, Vec::new()).await.err().unwrap_or_else(|| self.refusal(OUTDATED))
    }

    /// The same for a folder whose cluster has been replaced.
    pub async fn mark_superseded(&self) -> Error {
        self.replace(SUPERSEDED, Vec::new()).await.err().unwrap_or_else(|| self.refusal(SUPERSEDED))
    }

    /// Gives this start of the node an id, adds it durably to the folder's list, and returns the list.
    /// The catalog records the latest, by which a folder that is an older copy is found out.
    pub async fn begin_incarnation(&self) -> Result<Vec<ObjectId>> {
        // The backups and repairs that they were for ended when the node last stopped.
        fs::remove_dir_all(self.path.join(CHECKPOINTS)).ok();
        let mut incarnations = fs::read(self.path.join(INCARNATIONS)).unwrap_or_default();
        incarnations.extend(clock::object_id().bytes());
        self.replace(INCARNATIONS, incarnations.clone()).await?;
        Ok(incarnations.as_chunks().0.iter().copied().map(ObjectId::from_bytes).collect())
    }

    /// The file for a [`crate::rpc::Witness`].
    pub fn witness(&self) -> Result<File> {
        let open = || {
            let mut options = File::options();
            options.read(true).write(true).create(true).truncate(false).mode(0o600);
            let file = options.open(self.path.join(WITNESS))?;
            // `rsync` skips the lock, which never changes. It does put this file back, with an old
            // time of modification, where the node's own writes set both times alike.
            let times = file.metadata()?;
            if (times.mtime(), times.mtime_nsec()) != (times.ctime(), times.ctime_nsec()) {
                self.lock.set_modified(times.modified()?).and_then(|()| self.lock.sync_all())?;
            }
            Ok(file)
        };
        open().map_err(|error| unusable(&self.path, error))
    }

    /// When the lock last changed, which no copy of it can keep.
    fn fingerprint(&self) -> Vec<u8> {
        let changed = |lock: fs::Metadata| format!("{}.{:09}", lock.ctime(), lock.ctime_nsec());
        self.lock.metadata().map(changed).unwrap_or_default().into()
    }

    /// Whether it is a copy of the folder that the node last ran on. Only the other nodes can tell how
    /// old that is.
    pub fn is_copy(&self) -> bool {
        fs::read(self.path.join(ORIGIN)).is_ok_and(|origin| origin != self.fingerprint())
    }

    pub async fn mark_original(&self) -> Result<()> {
        match fs::read(self.path.join(ORIGIN)).is_ok_and(|origin| origin == self.fingerprint()) {
            true => Ok(()),
            false => self.replace(ORIGIN, self.fingerprint()).await,
        }
    }

    /// What a copy waits for, and how to do without that.
    pub fn explain_wait(&self, awaited: &str) -> String {
        format!(
            "it runs on a copy of its folder, so it takes no part until {awaited} can confirm that the \
             copy is current. Start them; or if you know that it is, delete {} and restart it",
            self.path.join(ORIGIN).display()
        )
    }

    /// Keeps any node from starting until [`Self::end_recovery`], and stores the plan once there is one.
    pub async fn note_recovery(&self, plan: Option<&Catalog>) -> Result<()> {
        self.replace(RECOVERING, plan.map(record::wrap).transpose()?.unwrap_or_default().into())
            .await
    }

    /// The plan of a recovery that was cut short.
    pub fn recovery_plan(&self) -> Option<Catalog> {
        record::unwrap(&fs::read(self.path.join(RECOVERING)).ok()?).ok()
    }

    pub fn end_recovery(&self) -> Result<()> {
        [OUTDATED, SUPERSEDED, ORIGIN]
            .into_iter()
            .for_each(|it| drop(fs::remove_file(self.path.join(it))));
        let removed = fs::remove_file(self.path.join(RECOVERING));
        removed
            .and_then(|()| File::open(&self.path)?.sync_all())
            .map_err(|error| unusable(&self.path, error))
    }
}
