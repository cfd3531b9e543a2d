//! Updates and deletes of readings, through the MongoDB protocol and the command line.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bson::{DateTime, Document, doc};
use serde_json::{Value, json};

use super::mongod::{Connection, Mongod};
use crate::answers::parse;
use crate::cluster::Cluster;
use crate::process::{Sonde, assert_refused, success};

const TWO_SHARDS: [&str; 4] = ["--mongo", "127.0.0.1:0", "--shards", "2"];
/// 2024-06-15T12:00:00Z.
const NOON: i64 = 1_718_452_800_000;

/// Each acts on what those before it have left.
const CASES: &str = r#"
{"updates": [{"q": {"deviceId": 1}, "u": {"$inc": {"v": -2}, "$set": {"m.fixed": true}}, "multi": true}]}
{"updates": [{"q": {"v": {"$gte": 90}}, "u": {"$set": {"m.fixed": true}}, "multi": true}]}
{"updates": [{"q": {"deviceId": {"$in": [0, 3]}, "v": {"$lt": 9}}, "u": {"$unset": {"v": 1, "m": 1}}, "multi": true}]}
{"deletes": [{"q": {"$expr": {"$eq": [{"$mod": ["$_id", 7]}, 0]}}, "limit": 0}]}
{"updates": [{"q": {"deviceId": 2}, "u": [{"$set": {"v": {"$multiply": ["$v", 0.5]}}}], "multi": true}]}
{"deletes": [{"q": {"timestamp": {"$gte": {"$date": "2024-06-15T14:00:00Z"}}}, "limit": 0}]}
{"deletes": [{"q": {"deviceId": 3}, "limit": 0}, {"q": {"deviceId": 3}, "limit": 0}]}
{"deletes": [{"q": {"deviceId": 0, "timestamp": {"$gt": {"$date": "2024-06-15T12:42:00Z"}}}, "limit": 0}]}
{"deletes": [{"q": {"deviceId": 1}, "limit": 1}]}
{"updates": [{"q": {"deviceId": 2}, "u": {"$rename": {"v": "w"}}}, {"q": {"deviceId": 9}, "u": {"$set": {"v": 1}}}]}
{"updates": [{"q": {"_id": 9}, "u": {"deviceId": 1, "timestamp": {"$date": "2024-06-15T12:04:00Z"}, "v": 5}}]}
{"query": {"deviceId": 1}, "sort": {"timestamp": -1}, "update": {"$max": {"v": 1000}}, "new": true}
{"query": {}, "sort": {"v": -1}, "remove": true}
"#;

const QUESTIONS: [&str; 3] = [
    r#"[{"$sort": {"_id": 1}}]"#,
    r#"[{"$group": {"_id": "$deviceId", "n": {"$sum": 1}, "sum": {"$sum": "$v"},
                    "min": {"$min": "$v"}, "max": {"$max": "$v"}}}, {"$sort": {"_id": 1}}]"#,
    r#"[{"$group": {"_id": "$deviceId", "at": {"$max": "$timestamp"}}}, {"$sort": {"_id": 1}}]"#,
];

fn connect(sonde: &Sonde) -> Connection {
    Connection::open(&sonde.mongo_address())
}

fn reading(id: i32, device: i32, seconds: i32) -> Document {
    let time = DateTime::from_millis(NOON + 1000 * i64::from(seconds));
    doc! { "_id": id, "deviceId": device, "timestamp": time, "v": id % 97, "m": { "unit": "C" } }
}

fn outcome(server: &Connection, collection: &str, case: &str) -> String {
    let case = parse(case).as_document().unwrap().clone();
    let name = match case.keys().next().unwrap().as_str() {
        "updates" => "update",
        "deletes" => "delete",
        _ => "findAndModify",
    };
    let reply = server.run(doc! { name: collection }.into_iter().chain(case).collect()).unwrap();
    let fields = ["n", "nModified", "writeErrors", "lastErrorObject", "value"];
    format!("{:?}", fields.map(|name| reply.get(name)))
}

/// Unlike equality, text tells types and orders of fields apart.
fn answers(server: &Connection, collection: &str) -> [String; 3] {
    QUESTIONS.map(|pipeline| {
        let stages = crate::answers::documents(&parse(pipeline));
        format!("{:?}", server.aggregate(collection, &stages).unwrap())
    })
}

