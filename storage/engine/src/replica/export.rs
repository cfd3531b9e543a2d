//! A replica's contents as the pieces of a backup, and a new replica from those.
//!
//! Two replicas of a shard hold the same readings in different files, and compaction keeps rewriting
//! them. So a piece is described by its contents: an [`Extent`] bounds its devices and times, and has
//! a digest of its readings. The next export is given the last one's extents:
//!
//! 1. Each reading counts towards the first extent that bounds it.
//! 2. An extent whose digest comes out the same is *unchanged*: its piece has just those readings.
//! 3. All other readings go into new pieces.
//!
//! Readings arrive a little out of order, so the newest have pieces of their own. One that comes just too
//! late for a backup then has only those written again.

use std::collections::BTreeSet;

use rocksdb::WriteBatch;
use serde::{Deserialize, Serialize};
use sonde_model::{
    Batch, CollectionId, DeviceSet, HOUR_NANOS, Hour, OnConflict, Period, Point, Projection,
    TimeRange,
};

use super::{Replica, digest, expiry, purge};
use crate::codec::batch::{decode_batch, encode_batch};
use crate::codec::bytes::{Reader, put_bytes};
use crate::directory::Run;
use crate::error::{Error, Result};
use crate::read::{Blocks, Scan, Snapshot};
use crate::segment::SummarySegment;
use crate::store::keys::{self, Table};

/// A late reading has its whole piece written again, and each piece is an object in a store.
const MAX_PIECE_BYTES: usize = 4 << 20;
const MIN_PIECE_BYTES: usize = 1 << 20;
/// The newest readings are those of the last hundredth of a collection's time, and at most of a day.
const NEWEST_SHARE: i64 = 100;
const MAX_NEWEST_NANOS: i64 = 24 * HOUR_NANOS;
/// Importing flushes a head of this size.
const HEAD_BYTES: usize = 64 << 20;

/// Which readings a piece has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub collection: CollectionId,
    rule: OnConflict,
    /// Whether it has summary segments. Each block then counts as one reading, at its first time.
    pub is_expired: bool,
    /// In order of device and then time.
    first: (Point, i64),
    last: (Point, i64),
    pub time: TimeRange,
    /// The sum of the readings' hashes.
    digest: i64,
}

pub enum Exported {
    /// A page of everything but readings: the owner's state, and plain documents.
    State(Vec<u8>),
    Readings(Extent, Vec<u8>),
    /// The extent at this place among the last export's.
    Unchanged(usize),
}

impl Extent {
    fn contains(&self, device: &[u8], time: i64) -> bool {
        self.time.contains(time)
            && (self.first.0.as_bytes(), self.first.1) <= (device, time)
            && (device, time) <= (self.last.0.as_bytes(), self.last.1)
    }

    fn join(self, other: Self) -> Self {
        let (first, last) =
            (self.time.first.min(other.time.first), self.time.last.max(other.time.last));
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            time: TimeRange { first, last },
            digest: self.digest.wrapping_add(other.digest),
            ..self
        }
    }
}

/// The batches of a piece that has not expired.
pub fn decode_batches(piece: &[u8]) -> impl Iterator<Item = Result<Batch>> {
    let mut reader = Reader::new(piece);
    std::iter::from_fn(move || (!reader.rest().is_empty()).then(|| decode_batch(reader.bytes()?)))
}

/// Returns false to stop the export.
type Sink<'a> = &'a mut dyn FnMut(Exported) -> bool;

fn emit(sink: Sink<'_>, exported: Exported) -> Result<()> {
    sink(exported).then_some(()).ok_or(Error::Cancelled)
}

impl Replica {
    /// For a replica that nothing else uses. Unchanged extents come before their collection's new ones,
    /// and the next export needs them all in this order.
    pub fn export(&self, previous: &[Extent], sink: Sink<'_>) -> Result<()> {
        let mut snapshot = self.snapshot();
        snapshot.view = snapshot.view.uncached();
        export_state(&snapshot, sink)?;
        for collection in purge::collections_in(&snapshot.view, Table::Directory)? {
            let runs = Run::list(&snapshot.view, collection, Hour::ALL)?;
            let rule =
                runs.iter().find(|run| !run.is_expired).map(|run| run.rule).unwrap_or_default();
            let newest_from = newest_from(&runs);
            drop(runs);
            let previous = previous.iter().enumerate().filter(|it| it.1.collection == collection);
            let mut export = Export {
                snapshot: &snapshot,
                collection,
                rule,
                newest_from,
                previous: previous.collect(),
                all: DeviceSet::all(),
            };
            export.previous.retain(|(_, extent)| extent.is_expired || extent.rule == rule);
            export.run(sink)?;
        }
        Ok(())
    }

