//! Commands and states as bytes: a format tag, a BSON document, and any bulk payload after it.
//! BSON names its fields, so a later version can add some and still read these.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const FORMAT: u8 = 1;

pub(crate) fn encode(header: &impl Serialize, payload: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = vec![FORMAT];
    bson::serialize_to_buffer(header, &mut bytes).map_err(|e| Error::Invalid(e.to_string()))?;
    bytes.reserve_exact(payload.len());
    bytes.extend_from_slice(payload);
    Ok(bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    let rest = match bytes.split_first() {
        Some((&FORMAT, rest)) => rest,
        Some((&other, _)) => return Err(sonde_engine::Error::UnknownFormat(other).into()),
        None => &[],
    };
    let (header, payload) = split_document(rest)?;
    Ok((bson::deserialize_from_slice(header).map_err(Error::storage)?, payload))
}

/// A record's header must be a document, and this makes one of any value.
#[derive(Serialize, Deserialize)]
struct Wrapped<T> {
    value: T,
}

pub(crate) fn wrap(value: &impl Serialize) -> Result<Bytes> {
    encode(&Wrapped { value }, &[]).map(Bytes::from)
}

pub(crate) fn unwrap<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(unwrap_first(bytes)?.0)
}

/// The value that `bytes` begin with, and what follows it.
pub(crate) fn unwrap_first<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    decode::<Wrapped<T>>(bytes).map(|(wrapped, rest)| (wrapped.value, rest))
}

/// Splits off the BSON document that `bytes` begin with.
pub(crate) fn split_document(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let len = bytes.first_chunk().map(|len| u32::from_le_bytes(*len) as usize);
    let parts = len.filter(|&len| len > 0).and_then(|len| bytes.split_at_checked(len));
    parts.ok_or_else(|| Error::storage("a record ends early"))
}
