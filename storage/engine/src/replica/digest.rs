//! Hashes of readings that do not depend on how a replica has laid them out.
//!
//! Backups store sums of them. A change here loses nothing, but makes the next backup a full one.

use sonde_model::{Batch, Field, Projection, Width};

use crate::codec::names;
use crate::error::Result;
use crate::read::Blocks;

/// SplitMix64's finalizer.
#[inline(always)]
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[inline(always)]
fn chain(hash: u64, value: u64) -> u64 {
    mix(hash.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ value)
}

pub(super) fn of_bytes(bytes: &[u8]) -> u64 {
    let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    bytes.chunks(8).map(word).fold(mix(bytes.len() as u64), chain)
}

fn of_field(field: &Field) -> u64 {
    let mut bytes = Vec::new();
    names::encode_field(field, &mut bytes);
    of_bytes(&bytes)
}

/// A hash of each row: its device, its time, the order of its fields, and their values.
pub(super) fn of_readings(batch: &Batch) -> Vec<u64> {
    let devices = Vec::from_iter(batch.devices.iter().map(of_bytes));
    let fields = Vec::from_iter(batch.columns.iter().map(|column| of_field(&column.field)));
    let of_shape = |shape: &Vec<u32>| shape.iter().map(|&id| fields[id as usize]).fold(0, chain);
    let shapes = Vec::from_iter(batch.shapes.iter().map(of_shape));
    let mut rows = Vec::from_iter((0..batch.len()).map(|row| {
        let identity = chain(devices[batch.device[row] as usize], batch.time[row] as u64);
        identity.wrapping_add(shapes[batch.shape[row] as usize])
    }));
    for (column, field) in batch.columns.iter().zip(fields) {
        let texts = Vec::from_iter(column.dictionary.iter().map(of_bytes));
        let is_text = column.field.kind.has_dictionary();
        for (row, &cell) in column.rows.iter().zip(&column.cells) {
            let value = if is_text { texts[cell as usize] } else { cell as u64 };
            rows[row as usize] = rows[row as usize].wrapping_add(chain(field, value));
        }
    }
    rows.into_iter().map(mix).collect()
}

/// A hash of each expired block. Such a block can only lose buckets, which its count shows.
pub(super) fn of_expired(blocks: &Blocks<'_>) -> Result<Vec<u64>> {
    let hours = blocks.summaries(Width::Hour, &Projection::All)?;
    let mut all = Vec::from_iter((0..blocks.len()).map(|at| {
        let parts = [blocks.time(at).first, blocks.time(at).last, blocks.readings(at).into()];
        parts.into_iter().map(|it| it as u64).fold(of_bytes(blocks.device(at)), chain)
    }));
    for column in hours.columns.iter().filter(|it| !it.field.kind.has_dictionary()) {
        for (at, entry) in column.entries.iter().enumerate() {
            let cells =
                [&column.first, &column.last, &column.min, &column.max].map(|it| it[at] as u64);
            let block = &mut all[hours.device[entry as usize] as usize];
            *block = block.wrapping_add(cells.into_iter().fold(of_field(&column.field), chain));
        }
    }
    Ok(all.into_iter().map(mix).collect())
}
