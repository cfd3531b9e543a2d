//! Gives a table's columns their types and decimal marks, from all of their cells.

use bson::{Bson, Document};
use sonde_model::{ReadingsSpec, value};

use super::cells::{Record, Separator};
use super::column_type::{self, ColumnRule, ColumnType};
use super::numbers::{self, DecimalMarks, Notation};
use super::rows::{self, Cells};
use super::{Table, Typing};
use crate::decode::Role;
use crate::import::Decimal;
use crate::import::time_format::DateOrders;

impl Table {
    /// `metric` is the field that says what each row measures.
    pub(crate) fn begin_survey(&mut self, spec: Option<&ReadingsSpec>, metric: Option<&String>) {
        self.has_metric = metric.is_some();
        for (column, name) in self.columns.names.iter().enumerate() {
            let role = spec.map_or(Role::Value, |spec| rows::slot(name, spec).role);
            self.typings[column].role = role;
            if matches!(role, Role::Device(_)) || metric == Some(name) {
                self.series_columns.push(column);
            }
        }
    }

    /// Takes the next whole records. Their times go to `orders`.
    pub(crate) fn survey(&mut self, records: &[u8], mut orders: Option<&mut DateOrders>) {
        let mut cells = Cells::new(&self.columns, records);
        while let Some(record) = cells.advance() {
            if record != Record::Whole || !cells.is_row() {
                continue;
            }
            let series = self.series.add(cells.series(&self.series_columns));
            for (column, Typing { role, stats, .. }) in self.typings.iter_mut().enumerate() {
                if *role == Role::Time && orders.is_none() {
                    continue;
                }
                let Some(cell) = cells.get(column) else { continue };
                match role {
                    Role::Time => orders.iter_mut().for_each(|orders| orders.add(cell)),
                    Role::Device(_) => stats.add_id(cell),
                    _ => stats.add(cell, series),
                }
            }
        }
    }

    /// Whether a decimal mark is still open to doubt.
    pub(crate) fn has_doubt(&self) -> bool {
        self.open_marks().next().is_some() || self.check_grouping().is_err()
    }

    pub(crate) fn conclude_survey(&mut self) -> Result<(), String> {
        for column in 0..self.typings.len() {
            self.typings[column].rule = self.rule(column);
        }
        self.settle_notations()
    }

    /// Gives the columns of values the types that they have in a collection's `stored` readings.
    pub(crate) fn match_values(&mut self, stored: &[Document]) -> Result<(), String> {
        let series = Vec::from_iter(stored.iter().map(|reading| self.series_of(reading)));
        for (column, name) in self.columns.names.iter().enumerate() {
            if self.typings[column].role == Role::Value {
                let text_field = self.columns.text_field(column);
                let values = &mut self.typings[column].stats.stored;
                for (reading, &series) in stored.iter().zip(&series) {
                    values.add(reading.get(name), reading.get(&text_field), series);
                }
                self.typings[column].rule = self.rule(column);
            }
        }
        self.settle_notations()
    }

    /// The hash that a row of the same series as a stored reading would have.
    fn series_of(&self, reading: &Document) -> u64 {
        self.series_columns.iter().fold(0, |hash, &column| {
            let name = &self.columns.names[column];
            let id = reading.get(name).or_else(|| value::at(reading, name));
            let cell = id.map(|id| id.as_str().map_or_else(|| Bson::to_string(id), String::from));
            column_type::series_hash(hash, cell.as_deref().map(str::as_bytes))
        })
    }

    /// Sets the notations that follow from the columns' rules, and the notes on both.
    fn settle_notations(&mut self) -> Result<(), String> {
        self.check_grouping()?;
        for (name, cell, notation) in self.open_marks() {
            notation.read(cell).map_err(|why| format!("{cell:?} in {name:?} {why}"))?;
        }
        let notations = self.notations();
        self.typings.iter_mut().zip(notations).for_each(|(typing, it)| typing.notation = it);
        self.notes = self.note_on_mark().into_iter().chain(self.notes_on_text()).collect();
        Ok(())
    }

    /// A column's rule, going by what has been seen.
    fn rule(&self, column: usize) -> ColumnRule {
        let Typing { role, stats, .. } = &self.typings[column];
        match role {
            Role::Value => stats.rule(&self.columns.names[column], &self.series, self.has_metric),
            Role::Device(_) => ColumnRule::of(stats.id_type()),
            _ => ColumnRule::default(),
        }
    }