    /// Adds an [`Exported::State`] to a new replica. All of them come before any readings.
    pub fn import_state(&self, page: &[u8]) -> Result<()> {
        let (mut reader, mut commit) = (Reader::new(page), WriteBatch::default());
        while !reader.rest().is_empty() {
            commit.put(reader.bytes()?, reader.bytes()?);
        }
        self.store.write(commit)
    }

    /// Adds an [`Exported::Readings`].
    pub fn import_readings(&self, extent: &Extent, piece: &[u8]) -> Result<()> {
        let flush_if_full = || match self.head_load().active_bytes {
            HEAD_BYTES.. => self.flush_import(),
            _ => Ok(()),
        };
        if extent.is_expired {
            self.write_summary_segments(extent.collection, SummarySegment::decode_all(piece)?);
            return flush_if_full();
        }
        decode_batches(piece).try_for_each(|batch| {
            self.write_readings(extent.collection, extent.rule, &batch?);
            flush_if_full()
        })
    }

    /// Makes all that was imported durable.
    pub fn flush_import(&self) -> Result<()> {
        let state = self.flushed_state()?.ok_or(Error::Corrupt("readings with no state"))?;
        self.flush(self.freeze(), &state)
    }
}

fn newest_from(runs: &[Run]) -> i64 {
    let times = || runs.iter().flat_map(|run| &run.segments).map(|it| it.time);
    let first = times().map(|it| it.first).min().unwrap_or(0);
    let last = times().map(|it| it.last).max().unwrap_or(0);
    last.saturating_sub(MAX_NEWEST_NANOS.min(last.saturating_sub(first) / NEWEST_SHARE))
}

/// Pages end where their keys' hashes say, so a change to one document changes one page.
fn export_state(snapshot: &Snapshot<'_>, sink: Sink<'_>) -> Result<()> {
    let (view, mut page) = (&snapshot.view, Vec::new());
    let put = |page: &mut Vec<u8>, key: &[u8], value: &[u8]| {
        [key, value].into_iter().for_each(|bytes| put_bytes(page, bytes));
    };
    put(&mut page, keys::STATE, &view.get(keys::STATE)?.ok_or(Error::Corrupt("no state"))?);
    for collection in purge::collections_in(view, Table::Expiries)? {
        // The new replica's sequences begin again at 0.
        let (key, value) = expiry::entry(collection, 0, expiry::stored(view, collection)?);
        put(&mut page, &key, &value);
    }
    emit(sink, Exported::State(std::mem::take(&mut page)))?;
    for table in [Table::Documents, Table::StatePages] {
        let (mut entries, mut collection) = (view.segments(table.bounds()), None);
        while let Some((key, value)) = entries.peek()? {
            let is_next_collection =
                collection.replace(keys::collection(key)?) != Some(keys::collection(key)?);
            let is_boundary = digest::of_bytes(key) as usize % MIN_PIECE_BYTES
                < key.len() + value.len()
                || (is_next_collection && page.len() >= MIN_PIECE_BYTES / 64);
            if !page.is_empty() && (is_boundary || page.len() >= MAX_PIECE_BYTES) {
                emit(sink, Exported::State(std::mem::take(&mut page)))?;
            }
            put(&mut page, key, value);
            entries.advance();
        }
        if !page.is_empty() {
            emit(sink, Exported::State(std::mem::take(&mut page)))?;
        }
    }
    Ok(())
}

/// The export of one collection's readings.
struct Export<'a> {
    snapshot: &'a Snapshot<'a>,
    collection: CollectionId,
    rule: OnConflict,
    newest_from: i64,
    /// Its extents in the last export, each with its place there.
    previous: Vec<(usize, &'a Extent)>,
    all: DeviceSet,
}

