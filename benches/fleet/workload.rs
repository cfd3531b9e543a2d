//! The shapes of telemetry that a store must bear.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde::fleet::Fleet;

const DAY_MILLIS: i64 = 86_400_000;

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
    /// The fleet, with full-precision random doubles
    Random,
}

impl Shape {
    fn fleet(self) -> Fleet {
        let fleet = Fleet::default();
        match self {
            Self::Fleet | Self::Late => fleet,
            Self::Sparse => {
                Fleet { devices: 1_000_000, rounds: 8, interval_millis: 900_000, ..fleet }
            }
            Self::Dense => Fleet { devices: 4, rounds: 1_800_000, interval_millis: 1, ..fleet },
            Self::Random => Fleet { full_precision: true, ..fleet },
        }
    }

    /// Writes JSON Lines, and returns how many distinct readings they hold.
    pub fn write(self, devices: Option<u32>, rounds: Option<u32>, path: &Path) -> Result<u64> {
        let usual = self.fleet();
        let (devices, rounds) = (devices.unwrap_or(usual.devices), rounds.unwrap_or(usual.rounds));
        let fleet = Fleet { devices, rounds, ..usual };
        let interval = i64::from(fleet.interval_millis);
        let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
        let mut rng = StdRng::seed_from_u64(fleet.seed);
        let (mut resends, mut late_identities) = (Vec::new(), std::collections::HashSet::new());
        for mut reading in fleet.readings() {
            if self == Self::Late {
                // Half an interval off the device's own phase, so it replaces no punctual reading.
                while rng.random_bool(0.1) {
                    let delay =
                        rng.random_range(0..DAY_MILLIS / interval) * interval + interval / 2;
                    if late_identities.insert((reading.device, reading.millis - delay)) {
                        reading.millis -= delay;
                        break;
                    }
                }
                if rng.random_bool(0.05) {
                    resends.push(reading);
                }
                // A resend comes some 200,000 readings later, so seldom in the same batch.
                if resends.len() > 10_000 {
                    writeln!(out, "{}", resends.swap_remove(rng.random_range(0..resends.len())))?;
                }
            }
            writeln!(out, "{reading}")?;
        }
        resends.iter().try_for_each(|reading| writeln!(out, "{reading}"))?;
        // Otherwise the kernel would write the file out in the middle of the measurement.
        out.into_inner()?.sync_all()?;
        Ok(fleet.total())
    }
}
