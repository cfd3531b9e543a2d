//! The catalog's log entries, and what each does.

use std::sync::Arc;

use bson::{Bson, DateTime, Document, oid::ObjectId};
use serde::{Deserialize, Serialize};
use sonde_model::{
    CollectionId, Expiry, Keep, KeyRange, Namespace, Point, ReadingsSpec, ShardId, ShardKey,
};

use super::{Catalog, Collection, Job, Migration, Move, Placement, Source, ZoneRange};
use crate::catalog::UserChange;
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};

#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    /// Has no effect on a catalog that is founded already.
    Found {
        catalog: Box<Catalog>,
    },
    /// Has no effect a second time.
    Join {
        token: ObjectId,
        address: String,
        zone: Option<String>,
    },
    UpdateNode {
        node: NodeId,
        run: ObjectId,
        address: String,
        zone: Option<String>,
    },
    User {
        change: UserChange,
    },
    RemoveNode {
        node: NodeId,
    },
    SetReplicas {
        replicas: u32,
    },
    /// A compare-and-set on the layout that the placements were planned from.
    Place {
        layout: u32,
        placements: Vec<Placement>,
    },
    /// A group has committed a membership without these.
    Retired {
        group: GroupId,
        members: Vec<MemberId>,
    },
    CreateCollection {
        name: Namespace,
        spec: Option<ReadingsSpec>,
    },
    /// It has no chunks until its first write, whatever its key.
    CreateUncut {
        name: Namespace,
        spec: ReadingsSpec,
    },
    /// Has no effect on a collection that has been cut, and so may have been written to. Its id
    /// changes, which turns away any writer that decoded by the old spec.
    Respecify {
        collection: CollectionId,
        spec: ReadingsSpec,
    },
    /// Puts a new collection in the place of an empty one, which has no chunks or else
    /// `is_vacated`: its only shard has dropped it.
    Replace {
        collection: CollectionId,
        is_vacated: bool,
        spec: ReadingsSpec,
        is_uncut: bool,
    },
    /// Sets how long a collection keeps its data, and expires what is older than that at `now`.
    Retain {
        collection: CollectionId,
        keep: Keep,
        now: DateTime,
    },
    /// A compare-and-set on the time that expiry goes by, so that it undoes no confirmation.
    AdvanceTime {
        from: Option<DateTime>,
        to: DateTime,
    },
    /// An operator says that this is the time.
    ConfirmTime {
        time: DateTime,
    },
    /// A shard has got this far, as it may have in a restored backup.
    Expired {
        collection: CollectionId,
        expiry: Expiry,
    },
    /// A compare-and-set: of two first writers, one cuts, and both use that map.
    Cut {
        collection: CollectionId,
        cuts: Vec<Point>,
    },
    Split {
        collection: CollectionId,
        points: Vec<Point>,
    },
    Merge {
        collection: CollectionId,
        range: KeyRange,
    },
    /// It is given its id here.
    BeginMigration {
        migration: Migration,
    },
    /// Has no effect a second time.
    EndMigration {
        ended: Move,
    },
    /// A compare-and-set on the id.
    AddShard {
        id: ShardId,
        zone: Option<String>,
        node: NodeId,
    },
    DrainShard {
        shard: ShardId,
    },
    RemoveShard {
        shard: ShardId,
    },
    AssignZone {
        name: Namespace,
        zone: ZoneRange,
    },
    Unpin {
        name: Namespace,
        range: KeyRange,
    },
    RemoveZone {
        name: Namespace,
        zone: String,
    },
    SetBalancer {
        is_on: bool,
    },
    SetChunkSize {
        bytes: u64,
    },
    DropCollection {
        name: Namespace,
    },
    AddSource {
        name: String,
        collection: Namespace,
        settings: Document,
    },
    RemoveSource {
        name: String,
    },
    SetSourcePaused {
        name: String,
        is_paused: bool,
    },
    RecordProgress {
        source: u32,
        progress: Document,
    },
    /// Has no effect on a source that is past that era.
    EndEra {
        source: u32,
        era: u32,
    },
    /// Also creates a missing output collection.
    CreateJob {
        name: String,
        from: Namespace,
        into: Namespace,
        settings: Document,
    },
    /// Gives a job a new epoch.
    ClaimJob {
        name: String,
        runner: Option<NodeId>,
    },
    RecordJobProgress {
        epoch: u32,
        progress: Document,
    },
    DropJob {
        name: String,
    },
}

