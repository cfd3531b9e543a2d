//! Files as users have them, through the public interface.
#![allow(clippy::unwrap_used)]

use std::fmt::Write as _;
use std::io::Write as _;

use bson::{DateTime, Document, doc};
use sonde_ingest::{Destination, Import, ImportOptions, Rows};
use sonde_model::{ReadingsSpec, key};

#[derive(Debug, Default)]
struct Outcome {
    rows: Vec<Document>,
    bad_lines: Vec<u64>,
    notes: String,
    parts: usize,
}

fn import_into(
    text: &str,
    options: &ImportOptions,
    into: Destination<'_>,
) -> Result<Outcome, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("boiler.txt");
    std::fs::write(&path, text).unwrap();
    let import = Import::open(&path, options, into).map_err(|error| error.to_string())?;
    let (mut outcome, mut bytes) =
        (Outcome { notes: import.notes().join(" "), ..Outcome::default() }, 0);
    for part in import.parts().map(Result::unwrap) {
        match part.rows {
            Rows::Readings(batch) => {
                outcome.rows.extend((0..batch.len()).map(|row| batch.document(row)))
            }
            Rows::Documents(documents) => outcome.rows.extend(documents),
        }
        outcome.bad_lines.extend(part.rejections.iter().map(|rejection| rejection.origin));
        (outcome.parts, bytes) = (outcome.parts + 1, bytes + part.bytes);
    }
    assert_eq!(bytes, text.len() as u64);
    Ok(outcome)
}

fn import(text: &str) -> Outcome {
    import_into(text, &ImportOptions::default(), Destination::New).unwrap()
}

fn second(second: i64) -> DateTime {
    DateTime::from_millis(second * 1000)
}

#[test]
fn csv_cells_keep_their_meaning() {
    let outcome = import(
        "\u{feff}Device ID,TIMESTAMP,PT08.S1(CO),note\r\n\
         007,1,25,\"a, \"\"b\"\"\nc\"\r\n\
         12,2.5,24.6,NA\r\n\
         \r\n\
         1.10,1970-01-01 00:00:03,,5\" pipe",
    );
    let expected = [
        doc! { "Device ID": "007", "TIMESTAMP": second(1), "PT08.S1(CO)": 25, "note": "a, \"b\"\nc" },
        doc! { "Device ID": "12", "TIMESTAMP": DateTime::from_millis(2500), "PT08.S1(CO)": 24.6 },
        doc! { "Device ID": "1.10", "TIMESTAMP": second(3), "note": "5\" pipe" },
    ];
    assert_eq!((outcome.rows, outcome.bad_lines), (expected.into(), vec![]));
    assert!(outcome.notes.contains("\"Device ID\"") && outcome.notes.contains("\"TIMESTAMP\""));
}

#[test]
fn a_quoted_name_may_hold_a_carriage_return() {
    let outcome = import("deviceId,ts,\"5\"\" pipe\r(bar)\"\r\na,1,2\r\n");
    assert_eq!(outcome.rows, [doc! { "deviceId": "a", "ts": second(1), "5\" pipe\r(bar)": 2 }]);
}

#[test]
fn bad_csv_rows_are_named_and_take_no_others() {
    let outcome = import("ts,v\n1,\"open\n2,b\nsoon,c\n4\n5,e,f\n6,\"g\nh\"\nlater,i\n");
    assert_eq!((outcome.rows.len(), outcome.bad_lines), (3, vec![2, 4, 6, 9]));
}

#[test]
fn a_file_with_no_device_is_one_device() {
    let outcome = import("timestamp,value\n1,2\n");
    assert_eq!(outcome.rows, [doc! { "timestamp": second(1), "value": 2, "deviceId": "boiler" }]);
    assert!(outcome.notes.contains("named after the file"));
    let options = ImportOptions { device: Some("b7".into()), ..ImportOptions::default() };
    let outcome = import_into("{\"ts\":1}", &options, Destination::New).unwrap();
    assert_eq!(outcome.rows, [doc! { "ts": second(1), "deviceId": "b7" }]);
}

