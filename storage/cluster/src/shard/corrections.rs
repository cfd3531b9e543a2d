//! Updates or deletes of readings, as they travel: compare and set, in columns.

use std::collections::BTreeMap;

use bson::Document;
use serde::{Deserialize, Serialize};
use sonde_engine::{decode_batch, encode_batch};
use sonde_model::{
    BUCKET_NANOS, Batch, BatchBuilder, Field, HOUR_NANOS, Hour, Kind, Path, Projection,
    ReadingsSpec,
};

use crate::error::{Error, Result};
use crate::record;

/// A builder is full at any of these. Applying its entry then holds other writes up only briefly.
const MAX_ROWS: usize = 1 << 15;
const MAX_BYTES: usize = 8 << 20;
const MAX_COLUMNS: usize = 4096;
const MAX_READING_BYTES: usize = 16 << 20;

/// A device's key and a time in nanoseconds.
pub type Identity = (Vec<u8>, i64);

/// The readings that one device has in one hour. Corrections rewrite these whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct DeviceHour {
    pub hour: Hour,
    pub device: bytes::Bytes,
}

/// Some of the five-minute buckets of one device's hour.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Buckets {
    pub of: DeviceHour,
    /// The [`Self::bit`] of each.
    pub bits: u16,
}

impl Buckets {
    /// Stands for the bucket that holds a time.
    pub fn bit(time: i64) -> u16 {
        1 << (time.rem_euclid(HOUR_NANOS) / BUCKET_NANOS)
    }
}

/// Changes to readings, each of which is made only if its reading is as its maker saw it.
pub struct Corrections {
    /// Each reading's device and time, and in the one column a digest of what it must hold.
    pub(crate) expected: Batch,
    /// What each becomes, row for row. `None` deletes them.
    pub(crate) written: Option<Batch>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    expected_bytes: u32,
}

impl Corrections {
    /// Inserts each reading, unless there is one with its device and time.
    pub(crate) fn inserting(readings: Batch) -> Self {
        let (mut builder, none) =
            (CorrectionsBuilder::default(), Self::digest_of(&Document::new()));
        for row in 0..readings.len() {
            builder.expect(readings.identity(row), none.unwrap_or_default());
        }
        Self { expected: builder.expected.into_batch(), written: Some(readings) }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut payload = encode_batch(&self.expected);
        let header = Header { expected_bytes: payload.len() as u32 };
        payload.extend(self.written.iter().flat_map(encode_batch));
        record::encode(&header, &payload)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (Header { expected_bytes }, payload) = record::decode(bytes)?;
        let (expected, written) = payload.split_at(payload.len().min(expected_bytes as usize));
        let written = (!written.is_empty()).then(|| decode_batch(written)).transpose()?;
        Ok(Self { expected: decode_batch(expected)?, written })
    }

    pub(crate) fn take(&self, rows: &[u32]) -> Self {
        let take = |batch: &Batch| batch.take(rows, &Projection::All);
        Self { expected: take(&self.expected), written: self.written.as_ref().map(take) }
    }

    /// The rows in each device-hour.
    pub(crate) fn by_device_hour(&self) -> BTreeMap<DeviceHour, Vec<u32>> {
        let mut rows = BTreeMap::<_, Vec<u32>>::new();
        for row in 0..self.expected.len() {
            let (device, time) = self.expected.identity(row);
            rows.entry((Hour::of(time), device)).or_default().push(row as u32);
        }
        let owned = |((hour, device), rows): ((Hour, &[u8]), _)| {
            (DeviceHour { hour, device: device.to_vec().into() }, rows)
        };
        rows.into_iter().map(owned).collect()
    }

    /// The digest of the reading that a row is to change.
    pub(super) fn digest(&self, row: usize) -> Option<i64> {
        self.expected.columns.first()?.cell(row)
    }

    /// The rows that expect no reading at their device and time, which an empty one stands for.
    pub(super) fn inserts(&self) -> impl Iterator<Item = usize> {
        let none = Self::digest_of(&Document::new());
        (0..self.expected.len()).filter(move |&row| self.digest(row) == none)
    }

    pub(super) fn digest_of(reading: &Document) -> Option<i64> {
        reading.to_vec().ok().map(|bytes| digest(&bytes))
    }
}

/// It takes deletes or replacements, not both, and no reading twice. Readings that share a device
/// and time belong in one builder, or the result for one could be taken for another.
#[derive(Default)]
pub struct CorrectionsBuilder {
    expected: BatchBuilder,
    written: BatchBuilder,
    bytes: usize,
}

impl CorrectionsBuilder {
    /// Replaces or deletes `old`, which is the reading as an export gives it, but with its time as a
    /// date. `new` must have the same device, time and origin. Returns false, and adds nothing, if
    /// it is `old` again. An empty `old` inserts `new`, if no reading has its device and time.
    pub fn push(
        &mut self,
        (device, time): &Identity,
        old: &Document,
        new: Option<&Document>,
        spec: &ReadingsSpec,
    ) -> Result<bool> {
        let before = encode(old)?;
        if let Some(new) = new {
            let after = encode(new)?;
            if before == after {
                return Ok(false);
            } else if after.len() > MAX_READING_BYTES {
                return Err(Error::Invalid(
                    "a reading would be larger than 16 MiB; add less".into(),
                ));
            }
            let pushed = self.written.push_document(new, *time, spec);
            pushed.map_err(|error| Error::Invalid(error.to_string()))?;
            self.bytes += after.len();
        }
        self.expect((device, *time), digest(&before));
        Ok(true)
    }

    fn expect(&mut self, (device, time): (&[u8], i64), digest: i64) {
        let field = self.expected.field(&Field { path: Path::dotted("digest"), kind: Kind::Int64 });
        let shape = self.expected.shape(&[field]);
        let key = self.expected.device(device);
        self.expected.push(key, time, shape, &[(field, digest)]);
        self.bytes += device.len();
    }

    pub fn is_full(&self) -> bool {
        self.expected.batch().len() >= MAX_ROWS
            || self.bytes >= MAX_BYTES
            || self.written.batch().columns.len() >= MAX_COLUMNS
    }

    /// `None` if nothing was added.
    pub fn finish(self, spec: &ReadingsSpec) -> Option<Corrections> {
        let written = Some(self.written.finish(spec.shard_key)).filter(|it| !it.is_empty());
        let expected = self.expected.into_batch();
        (!expected.is_empty()).then_some(Corrections { expected, written })
    }
}

fn encode(reading: &Document) -> Result<Vec<u8>> {
    reading.to_vec().map_err(|error| Error::Invalid(error.to_string()))
}

/// It is in the log, so it must be the same in every release.
fn digest(bytes: &[u8]) -> i64 {
    u128::from_le_bytes(md5::compute(bytes).0) as i64
}
