//! Inserts, updates and deletes in plain collections, through the MongoDB protocol.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bson::{Document, doc};

use super::mongod::{Connection, Mongod};
use crate::answers::{documents, parse};
use crate::cluster::Cluster;
use crate::process::{Sonde, success};

const MONGO: [&str; 2] = ["--mongo", "127.0.0.1:0"];

fn connect(sonde: &Sonde) -> Connection {
    Connection::open(&sonde.mongo_address())
}

fn rows(server: &Connection) -> Vec<Document> {
    server.aggregate("c", &[doc! { "$sort": { "_id": 1 } }]).unwrap()
}

fn update(server: &Connection, statement: Document) -> Document {
    server.run(doc! { "update": "c", "updates": [statement] }).unwrap()
}

/// The reply without its wording, and what the collection holds afterwards.
fn outcome(server: &Connection, start: &[Document], case: &Document) -> String {
    server.run(doc! { "delete": "c", "deletes": [{ "q": {}, "limit": 0 }] }).unwrap();
    server.insert("c", start);
    let name = match case.keys().next().unwrap().as_str() {
        "documents" => "insert",
        "updates" => "update",
        "deletes" => "delete",
        _ => "findAndModify",
    };
    let mut command = doc! { name: "c" };
    command.extend(case.clone());
    let reply = server.run(command).map_err(|refusal| refusal.code).map(|reply| {
        let errors = reply.get("writeErrors").map(documents).unwrap_or_default();
        let errors = errors.iter().map(|it| ["index", "code"].map(|name| it.get(name).cloned()));
        let fields = ["n", "nModified", "upserted", "lastErrorObject", "value"];
        (fields.map(|name| reply.get(name).cloned()), Vec::from_iter(errors))
    });
    let mut rows = rows(server);
    if case.to_string().contains("upsert") {
        // MongoDB takes a filter's fields in no fixed order.
        for row in &mut rows {
            let mut fields = Vec::from_iter(std::mem::take(row));
            fields[1..].sort_by(|a, b| a.0.cmp(&b.0));
            row.extend(fields);
        }
    }
    // Unlike equality, this tells orders of fields apart.
    format!("{reply:?} {rows:?}")
}

#[test]
fn edits_do_what_mongodb_does() {
    let (sonde, mongod) = (Sonde::start(&MONGO), Mongod::start());
    let ours = connect(&sonde);
    let lines = include_str!("edits.txt").lines();
    let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let (start, mut failures) = (documents(&parse(lines.next().unwrap())), Vec::new());
    for line in lines {
        let case = parse(line).as_document().unwrap().clone();
        let [expected, actual] = [&*mongod, &ours].map(|server| outcome(server, &start, &case));
        if expected != actual {
            failures.push(format!("{line}\nexpected {expected}\n     got {actual}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn large_edits_span_batches_and_outlast_a_flush_and_a_crash() {
    let mut sonde = Sonde::start(&MONGO);
    let server = connect(&sonde);
    let text = "x".repeat(200_000);
    let all = Vec::from_iter((0..30).map(|id| doc! { "_id": id, "text": &text }));
    server.insert("c", &all[25..26]);
    let reply = server.run(doc! { "insert": "c", "documents": &all }).unwrap();
    assert_eq!(reply.get_i32("n").unwrap(), 25);
    server.insert("c", &all[26..]);
    sonde.ok(&["compact"]);
    let change = doc! { "$inc": { "n": 1 }, "$currentDate": { "at": true } };
    let reply = update(&server, doc! { "q": {}, "u": change, "multi": true });
    assert_eq!(reply.get_i32("nModified").unwrap(), 30);
    let odd = doc! { "q": { "_id": { "$mod": [2, 1] } }, "limit": 0 };
    server.run(doc! { "delete": "c", "deletes": [odd] }).unwrap();
    for _ in ["from the log", "from the flush"] {
        sonde.restart();
        let filter = serde_json::json!([{ "$match": { "n": 1, "at": { "$type": "date" } } }, { "$count": "n" }]);
        assert_eq!(sonde.query("plant.c", &filter)[0]["n"], 15);
        assert_eq!(sonde.count("plant.c"), 15);
        sonde.ok(&["compact"]);
    }
}

#[test]
fn a_jobs_output_is_refused_with_the_remedy() {
    let sonde = Sonde::start(&MONGO);
    success(sonde.import(
        "plant.r",
        r#"{"deviceId": 1, "timestamp": "2024-06-15T12:00:00Z", "v": 1}"#,
        &[],
    ));
    sonde.ok(&["job", "create", "hourly", "--from", "plant.r", "--into", "plant.hourly"]);
    let refusal =
        connect(&sonde).run(doc! { "findAndModify": "hourly", "remove": true }).unwrap_err();
    assert!(refusal.code == 20 && refusal.message.contains("$out"), "{refusal:?}");
}

#[test]
fn writers_on_two_nodes_lose_nothing_while_the_collection_moves() {
    let mut cluster = Cluster::start(1, &[MONGO, ["--shards", "2"]].concat());
    // Edits made while it lingers are in no copy, and arrive only as captured writes.
    cluster.restart_with(0, "migration=return(after-copy)");
    let router = cluster.add_router();
    cluster[0].ok(&["balancer", "off"]);
    let (observer, is_done) = (connect(&cluster[0]), AtomicBool::new(false));
    observer.insert("c", &[doc! { "_id": "also", "n": 0 }]);
    let write = |writer: i32, server: Connection| {
        let mut round = 0;
        while round < 10 || !is_done.load(Relaxed) {
            let counter =
                doc! { "q": { "_id": "counter" }, "u": { "$inc": { "n": 1 } }, "upsert": true };
            assert_eq!(update(&server, counter).get_i32("n").unwrap(), 1);
            let both =
                doc! { "q": { "n": { "$gte": 0 } }, "u": { "$inc": { "n": 1 } }, "multi": true };
            assert_eq!(update(&server, both).get_i32("nModified").unwrap(), 2);
            server.insert("c", &[doc! { "_id": { "writer": writer, "round": round } }]);
            let last =
                doc! { "q": { "_id": { "writer": writer, "round": round - 1 } }, "limit": 1 };
            let deleted = server.run(doc! { "delete": "c", "deletes": [last] }).unwrap();
            assert_eq!(deleted.get_i32("n").unwrap(), round.min(1));
            round += 1;
        }
        round
    };
    let rounds = thread::scope(|scope| {
        let writers = [(0, 0), (1, router), (2, router)].map(|(writer, node)| {
            let (server, write) = (connect(&cluster[node]), &write);
            scope.spawn(move || write(writer, server))
        });
        let home = cluster[0].json(&["chunk", "list", "plant.c"])[0]["shard"].as_i64().unwrap();
        let moves = [1 - home, home, 1 - home].map(|to| {
            cluster[0].run(&[
                "chunk",
                "move",
                "plant.c",
                "--containing",
                "{}",
                "--to",
                &to.to_string(),
            ])
        });
        is_done.store(true, Relaxed);
        moves.into_iter().for_each(|output| drop(success(output)));
        writers.map(|writer| writer.join().unwrap())
    });
    let total: i32 = rounds.iter().sum();
    let mut expected =
        vec![doc! { "_id": "also", "n": total }, doc! { "_id": "counter", "n": 2 * total }];
    let last =
        |(writer, rounds): (i32, i32)| doc! { "_id": { "writer": writer, "round": rounds - 1 } };
    expected.extend((0..).zip(rounds).map(last));
    assert_eq!(rows(&observer), expected);
}
