//! Episodes against a plain reference, which walks each device's readings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bson::{DateTime, Document, bson, doc};
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use sonde_cluster::clock::{self, Instant};
use sonde_model::{MILLI_NANOS, Namespace, OnConflict, ReadingsSpec, ShardKey};

use super::Store;
use crate::value::civil::{HOUR, MINUTE, SECOND};
use crate::{Alerts, Environment, PartitionLag, Rule};

const DEVICES: i32 = 5;
const LASTS: i64 = MINUTE;
const SILENT: i64 = 2 * MINUTE;

/// By device and time.
type Readings = BTreeMap<(i32, i64), Document>;
/// The alert, the device, since and until.
type Episode = (String, i32, i64, Option<i64>);

#[derive(Default)]
struct Surroundings {
    events: Mutex<Vec<Value>>,
    lag: Mutex<u64>,
}

impl Environment for Surroundings {
    fn post(&self, _: &str, body: String) -> BoxFuture<'static, Result<(), String>> {
        self.events.lock().extend(
            serde_json::from_str::<Value>(&body).unwrap()["events"].as_array().unwrap().clone(),
        );
        ready(Ok(())).boxed()
    }

    fn lags(&self, _: &Namespace) -> BoxFuture<'static, Option<Vec<PartitionLag>>> {
        ready(Some(vec![PartitionLag { name: "p".into(), next: 0, messages: *self.lag.lock() }]))
            .boxed()
    }
}

fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis as u64)
}

fn stored(&(device, time): &(i32, i64), fields: &Document) -> (i64, Document) {
    let mut reading = doc! { "deviceId": device, "timestamp": DateTime::from_millis(time) };
    reading.extend(fields.clone());
    (time * MILLI_NANOS, reading)
}

/// Every silence that is open has lasted long enough, since all readings are old enough.
fn reference(readings: &Readings) -> Vec<Episode> {
    let mut episodes = Vec::new();
    for device in 0..DEVICES {
        let own = Vec::from_iter(
            readings
                .range((device, i64::MIN)..(device, i64::MAX))
                .map(|(key, fields)| (key.1, fields)),
        );
        for (at, &(since, _)) in own.iter().enumerate() {
            let until = own.get(at + 1).map(|it| it.0);
            episodes.extend(
                until
                    .is_none_or(|it| it - since > SILENT)
                    .then(|| ("silent".into(), device, since, until)),
            );
        }
        for (name, needs_door) in [("warm", false), ("ajar", true)] {
            let counted = own
                .iter()
                .filter(|it| it.1.contains_key("t") || (needs_door && it.1.contains_key("door")));
            let matches = |it: &Document| {
                it.get_i32("t").is_ok_and(|t| t > 3)
                    && (!needs_door || it.get_bool("door").is_ok_and(|it| it))
            };
            let steps = Vec::from_iter(counted.map(|it| (it.0, matches(it.1))));
            let mut end = 0;
            for run in steps.chunk_by(|a, b| a.1 == b.1) {
                end += run.len();
                let has_fired = run[0].1 && run[run.len() - 1].0 - run[0].0 >= LASTS;
                episodes.extend(
                    has_fired
                        .then(|| (name.into(), device, run[0].0, steps.get(end).map(|it| it.0))),
                );
            }
        }
    }
    episodes.sort();
    episodes
}

async fn recorded(store: &Store) -> Vec<Document> {
    store.run_on("plant.readings.alerts", &bson!([])).await.unwrap()
}

async fn eventually(mut difference: impl AsyncFnMut() -> Option<String>) {
    let began = Instant::now();
    while let Some(why) = difference().await {
        assert!(began.elapsed() < Duration::from_secs(60), "{why}");
        tokio::time::sleep(Duration::from_millis(30)).await;
    }
}

