//! Cuts some devices' readings into pieces, a period at a time, and adds them to the accumulators.

use std::rc::Rc;

use bson::DateTime;
use sonde_engine::Blocks;
use sonde_model::{DeviceSet, Hour, KeyRange, MILLI_NANOS, Period, Width, key};

use super::{Side, columns, summarised};
use crate::accumulator::States;
use crate::error::Result;
use crate::memory::Reservation;
use crate::plan::ScanSpec;
use crate::scan::aggregate::{Contributions, End, add_runs};
use crate::scan::rank::Ranker;
use crate::scan::stats::RawReason;
use crate::scan::summary_view::{BlockSlice, SummaryView};
use crate::scan::table::Table;
use crate::scan::{Scan, device_document};
use crate::stage::resample::{Piece, Resample};
use crate::value::{Scalar, millis};
use crate::vector::{Run, loops};

/// What a piece costs, in readings decoded.
const PIECE_COST: usize = 50;

pub(super) struct Device<'a> {
    pub key: &'a [u8],
    /// Its first and last hour.
    pub hours: (Hour, Hour),
    /// Whether other shards may have some of its readings.
    pub is_split: bool,
    /// In order, between two reads of a period.
    pub pieces: Vec<Piece>,
    /// On each [`Side`] of the range, the nearest time of expired readings whose summary is not enough.
    pub unreadable: [Option<i64>; 2],
    /// Why its last summary that was not enough was not.
    raw_reason: Option<RawReason<'a>>,
}

impl<'a> Device<'a> {
    pub fn new(key: &'a [u8], hours: (Hour, Hour)) -> Self {
        Self {
            key,
            hours,
            is_split: false,
            pieces: Vec::new(),
            unreadable: [None; 2],
            raw_reason: None,
        }
    }

    pub fn range(&self) -> KeyRange {
        KeyRange::with_prefix(self.key.into())
    }

    /// Refuses a time whose raw readings it needs, if they have expired.
    pub fn check_raw(&self, readings: &ScanSpec, time: i64) -> Result<()> {
        readings.check_raw_of(time, || {
            let device = device_document(&readings.spec, key::values(self.key).unwrap_or_default());
            let when =
                DateTime::from_millis(millis(time)).try_to_rfc3339_string().unwrap_or_default();
            let why = self.raw_reason.unwrap_or(RawReason::UnalignedRange);
            format!(
                "$resample needs those of {device} at {when}, since {why}. Change that output, or \
                 use \"from\", \"to\" and \"maxGap\" to keep clear of that time"
            )
        })
    }
}

pub(super) struct Cutter<'a> {
    scan: &'a Scan<'a>,
    stage: &'a Resample,
    /// Ascending.
    pub devices: Vec<Device<'a>>,
    /// Each accumulator's, with a group for each device and interval.
    pub states: Vec<Box<dyn States>>,
    /// Ranks readings by time, for the accumulators; and rows by device and time.
    ranker: Ranker<'a>,
    pub row_ranker: Ranker<'a>,
    /// The milliseconds of the current period at which a split device may go on in another shard.
    chunk_edges: Vec<i64>,
    /// The interval of the last piece.
    near: i32,
    pub cost: usize,
    /// The memory of the rows and the pieces.
    bytes: usize,
    reservation: Reservation,
}

/// The pieces of some blocks, each with its device's place.
type NewPieces = Vec<(usize, Piece)>;

impl<'a> Cutter<'a> {
    pub fn new(
        scan: &'a Scan<'a>,
        stage: &'a Resample,
        mut devices: Vec<Device<'a>>,
    ) -> Result<Self> {
        let rows = devices.len() * stage.grid.len();
        let bytes = 3 * size_of::<Scalar>() * rows * stage.outputs.len();
        let mut reservation = scan.host.budget().reserve("$resample");
        reservation.grow_to(bytes)?;
        let ranker = Ranker::new(scan.readings, Vec::new());
        for device in &mut devices {
            device.is_split =
                scan.split_devices.is_some_and(|it| it.contains(ranker.tuple(device.key)));
        }
        let row_ranker = Ranker::new(scan.readings, scan.stages.order_after(&[]));
        let states = stage.states(rows);
        Ok(Self {
            scan,
            stage,
            devices,
            states,
            ranker,
            row_ranker,
            chunk_edges: Vec::new(),
            near: 0,
            cost: 0,
            bytes,
            reservation,
        })
    }

