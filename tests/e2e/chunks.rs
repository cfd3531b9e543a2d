//! The commands for chunks, shards, zones and the balancer.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::process::{Sonde, assert_refused, success, until};
use crate::workload::READINGS;

/// 2024-06-15T00:00:00Z.
pub const MIDNIGHT: u64 = 1_718_409_600;

/// Two readings an hour from each of `d0`, `d1` and so on.
pub fn readings(devices: u64, hours: u64) -> String {
    let reading = |n: u64| {
        let time = MIDNIGHT + n / devices * 1800;
        format!("{}\n", json!({"deviceId": format!("d{}", n % devices), "timestamp": time, "v": n}))
    };
    (0..devices * hours * 2).map(reading).collect()
}

/// Of a command whose arguments have no spaces. `C` stands for the readings collection.
fn words(line: &str) -> Vec<&str> {
    line.split(' ').map(|word| if word == "C" { READINGS } else { word }).collect()
}

#[track_caller]
pub fn ok(sonde: &Sonde, line: &str) -> Vec<Value> {
    sonde.json(&words(line))
}

#[track_caller]
fn refused(sonde: &Sonde, line: &str, said: &[&str]) {
    assert_refused(&sonde.run(&words(line)), said);
}

pub fn column(rows: &[Value], key: &str) -> Vec<u64> {
    rows.iter().map(|row| row[key].as_u64().unwrap()).collect()
}

fn shards(sonde: &Sonde, key: &str) -> Vec<u64> {
    column(sonde.status()["shards"].as_array().unwrap(), key)
}

/// 10 devices and 4 hours in one chunk on shard 0, an empty shard 1, and the balancer off.
fn by_hand() -> Sonde {
    let sonde = Sonde::start(&[]);
    ok(&sonde, "balancer off");
    success(sonde.import(READINGS, &readings(10, 4), &[]));
    assert_eq!(sonde.ok(&["shard", "add"]), "Added shard 1\n");
    sonde
}

