//! MQTT sources, against a real Mosquitto.

use std::ops::Range;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::authority::Authority;
use crate::cluster::Cluster;
use crate::kafka::tools;
use crate::mosquitto::Mosquitto;
use crate::process::{Sonde, assert_refused, success, until};

const READINGS: &str = "farm.readings";
const FIELDS: [&str; 4] = ["--device-field", "deviceId", "--time-field", "timestamp"];

fn try_add(sonde: &Sonde, name: &str, url: &str, topic: &str, flags: &[&str]) -> Output {
    let words =
        ["source", "add", name, "--brokers", url, "--topic", topic, "--collection", READINGS];
    sonde.run(&[&words[..], flags].concat())
}

/// The collection is made first, so that the command does not listen for messages to go by.
fn add(sonde: &Sonde, broker: &Mosquitto, topic: &str, flags: &[&str]) {
    sonde.ok(&[&["collection", "create", READINGS], &FIELDS[..]].concat());
    success(try_add(sonde, "farm", &broker.url(), topic, flags));
}

fn status_when(sonde: &Sonde, name: &str, is_ready: impl Fn(&Value) -> bool) -> Value {
    until("the source's status", || {
        sonde.json(&["source", "list"]).into_iter().find(|it| it["name"] == name && is_ready(it))
    })
}

/// For each number, a reading with a time and a pulse with none.
fn publish(broker: &Mosquitto, numbers: Range<i64>) {
    let timed = |n| json!({"timestamp": 1_718_452_800 + n, "n": n}).to_string();
    broker.publish(numbers.flat_map(|n| {
        [(format!("farm/{}/up", n % 7), timed(n)), ("farm/gate/pulse".into(), "1".into())]
    }));
}

/// Waits for the last of the numbers up to `end`, and checks that each counts once.
#[track_caller]
fn assert_exact(sonde: &Sonde, broker: &Mosquitto, end: i64) {
    broker.publish([("farm/last/up", json!({"timestamp": 1_718_452_800, "end": end}).to_string())]);
    until("the last message", || sonde.query(READINGS, &json!([{"$match": {"end": end}}])).pop());
    let totals =
        json!([{"$group": {"_id": null, "n": {"$sum": "$n"}, "pulses": {"$sum": "$pulse"}}}]);
    assert_eq!(
        sonde.query(READINGS, &totals),
        [json!({"_id": null, "n": (0..end).sum::<i64>(), "pulses": end})]
    );
}

