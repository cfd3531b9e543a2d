//! `sonde rejected`: listing, replaying and capping dead letters.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use serde_json::{Value, json};

use crate::chunks::{column, ok};
use crate::cluster::Cluster;
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, success, until};
use crate::registry::Registry;
use crate::workload::{READINGS, add_source};

const LETTERS: &str = "plant.readings.rejected";

fn rejected(sonde: &Sonde, verb: &str, flags: &[&str]) -> Vec<Value> {
    sonde.json(&[&["rejected", verb, READINGS], flags].concat())
}

/// How many letters were replayed, readings stored, and letters kept.
fn replay(sonde: &Sonde, flags: &[&str]) -> [u64; 3] {
    let report = rejected(sonde, "replay", flags).remove(0);
    ["replayed", "stored", "kept"].map(|key| report[key].as_u64().unwrap())
}

fn reading(sonde: &Sonde, n: i32) -> Value {
    let mut found = sonde.query(READINGS, &json!([{"$match": {"n": n}}]));
    assert_eq!(found.len(), 1, "{found:?}");
    found.remove(0)
}

fn letter(origin: Document, bytes: &[u8]) -> Document {
    let kept = Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() };
    doc! { "_id": origin, "reason": "made up", "length": bytes.len() as i64, "bytes": kept }
}

/// Letters that a broker or a MongoDB would be slow to bring about.
fn keep(sonde: &Sonde, letters: impl IntoIterator<Item = Document>) {
    let line = |letter| format!("{}\n", Bson::Document(letter).into_canonical_extjson());
    success(sonde.import(
        LETTERS,
        &letters.into_iter().map(line).collect::<String>(),
        &["--plain"],
    ));
}

