//! Devices whose clocks are wrong are stored, and change nothing for the others. A server whose
//! clock is wrong expires nothing early.

use serde_json::{Value, json};
use sonde::fleet::START_MILLIS;

use crate::clock::{self, DAY_MILLIS};
use crate::process::{Sonde, assert_refused, success};
use crate::workload::READINGS;

const HOUR_MILLIS: i64 = 3_600_000;
const WRONG_TIMES: [&str; 5] = [
    "1678-01-01T00:00:00Z",
    "1969-12-31T23:59:59.999Z",
    "1970-01-01T00:00:00Z",
    "2099-01-01T00:00:00Z",
    "2261-12-31T23:59:59.999999999Z",
];

fn line(device: &str, time: Value, t: i64) -> String {
    format!("{}\n", json!({"deviceId": device, "timestamp": time, "t": t}))
}

fn date(millis: i64) -> Value {
    json!({"$date": {"$numberLong": millis.to_string()}})
}

/// What a dashboard of the day asks, of readings, summaries and jobs.
fn answers(sonde: &Sonde) -> Vec<Vec<Value>> {
    let day = json!({"$gte": date(START_MILLIS), "$lt": date(START_MILLIS + 24 * HOUR_MILLIS)});
    let (good, by_id) =
        (json!({"$match": {"deviceId": {"$in": ["a", "z"]}}}), json!({"$sort": {"_id": 1}}));
    let totals = json!({"$group": {"_id": "$deviceId", "n": {"$sum": 1}, "t": {"$avg": "$t"}}});
    let questions = [
        (READINGS, json!([{"$match": {"timestamp": day}}, totals, by_id])),
        (READINGS, json!([good, totals, by_id])),
        (READINGS, json!([good, {"$sort": {"timestamp": -1, "deviceId": 1}}, {"$limit": 2}])),
        ("plant.readings.buckets", json!([good, {"$sort": {"bucketStart": 1, "deviceId": 1}}])),
        ("plant.hourly", json!([{"$match": {"_id.window": day}}, by_id])),
    ];
    questions.iter().map(|(collection, pipeline)| sonde.query(collection, pipeline)).collect()
}

#[test]
fn wrong_clocks_affect_no_other_reading_query_job_or_compaction() {
    let sonde = Sonde::start(&["--shards", "2"]);
    let good = |minutes: std::ops::Range<i64>| -> String {
        let both = |n| ["a", "z"].map(|device| line(device, json!(START_MILLIS + n * 60_000), n));
        minutes.flat_map(both).collect()
    };
    success(sonde.import(READINGS, &good(0..120), &[]));
    for (job, window) in [("hourly", "1h"), ("yearly", "366d")] {
        let into = format!("plant.{job}");
        let flags = ["--window", window, "--refresh", "1d", "--timezone", "Europe/Brussels"];
        sonde
            .ok(&[&["job", "create", job, "--from", READINGS, "--into", &into], &flags[..]]
                .concat());
    }
    let run = |job| sonde.json(&["job", "run", job]).remove(0)["windows"].clone();
    run("hourly");
    let before = answers(&sonde);
    assert!(before.iter().all(|rows| rows.len() >= 2), "{before:?}");

    let wrong: String = WRONG_TIMES.iter().map(|time| line("m", json!(time), 1000)).collect();
    success(sonde.import(READINGS, &wrong, &[]));
    for beyond in ["1677-12-31T23:59:59.999999999Z", "2262-01-01T00:00:00Z"] {
        assert_refused(
            &sonde.import(READINGS, &line("m", json!(beyond), 0), &[]),
            &["1678 to 2261"],
        );
    }
    for _ in ["from the head", "after a flush"] {
        for job in ["hourly", "yearly"] {
            run(job);
            let total = json!([{"$match": {"_id.key": "m"}}, {"$group": {"_id": 0, "n": {"$sum": "$count"}}}]);
            assert_eq!(sonde.query(&format!("plant.{job}"), &total)[0]["n"], WRONG_TIMES.len());
        }
        assert_eq!(answers(&sonde), before);
        let pipeline = json!([{"$match": {"deviceId": "m"}}, {"$count": "n"}]);
        for collection in [READINGS, "plant.readings.buckets"] {
            assert_eq!(sonde.query(collection, &pipeline)[0]["n"], WRONG_TIMES.len());
        }
        sonde.ok(&["compact"]);
    }

    // The present is not closed by a reading from the future.
    success(sonde.import(READINGS, &good(120..121), &[]));
    run("hourly");
    let later = answers(&sonde);
    assert_eq!(later[4].len(), before[4].len() + 2);

    // A clock that jumps about. Sent twice, each of its hours has runs to compact.
    sonde.ok(&["job", "drop", "hourly"]);
    let hours: i64 = 2000;
    let jump = |n: i64| line("n", date((n * 7919 % hours) * 100 * HOUR_MILLIS), 1);
    for _ in 0..2 {
        success(sonde.import(READINGS, &(0..hours).map(jump).collect::<String>(), &[]));
        assert_eq!(answers(&sonde), later);
        sonde.ok(&["compact"]);
    }
    assert_eq!(answers(&sonde), later);
    assert_eq!(sonde.count(READINGS), 242 + 5 + hours as u64);
    run("yearly");
    let totals = json!([
        {"$group": {"_id": "$_id.key", "n": {"$sum": "$count"}}}, {"$sort": {"_id": 1}},
    ]);
    let expected = [("a", 121), ("m", 5), ("n", hours), ("z", 121)];
    let expected = expected.map(|(device, n)| json!({"_id": device, "n": n}));
    assert_eq!(sonde.query("plant.yearly", &totals), expected);
}

