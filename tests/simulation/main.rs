//! The deterministic simulation: a whole cluster on one thread, with every choice made by a seed.
//!
//! | Module | Job |
//! |---|---|
//! | `world` | Simulated time, the random seed and the trace |
//! | `threads`, `disk`, `network` | What a node sees of its machine |
//! | `cluster` | Starts, steps and crashes real nodes |
//! | `checker` | The promises, and what each read may therefore return |
//! | `clients`, `faults` | The load, and what goes wrong under it |
//! | `alerts` | A webhook, and the episodes that must be found |
//! | `scenario` | One seed from start to end |
//!
//! This file runs each seed in a child process, since seeds and statics belong to a process.
//! docs/internals/simulation.md says how to use it.

#![recursion_limit = "256"]
#![allow(clippy::disallowed_methods, clippy::unwrap_used)]

mod alerts;
mod checker;
mod clients;
mod cluster;
mod disk;
mod faults;
mod network;
mod scenario;
mod threads;
mod upgrades;
mod world;

use std::env;
use std::ops::Range;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use crate::checker::Promise;

const QUICK_SEEDS: Range<u64> = 0..6;
/// Fail points in the cluster's source, which `make simulate BUG=NAME` turns on:
///
/// - `acknowledge-early`: a primary acknowledges a write before it is committed.
/// - `apply-retries-again`: a group applies a retried command a second time.
/// - `read-without-quorum`: a primary serves a read without confirming that it still leads.
/// - `serve-after-hand-off`: a donor goes on serving a chunk that it has handed off.
/// - `skip-fsync`: the log reports entries as durable without an fsync.
const PLANTED_BUGS: [&str; 5] = [
    "acknowledge-early",
    "apply-retries-again",
    "read-without-quorum",
    "serve-after-hand-off",
    "skip-fsync",
];
/// The search for a planted bug ends at the first seed that shows it.
const SEARCHED_SEEDS: Range<u64> = 0..200;
/// The quick seeds prove little unless all these are in their traces.
const EXPECTED_EVENTS: [&str; 10] = [
    "is firing",
    "write acknowledged",
    "increment acknowledged",
    "delete acknowledged",
    "read returned",
    "split done",
    "move done",
    "raft-snapshot",
    "power cut",
    "partition",
];

/// A finished child process.
struct Run {
    seed: u64,
    passed: bool,
    trace: String,
}

impl Run {
    fn new(seed: u64, bug: Option<&str>) -> Self {
        let memory = Path::new("/dev/shm");
        let parent = if memory.is_dir() { memory.into() } else { env::temp_dir() };
        let folder = tempfile::tempdir_in(parent).unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--child", &seed.to_string()]).args(bug);
        let output = child.current_dir(&folder).stderr(Stdio::inherit()).output().unwrap();
        let mut trace = String::from_utf8(output.stdout).unwrap();
        if output.status.code().is_none() {
            trace += &format!("\nthe process ended with {}\n", output.status);
        }
        Self { seed, passed: output.status.success(), trace }
    }

    fn verdict(&self) -> String {
        format!("seed {}: {}", self.seed, self.trace.lines().last().unwrap_or_default().trim())
    }
}

