//! Rounds of readings whose totals are easy to check, and a client that keeps sending them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::json;
use sonde::client::Client;
use sonde::v1::WriteRequest;
use sonde::v1::write_request::Documents;
use tonic::Status;

use crate::cluster::Cluster;
use crate::process::{Sonde, json_lines, success, until};
use crate::workload::READINGS;

pub const DEVICES: u64 = 20;

/// A reading of every device in each round, whose `n` is the round.
pub fn rounds(rounds: Range<u64>) -> String {
    let reading = |round: u64, device| {
        json!({"deviceId": device, "timestamp": 1_718_452_800 + round, "n": round}).to_string()
    };
    let all = rounds.flat_map(|round| (0..DEVICES).map(move |device| reading(round, device)));
    all.collect::<Vec<_>>().join("\n")
}

#[track_caller]
pub fn store(sonde: &Sonde, range: Range<u64>, concern: &str) {
    success(sonde.import(READINGS, &rounds(range), &["--write-concern", concern]));
}

/// Checks that a node sees exactly the rounds before `end`.
#[track_caller]
pub fn assert_has(sonde: &Sonde, read: &str, end: u64) {
    let totals = r#"[{"$group": {"_id": null, "count": {"$sum": 1}, "n": {"$sum": "$n"}}}]"#;
    let expected =
        json!({"_id": null, "count": DEVICES * end, "n": DEVICES * (0..end).sum::<u64>()});
    assert_eq!(sonde.json(&["query", READINGS, totals, "--read", read]), [expected]);
}

/// Checks every data node's own replicas, which a secondary read prefers, after one more round.
#[track_caller]
pub fn assert_all_have(cluster: &mut Cluster, nodes: &[usize], end: u64) {
    cluster.converge();
    store(&cluster[nodes[0]], end..end + 1, "all");
    nodes.iter().for_each(|&node| assert_has(&cluster[node], "secondary", end + 1));
}

pub fn write(
    address: &str,
    range: Range<u64>,
    concern: i32,
    deadline: Duration,
) -> Result<(), Status> {
    let mut request = tonic::Request::new(WriteRequest {
        collection: READINGS.into(),
        documents: Some(Documents::DocumentsJson(rounds(range))),
        write_concern: concern,
        options: None,
    });
    request.set_timeout(deadline);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        Client::connect(address).await.unwrap().ingest().write(request).await
    })?;
    Ok(())
}

/// Runs `events` while a node takes writes and primary reads, none of which may fail. Returns how
/// many rounds there are afterwards.
pub fn under_traffic(address: &str, start: u64, events: impl FnOnce()) -> u64 {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut end = start;
            while !is_done.load(Ordering::Relaxed) {
                write(address, end..end + 1, 0, Duration::from_secs(60)).unwrap();
                end += 1;
                let mut count = crate::process::binary();
                count.args(["--server", address, "--format", "json", "query", READINGS]);
                let count = success(count.arg(r#"[{"$count": "n"}]"#).output().unwrap());
                assert_eq!(json_lines(&count), [json!({"n": end * DEVICES})]);
            }
            end
        });
        let done = Done(&is_done);
        events();
        drop(done);
        traffic.join().unwrap()
    })
}

pub const NOISE: &str = "plant.noise";

/// Readings of 100 devices that do not compress, one a minute. A thousand minutes fill a few segments.
pub fn noise(minutes: Range<u64>) -> String {
    let reading = |at: u64| {
        format!("d{:02},{},{}\n", at % 100, 1_718_452_800 + at / 100 * 60, (at as f64).sin())
    };
    "deviceId,timestamp,x\n".to_owned()
        + &String::from_iter((100 * minutes.start..100 * minutes.end).map(reading))
}

/// A query that reads every one of those readings.
pub const SCAN: &str = r#"[{"$group": {"_id": null, "x": {"$sum": {"$toLong": {"$multiply": ["$x", 1e9]}}}, "n": {"$sum": 1}}}]"#;

#[track_caller]
pub fn await_warning(sonde: &Sonde, words: &[&str]) -> String {
    until(&format!("a warning with {words:?}"), || {
        let warnings = sonde.status()["warnings"].take();
        let mut texts = warnings.as_array()?.iter().filter_map(|it| it.as_str());
        texts.find(|text| words.iter().all(|word| text.contains(word))).map(String::from)
    })
}
