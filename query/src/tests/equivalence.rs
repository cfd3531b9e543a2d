//! Seeded readings and pipelines: every layout of chunks and storage gives the row-wise answer.

use bson::{Bson, DateTime, Document, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec, ShardKey, key};

use super::{NOON_MILLIS, Store, all, is_same, row_wise};
use crate::Request;
use crate::plan::Input;

const MINUTE: i64 = 60_000;
const HALF_TIME: i64 = (NOON_MILLIS + 75 * MINUTE) * MILLI_NANOS;
const PIPELINES: usize = 150;

pub(super) fn pick(rng: &mut StdRng, choices: Bson) -> Bson {
    let choices = choices.as_array().unwrap();
    choices[rng.random_range(0..choices.len())].clone()
}

fn devices() -> Bson {
    bson!(["a", "b", "c", "d", 7, 512, 9i64, { "rack": 1, "slot": "x" }, null])
}

/// Quarters add exactly, so that no order of summing can change how averages sort.
fn number(rng: &mut StdRng) -> f64 {
    f64::from(rng.random_range(1..120)) / 4.0
}

pub(super) fn odd_value(rng: &mut StdRng) -> Bson {
    let decimal: bson::Decimal128 = "2.50".parse().unwrap();
    pick(
        rng,
        bson!([null, "hot", f64::NAN, true, 25, 25i64, 25.0, [1, 40], [], { "x": 1 }, decimal]),
    )
}

/// Every other device is regular, so that summaries serve it. The rest are now and then odd.
fn readings(rng: &mut StdRng) -> Vec<(i64, Document)> {
    let mut readings = Vec::new();
    for (nth, device) in devices().as_array().unwrap().iter().enumerate() {
        let mut time = NOON_MILLIS * MILLI_NANOS;
        while time < (NOON_MILLIS + 150 * MINUTE) * MILLI_NANOS {
            let mut reading = doc! {
                "deviceId": device,
                "timestamp": DateTime::from_millis(time / MILLI_NANOS),
                "t": number(rng) + 10.0 * nth as f64,
                "h": rng.random_range(0..100),
                "status": if rng.random_bool(0.02) { "alarm" } else { "ok" },
                "site": { "building": (["A", "B", "C"][nth % 3]), "floor": nth as i32 },
            };
            match if nth % 2 == 1 { rng.random_range(0..50) } else { 50 } {
                0 | 1 => drop(reading.insert("t", odd_value(rng))),
                2 => drop(reading.remove("t")),
                3..8 => drop(reading.insert("t", rng.random_range(0..60))),
                8 => drop(reading.insert("site", pick(rng, bson!([3, [{ "building": "A" }], {}])))),
                9 => drop(reading.insert("rare", odd_value(rng))),
                10 if *device == bson!(512) => drop(reading.insert("deviceId", 512.0)),
                _ => {}
            }
            // The null device is missing for a while, and then now and again.
            if device.as_null().is_some() && (time < HALF_TIME || rng.random_bool(0.2)) {
                reading.remove("deviceId");
            }
            // Its name sorts first, so it decides the order of readings that share a time.
            reading.insert("a", readings.len() as i32);
            readings.push((time, reading));
            // Some readings share a time or a millisecond, and some fall on the edge of a bucket.
            time = match rng.random_range(0..10) {
                1 | 2 => time,
                0 => time + 1,
                _ => (time / MILLI_NANOS / MINUTE + rng.random_range(1..4)) * MINUTE * MILLI_NANOS,
            };
        }
    }
    readings
}

fn date(rng: &mut StdRng) -> DateTime {
    let step = [1, 5, 60][rng.random_range(0..3)];
    DateTime::from_millis(NOON_MILLIS + rng.random_range(0..160) / step * step * MINUTE)
}

fn field(rng: &mut StdRng) -> String {
    let fields = bson!([
        "t",
        "t",
        "t",
        "h",
        "status",
        "site.building",
        "site",
        "rare",
        "deviceId",
        "timestamp"
    ]);
    pick(rng, fields).as_str().unwrap().into()
}

