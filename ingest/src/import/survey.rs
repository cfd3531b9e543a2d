//! Reads through a file before it is imported, to settle what one value cannot tell: the encoding,
//! the order in `03/04/2024`, the mark in `1,234`, and a column's type.

use bytes::Buf;
use encoding_rs::Encoding;

use super::format::{self, Format, Refusal};
use super::input::{HEAD_BYTES, Text, Wait, check_encoding, line_ends, unpack};
use super::json_time::time_in;
use super::layout::Layout;
use super::time_format::{DateOrders, TimeFormat};
use super::{Import, ImportOptions, Input};

/// JSON and line protocol are UTF-8 by definition, so only this much is checked for another
/// encoding beforehand. A bad byte after it costs its row.
const CHECKED_MESSAGE_BYTES: usize = 64 << 20;
/// How much of a pipe is held for the survey, and how often an open question may wait for more.
const MAX_LOOKAHEAD_BYTES: usize = 16 << 20;
const MAX_WAITS: usize = 8;

/// Completes an import's layout. A file is read twice for that, and a pipe is read ahead.
pub(super) fn run(import: &mut Import, options: &ImportOptions) -> Result<(), Refusal> {
    let Import { input: Input::Text(text), layout, location, .. } = import else { return Ok(()) };
    let spec = layout.input_spec();
    if let Format::Csv(table) = &mut layout.format {
        table.begin_survey(spec.as_ref(), layout.metric_field.as_ref());
    }
    let needs_order = layout.spec.is_some() && layout.time_format.is_none();
    let first = text.read_until(|text| layout.format.whole_records(text))?.len();
    let line = layout.format.first_line();
    let encoding = text.encoding;
    let mut survey = Survey { layout, encoding, line, orders: DateOrders::default(), needs_order };
    if !text.has_more || matches!(survey.layout.format, Format::Bson) {
        survey.add(&text.unread[..first])?;
    } else if let Some(file) = location.reopen()? {
        survey.read_through(Text::new(location, unpack(file, options)?))?;
    } else {
        survey.read_ahead(text, first)?;
    }
    Ok(survey.conclude(&mut import.notes)?)
}

struct Survey<'a> {
    layout: &'a mut Layout,
    encoding: Option<&'static Encoding>,
    /// The line that the next records start on.
    line: u64,
    orders: DateOrders,
    /// Whether the order of the dates' numbers is still to be found.
    needs_order: bool,
}

impl Survey<'_> {
    /// Reads a second copy of the file from its start.
    fn read_through(&mut self, mut text: Text) -> Result<(), Refusal> {
        let header = self.layout.format.table().map(|table| table.columns.header.length);
        text.read_head(format::is_enough_to_detect)?;
        text.unread.advance(text.unread.len().min(header.unwrap_or(0)));
        let mut read = 0;
        while !text.is_done()
            && (header.is_some() || read < CHECKED_MESSAGE_BYTES || self.has_doubt())
            // What stops this pass stops the import too, after the rows before it.
            && let Ok(records) = text.cut(HEAD_BYTES, |it| self.layout.format.whole_records(it))
        {
            self.add(&records)?;
            read += records.len();
        }
        Ok(())
    }

    /// Buffers more of a pipe, whose first `seen` bytes are whole records.
    fn read_ahead(&mut self, text: &mut Text, mut seen: usize) -> Result<(), Refusal> {
        self.add(&text.unread[..seen])?;
        let mut waits = 0;
        while text.has_more && !text.is_cut_off() && text.unread.len() < MAX_LOOKAHEAD_BYTES {
            let wait = match (self.has_doubt(), waits) {
                (true, ..MAX_WAITS) => Wait::ForBytes,
                (false, 0) => Wait::Briefly,
                _ => break,
            };
            let held = text.unread.len();
            text.fill(HEAD_BYTES, wait)?;
            waits += usize::from(text.unread.len() < held + HEAD_BYTES);
            let rest = &text.unread[seen..];
            let whole =
                if text.has_more { self.layout.format.whole_records(rest) } else { rest.len() };
            self.add(&rest[..whole])?;
            seen += whole;
        }
        Ok(())
    }

    /// Takes the file's next whole records.
    fn add(&mut self, records: &[u8]) -> Result<(), String> {
        check_encoding(self.encoding, records, self.line)?;
        self.line += line_ends(records);
        let orders = self.needs_order.then_some(&mut self.orders);
        if let Format::Csv(table) = &mut self.layout.format {
            table.survey(records, orders);
        } else if let (Some(orders), Some(spec)) = (orders, self.layout.input_spec())
            && self.layout.format.has_text_times()
        {
            self.layout.format.each_object(records, |_, object| {
                if let Ok(object) = self.layout.with_joined_time(object)
                    && let Some((_, time)) = time_in(&object, &spec.time_field)
                {
                    orders.add(&time);
                }
            });
        }
        self.needs_order &= !self.orders.is_settled();
        Ok(())
    }

    /// Whether the file would be refused, or read by a guess, if there were no more to see.
    fn has_doubt(&self) -> bool {
        self.needs_order || self.layout.format.table().is_some_and(|table| table.has_doubt())
    }

    fn conclude(self, notes: &mut Vec<String>) -> Result<(), String> {
        let table = self.layout.format.table().zip(self.layout.input_spec());
        let stated = table.and_then(|(table, spec)| table.columns.date_order(&spec.time_field));
        if let Some(order) = self.orders.conclude(stated, notes)? {
            self.layout.time_format = Some(TimeFormat::Order(order));
        }
        if let Format::Csv(table) = &mut self.layout.format {
            table.conclude_survey()
        } else {
            Ok(())
        }
    }
}
