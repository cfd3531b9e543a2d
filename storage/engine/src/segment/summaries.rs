//! Summaries as columns. Each statistic is stored as its distance from `first`, on the same
//! decimal grid as the readings, which leaves a few bits of each.

use sonde_model::{ColumnSummaries, Dictionary, Field, Kind, Presence, Projection};
use sonde_model::{Sum, Summaries, Summary};

use super::index::{BlockIndex, durations, ends};
use crate::codec::bytes::{MAX_VALUES, Reader, put_count, put_section};
use crate::codec::cells::{self, Grid};
use crate::codec::series::{self, Extents};
use crate::codec::{integers, names};
use crate::error::{Result, ensure};

/// In place of an exponent: doubles that share no grid, so each statistic is a column of its own.
const OFF_GRID: u8 = 0xff;

/// The five-minute entries. Hourly ones are the block index itself.
pub(super) fn encode_buckets(buckets: &Summaries, out: &mut Vec<u8>) {
    let extents = by_device(&buckets.device);
    integers::encode_all(extents.iter().map(|entries| entries.len() as i64), out);
    integers::encode_all(buckets.readings.iter().copied(), out);
    cells::encode_times(buckets.first_time.clone(), &extents, out);
    cells::encode_time_list(durations(&buckets.first_time, &buckets.last_time), out);
}

pub(super) fn decode_buckets(reader: &mut Reader, index: &BlockIndex) -> Result<Summaries> {
    let counts = integers::decode_below(reader, index.len(), 13)?;
    ensure(!counts.contains(&0), "a block has no bucket")?;
    let extents = Extents::new(counts.iter().map(|&count| count as usize));
    let device = (0..).zip(counts).flat_map(|(block, n)| std::iter::repeat_n(block, n as usize));
    let readings = integers::decode_below(reader, extents.total(), MAX_VALUES)?;
    let first_time = cells::decode_times(reader, &extents, &extents.every_block())?;
    let last_time = ends(&first_time, cells::decode_time_list(reader, extents.total())?);
    Ok(Summaries { device: device.collect(), readings, first_time, last_time, columns: Vec::new() })
}

fn by_device(devices: &[u32]) -> Extents {
    Extents::new(devices.chunk_by(|a, b| a == b).map(<[u32]>::len))
}

/// How a column's summaries divide among devices.
fn column_extents(entries: &Presence, all: &Summaries) -> Extents {
    by_device(&entries.iter().map(|entry| all.device[entry as usize]).collect::<Vec<_>>())
}

/// `grids` has, for each column, the grid that all its readings lie on.
pub(super) fn encode_columns(all: &Summaries, grids: &[Option<Grid>], out: &mut Vec<u8>) {
    put_count(out, all.columns.len());
    for (column, &grid) in all.columns.iter().zip(grids) {
        names::encode_field(&column.field, out);
        put_section(out, |out| encode_column(column, all, grid, out));
    }
}

pub(super) fn decode_columns(
    reader: &mut Reader,
    all: &Summaries,
    projection: &Projection,
) -> Result<Vec<ColumnSummaries>> {
    let mut columns = Vec::new();
    for _ in 0..reader.count()? {
        let (field, mut section) = (names::decode_field(reader)?, reader.section()?);
        if projection.wants(&field.path) {
            columns.push(decode_column(&mut section, field, all)?);
        }
    }
    Ok(columns)
}

fn encode_column(column: &ColumnSummaries, all: &Summaries, grid: Option<Grid>, out: &mut Vec<u8>) {
    let summaries = &column.summaries;
    put_count(out, summaries.len());
    if summaries.len() < all.len() {
        integers::encode_all(column.entries.iter(), out);
    }
    let readings = column.entries.iter().map(|entry| all.readings[entry as usize]);
    integers::encode_all(readings.zip(summaries).map(|(readings, s)| readings - s.count), out);
    integers::encode_all(summaries.iter().map(|s| s.before), out);
    integers::encode_all(summaries.iter().map(|s| s.after), out);

    let extents = column_extents(&column.entries, all);
    if column.field.kind != Kind::Double {
        encode_statistics(summaries, column.field.kind.is_number(), &extents, out);
        if column.field.kind.has_dictionary() {
            names::encode_dictionary(&column.dictionary, out);
        }
    } else if let Some(grid) = grid.filter(|grid| summaries.iter().all(|s| grid.reaches(real(s)))) {
        // The readings' true sum is on the grid, so rounding to it only undoes rounding errors.
        let on_grid = |s: &Summary| Summary {
            sum: Sum::Whole(grid.steps(real(s).to_bits() as i64).into()),
            ..map_cells(s, |cell| grid.steps(cell))
        };
        out.push(grid.exponent());
        encode_statistics(&summaries.iter().map(on_grid).collect::<Vec<_>>(), true, &extents, out);
    } else {
        out.push(OFF_GRID);
        let statistics = |s: &Summary| [s.first, s.last, s.min, s.max, real(s).to_bits() as i64];
        for at in 0..5 {
            let cells: Vec<i64> = summaries.iter().map(|s| statistics(s)[at]).collect();
            cells::encode_doubles(&cells, &extents, out);
        }
    }
}

