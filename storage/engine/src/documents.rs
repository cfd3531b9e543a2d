//! Plain collections: documents by `_id`.

use std::collections::{BTreeMap, btree_map};
use std::iter::Peekable;
use std::ops::Bound;
use std::sync::Arc;

use sonde_model::KeyRange;

use crate::codec::bytes::{FORMAT, Reader};
use crate::error::Result;
use crate::keys;
use crate::store::Entries;

/// `None` is a tombstone: it hides the document in older layers and on disk.
type Layer = BTreeMap<Vec<u8>, Option<Vec<u8>>>;
type Unflushed<'a> = Option<&'a [u8]>;

/// Documents that are not flushed yet, by the key of their `_id`. A clone is a snapshot: a layer
/// that a reader shares is left alone, and writes go to a new one.
#[derive(Clone, Default)]
pub(crate) struct Overlay {
    layers: Vec<Arc<Layer>>,
    bytes: usize,
}

impl Overlay {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn put(&mut self, id: Vec<u8>, document: Option<Vec<u8>>) {
        self.bytes += id.len() + document.as_ref().map_or(0, Vec::len) + 96;
        let mut top = Layer::from([(id, document)]);
        while let Some(unshared) = self.layers.last_mut().and_then(Arc::get_mut) {
            unshared.extend(top);
            top = std::mem::take(unshared);
            self.layers.pop();
        }
        self.layers.push(Arc::new(top));
    }

    pub fn get(&self, id: &[u8]) -> Option<Unflushed<'_>> {
        self.layers.iter().rev().find_map(|layer| layer.get(id)).map(Option::as_deref)
    }

    /// It may be a tombstone's.
    pub fn first_id(&self, ids: &KeyRange) -> Option<&[u8]> {
        let firsts = self.layers.iter().filter_map(|l| l.range::<[u8], _>(bounds(ids)).next());
        firsts.map(|(id, _)| &id[..]).min()
    }

    /// Oldest first, so an `_id` may come twice.
    pub fn range<'a>(&'a self, ids: &KeyRange) -> impl Iterator<Item = (&'a [u8], Unflushed<'a>)> {
        let entries = self.layers.iter().flat_map(move |layer| layer.range::<[u8], _>(bounds(ids)));
        entries.map(|(id, document)| (&id[..], document.as_deref()))
    }
}

fn bounds(ids: &KeyRange) -> (Bound<&[u8]>, Bound<&[u8]>) {
    let (min, max) = (ids.min.as_bytes(), ids.max.as_bytes());
    (Bound::Included(min), Bound::Excluded(max.max(min)))
}

pub(crate) fn encode(document: &[u8]) -> Vec<u8> {
    [&[FORMAT], document].concat()
}

pub(crate) fn decode(value: &[u8]) -> Result<Vec<u8>> {
    Ok(Reader::tagged(value)?.rest().to_vec())
}

/// Stored documents and unflushed ones, merged in order of `_id`.
pub(crate) struct Documents<'a> {
    pub stored: Entries<'a>,
    pub unflushed: Peekable<btree_map::IntoIter<&'a [u8], Unflushed<'a>>>,
}

impl Documents<'_> {
    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let Some((key, value)) = self.stored.peek()? else {
                return Ok(self.unflushed.find_map(|(_, document)| document.map(<[u8]>::to_vec)));
            };
            let stored_id = keys::suffix(key);
            let (is_passed, document) = match self.unflushed.next_if(|(id, _)| *id <= stored_id) {
                Some((id, document)) => (id == stored_id, document.map(<[u8]>::to_vec)),
                None => (true, Some(decode(value)?)),
            };
            if is_passed {
                self.stored.advance();
            }
            if document.is_some() {
                return Ok(document);
            }
        }
    }
}

impl Iterator for Documents<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}
