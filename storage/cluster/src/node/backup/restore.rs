//! Makes a backup into the data folder of a new cluster's first node.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use sha2::{Digest, Sha256};
use sonde_engine::Resources;

use super::manifest::{self, Listed, Manifest, damaged};
use super::target::Target;
use super::{CATALOG, shard_folder};
use crate::catalog::{self, Catalog};
use crate::error::{Error, Result};
use crate::host::folder::{self, Folder};
use crate::ids::GroupId;
use crate::raft::{self, Log};
use crate::record;

const BUFFER_BYTES: usize = 1 << 20;

pub struct Restored {
    /// The new cluster's.
    pub catalog: Catalog,
    /// When the backup was taken, in RFC 3339.
    pub taken_at: String,
    pub bytes: u64,
}

/// Checks all of a backup before it writes anything. It blocks, and needs no server.
///
/// With `keeps_all`, nothing more expires in the new cluster.
/// `detach` is given the new catalog, to part its sources and jobs from the original cluster.
/// `report` is told how many bytes have been read, and of how many.
pub async fn restore(
    backup: &Path,
    data: &Path,
    keeps_all: bool,
    detach: impl Fn(&mut Catalog) -> Result<()>,
    report: impl Fn(u64, u64),
) -> Result<Restored> {
    let (manifest, mut target) = (Manifest::read(backup)?, Target::check(data)?);
    let bytes = manifest.files.iter().map(|file| file.bytes).fold(0, u64::saturating_add);
    let mut done = 0;
    let mut advance = |more: &[u8]| {
        done += more.len() as u64;
        report(done, bytes.saturating_mul(2));
    };

    let mut record = Vec::new();
    for file in &manifest.files {
        read(backup, file, |part| {
            advance(part);
            if file.path == CATALOG {
                record.extend_from_slice(part);
            }
            Ok(())
        })?;
    }
    let unreadable = |why| damaged(backup, format!("its catalog cannot be read ({why})"));
    let saved = catalog::upgrade(record::unwrap(&record).map_err(unreadable)?);
    let (mut catalog, founder) = catalog::restored(saved)?;
    detach(&mut catalog)?;
    let taken_at = bson::DateTime::parse_rfc3339_str(&manifest.taken_at).ok();
    catalog.expiry_time = catalog.expiry_time.or(taken_at);
    if keeps_all {
        catalog::stop_expiry(&mut catalog);
    }
    let mut shards = Vec::new();
    for shard in &catalog.shards {
        let prefix = shard_folder(shard.id);
        let named =
            manifest.files.iter().filter_map(|it| Some((it, it.path.strip_prefix(&prefix)?)));
        let files: Vec<_> = named.collect();
        if files.is_empty() {
            return Err(damaged(backup, format!("it lacks shard {}", shard.id)));
        }
        shards.push((GroupId::Shard(shard.id), files));
    }

    let failure = |error| target.failure(error);
    target.create(&data.join(folder::LOCK)).map_err(failure)?;
    let (folder, resources) = (Folder::lock(data)?, Resources::new(8 * BUFFER_BYTES));
    target.adopt(&folder.log());
    let log = Log::open(&folder.log(), &resources, BUFFER_BYTES)?;
    for (group, files) in shards {
        let replica = raft::first_replica(&folder.group(group), founder);
        for (file, name) in files {
            let mut copy = target.create(&replica.join(name)).map_err(failure)?;
            read(backup, file, |part| {
                advance(part);
                copy.write_all(part).map_err(failure)
            })?;
            copy.sync_all().map_err(failure)?;
        }
        raft::bootstrap((group, founder), replica, &resources, &log).await?;
    }
    // RocksDB deletes files for as long as it is open.
    drop(log);
    folder.make_private()?;
    target.sync().map_err(failure)?;
    folder.claim(founder.node(), &catalog).await?;
    target.keep();
    Ok(Restored { catalog, taken_at: manifest.taken_at, bytes })
}

/// Gives `take` a file's bytes, and fails unless they were the ones listed.
fn read(backup: &Path, listed: &Listed, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let Listed { path, bytes, sha256 } = listed;
    let unreadable = |error: std::io::Error| match error.kind() {
        std::io::ErrorKind::NotFound => damaged(backup, format!("{path} is missing")),
        _ => Error::Invalid(format!("cannot read {}: {error}", backup.join(path).display())),
    };
    let found = backup.join(path).metadata().map_err(unreadable)?.len();
    if found != *bytes {
        return Err(damaged(backup, format!("{path} has {found} bytes, and should have {bytes}")));
    }
    let mut file = File::open(backup.join(path)).map_err(unreadable)?.take(*bytes);
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; BUFFER_BYTES]);
    while let length @ 1.. = file.read(&mut buffer).map_err(unreadable)? {
        hash.update(&buffer[..length]);
        take(&buffer[..length])?;
    }
    match manifest::hex(hash) == *sha256 {
        true => Ok(()),
        false => Err(damaged(backup, format!("{path} does not match its checksum"))),
    }
}
