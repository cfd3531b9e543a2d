//! What a stored dead letter says about the message that it keeps.

use std::borrow::Cow;

use bson::spec::BinarySubtype;
use bson::{Binary, Document};
use sonde_model::Origin;

use super::headers::read_headers;

/// Begins the reason with which a migration of format 2 kept a reading that another had overwritten.
const OVERWRITTEN: &str = "another document with the same device and time overwrote";

/// How much of a message one document holds, which leaves room for the letter's other fields.
const PIECE_BYTES: usize = 15 << 20;
/// How much of a key is kept. One this long may have been cut short, so it names no device.
pub(crate) const LETTER_KEY_BYTES: usize = 64 << 10;

/// The documents that store a letter. A long one becomes several, which differ in their `bytes`,
/// and follow each other in order of `_id`.
pub(crate) fn into_pieces(mut letter: Document) -> Vec<Document> {
    let whole = letter.get_binary_generic_mut("bytes").ok().filter(|it| it.len() > PIECE_BYTES);
    let Some(whole) = whole.map(std::mem::take) else { return vec![letter] };
    let piece = |(number, bytes): (usize, &[u8])| {
        let mut piece = letter.clone();
        if let (1.., Ok(id)) = (number, piece.get_document_mut("_id")) {
            id.insert("piece", number as i32);
        }
        piece.insert("bytes", Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() });
        piece.insert("continues", (number + 1) * PIECE_BYTES < whole.len());
        piece
    };
    whole.chunks(PIECE_BYTES).enumerate().map(piece).collect()
}

/// Whether two stored documents are pieces of one letter.
pub(super) fn have_one_origin(first: &Document, second: &Document) -> bool {
    let [Ok(first), Ok(second)] = [first, second].map(|it| it.get_document("_id")) else {
        return false;
    };
    let [first, second] = [first, second].map(|id| id.iter().filter(|(name, _)| *name != "piece"));
    first.eq(second)
}

pub(super) struct Letter<'a> {
    pub origin: &'a Document,
    pub bytes: Cow<'a, [u8]>,
    pub reason: &'a str,
    /// `None` for a migration's letter.
    pub topic: Option<&'a str>,
    pub key: Option<&'a [u8]>,
    pub millis: Option<i64>,
    pub headers: Vec<(&'a str, Option<&'a Vec<u8>>)>,
}

impl<'a> Letter<'a> {
    /// Joins its pieces, of which there is at least one. The error says why it must not be replayed.
    pub fn read(pieces: &'a [Document]) -> Result<Self, &'a str> {
        let stored = &pieces[0];
        let (Ok(origin), Ok(bytes), Ok(length)) = (
            stored.get_document("_id"),
            stored.get_binary_generic("bytes"),
            stored.get_i64("length"),
        ) else {
            return Err("this is not a dead letter: it lacks an origin, bytes or a length");
        };
        let mut bytes = Cow::from(bytes);
        for rest in pieces[1..].iter().flat_map(|piece| piece.get_binary_generic("bytes")) {
            bytes.to_mut().extend(rest);
        }
        if (bytes.len() as i64) < length {
            return Err("only a part of the message is here; send it again from its origin");
        }
        let reason = stored.get_str("reason").unwrap_or_default();
        // Its bytes are a wrapper that was put around the item, and could pass for a reading.
        if reason.starts_with("an item of ") && reason.ends_with(" is not a document") {
            return Err(reason);
        }
        // These would decode, and put the value that lost in place of the one that won.
        if origin.contains_key("displaced") || reason.starts_with(OVERWRITTEN) {
            return Err("another reading with the same device and time is stored, and a replay \
                        would overwrite it");
        }
        let key = stored.get_binary_generic("key").ok().map(Vec::as_slice);
        Ok(Self {
            origin,
            bytes,
            reason,
            topic: origin.get_str("topic").ok(),
            headers: read_headers(stored),
            key: key.filter(|key| key.len() < LETTER_KEY_BYTES),
            millis: origin.get_datetime("timestamp").ok().map(|time| time.timestamp_millis()),
        })
    }

    /// The place in its broker of the first reading in its bytes.
    pub fn place(&self) -> Option<Origin> {
        let (partition, offset) = (self.origin.get_i32("partition"), self.origin.get_i64("offset"));
        let message = Origin::new(self.topic?, partition.ok()?, offset.ok()?);
        let is_whole = self.reason.ends_with(crate::WHOLE_MESSAGE);
        Some(message.after(if is_whole { 0 } else { self.origin.get_i32("item").ok()? as u32 }))
    }
}

/// Whether the reason is that a message had no array to unwind.
pub(super) fn lacks_array(reason: &str) -> bool {
    reason.contains(" is not an array of readings")
}
