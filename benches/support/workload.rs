//! The shapes of telemetry that a store must bear.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde::fleet::{Fleet, Reading};

const DAY_MILLIS: i64 = 86_400_000;
/// How many readings a thread prints at a time.
const SHARE: usize = 100_000;

/// A file of JSON Lines.
pub struct Workload {
    pub path: PathBuf,
    /// How many distinct readings it holds, if that is known.
    pub readings: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Shape {
    /// 10,000 devices, a reading every 5 s for an hour
    Fleet,
    /// 1,000,000 devices, a reading every 15 minutes for 2 hours
    Sparse,
    /// 4 devices at 1 kHz for half an hour
    Dense,
    /// The fleet, with 10% of readings up to a day late, and 5% sent twice
    Late,
    /// The readings of `late`, in order and each once
    LateSorted,
    /// The fleet, with full-precision random doubles
    Random,
}

impl Shape {
    fn fleet(self) -> Fleet {
        let fleet = Fleet::default();
        match self {
            Self::Fleet | Self::Late | Self::LateSorted => fleet,
            Self::Sparse => {
                Fleet { devices: 1_000_000, rounds: 8, interval_millis: 900_000, ..fleet }
            }
            Self::Dense => Fleet { devices: 4, rounds: 1_800_000, interval_millis: 1, ..fleet },
            Self::Random => Fleet { full_precision: true, ..fleet },
        }
    }

    /// Generates the file, unless an earlier run left it in `target/tmp/workloads`.
    pub fn workload(self, devices: Option<u32>, rounds: Option<u32>) -> Result<Workload> {
        let usual = self.fleet();
        let (devices, rounds) = (devices.unwrap_or(usual.devices), rounds.unwrap_or(usual.rounds));
        let fleet = Fleet { devices, rounds, ..usual };
        let shape = self.to_possible_value().context("the shape has no name")?;
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("workloads");
        let path = folder.join(format!("{}-{devices}x{rounds}.jsonl", shape.get_name()));
        if !path.exists() {
            eprintln!("generating {}", path.display());
            fs::create_dir_all(&folder)?;
            let partial = path.with_extension("partial");
            write(self.readings(fleet), &partial)?;
            fs::rename(partial, &path)?;
        }
        Ok(Workload { path, readings: Some(fleet.total()) })
    }

    fn readings(self, fleet: Fleet) -> Box<dyn Iterator<Item = Reading>> {
        match self {
            Self::Late => Box::new(with_resends(delayed(fleet)).into_iter()),
            Self::LateSorted => {
                let mut readings = delayed(fleet);
                readings.sort_by_key(|reading| reading.millis);
                Box::new(readings.into_iter())
            }
            _ => Box::new(fleet.readings()),
        }
    }
}

fn delayed(fleet: Fleet) -> Vec<Reading> {
    let interval = i64::from(fleet.interval_millis);
    let (mut rng, mut taken) = (StdRng::seed_from_u64(fleet.seed), HashSet::new());
    let delay = |mut reading: Reading| {
        // Half an interval off the device's own phase, so it replaces no punctual reading.
        while rng.random_bool(0.1) {
            let delay = rng.random_range(0..DAY_MILLIS / interval) * interval + interval / 2;
            if taken.insert((reading.device, reading.millis - delay)) {
                reading.millis -= delay;
                break;
            }
        }
        reading
    };
    fleet.readings().map(delay).collect()
}

fn with_resends(readings: Vec<Reading>) -> Vec<Reading> {
    let (mut rng, mut sent, mut resends) = (StdRng::seed_from_u64(0), Vec::new(), Vec::new());
    for reading in readings {
        sent.push(reading);
        if rng.random_bool(0.05) {
            resends.push(reading);
        }
        // A resend comes some 200,000 readings later, so seldom in the same batch.
        if resends.len() > 10_000 {
            sent.push(resends.swap_remove(rng.random_range(0..resends.len())));
        }
    }
    sent.extend(resends);
    sent
}

/// Printing takes longer than simulating, so every core does a share of it.
fn write(mut readings: impl Iterator<Item = Reading>, path: &Path) -> Result<()> {
    let (mut file, threads) = (File::create(path)?, thread::available_parallelism()?.get());
    let print = |share: &[Reading]| {
        let mut text = Vec::new();
        share.iter().try_for_each(|reading| writeln!(text, "{reading}")).map(|()| text)
    };
    loop {
        let batch: Vec<_> = readings.by_ref().take(threads * SHARE).collect();
        if batch.is_empty() {
            // Otherwise the kernel would write the file out in the middle of a measurement.
            return Ok(file.sync_all()?);
        }
        thread::scope(|scope| -> Result<()> {
            let printers: Vec<_> =
                batch.chunks(SHARE).map(|share| scope.spawn(move || print(share))).collect();
            for printer in printers {
                file.write_all(&printer.join().ok().context("a printer panicked")??)?;
            }
            Ok(())
        })?;
    }
}
