//! The decoder, from outside: line protocol, Avro, unwinding and the limits.

#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use apache_avro::types::Value;
use apache_avro::writer::datum::GenericDatumWriter;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use jiff::tz::TimeZone;
use rand::prelude::*;
use serde_json::json;
use sonde_ingest::{
    Decoded, Decoder, Decoding, Envelope, MAX_MESSAGE_BYTES, Rejection, Rows, Schema, SchemaId,
    avro_file, line_protocol,
};
use sonde_model::{Batch, MAX_FIELDS, MAX_PATH_BYTES, Precision, ReadingsSpec};

const T: i64 = 1_718_452_800_000_000_000;

fn noon() -> DateTime {
    DateTime::from_millis(T / 1_000_000)
}

fn decoder() -> Decoder {
    Decoder::new(Some(&ReadingsSpec::default()))
}

fn unwinding(spec: Option<&ReadingsSpec>, path: &str) -> Decoder {
    Decoder::with(spec, Decoding { unwind: Some(path.into()), ..Decoding::default() })
}

fn batch(decoder: &mut Decoder, message: impl AsRef<[u8]>) -> (Batch, Vec<Rejection>) {
    decoder.message(message.as_ref(), &Envelope::default());
    let Decoded { rows: Rows::Readings(batch), rejections, .. } = decoder.finish() else {
        panic!()
    };
    (batch, rejections)
}

fn documents(decoder: &mut Decoder, message: impl AsRef<[u8]>) -> (Vec<Document>, Vec<Rejection>) {
    decoder.message(message.as_ref(), &Envelope::default());
    let Decoded { rows, rejections, .. } = decoder.finish();
    match rows {
        Rows::Readings(all) => ((0..all.len()).map(|row| all.document(row)).collect(), rejections),
        Rows::Documents(all) => (all.into_iter().collect(), rejections),
    }
}

/// In order and in type.
#[track_caller]
fn assert_stored(decoder: &mut Decoder, message: impl AsRef<[u8]>, expected: &[Document]) {
    let (stored, rejections) = documents(decoder, message);
    assert_eq!((format!("{stored:?}"), rejections), (format!("{expected:?}"), vec![]));
}

#[track_caller]
fn assert_rejected(decoder: &mut Decoder, message: impl AsRef<[u8]>, cause: &str) {
    let (stored, rejections) = documents(decoder, &message);
    assert_eq!((stored.len(), rejections.len()), (0, 1), "{cause}");
    assert!(rejections[0].reason.contains(cause), "{}", rejections[0].reason);
    assert!(rejections[0].bytes == message.as_ref(), "{cause}");
}

fn json_of(document: &Document) -> Vec<u8> {
    Bson::from(document).into_relaxed_extjson().to_string().into_bytes()
}

fn mutate(original: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=bytes.len());
        match rng.random_range(0..8) {
            0 => bytes.truncate(at),
            1..3 if at < bytes.len() => drop(bytes.remove(at)),
            3..5 if at < bytes.len() => bytes[at] = rng.random(),
            _ => bytes.insert(at, *b"\"\\{}[],:= \n\r\t#.-e0iu\0\x01\x7f\xff".choose(rng).unwrap()),
        }
    }
    bytes
}

/// Damaged copies of a message must give valid rows or rejections, and the same ones again.
fn assert_survives_damage(new: impl Fn() -> Decoder, message: &[u8]) {
    let (rng, mut outcomes) = (&mut StdRng::seed_from_u64(7), [0, 0]);
    let (mut first, mut second) = (new(), new());
    for _ in 0..1500 {
        let damaged = mutate(message, rng);
        let (rows, rejections) = batch(&mut first, &damaged);
        rows.validate(&ReadingsSpec::default()).unwrap();
        outcomes = [outcomes[0] + rows.len(), outcomes[1] + rejections.len()];
        let rows: Vec<_> = (0..rows.len()).map(|row| rows.document(row)).collect();
        let again = documents(&mut second, &damaged);
        assert_eq!(format!("{:?}", (rows, rejections)), format!("{again:?}"));
    }
    assert!(outcomes.iter().all(|&count| count > 20), "{outcomes:?}");
}

#[test]
fn every_spelling_of_a_time_makes_one_reading() {
    let times = [
        json!(1718452800),
        json!(1718452800.0),
        json!(1718452800000i64),
        json!("1718452800000"),
        json!(T),
        json!("2024-06-15 14:00:00+02:00"),
        json!({"$date": "2024-06-15T12:00:00Z"}),
    ];
    let readings = times.map(|time| json!({"deviceId": "a", "timestamp": time, "t": 1}));
    for message in [json!(readings).to_string(), readings.map(|it| it.to_string()).join("\n")] {
        let (rows, _) = batch(&mut decoder(), message);
        assert_eq!(
            (rows.len(), rows.deduplicate(sonde_model::OnConflict::Keep).batch.time),
            (7, vec![T])
        );
    }
}

