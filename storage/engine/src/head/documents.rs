//! A plain collection's documents in the head.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use sonde_model::KeyRange;

/// `None` is a tombstone: it hides the document in older layers and on disk.
type Layer = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// The memory of an entry besides its key and document.
const ENTRY_BYTES: usize = 96;

/// Documents by the key of their `_id`. A clone is a snapshot: a layer that a reader shares is
/// never changed, and writes go to a new one above it.
#[derive(Clone, Default)]
pub(crate) struct DocumentBuffer {
    layers: Vec<Arc<Layer>>,
    pub bytes: usize,
}

impl DocumentBuffer {
    pub fn put(&mut self, id: Vec<u8>, document: Option<Vec<u8>>) {
        self.bytes += id.len() + document.as_ref().map_or(0, Vec::len) + ENTRY_BYTES;
        let mut top = Layer::from([(id, document)]);
        while let Some(unshared) = self.layers.last_mut().and_then(Arc::get_mut) {
            unshared.extend(top);
            top = std::mem::take(unshared);
            self.layers.pop();
        }
        self.layers.push(Arc::new(top));
    }

    /// The last write to an `_id`, if there is one.
    pub fn get(&self, id: &[u8]) -> Option<Option<&[u8]>> {
        self.layers.iter().rev().find_map(|layer| layer.get(id)).map(Option::as_deref)
    }

    /// The least key within `ids`, which may be a tombstone's.
    pub fn first_id(&self, ids: &KeyRange) -> Option<&[u8]> {
        let firsts = self.layers.iter().filter_map(|l| l.range::<[u8], _>(bounds(ids)).next());
        firsts.map(|(id, _)| &id[..]).min()
    }

    /// The writes within `ids`, oldest layer first, so an `_id` may come twice.
    pub fn range(&self, ids: &KeyRange) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        let entries = self.layers.iter().flat_map(move |layer| layer.range::<[u8], _>(bounds(ids)));
        entries.map(|(id, document)| (&id[..], document.as_deref()))
    }
}

fn bounds(ids: &KeyRange) -> (Bound<&[u8]>, Bound<&[u8]>) {
    let (min, max) = (ids.min.as_bytes(), ids.max.as_bytes());
    (Bound::Included(min), Bound::Excluded(max.max(min)))
}
