//! Makes a backup into the data folder of a new cluster's first node.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use bson::DateTime;
use sonde_engine::{Replica, Resources};
use sonde_model::ShardId;

use super::Part;
use super::target::Target;
use crate::catalog::{self, Catalog};
use crate::error::{Error, Result};
use crate::host::folder::{self, Folder};
use crate::ids::{GroupId, MemberId};
use crate::raft::{self, Log};
use crate::record;

const CACHE_BYTES: usize = 64 << 20;

/// Reads the piece that is [`Part::Catalog`].
pub fn read_catalog(piece: &[u8]) -> Result<Catalog> {
    Ok(catalog::upgrade(record::unwrap(piece)?))
}

/// It blocks, and needs no server. Dropped before [`Self::finish`], it deletes what it has written.
pub struct NewCluster {
    /// The caller parts its sources and jobs from the original cluster.
    pub catalog: Catalog,
    founder: MemberId,
    resources: Resources,
    /// Each shard's folder, once it has a piece.
    replicas: BTreeMap<ShardId, PathBuf>,
    filling: Option<(ShardId, Replica)>,
    folder: Folder,
    /// Last, so that the databases have closed.
    target: Target,
}

impl NewCluster {
    /// With `keeps_all`, nothing more expires in the new cluster.
    pub fn create(
        data: &Path,
        saved: Catalog,
        taken_at: Option<DateTime>,
        keeps_all: bool,
    ) -> Result<Self> {
        crate::version::check(&crate::version::supported(), saved.cluster_version)?;
        let (mut catalog, founder) = catalog::restored(saved)?;
        catalog.expiry_time = catalog.expiry_time.or(taken_at);
        if keeps_all {
            catalog::stop_expiry(&mut catalog);
        }
        let target = Target::check(data)?;
        target.create(&data.join(folder::LOCK)).map_err(|error| target.failure(error))?;
        let (folder, resources) = (Folder::lock(data)?, Resources::new(CACHE_BYTES));
        Ok(Self {
            catalog,
            founder,
            resources,
            replicas: BTreeMap::new(),
            filling: None,
            folder,
            target,
        })
    }

    /// Each shard's pieces must come together, and its state before its readings.
    pub fn add(&mut self, part: &Part, data: &[u8]) -> Result<()> {
        let Some(shard) = part.shard() else { return Ok(()) };
        let path = raft::first_replica(&self.folder.group(GroupId::Shard(shard)), self.founder);
        self.target.adopt(&path);
        self.replicas.insert(shard, path.clone());
        if let Part::File(_, name) = part {
            let file = self.target.create(&path.join(name));
            let written =
                file.and_then(|mut file| file.write_all(data).and_then(|()| file.sync_all()));
            return written.map_err(|error| self.target.failure(error));
        }
        self.end_shard(|filling| filling != shard)?;
        let (_, replica) = match &mut self.filling {
            Some(filling) => filling,
            none => {
                std::fs::create_dir_all(&path).map_err(|error| self.target.failure(error))?;
                none.insert((shard, Replica::open(&path, &self.resources)?))
            }
        };
        match part {
            Part::Readings(_, extent) => Ok(replica.import_readings(extent, data)?),
            _ => Ok(replica.import_state(data)?),
        }
    }

    fn end_shard(&mut self, has_ended: impl Fn(ShardId) -> bool) -> Result<()> {
        let ended = self.filling.take_if(|filling| has_ended(filling.0));
        ended.map_or(Ok(()), |(_, replica)| Ok(replica.flush_import()?))
    }

    /// Makes the folder whole and durable.
    pub async fn finish(mut self) -> Result<Catalog> {
        self.end_shard(|_| true)?;
        self.target.adopt(&self.folder.log());
        let log = Log::open(&self.folder.log(), &self.resources, CACHE_BYTES / 8)?;
        for shard in self.catalog.shards.iter().map(|shard| shard.id) {
            let lacking = || Error::Invalid(format!("the backup lacks shard {shard}; use another"));
            let replica = self.replicas.remove(&shard).ok_or_else(lacking)?;
            raft::bootstrap((GroupId::Shard(shard), self.founder), replica, &self.resources, &log)
                .await?;
        }
        // RocksDB deletes files for as long as it is open.
        drop(log);
        self.folder.make_private()?;
        self.target.sync().map_err(|error| self.target.failure(error))?;
        self.folder.claim(self.founder.node(), &self.catalog).await?;
        self.target.keep();
        Ok(self.catalog)
    }
}
