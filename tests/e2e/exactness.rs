//! Awkward input, and the mistakes of hand-built summaries. Raw readings, stored summaries,
//! the `.buckets` view and a job must all give the same right answer.

use serde_json::{Value, json};

use crate::answers::{Answer, assert_rows, documents, parse};
use crate::process::{Sonde, success};
use crate::session::Session;
use crate::workload::READINGS;

const NOON: &str = "2024-06-15T12:00:00Z";

/// A server with the default hourly job.
struct Plant {
    sonde: Sonde,
    session: Session,
}

impl Plant {
    fn new() -> Self {
        Self::with(&[])
    }

    fn merging() -> Self {
        Self::with(&["--on-conflict", "merge"])
    }

    fn with(flags: &[&str]) -> Self {
        let sonde = Sonde::start(&["--shards", "2"]);
        sonde.ok(&[&["collection", "create", READINGS], flags].concat());
        sonde.ok(&["job", "create", "hourly", "--from", READINGS, "--into", "plant.hourly"]);
        Self { session: Session::open(&sonde), sonde }
    }

    /// Imports one device's readings, each a time and its other fields.
    fn send(&self, readings: &[(&str, Value)]) {
        let line = |(time, fields): &(&str, Value)| {
            let mut reading = json!({"deviceId": "a", "timestamp": time});
            reading.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            format!("{reading}\n")
        };
        success(self.sonde.import(READINGS, &readings.iter().map(line).collect::<String>(), &[]));
    }

    fn ask(&self, collection: &str, pipeline: Value) -> Answer {
        self.session.aggregate(collection, &documents(&parse(&pipeline.to_string())))
    }

    /// Checks each hour's `{_id, count, sum, min, max, avg}` of `t`, before and after a flush.
    fn assert_hours(&self, expected: Value) {
        let hour = |date| json!({"$dateTrunc": {"date": date, "unit": "hour"}});
        let sort = json!({"$sort": {"_id": 1}});
        let group = json!({"$group": {
            "_id": hour("$timestamp"), "count": {"$sum": 1},
            "sum": {"$sum": "$t"}, "min": {"$min": "$t"}, "max": {"$max": "$t"}, "avg": {"$avg": "$t"},
        }});
        let buckets = json!([
            {"$group": {
                "_id": hour("$bucketStart"), "count": {"$sum": "$count"}, "avg": {"$sum": "$t.count"},
                "sum": {"$sum": "$t.sum"}, "min": {"$min": "$t.min"}, "max": {"$max": "$t.max"},
            }},
            {"$set": {"count": {"$toInt": "$count"}, "avg": {"$divide": ["$sum", "$avg"]}}},
            sort,
        ]);
        let job = json!([
            {"$match": {"_id.key": "a"}},
            {"$project": {
                "_id": "$_id.window", "count": {"$toInt": "$count"},
                "sum": "$t.sum", "min": "$t.min", "max": "$t.max", "avg": "$t.avg",
            }},
            sort,
        ]);
        // The `$limit` comes before the `$group`, so no summary can answer.
        let raw = json!([{"$limit": i32::MAX}, group, sort]);
        assert_eq!(self.sonde.explain(READINGS, &raw)["readingsRead"], self.sonde.count(READINGS));
        for state in ["from the head", "after a flush"] {
            self.sonde.ok(&["job", "run", "hourly"]);
            for (collection, pipeline) in [
                (READINGS, raw.clone()),
                (READINGS, json!([group, sort])),
                ("plant.readings.buckets", buckets.clone()),
                ("plant.hourly", job.clone()),
            ] {
                println!("{state}: {collection} {pipeline}");
                assert_rows(self.ask(collection, pipeline), &expected);
            }
            self.sonde.ok(&["compact"]);
        }
    }
}

/// An hour with a single integer.
fn lone(hour: &str, t: i32) -> Value {
    json!({"_id": {"$date": hour}, "count": 1, "sum": t, "min": t, "max": t, "avg": f64::from(t)})
}

