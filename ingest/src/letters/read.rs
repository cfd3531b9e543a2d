//! Reads a stored dead letter back.

use std::borrow::Cow;

use bson::{Bson, Document};
use sonde_model::Origin;

use super::write::{KEY_BYTES, WHOLE_MESSAGE};
use crate::decode::VALUE_SCHEMA_HEADER;

/// What a letter's bytes are, where that matters to a replay.
#[derive(Clone, Copy, PartialEq)]
pub enum LetterKind {
    /// A message that had no array to unwind.
    NoArray,
    /// A wrapper around an unwound item that is no document. It could pass for a reading.
    WrappedItem,
    /// A message with more rejections than got letters. Its good readings are stored already.
    WholeMessage,
    /// A reading that a migration of format 2 replaced with another of the same device and time.
    Overwritten,
    Other,
}

impl LetterKind {
    /// A stored letter has no field for its kind, so these phrases are a part of the stored format.
    fn of_stored(origin: &Document, reason: &str) -> Self {
        if origin.contains_key("displaced")
            || reason.starts_with("another document with the same device and time overwrote")
        {
            Self::Overwritten
        } else if reason.ends_with(WHOLE_MESSAGE) {
            Self::WholeMessage
        } else if reason.starts_with("an item of ") && reason.ends_with(" is not a document") {
            Self::WrappedItem
        } else if reason.contains(" is not an array of readings") {
            Self::NoArray
        } else {
            Self::Other
        }
    }
}

/// Whether two stored documents are pieces of one letter.
pub fn have_one_origin(first: &Document, second: &Document) -> bool {
    let [Ok(first), Ok(second)] = [first, second].map(|it| it.get_document("_id")) else {
        return false;
    };
    let [first, second] = [first, second].map(|id| id.iter().filter(|(name, _)| *name != "piece"));
    first.eq(second)
}

pub struct Letter<'a> {
    pub origin: &'a Document,
    pub bytes: Cow<'a, [u8]>,
    pub reason: &'a str,
    pub kind: LetterKind,
    /// Whether its bytes are less than the message, or another form of it.
    pub is_part: bool,
    /// `None` for a migration's letter.
    pub topic: Option<&'a str>,
    /// The name of the source that rejected it, which a letter of format 2 lacks.
    pub source: Option<&'a str>,
    pub key: Option<&'a [u8]>,
    pub millis: Option<i64>,
    pub headers: Vec<(&'a str, Option<&'a Vec<u8>>)>,
}

impl<'a> Letter<'a> {
    /// Joins one or more pieces. The error says why the letter must not be replayed.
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
        let kind = LetterKind::of_stored(origin, reason);
        if kind == LetterKind::WrappedItem {
            return Err(reason);
        }
        if kind == LetterKind::Overwritten {
            return Err("another reading with the same device and time is stored, and a replay \
                        would overwrite it");
        }
        // A key of the greatest length may have been cut short, so it names no device.
        let key = stored.get_binary_generic("key").ok().filter(|key| key.len() < KEY_BYTES);
        Ok(Self {
            origin,
            bytes,
            reason,
            kind,
            is_part: stored.get_bool("isPart").unwrap_or_default(),
            topic: origin.get_str("topic").ok(),
            source: stored.get_str("source").ok(),
            headers: headers(stored),
            key: key.map(Vec::as_slice),
            millis: origin.get_datetime("timestamp").ok().map(|time| time.timestamp_millis()),
        })
    }

    /// The place in its broker of the first reading in its bytes.
    pub fn place(&self) -> Option<Origin> {
        let (partition, offset) = (self.origin.get_i32("partition"), self.origin.get_i64("offset"));
        let message = Origin::new(self.topic?, partition.ok()?, offset.ok()?);
        let is_whole = self.kind == LetterKind::WholeMessage;
        Some(message.after(if is_whole { 0 } else { self.origin.get_i32("item").ok()? as u32 }))
    }
}

/// The headers that apply to a letter's bytes. A part of a value has been decoded already, so the
/// value's schema no longer describes it.
fn headers(letter: &Document) -> Vec<(&str, Option<&Vec<u8>>)> {
    let is_part = letter.get_bool("isPart").unwrap_or_default();
    let stored = letter.get_array("headers").into_iter().flatten().filter_map(Bson::as_document);
    stored
        .filter_map(|it| Some((it.get_str("key").ok()?, it.get_binary_generic("value").ok())))
        .filter(|(key, _)| !(is_part && *key == VALUE_SCHEMA_HEADER))
        .collect()
}