#[test]
fn a_given_device_is_the_one_that_a_cell_would_name() {
    for id in ["7", "-7", "12345678901", "007", "1.10", "7b", "89014103211118510720"] {
        let cell = import(&format!("ts,deviceId\n1,{id}\n")).rows;
        let options = ImportOptions { device: Some(id.into()), ..ImportOptions::default() };
        for text in ["ts\n1\n", "{\"ts\":1}", "{\"ts\":1,\"a\":[{\"$numberLong\":\"1\"}]}"] {
            let given = import_into(text, &options, Destination::New).unwrap().rows;
            assert_eq!(given[0].get("deviceId"), cell[0].get("deviceId"), "{text}");
        }
    }
}

#[test]
fn ids_that_a_data_frame_wrote_as_floats_are_numbers() {
    let rows = import("deviceId,ts\n7.0,1\n").rows;
    assert_eq!(key::of(rows[0].get("deviceId").unwrap()), key::of(&7.into()));
}

#[test]
fn decimals_are_a_device_if_they_tell_rows_apart() {
    let ids = import("ts,sensor,v\n1,1.1,5\n1,1.2,6\n2,1.1,5\n2,1.2,7\n");
    assert_eq!(ids.rows[1], doc! { "ts": second(1), "sensor": "1.2", "v": 6 });
    let measured = import("ts,sensor\n1,1.1\n2,1.2\n3,1.1\n3,1.2\n");
    assert_eq!(measured.rows[0], doc! { "ts": second(1), "sensor": 1.1, "deviceId": "boiler" });
    assert!(measured.notes.contains("measurements"));
}

#[test]
fn what_cannot_be_settled_is_refused_with_the_remedy() {
    let (none, spec) = (ImportOptions::default(), ReadingsSpec::default());
    let origin = ImportOptions { device_fields: vec!["origin".into()], ..none.clone() };
    for (text, options, into, remedy) in [
        ("a,b\n1,2\n", &none, Destination::New, "--time-field"),
        ("time,ts\n1,2\n", &none, Destination::New, "--time-field"),
        ("ts,sensor_id,meter_id\n1,a,b\n", &none, Destination::New, "--device-field"),
        ("ts,v\n1,2\n", &origin, Destination::New, "\"origin\""),
        ("timestamp,sensor_id\n1,a\n", &none, Destination::Readings(&spec), "\"deviceId\""),
        (
            "timestamp,origin\n1,a\n",
            &origin,
            Destination::Readings(&spec),
            "leave out --device-field",
        ),
    ] {
        let error = import_into(text, options, into).unwrap_err();
        assert!(error.contains(remedy), "{error}");
    }
}

#[test]
fn local_times_follow_the_clocks() {
    let options =
        ImportOptions { timezone: Some("Europe/Brussels".into()), ..ImportOptions::default() };
    let text = "time,v\n2022-03-27 02:30,0\n2022-10-30 02:00,1\n2022-10-30 02:30,2\n\
                2022-10-30 02:00,3\n2022-10-30 02:30,4\n2022-10-30 03:00,5\n";
    let outcome = import_into(text, &options, Destination::New).unwrap();
    let times: Vec<_> = outcome.rows.iter().map(|row| *row.get_datetime("time").unwrap()).collect();
    assert_eq!(times, [0, 1, 2, 3, 4].map(|half| second(1_667_088_000 + half * 1800)));
    assert_eq!(outcome.bad_lines, [2]);
}

#[test]
fn a_large_file_comes_in_order_in_every_format() {
    const ROWS: i64 = 90_000;
    type Row = fn(&str) -> String;
    let formats: [(&str, Row, u64, &str); 3] = [
        ("", |time| format!("{{\"meta\":{{\"sensor\":1}},\"ts\":{time}}}\n"), 1, ""),
        ("[\n", |time| format!("{{\"device\":\"}}\",\n\"ts\":{time}}},\n"), 2, "]"),
        ("device,ts\n", |time| format!("\"a\nb\",{time}\n"), 2, ""),
    ];
    for (header, row, lines_per_row, footer) in formats {
        let rows: String = (0..ROWS).map(|time| row(&time.to_string())).collect();
        let outcome = import(&[header, &rows, &row("x"), footer].concat());
        assert!(outcome.parts > 1);
        let times = outcome.rows.iter().map(|row| *row.get_datetime("ts").unwrap());
        assert!(times.eq((0..ROWS).map(second)));
        assert_eq!(
            outcome.bad_lines,
            [header.lines().count() as u64 + lines_per_row * ROWS as u64 + 1]
        );
    }
}

