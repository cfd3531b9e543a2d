//! The catalog's log entries, and what each does.

use bson::DateTime;
use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use sonde_model::{
    CollectionId, Expiry, KeyRange, Namespace, Point, ReadingsSpec, RetentionChange, ShardId,
};

use super::{Catalog, EndedMigration, Migration, Placement, RecordUpdate, ZoneRange};
use super::{chunks, collections, format_2, retention, topology};
use crate::error::Result;
use crate::ids::{GroupId, MemberId, NodeId};

/// Its variants and fields are stored by name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    /// A new cluster's first entry. It has no effect a second time.
    Found {
        catalog: Box<Catalog>,
    },
    /// Has no effect a second time.
    Join {
        token: ObjectId,
        address: String,
        zone: Option<String>,
        #[serde(default)]
        rack: Option<String>,
    },
    UpdateNode {
        node: NodeId,
        #[serde(rename = "run")]
        incarnation: ObjectId,
        address: String,
        zone: Option<String>,
        #[serde(default)]
        rack: Option<String>,
        #[serde(default)]
        version: u32,
    },
    /// Raises the cluster version to the newest that every node has.
    RaiseVersion {
        version: u32,
    },
    RemoveNode {
        node: NodeId,
    },
    SetReplicas {
        replicas: u32,
    },
    /// A compare-and-set on the generation that the placements were planned from.
    Place {
        #[serde(rename = "layout")]
        generation: u32,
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
    /// Creates a collection that gets its chunks only at its first write, so its fields can still change.
    #[serde(rename = "CreateUncut")]
    CreateWithoutChunks {
        name: Namespace,
        spec: ReadingsSpec,
    },
    /// Gives a collection other fields, unless it has chunks and so may have been written to. Its id
    /// changes, so that a write that was decoded by the old spec is refused.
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
        keep: RetentionChange,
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
    /// A shard's watermarks are ahead of the catalog's, as they may be in a restored backup.
    Expired {
        collection: CollectionId,
        expiry: Expiry,
    },
    /// Makes a collection's first chunks, unless it has some: of two first writers, one does.
    #[serde(rename = "Cut")]
    CreateInitialChunks {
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
    /// The catalog gives the migration its id.
    BeginMigration {
        migration: Migration,
    },
    /// Has no effect a second time.
    EndMigration {
        ended: EndedMigration,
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
    UpdateRecord {
        update: RecordUpdate,
    },
}

impl Change {
    pub fn is_progress(&self) -> bool {
        matches!(self, Self::UpdateRecord { update } if update.expected_generation.is_none())
    }
}

impl Catalog {
    /// The catalog after the change at log index `index`, or why that is refused.
    pub(crate) fn after(&self, index: u64, change: Change) -> Result<Self> {
        let generation_step = u32::from(!change.is_progress());
        let mut next = Self { version: index, ..self.clone() };
        apply(&mut next, change)?;
        Ok(Self { version: index, generation: next.generation + generation_step, ..next })
    }
}

fn apply(catalog: &mut Catalog, change: Change) -> Result<()> {
    match change {
        Change::Found { catalog: first } if catalog.cluster_id.is_empty() => {
            *catalog = format_2::upgrade(*first);
        }
        Change::Found { .. } => {}
        Change::Join { token, address, zone, rack } => {
            topology::join(catalog, token, address, zone, rack)
        }
        Change::UpdateNode { node, incarnation, address, zone, rack, version } => {
            let record = topology::node_mut(catalog, node)?;
            (record.incarnation, record.address, record.zone) = (Some(incarnation), address, zone);
            (record.rack, record.version) = (rack, version);
        }
        Change::RaiseVersion { version } => {
            catalog.cluster_version =
                version.min(catalog.common_version()).max(catalog.cluster_version)
        }
        Change::RemoveNode { node } => topology::remove_node(catalog, node)?,
        Change::SetReplicas { replicas } => topology::set_replicas(catalog, replicas)?,
        Change::Place { generation, placements } => {
            topology::place(catalog, generation, placements)?
        }
        Change::Retired { group, members } => topology::retire(catalog, group, &members),
        Change::CreateCollection { name, spec } => collections::create(catalog, name, spec)?,
        Change::CreateWithoutChunks { name, spec } => {
            collections::add(catalog, name, Some(spec), true).map(drop)?
        }
        Change::Respecify { collection, spec } => collections::respecify(catalog, collection, spec),
        Change::Replace { collection, is_vacated, mut spec, is_uncut } => {
            spec.retention = catalog.retention(collection).unwrap_or(spec.retention);
            let name = collections::remove_empty(catalog, collection, is_vacated)?;
            match is_uncut {
                true => collections::add(catalog, name, Some(spec), true).map(drop)?,
                false => collections::create(catalog, name, Some(spec))?,
            }
        }
        Change::DropCollection { name } => collections::remove(catalog, &name)?,
        Change::Retain { collection, keep, now } => {
            retention::retain(catalog, collection, keep, now)?
        }
        Change::AdvanceTime { from, to } if from == catalog.expiry_time => {
            catalog.expiry_time = Some(to);
        }
        Change::AdvanceTime { .. } => {}
        Change::ConfirmTime { time } => catalog.expiry_time = Some(time),
        Change::Expired { collection, expiry } => {
            retention::note_expired(catalog, collection, expiry)?
        }
        Change::CreateInitialChunks { collection, cuts } => {
            chunks::create_initial_chunks(catalog, collection, cuts)?
        }
        Change::Split { collection, points } => chunks::split(catalog, collection, &points)?,
        Change::Merge { collection, range } => chunks::merge(catalog, collection, range)?,
        Change::BeginMigration { migration } => chunks::begin_migration(catalog, migration)?,
        Change::EndMigration { ended } => chunks::end_migration(catalog, ended)?,
        Change::AddShard { id, zone, node } => chunks::add_shard(catalog, id, zone, node)?,
        Change::DrainShard { shard } => chunks::drain_shard(catalog, shard)?,
        Change::RemoveShard { shard } => chunks::remove_shard(catalog, shard)?,
        Change::AssignZone { name, zone } => chunks::assign_zone(catalog, &name, zone)?,
        Change::Unpin { name, range } => chunks::pin(catalog, &name, range, None)?,
        Change::RemoveZone { name, zone } => chunks::remove_zone(catalog, &name, &zone)?,
        Change::SetBalancer { is_on } => catalog.balancing.is_off = !is_on,
        Change::SetChunkSize { bytes } => catalog.balancing.chunk_size = bytes,
        Change::UpdateRecord { update } => update.apply(catalog)?,
    }
    Ok(())
}

#[cfg(test)]
impl Catalog {
    pub(crate) fn apply(&mut self, change: Change) -> Result<()> {
        self.after(self.version + 1, change).map(|next| *self = next)
    }
}
