//! The file that lists a backup's others with their checksums. It is written last.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::host::folder::FORMAT;

pub(super) const MANIFEST: &str = "manifest.json";
/// The last field, which is of all the others as compact JSON.
const CHECKSUM: &str = "sha256";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Manifest {
    pub format: u64,
    pub cluster_id: String,
    /// RFC 3339.
    pub taken_at: String,
    pub files: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Listed {
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
}

pub(super) fn hex(hash: Sha256) -> String {
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn checksum(fields: &Value) -> String {
    hex(Sha256::new_with_prefix(fields.to_string()))
}

/// Whether a path is `NAME` or `FOLDER/NAME`, and so cannot lead out of a backup.
pub(super) fn is_inside(path: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let is_name = |name: &str| name.chars().all(is_allowed) && !matches!(name, "" | "." | "..");
    path.splitn(2, '/').all(is_name) && path != MANIFEST
}

pub(super) fn damaged(folder: &Path, how: impl std::fmt::Display) -> Error {
    Error::Invalid(format!(
        "the backup {} is damaged: {how}; copy it again from where it came, or use another",
        folder.display()
    ))
}

impl Manifest {
    pub fn to_text(&self) -> Result<String> {
        let mut fields = serde_json::to_value(self).map_err(Error::storage)?;
        fields[CHECKSUM] = checksum(&fields).into();
        Ok(format!("{fields:#}\n"))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let name = folder.display();
        let text = fs::read(folder.join(MANIFEST)).map_err(|error| {
            Error::Invalid(match error.kind() {
                io::ErrorKind::NotFound if folder.is_dir() => format!(
                    "{name} has no {MANIFEST}, so it is an incomplete backup or none; give a \
                     folder that `sonde backup` has finished"
                ),
                _ => format!("cannot read {name}: {error}; give a folder from `sonde backup`"),
            })
        })?;
        let unreadable = |why| damaged(folder, format!("{MANIFEST} cannot be read ({why})"));
        let mut fields: Value = serde_json::from_slice(&text).map_err(unreadable)?;
        if let Some(format) = fields["format"].as_u64().filter(|&format| format > FORMAT) {
            return Err(Error::Invalid(format!(
                "the backup {name} is in format {format}, from a newer Sonde; upgrade to restore it"
            )));
        }
        let stated = fields.as_object_mut().and_then(|fields| fields.remove(CHECKSUM));
        if stated != Some(checksum(&fields).into()) {
            return Err(damaged(folder, format!("{MANIFEST} does not match its checksum")));
        }
        let manifest: Self = serde_json::from_value(fields).map_err(unreadable)?;
        match manifest.files.iter().find(|file| !is_inside(&file.path)) {
            Some(stray) => Err(damaged(folder, format!("{:?} cannot be its file", stray.path))),
            None => Ok(manifest),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_inside;

    #[test]
    fn no_path_leads_out_of_a_backup() {
        assert!(is_inside("catalog") && is_inside("shard-0/000012.sst"));
        for path in ["", "/a", "../a", "a/..", "a/b/c", "a/", "./a", "a\0", "manifest.json"] {
            assert!(!is_inside(path), "{path:?}");
        }
    }
}
