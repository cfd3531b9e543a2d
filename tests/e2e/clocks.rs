//! Devices whose clocks are wrong are stored, and change nothing for the others.

use serde_json::{Value, json};
use sonde::fleet::START_MILLIS;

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
