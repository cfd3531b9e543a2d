//! The load. Every node runs each kind of client, which calls it as its protocol adapters would.
//! A client dies with its node, and the outcome of its last operation is then unknown.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Bson, DateTime, Document, bson, doc};
use rand::{random_bool, random_range};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Catalog, Change, Collection, Error, ReadFrom, Router, admin, data};
use sonde_model::{Batch, BatchBuilder, Hour, KeyRange, Namespace, Point, RetentionChange};
use sonde_query::{Alerts, Edit, Jobs, Queries, Request};

use crate::checker::{HISTORY, Promise, ReadingId, Use, WriteOutcome};
use crate::threads::START_MILLIS;
use crate::world::{pick, trace};

const DEVICES: i32 = 8;
/// How many hours before the run the readings lie: in the first two, or with a history in any.
const HOURS_AGO: [i64; 8] = [1, 2, 3, 4, 30, 75, 130, 170];
/// What a history's retention is cut to. It falls inside a span.
const KEPT_HOURS: i64 = 100;
pub const HOUR_MILLIS: i64 = 3_600_000;

/// The clients rest while this is false.
pub static IS_LOADED: AtomicBool = AtomicBool::new(false);

/// Whether the readings cover days, so that segments are wide, and the oldest may expire.
pub static HAS_HISTORY: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
pub struct Server {
    pub router: Router,
    pub queries: Queries,
    pub jobs: Jobs,
    pub alerts: Alerts,
}

pub fn readings() -> Namespace {
    "plant.readings".parse().unwrap()
}

pub fn job_output() -> Namespace {
    "plant.hourly".parse().unwrap()
}

pub fn spawn(server: &Server) {
    repeat(server, "write", 700, write);
    repeat(server, "correction", 900, correct);
    repeat(server, "read", 900, read_some);
    repeat(server, "operation", 5000, operate);
    repeat(server, "new message", 4000, crate::upgrades::send_new_message);
    repeat(server, "ownership check", 2000, |server| check_owners(server, 0.3));
}

/// Runs one operation after another, each after a random pause and with a random deadline.
fn repeat<F>(server: &Server, name: &'static str, max_pause_millis: u64, operation: fn(Server) -> F)
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let server = server.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(random_range(1..max_pause_millis))).await;
            let deadline = Instant::now() + Duration::from_millis(pick(&[100, 1000, 4000, 8000]));
            let server = Server { router: server.router.until(Some(deadline)), ..server.clone() };
            if IS_LOADED.load(Relaxed)
                && let Err(why) = operation(server).await
            {
                trace!("{name} failed: {why}");
            }
        }
    });
}

async fn collection(router: &Router) -> Result<Arc<Collection>> {
    router.find(&readings()).await?.context("the collection is missing")
}

/// One of the last few readings that are used in this way, so that operations on one often meet.
fn pick_reading(used_for: Use) -> Option<ReadingId> {
    let history = HISTORY.lock();
    let all = history.readings.iter().enumerate().rev();
    let suitable = all.filter(|(_, reading)| reading.used_for == used_for).map(|(id, _)| id);
    let ids = Vec::from_iter(suitable.take(pick(&[3, 30, usize::MAX])));
    (!ids.is_empty()).then(|| pick(&ids))
}

fn new_reading() -> ReadingId {
    let mut history = HISTORY.lock();
    let hours = if HAS_HISTORY.load(Relaxed) { &HOURS_AGO[..] } else { &HOURS_AGO[..2] };
    let hour = START_MILLIS - pick(hours) * HOUR_MILLIS;
    let millis = hour + history.readings.len() as i64 * 1000;
    history.add(random_range(0..DEVICES), millis)
}

/// The reading's device and time.
fn identity(id: ReadingId) -> Document {
    let reading = &HISTORY.lock().readings[id];
    doc! { "deviceId": reading.device, "timestamp": DateTime::from_millis(reading.millis) }
}

fn batch(collection: &Collection, ids: &[ReadingId]) -> Batch {
    let spec = collection.spec.as_ref().unwrap();
    let mut builder = BatchBuilder::default();
    for &id in ids {
        let mut reading = identity(id);
        reading.extend(doc! { "id": id as i64, "value": 0_i64 });
        let nanos = HISTORY.lock().readings[id].millis * 1_000_000;
        builder.push_document(&reading, nanos, spec).unwrap();
    }
    builder.finish(spec.shard_key)
}