#[test]
fn a_topic_names_the_device_and_a_retained_message_adds_nothing() {
    for version in ["protocol.version=5", "protocol.version=3.1.1"] {
        let (broker, sonde) = (Mosquitto::start(), Sonde::start(&[]));
        broker.retain("farm/old/temp", "1");
        add(&sonde, &broker, "farm/#", &["-X", version]);
        broker.retain("farm/a/temp", "21.5");
        broker.publish([
            ("farm/b", r#"{"timestamp": 1718452800, "h": 40}"#),
            ("farm/a/temp", "offline"),
            ("other/a", "1"),
        ]);
        status_when(&sonde, "farm", |it| it["rejected"] == 1);
        sonde.ok(&["source", "pause", "farm"]);
        broker.publish([("farm/a/door", "true")]);
        sonde.ok(&["source", "resume", "farm"]);
        let source = status_when(&sonde, "farm", |it| it["stored"] == 3 && it["lag"] == 0);
        assert_eq!([&source["deviceFromKey"], &source["timeFromRecord"]], [3, 2]);
        let rows =
            sonde.query(READINGS, &json!([{"$sort": {"timestamp": 1}}, {"$unset": "timestamp"}]));
        assert_eq!(
            rows,
            [
                json!({"h": 40, "deviceId": "b"}),
                json!({"temp": 21.5, "deviceId": "a"}),
                json!({"door": true, "deviceId": "a"})
            ]
        );
        let letters = sonde.query("farm.readings.rejected", &json!([]));
        assert_eq!([&letters[0]["topic"], &letters[0]["preview"]], ["farm/a/temp", "offline"]);
        sonde.ok(&["source", "remove", "farm"]);
    }
}

#[test]
fn kills_and_a_restart_of_the_broker_lose_and_double_nothing() {
    for version in ["protocol.version=5", "protocol.version=3.1.1"] {
        let (mut broker, mut sonde) = (Mosquitto::start(), Sonde::start(&["--shards", "2"]));
        add(&sonde, &broker, "farm/+/+", &["-X", version]);
        // The journal trusts packet ids once it has seen them count upwards.
        for end in 1..=3 {
            publish(&broker, end - 1..end);
            assert_exact(&sonde, &broker, end);
        }
        // Between the journal and the readings, and between those and their acknowledgements.
        for (numbers, point) in
            [(3..300, "source-before-write"), (300..600, "source-before-commit")]
        {
            sonde.kill();
            publish(&broker, numbers);
            sonde.launch(&format!("{point}=panic"));
            until("the crash", || sonde.ended());
        }
        sonde.restart();
        publish(&broker, 600..1_500);
        broker.restart();
        publish(&broker, 1_500..2_000);
        sonde.restart();
        assert_exact(&sonde, &broker, 2_000);
        status_when(&sonde, "farm", |it| it["lag"] == 0 && it["stored"] == 4_004);
    }
}

#[test]
fn another_node_takes_the_session_over_from_one_that_dies_or_freezes() {
    let (broker, mut cluster) = (Mosquitto::start(), Cluster::start(3, &[]));
    add(&cluster[0], &broker, "farm/+/+", &[]);
    for end in 1..=3 {
        publish(&broker, end - 1..end);
        assert_exact(&cluster[0], &broker, end);
    }
    let holder = |cluster: &Cluster| {
        let source = status_when(&cluster[0], "farm", |it| {
            it["consumers"].as_array().is_some_and(|all| all.len() == 1)
        });
        cluster.node_at(source["consumers"][0]["node"].as_str().unwrap()).unwrap()
    };
    let first = holder(&cluster);
    publish(&broker, 3..3_000);
    cluster.kill(first);
    publish(&broker, 3_000..4_000);
    assert_exact(&cluster[cluster.others(first)[0]], &broker, 4_000);
    cluster.restart(first);
    cluster.settle();

    let second = holder(&cluster);
    publish(&broker, 4_000..7_000);
    cluster.pause(second);
    assert_exact(&cluster[cluster.others(second)[0]], &broker, 7_000);
    cluster.resume(second);
    publish(&broker, 7_000..8_000);
    assert_exact(&cluster[second], &broker, 8_000);
}

#[test]
fn tls_and_passwords_work_and_no_secret_is_shown() {
    let (authority, sonde) = (Authority::new(), Sonde::start(&[]));
    let [passwords, ca, certificate, key] =
        ["passwords", "ca.pem", "node.pem", "node.key"].map(|it| authority.path(it));
    success(
        Command::new(tools().join("bin/mosquitto_passwd"))
            .args(["-b", "-c", &passwords, "ada", "s3cr@t"])
            .output()
            .unwrap(),
    );
    let broker = Mosquitto::with(&format!(
        "password_file {passwords}\ncafile {ca}\ncertfile {certificate}\nkeyfile {key}\nrequire_certificate true"
    ));
    let properties = [("ca", &ca), ("certificate", &certificate), ("key", &key)]
        .map(|(name, file)| format!("-Xssl.{name}.location={file}"));
    let properties = properties.each_ref().map(String::as_str);
    let url = |password: &str| format!("mqtts://ada:{password}@127.0.0.1:{}", broker.other_port);
    sonde.ok(&["collection", "create", READINGS]);
    success(try_add(&sonde, "right", &url("s3cr%40t"), "a", &properties));
    for (password, properties, remedy) in [
        ("s3cr-wrong", &properties[..], "password"),
        ("s3cr%40t", &properties[1..], "ssl.ca.location"),
    ] {
        let refused = try_add(&sonde, "wrong", &url(password), "a", properties);
        assert_refused(&refused, &["is not added", remedy]);
        assert!(!String::from_utf8_lossy(&refused.stderr).contains("s3cr"));
    }
    broker.publish([("a", "1")]);
    status_when(&sonde, "right", |it| it["stored"] == 1);
    assert!(!format!("{}{}", sonde.status(), sonde.log()).contains("s3cr"));

    for (url, topic, flag, cause) in [
        ("mqtt://a:1,b:2", "a", "-Xusername=a", "one URL"),
        ("mqtt://127.0.0.1:1", "a/#/b", "-Xusername=a", "topic filter"),
        ("mqtt://127.0.0.1:1", "a", "-Xgroup.id=a", "client.id"),
        ("mqtt://127.0.0.1:1", "a", "--start=earliest", "no history"),
        ("mqtt://127.0.0.1:1", "a/+", "--device-level=3", "--device-level"),
        ("mqtt://127.0.0.1:1", "a", properties[0], "mqtts://"),
    ] {
        assert_refused(&try_add(&sonde, "bad", url, topic, &[flag]), &[cause]);
    }
}

#[test]
fn a_week_of_uplinks_joins_a_history_at_the_size_of_clean_readings() {
    const WEEK: i64 = 7 * 144;
    let time = |step: i64, device: i64| {
        jiff::Timestamp::from_second(1_718_452_800 + 600 * step + device).unwrap().to_string()
    };
    let tenths = |step: i64, device: i64| 150 + (step * 7 + device * 13) % 90;
    let all = |steps: Range<i64>| steps.flat_map(|step| (0..10).map(move |device| (step, device)));
    let csv = |steps| {
        let rows = all(steps).map(|(step, device)| {
            format!(
                "soil-{device},{},{:?}\n",
                time(step, device),
                tenths(step, device) as f64 / 10.0
            )
        });
        String::from_iter(["deviceId,timestamp,temperature\n".into()].into_iter().chain(rows))
    };
    let (broker, sonde) = (Mosquitto::start(), Sonde::start(&[]));
    success(sonde.import("farm.clean", &csv(-WEEK..WEEK), &[]));
    success(sonde.import(READINGS, &csv(-WEEK..0), &[]));
    let pipeline = json!([
        {"$match": {"uplink_message.decoded_payload": {"$exists": true}}},
        {"$project": {"deviceId": "$end_device_ids.device_id", "timestamp": "$received_at",
                      "temperature": {"$divide": ["$uplink_message.decoded_payload.t", 10]}}},
    ]);
    success(try_add(
        &sonde,
        "farm",
        &broker.url(),
        "v3/farm/devices/+/up",
        &["--pipeline", &pipeline.to_string()],
    ));
    broker.publish([("v3/farm/devices/soil-0/up", r#"{"join_accept": {}}"#)]);
    broker.publish(all(0..WEEK).map(|(step, device)| {
        let uplink = json!({
            "end_device_ids": {"device_id": format!("soil-{device}"), "application_ids": {"application_id": "farm"}},
            "received_at": time(step, device),
            "uplink_message": {"f_cnt": step, "decoded_payload": {"t": tenths(step, device)},
                "rx_metadata": [{"gateway_ids": {"gateway_id": "barn"}, "rssi": -60 - step % 40}],
                "settings": {"frequency": "868100000", "timestamp": step * 600_000_000 % (1 << 32)}},
        });
        (format!("v3/farm/devices/soil-{device}/up"), uplink.to_string())
    }));
    let source = status_when(&sonde, "farm", |it| it["stored"] == 10 * WEEK);
    assert_eq!([&source["skipped"], &source["rejected"]], [1, 0]);
    assert!(sonde.query(READINGS, &json!([])) == sonde.query("farm.clean", &json!([])));
    sonde.ok(&["compact"]);
    let collections = sonde.json(&["collection", "list"]);
    let bytes = |name: &str| {
        collections.iter().find(|it| it["name"] == name).unwrap()["bytes"].as_f64().unwrap()
    };
    println!("{} bytes, and {} sent clean", bytes(READINGS), bytes("farm.clean"));
    assert!(bytes(READINGS) <= 1.2 * bytes("farm.clean"));
}

#[test]
fn a_long_array_is_stored_whole_or_not_at_all_and_replayed_by_its_own_source() {
    let (broker, sonde) = (Mosquitto::start(), Sonde::start(&[]));
    let pipeline = |kind: &str, time: &str| {
        json!([{"$match": {"kind": kind}}, {"$unwind": "$all"}, {"$project": {"timestamp": time, "n": "$all.n"}}])
            .to_string()
    };
    add(&sonde, &broker, "farm/+", &["--pipeline", &pipeline("a", "$all.at")]);
    success(try_add(
        &sonde,
        "other",
        &broker.url(),
        "farm/+",
        &["--pipeline", &pipeline("b", "$all.at")],
    ));
    let item = |n: i64| {
        let time = 1_718_452_800 + n;
        json!({"n": n, "at": if n == 2_000 { json!("never") } else { json!(time) }, "sent": time})
    };
    let message = |numbers: Range<i64>| {
        json!({"kind": "a", "all": Vec::from_iter(numbers.map(item))}).to_string()
    };
    broker.publish([("farm/a", message(0..1_500)), ("farm/a", message(1_500..3_000))]);
    status_when(&sonde, "farm", |it| it["stored"] == 1_500 && it["rejected"] == 1);
    sonde.ok(&["source", "set", "farm", "--pipeline", &pipeline("a", "$all.sent")]);
    sonde.ok(&["rejected", "replay", READINGS]);
    assert_eq!(sonde.query(READINGS, &json!([{"$count": "n"}])), [json!({"n": 3_000})]);
}
