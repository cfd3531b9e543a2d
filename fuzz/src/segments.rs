//! An encoded batch, as a client sends it; or a segment's stored values, with a mark after each.

use anyhow::{Context, Result, ensure};
use sonde_engine::{SegmentHarness, decode_batch, encode_batch};
use sonde_model::{Batch, OnConflict, ReadingsSpec};
use tempfile::TempDir;

use crate::Target;
use crate::plant;

/// Unlike a length, it stays right when bytes are added or removed.
const MARK: &[u8] = b"\xfe|\xfe";
/// A few bytes may rightly stand for millions of readings, which are decoded but not stored.
const MAX_STORED: usize = 2_000;

pub struct Segments {
    probe: SegmentHarness,
    _folder: TempDir,
}

impl Segments {
    pub fn open() -> Result<Self> {
        let folder = TempDir::new()?;
        Ok(Self { probe: SegmentHarness::open(folder.path())?, _folder: folder })
    }

    /// Whatever a node accepts, it must be able to log, flush and read back.
    fn store(&self, batch: &Batch) -> Result<()> {
        let logged = decode_batch(&encode_batch(batch)).context("the log would not replay")?;
        ensure!(rows(&logged).eq(rows(batch)), "the log changes the readings");
        let rules = [OnConflict::Keep, OnConflict::Merge];
        for settled in rules.into_iter().flat_map(|rule| SegmentHarness::deduplicate(batch, rule)) {
            let values = self.probe.encode(&settled)?;
            let values = Vec::from_iter(values.iter().map(Vec::as_slice));
            let stored = self.probe.decode(&values).context("a segment would not be readable")?;
            ensure!(rows(&stored).eq(rows(&settled)), "a segment changes the readings");
        }
        Ok(())
    }
}

impl Target for Segments {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let mut texts = vec![String::from_iter(plant::readings().take(3))];
        texts.push(plant::readings().take(16).collect());
        // Sparse and dense, so that summaries are stored for no span, for hours, and for both.
        for (count, seconds) in [(8, 0), (8, 1), (60, 50), (60, 1), (280, 1)] {
            let reading = |n: i64| {
                let value = ["1", "2.5", "\"a\"", "[1]", "{\"x\": true}", "null", "1e300"];
                let (device, value) = (n % 2, value[n as usize % value.len()]);
                let (time, drift) = (1_718_452_800 + n * seconds, 20.0 + n as f64 / 4.0);
                format!(r#"{{"deviceId":{device},"timestamp":{time},"t":{drift:?},"v":{value}}}"#)
            };
            texts.push((0..count).map(reading).collect());
        }
        let mut seeds = Vec::new();
        for text in texts {
            let batch = plant::batch(&text, &ReadingsSpec::default())?;
            seeds.push(encode_batch(&batch));
            for settled in SegmentHarness::deduplicate(&batch, OnConflict::Keep) {
                seeds.push(self.probe.encode(&settled)?.join(MARK));
            }
        }
        Ok(seeds)
    }

    fn run(&mut self, input: &[u8]) -> Result<bool> {
        let values = split(input);
        if values.len() > 1 {
            let stored = self.probe.decode(&values);
            return Ok(stored.map(|batch| rows(&batch).for_each(drop)).is_ok());
        }
        let is_valid = |batch: &Batch| batch.validate(&ReadingsSpec::default()).is_ok();
        let Some(batch) = decode_batch(input).ok().filter(is_valid) else { return Ok(false) };
        if batch.len() <= MAX_STORED {
            self.store(&batch)?;
        }
        Ok(true)
    }
}

fn split(mut input: &[u8]) -> Vec<&[u8]> {
    let mut values = Vec::new();
    while let Some(at) = input.windows(MARK.len()).position(|window| window == MARK) {
        values.push(&input[..at]);
        input = &input[at + MARK.len()..];
    }
    values.push(input);
    values
}

/// Each reading's identity and bytes.
pub fn rows(batch: &Batch) -> impl Iterator<Item = ((&[u8], i64), Option<Vec<u8>>)> {
    let row = |row| (batch.identity(row), batch.document(row).to_vec().ok());
    (0..batch.len().min(MAX_STORED)).map(row)
}
