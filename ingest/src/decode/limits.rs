//! What one message may hold. `docs/limits.md` lists these.
//!
//! No limit looks beyond its message, so a replay is refused the same, however it is batched.

use bson::{Bson, Document};
use foldhash::HashSet;
use sonde_model::{Batch, MAX_FIELDS, Path};

use super::error::{DecodeError, Result};

/// What MongoDB takes in one message, rounded up.
pub const MAX_MESSAGE_BYTES: usize = 48 << 20;
/// As BSON. This is MongoDB's limit for a document.
pub(super) const MAX_READING_BYTES: usize = 16 << 20;
/// A plain collection's limit leaves room for an `_id` that is added later.
pub(super) const MAX_DOCUMENT_BYTES: usize = MAX_READING_BYTES - 512;
/// JSON grows less than ninefold as BSON, so the fast paths need not measure a reading this short.
pub(super) const SURELY_SMALL_BYTES: usize = MAX_READING_BYTES / 16;
/// As many as MongoDB's drivers send at once. Each takes far more memory than its text may have.
pub(super) const MAX_REJECTIONS: u32 = 100_000;
/// Each distinct name is a column, which takes about so much however little it holds.
const COLUMN_BYTES: usize = 500;
const MAX_NAMES: usize = 50_000;
/// Below this many columns, no one reading can take a message past [`MAX_NAMES`].
const CROWDED: usize = MAX_NAMES - MAX_FIELDS;
/// No format spells a field in fewer bytes.
const MIN_FIELD_BYTES: usize = 2;

pub(super) fn check_size(bytes: usize, most: usize) -> Result {
    if bytes > most { Err(DecodeError::DocumentTooLarge) } else { Ok(()) }
}

/// Reserves for the columns of a batch that has very many.
pub(super) fn charge_columns(batch: &Batch) {
    if batch.columns.len() > MAX_FIELDS / 10 {
        sonde_cluster::memory::charge(batch.columns.len() * COLUMN_BYTES);
    }
}

pub(super) fn is_crowded(batch: &Batch) -> bool {
    batch.columns.len() > CROWDED
}

/// Holds one message to [`MAX_NAMES`] distinct field names. It counts only in a crowded batch.
#[derive(Default)]
pub(super) struct NameLimit {
    /// The rows before this are counted, or another message's. `None` if the message is too short
    /// to reach the limit.
    counted: Option<usize>,
    names: Option<HashSet<Path>>,
}

impl NameLimit {
    #[inline]
    pub(super) fn begin(&mut self, first_row: usize, message_bytes: usize) {
        self.counted = (message_bytes > CROWDED * MIN_FIELD_BYTES).then_some(first_row);
        self.names = None;
    }

    /// Whether the limit is within reach. Readings must then take the general route, which checks.
    #[inline]
    pub(super) fn is_near(&self, batch: &Batch) -> bool {
        self.counted.is_some() && is_crowded(batch)
    }

    /// Refuses a reading whose names would take its message past the limit.
    pub(super) fn check(&mut self, document: &Document, batch: &Batch) -> Result<(), String> {
        let Some(counted) = self.counted.as_mut().filter(|_| is_crowded(batch)) else {
            return Ok(());
        };
        let names = self.names.get_or_insert_default();
        let shapes: HashSet<_> =
            batch.shape[std::mem::replace(counted, batch.len())..].iter().collect();
        for &id in shapes.into_iter().flat_map(|&shape| &batch.shapes[shape as usize]) {
            names.insert(batch.columns[id as usize].field.path.clone());
        }
        // A reading with more leaves than this is refused for that, so the rest need no look.
        let mut budget = MAX_FIELDS;
        let new = count_new(document, &mut Vec::new(), names, &mut budget);
        if names.len() + new > MAX_NAMES {
            return Err(format!(
                "the message has more than {MAX_NAMES} distinct field names; if a value is used \
                 as a name, send it as a value, or else send fewer readings at once"
            ));
        }
        Ok(())
    }
}

fn count_new<'d>(
    document: &'d Document,
    above: &mut Vec<&'d str>,
    known: &HashSet<Path>,
    budget: &mut usize,
) -> usize {
    let mut new = 0;
    for (name, value) in document {
        above.push(name);
        let path = Path::from_names(above.iter().copied());
        match value {
            _ if *budget == 0 || path.is_too_long() => *budget = 0,
            Bson::Document(inner) if !inner.is_empty() => {
                new += count_new(inner, above, known, budget);
            }
            _ => {
                *budget -= 1;
                new += usize::from(!known.contains(&path));
            }
        }
        above.pop();
        if *budget == 0 {
            break;
        }
    }
    new
}
