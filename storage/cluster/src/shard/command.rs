//! The entries of a shard's log. Their serialized names are part of the on-disk format.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Expiry, KeyRange};

use super::corrections::Buckets;
use super::fence::Fence;
use super::state::{Attempt, LastInsert, Ownership, RangeMetadata};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Takes up the ranges of a collection's first cut. It has no effect a second time.
    Adopt {
        #[serde(rename = "holding")]
        ownership: Ownership,
    },
    /// The payload is an encoded batch.
    WriteReadings { collection: CollectionId, fence: Option<Fence> },
    /// The payload is summary segments from a backup, of device-hours that have nothing else.
    WriteSummaries { collection: CollectionId },
    /// Compare and set, for all or none. The payload is encoded [`super::Corrections`].
    CorrectReadings { collection: CollectionId },
    /// Deletes the summaries of expired readings. The buckets are in order of hour.
    DeleteBuckets { collection: CollectionId, buckets: Vec<Buckets> },
    /// The payload is BSON documents end to end, each with an `_id`.
    WriteDocuments {
        collection: CollectionId,
        fence: Option<Fence>,
        #[serde(default)]
        epoch: Option<u32>,
    },
    /// Compare and set, for all or none. The payload is `written` bytes of documents and
    /// tombstones, and then for each the document that it must find, which is empty for none.
    SwapDocuments {
        collection: CollectionId,
        written: u32,
        #[serde(default)]
        guard: Option<InsertGuard>,
    },
    /// Adds the payload's documents to a staged range, which refuses an `_id` that it has.
    #[serde(rename = "ExtendDraft")]
    Stage {
        collection: CollectionId,
        #[serde(rename = "draft")]
        staging: ObjectId,
    },
    /// Replaces the documents within `ids` with those that `pages` entries have staged.
    Publish {
        collection: CollectionId,
        #[serde(rename = "draft")]
        staging: ObjectId,
        pages: u32,
        ids: KeyRange,
        epoch: Option<u32>,
    },
    /// Deletes one staged range, or all of them.
    #[serde(rename = "Abandon")]
    DiscardStaged {
        #[serde(rename = "draft")]
        staging: Option<ObjectId>,
    },
    /// Deletes a collection, and refuses later writes to it.
    Drop { collection: CollectionId },
    /// Drops a collection only if the shard has all of it, and it is empty.
    #[serde(rename = "Vacate")]
    DropIfEmpty { collection: CollectionId },
    /// Advances the watermarks. It has no effect while a range is arriving.
    Expire { collection: CollectionId, expiry: Expiry },
    /// A step of a migration, on either of its shards.
    #[serde(rename = "HandOff")]
    Migrate { collection: CollectionId, attempt: Attempt, step: Step },
}

impl Command {
    /// The collection whose visible contents it changes, which a migration must then repeat.
    pub(super) fn written_collection(&self) -> Option<CollectionId> {
        match self {
            Self::WriteReadings { collection, .. }
            | Self::CorrectReadings { collection }
            | Self::DeleteBuckets { collection, .. }
            | Self::WriteDocuments { collection, .. }
            | Self::SwapDocuments { collection, .. }
            | Self::Publish { collection, .. } => Some(*collection),
            _ => None,
        }
    }
}

/// The first four are the donor's, and the rest the recipient's.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Begins an attempt, which ends any earlier one.
    Offer { range: KeyRange },
    /// Writes to the range are refused from now on. Reads go on.
    Freeze,
    /// Gives the range up, and deletes it.
    Release { bytes: u64 },
    /// Aborts the migration.
    Withdraw,
    /// Begins an attempt, and deletes what an earlier one copied.
    Receive { range: KeyRange },
    /// The payload is a batch, or documents and tombstones. Those within `cleared` are deleted first.
    Copy {
        cleared: Option<KeyRange>,
        /// Whether it is of the range as it was, and not of the writes since.
        #[serde(default)]
        is_snapshot: bool,
    },
    /// The payload is the summaries of hours that have expired.
    #[serde(rename = "CopyRemnants")]
    CopySummaries,
    /// The payload is corrections that the donor has made.
    Correct,
    /// Buckets that the donor has deleted.
    DeleteBuckets { buckets: Vec<Buckets> },
    /// The copy is complete.
    Seal {
        #[serde(rename = "legacy")]
        metadata: RangeMetadata,
    },
    /// Begins to serve the range.
    Own,
    /// Deletes the copy, since the catalog no longer has the migration.
    Discard,
}

/// For a writer that inserts what a search by other fields than `_id` did not find. Two such writers
/// have no `_id` to collide on. So the shard refuses the inserts of one if another has inserted
/// since it took its guard, and it must search again.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InsertGuard {
    /// As it was before the search.
    seen: Option<LastInsert>,
    pub(super) own: ObjectId,
}

impl InsertGuard {
    pub(crate) fn after(seen: Option<LastInsert>) -> Self {
        Self { seen, own: crate::clock::object_id() }
    }

    /// Its own earlier entries do not break it.
    pub(super) fn holds(self, last: Option<LastInsert>) -> bool {
        last == self.seen || last.is_some_and(|last| last.guard == self.own)
    }
}
