//! Results on stdout: a table for people, JSON for programs, CSV for spreadsheets, and Parquet.

mod columns;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::{iter, slice};

use anyhow::{Context, Result, ensure};
use bson::{Array, Bson, Document};
use clap::{Args, ValueEnum};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use sonde_model::ReadingsSpec;
use tempfile::SpooledTempFile;

use crate::documents::to_json;
use crate::rows::cell::printable;
use crate::rows::{Columns, Csv, Parquet, cell};

/// A table is laid out from rows held in memory, so a long one is printed in pages.
const TABLE_PAGE_ROWS: usize = 10_000;
/// CSV and Parquet rows beyond this wait on disk until all their columns are known.
const SPOOL_MEMORY_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Aligned columns
    #[default]
    Table,
    /// Relaxed Extended JSON, one document a line
    Json,
    /// A header, then one row a document
    Csv,
    /// Typed columns, for a file or a pipe
    Parquet,
}

#[derive(Args, Clone, Copy, Debug, Default)]
pub struct Output {
    /// How to print results [default: table]
    #[arg(long, value_enum, global = true)]
    format: Option<Format>,
    /// Keep number types, as canonical Extended JSON (implies --format json)
    #[arg(long, global = true)]
    pub canonical: bool,
}

impl Output {
    pub fn format(self) -> Format {
        self.format.unwrap_or(if self.canonical { Format::Json } else { Format::Table })
    }

    pub fn is_table(self) -> bool {
        self.format() == Format::Table
    }

    /// Refuses a format that cannot be printed where stdout goes.
    pub fn check(self) -> Result<()> {
        ensure!(
            self.format() != Format::Parquet || !io::stdout().is_terminal(),
            "Parquet is binary, and stdout is a terminal; add `> FILE.parquet` to the command"
        );
        Ok(())
    }

    pub fn printer(self) -> Printer {
        self.typed_printer(&[], &[])
    }

    /// A printer of rows that have these columns, as [`Parquet::new`] takes them.
    pub fn typed_printer(self, names: &[String], types: &[String]) -> Printer {
        let pending = match self.format() {
            Format::Table => Pending::Table(Vec::new()),
            Format::Json => Pending::Json,
            Format::Csv => Pending::Csv(Csv::new(spool())),
            Format::Parquet => Pending::Parquet(Parquet::new(spool(), names, types)),
        };
        Printer { out: BufWriter::new(Stdout), canonical: self.canonical, pending }
    }

    /// A printer of a collection's documents, as [`Parquet::for_export`] takes them.
    pub fn parquet_exporter(self, spec: Option<&ReadingsSpec>) -> Printer {
        Printer { pending: Pending::Parquet(Parquet::for_export(spool(), spec)), ..self.printer() }
    }

    pub fn print(self, documents: impl IntoIterator<Item = Document>) -> Result<()> {
        let mut printer = self.printer();
        documents.into_iter().try_for_each(|document| printer.push(document))?;
        printer.finish()
    }

    /// Prints rows. In place of an empty table, it tells the user `if_empty`.
    pub fn list(self, rows: impl ExactSizeIterator<Item = Document>, if_empty: &str) -> Result<()> {
        if rows.len() == 0 && self.is_table() {
            note(if_empty);
        }
        self.print(rows)
    }

    /// Prints rows under a title, if there are any.
    pub fn section(self, title: &str, rows: Vec<Document>) -> Result<()> {
        if !rows.is_empty() {
            heading(title)?;
        }
        self.print(rows)
    }

    /// Reports what a command did: a sentence for people, or else a document.
    pub fn report(self, sentence: &str, document: Document) -> Result<()> {
        match self.format() {
            Format::Table => line(sentence),
            Format::Json | Format::Csv | Format::Parquet => self.print([document]),
        }
    }

    /// Prints one wide document, which people read best as a line for each field or stage.
    pub fn describe(self, document: Document) -> Result<()> {
        if !self.is_table() {
            return self.print([document]);
        }
        let width = document.keys().map(String::len).max().unwrap_or(0);
        for (name, value) in &document {
            let is_stages = |items: &&Array| {
                name == "plan" || items.first().is_some_and(|it| it.as_document().is_some())
            };
            let values =
                value.as_array().filter(is_stages).map_or(slice::from_ref(value), Vec::as_slice);
            for (name, value) in iter::once(name.as_str()).chain(iter::repeat("")).zip(values) {
                line(&format!("{name:width$}  {}", cell::text(value, self.canonical)))?;
            }
        }
        Ok(())
    }
}

