//! MongoDB's own drivers and tools, on `--mongo`.

use std::path::{Path, PathBuf};
use std::process::Command;

use bson::{DateTime, Document, doc};
use futures::TryStreamExt;
use mongodb::options::TimeseriesOptions;
use serde_json::json;

use crate::cluster::Cluster;
use crate::kafka::tools;
use crate::process::{Sonde, json_lines, success};

fn start(flags: &[&str]) -> Sonde {
    Sonde::start(&[&["--mongo", "127.0.0.1:0"], flags].concat())
}

fn uri(sonde: &Sonde) -> String {
    format!("mongodb://{}", sonde.mongo_address())
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

fn pymongo(sonde: &Sonde, cases: &[&str]) {
    let mut python = Command::new(tools().join("pymongo/bin/python"));
    python.arg(source("drivers/with_pymongo.py")).args(cases).env("MONGO_URI", uri(sonde));
    success(python.output().unwrap());
}

#[test]
fn pymongo_reads() {
    pymongo(&start(&["--shards", "2"]), &["Reads", "SondeReads"]);
}

#[test]
fn pymongo_writes_and_keeps_collections() {
    pymongo(&start(&["--shards", "2"]), &["Writes", "Collections"]);
}

#[test]
fn pymongo_shards_collections() {
    pymongo(&start(&["--shards", "2"]), &["Sharding"]);
    let zoned = start(&["--zone", "eu"]);
    zoned.ok(&["shard", "add", "--zone", "eu"]);
    pymongo(&zoned, &["Zones"]);
}

#[test]
fn the_java_driver_writes_and_reads() {
    let sonde = start(&[]);
    let mut java = Command::new(tools().join("bin/java"));
    java.args(["-XX:TieredStopAtLevel=1", "--class-path"]).arg(tools().join("java-driver/*"));
    success(java.arg(source("drivers/WithJava.java")).arg(uri(&sonde)).output().unwrap());
    assert_eq!(sonde.count("java.readings"), 200);
}

#[test]
fn the_rust_driver_goes_on_through_the_loss_of_a_node() {
    let mut cluster = Cluster::start(3, &["--shards", "3", "--mongo", "127.0.0.1:0"]);
    let hosts = [0, 1, 2].map(|node| cluster[node].mongo_address()).join(",");
    let reading = |n: i32| {
        doc! { "sensor": n % 30, "ts": DateTime::from_millis(i64::from(n) * 1000), "n": n }
    };
    let work = async {
        let database =
            mongodb::Client::with_uri_str(format!("mongodb://{hosts}")).await?.database("rust");
        let series =
            TimeseriesOptions::builder().time_field("ts").meta_field(Some("sensor".into()));
        database.create_collection("readings").timeseries(series.build()).await?;
        let readings = database.collection::<Document>("readings");
        readings.insert_many((0..300).map(reading)).await?;

        let lost = cluster.primary(0);
        cluster.kill(lost);
        // The driver learns of the loss from a failure, and sending readings again is safe.
        for _ in 0..5 {
            if readings.insert_many((200..600).map(reading)).await.is_ok() {
                break;
            }
        }
        assert_eq!(readings.count_documents(doc! {}).await?, 600);
        let found = readings.find(doc! {}).sort(doc! { "n": 1 }).projection(doc! { "_id": 0 });
        let found: Vec<_> = found.batch_size(50).await?.try_collect().await?;
        assert_eq!(found, (0..600).map(reading).collect::<Vec<_>>());
        let total = [doc! { "$group": { "_id": null, "sum": { "$sum": "$n" } } }];
        let total: Vec<_> = readings.aggregate(total).await?.try_collect().await?;
        assert_eq!(total, [doc! { "_id": null, "sum": 179_700 }]);
        mongodb::error::Result::Ok(())
    };
    tokio::runtime::Runtime::new().unwrap().block_on(work).unwrap();
}

#[test]
fn the_tools_round_trip_collections_of_each_kind() {
    let sonde = start(&["--shards", "2"]);
    let tool = |name: &str, words: &[&str]| {
        let mut tool = Command::new(tools().join("bin").join(name));
        success(tool.arg(uri(&sonde)).args(words).current_dir(sonde.path("")).output().unwrap())
    };
    let export = |database, collection| {
        let words = ["--db", database, "--collection", collection, "--jsonFormat", "canonical"];
        // Without a sort, the order depends on where the chunks were cut.
        let mut lines: Vec<_> = tool("mongoexport", &words).lines().map(String::from).collect();
        lines.sort();
        lines.join("\n")
    };
    sonde.ok(&["collection", "create", "a.usual"]);
    sonde.ok(&["collection", "create", "a.hashed", "--shard-key", r#"{"deviceId": "hashed"}"#]);
    let loads =
        [("usual", "readings", 2973), ("hashed", "readings", 2973), ("plain", "sensors", 16)];
    for (collection, file, _) in loads {
        let file = source(&format!("conformance/{file}.jsonl"));
        tool("mongoimport", &["-d", "a", "-c", collection, "--file", file.to_str().unwrap()]);
    }
    tool("mongodump", &[]);
    tool("mongorestore", &["--nsFrom", "a.*", "--nsTo", "b.*", "--drop", "--stopOnError"]);

    let definition = |name: String| {
        let mut all = sonde.json(&["collection", "list"]).into_iter();
        let it = all.find(|it| it["name"] == name).unwrap();
        json!([it["kind"], it["deviceFields"], it["timeField"], it["shardKey"]])
    };
    for (collection, _, count) in loads {
        let exported = export("a", collection);
        let stored = sonde.json(&["query", &format!("a.{collection}"), "[]"]);
        assert_eq!((json_lines(&exported).len(), stored.len()), (count, count));
        assert!(export("b", collection) == exported, "{collection} came back changed");
        assert_eq!(definition(format!("b.{collection}")), definition(format!("a.{collection}")));
    }
}
