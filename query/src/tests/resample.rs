//! `$resample` and its jobs against a plain reference, which looks at every pair of neighbours.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::{Bson, DateTime, Document, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec, ShardKey};

use super::{Store, assert_same};
use crate::value::calendar::{Unit, Weekday, Zone};
use crate::value::civil::{DAY, HOUR, MINUTE};
use crate::{JobSettings, Jobs};

/// 2024-10-24T00:00:00Z. Rome's clocks go back on the 27th.
const START: i64 = 1_729_728_000_000;
const END: i64 = START + 10 * DAY;
const ZONE: &str = "Europe/Rome";
const DEVICES: i32 = 4;

/// By device and time.
type Readings = BTreeMap<(i32, i64), Document>;

fn date(millis: i64) -> DateTime {
    DateTime::from_millis(millis)
}

fn fields(rng: &mut StdRng, counter: f64) -> Document {
    let mut fields = doc! { "e": counter, "t": f64::from(rng.random_range(1..90)) / 4.0, "s": if rng.random_bool(0.3) { "on" } else { "off" } };
    match rng.random_range(0..40) {
        0 => drop(fields.remove("e")),
        1 => drop(fields.remove("t")),
        2 => drop(fields.insert("t", rng.random_range(1..20))),
        3 => drop(fields.insert("t", "n/a")),
        _ => {}
    }
    fields
}

/// From dense to a reading every day or two, with gaps, resets and small falls.
fn history(rng: &mut StdRng) -> Readings {
    let mut readings = Readings::new();
    for (device, step) in (0..DEVICES).zip([5 * MINUTE, 47 * MINUTE, 5 * HOUR, 30 * HOUR]) {
        let (mut time, mut counter) = (START + i64::from(device) * 7 * HOUR, 100.0);
        while time < END {
            counter = match rng.random_range(0..50) {
                0 => 3.0,
                1 => counter - 0.25,
                _ => counter + f64::from(rng.random_range(1..9)) / 4.0,
            };
            readings.insert((device, time), fields(rng, counter));
            time += if rng.random_range(0..300) == 0 { 2 * DAY } else { step };
        }
    }
    readings
}

fn stored<'a>(
    readings: impl IntoIterator<Item = (&'a (i32, i64), &'a Document)>,
) -> Vec<(i64, Document)> {
    let one = |(&(device, time), fields): (&(i32, i64), &Document)| {
        let mut reading = doc! { "deviceId": device, "timestamp": date(time) };
        reading.extend(fields.clone());
        (time * MILLI_NANOS, reading)
    };
    readings.into_iter().map(one).collect()
}

fn outputs() -> Document {
    doc! {
        "mean": { "$timeWeightedAvg": "$t" }, "used": { "$increase": "$e" }, "resets": { "$resets": "$e" },
        "held": { "$locf": "$e" }, "line": { "$linearFill": "$e" }, "on": { "$timeIn": { "input": "$s", "value": "on" } },
        "count": { "$sum": 1 },
    }
}

/// One device's rows, for the intervals between `edges`.
fn reference(readings: &Readings, device: i32, edges: &[i64], max_gap: i64) -> Vec<Document> {
    let own = || {
        readings.range((device, i64::MIN)..(device, i64::MAX)).map(|(key, fields)| (key.1, fields))
    };
    let number = |value: &Bson| value.as_f64().or(value.as_i32().map(f64::from));
    let series = |name| {
        Vec::from_iter(own().filter_map(|(time, fields)| Some((time, number(fields.get(name)?)?))))
    };
    let (temperature, energy) = (series("t"), series("e"));
    let state = Vec::from_iter(
        own().map(|(time, fields)| (time, f64::from(fields.get_str("s").unwrap() == "on"))),
    );
    let row = |start: i64, end: i64| {
        let overlap = |from: i64, to: i64| (to.min(end) - from.max(start)).max(0) as f64;
        let held = |series: &[(i64, f64)]| {
            let share = |at: usize| {
                overlap(
                    series[at].0,
                    series
                        .get(at + 1)
                        .map_or(i64::MAX, |it| it.0)
                        .min(series[at].0.saturating_add(max_gap)),
                )
            };
            let totals = (0..series.len()).fold((0.0, 0.0), |(area, time), at| {
                (area + series[at].1 * share(at), time + share(at))
            });
            Some(totals).filter(|it| it.1 > 0.0)
        };
        let pairs = || energy.iter().zip(energy.iter().skip(1));
        let is_reset = |a: f64, b: f64| b < a && b < 0.9 * a;
        let used = pairs().filter(|(a, b)| overlap(a.0, b.0) > 0.0).map(|(a, b)| {
            (if is_reset(a.1, b.1) { b.1 } else { b.1 - a.1 }) * overlap(a.0, b.0)
                / (b.0 - a.0) as f64
        });
        let (before, after) =
            (energy.iter().rfind(|it| it.0 <= start), energy.iter().find(|it| it.0 >= start));
        let line = before
            .zip(after)
            .filter(|(a, b)| b.0 - a.0 <= max_gap)
            .map(|(a, b)| a.1 + (b.1 - a.1) * (start - a.0) as f64 / (b.0 - a.0).max(1) as f64);
        doc! {
            "deviceId": device, "timestamp": date(start),
            "mean": held(&temperature).map(|it| it.0 / it.1),
            "used": used.reduce(|a, b| a + b),
            "resets": pairs().filter(|(a, b)| is_reset(a.1, b.1) && (start..end).contains(&b.0)).count() as i32,
            "held": before.filter(|it| start - it.0 < max_gap).map(|it| it.1),
            "line": line,
            "on": held(&state).map(|it| it.0 as i64),
            "count": own().filter(|it| (start..end).contains(&it.0)).count() as i32,
        }
    };
    edges.windows(2).map(|edge| row(edge[0], edge[1])).collect()
}

