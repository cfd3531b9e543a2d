//! An as-of join gives what the same `$lookup` gives when it is not recognised.

use bson::{Bson, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::{admin, data};

use super::equivalence::pick;
use super::{assert_same, fleet, minute};

#[tokio::test(flavor = "multi_thread")]
async fn an_index_finds_what_a_subquery_for_each_reading_does() {
    let (store, rng) = (fleet(2, 3, 12).await, &mut StdRng::seed_from_u64(1));
    let (router, name) = (store.node.router(), "plant.tariffs".parse().unwrap());
    let tariff = |id: i32| {
        let mut tariff = doc! { "_id": id, "device": pick(rng, bson!([0, 1, 1.0, 7, null])), "from": minute(rng.random_range(1..11)), "price": id };
        tariff.remove(["device", "from", "", "", "", ""][rng.random_range(0..6)]);
        tariff
    };
    let tariffs = Vec::from_iter((0..30).map(tariff));
    data::write_documents(
        &router,
        &admin::ensure_collection(&router, &name, None).await.unwrap(),
        tariffs,
    )
    .await
    .unwrap();
    for (comparison, order) in [("$lte", -1), ("$lt", -1), ("$gte", 1), ("$gt", 1)] {
        for more in
            [bson!(true), bson!({ "$eq": ["$device", "$$d"] }), bson!({ "$gt": ["$price", 9] })]
        {
            let run = async |last: Bson, rest: &Bson| {
                let condition =
                    bson!({ "$expr": { "$and": [&more, { comparison: ["$from", "$$t"] }] } });
                let pipeline = bson!([{ "$match": condition }, { "$sort": { "from": order, "_id": 1 } }, { "$limit": 1 }, last]);
                let lookup = bson!({ "$lookup": { "from": "tariffs", "let": { "t": "$timestamp", "d": "$deviceId" }, "pipeline": pipeline, "as": "tariff" } });
                store
                    .run(&[&[lookup], &rest.as_array().unwrap()[..]].concat().into())
                    .await
                    .unwrap()
            };
            let cost = |price: Bson| bson!({ "$group": { "_id": "$deviceId", "cost": { "$sum": { "$multiply": ["$t", price] } } } });
            let endings = [
                bson!([]),
                bson!([{ "$unwind": "$tariff" }, cost("$tariff.price".into())]),
                bson!([cost(bson!({ "$first": "$tariff.price" }))]),
            ];
            for rest in &endings {
                assert_same(
                    run(bson!({ "$set": { "price": "$price" } }), rest).await,
                    run(bson!({ "$skip": 0 }), rest).await,
                );
            }
        }
    }
    store.close().await;
}
