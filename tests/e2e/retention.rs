//! `--keep-raw` and `--keep-summaries`: old readings are written first, and the retention set after.

use std::path::Path;
use std::process::Output;
use std::sync::LazyLock;

use bson::doc;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::differential::mongod::Connection;
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, json_lines, success, until};
use crate::web;
use crate::workload::{READINGS, add_source, call};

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

fn ignoring_expired(sonde: &Sonde, pipeline: &Value) -> Vec<Value> {
    json_lines(&success(attempt(sonde, pipeline, &["--ignore-expired"])))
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
    let jobs = sonde.json(&["job", "list"]);
    let is_frozen = |job| jobs.iter().any(|it| it["name"] == job && !it["frozenBefore"].is_null());
    assert_eq!(["plain", "squares"].map(is_frozen), [false, true]);
    assert!(sonde.ok(&["job", "run", "squares"]).contains("may be out of date"));
    let copy = json!([{"$out": "copy"}]);
    assert_refused(&attempt(&sonde, &copy, &[]), &["$out", "--ignore-expired"]);
    success(attempt(&sonde, &copy, &["--ignore-expired"]));
    let list = listed(&sonde);
    assert_eq!([&list["keepRaw"], &list["keepSummaries"]], ["1d", "forever"]);
    assert_eq!((sonde.count(READINGS), &list["readings"]), (3 * PER_HOUR, &json!(3 * PER_HOUR)));

    assert_eq!(ignoring_expired(&sonde, &json!([squares])), recent);
    let count = json!({"$count": "n"});
    let ragged = json!([since(ago(50) + 61_000), count]);
    for pipeline in [&json!([since(ago(60)), squares]), &ragged] {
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
fn a_pipeline_that_aggregates_counts_expired_readings_or_fails() {
    let sonde = Sonde::start(&["--shards", "2", "--http", "127.0.0.1:0", "--mongo", "127.0.0.1:0"]);
    fill(&sonde);
    let count = json!({"$count": "n"});
    let spread = json!({"$group": {"_id": null, "n": {"$sum": 1}, "s": {"$stdDevPop": "$n"}}});
    let rank = json!({"sortBy": {"timestamp": 1}, "output": {"r": {"$documentNumber": {}}}});
    let (one, first) = (json!({"$limit": 1}), json!({"$match": {"deviceId": "c"}}));
    let lookup = json!({"$lookup": {"from": "readings", "pipeline": [first], "as": "all"}});
    let aggregations = [
        ("$group", json!([spread])),
        ("$count", json!([{"$match": {"n": {"$gt": 40}}}, count])),
        ("$sortByCount", json!([{"$unwind": "$tags"}, {"$sortByCount": "$tags"}])),
        ("$setWindowFields", json!([first, {"$setWindowFields": rank}])),
        ("$facet", json!([{"$facet": {"all": [spread]}}])),
        ("$count", json!([since(ago(3)), {"$unionWith": "readings"}, count])),
        ("$lookup", json!([since(ago(3)), one, lookup, {"$project": {"n": {"$size": "$all"}}}])),
    ];
    keep(&sonde, &["--keep-raw", "1d"]);
    for (stage, pipeline) in &aggregations {
        let words = [&format!("{stage} needs raw readings")[..], "--ignore-expired"];
        assert_refused(&attempt(&sonde, pipeline, &[]), &words);
        assert!(!ignoring_expired(&sonde, pipeline).is_empty(), "{pipeline}");
    }
    assert_eq!(sonde.count(READINGS), 3 * PER_HOUR);
    for pipeline in [json!([count]), json!([spread]), json!([since(ago(200)), spread])] {
        assert_eq!(ignoring_expired(&sonde, &pipeline)[0]["n"], PER_HOUR);
    }
    let lists = [json!([]), json!([since(ago(60)), {"$sort": {"n": 1}}, {"$project": {"n": 1}}])];
    for pipeline in &lists {
        assert_eq!(sonde.query(READINGS, pipeline).len() as u64, PER_HOUR);
    }

    let pipeline = json!([spread]).to_string();
    let post =
        |rest| web::post(&sonde.http_address(), &format!("/v1/query/{READINGS}{rest}"), &pipeline);
    assert_eq!(post("").json()["code"], 239);
    assert_eq!(post("?ignore-expired").json()[0]["n"], PER_HOUR);
    let request =
        json!({"collection": READINGS, "pipeline_json": pipeline, "ignore_expired": true});
    let row = &call(&sonde, "sonde.v1.Query/Aggregate", &request)[0]["documentsJson"][0];
    assert_eq!(json_lines(row.as_str().unwrap())[0]["n"], PER_HOUR);
    let driver = Connection::open(&sonde.mongo_address());
    let counted = |option: bson::Document| {
        let mut command = doc! { "count": "readings", "query": {"n": {"$ne": 40}} };
        command.extend(option);
        driver.run(command).map(|reply| reply.get_i32("n").unwrap()).map_err(|it| it.code)
    };
    let recent = sonde.query(READINGS, &json!([{"$match": {"n": {"$ne": 40}}}])).len() as i32;
    assert_eq!(counted(doc! {}), Err(239));
    assert_eq!(counted(doc! { "ignoreExpired": true }), Ok(recent));
    assert_eq!(counted(doc! { "hint": "ignoreExpired" }), Ok(recent));
}

fn delete(sonde: &Sonde, filter: &Value, flags: &[&str]) -> u64 {
    let words = ["delete", READINGS, "--filter", &filter.to_string()];
    sonde.json(&[&words[..], flags].concat())[0]["deleted"].as_u64().unwrap()
}

fn between(from: i64, before: i64) -> Value {
    json!({"$gte": date(from), "$lt": date(before)})
}

#[test]
fn a_delete_of_whole_buckets_leaves_what_it_would_have_left_of_raw_readings() {
    let [raw, expired] = [(); 2].map(|()| Sonde::start(&["--shards", "2"]));
    [&raw, &expired].into_iter().for_each(fill);
    keep(&expired, &["--keep-raw", "1d"]);
    let minutes =
        |age, from: i64, to: i64| between(ago(age) + from * 60_000, ago(age) + to * 60_000);
    for filter in [json!({"timestamp": minutes(50, 0, 7)}), json!({"deviceId": "a", "n": 40})] {
        let refused = expired.run(&["delete", READINGS, "--filter", &filter.to_string()]);
        assert_refused(&refused, &["expired", "whole 5-minute buckets"]);
    }
    // The first meets hours that compaction may not have rewritten yet.
    for filter in [
        json!({"deviceId": "b", "timestamp": minutes(100, 0, 10)}),
        json!({"timestamp": minutes(50, 20, 35)}),
        json!({"deviceId": {"$regex": "^[ac]"}, "timestamp": {"$gte": date(ago(49) - 300_000)}}),
        json!({"site": "d"}),
        json!({"deviceId": "a"}),
    ] {
        let count = delete(&raw, &filter, &[]);
        assert_eq!(delete(&expired, &filter, &["--dry-run"]), count, "{filter}");
        assert_eq!(delete(&expired, &filter, &[]), count, "{filter}");
        assert_eq!(summaries(&expired), summaries(&raw), "{filter}");
        expired.ok(&["compact"]);
    }
    let mut expired = expired;
    expired.restart();
    assert_eq!(summaries(&expired), summaries(&raw));
    assert_eq!(listed(&expired)["readings"], raw.count(READINGS));
}

#[test]
fn a_device_is_deleted_however_its_expired_readings_spell_it() {
    let sonde = Sonde::start(&["--shards", "2"]);
    let devices = [json!({"id": 1.0}), json!({"id": 2, "tags": ["x"]}), json!(3), json!(3.0)];
    let line = |nth: usize| {
        let time = ago(50) + 1000 * nth as i64;
        format!("{}\n", json!({"deviceId": devices[nth % 4], "timestamp": time}))
    };
    success(sonde.import(READINGS, &(0..400).map(line).collect::<String>(), &[]));
    keep(&sonde, &["--keep-raw", "1d"]);
    for (filter, left) in [
        (json!({"deviceId": {"id": 1}}), 300),
        (json!({"deviceId.tags": "x"}), 200),
        (json!({"deviceId": 3}), 0),
    ] {
        delete(&sonde, &filter, &[]);
        assert_eq!(sonde.count(READINGS), left, "{filter}");
    }
}

#[test]
fn a_deleted_device_leaves_no_job_row() {
    let sonde = Sonde::start(&["--shards", "2"]);
    fill(&sonde);
    let spread = json!([{"$group": {"_id": {"of": "$deviceId"}, "s": {"$stdDevPop": "$n"}}}]);
    let jobs = [
        ("plain", None, "_id.key"),
        ("spread", Some(spread), "_id.key.of"),
        ("copy", Some(json!([{"$project": {"sensor": "$deviceId"}}])), "sensor"),
    ];
    for (job, pipeline, _) in &jobs {
        let (into, pipeline) = (format!("plant.{job}"), pipeline.as_ref().map(Value::to_string));
        let mut words = vec!["job", "create", job, "--from", READINGS, "--into", &into];
        words.extend(pipeline.iter().flat_map(|text| ["--pipeline", text]));
        sonde.ok(&words);
    }
    let rows = |condition: &Value| {
        jobs.each_ref().map(|(job, _, device)| {
            sonde.ok(&["job", "run", job]);
            sonde.query(&format!("plant.{job}"), &json!([{"$match": {*device: condition}}]))
        })
    };
    // The last job's rows are keyed by position, which a rerun changes.
    let others = || {
        let [plain, spread, copy] = rows(&json!({"$ne": "b"}));
        (plain, spread, copy.len())
    };
    let before = others();
    // The rows of the oldest hour then outlast even its summaries.
    keep(&sonde, &["--keep-raw", "1d", "--keep-summaries", "3d"]);
    let left = || rows(&json!("b")).map(|rows| rows.len());
    assert_eq!(left(), [3, 3, 180]);
    let hour = json!({"deviceId": "b", "timestamp": between(ago(50), ago(49))});
    assert_eq!((delete(&sonde, &hour, &[]), left()), (60, [2, 2, 120]));
    assert_eq!((delete(&sonde, &json!({"deviceId": "b"}), &[]), left()), (60, [0, 0, 0]));
    assert_eq!(others(), before);
}

fn create_job(sonde: &Sonde, name: &str, from: &str, pipeline: &Value) {
    let (into, pipeline) = (format!("plant.{name}"), pipeline.to_string());
    sonde.ok(&["job", "create", name, "--from", from, "--into", &into, "--pipeline", &pipeline]);
}

#[test]
fn a_delete_is_refused_while_a_job_row_would_go_on_counting_it() {
    let sonde = Sonde::start(&["--shards", "2"]);
    fill(&sonde);
    // Rows of neighbouring windows show a new job that they are of its own length.
    success(sonde.import(READINGS, &reading("a", ago(99)), &[]));
    let sites = json!([{"$group": {"_id": null, "all": {"$addToSet": {"$toUpper": "$deviceId"}}, "s": {"$stdDevPop": "$n"}}}]);
    for (job, pipeline) in [("sites", &sites), ("total", &json!([{"$count": "n"}]))] {
        create_job(&sonde, job, READINGS, pipeline);
        sonde.ok(&["job", "run", job]);
    }
    keep(&sonde, &["--keep-raw", "1d"]);
    let refused = sonde.run(&["delete", READINGS, "--filter", r#"{"deviceId": "b"}"#]);
    assert_refused(&refused, &["plant.sites", "`sonde job drop sites`"]);
    assert_eq!(sonde.count(READINGS), 3 * PER_HOUR + 1);
    let recent = json!({"deviceId": "c", "timestamp": {"$gte": date(ago(49))}});
    assert_eq!([recent, json!({"deviceId": "z"})].map(|it| delete(&sonde, &it, &[])), [1, 0]);

    // Summaries are enough for the other job, so it stops nothing.
    sonde.ok(&["job", "drop", "sites"]);
    assert_eq!(delete(&sonde, &json!({"deviceId": "b"}), &[]), 180);
    sonde.ok(&[
        "update",
        "plant.sites",
        "--filter",
        "{}",
        "--update",
        r#"{"$pull": {"all": "B"}}"#,
    ]);
    create_job(&sonde, "sites", READINGS, &sites);
    ["sites", "total"].iter().for_each(|job| drop(sonde.ok(&["job", "run", job])));
    let naming = |device| sonde.query("plant.sites", &json!([{"$match": {"all": device}}])).len();
    assert_eq!(["A", "B"].map(naming), [4, 0]);
    assert_eq!(sonde.query("plant.total", &json!([]))[0]["n"], PER_HOUR - 60);
}

#[test]
fn a_delete_is_refused_in_a_window_that_has_begun_to_expire() {
    let sonde = Sonde::start(&[]);
    // Half a day's window, which is surely cut by a retention that ends in its middle.
    let start = ago(72) / (12 * HOUR) * (12 * HOUR);
    let (late, next) = (start + 11 * HOUR, start + 12 * HOUR);
    // The first hour is dense, so that only its summaries outlast it.
    let times = (start..start + HOUR).step_by(10_000).chain([late, next]);
    let text: String = times.map(|time| reading("a", time)).collect();
    success(sonde.import(READINGS, &text, &[]));
    let spread = json!([{"$group": {"_id": null, "s": {"$stdDevPop": "$n"}}}]).to_string();
    let words = ["job", "create", "site", "--from", READINGS, "--into", "plant.site"];
    sonde.ok(&[&words[..], &["--window", "12h", "--pipeline", &spread]].concat());
    sonde.ok(&["job", "run", "site"]);
    keep(&sonde, &["--keep-raw", &format!("{}h", (ago(0) - start) / HOUR - 6)]);

    let from = |time| json!({"$gte": date(time)});
    for filter in [
        json!({"deviceId": "a", "timestamp": from(late)}),
        json!({"n": {"$gte": 0}, "timestamp": from(late)}),
    ] {
        let refused = sonde.run(&["delete", READINGS, "--filter", &filter.to_string()]);
        assert_refused(&refused, &["`sonde job drop site`"]);
    }
    let passing = [("z", late), ("a", next)];
    let passing = passing.map(|(id, time)| json!({"deviceId": id, "timestamp": from(time)}));
    assert_eq!(passing.map(|filter| delete(&sonde, &filter, &[])), [0, 1]);
}

#[test]
fn rows_older_than_the_summaries_stop_only_the_delete_of_a_device_as_old() {
    let sonde = Sonde::start(&[]);
    let mut text = String::from_iter((60..80).map(|age| reading("old", ago(age))));
    text.extend([reading("newer", ago(50)), reading("newest", ago(2))]);
    success(sonde.import(READINGS, &text, &[]));
    create_job(&sonde, "total", READINGS, &json!([{"$count": "n"}]));
    sonde.ok(&["job", "run", "total"]);
    keep(&sonde, &["--keep-raw", "1d", "--keep-summaries", "3d"]);

    let deleted = |device: &str| delete(&sonde, &json!({"deviceId": device}), &[]);
    assert_eq!(["absent", "newest", "newer"].map(deleted), [0, 1, 1]);
    let refused = sonde.run(&["delete", READINGS, "--filter", r#"{"deviceId": "old"}"#]);
    assert_refused(&refused, &["`sonde job drop total`"]);
}

#[test]
fn a_job_that_looks_up_expired_readings_says_what_a_job_can_do() {
    let sonde = Sonde::start(&[]);
    fill(&sonde);
    keep(&sonde, &["--keep-raw", "1d"]);
    success(sonde.import("plant.events", &reading("c", ago(1)), &[]));
    let lookup = |stages: Value| {
        json!([{"$lookup": {"from": "readings", "localField": "deviceId", "foreignField": "deviceId",
                            "pipeline": stages, "as": "all"}}])
    };
    create_job(&sonde, "all", "plant.events", &lookup(json!([])));
    let failed = sonde.run(&["job", "run", "all"]);
    assert_refused(&failed, &["plant.readings keeps only", "$match on time"]);
    assert!(!String::from_utf8_lossy(&failed.stderr).contains("--ignore-expired"));
    create_job(&sonde, "recent", "plant.events", &lookup(json!([since(ago(23))])));
    sonde.ok(&["job", "run", "recent"]);
    assert_eq!(sonde.query("plant.recent", &json!([]))[0]["all"].as_array().unwrap().len(), 1);
}

#[test]
fn summaries_that_are_deleted_while_their_chunk_moves_stay_deleted() {
    let mut cluster = Cluster::start(1, &["--shards", "2"]);
    cluster.restart_with(0, "migration=return(after-copy)");
    let sonde = &cluster[0];
    fill(sonde);
    keep(sonde, &["--keep-raw", "1d"]);
    let chunks = sonde.json(&["chunk", "list", READINGS]);
    let to = (1 - chunks[0]["shard"].as_i64().unwrap()).to_string();
    let words = ["chunk", "move", READINGS, "--containing", r#"{"deviceId": "a"}"#, "--to", &to];
    std::thread::scope(|scope| {
        scope.spawn(|| sonde.ok(&words));
        until("the copy", || sonde.log().contains("after-copy").then_some(()));
        let filter = json!({"deviceId": "a", "timestamp": {"$lt": date(ago(50) + HOUR / 2)}});
        assert_eq!(delete(sonde, &filter, &[]), 540);
    });
    assert_eq!(sonde.count(READINGS), 3 * PER_HOUR - 540);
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

/// Some hours of 200 meters, each with a reading every so many seconds. Returns the bytes of their files.
fn meters(sonde: &Sonde, seconds: i64, hours: i64) -> u64 {
    let line = |nth: i64| {
        let (meter, time) = (nth % 200, ago(100) + nth / 200 * seconds * 1000);
        let noise = |seed: i64| ((nth * seed) as f64).sin().mul_add(5000.0, 5000.0).round() / 100.0;
        format!("meter-{meter},{time},{:.2},{:.2}\n", noise(1), noise(7))
    };
    let text: String = (0..200 * hours * 3600 / seconds).map(line).collect();
    success(sonde.import(READINGS, &format!("deviceId,timestamp,kw,volts\n{text}"), &[]));
    compacted(sonde)
}

fn compacted(sonde: &Sonde) -> u64 {
    sonde.ok(&["compact"]);
    table_bytes(&sonde.data().join("shard-0"))
}

#[test]
fn sparse_readings_take_no_more_room_once_expired_and_answer_alike() {
    let sonde = Sonde::start(&["--shards", "2"]);
    sonde.ok(&["balancer", "off"]);
    let before = meters(&sonde, 900, 48);
    let by_hour = json!([{"$group": {"_id": {"$hour": "$timestamp"}, "n": {"$sum": 1}, "top": {"$max": "$kw"}}}]);
    let answers = || {
        [
            sonde.query(READINGS, &by_hour),
            sonde.query("plant.readings.buckets", &json!([{"$match": {"deviceId": "meter-7"}}])),
        ]
    };
    let (expected, bytes) = (answers(), listed(&sonde)["bytes"].as_u64());
    keep(&sonde, &["--keep-raw", "1d"]);
    let after = compacted(&sonde);
    assert!(after <= before + before / 50, "{before} became {after}");
    assert!(listed(&sonde)["bytes"].as_u64() <= bytes);
    assert_eq!(answers(), expected);
    // They are still there to read, but that is nothing to depend on.
    assert_eq!(sonde.query(READINGS, &json!([])), [Value::Null; 0]);
    let unwound = json!([{"$unwind": "$kw"}, {"$count": "n"}]);
    assert_refused(&attempt(&sonde, &unwound, &[]), &["--ignore-expired"]);

    for to in ["0", "1"] {
        let within = r#"{"deviceId": "meter-7"}"#;
        sonde.ok(&["chunk", "move", READINGS, "--containing", within, "--to", to]);
        assert_eq!(answers(), expected);
    }
    assert_eq!(delete(&sonde, &json!({"deviceId": "meter-7"}), &[]), 4 * 48);
    assert_eq!(sonde.count(READINGS), 199 * 4 * 48);
}

#[test]
fn compaction_frees_deleted_summaries_and_the_list_shows_the_disk() {
    let sonde = Sonde::start(&["--shards", "1"]);
    let raw = meters(&sonde, 10, 3);
    let shown = listed(&sonde)["diskBytes"].as_u64().unwrap();
    assert!(shown.abs_diff(raw) < raw / 10, "{shown} against {raw}");
    keep(&sonde, &["--keep-raw", "1d"]);
    let all = compacted(&sonde);
    delete(&sonde, &json!({"deviceId": {"$regex": "[05]$"}}), &[]);
    let most = compacted(&sonde);
    assert!(all < raw && most < all * 9 / 10, "{raw}, {all}, {most}");
    delete(&sonde, &json!({}), &[]);
    compacted(&sonde);
    let list = listed(&sonde);
    assert_eq!([&list["readings"], &list["bytes"]], [0, 0]);
    assert!(list["diskBytes"].as_u64().unwrap() < 4096, "{list}");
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