fn filter(rng: &mut StdRng, depth: u32) -> Bson {
    let comparison = pick(rng, bson!(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]));
    let comparison = comparison.as_str().unwrap();
    let device = |rng: &mut StdRng| pick(rng, devices());
    match rng.random_range(0..if depth == 0 { 10 } else { 13 }) {
        0 => bson!({ "timestamp": { "$gte": date(rng), "$lt": date(rng) } }),
        1 => bson!({ "timestamp": { comparison: date(rng) } }),
        2 => bson!({ "deviceId": { comparison: device(rng) } }),
        3 => bson!({ "deviceId": { "$in": [device(rng), device(rng), 512.0] } }),
        4 | 5 => bson!({ "t": { comparison: 3.0 * number(rng) } }),
        6 => bson!({ field(rng): { comparison: odd_value(rng) } }),
        7 => {
            let tests = bson!([
                { "$exists": true }, { "$type": "double" }, { "$type": "int" }, { "$in": ["ok", "A", 25] },
                { "$regex": "^a" }, { "$size": 2 }, { "$mod": [2, 0] }, { "$not": { "$gt": 50 } }, null,
            ]);
            bson!({ field(rng): pick(rng, tests) })
        }
        8 => bson!({ "$expr": { comparison: [expression(rng), expression(rng)] } }),
        9 => {
            pick(rng, bson!([{ "site.building": "A" }, { "status": "ok" }, { "deviceId.rack": 1 }]))
        }
        joined => {
            let name = ["$and", "$or", "$nor"][joined - 10];
            bson!({ name: [filter(rng, depth - 1), filter(rng, depth - 1)] })
        }
    }
}

fn expression(rng: &mut StdRng) -> Bson {
    let path = format!("${}", field(rng));
    let truncated = |unit, size| bson!({ "$dateTrunc": { "date": "$timestamp", "unit": unit, "binSize": size } });
    let choices = bson!([
        &path, &path, &path, &path, "$t", { "in": [&path] }, { "$literal": 2.5 }, { "$gt": [&path, 30] },
        truncated("hour", 1), truncated("minute", 15), truncated("minute", 7),
        { "$multiply": ["$h", 1.5] }, { "$add": ["$h", "$none"] }, { "$subtract": ["$h", 3] },
        { "$divide": ["$h", 4] }, { "$hour": { "date": "$timestamp", "timezone": "Asia/Kolkata" } },
        { "$cond": [{ "$lt": [&path, 45] }, "$h", 0] }, { "$eq": [&path, 25] },
        { "$subtract": ["$h", { "$mod": ["$h", 120] }] }, { "$floor": { "$divide": ["$h", -99] } },
    ]);
    pick(rng, choices)
}

fn sort(rng: &mut StdRng, first: &str, second: &str) -> Bson {
    bson!({ "$sort": { first: pick(rng, bson!([1, -1])), second: pick(rng, bson!([1, -1])) } })
}

fn group(rng: &mut StdRng) -> Bson {
    let (one, other) = (expression(rng), expression(rng));
    let bin = bson!({ "date": "$timestamp", "unit": "minute", "binSize": pick(rng, bson!([30, 40, 60, 120])) });
    let keys = bson!([
        null, "$deviceId", "$deviceId", &one, { "d": "$deviceId", "k": &one }, { "k": other },
        { "at": { "$dateTrunc": bin }, "d": "$deviceId" },
    ]);
    let mut group = doc! { "_id": pick(rng, keys), "n": { "$sum": 1 } };
    for name in ["x", "y"] {
        let operator = pick(rng, bson!(["$sum", "$avg", "$min", "$max", "$first", "$last"]));
        group.insert(name, doc! { operator.as_str().unwrap(): expression(rng) });
    }
    if rng.random_bool(0.3) {
        let input = expression(rng);
        let calls = bson!([
            { "$push": &input },
            { "$addToSet": &input },
            { "$stdDevPop": &input },
            { "$minN": { "input": &input, "n": 3 } },
            { "$lastN": { "input": &input, "n": 3 } },
            { "$median": { "input": &input, "method": "approximate" } },
            { "$top": { "output": &input, "sortBy": { "h": -1 } } },
        ]);
        group.insert("z", pick(rng, calls));
    }
    bson!({ "$group": group })
}

