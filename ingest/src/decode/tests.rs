use bson::oid::ObjectId;
use bson::{Binary, Bson, DateTime, Document, bson, doc};
use rand::prelude::*;
use sonde_model::{BatchBuilder, FieldId, value};

use super::*;

const T: i64 = 1_718_452_800_000_000_000;

fn decoder() -> Decoder {
    Decoder::new(Some(&ReadingsSpec::default()))
}

/// The envelope of a Kafka record.
fn record(key: Option<&[u8]>, millis: Option<i64>) -> Envelope<'_> {
    Envelope { key, millis, is_record: true, ..Envelope::default() }
}

fn readings(decoder: &mut Decoder) -> (Batch, Vec<Rejection>) {
    let Decoded { rows: Rows::Readings(batch), rejections, .. } = decoder.finish() else {
        panic!()
    };
    (batch, rejections)
}

fn decode(message: impl AsRef<[u8]>) -> (Batch, Vec<Rejection>) {
    let mut decoder = decoder();
    decoder.message(message.as_ref(), &Envelope::default());
    readings(&mut decoder)
}

fn time_of(spelling: &str) -> Result<i64, String> {
    let (batch, mut rejections) = decode(format!(r#"{{"deviceId":"a","timestamp":{spelling}}}"#));
    rejections.pop().map_or_else(|| Ok(batch.time[0]), |rejection| Err(rejection.reason))
}

#[test]
fn every_spelling_of_a_time_is_that_time() {
    for spelling in [
        "1718452800",
        "1718452800.0",
        "1718452800000",
        r#""1718452800000""#,
        "1718452800000000",
        "1718452800000000000",
        "1.7184528e9",
        r#""2024-06-15 14:00:00+02:00""#,
        r#""2024-06-15T12:00:00""#,
        r#""2024-06-15 12:00:00 UTC""#,
        r#""2024-06-15 14:00:00 +0200""#,
        r#"{"$date": "2024-06-15T12:00:00Z"}"#,
        r#"{"$date": 1718452800000}"#,
        r#"{"$date": {"$numberLong": "1718452800000"}}"#,
        r#"{"$numberLong": "1718452800"}"#,
    ] {
        assert_eq!(time_of(spelling), Ok(T), "{spelling}");
    }
}

#[test]
fn a_time_keeps_all_its_digits() {
    assert_eq!(time_of("1718452800.123"), time_of("1718452800123"));
    assert_eq!(time_of("1718452800.123456789"), Ok(T + 123_456_789));
    assert_eq!(time_of(r#"{"$date":"2024-06-15T12:00:00.123456789Z"}"#), Ok(T + 123_456_789));
    assert_eq!(time_of("-1.5"), Ok(-1_500_000_000));
    let bson = doc! { "deviceId": "a", "timestamp": 1718452800.123 }.to_vec().unwrap();
    assert_eq!(decode(bson).0.time, [T + 123_000_000]);
}

#[test]
fn a_rejection_names_its_cause_and_keeps_its_bytes() {
    let deep = format!(r#"{{"deviceId":"a","timestamp":1,"x":{}}}"#, "[".repeat(100_000));
    for (message, cause) in [
        (r#"{"deviceId":"a","timest"#, "invalid JSON"),
        (r#"{"timestamp":1}"#, "no device"),
        (r#"{"deviceId":null,"timestamp":1}"#, "no device"),
        (r#"{"deviceId":"a"}"#, "no time"),
        (r#"{"deviceId":[1],"timestamp":1}"#, "is an array"),
        (
            r#"{"deviceId":"a","timestamp":"soon"}"#,
            r#""soon" in the field "timestamp" is not a time"#,
        ),
        (r#"{"deviceId":"a","timestamp":99999999999}"#, "outside the years"),
        (r#"{"deviceId":"a","timestamp":1,"x":{"$oid":"z"}}"#, "Extended JSON"),
        ("42", "a number"),
        ("\0\0\0\0\x01\x02a", "Avro"),
        (&deep, "levels deep"),
    ] {
        let (batch, rejections) = decode(message);
        assert_eq!((batch.len(), rejections.len()), (0, 1), "{cause}");
        assert!(rejections[0].reason.contains(cause), "{}", rejections[0].reason);
        assert_eq!(rejections[0].bytes, message.as_bytes());
    }
}

#[test]
fn a_bad_reading_leaves_its_neighbours() {
    let good = r#"{"deviceId":"a","timestamp":1}"#;
    for (message, bad) in [
        (format!("{good}\n{{\"deviceId\":\"a\",\"timest\n{good}\n"), r#"{"deviceId":"a","timest"#),
        (format!("[{good}, {{\"a\":tru}}, {good}]"), r#"{"a":tru}"#),
        (format!("[{good},7,{good}]"), "7"),
    ] {
        let (batch, rejections) = decode(&message);
        assert_eq!((batch.len(), rejections.len()), (2, 1), "{message}");
        assert_eq!((rejections[0].item, &rejections[0].bytes[..]), (1, bad.as_bytes()));
    }
    assert_eq!(decode(format!("\0\0\0\0\x07{good}")).0.len(), 1);
    assert_eq!(decode(format!("[{good},{good}")).1.len(), 1);
}

#[test]
fn values_keep_their_types_and_order() {
    let text = r#"{"a":25,"deviceId":7,"b":{"c":25.0,"d":[1,"é"]},"timestamp":1,"e":3000000000,"f":1e2,"g":{}}"#;
    let expected = doc! {
        "a": 25, "deviceId": 7, "b": { "c": 25.0, "d": [1, "é"] },
        "timestamp": DateTime::from_millis(1000), "e": 3_000_000_000i64, "f": 100.0, "g": {},
    };
    assert_eq!(decode(text).0.document(0).to_vec().unwrap(), expected.to_vec().unwrap());
}

#[test]
fn an_envelope_stands_in_for_the_device_and_the_time() {
    let mut decoder = decoder();
    let envelope = record(Some(b"pump"), Some(5));
    decoder.message(br#"{"v":1}"#, &envelope);
    decoder.message(br#"{"deviceId":"own","v":2}"#, &envelope);
    assert_eq!(decoder.counts(), Counts { device_from_key: 1, time_from_record: 2 });
    let (batch, time) = (readings(&mut decoder).0, DateTime::from_millis(5));
    assert_eq!(batch.document(0), doc! { "v": 1, "deviceId": "pump", "timestamp": time });
    assert_eq!(batch.document(1), doc! { "deviceId": "own", "v": 2, "timestamp": time });
}

#[test]
fn a_record_stands_in_for_a_time_that_was_never_set() {
    let mut decoder = decoder();
    let envelope = record(None, Some(5));
    decoder.message(br#"{"deviceId":1,"timestamp":"0001-01-01T00:00:00Z"}"#, &envelope);
    decoder.message(br#"{"deviceId":1,"rxInfo":{"timestamp":1512348611}}"#, &envelope);
    assert_eq!(readings(&mut decoder).0.time, [5_000_000; 2]);
}

#[test]
fn a_record_stands_in_for_a_clock_at_its_start_but_not_for_one_that_runs() {
    let mut decoder = decoder();
    let envelope = record(None, Some(T / 1_000_000));
    // Enough of each for the fastest path to take them.
    for time in ["1718452800", "0", "315964800", r#""2000-01-01T00:00:00Z""#, "5"] {
        let message = format!(r#"{{"deviceId":"a","timestamp":{time},"pulse":1}}"#);
        (0..100).for_each(|_| decoder.message(message.as_bytes(), &envelope));
    }
    assert_eq!(decoder.counts().time_from_record, 300);
    assert_eq!(readings(&mut decoder).0.time, [vec![T; 400], vec![5_000_000_000; 100]].concat());
}

#[test]
fn pipelines_keep_their_operators() {
    let text =
        r#"{"z":{"$regex":"^a","$options":"i"},"a":{"$type":"int"},"n":{"$numberLong":"1"}}"#;
    let expected =
        doc! { "z": { "$regex": "^a", "$options": "i" }, "a": { "$type": "int" }, "n": 1i64 };
    let parsed = crate::parse_json(text).unwrap();
    assert_eq!(parsed.as_document().unwrap().to_vec().unwrap(), expected.to_vec().unwrap());
    assert!(crate::parse_json("[1] 2").is_err());
}

const LEAVES: &[&str] = &[
    "0",
    "-0",
    "-0.0",
    "25",
    "2147483648",
    "-9223372036854775808",
    "9223372036854775808",
    "1E-3",
    "1e999",
    "NaN",
    "-Infinity",
    "true",
    "false",
    "null",
    r#""""#,
    r#""ok""#,
    r#""a longer é text""#,
    r#""q\"\u0000\n""#,
    "[]",
    r#"[1, {"a": 2.5}]"#,
    "{}",
    r#"{"$date": "2024-06-15T12:00:00.0015Z"}"#,
    r#"{"$date":-5}"#,
    r#"{"$date":{"$numberLong":"7"}}"#,
    r#"{"$numberLong":"7"}"#,
    r#"{"$numberDecimal":"1.50"}"#,
    r#"{"$date":1,"x":2}"#,
    r#"{"x":2,"$date":1}"#,
    r#"{"$x":1}"#,
    r#""2024-06-15 14:00:00+02:00""#,
    "1718452800.123456789",
    "1718452800123",
];

fn random_value(rng: &mut StdRng, depth: usize) -> String {
    let digits = |rng: &mut StdRng, most: u32| {
        let limit = 10u64.pow(rng.random_range(1..=most));
        rng.random_range(0..limit)
    };
    match rng.random_range(0..10) {
        0..2 if depth < 2 => random_object(rng, depth + 1),
        0..4 => format!("{}.{:02}", digits(rng, 10) as i64 - 500, digits(rng, 10)),
        4..6 => digits(rng, 19).to_string(),
        _ => LEAVES.choose(rng).unwrap().to_string(),
    }
}

fn random_object(rng: &mut StdRng, depth: usize) -> String {
    let (colon, comma) = if rng.random_bool(0.8) { (":", ",") } else { (": ", ", ") };
    let mut fields = Vec::new();
    for (name, usual, chance) in [
        ("deviceId", r#""d""#, 0.9),
        ("a", "1.5", 0.5),
        ("timestamp", "1718452800", 0.9),
        ("m", r#"{"deviceId":3}"#, 0.7),
        ("a", "1", 0.03),
        ("a.b", "1", 0.1),
        ("ts", "1", 0.1),
    ] {
        if rng.random_bool(if depth == 0 { chance } else { 0.3 }) {
            let value = if rng.random_bool(0.6) { usual.into() } else { random_value(rng, depth) };
            fields.push(format!("\"{name}\"{colon}{value}"));
        }
    }
    format!("{{{}}}", fields.join(comma))
}

fn damage(bytes: &mut Vec<u8>, rng: &mut StdRng) {
    let at = rng.random_range(1..bytes.len());
    match rng.random_range(0..12) {
        0 => bytes.truncate(at),
        1 => drop(bytes.remove(at)),
        2 => bytes[at] = *b"\"\\{}[],:.-e0 \x01\xff".choose(rng).unwrap(),
        _ => {}
    }
}

/// Everything that the engine would store, with values as bytes so that types and NaN compare.
fn stored(batch: &Batch) -> impl PartialEq + std::fmt::Debug + use<> {
    let row = |row: usize| {
        let shape = batch.shapes[batch.shape[row] as usize].iter();
        let leaf = |&id: &FieldId| {
            let column = &batch.columns[id as usize];
            let code = column.cell(row).filter(|_| column.field.kind.has_dictionary());
            (column.field.clone(), code.map(|code| column.dictionary.get(code as u32).to_vec()))
        };
        (
            batch.identity(row).0.to_vec(),
            batch.time[row],
            Vec::from_iter(shape.map(leaf)),
            value::encode(&batch.document(row)).unwrap().into_bytes(),
        )
    };
    Vec::from_iter((0..batch.len()).map(row))
}

fn outcome(decoder: &mut Decoder) -> impl PartialEq + std::fmt::Debug + use<> {
    let counts = (decoder.counts(), decoder.skipped());
    let (batch, rejections) = readings(decoder);
    (stored(&batch), rejections, counts)
}

#[test]
fn the_fast_paths_agree_with_the_general_route() {
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let devices =
            [&["deviceId"][..], &["m.deviceId"], &["m.deviceId", "deviceId"]][seed as usize % 3];
        let devices = devices.iter().map(|field| field.to_string()).collect();
        let precision = *[Precision::Nanosecond, Precision::Second].choose(rng).unwrap();
        let spec = ReadingsSpec::new(devices, None, None, precision).unwrap();
        let (mut fast, mut general) = (Decoder::new(Some(&spec)), Decoder::new(Some(&spec)));
        for origin in 0..300 {
            let keys: [&[u8]; 6] =
                [b"key", b"\xff", b"\"a\"", b"null", b"\0\0\0\x07", b"{\"id\":1}"];
            let key = keys.choose(rng).copied().filter(|_| rng.random_bool(0.8));
            let millis = rng.random_bool(0.5).then_some(9);
            let envelope =
                Envelope { origin, is_record: rng.random_bool(0.5), ..record(key, millis) };
            let mut text = random_object(rng, 0).into_bytes();
            if let Ok((Bson::Document(document), _)) = json::first_value(&text, 0) {
                let mut bytes = document.to_vec().unwrap();
                let at = rng.random_range(4..bytes.len() * 8);
                bytes.get_mut(at).into_iter().for_each(|byte| *byte = rng.random_range(0..20));
                fast.read(&bytes, &envelope, MessageReader::bson);
                let mut reader = MessageReader::new(&mut general, &envelope, 0);
                let added =
                    BsonParser::default().parse(&bytes).and_then(|it| reader.push(it, None));
                reader.record(added, &bytes, bytes.len());
            }
            damage(&mut text, rng);
            let length =
                MessageReader::new(&mut general, &envelope, 0).general_json(&text, json::extent);
            assert_eq!(fast.element(&text, &envelope), length, "{}", text.escape_ascii());
            assert_eq!(fast.rows(), general.rows(), "{}", text.escape_ascii());
        }
        assert!(fast.rows() > 100);
        assert!(outcome(&mut fast) == outcome(&mut general), "seed {seed}");
    }
}

#[test]
fn a_compiled_pipeline_agrees_with_the_general_route() {
    const STAGES: [&str; 16] = [
        r#"{"$set": {"b": {"$multiply": ["$a", 0.1]}, "c": {"x": "$m.deviceId", "y": 1}}}"#,
        r#"{"$set": {"deviceId": {"$ifNull": ["$m.deviceId", "$deviceId"]}}}"#,
        r#"{"$set": {"m.site": "$$topic", "k": {"$arrayElemAt": [{"$split": ["$$key", "e"]}, 1]}}}"#,
        r#"{"$set": {"a": {"$cond": [{"$gt": ["$a", 1]}, "$$REMOVE", "$ts"]}}}"#,
        r#"{"$set": {"n": {"$type": "$m"}, "all": "$m"}}"#,
        r#"{"$set": {"a.z": "$a.a"}}"#,
        r#"{"$unset": ["a", "ts"]}"#,
        r#"{"$unset": "m.deviceId"}"#,
        r#"{"$project": {"deviceId": 1, "timestamp": 1, "m.a": 1, "t": "$a"}}"#,
        r#"{"$replaceWith": {"timestamp": "$timestamp", "deviceId": "$deviceId", "was": "$$ROOT"}}"#,
        r#"{"$replaceWith": "$m"}"#,
        r#"{"$match": {"a": {"$ne": 1.5}}}"#,
        r#"{"$match": {"$or": [{"m": {"$exists": true}}, {"m.a": null}, {"a.0": 1}]}}"#,
        r#"{"$match": {"m.deviceId": {"$in": [3, "d", null]}}}"#,
        r#"{"$match": {"$expr": {"$lt": [{"$add": ["$a", 1]}, 100]}}}"#,
        r#"{"$unwind": {"path": "$a", "preserveNullAndEmptyArrays": true}}"#,
    ];
    let (spec, mut compiled) = (ReadingsSpec::default(), 0);
    for seed in 0..300 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let stages = Vec::from_iter((0..=seed % 3).map(|_| *STAGES.choose(rng).unwrap())).join(",");
        let transform = parse_pipeline(&format!("[{stages}]")).unwrap();
        let decoding = Decoding { transform: transform.clone(), ..Decoding::default() };
        let [mut fast, mut general, mut probe] =
            [(); 3].map(|()| Decoder::with(Some(&spec), decoding.clone()));
        for origin in 0..40 {
            let envelope = Envelope { origin, topic: Some("t"), ..record(Some(b"key"), Some(9)) };
            let mut text = random_object(rng, 0).into_bytes();
            damage(&mut text, rng);
            let length =
                MessageReader::new(&mut general, &envelope, 0).general_json(&text, json::extent);
            assert_eq!(fast.element(&text, &envelope), length, "{}", text.escape_ascii());
            let (templates, row) = (&mut probe.transform_templates, probe.row.as_mut().unwrap());
            let taken = templates.decode(transform.as_ref().unwrap(), &text, row, &envelope);
            compiled += usize::from(taken.is_some());
        }
        assert_eq!(outcome(&mut fast), outcome(&mut general), "{stages}");
    }
    assert!(compiled > 2_000, "{compiled}");
}

#[test]
fn the_fast_path_for_lines_agrees_with_the_general_route() {
    let series = [
        "m",
        "m,b=2,a=1",
        "m,a=1,b=2",
        "n,a=é",
        "m,a=1,a=2",
        r"m,a=x\ y",
        "m,a=",
        "#m,a=1",
        "m,a=1=2",
    ];
    let names = ["t", "t", "u", "a.b", "tags", "deviceId", "timestamp", "", r"x\,y"];
    let values = [
        "1",
        "-0",
        "1.5",
        "-7i",
        "3000000000i",
        "1u",
        "1e3",
        "1e999",
        "01",
        "1.",
        "true",
        "t",
        "truex",
        r#""on""#,
        r#""a b,c=d""#,
        r#""a\"b""#,
        "99999999999999999999",
        "9999999999999999999i",
        "1.5i",
        "",
    ];
    let times = [" 1718452800", " 1718452800000000000", " -5", " 0", " 1 ", "  1", " 1.5", ""];
    let (spec, mut taken) = (line_protocol::spec(), 0);
    for seed in 0..40 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let time_unit = *[None, Some(Precision::Second)].choose(rng).unwrap();
        let decoding =
            Decoding { time_unit, line_time_step: 1 + seed as i64 % 2, ..Decoding::default() };
        let [mut fast, mut general, mut probe] =
            [(); 3].map(|()| Decoder::with(Some(&spec), decoding.clone()));
        for origin in 0..300 {
            let mut pick = |all: &[&'static str]| {
                all[rng.random_range(0..all.len()).min(rng.random_range(0..all.len()))]
            };
            let fields = Vec::from_iter(
                (0..=origin % 2).map(|_| format!("{}={}", pick(&names), pick(&values))),
            );
            let mut line =
                format!("{} {}{}", pick(&series), fields.join(","), pick(&times)).into_bytes();
            damage(&mut line, rng);
            let envelope = Envelope { origin, millis: Some(9), ..Envelope::default() };
            let length = MessageReader::new(&mut general, &envelope, 0)
                .general_line(&line, &mut Default::default());
            assert_eq!(
                MessageReader::new(&mut fast, &envelope, 0).line(&line, &mut Default::default()),
                length
            );
            assert_eq!(fast.rows(), general.rows(), "{}", line.escape_ascii());
            taken += usize::from(
                probe.series.decode(&line, probe.row.as_mut().unwrap(), &envelope).is_some(),
            );
        }
        assert!(outcome(&mut fast) == outcome(&mut general), "seed {seed}");
    }
    assert!(taken > 300, "{taken}");
}

#[test]
fn numbers_are_lexed_as_the_general_route_reads_them() {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut short = 0;
    for _ in 0..30_000 {
        let length = rng.random_range(1..22);
        let mut text: Vec<u8> = (0..length).map(|_| rng.random_range(b'0'..=b'9')).collect();
        for _ in 0..rng.random_range(0..3) {
            text[rng.random_range(0..length)] = *b"....-e/:\xb1".choose(rng).unwrap();
        }
        text.extend(b",\"next\":1234567}");
        let general = json::first_value(&text, 0).ok();
        let general = general.filter(|(number, _)| !matches!(number, Bson::Decimal128(_)));
        let as_bson = |(number, length): (scalar::Scalar<'_>, usize)| (number.to_bson(), length);
        assert_eq!(scalar::exact_number(&text).map(as_bson), general, "{}", text.escape_ascii());
        if let Some(number) = scalar::short_number(&text) {
            assert_eq!(Some(as_bson(number)), general, "{}", text.escape_ascii());
            short += 1;
        }
    }
    assert!(short > 5_000);
}

#[test]
fn ordinary_messages_take_the_fast_path() {
    let spec = ReadingsSpec::default();
    let (mut templates, mut row) =
        (template::Templates::default(), RowWriter::new(spec.clone(), &Decoding::default()));
    let first =
        r#"{"deviceId": "a", "timestamp": {"$date": "2024-06-15T12:00:00Z"}, "m": {"t": 25}}"#;
    templates.learn(first.as_bytes(), &spec).unwrap();
    for value in ["25", "24.6", "\"é\"", "null", "[1]"] {
        let next = first.replace("25", value);
        assert_eq!(
            templates.decode(next.as_bytes(), &mut row, &Envelope::default()),
            Some(next.len())
        );
    }
}

#[test]
fn a_record_does_not_stand_in_for_a_field_under_another_name() {
    let envelope = record(Some(b"k"), Some(5));
    let mut decoder = decoder();
    decoder.message(br#"{"deviceId":"a","ts":1}"#, &envelope);
    decoder.message(br#"{"meta":{"sensor_id":"a"},"timestamp":1}"#, &envelope);
    decoder.message(&bson::doc! { "sensorId": "a" }.to_vec().unwrap(), &envelope);
    decoder.message(br#"{"deviceId":"a","sensorId":2,"ts":null}"#, &envelope);
    decoder.message(br#"{"host":"gateway","timestamp":1,"ts":2}"#, &envelope);
    let Decoded { rows, rejections, .. } = decoder.finish();
    let remedies = rejections.iter().map(|each| each.reason.rsplit("--").next().unwrap());
    assert!(remedies.eq(["time-field ts", "device-field meta.sensor_id", "device-field sensorId"]));
    assert_eq!(rows.len(), 2);
}

#[test]
fn a_typed_template_changes_no_reading() {
    let mut rng = StdRng::seed_from_u64(3);
    let usual = [r#""d""#, "1718452800123", "21.5", "7", "3000000000", "true", r#""ok""#];
    let mut line = |is_odd: bool| {
        let mut values = usual.map(String::from);
        if is_odd {
            values[rng.random_range(0..usual.len())] = random_value(&mut rng, 1);
        }
        let [a, b, c, d, e, f, g] = values;
        let text = format!(
            r#"{{"deviceId":{a},"timestamp":{b},"c":{c},"m":{{"d":{d},"e":{e}}},"f":{f},"g":{g}}}"#
        );
        let mut bytes = text.into_bytes();
        if is_odd && rng.random_bool(0.2) {
            damage(&mut bytes, &mut rng);
        }
        bytes
    };
    let documents = |batch: &Batch| {
        Vec::from_iter(
            (0..batch.len()).map(|row| (batch.time[row], batch.document(row).to_vec().unwrap())),
        )
    };
    let mut together = decoder();
    let (mut expected, mut rejected, mut in_bulk) = (Vec::new(), 0, 0);
    for nth in 0..10_000 {
        let line = line(nth > 20 && nth % 4 == 0);
        let (alone, rejections) = decode(&line);
        expected.extend(documents(&alone));
        rejected += rejections.len();
        match if nth % 3 == 0 { together.typed_lines(&[&line[..], b"\r\n"].concat()).1 } else { 0 }
        {
            0 => together.message(&line, &Envelope::default()),
            lines => in_bulk += lines,
        }
    }
    let (batch, rejections) = readings(&mut together);
    assert_eq!((documents(&batch), rejections.len()), (expected, rejected));
    assert!(in_bulk > 2000, "{in_bulk}");
}

/// A leaf of a type that the BSON reader takes, or if `is_odd`, of any type.
fn random_leaf(rng: &mut StdRng, is_odd: bool) -> Bson {
    let binary = |subtype: u8| Bson::from(Binary { subtype: subtype.into(), bytes: vec![0, 1, 7] });
    let usual = [
        Bson::Null,
        rng.random_range(0..3).into(),
        rng.random_range(0..3i64).into(),
        (i64::MAX - rng.random_range(0..3)).into(),
        (*[0.5, 2.0, -0.0, 1e300, f64::INFINITY].choose(rng).unwrap()).into(),
        (*["", "a", "é\0\x01", "more than sixteen bytes of text"].choose(rng).unwrap()).into(),
        rng.random_bool(0.5).into(),
        DateTime::from_millis(rng.random_range(-9..9)).into(),
        ObjectId::from_bytes(rng.random()).into(),
        binary(*[0, 4, 0x20, 0x80].choose(rng).unwrap()),
        doc! {}.into(),
    ];
    let odd = [
        f64::NAN.into(),
        binary(2),
        Bson::Decimal128("1.50".parse().unwrap()),
        Bson::Timestamp(bson::Timestamp { time: 1, increment: 2 }),
        Bson::JavaScriptCode("f()".into()),
        Bson::MinKey,
        Vec::from_iter(0..rng.random_range(0..13)).into(),
        bson!([{ "b": 1, "a": [[], "x"] }, null]),
        (0..rng.random_range(10..105)).fold(1.into(), |inner: Bson, _| bson!({ "a": inner })),
        (0..rng.random_range(10..105)).fold(1.into(), |inner: Bson, _| bson!([inner])),
    ];
    if is_odd { &odd[..] } else { &usual[..] }.choose(rng).unwrap().clone()
}

/// A reading with its keys in a random order. `oddity` is the chance of each unusual choice.
fn random_reading(rng: &mut StdRng, depth: usize, oddity: f64) -> Document {
    let mut names = ["m", "d", "a", "b", "_id", "é", "", "a.b", "a_name_of_over_sixteen_bytes"];
    names.shuffle(rng);
    let mut fields = Vec::new();
    for name in names {
        if rng.random_bool(if depth == 0 { 0.85 } else { 0.35 }) {
            let is_odd = rng.random_bool(oddity);
            let value = match depth < 2 && rng.random_bool(if name == "m" { 0.6 } else { 0.1 }) {
                true => random_reading(rng, depth + 1, oddity).into(),
                false => random_leaf(rng, is_odd),
            };
            fields.push((name.to_owned(), value));
        }
    }
    if depth == 0 && !rng.random_bool(oddity) {
        let time = match rng.random_bool(oddity) {
            true => random_leaf(rng, false),
            false => DateTime::from_millis(T / 1_000_000 + rng.random_range(0..5000)).into(),
        };
        fields.insert(rng.random_range(0..=fields.len()), ("timestamp".into(), time));
    }
    fields.into_iter().collect()
}

fn time_series(device_fields: &[&str]) -> ReadingsSpec {
    ReadingsSpec {
        device_fields: device_fields.iter().map(|field| field.to_string()).collect(),
        is_device_optional: true,
        sorts_fields: true,
        ..ReadingsSpec::default()
    }
}

#[test]
fn the_bson_reader_agrees_with_the_general_route() {
    for seed in 0..100 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let spec = ReadingsSpec {
            is_device_optional: rng.random_bool(0.7),
            keeps_key_order: rng.random_bool(0.2),
            sorts_fields: rng.random_bool(0.5),
            ..time_series([&["m"][..], &["m", "d"], &["m.m"], &[]][seed as usize % 4])
        };
        let (mut fast, mut general) = (Decoder::new(Some(&spec)), Decoder::new(Some(&spec)));
        for origin in 0..200 {
            let mut bytes = value::encode(&random_reading(rng, 0, 0.05)).unwrap().into_bytes();
            // Another letter or digit makes a name occur twice, or misnumbers an array's item.
            let at = rng.random_range(4..bytes.len() * 3);
            match bytes.get_mut(at) {
                Some(byte @ (b'a' | b'b' | b'0'..=b'9')) => *byte ^= 3,
                Some(byte) => *byte = *[0, 1, 2, 3, 4, 5, 8, b'a', 0xff].choose(rng).unwrap(),
                None => {}
            }
            assert_eq!(value::check(&bytes).is_ok(), value::parsed_size(&bytes).is_ok());
            let key = rng.random_bool(0.1).then_some(&b"key"[..]);
            let millis = rng.random_bool(0.5).then_some(9);
            let envelope =
                Envelope { origin, is_record: rng.random_bool(0.2), ..record(key, millis) };
            fast.read(&bytes, &envelope, MessageReader::bson);
            let mut reader = MessageReader::new(&mut general, &envelope, 0);
            let added = BsonParser::default().parse(&bytes).and_then(|it| reader.push(it, None));
            reader.record(added, &bytes, bytes.len());
        }
        assert!(fast.rows() > 10, "seed {seed}");
        assert!(outcome(&mut fast) == outcome(&mut general), "seed {seed}");
    }
}

#[test]
fn the_bson_reader_takes_usual_readings_and_stores_what_push_document_does() {
    let rng = &mut StdRng::seed_from_u64(1);
    let spec = ReadingsSpec { sorts_fields: false, ..time_series(&["m"]) };
    let mut row = RowWriter::new(spec.clone(), &Decoding::default());
    let mut reader = raw_bson::BsonReader::default();
    let mut builder = BatchBuilder::default();
    for _ in 0..3000 {
        let mut reading = random_reading(rng, 0, 0.0);
        reading.insert("list", bson!([1, "a", { "b": [2.5] }]));
        let decoded = reader.decode(&reading.to_vec().unwrap(), &mut row, &Envelope::default());
        assert!(decoded.is_some(), "{reading}");
        let time = reading.get_datetime("timestamp").unwrap().timestamp_millis() * 1_000_000;
        builder.push_document(&reading, time, &spec).unwrap();
    }
    assert!(stored(row.builder.batch()) == stored(builder.batch()));
}

#[test]
fn sorted_fields_have_one_shape_by_every_route() {
    let mut decoder = Decoder::new(Some(&time_series(&["m"])));
    let time = DateTime::from_millis(T / 1_000_000);
    let nested = doc! { "y": 1, "x": 2 };
    for reading in [
        doc! { "z": 1, "m": { "b": 1, "a": 2 }, "timestamp": time, "n": &nested },
        doc! { "n": &nested, "timestamp": time, "z": 1, "m": { "a": 2, "b": 1 } },
    ] {
        decoder.bson(&reading.to_vec().unwrap(), 0);
        decoder.json(Bson::from(reading).into_relaxed_extjson().to_string().as_bytes(), 0);
    }
    let batch = readings(&mut decoder).0;
    assert_eq!((batch.len(), batch.shapes.len(), batch.devices.len()), (4, 1, 1));
    let expected = doc! { "timestamp": time, "m": { "a": 2, "b": 1 }, "n": nested, "z": 1 };
    assert_eq!(batch.document(3).to_vec().unwrap(), expected.to_vec().unwrap());
}

#[test]
fn names_that_keep_changing_lose_no_reading() {
    let spec = time_series(&["m"]);
    let (mut fast, mut general) = (Decoder::new(Some(&spec)), Decoder::new(Some(&spec)));
    for (nth, width) in [700, 700, 3, 1500, 1500, 3, 3].into_iter().enumerate() {
        let mut reading = doc! { "m": "a", "timestamp": DateTime::from_millis(T / 1_000_000) };
        reading.extend((0..width).rev().map(|n| (format!("f{}", 400 * nth + n), Bson::Null)));
        fast.bson(&reading.to_vec().unwrap(), 0);
        MessageReader::new(&mut general, &Envelope::default(), 0).push(reading, None).unwrap();
    }
    assert!(outcome(&mut fast) == outcome(&mut general));
}