/// Writes some new readings, and perhaps one that was sent before.
async fn write(Server { router, .. }: Server) -> Result<()> {
    let collection = collection(&router).await?;
    let mut ids = Vec::from_iter((0..random_range(1..5)).map(|_| new_reading()));
    ids.extend(pick_reading(Use::Resent).filter(|_| random_bool(0.5)));
    trace!("write {ids:?}");
    ids.iter().for_each(|&id| HISTORY.lock().begin_write(id));
    let written = data::write_readings(&router, &collection, batch(&collection, &ids)).await;
    let outcome = match written {
        Ok(()) => WriteOutcome::Acknowledged,
        Err(Error::Unavailable(_)) => WriteOutcome::Refused,
        Err(_) => WriteOutcome::Unknown,
    };
    ids.iter().for_each(|&id| HISTORY.lock().end_write(id, &outcome));
    written.map_err(|why| anyhow::anyhow!("{ids:?}: {why}"))?;
    trace!("write acknowledged {ids:?}");
    Ok(())
}

/// Increments a reading's value, or deletes the reading.
async fn correct(Server { router, queries, .. }: Server) -> Result<()> {
    let Some(id) = pick_reading(Use::Corrected) else { return Ok(()) };
    let is_delete = random_bool(0.1);
    let name = if is_delete { "delete" } else { "increment" };
    let update = (!is_delete).then(|| bson!({ "$inc": { "value": 1_i64 } }));
    let edit = Edit { filter: identity(id), update, multi: random_bool(0.5), ..Edit::default() };
    trace!("{name} {id}");
    let floor = HISTORY.lock().begin_correction(id, is_delete);
    let modified = queries.edit(&router, &readings(), edit).await?.modified;
    trace!("{name} acknowledged {id}, with {modified} modified");
    if modified > 1 {
        Promise::CountsOnce.fail(format!("a correction found {id} {modified} times"));
    }
    HISTORY.lock().acknowledge_correction(id, is_delete, floor, modified == 1);
    Ok(())
}

pub async fn aggregate(server: &Server, mut request: Request) -> Result<Vec<Document>> {
    request.deadline = server.router.deadline();
    let mut cursor = server.queries.aggregate(request).await?;
    let mut rows = Vec::new();
    while let Some(batch) = cursor.next_batch().await? {
        rows.extend(batch);
    }
    Ok(rows)
}

/// Reads one device or all, and checks the answer. Returns each reading's value.
pub async fn read(
    server: &Server,
    device: Option<i32>,
    from: ReadFrom,
) -> Result<Vec<(ReadingId, i64)>> {
    let filter = device.map(|device| bson!({ "$match": { "deviceId": device } }));
    let mut request = Request::new(readings(), Vec::<Bson>::from_iter(filter));
    request.read_from = from;
    trace!("read device {device:?} from {from:?}");
    let floors = if from == ReadFrom::Primary { HISTORY.lock().floors() } else { Vec::new() };
    let parse =
        |row: Document| (row.get_i64("id").unwrap() as ReadingId, row.get_i64("value").unwrap());
    let mut rows = Vec::from_iter(aggregate(server, request).await?.into_iter().map(parse));
    rows.sort_unstable();
    let total: i64 = rows.iter().map(|(_, value)| value).sum();
    trace!("read returned {} of device {device:?}, which add up to {total}", rows.len());
    let mut history = HISTORY.lock();
    history.check_read(device, &floors, &rows);
    rows.retain(|&(id, _)| !history.may_have_expired(id));
    Ok(rows)
}

async fn read_some(server: Server) -> Result<()> {
    let device = random_bool(0.8).then(|| random_range(0..DEVICES));
    let from = if random_bool(0.85) { ReadFrom::Primary } else { ReadFrom::Secondary };
    read(&server, device, from).await.map(drop)
}