fn total(status: &Value, of: &str) -> u64 {
    status["shards"].as_array().unwrap().iter().map(|shard| shard[of].as_u64().unwrap()).sum()
}

#[test]
fn readings_summaries_and_jobs_follow_mongodbs_edits() {
    let (mut sonde, mongod) = (Sonde::start(&TWO_SHARDS), Mongod::start());
    // Four devices for three hours, often enough that their summaries are stored.
    let readings = Vec::from_iter((0..360).map(|id| reading(id, id % 4, id / 4 * 120)));
    let keys = [("c", r#"{"deviceId": 1, "timestamp": 1}"#), ("h", r#"{"timestamp": "hashed"}"#)];
    for (name, key) in keys {
        sonde.ok(&["collection", "create", &format!("plant.{name}"), "--shard-key", key]);
        connect(&sonde).insert(name, &readings[..300]);
        sonde.ok(&["compact"]);
        connect(&sonde).insert(name, &readings[200..]);
    }
    mongod.insert("c", &readings);
    sonde.ok(&["job", "create", "hourly", "--from", "plant.c", "--into", "plant.hourly"]);
    sonde.ok(&["job", "run", "hourly"]);
    assert_eq!(sonde.count("plant.hourly"), 12);

    for (at, case) in CASES.trim().lines().enumerate() {
        let expected = outcome(&mongod, "c", case);
        for (name, _) in keys {
            assert_eq!(outcome(&connect(&sonde), name, case), expected, "{case}");
        }
        match at {
            3 | 12 => sonde.restart(),
            6 => drop(sonde.ok(&["compact"])),
            _ => {}
        }
        let expected = answers(&mongod, "c");
        for (name, _) in keys {
            assert_eq!(answers(&connect(&sonde), name), expected, "{case}");
        }
    }
    let (left, status) = (sonde.count("plant.c"), sonde.status());
    assert_eq!((total(&status, "readings"), total(&status, "overwrites")), (2 * left, 0));
    sonde.ok(&["job", "run", "hourly"]);
    let sum = json!([{"$group": {"_id": null, "rows": {"$sum": 1}, "n": {"$sum": "$count"}}}]);
    assert_eq!(sonde.query("plant.hourly", &sum), [json!({"_id": null, "rows": 5, "n": left})]);
}

#[test]
fn the_commands_tell_nanoseconds_apart_and_refuse_what_they_cannot_do() {
    let sonde = Sonde::start(&["--mongo", "127.0.0.1:0"]);
    let line = |(nanos, v): (u32, &str)| {
        let time = format!(r#"{{"$date":"2024-06-15T12:00:00.00000000{nanos}Z"}}"#);
        format!(r#"{{"at":{{"id":{{"rack":1}},"time":{time}}},"v":{v}}}"#) + "\n"
    };
    let sent = [(1, "1"), (2, "2"), (3, "2"), (4, r#""bad""#)].map(line).concat();
    success(sonde.import(
        "plant.c",
        &sent,
        &["--device-field", "at.id", "--time-field", "at.time"],
    ));
    let update = |filter: &str, update: &str| {
        sonde.run(&["update", "plant.c", "--filter", filter, "--update", update])
    };
    let increment = r#"{"$inc": {"v": 10}}"#;
    assert_refused(&update("{}", increment), &["needs a number"]);
    assert_refused(&update("", increment), &["filter is empty"]);
    assert_refused(&update("{}", ""), &["cannot read the update"]);
    assert_refused(&update("{}", r#"{"v": 1}"#), &["$set"]);
    assert_refused(&update("{}", r#"{"$set": {"at.id": 2}}"#), &["at.id", "sonde export"]);
    assert_refused(&update("{}", r#"{"$currentDate": {"at.time": true}}"#), &["at.time"]);
    assert_refused(&sonde.run(&["delete", "plant.d", "--filter", "{}"]), &["no collection"]);
    let upsert = doc! { "findAndModify": "c", "query": { "v": 0 }, "update": {}, "upsert": true };
    assert_eq!(connect(&sonde).run(upsert).unwrap_err().code, 20);
    let rehearsal = sonde.ok(&["delete", "plant.c", "--filter", "{}", "--dry-run"]);
    assert_eq!(rehearsal, "Would delete 4 readings from plant.c\n");
    assert_eq!(sonde.ok(&["export", "plant.c"]), sent);

    let deleted = sonde.json(&["delete", "plant.c", "--filter", r#"{"v": "bad"}"#]);
    assert_eq!(deleted, [json!({"deleted": 1, "dryRun": false})]);
    let one = r#"{"updates": [{"q": {"v": 2}, "u": {"$inc": {"v": 10}}}]}"#;
    outcome(&connect(&sonde), "c", one);
    let said = success(update(r#"{"v": {"$lt": 10}}"#, r#"{"$max": {"v": 2}}"#));
    assert_eq!(said, "Matched 2 readings in plant.c, and changed 1\n");
    assert_eq!(
        sonde.ok(&["export", "plant.c"]),
        [(1, "2"), (2, "12"), (3, "2")].map(line).concat()
    );
    success(sonde.import("plant.c", &line((4, "4")), &[]));
    assert_eq!(sonde.count("plant.c"), 4, "a deleted reading may be sent again");

    success(sonde.import(
        "plant.p",
        "{\"_id\": 1, \"v\": 1}\n{\"_id\": 2, \"v\": 2}",
        &["--plain"],
    ));
    let raise = ["update", "plant.p", "--filter", "{}", "--update", r#"{"$max": {"v": 2}}"#];
    for (flags, is_dry) in [(&["--dry-run"][..], true), (&[], false)] {
        let counts = json!({"matched": 2, "modified": 1, "dryRun": is_dry});
        assert_eq!(sonde.json(&[&raise[..], flags].concat()), [counts]);
    }
    let said = sonde.ok(&["delete", "plant.p", "--filter", r#"{"v": 2}"#]);
    assert_eq!(said, "Deleted 2 documents from plant.p\n");
}

#[test]
fn an_update_that_reaches_expired_readings_is_refused_with_the_bound_to_add() {
    let (sonde, now) = (Sonde::start(&[]), DateTime::now().timestamp_millis());
    let text = format!("deviceId,timestamp,v\nold,{NOON},1\nold,{now},1\nnew,{now},1\n");
    success(sonde.import("plant.c", &text, &[]));
    sonde.ok(&["collection", "set", "plant.c", "--keep-raw", "1d"]);
    let delete = |filter: &str| sonde.run(&["delete", "plant.c", "--filter", filter]);
    let filter = r#"{"deviceId": "old"}"#;
    let refusal =
        sonde.run(&["update", "plant.c", "--filter", filter, "--update", r#"{"$inc": {"v": 1}}"#]);
    assert_refused(&refusal, &["expired", "summaries"]);
    let message = String::from_utf8_lossy(&refusal.stderr);
    let bound = message.split_once("add ").unwrap().1.split_once(" to the filter").unwrap().0;
    for filter in [r#"{"deviceId": "new"}"#, format!("{{{bound}}}").as_str()] {
        assert_eq!(success(delete(filter)), "Deleted 1 reading from plant.c\n");
    }
}

#[test]
fn a_large_correction_spans_pages_and_entries() {
    let sonde = Sonde::start(&["--memory", "32MiB"]);
    // More device-hours than an entry takes, and more readings than a page.
    let line = |n: i64| format!("{},{},{}\n", n % 5000, NOON + n / 5000 * 1000, n / 5000);
    let text: String = (0..40_000).map(line).collect();
    success(sonde.import("plant.c", &format!("deviceId,timestamp,v\n{text}"), &[]));
    let filter = r#"{"v": {"$gt": 0}}"#;
    let update = ["update", "plant.c", "--filter", filter, "--update", r#"{"$inc": {"v": 1}}"#];
    assert_eq!(sonde.json(&update)[0]["modified"], 35_000);
    assert_eq!(sonde.json(&["delete", "plant.c", "--filter", r#"{"v": 2}"#])[0]["deleted"], 5000);
    let sum = json!([{"$group": {"_id": null, "n": {"$sum": 1}, "v": {"$sum": "$v"}}}]);
    assert_eq!(sonde.query("plant.c", &sum), [json!({"_id": null, "n": 35_000, "v": 5000 * 33})]);
}

/// Three writers each raise two shared readings, add a reading beside them, merge a field into
/// one, and delete what they added last, for as long as `disturb` takes. Returns how many rounds
/// they made, once it has checked that nothing was lost or repeated.
fn contend(cluster: &mut Cluster, disturb: impl FnOnce(&mut Cluster)) -> i32 {
    let router = cluster.add_router();
    let (observer, is_done) = (connect(&cluster[router]), AtomicBool::new(false));
    cluster[router].ok(&["balancer", "off"]);
    cluster[router].ok(&["collection", "create", "plant.c", "--on-conflict", "merge"]);
    observer.insert("c", &[reading(0, 1, 0), reading(97, 2, 0)]);
    let write = |writer: i32, server: Connection| {
        let mut round = 0;
        while round < 5 || !is_done.load(Relaxed) {
            let raise = doc! { "q": { "m.unit": "C" }, "u": { "$inc": { "v": 1 } }, "multi": true };
            let reply = server.run(doc! { "update": "c", "updates": [raise] }).unwrap();
            assert_eq!(reply.get_i32("nModified").unwrap(), 2, "{reply}");
            let at = |millis: i32| DateTime::from_millis(NOON + i64::from(millis));
            let own = at(1 + writer + 3 * round);
            let beside = doc! { "deviceId": 1, "timestamp": own, "by": writer, "round": round };
            let merged = doc! { "deviceId": 1, "timestamp": at(0), format!("by{writer}"): round };
            server.insert("c", &[beside, merged]);
            let last = doc! { "q": { "by": writer, "round": round - 1 }, "limit": 0 };
            let reply = server.run(doc! { "delete": "c", "deletes": [last] }).unwrap();
            assert_eq!(reply.get_i32("n").unwrap(), round.min(1), "{reply}");
            round += 1;
        }
        round
    };
    let rounds = thread::scope(|scope| {
        let writers = [0, 1, 2].map(|writer| {
            let (server, write) = (connect(&cluster[router]), &write);
            scope.spawn(move || write(writer, server))
        });
        let disturbed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| disturb(cluster)));
        is_done.store(true, Relaxed);
        disturbed.unwrap();
        writers.map(|writer| writer.join().unwrap())
    });
    let rows = observer.aggregate("c", &[doc! { "$sort": { "by": 1, "deviceId": 1 } }]).unwrap();
    let (sum, number) =
        (rounds.iter().sum(), |row: usize, name: &str| rows[row].get_i32(name).ok());
    assert_eq!((rows.len(), number(0, "v"), number(1, "v")), (5, Some(sum), Some(sum)));
    for (writer, last) in rounds.map(|count| Some(count - 1)).into_iter().enumerate() {
        assert_eq!((number(0, &format!("by{writer}")), number(2 + writer, "round")), (last, last));
    }
    sum
}

#[test]
fn corrections_and_writes_lose_nothing_while_their_chunk_moves() {
    let mut cluster = Cluster::start(1, &TWO_SHARDS);
    // Corrections made while it lingers are in no copy, and arrive only through the tap.
    cluster.restart_with(0, "migration=return(after-copy)");
    contend(&mut cluster, |cluster| {
        let home = cluster[0].json(&["chunk", "list", "plant.c"])[0]["shard"].as_i64().unwrap();
        for to in [1 - home, home, 1 - home].map(|shard| shard.to_string()) {
            let chunk = r#"{"deviceId": 1}"#;
            cluster[0].ok(&["chunk", "move", "plant.c", "--containing", chunk, "--to", &to]);
        }
    });
}

#[test]
fn corrections_apply_once_through_an_election_and_on_every_replica() {
    let mut cluster = Cluster::start(3, &["--mongo", "127.0.0.1:0"]);
    cluster.settle();
    let sum = contend(&mut cluster, |cluster| {
        let primary = cluster.primary(0);
        cluster.kill(primary);
        cluster.restart(primary);
        cluster.settle();
    });
    cluster.converge();
    let pipeline = r#"[{"$group": {"_id": null, "n": {"$sum": 1}, "v": {"$sum": "$v"}}}]"#;
    for node in 0..3 {
        let rows = cluster[node].json(&["query", "plant.c", pipeline, "--read", "secondary"]);
        assert_eq!(rows, [json!({"_id": null, "n": 5, "v": 2 * sum})]);
    }
}
