//! How many bytes of dead letters each collection may have, and what happens at that size.

use std::collections::HashMap;

use bson::Document;
use sonde_cluster::Collection;
use sonde_model::CollectionId;

/// About half a million letters of ordinary messages, and five of the largest messages.
const DEFAULT_MAX_BYTES: u64 = 256 << 20;

pub struct LetterCap {
    pub max_bytes: u64,
    /// Whether the oldest letters make room for new ones. Otherwise sources wait for room.
    pub drops_oldest: bool,
    pub dropped: u64,
}

/// The documents of [`Self::COLLECTION`], by collection id. A cap has the id of the collection and
/// a count that of its letters, so dropping the letters clears only the count.
#[derive(Default)]
pub struct LetterCaps(HashMap<i64, Document>);

impl LetterCaps {
    pub const COLLECTION: &str = "config.deadLetters";

    pub fn add(&mut self, documents: Vec<Document>) {
        self.0.extend(documents.into_iter().filter_map(|it| Some((it.get_i64("_id").ok()?, it))));
    }

    pub fn of(&self, collection: &Collection, letters: Option<&Collection>) -> LetterCap {
        let settings = self.0.get(&collection.id.0.into());
        LetterCap {
            max_bytes: self.number(collection.id, "maxBytes").unwrap_or(DEFAULT_MAX_BYTES),
            drops_oldest: settings.is_some_and(|it| it.get_bool("dropOldest").unwrap_or(false)),
            dropped: letters.and_then(|it| self.number(it.id, "dropped")).unwrap_or(0),
        }
    }

    fn number(&self, collection: CollectionId, field: &str) -> Option<u64> {
        self.0.get(&collection.0.into())?.get_i64(field).ok()?.try_into().ok()
    }
}
