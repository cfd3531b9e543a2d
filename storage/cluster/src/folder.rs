//! A node's data folder: its lock, its identity, and where each database lies.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sonde_model::ShardId;

use crate::error::{Error, Result};

const FORMAT: u64 = 1;
const IDENTITY: &str = "node.json";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Identity {
    format: u64,
    pub cluster_id: String,
    pub node_id: u64,
}

pub(crate) struct Folder {
    path: PathBuf,
    pub identity: Identity,
    /// The kernel releases the lock when the process ends, however it ends.
    _lock: File,
}

impl Folder {
    /// Takes the folder for this process, making it a new cluster's if it is nobody's.
    pub fn open(path: &Path) -> Result<Self> {
        let problem =
            |what: String| Error::DataFolder(format!("the data folder {} {what}", path.display()));
        let unusable = |error| problem(format!("cannot be used: {error}; choose another --data"));
        fs::create_dir_all(path).map_err(unusable)?;
        let lock = File::options().create(true).append(true).open(path.join("lock"));
        let lock = lock.map_err(unusable)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => problem(
                "is in use by another sonde server; stop that one, or choose another --data".into(),
            ),
            TryLockError::Error(error) => unusable(error),
        })?;

        let parts = ["log", "catalog"].map(|part| path.join(part));
        let has_data = |part: &PathBuf| part.read_dir().is_ok_and(|mut dir| dir.next().is_some());
        let identity = match fs::read(path.join(IDENTITY)) {
            Ok(text) => parse_identity(&text).map_err(problem)?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unusable(error)),
            Err(_) if parts.iter().any(has_data) => {
                let what = format!("has other files and no {IDENTITY}; choose an empty folder");
                return Err(problem(what));
            }
            Err(_) => found(path, &parts).map_err(unusable)?,
        };
        if let Some(lost) = parts.iter().find(|part| !part.is_dir()) {
            return Err(problem(format!("has lost {}; restore the whole folder", lost.display())));
        }
        let folder = Self { path: path.to_owned(), identity, _lock: lock };
        fs::create_dir_all(folder.scratch()).map_err(unusable)?;
        Ok(folder)
    }

    pub fn log(&self) -> PathBuf {
        self.path.join("log")
    }

    pub fn scratch(&self) -> PathBuf {
        self.path.join("scratch")
    }

    pub fn catalog(&self) -> PathBuf {
        self.path.join("catalog")
    }

    pub fn shard(&self, shard: ShardId) -> PathBuf {
        self.path.join(format!("shard-{shard}"))
    }

    /// Makes the databases' folders themselves durable.
    pub fn sync(&self) -> Result<()> {
        File::open(&self.path).and_then(|folder| folder.sync_all()).map_err(Error::storage)
    }
}

fn parse_identity(text: &[u8]) -> std::result::Result<Identity, String> {
    let damaged = |error| format!("has a damaged {IDENTITY} ({error}); restore it");
    let fields: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
    match fields["format"].as_u64() {
        Some(format) if format > FORMAT => {
            Err(format!("is in format {format}, from a newer Sonde; upgrade to open it"))
        }
        _ => serde_json::from_value(fields).map_err(damaged),
    }
}

fn found(path: &Path, parts: &[PathBuf]) -> io::Result<Identity> {
    parts.iter().try_for_each(fs::create_dir_all)?;
    let cluster_id = bson::oid::ObjectId::new().to_hex();
    let identity = Identity { format: FORMAT, cluster_id, node_id: 1 };
    let draft = path.join("node.json.new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{}", serde_json::to_string_pretty(&identity)?)?;
    file.sync_all()?;
    fs::rename(draft, path.join(IDENTITY))?;
    File::open(path)?.sync_all()?;
    Ok(identity)
}
