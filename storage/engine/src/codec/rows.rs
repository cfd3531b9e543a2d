//! A batch's times, shapes and columns, laid out so that any blocks and fields decode alone.
//! Devices are the caller's to store.

use sonde_model::{Batch, Column, FieldId, Kind, Presence, Projection, ShapeId};

use super::bytes::{MAX_VALUES, Reader, put_count, put_section};
use super::cells::{self, DecimalScale};
use super::series::{self, Extents};
use super::{integers, names};
use crate::error::{Error, Result, ensure};

/// How the rows divide into blocks that decode alone, and the time that each one's times are stored
/// from. A segment gives its pages as these.
pub(crate) struct Layout<'a> {
    pub extents: &'a Extents,
    pub origins: &'a [i64],
}

/// Returns, for each column, the decimal scale that all its values lie on.
pub(crate) fn encode(
    batch: &Batch,
    layout: &Layout,
    out: &mut Vec<u8>,
) -> Vec<Option<DecimalScale>> {
    let mut offsets = Vec::with_capacity(batch.len());
    for (rows, &origin) in layout.extents.iter().zip(layout.origins) {
        offsets.extend(batch.time[rows].iter().map(|time| time.wrapping_sub(origin)));
    }
    cells::encode_times(offsets, layout.extents, out);

    put_count(out, batch.columns.len());
    let encode_column = |column: &Column| {
        names::encode_field(&column.field, out);
        put_section(out, |out| encode_cells(column, layout.extents, out))
    };
    let scales = batch.columns.iter().map(encode_column).collect();

    put_count(out, batch.shapes.len());
    for shape in &batch.shapes {
        put_count(out, shape.len());
        shape.iter().for_each(|&field| put_count(out, field as usize));
    }
    if batch.shapes.len() > 1 {
        let shapes: Vec<i64> = batch.shape.iter().map(|&shape| shape.into()).collect();
        series::encode(&shapes, layout.extents, out);
    }
    scales
}

/// Appends nothing for a column with no cells.
fn encode_cells(column: &Column, rows: &Extents, out: &mut Vec<u8>) -> Option<DecimalScale> {
    if column.cells.is_empty() {
        return None;
    }
    let partial;
    let extents = if column.cells.len() == rows.total() {
        put_count(out, 0);
        rows
    } else {
        let (blocks, counts) = count_by_block(&column.rows, rows);
        partial = Extents::new(counts);
        put_count(out, blocks.len());
        integers::encode(&blocks, out);
        partial.encode(out);
        &partial
    };
    if column.field.kind == Kind::Double {
        return cells::encode_doubles(&column.cells, extents, out);
    }
    series::encode(&column.cells, extents, out);
    if column.field.kind.has_dictionary() {
        names::encode_dictionary(&column.dictionary, out);
    }
    None
}

/// The blocks that have any of `present`, and how many each has.
fn count_by_block(present: &Presence, rows: &Extents) -> (Vec<i64>, Vec<usize>) {
    let (mut blocks, mut counts, mut end) = (Vec::new(), Vec::new(), 0);
    for row in present.iter().map(|row| row as usize) {
        match counts.last_mut() {
            Some(count) if row < end => *count += 1,
            _ => {
                let block = rows.block_of(row);
                end = rows.get(block).end;
                blocks.push(block as i64);
                counts.push(1);
            }
        }
    }
    (blocks, counts)
}

/// Decodes the ascending `blocks`, leaving the batch's devices empty.
pub(crate) fn decode(
    reader: &mut Reader,
    layout: &Layout,
    blocks: &[u32],
    projection: &Projection,
) -> Result<Batch> {
    let time = decode_times(reader, layout, blocks)?;
    let (mut columns, kept) = decode_wanted(reader, layout.extents, blocks, projection)?;
    let (shapes, shape) = decode_shapes(reader, layout.extents, blocks, &kept, time.len())?;
    place_cells(&mut columns, &shapes, &shape, time.len())?;
    Ok(Batch { time, columns, shapes, shape, ..Batch::default() })
}

/// Only the times of what [`decode`] gives.
pub(crate) fn decode_times(
    reader: &mut Reader,
    layout: &Layout,
    blocks: &[u32],
) -> Result<Vec<i64>> {
    cells::decode_times(reader, layout.extents, blocks, layout.origins)
}

