//! Nodes remember how far each other's logs have got, so that one which goes back is found out.
//!
//! A node counts its log's fsyncs, and says the count with every Raft message and ping. Each call to it
//! carries the highest count that the caller has seen. If the node's own log has a lower one for that
//! start, it is running on an older copy of its folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bson::oid::ObjectId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::ids::NodeId;

/// The file has a slot of this size for each node id, which no sector boundary crosses.
const SLOT_BYTES: usize = 32;

/// How many fsyncs a node's log has had in one start of the node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogMark {
    pub incarnation: ObjectId,
    pub syncs: u64,
}

#[derive(Default)]
pub(crate) struct Witness {
    /// `None` on a router.
    own: Option<(ObjectId, Arc<AtomicU64>, File)>,
    seen: Mutex<BTreeMap<NodeId, LogMark>>,
}

impl Witness {
    /// `file` keeps what it has seen. It is not synced: a power cut only makes it say less.
    pub fn new(incarnation: ObjectId, syncs: Arc<AtomicU64>, file: File) -> Self {
        let mut seen = BTreeMap::new();
        let mut slot = [0; SLOT_BYTES];
        for node in 0.. {
            if file.read_exact_at(&mut slot, u64::from(node) * SLOT_BYTES as u64).is_err() {
                break;
            }
            seen.extend(decode(&slot).map(|mark| (NodeId(node), mark)));
        }
        Self { own: Some((incarnation, syncs, file)), seen: seen.into() }
    }

    pub fn own_mark(&self) -> Option<LogMark> {
        let (incarnation, syncs, _) = self.own.as_ref()?;
        Some(LogMark { incarnation: *incarnation, syncs: syncs.load(Ordering::Acquire) })
    }

    pub fn seen(&self, node: NodeId) -> Option<LogMark> {
        self.seen.lock().get(&node).copied()
    }

    /// A node that answers has checked the mark in the call, so its later start may replace that.
    pub fn note_answer(&self, node: NodeId, mark: Option<LogMark>) {
        self.note(node, mark, true);
    }

    pub fn note_call(&self, node: NodeId, mark: Option<LogMark>) {
        self.note(node, mark, false);
    }

    fn note(&self, node: NodeId, mark: Option<LogMark>, is_checked: bool) {
        let (Some(mark), mut seen) = (mark, self.seen.lock()) else { return };
        let is_news =
            seen.get(&node).is_none_or(|known| match known.incarnation == mark.incarnation {
                true => known.syncs < mark.syncs,
                false => is_checked,
            });
        if is_news {
            seen.insert(node, mark);
            if let Some((.., file)) = &self.own {
                file.write_all_at(&encode(mark), u64::from(node.0) * SLOT_BYTES as u64).ok();
            }
        }
    }
}

fn encode(mark: LogMark) -> Vec<u8> {
    let mut slot = [&mark.incarnation.bytes()[..], &mark.syncs.to_le_bytes()].concat();
    slot.extend(crc32fast::hash(&slot).to_le_bytes());
    slot.resize(SLOT_BYTES, 0);
    slot
}

fn decode(slot: &[u8]) -> Option<LogMark> {
    let (incarnation, rest) = slot.split_first_chunk()?;
    let (incarnation, syncs) =
        (ObjectId::from_bytes(*incarnation), u64::from_le_bytes(*rest.first_chunk()?));
    Some(LogMark { incarnation, syncs }).filter(|&mark| encode(mark) == slot)
}
