//! Documents that wait, in memory and then on disk, until all their columns are known.

use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use bson::{Document, RawDocumentBuf};
use sonde_model::value;
use tempfile::SpooledTempFile;

pub(super) struct Spool(BufWriter<SpooledTempFile>);

impl Spool {
    pub(super) fn new(file: SpooledTempFile) -> Self {
        Self(BufWriter::new(file))
    }

    pub(super) fn push(&mut self, document: &Document) -> io::Result<()> {
        self.0.write_all(value::encode(document).map_err(io::Error::other)?.as_bytes())
    }

    /// Goes back to the first document.
    pub(super) fn into_reader(self) -> io::Result<SpoolReader> {
        let mut reader = SpoolReader { file: BufReader::new(self.0.into_inner()?), bytes_read: 0 };
        reader.rewind()?;
        Ok(reader)
    }
}

pub(super) struct SpoolReader {
    file: BufReader<SpooledTempFile>,
    bytes_read: usize,
}

impl SpoolReader {
    pub(super) fn rewind(&mut self) -> io::Result<()> {
        self.bytes_read = 0;
        self.file.rewind()
    }

    pub(super) fn bytes_read(&self) -> usize {
        self.bytes_read
    }

    pub(super) fn next_document(&mut self) -> io::Result<Option<Document>> {
        if self.file.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let raw = RawDocumentBuf::from_reader(&mut self.file).map_err(io::Error::other)?;
        self.bytes_read += raw.as_bytes().len();
        raw.try_into().map(Some).map_err(io::Error::other)
    }
}
