//! A Kafka record's headers, as a dead letter keeps them: an array of `{key, value}`.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};

use crate::decode::{KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER};

/// How much of the headers is kept. Those that name a schema may take as much again.
const HEADERS_BYTES: usize = 64 << 10;
/// What even an empty header takes as BSON.
const HEADER_OVERHEAD: usize = 32;

/// The headers in their order, without any that would pass the limit.
pub(crate) fn stored_headers(headers: &[(String, Option<Vec<u8>>)]) -> Vec<Bson> {
    let (mut stored, mut total) = (Vec::new(), 0);
    for (key, value) in headers {
        let size = HEADER_OVERHEAD + key.len() + value.as_ref().map_or(0, Vec::len);
        let names_schema = [KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER].contains(&key.as_str());
        if total + size <= if names_schema { 2 * HEADERS_BYTES } else { HEADERS_BYTES } {
            let value =
                value.clone().map(|bytes| Binary { subtype: BinarySubtype::Generic, bytes });
            stored.push(doc! { "key": key, "value": value }.into());
            total += size;
        }
    }
    stored
}

/// The headers that apply to a letter's bytes. A part of a value has been decoded already, so the
/// value's schema no longer describes it.
pub(super) fn read_headers(letter: &Document) -> Vec<(&str, Option<&Vec<u8>>)> {
    let is_part = letter.get_bool("isPart").unwrap_or_default();
    let stored = letter.get_array("headers").into_iter().flatten().filter_map(Bson::as_document);
    stored
        .filter_map(|it| Some((it.get_str("key").ok()?, it.get_binary_generic("value").ok())))
        .filter(|(key, _)| !(is_part && *key == VALUE_SCHEMA_HEADER))
        .collect()
}