    pub fn read(&mut self, period: Period, devices: &DeviceSet) -> Result<()> {
        let scan = self.scan;
        if scan.split_devices.is_some() {
            let hours =
                scan.snapshot.chunk_edges(period).into_iter().chain([Hour(period.last().0 + 1)]);
            self.chunk_edges = hours.map(|hour| hour.start() / MILLI_NANOS).collect();
        }
        let mut pieces = NewPieces::new();
        for blocks in scan.blocks(vec![period], devices) {
            let mut own = self.cut(blocks?)?;
            self.cost += PIECE_COST * own.len();
            // Only now, since a summary's piece may lie between two that were decoded.
            join_neighbours(&mut own, self.stage);
            self.bytes += own.iter().map(|it| it.1.bytes()).sum::<usize>();
            self.reservation.grow_to(
                self.bytes + self.states.iter().map(|it| it.heap_bytes()).sum::<usize>(),
            )?;
            pieces.append(&mut own);
        }
        pieces.sort_by_key(|(device, piece)| (*device, piece.time));
        for (device, piece) in pieces {
            let known = &mut self.devices[device].pieces;
            let at = if known.last().is_none_or(|last| last.time < piece.time) {
                known.len()
            } else {
                known.partition_point(|it| it.time < piece.time)
            };
            match at
                .checked_sub(1)
                .map(|at| &mut known[at])
                .filter(|it| it.limit == piece.limit && piece.interval >= 0)
            {
                Some(before) => {
                    self.bytes -= size_of::<Piece>() + size_of_val(&piece.parts[..]);
                    before.append(piece, self.stage);
                }
                None => known.insert(at, piece),
            }
        }
        Ok(())
    }

    /// An empty piece for a device's readings from one time on.
    #[inline]
    fn piece_at(&mut self, device: usize, time: i64) -> Piece {
        let (stage, first) = (self.stage, millis(time));
        self.near = stage.grid.locate(first, self.near);
        let mut limit = stage.grid.end_of(self.near);
        if first < stage.now {
            limit = limit.min(stage.now);
        }
        if self.devices[device].is_split {
            let next =
                self.chunk_edges.get(self.chunk_edges.partition_point(|&edge| edge <= first));
            limit = next.map_or(limit, |&edge| edge.min(limit));
        }
        Piece { time, interval: self.near, limit, parts: Vec::new() }
    }

    /// The accumulators' group of a piece that is within the range.
    fn group(&self, device: usize, piece: &Piece) -> Option<usize> {
        let count = self.stage.grid.len();
        usize::try_from(piece.interval).ok().filter(|&it| it < count).map(|it| device * count + it)
    }

    fn cut(&mut self, mut blocks: Blocks<'_>) -> Result<NewPieces> {
        let scan = self.scan;
        let place =
            |block| self.devices.binary_search_by_key(&blocks.device(block), |it| it.key).ok();
        let places = Vec::from_iter((0..blocks.len()).map(place));
        let mut slices = scan.slices(&blocks);
        slices.retain(|slice| places[slice.block as usize].is_some());
        let device_of = |slice: &BlockSlice| places[slice.block as usize].unwrap_or_default();
        let mut pieces = NewPieces::new();
        let (mut contributions, mut reasons) = (Contributions::default(), Vec::new());
        let finest = if scan.stages.resamples_first() { Width::Bucket } else { Width::Span };
        let mut left = scan.try_summaries(&blocks, slices, finest, |entries, candidates| {
            reasons.clear();
            candidates.retain(|(at, slice)| {
                match self.summarise(&entries.get(*at), slice, device_of(slice), &mut contributions)
                {
                    Ok(piece) => {
                        pieces.push((device_of(slice), piece));
                        false
                    }
                    Err(reason) => {
                        self.devices[device_of(slice)].raw_reason = Some(reason);
                        reasons.extend(
                            (scan.stats.is_explained && !reasons.contains(&reason))
                                .then_some(reason),
                        );
                        true
                    }
                }
            });
            Ok(())
        })?;
        reasons.into_iter().for_each(|reason| scan.stats.note_raw(reason));
        self.set_aside_expired(&mut left, &device_of)?;
        if !left.is_empty() {
            blocks.pin_readings()?;
        }
        let (blocks, mut rest) = (Rc::new(blocks), &left[..]);
        while let Some(some @ [_, ..]) = rest.split_off(..scan.slices_in_a_table(&blocks, rest)) {
            let table = scan.stages.apply_before_resample(scan.table(&blocks, some)?)?;
            self.cut_table(&table, some, &blocks, &device_of, &mut pieces)?;
        }
        Ok(pieces)
    }

