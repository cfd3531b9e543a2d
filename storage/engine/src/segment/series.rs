//! A column's summaries of series, each stored as its distance from what its other statistics suggest.

use sonde_model::series::SeriesSummary;
use sonde_model::{ColumnSummaries, Kind, MILLI_NANOS, Summaries, cell_to_f64};

use crate::codec::bytes::Reader;
use crate::codec::cells::{self, DecimalScale};
use crate::codec::integers;
use crate::codec::series::Extents;
use crate::error::{Result, ensure};

/// What an entry's summary says of its series before any is read.
struct Estimate {
    first_millis: i64,
    last_millis: i64,
    /// The gap between evenly spaced values.
    gap: i64,
    first_value: f64,
}

fn estimates<'a>(
    column: &'a ColumnSummaries,
    all: &'a Summaries,
) -> impl Iterator<Item = Estimate> + 'a {
    column.entries.iter().enumerate().map(|(at, entry)| {
        let [first_millis, last_millis] =
            [&all.first_time, &all.last_time].map(|it| it[entry as usize].div_euclid(MILLI_NANOS));
        let first = if column.field.kind == Kind::Double {
            cell_to_f64(column.first[at])
        } else {
            column.first[at] as f64
        };
        Estimate {
            first_millis,
            last_millis,
            gap: (last_millis - first_millis) / (i64::from(column.count[at]) - 1).max(1),
            // Beside a larger one, such as a sensor's error code, the true area could be rounded away.
            first_value: if first.abs() < 1e7 { first } else { 0.0 },
        }
    })
}

/// `scale` is lossless for the column's readings.
pub(super) fn encode(
    column: &ColumnSummaries,
    all: &Summaries,
    scale: Option<DecimalScale>,
    out: &mut Vec<u8>,
) {
    // A true sum has no more decimals than the readings, so this only undoes rounding errors.
    let rounded = |sum: f64| match scale.filter(|it| it.is_in_range(sum)) {
        Some(scale) => scale.to_cell(scale.to_integer(sum.to_bits() as i64)),
        None => sum.to_bits() as i64,
    };
    let flags =
        |it: &SeriesSummary| 1 + 2 * i64::from(it.resets) + i64::from(it.increase.is_some());
    integers::encode_all(column.series.iter().map(|it| it.as_ref().map_or(0, flags)), out);
    let (mut times, mut areas, mut increases) = ([const { Vec::new() }; 3], Vec::new(), Vec::new());
    for (series, estimate) in column.series.iter().zip(estimates(column, all)) {
        let Some(series) = series else { continue };
        times[0].push(series.first_millis - estimate.first_millis);
        times[1].push(estimate.last_millis - series.last_millis);
        times[2].push(series.longest_gap - estimate.gap);
        let duration = (series.last_millis - series.first_millis) as f64;
        areas.push(rounded(series.area - estimate.first_value * duration));
        increases.extend(series.increase.map(rounded));
    }
    times.iter().for_each(|list| integers::encode(list, out));
    for doubles in [areas, increases].iter().filter(|it| !it.is_empty()) {
        cells::encode_doubles(doubles, &Extents::single_block(doubles.len()), out);
    }
}

pub(super) fn decode(
    reader: &mut Reader,
    column: &ColumnSummaries,
    all: &Summaries,
) -> Result<Vec<Option<SeriesSummary>>> {
    let flags = integers::decode_below(reader, column.len(), u32::MAX as usize)?;
    let count = flags.iter().filter(|&&it| it > 0).count();
    let mut integers = || integers::decode(reader, count);
    let (leads, trails, gaps) = (integers()?, integers()?, integers()?);
    let mut doubles = |count: usize| {
        let extents = Extents::single_block(count);
        if count == 0 { Ok(Vec::new()) } else { cells::decode_doubles(reader, &extents, &[0]) }
    };
    let areas = doubles(count)?;
    let mut increases =
        doubles(flags.iter().filter(|&&it| it > 0 && it % 2 == 0).count())?.into_iter();
    let mut decoded = Vec::with_capacity(flags.len());
    let mut at = 0;
    for (flag, estimate) in flags.into_iter().zip(estimates(column, all)) {
        let Some(flag) = flag.checked_sub(1) else {
            decoded.push(None);
            continue;
        };
        let duration = estimate.last_millis - estimate.first_millis;
        ensure(
            leads[at] >= 0 && (0..=duration.saturating_sub(leads[at])).contains(&trails[at]),
            "a series outside its summary",
        )?;
        decoded.push(Some(SeriesSummary {
            first_millis: estimate.first_millis + leads[at],
            last_millis: estimate.last_millis - trails[at],
            longest_gap: estimate.gap.wrapping_add(gaps[at]),
            area: cell_to_f64(areas[at])
                + estimate.first_value * (duration - leads[at] - trails[at]) as f64,
            resets: flag / 2,
            increase: (flag % 2 == 1).then(|| increases.next()).flatten().map(cell_to_f64),
        }));
        at += 1;
    }
    Ok(decoded)
}