/// Opening a silence takes seconds, so that is waited for only if `waits_for_silences`.
async fn await_episodes(store: &Store, mut expected: Vec<Episode>, waits_for_silences: bool) {
    let counts = |it: &Episode| waits_for_silences || it.0 != "silent" || it.3.is_some();
    expected.retain(counts);
    let parse = |row: &Document| {
        let millis = |name| row.get_datetime(name).ok().map(|it| it.timestamp_millis());
        (
            row.get_str("alert").unwrap().to_owned(),
            row.get_i32("device").unwrap(),
            millis("since").unwrap(),
            millis("until"),
        )
    };
    eventually(async || {
        let rows = recorded(store).await;
        let mut actual = Vec::from_iter(
            rows.iter()
                .filter(|it| it.get_str("state").unwrap() != "retracted")
                .map(parse)
                .filter(counts),
        );
        actual.sort();
        let lacking = |a: &[Episode], b: &[Episode]| {
            Vec::from_iter(a.iter().filter(|it| !b.contains(it)).cloned())
        };
        (actual != expected).then(|| {
            format!(
                "missing {:?}, wrong {:?}",
                lacking(&expected, &actual),
                lacking(&actual, &expected)
            )
        })
    })
    .await;
}

async fn create_all(alerts: &Alerts, store: &Store) {
    let rules = [
        ("warm", Rule::threshold(doc! { "t": { "$gt": 3 } }, duration(LASTS)).unwrap()),
        (
            "ajar",
            Rule::threshold(doc! { "t": { "$gt": 3 }, "door": true }, duration(LASTS)).unwrap(),
        ),
        ("silent", Rule::silence(duration(SILENT))),
    ];
    for (name, rule) in rules {
        alerts.create(name, &store.name, rule, Some("hook".into())).await.unwrap();
    }
}

fn fields(rng: &mut StdRng) -> Document {
    let mut fields = doc! { "t": rng.random_range(1..15), "door": rng.random_bool(0.9) };
    fields.remove(["t", "door", "", "", "", "", "", ""][rng.random_range(0..8)]);
    fields
}

