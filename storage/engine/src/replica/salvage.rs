//! Copies what can be read of a damaged replica. RocksDB has no way to cut a block out of a file.

use std::path::Path;

use rocksdb::WriteBatch;

use super::{Replica, damage};
use crate::directory::Run;
use crate::error::Result;
use crate::store::keys::Table;
use crate::store::{Resources, Store, View};

const COMMIT_BYTES: usize = 4 << 20;

impl Replica {
    /// Fills the new folder `to`. A segment that has lost only summaries gets them again, and any
    /// other that cannot be read is marked as lost. It fails if anything but a segment is damaged.
    pub fn salvage(from: &Path, to: &Path, resources: &Resources) -> Result<()> {
        let source = Store::open_read_only(from)?;
        let view = source.view();
        copy_all_but_segments(&view, &Store::open(to, resources)?)?;
        // Opened again, it goes on with the source's run ids.
        let target = Store::open(to, resources)?;
        let salvaged_at = target.take_run_id()?;
        let mut directory = view.range(Table::Directory.bounds());
        while let Some((key, value)) = directory.peek()? {
            let run = Run::decode(key, value)?;
            for at in 0..run.segments.len() {
                if !copy_segment(&view, &target, &run, at)? {
                    rebuild(&target, &run, at, salvaged_at)?;
                }
            }
            directory.advance();
        }
        target.sync()
    }
}

fn copy_all_but_segments(view: &View, target: &Store) -> Result<()> {
    let tables = Table::data().chain([Table::StatePages]).filter(|it| !Table::SEGMENT.contains(it));
    let mut commit = WriteBatch::default();
    for bounds in tables.map(Table::bounds).chain([(vec![0], vec![1])]) {
        let mut entries = view.range(bounds);
        while let Some((key, value)) = entries.peek()? {
            commit.put(key, value);
            if commit.size_in_bytes() >= COMMIT_BYTES {
                target.write(std::mem::take(&mut commit))?;
            }
            entries.advance();
        }
    }
    target.write(commit)?;
    target.sync()
}

/// Returns whether all of it could be read.
fn copy_segment(view: &View, target: &Store, run: &Run, at: usize) -> Result<bool> {
    let (mut commit, mut is_whole) = (WriteBatch::default(), true);
    for key in Table::SEGMENT.map(|table| run.key.segment(table, run.segments[at].ordinal)) {
        match view.get(&key) {
            Ok(value) => value.into_iter().for_each(|value| commit.put(&key, value)),
            Err(error) if error.is_permanent() => is_whole = false,
            Err(error) => return Err(error),
        }
    }
    target.write(commit).map(|()| is_whole)
}

/// Encodes a segment anew from what was copied of it, or else marks it as lost.
fn rebuild(target: &Store, run: &Run, at: usize, salvaged_at: u64) -> Result<()> {
    let (view, ordinal, mut commit) =
        (target.view(), run.segments[at].ordinal, WriteBatch::default());
    let rebuilt = run.open_segment(&view, at).and_then(|segment| {
        let blocks = segment.index.extents.all_blocks();
        if run.is_expired {
            let summaries = segment.summary_segment(&blocks, |_, _| true)?;
            run.emptied().put_expired(ordinal, &summaries, &mut commit);
        } else {
            run.emptied().put_segment(ordinal, &segment.extract(&blocks)?, &mut commit);
        }
        Ok(())
    });
    if rebuilt.is_err() {
        damage::mark_lost(run, ordinal, salvaged_at, &mut commit);
    }
    target.write(commit)
}
