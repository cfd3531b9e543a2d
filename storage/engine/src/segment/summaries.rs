//! Summaries as columns. Each statistic is stored as its distance from `first`, on the same
//! decimal scale as the readings, which leaves a few bits of each.

use std::iter::repeat_n;

use sonde_model::{
    ColumnSummaries, Field, Kind, Presence, Projection, Summaries, Summary, Width, cell_to_f64,
};

use super::Scales;
use super::index::{BlockIndex, durations, ends};
use crate::codec::bytes::{FORMAT, MAX_VALUES, Reader, put_count, put_section};
use crate::codec::cells::{self, DecimalScale};
use crate::codec::series::{self, Extents};
use crate::codec::{integers, names};
use crate::error::{Result, ensure};

/// The buckets of a span.
const MAX_ENTRIES_PER_BLOCK: usize = (Width::Span.nanos() / Width::Bucket.nanos()) as usize;
/// The tag of [`ColumnSummaries::squares`] among the optional statistics at the end of a column.
const SQUARES: u8 = 0;
/// The same for [`ColumnSummaries::series`].
const SERIES: u8 = 1;
/// In place of an exponent: doubles that share no scale, so each statistic is a column of its own.
const UNSCALED: u8 = 0xff;

/// Whether a reader wants the summaries of series.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Series {
    Skipped,
    /// Where they are stored, or the other summaries have to be computed too.
    IfAtHand,
    /// Wherever there still are readings to compute them from.
    Computed,
}

/// The value that holds summaries of parts of blocks. Those of whole blocks need only their columns.
pub(super) fn encode(all: &Summaries, scales: &Scales) -> Vec<u8> {
    let mut out = vec![FORMAT];
    let extents = by_device(&all.device);
    extents.encode(&mut out);
    integers::encode_all(all.readings.iter().copied(), &mut out);
    cells::encode_times(all.first_time.clone(), &extents, &mut out);
    cells::encode_time_list(durations(&all.first_time, &all.last_time), &mut out);
    encode_columns(all, scales, &mut out);
    out
}

pub(super) fn decode(
    reader: &mut Reader,
    index: &BlockIndex,
    projection: &Projection,
    series: Series,
) -> Result<(Summaries, Scales)> {
    let extents = Extents::decode(reader, index.len(), MAX_VALUES)?;
    let most = index.extents.total().min(MAX_ENTRIES_PER_BLOCK * index.len());
    ensure(extents.total() <= most, "too many summaries")?;
    let device =
        (0..).zip(extents.iter()).flat_map(|(block, it)| repeat_n(block, it.len())).collect();
    let readings = integers::decode_below(reader, extents.total(), MAX_VALUES)?;
    let first_time = cells::decode_times(reader, &extents, &extents.all_blocks(), &[])?;
    let last_time = ends(&first_time, cells::decode_time_list(reader, extents.total())?);
    let mut all = Summaries { device, readings, first_time, last_time, columns: Vec::new() };
    let scales = decode_columns(reader, &mut all, projection, series)?;
    Ok((all, scales))
}

fn by_device(devices: &[u32]) -> Extents {
    if devices.is_sorted_by(|a, b| a < b) {
        return Extents::new(devices.iter().map(|_| 1));
    }
    Extents::new(devices.chunk_by(|a, b| a == b).map(<[u32]>::len))
}

/// How a column's summaries divide among devices.
fn column_extents(entries: &Presence, all: &Summaries) -> Extents {
    if entries.len() == all.len() {
        return by_device(&all.device);
    }
    by_device(&entries.iter().map(|entry| all.device[entry as usize]).collect::<Vec<_>>())
}

pub(super) fn encode_columns(all: &Summaries, scales: &Scales, out: &mut Vec<u8>) {
    put_count(out, all.columns.len());
    for (column, &scale) in all.columns.iter().zip(scales) {
        names::encode_field(&column.field, out);
        put_section(out, |out| encode_column(column, all, scale, out));
    }
}

