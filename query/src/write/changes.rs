//! Changes that are computed, and not yet proposed. Any number fit, since full pages go to disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::mem::take;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bson::Document;
use sonde_cluster::{Corrections, CorrectionsBuilder, OnMismatch, Swap, SwapOptions};
use sonde_model::ReadingsSpec;

use super::{BATCH_BYTES, Key, Row};
use crate::error::{Error, Result};
use crate::run::Context;

/// A swap holds a document twice, so one batch seldom takes more than a page.
const SWAP_PAGE_BYTES: usize = 3 * BATCH_BYTES;

/// The changes that go to the router in one call.
#[expect(clippy::large_enum_variant, reason = "a writer holds one at a time")]
pub enum Page {
    Documents(Vec<Swap>, SwapOptions),
    Readings(Corrections),
}

#[derive(Default)]
pub struct ChangeSet {
    /// `None` for a plain collection.
    pub spec: Option<ReadingsSpec>,
    pub options: SwapOptions,
    /// Why the writer stopped computing. As in MongoDB, the changes before it are still applied.
    pub failure: Option<Error>,
    /// How many changes were pushed. It is 0 once the last page is taken.
    pub count: u64,
    /// The open page is these or `corrections`.
    swaps: Vec<Swap>,
    swap_bytes: usize,
    corrections: CorrectionsBuilder,
    last_key: Key,
    /// The folder for the file of full pages. A dry run has none, and drops them.
    scratch: Option<PathBuf>,
    file: Option<Arc<File>>,
    /// The offset and length of each page in the file.
    spilled: VecDeque<(u64, usize)>,
}

impl ChangeSet {
    pub fn new(spec: Option<ReadingsSpec>, context: &Context) -> Self {
        Self { scratch: Some(context.router.host().scratch.clone()), ..Self::dry_run(spec) }
    }

    /// Checks and counts changes, and gives no pages.
    pub fn dry_run(spec: Option<ReadingsSpec>) -> Self {
        Self { spec, ..Self::default() }
    }

    /// Adds the replacement of `old`, or with `None` its deletion. Returns false, and adds nothing,
    /// if that would store the same bytes. Readings must be all replaced or all deleted.
    pub fn push(&mut self, old: &Row, new: Option<Document>) -> Result<bool> {
        let is_full = self.swap_bytes >= SWAP_PAGE_BYTES || self.corrections.is_full();
        // Readings that share a key go in one page, or the result for one could pass for another.
        if is_full && old.key != self.last_key && self.options.on_mismatch != OnMismatch::Abort {
            self.spill()?;
        }
        self.last_key.clone_from(&old.key);
        let is_changed = match &self.spec {
            Some(spec) => {
                let expected = old.with_origin(old.document.clone());
                let new = new.map(|new| old.with_origin(new));
                self.corrections.push(&old.key, &expected, new.as_ref(), spec)?
            }
            None => {
                let swap = Swap::new(&old.document, new)?;
                let is_changed = !swap.is_no_op();
                if is_changed {
                    self.swap_bytes += swap.bytes();
                    self.swaps.push(swap);
                }
                is_changed
            }
        };
        self.count += u64::from(is_changed);
        Ok(is_changed)
    }

    /// Moves the open page to the file.
    fn spill(&mut self) -> Result<()> {
        let mut bytes = Swap::encode_all(&take(&mut self.swaps));
        self.swap_bytes = 0;
        if let Some(corrections) =
            self.spec.as_ref().and_then(|it| take(&mut self.corrections).finish(it))
        {
            bytes = corrections.encode()?;
        }
        let Some(scratch) = &self.scratch else { return Ok(()) };
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(tempfile::tempfile_in(scratch).map_err(unusable)?)),
        };
        let offset = self.spilled.back().map_or(0, |&(offset, length)| offset + length as u64);
        self.spilled.push_back((offset, bytes.len()));
        (&**file).write_all(&bytes).map_err(unusable)
    }

    /// Takes the pages in order. Nothing may be pushed afterwards.
    pub(super) async fn next_page(&mut self, context: &Context) -> Result<Option<Page>> {
        if self.count == 0 || self.scratch.is_none() {
            return Ok(None);
        }
        context.check()?;
        let spec = self.spec.clone();
        let options = self.options;
        if let (Some((offset, length)), Some(file)) = (self.spilled.pop_front(), self.file.clone())
        {
            let read = move || {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset).map_err(unusable)?;
                Ok(Some(match spec {
                    Some(_) => Page::Readings(Corrections::decode(&bytes)?),
                    None => Page::Documents(Swap::decode_all(&bytes)?, options),
                }))
            };
            return context.threads.run(read).await?;
        }
        self.count = 0;
        let Some(spec) = spec else {
            return Ok(Some(Page::Documents(take(&mut self.swaps), options)));
        };
        let corrections = take(&mut self.corrections);
        context.threads.run(move || corrections.finish(&spec).map(Page::Readings)).await
    }
}

fn unusable(why: io::Error) -> Error {
    Error::internal(format!(
        "cannot keep the changes in a temporary file: {why}; free some room on the server's disk, \
         or match less at a time"
    ))
}
