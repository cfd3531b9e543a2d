//! A node's data folder: its lock, its identity, its copy of the catalog, and each database's place.

mod history;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sonde_model::ShardId;

use super::catalog_copy::{self, CatalogCopy};
use super::permissions;
use crate::catalog::{Catalog, Entity};
use crate::clock;
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, NodeId};
use crate::record;

pub const FORMAT: u64 = 3;
const OLDEST_FORMAT: u64 = 2;
pub(crate) const LOCK: &str = "lock";
pub(crate) const IDENTITY: &str = "node.json";
const CATALOG_COPY: &str = "catalog.copy";
const INCARNATIONS: &str = "runs";
const CHECKPOINTS: &str = "checkpoints";
const OUTDATED: &str = "outdated";
const ADMIN_RESET: &str = "admin.reset";
const SUPERSEDED: &str = "superseded";
const RECOVERING: &str = "recovering";
const ORIGIN: &str = "origin";
const WITNESS: &str = "witness";
const DAMAGED: &str = "damaged";
const LOG: &str = "log";
pub(crate) const SCRATCH: &str = "scratch";
/// Ends the name of a file that is not whole yet.
const PARTIAL_SUFFIX: &str = ".new";
/// All that a node keeps in its folder, but for its replicas.
const NAMES: [&str; 14] = [
    LOCK,
    IDENTITY,
    CATALOG_COPY,
    INCARNATIONS,
    CHECKPOINTS,
    OUTDATED,
    ADMIN_RESET,
    SUPERSEDED,
    RECOVERING,
    ORIGIN,
    WITNESS,
    DAMAGED,
    LOG,
    SCRATCH,
];

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    format: u64,
    cluster_id: String,
    node_id: NodeId,
}

pub(crate) struct Folder {
    path: PathBuf,
    catalog_copy: tokio::sync::Mutex<CatalogCopy>,
    /// The kernel releases the lock when the process ends, however it ends.
    lock: File,
}

fn problem(path: &Path, what: impl std::fmt::Display) -> Error {
    Error::DataFolder(format!("the data folder {} {what}", path.display()))
}

fn unusable(path: &Path, error: io::Error) -> Error {
    problem(path, format!("cannot be used: {error}; choose another --data"))
}

/// Has a stopped node add `user` to its cluster at its next start, in place of any of that name.
/// Being able to write in the node's folder is all the proof that this takes.
pub async fn request_admin_reset(data: &Path, user: &impl Entity) -> Result<()> {
    let identity = data.join(IDENTITY).metadata().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => problem(data, "is no node's; give the --data of a data node"),
        _ => problem(data, format!("cannot be read: {error}; run this as the server's user")),
    })?;
    let folder = Folder::lock_or(
        data,
        "is in use by a running node; stop it, run this again, and start it",
    )?;
    folder.owner()?;
    folder.replace(ADMIN_RESET, record::wrap(user)?.into()).await?;
    // The server must be able to read it, also if root has written it.
    chown(data.join(ADMIN_RESET), Some(identity.uid()), None).map_err(|error| unusable(data, error))
}

impl Folder {
    /// Takes the folder for this process.
    pub fn lock(path: &Path) -> Result<Self> {
        Self::lock_or(
            path,
            "is in use by another sonde server; stop that one, or choose another --data",
        )
    }

    pub fn lock_or(path: &Path, if_in_use: &str) -> Result<Self> {
        let open = || File::options().create(true).append(true).open(path.join(LOCK));
        let lock = fs::create_dir_all(path).and_then(|()| open());
        let lock = lock.map_err(|error| unusable(path, error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => problem(path, if_in_use),
            TryLockError::Error(error) => unusable(path, error),
        })?;
        Ok(Self { path: path.to_owned(), catalog_copy: Default::default(), lock })
    }

    pub fn problem(&self, what: impl std::fmt::Display) -> Error {
        problem(&self.path, what)
    }

