//! Settles what one value cannot tell, such as `03/04/2024`, `1,234` or a column's type, from the
//! values after it.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::cells::Separator;
use super::column_type::{ColumnStats, ColumnType, SeriesCounts};
use super::columns::Columns;
use super::format::{self, Format};
use super::numbers::{self, Decimal, Notation};
use super::spelling::{Orders, Spelling};
use super::unpack::Charset;
use super::{ImportOptions, Layout, csv};
use crate::decode::Role;

pub(super) struct Survey {
    charset: Charset,
    /// The line that the next records start on.
    line: u64,
    /// `None` if the user named the spelling, or there is no time field.
    orders: Option<Orders>,
    is_order_settled: bool,
    table: Option<TableSurvey>,
}

impl Survey {
    pub(super) fn new(
        layout: &Layout,
        options: &ImportOptions,
        charset: Charset,
        line: u64,
    ) -> Self {
        let orders = (layout.spec.is_some() && layout.spelling.is_none()).then(Orders::default);
        let table = layout.format.columns().map(|it| TableSurvey::new(it, layout, options.decimal));
        Self { charset, line, orders, is_order_settled: false, table }
    }

    /// Takes the file's next whole records.
    pub(super) fn add(&mut self, layout: &Layout, records: &[u8]) -> Result<(), String> {
        self.charset.check(records, self.line)?;
        self.line += format::line_ends(records);
        let orders = self.orders.as_mut().filter(|_| !self.is_order_settled);
        match (&layout.format, &mut self.table, orders, &layout.spec) {
            (Format::Csv(columns), Some(table), orders, _) => table.add(columns, records, orders),
            (format @ (Format::JsonLines | Format::JsonValues), _, Some(orders), Some(spec)) => {
                format.each_object(records, |_, object| {
                    if let Some((_, time)) = format::time_in(object, &spec.time_field) {
                        orders.add(&time);
                    }
                });
            }
            _ => {}
        }
        self.is_order_settled = self.orders.as_ref().is_none_or(Orders::is_settled);
        Ok(())
    }

    /// Whether the file would be refused, or read by a guess, if there were no more to see.
    pub(super) fn has_doubt(&self, layout: &Layout) -> bool {
        let table = self.table.as_ref().zip(layout.format.columns());
        !self.is_order_settled || table.is_some_and(|(table, columns)| table.has_doubt(columns))
    }

    /// Tells `layout` what was found, once there is no more to see.
    pub(super) fn conclude(
        &self,
        layout: &mut Layout,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        let table = layout.format.columns().zip(layout.spec.as_ref());
        let stated = table.and_then(|(columns, spec)| columns.date_order(&spec.time_field));
        if let Some((order, note)) =
            self.orders.as_ref().map_or(Ok(None), |it| it.conclude(stated))?
        {
            layout.spelling = Some(Spelling::Order(order));
            notes.push(note);
        }
        let (Format::Csv(columns), Some(table)) = (&mut layout.format, &self.table) else {
            return Ok(());
        };
        table.check_marks(columns, notes)?;
        (columns.types, columns.notations) = (table.types(columns), table.notations(columns));
        columns.has_numbers = table.stats.iter().map(ColumnStats::has_numbers).collect();
        notes.extend(table.notes_on_text(columns));
        Ok(())
    }
}

/// The types and the decimal marks of a table's columns.
struct TableSurvey {
    roles: Vec<Role>,
    stats: Vec<ColumnStats>,
    /// The columns that tell series apart.
    series_columns: Vec<usize>,
    rows: SeriesCounts,
    /// The user's.
    decimal: Option<Decimal>,
}

impl TableSurvey {
    fn new(columns: &Columns, layout: &Layout, decimal: Option<Decimal>) -> Self {
        let mut roles = csv::roles(columns, layout.spec.as_ref());
        roles.resize(columns.names.len(), Role::Value);
        let tells_series = |&column: &usize| {
            matches!(roles[column], Role::Device(_))
                || layout.metric_field.as_ref() == Some(&columns.names[column])
        };
        Self {
            series_columns: (0..roles.len()).filter(tells_series).collect(),
            stats: vec![ColumnStats::default(); roles.len()],
            roles,
            rows: SeriesCounts::default(),
            decimal,
        }
    }

    fn add(&mut self, columns: &Columns, records: &[u8], mut orders: Option<&mut Orders>) {
        csv::each_row(columns, records, |cells, record| {
            let series = self.series_columns.iter().fold(0, |hash, &column| {
                FixedState::with_seed(hash).hash_one(cells.get(record, column))
            });
            self.rows.add(series);
            for (column, (role, stats)) in self.roles.iter().zip(&mut self.stats).enumerate() {
                if *role == Role::Time && orders.is_none() {
                    continue;
                }
                let Some(cell) = cells.get(record, column) else { continue };
                match role {
                    Role::Time => orders.iter_mut().for_each(|orders| orders.add(cell)),
                    Role::Device(_) => stats.add_id(cell),
                    _ => stats.add(cell, series),
                }
            }
        });
    }

