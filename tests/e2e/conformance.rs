//! The answers recorded from MongoDB in `tests/conformance`, wherever the readings are kept.

use std::collections::HashSet;

use bson::{Bson, Document};
use serde_json::{Value, json};

use crate::answers::{Answer, Refusal, difference, documents, parse};
use crate::cluster::Cluster;
use crate::process::Sonde;
use crate::session::Session;
use crate::workload::{READINGS, shard_readings};

const BUCKET_MILLIS: i64 = 300_000;
const HOUR_MILLIS: i64 = 3_600_000;

#[test]
fn every_case_passes_on_one_shard() {
    passes_on(1);
}

#[test]
fn every_case_passes_on_four_shards() {
    passes_on(4);
}

#[test]
fn every_case_passes_through_a_router_with_one_of_three_nodes_down() {
    let mut cluster = Cluster::start(3, &["--shards", "4"]);
    let router = cluster.add_router();
    let mut trial = Trial::load(&cluster[router], 4);
    cluster.spread();
    let down = cluster.catalog_primary();
    cluster.kill(down);
    trial.check(&cluster[router], "from the head");
    cluster[router].ok(&["compact"]);
    trial.check(&cluster[router], "after a flush");
    trial.assert_passed();
}

#[test]
fn every_case_passes_with_devices_split_across_shards() {
    passes_when_cut(
        &json!({"deviceId": 1, "timestamp": 1}),
        &[("mtr-01", "27T01"), ("th-01", "26T12")],
    );
}

#[test]
fn every_case_passes_under_the_time_key() {
    passes_when_cut(&json!({"timestamp": 1}), &[("mtr-01", "26T12"), ("th-01", "27T01")]);
}

#[test]
fn every_case_passes_under_the_hashed_time_key() {
    passes_when_cut(&json!({"timestamp": "hashed"}), &[("th-01", "26T12")]);
}

/// Each cut is at a device and an hour of October 2024, and what follows it moves to the next shard.
fn passes_when_cut(key: &Value, cuts: &[(&str, &str)]) {
    let sonde = Sonde::start(&["--shards", "1"]);
    sonde.ok(&["balancer", "off"]);
    sonde.ok(&["collection", "create", READINGS, "--shard-key", &key.to_string()]);
    let mut trial = Trial::load(&sonde, 1);
    for (shard, (device, hour)) in (1..).zip(cuts) {
        let time = json!({"$date": format!("2024-10-{hour}:00:00Z")});
        let at = json!({"deviceId": device, "timestamp": time}).to_string();
        sonde.ok(&["shard", "add"]);
        sonde.ok(&["chunk", "split", READINGS, "--at", &at]);
        sonde.ok(&["chunk", "move", READINGS, "--containing", &at, "--to", &format!("{shard}")]);
    }
    assert_eq!(shard_readings(&sonde).iter().filter(|&&held| held > 0).count(), cuts.len() + 1);
    trial.check(&sonde, "after moves");
    trial.assert_passed();
}

fn passes_on(shards: usize) {
    let mut sonde = Sonde::start(&["--shards", &shards.to_string()]);
    let mut trial = Trial::load(&sonde, shards);
    trial.check(&sonde, "from the head");
    sonde.ok(&["compact"]);
    trial.check(&sonde, "after a flush");
    sonde.restart();
    trial.check(&sonde, "after a restart");
    trial.assert_passed();
}

struct Trial {
    cases: Vec<Case>,
    failures: Vec<String>,
}

impl Trial {
    fn load(sonde: &Sonde, shards: usize) -> Self {
        let (readings, cases) = (corpus("readings"), corpus("cases"));
        assert_eq!((readings.len(), cases.len()), (2973, 162));
        let session = Session::open(sonde);
        session.write_readings(READINGS, &readings);
        session.write_plain("plant.sensors", &corpus("sensors"));
        assert_eq!(shard_readings(sonde).iter().filter(|&&held| held > 0).count(), shards);
        let cases = cases.iter().map(|case| Case::new(case, &readings)).collect();
        Self { cases, failures: Vec::new() }
    }

    fn check(&mut self, sonde: &Sonde, state: &str) {
        let session = Session::open(sonde);
        for case in &self.cases {
            let failure = case.failure(&session);
            self.failures.extend(failure.map(|it| format!("{}, {state}:\n{it}", case.name)));
        }
    }

    #[track_caller]
    fn assert_passed(&self) {
        let failures = &self.failures;
        assert!(failures.is_empty(), "{} failures\n\n{}", failures.len(), failures.join("\n\n"));
    }
}

fn corpus(name: &str) -> Vec<Document> {
    let text = std::fs::read_to_string(format!("tests/conformance/{name}.jsonl")).unwrap();
    text.lines().map(|line| parse(line).as_document().unwrap().clone()).collect()
}