#[test]
fn a_redelivered_reading_counts_once() {
    let plant = Plant::new();
    for _ in 0..2 {
        plant.send(&[(NOON, json!({"t": 10})), (NOON, json!({"t": 10}))]);
        plant.assert_hours(json!([lone(NOON, 10)]));
    }
}

#[test]
fn an_average_weighs_readings_and_not_buckets() {
    let plant = Plant::new();
    plant.send(&[
        (NOON, json!({"t": 10})),
        ("2024-06-15T12:05:00Z", json!({"t": 20})),
        ("2024-06-15T12:06:00Z", json!({"t": 20})),
        ("2024-06-15T12:07:00Z", json!({"t": 20})),
    ]);
    plant.assert_hours(
        json!([{"_id": {"$date": NOON}, "count": 4, "sum": 70, "min": 10, "max": 20, "avg": 17.5}]),
    );
    assert_eq!(plant.sonde.count("plant.readings.buckets"), 2);
}

#[test]
fn an_hour_does_not_overwrite_the_last() {
    let (plant, next) = (Plant::new(), "2024-06-15T13:00:00Z");
    let pipeline = json!([{"$group": {"_id": "$deviceId", "t": {"$max": "$t"}}}]).to_string();
    plant.sonde.ok(&[
        "job",
        "create",
        "peaks",
        "--from",
        READINGS,
        "--into",
        "plant.peaks",
        "--pipeline",
        &pipeline,
    ]);
    for (hour, t) in [(NOON, 1), (next, 2)] {
        plant.send(&[(hour, json!({"t": t}))]);
        plant.sonde.ok(&["job", "run", "peaks"]);
    }
    plant.assert_hours(json!([lone(NOON, 1), lone(next, 2)]));
    let row = |hour, t| json!({"_id": {"window": {"$date": hour}, "key": "a"}, "t": t});
    assert_rows(
        plant.ask("plant.peaks", json!([{"$sort": {"_id": 1}}])),
        &json!([row(NOON, 1), row(next, 2)]),
    );
}

#[test]
fn an_integer_among_doubles_stays_an_integer() {
    let plant = Plant::new();
    plant.send(&[(NOON, json!({"t": 25})), ("2024-06-15T12:01:00Z", json!({"t": 24.6}))]);
    plant.assert_hours(json!([{"_id": {"$date": NOON}, "count": 2, "sum": 49.6, "min": 24.6, "max": 25, "avg": 24.8}]));
    let values = json!([{"$sort": {"timestamp": 1}}, {"$project": {"t": 1}}]);
    assert_rows(plant.ask(READINGS, values), &json!([{"t": 25}, {"t": 24.6}]));
    let ends = json!([{"$project": {"_id": 0, "first": "$t.first", "last": "$t.last"}}]);
    assert_rows(plant.ask("plant.readings.buckets", ends), &json!([{"first": 25, "last": 24.6}]));
}

#[test]
fn readings_that_differ_only_in_a_value_all_count() {
    let (plant, sent) = (Plant::new(), [10, 10, 4].map(|t| (NOON, json!({"t": t}))));
    for _ in 0..2 {
        plant.send(&sent);
        plant.assert_hours(
            json!([{"_id": {"$date": NOON}, "count": 2, "sum": 14, "min": 4, "max": 10, "avg": 7.0}]),
        );
    }
}

#[test]
fn under_merge_a_correction_replaces_the_value_even_if_it_was_the_maximum() {
    let together = Plant::merging();
    together.send(&[10, 10, 4].map(|t| (NOON, json!({"t": t}))));
    together.assert_hours(json!([lone(NOON, 4)]));

    let apart = Plant::merging();
    for t in [10, 10, 4] {
        apart.send(&[(NOON, json!({"t": t}))]);
        apart.assert_hours(json!([lone(NOON, t)]));
    }
}

