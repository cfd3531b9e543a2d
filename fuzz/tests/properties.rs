//! Each fuzz target on seeded mutations of its seeds, and on the inputs that once broke it.
//!
//! `SONDE_TEST_SEED` picks other mutations.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use rand::prelude::*;
use sonde_fuzz::{Target, damage};

fn run(target: &mut dyn Target, input: &[u8]) -> Result<bool> {
    let outcome = catch_unwind(AssertUnwindSafe(|| target.run(input)));
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked")));
    outcome.with_context(|| format!("on {}", input.escape_ascii()))
}

fn check(name: &str, cases: usize) -> Result<()> {
    let mut target = sonde_fuzz::open(name)?;
    for finding in fs::read_dir(format!("findings/{name}")).into_iter().flatten() {
        run(&mut *target, &fs::read(finding?.path())?)?;
    }
    let seed = env::var("SONDE_TEST_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let (rng, seeds, mut accepted) = (&mut StdRng::seed_from_u64(seed), target.seeds()?, 0);
    for _ in 0..cases {
        let mut input = seeds.choose(rng).context("there are no seeds")?.clone();
        match target.vary(&input, rng).filter(|_| rng.random_bool(0.75)) {
            Some(varied) => input = varied,
            None => damage(&mut input, rng),
        }
        accepted += usize::from(run(&mut *target, &input)?);
    }
    // Otherwise the mutations stop at the first check, or change nothing.
    ensure!((cases / 50..cases).contains(&accepted), "{accepted} of {cases} were accepted");
    Ok(())
}

#[test]
fn any_message_or_file_is_stored_or_refused() -> Result<()> {
    check("formats", 1_000)
}

#[test]
fn any_batch_or_segment_is_read_or_refused() -> Result<()> {
    check("segments", 2_000)
}

#[test]
fn any_pipeline_or_edit_is_answered_or_refused() -> Result<()> {
    check("pipelines", 1_000)
}

#[test]
fn any_wire_message_is_answered_or_closes_its_connection() -> Result<()> {
    check("mongo", 600)
}

#[test]
fn any_bytes_from_an_mqtt_broker_are_packets_or_end_the_connection() -> Result<()> {
    check("mqtt", 20_000)
}
