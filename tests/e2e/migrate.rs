//! `sonde migrate`, from a real MongoDB.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, Timestamp, doc};
use serde_json::{Value, json};

use crate::deployment::Deployment;
use crate::process::{Sonde, assert_refused, binary, json_lines, success, until};

const DOCUMENTS: u32 = 2000;
/// Slices of 250.
const FACTOR: &str = "0.25";
const STRATEGIES: [&str; 4] = ["sample", "time", "adjusted-time", "pagination"];

fn object_id(second: u32, n: u32) -> Bson {
    ObjectId::from_parts(1_700_000_000 + second, [7; 5], [0, (n >> 8) as u8, n as u8]).into()
}

fn steady(n: u32) -> Bson {
    object_id(n * 60, n)
}

/// 80% within one second.
fn burst(n: u32) -> Bson {
    object_id(if n.is_multiple_of(5) { n * 60 } else { 50_001 }, n)
}

fn rare_strings(n: u32) -> Bson {
    if n.is_multiple_of(1000) { format!("id-{n}").into() } else { steady(n) }
}

fn mixed(n: u32) -> Bson {
    match (n, n % 3) {
        (0, _) => Bson::Null,
        (1, _) => f64::NAN.into(),
        (2, _) => Bson::MinKey,
        (3, _) => Bson::MaxKey,
        (4, _) => Timestamp { time: 1, increment: 1 }.into(),
        (5, _) => time(n).into(),
        (_, 0) if n.is_multiple_of(2) => Bson::Int32(n as i32),
        (_, 0) => Bson::Int64(i64::from(n) << 32),
        (_, 1) => Binary { subtype: BinarySubtype::Generic, bytes: n.to_le_bytes().into() }.into(),
        _ => doc! { "site": n % 7, "n": n }.into(),
    }
}

fn time(n: u32) -> DateTime {
    DateTime::from_millis(1_700_000_000_001 + i64::from(n / 20) * 1000)
}

fn reading(id: Bson, n: u32) -> Document {
    doc! { "_id": id, "sensorId": format!("s{}", n % 20), "ts": time(n), "n": n }
}

fn fill(mongo: &Deployment, collection: &str, id: fn(u32) -> Bson) {
    mongo.insert(collection, (0..DOCUMENTS).map(|n| reading(id(n), n)));
}

fn command(mongo: &Deployment, from: &str, flags: &[&str]) -> Command {
    let mut command = binary();
    command.args(["migrate", &mongo.uri(), "--from", &format!("plant.{from}"), "--format", "json"]);
    command.args(["--partition-factor", FACTOR]).args(flags);
    command
}

fn plan(mongo: &Deployment, from: &str, strategy: &str) -> Vec<Value> {
    let output = command(mongo, from, &["--plan", "--strategy", strategy]).output().unwrap();
    json_lines(&success(output))
}

/// How many documents each slice of a plan really has.
fn sizes(mongo: &Deployment, from: &str, plan: &[Value]) -> Vec<u32> {
    let size = |(at, slice): (usize, &Value)| {
        let edge = |name: &str| Bson::try_from(slice[name].clone()).unwrap();
        let below = if at + 1 == plan.len() { "$lte" } else { "$lt" };
        let query = doc! { "_id": { "$gte": edge("min"), below: edge("max") } };
        mongo.run(doc! { "count": from, "query": query }).get_i32("n").unwrap() as u32
    };
    let sizes: Vec<_> = plan.iter().enumerate().map(size).collect();
    assert_eq!(sizes.iter().sum::<u32>(), DOCUMENTS);
    sizes
}

struct Both {
    mongo: Deployment,
    sonde: Sonde,
}

impl Both {
    fn start() -> Self {
        Self { mongo: Deployment::start(&[]), sonde: Sonde::start(&[]) }
    }