/// Where some reading lies in the shard key's order.
fn pick_point(collection: &Collection) -> Result<Point> {
    let batch = batch(collection, &[pick_reading(Use::Resent).context("nothing is written yet")?]);
    let (device, nanos) = batch.identity(0);
    Ok(collection.spec.as_ref().unwrap().shard_key.point(device, Hour::of(nanos)))
}

/// Does one of the things that an operator may do.
async fn operate(Server { router, .. }: Server) -> Result<()> {
    let collection = collection(&router).await?;
    let point = pick_point(&collection)?;
    let shards = router.catalog().shards.len();
    let shard = router.catalog().shards[random_range(0..shards)].id;
    let name = match random_range(0..if HAS_HISTORY.load(Relaxed) { 52 } else { 40 }) {
        0..8 => {
            router.change(Change::Split { collection: collection.id, points: vec![point] }).await?;
            "split"
        }
        8..26 => {
            admin::move_chunk(&router, &readings(), &point, shard).await?;
            "move"
        }
        26..30 => {
            let output = pick(&[job_output(), format!("{}.alerts", readings()).parse()?]);
            admin::move_chunk(&router, &output, &Point::min(), shard).await?;
            "move of an output"
        }
        30 if shards < 4 => {
            admin::add_shard(&router, None).await?;
            "new shard"
        }
        31 if shards > 2 => {
            admin::drain_shard(&router, shard).await?;
            "drain"
        }
        40..44 => {
            HISTORY.lock().expires_before = START_MILLIS - KEPT_HOURS * HOUR_MILLIS;
            let keep = Some((KEPT_HOURS * HOUR_MILLIS) as u64);
            admin::retain(&router, collection.id, RetentionChange { raw: keep, summaries: keep })
                .await?;
            "expiry"
        }
        // It flushes and trims the logs, so a node that is away will need a snapshot.
        _ => {
            admin::compact(&router).await?;
            "compaction"
        }
    };
    trace!("{name} done");
    Ok(())
}

/// Asks each shard that this node leads for a `share` of the chunks, and compares its answers with
/// the catalog.
pub async fn check_owners(Server { router, .. }: Server, share: f64) -> Result<()> {
    let catalog = router.latest_catalog().await?;
    let collection = catalog.existing(&readings())?;
    let balancing = &catalog.balancing;
    let mut wrong = Vec::new();
    for shard in catalog.shards.iter().map(|shard| shard.id) {
        let route = sonde_cluster::route(&router, shard, ReadFrom::Primary, 0)?;
        if Some(route.node) != router.node_id() {
            continue;
        }
        let serves = async |range: &KeyRange| -> Result<bool> {
            let reader = sonde_cluster::read(&router, route, collection.id, vec![range.clone()]);
            match reader.await?.snapshot() {
                Err(Error::Stale(_)) => Ok(false),
                other => Ok(other.map(|_| true)?),
            }
        };
        // A shard that has never had a write or a chunk of the collection answers all with nothing.
        let has_given = balancing.history.iter().any(|ended| {
            let moved = &ended.migration;
            ended.failure.is_none() && moved.collection == collection.id && moved.from == shard
        });
        if !has_given && serves(&KeyRange::all()).await? {
            continue;
        }
        for chunk in collection.map()?.chunks().iter().filter(|_| random_bool(share)) {
            let is_moving = balancing
                .migrations
                .iter()
                .any(|it| it.collection == collection.id && it.range.overlaps(&chunk.range));
            if !is_moving && serves(&chunk.range).await? != (chunk.shard == shard) {
                wrong.push((shard, &chunk.range, chunk.shard));
            }
        }
    }
    // A move may have begun meanwhile, and then the shards were right.
    if let Some((shard, chunk, owner)) = wrong.first()
        && moves(&*router.latest_catalog().await?) == moves(&catalog)
    {
        Promise::OneOwner.fail(format!("shard {shard} disagrees that {owner} owns {chunk:?}"));
    }
    Ok(())
}

/// The ids of the moves that are running, and of the last that ended.
fn moves(catalog: &Catalog) -> (Vec<u32>, Option<u32>) {
    let running = catalog.balancing.migrations.iter().map(|migration| migration.id).collect();
    (running, catalog.balancing.history.last().map(|ended| ended.migration.id))
}
