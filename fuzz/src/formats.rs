//! A line of options, then a message or a file.
//!
//! ```text
//! message|plain|unwind=rows|schema=AVRO      any of these after `message`
//! message|pipeline=JSON|proto=TEXT|bare      or these; `proto` is a registry's Protobuf schema
//! influx                                     a body for InfluxDB's write API
//! file|separator=;|date-order=dmy            any flags of `sonde import` after `file`
//! ```

use std::io::Write;
use std::sync::Arc;
use std::{fs, iter};

use anyhow::{Context, Result, ensure};
use apache_avro::types::Value;
use bson::Document;
use flate2::write::GzEncoder;
use sonde_engine::{decode_batch, encode_batch};
use sonde_ingest::{Decoder, Decoding, Envelope, Rejection, Rows, Schema};
use sonde_ingest::{
    Destination, Import, ImportOptions, Measurements, line_protocol, parse_pipeline,
};
use sonde_model::ReadingsSpec;

use crate::Target;
use crate::plant;
use crate::segments::rows;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ingest/tests");
const AVRO: &str = concat!(
    r#"{"type":"record","name":"r","fields":[{"name":"deviceId","type":"string"},"#,
    r#"{"name":"timestamp","type":{"type":"long","logicalType":"timestamp-millis"}},"#,
    r#"{"name":"t","type":["null","float",{"type":"array","items":"r"}]},"#,
    r#"{"name":"d","type":{"type":"bytes","logicalType":"decimal","precision":4,"scale":2}}]}"#,
);
const PROTO: &str = concat!(
    r#"syntax = "proto3"; import "google/protobuf/timestamp.proto"; enum S { OFF = 0; ON = 1; } "#,
    "message R { string deviceId = 1; google.protobuf.Timestamp timestamp = 2; float t = 3; ",
    "repeated R more = 4; map<string, S> states = 5; }",
);
const PROTOBUF: &[u8] =
    b"\0\x0a\x01a\x12\x04\x08\x01\x10\x07\x1d\0\0\xac\x41\x22\0\x2a\x05\x0a\x01k\x10\x01";
const PIPELINE: &str = concat!(
    r#"[{"$match": {"deviceId": {"$ne": 1}}}, {"$set": {"k": "$$key", "x.y": {"$divide": [1, "$site"]}}},"#,
    r#"{"$unset": "rows"}]"#,
);
const FRAME: &[u8] = &[0, 0, 0, 0, 1];
const TIMES: [&str; 6] = [
    "2024-03-31 02:30:00",
    "31/03/2024 2:30 PM",
    "31.03.24 02:30",
    "Mar 31, 2024 02:30:00.5 +01:00",
    "1711852200.25",
    "45382.5",
];

type Options<'a> = Vec<(&'a str, &'a str)>;

pub struct Formats;

impl Target for Formats {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let json = Vec::from_iter(plant::readings().take(3));
        let documents = plant::documents(&plant::lines(&json.join("\n")).collect());
        let bson = documents.iter().map(Document::to_vec).collect::<Result<Vec<_>, _>>()?.concat();
        let array = format!("[{}]", json.join(","));
        let nested = format!(r#"{{"site": 1, "rows": {array}}}"#);
        let csv = |time: &str| format!("deviceId,timestamp,t\na,\"{time}\",1.5\nb,\"{time}\",\n");
        let sheet = "Logger 7\r\n\r\nID;Date;Time;T (°C)\r\n007;13.06.2024;12:00;\"1.234,5\"\r\n";
        let (datum, container) = avro()?;
        let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::none());
        gzip.write_all(csv(TIMES[0]).as_bytes())?;
        let utf16 = iter::once(0xfeff).chain(sheet.encode_utf16()).flat_map(u16::to_le_bytes);

        let mut seeds = Vec::new();
        let mut add = |options: &str, bytes: &[u8]| {
            seeds.push([options.as_bytes(), b"\n", bytes].concat());
        };
        for door in ["message", "file"] {
            for bytes in [json.join("\n").as_bytes(), array.as_bytes(), &bson] {
                add(door, bytes);
                add(&format!("{door}|plain"), bytes);
            }
            add(&format!("{door}|unwind=rows"), nested.as_bytes());
            add(&format!("{door}|time-unit=s"), b"m,site=a\\ b t=1.5,n=2i,s=\"x\",on=t 1718452800");
        }
        add("message", &[FRAME, json[0].as_bytes()].concat());
        add(&format!("message|schema={AVRO}"), &[FRAME, &datum].concat());
        add(&format!("message|proto={PROTO}"), &[FRAME, PROTOBUF].concat());
        add("message|bare", b" +021.50");
        add("influx", b"m,a=1 t=1.5,n=2i 1\n# note\nn\\ 2,b=x s=\"two\nlines\" 2\nm,a=1 t=2\n");
        for door in ["message", "file"] {
            add(&format!("{door}|pipeline={PIPELINE}"), json.join("\n").as_bytes());
            add(
                &format!(
                    "{door}|pipeline=[{{\"$unwind\": \"$rows\"}}, {{\"$replaceWith\": \"$rows\"}}]"
                ),
                nested.as_bytes(),
            );
        }
        add(&format!("file|pipeline={PIPELINE}"), csv(TIMES[0]).as_bytes());
        for bytes in [container, gzip.finish()?, zstd::encode_all(&bson[..], 1)?, utf16.collect()] {
            add("file", &bytes);
        }
        add("file|encoding=latin1|separator=;|header-line=3|decimal=comma", sheet.as_bytes());
        add("file|device=a|time-field=at|time-format=%Y%j %H", b"at\tt\n2024166 12\t1\n");
        for time in TIMES {
            add("file|timezone=Europe/Brussels|date-order=dmy", csv(time).as_bytes());
            add("message", format!(r#"{{"deviceId": 1, "timestamp": "{time}"}}"#).as_bytes());
        }
        for text in texts_of_tests()? {
            add(if text.contains('\n') { "file" } else { "message" }, text.as_bytes());
        }
        Ok(seeds)
    }

    fn run(&mut self, input: &[u8]) -> Result<bool> {
        let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(false) };
        let (line, bytes) = (String::from_utf8_lossy(&input[..end]), &input[end + 1..]);
        let options = line.split('|').map(|it| it.split_once('=').unwrap_or((it, "")));
        match Vec::from_iter(options) {
            options if options[0].0 == "file" => file(options, bytes),
            options if options[0].0 == "influx" => influx(bytes),
            options => message(options, bytes),
        }
    }
}