/// Stages that work a row at a time. They leave `h` a number and `timestamp` a date.
fn reshapes(rng: &mut StdRng) -> Vec<Bson> {
    let stage = |rng: &mut StdRng| {
        let names = bson!(["t", "status", "site", "site.building", "rare", "deviceId"]);
        let name = pick(rng, names).as_str().unwrap().to_owned();
        let (path, value) = (format!("${name}"), expression(rng));
        let choices = bson!([
            { "$set": { &name: &value } },
            { "$set": { &name: &value } },
            { "$unset": &name },
            { "$set": { "timestamp": { "$max": ["$timestamp", date(rng)] } } },
            { "$project": { "timestamp": 1, "h": 1, &name: 1 } },
            { "$project": { "timestamp": 1, "h": 1, &name: &value } },
            { "$replaceWith": { "timestamp": "$timestamp", "h": "$h", "t": &path, "site": &value } },
            { "$unwind": &path },
            { "$unwind": { "path": &path, "preserveNullAndEmptyArrays": true, "includeArrayIndex": "rare" } },
            { "$lookup": {
                "localField": "h", "foreignField": "building", "as": &name,
                "pipeline": [{ "$documents": [{ "building": 7 }, { "building": [7, 30] }] }],
            } },
            { "$match": filter(rng, 1) },
            { "$match": filter(rng, 1) },
        ]);
        pick(rng, choices)
    };
    (0..rng.random_range(-3..4)).map(|_| stage(rng)).collect()
}

/// Another stage that ends in groups.
fn summary(rng: &mut StdRng) -> Bson {
    let (value, hour) =
        (format!("${}", field(rng)), |at| DateTime::from_millis(NOON_MILLIS + at * MINUTE));
    let output = bson!({ "n": { "$sum": 1 }, "x": { "$last": "$t" } });
    let choices = bson!([
        { "$sortByCount": &value },
        { "$bucket": { "groupBy": &value, "boundaries": [0, 20, 45.5], "default": "other", "output": &output } },
        { "$bucket": { "groupBy": "$timestamp", "boundaries": [hour(7), hour(20), hour(45)], "default": null } },
        { "$bucketAuto": { "groupBy": "$h", "buckets": 4, "output": &output } },
        { "$facet": { "x": [group(rng)], "n": [sort(rng, "t", "h"), { "$limit": 2 }, { "$project": { "h": 1 } }] } },
    ]);
    pick(rng, choices)
}

/// A group that needs only the ends of each device.
fn ends(rng: &mut StdRng) -> [Bson; 2] {
    let mut group = doc! { "_id": pick(rng, bson!([null, "$deviceId", { "d": "$deviceId" }])) };
    for name in ["x", "y"] {
        let value = if rng.random_bool(0.2) { "$$ROOT".into() } else { format!("${}", field(rng)) };
        let calls = bson!([
            { "$first": &value }, { "$last": &value }, { "$max": "$timestamp" },
            { "$top": { "output": [&value], "sortBy": { "timestamp": -1 } } },
        ]);
        group.insert(name, pick(rng, calls));
    }
    // The group's `_id` is spelled as in the readings at those ends, and this device's varies.
    [bson!({ "$match": { "deviceId": { "$ne": 512 } } }), bson!({ "$group": group })]
}