impl Change {
    pub fn is_progress(&self) -> bool {
        matches!(self, Self::RecordProgress { .. } | Self::RecordJobProgress { .. })
    }
}

impl Catalog {
    pub(crate) fn apply(&mut self, change: Change) -> Result<()> {
        let is_progress = change.is_progress();
        match change {
            Change::Found { catalog } if self.cluster_id.is_empty() => *self = *catalog,
            Change::Found { .. } => {}
            Change::Join { token, address, zone } => self.join(token, address, zone),
            Change::UpdateNode { node, run, address, zone } => {
                let record = self.node_mut(node)?;
                (record.run, record.address, record.zone) = (Some(run), address, zone);
            }
            Change::User { change } => self.change_user(change)?,
            Change::RemoveNode { node } => self.remove_node(node)?,
            Change::SetReplicas { replicas } => self.set_replicas(replicas)?,
            Change::Place { layout, placements } => self.place(layout, placements)?,
            Change::Retired { group, members } => self.retire(group, &members),
            Change::CreateCollection { name, spec } => self.create_collection(name, spec)?,
            Change::CreateUncut { name, spec } => {
                self.add_collection(name, Some(spec), true)?;
            }
            Change::Respecify { collection, spec } => self.respecify(collection, spec),
            Change::Replace { collection, is_vacated, mut spec, is_uncut } => {
                spec.retention = self.retention(collection).unwrap_or(spec.retention);
                let name = self.remove_empty(collection, is_vacated)?;
                match is_uncut {
                    true => self.add_collection(name, Some(spec), true).map(drop)?,
                    false => self.create_collection(name, Some(spec))?,
                }
            }
            Change::Retain { collection, keep, now } => self.retain(collection, keep, now)?,
            Change::AdvanceTime { from, to } if from == self.expiry_time => {
                self.expiry_time = Some(to)
            }
            Change::AdvanceTime { .. } => {}
            Change::ConfirmTime { time } => self.expiry_time = Some(time),
            Change::Expired { collection, expiry } => self.note_expired(collection, expiry)?,
            Change::Cut { collection, cuts } => self.cut(collection, cuts)?,
            Change::Split { collection, points } => self.split(collection, &points)?,
            Change::Merge { collection, range } => self.merge(collection, range)?,
            Change::BeginMigration { migration } => self.begin_migration(migration)?,
            Change::EndMigration { ended } => self.end_migration(ended)?,
            Change::AddShard { id, zone, node } => self.add_shard(id, zone, node)?,
            Change::DrainShard { shard } => self.drain_shard(shard)?,
            Change::RemoveShard { shard } => self.remove_shard(shard)?,
            Change::AssignZone { name, zone } => self.assign_zone(&name, zone)?,
            Change::Unpin { name, range } => self.pin(&name, range, None)?,
            Change::RemoveZone { name, zone } => self.remove_zone(&name, &zone)?,
            Change::SetBalancer { is_on } => self.balancing.is_off = !is_on,
            Change::SetChunkSize { bytes } => self.balancing.chunk_size = bytes,
            Change::DropCollection { name } => self.drop_collection(&name)?,
            Change::AddSource { name, collection, settings } => {
                self.existing(&collection)?;
                if self.source(&name).is_some() {
                    return Err(Error::AlreadyExists(format!(
                        "a source named {name:?} exists; choose another name, or remove it first"
                    )));
                }
                let (id, progress) = (self.take_id(), Document::new());
                let (era, is_paused) = (0, false);
                self.sources.push(Source {
                    id,
                    name,
                    collection,
                    era,
                    is_paused,
                    settings,
                    progress,
                });
            }
            Change::RemoveSource { name } => {
                let id = self.source_mut(&name)?.id;
                self.sources.retain(|source| source.id != id);
            }
            Change::SetSourcePaused { name, is_paused } => {
                self.source_mut(&name)?.is_paused = is_paused
            }
            Change::RecordProgress { source, progress } => {
                if let Some(source) = self.sources.iter_mut().find(|known| known.id == source) {
                    let rank = |value: &Bson| value.as_document()?.get_i64("rank").ok();
                    for (key, value) in progress {
                        if rank(&value) >= source.progress.get(&key).and_then(rank) {
                            source.progress.insert(key, value);
                        }
                    }
                }
            }
            Change::EndEra { source, era } => {
                if let Some(source) = self.sources.iter_mut().find(|known| known.id == source) {
                    source.era = source.era.max(era.saturating_add(1));
                }
            }
            Change::CreateJob { name, from, into, settings } => {
                self.create_job(name, from, into, settings)?
            }
            Change::ClaimJob { name, runner } => {
                let (id, epoch) = (self.job(&name)?.id, self.take_id());
                for job in self.jobs.iter_mut().filter(|job| job.id == id) {
                    (job.epoch, job.runner) = (epoch, runner);
                }
            }
            Change::RecordJobProgress { epoch, progress } => {
                let fenced =
                    || Error::Conflict("the job was dropped, or a newer run has it".into());
                self.jobs.iter_mut().find(|job| job.epoch == epoch).ok_or_else(fenced)?.progress =
                    progress;
            }
            Change::DropJob { name } => {
                let id = self.job(&name)?.id;
                self.jobs.retain(|job| job.id != id);
            }
        }
        self.layout += u32::from(!is_progress);
        Ok(())
    }

