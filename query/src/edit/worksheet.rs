//! What an edit is to do to readings, worked out in full before any of it is done.
//!
//! So the query that finds them can start again if it loses a shard, an update that fails on one
//! reading changes none, and no `$inc` meets its own result.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use bson::Document;
use sonde_cluster::{Corrections, CorrectionsBuilder, Identity};
use sonde_model::{ORIGIN_FIELD, ReadingsSpec};
use tempfile::SpooledTempFile;

use super::identity::{Sought, check_unmoved, take_identity, take_origin};
use super::rewrite::Rewrite;
use crate::error::{Error, Result};

/// Pages beyond this wait on disk.
const MEMORY_BYTES: usize = 1 << 20;

pub struct Worksheet {
    rewrite: Arc<Rewrite>,
    spec: ReadingsSpec,
    sought: Arc<Sought>,
    page: CorrectionsBuilder,
    /// The last match's. A page ends only where this changes.
    last: Identity,
    pages: SpooledTempFile,
    lengths: VecDeque<usize>,
    pub matched: u64,
    /// Those of the matches that it changes or deletes.
    pub modified: u64,
    /// What the edit returns if its one correction is made.
    pub returned: Option<Document>,
}

impl Worksheet {
    pub fn new(
        rewrite: Arc<Rewrite>,
        spec: ReadingsSpec,
        sought: Arc<Sought>,
        scratch: &Path,
    ) -> Self {
        let pages = tempfile::spooled_tempfile_in(MEMORY_BYTES, scratch);
        let (page, last, lengths, matched, modified, returned) = Default::default();
        Self { rewrite, spec, sought, page, last, pages, lengths, matched, modified, returned }
    }

    /// Takes a reading with its exact time.
    pub fn add(&mut self, mut old: Document) -> Result<()> {
        self.rewrite.variables.check()?;
        let identity = take_identity(&mut old, &self.spec)?;
        // No filter or update sees the origin, but it tells equal readings apart.
        let origin = take_origin(&mut old);
        let has_enough = self.matched > 0 && !self.rewrite.edit.multi;
        if has_enough || !self.sought.includes(&identity, &old) {
            return Ok(());
        }
        if self.page.is_full() && identity != self.last {
            self.end_page()?;
        }
        let new = self.rewrite.updated(&old)?;
        self.returned = self.rewrite.returned(Some(&old), new.as_ref())?;
        let with_origin = |mut reading: Document| {
            reading.extend(origin.clone().map(|origin| (ORIGIN_FIELD.to_owned(), origin)));
            reading
        };
        let old = with_origin(old);
        let is_changed = match new.map(with_origin) {
            Some(new) => {
                check_unmoved(&identity, &new, &self.spec)?;
                self.page.replace(&identity, &old, &new, &self.spec)?
            }
            None => self.page.delete(&identity, &old).map(|()| true)?,
        };
        self.last = identity;
        self.matched += 1;
        self.modified += u64::from(is_changed);
        Ok(())
    }

    fn end_page(&mut self) -> Result<()> {
        let page = std::mem::take(&mut self.page).finish(&self.spec);
        let Some(page) = page.filter(|_| !self.rewrite.edit.is_dry_run) else { return Ok(()) };
        let bytes = page.encode()?;
        self.lengths.push_back(bytes.len());
        self.pages.write_all(&bytes).map_err(unusable)
    }

    /// Ends the adding.
    pub fn close(&mut self) -> Result<()> {
        self.end_page()?;
        self.pages.rewind().map_err(unusable)
    }

    pub fn next_page(&mut self) -> Result<Option<Corrections>> {
        self.rewrite.variables.check()?;
        let Some(length) = self.lengths.pop_front() else { return Ok(None) };
        let mut bytes = vec![0; length];
        self.pages.read_exact(&mut bytes).map_err(unusable)?;
        Ok(Some(Corrections::decode(&bytes)?))
    }
}

fn unusable(why: io::Error) -> Error {
    Error::internal(format!(
        "cannot keep the corrections in a temporary file: {why}; free some room on the server's \
         disk, or match fewer readings at a time"
    ))
}
