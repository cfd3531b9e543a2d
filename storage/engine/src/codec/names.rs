//! Dictionaries and field descriptions.

use sonde_model::{Dictionary, Field, Kind, Mark, Path};

use super::bytes::{MAX_VALUES, Reader, put_bytes, put_count, put_section};
use super::integers;
use crate::error::{Error, Result, ensure};

/// Stores each entry as the length that it shares with the one before, and the rest.
pub(crate) fn encode_dictionary(dictionary: &Dictionary, out: &mut Vec<u8>) {
    let mut shared = Vec::new();
    let mut rests = Vec::new();
    put_count(out, dictionary.len());
    put_section(out, |out| {
        let mut previous: &[u8] = &[];
        for entry in dictionary.iter() {
            let same = entry.iter().zip(previous).take_while(|(a, b)| a == b).count();
            out.extend_from_slice(&entry[same..]);
            shared.push(same as i64);
            rests.push((entry.len() - same) as i64);
            previous = entry;
        }
    });
    integers::encode(&shared, out);
    integers::encode(&rests, out);
}

pub(crate) fn decode_dictionary(reader: &mut Reader) -> Result<Dictionary> {
    let count = reader.count()?;
    // A distinct entry takes at least a bit. The directory repeats entries, but more bytes follow it.
    ensure(count <= 8 * reader.rest().len(), "a dictionary has more entries than bits")?;
    let bytes = reader.bytes()?;
    let shared = integers::decode(reader, count)?;
    let rests = integers::decode(reader, count)?;
    let total = shared.iter().fold(bytes.len(), |sum, &it| sum.saturating_add(it as usize));
    let heap_bytes = total.saturating_add(Dictionary::ENTRY_BYTES * count);
    ensure(heap_bytes <= 8 * MAX_VALUES, "a dictionary is too large")?;
    let lengths = shared.into_iter().zip(rests).map(|(same, rest)| (same as usize, rest as usize));
    Dictionary::from_prefixes(lengths, bytes, total).ok_or(Error::Corrupt("a name is too long"))
}

/// A kind's tag is its place here; a device field's is `DEVICE` plus its index.
const KINDS: [Kind; 17] = [
    Kind::Double,
    Kind::Int32,
    Kind::Int64,
    Kind::Bool,
    Kind::Date,
    Kind::Null,
    Kind::String,
    Kind::Other,
    Kind::Time,
    Kind::ReplacedScalar,
    Kind::Mark(Mark::ReplacesAll),
    Kind::Mark(Mark::ReplacesOthers),
    Kind::Mark(Mark::Import),
    Kind::Mark(Mark::Partition),
    Kind::Mark(Mark::Offset),
    Kind::Mark(Mark::Item),
    Kind::Missing,
];
const DEVICE: u8 = 0x80;

pub(crate) fn encode_field(field: &Field, out: &mut Vec<u8>) {
    out.push(match field.kind {
        Kind::Device(index) => DEVICE | index,
        kind => KINDS.iter().take_while(|known| **known != kind).count() as u8,
    });
    put_bytes(out, field.path.joined().as_bytes());
}

pub(crate) fn decode_field(reader: &mut Reader) -> Result<Field> {
    let kind = match reader.byte()? {
        tag @ DEVICE.. => Kind::Device(tag - DEVICE),
        tag => *KINDS.get(usize::from(tag)).ok_or(Error::Corrupt("an unknown field type"))?,
    };
    let path = str::from_utf8(reader.bytes()?);
    Ok(Field { path: Path::from_joined(path.map_err(|_| Error::Corrupt("a bad name"))?), kind })
}