/// Readings or expired blocks: each one's device, time and hash.
struct Rows<'a> {
    is_expired: bool,
    identity: &'a dyn Fn(usize) -> (&'a [u8], i64),
    hashes: Vec<u64>,
}

impl Export<'_> {
    fn run(&self, sink: Sink<'_>) -> Result<()> {
        let periods = self.snapshot.periods(self.collection, TimeRange::ALL)?;
        let mut digests = vec![0_u64; self.previous.len()];
        // For each period, the extents that its readings count towards. `None` is for no extent.
        let mut counted = Vec::new();
        for &period in &periods {
            counted.push(match self.near(period) {
                near if near.is_empty() => BTreeSet::from([None]),
                near => self.add_digests(period, &near, &mut digests)?,
            });
        }
        let is_unchanged = |at: usize| digests[at] as i64 == self.previous[at].1.digest;
        for at in (0..digests.len()).filter(|&at| is_unchanged(at)) {
            emit(sink, Exported::Unchanged(self.previous[at].0))?;
        }
        let is_new = |owner: Option<usize>| owner.is_none_or(|at| !is_unchanged(at));
        let mut pieces = <[Pieces; 3]>::default();
        for (period, owners) in periods.into_iter().zip(counted) {
            if owners.into_iter().any(is_new) {
                self.write_period(period, &is_new, &mut pieces, sink)?;
            }
        }
        pieces.iter_mut().try_for_each(|pieces| pieces.earlier.emit(sink))
    }

    /// The places in `previous` of the extents that may bound readings of a period.
    fn near(&self, period: Period) -> Vec<usize> {
        (0..self.previous.len())
            .filter(|&at| self.previous[at].1.time.overlaps(period.time()))
            .collect()
    }

    fn scan(&self, period: Period) -> Result<Scan<'_>> {
        self.snapshot.scan(self.collection, period, &self.all, TimeRange::ALL, &Projection::All)
    }

    /// For each row, the first of the `near` extents that bounds it.
    fn owners(&self, rows: &Rows<'_>, near: &[usize]) -> Vec<Option<usize>> {
        let Some(last) = rows.hashes.len().checked_sub(1) else { return Vec::new() };
        let (first, last) = ((rows.identity)(0).0, (rows.identity)(last).0);
        let near =
            Vec::from_iter(near.iter().map(|&at| (at, self.previous[at].1)).filter(|(_, it)| {
                it.is_expired == rows.is_expired
                    && it.first.0.as_bytes() <= last
                    && first <= it.last.0.as_bytes()
            }));
        let owner =
            |(device, time)| near.iter().find(|it| it.1.contains(device, time)).map(|it| it.0);
        (0..rows.hashes.len()).map(rows.identity).map(owner).collect()
    }

    fn add_digests(
        &self,
        period: Period,
        near: &[usize],
        digests: &mut [u64],
    ) -> Result<BTreeSet<Option<usize>>> {
        let mut counted = BTreeSet::new();
        let mut add = |rows: Rows<'_>| {
            let mut owners = self.owners(&rows, near);
            for (at, hash) in
                owners.iter().zip(rows.hashes).filter_map(|(at, hash)| Some(((*at)?, hash)))
            {
                digests[at] = digests[at].wrapping_add(hash);
            }
            owners.dedup();
            counted.extend(owners);
        };
        for blocks in self.scan(period)? {
            let blocks = blocks?;
            if blocks.are_expired() {
                let identity = |at| (blocks.device(at), blocks.time(at).first);
                add(Rows {
                    is_expired: true,
                    identity: &identity,
                    hashes: digest::of_expired(&blocks)?,
                });
            } else {
                let batch = blocks.extract()?;
                let identity = |row| batch.identity(row);
                add(Rows {
                    is_expired: false,
                    identity: &identity,
                    hashes: digest::of_readings(&batch),
                });
            }
        }
        Ok(counted)
    }

    /// The rows within `time` that go into a new piece, and their extent.
    fn select(
        &self,
        rows: &Rows<'_>,
        owners: &[Option<usize>],
        time: TimeRange,
        is_new: &dyn Fn(Option<usize>) -> bool,
    ) -> Option<(Vec<u32>, Extent)> {
        let is_wanted = |row: usize| is_new(owners[row]) && time.contains((rows.identity)(row).1);
        let new = Vec::from_iter((0..owners.len() as u32).filter(|&row| is_wanted(row as usize)));
        let position = |row: &u32| {
            let (device, time) = (rows.identity)(*row as usize);
            (Point::from_bytes(device), time)
        };
        let times = || new.iter().map(|&row| (rows.identity)(row as usize).1);
        let extent = Extent {
            collection: self.collection,
            rule: self.rule,
            is_expired: rows.is_expired,
            first: position(new.first()?),
            last: position(new.last()?),
            time: TimeRange { first: times().min()?, last: times().max()? },
            digest: new.iter().map(|&row| rows.hashes[row as usize]).fold(0, u64::wrapping_add)
                as i64,
        };
        Some((new, extent))
    }

    /// Readings come in order of device and time, so that the pieces' extents do not overlap.
    fn write_period(
        &self,
        period: Period,
        is_new: &dyn Fn(Option<usize>) -> bool,
        [raw, newest, expired]: &mut [Pieces; 3],
        sink: Sink<'_>,
    ) -> Result<()> {
        let (mut scan, near) = (self.scan(period)?, self.near(period));
        while let Some(batch) = scan.next_merged()? {
            let identity = |row| batch.identity(row);
            let rows = Rows {
                is_expired: false,
                identity: &identity,
                hashes: digest::of_readings(&batch),
            };
            let owners = self.owners(&rows, &near);
            for (pieces, time) in [
                (
                    &mut *raw,
                    TimeRange { last: self.newest_from.saturating_sub(1), ..TimeRange::ALL },
                ),
                (&mut *newest, TimeRange { first: self.newest_from, ..TimeRange::ALL }),
            ] {
                if let Some((new, extent)) = self.select(&rows, &owners, time, is_new) {
                    let mut bytes = Vec::new();
                    put_bytes(&mut bytes, &encode_batch(&batch.take(&new, &Projection::All)));
                    pieces.add(Piece(Some(extent), bytes), sink)?;
                }
            }
        }
        for blocks in scan {
            let blocks: Blocks<'_> = blocks?;
            let identity = |at| (blocks.device(at), blocks.time(at).first);
            let rows = Rows {
                is_expired: true,
                identity: &identity,
                hashes: digest::of_expired(&blocks)?,
            };
            if let Some((new, extent)) =
                self.select(&rows, &self.owners(&rows, &near), TimeRange::ALL, is_new)
            {
                let new = Vec::from_iter(new.into_iter().map(|at| blocks.selected[at as usize]));
                let mut bytes = Vec::new();
                blocks.segment.summary_segment(&new, |_, _| true)?.encode(&mut bytes);
                expired.add(Piece(Some(extent), bytes), sink)?;
            }
        }
        [raw, newest, expired].into_iter().try_for_each(|pieces| pieces.end_period(sink))
    }
}

