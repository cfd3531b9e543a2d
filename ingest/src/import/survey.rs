//! Settles what one value cannot tell, such as `03/04/2024` or `1,234`, from the values after it.

use super::format::{self, Format};
use super::numbers::{self, Decimal, Marks, Notation};
use super::spelling::{Orders, Spelling};
use super::{ImportOptions, Layout, csv};

pub(super) struct Survey {
    /// `None` if the user named the spelling, or there is no time field.
    orders: Option<Orders>,
    /// One for each column, unless the user named the decimal mark.
    marks: Vec<Marks>,
    separator: u8,
}

impl Survey {
    pub(super) fn new(layout: &Layout, options: &ImportOptions) -> Self {
        let orders = (layout.spec.is_some() && layout.spelling.is_none()).then(Orders::default);
        let (columns, separator) = match &layout.format {
            Format::Csv(columns) if options.decimal.is_none() => {
                (columns.names.len(), columns.header.separator)
            }
            _ => (0, b','),
        };
        Self { orders, marks: vec![Marks::default(); columns], separator }
    }

    pub(super) fn add(&mut self, layout: &Layout, records: &[u8]) {
        let (spec, orders) = (layout.spec.as_ref(), &mut self.orders);
        let mut add_time = |time: &[u8]| orders.iter_mut().for_each(|orders| orders.add(time));
        match (&layout.format, spec) {
            (Format::Csv(columns), _) => csv::each_cell(columns, records, |column, cell| {
                let name = &columns.names[column];
                if spec.is_some_and(|spec| spec.time_field == *name) {
                    add_time(cell);
                } else if !spec.is_some_and(|spec| spec.device_fields.contains(name))
                    && let Some(marks) = self.marks.get_mut(column)
                {
                    marks.add(String::from_utf8_lossy(cell).trim());
                }
            }),
            (format @ (Format::JsonLines | Format::JsonValues), Some(spec)) => {
                format.each_object(records, |_, object| {
                    if let Some((_, time)) = format::time_in(object, &spec.time_field) {
                        add_time(&time);
                    }
                });
            }
            _ => {}
        }
    }

    /// The columns whose notation is open and matters, each with a cell that shows why.
    fn doubts(&self) -> Vec<(usize, &str, Notation)> {
        let notations = numbers::notations(&self.marks, self.separator);
        let columns = self.marks.iter().zip(notations).enumerate();
        let open = columns.filter(|(_, (_, notation))| matches!(notation, Notation::Open { .. }));
        let doubts =
            open.filter_map(|(at, (marks, it))| Some((at, marks.doubtful.as_deref()?, it)));
        // Between commas, `1.234` is beyond doubt.
        doubts.filter(|(_, cell, it)| self.separator != b',' || it.read(cell).is_err()).collect()
    }

    /// The first column that seems to group thousands with the others' decimal mark.
    fn grouped(&self) -> Option<(usize, (&str, i32))> {
        let notations = numbers::notations(&self.marks, self.separator);
        let mut columns = self.marks.iter().zip(notations).enumerate();
        columns.find_map(|(at, (marks, it))| Some((at, marks.seems_grouped(it, self.separator)?)))
    }

    pub(super) fn is_settled(&self) -> bool {
        self.orders.as_ref().is_none_or(Orders::is_settled)
            && self.doubts().is_empty()
            && self.grouped().is_none()
    }

    /// Tells `layout` what was found, once there is no more to see.
    pub(super) fn conclude(
        &self,
        layout: &mut Layout,
        options: &ImportOptions,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        if let Some((order, note)) = self.orders.as_ref().map_or(Ok(None), Orders::conclude)? {
            layout.spelling = Some(Spelling::Order(order));
            notes.push(note);
        }
        let Format::Csv(columns) = &mut layout.format else { return Ok(()) };
        if let Some(mark) = options.decimal {
            columns.notations.fill(Notation::Named(mark));
            return Ok(());
        }
        columns.notations = numbers::notations(&self.marks, self.separator);
        if let Some((column, (cell, whole))) = self.grouped() {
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
        let doubts = self.doubts();
        for (column, cell, notation) in &doubts {
            let name = &columns.names[*column];
            notation.read(cell).map_err(|why| format!("{cell:?} in {name:?} {why}"))?;
        }
        let with_point = |(marks, notation): (&'_ Marks, &Notation)| {
            marks
                .doubtful
                .as_ref()
                .is_some_and(|cell| cell.contains(',') && notation.takes_points())
                && *notation != Notation::Plain
        };
        if columns.notations.contains(&Notation::Shown(Decimal::Comma)) {
            notes.push("Numbers have a decimal comma. Change that with --decimal.".into());
        } else if !doubts.is_empty() || self.marks.iter().zip(&columns.notations).any(with_point) {
            notes.push("Numbers have a decimal point. Change that with --decimal.".into());
        }
        let mut columns = self.marks.iter().zip(&columns.names);
        if let Some((word, name)) = columns.find_map(|(marks, it)| Some((marks.stray_word()?, it)))
        {
            notes.push(format!("{word:.40?} in {name:?} is stored as text, not as a number."));
        }
        Ok(())
    }
}
