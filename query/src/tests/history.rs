//! Weeks of readings in wide segments, across a change of the clocks: summaries of days and spans,
//! calendar keys, windows and latest readings all give the row-wise answer.

use bson::{Bson, DateTime, Document, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec, ShardKey, key};

use super::equivalence::{odd_value, pick};
use super::{Store, assert_same, counts, is_same, reading, row_wise};
use crate::plan::Input;

const MINUTE: i64 = 60_000;
const DAY: i64 = 1_440 * MINUTE;
/// 2024-10-20T00:00:00Z. Europe's clocks go back on the 27th, and a span begins on 5 November.
const START: i64 = 1_729_382_400_000;
const DAYS: i64 = 20;
const PIPELINES: usize = 70;

/// Two devices are regular, so that summaries serve them. The others are now and then odd.
fn readings(rng: &mut StdRng) -> Vec<(i64, Document)> {
    let mut readings = Vec::new();
    for (nth, (host, step)) in [("a", 20), ("b", 21), ("c", 95), ("d", 400)].into_iter().enumerate()
    {
        let (mut time, mut energy) = (START * MILLI_NANOS, 1_000.0);
        while time < (START + DAYS * DAY) * MILLI_NANOS {
            // Quarters add exactly, so that no order of summing can change how sums sort.
            energy += f64::from(rng.random_range(0..9)) / 4.0;
            let mut reading = doc! {
                "a": readings.len() as i32,
                "meta": { "host": host, "rack": nth as i32 % 2 },
                "time": DateTime::from_millis(time / MILLI_NANOS),
                "t": f64::from(rng.random_range(-40..120)) / 4.0,
                "energy": energy,
                "n": rng.random_range(0..100),
                "state": if time / MILLI_NANOS / DAY % 5 == nth as i64 { "idle" } else { "on" },
            };
            match if nth >= 2 { rng.random_range(0..20) } else { 20 } {
                0 => drop(reading.insert("t", odd_value(rng))),
                1 => drop(reading.remove("t")),
                2 => drop(reading.insert("t", rng.random_range(0..30))),
                3 => drop(reading.remove("state")),
                _ => {}
            }
            readings.push((time, reading));
            time += match rng.random_range(0..40) {
                0 if nth > 0 => 0,
                1 if nth > 0 => 1,
                2 => 3 * step * MINUTE * MILLI_NANOS,
                _ => step * MINUTE * MILLI_NANOS,
            };
        }
    }
    readings
}

fn date(rng: &mut StdRng) -> DateTime {
    let step = [MINUTE, 60 * MINUTE, DAY][rng.random_range(0..3)];
    DateTime::from_millis(START + rng.random_range(0..DAYS * DAY) / step * step)
}

fn filter(rng: &mut StdRng) -> Bson {
    let choices = bson!([
        {}, {}, {},
        { "time": { "$gte": date(rng) } },
        { "time": { "$lt": date(rng) } },
        { "time": { "$gte": date(rng), "$lte": date(rng) } },
        { "meta.host": "b" },
        { "meta.host": { "$in": ["a", "d"] }, "time": { "$lt": date(rng) } },
        { "meta.rack": { "$ne": 1 } },
        { "$or": [{ "meta.host": { "$regex": "^[ab]" } }, { "meta.rack": 7 }] },
        { "meta": { "host": "c", "rack": 0 } },
        { "state": "idle" },
        { "t": { "$gt": 28 } },
        { "energy": { "$lt": 1_500 } },
        { "$expr": { "$eq": [{ "$dayOfWeek": { "date": "$time", "timezone": "Europe/Rome" } }, 1] } },
    ]);
    bson!({ "$match": pick(rng, choices) })
}

fn calendar_key(rng: &mut StdRng) -> Bson {
    let zone = pick(rng, bson!(["UTC", "Europe/Rome", "Asia/Kathmandu", "-03:00"]));
    let unit = pick(rng, bson!(["hour", "day", "day", "week", "month"]));
    let choices = bson!([
        { "$dateTrunc": { "date": "$time", "unit": &unit, "timezone": &zone } },
        { "$dateTrunc": { "date": "$time", "unit": &unit, "binSize": 3, "timezone": &zone } },
        { "$dateTrunc": { "date": "$time", "unit": &unit } },
        { "$hour": { "date": "$time", "timezone": &zone } },
        { "$month": "$time" },
        { "$dateToString": { "date": "$time", "format": "%m-%d", "timezone": &zone } },
        { "$subtract": [{ "$toLong": "$time" }, { "$mod": [{ "$toLong": "$time" }, 2 * DAY] }] },
        { "$gt": ["$time", date(rng)] },
    ]);
    pick(rng, choices)
}