fn edges(from: i64, to: i64, unit: &str, size: i64) -> Vec<i64> {
    let (zone, unit) = (Zone::parse(ZONE).unwrap(), Unit::parse(unit).unwrap());
    let mut edges = vec![zone.truncate(from, unit, size, Weekday::SUNDAY).unwrap()];
    while let Some(&last) = edges.last().filter(|&&it| it < to) {
        edges.push(zone.add(last, unit, size).unwrap());
    }
    edges
}

/// Rounds away the order of additions, which shows where changes cancel.
fn rounded(rows: impl IntoIterator<Item = Document>) -> Vec<Document> {
    let round = |(name, value): (String, Bson)| {
        (name, value.as_f64().map_or(value, |it| (it + 1e3).into()))
    };
    rows.into_iter().map(|row| row.into_iter().map(round).collect()).collect()
}

async fn check_query(store: &Store, rng: &mut StdRng, readings: &Readings) {
    let (unit, size, length) = [
        ("minute", 7, 9 * HOUR),
        ("hour", 1, 2 * DAY),
        ("day", 1, 12 * DAY),
        ("week", 1, DAY),
        ("month", 1, 9 * DAY),
    ][rng.random_range(0..5)];
    let from = rng.random_range(START - DAY..END);
    let max_gap = [None, None, Some(HOUR), Some(3 * DAY)][rng.random_range(0..4)];
    let mut stage = doc! { "every": { "unit": unit, "binSize": size }, "timezone": ZONE, "from": date(from), "to": date(from + length), "output": outputs() };
    stage.extend(max_gap.map(|it| ("maxGap".to_owned(), it.into())));
    let edges = edges(from, from + length, unit, size);
    let actual = store
        .run(&bson!([{ "$resample": &stage }, { "$sort": { "deviceId": 1, "timestamp": 1 } }]))
        .await
        .unwrap();
    let expected = rounded(
        (0..DEVICES)
            .flat_map(|device| reference(readings, device, &edges, max_gap.unwrap_or(i64::MAX))),
    );
    assert_eq!(actual.len(), expected.len(), "{stage}");
    for (actual, expected) in rounded(actual).into_iter().zip(expected) {
        assert_same(doc! { "of": &stage, "row": actual }, doc! { "of": &stage, "row": expected });
    }
}

/// A late reading, a repeat, a correction, a deletion, a compaction or a move.
async fn change(store: &Store, rng: &mut StdRng, readings: &mut Readings) {
    let key = (rng.random_range(0..DEVICES), START + rng.random_range(-DAY..11 * DAY));
    let known = *readings.range(key..).next().or(readings.last_key_value()).unwrap().0;
    let filter = doc! { "deviceId": known.0, "timestamp": date(known.1) };
    match rng.random_range(0..8) {
        0..3 => {
            let counter = f64::from(rng.random_range(1..400));
            readings.insert(key, fields(rng, counter));
            store.write(&stored(readings.get_key_value(&key))).await;
        }
        3 => store.write(&stored(readings.range(known..).take(20))).await,
        4 => {
            readings.get_mut(&known).unwrap().insert("e", 77.0);
            store.edit(filter, Some(bson!({ "$set": { "e": 77.0 } }))).await;
        }
        5 => {
            readings.remove(&known);
            store.edit(filter, None).await;
        }
        6 => admin::compact(&store.node.router()).await.unwrap(),
        _ => store.scatter(rng, &stored(readings.get_key_value(&known)), 1).await,
    }
}

