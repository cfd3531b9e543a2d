//! `sonde import`.

use serde_json::json;

use crate::process::{Sonde, assert_refused, json_lines, success};

#[test]
fn a_csv_with_no_device_column_is_one_device_and_a_repeated_time_keeps_both_values() {
    let sonde = Sonde::start(&[]);
    let text = "timestamp,value\n2013-12-02 21:15:00,70.5\n2013-12-02 21:20:00,74.93588199999998\n\
                2013-12-02 21:15:00,72.25\n";
    std::fs::write(sonde.path("boiler.csv"), text).unwrap();
    let import = sonde.run(&["import", "boiler.csv", "--collection", "plant.boiler"]);
    assert!(String::from_utf8_lossy(&import.stderr).contains("--device-field"), "a hint");
    success(import);
    let rows = sonde.query("plant.boiler", &json!([{"$sort": {"timestamp": 1}}]));
    assert_eq!(
        rows.iter().map(|row| &row["value"]).collect::<Vec<_>>(),
        [70.5, 72.25, 74.93588199999998]
    );
    assert_eq!(rows[0]["deviceId"], "boiler");
    assert_eq!(rows[0]["timestamp"], json!({"$date": "2013-12-02T21:15:00Z"}));
    assert_eq!(sonde.status()["shards"][0]["overwrites"], 0);

    sonde.ok(&["import", "boiler.csv", "--collection", "plant.boiler", "--device", "007"]);
    let count = json!([{"$match": {"deviceId": "007"}}, {"$count": "n"}]);
    assert_eq!(sonde.query("plant.boiler", &count), [json!({"n": 3})]);
}

#[test]
fn na_is_a_missing_field_and_a_second_import_uses_the_collections_fields() {
    let sonde = Sonde::start(&["--shards", "2"]);
    let text = "origin,hour,pressure,time_hour\nEWR,1,1012,2013-01-01T06:00:00Z\n\
                EWR,2,NA,2013-01-01T07:00:00Z\nEWR,3,1013.5,2013-01-01T08:00:00Z\n\
                JFK,1,NA,2013-01-01T06:00:00Z\n";
    let flags = ["--device-field", "origin", "--time-field", "time_hour"];
    success(sonde.import("nyc.weather", text, &flags));
    success(sonde.import("nyc.weather", text, &[]));
    let pipeline = json!([
        {"$group": {"_id": "$origin", "n": {"$sum": 1}, "avg": {"$avg": "$pressure"}}},
        {"$sort": {"_id": 1}},
    ]);
    assert_eq!(
        sonde.query("nyc.weather", &pipeline),
        [json!({"_id": "EWR", "n": 3, "avg": 1012.75}), json!({"_id": "JFK", "n": 1, "avg": null})]
    );
    assert_refused(&sonde.import("nyc.weather", text, &["--device-field", "hour"]), &["origin"]);
}

#[test]
fn good_rows_are_stored_and_bad_ones_are_named_by_line() {
    let sonde = Sonde::start(&[]);
    let text = r#"{"deviceId": "a", "timestamp": 1718452800, "t": 1}
{"deviceId": "a", "timestamp": "soon", "t": 2}
{"deviceId": "a", "timest
{"deviceId": "a", "timestamp": 1718452805, "t": 4}
"#;
    assert_refused(&sonde.import("a.b", text, &[]), &["line 2", "soon", "line 3", "2 rows"]);
    assert_eq!(sonde.count("a.b"), 2);
}

#[test]
fn a_file_that_gives_nothing_creates_nothing() {
    let sonde = Sonde::start(&[]);
    assert_refused(&sonde.run(&["import", "absent.csv", "--collection", "a.b"]), &["absent.csv"]);
    assert_refused(&sonde.import("a.b", "{\"deviceId\": \"a\", \"timestamp\": []}\n", &[]), &[]);
    assert_eq!(sonde.status()["collections"], json!([]));
}

#[test]
fn a_dry_run_needs_no_server() {
    let mut sonde = Sonde::start(&[]);
    sonde.kill();
    let text = "deviceId,timestamp,t\na,2024-06-15 14:00:00,25\n";
    let flags = ["--dry-run", "--timezone", "Europe/Brussels", "--format", "json"];
    assert_eq!(
        json_lines(&success(sonde.import("a.b", text, &flags))),
        [json!({"deviceId": "a", "timestamp": {"$date": "2024-06-15T12:00:00Z"}, "t": 25})]
    );
}

#[test]
fn a_spreadsheet_is_read_as_saved_and_rows_that_differ_in_a_metric_are_kept() {
    let sonde = Sonde::start(&[]);
    let text = "Roof report\r\nSensor;Date;Time;metric;PT08.S1(CO)\r\n\
                007;03/04/2024;12.00;low;2,5\r\n007;03/04/2024;12.00;high;1.234,5\r\n";
    assert_refused(&sonde.import("a.b", text, &[]), &["03/04/2024", "--date-order"]);
    let import = sonde.import("a.b", text, &["--date-order", "dmy"]);
    let notes = String::from_utf8_lossy(&import.stderr).into_owned();
    assert!(notes.contains("decimal comma"), "{notes}");
    success(import);
    assert_eq!(sonde.count("a.b"), 2);

    let flags = ["--date-order", "dmy", "--device-field", "Sensor", "--device-field", "metric"];
    success(sonde.import("a.c", text, &flags));
    let time_and_device = json!({"time": "$timestamp", "device": "$Sensor"});
    let sum = json!({"$sum": {"$getField": "PT08.S1(CO)"}});
    assert_eq!(
        sonde.query("a.c", &json!([{"$group": {"_id": time_and_device, "sum": sum}}])),
        [
            json!({"_id": {"time": {"$date": "2024-04-03T12:00:00Z"}, "device": "007"}, "sum": 1237.0})
        ]
    );
}

#[test]
fn a_backfill_takes_the_type_of_the_collections_ids() {
    let sonde = Sonde::start(&[]);
    let devices = json!([{"$sortByCount": "$deviceId"}]);
    for (name, id) in [("a.text", json!("7")), ("a.number", json!(7))] {
        let stream = json!({"deviceId": id, "timestamp": 1718452800, "v": 1});
        success(sonde.import(name, &stream.to_string(), &[]));
        success(sonde.import(name, "deviceId,timestamp,v\n7,1718452800,1\n7,1718452801,1\n", &[]));
        success(sonde.import(name, "timestamp,v\n1718452802,1\n", &["--device", "7"]));
        assert_eq!(sonde.query(name, &devices), [json!({"_id": id, "count": 3})]);
    }
}

#[test]
fn files_that_overlap_store_each_row_once() {
    let sonde = Sonde::start(&[]);
    let june = "deviceId,timestamp,status_code\n7,1718452800,12\n7,1718452860,13\n";
    let both = format!("{june}7,1721044800,E101\n");
    for (name, files) in [("a.numbers", [june, both.as_str()]), ("a.text", [both.as_str(), june])] {
        for file in files {
            success(sonde.import(name, file, &[]));
        }
        assert_eq!(sonde.count(name), 3);
    }
}

#[test]
fn two_time_fields_name_a_date_and_its_time_of_day() {
    let sonde = Sonde::start(&[]);
    let text = "deviceId,day,from,to\na,2024-06-15,11:45,12:00\n";
    assert_refused(&sonde.import("a.b", text, &[]), &["--time-field"]);
    success(sonde.import("a.b", text, &["--time-field", "day", "--time-field", "to"]));
    let rows = sonde.query("a.b", &json!([]));
    assert_eq!(rows[0]["timestamp"], json!({"$date": "2024-06-15T12:00:00Z"}));
}
