//! `--keep-raw` and `--keep-summaries`: old readings are written first, and the retention set after.

use std::path::Path;
use std::process::Output;
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, json_lines, success, until};
use crate::web;
use crate::workload::{READINGS, add_source};

const HOUR: i64 = 3_600_000;
/// The hours that have readings, by how long ago they began. The first two expire with a day's
/// retention, and the first loses its summaries with three days'.
const AGES: [i64; 3] = [100, 50, 2];
/// Devices and their seconds between readings. The first has stored summaries of both spans, the
/// second only hourly ones, and the others none.
const DEVICES: [(&str, i64); 4] = [("a", 10), ("b", 60), ("c", 3600), ("d", 3600)];
const PER_HOUR: u64 = 360 + 60 + 2;

fn ago(hours: i64) -> i64 {
    static THIS_HOUR: LazyLock<i64> =
        LazyLock::new(|| bson::DateTime::now().timestamp_millis() / HOUR * HOUR);
    *THIS_HOUR - hours * HOUR
}

fn date(millis: i64) -> Value {
    json!({"$date": {"$numberLong": millis.to_string()}})
}

fn reading(device: &str, millis: i64) -> String {
    let n = millis / 10_000 % 97;
    let price = json!({"$numberDecimal": "1.5"});
    let reading = json!({"deviceId": device, "timestamp": millis, "n": n, "t": n as f64 / 4.0, "site": device, "tags": [n], "price": price});
    format!("{reading}\n")
}

/// Writes the history twice, so that stored runs and the head overlap.
fn fill(sonde: &Sonde) {
    let mut text = String::new();
    for (age, (device, step)) in AGES.into_iter().flat_map(|age| DEVICES.map(|it| (age, it))) {
        text.extend((0..3600 / step).map(|nth| reading(device, ago(age) + 1000 * step * nth)));
    }
    sonde.ok(&["balancer", "off"]);
    success(sonde.import(READINGS, &text, &[]));
    sonde.ok(&["compact"]);
    success(sonde.import(READINGS, &text, &[]));
}

fn keep(sonde: &Sonde, flags: &[&str]) {
    sonde.ok(&[&["collection", "set", READINGS], flags].concat());
}

fn since(millis: i64) -> Value {
    json!({"$match": {"timestamp": {"$gte": date(millis)}}})
}

fn attempt(sonde: &Sonde, pipeline: &Value, flags: &[&str]) -> Output {
    sonde.run(&[&["query", READINGS, &pipeline.to_string(), "--format", "json"], flags].concat())
}

/// Answers that must outlast the raw readings.
fn summaries(sonde: &Sonde) -> [Vec<Value>; 4] {
    let by = |unit: &str, size: i32| {
        let at = json!({"$dateTrunc": {"date": "$timestamp", "unit": unit, "binSize": size}});
        json!({"$group": {"_id": {"site": "$site", "at": at}, "count": {"$sum": 1},
                          "n": {"$sum": "$n"}, "t": {"$avg": "$t"}, "top": {"$max": "$t"}}})
    };
    let earliest = json!([{"$group": {"_id": "$deviceId", "n": {"$first": "$n"}}}]);
    [
        sonde.query(READINGS, &json!([by("hour", 1)])),
        sonde.query(READINGS, &json!([since(ago(60)), by("minute", 5)])),
        sonde.query(READINGS, &earliest),
        sonde.query(
            "plant.readings.buckets",
            &json!([{"$sort": {"deviceId": 1, "bucketStart": 1}}]),
        ),
    ]
}

fn listed(sonde: &Sonde) -> Value {
    sonde.json(&["collection", "list"]).into_iter().find(|it| it["name"] == READINGS).unwrap()
}

