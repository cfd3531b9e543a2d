//! A reading counts once, wherever the server dies. `SONDE_TEST_SEED` picks other moments.

use std::fs;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use sonde::fleet::Fleet;

use crate::kafka::Kafka;
use crate::process::{Sonde, success, until};
use crate::workload::*;

#[derive(Clone, Copy, Debug)]
enum Crash {
    DuringIngest,
    DuringFlush,
    DuringRecovery,
    /// The server aborts itself at this fail point.
    At(&'static str),
}

#[test]
fn kills_and_a_replay_of_the_topic_give_what_one_clean_pass_gives() {
    let seed = setting("SONDE_TEST_SEED", 1);
    let mut rng = StdRng::seed_from_u64(seed);
    let points = [
        "flush-before-write",
        "flush-before-sync",
        "flush-before-trim",
        "compaction-before-commit",
        "source-before-commit",
    ];
    let mut crashes = [Crash::DuringIngest, Crash::DuringFlush, Crash::DuringRecovery].repeat(2);
    crashes.extend(points.map(Crash::At));
    crashes.shuffle(&mut rng);

    // Two hours, so that a crash can fall between them.
    let fleet =
        Fleet { devices: 200, rounds: 360, interval_millis: 20_000, seed, ..Fleet::default() };
    let (mut readings, mut sent) = (fleet.readings(), 0);
    let kafka = Kafka::start();
    kafka.create_topic("sensors", 4);
    let mut send = |count: u64| {
        produce(&kafka, "sensors", readings.by_ref().take(count as usize));
        sent += count;
        sent
    };
    let portion = fleet.total() / (2 * crashes.len() as u64 + 2);
    let mut sonde = Sonde::start(&["--shards", "4", "--memory", "32MiB"]);
    add_source(&sonde, &kafka, "fleet", "sensors", &[]);
    let mut total = send(portion);
    sonde.caught_up("fleet");
    sonde.ok(&["compact"]);

    for crash in crashes {
        println!("seed {seed}: {crash:?}");
        let mut pause = |most| sleep(Duration::from_millis(rng.random_range(0..most)));
        let before = sonde.count(READINGS);
        if let Crash::At(point) = crash {
            sonde.launch(&format!("{point}=panic"));
            total = send(portion);
            // A duplicate of an old reading leaves work for compaction, whatever hour it is.
            produce(&kafka, "sensors", fleet.readings().take(1));
            if sonde.comes_up() {
                ingest_and_compact(&mut sonde);
            }
            let log = sonde.log();
            assert!(log.contains(point), "{point} was not reached; a release build has none");
        } else {
            send(portion);
            until("ingest to resume", || (sonde.count(READINGS) > before).then_some(()));
            total = send(portion);
            let mut compact = sonde.command(&["compact"]);
            let compact = matches!(crash, Crash::DuringFlush)
                .then(|| compact.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
            pause(120);
            sonde.kill();
            if let Some(mut compact) = compact {
                compact.wait().unwrap();
            }
            for _ in 0..if matches!(crash, Crash::DuringRecovery) { 3 } else { 0 } {
                sonde.launch("");
                pause(300);
            }
        }
        sonde.restart();
        assert!((before..=total).contains(&sonde.count(READINGS)), "what was visible stays");
    }

    send(fleet.total() - total);
    sonde.caught_up("fleet");
    assert_holds(&sonde, fleet.readings());

    add_source(&sonde, &kafka, "replay", "sensors", &["-X", "group.id=replay"]);
    assert_eq!(sonde.caught_up("replay")["stored"], fleet.total() + points.len() as u64);
    assert_holds(&sonde, fleet.readings());
    sonde.ok(&["compact"]);
    sonde.restart();
    assert_holds(&sonde, fleet.readings());
    assert_hourly_top(&sonde.query(READINGS, &hourly_top()), fleet);
    assert_eq!(sonde.status()["collections"][0]["overwrites"], 0);
}

/// Takes a server through every fail point, unless it dies first.
fn ingest_and_compact(sonde: &mut Sonde) {
    until("the source to catch up, or the server to die", || {
        let sources = sonde.run(&["source", "list", "--format", "json"]).stdout;
        let is_done = String::from_utf8_lossy(&sources).contains(r#""lag":0,"#);
        (is_done || sonde.ended().is_some()).then_some(())
    });
    sonde.run(&["compact"]);
}

#[test]
fn a_finished_import_survives_a_kill() {
    let fleet = Fleet { devices: 50, rounds: 40, ..Fleet::default() };
    let mut sonde = Sonde::start(&["--shards", "3"]);
    success(sonde.import(READINGS, &lines(fleet), &[]));
    sonde.restart();
    assert_holds(&sonde, fleet.readings());
}

#[test]
fn a_log_that_a_power_cut_left_with_zeros_starts_and_a_damaged_one_does_not() {
    let fleet = Fleet { devices: 50, rounds: 40, ..Fleet::default() };
    let mut sonde = Sonde::start(&[]);
    success(sonde.import(READINGS, &lines(fleet), &[]));
    sonde.kill();
    let files = fs::read_dir(sonde.data().join("log")).unwrap().map(|it| it.unwrap().path());
    let wal = files.filter(|path| path.extension().is_some_and(|it| it == "log")).max().unwrap();
    // One more record, of which only the header and a few bytes reached the disk.
    let mut bytes = fs::read(&wal).unwrap();
    let acknowledged = bytes.len();
    bytes.extend_from_within(..20);
    bytes.extend([0; 4096]);

    let mut damaged = bytes.clone();
    damaged[acknowledged / 2..][..64].iter_mut().for_each(|byte| *byte ^= 0x55);
    fs::write(&wal, damaged).unwrap();
    sonde.launch("");
    assert!(!sonde.comes_up() && sonde.log().contains("is damaged"));

    fs::write(&wal, bytes).unwrap();
    sonde.restart();
    assert_holds(&sonde, fleet.readings());
}
