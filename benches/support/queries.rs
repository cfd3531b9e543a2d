//! The five queries, which `benches/compare/fleet/queries.py` also puts to the peers.

// Each benchmark uses its own part of this module.
#![allow(dead_code)]

use anyhow::Result;
use serde_json::{Value, json};
use sonde::client::Client;
use sonde::fleet::device_id;

/// Reads every result.
pub async fn run(client: &Client, collection: &str, pipeline: &str) -> Result<()> {
    client.aggregate(collection, pipeline).await?.all().await.map(drop)
}

fn hour() -> Value {
    json!({"$gte": {"$date": "2024-06-15T12:00:00Z"}, "$lt": {"$date": "2024-06-15T13:00:00Z"}})
}

fn top_100(filter: Value) -> Value {
    json!([
        {"$match": filter},
        {"$group": {
            "_id": "$deviceId",
            "avg": {"$avg": "$temperature"},
            "max": {"$max": "$temperature"},
            "n": {"$sum": 1},
        }},
        {"$sort": {"avg": -1, "_id": 1}},
        {"$limit": 100},
    ])
}

pub fn global() -> Value {
    top_100(json!({"timestamp": hour()}))
}

pub fn building() -> Value {
    let sensors: Vec<_> = (400..450).map(device_id).collect();
    top_100(json!({"deviceId": {"$in": sensors}, "timestamp": hour()}))
}

pub fn all() -> [(&'static str, Value); 5] {
    let anomalies = json!([
        {"$match": {"timestamp": hour(), "temperature": {"$gt": 60}}},
        {"$sort": {"temperature": -1}},
        {"$limit": 100},
    ]);
    let last = json!([
        {"$sort": {"deviceId": 1, "timestamp": -1}},
        {"$group": {"_id": "$deviceId", "t": {"$first": "$temperature"}}},
    ]);
    let scan = json!([
        {"$match": {"timestamp": hour(), "humidity": {"$gt": 50}}},
        {"$group": {"_id": "$status", "p": {"$avg": {"$multiply": ["$temperature", "$kwh"]}}}},
    ]);
    [
        ("global", global()),
        ("building", building()),
        ("anomalies", anomalies),
        ("last", last),
        ("scan", scan),
    ]
}
