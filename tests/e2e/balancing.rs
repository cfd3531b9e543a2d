//! The balancer on one node with several shards, while readings keep arriving.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sonde::fleet::{Fleet, Reading, device_id};

use crate::process::{Sonde, success, until};
use crate::workload::{READINGS, assert_holds, shard_readings};

/// Longer than the window of writes, which the balancer waits for after a move.
const REST: Duration = Duration::from_secs(25);
const DEVICES: u32 = 400;
/// About 1.5 MB, far less than one chunk of the default size.
const HISTORY: u32 = 200;

/// Readings that hardly compress, so that few make a chunk. Temperatures stay easy to sum exactly.
fn bulky(fleet: Fleet) -> impl Iterator<Item = Reading> {
    let readings = Fleet { full_precision: true, ..fleet }.readings();
    readings.map(|it| Reading { temperature: (it.temperature * 100.0).round() / 100.0, ..it })
}

fn import(sonde: &Sonde, readings: &[Reading]) {
    let text: String = readings.iter().map(|reading| format!("{reading}\n")).collect();
    success(sonde.import(READINGS, &text, &[]));
}

/// Sends a fleet's readings round by round, and checks the count after each.
struct Feed<'a> {
    sonde: &'a Sonde,
    readings: Box<dyn Iterator<Item = Reading>>,
    sent: Vec<Reading>,
}

impl<'a> Feed<'a> {
    fn start(sonde: &'a Sonde) -> Self {
        let fleet = Fleet { devices: DEVICES, rounds: u32::MAX, ..Fleet::default() };
        let mut feed = Self { sonde, readings: Box::new(bulky(fleet)), sent: Vec::new() };
        feed.send(HISTORY, DEVICES);
        sonde.ok(&["compact"]);
        feed
    }

    /// Only the first `devices` report.
    fn send(&mut self, rounds: u32, devices: u32) {
        let readings = self.readings.by_ref().take((rounds * DEVICES) as usize);
        let readings: Vec<_> = readings.filter(|reading| reading.device < devices).collect();
        import(self.sonde, &readings);
        self.sent.extend(readings);
        assert_eq!(self.sonde.count(READINGS), self.sent.len() as u64);
        thread::sleep(Duration::from_millis(200));
    }
}

fn figure(sonde: &Sonde, name: &str) -> u64 {
    sonde.json(&["balancer", "status"])[0][name].as_u64().unwrap()
}

fn of_shards(sonde: &Sonde, name: &str) -> Vec<f64> {
    let status = sonde.status();
    status["shards"].as_array().unwrap().iter().map(|it| it[name].as_f64().unwrap()).collect()
}

fn is_within(share: f64, figures: &[f64]) -> bool {
    let mean = figures.iter().sum::<f64>() / figures.len() as f64;
    mean > 0.0 && figures.iter().all(|figure| (figure - mean).abs() <= share * mean)
}

fn chunks(sonde: &Sonde) -> Vec<Value> {
    sonde.json(&["chunk", "list", READINGS])
}

#[test]
fn one_shard_grows_to_four_under_ingest_then_rests_and_drains_back() {
    let sonde = Sonde::start(&[]);
    let mut feed = Feed::start(&sonde);
    // What `status` shows for readings that are not flushed yet is only an estimate.
    let bytes_per_reading = of_shards(&sonde, "bytes")[0] / feed.sent.len() as f64;
    thread::scope(|scope| {
        let adding = scope.spawn(|| (1..4).for_each(|_| _ = sonde.ok(&["shard", "add"])));
        while !adding.is_finished() {
            feed.send(1, DEVICES);
        }
    });

    let (mut moves, mut last_move, mut necessary) = (0, Instant::now(), 0.0);
    until("the balancer to rest", || {
        feed.send(1, DEVICES);
        let so_far = figure(&sonde, "moves");
        if so_far > moves {
            necessary = 0.75 * feed.sent.len() as f64 * bytes_per_reading;
            (moves, last_move) = (so_far, Instant::now());
        }
        (moves > 0 && last_move.elapsed() > REST).then_some(())
    });
    let moved = figure(&sonde, "bytesMoved") as f64;
    assert!(moved <= 1.3 * necessary, "{moved} bytes moved, of which {necessary} had to");
    sonde.ok(&["compact"]);
    let bytes = of_shards(&sonde, "bytes");
    assert!(bytes.len() == 4 && is_within(0.2, &bytes), "{bytes:?}");
    println!("{moves} moves of {:.2} times the necessary bytes left {bytes:?}", moved / necessary);
    assert!(sonde.log().contains("from shard 0 to shard 3: shard 0 "), "no reason was logged");
    assert_holds(&sonde, feed.sent.iter().copied());

    sonde.ok(&["balancer", "off"]);
    thread::scope(|scope| {
        let drain = |shard| _ = sonde.ok(&["shard", "drain", shard]);
        let draining = scope.spawn(move || ["0", "3", "1"].map(drain));
        while !draining.is_finished() {
            feed.send(1, DEVICES);
        }
    });
    assert_eq!(shard_readings(&sonde), [feed.sent.len() as u64]);
    assert_holds(&sonde, feed.sent.into_iter());
}

