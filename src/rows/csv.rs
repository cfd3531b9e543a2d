//! Rows as CSV.

use std::io::{self, Write};

use bson::Document;
use tempfile::SpooledTempFile;

use super::spool::Spool;
use super::{Columns, cell};

/// Any document may add a column, so the rows wait in a spool until the header is known.
pub struct Csv {
    columns: Columns,
    spool: Spool,
}

impl Csv {
    pub fn new(spool: SpooledTempFile) -> Self {
        Self { columns: Columns::default(), spool: Spool::new(spool) }
    }

    /// All the text of a result that has these columns and no rows.
    pub fn header(names: &[String]) -> io::Result<Vec<u8>> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(names.iter().map(|name| cell::inert(name))).map_err(io_cause)?;
        csv.into_inner().map_err(|error| error.into_error())
    }

    pub fn push(&mut self, document: &Document) -> io::Result<()> {
        self.columns.place(document);
        self.spool.push(document)
    }

    pub fn write(self, canonical: bool, out: &mut impl Write) -> io::Result<()> {
        let Self { mut columns, spool } = self;
        if columns.names().next().is_none() {
            return Ok(());
        }
        let mut documents = spool.into_reader()?;
        let mut csv = csv::Writer::from_writer(out);
        csv.write_record(columns.names().map(cell::inert)).map_err(io_cause)?;
        while let Some(document) = documents.next_document()? {
            let row = columns.place(&document).into_iter();
            let row = row.map(|value| value.map(|v| cell::csv(v, canonical)).unwrap_or_default());
            csv.write_record(row).map_err(io_cause)?;
        }
        csv.flush()
    }
}

fn io_cause(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}
