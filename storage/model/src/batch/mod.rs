//! Readings in columns.
//!
//! A reading's fields are flattened to leaves. Each distinct path and type is a [`Field`] with a
//! [`Column`] of 64-bit cells, and each reading names a *shape*: the ordered list of its fields.
//! So these two readings have two shapes, and `t` has two columns of one cell each:
//!
//! ```text
//! {deviceId: "a", timestamp: .., t: 25}      shape 0 = [deviceId:Device, timestamp:Time, t:Int32]
//! {deviceId: "a", timestamp: .., t: 24.6}    shape 1 = [deviceId:Device, timestamp:Time, t:Double]
//! ```
//!
//! A batch is *sorted* when its rows are in order of device, then time, with no reading twice.
//! Rows that share a device and time are then in a fixed order: by origin, then by their values.

mod builder;
mod column;
mod compare;
mod deduplicate;
mod document;
mod field;
mod field_order;
mod leaves;
mod marks;
mod merge;
mod presence;
mod take;
mod validate;

use std::ops::Range;

pub use builder::BatchBuilder;
pub use column::{Column, cell_to_f64};
pub use deduplicate::Deduplicated;
pub use field::{Field, Kind, Path, Projection};
use leaves::Leaf;
pub use marks::{Mark, ORIGIN_FIELD, Origin};
pub use presence::Presence;
pub use validate::MalformedBatch;

use crate::dictionary::Dictionary;

/// The most leaves that a reading may be sent with. A wide PLC export has a few thousand.
pub const MAX_FIELDS: usize = 10_000;
/// The longest dotted path. Every leaf holds its whole path, so a long name above many would multiply.
pub const MAX_PATH_BYTES: usize = 1024;

/// An index into [`Batch::columns`].
pub type FieldId = u32;
/// An index into [`Batch::shapes`].
pub type ShapeId = u32;

#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Device keys.
    pub devices: Dictionary,
    pub shapes: Vec<Vec<FieldId>>,
    pub columns: Vec<Column>,
    /// For each row, an index into `devices`.
    pub device: Vec<u32>,
    /// For each row, its time in nanoseconds.
    pub time: Vec<i64>,
    /// For each row, an index into `shapes`.
    pub shape: Vec<ShapeId>,
}

impl Batch {
    #[inline]
    pub fn len(&self) -> usize {
        self.time.len()
    }

    pub fn is_empty(&self) -> bool {
        self.time.is_empty()
    }

    pub fn all_rows(&self) -> Vec<u32> {
        (0..self.len() as u32).collect()
    }

    /// Each shape, with only the fields that are kept.
    pub fn shapes_with(&self, is_kept: impl Fn(FieldId) -> bool) -> Vec<Vec<FieldId>> {
        let kept = |shape: &Vec<FieldId>| shape.iter().copied().filter(|&id| is_kept(id)).collect();
        self.shapes.iter().map(kept).collect()
    }

    /// Roughly the memory in use. It takes time in the number of columns and shapes.
    pub fn heap_bytes(&self) -> usize {
        let shapes: usize = self.shapes.iter().map(|shape| shape_bytes(shape)).sum();
        let columns: usize = self.columns.iter().map(Column::heap_bytes).sum();
        16 * self.len() + self.devices.heap_bytes() + shapes + columns
    }

    /// The ranges of consecutive rows that share a device.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let mut end = 0;
        std::iter::from_fn(move || {
            let (start, device) = (end, *self.device.get(end)?);
            let is_same = |rows: &&[u32; 8]| **rows == [device; 8];
            end += 8 * self.device[end..].as_chunks().0.iter().take_while(is_same).count();
            end += self.device[end..].iter().take_while(|&&other| other == device).count();
            Some(start..end)
        })
    }

    /// A row's device key and time.
    #[inline]
    pub fn identity(&self, row: usize) -> (&[u8], i64) {
        (self.devices.get(self.device[row]), self.time[row])
    }

    /// The rows of a sorted batch that have the same device and time as `row`.
    #[inline]
    pub fn tie(&self, row: usize) -> Range<usize> {
        let is_tied = |other: usize| {
            self.time.get(other) == Some(&self.time[row]) && self.device[other] == self.device[row]
        };
        if !is_tied(row.wrapping_sub(1)) && !is_tied(row + 1) {
            return row..row + 1;
        }
        let device = self.device[row];
        let start = self.device[..row].partition_point(|&other| other != device);
        let end = row + self.device[row..].partition_point(|&other| other == device);
        let times = &self.time[start..end];
        start + times.partition_point(|&time| time < self.time[row])
            ..start + times.partition_point(|&time| time <= self.time[row])
    }
}

/// A builder holds each shape twice.
fn shape_bytes(shape: &[FieldId]) -> usize {
    96 + 8 * shape.len()
}