struct Case {
    name: String,
    before: Document,
    pipeline: Vec<Document>,
    /// The collection that the pipeline writes.
    output: Option<String>,
    expected: Answer,
    ordered: bool,
    raw_allowance: Option<usize>,
}

impl Case {
    fn new(case: &Document, readings: &[Document]) -> Self {
        let pipeline = documents(case.get("pipeline").unwrap());
        let text = |it: &Document, key: &str| it.get_str(key).unwrap().to_owned();
        let expected = case.get("expected").map(documents).ok_or_else(|| {
            let error = case.get_document("error").unwrap();
            Refusal { code: error.get_i32("code").unwrap(), message: text(error, "codeName") }
        });
        let from_summaries = case.get_bool("summaries").unwrap_or(false);
        Self {
            name: text(case, "name"),
            before: case.get_document("before").cloned().unwrap_or_default(),
            output: case.get_document("then").ok().map(|then| text(then, "collection")),
            ordered: case.get_bool("ordered").unwrap_or(false),
            raw_allowance: from_summaries.then(|| raw_allowance(&pipeline, readings)),
            pipeline,
            expected,
        }
    }

    fn prepare(&self, session: &Session) {
        for name in self.before.keys().chain(&self.output) {
            session.drop_collection(&format!("plant.{name}"));
        }
        for (name, rows) in &self.before {
            session.write_plain(&format!("plant.{name}"), &documents(rows));
        }
    }

    fn failure(&self, session: &Session) -> Option<String> {
        self.prepare(session);
        let mut actual = session.aggregate(READINGS, &self.pipeline);
        if let (Ok(_), Some(name)) = (&actual, &self.output) {
            actual = session.aggregate(&format!("plant.{name}"), &[]);
        }
        difference(&self.expected, &actual, self.ordered).or_else(|| {
            let allowed = self.raw_allowance?;
            self.prepare(session);
            let read = session.readings_read(READINGS, &self.pipeline);
            (read > allowed).then(|| format!("read {read} raw readings, where {allowed} would do"))
        })
    }
}

/// How many readings of the selected devices lie in a 5-minute bucket that a time bound cuts, or
/// in a block where a field that the pipeline names holds NaN or something that is not a number.
fn raw_allowance(pipeline: &[Document], readings: &[Document]) -> usize {
    let filter = pipeline[0].get_document("$match").cloned().unwrap_or_default();
    let text: String = pipeline.iter().map(Document::to_string).collect();
    let millis = |reading: &Document| reading.get_datetime("timestamp").unwrap().timestamp_millis();
    let block = |it: &Document| (it.get("deviceId").unwrap().to_string(), millis(it) / HOUR_MILLIS);
    let is_odd = |(name, value): (&String, &Bson)| {
        !["deviceId", "timestamp"].contains(&name.as_str())
            && number(value).is_none_or(f64::is_nan)
            && text.contains(&format!("\"${name}\""))
    };

    let selected = || readings.iter().filter(|it| may_select(&filter, it.get("deviceId").unwrap()));
    let bounds = time_bounds(&filter);
    let in_range =
        |it: &&Document| bounds.iter().all(|&(is_start, at)| is_start == (millis(it) >= at));
    let blocks_in_range: HashSet<_> = selected().filter(in_range).map(block).collect();
    let odd_blocks: HashSet<_> = selected().filter(|it| it.iter().any(is_odd)).map(block).collect();

    let branches = filter.get("$or").map(documents).unwrap_or_default();
    let edges = branches.iter().chain([&filter]).flat_map(time_bounds).map(|(_, at)| at);
    let cut: Vec<_> =
        edges.filter(|at| at % BUCKET_MILLIS != 0).map(|at| at / BUCKET_MILLIS).collect();
    let is_needed = |it: &&Document| {
        cut.contains(&(millis(it) / BUCKET_MILLIS))
            || (odd_blocks.contains(&block(it)) && blocks_in_range.contains(&block(it)))
    };
    selected().filter(is_needed).count()
}

fn may_select(filter: &Document, device: &Bson) -> bool {
    let equals = |other: &Bson| {
        other == device || number(other).is_some_and(|it| Some(it) == number(device))
    };
    match filter.get("deviceId") {
        None | Some(Bson::RegularExpression(_)) => true,
        Some(Bson::Document(test)) => test.get_array("$in").unwrap().iter().any(equals),
        Some(other) => equals(other),
    }
}

/// For each bound, whether it starts the range, and the first millisecond on its later side.
fn time_bounds(filter: &Document) -> Vec<(bool, i64)> {
    let bound = |(operator, date): (&String, &Bson)| {
        let after = i64::from(operator == "$gt" || operator == "$lte");
        (operator.starts_with("$g"), date.as_datetime().unwrap().timestamp_millis() + after)
    };
    filter.get_document("timestamp").into_iter().flatten().map(bound).collect()
}

fn number(value: &Bson) -> Option<f64> {
    value.as_f64().or(value.as_i32().map(f64::from)).or(value.as_i64().map(|it| it as f64))
}
