//! Jobs, from the command line.

use std::thread;

use bson::{DateTime, doc};
use serde_json::{Value, json};
use sonde::fleet::START_MILLIS;

use crate::process::{Sonde, assert_refused, success, until};
use crate::session::Session;
use crate::workload::READINGS;

const OUTPUT: &str = "plant.output";
const MERGE: [&str; 2] = ["--on-conflict", "merge"];
const HOUR_MILLIS: i64 = 3_600_000;
const PEAKS: &str = r#"[{"$group": {"_id": "$deviceId", "t": {"$max": "$t"}}}]"#;

/// Imports a reading for each device, hour from `START_MILLIS`, and value of `t`. It corrects any
/// earlier one.
fn send(sonde: &Sonde, readings: &[(&str, i64, i64)]) {
    let line = |&(device, hour, t): &(&str, i64, i64)| {
        format!(
            "{}\n",
            json!({"deviceId": device, "timestamp": START_MILLIS + hour * HOUR_MILLIS, "t": t})
        )
    };
    success(sonde.import(READINGS, &readings.iter().map(line).collect::<String>(), &MERGE));
}

fn create_words<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [&["job", "create", "it", "--from", READINGS, "--into", OUTPUT], flags].concat()
}

/// Creates a job that leaves later changes to `job run`.
fn create(sonde: &Sonde, pipeline: &str) {
    sonde.ok(&create_words(&["--refresh", "1d", "--pipeline", pipeline]));
}

fn run(sonde: &Sonde) -> Value {
    sonde.json(&["job", "run", "it"]).remove(0)
}

fn listed(sonde: &Sonde) -> Value {
    sonde.json(&["job", "list"]).remove(0)
}

/// The output as `[key, hour, t]`, the way `send` takes readings.
fn output(sonde: &Sonde) -> Value {
    let hour = json!({"$divide": [{"$subtract": [{"$toLong": "$_id.window"}, START_MILLIS]}, HOUR_MILLIS]});
    let row = json!({"row": ["$_id.key", {"$toInt": hour}, "$t"]});
    let rows = sonde.query(OUTPUT, &json!([{"$sort": {"_id": 1}}, {"$project": row}]));
    rows.iter().map(|it| it["row"].clone()).collect()
}

#[test]
fn a_job_backfills_and_refreshes_by_itself_until_it_is_dropped() {
    let sonde = Sonde::start(&["--shards", "2"]);
    let mut readings = vec![("a", 0, 1), ("b", 0, 2), ("a", 1, 3), ("b", 500, 4)];
    send(&sonde, &readings);
    sonde.ok(&create_words(&["--refresh", "1s", "--pipeline", PEAKS]));
    until("the backfill", || (output(&sonde) == json!(readings)).then_some(()));

    let open_hour = (DateTime::now().timestamp_millis() - START_MILLIS) / HOUR_MILLIS;
    readings.push(("a", open_hour, 0));
    for t in [5, 6] {
        readings[4].2 = t;
        send(&sonde, &readings[4..]);
        until("a refresh", || (output(&sonde) == json!(readings)).then_some(()));
    }
    let job =
        until("the job to rest", || Some(listed(&sonde)).filter(|it| it["pendingWindows"] == 0));
    assert_eq!([&job["name"], &job["from"], &job["into"]], ["it", READINGS, OUTPUT]);
    assert_eq!([&job["window"], &job["refresh"]], ["1h", "1s"]);
    assert!(job["staleSeconds"].is_number() && job["lastError"].is_null(), "{job}");

    sonde.ok(&["job", "drop", "it"]);
    assert_eq!(sonde.ok(&["job", "list", "--format", "json"]), "");
    assert_refused(&sonde.run(&["job", "run", "it"]), &["it"]);
    assert_eq!(output(&sonde), json!(readings), "the output stays");
}

#[test]
fn late_data_reruns_only_its_window_even_after_a_restart() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    let mut readings: Vec<_> = (0..6).flat_map(|hour| [("a", hour, 1), ("b", hour, 2)]).collect();
    send(&sonde, &readings);
    create(&sonde, PEAKS);
    run(&sonde);
    assert_eq!(listed(&sonde)["windowsRun"], 6);
    assert_eq!(run(&sonde), json!({"name": "it", "windows": 0}));

    for late in [2, 7] {
        let before = listed(&sonde)["windowsRun"].as_u64().unwrap();
        readings[late].2 = 9;
        send(&sonde, &readings[late..=late]);
        run(&sonde);
        assert_eq!(listed(&sonde)["windowsRun"], before + 1);
        assert_eq!(output(&sonde), json!(readings));
        sonde.ok(&["compact"]);
        sonde.restart();
        assert_eq!(run(&sonde)["windows"], 0);
    }
    assert_eq!(sonde.json(&["job", "run", "it", "--all"])[0]["windows"], 6);
    assert_eq!(output(&sonde), json!(readings));
}

