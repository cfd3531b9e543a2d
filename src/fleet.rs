//! A simulated fleet of sensors, for the demo, the benchmarks and the tests.
//!
//! Each sensor has its own phase, up to 20 ms of clock jitter, and drifting, noisy values. One
//! reading in 100,000 is an alarm, 60 degrees too hot. The same options give the same readings.

use std::fmt;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// 2024-06-15T12:00:00Z, when every fleet starts to report.
pub const START_MILLIS: i64 = 1_718_452_800_000;
const JITTER_MILLIS: i64 = 20;
const ALARM_CHANCE: f64 = 1e-5;

#[derive(Clone, Copy, Debug)]
pub struct Fleet {
    pub devices: u32,
    /// Readings for each device.
    pub rounds: u32,
    pub interval_millis: u32,
    /// Whether values keep every digit of a double, where real sensors give two or three.
    pub full_precision: bool,
    pub seed: u64,
}

impl Default for Fleet {
    /// An hour of 10,000 sensors that report every 5 seconds: 7.2 million readings.
    fn default() -> Self {
        Self {
            devices: 10_000,
            rounds: 720,
            interval_millis: 5_000,
            full_precision: false,
            seed: 1,
        }
    }
}

/// Displays as a line of JSON, without the line break.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub device: u32,
    pub millis: i64,
    pub temperature: f64,
    pub humidity: f64,
    pub kwh: f64,
    pub alarm: bool,
}

pub fn device_id(device: u32) -> String {
    format!("sensor-{device:05}")
}

impl Fleet {
    pub fn total(self) -> u64 {
        u64::from(self.devices) * u64::from(self.rounds)
    }

    /// Every reading, in order of arrival.
    pub fn readings(self) -> impl Iterator<Item = Reading> + Send {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let interval = i64::from(self.interval_millis.max(1));
        let jitter = JITTER_MILLIS.min(interval);
        let mut sensors: Vec<_> = (0..self.devices)
            .map(|device| Reading {
                device,
                millis: START_MILLIS + rng.random_range(0..=interval - jitter),
                temperature: 21.0 + 4.0 * normal(&mut rng),
                humidity: rng.random_range(30.0..70.0),
                kwh: rng.random_range(0.0..5.0),
                alarm: false,
            })
            .collect();
        sensors.sort_by_key(|sensor| sensor.millis);
        let round = move |value: f64, scale: f64| {
            if self.full_precision { value } else { (value * scale).round() / scale }
        };
        (0..self.total()).map(move |n| {
            let sensor = &mut sensors[(n % u64::from(self.devices)) as usize];
            sensor.temperature += 0.03 * normal(&mut rng);
            sensor.humidity += 0.1 * normal(&mut rng);
            sensor.kwh += rng.random_range(0.0..0.004);
            let alarm = rng.random_bool(ALARM_CHANCE);
            let reading = Reading {
                device: sensor.device,
                millis: sensor.millis + rng.random_range(0..jitter),
                temperature: round(sensor.temperature + if alarm { 60.0 } else { 0.0 }, 100.0),
                humidity: round(sensor.humidity, 10.0),
                kwh: round(sensor.kwh, 1000.0),
                alarm,
            };
            sensor.millis += interval;
            reading
        })
    }
}

/// A standard normal deviate, by the Box-Muller transform.
fn normal(rng: &mut StdRng) -> f64 {
    let radius = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt();
    radius * (std::f64::consts::TAU * rng.random::<f64>()).cos()
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#"{{"deviceId":"{}","timestamp":{},"#, device_id(self.device), self.millis)?;
        let values = [
            ("temperature", self.temperature, 2),
            ("humidity", self.humidity, 1),
            ("kwh", self.kwh, 3),
        ];
        for (name, value, decimals) in values {
            // Firmware prints a fixed number of decimals: 21.50, not 21.5.
            let scale = 10f64.powi(decimals as i32);
            if (value * scale).round() / scale == value {
                write!(f, r#""{name}":{value:.decimals$},"#)?;
            } else {
                write!(f, r#""{name}":{value},"#)?;
            }
        }
        write!(f, r#""status":"{}"}}"#, if self.alarm { "alarm" } else { "ok" })
    }
}