    /// The collection of that name, or the error to show.
    pub fn existing(&self, name: &Namespace) -> Result<&Arc<Collection>> {
        self.collection(name).ok_or_else(|| {
            Error::NotFound(format!("there is no collection {name}; see `sonde collection list`"))
        })
    }

    pub(super) fn take_id(&mut self) -> u32 {
        self.next_id += 1;
        self.next_id - 1
    }

    fn create_collection(&mut self, name: Namespace, spec: Option<ReadingsSpec>) -> Result<()> {
        // A key that leads with the device waits for a sample of the devices.
        let shards = self.shards_for(None).len();
        let cuts = match spec.as_ref().map(|spec| spec.shard_key) {
            Some(ShardKey::DeviceAndTime | ShardKey::Device) if self.shards.len() > 1 => None,
            key => Some(key.map_or_else(Vec::new, |key| key.first_cuts(Vec::new(), shards))),
        };
        let id = self.add_collection(name, spec, false)?;
        cuts.map_or(Ok(()), |cuts| self.cut(id, cuts))
    }

    fn add_collection(
        &mut self,
        name: Namespace,
        spec: Option<ReadingsSpec>,
        is_tentative: bool,
    ) -> Result<CollectionId> {
        let Err(at) = self.position(&name) else {
            return Err(Error::AlreadyExists(format!(
                "the collection {name} exists; choose another name, or drop it first"
            )));
        };
        let reserved = [".rejected", ".buckets"].into_iter().find(|suffix| {
            name.as_str().strip_suffix(suffix).is_some_and(|base| base.contains('.'))
        });
        match reserved {
            Some(".rejected") if spec.is_none() => {}
            Some(suffix) => {
                return Err(Error::Invalid(format!(
                    "Sonde keeps names that end in {suffix} for itself; choose another than {name}"
                )));
            }
            None => {}
        }
        let id = CollectionId(self.take_id());
        let (zones, stamp) = (Vec::new(), self.stamp());
        self.collections.insert(
            at,
            Arc::new(Collection { id, name, spec, chunks: None, zones, is_tentative, stamp }),
        );
        Ok(id)
    }

    fn source_mut(&mut self, name: &str) -> Result<&mut Source> {
        self.sources.iter_mut().find(|source| source.name == name).ok_or_else(|| {
            Error::NotFound(format!("there is no source {name:?}; see `sonde source list`"))
        })
    }

    fn respecify(&mut self, id: CollectionId, mut spec: ReadingsSpec) {
        spec.retention = self.retention(id).unwrap_or(spec.retention);
        // Sources and jobs have been checked against its fields, and zones lie on its key's line.
        let is_open = |it: &Arc<Collection>| {
            let is_same_key = it.spec.as_ref().is_some_and(|old| old.shard_key == spec.shard_key);
            it.id == id
                && it.chunks.is_none()
                && (is_same_key || it.zones.is_empty())
                && self.sources.iter().all(|source| source.collection != it.name)
                && self.jobs.iter().all(|job| job.from != it.name)
        };
        if let Some(at) = self.collections.iter().position(is_open) {
            let (id, stamp) = (CollectionId(self.take_id()), self.stamp());
            let old = Collection::clone(&self.collections[at]);
            self.collections[at] = Arc::new(Collection { id, spec: Some(spec), stamp, ..old });
        }
    }