async fn open(seed: u64, shard_key: ShardKey) -> (Store, StdRng, Readings) {
    let (store, mut rng) = (
        Store::open(2, Some(ReadingsSpec { shard_key, ..Default::default() })).await,
        StdRng::seed_from_u64(seed),
    );
    let readings = history(&mut rng);
    store.write(&stored(&readings)).await;
    (store, rng, readings)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_output_agrees_with_the_reference_through_changes_and_moves() {
    for (seed, shard_key) in
        [(1, ShardKey::DeviceAndTime), (2, ShardKey::HashedDevice), (3, ShardKey::Time)]
    {
        let (store, mut rng, mut readings) = open(seed, shard_key).await;
        for _ in 0..25 {
            check_query(&store, &mut rng, &readings).await;
            change(&store, &mut rng, &mut readings).await;
        }
        store.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn days_add_up_to_their_month_and_outlast_the_raw_readings() {
    let (store, mut rng, readings) = open(4, ShardKey::DeviceAndTime).await;
    store.scatter(&mut rng, &stored(&readings), 2).await;
    let months = edges(START, END, "month", 1);
    let totals = async |unit: &str| {
        let output = doc! { "used": { "$increase": "$e" }, "mean": { "$timeWeightedAvg": "$t" } };
        let stage = doc! { "every": { "unit": unit }, "timezone": ZONE, "from": date(months[0]), "to": date(months[2]), "output": output };
        let month = bson!({ "$month": { "date": "$timestamp", "timezone": ZONE } });
        let group = doc! { "_id": ["$deviceId", month], "used": { "$sum": "$used" }, "mean": { "$max": "$mean" } };
        store
            .run(&bson!([{ "$resample": stage }, { "$group": group }, { "$sort": { "_id": 1 } }]))
            .await
            .unwrap()
    };
    let (days, months) = (totals("day").await, totals("month").await);
    let used =
        |rows: &[Document]| Vec::from_iter(rows.iter().map(|row| row.get("used").unwrap().clone()));
    assert_eq!(days.len(), 8);
    assert_same(used(&days), used(&months));
    store.expire_before(START + 6 * DAY + HOUR).await;
    assert_same(totals("day").await, days);
    assert_same(totals("month").await, months);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_reruns_every_window_that_a_change_reaches() {
    const MAX_GAP: i64 = 2 * DAY;
    let (store, mut rng, mut readings) = open(5, ShardKey::DeviceAndTime).await;
    let (jobs, day) = (Jobs::start(store.queries.clone()), Duration::from_secs(86_400));
    for (unit, months) in [("day", None), ("month", Some(1))] {
        let pipeline = Some(vec![
            bson!({ "$resample": { "every": { "unit": unit }, "maxGap": MAX_GAP, "output": outputs() } }),
        ]);
        let settings = JobSettings {
            window: day,
            months,
            refresh: day,
            timezone: Some(ZONE.into()),
            keep: None,
            pipeline,
        };
        jobs.create(unit, &store.name, &format!("plant.{unit}").parse().unwrap(), settings)
            .await
            .unwrap();
    }
    let says_something = |row: &Document| {
        row.iter().skip(2).any(|(_, value)| !matches!(value, Bson::Null | Bson::Int32(0)))
    };
    for _ in 0..20 {
        for unit in ["day", "month"] {
            jobs.run(unit, false).await.unwrap();
            let stages =
                bson!([{ "$unset": "_id" }, { "$sort": { "deviceId": 1, "timestamp": 1 } }]);
            let actual = store.run_on(&format!("plant.{unit}"), &stages).await.unwrap();
            let edges = edges(START - 2 * DAY, END + 5 * DAY, unit, 1);
            let expected =
                (0..DEVICES).flat_map(|device| reference(&readings, device, &edges, MAX_GAP));
            assert_same(
                rounded(actual.into_iter().filter(says_something)),
                rounded(expected.filter(says_something)),
            );
        }
        change(&store, &mut rng, &mut readings).await;
    }
    assert!(jobs.status().await.unwrap().iter().all(|job| job.last_error.is_none()));
    jobs.shutdown().await;
    store.close().await;
}
