//! CSV and its relatives, as loggers and spreadsheets save them.
//!
//! ```text
//! Station Roof             a title, skipped                           header, sample
//! Date;Time;Temp           the names; Date and Time become one field  columns, time_columns
//! ;;°C                     units, skipped                             header
//! 15.06.2024;14:00;21,5    a row, with a decimal comma                cells, numbers, rows
//! 15.06.2024;14:10;error   text among numbers, stored as Temp_text    column_type, survey
//! ```
//!
//! [`Header::find`] settles the separator and the columns from the file's start. The survey then
//! sees every cell, and gives each column a type and a notation. Only then are rows decoded, so a
//! value's type does not depend on where in the file it stands.

mod aligned;
mod cells;
mod column_type;
mod columns;
mod header;
mod joined_time;
mod numbers;
mod rows;
mod sample;
mod survey;
mod time_columns;

use std::ops::Range;

pub(super) use self::cells::is_comment;
use self::column_type::{ColumnRule, ColumnStats, SeriesIndex};
pub(super) use self::column_type::{ColumnType, StoredValues};
use self::columns::Columns;
pub(super) use self::header::Header;
pub(super) use self::joined_time::JoinedTime;
use self::numbers::Notation;
pub(super) use self::time_columns::{JOINED_NAME, TimeHints};
use super::Decimal;
use crate::decode::Role;

pub(super) struct Table {
    pub columns: Columns,
    /// One for each column.
    typings: Vec<Typing>,
    /// The columns that tell series apart. A series is a device, and in a narrow table its metric.
    series_columns: Vec<usize>,
    series: SeriesIndex,
    has_metric: bool,
    /// The decimal mark that the user named.
    decimal: Option<Decimal>,
    /// On the columns' types and decimal marks.
    pub notes: Vec<String>,
}

/// How a column's cells are read, and the evidence for that.
#[derive(Clone, Default)]
struct Typing {
    role: Role,
    rule: ColumnRule,
    notation: Notation,
    stats: ColumnStats,
}

impl Table {
    pub(super) fn new(header: Header, decimal: Option<Decimal>) -> Self {
        let columns = Columns::new(header);
        Self {
            typings: vec![Typing::default(); columns.names.len()],
            columns,
            series_columns: Vec::new(),
            series: SeriesIndex::default(),
            has_metric: false,
            decimal,
            notes: Vec::new(),
        }
    }

    /// The length of the record that `text` starts with, if it is whole. `ranges` is scratch space.
    pub(super) fn record_length(
        &self,
        text: &[u8],
        ranges: &mut Vec<Range<usize>>,
    ) -> Option<usize> {
        cells::split(text, self.columns.header.separator, false, ranges).map(|(_, length)| length)
    }

    /// Whether the survey found a number in a field's column. `None` if it has no column.
    pub(super) fn has_numbers(&self, field: &str) -> Option<bool> {
        self.columns.position(field).map(|column| self.typings[column].stats.has_numbers())
    }

    /// Overrules the survey for a field's column. Returns whether the field has one.
    pub(super) fn set_type(&mut self, field: &str, column_type: ColumnType) -> bool {
        let column = self.columns.position(field);
        column.map(|column| self.typings[column].rule = ColumnRule::of(column_type)).is_some()
    }
}