fn decode_column(reader: &mut Reader, field: Field, all: &Summaries) -> Result<ColumnSummaries> {
    let len = reader.count()?;
    ensure(len <= all.len(), "too many summaries")?;
    let mut entries = Presence::all(len);
    if len < all.len() {
        let listed = integers::decode_below(reader, len, all.len())?;
        ensure(listed.is_sorted_by(|a, b| a < b), "summaries out of order")?;
        entries = Presence::default();
        listed.into_iter().for_each(|entry| entries.push(entry));
    }
    let [absent, before, after] = decode_streams(reader, len)?;
    let counted = |(at, entry): (usize, u32)| Summary {
        count: all.readings[entry as usize].wrapping_sub(absent[at] as u32),
        before: before[at] as u32,
        after: after[at] as u32,
        first: 0,
        last: 0,
        min: 0,
        max: 0,
        sum: Sum::NotNumeric,
    };
    let mut summaries: Vec<Summary> = Vec::with_capacity(len);
    summaries.extend(entries.iter().enumerate().map(counted));

    let extents = column_extents(&entries, all);
    let mut dictionary = Dictionary::default();
    if field.kind == Kind::Double {
        decode_double_statistics(reader, &extents, &mut summaries)?;
    } else {
        decode_statistics(reader, field.kind.is_number(), &extents, &mut summaries)?;
    }
    if field.kind.has_dictionary() {
        dictionary = names::decode_dictionary(reader)?;
        let is_known = |s: &Summary| !s.is_constant() || (s.min as usize) < dictionary.len();
        ensure(summaries.iter().all(is_known), "an unknown constant")?;
    }
    Ok(ColumnSummaries { field, summaries, entries, dictionary })
}

fn real(summary: &Summary) -> f64 {
    if let Sum::Real(sum) = summary.sum { sum } else { 0.0 }
}

fn whole(summary: &Summary) -> i128 {
    if let Sum::Whole(sum) = summary.sum { sum } else { 0 }
}

fn map_cells(s: &Summary, map: impl Fn(i64) -> i64) -> Summary {
    Summary { first: map(s.first), last: map(s.last), min: map(s.min), max: map(s.max), ..*s }
}

fn decode_streams<const N: usize>(reader: &mut Reader, len: usize) -> Result<[Vec<i64>; N]> {
    let mut streams = [const { Vec::new() }; N];
    for stream in &mut streams {
        *stream = integers::decode(reader, len)?;
    }
    Ok(streams)
}

fn encode_statistics(summaries: &[Summary], has_sum: bool, extents: &Extents, out: &mut Vec<u8>) {
    series::encode(&summaries.iter().map(|s| s.first).collect::<Vec<_>>(), extents, out);
    integers::encode_all(summaries.iter().map(|s| s.last.wrapping_sub(s.first)), out);
    integers::encode_all(summaries.iter().map(|s| s.first.wrapping_sub(s.min)), out);
    integers::encode_all(summaries.iter().map(|s| s.max.wrapping_sub(s.first)), out);
    if has_sum {
        let excess = |s: &Summary| whole(s) - i128::from(s.count) * i128::from(s.first);
        let carry = |excess: i128| ((excess - i128::from(excess as i64)) >> 64) as i64;
        integers::encode_all(summaries.iter().map(|s| excess(s) as i64), out);
        integers::encode_all(summaries.iter().map(|s| carry(excess(s))), out);
    }
}

fn decode_statistics(
    reader: &mut Reader,
    has_sum: bool,
    extents: &Extents,
    summaries: &mut [Summary],
) -> Result<()> {
    let firsts = series::decode(reader, extents, &extents.every_block())?;
    let [last, min, max] = decode_streams(reader, summaries.len())?;
    for (at, (s, first)) in summaries.iter_mut().zip(firsts).enumerate() {
        (s.first, s.last) = (first, first.wrapping_add(last[at]));
        (s.min, s.max) = (first.wrapping_sub(min[at]), first.wrapping_add(max[at]));
    }
    if has_sum {
        let [low, carry] = decode_streams(reader, summaries.len())?;
        for (at, s) in summaries.iter_mut().enumerate() {
            let excess = (i128::from(carry[at]) << 64).wrapping_add(low[at].into());
            s.sum = Sum::Whole(excess.wrapping_add(i128::from(s.count) * i128::from(s.first)));
        }
    }
    Ok(())
}

fn decode_double_statistics(
    reader: &mut Reader,
    extents: &Extents,
    summaries: &mut [Summary],
) -> Result<()> {
    let as_sum = |cell: i64| Sum::Real(f64::from_bits(cell as u64));
    let exponent = reader.byte()?;
    if exponent == OFF_GRID {
        let mut next = || cells::decode_doubles(reader, extents, &extents.every_block());
        let (first, last, min, max, sum) = (next()?, next()?, next()?, next()?, next()?);
        for (at, s) in summaries.iter_mut().enumerate() {
            (s.first, s.last, s.min, s.max) = (first[at], last[at], min[at], max[at]);
            s.sum = as_sum(sum[at]);
        }
    } else {
        let grid = Grid::new(exponent)?;
        decode_statistics(reader, true, extents, summaries)?;
        for s in summaries {
            let sum = as_sum(grid.cell(whole(s) as i64));
            *s = Summary { sum, ..map_cells(s, |steps| grid.cell(steps)) };
        }
    }
    Ok(())
}
