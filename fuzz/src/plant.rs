//! The project's test data, and a node in this process that holds a little of it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bson::{Bson, Document, bson, doc};
use sonde_cluster::Change;
use sonde_cluster::{Node, NodeOptions, Router};
use sonde_cluster::{admin, data};
use sonde_ingest::{Decoder, Rows};
use sonde_model::{Batch, Namespace, ReadingsSpec};
use tempfile::TempDir;

const READINGS: &str = include_str!("../../tests/conformance/readings.jsonl");
const SENSORS: &str = include_str!("../../tests/conformance/sensors.jsonl");
const CONFORMANCE: &str = include_str!("../../tests/conformance/cases.jsonl");
const FILTERS: &str = include_str!("../../query/src/tests/recorded.jsonl");
const EXPRESSIONS: &str = include_str!("../../query/src/tests/recorded/expressions.jsonl");
const STAGES: &str = include_str!("../../query/src/tests/recorded/stages.jsonl");
const WINDOWS: &str = include_str!("../../query/src/tests/recorded/windows.jsonl");
const EDITS: &str = include_str!("../../tests/e2e/differential/edits.txt");

/// A query may rightly take any time, so it gets a time limit. One that ignores it hangs.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub fn parse(text: &str) -> Result<Bson> {
    Ok(sonde_ingest::parse_json(text)?)
}

pub fn lines(text: &str) -> impl Iterator<Item = Bson> {
    text.lines().filter_map(|line| parse(line).ok())
}

pub fn documents(array: &Bson) -> Vec<Document> {
    array.as_array().into_iter().flatten().filter_map(Bson::as_document).cloned().collect()
}

/// Readings as JSON, from the hours that most of the conformance cases ask about.
pub fn readings() -> impl Iterator<Item = &'static str> {
    READINGS.lines().filter(|line| line.contains("10-28T08") || line.contains("10-28T09"))
}

pub fn batch(json: &str, spec: &ReadingsSpec) -> Result<Batch> {
    let mut decoder = Decoder::new(Some(spec));
    decoder.json(json.as_bytes(), 0);
    match decoder.finish().rows {
        Rows::Readings(batch) if !batch.is_empty() => Ok(batch),
        _ => bail!("there are no readings in {json}"),
    }
}

/// What the edits are meant for.
pub fn edited() -> Vec<Document> {
    documents(&lines(EDITS).next().unwrap_or_default())
}

/// Write commands without their names.
pub fn edits() -> impl Iterator<Item = Document> {
    lines(EDITS).filter_map(|case| case.as_document().cloned())
}

/// The tests' pipelines, as `{aggregate, pipeline}`.
pub fn aggregations() -> Vec<Document> {
    let mut all = Vec::new();
    let sources = [("readings", CONFORMANCE), ("mixed", FILTERS), ("c", STAGES), ("w", WINDOWS)];
    for (from, text) in sources {
        let pipelines = lines(text).filter_map(|case| case.as_document()?.get("pipeline").cloned());
        all.extend(pipelines.map(|pipeline| doc! { "aggregate": from, "pipeline": pipeline }));
    }
    for case in lines(EXPRESSIONS) {
        let Some([expression, input, ..]) = case.as_array().map(Vec::as_slice) else { continue };
        let pipeline = bson!([{ "$set": input }, { "$project": { "result": expression } }]);
        all.push(doc! { "aggregate": "one", "pipeline": pipeline });
    }
    all.push(doc! { "aggregate": "readings.buckets", "pipeline": [{ "$match": { "count": 1 } }] });
    all
}

pub struct Plant {
    node: Node,
    _folder: TempDir,
}

impl Plant {
    /// It listens nowhere. Half of its readings are in segments, and half in the head.
    pub async fn open() -> Result<Self> {
        let folder = TempDir::new()?;
        let node = Node::open(NodeOptions::alone(folder.path().into(), 2, 256 << 20)).await?;
        let (router, spec) = (node.router(), ReadingsSpec::default());
        router.change(Change::SetBalancer { is_on: false }).await?;
        let name: Namespace = "plant.readings".parse()?;
        admin::create_collection(&router, &name, Some(spec.clone())).await?;
        for half in [0, 1] {
            admin::compact(&router).await?;
            let json = String::from_iter(readings().skip(half).step_by(2).take(30));
            let collection = router.find(&name).await?.context("the collection is gone")?;
            data::write_readings(&router, &collection, batch(&json, &spec)?).await?;
        }

        let first = |text| lines(text).next().unwrap_or_default();
        let mut plain = first(STAGES).as_document().cloned().unwrap_or_default();
        plain.extend(doc! {
            "mixed": first(FILTERS),
            "w": first(WINDOWS),
            "one": [{ "_id": 1 }],
            "edited": edited(),
            "sensors": Bson::from_iter(lines(SENSORS)),
        });
        for (name, all) in plain {
            let name: Namespace = format!("plant.{name}").parse()?;
            let collection = admin::ensure_collection(&router, &name, None).await?;
            data::write_documents(&router, &collection, documents(&all)).await?;
        }
        Ok(Self { node, _folder: folder })
    }

    pub fn router(&self) -> Router {
        self.node.router()
    }

    pub async fn close(self) -> Result<()> {
        Ok(self.node.shutdown().await?)
    }
}
