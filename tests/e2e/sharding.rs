//! Where readings go, and which shards a query asks.

use serde_json::json;
use sonde::fleet::Fleet;

use crate::process::{Sonde, success};
use crate::workload::*;

fn shards_asked(sonde: &Sonde, device: serde_json::Value) -> usize {
    let plan = sonde.explain(READINGS, &json!([{"$match": {"deviceId": device}}, {"$count": "n"}]));
    plan["shards"].as_array().unwrap().len()
}

#[test]
fn one_device_takes_one_shard_and_the_hourly_top_reads_no_reading() {
    let fleet = Fleet { devices: 120, rounds: 150, interval_millis: 30_000, ..Fleet::default() };
    let sonde = Sonde::start(&["--shards", "4"]);
    success(sonde.import(READINGS, &lines(fleet), &[]));
    for _from_the_head_then_from_segments in 0..2 {
        let one = sonde.explain(READINGS, &json!([{"$match": {"deviceId": "sensor-00042"}}]));
        assert_eq!((&one["targeted"], one["shards"].as_array().unwrap().len()), (&json!(true), 1));

        let top = sonde.explain(READINGS, &hourly_top());
        assert_eq!((&top["targeted"], top["shards"].as_array().unwrap().len()), (&json!(false), 4));
        assert_eq!(top["readingsRead"], 0);
        assert!(top["summariesRead"].as_u64().unwrap() >= 120, "{top}");
        for key in ["shardsPart", "mergerPart", "mergeType", "rowsToMerger", "bytesToMerger"] {
            assert!(!top[key].is_null(), "{key} is not in {top}");
        }
        assert_hourly_top(&sonde.query(READINGS, &hourly_top()), fleet);
        sonde.ok(&["compact"]);
    }
}

#[test]
fn sixteen_shards_share_a_file_that_is_sorted_by_device() {
    let fleet = Fleet { devices: 320, rounds: 200, ..Fleet::default() };
    let mut sorted: Vec<_> = fleet.readings().map(|reading| format!("{reading}\n")).collect();
    sorted.sort();
    let mut sonde = Sonde::start(&["--shards", "16"]);
    std::fs::write(sonde.path("fleet.jsonl"), sorted.concat()).unwrap();
    sonde.ok(&["import", "fleet.jsonl", "--collection", READINGS]);
    sonde.stop("TERM");
    sonde.restart();
    assert_fair(&sonde, 16, fleet.total());
    assert_hourly_top(&sonde.query(READINGS, &hourly_top()), fleet);
    assert_eq!(shards_asked(&sonde, json!("sensor-00300")), 1);
}

#[test]
fn a_hashed_key_spreads_devices_and_targets_only_equality() {
    let fleet = Fleet { devices: 200, rounds: 20, ..Fleet::default() };
    let sonde = Sonde::start(&["--shards", "4"]);
    sonde.ok(&["collection", "create", READINGS, "--shard-key", r#"{"deviceId": "hashed"}"#]);
    success(sonde.import(READINGS, &lines(fleet), &[]));
    assert_fair(&sonde, 4, fleet.total());
    assert_holds(&sonde, fleet.readings());
    assert_eq!(shards_asked(&sonde, json!("sensor-00007")), 1);
    assert_eq!(shards_asked(&sonde, json!({"$gte": "sensor-00007", "$lte": "sensor-00009"})), 4);
}