#[test]
fn devices_of_unlike_width_end_even_in_bytes_and_stay_put() {
    let sonde = Sonde::start(&[]);
    let reading = |at: u32| {
        let (device, time) = (at % 200, 1_718_452_800 + at / 200 * 30);
        let mut reading = json!({"deviceId": device, "timestamp": time, "t": at % 97});
        if device < 50 {
            reading["noise"] = (0..8).map(|nth| f64::from(8 * at + nth).sin()).collect();
        }
        reading.to_string()
    };
    success(sonde.import(READINGS, &Vec::from_iter((0..80_000).map(reading)).join("\n"), &[]));
    (1..4).for_each(|_| _ = sonde.ok(&["shard", "add"]));
    let (mut moves, mut last_move) = (0, Instant::now());
    until("the balancer to rest", || {
        let so_far = figure(&sonde, "moves");
        assert!(so_far < 20, "it does not rest");
        if so_far > moves {
            (moves, last_move) = (so_far, Instant::now());
        }
        thread::sleep(Duration::from_millis(500));
        // After a move it waits to learn the writes anew, and only then refines its cuts.
        (moves > 0 && last_move.elapsed() > REST * 2 / 3).then_some(())
    });
    let bytes = of_shards(&sonde, "bytes");
    assert!(is_within(0.2, &bytes), "{bytes:?}");
    assert_eq!(sonde.count(READINGS), 80_000);
}

#[test]
fn writes_to_one_shards_devices_are_spread_and_the_bytes_end_even_again() {
    let sonde = Sonde::start(&["--shards", "4"]);
    let mut feed = Feed::start(&sonde);
    assert!(is_within(0.1, &of_shards(&sonde, "bytes")));
    let mut shares = || {
        let before = of_shards(&sonde, "readings");
        feed.send(5, DEVICES / 4);
        let after = of_shards(&sonde, "readings");
        Vec::from_iter(after.iter().zip(before).map(|(after, before)| after - before))
    };
    assert_eq!(shares().iter().filter(|&&share| share > 0.0).count(), 1);
    let shares = until("even writes and bytes", || {
        let (moves, shares) = (figure(&sonde, "moves"), shares());
        let is_even = is_within(0.3, &shares) && is_within(0.15, &of_shards(&sonde, "readings"));
        (is_even && figure(&sonde, "moves") == moves).then_some(shares)
    });
    let bytes = until("even bytes on disk", || {
        sonde.ok(&["compact"]);
        Some(of_shards(&sonde, "bytes")).filter(|bytes| is_within(0.2, bytes))
    });
    println!(
        "{} moves left the writes {shares:?} and the bytes {bytes:?}",
        figure(&sonde, "moves")
    );
    assert_holds(&sonde, feed.sent.into_iter());
}

#[test]
fn large_chunks_split_even_inside_one_device_and_small_ones_merge() {
    const CHUNK_SIZE: u64 = 64 << 10;
    let sonde = Sonde::start(&["--chunk-size", &CHUNK_SIZE.to_string()]);
    sonde.ok(&["balancer", "off"]);
    // A day of each device is several chunks' worth.
    let fleet = Fleet { devices: 2, rounds: 8640, interval_millis: 10_000, ..Fleet::default() };
    import(&sonde, &Vec::from_iter(bulky(fleet)));
    sonde.ok(&["compact"]);
    let split = until("the chunks to split", || {
        let chunks = chunks(&sonde);
        chunks.iter().all(|chunk| chunk["bytes"].as_u64().unwrap() <= CHUNK_SIZE).then_some(chunks)
    });
    let is_inside = |chunk: &Value| chunk["min"]["timestamp"].get("$date").is_some();
    assert!(split.iter().any(is_inside), "{split:?}");
    assert_holds(&sonde, bulky(fleet));

    let beyond = |chunk: &Value| chunk["min"]["deviceId"].as_str() > Some(&device_id(1));
    for device in 2..6 {
        let at = json!({"deviceId": device_id(device)}).to_string();
        sonde.ok(&["chunk", "split", READINGS, "--at", &at]);
    }
    assert!(chunks(&sonde).iter().any(beyond));
    sonde.ok(&["balancer", "on"]);
    let merged = until("the empty chunks to merge", || {
        Some(chunks(&sonde)).filter(|chunks| !chunks.iter().any(beyond))
    });
    assert!(merged.iter().all(|it| it["bytes"].as_u64().unwrap() <= CHUNK_SIZE), "{merged:?}");
    assert_eq!(figure(&sonde, "moves"), 0);
    assert_holds(&sonde, bulky(fleet));
}