/// Only those of its columns that have cells.
pub(crate) fn decode_columns(
    reader: &mut Reader,
    extents: &Extents,
    blocks: &[u32],
    projection: &Projection,
) -> Result<Vec<Column>> {
    cells::skip_times(reader)?;
    let len = extents.ranges_of(blocks).map(|rows| rows.len()).sum();
    let (mut columns, kept) = decode_wanted(reader, extents, blocks, projection)?;
    let (shapes, shape) = match columns.iter().any(|it| (1..len).contains(&it.cells.len())) {
        true => decode_shapes(reader, extents, blocks, &kept, len)?,
        false => Default::default(),
    };
    place_cells(&mut columns, &shapes, &shape, len)?;
    columns.retain(Column::is_summarised);
    Ok(columns)
}

/// The wanted columns, with no rows yet; and for each stored column, its place among them.
fn decode_wanted(
    reader: &mut Reader,
    extents: &Extents,
    blocks: &[u32],
    projection: &Projection,
) -> Result<(Vec<Column>, Vec<Option<FieldId>>)> {
    let (mut columns, mut kept) = (Vec::new(), Vec::new());
    let mut cells = 0;
    for _ in 0..reader.count()? {
        let (field, mut section) = (names::decode_field(reader)?, reader.section()?);
        let is_wanted = projection.keeps(&field);
        kept.push(is_wanted.then_some(columns.len() as FieldId));
        if is_wanted {
            let mut column = Column::new(field);
            if !section.rest().is_empty() {
                decode_cells(&mut section, extents, blocks, &mut column)?;
            }
            cells += column.cells.len() + column.dictionary.heap_bytes() / 8;
            ensure(cells <= MAX_VALUES, "too many values")?;
            columns.push(column);
        }
    }
    Ok((columns, kept))
}

/// The shapes, with only the `kept` columns, and that of each of the blocks' `len` rows.
fn decode_shapes(
    reader: &mut Reader,
    extents: &Extents,
    blocks: &[u32],
    kept: &[Option<FieldId>],
    len: usize,
) -> Result<(Vec<Vec<FieldId>>, Vec<ShapeId>)> {
    let mut shapes = Vec::new();
    for _ in 0..reader.count()? {
        let mut shape = Vec::new();
        for _ in 0..reader.count()? {
            shape.extend(*kept.get(reader.count()?).ok_or(Error::Corrupt("an unknown field"))?);
        }
        shapes.push(shape);
    }
    let shape = match shapes.len() {
        1 => vec![0; len],
        0 if len == 0 => Vec::new(),
        count => integers::narrow(series::decode(reader, extents, blocks)?, count)?,
    };
    Ok((shapes, shape))
}

fn decode_cells(
    reader: &mut Reader,
    rows: &Extents,
    blocks: &[u32],
    column: &mut Column,
) -> Result<()> {
    let kind = column.field.kind;
    ensure(kind.has_cells(), "cells in a field that has none")?;
    let (partial, wanted): (Extents, Vec<u32>);
    let (extents, blocks) = match reader.count()? {
        0 => (rows, blocks),
        count => {
            ensure(count <= rows.len(), "too many blocks")?;
            let present = integers::decode_below(reader, count, rows.len())?;
            partial = Extents::decode(reader, count, rows.total() + 1)?;
            ensure(partial.total() <= rows.total(), "a bad count")?;
            let is_wanted = |at: &u32| blocks.binary_search(&present[*at as usize]).is_ok();
            wanted = (0..count as u32).filter(is_wanted).collect();
            (&partial, &wanted[..])
        }
    };
    column.cells = match kind {
        Kind::Double => cells::decode_doubles(reader, extents, blocks)?,
        _ => series::decode(reader, extents, blocks)?,
    };
    if kind.has_dictionary() {
        column.dictionary = names::decode_dictionary(reader)?;
        integers::ensure_below(&column.cells, column.dictionary.len())?;
    }
    Ok(())
}

/// Works out from the shapes which of `len` rows each column's cells belong to.
fn place_cells(
    columns: &mut [Column],
    shapes: &[Vec<FieldId>],
    shape: &[ShapeId],
    len: usize,
) -> Result<()> {
    let is_partial = |id: &&FieldId| columns[**id as usize].is_partial(len);
    let partial = shapes.iter().map(|all| Vec::from_iter(all.iter().filter(is_partial).copied()));
    let partial = Vec::from_iter(partial);
    if partial.iter().any(|fields| !fields.is_empty()) {
        for (row, &shape) in (0..).zip(shape) {
            for &id in &partial[shape as usize] {
                let column = &mut columns[id as usize];
                ensure(column.rows.len() < column.cells.len(), "a column is too short")?;
                column.rows.push(row);
            }
        }
    }
    for column in columns {
        if column.cells.len() == len {
            column.rows = Presence::all(len);
        }
        ensure(column.rows.len() == column.cells.len(), "a column is too long")?;
    }
    Ok(())
}
