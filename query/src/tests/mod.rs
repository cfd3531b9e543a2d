//! `language` holds the row-wise evaluator to MongoDB, and `equivalence` holds every plan to the
//! row-wise evaluator. `golden` records which plans are chosen, and what they read and send.

mod alerts;
mod as_of;
mod bounds;
mod buckets;
mod bulk;
mod chunks;
mod equivalence;
mod expressions;
mod fleet;
mod golden;
mod history;
mod jobs;
mod language;
mod resample;
mod stages;
mod vectors;
mod windows;

use bson::{Bson, DateTime, Document, doc};
use rand::Rng;
use rand::rngs::StdRng;
use sonde_cluster::Change;
use sonde_cluster::{Node, NodeOptions};
use sonde_cluster::{admin, data};
use sonde_model::{BatchBuilder, Hour, MILLI_NANOS, Namespace, ReadingsSpec, ShardId};

use crate::error::Result;
use crate::expression::Variables;
use crate::memory::Budget;
use crate::plan::{CollectionInfo, Plan, Query, Routing};
use crate::stage::{Documents, Row, StageContext, Task, apply_all, parse_pipeline};
use crate::{Cursor, Queries, Request};

/// 2024-06-15T12:00:00Z.
const NOON_MILLIS: i64 = 1_718_452_800_000;

/// A host with no other collections.
struct Alone(Budget);