fn message(options: Options<'_>, bytes: &[u8]) -> Result<bool> {
    let option = |name| options.iter().find(|it| it.0 == name).map(|it| it.1);
    let spec = option("plain").is_none().then(ReadingsSpec::default);
    let Ok(transform) = option("pipeline").map(parse_pipeline).transpose() else {
        return Ok(false);
    };
    let decoding = Decoding {
        transform: transform.flatten(),
        time_unit: option("time-unit").and_then(|unit| unit.parse().ok()),
        unwind: option("unwind").map(String::from),
        ..Decoding::default()
    };
    let mut decoder = Decoder::with(spec.as_ref(), decoding);
    let schema = option("schema")
        .map(|text| ("AVRO", text))
        .or(option("proto").map(|text| ("PROTOBUF", text)));
    if let Some((id, (kind, text))) = decoder.wanted_schema(bytes, &Envelope::default()).zip(schema)
    {
        let schema = Schema::parse(kind, text, &[]).unwrap_or_else(Schema::unusable);
        decoder.add_schema(id, Arc::new(schema));
    }
    // The second time, it meets the fast paths that the first has prepared.
    decoder.message(bytes, &Envelope::default());
    let record = Envelope {
        origin: 1,
        key: Some(b"key"),
        millis: Some(0),
        is_record: true,
        value_field: option("bare").map(|_| "value"),
        ..Envelope::default()
    };
    decoder.message(bytes, &record);
    let decoded = decoder.finish();
    check(spec.as_ref(), &decoded.rows, &decoded.rejections)
}

fn influx(mut text: &[u8]) -> Result<bool> {
    let mut has_rows = false;
    while !text.is_empty() {
        let part =
            Measurements::decode(text, &Decoding::default(), 0, |_| Ok(line_protocol::spec()));
        ensure!(part.bytes > 0, "it makes no progress");
        for measurement in &part.found {
            has_rows |= check(Some(&measurement.spec), &measurement.rows, &part.rejections)?;
        }
        text = &text[part.bytes..];
    }
    Ok(has_rows)
}

fn file(flags: Options<'_>, bytes: &[u8]) -> Result<bool> {
    let mut options = ImportOptions::default();
    if flags[1..].iter().any(|(flag, value)| options.set(flag, value).is_err()) {
        return Ok(false);
    }
    let import = Import::from_bytes("file", bytes.to_vec().into(), &options, Destination::New);
    let Ok(import) = import else { return Ok(false) };
    let (spec, mut has_rows) = (import.spec().cloned(), false);
    for part in import.parts().map_while(Result::ok) {
        has_rows |= check(spec.as_ref(), &part.rows, &part.rejections)?;
    }
    Ok(has_rows)
}

/// A node must accept what was decoded, and each rejection must say why.
fn check(spec: Option<&ReadingsSpec>, decoded: &Rows, rejections: &[Rejection]) -> Result<bool> {
    ensure!(rejections.iter().all(|it| !it.reason.is_empty()), "a rejection has no reason");
    if let (Rows::Readings(batch), Some(spec), false) = (decoded, spec, decoded.is_empty()) {
        let sent = decode_batch(&encode_batch(batch))?;
        sent.validate(spec).context("a node would refuse the readings")?;
        ensure!(rows(&sent).eq(rows(batch)), "the readings change on their way to a node");
    }
    Ok(!decoded.is_empty())
}

/// One record alone, and in a container file.
fn avro() -> Result<(Vec<u8>, Vec<u8>)> {
    let schema = apache_avro::Schema::parse_str(AVRO)?;
    let record = Value::Record(vec![
        ("deviceId".into(), "a".into()),
        ("timestamp".into(), Value::TimestampMillis(1)),
        ("t".into(), Value::Union(1, Value::Float(21.5).into())),
        ("d".into(), Value::Decimal(apache_avro::Decimal::new([4, 210])?)),
    ]);
    let mut writer = apache_avro::Writer::new(&schema, Vec::new())?;
    writer.append_value(record)?;
    let datum = [&[2, b'a', 2, 2][..], &21.5f32.to_le_bytes(), &[4, 4, 210]].concat();
    Ok((datum, writer.into_inner()?))
}

/// The string literals of the decoder's tests that look like data.
fn texts_of_tests() -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(TESTS)? {
        let source = fs::read_to_string(entry?.path()).unwrap_or_default();
        let raw = source.split("r#\"").skip(1).filter_map(|rest| rest.split_once("\"#"));
        texts.extend(raw.map(|(text, _)| text.to_owned()));
        let escaped = source.replace("\\\"", "\0").replace("\\t", "\t").replace("\\r", "\r");
        let quoted = escaped.lines().flat_map(|line| line.split('"').skip(1).step_by(2));
        let data = quoted.filter(|text| text.contains("\\n") || text.contains('='));
        texts.extend(data.map(|text| text.replace("\\n", "\n").replace('\0', "\"")));
    }
    texts.sort();
    texts.dedup();
    Ok(texts)
}