    fn spawn(&self, from: &str, into: &str, flags: &[&str]) -> Child {
        let mut command = command(&self.mongo, from, flags);
        command.args(["--collection", into, "--server", &self.sonde.address]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    #[track_caller]
    fn migrate(&self, from: &str, into: &str, flags: &[&str]) -> (Value, String) {
        finish(self.spawn(from, into, flags))
    }

    /// Checks that a collection has the readings numbered `expected`, and no others.
    #[track_caller]
    fn assert_holds(&self, collection: &str, expected: impl IntoIterator<Item = u32>) {
        let all = json!([{"$sort": {"n": 1}}, {"$group": {"_id": null, "all": {"$push": "$n"}}}]);
        let found = self.sonde.query(collection, &all).remove(0);
        assert!(found["all"] == json!(Vec::from_iter(expected)), "{collection}: {found}");
    }

    fn done(&self, collection: &str) -> u64 {
        let pipeline = r#"[{"$match": {"done": true}}]"#;
        let name = format!("{collection}.migration");
        let output = self.sonde.run(&["query", &name, pipeline, "--format", "json"]);
        json_lines(&String::from_utf8_lossy(&output.stdout)).len() as u64
    }
}

/// A run's report, and its notes.
#[track_caller]
fn finish(run: Child) -> (Value, String) {
    let output = run.wait_with_output().unwrap();
    let notes = String::from_utf8_lossy(&output.stderr).into_owned();
    (json_lines(&success(output)).remove(0), notes)
}

#[test]
fn each_strategy_copies_every_shape_once_and_balances_a_burst() {
    let both = Both::start();
    fill(&both.mongo, "steady", steady);
    fill(&both.mongo, "burst", burst);
    fill(&both.mongo, "strings", rare_strings);
    fill(&both.mongo, "mixed", mixed);
    for strategy in STRATEGIES {
        for from in ["steady", "burst", "strings", "mixed"] {
            let into = format!("{from}.{strategy}");
            let (report, _) = both.migrate(from, &into, &["--strategy", strategy]);
            assert_eq!(report["documentsRead"], DOCUMENTS, "{report}");
            assert!(report["slices"].as_u64() > Some(4) && report["unverified"] == 0, "{report}");
            both.assert_holds(&into, 0..DOCUMENTS);
        }
        let into = format!("filtered.{strategy}");
        let flags = ["--strategy", strategy, "--filter", r#"{"n": {"$mod": [2, 0]}}"#];
        assert_eq!(both.migrate("strings", &into, &flags).0["documentsRead"], DOCUMENTS / 2);
        both.assert_holds(&into, (0..DOCUMENTS).step_by(2));
    }
    for strategy in ["sample", "adjusted-time", "pagination"] {
        let sizes = sizes(&both.mongo, "burst", &plan(&both.mongo, "burst", strategy));
        let most = 2 * DOCUMENTS / sizes.len() as u32;
        assert!(sizes.len() > 4 && sizes.iter().all(|&it| it <= most), "{strategy}: {sizes:?}");
    }
    let rare = plan(&both.mongo, "strings", "auto").remove(0);
    assert_eq!(rare, json!({"min": "id-0", "max": "id-1000", "idType": "string", "estimate": 2}));
}

#[test]
fn the_plan_stays_spread_when_counts_and_samples_fail() {
    let both = Both::start();
    fill(&both.mongo, "burst", burst);
    let commands = vec!["aggregate", "count"];
    let faults = [
        ("maxTimeAlwaysTimeOut", doc! {}),
        ("failCommand", doc! { "failCommands": commands, "closeConnection": true }),
    ];
    for (point, data) in faults {
        both.mongo.admin(doc! { "configureFailPoint": point, "mode": "alwaysOn", "data": data });
        let plans = thread::scope(|scope| {
            let mongo = &both.mongo;
            let runs = ["auto", "sample", "adjusted-time"]
                .map(|strategy| scope.spawn(move || plan(mongo, "burst", strategy)));
            runs.map(|run| run.join().unwrap())
        });
        if point == "maxTimeAlwaysTimeOut" {
            let (report, notes) = both.migrate("burst", "a.b", &["--strategy", "sample"]);
            assert!(
                notes.contains("Sampling failed") && notes.contains("not be counted"),
                "{notes}"
            );
            assert_eq!(report["unverified"], report["slices"]);
            both.assert_holds("a.b", 0..DOCUMENTS);
        }
        both.mongo.admin(doc! { "configureFailPoint": point, "mode": "off" });
        for plan in plans {
            let sizes = sizes(&both.mongo, "burst", &plan);
            assert!(sizes.iter().all(|&size| size <= DOCUMENTS / 5), "{point}: {sizes:?}");
        }
    }
}

#[test]
fn a_kill_or_a_restart_of_the_source_redoes_only_unfinished_slices() {
    let mut both = Both::start();
    fill(&both.mongo, "steady", steady);
    let slowly = ["--strategy", "pagination", "--workers", "2", "--rate", "800"];
    let mut run = both.spawn("steady", "a.killed", &slowly);
    until("some slices to be done", || (both.done("a.killed") >= 2).then_some(()));
    run.kill().unwrap();
    run.wait().unwrap();
    let done = both.done("a.killed");
    let (report, _) = both.migrate("steady", "a.killed", &[]);
    let copied = report["slicesCopied"].as_u64().unwrap();
    assert!(report["slices"] == 8 && copied <= 8 - done, "{done} were done: {report}");
    assert_eq!(report["documentsRead"], copied * 250);
    both.assert_holds("a.killed", 0..DOCUMENTS);

    let run = both.spawn("steady", "a.restarted", &slowly);
    until("some slices to be done", || (both.done("a.restarted") >= 2).then_some(()));
    both.mongo.restart();
    let (report, _) = finish(run);
    assert!(report["documentsRead"].as_u64() <= Some(2000 + 2 * 250), "{report}");
    both.assert_holds("a.restarted", 0..DOCUMENTS);

    // One within a slice that is done, one beyond the cut-off, and one of a new type.
    let ids = [object_id(61, 0), steady(5000), "new".into()];
    both.mongo.insert("steady", ids.into_iter().zip(DOCUMENTS..).map(|(id, n)| reading(id, n)));
    let (report, _) = both.migrate("steady", "a.killed", &[]);
    assert!(report["slicesCopied"] == 3 && report["documentsRead"] == 253, "{report}");
    both.assert_holds("a.killed", 0..DOCUMENTS + 3);
    assert_eq!(both.migrate("steady", "a.killed", &[]).0["documentsRead"], 0);
    assert_eq!(both.migrate("steady", "a.killed", &["--restart"]).0["documentsRead"], 2003);

    both.sonde.ok(&["collection", "drop", "a.killed", "--yes"]);
    both.migrate("steady", "a.killed", &[]);
    both.assert_holds("a.killed", 0..DOCUMENTS + 3);
}

#[test]
fn a_sharded_source_is_copied_through_mongos_during_inserts() {
    let both = Both { mongo: Deployment::sharded(), sonde: Sonde::start(&["--shards", "2"]) };
    let mongo = &both.mongo;
    mongo.admin(doc! { "shardCollection": "plant.live", "key": { "sensorId": "hashed" } });
    fill(mongo, "live", steady);
    let stops = AtomicBool::new(false);
    let (output, inserted) = thread::scope(|scope| {
        let inserts = scope.spawn(|| {
            let mut n = DOCUMENTS;
            while !stops.load(Ordering::Relaxed) {
                // Every other one is from a client whose clock is slow.
                let id = if n.is_multiple_of(2) { steady(n) } else { object_id(n, n) };
                mongo.insert("live", [reading(id, n)]);
                n += 1;
            }
            n
        });
        let output = both.spawn("live", "a.b", &["--rate", "4000"]).wait_with_output();
        stops.store(true, Ordering::Relaxed);
        (output.unwrap(), inserts.join().unwrap())
    });
    success(output);
    assert!(inserted > DOCUMENTS && both.sonde.count("a.b") >= u64::from(DOCUMENTS));
    let (report, _) = both.migrate("live", "a.b", &[]);
    assert!(report["documents"] == inserted && report["unverified"] == 0, "{report}");
    both.assert_holds("a.b", 0..inserted);
    assert!(both.sonde.json(&["chunk", "list", "a.b"]).iter().all(|it| it["readings"] != 0));
}

#[test]
fn time_series_buckets_and_registries_are_sources_and_nothing_is_dropped_silently() {
    let both = Both::start();
    let Both { mongo, sonde } = &both;
    let first = |name: &str| sonde.query(name, &json!([{"$match": {"n": 0}}])).remove(0);
    let ts = json!({"$date": "2023-11-14T22:13:20.001Z"});

    mongo.run(doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "tag" } });
    mongo.insert("series", (0..DOCUMENTS).map(|n| doc! { "tag": n % 20, "at": time(n), "n": n }));
    for strategy in STRATEGIES {
        let into = format!("series.{strategy}");
        let (report, _) = both.migrate("series", &into, &["--strategy", strategy]);
        assert!(report["slices"].as_u64() > Some(4) && report["documentsRead"] == 2000, "{report}");
        both.assert_holds(&into, 0..DOCUMENTS);
    }
    assert_eq!(first("series.time"), json!({"tag": 0, "at": ts, "n": 0}));

    let bucket = |sensor: u32| {
        let items = (sensor..200).step_by(20).map(|n| doc! { "ts": time(n), "n": n });
        doc! { "sensorId": sensor, "timestamp": time(0), "readings": items.collect::<Vec<_>>() }
    };
    mongo.insert("buckets", (0..20).map(bucket).chain([doc! { "readings": [1, { "n": 1 }] }]));
    assert_eq!(both.migrate("buckets", "a.unwound", &["--unwind", "readings"]).0["rejected"], 2);
    both.assert_holds("a.unwound", 0..200);
    assert_eq!(first("a.unwound"), json!({"sensorId": 0, "timestamp": ts, "ts": ts, "n": 0}));

    mongo.insert("sensors", (0..600).map(|n| doc! { "_id": format!("s{n}"), "n": n }));
    both.migrate("sensors", "a.sensors", &["--plain"]);
    both.assert_holds("a.sensors", 0..600);
    assert_eq!(first("a.sensors"), json!({"_id": "s0", "n": 0}));

    let mut documents: Vec<_> = (0..600).map(|n| reading(n.into(), n)).collect();
    documents.push(reading(600.into(), 1));
    documents.push(doc! { "_id": 601, "sensorId": "s2", "ts": time(2), "n": -1 });
    documents.push(doc! { "_id": 602, "sensorId": "s2", "ts": "soon" });
    mongo.insert("faulty", documents);
    for flags in [&["--workers", "1"][..], &[], &["--workers", "1", "--restart"]] {
        let (report, notes) = both.migrate("faulty", "a.faulty", flags);
        let counts = ["stored", "rejected", "repeated", "overwritten"].map(|key| &report[key]);
        assert_eq!(counts, [601, 1, 1, 0], "{report}");
        for words in ["_id is dropped", "a.faulty.rejected"] {
            assert!(notes.contains(words), "{notes}");
        }
        let letters = sonde.query("a.faulty.rejected", &json!([]));
        assert_eq!(letters.iter().map(|it| &it["_id"]["id"]).collect::<Vec<_>>(), [602]);
    }
    let (report, _) = both.migrate("faulty", "a.merged", &["--on-conflict", "merge"]);
    let counts = ["stored", "repeated", "overwritten"].map(|key| &report[key]);
    assert_eq!(counts, [600, 2, 1], "{report}");
    both.migrate("faulty", "a.ids", &["--keep-id"]);
    assert_eq!(first("a.ids")["_id"], 0);

    let metric = |n: u32| {
        doc! { "meta": { "sensorId": "s", "type": n % 2 }, "ts": time(n / 2 * 20), "n": n }
    };
    mongo.run(doc! { "create": "typed", "timeseries": { "timeField": "ts", "metaField": "meta" } });
    mongo.insert("typed", (0..20).map(metric));
    both.migrate("typed", "a.typed", &[]);
    both.assert_holds("a.typed", 0..20);
    for kind in [0, 1] {
        let filter = format!(r#"{{"meta.type": {kind}}}"#);
        both.migrate("typed", "a.mixed", &["--device-field", "meta.sensorId", "--filter", &filter]);
    }
    both.assert_holds("a.mixed", 0..20);

    let refused = |from: &str, flags: &[&str], words: &[&str]| {
        assert_refused(&both.spawn(from, "a.none", flags).wait_with_output().unwrap(), words);
    };
    refused("absent", &[], &["plant.absent", "--from"]);
    refused("typed", &["--id-type", "objectId"], &["--id-type"]);
    refused("sensors", &[], &["--time-field", "--plain"]);
    refused("faulty", &["--device-field", "rack"], &["rack", "sensorId"]);
    refused("faulty", &["--filter", r#"{"n": {"$nope": 1}}"#], &["--filter", "$nope"]);
    refused("faulty", &["--unwind", "n"], &["--unwind"]);

    let address = mongo.uri().replace("mongodb://", "");
    for (password, rest) in [("hunter2", ""), ("hunter2:%", ""), ("hunter2", "/?w=1&hunter2")] {
        let uri = format!("mongodb://ada:{password}@{address}{rest}");
        let output = sonde.run(&["migrate", &uri, "--from", "plant.faulty", "--plan"]);
        assert_refused(&output, &["URI"]);
        assert!(!String::from_utf8_lossy(&output.stderr).contains("hunter2"));
    }
    let plan = |uri: String| sonde.run(&["migrate", &uri, "--from", "plant.faulty", "--plan"]);
    success(plan(format!("mongodb://{address}/?compressors=zstd,zlib&socketTimeoutMS=5000&w=1")));
    let output = plan(format!("mongodb://ada:hunter2@{address}/?w=1&maxPoolSize=many"));
    assert_refused(&output, &["maxPoolSize"]);
    assert!(!String::from_utf8_lossy(&output.stderr).contains("password"));
}

#[test]
fn a_fast_sensor_is_copied_whole_with_or_without_a_device_and_later_times_stay_fine() {
    let both = Both::start();
    let Both { mongo, sonde } = &both;
    let sample = |n: u32| {
        let mut sample = doc! { "ts": DateTime::from_millis(i64::from(n / 10)), "n": n };
        sample.extend(
            [("tag".into(), "a".into()), ("tag".into(), Bson::Null)].get(n as usize % 3).cloned(),
        );
        sample
    };
    mongo.run(doc! { "create": "tagged", "timeseries": { "timeField": "ts", "metaField": "tag" } });
    mongo.run(doc! { "create": "bare", "timeseries": { "timeField": "ts" } });
    for from in ["tagged", "bare"] {
        mongo.insert(from, (0..100).map(sample));
        let into = format!("a.{from}");
        assert_eq!(both.migrate(from, &into, &[]).0["stored"], 100);
        both.assert_holds(&into, 0..100);

        let fine = r#"{"tag":"a","ts":{"$date":"2024-06-15T12:00:00.0001Z"},"n":100}"#;
        success(sonde.import(&into, fine, &[]));
        assert_eq!(sonde.ok(&["export", &into, "--filter", r#"{"n": 100}"#]).trim(), fine);
    }
}

#[test]
fn a_rerun_finds_the_changes_that_leave_a_count_as_it_was() {
    let both = Both::start();
    let Both { mongo, sonde } = &both;
    let update = |collection: &str, id: Bson, update: Document| {
        mongo.run(doc! { "update": collection, "updates": [{ "q": { "_id": id }, "u": update }] });
    };
    let rerun = |from: &str, into: &str, flags: &[&str]| {
        let (report, _) = both.migrate(from, into, flags);
        json!([report["slicesCopied"], report["outdated"]])
    };
    fill(mongo, "steady", steady);
    both.migrate("steady", "a.kept", &["--strategy", "pagination"]);
    mongo.run(doc! { "delete": "steady", "deletes": [{ "q": { "_id": steady(3) }, "limit": 1 }] });
    mongo.insert("steady", [reading(object_id(61, 0), DOCUMENTS)]);
    assert_eq!(rerun("steady", "a.kept", &[]), json!([1, 0]));
    both.assert_holds("a.kept", 0..=DOCUMENTS);
    assert_eq!(rerun("steady", "a.kept", &[]), json!([0, 0]));

    let followers = [("a.merged", &["--on-conflict", "merge"][..]), ("a.plain", &["--plain"])];
    for (into, flags) in followers {
        both.migrate("steady", into, flags);
    }
    update("steady", steady(7), doc! { "$set": { "checked": true } });
    for (into, flags) in followers {
        assert_eq!(rerun("steady", into, flags), json!([1, 0]));
        assert_eq!(sonde.query(into, &json!([{"$match": {"checked": true}}])).len(), 1);
    }
    // Beside an insert, and once with a new time.
    update("steady", steady(8), doc! { "$set": { "ts": time(9000) } });
    mongo.insert("steady", [reading(object_id(62, 0), DOCUMENTS + 1)]);
    assert_eq!(rerun("steady", "a.kept", &[]), json!([1, 2]));
    assert_eq!(rerun("steady", "a.kept", &[]), json!([0, 2]));
    let (report, _) = both.migrate("steady", "a.kept", &["--restart"]);
    // The report leaves out the document that the source has deleted.
    assert_eq!(["outdated", "stored"].map(|key| &report[key]), [2, DOCUMENTS + 1]);
    both.assert_holds("a.kept", 0..=DOCUMENTS + 1);
    assert_eq!((&report["rejected"], sonde.count("a.kept.rejected")), (&json!(0), 2));

    let (item, unwind) = (|n: u32| doc! { "ts": time(20 * n), "n": n }, ["--unwind", "readings"]);
    mongo.insert("buckets", [doc! { "_id": 0, "sensorId": "s", "readings": [item(0)] }]);
    both.migrate("buckets", "a.unwound", &unwind);
    update("buckets", 0.into(), doc! { "$set": { "readings": [item(1), item(0)] } });
    assert_eq!(rerun("buckets", "a.unwound", &unwind), json!([1, 0]));
    both.assert_holds("a.unwound", 0..2);
    // Every item takes the bucket's fields, so this changes them all.
    update("buckets", 0.into(), doc! { "$push": { "readings": item(2) }, "$set": { "size": 3 } });
    assert_eq!(rerun("buckets", "a.unwound", &unwind), json!([1, 2]));
    both.assert_holds("a.unwound", 0..3);

    mongo.run(doc! { "create": "series", "timeseries": { "timeField": "ts", "metaField": "tag" } });
    let sample = |n| doc! { "_id": steady(n), "tag": "old", "ts": time(n), "n": n };
    mongo.insert("series", (0..3).map(sample));
    both.migrate("series", "a.series", &[]);
    let rename = doc! { "q": { "tag": "old" }, "u": { "$set": { "tag": "new" } }, "multi": true };
    mongo.run(doc! { "update": "series", "updates": [rename] });
    assert_eq!(rerun("series", "a.series", &[]), json!([1, 3]));
    both.assert_holds("a.series", 0..3);
}

#[test]
fn a_sources_expiry_is_carried_over_or_the_migration_is_refused() {
    const DAY_SECONDS: i64 = 86_400;
    let both = Both::start();
    let Both { mongo, sonde } = &both;
    // So that a document which is due to expire is still there.
    mongo.admin(doc! { "setParameter": 1, "ttlMonitorEnabled": false });
    let aged = |days: i64| {
        let time = DateTime::now().timestamp_millis() - days * DAY_SECONDS * 1000;
        doc! { "sensorId": "s", "ts": DateTime::from_millis(time), "n": days }
    };
    let retention = |name: &str| {
        let all = sonde.json(&["collection", "list"]);
        all.iter()
            .find(|it| it["name"] == name)
            .map(|it| json!([it["keepRaw"], it["keepSummaries"]]))
    };
    let index = |collection: &str, field: &str, more: Document| {
        let ttl =
            doc! { "key": { field: 1 }, "name": "ttl", "expireAfterSeconds": 30 * DAY_SECONDS };
        let ttl: Document = ttl.into_iter().chain(more).collect();
        mongo.run(doc! { "createIndexes": collection, "indexes": [ttl] });
        mongo.insert(collection, [0, 1, 40].map(aged));
    };
    let refused = |from: &str, into: &str, flags: &[&str], word: &str| {
        let output = both.spawn(from, into, flags).wait_with_output().unwrap();
        assert_refused(&output, &[word, "--ignore-ttl"]);
    };

    let series = doc! { "timeField": "ts", "metaField": "sensorId" };
    mongo.run(
        doc! { "create": "series", "timeseries": series, "expireAfterSeconds": 30 * DAY_SECONDS },
    );
    mongo.insert("series", [0, 1, 40].map(aged));
    index("indexed", "ts", doc! {});
    sonde.ok(&[
        "collection",
        "create",
        "a.prepared",
        "--device-field",
        "sensorId",
        "--time-field",
        "ts",
    ]);
    for (from, into) in
        [("series", "a.series"), ("indexed", "a.indexed"), ("indexed", "a.prepared")]
    {
        for _once_and_again in 0..2 {
            let (report, _) = both.migrate(from, into, &[]);
            assert_eq!(["stored", "expired", "rejected"].map(|key| &report[key]), [2, 1, 0]);
            assert_eq!(retention(into), Some(json!(["30d", "30d"])));
            both.assert_holds(into, 0..2);
        }
    }

    index("other", "received", doc! {});
    index("partial", "ts", doc! { "partialFilterExpression": { "n": 1 } });
    index("texts", "ts", doc! {});
    mongo.insert("texts", [doc! { "sensorId": "s", "ts": "2020-01-01T00:00:00Z" }]);
    refused("other", "a.none", &[], "received");
    refused("partial", "a.none", &[], "is partial");
    refused("texts", "a.none", &["--time-field", "ts"], "not dates");
    refused("indexed", "a.none", &["--plain"], "plain collection");
    assert_eq!(retention("a.none"), None);

    both.migrate("indexed", "a.all", &["--ignore-ttl"]);
    refused("indexed", "a.all", &[], "--keep-raw 30d");
    both.assert_holds("a.all", [0, 1, 40]);
}
