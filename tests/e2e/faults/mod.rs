//! A cluster under load, faults and moving chunks keeps its promises.
//!
//! [`clients`], [`feed`] and [`edits`] write, correct and read while the faults of [`kinds`] strike,
//! and record a [`history`] that [`checker`] judges at the end. The seed fixes the faults and the
//! clients' choices, but not the timing. `make soak` sets the two variables that are read here.
//!
//! The test checks that:
//!
//! - during a fault, a majority that is left takes writes to every shard;
//! - no acknowledged reading is lost or counted twice, no correction is undone, nothing reported as
//!   not written is present, and no primary read is stale;
//! - in the plain collection, each acknowledged edit counts once, and no deleted document is back;
//! - at the end, all replicas have the same readings and summaries, before and after a compaction.
//!
//! A TCP proxy in front of each node makes the partitions, so the test needs no root. A failure
//! prints every node's log, and a breach also leaves `target/tmp/history-SEED.txt`. To add a fault,
//! add a function to [`kinds`].

mod checker;
mod clients;
mod clock_steps;
mod edits;
mod feed;
mod history;
mod journal;
mod kinds;
mod mover;
mod readings;
mod run;
mod verdicts;

use std::time::{Duration, Instant};

use rand::seq::SliceRandom;

use self::checker::{Breach, Verdict, check};
use self::history::Outcome;
use self::run::Run;
use crate::kafka::Kafka;
use crate::workload::setting;

#[test]
fn no_fault_breaks_a_promise() {
    let (seed, minutes) = (setting("SONDE_TEST_SEED", 1), setting("SONDE_TEST_MINUTES", 0.0));
    println!("seed {seed}");
    let kafka = Kafka::start();
    let mut run = Run::start(seed, Some(&kafka), "");
    run.start_editing();
    run.start_moving_chunks();
    let (end, mut faults) =
        (Instant::now() + Duration::from_secs_f64(minutes * 60.0), kinds::FAULTS.to_vec());
    loop {
        faults.shuffle(&mut run.rng);
        for fault in &faults {
            fault(&mut run);
            run.note("  over".into());
            run.await_recovery();
        }
        if Instant::now() >= end {
            break;
        }
    }

    let history = run.finish();
    let moves = run.cluster[0].json(&["balancer", "status"])[0]["moves"].as_u64().unwrap();
    println!("{}; {moves} moves", history.summary());
    assert!(moves > 1, "the faults met no migration");
    for kind in edits::KINDS {
        let mut own = history.edits.iter().filter(|edit| edit.kind == kind);
        assert!(own.any(|edit| edit.outcome == Outcome::Acknowledged), "no {kind:?} succeeded");
    }
    let verdict = check(&history);
    if !verdict.is_empty() {
        let path = format!("{}/history-{seed}.txt", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&path, history.lines()).unwrap();
        panic!("seed {seed}, whose history is in {path}:\n{}", examples(&verdict));
    }
}

#[test]
fn acknowledging_before_a_majority_has_the_write_is_caught() {
    let mut run = Run::start(1, None, "acknowledge-early=return");
    // On a busy machine, one kill may come too long after the last acknowledgement.
    for _ in 0..3 {
        kinds::kill_every_node(&mut run);
        run.await_recovery();
    }
    let verdict = check(&run.finish());
    println!("{}", examples(&verdict));
    assert!(verdict.contains_key(&Breach::Lost) && verdict.contains_key(&Breach::Stale));
}

fn examples(verdict: &Verdict) -> String {
    let kind = |(breach, cases): (&Breach, &Vec<String>)| {
        format!("{breach:?}, {} times:\n{}\n", cases.len(), cases[..cases.len().min(3)].join("\n"))
    };
    verdict.iter().map(kind).collect()
}