/// Runs seeds on every core, until they run out or `inspect` returns false.
fn run_seeds(seeds: Range<u64>, bug: Option<&str>, inspect: impl FnMut(Run) -> bool + Send) {
    let seeds = Mutex::new(seeds);
    let inspect = Mutex::new(inspect);
    let next_seed = || seeds.lock().next();
    let work = || {
        while let Some(seed) = next_seed() {
            let run = Run::new(seed, bug);
            if !inspect.lock()(run) {
                *seeds.lock() = 0..0;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
}

fn check_seeds(seeds: Range<u64>, bug: Option<&str>) -> Result<()> {
    let began = Instant::now();
    let mut failures = 0;
    let mut unseen = Vec::from(EXPECTED_EVENTS);
    run_seeds(seeds.clone(), bug, |run| {
        unseen.retain(|event| !run.trace.contains(event));
        if !run.passed {
            println!("{}", run.verdict());
            failures += 1;
        }
        true
    });
    println!("ran seeds {seeds:?} in {:.0?}", began.elapsed());
    ensure!(failures == 0, "{failures} seeds failed; replay one with `make simulate SEED=N`");
    ensure!(unseen.is_empty(), "no seed had these events: {unseen:?}");
    Ok(())
}

fn a_seed_gives_the_same_trace_twice() -> Result<()> {
    let seed = QUICK_SEEDS.end;
    let (first, second) = std::thread::scope(|scope| {
        let first = scope.spawn(|| Run::new(seed, None));
        let second = Run::new(seed, None);
        (first.join().unwrap(), second)
    });
    if let Some((one, other)) = first.trace.lines().zip(second.trace.lines()).find(|(a, b)| a != b)
    {
        bail!("the traces of seed {seed} part here:\n{one}\n{other}");
    }
    ensure!(first.passed && second.passed, "{}\n{}", first.verdict(), second.verdict());
    Ok(())
}

/// A panic or a stall does not count: the checker must see a wrong answer.
fn catches(bug: &str) -> Result<()> {
    let mut caught = None;
    run_seeds(SEARCHED_SEEDS, Some(bug), |run| {
        let verdict = run.verdict();
        if Promise::SAFETY.iter().any(|promise| verdict.contains(&promise.broken())) {
            caught = Some(verdict);
        }
        caught.is_none()
    });
    println!("{}", caught.context("no seed caught it")?);
    Ok(())
}

/// What `cargo test` runs. It selects tests by name, as the standard harness does.
fn run_tests(arguments: &[String]) -> Result<()> {
    let mut filters = Vec::new();
    let mut skipped = Vec::new();
    let mut rest = arguments.iter().map(String::as_str);
    while let Some(argument) = rest.next() {
        match argument {
            "--skip" => skipped.extend(rest.next()),
            "--test-threads" | "--format" | "--color" => _ = rest.next(),
            _ if argument.starts_with('-') => {}
            _ => filters.push(argument),
        }
    }
    let mut failures = 0;
    let mut test = |name: &str, body: &dyn Fn() -> Result<()>| {
        let name = format!("simulation::{name}");
        let is_in = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if is_in(&skipped) || !(filters.is_empty() || is_in(&filters)) {
            return;
        }
        if arguments.iter().any(|argument| argument == "--list") {
            return println!("{name}: test");
        }
        match body() {
            Ok(()) => println!("test {name} ... ok"),
            Err(why) => {
                println!("test {name} ... FAILED: {why}");
                failures += 1;
            }
        }
    };
    test("the_quick_seeds_keep_every_promise", &|| check_seeds(QUICK_SEEDS, None));
    test("a_seed_gives_the_same_trace_twice", &a_seed_gives_the_same_trace_twice);
    for bug in PLANTED_BUGS {
        test(&format!("catches_{}", bug.replace('-', "_")), &|| catches(bug));
    }
    ensure!(failures == 0, "{failures} tests failed");
    Ok(())
}

fn planted(bug: &[String]) -> Result<Option<&str>> {
    match bug {
        [] => Ok(None),
        [bug] if PLANTED_BUGS.contains(&bug.as_str()) => Ok(Some(bug)),
        _ => bail!("BUG must be one of {PLANTED_BUGS:?}"),
    }
}

fn run(arguments: &[String]) -> Result<()> {
    let number = |text: &str| text.parse::<u64>().context(format!("{text:?} is no whole number"));
    match arguments {
        [mode, seed, bug @ ..] if mode == "--child" => scenario::run(number(seed)?, planted(bug)?),
        [mode, seed, bug @ ..] if mode == "--seed" => {
            let run = Run::new(number(seed)?, planted(bug)?);
            print!("{}", run.trace);
            ensure!(run.passed, "{}", run.verdict());
            Ok(())
        }
        [mode, first, count, bug @ ..] if mode == "--seeds" => {
            let first = number(first)?;
            check_seeds(first..first.saturating_add(number(count)?), planted(bug)?)
        }
        _ => run_tests(arguments),
    }
}

fn main() -> ExitCode {
    match run(&Vec::from_iter(env::args().skip(1))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("{why}");
            ExitCode::FAILURE
        }
    }
}
