//! The file that lists all the others of one backup, with their checksums.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use sonde_cluster::backup::{FORMAT, Part};
use sonde_cluster::{Error, Result};
use sonde_model::ShardId;

use crate::store::{MANIFESTS, Store};

/// Format 2 made a folder for each backup, with this in it.
const OF_FORMAT_2: &str = "manifest.json";
const FORMAT_2_ID: &str = "format-2";
/// The last field, which is of all the others as compact JSON.
const CHECKSUM: &str = "sha256";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    /// It is the name of the file. Later backups have higher ones.
    #[serde(skip)]
    pub id: String,
    pub format: u64,
    pub cluster_id: String,
    /// RFC 3339.
    pub taken_at: String,
    /// Each shard's are in the order in which they came.
    pub(crate) files: Vec<Listed>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
    /// Its [`Part`] in base64. Such a file is compressed, unlike one of format 2.
    holds: Option<String>,
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn damaged(store: &Store, how: impl std::fmt::Display) -> Error {
    Error::Invalid(format!(
        "a backup in {store} is damaged: {how}; restore another, and take the next one with --full"
    ))
}

pub(crate) fn path_of(id: &str) -> String {
    if id == FORMAT_2_ID { OF_FORMAT_2.into() } else { format!("{MANIFESTS}/{id}.json") }
}

impl Listed {
    /// Compresses a piece, and describes the result. It blocks.
    pub fn pack(path: String, part: &Part, data: &[u8]) -> Result<(Self, Bytes)> {
        let packed = zstd::encode_all(data, 0).map_err(|why| Error::Storage(why.to_string()))?;
        let holds = Some(BASE64_STANDARD.encode(part.encode()?));
        Ok((
            Self { path, bytes: packed.len() as u64, sha256: sha256(&packed), holds },
            packed.into(),
        ))
    }

    pub fn part(&self) -> Result<Part> {
        let unknown = || Error::Invalid(format!("{:?} cannot be a file of a backup", self.path));
        let Some(holds) = &self.holds else {
            let Some((folder, name)) = self.path.split_once('/') else { return Ok(Part::Catalog) };
            let shard = folder.strip_prefix("shard-").and_then(|it| it.parse().ok());
            return Ok(Part::File(
                ShardId(shard.filter(|_| !name.contains('/')).ok_or_else(unknown)?),
                name.into(),
            ));
        };
        Part::decode(&BASE64_STANDARD.decode(holds).map_err(|_| unknown())?)
    }

    /// Fails unless the file is the one that was listed.
    pub async fn check(&self, store: &Store) -> Result<Bytes> {
        let path = &self.path;
        match store.get(path).await? {
            None => Err(damaged(store, format!("{path} is missing"))),
            Some(bytes) if sha256(&bytes) == self.sha256 => Ok(bytes),
            Some(_) => Err(damaged(store, format!("{path} does not match its checksum"))),
        }
    }

    /// The piece that it holds.
    pub async fn read(&self, store: &Store) -> Result<Bytes> {
        let bytes = self.check(store).await?;
        match self.holds {
            None => Ok(bytes),
            Some(_) => {
                zstd::decode_all(&bytes[..]).map(Bytes::from).map_err(|why| damaged(store, why))
            }
        }
    }

    /// Whether its path cannot lead out of a store.
    fn is_inside(&self) -> bool {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        self.path
            .split('/')
            .all(|name| name.chars().all(is_allowed) && !matches!(name, "" | "." | ".."))
    }
}

impl Manifest {
    /// The ids of a store's backups, oldest first.
    pub async fn ids(store: &Store) -> Result<Vec<String>> {
        let files = store.list(MANIFESTS).await?;
        let id = |name: &str| Some(name.strip_suffix(".json")?.to_owned());
        let ids = Vec::from_iter(files.iter().filter_map(|file| id(file.location.filename()?)));
        let is_format_2 = ids.is_empty() && store.get(OF_FORMAT_2).await?.is_some();
        Ok(if is_format_2 { vec![FORMAT_2_ID.into()] } else { ids })
    }

    /// The backup with that id, or else the newest.
    pub async fn find(store: &Store, id: Option<&str>) -> Result<Self> {
        let found = Self::ids(store).await?.into_iter().rfind(|it| id.is_none_or(|id| id == it));
        let manifest = match &found {
            Some(id) => Self::read(store, id).await?,
            None => None,
        };
        manifest.ok_or_else(|| {
            Error::NotFound(match id {
                Some(id) => format!("{store} has no backup {id:?}; see `sonde backups`"),
                None => format!("{store} has no backup, or only an incomplete one; give a place that `sonde backup` has filled"),
            })
        })
    }

    /// `None` if it has been pruned.
    pub async fn read(store: &Store, id: &str) -> Result<Option<Self>> {
        let path = path_of(id);
        let Some(text) = store.get(&path).await? else { return Ok(None) };
        let unreadable = |why| {
            damaged(
                store,
                format!("{path} cannot be read ({why}), and stops any prune until you delete it"),
            )
        };
        let mut fields: Value = serde_json::from_slice(&text).map_err(unreadable)?;
        if let Some(format) = fields["format"].as_u64().filter(|&format| format > FORMAT) {
            return Err(Error::Invalid(format!(
                "the backup {id} is in format {format}, from a newer Sonde; upgrade to read it"
            )));
        }
        let stated = fields.as_object_mut().and_then(|fields| fields.remove(CHECKSUM));
        if stated != Some(sha256(fields.to_string()).into()) {
            return Err(damaged(store, format!("{path} does not match its checksum")));
        }
        let manifest: Self = serde_json::from_value(fields).map_err(unreadable)?;
        match manifest.files.iter().find(|file| !file.is_inside()) {
            Some(stray) => Err(damaged(store, format!("{:?} cannot be its file", stray.path))),
            None => Ok(Some(Self { id: id.into(), ..manifest })),
        }
    }

    pub(crate) async fn write(&self, store: &Store) -> Result<()> {
        let mut fields =
            serde_json::to_value(self).map_err(|why| Error::Storage(why.to_string()))?;
        fields[CHECKSUM] = sha256(fields.to_string()).into();
        store.put(&path_of(&self.id), format!("{fields:#}\n").into()).await
    }

    /// The size of all its files.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes).fold(0, u64::saturating_add)
    }

    /// The size of those that no earlier backup had.
    pub fn added_bytes(&self) -> u64 {
        let is_own = |file: &&Listed| file.holds.is_none() || file.path.contains(&self.id);
        self.files.iter().filter(is_own).map(|file| file.bytes).fold(0, u64::saturating_add)
    }
}