fn group(rng: &mut StdRng, field: &str) -> Bson {
    let when = calendar_key(rng);
    let keys = bson!([
        null, "$meta", "$meta.host", "$state", &when, &when, { "h": "$meta.host", "at": &when },
        { "s": "$state", "r": "$meta.rack" }, { "$floor": { "$divide": ["$n", 10] } },
    ]);
    let mut group = doc! { "_id": pick(rng, keys), "count": { "$sum": 1 } };
    for name in ["x", "y"] {
        let value = pick(rng, bson!([field, field, "$energy", "$n", "$state", "$time"]));
        let calls = bson!([
            { "$sum": &value }, { "$avg": &value }, { "$min": &value }, { "$max": &value },
            { "$first": &value }, { "$last": &value }, { "$stdDevPop": &value },
            { "$percentile": { "input": &value, "p": [0.1, 0.9], "method": "approximate" } },
            { "$maxN": { "input": &value, "n": 2 } }, { "$firstN": { "input": &value, "n": 2 } },
            { "$top": { "output": "$a", "sortBy": { "t": -1 } } },
            { "$bottomN": { "output": &value, "sortBy": { "n": 1, "a": 1 }, "n": 2 } },
            { "$avg": { "$cond": [{ "$eq": ["$state", "idle"] }, &value, 0] } },
            { "$max": { "$cond": [{ "$eq": ["$n", 0] }, &value, { "$divide": ["$energy", "$n"] }] } },
        ]);
        group.insert(name, pick(rng, calls));
    }
    bson!({ "$group": group })
}

fn window(rng: &mut StdRng) -> Bson {
    let input = pick(rng, bson!(["$t", "$t", "$energy", "$n", "$time", "$state"]));
    let frames = bson!([
        { "documents": [-5, 0] }, { "documents": ["unbounded", "current"] }, { "documents": [2, 4] }, {},
        { "range": [-3, "current"], "unit": "hour" }, { "range": [-1, 0], "unit": "day" },
        { "range": [0, 1], "unit": "month" },
    ]);
    let function = pick(rng, bson!(["$sum", "$avg", "$min", "$max", "$first"]));
    let by = rng.random_range(-2..3);
    let outputs = bson!([
        { function.as_str().unwrap(): &input, "window": pick(rng, frames.clone()) },
        { function.as_str().unwrap(): &input, "window": pick(rng, frames.clone()) },
        { "$integral": { "input": "$energy", "unit": "millisecond" }, "window": pick(rng, frames.clone()) },
        { "$count": {}, "window": pick(rng, frames) },
        { "$shift": { "output": &input, "by": by } },
        { "$shift": { "output": &input, "by": by, "default": 0 } },
        { "$documentNumber": {} }, { "$rank": {} }, { "$locf": &input },
        { "$derivative": { "input": "$energy", "unit": "hour" }, "window": { "documents": [-1, 0] } },
    ]);
    let output = doc! { "w": pick(rng, outputs) };
    bson!({ "$setWindowFields": { "partitionBy": "$meta", "sortBy": { "time": 1 }, "output": output } })
}

/// Each usual way to ask for the latest or the earliest readings.
fn latest(rng: &mut StdRng) -> Bson {
    let value = pick(rng, bson!(["$t", "$state", "$time", "$$ROOT"]));
    let order = pick(rng, bson!([1, -1]));
    let key = pick(rng, bson!(["$meta", "$meta.host", { "r": "$meta.rack" }]));
    let choices = bson!([
        [{ "$sort": { "meta.host": 1, "time": &order } }, { "$group": { "_id": &key, "x": { "$first": &value } } }],
        [{ "$sort": { "time": &order } }, { "$group": { "_id": &key, "x": { "$last": &value }, "y": { "$first": "$n" } } }],
        [{ "$group": { "_id": &key, "x": { "$bottom": { "output": &value, "sortBy": { "time": &order } } } } }],
        [{ "$sort": { "time": &order } }, { "$limit": 3 }],
        [{ "$sort": { "meta": 1, "time": &order } }, { "$limit": 1 }],
        [{ "$set": { "d": { "$abs": "$n" } } }, { "$match": { "d": { "$gt": 5 } } }, { "$sort": { "time": &order } },
            { "$group": { "_id": &key, "x": { "$first": &value } } }],
    ]);
    pick(rng, choices)
}

/// A pipeline whose rows have a defined order.
fn pipeline(rng: &mut StdRng) -> Vec<Bson> {
    let rest = match rng.random_range(0..8) {
        0..3 => bson!([group(rng, "$t")]),
        3 => latest(rng),
        4 => bson!([{ "$sort": { "t": pick(rng, bson!([1, -1])) } }, { "$limit": 7 }]),
        5 => bson!([window(rng), group(rng, "$w")]),
        6 => bson!([
            window(rng),
            { "$set": { "rises": { "$gt": ["$energy", "$w"] } } },
            { "$match": { "rises": true } },
            group(rng, "$w"),
        ]),
        _ => {
            let endings = bson!([{ "$match": { "n": { "$lt": 4 } } }, { "$sort": { "w": -1 } }]);
            bson!([window(rng), pick(rng, endings), { "$limit": 40 }])
        }
    };
    [vec![filter(rng)], rest.as_array().unwrap().clone()].concat()
}