#[derive(Default)]
struct Piece(Option<Extent>, Vec<u8>);

impl Piece {
    fn append(&mut self, Self(extent, bytes): Self) {
        self.0 = self.0.take().into_iter().chain(extent).reduce(Extent::join);
        self.1.extend(bytes);
    }

    fn emit(&mut self, sink: Sink<'_>) -> Result<()> {
        let Self(extent, bytes) = std::mem::take(self);
        extent.map_or(Ok(()), |extent| emit(sink, Exported::Readings(extent, bytes)))
    }
}

/// A piece has several whole periods, or a part of one. Any other would overlap its neighbour.
#[derive(Default)]
struct Pieces {
    earlier: Piece,
    current: Piece,
    /// Whether a part of the current period has been emitted.
    is_cut: bool,
}

impl Pieces {
    fn add(&mut self, more: Piece, sink: Sink<'_>) -> Result<()> {
        self.current.append(more);
        if self.current.1.len() >= MAX_PIECE_BYTES {
            self.is_cut = true;
            self.earlier.emit(sink)?;
            self.current.emit(sink)?;
        }
        Ok(())
    }

    fn end_period(&mut self, sink: Sink<'_>) -> Result<()> {
        self.earlier.append(std::mem::take(&mut self.current));
        if std::mem::take(&mut self.is_cut) || self.earlier.1.len() >= MIN_PIECE_BYTES {
            self.earlier.emit(sink)?;
        }
        Ok(())
    }
}
