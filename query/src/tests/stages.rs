//! The reshaping, joining and bucketing stages: MongoDB's answers, and their bounds.

use bson::{Bson, Document, bson, doc};
use sonde_cluster::{admin, data};

use super::language::to_bson;
use super::{Store, fleet, is_same, minute};
use crate::error::Result;
use crate::expression::Variables;
use crate::stage::Update;

async fn load(store: &Store, name: &str, documents: Vec<Document>) {
    let (router, name) = (store.node.router(), format!("plant.{name}").parse().unwrap());
    let collection = admin::ensure_collection(&router, &name, None).await.unwrap();
    data::write_documents(&router, &collection, documents).await.unwrap();
}

/// The first line of the file holds the collections, and the pipelines run on `c`.
#[tokio::test(flavor = "multi_thread")]
async fn answers_and_error_codes_are_mongodbs() {
    let lines = include_str!("recorded/stages.jsonl").lines();
    let mut lines = lines.map(|line| to_bson(serde_json::from_str(line).unwrap()));
    let mut store = Store::open(1, None).await;
    for (name, documents) in lines.next().unwrap().as_document().unwrap() {
        let documents = documents.as_array().unwrap().iter().filter_map(Bson::as_document);
        load(&store, name, documents.cloned().collect()).await;
    }
    store.name = "plant.c".parse().unwrap();
    let mut wrong = Vec::new();
    for case in lines {
        let case: Vec<_> = case.as_document().unwrap().values().collect();
        let actual = store.run(case[0]).await.map_or_else(|error| error.code().into(), Bson::from);
        if !is_same(&actual, case[1]) {
            wrong.push(format!("{}\n  gave {actual}\n  not  {}", case[0], case[1]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_sample_is_drawn_anew() {
    let store = fleet(4, 40, 60).await;
    let sample = bson!([{ "$sample": { "size": 50 } }]);
    let (one, other) = (store.run(&sample).await.unwrap(), store.run(&sample).await.unwrap());
    assert_eq!(one.len(), 50);
    assert_ne!(one, other);
    store.close().await;
}

/// Their matches are too many for one shared query, and for all to be remembered.
#[tokio::test(flavor = "multi_thread")]
async fn large_joins_and_facets_lose_no_rows() {
    let store = fleet(2, 20, 60).await;
    let part = |id: i32| doc! { "_id": id, "of": id % 20, "notes": "x".repeat(100_000) };
    load(&store, "parts", (0..100).map(part).collect()).await;
    let join =
        bson!({ "from": "parts", "localField": "deviceId", "foreignField": "of", "as": "p" });
    let pipeline = bson!([{ "$facet": {
        "all": [{ "$count": "n" }],
        "first": [{ "$limit": 1 }, { "$count": "n" }],
        "joined": [
            { "$match": { "timestamp": { "$lt": minute(2) } } },
            { "$lookup": join },
            { "$unwind": "$p" },
            { "$match": { "$expr": { "$eq": ["$deviceId", "$p.of"] } } },
            { "$count": "n" },
        ],
    } }]);
    let expected =
        doc! { "all": [{ "n": 1_200 }], "first": [{ "n": 1 }], "joined": [{ "n": 200 }] };
    assert_eq!(store.run(&pipeline).await.unwrap(), [expected]);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_longest_pipelines_end_in_an_answer_or_an_error() {
    let store = Store::open(1, None).await;
    load(&store, "readings", vec![doc! { "_id": 1, "a": 1, "text": "x".repeat(1 << 16) }]).await;
    let lookup = bson!({ "from": "none", "localField": "a", "foreignField": "a", "as": "b" });
    for (stage, expected) in [
        (bson!({ "$set": { "a": { "$add": ["$a", "$a"] } } }), Ok(1)),
        (bson!({ "$unwind": "$a" }), Ok(1)),
        (bson!({ "$lookup": lookup }), Ok(1)),
        (bson!({ "$unionWith": "none" }), Ok(1)),
        (bson!({ "$replaceWith": { "a": "$$ROOT" } }), Err(15)),
        (bson!({ "$group": { "_id": 1, "a": { "$first": "$$ROOT" } } }), Err(15)),
        (bson!({ "$set": { "text": ["$text", "$text"] } }), Err(10334)),
        (bson!({ "$facet": { "a": [] } }), Err(7749501)),
    ] {
        let mut stages = vec![stage.clone(); 999];
        stages.push(bson!({ "$group": { "_id": "$a", "text": { "$first": "$text" } } }));
        let rows = store.run(&stages.into()).await;
        assert_eq!(rows.map(|rows| rows.len()).map_err(|e| e.code()), expected, "{stage}");
    }
    store.close().await;
}

#[test]
fn an_update_sees_the_stored_document_and_the_new_one() {
    let update = |stage: Bson, definitions: Option<Document>| -> Result<Document> {
        let update = Update::parse(&[stage], definitions.as_ref(), &Variables::default())?;
        update.apply(doc! { "n": 1 }, &doc! { "n": 2 }, &|| Ok(()))
    };
    let add = |other: &str| bson!({ "$set": { "n": { "$add": ["$n", other] } } });
    assert_eq!(update(add("$$new.n"), None).unwrap(), doc! { "n": 3 });
    assert_eq!(update(add("$$m"), Some(doc! { "m": "$n" })).unwrap(), doc! { "n": 3 });
    assert_eq!(update(add("$$m"), None).unwrap_err().code(), 17276);
    assert_eq!(update(bson!({ "$limit": 1 }), None).unwrap_err().code(), 72);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookup_draws_listed_random_numbers_anew_for_each_row() {
    let store = Store::open(1, None).await;
    load(&store, "readings", vec![doc! { "_id": 1 }, doc! { "_id": 2 }]).await;
    let drawn = bson!([{ "$documents": [{ "r": { "$rand": {} } }] }]);
    let rows = store.run(&bson!([{ "$lookup": { "pipeline": drawn, "as": "drawn" } }])).await;
    let rows = rows.unwrap();
    assert_ne!(rows[0].get_array("drawn").unwrap(), rows[1].get_array("drawn").unwrap());
    store.close().await;
}