#[test]
fn a_sample_spans_a_file_sorted_by_device() {
    let mut text = String::from("device,ts\n");
    (0..500_000).for_each(|row| writeln!(text, "{},{row}", row / 5000).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let import = Import::open(file.path(), &ImportOptions::default(), Destination::New).unwrap();
    let devices = import.sample().unwrap().unwrap().devices;
    assert!(devices.iter().eq((0..100).map(|device| key::of(&device.into()))));
}

#[cfg(unix)]
#[test]
fn a_slow_pipe_does_not_hold_rows_back() {
    use std::os::fd::AsRawFd;

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"device,ts\na,1\na,").unwrap();
    let path = format!("/dev/fd/{}", reader.as_raw_fd());
    let import = Import::open(path.as_ref(), &ImportOptions::default(), Destination::New).unwrap();
    let mut sizes = import.parts().map(|part| part.unwrap().rows.len());
    assert_eq!(sizes.next(), Some(1));
    writer.write_all(b"2\na,3\n").unwrap();
    assert_eq!(sizes.next(), Some(2));
    drop(writer);
    assert_eq!(sizes.next(), None);
}

#[test]
fn a_plain_collection_takes_documents_as_they_are() {
    let outcome = import_into(
        "{\"_id\":1,\"a\":[2]}\n{\"_id\":[]}\n",
        &ImportOptions::default(),
        Destination::Plain,
    );
    let outcome = outcome.unwrap();
    assert_eq!((outcome.rows, outcome.bad_lines), (vec![doc! { "_id": 1, "a": [2] }], vec![2]));
}

#[test]
fn a_device_number_beyond_int64_keeps_its_digits() {
    let sims = ["89014103211118510720", "89014103211118510721"];
    let json = sims.map(|sim| format!("{{\"serial\": {sim},\"ts\":1}}\n")).concat();
    let csv = format!("serial,ts\n{},1\n{},1\n", sims[0], sims[1]);
    for text in [json, csv] {
        assert_eq!(import(&text).rows, sims.map(|sim| doc! { "serial": sim, "ts": second(1) }));
    }
}

#[test]
fn numbers_that_may_be_dates_are_refused_until_their_unit_is_given() {
    for (text, field, cause) in [
        ("{\"time\":\"240615120000\"}", "time", "%y%m%d%H%M%S or %d%m%y%H%M%S"),
        ("time_ms,v\n1718452800,1\n", "time_ms", "--time-unit ms"),
        ("time,v\n2024061512,1\n", "time", "digits"),
        ("time,v\n45458.5,1\n", "time", "spreadsheet"),
        ("date,v\n202406,1\n", "date", "months"),
        ("date,time\n2024-06-15,0900\n2024-06-15,1200\n", "time", "times of day"),
    ] {
        let none = ImportOptions::default();
        let mut named = ImportOptions { time_field: Some(field.into()), ..none.clone() };
        let spec = ReadingsSpec { time_field: field.into(), ..ReadingsSpec::default() };
        let existing = Destination::Readings(&spec);
        for (options, into) in
            [(&none, Destination::New), (&named, Destination::New), (&none, existing)]
        {
            let error = import_into(text, options, into).unwrap_err();
            assert!(error.contains(cause) && error.contains("--time-unit s"), "{error}");
        }
        named.set("time-unit", "ms").unwrap();
        assert!(!import_into(text, &named, Destination::New).unwrap().rows.is_empty());
    }
    assert_eq!(import("date,time\n2024-06-15,1718452800\n").rows.len(), 1);
    assert!(import("time,v\n0,1\n0.5,2\n").notes.contains("1970"));
}

#[test]
fn an_array_that_is_cut_off_anywhere_is_reported() {
    let text = "[{\"ts\":1,\"a\":[1]},\n {\"ts\":2} ,\n{\"ts\":3}\n]";
    for end in 1..text.len() {
        let options = ImportOptions { time_field: Some("ts".into()), ..ImportOptions::default() };
        let outcome = import_into(&text[..end], &options, Destination::New).unwrap();
        let whole = text[..end].matches('}').count();
        assert_eq!((outcome.rows.len(), outcome.bad_lines.len()), (whole, 1), "{}", &text[..end]);
    }
    assert!(import(text).bad_lines.is_empty());
}