    fn create_job(
        &mut self,
        name: String,
        from: Namespace,
        into: Namespace,
        settings: Document,
    ) -> Result<()> {
        if self.job(&name).is_ok() {
            let message = format!("a job named {name:?} exists; choose another name, or drop it");
            return Err(Error::AlreadyExists(message));
        } else if self.existing(&from)?.spec.is_none() {
            let message =
                format!("{from} is a plain collection; a job reads a readings collection");
            return Err(Error::Invalid(message));
        } else if let Some(other) = self.job_into(&into) {
            let message =
                format!("the job {:?} writes to {into}; choose another --into", other.name);
            return Err(Error::Conflict(message));
        }
        match self.collection(&into).map(|existing| &existing.spec) {
            None => self.create_collection(into.clone(), None)?,
            Some(None) => {}
            Some(Some(_)) => {
                let message =
                    format!("{into} holds readings; give --into a new or plain collection");
                return Err(Error::Invalid(message));
            }
        }
        let (id, progress) = (self.take_id(), Document::new());
        self.jobs.push(Job { id, name, from, into, epoch: id, runner: None, settings, progress });
        Ok(())
    }

    fn remove_empty(&mut self, id: CollectionId, is_vacated: bool) -> Result<Namespace> {
        let is_empty = |it: &Arc<Collection>| it.id == id && (is_vacated || it.chunks.is_none());
        let at = self.collections.iter().position(is_empty).ok_or_else(|| {
            Error::Conflict("the collection was written to or dropped meanwhile".into())
        })?;
        self.balancing.migrations.retain(|migration| migration.collection != id);
        Ok(self.collections.remove(at).name.clone())
    }

    /// Refuses a collection that a source or a job uses.
    pub(crate) fn check_unused(&self, name: &Namespace) -> Result<()> {
        if let Some(source) = self.sources.iter().find(|source| source.collection == *name) {
            return Err(Error::Conflict(format!(
                "the source {0:?} writes to {name}; run `sonde source remove {0}` first",
                source.name
            )));
        }
        if let Some(job) = self.jobs.iter().find(|job| job.from == *name || job.into == *name) {
            return Err(Error::Conflict(format!(
                "the job {0:?} uses {name}; run `sonde job drop {0}` first",
                job.name
            )));
        }
        Ok(())
    }

    fn drop_collection(&mut self, name: &Namespace) -> Result<()> {
        self.existing(name)?;
        self.check_unused(name)?;
        let is_part = |it: &Collection| {
            let suffix = it.name.as_str().strip_prefix(name.as_str());
            suffix == Some("")
                || it.spec.is_none() && matches!(suffix, Some(".rejected" | ".migration"))
        };
        self.collections.retain(|collection| !is_part(collection));
        let exists = |id| self.collections.iter().any(|collection| collection.id == id);
        self.balancing.migrations.retain(|migration| exists(migration.collection));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn of_two_first_writers_only_one_chooses_the_fields() {
        let timed = |field: &str| ReadingsSpec { time_field: field.into(), ..Default::default() };
        let cut = |id| Change::Cut { collection: CollectionId(id), cuts: Vec::new() };
        let respecify =
            |id, field| Change::Respecify { collection: CollectionId(id), spec: timed(field) };
        let mut catalog = Catalog::first("node".into(), None, 1, 1).unwrap();
        catalog
            .apply(Change::CreateUncut { name: "a.b".parse().unwrap(), spec: timed("a") })
            .unwrap();
        catalog.apply(respecify(0, "b")).unwrap();
        catalog.apply(respecify(0, "c")).unwrap();
        assert!(catalog.apply(cut(0)).is_err());
        catalog.apply(cut(1)).unwrap();
        catalog.apply(respecify(1, "d")).unwrap();
        assert_eq!(catalog.collections[0].spec, Some(timed("b")));
    }

    #[test]
    fn a_late_consumer_moves_neither_progress_nor_the_era_backwards() {
        let mut catalog = Catalog::first("node".into(), None, 1, 1).unwrap();
        let (collection, settings) = ("a.b".parse::<Namespace>().unwrap(), Document::new());
        catalog.apply(Change::CreateCollection { name: collection.clone(), spec: None }).unwrap();
        catalog.apply(Change::AddSource { name: "s".into(), collection, settings }).unwrap();
        let source = catalog.sources[0].id;
        let ranks = |first: i64, second: i64| doc! { "0": {"rank": first}, "1": {"rank": second} };
        for (progress, era) in [(ranks(7, 2), 0), (ranks(3, 4), 1), (ranks(1, 1), 0)] {
            catalog.apply(Change::RecordProgress { source, progress }).unwrap();
            catalog.apply(Change::EndEra { source, era }).unwrap();
        }
        assert_eq!((&catalog.sources[0].progress, catalog.sources[0].era), (&ranks(7, 4), 2));
    }
}
