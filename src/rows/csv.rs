//! Rows as CSV.

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use bson::Document;
use tempfile::SpooledTempFile;

use super::{Columns, cell};

/// Any document may add a column, so the rows wait in a spool until the header is known.
pub struct Csv {
    columns: Columns,
    spool: BufWriter<SpooledTempFile>,
}

impl Csv {
    pub fn new(spool: SpooledTempFile) -> Self {
        Self { columns: Columns::default(), spool: BufWriter::new(spool) }
    }

    pub fn push(&mut self, document: &Document) -> io::Result<()> {
        self.columns.place(document);
        document.to_writer(&mut self.spool).map_err(io::Error::other)
    }

    pub fn write(self, canonical: bool, out: &mut impl Write) -> io::Result<()> {
        let Self { mut columns, spool } = self;
        if columns.names().next().is_none() {
            return Ok(());
        }
        let mut documents = BufReader::new(spool.into_inner().map_err(|error| error.into_error())?);
        documents.rewind()?;
        let mut csv = csv::Writer::from_writer(out);
        csv.write_record(columns.names().map(cell::inert)).map_err(io_cause)?;
        while !documents.fill_buf()?.is_empty() {
            let document = Document::from_reader(&mut documents).map_err(io::Error::other)?;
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
