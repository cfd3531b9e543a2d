//! Writes a backup's pieces into a folder, on the client's machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::manifest::{self, Listed, MANIFEST, Manifest};
use super::target::Target;
use super::{BackupFile, Contents, Piece};
use crate::error::{Error, Result};

const DRAFT: &str = "manifest.json.new";

/// It blocks. Dropped before [`Self::finish`], it deletes what it has written.
pub struct BackupWriter {
    target: Target,
    manifest: File,
    /// The files that are not whole yet.
    awaited: BTreeMap<String, Arriving>,
    whole: Vec<Listed>,
}

struct Arriving {
    bytes: u64,
    written: u64,
    hash: Sha256,
    file: Option<File>,
}

fn garbled(what: String) -> Error {
    Error::Unavailable(format!("the backup did not arrive intact: {what}; take it again"))
}

impl BackupWriter {
    /// Refuses a folder that is not empty.
    pub fn create(folder: &Path) -> Result<Self> {
        let target = Target::check(folder)?;
        let manifest = target.create(&folder.join(DRAFT)).map_err(|error| target.failure(error))?;
        Ok(Self { target, manifest, awaited: BTreeMap::new(), whole: Vec::new() })
    }

    pub fn expect(&mut self, files: &[BackupFile]) -> Result<()> {
        for BackupFile { path, bytes } in files {
            let arriving = Arriving { bytes: *bytes, written: 0, hash: Sha256::new(), file: None };
            if !manifest::is_inside(path) || self.awaited.insert(path.clone(), arriving).is_some() {
                return Err(garbled(format!("{path:?} cannot be its file")));
            }
        }
        Ok(())
    }

    pub fn write(&mut self, Piece { path, data, crc32 }: Piece) -> Result<()> {
        let fits = |it: &Arriving| it.bytes - it.written >= data.len() as u64;
        let arriving = self.awaited.remove(&path).filter(fits);
        let Some(mut arriving) = arriving.filter(|_| crc32fast::hash(&data) == crc32) else {
            return Err(garbled(format!("a piece of {path:?} was damaged on its way")));
        };
        let appended = self.append(&path, &mut arriving, &data);
        appended.map_err(|error| self.target.failure(error))?;
        if arriving.written < arriving.bytes {
            self.awaited.insert(path, arriving);
        } else {
            let (bytes, sha256) = (arriving.bytes, manifest::hex(arriving.hash));
            self.whole.push(Listed { path, bytes, sha256 });
        }
        Ok(())
    }

    fn append(&self, path: &str, arriving: &mut Arriving, data: &[u8]) -> io::Result<()> {
        let create = || self.target.create(&self.target.folder().join(path));
        let file = arriving.file.take().map_or_else(create, Ok)?;
        let file = arriving.file.insert(file);
        file.write_all(data)?;
        arriving.hash.update(data);
        arriving.written += data.len() as u64;
        if arriving.written == arriving.bytes { file.sync_all() } else { Ok(()) }
    }

    /// Makes the backup whole and durable.
    pub fn finish(mut self, contents: &Contents) -> Result<()> {
        if let Some(path) = self.awaited.keys().next() {
            return Err(garbled(format!("{path} ends early")));
        }
        self.whole.sort_by(|a, b| a.path.cmp(&b.path));
        let manifest = Manifest {
            format: contents.format,
            cluster_id: contents.cluster_id.clone(),
            taken_at: contents.taken_at.try_to_rfc3339_string().map_err(Error::storage)?,
            files: std::mem::take(&mut self.whole),
        };
        self.seal(&manifest.to_text()?).map_err(|error| self.target.failure(error))?;
        self.target.keep();
        Ok(())
    }

    fn seal(&mut self, manifest: &str) -> io::Result<()> {
        self.manifest.write_all(manifest.as_bytes())?;
        self.manifest.sync_all()?;
        self.target.sync()?;
        let folder = self.target.folder();
        self.target.adopt(&folder.join(MANIFEST));
        fs::rename(folder.join(DRAFT), folder.join(MANIFEST))?;
        File::open(folder)?.sync_all()
    }
}
