//! A bulk of edits does what its statements would do one at a time, in one commit for each shard.

use bson::{DateTime, Document, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::data;
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::{NOON_MILLIS, Store};
use crate::{Edit, Edited, Error};

const ROWS: i32 = 12;

/// Rows of one shape, as documents or as readings on two shards.
async fn filled(are_readings: bool) -> Store {
    let store = Store::open(2, are_readings.then(ReadingsSpec::default)).await;
    let row = |id: i32| {
        let millis = NOON_MILLIS + 300_000 * i64::from(id);
        let time = DateTime::from_millis(millis);
        (millis * MILLI_NANOS, doc! { "_id": id, "deviceId": id % 4, "timestamp": time, "n": 0 })
    };
    let rows = Vec::from_iter((0..ROWS).map(row));
    if are_readings {
        store.write(&rows).await;
    } else {
        let documents = rows.into_iter().map(|row| row.1).collect();
        store.queries.insert(&store.node.router(), &store.name, documents, true).await.unwrap();
    }
    store
}

fn update(filter: Document, update: Document) -> Edit {
    Edit { filter, update: Some(update.into()), ..Edit::default() }
}

fn increments() -> Vec<Edit> {
    (0..3 * ROWS).map(|at| update(doc! { "_id": at % ROWS }, doc! { "$inc": { "n": 1 } })).collect()
}

fn random_edit(rng: &mut StdRng) -> Edit {
    let small = rng.random_range(0..3);
    let filter = match rng.random_range(0..4) {
        0 => doc! { "n": small },
        1 => doc! { "deviceId": small, "n": { "$lt": 2 } },
        _ => doc! { "_id": rng.random_range(0..ROWS + 2) },
    };
    let change = match rng.random_range(0..12) {
        0 => doc! { "$set": { "n": "text" } },
        1..5 => doc! { "$set": { "n": small } },
        _ => doc! { "$inc": { "n": 1 } },
    };
    let multi = rng.random_bool(0.3);
    let sort = if !multi && rng.random_bool(0.2) {
        doc! { "_id": -1 }
    } else {
        Document::new()
    };
    let upsert = filter.contains_key("_id") && rng.random_bool(0.5);
    Edit { multi, sort, upsert, ..update(filter, change) }
}

fn counts(outcome: Result<Edited, Error>) -> String {
    format!("{:?}", outcome.map_err(|error| error.code()))
}

async fn run_bulk(store: &Store, edits: Vec<Edit>, ordered: bool) -> Vec<Result<Edited, Error>> {
    store.queries.edit_all(&store.node.router(), &store.name, edits, ordered).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bulk_has_the_outcomes_of_its_statements_alone() {
    let mut rng = StdRng::seed_from_u64(1);
    for are_readings in [false, true] {
        let (bulk, single) = tokio::join!(filled(are_readings), filled(are_readings));
        for round in 0..16 {
            let ordered = round % 2 == 0;
            let mut edits = Vec::from_iter((0..12).map(|_| random_edit(&mut rng)));
            if round >= 14 {
                edits.iter_mut().for_each(|edit| edit.update = None);
            }
            let mut expected = Vec::new();
            for edit in edits.clone() {
                let outcome = single.queries.edit(&single.node.router(), &single.name, edit).await;
                let stops = ordered && outcome.is_err();
                expected.push(counts(outcome));
                if stops {
                    break;
                }
            }
            let actual = run_bulk(&bulk, edits.clone(), ordered).await;
            assert_eq!(Vec::from_iter(actual.into_iter().map(counts)), expected, "{edits:?}");
            let all = bson!([]);
            assert_eq!(bulk.run(&all).await.unwrap(), single.run(&all).await.unwrap(), "{edits:?}");
        }
        tokio::join!(bulk.close(), single.close());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bulk_is_one_commit_for_each_shard() {
    for are_readings in [false, true] {
        let store = filled(are_readings).await;
        let last_indexes = || async {
            let revision = data::revision(&store.node.router(), &store.name).await.unwrap();
            let revision = bson::serialize_to_document(&revision).unwrap();
            let indexes = revision.get_array("indexes").unwrap().iter();
            Vec::from_iter(indexes.map(|pair| pair.as_array().unwrap()[1].as_i64().unwrap()))
        };
        let before = last_indexes().await;
        assert_eq!(before.len(), if are_readings { 2 } else { 1 });
        run_bulk(&store, increments(), true).await;
        assert_eq!(last_indexes().await, Vec::from_iter(before.iter().map(|index| index + 1)));
        store.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_bulks_lose_no_increment_and_count_each_once() {
    for are_readings in [false, true] {
        let store = filled(are_readings).await;
        let bulks = (0..3).map(|_| run_bulk(&store, increments(), true));
        for outcome in futures::future::join_all(bulks).await.into_iter().flatten() {
            let edited = outcome.unwrap();
            assert_eq!((edited.matched, edited.modified), (1, 1));
        }
        let distinct = store.run(&bson!([{ "$sortByCount": "$n" }])).await.unwrap();
        assert_eq!(distinct, [doc! { "_id": 9, "count": ROWS }]);
        store.close().await;
    }
}
