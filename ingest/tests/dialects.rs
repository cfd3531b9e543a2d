//! Files as loggers and spreadsheets save them.
#![allow(clippy::disallowed_methods, clippy::unwrap_used)]

use std::io::Write as _;

use bson::{Bson, DateTime, Document, bson, doc};
use jiff::civil;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sonde_ingest::{Destination, Import, ImportOptions, Rows};
use sonde_model::{OnConflict, ReadingsSpec};

type Flags<'a> = &'a [(&'a str, &'a str)];

#[derive(Debug, Default)]
struct Outcome {
    rows: Vec<Document>,
    rejections: Vec<(u64, String)>,
    notes: String,
    error: String,
}

fn options(flags: Flags<'_>) -> ImportOptions {
    let mut options = ImportOptions::default();
    flags.iter().for_each(|(flag, value)| options.set(flag, value).unwrap());
    options
}

fn drain(import: sonde_ingest::Result<Import>) -> Outcome {
    let mut outcome = Outcome::default();
    let read = import.and_then(|import| {
        outcome.notes = import.notes().join(" ");
        for part in import.parts() {
            let part = part?;
            match part.rows {
                Rows::Readings(batch) => {
                    outcome.rows.extend((0..batch.len()).map(|row| batch.document(row)));
                }
                Rows::Documents(documents) => outcome.rows.extend(documents),
            }
            outcome.rejections.extend(part.rejections.into_iter().map(|it| (it.origin, it.reason)));
        }
        Ok(())
    });
    Outcome { error: read.err().map(|error| error.to_string()).unwrap_or_default(), ..outcome }
}

fn body(bytes: impl AsRef<[u8]>, flags: Flags<'_>) -> Outcome {
    let bytes = bytes.as_ref().to_vec().into();
    drain(Import::from_bytes("the body", bytes, &options(flags), Destination::New))
}

fn file(name: &str, bytes: impl AsRef<[u8]>, flags: Flags<'_>) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    drain(Import::open(&folder.path().join(name), &options(flags), Destination::New))
}

#[track_caller]
fn rows(outcome: Outcome) -> Vec<Document> {
    assert!(outcome.error.is_empty() && outcome.rejections.is_empty(), "{outcome:?}");
    outcome.rows
}

fn log(text: impl AsRef<[u8]>, flags: Flags<'_>) -> Outcome {
    file("log.csv", text, flags)
}

fn at(time: &str) -> DateTime {
    DateTime::parse_rfc3339_str(time).unwrap()
}