    /// Lets only the owner read the node's files, which hold the sources' passwords. The folder
    /// itself keeps its mode if it has anyone else's files, as a home folder would.
    pub fn make_private(&self) -> Result<()> {
        let databases = self.databases();
        let is_own = |path: &Path| {
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            NAMES.contains(&name.trim_end_matches(PARTIAL_SUFFIX))
                || databases.iter().any(|database| database == path)
        };
        let restrict = || -> io::Result<()> {
            let entries = permissions::entries(&self.path)?;
            let (own, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| is_own(it));
            own.iter().try_for_each(|path| permissions::restrict_tree(path))?;
            if others.is_empty() { permissions::restrict_root(&self.path) } else { Ok(()) }
        };
        restrict().map_err(|error| {
            self.problem(format!(
                "cannot be closed to other users: {error}; make the server's user its owner, with \
                 `chown -R`"
            ))
        })
    }

    /// The user that [`request_admin_reset`] has left here.
    pub fn admin_reset<T: Entity>(&self) -> Result<Option<T>> {
        match fs::read(self.path.join(ADMIN_RESET)) {
            Ok(bytes) => record::unwrap(&bytes).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unusable(&self.path, error)),
        }
    }

    /// Durably, or a later start could undo a change of that password.
    pub fn clear_admin_reset(&self) -> Result<()> {
        let removed = fs::remove_file(self.path.join(ADMIN_RESET));
        let synced = removed.and_then(|()| File::open(&self.path)?.sync_all());
        synced.map_err(|error| unusable(&self.path, error))
    }

    /// The node whose folder it is, and the last catalog that it saw. `None` if it is nobody's.
    pub fn owner(&self) -> Result<Option<(NodeId, Catalog)>> {
        let has_files = |part: &PathBuf| part.read_dir().is_ok_and(|mut all| all.next().is_some());
        let identity = match fs::read(self.path.join(IDENTITY)) {
            Ok(text) => parse_identity(&text).map_err(|what| self.problem(what))?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(unusable(&self.path, error));
            }
            Err(_) if self.databases().iter().any(has_files) => {
                let what = format!("has other files and no {IDENTITY}; choose an empty folder");
                return Err(self.problem(what));
            }
            Err(_) => return Ok(None),
        };
        let lost = |what| self.problem(format!("has lost its {what}; restore the whole folder"));
        if !self.log().is_dir() {
            return Err(lost("log"));
        }
        let copy = fs::read(self.path.join(CATALOG_COPY)).ok();
        let catalog = copy.and_then(|bytes| CatalogCopy::decode(&bytes).ok());
        let catalog = catalog.filter(|catalog| catalog.cluster_id == identity.cluster_id);
        Ok(Some((identity.node_id, catalog.ok_or_else(|| lost(CATALOG_COPY))?)))
    }

    /// Whether no build since format 2 has opened it.
    pub fn is_format_2(&self) -> bool {
        let identity =
            fs::read(self.path.join(IDENTITY)).ok().and_then(|it| parse_identity(&it).ok());
        identity.is_some_and(|it| it.format == OLDEST_FORMAT)
    }

    /// Makes it a node's. The identity comes last, so a crash leaves it nobody's.
    pub async fn claim(&self, node_id: NodeId, catalog: &Catalog) -> Result<()> {
        fs::create_dir_all(self.log()).map_err(|error| unusable(&self.path, error))?;
        *self.catalog_copy.lock().await = CatalogCopy::default();
        self.save_catalog(catalog).await?;
        self.save_identity(node_id, catalog).await
    }

    /// It names this build's format, which older builds then refuse, since they would drop what
    /// they do not know. The databases need no change.
    pub async fn save_identity(&self, node_id: NodeId, catalog: &Catalog) -> Result<()> {
        let identity = Identity { format: FORMAT, cluster_id: catalog.cluster_id.clone(), node_id };
        let text = serde_json::to_string_pretty(&identity).map_err(Error::storage)? + "\n";
        if fs::read_to_string(self.path.join(IDENTITY)).is_ok_and(|stored| stored == text) {
            return Ok(());
        }
        self.replace(IDENTITY, text.into()).await
    }

    /// Makes it nobody's again, deleting its databases.
    pub fn release(&self) -> Result<()> {
        let deleted = self.databases().iter().try_for_each(fs::remove_dir_all);
        let deleted = deleted.and_then(|()| fs::remove_file(self.path.join(IDENTITY)));
        deleted.map_err(|error| unusable(&self.path, error))
    }

    pub async fn save_catalog(&self, catalog: &Catalog) -> Result<()> {
        let mut copy = self.catalog_copy.lock().await;
        let delta = match copy.advance(catalog)? {
            catalog_copy::Write::Replace(whole) => return self.replace(CATALOG_COPY, whole).await,
            catalog_copy::Write::Append(delta) => delta,
        };
        let folder = self.path.clone();
        let append = move |folder: &Path| {
            let mut file = File::options().append(true).open(folder.join(CATALOG_COPY))?;
            file.write_all(&delta).and_then(|()| file.sync_data())
        };
        blocking(move || append(&folder).map_err(|error| unusable(&folder, error))).await
    }

    /// Durably, and in one step.
    async fn replace(&self, name: &'static str, contents: Vec<u8>) -> Result<()> {
        let folder = self.path.clone();
        let write = move |folder: &Path| {
            let partial = folder.join(format!("{name}{PARTIAL_SUFFIX}"));
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&partial)?;
            file.write_all(&contents)?;
            file.sync_all()?;
            fs::rename(partial, folder.join(name))?;
            File::open(folder)?.sync_all()
        };
        blocking(move || write(&folder).map_err(|error| unusable(&folder, error))).await
    }

    pub fn log(&self) -> PathBuf {
        self.path.join(LOG)
    }

    /// A place for a copy of a replica, which the next start deletes.
    pub fn new_checkpoint(&self) -> Result<PathBuf> {
        let all = self.path.join(CHECKPOINTS);
        fs::create_dir_all(&all).map_err(Error::storage)?;
        Ok(all.join(clock::object_id().to_hex()))
    }

    /// Where a damaged replica is kept, until all that it held is back or has been given up.
    pub fn damaged(&self, group: GroupId) -> PathBuf {
        self.path.join(DAMAGED).join(self.group(group).file_name().unwrap_or_default())
    }

    pub fn group(&self, group: GroupId) -> PathBuf {
        match group {
            GroupId::Catalog => self.path.join("catalog"),
            GroupId::Shard(shard) => self.path.join(format!("shard-{shard}")),
        }
    }

    /// The groups that have a folder here.
    pub fn groups(&self) -> Vec<GroupId> {
        let group = |entry: fs::DirEntry| {
            let group = match entry.file_name().to_str()? {
                "catalog" => GroupId::Catalog,
                name => GroupId::Shard(ShardId(name.strip_prefix("shard-")?.parse().ok()?)),
            };
            self.group(group).is_dir().then_some(group)
        };
        fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(group).collect()
    }

    fn databases(&self) -> Vec<PathBuf> {
        self.groups().into_iter().map(|group| self.group(group)).chain([self.log()]).collect()
    }

    pub async fn delete(&self, group: GroupId) -> Result<()> {
        let path = self.group(group);
        // RocksDB may still add a file for a last reader. What this leaves, the next start deletes.
        blocking(move || fs::remove_dir_all(path).or(Ok(()))).await
    }
}

fn parse_identity(text: &[u8]) -> std::result::Result<Identity, String> {
    let damaged = |error| format!("has a damaged {IDENTITY} ({error}); restore it");
    let fields: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
    match fields["format"].as_u64() {
        Some(format) if format > FORMAT => {
            Err(format!("is in format {format}, from a newer Sonde; upgrade to open it"))
        }
        Some(format) if format < OLDEST_FORMAT => Err(format!(
            "is in format {format}, which no release of Sonde wrote; export its collections with \
             the build that made it, and import them into an empty --data"
        )),
        _ => serde_json::from_value(fields).map_err(damaged),
    }
}
