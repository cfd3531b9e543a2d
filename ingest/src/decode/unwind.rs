//! A message that holds an array of readings. Each item is written out as a reading of its own,
//! in the message's format, so it keeps every digit and takes the fast paths.

use bson::RawDocument;
use foldhash::HashSet;
use sonde_model::value::InvalidBson;

use super::error::{DecodeError, Result};
use super::json;
use super::reshape::{self, Item, Reshape};

/// Each item repeats its message's other fields, so a small message can make a great deal.
const MAX_UNWOUND_BYTES: usize = 64 << 20;
/// What even an empty item costs.
const ITEM_BYTES: usize = 64;

/// A field's name, and its value's text.
type Member<'t> = (String, &'t [u8]);

/// A JSON message, taken apart.
struct SplitMessage<'t> {
    /// The fields beside the array: each one's name, and its text as `"name":value`.
    shared: Vec<(String, Vec<u8>)>,
    items: Vec<&'t [u8]>,
}

/// Gives `each` the items of the array at `path` in a JSON object, or says why there are none.
/// With `shares_id`, an item that has no `_id` gets the object's.
pub(super) fn json(
    object: &[u8],
    path: &str,
    shares_id: bool,
    mut each: impl FnMut(Item<'_>),
) -> Result {
    let split = split(object, path)?.ok_or_else(|| DecodeError::NoArray(path.into()))?;
    let SplitMessage { mut shared, items } = split;
    shared.retain(|(name, _)| name != "_id" || shares_id);
    check_growth(shared.iter().map(|(_, text)| text.len()).sum(), items.len())?;
    let mut reading = Vec::new();
    for item in items {
        let Ok(own) = json::members(item) else {
            each(Err((item, DecodeError::ItemNotDocument(path.into()))));
            continue;
        };
        let hidden: HashSet<&str> = own.iter().map(|(name, _)| name.as_str()).collect();
        reading.clear();
        reading.push(b'{');
        for (_, field) in shared.iter().filter(|(name, _)| !hidden.contains(name.as_str())) {
            reading.extend(field);
            reading.push(b',');
        }
        reading.pop_if(|last| *last == b',' && own.is_empty());
        reading.extend(&item[1..]);
        each(Ok(&reading));
    }
    Ok(())
}

/// As [`json`], for one BSON document.
pub(super) fn bson(
    bytes: &[u8],
    path: String,
    shares_id: bool,
    each: impl FnMut(Item<'_>),
) -> Result {
    let bucket = RawDocument::from_bytes(bytes).map_err(InvalidBson::from)?;
    if let Some(items) = reshape::array_at(bucket, &path).map_err(InvalidBson::from)? {
        let count = items.into_iter().take_while(Result::is_ok).count();
        check_growth(bytes.len() - items.as_bytes().len(), count)?;
    }
    Reshape { keeps_id: true, shares_id, unwind: Some(path) }.apply(bucket, &mut Vec::new(), each);
    Ok(())
}

fn check_growth(shared_bytes: usize, items: usize) -> Result<(), String> {
    if (shared_bytes + ITEM_BYTES).saturating_mul(items) > MAX_UNWOUND_BYTES {
        return Err(format!(
            "the message's other fields, repeated for each of its items, come to more \
             than {} MiB; send fewer items at once",
            MAX_UNWOUND_BYTES >> 20
        ));
    }
    Ok(())
}

/// `None` if there is no array at the dotted path. Of repeated keys, the last counts.
fn split<'t>(object: &'t [u8], path: &str) -> Result<Option<SplitMessage<'t>>> {
    let (first, below) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(b)));
    let members = json::members(object)?;
    let Some(at) = members.iter().rposition(|(name, _)| name == first) else { return Ok(None) };
    let (items, rest) = match (below, members[at].1) {
        // One more than may be unwound is enough to refuse the message.
        (None, array @ [b'[', ..]) => {
            (json::items(array, MAX_UNWOUND_BYTES / ITEM_BYTES + 1)?, None)
        }
        (Some(below), inner @ [b'{', ..]) => {
            let Some(SplitMessage { shared, items }) = split(inner, below)? else {
                return Ok(None);
            };
            let fields: Vec<_> = shared.into_iter().map(|(_, text)| text).collect();
            (items, Some([b"{", &fields.join(&b',')[..], b"}"].concat()))
        }
        _ => return Ok(None),
    };
    let field = |(nth, (name, value)): (usize, Member<'_>)| {
        let value = if name == first { rest.as_deref().filter(|_| nth == at)? } else { value };
        let key = serde_json::Value::from(name.as_str()).to_string();
        Some((name, [key.as_bytes(), b":", value].concat()))
    };
    Ok(Some(SplitMessage {
        shared: members.into_iter().enumerate().filter_map(field).collect(),
        items,
    }))
}
