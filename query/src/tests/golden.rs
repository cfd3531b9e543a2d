//! Runs the scripts in `query/tests/plans/`, whose README has their commands, and compares what
//! they give with what they record. `SONDE_REWRITE_GOLDEN=1` records it instead.

use bson::{Bson, Document, bson, doc};
use itertools::Itertools;
use sonde_cluster::{Staging, admin, data};
use sonde_model::{KeyRange, MILLI_NANOS, ReadingsSpec};

use super::chunks::three_hours;
use super::language::to_bson;
use super::{Store, assert_same, fleet, row_wise};
use crate::{Job, Request};

const COUNTS: [&str; 6] = [
    "hoursVisited",
    "summariesRead",
    "readingsRead",
    "documentsRead",
    "rowsToMerger",
    "rowsReturned",
];

#[tokio::test(flavor = "multi_thread")]
async fn plans_are_as_recorded() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plans")).unwrap();
    for path in folder.map(|it| it.unwrap().path()).filter(|it| !it.ends_with("README.md")) {
        let recorded = std::fs::read_to_string(&path).unwrap();
        let actual = run_script(&recorded).await;
        if std::env::var_os("SONDE_REWRITE_GOLDEN").is_some() {
            std::fs::write(path, actual).unwrap();
        } else {
            assert!(actual == recorded, "{} now gives:\n{actual}", path.display());
        }
    }
}

/// Returns the script with each command's output.
async fn run_script(script: &str) -> String {
    let lines = Vec::from_iter(script.lines().filter(|line| !line.starts_with("=>")));
    let mut store: Option<Store> = None;
    let mut written = String::new();
    for text in lines.chunk_by(|_, next| next.starts_with(' ')).map(|lines| lines.join("\n")) {
        written += &format!("{text}\n");
        let Some((command, json)) = text.split_once(' ').filter(|it| it.0 != "#") else { continue };
        let argument = parse(json);
        if command != "open" {
            written += &run_command(store.as_ref().unwrap(), command, argument).await;
        } else if let Some(old) = store.replace(open(argument.as_document().unwrap()).await) {
            old.close().await;
        }
    }
    store.unwrap().close().await;
    written
}

/// Extended JSON, in which `@12:30` is that time of the tests' day.
fn parse(json: &str) -> Bson {
    let time = regex::Regex::new(r"@(\d\d:\d\d)").unwrap();
    let json = time.replace_all(json, r#"{"$$date": "2024-06-15T$1:00Z"}"#);
    to_bson(serde_json::from_str(&json).unwrap())
}

async fn open(options: &Document) -> Store {
    let number = |name| options.get_i32(name).unwrap();
    match (options.get("key"), options.contains_key("devices")) {
        (Some(key), _) => three_hours(bson::deserialize_from_bson(key.clone()).unwrap()).await.0,
        (None, true) => {
            fleet(number("shards") as u32, number("devices"), number("minutes").into()).await
        }
        (None, false) => Store::open(number("shards") as u32, None).await,
    }
}

async fn run_command(store: &Store, command: &str, argument: Bson) -> String {
    let router = store.node.router();
    let collection = router.catalog().collection(&store.name).unwrap().clone();
    let documents = || row_wise(&[doc! {}], argument.as_array().unwrap()).unwrap();
    let timed =
        |it: Document| (it.get_datetime("timestamp").unwrap().timestamp_millis() * MILLI_NANOS, it);
    match command {
        "explain" => return explain(store, &argument).await,
        "check" => {
            let sorted = bson!([{ "$skip": 0 }, { "$sort": { "timestamp": 1, "deviceId": 1 } }]);
            let all = store.run(&sorted).await.unwrap();
            let expected = row_wise(&all, argument.as_array().unwrap()).unwrap();
            assert_same(store.run(&argument).await.unwrap(), expected);
            return explain(store, &argument).await;
        }
        "cut" => store.cut_at(&timed(argument.as_document().unwrap().clone()), 1).await,
        "write" => store.write(&documents().into_iter().map(timed).collect_vec()).await,
        "insert" => data::write_documents(&router, &collection, documents()).await.unwrap(),
        "job" => {
            let from = "plant.raw".parse().unwrap();
            admin::create_collection(&router, &from, Some(ReadingsSpec::default())).await.unwrap();
            Job::create(&router, "hourly", &from, &store.name, Default::default()).await.unwrap();
            let mut staging = Staging::new(&router, &collection).unwrap();
            staging.extend(documents()).await.unwrap();
            staging.publish(KeyRange::all(), None).await.unwrap();
        }
        _ => panic!("{command} is no command"),
    }
    String::new()
}

/// `argument` is a pipeline, or `{pipeline, from, let}`.
async fn explain(store: &Store, argument: &Bson) -> String {
    let options = argument.as_document().cloned().unwrap_or_default();
    let request = Request {
        collection: options.get_str("from").unwrap_or(store.name.as_str()).parse().unwrap(),
        variables: options.get_document("let").cloned().unwrap_or_default(),
        ..store.request(options.get("pipeline").unwrap_or(argument))
    };
    let plan = store.queries.explain(request).await.unwrap();
    let list = |key| plan.get_array(key).into_iter().flatten();
    let stages = |key| list(key).flat_map(|stage| stage.as_document().unwrap().keys()).join(" ");
    let text = |key| plan.get_str(key).unwrap();
    let shards = list("shards").count();
    let targeted = if plan.get_bool("targeted").unwrap() { "targeted" } else { "not targeted" };
    let counts = COUNTS.iter().map(|key| format!("{key}={}", plan.get_i64(key).unwrap())).join(" ");
    let lines = [
        format!("shards={shards}, {targeted}: {}", text("reads")),
        format!("[{}] {} [{}]", stages("shardsPart"), text("mergeType"), stages("mergerPart")),
        counts,
    ];
    let reasons = list("whyNotSummaries").map(|why| format!("raw: {}", why.as_str().unwrap()));
    lines.into_iter().chain(reasons).map(|line| format!("=> {line}\n")).collect()
}
