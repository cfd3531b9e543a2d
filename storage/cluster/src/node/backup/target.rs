//! A folder that a restore fills: empty before, and empty again if that fails.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::host::permissions::{self, entries};

pub(super) struct Target {
    folder: PathBuf,
    is_new: bool,
    /// What it has put in the folder, until that is whole.
    drafts: Mutex<BTreeSet<PathBuf>>,
}

impl Target {
    /// It writes nothing.
    pub fn check(folder: &Path) -> Result<Self> {
        let (name, found) = (folder.display(), entries(folder));
        let is_new = match found {
            Ok(entries) if entries.is_empty() => false,
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            Ok(_) => {
                let why = format!("{name} is not empty; give a new or an empty folder");
                return Err(Error::Conflict(why));
            }
            Err(error) => {
                let why = format!("cannot use {name}: {error}; give a new or an empty folder");
                return Err(Error::Invalid(why));
            }
        };
        Ok(Self { folder: folder.to_owned(), is_new, drafts: Mutex::default() })
    }

    pub fn failure(&self, error: io::Error) -> Error {
        let name = self.folder.display();
        Error::Invalid(format!(
            "cannot write in {name}: {error}; mend that, or give another folder"
        ))
    }

    /// Only its owner can read the file, since a catalog holds passwords. Of two that race for the
    /// folder, only one can make the first.
    pub fn create(&self, path: &Path) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        self.adopt(path);
        Ok(file)
    }

    /// Answers for something in the folder, and for the inner folder that holds it.
    pub fn adopt(&self, path: &Path) {
        let top = path.strip_prefix(&self.folder).ok().and_then(|inner| inner.iter().next());
        self.drafts.lock().extend(top.map(|name| self.folder.join(name)));
    }

    /// Makes the names in the folder and in its own folders durable, and its own name too. A folder
    /// that was there before is closed to other users, as a new one is.
    pub fn sync(&self) -> io::Result<()> {
        permissions::restrict_root(&self.folder)?;
        let inner = entries(&self.folder)?.into_iter().filter(|path| path.is_dir());
        let parent = self.is_new.then(|| self.folder.join(".."));
        let mut folders = inner.chain([self.folder.clone()]).chain(parent);
        folders.try_for_each(|folder| File::open(folder)?.sync_all())
    }

    pub fn keep(&mut self) {
        self.drafts.get_mut().clear();
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // What this leaves lacks its last file, so nothing takes it for whole.
        let drafts = self.drafts.get_mut();
        for path in drafts.iter() {
            fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)).ok();
        }
        if self.is_new && !drafts.is_empty() {
            fs::remove_dir(&self.folder).ok();
        }
    }
}
