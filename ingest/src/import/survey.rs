//! Settles what one value cannot tell, such as `03/04/2024`, `1,234` or a column's type, from the
//! values after it.

use bson::{Bson, Document};
use sonde_model::value;

use super::cells::Separator;
use super::column_type::{self, ColumnRule, ColumnStats, ColumnType, SeriesIndex};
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
                    if let Ok(object) = layout.with_whole_time(object)
                        && let Some((_, time)) = format::time_in(&object, &spec.time_field)
                    {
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

    /// Tells `layout` what was found, once there is no more to see. Returns a table's part, which
    /// has its own notes.
    pub(super) fn conclude(
        self,
        layout: &mut Layout,
        notes: &mut Vec<String>,
    ) -> Result<Option<TableSurvey>, String> {
        let table = layout.format.columns().zip(layout.spec.as_ref());
        let stated = table.and_then(|(columns, spec)| columns.date_order(&spec.time_field));
        if let Some((order, note)) =
            self.orders.as_ref().map_or(Ok(None), |it| it.conclude(stated))?
        {
            layout.spelling = Some(Spelling::Order(order));
            notes.push(note);
        }
        let (Format::Csv(columns), Some(mut table)) = (&mut layout.format, self.table) else {
            return Ok(None);
        };
        columns.rules = table.rules(columns);
        columns.series_columns.clone_from(&table.series_columns);
        columns.has_numbers = table.stats.iter().map(ColumnStats::has_numbers).collect();
        table.settle_notations(columns)?;
        Ok(Some(table))
    }
}

/// The types and the decimal marks of a table's columns.
pub(super) struct TableSurvey {
    roles: Vec<Role>,
    stats: Vec<ColumnStats>,
    /// The columns that tell series apart.
    series_columns: Vec<usize>,
    series: SeriesIndex,
    has_metric: bool,
    /// The user's.
    decimal: Option<Decimal>,
    pub notes: Vec<String>,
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
            series: SeriesIndex::default(),
            has_metric: layout.metric_field.is_some(),
            decimal,
            notes: Vec::new(),
        }
    }

    fn add(&mut self, columns: &Columns, records: &[u8], mut orders: Option<&mut Orders>) {
        csv::each_row(columns, records, |cells, record| {
            let series = self.series.add(cells.series(record, &self.series_columns));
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

    /// Gives the columns of values the types that they have in a collection's `stored` readings.
    pub(super) fn match_values(
        &mut self,
        columns: &mut Columns,
        stored: &[Document],
    ) -> Result<(), String> {
        let values =
            Vec::from_iter((0..self.roles.len()).filter(|&it| self.roles[it] == Role::Value));
        let text_fields: Vec<_> = values.iter().map(|&column| columns.text_field(column)).collect();
        for reading in stored {
            let series = self.series_columns.iter().fold(0, |hash, &column| {
                let name = &columns.names[column];
                let id = reading.get(name).or_else(|| value::at(reading, name));
                let cell = id.map(|id| match id {
                    Bson::String(text) => text.clone(),
                    other => other.to_string(),
                });
                column_type::series_hash(hash, cell.as_deref().map(str::as_bytes))
            });
            for (&column, text_field) in values.iter().zip(&text_fields) {
                let (value, stray) = (reading.get(&columns.names[column]), reading.get(text_field));
                self.stats[column].stored.add(value, stray, series);
            }
        }
        for column in values {
            columns.rules[column] = self.rule(columns, column);
        }
        self.settle_notations(columns)
    }

    /// Follows the columns' rules with their notations, and with the notes on both.
    fn settle_notations(&mut self, columns: &mut Columns) -> Result<(), String> {
        let mut notes = Vec::new();
        self.check_marks(columns, &mut notes)?;
        columns.notations = self.notations(columns);
        notes.extend(self.notes_on_text(columns));
        self.notes = notes;
        Ok(())
    }

    fn rule(&self, columns: &Columns, column: usize) -> ColumnRule {
        let stats = &self.stats[column];
        match self.roles[column] {
            Role::Value => stats.rule(&columns.names[column], &self.series, self.has_metric),
            Role::Device(_) => ColumnRule::of(stats.id_type()),
            _ => ColumnRule::default(),
        }
    }

    fn rules(&self, columns: &Columns) -> Vec<ColumnRule> {
        (0..self.roles.len()).map(|column| self.rule(columns, column)).collect()
    }

    fn notations(&self, columns: &Columns) -> Vec<Notation> {
        if let Some(mark) = self.decimal {
            return vec![Notation::Named(mark); self.stats.len()];
        }
        let marks = self.stats.iter().zip(self.rules(columns)).map(|(stats, rule)| {
            (rule.column_type != ColumnType::Text && !stats.is_all_text()).then_some(&stats.marks)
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

    /// Says what becomes of text that stands where a number might, and of numbers among text.
    fn notes_on_text(&self, columns: &Columns) -> Vec<String> {
        let mut notes = Vec::new();
        for (column, stats) in self.stats.iter().enumerate() {
            let (name, rule) = (&columns.names[column], &columns.rules[column]);
            let (examples, column_type) = (&stats.examples, rule.column_type);
            let is_text = column_type == ColumnType::Text;
            let mut note = |cell: Option<&str>, outcome: &str| {
                notes.extend(cell.map(|cell| format!("{cell:.40?} in {name:?} is {outcome}.")));
            };
            let (padded, reads_padded) =
                (examples.padded.as_deref(), rule.reads_padded && !is_text);
            note(padded.filter(|_| reads_padded), "read as a number");
            let numeric = padded.filter(|_| !reads_padded).or(examples.numeric_word.as_deref());
            let word = numeric.or(examples.word.as_deref()).or(examples.fault.as_deref());
            let apart = format!("stored as text in {:?}", columns.text_field(column));
            let placeholder = examples.placeholder.as_deref();
            if column_type == ColumnType::Numbers {
                note(placeholder, "read as a missing value");
                note(word, &format!("among numbers, so it is {apart}"));
                continue;
            }
            let number = examples.number.as_deref().filter(|_| is_text);
            note(numeric.or(number).or(stats.quantity()), "stored as text, not as a number");
            if column_type == ColumnType::Mixed {
                note(placeholder, "read as a missing value in a series of numbers");
                notes.extend(word.map(|_| {
                    format!("In a series of numbers, other text in {name:?} is {apart}.")
                }));
            }
        }
        notes
    }
}