#[test]
fn rows_that_no_longer_apply_disappear() {
    let sonde = Sonde::start(&["--shards", "2"]);
    send(&sonde, &[("a", 0, 70), ("b", 0, 80), ("c", 0, 20), ("a", 1, 90), ("a", 2, 75)]);
    create(&sonde, &PEAKS.replace(']', r#", {"$match": {"t": {"$gt": 60}}}]"#));
    run(&sonde);
    assert_eq!(output(&sonde), json!([["a", 0, 70], ["b", 0, 80], ["a", 1, 90], ["a", 2, 75]]));
    send(&sonde, &[("a", 0, 21), ("a", 1, 22)]);
    run(&sonde);
    assert_eq!(output(&sonde), json!([["b", 0, 80], ["a", 2, 75]]));
}

#[test]
fn a_daily_window_may_start_inside_an_hour() {
    let sonde = Sonde::start(&[]);
    let send = |time: &str, t: i32| {
        let reading = json!({"deviceId": "a", "timestamp": time, "t": t});
        success(sonde.import(READINGS, &reading.to_string(), &[]));
    };
    let days = || {
        run(&sonde);
        let day = json!({"_id": 0, "start": {"$toString": "$_id.window"}, "sum": "$t.sum"});
        sonde.query(OUTPUT, &json!([{"$sort": {"_id": 1}}, {"$project": day}]))
    };
    let day = |date: &str, sum: i32| json!({"start": format!("{date}T18:30:00.000Z"), "sum": sum});
    send("2024-06-15T18:29:59Z", 1);
    send("2024-06-15T18:30:00Z", 2);
    sonde.ok(&create_words(&["--window", "1d", "--timezone", "Asia/Kolkata"]));
    assert_eq!(days(), [day("2024-06-14", 1), day("2024-06-15", 2)]);
    send("2024-06-15T18:10:00Z", 10);
    send("2024-06-15T18:50:00Z", 20);
    assert_eq!(days(), [day("2024-06-14", 11), day("2024-06-15", 22)]);
}

#[test]
fn windows_older_than_keep_have_no_output() {
    let sonde = Sonde::start(&[]);
    let now = DateTime::now().timestamp_millis();
    let hour = (now - START_MILLIS) / HOUR_MILLIS;
    send(&sonde, &[("a", hour - 100, 1), ("a", hour - 10, 2)]);
    sonde.ok(&create_words(&["--keep", "2d", "--pipeline", PEAKS]));
    run(&sonde);
    send(&sonde, &[("b", hour - 100, 3)]);
    sonde.ok(&["job", "run", "it", "--all"]);
    assert_eq!(output(&sonde), json!([["a", hour - 10, 2]]));
}

#[test]
fn a_failing_window_is_reported_and_keeps_its_rows_until_it_can_run() {
    let sonde = Sonde::start(&[]);
    send(&sonde, &[("a", 0, 2), ("a", 1, 4)]);
    create(
        &sonde,
        &PEAKS.replace(']', r#", {"$set": {"t": {"$toInt": {"$divide": [8, "$t"]}}}}]"#),
    );
    run(&sonde);
    send(&sonde, &[("a", 0, 0)]);
    assert_refused(&sonde.run(&["job", "run", "it"]), &["zero"]);
    let job = listed(&sonde);
    assert!(job["lastError"].as_str().unwrap().contains("zero"), "{job}");
    assert_eq!(job["pendingWindows"], 1);
    assert_eq!(output(&sonde), json!([["a", 0, 4], ["a", 1, 2]]));

    send(&sonde, &[("a", 0, 1)]);
    run(&sonde);
    assert_eq!(listed(&sonde)["lastError"], Value::Null);
    assert_eq!(output(&sonde), json!([["a", 0, 8], ["a", 1, 2]]));
}

#[test]
fn a_job_that_cannot_work_is_refused_when_it_is_created() {
    let sonde = Sonde::start(&[]);
    assert_refused(&sonde.run(&create_words(&[])), &[READINGS]);
    send(&sonde, &[("a", 0, 1)]);
    for (flags, word) in [
        (&["--pipeline", r#"[{"$grup": {}}]"#][..], "$grup"),
        (&["--pipeline", r#"[{"$out": "other"}]"#], "$out"),
        (&["--pipeline", r#"[{"$set": {"at": "$$NOW"}}]"#], "$$NOW"),
        (&["--pipeline", r#"[{"$match": {"$expr": {"$rand": {}}}}]"#], "$rand"),
        (&["--pipeline", r#"[{"$facet": {"a": [{"$sample": {"size": 1}}]}}]"#], "$sample"),
        (&["--pipeline", r#"[{"$unionWith": "output"}]"#], "own output"),
        (&["--window", "1d", "--timezone", "Mars/Olympus"], "Mars/Olympus"),
        (&["--window", "0s"], "window"),
    ] {
        assert_refused(&sonde.run(&create_words(flags)), &[word]);
    }
    assert_refused(
        &sonde.run(&["job", "create", "it", "--from", READINGS, "--into", READINGS]),
        &[READINGS],
    );
    create(&sonde, PEAKS);
    assert_refused(&sonde.run(&create_words(&[])), &["exists"]);
    assert_eq!(sonde.json(&["job", "list"]).len(), 1);
}

#[test]
fn a_new_job_clears_an_earlier_jobs_rows_and_refuses_other_documents() {
    let sonde = Sonde::start(&[]);
    send(&sonde, &[("a", 0, 1), ("a", 1, 2)]);
    create(&sonde, PEAKS);
    run(&sonde);
    sonde.ok(&["job", "drop", "it"]);
    let other = json!({"deviceId": "b", "timestamp": START_MILLIS + 5 * HOUR_MILLIS, "t": 3});
    success(sonde.import("plant.other", &other.to_string(), &[]));
    sonde.ok(&[
        "job",
        "create",
        "it",
        "--from",
        "plant.other",
        "--into",
        OUTPUT,
        "--pipeline",
        PEAKS,
    ]);
    run(&sonde);
    assert_eq!(output(&sonde), json!([["b", 5, 3]]));

    success(sonde.import("plant.devices", r#"{"_id": "a", "room": 1}"#, &["--plain"]));
    let words = ["job", "create", "wrong", "--from", READINGS, "--into", "plant.devices"];
    assert_refused(&sonde.run(&words), &["plant.devices", "not a job's rows"]);
    assert_eq!(sonde.json(&["job", "list"]).len(), 1);
}

#[test]
fn a_job_follows_the_collections_that_it_looks_up() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    send(&sonde, &[("a", 0, 0), ("a", 1, 0)]);
    let terms = json!([{"$unionWith": "more"}, {"$project": {"t": 1}}]);
    let pipeline = json!([
        {"$lookup": {"from": "offsets", "pipeline": terms, "as": "terms"}},
        {"$project": {"_id": "$deviceId", "t": {"$sum": "$terms.t"}}},
    ]);
    create(&sonde, &pipeline.to_string());
    run(&sonde);
    let assert_follows = |sonde: &Sonde, t: i32| {
        assert_eq!(listed(sonde)["pendingWindows"], 2, "before {t}");
        assert_eq!(run(sonde)["windows"], 2);
        assert_eq!(output(sonde), json!([["a", 0, t], ["a", 1, t]]));
        assert_eq!(run(sonde)["windows"], 0);
    };
    success(sonde.import("plant.offsets", r#"{"_id": 1, "t": 1}"#, &["--plain"]));
    assert_follows(&sonde, 1);
    sonde.ok(&["update", "plant.offsets", "--filter", "{}", "--update", r#"{"$inc": {"t": 1}}"#]);
    assert_follows(&sonde, 2);
    for (second, total) in [(1, 12), (2, 22)] {
        let reading = json!({"deviceId": "b", "timestamp": START_MILLIS + second * 1000, "t": 10});
        success(sonde.import("plant.more", &reading.to_string(), &[]));
        assert_follows(&sonde, total);
    }
    sonde.query("plant.more", &json!([{"$out": "offsets"}]));
    assert_follows(&sonde, 40);
    sonde.ok(&["collection", "drop", "plant.more", "--yes"]);
    assert_follows(&sonde, 20);
    sonde.restart();
    assert_eq!(run(&sonde)["windows"], 0);

    sonde.ok(&["job", "drop", "it"]);
    sonde.ok(&create_words(&["--refresh", "100ms", "--pipeline", &pipeline.to_string()]));
    run(&sonde);
    sonde.ok(&["delete", "plant.offsets", "--filter", "{}"]);
    until("a rerun", || (output(&sonde) == json!([["a", 0, 0], ["a", 1, 0]])).then_some(()));

    let circle = ["--into", "plant.more", "--pipeline", r#"[{"$unionWith": "output"}]"#];
    let words = [&["job", "create", "circle", "--from", READINGS][..], &circle].concat();
    assert_refused(&sonde.run(&words), &["own output"]);
}

#[test]
fn only_its_job_writes_to_an_output() {
    let sonde = Sonde::start(&[]);
    send(&sonde, &[("a", 0, 1)]);
    create(&sonde, PEAKS);
    run(&sonde);
    let words = ["output of the job", "\"it\""];
    for stage in [r#"[{"$merge": "output"}]"#, r#"[{"$out": "output"}]"#] {
        assert_refused(&sonde.run(&["query", READINGS, stage]), &words);
    }
    assert_refused(&sonde.import(OUTPUT, r#"{"_id": 1}"#, &[]), &words);
    assert_refused(&sonde.run(&["delete", OUTPUT, "--filter", "{}"]), &words);
    assert_eq!(output(&sonde), json!([["a", 0, 1]]));

    sonde.ok(&["job", "drop", "it"]);
    sonde.query(READINGS, &json!([{"$merge": "output"}]));
    assert_eq!(sonde.count(OUTPUT), 2);
}

#[test]
fn an_error_spells_dates_as_a_pipeline_does() {
    let sonde = Sonde::start(&[]);
    send(&sonde, &[("a", 0, 1), ("b", 0, 2)]);
    create(&sonde, r#"[{"$set": {"_id": {"$date": "2024-01-02T03:04:05.678Z"}}}]"#);
    let window = DateTime::from_millis(START_MILLIS).try_to_rfc3339_string().unwrap();
    let dates = [&window, "2024-01-02T03:04:05.678Z"].map(|it| format!(r#"{{"$date": "{it}"}}"#));
    assert_refused(&sonde.run(&["job", "run", "it"]), &[&dates[0], &dates[1]]);
}

#[test]
fn a_job_resumes_after_a_crash_in_its_backfill_or_in_a_rerun() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    let mut readings: Vec<_> = (0..4).flat_map(|hour| [("a", hour, 1), ("b", hour, 2)]).collect();
    send(&sonde, &readings);
    for is_backfill in [true, false] {
        sonde.launch("job-before-publish=panic");
        assert!(sonde.comes_up());
        // The server may die before either command has its answer.
        if is_backfill {
            sonde.run(&create_words(&["--refresh", "1s", "--pipeline", PEAKS]));
        } else {
            readings[2].2 = 9;
            let late = json!({"deviceId": "a", "timestamp": START_MILLIS + HOUR_MILLIS, "t": 9});
            sonde.import(READINGS, &late.to_string(), &[]);
        }
        until("the crash", || sonde.ended());
        assert!(sonde.log().contains("job-before-publish"), "the server died elsewhere");
        sonde.restart();
        until("the job to resume", || (output(&sonde) == json!(readings)).then_some(()));
        run(&sonde);
    }
}

#[test]
fn a_reader_never_sees_half_a_window() {
    const DEVICES: i32 = 1500;
    let sonde = Sonde::start(&[]);
    sonde.ok(&[&["collection", "create", READINGS][..], &MERGE].concat());
    let session = Session::open(&sonde);
    let publish = |t: i32| {
        let time = DateTime::from_millis(START_MILLIS);
        let reading = |device| doc! { "deviceId": device, "timestamp": time, "t": t };
        session.write_readings(READINGS, &(0..DEVICES).map(reading).collect::<Vec<_>>());
    };
    publish(0);
    // Wide rows, so that a window is staged in several steps. Every row gets a new key each time.
    let row =
        json!({"_id": {"device": "$deviceId", "t": "$t"}, "t": 1, "padding": "x".repeat(4000)});
    create(&sonde, &json!([{"$project": row}]).to_string());
    run(&sonde);

    let versions = [doc! { "$group": { "_id": "$t", "n": { "$sum": 1 } } }];
    let look = || {
        let seen = session.aggregate(OUTPUT, &versions).unwrap();
        assert!(seen.len() == 1 && seen[0].get_i32("n").unwrap() == DEVICES, "{seen:?}");
        seen[0].get_i32("_id").unwrap()
    };
    for t in 1..=3 {
        publish(t);
        thread::scope(|scope| {
            let runner = scope.spawn(|| run(&sonde));
            while !runner.is_finished() {
                look();
            }
        });
        assert_eq!(look(), t);
    }
}
