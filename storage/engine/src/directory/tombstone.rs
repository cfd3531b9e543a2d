//! Deletes a region of a collection: for readers at once, and from the disk at the next compaction.

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, KeyRange, Point, Region, ShardKey};

use super::Run;
use crate::codec::bytes::{FORMAT, Reader, put_bytes, put_count, put_varint};
use crate::error::{Error, Result};
use crate::store::View;
use crate::store::keys::Table;

pub(crate) struct RangeTombstone {
    /// It hides `region` in the runs of a lower sequence. Later writes to the region count.
    pub sequence: u64,
    pub region: Region,
}

impl RangeTombstone {
    pub fn list(view: &View, collection: CollectionId) -> Result<Vec<Self>> {
        let bounds = Table::Tombstones.collection_bounds(collection);
        view.range(bounds).map_all(|_, value| Self::decode(value))
    }

    /// The regions that any of `tombstones` hides in a run.
    pub fn hiding<'a>(
        tombstones: &'a [Self],
        run: &Run,
    ) -> impl Iterator<Item = &'a Region> + use<'a> {
        let sequence = run.sequence;
        tombstones.iter().filter(move |it| sequence < it.sequence).map(|it| &it.region)
    }

    pub fn key(&self, collection: CollectionId) -> Vec<u8> {
        Table::Tombstones.key(collection, &self.sequence.to_be_bytes())
    }

    pub fn store(&self, collection: CollectionId, commit: &mut WriteBatch) {
        let mut out = vec![FORMAT];
        put_varint(&mut out, self.sequence);
        put_count(&mut out, self.region.key() as usize);
        put_count(&mut out, self.region.ranges().len());
        for range in self.region.ranges() {
            put_bytes(&mut out, range.min.as_bytes());
            put_bytes(&mut out, range.max.as_bytes());
        }
        commit.put(self.key(collection), out);
    }

    fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = Reader::tagged(value)?;
        let sequence = reader.varint()?;
        let key =
            *ShardKey::ALL.get(reader.count()?).ok_or(Error::Corrupt("an unknown shard key"))?;
        let count = reader.count()?;
        let mut point = || reader.bytes().map(Point::from_bytes);
        let ranges = (0..count).map(|_| Ok(KeyRange { min: point()?, max: point()? }));
        Ok(Self { sequence, region: Region::new(key, ranges.collect::<Result<_>>()?) })
    }
}