#[test]
fn a_split_says_where_it_fell_and_moves_no_data() {
    let sonde = by_hand();
    ok(&sonde, "compact");
    let bytes = shards(&sonde, "bytes");
    ok(&sonde, r#"chunk split C --at {"deviceId":"d3"}"#);
    let inside = r#"chunk split C --at {"deviceId":"d7","timestamp":"2024-06-15T01:45:00Z"}"#;
    let fell = json!({"deviceId": "d7", "timestamp": {"$date": "2024-06-15T01:00:00Z"}});
    assert_eq!(ok(&sonde, inside), [json!({"at": fell, "split": true})]);
    assert_eq!(ok(&sonde, inside), [json!({"at": fell, "split": false})]);

    let chunks = ok(&sonde, "chunk list C");
    assert_eq!(column(&chunks, "readings"), [24, 34, 22]);
    assert_eq!(column(&chunks, "shard"), [0, 0, 0]);
    assert_eq!((&chunks[1]["max"], &chunks[2]["min"]), (&fell, &fell));
    assert_eq!(chunks[0]["min"]["deviceId"], json!({"$minKey": 1}));
    assert!(column(&chunks, "bytes").iter().all(|&bytes| bytes > 0), "{chunks:?}");
    // A shared segment's bytes are apportioned. A chunk that is weighed between the two splits keeps
    // the larger share of the segment's overhead that it had then.
    assert!(shards(&sonde, "bytes")[0].abs_diff(bytes[0]) <= bytes[0] / 5, "{chunks:?}");
    assert_eq!(shards(&sonde, "readings"), [80, 0]);
    assert_eq!(ok(&sonde, "balancer status")[0]["bytesMoved"], 0);
}

#[test]
fn mistakes_are_refused_with_the_remedy() {
    let sonde = by_hand();
    ok(&sonde, "collection create a.plain --plain");
    ok(&sonde, r#"collection create a.hashed --shard-key {"deviceId":"hashed"}"#);
    for (line, said) in [
        ("chunk list a.none", "sonde collection list"),
        ("chunk split a.none --at {}", "no collection a.none"),
        ("chunk split C --at d3", "not a JSON object"),
        ("chunk split C --at {}", "deviceId is missing"),
        (r#"chunk split C --at {"sensor":1}"#, "deviceId, timestamp"),
        (r#"chunk split C --at {"deviceId":"d1","timestamp":true}"#, "must be a date"),
        (r#"chunk split C --at {"deviceId":{"$maxKey":1}}"#, "an end of"),
        (r#"chunk split a.plain --at {"_id":1}"#, "it can move"),
        (r#"chunk move C --containing {"deviceId":"d1"} --to 7"#, "no shard 7"),
        (
            r#"chunk move C --containing {"timestamp":"2024-06-15T00:00:00Z"} --to 1"#,
            "deviceId is not",
        ),
        ("shard add --zone mars", "sonde serve --zone mars"),
        ("shard drain 7", "no shard 7"),
        ("zone assign C mars", "sonde shard add --zone mars"),
        (r#"zone assign a.plain mars --min {"_id":5}"#, "pinned whole"),
        (r#"zone assign a.hashed mars --min {"deviceId":"a"} --max {"deviceId":"m"}"#, "is hashed"),
        ("zone list a.none", "no collection a.none"),
        ("zone remove C mars", "sonde zone list"),
    ] {
        refused(&sonde, line, &[said]);
    }
    assert_eq!(column(&ok(&sonde, "chunk list C"), "readings"), [80]);
}

#[test]
fn a_chunk_that_cannot_be_split_still_moves() {
    let sonde = Sonde::start(&["--chunk-size", "1KiB"]);
    ok(&sonde, "balancer off");
    ok(&sonde, r#"collection create C --shard-key {"deviceId":1}"#);
    let noisy = |n: u32| {
        format!(
            "{}\n",
            json!({"deviceId": "d0", "timestamp": MIDNIGHT + u64::from(n) * 1800, "v": f64::from(n).sin()})
        )
    };
    success(sonde.import(READINGS, &(0..600).map(noisy).collect::<String>(), &[]));
    ok(&sonde, "shard add");
    let to_1 = r#"chunk move C --containing {"deviceId":"d0"} --to 1"#;
    assert_eq!(ok(&sonde, to_1)[0]["from"], 0);
    assert!(sonde.ok(&words(to_1)).starts_with("Shard 1 already has"));
    assert!(column(&ok(&sonde, "chunk list C"), "bytes").iter().any(|&bytes| bytes > 1024));
    assert_eq!((shards(&sonde, "readings"), sonde.count(READINGS)), (vec![0, 600], 600));

    let balancer = ok(&sonde, "balancer status").remove(0);
    assert_eq!((&balancer["state"], &balancer["chunkSize"]), (&json!("off"), &json!(1024)));
    assert_eq!((&balancer["moves"], &balancer["underWay"]), (&json!(1), &json!([])));
    assert!(balancer["bytesMoved"].as_u64().unwrap() > 1024, "{balancer}");
    assert_eq!(balancer["recent"][0]["reason"], "asked for by hand");
    assert!(sonde.ok(&["balancer", "status"]).contains("asked for by hand"));
    assert_eq!(ok(&sonde, "balancer on")[0]["state"], "on");
}

#[test]
fn plain_collections_a_jobs_output_and_dead_letters_move_whole() {
    let sonde = by_hand();
    let dead_letters = format!("{READINGS}.rejected");
    for name in ["a.rooms", &dead_letters] {
        success(sonde.import(name, "{\"_id\": 1}\n{\"_id\": \"b\"}\n", &["--plain"]));
    }
    ok(&sonde, "job create hourly --from C --into a.hourly");
    ok(&sonde, "job run hourly");
    for (name, documents) in [("a.rooms", 2), (&dead_letters, 2), ("a.hourly", 40)] {
        let before = sonde.query(name, &json!([{"$sort": {"_id": 1}}]));
        let to = 1 - column(&ok(&sonde, &format!("chunk list {name}")), "shard")[0];
        ok(&sonde, &format!("chunk move {name} --containing {{}} --to {to}"));
        let chunks = ok(&sonde, &format!("chunk list {name}"));
        assert_eq!(
            (column(&chunks, "shard"), column(&chunks, "documents")),
            (vec![to], vec![documents])
        );
        assert_eq!(sonde.query(name, &json!([{"$sort": {"_id": 1}}])), before);
    }
    success(sonde.import(READINGS, &readings(11, 4), &[]));
    ok(&sonde, "job run hourly");
    assert_eq!(sonde.count("a.hourly"), 44);
}

#[test]
fn the_list_counts_each_reading_once_while_chunks_move() {
    let mut sonde = by_hand();
    ok(&sonde, r#"chunk split C --at {"deviceId":"d5"}"#);
    // Holds open the moments when the catalog names a donor that has let go.
    sonde.launch("migration=return(after-release)");
    assert!(sonde.comes_up());
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            for to in [1, 0, 1, 0] {
                ok(&sonde, &format!(r#"chunk move C --containing {{"deviceId":"d7"}} --to {to}"#));
            }
        });
        while !mover.is_finished() {
            assert_eq!(column(&ok(&sonde, "chunk list C"), "readings"), [40, 40]);
        }
    });
}

#[test]
fn turning_the_balancer_off_waits_for_the_move_under_way() {
    let mut sonde = by_hand();
    sonde.launch("migration=return(after-copy)");
    assert!(sonde.comes_up());
    thread::scope(|scope| {
        scope.spawn(|| ok(&sonde, r#"chunk move C --containing {"deviceId":"d7"} --to 1"#));
        until("the move to begin", || {
            let status = ok(&sonde, "balancer status").remove(0);
            (status["underWay"][0]["to"] == 1 || status["moves"] == 1).then_some(())
        });
        assert_eq!(ok(&sonde, "balancer off")[0]["moves"], 1);
    });
}

#[test]
fn draining_moves_everything_with_the_balancer_off() {
    let sonde = Sonde::start(&["--shards", "3"]);
    ok(&sonde, "balancer off");
    success(sonde.import(READINGS, &readings(9, 2), &[]));
    for name in ["a.one", "a.two", "a.three"] {
        success(sonde.import(name, "{\"_id\": 1}\n", &["--plain"]));
    }
    ok(&sonde, "shard drain 0");
    ok(&sonde, "shard drain 2");
    assert_eq!(["id", "readings", "documents"].map(|key| shards(&sonde, key)), [[1], [36], [3]]);
    refused(&sonde, "shard drain 1", &["the last one", "sonde shard add"]);
    refused(&sonde, "shard drain 0", &["no shard 0"]);
    assert_eq!(sonde.status()["shards"][0]["draining"], false);
    assert_eq!(ok(&sonde, "shard add")[0]["id"], 3, "ids are never reused");
}

#[test]
fn a_drain_says_which_shard_it_waits_for_and_ends_when_that_is_back() {
    let mut cluster = Cluster::start(1, &["--replicas", "1"]);
    let far = cluster.add_node(&["--zone", "far"]);
    ok(&cluster[0], "shard add --zone far");
    ok(&cluster[0], "balancer off");
    success(cluster[0].import(READINGS, &readings(4, 1), &[]));
    ok(&cluster[0], r#"chunk move C --containing {"deviceId":"d1"} --to 1"#);
    cluster.kill(far);

    let mut drain = cluster[0].command(&["shard", "drain", "1"]);
    let mut drain = drain.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let said = BufReader::new(drain.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.contains("Waiting for shard 1") && said.contains(&cluster.address(far)), "{said}");
    assert_eq!(cluster[0].status()["shards"][1]["draining"], true);
    cluster.restart(far);
    assert_eq!(success(drain.wait_with_output().unwrap()), "Drained and removed shard 1\n");
    assert_eq!(shards(&cluster[0], "readings"), [8]);
}

#[test]
fn a_pin_replaces_what_it_overlaps_and_holds_its_chunks() {
    let sonde = Sonde::start(&["--zone", "eu"]);
    ok(&sonde, "balancer off");
    success(sonde.import(READINGS, &readings(10, 1), &[]));
    ok(&sonde, "shard add --zone eu");
    let assign = |min, max| {
        format!(r#"zone assign C eu --min {{"deviceId":"{min}"}} --max {{"deviceId":"{max}"}}"#)
    };
    refused(&sonde, &assign("d5", "d5"), &["--min must be below --max"]);
    let output = sonde.run(&words(&assign("d2", "d5")));
    assert!(String::from_utf8_lossy(&output.stderr).contains("after `sonde balancer on`"));
    success(output);
    ok(&sonde, &assign("d4", "d6"));
    let [pin] = &ok(&sonde, "zone list")[..] else { panic!("the two pins did not join") };
    assert_eq!([&pin["min"]["deviceId"], &pin["max"]["deviceId"]], ["d2", "d6"]);
    assert_eq!((&pin["shards"], &pin["misplaced"]), (&json!([1]), &json!(3)));

    ok(&sonde, "balancer on");
    until("the chunks to move", || (ok(&sonde, "zone list C")[0]["misplaced"] == 0).then_some(()));
    let chunks = ok(&sonde, "chunk list C");
    assert!(chunks.iter().all(|it| (it["zone"] == "eu") == (it["shard"] == 1)), "{chunks:?}");
    assert_eq!(shards(&sonde, "readings"), [12, 8]);
    refused(
        &sonde,
        r#"chunk move C --containing {"deviceId":"d3"} --to 0"#,
        &["pinned to the zone"],
    );
    refused(&sonde, "shard drain 1", &["last of the zone"]);
    ok(&sonde, "zone remove C eu");
    assert_eq!(ok(&sonde, "zone list"), [] as [Value; 0]);
    ok(&sonde, "shard drain 1");
    assert_eq!(shards(&sonde, "readings"), [20]);
}

#[test]
fn a_range_pinned_before_its_first_write_starts_in_its_zone_under_every_key() {
    let sonde = Sonde::start(&["--zone", "eu", "--shards", "2"]);
    ok(&sonde, "balancer off");
    ok(&sonde, "shard add --zone eu");
    for (n, flags) in [
        "--precision ns",
        r#"--shard-key {"deviceId":1}"#,
        r#"--shard-key {"deviceId":"hashed"}"#,
        r#"--shard-key {"timestamp":1}"#,
        r#"--shard-key {"timestamp":"hashed"}"#,
        "--plain",
    ]
    .into_iter()
    .enumerate()
    {
        ok(&sonde, &format!("collection create a.c{n} {flags}"));
        assert_eq!(ok(&sonde, &format!("zone assign a.c{n} eu"))[0]["misplaced"], 0, "{flags}");
        success(sonde.import(&format!("a.c{n}"), &readings(5, 2), &[]));
    }
    assert_eq!(
        [shards(&sonde, "readings"), shards(&sonde, "documents")],
        [[0, 0, 100], [0, 0, 20]]
    );
}

#[test]
fn a_node_that_joins_takes_its_share_of_replicas() {
    let mut cluster = Cluster::start(2, &["--shards", "3", "--replicas", "2"]);
    success(cluster[0].import(READINGS, &readings(9, 2), &[]));
    let joined = cluster.add_node(&[]);
    cluster.until("each node to hold two replicas", |status| {
        (column(status["nodes"].as_array()?, "replicas") == [2, 2, 2]).then_some(())
    });
    cluster.settle();
    assert_eq!(cluster[joined].count(READINGS), 36);
}

#[test]
fn the_time_key_is_warned_of_and_status_names_its_hot_shard() {
    let sonde = Sonde::start(&["--shards", "3"]);
    ok(&sonde, "balancer off");
    let warning = |line| {
        let output = sonde.run(&words(line));
        let said = String::from_utf8(output.stderr.clone()).unwrap();
        success(output);
        said
    };
    assert_eq!(warning(r#"collection create a.b --shard-key {"timestamp":"hashed"}"#), "");
    let said = warning(r#"collection create C --shard-key {"timestamp":1}"#);
    assert!(
        said.contains("only grows") && said.contains(r#"{"deviceId":1,"timestamp":1}"#),
        "{said}"
    );

    let hot = column(&ok(&sonde, "chunk list C"), "shard")[0];
    let status = until("a hot shard", || {
        success(sonde.import(READINGS, &readings(1000, 1), &[]));
        Some(sonde.status()).filter(|it| it["warnings"].to_string().contains("is hot"))
    });
    let warnings = status["warnings"].to_string();
    assert!(warnings.contains(&format!("shard {hot} is hot")) && warnings.contains("only grows"));
    for shard in status["shards"].as_array().unwrap() {
        assert_eq!(shard["writes"].as_f64().unwrap() > 0.0, shard["id"] == hot, "{shard}");
    }
}
