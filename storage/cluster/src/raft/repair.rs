//! Puts another copy in the place of a member's damaged replica.
//!
//! The member keeps its log and its vote, so to Raft this is only a restart, and the group never has
//! fewer voters. The copy may be of any index that the log has not been trimmed past.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use sonde_engine::{Replica, Resources};

use super::{ReplicaConfig, TempFolder, replica_folder, snapshot};
use crate::error::{Error, Result, blocking};
use crate::ids::MemberId;

/// The next bytes of one of a replica's files.
#[derive(Serialize, Deserialize)]
pub(crate) struct FilePiece {
    file: String,
    data: Bytes,
}

/// A replica that is whole, durable and checked.
pub(crate) struct Replacement {
    folder: TempFolder,
    /// How many log entries it has applied.
    pub entries: u64,
}

impl TempFolder {
    pub fn into_pieces(self) -> Result<impl Stream<Item = Result<FilePiece>>> {
        let paths = snapshot::files(self.path())?;
        Ok(stream::try_unfold((self, paths, None), |(folder, mut paths, open)| async move {
            let Some(path) = paths.last() else { return Ok(None) };
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let open = open.map_or_else(|| File::open(path), Ok).map_err(Error::storage)?;
            let (data, open) = blocking(move || snapshot::read_piece(open)).await?;
            paths.pop_if(|_| open.is_none());
            Ok(Some((FilePiece { file, data }, (folder, paths, open))))
        }))
    }
}

impl Replacement {
    /// Fills the new folder `path` with another member's replica.
    pub async fn receive(
        path: PathBuf,
        mut pieces: impl Stream<Item = Result<FilePiece>> + Unpin,
        resources: Resources,
    ) -> Result<Self> {
        fs::create_dir(&path).map_err(Error::storage)?;
        let folder = TempFolder(path);
        while let Some(FilePiece { file, data }) = pieces.try_next().await? {
            let path = folder.0.clone();
            blocking(move || snapshot::append(&path, &file, &data)).await?;
        }
        blocking(move || Self::check(folder, &resources)).await
    }

    /// Fills the new folder `path` with what can be read of a damaged replica. It blocks.
    pub fn salvage(damaged: &Path, path: PathBuf, resources: &Resources) -> Result<Self> {
        let folder = TempFolder(path);
        Replica::salvage(damaged, folder.path(), resources)?;
        Self::check(folder, resources)
    }

    fn check(folder: TempFolder, resources: &Resources) -> Result<Self> {
        Ok(Self { entries: snapshot::sync_and_verify(folder.path(), resources)?.entries(), folder })
    }

    /// Makes it a stopped member's replica, in one step. The member's next start deletes the old one,
    /// unless this has moved it `aside`.
    pub fn install(
        self,
        config: &ReplicaConfig,
        member: MemberId,
        aside: Option<&Path>,
    ) -> Result<()> {
        let old = config.last_copy_number(member);
        let install = || {
            fs::create_dir_all(&config.path)?;
            fs::rename(self.folder.path(), config.replica(member, old.map_or(0, |old| old + 1)))?;
            replica_folder::sync(&config.path)?;
            old.zip(aside)
                .map_or(Ok(()), |(old, aside)| fs::rename(config.replica(member, old), aside))
        };
        install().map_err(Error::storage)
    }
}
