//! Makes dead letters.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};
use sonde_model::value;

use crate::decode::{KEY_SCHEMA_HEADER, Rejection, VALUE_SCHEMA_HEADER};

/// A long array of bad items would otherwise make dead letters a thousand times its size.
const LETTERS_PER_RECORD: usize = 100;
/// Ends the reason of a record's last letter, if that holds the whole message in place of more.
pub(super) const WHOLE_MESSAGE: &str = "this is the whole message)";
// The limits below keep a letter small enough to store, or it would stop its source for good.
const REASON_CHARS: usize = 2000;
const PIECE_BYTES: usize = 15 << 20;
pub(super) const KEY_BYTES: usize = 64 << 10;
/// The headers that name a schema may take as much again.
const HEADERS_BYTES: usize = 64 << 10;
/// What even an empty header takes as BSON.
const HEADER_OVERHEAD: usize = 32;

/// The letters for what was rejected in a broker's message. `origin` gives the `_id` for an item.
pub fn of_record(
    key: &[u8],
    value: &[u8],
    headers: &[(String, Option<Vec<u8>>)],
    mut rejections: Vec<Rejection>,
    origin: impl Fn(u32) -> Document,
) -> Vec<Document> {
    if rejections.len() > LETTERS_PER_RECORD {
        let others = rejections.len() - LETTERS_PER_RECORD;
        rejections.truncate(LETTERS_PER_RECORD);
        let last = &mut rejections[LETTERS_PER_RECORD - 1];
        last.reason += &format!(" ({others} more were rejected; {WHOLE_MESSAGE}");
        last.bytes = value.to_vec();
    }
    let headers = stored_headers(headers);
    let letter = |Rejection { item, reason, bytes, .. }| {
        let origin = origin(item);
        let mut letter = doc! {
            "_id": &origin,
            "topic": origin.get("topic"),
            "partition": origin.get("partition"),
            "offset": origin.get("offset"),
            "reason": format!("{reason:.REASON_CHARS$}"),
            "length": bytes.len() as i64,
        };
        if let Ok(text) = str::from_utf8(&bytes) {
            letter.insert("preview", format!("{text:.200}"));
        }
        if !key.is_empty() {
            letter.insert("key", binary(&key[..key.len().min(KEY_BYTES)]));
        }
        if !headers.is_empty() {
            letter.insert("headers", headers.clone());
        }
        if bytes != value {
            letter.insert("isPart", true);
        }
        letter.insert("bytes", binary(bytes));
        letter
    };
    rejections.into_iter().map(letter).collect()
}

/// The headers in their order, without any that would pass the limit.
fn stored_headers(headers: &[(String, Option<Vec<u8>>)]) -> Vec<Document> {
    let mut stored = Vec::new();
    let mut total = 0;
    for (key, value) in headers {
        let size = HEADER_OVERHEAD + key.len() + value.as_ref().map_or(0, Vec::len);
        let names_schema = [KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER].contains(&key.as_str());
        if total + size <= if names_schema { 2 * HEADERS_BYTES } else { HEADERS_BYTES } {
            stored.push(doc! { "key": key, "value": value.clone().map(binary) });
            total += size;
        }
    }
    stored
}

/// The letter for a migrated document, or for an item of one.
pub fn of_document(origin: Document, bytes: &[u8], reason: &str) -> Document {
    let mut letter =
        doc! { "_id": origin, "reason": format!("{reason:.1000}"), "length": bytes.len() as i64 };
    if let Ok(parsed) = value::parse_document(bytes) {
        let text = Bson::from(parsed).into_relaxed_extjson().to_string();
        letter.insert("preview", format!("{text:.200}"));
    }
    letter.insert("bytes", binary(bytes));
    letter
}

/// The documents that store a letter. A long one becomes several, which differ in their `bytes`,
/// and follow each other in order of `_id`.
pub fn into_pieces(mut letter: Document) -> Vec<Document> {
    let whole = letter.get_binary_generic_mut("bytes").ok().filter(|it| it.len() > PIECE_BYTES);
    let Some(whole) = whole.map(std::mem::take) else { return vec![letter] };
    let piece = |(number, bytes): (usize, &[u8])| {
        let mut piece = letter.clone();
        if let (1.., Ok(id)) = (number, piece.get_document_mut("_id")) {
            id.insert("piece", number as i32);
        }
        piece.insert("bytes", binary(bytes));
        piece.insert("continues", (number + 1) * PIECE_BYTES < whole.len());
        piece
    };
    whole.chunks(PIECE_BYTES).enumerate().map(piece).collect()
}

fn binary(bytes: impl Into<Vec<u8>>) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() }
}
