//! `$merge` beside other writers of the same documents, through several nodes.

use std::thread;

use bson::{Bson, DateTime, Document, bson, doc};

use crate::cluster::Cluster;
use crate::differential::mongod::Connection;
use crate::process::Sonde;

const MONGO: [&str; 2] = ["--mongo", "127.0.0.1:0"];
const ROUNDS: i32 = 40;

/// Connections to a node and to a router.
fn two_nodes() -> (Cluster, [Connection; 2]) {
    let mut cluster = Cluster::start(1, &[&["--shards", "2"], &MONGO[..]].concat());
    let router = cluster.add_router();
    let connections = [0, router].map(|node| Connection::open(&cluster[node].mongo_address()));
    (cluster, connections)
}

#[track_caller]
fn write(connection: &Connection, command: Document) {
    let reply = connection.run(command).unwrap();
    assert!(reply.get_i32("n").ok() == Some(1) && !reply.contains_key("writeErrors"), "{reply}");
}

fn add_one(field: &str) -> Bson {
    bson!([{ "$set": { field: { "$add": [format!("${field}"), 1] } } }])
}

#[test]
fn a_merge_undoes_no_update_and_no_delete() {
    let (_cluster, [merger, editor]) = two_nodes();
    let ids = || (0..=ROUNDS).map(|id| doc! { "_id": id });
    merger.insert("keys", &Vec::from_iter(ids()));
    let counter = |id: Document| id.into_iter().chain(doc! { "incs": 0, "merges": 0 }).collect();
    merger.insert("counters", &Vec::from_iter(ids().map(counter)));
    let merge = doc! { "$merge": {
        "into": "counters", "whenMatched": add_one("merges"), "whenNotMatched": "discard",
    } };
    let merges = thread::scope(|scope| {
        let edits = scope.spawn(|| {
            for id in 1..=ROUNDS {
                let inc = doc! { "q": { "_id": 0 }, "u": { "$inc": { "incs": 1 } } };
                write(&editor, doc! { "update": "counters", "updates": [inc] });
                let delete = doc! { "q": { "_id": id }, "limit": 1 };
                write(&editor, doc! { "delete": "counters", "deletes": [delete] });
            }
        });
        let mut merges = 0;
        while !edits.is_finished() {
            merger.aggregate("keys", std::slice::from_ref(&merge)).unwrap();
            merges += 1;
        }
        merges
    });
    let expected = doc! { "_id": 0, "incs": ROUNDS, "merges": merges };
    assert_eq!(editor.aggregate("counters", &[]).unwrap(), [expected]);
}

/// Both nodes add one to the same new document in each round, so they race to insert it.
fn assert_merges_add_up(
    connections: &[Connection; 2],
    options: Document,
    row: fn(i32) -> Document,
) {
    connections[0].insert("one", &[doc! { "_id": 0 }]);
    let merge: Document =
        options.into_iter().chain(doc! { "into": "totals", "whenMatched": add_one("n") }).collect();
    for round in 0..ROUNDS {
        let pipeline = [doc! { "$replaceWith": row(round) }, doc! { "$merge": &merge }];
        thread::scope(|scope| {
            for connection in connections {
                scope.spawn(|| connection.aggregate("one", &pipeline).unwrap());
            }
        });
    }
    let counts = connections[0].aggregate("totals", &[doc! { "$sortByCount": "$n" }]).unwrap();
    assert_eq!(counts, [doc! { "_id": 2, "count": ROUNDS }]);
}

#[test]
fn merges_on_other_fields_than_the_id_insert_a_document_once() {
    let (_cluster, connections) = two_nodes();
    assert_merges_add_up(&connections, doc! { "on": "day" }, |day| doc! { "day": day, "n": 1 });
}

#[test]
fn merges_into_readings_add_up() {
    let (cluster, connections) = two_nodes();
    cluster[0].ok(&["collection", "create", "plant.totals", "--precision", "s"]);
    assert_merges_add_up(&connections, doc! {}, |round| {
        let time = DateTime::from_millis(i64::from(round) * 600_000 + 500);
        doc! { "deviceId": round % 3, "timestamp": time, "n": 1 }
    });
}

#[test]
fn a_merge_on_another_field_does_not_overwrite_the_owner_of_its_id() {
    let sonde = Sonde::start(&MONGO);
    let connection = Connection::open(&sonde.mongo_address());
    let stored = [doc! { "_id": 1, "day": 1 }];
    connection.insert("totals", &stored);
    connection.insert("rows", &[doc! { "_id": 1, "day": 2 }]);
    let merge = doc! { "$merge": { "into": "totals", "on": "day" } };
    assert_eq!(connection.aggregate("rows", &[merge]).unwrap_err().code, 11000);
    assert_eq!(connection.aggregate("totals", &[]).unwrap(), stored);
}