/// A server with readings of 1, 40 and 80 days ago, and a job that keeps the rows of the first two.
fn with_retention() -> Sonde {
    let mut sonde = Sonde::new("127.0.0.1:0", &[]);
    clock::fake(&mut sonde, 0);
    sonde.restart();
    let now = bson::DateTime::now().timestamp_millis();
    let lines = [1, 40, 80].map(|days| line("a", json!(now - days * DAY_MILLIS), days));
    success(sonde.import(READINGS, &lines.concat(), &[]));
    sonde.ok(&["job", "create", "j", "--from", READINGS, "--into", "plant.j", "--keep", "60d"]);
    sonde.ok(&["job", "run", "j"]);
    sonde.ok(&["collection", "set", READINGS, "--keep-raw", "30d", "--keep-summaries", "90d"]);
    assert_eq!((remains(&sonde), clock::confirmation(&sonde)), ([1, 3, 2], None));
    sonde
}

/// How many raw readings, summarised readings and job rows there are, once all that is due has gone.
fn remains(sonde: &Sonde) -> [u64; 3] {
    sonde.ok(&["compact"]);
    sonde.ok(&["job", "run", "j"]);
    [sonde.query(READINGS, &json!([])).len() as u64, sonde.count(READINGS), sonde.count("plant.j")]
}

fn confirm(sonde: &Sonde) {
    let words = clock::confirmation(sonde).expect("a warning");
    sonde.ok(&Vec::from_iter(words.iter().map(String::as_str)));
    assert_eq!(clock::confirmation(sonde), None);
}

#[test]
fn a_jump_of_the_servers_clock_expires_nothing_until_it_is_confirmed() {
    let mut sonde = with_retention();
    for days in [365, -365] {
        clock::step(&sonde, days);
        sonde.ok(&["collection", "set", READINGS, "--keep-raw", "30d"]);
        assert_eq!(remains(&sonde), [1, 3, 2]);
        assert!(clock::confirmation(&sonde).is_some());
        clock::step(&sonde, 0);
        assert_eq!((remains(&sonde), clock::confirmation(&sonde)), ([1, 3, 2], None));
    }

    sonde.kill();
    clock::fake(&mut sonde, 25);
    sonde.restart();
    assert_eq!(remains(&sonde), [1, 3, 2]);
    sonde.ok(&["collection", "create", "plant.new", "--keep-raw", "1d"]);
    let now = json!(bson::DateTime::now().timestamp_millis());
    success(sonde.import("plant.new", &line("a", now, 0), &[]));

    // This machine's clock does not agree with the server's.
    assert_refused(&sonde.run(&["clock", "confirm"]), &["set that clock right"]);
    confirm(&sonde);
    assert_eq!(remains(&sonde), [1, 2, 1]);
    sonde.restart();
    assert_eq!(clock::confirmation(&sonde), None);
}

#[test]
fn a_restored_cluster_expires_from_the_time_of_its_backup() {
    let original = with_retention();
    original.ok(&["backup", "backup"]);
    let mut restored = Sonde::new("127.0.0.1:0", &[]);
    original.ok(&["restore", "backup", "--data", restored.data().to_str().unwrap()]);
    clock::fake(&mut restored, 365);
    restored.restart();
    assert_eq!(remains(&restored), [1, 3, 2]);
    let windows_run = |sonde: &Sonde| sonde.json(&["job", "list"])[0]["windowsRun"].as_u64();
    assert!(windows_run(&restored) > windows_run(&original), "a restored job checks its rows");
    confirm(&restored);
    assert_eq!(remains(&restored), [0, 0, 0]);
}

#[test]
fn a_server_works_with_a_clock_past_the_range_of_an_object_id() {
    let mut sonde = Sonde::new("127.0.0.1:0", &[]);
    clock::fake(&mut sonde, 100 * 365);
    sonde.restart();
    success(sonde.import("plant.notes", "{\"n\": 1}\n{\"n\": 2}\n", &["--plain"]));
    sonde.query("plant.notes", &json!([{"$unset": "_id"}, {"$out": "copy"}]));
    assert_eq!(sonde.count("plant.copy"), 2);
}
