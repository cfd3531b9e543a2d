//! Steps one server's wall clock, through libfaketime. Its monotonic clock stays true.

use std::fs;

use serde_json::json;

use crate::kafka::tools;
use crate::process::{Sonde, until};

pub const DAY_MILLIS: i64 = 86_400_000;

/// From its next start, the server's clock is so many days ahead, and [`step`] changes that.
pub fn fake(sonde: &mut Sonde, days: i64) {
    let library = tools().join("libfaketime.so");
    assert!(library.exists(), "libfaketime is missing: run `make test`, which installs it");
    write_offset(sonde, days);
    sonde.server_environment = vec![
        ("LD_PRELOAD", library.display().to_string()),
        ("FAKETIME_TIMESTAMP_FILE", sonde.path("clock").display().to_string()),
        ("FAKETIME_CACHE_DURATION", "1".into()),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ("FAKETIME_FORCE_MONOTONIC_FIX", "0".into()),
        ("NO_FAKE_STAT", "1".into()),
    ];
}

/// Sets a running server's clock so many days ahead of the true time, and waits until it shows that.
#[track_caller]
pub fn step(sonde: &Sonde, days: i64) {
    write_offset(sonde, days);
    let now =
        json!([{"$unionWith": {"pipeline": [{"$documents": [{"now": {"$toLong": "$$NOW"}}]}]}}]);
    until("the clock to step", || {
        let shown = sonde.query("no.collection", &now)[0]["now"].as_i64()?;
        let ahead = shown - bson::DateTime::now().timestamp_millis();
        ((ahead - days * DAY_MILLIS).abs() < DAY_MILLIS / 2).then_some(())
    });
}

/// In one step, since the server may read it at any moment.
fn write_offset(sonde: &Sonde, days: i64) {
    fs::write(sonde.path("clock.new"), format!("{days:+}d\n")).expect("a scratch file");
    fs::rename(sonde.path("clock.new"), sonde.path("clock")).expect("a scratch file");
}

/// The arguments of the command that `status` names to confirm a clock, if it names one.
pub fn confirmation(sonde: &Sonde) -> Option<Vec<String>> {
    let status = sonde.status();
    let mut warnings = status["warnings"].as_array()?.iter().filter_map(|it| it.as_str());
    let command = warnings.find(|it| it.starts_with("the clock of"))?.split('`').nth(1)?;
    Some(command.split(' ').skip(1).map(String::from).collect())
}