    /// Makes a piece of a summary and adds it to the accumulators, or does neither.
    fn summarise(
        &mut self,
        entry: &SummaryView<'_>,
        slice: &BlockSlice,
        device: usize,
        contributions: &mut Contributions,
    ) -> Result<Piece, RawReason<'a>> {
        let Self { scan, stage, .. } = *self;
        let mut piece = self.piece_at(device, slice.time.first);
        if !scan.stages.resamples_first() {
            return Err(RawReason::StageBeforeResample);
        } else if millis(slice.time.last) >= piece.limit || !scan.readings.time.covers(slice.time) {
            return Err(RawReason::UnalignedInterval);
        } else if !slice.passes_filter {
            return Err(RawReason::PartialMatch);
        }
        let group = self.group(device, &piece);
        piece.parts.reserve_exact(stage.series.len());
        for (at, series) in stage.series.iter().enumerate() {
            let name = || stage.outputs.iter().find(|it| it.1 == at).map_or("", |it| &it.0);
            let part = summarised::part(
                series,
                entry,
                stage.max_gap,
                series.method.needs_totals(group.is_some()),
            );
            piece.parts.push(part.ok_or_else(|| RawReason::EveryValue(name()))?);
        }
        if let Some(group) = group {
            contributions.gather(&stage.accumulators, entry, false)?;
            contributions.add_to(&mut self.states, group, entry.device(), &mut self.ranker);
        }
        Ok(piece)
    }

    /// Refuses expired slices within the range. One outside it matters only if nothing lies nearer.
    fn set_aside_expired(
        &mut self,
        slices: &mut Vec<BlockSlice>,
        device_of: &dyn Fn(&BlockSlice) -> usize,
    ) -> Result<()> {
        let (readings, grid) = (self.scan.readings, &self.stage.grid);
        for slice in slices.extract_if(.., |it| {
            readings.spec.retention.expiry.refuses(self.scan.context.wanted(it).first)
        }) {
            let (time, nearest) = (slice.time, &mut self.devices[device_of(&slice)].unreadable);
            if millis(time.last) < grid.start() {
                nearest[Side::Before as usize] =
                    nearest[Side::Before as usize].max(Some(time.first));
            } else if millis(time.first) >= grid.end() {
                nearest[Side::After as usize] =
                    Some(nearest[Side::After as usize].map_or(time.first, |it| it.min(time.first)));
            } else {
                self.devices[device_of(&slice)].check_raw(readings, time.first)?;
            }
        }
        Ok(())
    }

    /// `table` has the matching readings of `slices`.
    fn cut_table(
        &mut self,
        table: &Rc<Table<'_>>,
        mut slices: &[BlockSlice],
        blocks: &Blocks<'_>,
        device_of: &dyn Fn(&BlockSlice) -> usize,
        pieces: &mut NewPieces,
    ) -> Result<()> {
        if table.len() == 0 {
            return Ok(());
        }
        self.cost += table.len();
        let times = table.times()?;
        let dates = loops::to_millis(times);
        // Each piece's rows, with its place in `pieces` for a code.
        let mut runs = Vec::new();
        for (code, mut rows) in Run::ranges(&table.runs) {
            while !rows.is_empty() {
                let holds = |it: &BlockSlice| {
                    it.time.contains(times[rows.start])
                        && blocks.device(it.block as usize) == table.devices.get(code as u32)
                };
                slices = &slices[slices.iter().position(holds).unwrap_or(0)..];
                let (device, last) = (device_of(&slices[0]), slices[0].time.last);
                let piece = self.piece_at(device, times[rows.start]);
                let last = last.min(piece.limit.saturating_mul(MILLI_NANOS) - 1);
                rows.start += loops::count_up_to(&times[rows.clone()], last).max(1);
                runs.push(Run { end: rows.start as u32, code: pieces.len() as u32 });
                pieces
                    .push((device, Piece { parts: vec![None; self.stage.series.len()], ..piece }));
            }
        }
        for (at, series) in self.stage.series.iter().enumerate() {
            columns::parts(series, table, &dates, &runs, self.stage.max_gap, |piece, part| {
                pieces[piece].1.parts[at] = Some(part)
            })?;
        }
        if self.stage.accumulators.is_empty() {
            return Ok(());
        }
        let (mut rows, mut groups) = (Vec::with_capacity(table.len()), Vec::new());
        for (piece, own) in Run::ranges(&runs) {
            if let Some(group) = self.group(pieces[piece].0, &pieces[piece].1) {
                rows.extend(own.start as u32..own.end as u32);
                groups.push(Run { end: rows.len() as u32, code: group as u32 });
            }
        }
        if rows.is_empty() { Ok(()) } else { self.accumulate(&table.select(rows), &groups) }
    }

    /// Adds each run of rows to the group that is its code.
    fn accumulate(&mut self, table: &Rc<Table<'_>>, groups: &[Run]) -> Result<()> {
        for (accumulator, states) in self.stage.accumulators.iter().zip(&mut self.states) {
            let values = table.evaluate(&accumulator.argument)?;
            if !accumulator.needs_rank() {
                add_runs(&mut **states, values, groups);
                continue;
            }
            let times = table.times()?;
            for (group, rows) in Run::ranges(groups) {
                let device = self.devices[group / self.stage.grid.len()].key;
                let end =
                    End::read_by(accumulator, false).map(|end| end.pick(rows.start, rows.end - 1));
                for row in end.map_or(rows, |row| row..row + 1) {
                    let rank = self.ranker.of_reading(device, times[row], table.place(row));
                    values.get(row).with(|value| states.add(group, value, rank));
                }
            }
        }
        Ok(())
    }
}

/// Sorts pieces, and joins a device's neighbours that have one limit.
fn join_neighbours(pieces: &mut NewPieces, stage: &Resample) {
    pieces.sort_by_key(|(device, piece)| (*device, piece.time));
    pieces.dedup_by(|next, kept| {
        let joins = (next.0, next.1.limit) == (kept.0, kept.1.limit);
        if joins {
            kept.1.append(std::mem::take(&mut next.1), stage);
        }
        joins
    });
}