#[test]
fn summaries_and_job_outputs_outlast_the_raw_readings() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    fill(&sonde);
    let squares = json!({"$group": {"_id": null, "n": {"$sum": {"$multiply": ["$n", "$n"]}}}});
    let outputs = |sonde: &Sonde| {
        ["plain", "squares"].map(|job| {
            sonde.ok(&["job", "run", job, "--all"]);
            sonde.query(&format!("plant.{job}"), &json!([]))
        })
    };
    let create = |job: &str, flags: &[&str]| {
        let words = ["job", "create", job, "--from", READINGS, "--into", &format!("plant.{job}")];
        sonde.ok(&[&words[..], flags].concat());
    };
    create("plain", &[]);
    create("squares", &["--pipeline", &json!([squares]).to_string()]);
    let (before, rows) = (summaries(&sonde), outputs(&sonde));
    let recent = sonde.query(READINGS, &json!([since(ago(3)), squares]));
    assert_eq!((rows[0].len(), rows[1].len()), (12, 3));

    keep(&sonde, &["--keep-raw", "1d"]);
    assert_eq!(summaries(&sonde), before);
    sonde.ok(&["compact"]);
    sonde.restart();
    assert_eq!((summaries(&sonde), &outputs(&sonde)), (before, &rows));
    let list = listed(&sonde);
    assert_eq!([&list["keepRaw"], &list["keepSummaries"]], ["1d", "forever"]);
    assert_eq!((sonde.count(READINGS), &list["readings"]), (3 * PER_HOUR, &json!(3 * PER_HOUR)));

    // With no start, a pipeline reads what remains, and no hour counts in part.
    assert_eq!(sonde.query(READINGS, &json!([])).len() as u64, PER_HOUR);
    assert_eq!(sonde.query(READINGS, &json!([squares])), recent);
    let (warm, count) = (json!({"$match": {"n": {"$gt": 40}}}), json!({"$count": "n"}));
    assert_eq!(
        sonde.query(READINGS, &json!([warm, count])),
        sonde.query(READINGS, &json!([since(ago(3)), warm, count]))
    );
    let ragged = json!([since(ago(50) + 61_000), count]);
    for pipeline in [&json!([since(ago(60))]), &json!([since(ago(60)), squares]), &ragged] {
        assert_refused(&attempt(&sonde, pipeline, &[]), &["range has expired", "--snap"]);
    }
    let snapped = success(attempt(&sonde, &ragged, &["--snap"]));
    assert_eq!(json_lines(&snapped), [json!({"n": 2 * PER_HOUR})]);
    let both = json!([{"$gte": ["$timestamp", date(ago(50) + 61_000)]}, {"$ne": ["$site", "z"]}]);
    let ragged = json!([{"$match": {"$expr": {"$and": both}}}, count]);
    assert_eq!(success(attempt(&sonde, &ragged, &["--snap"])), snapped);

    assert_refused(
        &sonde.run(&["collection", "set", READINGS, "--keep-summaries", "1h"]),
        &["--keep-raw"],
    );
    keep(&sonde, &["--keep-summaries", "3d"]);
    sonde.ok(&["compact"]);
    assert_eq!(listed(&sonde)["readings"], 2 * PER_HOUR);
    // Nothing comes back, and so nothing can count twice.
    keep(&sonde, &["--keep-raw", "forever", "--keep-summaries", "forever"]);
    assert_refused(&sonde.import(READINGS, &reading("a", ago(50)), &[]), &["--keep-raw"]);
    assert_eq!((sonde.count(READINGS), outputs(&sonde)), (2 * PER_HOUR, rows));
    let too_early = attempt(&sonde, &json!([since(ago(100)), count]), &[]);
    assert_refused(&too_early, &["range has expired", "--keep-summaries"]);

    sonde.ok(&["job", "drop", "plain"]);
    let daily = ["job", "create", "daily", "--from", READINGS, "--into", "plant.plain"];
    assert_refused(&sonde.run(&[&daily[..], &["--window", "1d"]].concat()), &["overlap", "--into"]);
}