/// Sets the columns of `all`, and returns the scale that each was stored with.
pub(super) fn decode_columns(
    reader: &mut Reader,
    all: &mut Summaries,
    projection: &Projection,
    series: Series,
) -> Result<Scales> {
    let mut scales = Vec::new();
    for _ in 0..reader.count()? {
        let (field, mut section) = (names::decode_field(reader)?, reader.section()?);
        if projection.wants(&field.path) {
            let (column, scale) =
                decode_column(&mut section, field, all, series != Series::Skipped)?;
            all.columns.push(column);
            scales.push(scale);
        }
    }
    Ok(scales)
}

fn encode_column(
    column: &ColumnSummaries,
    all: &Summaries,
    scale: Option<DecimalScale>,
    out: &mut Vec<u8>,
) {
    put_count(out, column.len());
    if column.len() < all.len() {
        integers::encode_all(column.entries.iter(), out);
    }
    let readings = column.entries.iter().map(|entry| all.readings[entry as usize]);
    integers::encode_all(readings.zip(&column.count).map(|(all, some)| all - some), out);
    integers::encode_all(column.before.iter().copied(), out);
    integers::encode_all(column.after.iter().copied(), out);

    let extents = column_extents(&column.entries, all);
    let cells = [&column.first, &column.last, &column.min, &column.max];
    let sums = || column.real.iter().map(|sum| sum.to_bits() as i64);
    if column.field.kind != Kind::Double {
        encode_cells(cells, &extents, out);
        if column.field.kind.is_number() {
            encode_sums(column.whole.iter().copied(), &column.count, &column.first, out);
        } else if column.field.kind.has_dictionary() {
            names::encode_dictionary(&column.dictionary, out);
        }
    } else if let Some(scale) =
        scale.filter(|scale| column.real.iter().all(|&sum| scale.is_in_range(sum)))
    {
        out.push(scale.exponent());
        let scaled =
            cells.map(|cells| Vec::from_iter(cells.iter().map(|&cell| scale.to_integer(cell))));
        encode_cells(scaled.each_ref(), &extents, out);
        // The true sum has no more decimals than the readings, so this only undoes rounding errors.
        encode_sums(sums().map(|sum| scale.to_integer(sum).into()), &column.count, &scaled[0], out);
    } else {
        out.push(UNSCALED);
        for cells in cells.into_iter().chain([&sums().collect()]) {
            cells::encode_doubles(cells, &extents, out);
        }
    }
    if !column.squares.is_empty() {
        out.push(SQUARES);
        put_section(out, |out| out.extend(column.squares.iter().flat_map(|it| it.to_le_bytes())));
    }
    if !column.series.is_empty() {
        out.push(SERIES);
        put_section(out, |out| super::series::encode(column, all, scale, out));
    }
}

fn decode_column(
    reader: &mut Reader,
    field: Field,
    all: &Summaries,
    with_series: bool,
) -> Result<(ColumnSummaries, Option<DecimalScale>)> {
    let kind = field.kind;
    let mut column = ColumnSummaries::new(field);
    let len = reader.count()?;
    ensure(len <= all.len(), "too many summaries")?;
    if len < all.len() {
        let listed = integers::decode_below(reader, len, all.len())?;
        ensure(listed.is_sorted_by(|a, b| a < b), "summaries out of order")?;
        column.count = listed.iter().map(|&entry| all.readings[entry as usize]).collect();
        listed.into_iter().for_each(|entry| column.entries.push(entry));
    } else {
        (column.entries, column.count) = (Presence::all(len), all.readings.clone());
    }
    let absent = integers::decode_below(reader, len, MAX_VALUES)?;
    column.count.iter_mut().zip(absent).for_each(|(n, absent)| *n = n.wrapping_sub(absent));
    column.before = integers::decode_below(reader, len, MAX_VALUES)?;
    column.after = integers::decode_below(reader, len, MAX_VALUES)?;

    let extents = column_extents(&column.entries, all);
    let mut stored_scale = None;
    let cells = match (kind == Kind::Double).then(|| reader.byte()).transpose()? {
        None => {
            let cells = decode_cells(reader, &extents)?;
            if kind.is_number() {
                column.whole = decode_sums(reader, &column.count, &cells[0])?.collect();
            }
            cells
        }
        Some(UNSCALED) => {
            let mut next = || cells::decode_doubles(reader, &extents, &extents.all_blocks());
            let cells = [next()?, next()?, next()?, next()?];
            column.real = next()?.into_iter().map(cell_to_f64).collect();
            cells
        }
        Some(exponent) => {
            let (scale, mut cells) =
                (DecimalScale::new(exponent)?, decode_cells(reader, &extents)?);
            let sums = decode_sums(reader, &column.count, &cells[0])?;
            let mut sums: Vec<i64> = sums.map(|sum| sum as i64).collect();
            cells.iter_mut().chain([&mut sums]).for_each(|scaled| cells::to_doubles(scaled, scale));
            column.real = sums.into_iter().map(cell_to_f64).collect();
            stored_scale = Some(scale);
            cells
        }
    };
    [column.first, column.last, column.min, column.max] = cells;
    if kind.has_dictionary() {
        column.dictionary = names::decode_dictionary(reader)?;
        let is_known = |cell: i64| (cell as usize) < column.dictionary.len();
        let has_known_cells = |summary: Summary| {
            summary.ends(kind).into_iter().flatten().all(is_known)
                && (!summary.is_constant() || is_known(summary.min))
        };
        ensure((0..len).map(|at| column.nth(at)).all(has_known_cells), "an unknown text")?;
    }
    while !reader.rest().is_empty() {
        match (reader.byte()?, reader.bytes()?) {
            (SQUARES, bytes) => {
                ensure(bytes.len() == 8 * len, "squares of other summaries")?;
                column.squares =
                    bytes.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it)).collect();
            }
            (SERIES, bytes) if with_series => {
                column.series = super::series::decode(&mut Reader::new(bytes), &column, all)?
            }
            _ => {}
        }
    }
    Ok((column, stored_scale))
}