#[test]
fn letters_are_listed_and_replayed_once_even_through_a_crash() {
    let kafka = Kafka::start();
    kafka.create_topic("mixed", 1);
    let messages = [
        (None, r#"{"deviceId": "a", "timestamp": 1718452800, "n": 0}"#),
        (None, r#"{"sensorId": "b", "ts": 1718452800000000001, "n": 1}"#),
        (None, r#"{"sensorId": "b", "ts": 1718452800000000002, "n": 2}"#),
        (Some("c"), r#"{"ts": 1718452800, "n": 3}"#),
        (None, r#"{"meta": {"unit": "d"}, "n": 4}"#),
        (None, r#"{"deviceId": "e", "timestamp": "soon", "ts": 1718452800, "n": 5}"#),
        (None, r#"{"deviceId": "f", "timestamp": "later", "n": 6}"#),
        (None, "{\"deviceId\":\"a\",\u{1b}[2J"),
    ];
    kafka.produce("mixed", messages.map(|(key, value)| (key.map(Vec::from), Some(value.into()))));
    let mut sonde = Sonde::start(&["--shards", "2"]);
    sonde.ok(&["collection", "create", READINGS]);
    assert!(rejected(&sonde, "list", &[]).is_empty());
    assert_eq!(replay(&sonde, &[]), [0, 0, 0]);
    add_source(&sonde, &kafka, "s", "mixed", &[]);
    assert_eq!(sonde.caught_up("s")["rejected"], 7);

    let table = sonde.ok(&["rejected", "list", LETTERS]);
    for words in ["mixed/0@5", r#"{"meta": {"unit": "d"}, "n": 4}"#, "no device", "By reason"] {
        assert!(table.contains(words) && !table.contains('\u{1b}'), "{words} is not in {table}");
    }
    let offsets = |flags: &[&str]| -> Vec<Value> {
        rejected(&sonde, "list", flags).iter().map(|it| it["origin"]["offset"].clone()).collect()
    };
    assert_eq!(offsets(&["--limit", "2"]), [7, 6]);
    assert_eq!(offsets(&["--reason", "sensorId", "--filter", r#"{"offset": {"$gt": 1}}"#]), [2]);
    let summary = rejected(&sonde, "list", &["--summary"]);
    assert_eq!(summary.iter().map(|it| &it["letters"]).collect::<Vec<_>>(), [2, 2, 1, 1, 1]);
    assert_refused(&sonde.run(&["rejected", "list", "plant.typo"]), &["no collection"]);
    let twice = ["rejected", "replay", READINGS, "--device-field", "a", "--device-field", "b"];
    assert_refused(&sonde.run(&twice), &["deviceId", "one --device-field for each"]);

    assert_eq!(replay(&sonde, &[]), [0, 0, 7]);
    let named = ["--device-field", "sensorId", "--time-field", "ts"];
    let preview = rejected(&sonde, "replay", &[&named[..], &["--dry-run"]].concat());
    assert_eq!(preview.iter().map(|it| &it["deviceId"]).collect::<Vec<_>>(), ["b", "b"]);
    assert_eq!((sonde.count(READINGS), sonde.count(LETTERS)), (1, 7));

    sonde.launch("replay-before-delete=panic");
    assert!(sonde.comes_up());
    assert!(!sonde.run(&[&["rejected", "replay", READINGS], &named[..]].concat()).status.success());
    sonde.restart();
    // The two are a nanosecond apart.
    assert_eq!((sonde.count(READINGS), sonde.count(LETTERS)), (3, 7));
    assert_eq!(replay(&sonde, &named), [2, 2, 5]);
    assert_eq!(replay(&sonde, &named), [0, 0, 5]);
    let time = json!({"$date": "2024-06-15T12:00:00Z"});
    assert_eq!(reading(&sonde, 1), json!({"deviceId": "b", "timestamp": time, "n": 1}));

    // One takes its key for its device, and one has a value in the way.
    assert_eq!(replay(&sonde, &["--time-field", "ts"]), [2, 2, 3]);
    assert_eq!(reading(&sonde, 3)["deviceId"], "c");
    assert_eq!(reading(&sonde, 5)["timestamp_original"], "soon");
    let sent = &rejected(&sonde, "list", &["--filter", r#"{"offset": 4}"#])[0]["origin"];
    assert_eq!(replay(&sonde, &["--device-field", "meta.unit"]), [1, 1, 2]);
    assert_eq!(
        reading(&sonde, 4),
        json!({"deviceId": "d", "timestamp": sent["timestamp"], "n": 4})
    );
    assert_eq!((sonde.count(READINGS), sonde.count(LETTERS)), (6, 2));

    a_replay_follows_its_sources_settings(&kafka, &sonde);
}

fn a_replay_follows_its_sources_settings(kafka: &Kafka, sonde: &Sonde) {
    kafka.create_topic("bundled", 1);
    let local = "2024-06-15 14:00:00";
    let item = json!({"deviceId": "g", "all": [{"ts": local, "n": 10}]});
    let whole = json!({"deviceId": "h", "other": [{"ts": local, "n": 11}, {"ts": 1, "n": 12}]});
    // Schema 1: the text "i", then 13 in Avro's zigzag.
    let avro = vec![0, 0, 0, 0, 1, 2, b'i', 26];
    let values = [item.to_string().into(), whole.to_string().into(), avro];
    kafka.produce("bundled", values.map(|value| (None, Some(value))));
    add_source(sonde, kafka, "b", "bundled", &["--unwind", "all", "--timezone", "Europe/Brussels"]);
    assert_eq!(sonde.caught_up("b")["rejected"], 3);

    let only = ["--filter", r#"{"topic": "bundled"}"#];
    let replay_with = |flags: &[&str]| replay(sonde, &[&only, flags].concat());
    assert_eq!(replay_with(&[]), [0, 0, 3]);
    assert_eq!(replay_with(&["--time-field", "ts"]), [1, 1, 2]);
    assert_eq!(
        replay_with(&["--time-field", "ts", "--unwind", "other", "--time-unit", "ms"]),
        [1, 2, 1]
    );
    for (n, time) in [
        (10, "2024-06-15T12:00:00Z"),
        (11, "2024-06-15T12:00:00Z"),
        (12, "1970-01-01T00:00:00.001Z"),
    ] {
        assert_eq!(reading(sonde, n)["timestamp"]["$date"], time);
    }

    sonde.ok(&["source", "remove", "b"]);
    let command = [&["rejected", "replay", READINGS][..], &only].concat();
    assert!(
        String::from_utf8_lossy(&sonde.run(&command).stderr).contains("No source reads bundled")
    );
    let registry = Registry::start("Basic YTpi");
    let url = format!("http://a:b@{}", registry.address);
    add_source(sonde, kafka, "b", "bundled", &["--schema-registry", &url, "--start", "latest"]);
    let fields = json!([{"name": "deviceId", "type": "string"}, {"name": "n", "type": "int"}]);
    let schema = json!({"type": "record", "name": "Reading", "fields": fields}).to_string();
    registry.put("/schemas/ids/1", json!({"schema": schema}));
    registry.fail(Some(503));
    assert_refused(&sonde.run(&command), &["registry"]);
    registry.fail(None);
    assert_eq!(replay_with(&[]), [1, 1, 0]);
    assert_eq!(reading(sonde, 13)["deviceId"], "i");
}

#[test]
fn a_replay_takes_a_migrations_letters_and_none_that_would_do_harm() {
    let sonde = Sonde::start(&[]);
    sonde.ok(&["collection", "create", READINGS]);
    let time = DateTime::from_millis(1718452800000);
    let document =
        |n: i32| doc! { "_id": n, "unit": n, "timestamp": time, "n": n }.to_vec().unwrap();
    let record = |offset: i64| doc! { "topic": "t", "partition": 0, "offset": offset, "item": 0 };
    let mut truncated = letter(record(0), br#"{"unit": 3, "timestamp": 1718452800, "n": 3}"#);
    truncated.insert("length", 20_i64 << 20);
    keep(
        &sonde,
        [
            letter(doc! { "from": "a.b", "id": 1, "item": 0 }, &document(1)),
            letter(doc! { "from": "a.b", "id": 2, "item": 0, "displaced": 7 }, &document(2)),
            truncated,
            letter(record(1), br#"[{"unit": 4, "timestamp": 1718452800, "n": 4}, 7]"#),
            doc! { "_id": "a note" },
        ],
    );
    let report = rejected(&sonde, "replay", &["--device-field", "unit"]).remove(0);
    assert_eq!([&report["replayed"], &report["kept"]], [1, 4]);
    for words in ["would overwrite", "only a part", "--partial", "not a dead letter"] {
        assert!(report.to_string().contains(words), "{words} is not in {report}");
    }
    let time = json!({"$date": "2024-06-15T12:00:00Z"});
    assert_eq!(
        sonde.query(READINGS, &json!([])),
        [json!({"deviceId": 1, "timestamp": time, "n": 1})]
    );
    assert_eq!(replay(&sonde, &["--device-field", "unit", "--partial"]), [0, 1, 4]);
    assert_eq!(reading(&sonde, 4)["deviceId"], 4);
    assert!(sonde.ok(&["rejected", "list", READINGS]).contains("a.b 2"));
}

#[test]
fn a_message_too_long_for_one_document_is_kept_and_replayed_whole() {
    let kafka = Kafka::start();
    kafka.create_topic("long", 1);
    let item = |n: i32| json!({"n": n, "timestamp": 1718452800 + n}).to_string();
    let padding = " ".repeat(16 << 20);
    let message = format!(r#"{{"deviceId": "a", "all": [{},{padding}{}]}}"#, item(1), item(2));
    kafka.produce("long", [(None, Some(message.clone().into()))]);
    let sonde = Sonde::start(&[]);
    sonde.ok(&["collection", "create", READINGS]);
    add_source(&sonde, &kafka, "s", "long", &["--unwind", "other"]);
    assert_eq!(sonde.caught_up("s")["rejected"], 1);
    let lengths = json!([{"$project": {"length": 1, "stored": {"$bsonSize": "$$ROOT"}}}]);
    let pieces = sonde.query(LETTERS, &lengths);
    assert_eq!(column(&pieces, "length"), [message.len() as u64; 2]);
    assert!(column(&pieces, "stored").iter().sum::<u64>() > message.len() as u64);

    let tail = ["--unwind", "all", "--filter", r#"{"_id.piece": 1}"#];
    assert_eq!(replay(&sonde, &tail), [0, 0, 1]);
    assert_eq!(replay(&sonde, &tail[..2]), [2, 2, 0]);
    assert_eq!((sonde.count(READINGS), sonde.count(LETTERS)), (2, 0));
}

#[test]
fn letters_and_job_rows_stay_in_their_collections_zone_and_only_new_ones_need_a_choice() {
    let kafka = Kafka::start();
    kafka.create_topic("zoned", 1);
    let send = |text: &str| kafka.produce("zoned", [(None, Some(text.into()))]);
    let mut cluster = Cluster::start(1, &["--replicas", "1", "--shards", "1"]);
    cluster.add_node(&["--zone", "eu"]);
    cluster.add_node(&["--zone", "us"]);
    let sonde = &cluster[0];
    for line in [
        "balancer off",
        "shard add --zone eu",
        "shard add --zone us",
        "collection create C",
        "zone assign C eu",
        "job create hourly --from C --into plant.hourly",
    ] {
        ok(sonde, line);
    }
    let shards = || {
        ok(sonde, "job run hourly");
        [LETTERS, "plant.hourly"]
            .map(|name| column(&ok(sonde, &format!("chunk list {name}")), "shard")[0])
    };
    send(r#"{"deviceId": "a", "timestamp": 1718452800}"#);
    send("damaged");
    add_source(sonde, &kafka, "s", "zoned", &[]);
    assert_eq!((&sonde.caught_up("s")["rejected"], shards()), (&json!(1), [1, 1]));
    ok(sonde, "zone assign C us");
    assert_eq!(shards(), [2, 2]);

    ok(sonde, r#"zone assign C eu --min {"deviceId":"m"}"#);
    send("damaged too");
    until("the second letter", || (sonde.count(LETTERS) == 2).then_some(()));
    assert_eq!(shards(), [2, 2]);
    let status = sonde.ok(&["status"]);
    for name in [LETTERS, "plant.hourly"] {
        assert!(status.contains(&format!("`sonde zone assign {name} ZONE`")), "{status}");
    }
    let create = ["job", "create", "new", "--from", READINGS, "--into", "plant.new"];
    assert_refused(&sonde.run(&create), &["`sonde zone assign plant.new ZONE`"]);
    ok(sonde, "zone assign plant.new eu");
    sonde.ok(&create);
    ok(sonde, &format!("zone assign {LETTERS} eu"));
    ok(sonde, "zone assign plant.hourly us");
    assert!(!sonde.ok(&["status"]).contains("zone assign"));
    // With the balancer off, the letters move when the next is written.
    send("damaged again");
    assert_eq!((&sonde.caught_up("s")["rejected"], shards()), (&json!(3), [1, 2]));
    assert_eq!((sonde.count(LETTERS), sonde.count("plant.hourly")), (3, 1));
}

#[test]
fn a_full_cap_holds_only_the_partitions_with_bad_messages_and_drops_nothing() {
    const BAD: u64 = 2_000;
    const CAP: u64 = 50 << 10;
    let kafka = Kafka::start();
    let send = |topic: &str, values: Vec<String>| {
        kafka.produce(topic, values.into_iter().map(|value| (None, Some(value.into()))));
    };
    let good = |n: u64| json!({"deviceId": "a", "timestamp": 1718452800 + n}).to_string();
    ["site.bad", "site.good"].iter().for_each(|topic| kafka.create_topic(topic, 1));
    // Each has a reading beside what is rejected.
    send("site.bad", (0..BAD).map(|n| format!("[{}, 7]", good(n))).collect());
    let mut sonde = Sonde::start(&["--shards", "2"]);
    sonde.ok(&["collection", "create", READINGS]);
    rejected(&sonde, "cap", &["50KiB"]);
    add_source(&sonde, &kafka, "s", r"^site\..*", &[]);

    // Returns how many letters there are, once every other bad message is in the lag.
    let waits = |sonde: &Sonde, above: u64, goods: u64| {
        until("the source to wait", || {
            let source = sonde.json(&["source", "list"]).remove(0);
            let letters = source["rejected"].as_u64().filter(|&letters| letters > above)?;
            let place = format!("site.bad waits at offset {letters},");
            let is_held =
                source["error"].as_str()?.contains(&place) && source["state"] == "waiting";
            let is_whole = source["lag"] == BAD - letters && source["stored"] == letters + goods;
            (is_held && is_whole).then_some(letters)
        })
    };
    let kept = waits(&sonde, 0, 0);
    let size = json!([{"$group": {"_id": 0, "bytes": {"$sum": {"$bsonSize": "$$ROOT"}}}}]);
    let bytes = sonde.query(LETTERS, &size)[0]["bytes"].as_u64().unwrap();
    assert!((CAP * 9 / 10..=CAP).contains(&bytes), "{bytes}");
    assert!(sonde.ok(&["status"]).contains("`sonde rejected cap plant.readings SIZE`"));
    let place = format!("site.bad/0@{kept}");
    assert_refused(&sonde.run(&["source", "skip", "s", &place]), &["does not wait at a corrupt"]);

    sonde.restart();
    send("site.good", (BAD..BAD + 10).map(good).collect());
    assert_eq!((waits(&sonde, 0, 10), sonde.count(LETTERS)), (kept, kept));

    sonde.ok(&["delete", LETTERS, "--filter", r#"{"offset": {"$lt": 50}}"#]);
    waits(&sonde, kept + 40, 10);
    rejected(&sonde, "cap", &["10MiB"]);
    let source = sonde.caught_up("s");
    assert_eq!([&source["rejected"], &source["stored"]], [BAD, BAD + 10]);
    assert_eq!([sonde.count(LETTERS), sonde.count(READINGS)], [BAD - 50, BAD + 10]);

    // A lower cap drops nothing either, until the user chooses that.
    rejected(&sonde, "cap", &["50KiB"]);
    sonde.restart();
    send("site.bad", vec!["damaged".into()]);
    until("the source to wait", || sonde.ok(&["status"]).contains("is full").then_some(()));
    assert_eq!(sonde.count(LETTERS), BAD - 50);
    rejected(&sonde, "cap", &["--when-full", "drop-oldest"]);
    assert_eq!(sonde.caught_up("s")["rejected"], BAD + 1);
    until("the oldest to be dropped", || (sonde.count(LETTERS) <= kept).then_some(()));
}

#[test]
fn a_cap_that_is_told_to_drops_the_oldest_and_its_count_outlives_every_node() {
    let mut cluster = Cluster::start(3, &["--shards", "1"]);
    cluster.settle();
    cluster[0].ok(&["collection", "create", READINGS]);
    assert_eq!(rejected(&cluster[0], "cap", &[]), [json!({"maxBytes": 256 << 20, "dropped": 0})]);
    assert_refused(&cluster[0].run(&["rejected", "cap", READINGS, "1023"]), &["1KiB"]);
    rejected(&cluster[1], "cap", &["20KiB", "--when-full", "drop-oldest"]);

    // Later letters have lower offsets, so only their times tell their age.
    let numbered = |n: i64| {
        let time = DateTime::from_millis(n);
        letter(doc! { "topic": "t", "offset": 1000 - n, "timestamp": time }, &[b'x'; 900])
    };
    let each = numbered(0).to_vec().unwrap().len() as i64;
    let fit = (20 << 10) * 9 / 10 / each;
    let assert_newest_of = |sonde: &Sonde, total: i64, others: i64| {
        until("the cap to hold", || (sonde.count(LETTERS) == fit as u64).then_some(()));
        let kept = rejected(sonde, "list", &["--limit", "0"]);
        let kept: Vec<_> =
            kept.iter().map(|it| 1000 - it["origin"]["offset"].as_i64().unwrap()).collect();
        assert_eq!(kept, Vec::from_iter((total - fit..total).rev()));
        let warning = format!("{LETTERS}: {} of the oldest dead letters", total + others - fit);
        let warnings = sonde.status()["warnings"].to_string();
        assert!(warnings.contains(&warning), "{warning} is not in {warnings}");
    };
    let too_large = letter(doc! { "timestamp": DateTime::from_millis(999) }, &[b'x'; 30_000]);
    keep(&cluster[2], (0..50).map(numbered).chain([too_large]));
    assert_newest_of(&cluster[2], 50, 1);
    let primary = cluster.primary(0);
    until("the log to say so", || {
        (0..3).any(|node| cluster[node].log().contains("oldest dead letters")).then_some(())
    });

    cluster.kill(primary);
    let other = cluster.others(primary)[0];
    keep(&cluster[other], (50..80).map(numbered));
    assert_newest_of(&cluster[other], 80, 1);

    (0..3).for_each(|node| cluster.kill(node));
    (0..3).for_each(|node| cluster.launch(node, ""));
    (0..3).for_each(|node| assert!(cluster[node].comes_up()));
    cluster.settle();
    assert_newest_of(&cluster[primary], 80, 1);

    cluster[0].ok(&["collection", "drop", LETTERS, "--yes"]);
    assert_eq!(
        rejected(&cluster[0], "cap", &[]),
        [json!({"maxBytes": 20 << 10, "dropped": 0, "dropOldest": true})]
    );
}
