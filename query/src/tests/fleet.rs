//! Many devices in one hour, where summaries are swept, screened for a top k and shared by threads.

use bson::{Bson, DateTime, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::{NOON_MILLIS, Store, is_same, row_wise};

#[tokio::test(flavor = "multi_thread")]
async fn a_fleets_top_k_is_the_row_wise_one() {
    let (mut rng, mut readings) = (StdRng::seed_from_u64(1), Vec::new());
    // Long notes keep the segments short, so that there are many.
    let note = |rng: &mut StdRng| format!("{:01000}", rng.random::<u32>());
    for (round, device) in (0..5).flat_map(|round| (0..3000).map(move |device| (round, device))) {
        let millis = NOON_MILLIS + 600_000 * round;
        let t =
            if device % 997 == 5 { f64::NAN } else { f64::from(rng.random_range(-40..40)) / 4.0 };
        let reading = doc! {
            "deviceId": device, "timestamp": DateTime::from_millis(millis), "t": t,
            "n": rng.random_range(0..9), "note": note(&mut rng),
        };
        readings.push((millis * MILLI_NANOS, reading));
    }
    let store = Store::open(1, Some(ReadingsSpec::default())).await;
    store.write(&readings).await;
    let some =
        bson!([{ "$match": { "deviceId": { "$in": [7, 2999.0, 3000] } } }, { "$count": "n" }]);
    assert_eq!(store.run(&some).await.unwrap(), [doc! { "n": 10 }]);
    admin::compact(&store.node.router()).await.unwrap();

    readings.iter_mut().for_each(|(_, reading)| drop(reading.remove("note")));
    let rows = Vec::from_iter(readings.into_iter().map(|(_, reading)| reading));
    let mut pipelines = Vec::new();
    for (of, order) in [("$avg", -1), ("$avg", 1), ("$max", -1), ("$min", 1), ("$last", -1)] {
        for field in ["$t", "$n"] {
            let group = bson!({ "_id": "$deviceId", "x": { of: field }, "count": { "$sum": 1 } });
            pipelines.push(bson!([{ "$group": group }, { "$sort": { "x": order, "_id": -1 } }, { "$limit": 30 }]));
        }
    }
    pipelines
        .push(bson!([{ "$group": { "_id": null, "n": { "$sum": "$n" }, "t": { "$max": "$t" } } }]));
    for comparison in ["$gt", "$lte"] {
        pipelines.push(bson!([
            { "$match": { "t": { comparison: -9.5 } } }, { "$sort": { "n": -1 } }, { "$limit": 50 },
            { "$project": { "note": 0 } },
        ]));
    }
    for pipeline in pipelines {
        let expected = Bson::from(row_wise(&rows, pipeline.as_array().unwrap()).unwrap());
        let actual = Bson::from(store.run(&pipeline).await.unwrap());
        assert!(is_same(&actual, &expected), "{pipeline}\ngave {actual}\nnot  {expected}");
    }
    store.close().await;
}