#[test]
fn under_merge_two_messages_for_one_moment_make_one_reading() {
    let plant = Plant::merging();
    for fields in [json!({"t": 20}), json!({"humidity": 40})] {
        plant.send(&[(NOON, fields)]);
        plant.assert_hours(json!([lone(NOON, 20)]));
    }
    let reading = json!({"deviceId": "a", "timestamp": {"$date": NOON}, "t": 20, "humidity": 40});
    assert_rows(plant.ask(READINGS, json!([])), &json!([reading]));
    for summaries in ["plant.readings.buckets", "plant.hourly"] {
        let sums = json!([{"$project": {"_id": 0, "t": "$t.sum", "humidity": "$humidity.sum"}}]);
        assert_rows(plant.ask(summaries, sums), &json!([{"t": 20, "humidity": 40}]));
    }
}

#[test]
fn a_nan_spoils_the_sum_and_is_the_least_number() {
    let (plant, nan) = (Plant::new(), json!({"$numberDouble": "NaN"}));
    plant.send(&[
        (NOON, json!({"t": 1.5})),
        ("2024-06-15T12:01:00Z", json!({"t": nan})),
        ("2024-06-15T12:02:00Z", json!({"t": 3.5})),
        ("2024-06-15T12:30:00Z", json!({"t": 2.5})),
    ]);
    plant.assert_hours(json!([{"_id": {"$date": NOON}, "count": 4, "sum": nan, "min": nan, "max": 3.5, "avg": nan}]));
}

#[test]
fn a_reading_sixty_days_late_corrects_its_bucket_hour_and_window() {
    let (plant, then) = (Plant::new(), "2024-04-16T12:00:00Z");
    plant.send(&[(then, json!({"t": 1})), (NOON, json!({"t": 7}))]);
    plant.assert_hours(json!([lone(then, 1), lone(NOON, 7)]));
    plant.send(&[("2024-04-16T12:01:00Z", json!({"t": 4}))]);
    let corrected =
        json!({"_id": {"$date": then}, "count": 2, "sum": 5, "min": 1, "max": 4, "avg": 2.5});
    plant.assert_hours(json!([corrected, lone(NOON, 7)]));
    assert_eq!(plant.sonde.count("plant.readings.buckets"), 2);
}

#[test]
fn the_day_that_summer_time_starts_has_23_hours() {
    let (plant, zone) = (Plant::new(), "Europe/Brussels");
    let days = ["2022-03-25T23:00:00Z", "2022-03-26T23:00:00Z", "2022-03-27T22:00:00Z"];
    let start: jiff::Timestamp = days[0].parse().unwrap();
    let times: Vec<_> =
        (0..71).map(|hour| (start + jiff::SignedDuration::from_hours(hour)).to_string()).collect();
    plant.send(&times.iter().map(|time| (time.as_str(), json!({"t": 1}))).collect::<Vec<_>>());
    let daily = ["--into", "plant.daily", "--window", "1d", "--timezone", zone];
    plant.sonde.ok(&[&["job", "create", "daily", "--from", READINGS], &daily[..]].concat());

    let by_day = |date, n| {
        let day = json!({"$dateTrunc": {"date": date, "unit": "day", "timezone": zone}});
        json!({"$group": {"_id": day, "n": {"$sum": n}}})
    };
    let sort = json!({"$sort": {"_id": 1}});
    let expected = days
        .iter()
        .zip([24, 23, 24])
        .map(|(day, n)| json!({"_id": {"$date": day}, "n": n}))
        .collect();
    for _from_the_head_then_from_segments in 0..2 {
        plant.sonde.ok(&["job", "run", "daily", "--all"]);
        for (collection, pipeline) in [
            (READINGS, json!([{"$limit": i32::MAX}, by_day("$timestamp", "$t"), sort])),
            (READINGS, json!([by_day("$timestamp", "$t"), sort])),
            ("plant.readings.buckets", json!([by_day("$bucketStart", "$t.sum"), sort])),
            ("plant.daily", json!([{"$project": {"_id": "$_id.window", "n": "$t.sum"}}, sort])),
        ] {
            assert_rows(plant.ask(collection, pipeline), &expected);
        }
        plant.sonde.ok(&["compact"]);
    }
}