fn noon() -> DateTime {
    at("2024-06-15T12:00:00Z")
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn avro(count: i64) -> Vec<u8> {
    let schema = r#"{"type": "record", "name": "r", "fields": [{"name": "device", "type": "string"},
        {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "v", "type": "double"}]}"#;
    let schema = apache_avro::Schema::parse_str(schema).unwrap();
    let mut writer = apache_avro::Writer::new(&schema, Vec::new()).unwrap();
    for index in 0..count {
        use apache_avro::types::Value;
        let time = Value::TimestampMillis(noon().timestamp_millis() + index);
        let fields = [("device", "a".into()), ("ts", time), ("v", 2.5.into())];
        writer.append_value(Value::Record(fields.map(|(k, v)| (k.into(), v)).into())).unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn a_datalogger_table_with_four_header_lines() {
    let text = "\"TOA5\",\"Roof\",\"CR300\",\"4711\",\"Std.10\",\"CPU:roof.CR3\",\"12\",\"Hourly\"\r\n\
                \"TIMESTAMP\",\"RECORD\",\"Spare\",\"AirT_Avg\",\"Probe\"\r\n\
                \"TS\",\"RN\",\"\",\"°C\",\"\"\r\n\
                \"\",\"\",\"Smp\",\"Avg\",\"Smp\"\r\n\
                \"2024-06-15 12:00:00\",7,\"NAN\",2.125,\"P 1\"\r\n";
    let row = doc! {
        "TIMESTAMP": noon(), "RECORD": 7, "AirT_Avg": 2.125, "Probe": "P 1", "deviceId": "log",
    };
    assert_eq!(rows(log(text.repeat(2), &[])), [row.clone(), row]);
    assert!(log(text, &[]).notes.contains("Line 2 names the columns"));
    let (no_rows, _) = text.split_once("\"2024").unwrap();
    assert_eq!(rows(log(no_rows, &[])), []);
    assert_eq!(rows(log("Station 7\ntime,v\ns,°C\n", &[])), []);
    assert!(!log("Protocol log\ndevice,time,state\nfront,,open\n", &[]).notes.contains("as units"));
    assert_eq!(rows(log("Station 7\ntime,state\n20240615T120000Z,on\n", &[])).len(), 1);
}

#[test]
fn a_title_a_zone_in_the_header_and_a_twelve_hour_clock() {
    let text = "\u{feff}\"Plot Title: Pond\"\n\"#\",\"Date Time, GMT-04:00\",\"Temp, °C\",\"Stopped\"\n\
                1,06/15/24 08:00:00 AM,20.125,\n2,06/15/24 12:30:00 PM,,Logged\n";
    let time = "Date Time, GMT-04:00";
    let expected = [
        doc! { "#": 1, time: noon(), "Temp, °C": 20.125, "deviceId": "log" },
        doc! { "#": 2, time: at("2024-06-15T16:30:00Z"), "Stopped": "Logged", "deviceId": "log" },
    ];
    assert_eq!(rows(log(text, &[])), expected);
    assert_eq!(rows(log(text.replace("\"#\"", "#"), &[])), expected);
}

#[test]
fn a_european_spreadsheet_with_a_date_and_a_time_column() {
    let text = "Date;Time;PT08.S1(CO);T;;\r\n03/04/2024;23.00.00;1360;13,6;;\r\n\
                04/04/2024;00.00.00;1.292;-200;;\r\n;;;;;\r\n";
    let row = |time, co, t: Bson| {
        doc! { "timestamp": at(time), "PT08.S1(CO)": co, "T": t, "deviceId": "log" }
    };
    let expected = [
        row("2024-04-03T23:00:00Z", 1360, 13.6.into()),
        row("2024-04-04T00:00:00Z", 1292, (-200).into()),
    ];
    assert_eq!(rows(log(text, &[])), expected);
    let notes = log(text, &[]).notes;
    assert!(["';'", "joined", "day, month", "decimal comma"].iter().all(|it| notes.contains(it)));
}

#[test]
fn every_spelling_of_a_time_is_the_same_time() {
    let spellings: &[(&str, Flags<'_>)] = &[
        ("1718452800", &[]),
        ("1718452800.0", &[]),
        ("1718452800000", &[]),
        ("1718452800000000000", &[]),
        ("2024-06-15 14:00:00+02:00", &[]),
        ("2024-06-15 12:00:00 +0000 UTC", &[]),
        ("2024/6/15 12:00", &[]),
        ("15/06/2024 12:00:00,000", &[]),
        ("6/15/24 12:00 PM", &[]),
        ("6/15/24 12:00 p", &[]),
        ("１７１８４５２８００", &[]),
        ("15.06.24 12.00", &[]),
        ("15-Jun-24 12:00", &[]),
        ("June 15th, 2024 at 2:00 p.m. GMT+2", &[]),
        ("Sat, 15 Jun 2024 12:00:00 GMT", &[]),
        ("Sat Jun 15 12:00:00 UTC 2024", &[]),
        ("15/Jun/2024:07:00:00 -0500", &[]),
        ("2024-06-14 24:00", &[("timezone", "-12:00")]),
        ("24-06-15 12:00", &[("date-order", "ymd")]),
        ("45458.5", &[("time-format", "excel")]),
        ("45458.58333", &[("time-format", "excel"), ("timezone", "+02:00")]),
        ("202406151200", &[("time-format", "%Y%m%d%H%M")]),
        ("202406151200", &[]),
        ("20240615120000", &[]),
        ("２０２４／０６／１５ １２：００", &[]),
        ("1718452800000", &[("time-unit", "ms")]),
    ];
    for (time, flags) in spellings {
        let json = format!("{{\"device\": 1, \"ts\": \"{time}\"}}");
        for text in [format!("device,ts\n1,\"{time}\"\n"), format!("[{json}]"), json] {
            assert_eq!(rows(body(&text, flags)), [doc! { "device": 1, "ts": noon() }], "{text}");
        }
    }
    let exact = ["1718452800.123", "1718452800,123", "1718452800123"];
    let read = rows(log(format!("ts;v\n{};1\n", exact.join(";1\n")), &[]));
    assert!(read.iter().all(|row| row.get("ts") == Some(&at("2024-06-15T12:00:00.123Z").into())));
    let early = rows(log("ts,v\n1500,1\n", &[("time-unit", "ms")]));
    assert_eq!(early[0].get_datetime("ts").unwrap().timestamp_millis(), 1500);
}

#[test]
fn a_header_may_state_the_zone() {
    for header in [
        "Time (Europe/Brussels),v",
        "time [UTC+2],v",
        "time (+02:00),v",
        "time,v\nGMT+02:00,m/s",
        "# Time zone: UTC+2\ntime,v",
    ] {
        let read = rows(log(format!("{header}\n2024-06-15 14:00,1\n"), &[]));
        assert_eq!(read[0].values().next(), Some(&noon().into()), "{header}");
    }
}

#[test]
fn what_a_file_leaves_open_is_refused_and_a_flag_settles_it() {
    let april = at("2024-04-03T00:00:00Z");
    let cases: [(&[u8], &str, &str, Document); 7] = [
        (b"ts,v\n03/04/2024,1\n05/04/2024,1\n", "date-order", "dmy", doc! { "ts": april }),
        (b"{\"ts\": \"04/03/2024\"}", "date-order", "mdy", doc! { "ts": april }),
        (b"ts,v\n24-04-03,1\n", "date-order", "ymd", doc! { "ts": april }),
        (b"ts;v\n1;1.234\n", "decimal", "point", doc! { "v": 1.234 }),
        (b"ts,v\n1,\"1,234\"\n", "decimal", "point", doc! { "v": 1234 }),
        (b"ts (CST)\n2024-04-03 08:00\n", "timezone", "+08:00", doc! { "ts (CST)": april }),
        (b"ts,\xc4\xe0\xe2\xeb\n1,2\n", "encoding", "windows-1251", doc! { "Давл": 2 }),
    ];
    for (text, flag, value, expected) in cases {
        let refused = log(text, &[]);
        assert!(refused.error.contains(&format!("--{flag}")), "{refused:?}");
        let read = rows(log(text, &[(flag, value)]));
        assert!(expected.iter().all(|(name, value)| read[0].get(name) == Some(value)), "{read:?}");
    }
    let wrong = ImportOptions::default().set("date-order", "dym").unwrap_err();
    assert!(wrong.to_string().contains("dmy, mdy or ymd"));
}

#[test]
fn a_doubt_is_settled_from_far_down_a_file_or_a_stream() {
    let padding = "x".repeat(300);
    let mut text = b"device;ts;v;note\n".to_vec();
    text.extend(format!("a;03/04/2024;1.234;{padding}\n").repeat(2000).bytes());
    text.extend("a;03/13/2024;2,5;°C\n".bytes());
    for outcome in [log(&text, &[]), log(gzip(&text), &[]), body(&text, &[])] {
        let read = rows(outcome);
        let first =
            doc! { "device": "a", "ts": at("2024-03-04T00:00:00Z"), "v": 1234, "note": &padding };
        assert_eq!((read.len(), &read[0]), (2001, &first));
        assert_eq!(read[2000].get_str("note").unwrap(), "°C");
    }
}

#[test]
fn a_header_is_found_among_other_lines() {
    let plain: Flags<'_> = &[("plain", "true")];
    for (text, flags, expected) in [
        (
            "Serial,4711\nStart,2024-06-15\n\ntime,10,20\n1,2,3\n",
            &[][..],
            &["time", "10", "20"][..],
        ),
        ("Site,,Air,\nid,time,t,rh\n,s,°C,%\na,1,2,3\n", &[], &["id", "time", "t", "rh"]),
        ("# time,t\n1,2\n# paused, for now\n3,4\n", &[], &["time", "t"]),
        ("2024-06-15,12:00,3\n", &[], &["timestamp", "column3"]),
        ("Roof\nWeek 24, raw\n2024-06-15,1,3\n", &[], &["column1", "column2", "column3"]),
        ("Roof,\n2024-06-15,1\n", &[], &["column1", "column2"]),
        ("Roof\n1,2\n", &[("plain", "true"), ("header-line", "0")], &["column1", "column2"]),
        ("ts,tags\n1,1|2|3|4\n2,5|6|7|8\n", &[], &["ts", "tags"]),
        ("ts\n1\n", &[], &["ts"]),
        ("name;town\nAnn;Ghent, BE\nBo;Lund, SE\n", plain, &["name", "town"]),
        ("name,2023,2024\nAnn,1,2\n", plain, &["name", "2023", "2024"]),
        ("a,b\nc,d\n1,2\n", &[("plain", "true"), ("header-line", "2")], &["c", "d"]),
    ] {
        let read = rows(log(text, flags));
        let names: Vec<_> = read[0].keys().filter(|name| *name != "deviceId").collect();
        assert_eq!(names, expected, "{text}");
    }
}

#[test]
fn a_table_that_changes_midway_is_not_misread() {
    let moved = log("ts,a,b\n1,1,2\n\"ts\",\"a\",\"b\"\n2,1,2\nts,b,a\n3,2,1\n", &[]);
    assert!(moved.error.contains("line 5") && moved.rejections.is_empty(), "{moved:?}");
    assert_eq!(moved.rows.len(), 2);
    let mixed = log("ts,v\n13/06/2024,1\n06/14/2024,2\n01/02/2024,3\n", &[]);
    assert!(mixed.error.contains("--date-order dmy or --date-order mdy"), "{mixed:?}");
}

#[test]
fn numbers_that_stay_text_are_pointed_out() {
    for cells in ["1,2.5 kWh\n2,3.5 kWh\n", "1,2.5\n2,(3.5)\n3,4.5\n"] {
        assert!(log(format!("ts,v\n{cells}"), &[]).notes.contains("stored as text"), "{cells}");
    }
}

#[test]
fn codes_are_not_numbers() {
    for code in ["007", "192.168.100.200", "555 123 456", "1,2,3", "1.2.3", "12,34.5"] {
        let read = rows(log(format!("ts;v\n1;2,5\n2;2,5\n3;{code}\n"), &[]));
        assert_eq!(read[2].get_str("v_text").unwrap(), code);
    }
}

#[test]
fn an_existing_collection_takes_its_fields_in_other_spellings() {
    let (spec, none) = (ReadingsSpec::default(), ImportOptions::default());
    for text in ["Device ID,TIMESTAMP\na,1718452800\n", "device_id,Date,Time\na,2024-06-15,12:00\n"]
    {
        let import = Import::from_bytes("it", text.into(), &none, Destination::Readings(&spec));
        assert_eq!(rows(drain(import)), [doc! { "deviceId": "a", "timestamp": noon() }]);
    }
}

#[test]
fn compressed_streams_may_be_joined_and_one_that_is_cut_off_is_an_error() {
    let rest: String = (2..30_000).map(|time| format!("{time},{}\n", time * 7919)).collect();
    for (pack, name) in [(gzip as fn(&[u8]) -> Vec<u8>, "pump.csv.gz"), (zstd, "pump.csv.zst")] {
        let packed = [pack(b"ts,v\n1,2\n"), pack(rest.as_bytes())].concat();
        let whole = rows(file(name, &packed, &[]));
        assert_eq!((whole.len(), whole[0].get_str("deviceId").unwrap()), (29_999, "pump"));
        let cut = file(name, &packed[..packed.len() * 3 / 4], &[]);
        assert!(cut.error.contains("cut off") && cut.rejections.is_empty(), "{}", cut.error);
        assert!(cut.rows.len() > 1 && whole.starts_with(&cut.rows));
    }
}

#[test]
fn a_body_is_expanded_only_as_far_as_it_is_taken() {
    let line = format!("{{\"device\":1,\"ts\":1,\"note\":\"{}\"}}\n", "x".repeat(1000));
    let gigabytes = zstd(line.repeat(1000).as_bytes()).repeat(10_000);
    let none = ImportOptions::default();
    let import = Import::from_bytes("it", gigabytes.into(), &none, Destination::New).unwrap();
    let sizes: Vec<_> = import.parts().take(3).map(|part| part.unwrap().rows.len()).collect();
    assert!(sizes.len() == 3 && sizes.iter().all(|size| (1..2000).contains(size)), "{sizes:?}");
}

#[test]
fn binary_formats_and_line_protocol_are_told_from_their_content() {
    let row = doc! { "device": "a", "ts": noon(), "v": 2.5 };
    let dump = row.to_vec().unwrap().repeat(3);
    assert_eq!(rows(body(gzip(&dump), &[])), [row.clone(), row.clone(), row.clone()]);
    let cut = body(&dump[..dump.len() - 1], &[]);
    assert_eq!((cut.rows.len(), cut.rejections[0].0), (2, 3));

    let container = avro(5000);
    let read = rows(body(&container, &[]));
    assert_eq!((read.len(), &read[0]), (5000, &row));
    assert!(body(&container[..container.len() - 9], &[]).error.contains("cut off"));

    let lines = "# dump\ncpu,rack=7,host=a idle=97.5,s=\"a\nb\" 1718452800000000000\ncpu idle\n";
    let read = body([lines, &"cpu,host=b idle=1 1718452800000000000\n".repeat(3)].concat(), &[]);
    let devices: Vec<_> = read.rows.iter().map(|row| row.get_str("deviceId").unwrap()).collect();
    assert_eq!(devices[..2], ["cpu,host=a,rack=7", "cpu,host=b"]);
    assert_eq!((devices.len(), read.rejections[0].0), (4, 4));

    let wrapped = r#"{"device": "a", "data": [{"ts": 1718452800, "v": 2.5}]}"#;
    assert_eq!(rows(body(wrapped, &[("unwind", "data")])), [row]);
    assert!(body(b"PK\x03\x04\x14\0", &[]).error.contains("workbook"));
}

/// A random table in a random dialect, and the rows that it stands for.
fn table(random: &mut StdRng) -> (Vec<u8>, Vec<Document>) {
    let separator = *[",", ";", "\t", "|"].choose(random).unwrap();
    let (point, group) =
        *[(".", ""), (",", ""), (".", ","), (",", "."), (",", "\u{a0}")].choose(random).unwrap();
    let days = ["%F", "%d/%m/%Y", "%-m/%-d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%b %-d, %Y"];
    let day = *days.choose(random).unwrap();
    let clock = *["%T", "%H.%M.%S", "%I:%M:%S %p", "%-H:%M"].choose(random).unwrap();
    let [is_split, quotes_all, has_title, has_units, has_spare, is_stated] =
        std::array::from_fn(|_| random.random_bool(0.4));
    let line = |cells: [&str; 6]| {
        let time = [cells[1], cells[2]].join(" ");
        let mut cells = cells.to_vec();
        if !is_split {
            cells.splice(1..3, [time.trim()]);
        }
        cells.extend(has_spare.then_some(""));
        let cell = |cell: &&str| match quotes_all || cell.contains(separator) || cell.contains('"')
        {
            true => format!("\"{}\"", cell.replace('"', "\"\"")),
            false => cell.to_string(),
        };
        cells.iter().map(cell).collect::<Vec<_>>().join(separator)
    };
    let mut lines = Vec::from_iter(is_stated.then(|| format!("sep={separator}")));
    if has_title {
        lines.extend(
            ["# Exported 2024-07-01, by \"Ann\"", "Roof report, week 24", ""].map(String::from),
        );
    }
    let time = if is_split { ["Date", "Time"] } else { ["timestamp", ""] };
    lines.push(line(["sensor_id", time[0], time[1], "Temp, °C", "count", "note"]));
    lines.extend(has_units.then(|| line(["", "", "", "°C", "-", ""])));
    let mut rows = Vec::new();
    for index in 0..random.random_range(1..12) {
        let local = civil::date(2024, 6, 13 + index).at(random.random_range(0..24), 30, 0, 0);
        let instant = jiff::tz::Offset::UTC.to_timestamp(local).unwrap().as_millisecond();
        let device = *["007", "é-1"].choose(random).unwrap();
        let (whole, hundredths) = (random.random_range(-9999..9999), random.random_range(0..100));
        let count = random.random_range(0..5000);
        let note = *["ok", "a, b; c|d", "5\" pipe", "NA", ""].choose(random).unwrap();
        let grouped = |number: i32| match number.abs() {
            ..1000 => number.to_string(),
            size => format!("{}{group}{:03}", number / 1000, size % 1000),
        };
        let value = format!("{}{point}{hundredths:02}", grouped(whole));
        let (day, clock) = (local.strftime(day).to_string(), local.strftime(clock).to_string());
        // Between commas, one column's decimal comma does not settle another's.
        let digits =
            if separator == "," && group == "." { count.to_string() } else { grouped(count) };
        lines.push(line([device, &day, &clock, &value, &digits, note]));
        lines.extend(random.random_bool(0.1).then(|| line([""; 6])));
        let value: f64 = format!("{whole}.{hundredths:02}").parse().unwrap();
        let mut row = doc! {
            "sensor_id": device, "timestamp": DateTime::from_millis(instant), "Temp, °C": value,
            "count": count,
        };
        row.extend((!["NA", ""].contains(&note)).then(|| ("note".to_owned(), Bson::from(note))));
        rows.push(row);
    }
    let end = *["\n", "\r\n", "\r"].choose(random).unwrap();
    let text = lines.join(end) + if random.random() { end } else { "" };
    let marked = format!("\u{feff}{text}");
    let bytes = match random.random_range(0..6) {
        0 => marked.into_bytes(),
        1 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => text.into_bytes(),
    };
    ([gzip, zstd, <[u8]>::to_vec, <[u8]>::to_vec].choose(random).unwrap()(&bytes), rows)
}

#[test]
fn a_table_reads_the_same_in_any_dialect() {
    for seed in 0..600 {
        let (bytes, expected) = table(&mut StdRng::seed_from_u64(seed));
        let outcome = body(&bytes, &[]);
        let is_same = outcome.rows == expected && outcome.rejections.is_empty();
        assert!(is_same, "seed {seed}: {outcome:?}\n{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn damaged_files_and_any_bytes_give_rows_or_a_reason() {
    let others = [
        avro(3),
        doc! { "device": 1, "ts": noon(), "a": { "b": [1] } }.to_vec().unwrap().repeat(2),
        b"cpu,host=a idle=1.5,s=\"x\" 1718452800\ncpu,host=b n=2i 1718452801\n".to_vec(),
        b"[{\"device\":1,\"ts\":\"15/06/24 1:00 PM\"},\n{\"device\":2,\"ts\":{\"$date\":1}}]"
            .to_vec(),
    ];
    let flags: [Flags<'_>; 6] = [
        &[],
        &[],
        &[("plain", "true"), ("header-line", "2")],
        &[("time-format", "excel"), ("device", "a")],
        &[("encoding", "shift_jis"), ("date-order", "mdy"), ("header-line", "0")],
        &[("input-format", "bson")],
    ];
    let (mut read, mut refused) = (0, 0);
    for seed in 0..2000 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut bytes = match seed % 4 {
            0 => (0..random.random_range(1..40)).map(|_| random.random()).collect(),
            1 => others.choose(random).unwrap().clone(),
            _ => table(random).0,
        };
        for _ in 0..random.random_range(1..5) {
            let start = random.random_range(0..=bytes.len());
            let end = bytes.len().min(start + random.random_range(0..4));
            let mark = *b"\",;\t\r\n#.:/-0\0\xff\xc3{[".choose(random).unwrap();
            bytes.splice(
                start..end,
                [mark, random.random()].into_iter().take(random.random_range(0..3)),
            );
        }
        let outcome = body(&bytes, flags.choose(random).unwrap());
        assert!(outcome.error.is_empty() || outcome.error.contains("the body"), "{outcome:?}");
        assert!(outcome.rejections.iter().all(|(line, why)| *line > 0 && !why.is_empty()));
        read += outcome.rows.len();
        refused += outcome.rejections.len() + usize::from(!outcome.error.is_empty());
    }
    assert!(read > 500 && refused > 500, "{read} rows, {refused} refusals");
}

#[test]
fn data_is_never_skipped_as_a_title_a_header_or_a_comment() {
    let hours = |from: u32, to: u32, rest: &str| -> String {
        (from..to).map(|hour| format!("2024-06-15 {hour:02}:00,{rest}\n")).collect()
    };
    let widened =
        log(format!("time,a\n{}time,a,b\n{}", hours(0, 3, "1"), hours(3, 20, "1,2")), &[]);
    assert!(widened.error.contains("--header-line 5"), "{widened:?}");
    for first in [",1", "ERR,1", "NA,NA"] {
        assert_eq!(rows(log(hours(0, 1, first) + &hours(1, 5, "2,1"), &[])).len(), 5, "{first}");
    }
    let short = log("v,time,w\n1,2024-06-15 09:00,1\n#N/A,2024-06-15 10:00\n#end\n", &[]);
    assert_eq!(rows(short).len(), 2);
}

#[test]
fn what_could_be_misread_is_asked_about() {
    let yearly: String = (18..25).map(|year| format!("31.12.{year},1\n")).collect();
    assert!(log(format!("date,v\n{yearly}"), &[]).error.contains("--date-order"));
    let table = "time,v\n2024-06-15T14:00,1\n2024-06-15T15:00,2\n";
    let station = "latitude,utc_offset_seconds,timezone\n52.5,7200,Europe/Berlin\n\n";
    assert!(log(format!("{station}{table}"), &[]).error.contains("--timezone"));
    for title in ["# UTC offset: +02:00", "# Times are in GMT+02:00"] {
        let first = rows(log(format!("{title}\n{table}"), &[])).remove(0);
        assert_eq!(first.get_datetime("time").unwrap().timestamp_millis(), 1_718_452_800_000);
    }
    let decimal = rows(log("device,ts\n1.1,1718452800\n1.10,1718452800\n", &[]));
    assert_eq!(decimal[1].get_str("device").unwrap(), "1.10");
}

#[test]
fn a_repeated_hour_allows_for_duplicates_and_newest_first() {
    let minutes = |clocks: &str| {
        let text: String = clocks.split(' ').map(|it| format!("2024-10-27 {it},1\n")).collect();
        let outcome = log(format!("time,v\n{text}"), &[("timezone", "Europe/Brussels")]);
        let minute = |row: &Document| {
            (row.get_datetime("time").unwrap().timestamp_millis() - 1_729_987_200_000) / 60_000
        };
        (Vec::from_iter(outcome.rows.iter().map(minute)), outcome.rejections.len())
    };
    assert_eq!(minutes("01:00 02:00 02:00 03:00"), (vec![-60, 0, 60, 120], 0));
    assert_eq!(minutes("01:30 02:00 02:00 02:30 02:00 02:30"), (vec![-30, 0, 0, 30, 60, 90], 0));
    assert_eq!(minutes("03:00 02:30 02:00 02:30 02:00 01:30"), (vec![120, 90, 60, 30, 0, -30], 0));
    assert_eq!(minutes("02:30 02:00 02:30 02:00").1, 1);
}

#[test]
fn a_time_in_several_columns_is_joined() {
    let spec = ReadingsSpec::default();
    for (names, cells, time) in [
        ("date,hour", "2024-06-15,7", "07:00:00"),
        ("date,hr", "14/06/2024,24.0", "00:00:00"),
        ("date,hour,min", "20240615,7,5", "07:05:00"),
        ("Year,Month,Day,Hour,Minute,Second", "2024,6,15,17,5,9", "17:05:09"),
        ("date,hour,mins", "2024-06-15,7,5", "07:05:00"),
        ("date,hour,mn,sec", "2024-06-15,7,5,9.25", "07:05:09.25"),
        ("date,time,second", "2024-06-15,12:00,7", "12:00:07"),
        ("date,hh,mm,ss", "2024-06-15,7,5,9", "07:05:09"),
        ("date,time,millisecond", "2024-06-15,12:00:07,25", "12:00:07.025"),
        ("timestamp,Millisecond", "2024-06-15 12:00:07,250", "12:00:07.250"),
        ("timestamp,millisecond", "2024-06-15T14:00:07+02:00,5", "12:00:07.005"),
        ("timestamp,millisecond", "1718452807,50", "12:00:07.050"),
        ("date,Hour Ending", "2024-06-15,7", "07:00:00"),
        ("date,time", "2024-06-15,1970-01-01 10:00:00", "10:00:00"),
        ("year,month,day", "2024,6,15", "00:00:00"),
        ("year,month,day,hour", "24,6,15,7", "07:00:00"),
        ("YY,MM,DD,hh,mm", "24,06,15,07,05", "07:05:00"),
        ("DD,MM,YYYY", "15,6,2024", "00:00:00"),
        ("MM,DD,YYYY", "6,15,2024", "00:00:00"),
        ("YYYY,MM,DD,HH,MI,SS", "2024,06,15,07,05,09", "07:05:09"),
        ("date,hour,ampm", "2024-06-15,12,am", "00:00:00"),
        ("Date,Time,AM/PM", "6/15/2024,1:30:00,PM", "13:30:00"),
        ("timestamp,half", "2024-06-15 01:00,PM", "13:00:00"),
        ("Date,Time", "2024-06-15,1899-12-30 10:00:00", "10:00:00"),
        ("Date,Time", "6/15/2024 0:00,12/30/1899 1:00 PM", "13:00:00"),
    ] {
        let text = format!("deviceId,{names},v\na,{cells},1\n");
        let time = at(&format!("2024-06-15T{time}Z"));
        let expected = [doc! { "deviceId": "a", "timestamp": time, "v": 1 }];
        assert_eq!(rows(log(&text, &[])), expected, "{text}");
        assert_eq!(rows(log(&text, &[("time-field", "timestamp")])), expected, "{text}");
        let into = Destination::Readings(&spec);
        assert_eq!(
            rows(drain(Import::from_bytes("it", text.into(), &options(&[]), into))),
            expected
        );
    }
    let read = rows(log("YY,MM,DD\n5,6,15\n", &[]));
    assert_eq!(read[0].get("timestamp"), Some(&at("2005-06-15T00:00:00Z").into()));
    let pattern = [("time-format", "%d%m%Y %H %M")];
    let read = rows(log("date,hour,minute\n15062024,12,0\n", &pattern));
    assert_eq!(read[0].get("timestamp"), Some(&noon().into()));
}

#[test]
fn columns_that_only_look_like_parts_of_the_time_are_kept() {
    for (text, kept) in [
        ("date,hour,min,max\n2024-06-15,12,3,9\n", "min"),
        ("date,hour,mm\n2024-06-15,12,3\n", "mm"),
        ("time,v\n1970-01-01 00:00:05,1\n", "time"),
        ("date,hr\n2024-06-15,62\n", "hr"),
        ("date,hour,ts\n2024-06-15,8,1718452800\n", "hour"),
        ("time,shift\n2024-06-15 02:00,PM\n2024-06-15 22:00,PM\n", "shift"),
    ] {
        assert!(rows(log(text, &[]))[0].contains_key(kept), "{text}");
    }
}

#[test]
fn a_time_whose_parts_cannot_be_joined_is_asked_about() {
    for (text, field, words) in [
        (r#"{"time": "2024-06-15 01:00", "half": "PM"}"#, "time", "AM or PM"),
        (r#"{"date": "2024-06-15", "hour": 7}"#, "date", "time of day"),
        ("date,hour\n2024-06-15,0100\n", "date", "time of day"),
        ("date,Minute (UTC)\n2024-06-15,90\n", "date", "time of day"),
        ("Time,v\n1899-12-30 10:00:00,1\n", "Time", "day zero"),
    ] {
        for flags in [&[][..], &[("time-field", field)]] {
            let outcome = log(text, flags);
            assert!(outcome.error.contains(words), "{outcome:?}");
        }
    }
    let text = "date,hour,part,v\n2024-06-15,1,0,5\n2024-06-15,1,20,6\n2024-06-15,1,40.0,7\n";
    assert!(log(text, &[]).error.contains("differ in \"part\""));
    for flag in [("device-field", "part"), ("time-field", "timestamp")] {
        assert_eq!(rows(log(text, &[flag])).len(), 3);
    }
    let pings = |hosts: [u8; 3]| {
        let row = |(ms, host)| format!("{host},2024-06-15 12:00:00,{ms}\n");
        format!(
            "sensor,time,ms\n{}",
            [0, 250, 500].into_iter().zip(hosts).map(row).collect::<String>()
        )
    };
    assert!(log(pings([1, 1, 1]), &[]).error.contains("differ in \"ms\""));
    assert!(rows(log(pings([1, 2, 3]), &[]))[0].contains_key("ms"));
    assert!(log("date,hour\n45458,7\n", &[("time-format", "excel")]).error.contains("whole days"));
}

#[test]
fn packed_dates_and_a_unit_in_the_name_are_read() {
    for (text, time) in [
        ("date,v\n20240615,1\n", "2024-06-15T00:00:00Z"),
        ("time,v\n240615230000,1\n240616000000,2\n", "2024-06-15T23:00:00Z"),
        ("time,v\n150624230000,1\n160624000000,2\n", "2024-06-15T23:00:00Z"),
        ("time_ms,v\n1500,1\n", "1970-01-01T00:00:01.5Z"),
        ("Time (µs),v\n2000,1\n", "1970-01-01T00:00:00.002Z"),
        ("time_ms,v\n1718452800000,1\n", "2024-06-15T12:00:00Z"),
    ] {
        assert_eq!(rows(log(text, &[]))[0].values().next(), Some(&at(time).into()), "{text}");
    }
}

#[test]
fn a_message_from_a_wrong_clock_is_stored() {
    let (spec, text) = (ReadingsSpec::default(), r#"{"deviceId": "a", "timestamp": 45458}"#);
    let import = Import::from_bytes("it", text.into(), &options(&[]), Destination::Readings(&spec));
    assert_eq!(rows(drain(import)).len(), 1);
}

#[test]
fn thousands_grouped_by_the_decimal_mark_are_asked_about() {
    let table = |cells: [&str; 3]| format!("ts;t;v\n1;2,6;{}\n", cells.join("\n2;2,5;"));
    let grouped = table(["1,360", "948", "955"]);
    assert!(log(&grouped, &[]).error.contains("--decimal comma"));
    assert_eq!(rows(log(&grouped, &[("decimal", "comma")]))[0].get("v"), Some(&1.36.into()));
    for cells in [["1,360", "1,292", "2"], ["1,360", "999", "999"], ["1,360", "948", "0,5"]] {
        assert_eq!(rows(log(table(cells), &[]))[0].get("v"), Some(&1.36.into()));
    }
}

#[test]
fn full_width_digits_are_numbers() {
    let read = rows(log("ts,a,b,c\n1,１３６０,－２．５,００７\n", &[]));
    let values: Vec<_> = read[0].values().skip(1).take(3).cloned().collect();
    assert_eq!(values, [1360.into(), (-2.5).into(), Bson::from("００７")]);
}

/// One field of each row, with null where it is missing.
fn column(rows: &[Document], name: &str) -> Bson {
    rows.iter().map(|row| row.get(name).cloned().unwrap_or(Bson::Null)).collect()
}

/// A table with these cells in a column, a minute apart.
fn with_cells(name: &str, cells: &[&str]) -> String {
    let row = |(minute, cell)| format!("{},{cell},1\n", 1_718_452_800 + 60 * minute);
    format!("ts,{name},other\n{}", cells.iter().enumerate().map(row).collect::<String>())
}

#[test]
fn a_column_of_codes_is_all_text() {
    for (name, cells) in [
        ("probe", &["0A1B2C3D", "450012E4", "77E10203", "12345678"][..]),
        ("probe", &["450012E4", "77E10203"]),
        ("area", &["01067", "10115", "80331"]),
        ("firmware", &["1.10", "1.9", "1.9b"]),
        ("build", &["1.2.3", "1.10", "1.2.4"]),
        ("build", &["1.10", "1.2.1", "1.1", "1.1", "1.1"]),
        ("fw", &["1.10", "1.1"]),
        ("note", &["door open", "42", "true", "unknown", "door shut"]),
    ] {
        let read = rows(log(with_cells(name, cells), &[]));
        assert_eq!(column(&read, name), cells.iter().copied().collect(), "{cells:?}");
    }
}

#[test]
fn text_in_a_column_of_numbers_is_kept_apart() {
    let cells = ["unavailable", "unknown", "---", "20.5", "#DIV/0!", "I/O Timeout", "1e3"];
    let outcome = log(with_cells("v", &cells), &[]);
    assert!(outcome.notes.contains("missing") && outcome.notes.contains("\"v_text\""));
    let read = rows(outcome);
    assert_eq!(column(&read, "v"), bson!([null, null, null, 20.5, null, null, 1000.0]));
    assert_eq!(column(&read, "v_text"), bson!([null, null, null, null, null, "I/O Timeout", null]));
    let read = rows(log(with_cells("rpm", &["1450", "E101", "1460"]), &[]));
    assert_eq!(column(&read, "rpm"), bson!([1450, null, 1460]));
    let read = rows(log(with_cells("v", &["Fehler", "Fehler", "7"]), &[]));
    assert_eq!(column(&read, "v"), bson!([null, null, 7]));
}

#[test]
fn each_series_of_a_narrow_table_keeps_its_type() {
    for names in ["entity_id", "metric"] {
        let text = format!(
            "{names},ts,value\nlamp,1,on\nhall,1,21\nlamp,2,off\nhall,2,unavailable\nlamp,3,on\n"
        );
        let read = rows(log(text, &[]));
        assert_eq!(column(&read, "value"), bson!(["on", 21, "off", null, "on"]), "{names}");
    }
    let notes = log("device,ts,what,v\na,1,t,20\na,1,rh,40\n", &[]).notes;
    assert!(notes.contains("--device-field \"device\" --device-field \"what\""), "{notes}");
}

#[test]
fn the_last_row_of_a_long_file_counts_towards_types_and_encoding() {
    let mut cells = vec!["12345678"; 40_000];
    cells.push("1234ABCD");
    let text = with_cells("probe", &cells);
    let device = [("device", "a")];
    for outcome in [log(&text, &[]), log(gzip(text.as_bytes()), &[]), body(&text, &device)] {
        assert_eq!(rows(outcome)[0].get_str("probe").unwrap(), "12345678");
    }
    let damaged = [text.as_bytes(), b"1818452800,\xa3\xf3d\x9f,1\n"].concat();
    for refused in [log(&damaged, &[]), body(&damaged, &device)] {
        assert!(refused.error.contains("line 40003") && refused.error.contains("--encoding"));
        assert_eq!(refused.rows, []);
    }
    let read = rows(log(&damaged, &[("encoding", "windows-1250")]));
    assert_eq!(read[40_001].get_str("probe").unwrap(), "Łódź");
    let rest = log(&damaged, &[("encoding", "utf-8")]);
    assert_eq!((rest.rows.len(), rest.rejections[0].0), (40_001, 40_003));
}

#[test]
fn an_encoding_is_never_guessed() {
    let unmarked: Vec<_> = "ts,v\n1,2\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (text, flags) in [
        (&unmarked[..], &[][..]),
        (b"{\"ts\": 1, \"v\": \"\xb0C\"}", &[]),
        (b"ts,v\n1,\x81 \n", &[("encoding", "shift_jis")]),
    ] {
        let refused = log(text, flags);
        assert!(refused.error.contains("--encoding") && refused.rows.is_empty(), "{refused:?}");
    }
    assert_eq!(rows(log(unmarked, &[("encoding", "utf-16le")])).len(), 1);
    let marked = rows(log("\u{feff}ts,v\n1,é\n", &[("encoding", "windows-1250")]));
    assert_eq!(marked[0].get_str("v").unwrap(), "é");
}

#[test]
fn short_rows_row_names_and_repeated_names_are_read() {
    let expected = [doc! { "time": noon(), "a": 1, "deviceId": "log" }];
    for text in [
        "time;a;b;c\n2024-06-15 12:00;1\n",
        "time;a;b;c\n2024-06-15 12:00;1",
        "\"time\",\"a\"\n\"1\",\"2024-06-15 12:00\",1\n",
        "\"time\" \"a\"\n\"1\" \"2024-06-15 12:00\" 1\n",
        "\"time\",\"a\"\n\"1\",1718452800,1\n",
        "time\ta\nfirst\t2024-06-15 12:00\t1\n",
        "\"\",\"time\",\"a\"\n\"1\",2024-06-15 12:00,1\n",
    ] {
        assert_eq!(rows(log(text, &[])), expected, "{text}");
    }
    let cut = log("ts,a,b\n1,10,20\n2,10,20\n3,1", &[]);
    assert_eq!((cut.rows.len(), cut.rejections[0].0), (2, 4));
    let twice = rows(log("ts,T,T,T_2\n1,1,2,3\n", &[]));
    assert_eq!(Vec::from_iter(twice[0].keys()), ["ts", "T", "T_3", "T_2", "deviceId"]);
}

#[test]
fn nul_bytes_from_a_power_cut_cost_only_the_row_that_they_cut() {
    for (header, row) in [("device,ts,v\n", "a,1718452800,25\n"), ("", "{\"device\":1,\"ts\":1}\n")]
    {
        let nuls = "\0".repeat(50);
        let whole = rows(log(format!("{header}{row}{nuls}{row}{nuls}"), &[]));
        assert_eq!((whole.len(), &whole[0]), (2, &whole[1]));
        let cut = log(format!("{header}{row}{}{nuls}{row}", &row[..row.len() - 2]), &[]);
        assert_eq!((cut.rows, cut.rejections.len()), (whole, 1));
    }
}

#[test]
fn columns_may_be_set_apart_by_spaces() {
    for (text, names) in [
        ("timestamp t rh\n2024-06-15T12:00:00Z 20.5 40\n", ["timestamp", "t", "rh"]),
        ("# timestamp t rh\n2024-06-15 12:00:00 20.5 40\n", ["timestamp", "t", "rh"]),
        ("Date Time t rh\n15/06/2024 12:00 PM 20.5 40\n", ["timestamp", "t", "rh"]),
        (
            "Roof, raw\n  time              Air Temp  rh\n  ----------------  --------  --\n  2024-06-15 12:00      20,5  40\n",
            ["time", "Air Temp", "rh"],
        ),
        (
            "time              Air Temp  rh\n2024-06-15 12:00      20.5  40\n",
            ["time", "Air Temp", "rh"],
        ),
        (
            "#YY  MM DD hh mm ATMP  RH WVHT\n#yr  mo dy hr mn degC   %    m\n2024 06 15 12 00 20.5  40   MM\n2024 06 15 12 10 20.5  40  1.5\n",
            ["timestamp", "ATMP", "RH"],
        ),
        (
            "name: air\ntime                t    rh\n----                -    --\n1718452800000000000 20.5 40\n",
            ["time", "t", "rh"],
        ),
        ("Roof\n1718452800 20.5 40\n", ["column1", "column2", "column3"]),
        ("2024-06-15 12:00   20.5   40\n", ["column1", "column2", "column3"]),
    ] {
        let read = rows(log(text, &[]));
        let expected = doc! { names[0]: noon(), names[1]: 20.5, names[2]: 40, "deviceId": "log" };
        assert_eq!(read[0], expected, "{text}");
    }
    let gaps = "ts             °C    rh\n1718452800   20.5    40\n1718452860           41\n1718452920    9.5\n";
    let read = rows(log(gaps, &[]));
    assert_eq!(
        (column(&read, "°C"), column(&read, "rh")),
        (bson!([20.5, null, 9.5]), bson!([40, 41, null]))
    );
}

#[test]
fn a_time_in_an_unknown_spelling_is_refused_until_its_pattern_is_given() {
    for (names, cells, pattern) in [
        ("time", "15-Okt-2024 12:00", "%d-%b-%Y %H:%M"),
        ("time", "15 octobre 2024 12:00", "%d %B %Y %H:%M"),
        ("time", "2024-10-15 14:00 CEST", "%Y-%m-%d %H:%M %Z"),
        ("Datum,Uhrzeit", "15-Okt-2024,12:00", "%d-%b-%Y %H:%M"),
        ("date,time", "2024-10-15,14:00 CEST", "%Y-%m-%d %H:%M %Z"),
    ] {
        let text = format!("{names},v\n{cells},1\n");
        let refused = log(&text, &[]);
        assert!(refused.error.contains("--time-format") && refused.rows.is_empty(), "{refused:?}");
        let read = rows(log(&text, &[("time-format", pattern)]));
        assert_eq!(read[0].values().next(), Some(&at("2024-10-15T12:00:00Z").into()), "{text}");
    }
}

#[test]
fn a_date_takes_the_time_of_day_beside_it() {
    let both = |first, second| [("time-field", first), ("time-field", second)];
    for (text, flags) in [
        ("DATE (DD/MM/YYYY),PST,v\n15/06/2024,04:00,1\n", &[][..]),
        ("Date,UTC,v\n15 06 2024,12:00,1\n", &[]),
        ("timestamp,tz_cd,v\n2024-06-15 08:00,EDT,1\n", &[]),
        ("Date,Sample Time,v\n2024-06-15,12:00,1\n", &[]),
        ("Dato,v,Kl\n2024-06-15,1,12:00\n2024-06-15,1,12:10\n2024-06-15,1,12:20\n", &[]),
        ("day,from,to\n2024-06-15,11:45,12:00\n", &both("day", "to")),
        ("day,from,to\n2024-06-15,11:45,12:00\n", &both("to", "day")),
        ("d,hhmm\n20240615,1200\n20240616,5\n", &both("d", "hhmm")),
    ] {
        assert_eq!(rows(log(text, flags))[0].get("timestamp"), Some(&noon().into()), "{text}");
    }
    assert!(log("Date,HE,v\n2024-06-15,1,5\n2024-06-15,2,5\n", &[]).error.contains("\"HE\""));
    let open = "date,sunrise,sunset\n2024-06-15,05:29,21:58\n";
    assert!(log(open, &[]).error.contains("--time-field \"date\" --time-field \"sunrise\""));
    assert_eq!(rows(log(open, &[("time-field", "date")]))[0].get_str("sunrise").unwrap(), "05:29");
    let stated = rows(log("Date (MM/DD/YYYY),v\n06/05/2024,1\n", &[]));
    assert_eq!(stated[0].values().next(), Some(&at("2024-06-05T00:00:00Z").into()));
}

#[test]
fn the_time_field_is_the_one_with_real_times() {
    type Row<'a> = &'a dyn Fn(u64, &str) -> String;
    let lines = |count: u64, row: Row<'_>| -> String {
        (0..count).map(|at| row(at, &format!("\"2024-06-15T12:{at}0:00Z\"")) + "\n").collect()
    };
    let counter = |at: u64| 1_100_000_000 + at * 600_000_000;
    let cases: [(&str, Row<'_>); 8] = [
        ("received_at", &|at, time| {
            format!(
                r#"{{"received_at":{time},"up":{{"received_at":{time},"settings":{{"timestamp":{}}}}}}}"#,
                counter(at)
            )
        }),
        ("seen", &|_, time| format!(r#"{{"time":"0001-01-01T00:00:00Z","seen":{time}}}"#)),
        ("rx.time", &|_, time| format!(r#"{{"timestamp":0,"rx":{{"time":{time}}}}}"#)),
        ("published_at", &|at, time| format!(r#"{{"ts":{},"published_at":{time}}}"#, 5000 + at)),
        ("time", &|at, time| {
            format!(r#"{{"time":{time},"radio":{{"timestamp":{}}}}}"#, counter(at))
        }),
        ("taken", &|_, time| format!(r#"{{"date":"2024-06-15","taken":{time}}}"#)),
        ("ts", &|at, time| {
            format!(r#"{{"ts":{},"received_at":{time}}}"#, 1_500_000_000 + 600 * at)
        }),
        ("time", &|_, time| format!(r#"{{"time":{time},"installed_at":"2020-01-02T10:00:00Z"}}"#)),
    ];
    for (field, row) in cases {
        for count in [1, 4] {
            let outcome = log(lines(count, row), &[]);
            assert!(outcome.notes.contains(&format!("time field is {field:?}")), "{outcome:?}");
        }
    }
    let tied = lines(2, &|_, time| format!(r#"{{"start_time":{time},"end_time":{time}}}"#));
    assert!(log(tied, &[]).error.contains("choose with --time-field"));
}

#[test]
fn a_time_that_was_never_set_yields_to_the_readings_real_one() {
    let spec = ReadingsSpec::default();
    let rome = options(&[("timezone", "Europe/Rome")]);
    for unset in [
        "0",
        "0001-01-01T00:00:00Z",
        "1970-01-01T00:00:05Z",
        "1970-01-01 00:00:00",
        "1980-01-06T00:00:00Z",
        "2000-01-01T00:00:00Z",
        "2000-01-01 00:00:00",
    ] {
        let lines = |line: &dyn Fn(&str) -> String| {
            line("2024-06-15T12:00:00Z").repeat(100) + &line(unset).repeat(3)
        };
        let json = lines(&|time| {
            format!("{{\"deviceId\":1,\"timestamp\":\"{time}\",\"received_at\":1718452800}}\n")
        });
        let table = lines(&|time| format!("1,{time},1718452800\n"));
        for text in [json, format!("deviceId,timestamp,received_at\n{table}")] {
            let import = Import::from_bytes("it", text.into(), &rome, Destination::Readings(&spec));
            let times = column(&rows(drain(import)), "timestamp");
            assert_eq!(times, Bson::from(vec![noon(); 103]), "{unset}");
        }
    }
}

#[test]
fn history_stays_at_the_start_of_a_clock() {
    let start = Bson::from(at("2000-01-01T00:00:00Z"));
    let start = Some(&start);
    assert_eq!(rows(log("time,v\n2000-01-01T00:00:00Z,1\n", &[]))[0].get("time"), start);
    let times = ["1999-12-31 22:00", "1999-12-31 23:00", "2000-01-01 00:00"];
    let archive = times.map(|time| format!("{time},2024-06-15 12:00\n")).concat();
    assert_eq!(rows(log(format!("time,created_at\n{archive}"), &[]))[2].get("time"), start);
}

#[test]
fn line_protocol_merges_only_if_the_device_is_the_whole_series() {
    let lines = "disk,host=a,path=/ used=1 1718452800\ndisk,host=a,path=/home used=2 1718452800\n";
    for (flags, expected) in [
        (&[][..], OnConflict::Merge),
        (&[("device-field", "measurement"), ("device-field", "tags")], OnConflict::Merge),
        (&[("device-field", "host")], OnConflict::Keep),
        (&[("device-field", "tags")], OnConflict::Keep),
        (&[("device-field", "host"), ("on-conflict", "merge")], OnConflict::Merge),
    ] {
        let import = Import::from_bytes("it", lines.into(), &options(flags), Destination::New);
        assert_eq!(import.unwrap().spec().unwrap().on_conflict, expected, "{flags:?}");
    }
}

#[test]
fn a_word_that_may_be_a_value_is_kept() {
    for states in [&["online", "offline", "error", "unknown"][..], &["offline", "error"]] {
        let lines: String = states.iter().map(|state| format!("3,state,{state}\n")).collect();
        let text = format!("ts,metric,value\n1,temp,21.5\n2,temp,unknown\n{lines}");
        let values =
            [21.5.into(), Bson::Null].into_iter().chain(states.iter().map(|&it| it.into()));
        assert_eq!(column(&rows(log(text, &[])), "value"), values.collect());
    }
    let read = rows(log("ts,metric,value\n1,temp,21.5\n2,temp,offline\n2,mode,unknown\n", &[]));
    assert_eq!(column(&read, "value"), bson!([21.5, null, null]));
    assert_eq!(column(&read, "value_text"), bson!([null, "offline", "unknown"]));
    let units = ["1", "°C", "mm", "m"];
    assert_eq!(column(&rows(log(with_cells("unit", &units), &[])), "unit"), bson!(units.to_vec()));
    let read = rows(log(with_cells("v", &["error", "offline", "MM", "7"]), &[]));
    assert_eq!(column(&read, "v"), bson!([null, null, null, 7]));
    assert_eq!(column(&read, "v_text"), bson!(["error", "offline", null, null]));
}

/// Imports a table into the collection that `first` made.
fn after(first: &str, second: &str) -> (Vec<Document>, Outcome) {
    let flags = options(&[("device", "a")]);
    let import =
        Import::from_bytes("it", first.to_owned().into(), &flags, Destination::New).unwrap();
    let spec = import.spec().unwrap().clone();
    let stored = rows(drain(Ok(import)));
    let mut import =
        Import::from_bytes("it", second.to_owned().into(), &flags, Destination::Readings(&spec))
            .unwrap();
    import.match_values(&stored).unwrap();
    (stored, drain(Ok(import)))
}

#[test]
fn a_row_is_the_same_reading_in_files_that_overlap() {
    let mut pairs = Vec::new();
    for (name, june, july) in [
        ("status_code", &["12", "13"][..], &["E101"][..]),
        ("v", &["1.5", "Timeout"], &["E1", "E2", "E3"]),
        ("v", &["\"1,5\""], &["E1", "E2", "E3"]),
        ("probe", &["12345678"], &["450012E4", "0A1B2C3D"]),
        ("area", &["10115"], &["01067"]),
        ("code", &["10", "11"], &["0A", "1F", "2C"]),
        ("v", &["0.4", "<0.1"], &["<0.1", "<0.1", "12.5"]),
        ("x", &["270", "005"], &["090"]),
        ("note", &["open"], &["1", "2", "3"]),
    ] {
        pairs.push((with_cells(name, june), with_cells(name, &[june, july].concat())));
    }
    let narrow = "ts,metric,value\n1,temp,21.5\n2,temp,E101\n3,temp,unknown\n1,rh,unknown\n";
    pairs.push((narrow.into(), format!("{narrow}4,rh,40\n4,door,open\n5,temp,22\n")));
    for (june, both) in &pairs {
        let (stored, again) = after(june, both);
        assert_eq!(rows(again)[..stored.len()], stored, "{both}");
        let (stored, again) = after(both, june);
        let again = rows(again);
        assert_eq!(stored[..again.len()], again, "{both}");
    }
    let (_, codes) = after(&pairs[0].0, &pairs[0].1);
    assert!(codes.notes.contains("\"status_code_text\""), "{codes:?}");
    assert_eq!(column(&rows(codes), "status_code_text"), bson!([null, null, "E101"]));
    let (_, serials) = after(&pairs[3].0, &pairs[3].1);
    assert_eq!(column(&rows(serials), "probe_text"), bson!([null, "450012E4", "0A1B2C3D"]));
}

#[test]
fn padded_measurements_are_numbers_and_padded_codes_are_pointed_out() {
    for (name, cells, expected) in [
        ("wind_dir", &["005", "090", "270"][..], bson!([5, 90, 270])),
        ("x", &["005", "090", "270"], bson!([5, 90, 270])),
        ("temp", &["-05", "12"], bson!([-5, 12])),
        ("Meter (kWh)", &["00012345"], bson!([12345])),
    ] {
        assert_eq!(column(&rows(log(with_cells(name, cells), &[])), name), expected);
    }
    for (name, cells) in [
        ("error", &["005", "090", "270"][..]),
        ("x", &["007", "007"]),
        ("area", &["01067", "10115"]),
        ("probe", &["450012E4"]),
        ("status_code", &["12", "E101"]),
    ] {
        let outcome = log(with_cells(name, cells), &[]);
        assert!(outcome.notes.contains(&format!("{name:?} is stored as text")), "{outcome:?}");
        assert_eq!(column(&rows(outcome), name), cells.iter().copied().collect());
    }
}

#[test]
fn two_json_fields_are_joined() {
    let expected = [doc! { "timestamp": noon(), "device": "a", "v": 1 }];
    for (text, pattern) in [
        (r#"{"device": "a", "d": "2024-06-15", "t": "12:00:00", "v": 1}"#, None),
        (r#"[{"t":"12:00 PM","device":"a","v":1 , "d" : "15/06/2024" }]"#, None),
        (r#"{"d":20240615,"t":1200,"device":"a","v":1}"#, None),
        (r#"{"d":"15-Jun-2024","t":"12h00","device":"a","v":1}"#, Some("%d-%b-%Y %Hh%M")),
    ] {
        for [first, second] in [["d", "t"], ["t", "d"]] {
            let mut flags = vec![("time-field", first), ("time-field", second)];
            flags.extend(pattern.map(|pattern| ("time-format", pattern)));
            assert_eq!(rows(body(text, &flags)), expected, "{text}");
        }
    }
    let flags = [("time-field", "at.d"), ("time-field", "t"), ("device", "a")];
    let text = r#"{"at": {"d": "03/04/2024"}, "t": "12:00", "timestamp": 7}
{"at": {"d": "13/04/2024"}, "t": "12:00"}
{"at": {"d": "14/04/2024"}}"#;
    let outcome = body(text, &flags);
    let time = at("2024-04-03T12:00:00Z");
    let first = doc! { "timestamp": time, "timestamp_2": 7, "at": {}, "deviceId": "a" };
    assert_eq!((&outcome.rows[0], outcome.rows.len(), outcome.rejections[0].0), (&first, 2, 3));
    assert!(body(r#"{"t": "12:00"}"#, &flags).error.contains("no field \"at.d\""));
}

#[test]
fn a_time_column_with_dots_in_its_name_is_not_nested() {
    for (name, stored) in [("Date.Time", "Date_Time"), ("Time..UTC.", "Time__UTC_")] {
        let text = format!("device,{name},Air.Temp\na,2024-06-15 12:00,1\n");
        let expected = [doc! { "device": "a", stored: noon(), "Air.Temp": 1 }];
        for flags in [&[][..], &[("time-field", name)]] {
            let import =
                Import::from_bytes("it", text.clone().into(), &options(flags), Destination::New)
                    .unwrap();
            let spec = import.spec().unwrap().clone();
            assert_eq!(rows(drain(Ok(import))), expected);
            let into = Destination::Readings(&spec);
            let again = Import::from_bytes("it", text.clone().into(), &options(flags), into);
            assert_eq!(rows(drain(again)), expected);
        }
    }
}

#[test]
fn a_date_that_never_changes_for_a_device_is_not_the_time() {
    let lines = |name: &str, rest: &dyn Fn(u64) -> String| -> String {
        let line = |at: u64| {
            let (device, rest) = (1 + at % 2, rest(at));
            format!("{{\"device\":{device},\"{name}\":\"2023-01-0{device}T08:00:00Z\",{rest}}}\n")
        };
        (0..4).map(line).collect()
    };
    for name in ["installed", "boot_time", "created_at"] {
        let timed = lines(name, &|at| format!("\"t\":{}", 1_718_452_800 + 60 * at));
        assert_eq!(rows(log(timed, &[]))[0].get("t"), Some(&noon().into()), "{name}");
        let untimed = lines(name, &|at| format!("\"t\":{at}"));
        assert!(log(&untimed, &[]).error.contains("never changes"), "{name}");
        assert_eq!(rows(log(&untimed, &[("time-field", name)])).len(), 4);
    }
    assert_eq!(rows(log(lines("time", &|at| format!("\"v\":{at}")), &[])).len(), 4);
    assert_eq!(rows(log(lines("taken", &|at| format!("\"metric\":\"m{at}\"")), &[])).len(), 4);
}

#[test]
fn text_with_a_space_does_not_fill_a_blank_cell() {
    let text = "Date       Time      Temp   Hum   Status\n\
                2024-06-15 12:00:00  20.5   40    OK\n\
                2024-06-15 12:01:00         41    LOW BAT\n\
                2024-06-15 12:02:00  21.5   42    OK\n\
                2024-06-15 12:03:00  21.5   43    OK\n";
    let read = rows(log(text, &[]));
    assert_eq!(column(&read, "Temp"), bson!([20.5, null, 21.5, 21.5]));
    assert_eq!(column(&read, "Hum"), bson!([40, 41, 42, 43]));
    assert_eq!(column(&read, "Status"), bson!(["OK", "LOW BAT", "OK", "OK"]));
    let tight = "ts         Temp Hum Status\n\
                 1718452800 20.5 40  OK\n\
                 1718452860      41  LOW BAT\n\
                 1718452920 21.5 42  OK\n\
                 1718452980 21.5 43  OK\n";
    let outcome = log(tight, &[]);
    assert_eq!(column(&outcome.rows, "Hum"), bson!([40, 42, 43]));
    assert_eq!(outcome.rejections[0].0, 3);
}

#[test]
fn numbers_stay_numbers_among_more_markers() {
    for cells in [
        &["4", "<0.1", "<0.1", "< 0.2", "100"][..],
        &["4", "ERR", "ERR", "E-04", "Sensor fault", "Sensor fault", "100"],
        &["4", "E-04", "E-04", "E-04", "100"],
        &["4", "warming up", "warming up", "over range", "100"],
    ] {
        let read = rows(log(with_cells("v", cells), &[]));
        let values: Vec<_> = read.iter().filter_map(|row| row.get("v").cloned()).collect();
        assert_eq!(Bson::from(values), bson!([4, 100]), "{cells:?}");
        assert_eq!(read[3].get_str("v_text").unwrap(), cells[3]);
    }
}

#[test]
fn a_date_is_not_taken_without_an_oddly_spelled_time_beside_it() {
    for (name, clock, pattern) in [
        ("Heure", "12h00", "%F %Hh%M"),
        ("Clock", "12-00-00", "%F %H-%M-%S"),
        ("Prise", "12h00", "%F %Hh%M"),
    ] {
        let text = format!("Date;{name};v\n2024-06-15;{clock};1\n");
        let refused = log(&text, &[]);
        let advice = format!("--time-field \"Date\" --time-field {name:?}");
        assert!(refused.error.contains(&advice), "{refused:?}");
        let flags = [("time-field", "Date"), ("time-field", name), ("time-format", pattern)];
        assert_eq!(rows(log(&text, &flags))[0].get("timestamp"), Some(&noon().into()));
    }
    let refused = log(r#"{"date": "2024-06-15", "hour": 7}"#, &[]);
    assert!(refused.error.contains("--time-field \"date\" --time-field \"hour\""), "{refused:?}");
}

#[test]
fn the_note_on_a_metric_tells_of_overwrites_and_never_names_an_exports_origin() {
    let text = "device,ts,metric,v\na,1,t,20\na,1,rh,40\n";
    assert!(log(text, &[("on-conflict", "merge")]).notes.contains("overwrite each other"));
    assert!(!log(text, &[]).notes.contains("overwrite"));
    let line = |offset| format!("{{\"device\":1,\"ts\":1,\"$sondeOrigin\":\"0/{offset}/0\"}}\n");
    let notes = log([1, 2, 3].map(line).concat(), &[]).notes;
    assert!(notes.contains("device field") && !notes.contains("$sondeOrigin"), "{notes}");
}