#[test]
fn a_stated_unit_overrides_a_numbers_size() {
    let decoding = Decoding { time_unit: Some(Precision::Millisecond), ..Decoding::default() };
    let decoder = &mut Decoder::with(Some(&ReadingsSpec::default()), decoding);
    for time in ["1500", "1500.0", "\"1500\"", r#"{"$numberLong":"1500"}"#, r#"{"$date":1500}"#] {
        let message = format!(r#"{{"deviceId":"a","timestamp":{time}}}"#);
        assert_eq!(batch(decoder, message).0.time, [1_500_000_000], "{time}");
    }
    let bson = doc! { "deviceId": "a", "timestamp": 1500 }.to_vec().unwrap();
    assert_eq!(batch(decoder, bson).0.time, [1_500_000_000]);
    assert_eq!(batch(decoder, "m v=1 1500").0.time, [1_500_000_000]);
    assert_rejected(decoder, format!("m v=1 {T}"), "outside the years");
}

#[test]
fn items_take_their_messages_other_fields() {
    let message = doc! {
        "_id": 9, "deviceId": "a", "u\"": "C",
        "in": { "all": [{ "timestamp": noon(), "u\"": "F" }, 7, { "timestamp": noon() }], "x": 1 },
    };
    let own = doc! { "deviceId": "a", "in": { "x": 1 }, "timestamp": noon(), "u\"": "F" };
    let inherited = doc! { "deviceId": "a", "u\"": "C", "in": { "x": 1 }, "timestamp": noon() };
    for bytes in [json_of(&message), message.to_vec().unwrap()] {
        for spec in [Some(&ReadingsSpec::default()), None] {
            let (mut stored, rejections) = documents(&mut unwinding(spec, "in.all"), &bytes);
            assert!(stored.iter_mut().all(|it| it.remove("_id").is_some() == spec.is_some()));
            assert_eq!(format!("{stored:?}"), format!("{:?}", [&own, &inherited]));
            assert_eq!((rejections.len(), rejections[0].item), (1, 1));
            assert_rejected(&mut unwinding(spec, "in.x"), &bytes, "--unwind");
        }
        assert_survives_damage(|| unwinding(Some(&ReadingsSpec::default()), "in.all"), &bytes);
    }
    let decoder = &mut unwinding(Some(&ReadingsSpec::default()), "all");
    let exact = r#"[{"timestamp":1,"deviceId":"a","all":[ { } , {"timestamp":1718452800.123456789}]},{"all":[]}]"#;
    let (rows, rejections) = batch(decoder, exact);
    assert_eq!((rows.time, rejections), (vec![1_000_000_000, T + 123_456_789], vec![]));
    let multiplied = json!({"note": "x".repeat(1 << 16), "all": vec![json!({}); 1 << 10]});
    assert_rejected(decoder, multiplied.to_string(), "64 MiB");
}

const LINES: &str = "# a comment\r\n\
    cpu,rack=7,host=a\\ b idle=97,cores=4i,big=5000000000u,on=t,note=\"x\\\"\ny\" 1718452800000000000\r\n\
    \n\
    cpu,host=a\\ b,rack=7 timestamp=1,tags=2 1718452800\n";

#[test]
fn a_line_is_a_reading_of_its_series() {
    let start = doc! {
        "deviceId": "cpu,host=a\\ b,rack=7", "timestamp": noon(), "measurement": "cpu",
        "tags": { "host": "a b", "rack": "7" },
    };
    let expected = [
        doc! { "idle": 97.0, "cores": 4, "big": 5_000_000_000i64, "on": true, "note": "x\"\ny" },
        doc! { "timestamp_": 1.0, "tags_": 2.0 },
    ];
    let expected = expected.map(|fields| start.clone().into_iter().chain(fields).collect());
    assert_stored(&mut Decoder::new(Some(&line_protocol::spec())), LINES, &expected);
    assert_stored(&mut Decoder::new(None), LINES, &expected);
    let lookalikes = "m,a=1,b=2 v=1 1\nm,a=1\\,b\\=2 v=1 1\nm,deviceId=d v=1 1\nn,deviceId=d v=1 1";
    assert_eq!(batch(&mut decoder(), lookalikes).0.devices.len(), 4);
    assert_survives_damage(decoder, LINES.as_bytes());
}

#[test]
fn lines_fit_a_collection_with_other_fields() {
    let devices = ["site", "meta.id", "tags.rack"].map(String::from).to_vec();
    let spec = ReadingsSpec::new(devices, Some("ts".into()), None, Precision::default()).unwrap();
    let mut decoder = Decoder::new(Some(&spec));
    let record = Envelope { millis: Some(T / 1_000_000), is_record: true, ..Envelope::default() };
    decoder.message(b"m,rack=7,site=x time=1", &record);
    let expected = doc! {
        "site": "x", "meta": { "id": "m,rack=7,site=x" }, "measurement": "m",
        "tags": { "rack": "7", "site": "x" }, "time": 1.0, "ts": noon(),
    };
    assert_stored(&mut decoder, "", &[expected]);
}

#[test]
fn a_bad_line_leaves_its_neighbours() {
    for (line, cause) in [
        ("m v=\"open 1", "invalid line protocol"),
        ("m v=NaN 1", "first field"),
        ("m v=1,w= 1", "invalid line protocol"),
        ("m,a,b=1 v=1 1", "has no value"),
        ("m v,w=1 1", "has no value"),
        ("m,a=1,a=2 v=1 1", "twice"),
        ("m v=99999999999999999999i 1", "invalid line protocol"),
        ("m v=1 1 2", "invalid line protocol"),
        ("m v=1", "no time"),
    ] {
        assert_rejected(&mut decoder(), line, cause);
        let (rows, rejections) =
            batch(&mut decoder(), format!("{line}\nm v=\"x\" 1\n{line}\nm v=1 2"));
        let rejected: Vec<_> = rejections.iter().map(|it| (it.item, &it.bytes[..])).collect();
        assert_eq!((rows.len(), rejected), (2, vec![(0, line.as_bytes()), (2, line.as_bytes())]));
    }
}

#[test]
fn a_lines_numbers_are_read_as_influxdb_reads_them() {
    let line = r#"m.,t=1. a=1.,b.=.5,c=1.e+78,d=-.5E1,s="x=1.,\" .5",e=-2.,f=1E5,u=18446744073709551615u 1"#;
    let (stored, rejections) = documents(&mut Decoder::new(None), line);
    let expected = doc! {
        "deviceId": "m.,t=1.", "timestamp": DateTime::from_millis(1000), "measurement": "m.",
        "tags": { "t": "1." }, "a": 1.0, "b.": 0.5, "c": 1e78, "d": -5.0, "s": "x=1.,\" .5",
        "e": -2.0, "f": 1e5, "u": Bson::Decimal128("18446744073709551615".parse().unwrap()),
    };
    assert_eq!((stored, rejections), (vec![expected], vec![]));
    assert!(line_protocol::looks_like(b"m v=.5 1\n"));
    for line in ["m v=. 1", "m v=1.2. 1", "m v=1.i 1", "m v=1 1."] {
        assert_rejected(&mut decoder(), line, "invalid line protocol");
    }
}

#[test]
fn an_unsigned_counter_keeps_its_digits_among_doubles() {
    let line = |n: &str| format!("{{\"deviceId\":\"a\",\"timestamp\":1,\"n\":{n}}}\n");
    let lines = line("1.5").repeat(40) + &line("18446744073709551615") + &line("1e19");
    let (stored, _) = documents(&mut decoder(), lines);
    assert_eq!(stored[40].get("n"), Some(&Bson::Decimal128(u64::MAX.to_string().parse().unwrap())));
    assert_eq!(stored[41].get("n"), Some(&Bson::Double(1e19)));
}

#[test]
fn a_failed_sensors_nan_costs_no_other_value() {
    let nans = ["nan", "-nan", "NAN", "NaN", "-nan(ind)"].map(|word| (word, f64::NAN));
    let infinities = ["inf", "+Inf", "INF", "Infinity"].map(|word| (word, f64::INFINITY));
    for (word, number) in nans.into_iter().chain(infinities).chain([("-inf", f64::NEG_INFINITY)]) {
        let fields =
            format!(r#""h": {word},"in":[{word}],"s":"nan","timestamp":1718452800.123456789"#);
        let flat = format!(r#"{{"deviceId":"a",{fields}}}"#);
        let bundle = format!(r#"{{"deviceId":"a","all":[{{{fields}}}]}}"#);
        let expected = [doc! {
            "deviceId": "a", "h": number, "in": [number], "s": "nan",
            "timestamp": DateTime::from_millis(T / 1_000_000 + 123),
        }];
        assert_stored(&mut decoder(), &flat, &expected);
        assert_stored(&mut decoder(), frame(1, flat.as_bytes()), &expected);
        assert_stored(&mut unwinding(Some(&ReadingsSpec::default()), "all"), bundle, &expected);
        assert_eq!(batch(&mut decoder(), flat).0.time, [T + 123_456_789]);
    }
    assert_rejected(&mut decoder(), r#"{"h":nan,"t":nano}"#, "invalid JSON");
    assert_rejected(&mut decoder(), r#"{"h":nan,"t":?}"#, "at byte 13");
}

#[test]
fn line_protocol_is_told_from_other_text() {
    for head in ["m v=1", "\u{feff}# title\nm,a=b v=1 1\nm,a=b v", "damaged\nm v=1 1\nm v=2 2\n"] {
        assert!(line_protocol::looks_like(head.as_bytes()), "{head}");
    }
    for head in ["", "time,t\n1,2\n", "Logger id=5\ntime,t\n1,2\n", "{\"a\": \"b=1\"}"] {
        assert!(!line_protocol::looks_like(head.as_bytes()), "{head}");
    }
}

fn frame(id: u32, payload: &[u8]) -> Vec<u8> {
    [&[0][..], &id.to_be_bytes(), payload].concat()
}

fn with_schema(mut decoder: Decoder, schema: &str, references: &[String]) -> Decoder {
    let references = &Vec::from_iter(references.iter().map(|text| (String::new(), text.clone())));
    decoder.add_schema(
        SchemaId::Number(1),
        Arc::new(Schema::parse("AVRO", schema, references).unwrap()),
    );
    decoder
}

/// The library fixes its settings for the whole process at their first use, so Sonde parses first.
fn writer_schema(text: &str) -> apache_avro::Schema {
    Schema::parse("AVRO", text, &[]).unwrap();
    apache_avro::Schema::parse_str(text).unwrap()
}

fn record<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::Record(fields.map(|(name, value)| (name.into(), value)).into())
}

/// A schema, a value of it, and the reading that it is.
fn every_type() -> (String, Value, Document) {
    let logical = |of: &str, name: &str| json!({"type": of, "logicalType": name});
    let decimal = json!({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2});
    let price =
        json!({"type": "record", "name": "Price", "fields": [{"name": "n", "type": decimal}]});
    let cents =
        || record([("n", Value::Decimal(apache_avro::Decimal::new([0xfb, 0x2e]).unwrap()))]);
    let priced = || Bson::from(doc! { "n": Bson::Decimal128("-12.34".parse().unwrap()) });
    let id = "550e8400-e29b-41d4-a716-446655440000";
    let counts = ["c", "a", "b"].map(|name| (name.into(), Value::Long(1)));
    let bytes = Binary { subtype: BinarySubtype::Generic, bytes: vec![1] };
    let fields: [(&str, _, _, Bson); 11] = [
        ("deviceId", logical("string", "uuid"), Value::Uuid(id.parse().unwrap()), id.into()),
        (
            "timestamp",
            logical("long", "timestamp-nanos"),
            Value::TimestampNanos(T + 1),
            noon().into(),
        ),
        (
            "seen",
            logical("long", "timestamp-micros"),
            Value::TimestampMicros(T / 1000),
            noon().into(),
        ),
        ("day", logical("int", "date"), Value::Date(1), DateTime::from_millis(86_400_000).into()),
        ("t", json!(["null", "float"]), Value::Union(1, Value::Float(21.3).into()), 21.3.into()),
        ("gone", json!(["null", "int"]), Value::Union(0, Value::Null.into()), Bson::Null),
        (
            "state",
            json!({"type": "enum", "name": "State", "symbols": ["ON"]}),
            Value::Enum(0, "ON".into()),
            "ON".into(),
        ),
        (
            "counts",
            json!({"type": "map", "values": "long"}),
            Value::Map(counts.into()),
            doc! { "a": 1i64, "b": 1i64, "c": 1i64 }.into(),
        ),
        ("raw", json!("bytes"), Value::Bytes(vec![1]), bytes.into()),
        ("price", price, cents(), priced()),
        (
            "prices",
            json!({"type": "array", "items": ["null", "Price"]}),
            Value::Array(vec![Value::Union(1, cents().into())]),
            vec![priced()].into(),
        ),
    ];
    let types: Vec<_> = fields.iter().map(|it| json!({"name": it.0, "type": it.1})).collect();
    let schema =
        json!({"type": "record", "name": "Reading", "namespace": "plant", "fields": types});
    let expected = fields.iter().map(|it| (it.0.to_owned(), it.3.clone())).collect();
    (schema.to_string(), record(fields.map(|it| (it.0, it.2))), expected)
}

fn encode(schema: &str, value: Value) -> Vec<u8> {
    let schema = writer_schema(schema);
    frame(
        1,
        &GenericDatumWriter::builder(&schema).build().unwrap().write_value_to_vec(value).unwrap(),
    )
}

#[test]
fn avro_is_read_by_its_schema() {
    let (schema, value, expected) = every_type();
    let (expected, message) = ([expected], encode(&schema, value.clone()));
    let new = || with_schema(decoder(), &schema, &[]);
    assert_stored(&mut new(), &message, &expected);
    assert_stored(&mut with_schema(Decoder::new(None), &schema, &[]), &message, &expected);
    assert_eq!(batch(&mut new(), &message).0.time, [T + 1]);
    assert_rejected(&mut new(), &message[..20], "invalid Avro");
    assert_rejected(&mut new(), [&message[..], b"x"].concat(), "follow its end");
    assert_survives_damage(new, &message);

    let parsed = writer_schema(&schema);
    let mut writer = apache_avro::Writer::new(&parsed, Vec::new()).unwrap();
    writer.append_value(value).unwrap();
    let (file, mut decoder) = (writer.into_inner().unwrap(), decoder());
    let (values, schema) = avro_file(&file[..]).unwrap();
    values.for_each(|value| decoder.avro(value.unwrap(), &schema, &Envelope::default()));
    assert_stored(&mut decoder, "", &expected);
}

#[test]
fn a_damaged_schema_is_refused_or_used() {
    let ((schema, value, _), rng) = (every_type(), &mut StdRng::seed_from_u64(7));
    let (message, mut used) = (encode(&schema, value), 0);
    for _ in 0..500 {
        let damaged = String::from_utf8_lossy(&mutate(schema.as_bytes(), rng)).into_owned();
        if Schema::parse("AVRO", &damaged, &[]).is_ok() {
            let (stored, rejections) =
                documents(&mut with_schema(decoder(), &damaged, &[]), &message);
            assert_eq!(stored.len() + rejections.len(), 1);
            used += 1;
        }
    }
    assert!(used > 0);
    assert!(
        Schema::parse("AVRO", "\"a\"", &[(String::new(), r#"{"name":"b","type":"int"}"#.into())])
            .is_err()
    );
}

#[test]
fn avro_follows_references_unwinds_and_takes_local_times_in_the_zone() {
    let local = json!({"type": "long", "logicalType": "local-timestamp-millis"});
    let of = |name: &str, fields: serde_json::Value| {
        json!({"type": "record", "name": name, "fields": fields}).to_string()
    };
    let unit = json!({"type": "enum", "name": "Unit", "symbols": ["C"]}).to_string();
    let item =
        of("Item", json!([{"name": "timestamp", "type": local}, {"name": "u", "type": "Unit"}]));
    let all = json!({"name": "all", "type": {"type": "array", "items": "Item"}});
    let root = of("Bundle", json!([{"name": "deviceId", "type": "string"}, all]));
    let zone = TimeZone::fixed(jiff::tz::offset(2));
    let decoding = Decoding { zone, unwind: Some("all".into()), ..Decoding::default() };
    let decoder = Decoder::with(Some(&ReadingsSpec::default()), decoding);
    let decoder = &mut with_schema(decoder, &root, &[item, unit.clone(), unit]);
    let reading = |millis: i64| {
        doc! { "deviceId": "a", "timestamp": DateTime::from_millis(millis - 7_200_000), "u": "C" }
    };
    assert_stored(decoder, frame(1, b"\x02a\x04\x02\0\x04\0\0"), &[reading(1), reading(2)]);
    assert!(Schema::parse("AVRO", &root, &[]).unwrap_err().contains("Item"));
}

#[test]
fn a_schema_that_only_java_accepts_is_read() {
    let state = json!({"type": "enum", "name": "État", "symbols": ["arrêt"], "default": "none"});
    let place =
        json!({"type": "record", "name": "Place", "fields": [{"name": "n", "type": "int"}]});
    let schema = json!({
        "type": "record", "name": "Mesure", "namespace": "plant-1.2024", "aliases": ["a b"], "doc": 7,
        "fields": [
            {"name": "deviceId", "type": {"type": "string", "logicalType": "uuid"}, "default": null},
            {"name": "timestamp", "type": {"type": "long", "logicalType": 1}, "default": "now"},
            {"name": "température", "type": ["null", "int"], "default": "null"},
            {"name": "état", "type": state},
            {"name": "before", "type": "plant-1.2024.État"},
            {"name": "place", "type": "Place"},
        ],
    });
    let value = b"\x02a\x02\x02\x04\0\0\x06";
    let expected = [doc! {
        "deviceId": "a", "timestamp": DateTime::from_millis(1000), "température": 2,
        "état": "arrêt", "before": "arrêt", "place": { "n": 3 },
    }];
    // One reference is a union, and both define the same type.
    let references = [json!(["null", place]).to_string(), place.to_string()];
    let framed = &mut with_schema(decoder(), &schema.to_string(), &references);
    assert_stored(framed, frame(1, value), &expected);

    let schema = schema.to_string().replace("\"Place\"", &place.to_string());
    let length = [(schema.len() << 1) as u8 | 0x80, (schema.len() >> 6) as u8];
    let header = [b"Obj\x01\x02\x16avro.schema", &length[..], schema.as_bytes(), &[0; 17]].concat();
    let file = [&header[..], &[2, 16], value, &[0; 16]].concat();
    let ((values, schema), mut decoder) = (avro_file(&file[..]).unwrap(), decoder());
    values.for_each(|value| decoder.avro(value.unwrap(), &schema, &Envelope::default()));
    assert_stored(&mut decoder, "", &expected);
}

/// The device that a key gives a reading with none, or the reason of its rejection.
fn device_of(key: &[u8], schema: Option<(&str, &str)>) -> Result<Bson, String> {
    let (mut decoder, value) = (decoder(), br#"{"timestamp":1}"#);
    let record = Envelope { key: Some(key), is_record: true, ..Envelope::default() };
    if let (Some(id), Some((kind, text))) = (decoder.wanted_schema(value, &record), schema) {
        decoder.add_schema(id, Schema::parse(kind, text, &[]).unwrap().into());
    }
    decoder.message(value, &record);
    let (stored, mut rejections) = documents(&mut decoder, "");
    let device = stored.first().and_then(|it| it.get("deviceId")).cloned();
    device.ok_or_else(|| rejections.remove(0).reason)
}

#[test]
fn a_key_gives_the_id_that_it_holds_and_never_its_bytes() {
    let spellings: [&[u8]; 10] = [
        b"abc",
        b"abc\0",
        br#""abc""#,
        br#""\u0061bc""#,
        br#"{"id": "abc"}"#,
        br#"{"site": 1, "deviceId": "abc"}"#,
        br#"{"schema": {"type": "string"}, "payload": "abc"}"#,
        b"Struct{id=abc}",
        b"Struct{site=1,deviceId=abc}",
        &frame(1, br#""abc""#),
    ];
    for key in spellings {
        assert_eq!(device_of(key, None), Ok("abc".into()), "{}", key.escape_ascii());
    }
    for text in ["007", "12", "Łódź", "{6f1c}", "12345678"] {
        assert_eq!(device_of(text.as_bytes(), None), Ok(text.into()));
    }
    for number in [0, 10, 65, 1234, -1, 20_000_000, i32::MAX] {
        assert_eq!(device_of(&number.to_be_bytes(), None), Ok(number.into()));
        assert_eq!(device_of(&i64::from(number).to_be_bytes(), None), Ok(number.into()));
    }
    let imei = 356_938_035_643_809_i64;
    assert_eq!(device_of(&imei.to_be_bytes(), None), Ok(imei.into()));

    let record = r#"{"type":"record","name":"K","fields":[{"name":"id","type":["null","long"]}]}"#;
    let string = ("AVRO", "\"string\"");
    for (payload, schema, id) in [
        (&b"\x06abc"[..], string, Bson::from("abc")),
        (b"\x04ab", string, "ab".into()),
        (b"\x02\x0e", ("AVRO", record), 7.into()),
        (b"123", ("JSON", ""), 123.into()),
        // A long, whose first bytes happen to name a schema that does not fit the rest.
        (b"\0\0\x05", string, ((1 << 24) + 5).into()),
    ] {
        assert_eq!(device_of(&frame(1, payload), Some(schema)), Ok(id));
    }
    for (key, cause) in [
        (&frame(1, b"\x06abc")[..], "--schema-registry"),
        (&frame(1, b"\x04ab"), "--schema-registry"),
        (&[0x9c; 16], "binary"),
        (&frame(0x9c9c_9c9c, &[0x9c; 11]), "binary"),
        (br#"{"site": 1, "line": 2}"#, "among several"),
        (b"Struct{site=1,line=2}", "among several"),
        (b"Struct{id=a", "cut off"),
        (br#"{"id":"a"#, "not valid JSON"),
        (br#""a"#, "not valid JSON"),
        (b"null", "not an id"),
        (b"\"\"", "not an id"),
    ] {
        let reason = device_of(key, None).unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_header_names_a_schema_by_its_id_or_its_guid() {
    let fields =
        json!([{"name": "timestamp", "type": "long"}, {"name": "deviceId", "type": "int"}]);
    let schema = json!({"type": "record", "name": "R", "fields": fields}).to_string();
    let schema = Arc::new(Schema::parse("AVRO", &schema, &[]).unwrap());
    let expected = [doc! { "timestamp": DateTime::from_millis(0), "deviceId": 7 }];
    for name in [frame(9, b""), [&[1][..], &[9; 16]].concat()] {
        // Of two headers, the last counts.
        let headers =
            vec![("__value_schema_id", Some(frame(1, b""))), ("__value_schema_id", Some(name))];
        let envelope = Envelope { headers: Some(&headers), ..Envelope::default() };
        let (mut decoder, value) = (decoder(), b"\0\x0e");
        decoder.message(value, &envelope);
        assert!(decoder.finish().rejections[0].reason.contains("--schema-registry"));
        let id = decoder.wanted_schema(value, &envelope).unwrap();
        assert_ne!(id, SchemaId::Number(1));
        decoder.add_schema(id, schema.clone());
        decoder.message(value, &envelope);
        // A tombstone keeps its headers.
        decoder.message(b"", &envelope);
        assert_stored(&mut decoder, "", &expected);
    }
}

#[test]
fn only_framed_binary_wants_a_schema() {
    let reading = doc! { "deviceId": "a", "timestamp": 1, "pad": "x".repeat(210) };
    let (bson, json, avro) = (reading.to_vec().unwrap(), json_of(&reading), frame(258, b"{\x02}"));
    assert_eq!(bson[0], 0, "its length starts as a frame does");
    let mut decoder = decoder();
    for message in [&bson, &json, &frame(258, &json)] {
        assert_eq!(decoder.wanted_schema(message, &Envelope::default()), None);
        assert_eq!(batch(&mut decoder, message).0.len(), 1);
    }
    assert_eq!(decoder.wanted_schema(&avro, &Envelope::default()), Some(SchemaId::Number(258)));
    assert_rejected(&mut decoder, frame(258, b"\x02a"), "--schema-registry");
    let reason = Schema::parse("PROTOBUF", "message {", &[]).unwrap_err();
    decoder.add_schema(SchemaId::Number(258), Arc::new(Schema::unusable(reason)));
    assert_rejected(&mut decoder, &avro, "Protobuf");
    assert_eq!(decoder.wanted_schema(&avro, &Envelope::default()), None);
}

#[test]
fn avro_cannot_claim_endless_memory_or_depth() {
    let nulls = &mut with_schema(decoder(), r#"{"type":"array","items":"null"}"#, &[]);
    assert_rejected(nulls, frame(1, b"\x80\x80\x80\x01\0"), "invalid Avro");
    let list = r#"{"type":"record","name":"L","fields":[{"name":"next","type":["null","L"]}]}"#;
    let list = &mut with_schema(Decoder::new(None), list, &[]);
    // Each link is a record, a union and a reference.
    let chain = |links: usize| frame(1, &[vec![2; links - 1], vec![0]].concat());
    assert_eq!(documents(list, chain(10)).0.len(), 1);
    assert_rejected(list, chain(11), "invalid Avro");
    assert_rejected(list, chain(100_000), "invalid Avro");
}

fn reading(fields: impl IntoIterator<Item = (String, Bson)>) -> Document {
    doc! { "deviceId": "a", "timestamp": noon() }.into_iter().chain(fields).collect()
}

/// The reading made of `most` is stored, and that of one more is rejected, as JSON and as BSON.
#[track_caller]
fn assert_limit(most: usize, cause: &str, make: impl Fn(usize) -> Document) {
    let encodings = |document: Document| {
        let json = Bson::from(&document).into_relaxed_extjson().to_string();
        // A number keeps the time from nesting.
        [
            json.replace(r#"{"$date":"2024-06-15T12:00:00Z"}"#, &T.to_string()).into(),
            document.to_vec().unwrap(),
        ]
    };
    for message in encodings(make(most)) {
        let (rows, rejections): (Batch, Vec<Rejection>) = batch(&mut decoder(), &message);
        assert_eq!((rows.len(), rejections.first().map(|it| &it.reason)), (1, None));
        rows.validate(&ReadingsSpec::default()).unwrap();
    }
    for message in encodings(make(most + 1)) {
        assert_rejected(&mut decoder(), message, cause);
    }
}

#[test]
fn a_reading_is_limited_in_fields_names_and_depth() {
    let fields = |count: usize| (0..count).map(|n| (format!("f{n}"), Bson::Int32(1)));
    assert_limit(MAX_FIELDS, "10000 fields", |count| reading(fields(count - 2)));
    assert_limit(MAX_FIELDS, "10000 fields", |count| {
        let leaves: Vec<_> = fields(count - 2).collect();
        let groups = leaves.chunks(100).map(|it| Document::from_iter(it.to_vec()).into());
        reading((0..).map(|n| format!("g{n}")).zip(groups))
    });
    let line = |count: usize| {
        let fields: Vec<_> = fields(count - 3).map(|(name, _)| name + "=1").collect();
        format!("m {} 1", fields.join(","))
    };
    assert_eq!(batch(&mut decoder(), line(MAX_FIELDS)).0.len(), 1);
    assert_rejected(&mut decoder(), line(MAX_FIELDS + 1), "10000 fields");

    assert_limit(MAX_PATH_BYTES, "1024 bytes", |length| {
        reading([("in".into(), doc! { "x".repeat(length - 3): 1 }.into())])
    });
    let wraps: [fn(Bson) -> Bson; 2] = [|it| doc! { "a": it }.into(), |it| vec![it].into()];
    for wrap in wraps {
        let nested = |levels| (1..levels).fold(Bson::Int32(1), |inner, _| wrap(inner));
        assert_limit(100, "100 levels", |levels| reading([("a".into(), nested(levels))]));
    }
}

#[test]
fn readings_and_messages_are_limited_in_size() {
    let padded = |bytes: usize| reading([("pad".into(), "x".repeat(bytes).into())]);
    let empty = padded(0).to_vec().unwrap().len();
    let fits = padded((16 << 20) - empty);
    let over = padded((16 << 20) - empty + 1);
    let as_json = |it: &Document| {
        let pad = it.get_str("pad").unwrap();
        format!(r#"{{"deviceId":"a","timestamp":{T},"pad":"{pad}"}}"#).into_bytes()
    };
    for message in [as_json(&fits), fits.to_vec().unwrap()] {
        assert_eq!(batch(&mut decoder(), message).0.len(), 1);
    }
    for message in [as_json(&over), over.to_vec().unwrap()] {
        assert_rejected(&mut decoder(), message, "16 MiB");
    }

    let mut message = json_of(&padded(0));
    message.resize(MAX_MESSAGE_BYTES, b' ');
    assert_eq!(batch(&mut decoder(), &message).0.len(), 1);
    message.push(b' ');
    assert_rejected(&mut decoder(), &message, "48 MiB");
}

#[test]
fn a_message_is_given_up_after_too_many_rejections() {
    let message = |bad: usize| format!(r#"[{}{{"deviceId":"a","timestamp":1}}]"#, "1,".repeat(bad));
    let (rows, rejections) = batch(&mut decoder(), message(100_000));
    assert_eq!((rows.len(), rejections.len()), (1, 100_000));
    let (rows, rejections) = batch(&mut decoder(), message(100_001));
    assert_eq!((rows.len(), rejections.len()), (0, 100_001));
    assert!(rejections[100_000].bytes.ends_with(b"1}]"));
}

#[test]
fn a_message_is_limited_in_names_whatever_came_before_it() {
    let named = |prefix: &str, names: std::ops::Range<usize>| {
        reading(names.map(|n| (format!("{prefix}{n}"), Bson::Int32(1))))
    };
    // With the device and the time, these have 50,000 names.
    let mut readings: Vec<_> =
        (0..50).map(|n| named("k", (n * 1000).max(2)..n * 1000 + 1000)).collect();
    readings.extend([named("k", 0..1), named("k", 2..5)]);
    let json = readings.iter().map(json_of).collect::<Vec<_>>().join(&b'\n');
    let bson: Vec<u8> = readings.iter().flat_map(|it| it.to_vec().unwrap()).collect();
    for (message, earlier) in [(&json, 0), (&json, 3000), (&bson, 0)] {
        let mut decoder = decoder();
        decoder.json(&json_of(&named("other", 0..earlier)), 0);
        assert!(!decoder.is_crowded());
        decoder.message(message, &Envelope::default());
        assert!(decoder.is_crowded());
        let (rows, rejections) = batch(&mut decoder, json_of(&named("later", 0..1)));
        assert_eq!((rows.len(), rejections.len(), rejections[0].item), (53, 1, 50));
        assert!(rejections[0].reason.contains("50000 distinct field names"));
    }
}

#[test]
fn many_copies_merge_as_they_would_one_at_a_time() {
    let rng = &mut StdRng::seed_from_u64(7);
    for _ in 0..10 {
        let copy = |_| {
            let name = format!("k{}", rng.random_range(0..400));
            let value = match rng.random_range(0..40) {
                0 => json!({"in": 1}),
                1 => json!({"in": {"deep": 2}}),
                2..10 => json!({"in": {"deep": {name: 1}}}),
                10..20 => json!({"in": {name: rng.random_range(0..2)}}),
                _ => json!({name: rng.random_range(0..2)}),
            };
            format!("{{\"deviceId\":\"a\",\"timestamp\":1,{}\n", &value.to_string()[1..])
        };
        let (all, _) = batch(&mut decoder(), (0..300).map(copy).collect::<String>());
        let (mut merged, mut overwrites) = (Batch::default(), 0);
        for row in 0..all.len() as u32 {
            let mut pair = sonde_model::BatchBuilder::default();
            let copy = all.take(&[row], &sonde_model::Projection::All);
            let grown = pair.append(&merged) + pair.append(&copy);
            assert_eq!(grown, pair.batch().heap_bytes());
            let settled = pair.into_batch().deduplicate(sonde_model::OnConflict::Merge);
            (merged, overwrites) = (settled.batch, overwrites + settled.overwrites);
        }
        let at_once = all.deduplicate(sonde_model::OnConflict::Merge);
        assert_eq!(at_once.batch.document(0).to_string(), merged.document(0).to_string());
        assert_eq!(at_once.overwrites, overwrites);
    }
}

#[test]
fn the_time_field_record_time_takes_the_records_timestamp_beside_a_counter() {
    let spec = ReadingsSpec { time_field: "recordTime".into(), ..ReadingsSpec::default() };
    let mut decoder = Decoder::new(Some(&spec));
    let record = Envelope { millis: Some(T / 1_000_000), is_record: true, ..Envelope::default() };
    for _ in 0..3 {
        decoder.message(br#"{"deviceId":"a","time_ms":5000}"#, &record);
    }
    let reading = doc! { "deviceId": "a", "time_ms": 5000, "recordTime": noon() };
    assert_eq!(documents(&mut decoder, ""), (vec![reading; 3], vec![]));
}