fn spool() -> SpooledTempFile {
    tempfile::spooled_tempfile(SPOOL_MEMORY_BYTES)
}

/// A count as BSON, which has no unsigned integers.
pub fn integer(count: impl TryInto<i64>) -> Bson {
    Bson::Int64(count.try_into().unwrap_or(i64::MAX))
}

/// `1 reading`, `7,200 readings`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Prints a line of text on stdout.
pub fn line(text: &str) -> Result<()> {
    Ok(writeln!(Stdout, "{}", printable(text))?)
}

/// Prints lines that are JSON already.
pub fn json_lines(lines: &[String]) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, Stdout);
    lines.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}

/// Begins another section of a report.
pub fn heading(title: &str) -> Result<()> {
    line("")?;
    line(title)
}

/// Tells the user something on stderr. A stderr that is closed stops nothing.
pub fn note(text: &str) {
    for line in text.lines() {
        let _ = writeln!(io::stderr(), "{}", printable(line));
    }
}

/// Shows on stderr what a pipeline makes of a message.
pub fn note_transform(place: &str, before: &[Document], after: &[Document]) {
    let json = |document: &Document| crate::documents::to_json(document.clone(), false);
    note(place);
    before.iter().for_each(|document| note(&format!("  before: {:.2000}", json(document))));
    after.iter().for_each(|document| note(&format!("  after:  {:.2000}", json(document))));
    if after.is_empty() {
        note("  after:  nothing");
    }
}

/// A progress bar on stderr. It is drawn only on a terminal, and cleared when it is dropped.
pub fn progress_bar(length: Option<u64>, template: &str) -> Result<ProgressBar> {
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let style = ProgressStyle::with_template(template)?;
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Prints documents as they come.
pub struct Printer {
    out: BufWriter<Stdout>,
    canonical: bool,
    pending: Pending,
}

enum Pending {
    Json,
    Table(Vec<Document>),
    Csv(Csv),
    Parquet(Parquet),
}

impl Printer {
    pub fn push(&mut self, document: Document) -> Result<()> {
        match &mut self.pending {
            Pending::Json => writeln!(self.out, "{}", to_json(document, self.canonical))?,
            Pending::Table(page) => {
                if page.len() == TABLE_PAGE_ROWS {
                    writeln!(self.out, "{}\n", table(&std::mem::take(page), self.canonical))?;
                }
                page.push(document);
            }
            Pending::Csv(csv) => {
                csv.push(&document).context("cannot keep CSV rows in a temporary file")?;
            }
            Pending::Parquet(parquet) => match parquet.push(&document) {
                Err(unfit) if unfit.kind() == io::ErrorKind::InvalidInput => Err(unfit)?,
                kept => kept.context("cannot keep Parquet rows in a temporary file")?,
            },
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        match self.pending {
            Pending::Json => {}
            Pending::Table(page) if page.is_empty() => {}
            Pending::Table(page) => writeln!(self.out, "{}", table(&page, self.canonical))?,
            Pending::Csv(csv) => csv.write(self.canonical, &mut self.out)?,
            Pending::Parquet(parquet) => parquet.write(&mut self.out)?,
        }
        Ok(self.out.flush()?)
    }
}

fn table(documents: &[Document], canonical: bool) -> String {
    let mut columns = Columns::default();
    let rows: Vec<_> = documents.iter().map(|document| columns.place(document)).collect();
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.names().map(printable));
    for row in &rows {
        let text = |value| printable(&cell::text(value, canonical));
        table.add_row(row.iter().map(|value| value.map(text).unwrap_or_default()));
    }
    for (at, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if rows.iter().filter_map(|row| *row.get(at)?).all(cell::is_number) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Stdout, with a closed pipe told apart from any other broken pipe, such as the server's.
pub struct Stdout;

#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
struct StdoutClosed;

impl Stdout {
    fn mark(error: io::Error) -> io::Error {
        match error.kind() {
            io::ErrorKind::BrokenPipe => io::Error::other(StdoutClosed),
            _ => error,
        }
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write(bytes).map_err(Self::mark)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().map_err(Self::mark)
    }
}

/// Whether the reader of stdout has had enough, as `head` does.
pub fn is_closed_stdout(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    cause.is_some_and(|cause| cause.is::<StdoutClosed>())
}