impl StageContext for Alone {
    fn budget(&self) -> &Budget {
        &self.0
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn fork_join(&self, others: Vec<Task<'_>>, own: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        crate::run::fork_join(others, own)
    }

    fn subquery(&self, _: &str, _: &[Bson], _: &Variables) -> Result<Documents> {
        Ok(Box::new(std::iter::empty()))
    }
}

/// Runs the stages as written on documents in the given order, with no planner.
fn row_wise(documents: &[Document], pipeline: &[Bson]) -> Result<Vec<Document>> {
    let stages = parse_pipeline(pipeline, &Variables::default())?;
    let host = Alone(Budget::new(usize::MAX));
    let row = |(at, document): (usize, &Document)| {
        Ok(Row { rank: at.to_be_bytes().into(), document: document.clone() })
    };
    let rows = Box::new(documents.iter().enumerate().map(row));
    apply_all(&stages, rows, &host)?.map(|row| Ok(row?.document)).collect()
}

/// Equal in types and field order too, but for rounding in doubles.
fn is_same(a: &Bson, b: &Bson) -> bool {
    match (a, b) {
        (Bson::Double(a), Bson::Double(b)) => {
            a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-9 * a.abs().min(b.abs())
        }
        (Bson::Document(a), Bson::Document(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_same(a, b))
        }
        (Bson::Array(a), Bson::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        _ => a == b,
    }
}

#[track_caller]
fn assert_same(actual: impl Into<Bson>, expected: impl Into<Bson>) {
    let (actual, expected) = (actual.into(), expected.into());
    assert!(is_same(&actual, &expected), "gave {actual}\nnot  {expected}");
}

fn minute(minute: i64) -> DateTime {
    DateTime::from_millis(NOON_MILLIS + minute * 60_000)
}

fn reading(device: impl Into<Bson>, at: i64, fields: Document) -> (i64, Document) {
    let mut document = doc! { "deviceId": device.into(), "timestamp": minute(at) };
    document.extend(fields);
    (minute(at).timestamp_millis() * MILLI_NANOS, document)
}

/// Devices `0..devices`, each with a reading a minute. Device 3 has one spike.
async fn fleet(shards: u32, devices: i32, minutes: i64) -> Store {
    let store = Store::open(shards, Some(ReadingsSpec::default())).await;
    let one = |device: i32, at: i64| {
        let t =
            if (device, at) == (3, 30) { 9_000.0 } else { f64::from(device) + at as f64 / 64.0 };
        reading(device, at, doc! { "t": t, "site": "A" })
    };
    let readings = (0..devices).flat_map(|device| (0..minutes).map(move |at| one(device, at)));
    store.write(&readings.collect::<Vec<_>>()).await;
    store
}

fn counts<const N: usize>(plan: &Document, keys: [&str; N]) -> [i64; N] {
    keys.map(|key| {
        plan.get_array(key).map_or_else(|_| plan.get_i64(key).unwrap(), |a| a.len() as i64)
    })
}

async fn all(mut cursor: Cursor) -> Result<Vec<Document>> {
    let mut documents = Vec::new();
    while let Some(batch) = cursor.next_batch().await? {
        documents.extend(batch);
    }
    Ok(documents)
}

/// A node in this process, with one collection.
struct Store {
    node: Node,
    queries: Queries,
    name: Namespace,
    _folder: tempfile::TempDir,
}

impl Store {
    async fn open(shards: u32, spec: Option<ReadingsSpec>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let options = NodeOptions::alone(folder.path().into(), shards, 256 << 20);
        let node = Node::open(options).await.unwrap();
        let name: Namespace = "plant.readings".parse().unwrap();
        node.router().change(sonde_cluster::Change::SetBalancer { is_on: false }).await.unwrap();
        admin::create_collection(&node.router(), &name, spec).await.unwrap();
        Self { queries: Queries::new(node.router()), node, name, _folder: folder }
    }

    /// Writes documents, each at a time in nanoseconds.
    async fn write(&self, readings: &[(i64, Document)]) {
        let router = self.node.router();
        let collection = router.catalog().collection(&self.name).unwrap().clone();
        let (spec, mut builder) = (collection.spec.as_ref().unwrap(), BatchBuilder::default());
        for (time, document) in readings {
            builder.push_document(document, *time, spec).unwrap();
        }
        data::write_readings(&router, &collection, builder.finish(spec.shard_key)).await.unwrap();
    }

    /// Makes a chunk begin at a reading's device and hour, and moves it so many shards on.
    async fn cut_at(&self, (time, document): &(i64, Document), shards_on: u32) {
        let (router, mut builder) = (self.node.router(), BatchBuilder::default());
        let catalog = router.catalog();
        let collection = catalog.collection(&self.name).unwrap();
        let spec = collection.spec.as_ref().unwrap();
        builder.push_document(document, *time, spec).unwrap();
        let batch = builder.finish(spec.shard_key);
        let point = spec.shard_key.point(batch.identity(0).0, Hour::of(*time));
        let from = collection.chunks.as_ref().unwrap().containing(&point).shard;
        router
            .change(Change::Split { collection: collection.id, points: vec![point.clone()] })
            .await
            .unwrap();
        let to = ShardId((from.0 + shards_on) % catalog.shards.len() as u32);
        admin::move_chunk(&router, &self.name, &point, to).await.unwrap();
    }

    /// Cuts at some of the readings, and moves each new chunk to another shard if there is one.
    async fn scatter(&self, rng: &mut StdRng, readings: &[(i64, Document)], cuts: usize) {
        let shards = self.node.router().catalog().shards.len() as u32;
        for _ in 0..cuts {
            let reading = &readings[rng.random_range(0..readings.len())];
            self.cut_at(reading, rng.random_range(1..shards.max(2))).await;
        }
    }

    /// Updates the readings that match, or deletes them.
    async fn edit(&self, filter: Document, update: Option<Bson>) {
        let edit = crate::Edit { filter, update, multi: true, ..Default::default() };
        self.queries.edit(&self.node.router(), &self.name, edit).await.unwrap();
    }

    /// Expires the raw readings before the hour of a time, and rewrites them.
    async fn expire_before(&self, millis: i64) {
        let router = self.node.router();
        let raw = Some((sonde_cluster::clock::now().timestamp_millis() - millis) as u64);
        let id = router.catalog().collection(&self.name).unwrap().id;
        admin::retain(&router, id, sonde_model::RetentionChange { raw, summaries: None })
            .await
            .unwrap();
        admin::compact(&router).await.unwrap();
    }

    fn request(&self, pipeline: &Bson) -> Request {
        Request::new(self.name.clone(), pipeline.as_array().unwrap().clone())
    }

    async fn run(&self, pipeline: &Bson) -> Result<Vec<Document>> {
        self.run_on(self.name.as_str(), pipeline).await
    }

    async fn run_on(&self, name: &str, pipeline: &Bson) -> Result<Vec<Document>> {
        let request = Request { collection: name.parse().unwrap(), ..self.request(pipeline) };
        all(self.queries.aggregate(request).await?).await
    }

    fn plan(&self, stages: Vec<Bson>) -> Plan {
        let catalog = self.node.router().catalog();
        let query = Query::new(stages, Variables::default());
        let found = query.find(&self.name, &catalog);
        let collection = CollectionInfo::new(self.name.clone(), found, &catalog);
        Plan::new(query.into(), collection, |input| Routing::new(found, input)).unwrap()
    }

    async fn explain(&self, pipeline: &Bson) -> Document {
        self.queries.explain(self.request(pipeline)).await.unwrap()
    }

    async fn close(self) {
        self.queries.shutdown().await;
        self.node.shutdown().await.unwrap();
    }
}