    /// Each column's notation, going by what has been seen.
    fn notations(&self) -> Vec<Notation> {
        if let Some(mark) = self.decimal {
            return vec![Notation::Named(mark); self.typings.len()];
        }
        let marks = self.typings.iter().enumerate().map(|(column, Typing { stats, .. })| {
            let is_text = self.rule(column).column_type == ColumnType::Text || stats.is_all_text();
            (!is_text).then_some(&stats.marks)
        });
        numbers::notations(&marks.collect::<Vec<_>>(), self.columns.header.separator)
    }

    /// Each column's name, the marks in its cells, and its notation.
    fn marks(&self) -> impl Iterator<Item = (&String, &DecimalMarks, Notation)> {
        let columns = self.columns.names.iter().zip(&self.typings).zip(self.notations());
        columns.map(|((name, typing), notation)| (name, &typing.stats.marks, notation))
    }

    /// The columns whose notation is open and matters, each with a cell that shows why.
    fn open_marks(&self) -> impl Iterator<Item = (&String, &str, Notation)> {
        let open = self.marks().filter(|(.., notation)| matches!(notation, Notation::Open { .. }));
        let doubts =
            open.filter_map(|(name, marks, it)| Some((name, marks.doubtful.as_deref()?, it)));
        // Between commas, `1.234` is beyond doubt.
        let is_comma = self.columns.header.separator == Separator::COMMA;
        doubts.filter(move |(_, cell, notation)| !is_comma || notation.read(cell).is_err())
    }

    /// Refuses a column that seems to group thousands with the other columns' decimal mark.
    fn check_grouping(&self) -> Result<(), String> {
        for (name, marks, notation) in self.marks() {
            if let Some((cell, small)) =
                marks.seems_grouped(notation, self.columns.header.separator)
            {
                let [fraction, whole] = numbers::meanings(cell);
                let mark = if cell.contains(',') { "comma" } else { "point" };
                return Err(format!(
                    "{cell:?} in {name:?} is {fraction} by the other columns' decimal mark, but \
                     beside {small} it looks like {whole}; save the file without marks between \
                     thousands, or if it is a fraction, give --decimal {mark}"
                ));
            }
        }
        Ok(())
    }

    /// Says which decimal mark was chosen, if there was a choice.
    fn note_on_mark(&self) -> Option<String> {
        let groups_with_commas = |Typing { stats, notation, .. }: &Typing| {
            stats.marks.doubtful.as_ref().is_some_and(|cell| cell.contains(','))
                && notation.takes_points()
                && *notation != Notation::Plain
        };
        let has_commas =
            self.typings.iter().any(|it| it.notation == Notation::Shown(Decimal::Comma));
        let is_guess =
            self.open_marks().next().is_some() || self.typings.iter().any(groups_with_commas);
        let mark = if has_commas { "comma" } else { "point" };
        (self.decimal.is_none() && (has_commas || is_guess))
            .then(|| format!("Numbers have a decimal {mark}. Change that with --decimal."))
    }

    /// Says what becomes of text that stands where a number might, and of numbers among text.
    fn notes_on_text(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for (column, Typing { stats, rule, .. }) in self.typings.iter().enumerate() {
            let name = &self.columns.names[column];
            let examples = &stats.examples;
            let is_text = rule.column_type == ColumnType::Text;
            let mut note = |cell: Option<&str>, outcome: &str| {
                notes.extend(cell.map(|cell| format!("{cell:.40?} in {name:?} is {outcome}.")));
            };
            let padded = examples.padded.as_deref();
            let reads_padded = rule.reads_padded && !is_text;
            note(padded.filter(|_| reads_padded), "read as a number");
            let numeric = padded.filter(|_| !reads_padded).or(examples.numeric_word.as_deref());
            let word = numeric.or(examples.word.as_deref()).or(examples.fault.as_deref());
            let apart = format!("stored as text in {:?}", self.columns.text_field(column));
            let placeholder = examples.placeholder.as_deref();
            if rule.column_type == ColumnType::Numbers {
                note(placeholder, "read as a missing value");
                note(word, &format!("among numbers, so it is {apart}"));
                continue;
            }
            let number = examples.number.as_deref().filter(|_| is_text);
            note(numeric.or(number).or(stats.quantity()), "stored as text, not as a number");
            if rule.column_type == ColumnType::Mixed {
                note(placeholder, "read as a missing value in a series of numbers");
                notes.extend(word.map(|_| {
                    format!("In a series of numbers, other text in {name:?} is {apart}.")
                }));
            }
        }
        notes
    }
}
