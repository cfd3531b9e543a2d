//! The recipes of docs/resample.md, as they are written there.

use serde_json::{Value, json};

use crate::process::{Sonde, assert_refused, success};

const METERS: &str = "plant.meters";

/// Takes times in March 2024, as a day and an hour in UTC.
fn send(sonde: &Sonde, field: &str, readings: &[(&str, Value)]) {
    let line = |(time, value): &(&str, Value)| {
        format!(
            "{}\n",
            json!({"deviceId": "m", "timestamp": format!("2024-03-{time}:00:00Z"), field: value})
        )
    };
    success(sonde.import(METERS, &readings.iter().map(line).collect::<String>(), &[]));
}

fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

#[test]
fn daily_consumption_from_a_counter_is_corrected_by_a_late_reading() {
    let sonde = Sonde::start(&["--shards", "2"]);
    // Rome's 31 March has 23 hours.
    send(&sonde, "energy", &[("28T23", json!(100)), ("31T22", json!(171))]);
    let create = |name: &str, window: &str, unit: &str| {
        let pipeline = json!([{"$resample": {"every": {"unit": unit}, "output": {"kwh": {"$increase": "$energy"}}}}]).to_string();
        let into = format!("plant.{name}");
        sonde.run(&[
            "job",
            "create",
            name,
            "--from",
            METERS,
            "--into",
            &into,
            "--window",
            window,
            "--timezone",
            "Europe/Rome",
            "--pipeline",
            &pipeline,
        ])
    };
    let used = |name: &str| {
        sonde.ok(&["job", "run", name]);
        let stages = json!([{"$match": {"kwh": {"$ne": null}}}, {"$sort": {"timestamp": 1}}, {"$set": {"kwh": {"$round": ["$kwh", 6]}}}]);
        column(&sonde.query(&format!("plant.{name}"), &stages), "kwh")
    };
    success(create("daily", "1d", "day"));
    success(create("monthly", "1mo", "month"));
    assert_eq!((used("daily"), used("monthly")), (json!([24.0, 24.0, 23.0]), json!([71.0])));
    send(&sonde, "energy", &[("30T23", json!(160))]);
    assert_eq!((used("daily"), used("monthly")), (json!([30.0, 30.0, 11.0]), json!([71.0])));
    assert_eq!(column(&sonde.json(&["job", "list"]), "window"), json!(["1d", "1mo"]));
    assert_refused(&create("crossing", "1d", "month"), &["crosses an edge"]);
}

#[test]
fn a_mean_of_changes_running_hours_and_a_price_by_tariff() {
    let sonde = Sonde::start(&[]);
    send(&sonde, "temperature", &[("01T12", json!(10)), ("02T18", json!(40))]);
    send(&sonde, "state", &[("01T20", json!("on")), ("02T03", json!("off"))]);
    let resample = json!({"$resample": {
        "every": {"unit": "day"}, "from": {"$date": "2024-03-02T00:00:00Z"}, "to": {"$date": "2024-03-04T00:00:00Z"},
        "output": {"mean": {"$timeWeightedAvg": "$temperature"}, "running": {"$timeIn": {"input": "$state", "value": "on"}}},
    }});
    let rows = sonde.query(
        METERS,
        &json!([resample, {"$set": {"hours": {"$divide": ["$running", 3_600_000]}}}]),
    );
    assert_eq!(
        (column(&rows, "mean"), column(&rows, "hours")),
        (json!([17.5, 40.0]), json!([3.0, 0.0]))
    );
    assert_refused(
        &sonde.run(&["query", METERS, &json!([{"$limit": 5}, resample]).to_string()]),
        &["$resample"],
    );

    send(&sonde, "kwh", &[("05T06", json!(2)), ("05T09", json!(3))]);
    let tariff = |hour, price| {
        format!(
            "{}\n",
            json!({"from": {"$date": format!("2024-03-05T{hour}:00:00Z")}, "price": price})
        )
    };
    success(sonde.import("plant.tariffs", &(tariff("00", 10) + &tariff("08", 30)), &["--plain"]));
    let priced = json!([
        {"$lookup": {"from": "tariffs", "let": {"t": "$timestamp"}, "as": "tariff", "pipeline": [
            {"$match": {"$expr": {"$lte": ["$from", "$$t"]}}}, {"$sort": {"from": -1}}, {"$limit": 1}]}},
        {"$unwind": "$tariff"},
        {"$group": {"_id": "$deviceId", "cost": {"$sum": {"$multiply": ["$kwh", "$tariff.price"]}}}},
    ]);
    assert_eq!(column(&sonde.query(METERS, &priced), "cost"), json!([110]));
}

#[test]
fn a_state_that_changed_within_five_minutes_holds_on_after_its_readings_expire() {
    let sonde = Sonde::start(&[]);
    let file = "deviceId,timestamp,state\nm,2024-03-01T01:01:00Z,off\nm,2024-03-01T01:02:00Z,on\n";
    success(sonde.import(METERS, file, &[]));
    sonde.ok(&["collection", "set", METERS, "--keep-raw", "1d", "--yes"]);
    sonde.ok(&["compact"]);
    let running_from = |day: &str| {
        json!([{"$resample": {
            "every": {"unit": "day"}, "from": {"$date": format!("2024-03-{day}T00:00:00Z")}, "to": {"$date": "2024-03-03T00:00:00Z"},
            "output": {"running": {"$timeIn": {"input": "$state", "value": "on"}}},
        }}])
    };
    assert_eq!(column(&sonde.query(METERS, &running_from("02")), "running"), json!([86_400_000]));
    assert_refused(
        &sonde.run(&["query", METERS, &running_from("01").to_string()]),
        &["\"m\"", "2024-03-01T01:01:00Z", "\"running\""],
    );
}