#[test]
fn chunks_split_and_move_with_their_summaries() {
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    cluster.settle();
    fill(&cluster[0]);
    let before = summaries(&cluster[0]);
    keep(&cluster[1], &["--keep-raw", "1d"]);
    cluster[0].ok(&["compact"]);
    let sonde = &cluster[2];
    sonde.ok(&["chunk", "split", READINGS, "--at", r#"{"deviceId": "b"}"#]);
    for (device, to) in [("b", "0"), ("b", "1"), ("a", "0"), ("a", "1"), ("c", "1"), ("b", "0")] {
        let within = json!({"deviceId": device}).to_string();
        sonde.ok(&["chunk", "move", READINGS, "--containing", &within, "--to", to]);
        assert_eq!(summaries(sonde), before);
        assert_eq!(listed(sonde)["readings"], 3 * PER_HOUR);
    }
    sonde.ok(&["compact"]);
    let lost = cluster.primary(0);
    cluster.kill(lost);
    let sonde = &cluster[cluster.others(lost)[0]];
    assert_eq!(summaries(sonde), before);
    assert_eq!(sonde.query(READINGS, &json!([])).len() as u64, PER_HOUR);
}

#[test]
fn an_old_reading_is_rejected_alone_at_every_door() {
    let kafka = Kafka::start();
    kafka.create_topic("late", 1);
    let sonde = Sonde::start(&["--http", "127.0.0.1:0"]);
    sonde.ok(&["collection", "create", READINGS, "--keep-raw", "30d"]);
    add_source(&sonde, &kafka, "late", "late", &[]);
    let pair = |device| [ago(50), ago(1)].map(|millis| reading(device, millis));
    let produce = |device| {
        kafka.produce("late", pair(device).map(|text| (None, Some(text.into_bytes()))));
    };
    produce("early");
    until("both readings", || (sonde.count(READINGS) == 2).then_some(()));

    keep(&sonde, &["--keep-raw", "1d"]);
    produce("kafka");
    let letters = until("a dead letter", || {
        Some(sonde.query("plant.readings.rejected", &json!([]))).filter(|all| !all.is_empty())
    });
    assert_eq!((letters.len(), &letters[0]["offset"]), (1, &json!(2)));
    assert!(letters[0]["reason"].as_str().unwrap().contains("--keep-raw"));

    let imported = sonde.import(READINGS, &pair("file").concat(), &[]);
    assert_refused(&imported, &["line 1", "expired"]);
    let csv = format!("deviceId,timestamp,n\nweb,{},1\nweb,{},2\n", ago(50), ago(1));
    let posted = web::post(&sonde.http_address(), "/v1/write/plant.readings", csv).json();
    assert_eq!(
        [&posted["stored"], &posted["rejected"], &posted["rejections"][0]["line"]],
        [1, 1, 2]
    );
    let older = json!({"$dateSubtract": {"startDate": "$timestamp", "unit": "day", "amount": 3}});
    let merge = json!([{"$set": {"timestamp": older}}, {"$merge": "readings"}]);
    assert_refused(&attempt(&sonde, &merge, &[]), &["expired"]);
    assert_eq!(sonde.count(READINGS), 5);
}

fn table_bytes(folder: &Path) -> u64 {
    let size = |entry: std::fs::DirEntry| match entry.path() {
        path if path.is_dir() => table_bytes(&path),
        path if path.extension().is_some_and(|it| it == "sst") => {
            entry.metadata().map_or(0, |it| it.len())
        }
        _ => 0,
    };
    std::fs::read_dir(folder).unwrap().flatten().map(size).sum()
}

#[test]
fn the_disk_is_given_back_without_being_asked() {
    let sonde = Sonde::start(&["--shards", "1"]);
    let noisy = |nth: i64| {
        let t = (nth as f64).sin();
        format!("{}\n", json!({"deviceId": "a", "timestamp": ago(50) + 100 * nth, "t": t}))
    };
    success(sonde.import(READINGS, &(0..20_000).map(noisy).collect::<String>(), &[]));
    sonde.ok(&["compact"]);
    let shard = sonde.data().join("shard-0");
    let full = table_bytes(&shard);
    keep(&sonde, &["--keep-raw", "1d"]);
    until("the space", || (table_bytes(&shard) < full / 5).then_some(()));
    assert_eq!(sonde.count(READINGS), 20_000);
}

#[test]
fn a_restore_warns_of_expiry_and_can_turn_it_off() {
    let sonde = Sonde::start(&[]);
    success(sonde.import(READINGS, &reading("a", ago(2)), &[]));
    let retention = |sonde: &Sonde| sonde.json(&["collection", "list"])[0]["keepRaw"].clone();
    keep(&sonde, &["--keep-raw", "1d"]);
    assert_eq!(retention(&sonde), "1d");
    sonde.ok(&["backup", "backup"]);
    let warned = sonde.run(&["restore", "backup", "--data", "usual"]);
    assert!(String::from_utf8_lossy(&warned.stderr).contains("--keep-all"), "{warned:?}");

    let mut restored = Sonde::new("127.0.0.1:0", &[]);
    sonde.ok(&["restore", "backup", "--keep-all", "--data", restored.data().to_str().unwrap()]);
    restored.restart();
    assert_eq!((retention(&restored), restored.count(READINGS)), (json!("forever"), 1));
}