/// A pipeline whose rows have a defined order.
fn pipeline(rng: &mut StdRng) -> Vec<Bson> {
    let mut stages: Vec<Bson> =
        (0..rng.random_range(0..3)).map(|_| bson!({ "$match": filter(rng, 2) })).collect();
    let (shape, some_field) = (rng.random_range(0..8), field(rng));
    let order = match shape {
        0 | 1 => Some(sort(rng, &some_field, "h")),
        2 => Some(sort(rng, "deviceId", "timestamp")),
        3 => Some(sort(rng, "timestamp", "deviceId")),
        _ => None,
    };
    stages.extend(reshapes(rng));
    stages.extend(order);
    stages.extend(reshapes(rng));
    if shape > 0 {
        match rng.random_range(0..6) {
            0 => stages.push(summary(rng)),
            1 => stages.extend(ends(rng)),
            _ => stages.push(group(rng)),
        }
        match rng.random_range(0..6) {
            0 | 1 => stages.push(sort(rng, "x", "n")),
            2 => stages.extend([bson!({ "$match": { "n": { "$gt": 9 } } }), sort(rng, "n", "_id")]),
            3 => stages.push(bson!({ "$group": { "_id": "$n", "x": { "$first": "$x" } } })),
            _ => {}
        }
    }
    let endings =
        bson!([[], [{ "$limit": 2 }], [{ "$skip": 1 }, { "$limit": 5 }], [{ "$count": "n" }]]);
    stages.extend(pick(rng, endings).as_array().unwrap().clone());
    stages
}

async fn check(seed: u64, shards: u32, shard_key: ShardKey) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut readings = readings(rng);
    let spec = ReadingsSpec { shard_key, is_device_optional: true, ..Default::default() };
    let store = Store::open(shards, Some(spec)).await;
    // Leaves readings in segments and in the head, some of them in both.
    let early: Vec<_> = readings.iter().filter(|_| rng.random_bool(0.97)).cloned().collect();
    let is_late = |(time, reading): &&(i64, Document)| {
        time % 7 == 0 || !early.iter().any(|it| it.1.get("a") == reading.get("a"))
    };
    store.write(&early).await;
    admin::compact(&store.node.router()).await.unwrap();
    store.scatter(rng, &readings, 1).await;
    store.write(&readings.iter().filter(is_late).cloned().collect::<Vec<_>>()).await;

    let ranked = [false, true].map(|newest_first| {
        let device = |reading: &Document| key::of(reading.get("deviceId").unwrap_or(&Bson::Null));
        let sign = if newest_first { -1 } else { 1 };
        let serial = |reading: &Document| i64::from(reading.get_i32("a").unwrap());
        readings.sort_by_key(|(time, it)| (sign * time, device(it), sign * serial(it)));
        readings.iter().map(|(_, reading)| reading.clone()).collect::<Vec<_>>()
    });
    for nth in 0..PIPELINES {
        if nth == PIPELINES / 2 {
            admin::compact(&store.node.router()).await.unwrap();
        }
        if nth % 15 == 14 {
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
async fn rows_that_are_encoded_from_columns_have_the_bytes_of_their_documents() {
    let rng = &mut StdRng::seed_from_u64(7);
    let spec = ReadingsSpec { is_device_optional: true, ..Default::default() };
    let store = Store::open(2, Some(spec)).await;
    store.write(&readings(rng)).await;
    for nth in 0..80 {
        if nth == 20 {
            admin::compact(&store.node.router()).await.unwrap();
        }
        let mut stages = vec![bson!({ "$match": filter(rng, 1) })];
        stages.extend(reshapes(rng).pop());
        let mut answers = Vec::new();
        for encodes in [false, true] {
            let request = Request { encodes, ..store.request(&stages.clone().into()) };
            let documents = all(store.queries.aggregate(request).await.unwrap()).await.unwrap();
            answers.push(Vec::from_iter(documents.iter().map(|it| it.to_vec().unwrap())));
        }
        assert!(answers[0] == answers[1], "{stages:?}");
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_shard_gives_the_row_wise_answer() {
    check(1, 1, ShardKey::DeviceAndTime).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn four_ranged_shards_give_the_row_wise_answer() {
    check(2, 4, ShardKey::DeviceAndTime).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn four_hashed_shards_give_the_row_wise_answer() {
    check(3, 4, ShardKey::HashedDevice).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_device_key_gives_the_row_wise_answer() {
    check(4, 3, ShardKey::Device).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_time_key_gives_the_row_wise_answer() {
    check(5, 3, ShardKey::Time).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hashed_time_key_gives_the_row_wise_answer() {
    check(6, 3, ShardKey::HashedTime).await;
}