fn encode_cells([first, last, min, max]: [&Vec<i64>; 4], extents: &Extents, out: &mut Vec<u8>) {
    series::encode(first, extents, out);
    for (high, low) in [(last, first), (first, min), (max, first)] {
        integers::encode_all(high.iter().zip(low).map(|(high, low)| high.wrapping_sub(*low)), out);
    }
}

/// The first, last, least and greatest.
fn decode_cells(reader: &mut Reader, extents: &Extents) -> Result<[Vec<i64>; 4]> {
    let first = series::decode(reader, extents, &extents.all_blocks())?;
    let mut next = || integers::decode(reader, first.len());
    let (mut last, mut min, mut max) = (next()?, next()?, next()?);
    last.iter_mut().zip(&first).for_each(|(cell, first)| *cell = first.wrapping_add(*cell));
    min.iter_mut().zip(&first).for_each(|(cell, first)| *cell = first.wrapping_sub(*cell));
    max.iter_mut().zip(&first).for_each(|(cell, first)| *cell = first.wrapping_add(*cell));
    Ok([first, last, min, max])
}

/// What the sums would be if every value were the first.
fn base_sums<'a>(counts: &'a [u32], firsts: &'a [i64]) -> impl Iterator<Item = i128> + 'a {
    counts.iter().zip(firsts).map(|(&count, &first)| i128::from(count) * i128::from(first))
}

fn encode_sums(
    sums: impl Iterator<Item = i128>,
    counts: &[u32],
    firsts: &[i64],
    out: &mut Vec<u8>,
) {
    let excesses = sums.zip(base_sums(counts, firsts)).map(|(sum, base)| sum - base);
    let halves =
        |excess: i128| (excess as i64, ((excess - i128::from(excess as i64)) >> 64) as i64);
    let (low, carry): (Vec<_>, Vec<_>) = excesses.map(halves).unzip();
    integers::encode(&low, out);
    integers::encode(&carry, out);
}

fn decode_sums<'a>(
    reader: &mut Reader,
    counts: &'a [u32],
    firsts: &'a [i64],
) -> Result<impl Iterator<Item = i128> + use<'a>> {
    let low = integers::decode(reader, counts.len())?;
    let carry = integers::decode(reader, counts.len())?;
    let join = |(low, carry): (i64, i64)| (i128::from(carry) << 64).wrapping_add(low.into());
    let excesses = low.into_iter().zip(carry).map(join);
    Ok(excesses.zip(base_sums(counts, firsts)).map(|(excess, base)| excess.wrapping_add(base)))
}
