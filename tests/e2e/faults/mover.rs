//! Splits and moves chunks at random for the whole run, so that every fault meets a migration.

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use serde_json::json;

use super::edits::DOCUMENTS;
use super::journal::Journal;
use super::readings::{DEVICES, date};
use super::run::SHARDS;
use crate::process::binary;
use crate::workload::READINGS;

const PACE: Duration = Duration::from_millis(400);

/// A fault may make any order fail. What matters is what the readings do meanwhile.
pub fn keep_moving(router: &str, journal: &Journal, turn: &Mutex<()>, mut rng: StdRng) {
    while journal.is_open() {
        let (device, slot) = (rng.random_range(0..DEVICES), rng.random_range(0..720));
        let point = json!({"deviceId": device, "timestamp": date(slot)}).to_string();
        let to = rng.random_range(0..SHARDS).to_string();
        let order: &[&str] = match rng.random_range(0..7) {
            0 => &["move", DOCUMENTS, "--containing", "{}", "--to", &to],
            1 | 2 => &["split", READINGS, "--at", &point],
            _ => &["move", READINGS, "--containing", &point, "--to", &to],
        };
        let turn = turn.lock();
        binary().args(["--server", router, "chunk"]).args(order).output().unwrap();
        drop(turn);
        thread::sleep(PACE);
    }
}