    fn types(&self, columns: &Columns) -> Vec<ColumnType> {
        let column_type = |column: usize| match self.roles[column] {
            Role::Value => self.stats[column].column_type(&columns.names[column], &self.rows),
            Role::Device(_) => self.stats[column].id_type(),
            _ => ColumnType::Any,
        };
        (0..self.roles.len()).map(column_type).collect()
    }

    fn notations(&self, columns: &Columns) -> Vec<Notation> {
        if let Some(mark) = self.decimal {
            return vec![Notation::Named(mark); self.stats.len()];
        }
        let marks = self.stats.iter().zip(self.types(columns)).map(|(stats, column_type)| {
            (column_type != ColumnType::Text && !stats.is_all_text()).then_some(&stats.marks)
        });
        numbers::notations(&marks.collect::<Vec<_>>(), columns.header.separator)
    }

    /// The columns whose notation is open and matters, each with a cell that shows why.
    fn doubts(&self, columns: &Columns) -> Vec<(usize, &str, Notation)> {
        let all = self.stats.iter().zip(self.notations(columns)).enumerate();
        let open = all.filter(|(_, (_, notation))| matches!(notation, Notation::Open { .. }));
        let doubts =
            open.filter_map(|(at, (stats, it))| Some((at, stats.marks.doubtful.as_deref()?, it)));
        // Between commas, `1.234` is beyond doubt.
        let is_comma = columns.header.separator == Separator::COMMA;
        doubts.filter(|(_, cell, it)| !is_comma || it.read(cell).is_err()).collect()
    }

    /// The first column that seems to group thousands with the others' decimal mark.
    fn grouped(&self, columns: &Columns) -> Option<(usize, (&str, i32))> {
        let separator = columns.header.separator;
        let mut all = self.stats.iter().zip(self.notations(columns)).enumerate();
        all.find_map(|(at, (stats, it))| Some((at, stats.marks.seems_grouped(it, separator)?)))
    }

    fn has_doubt(&self, columns: &Columns) -> bool {
        !self.doubts(columns).is_empty() || self.grouped(columns).is_some()
    }

    /// Refuses numbers whose decimal mark is open, and notes the mark that was chosen.
    fn check_marks(&self, columns: &Columns, notes: &mut Vec<String>) -> Result<(), String> {
        if self.decimal.is_some() {
            return Ok(());
        }
        if let Some((column, (cell, whole))) = self.grouped(columns) {
            return Err(format!(
                "{cell:?} in {:?} is {} by the other columns' decimal mark, but beside {whole} it \
                 looks like {}; save the file without marks between thousands, or if it is a \
                 fraction, give --decimal {}",
                columns.names[column],
                cell.replace(',', "."),
                cell.replace([',', '.'], ""),
                if cell.contains(',') { "comma" } else { "point" }
            ));
        }
        let (doubts, notations) = (self.doubts(columns), self.notations(columns));
        for (column, cell, notation) in &doubts {
            let name = &columns.names[*column];
            notation.read(cell).map_err(|why| format!("{cell:?} in {name:?} {why}"))?;
        }
        let with_point = |(stats, notation): (&ColumnStats, &Notation)| {
            stats.marks.doubtful.as_ref().is_some_and(|cell| cell.contains(','))
                && notation.takes_points()
                && *notation != Notation::Plain
        };
        if notations.contains(&Notation::Shown(Decimal::Comma)) {
            notes.push("Numbers have a decimal comma. Change that with --decimal.".into());
        } else if !doubts.is_empty() || self.stats.iter().zip(&notations).any(with_point) {
            notes.push("Numbers have a decimal point. Change that with --decimal.".into());
        }
        Ok(())
    }

    /// Says what becomes of text that stands where a number might.
    fn notes_on_text(&self, columns: &Columns) -> Vec<String> {
        let mut notes = Vec::new();
        for (column, stats) in self.stats.iter().enumerate() {
            let (name, column_type) = (&columns.names[column], columns.types[column]);
            if let (ColumnType::Numbers | ColumnType::Mixed, Some(word)) =
                (column_type, &stats.first_placeholder)
            {
                notes.push(format!("{word:.40?} in {name:?} is read as a missing value."));
            }
            if let (ColumnType::Numbers, Some(word)) = (column_type, &stats.first_word) {
                notes.push(format!(
                    "{name:?} holds numbers, so a cell such as {word:.40?} is stored as text in {:?}.",
                    columns.text_field(column)
                ));
            } else if let Some(word) = stats.quantity() {
                notes.push(format!("{word:.40?} in {name:?} is stored as text, not as a number."));
            }
        }
        notes
    }
}