async fn open(shards: u32, shard_key: ShardKey) -> Store {
    let (device_fields, time_field) = (vec!["meta".into()], "time".into());
    Store::open(
        shards,
        Some(ReadingsSpec { device_fields, time_field, shard_key, ..Default::default() }),
    )
    .await
}

async fn check(seed: u64, shards: u32, shard_key: ShardKey) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut readings = readings(rng);
    let store = open(shards, shard_key).await;
    // Late readings, and some that come twice, lie in the head over the last device's spans.
    let is_late = |(_, reading): &&(i64, Document)| {
        let host = reading.get_document("meta").unwrap().get_str("host").unwrap();
        host == "d" && reading.get_i32("a").unwrap() % 5 == 0
    };
    store.write(&Vec::from_iter(readings.iter().filter(|it| !is_late(it)).cloned())).await;
    admin::compact(&store.node.router()).await.unwrap();
    let repeated = readings.iter().rev().take(9);
    store.write(&Vec::from_iter(readings.iter().filter(is_late).chain(repeated).cloned())).await;

    let ranked = [1, -1].map(|sign| {
        let serial = |reading: &Document| i64::from(reading.get_i32("a").unwrap());
        readings.sort_by_key(|(time, it)| {
            (sign * time, key::of(it.get("meta").unwrap()), sign * serial(it))
        });
        Vec::from_iter(readings.iter().map(|(_, reading)| reading.clone()))
    });
    for nth in 0..PIPELINES {
        if nth == PIPELINES / 3 {
            admin::compact(&store.node.router()).await.unwrap();
        } else if nth > PIPELINES / 2 && nth % 10 == 0 {
            store.scatter(rng, &readings, 1).await;
        }
        let stages = pipeline(rng);
        let input = store.plan(stages.clone()).input;
        let newest_first = matches!(input, Input::Readings(readings) if readings.newest_first);
        let expected = Bson::from(row_wise(&ranked[usize::from(newest_first)], &stages).unwrap());
        let stages = Bson::from(stages);
        let actual = Bson::from(store.run(&stages).await.unwrap());
        assert!(is_same(&actual, &expected), "{stages}\ngave {actual}\nnot  {expected}");
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_shard_of_wide_segments_gives_the_row_wise_answer() {
    check(1, 1, ShardKey::DeviceAndTime).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn chunks_that_divide_wide_blocks_give_the_row_wise_answer() {
    check(2, 3, ShardKey::DeviceAndTime).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_on_hashed_shards_give_the_row_wise_answer() {
    check(3, 3, ShardKey::HashedDevice).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn history_is_answered_from_the_widest_summaries_that_fit() {
    let store = open(1, ShardKey::DeviceAndTime).await;
    store.write(&readings(&mut StdRng::seed_from_u64(4))).await;
    admin::compact(&store.node.router()).await.unwrap();
    let read = async |rest: Bson| {
        let pipeline =
            [vec![bson!({ "$match": { "meta.host": "a" } })], rest.as_array().unwrap().clone()];
        let keys = ["spanSummariesRead", "dailySummariesRead", "readingsRead"];
        counts(&store.explain(&pipeline.concat().into()).await, keys)
    };
    let day = bson!({ "$dateTrunc": { "date": "$time", "unit": "day" } });
    assert_eq!(
        read(bson!([{ "$group": { "_id": "$meta", "x": { "$avg": "$n" } } }])).await,
        [2, 0, 0]
    );
    assert_eq!(
        read(bson!([{ "$group": { "_id": null, "x": { "$last": "$n" } } }])).await,
        [1, 0, 0]
    );
    let [spans, _, readings] =
        read(bson!([{ "$group": { "_id": day, "x": { "$max": "$n" } } }])).await;
    assert_eq!([spans, readings], [2, 0]);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_window_orders_a_block_that_lies_between_two_merged_ones() {
    let store = Store::open(1, Some(ReadingsSpec::default())).await;
    let mut documents = Vec::new();
    for minutes in [[1, 5], [4, 6], [10, 12], [20, 25], [22, 30]] {
        let one = |device, at: i64| reading(device, at, doc! { "v": at as f64 / 8.0 });
        let run = [one("a", minutes[0]), one("a", minutes[1]), one("z", minutes[0])];
        store.write(&run).await;
        store.node.router().host().flush().await.unwrap();
        documents.extend(run.map(|it| it.1));
    }
    let stages = bson!([
        { "$setWindowFields": { "partitionBy": "$deviceId", "sortBy": { "timestamp": 1 }, "output": {
            "before": { "$shift": { "output": "$v", "by": -1 } },
            "spread": { "$stdDevPop": "$v", "window": { "documents": [-2, 0] } },
        } } },
    ]);
    let expected = row_wise(&documents, stages.as_array().unwrap()).unwrap();
    assert_same(store.run(&stages).await.unwrap(), expected);
    store.close().await;
}
