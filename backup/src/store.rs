//! A folder or a prefix in S3, through `object_store`.

use std::fmt;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use sonde_cluster::{Error, Result};

pub(crate) const MANIFESTS: &str = "backups";
pub(crate) const DATA: &str = "data";
pub(crate) const PENDING: &str = "pending";
/// A piece of a few megabytes has this long to cross a slow link.
const REQUEST_TIMEOUT: &str = "300s";
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Store {
    name: String,
    objects: Box<dyn ObjectStore>,
    /// Unless it is in S3.
    folder: Option<PathBuf>,
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Store {
    /// `name` is a folder that exists, or `s3://BUCKET/PREFIX`. S3's settings come from the environment.
    pub fn open(name: &str) -> Result<Self> {
        let unusable = |why: &dyn fmt::Display| {
            Error::Invalid(format!(
                "cannot read {name}: {why}; give a folder, or s3://BUCKET/PREFIX"
            ))
        };
        let (objects, folder): (Box<dyn ObjectStore>, _) = match name.split_once("://") {
            Some(("s3", place)) => {
                let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
                if bucket.is_empty()
                    || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c))
                {
                    return Err(unusable(&"that is no bucket's name"));
                }
                let prefix = Path::parse(prefix).map_err(|why| unusable(&why))?;
                let bucket = s3().with_bucket_name(bucket).build().map_err(|why| unusable(&why))?;
                (Box::new(PrefixStore::new(bucket, prefix)), None)
            }
            Some((scheme, _)) => return Err(unusable(&format!("{scheme}:// is not supported"))),
            None if name.contains(":/") => return Err(unusable(&"it lacks a slash")),
            None => {
                let folder = fs::canonicalize(name).map_err(|why| unusable(&why))?;
                folder.read_dir().map_err(|why| unusable(&why))?;
                let files =
                    LocalFileSystem::new_with_prefix(&folder).map_err(|why| unusable(&why))?;
                (Box::new(files), Some(folder))
            }
        };
        Ok(Self { name: name.into(), objects, folder })
    }

    /// Opens a store to write to. It creates a folder that is missing, and refuses any place that has
    /// other files.
    pub async fn create(name: &str) -> Result<Self> {
        let failure =
            |why| Error::Invalid(format!("cannot write in {name}: {why}; give another folder"));
        if !name.contains(":/") {
            fs::create_dir_all(name).map_err(failure)?;
        }
        let store = Self::open(name)?;
        let (top, data) = (store.names("").await?, store.names(DATA).await?);
        let is_own = |name: &Path| {
            ["", MANIFESTS, DATA, PENDING, "lost+found"].contains(&name.as_ref()) || has_id(name)
        };
        if let Some(other) = top.into_iter().chain(data).find(|name| !is_own(name)) {
            return Err(Error::Conflict(format!(
                "{name} is not empty, and {other} is no part of a store of backups; give a new or an \
                 empty place"
            )));
        }
        // A catalog holds passwords.
        store
            .folder
            .iter()
            .try_for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o700)))
            .map_err(failure)?;
        Ok(store)
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.folder.is_some()
    }

    /// The files and folders directly in a folder.
    async fn names(&self, folder: &str) -> Result<Vec<Path>> {
        let listed = self.objects.list_with_delimiter(Some(&folder.into())).await;
        let listed = listed.map_err(|why| self.failure(why))?;
        Ok(listed.objects.into_iter().map(|it| it.location).chain(listed.common_prefixes).collect())
    }

    fn failure(&self, why: impl fmt::Display) -> Error {
        let remedy = match self.folder {
            Some(_) => "mend that, and try again",
            None => {
                "check the bucket, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL"
            }
        };
        Error::Unavailable(format!(
            "cannot use {self}: {why:.600}; {remedy}",
            why = why.to_string()
        ))
    }

    /// Writes a file in one step, and durably.
    pub(crate) async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let Some(folder) = self.folder.clone() else {
            return self
                .objects
                .put(&path.into(), bytes.into())
                .await
                .map(drop)
                .map_err(|why| self.failure(why));
        };
        // `object_store` syncs no file, so one gets its name only once this has.
        let (draft, path) = (
            format!("{DATA}/{}.new", path.trim_start_matches("data/").replace('/', ".")),
            path.to_owned(),
        );
        self.objects
            .put(&draft.as_str().into(), bytes.into())
            .await
            .map_err(|why| self.failure(why))?;
        let publish = move || {
            let (draft, path) = (folder.join(draft), folder.join(path));
            File::open(&draft)?.sync_all()?;
            fs::create_dir_all(path.parent().unwrap_or(&folder))?;
            fs::rename(draft, &path)?;
            path.ancestors()
                .skip(1)
                .take_while(|it| it.starts_with(&folder))
                .try_for_each(|it| File::open(it)?.sync_all())
        };
        let published =
            tokio::task::spawn_blocking(publish).await.map_err(|why| self.failure(why))?;
        published.map_err(|why| self.failure(why))
    }

    /// `None` if there is no such file.
    pub(crate) async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        match async { self.objects.get(&path.into()).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            read => read.map(Some).map_err(|why| self.failure(why)),
        }
    }

    /// The backups' files below a folder, in order of path. Others are left out, so no prune deletes them.
    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        let files = self.objects.list(Some(&folder.into())).try_collect::<Vec<_>>().await;
        let mut files = files.map_err(|why| self.failure(why))?;
        files.retain(|file| has_id(&file.location));
        files.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(files)
    }

    /// Durably. A file that is gone already is no error.
    pub(crate) async fn delete(&self, path: &str) -> Result<()> {
        match self.objects.delete(&path.into()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
            Err(why) => return Err(self.failure(why)),
        }
        match self.folder.as_ref().zip(path.rsplit_once('/')) {
            Some((folder, (MANIFESTS, _))) => File::open(folder.join(MANIFESTS))
                .and_then(|it| it.sync_all())
                .map_err(|why| self.failure(why)),
            _ => Ok(()),
        }
    }

    /// Removes a backup's own folder, if it has no files left.
    pub(crate) fn tidy(&self, id: &str) {
        self.folder.iter().for_each(|folder| drop(fs::remove_dir(folder.join(DATA).join(id))));
    }
}

/// Whether a path has a backup's id in it, like `20270101093000123-9f3a`.
fn has_id(path: &Path) -> bool {
    let is_id = |(time, random): (&str, &str)| {
        time.len() == 17 && time.parse::<u64>().is_ok() && random.len() == 4
    };
    path.as_ref().split(['/', '.']).filter_map(|name| name.split_once('-')).any(is_id)
}

fn s3() -> AmazonS3Builder {
    let builder = AmazonS3Builder::from_env();
    let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint).unwrap_or_default();
    builder
        .with_allow_http(endpoint.starts_with("http://"))
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT)
        .with_retry(RetryConfig { retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() })
}