async fn check(seed: u64, shard_key: ShardKey, on_conflict: OnConflict) {
    let (rng, mut readings) = (&mut StdRng::seed_from_u64(seed), Readings::new());
    let store =
        Store::open(2, Some(ReadingsSpec { shard_key, on_conflict, ..Default::default() })).await;
    let surroundings = Arc::new(Surroundings::default());
    let mut alerts = Alerts::start(store.queries.clone(), surroundings.clone());
    create_all(&alerts, &store).await;
    // The readings begin in one hour and end in the next, so that chunks can divide a device.
    let start = (clock::now().timestamp_millis() - 45 * MINUTE) / HOUR * HOUR - 5 * MINUTE;
    let mut latest = [start; DEVICES as usize];
    for round in 0..60 {
        let (device, mut written) = (rng.random_range(0..DEVICES), Readings::new());
        let late = (device, rng.random_range(start..=latest[device as usize]) / SECOND * SECOND);
        let known = readings.range(late..).next().map(|it| *it.0);
        let filter = |(device, time): (i32, i64)| doc! { "deviceId": device, "timestamp": DateTime::from_millis(time) };
        match (rng.random_range(0..12), known) {
            (0 | 1, _) if known != Some(late) => drop(written.insert(late, fields(rng))),
            (2, Some(known)) => {
                written.extend(readings.range(known..).take(5).map(|(key, it)| (*key, it.clone())))
            }
            (3, Some(known)) if on_conflict == OnConflict::Merge => {
                drop(written.insert(known, fields(rng)))
            }
            (4, Some(known)) => {
                let value = rng.random_range(0..8);
                readings.get_mut(&known).unwrap().insert("t", value);
                store.edit(filter(known), Some(bson!({ "$set": { "t": value } }))).await;
            }
            (5, Some(known)) => {
                readings.remove(&known);
                store.edit(filter(known), None).await;
            }
            (6, Some(known)) => store.cut_at(&stored(&known, &readings[&known]), 1).await,
            _ => {
                for device in (0..6).map(|_| rng.random_range(0..DEVICES)).collect::<Vec<_>>() {
                    latest[device as usize] +=
                        [10, 20, 30, 45, 60, 130][rng.random_range(0..6)] * SECOND;
                    written.insert((device, latest[device as usize]), fields(rng));
                }
            }
        }
        store.write(&Vec::from_iter(written.iter().map(|(key, it)| stored(key, it)))).await;
        written
            .into_iter()
            .for_each(|(key, fields)| readings.entry(key).or_default().extend(fields));
        if round % 25 == 24 {
            alerts.shutdown().await;
            alerts = Alerts::start(store.queries.clone(), surroundings.clone());
        } else if rng.random_bool(0.6) {
            await_episodes(&store, reference(&readings), false).await;
        }
    }
    await_episodes(&store, reference(&readings), true).await;
    eventually(async || {
        let told = BTreeMap::from_iter(surroundings.events.lock().iter().map(|it| {
            (it["id"].as_str().unwrap().to_owned(), it["state"].as_str().unwrap().to_owned())
        }));
        let rows = recorded(&store)
            .await
            .into_iter()
            .filter(|it| !it.get_array("events").unwrap().is_empty());
        let stored = BTreeMap::from_iter(rows.map(|it| {
            (it.get_str("id").unwrap().to_owned(), it.get_str("state").unwrap().to_owned())
        }));
        (told != stored).then(|| format!("the webhook has {told:?}, and not {stored:?}"))
    })
    .await;
    // Episodes outlast their readings, also when the evaluator must find its open runs again.
    store.expire_before(start + 5 * MINUTE + SECOND).await;
    alerts.shutdown().await;
    alerts = Alerts::start(store.queries.clone(), surroundings.clone());
    for device in 0..DEVICES {
        let (key, cold) =
            ((device, (latest[device as usize] + SECOND).max(start + 6 * MINUTE)), doc! { "t": 0 });
        store.write(&[stored(&key, &cold)]).await;
        readings.insert(key, cold);
    }
    await_episodes(&store, reference(&readings), false).await;
    alerts.shutdown().await;
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn episodes_follow_late_repeated_corrected_and_moved_readings() {
    tokio::join!(
        Box::pin(check(1, ShardKey::DeviceAndTime, OnConflict::Keep)),
        Box::pin(check(2, ShardKey::Time, OnConflict::Merge)),
        Box::pin(check(3, ShardKey::HashedDevice, OnConflict::Merge)),
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn old_readings_page_nobody_and_a_lagging_source_silences_no_device() {
    let store = Store::open(1, Some(ReadingsSpec::default())).await;
    let (surroundings, now) = (Arc::new(Surroundings::default()), clock::now().timestamp_millis());
    let alerts = Alerts::start(store.queries.clone(), surroundings.clone());
    let mut readings = Readings::new();
    let mut write_warm = async |device: i32, start: i64| {
        let new = [(0, 9), (LASTS, 9), (LASTS + SECOND, 0)]
            .map(|(after, t)| ((device, start + after), doc! { "t": t }));
        store.write(&new.each_ref().map(|(key, it)| stored(key, it))).await;
        readings.extend(new);
        reference(&readings)
    };
    write_warm(0, now - 20 * MINUTE).await;
    write_warm(1, now - 900 * HOUR).await;
    create_all(&alerts, &store).await;
    await_episodes(&store, write_warm(2, now - 50 * HOUR).await, true).await;
    assert!(recorded(&store).await.iter().all(|it| it.get_array("events").unwrap().is_empty()));

    *surroundings.lag.lock() = 5;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let expected = write_warm(3, clock::now().timestamp_millis() - SILENT - LASTS).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    let told =
        || {
            Vec::from_iter(surroundings.events.lock().iter().map(|it| {
                format!("{} {} {}", it["alert"], it["device"], it["state"]).replace('"', "")
            }))
        };
    eventually(async || {
        (told() != ["warm 3 firing", "warm 3 resolved"]).then(|| format!("{:?}", told()))
    })
    .await;
    *surroundings.lag.lock() = 0;
    await_episodes(&store, expected, true).await;
    eventually(async || {
        (told().last().unwrap() != "silent 3 firing").then(|| format!("{:?}", told()))
    })
    .await;
    alerts.shutdown().await;
    store.close().await;
}
