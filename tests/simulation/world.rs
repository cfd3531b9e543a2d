//! What all parts of one run share: the time, the node that is running, the seed and the trace.
//!
//! This program defines `getrandom` in place of the C library's. Every generator in the process
//! takes its seed from there: `rand`'s, which openraft's election timeouts use too, those of
//! `HashMap`, and those of tokio's `select!` and `watch`. So the simulation itself just calls `rand`.

#![expect(unsafe_code, reason = "it replaces a function of the C library, and calls another")]

use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A machine's index in the cluster. It keeps that through restarts.
pub type Machine = usize;
pub const MAX_MACHINES: usize = 5;
/// In real time. A step takes about a millisecond.
const LIVELOCK_TIMEOUT: Duration = Duration::from_secs(30);

static SEED: AtomicU64 = AtomicU64::new(0);
static MILLIS: AtomicU64 = AtomicU64::new(0);
static RUNNING: AtomicUsize = AtomicUsize::new(NOBODY);
const NOBODY: Machine = usize::MAX;
static TRACE: Mutex<Vec<u8>> = Mutex::new(Vec::new());

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    if length > 0 {
        // SAFETY: the caller gives a buffer of that length.
        let buffer = unsafe { std::slice::from_raw_parts_mut(buffer, length) };
        StdRng::seed_from_u64(SEED.fetch_add(1, Relaxed)).fill_bytes(buffer);
    }
    length as isize
}

unsafe extern "C" {
    safe fn _exit(status: i32) -> !;
}

/// Call it before anything has drawn a random number.
pub fn begin(seed: u64) {
    SEED.store(StdRng::seed_from_u64(seed).next_u64(), Relaxed);
    std::panic::set_hook(Box::new(|panic| end(false, &panic.to_string().replace('\n', " "))));
    // `EnvFilter` makes hash maps, which would draw random numbers and so change the history.
    let levels: Targets = std::env::var("SONDE_LOG").as_deref().unwrap_or("off").parse().unwrap();
    let logs = tracing_subscriber::fmt::layer().with_ansi(false).without_time();
    tracing_subscriber::registry().with(levels).with(logs.with_writer(|| LogLine)).init();
    std::thread::spawn(watch_for_livelock);
}

/// Simulated time stands still for as long as any task can run, so a busy loop would never end.
fn watch_for_livelock() {
    loop {
        let before = now();
        std::thread::sleep(LIVELOCK_TIMEOUT);
        if now() == before {
            end(false, "a task runs for ever without sleeping");
        }
    }
}

/// Prints the trace and exits. It runs no destructors, since the databases are still open.
pub fn end(passed: bool, verdict: &str) -> ! {
    record(format_args!("{verdict}"));
    std::io::stdout().write_all(&TRACE.lock()).ok();
    _exit(i32::from(!passed))
}

/// Simulated milliseconds since the run began.
pub fn now() -> u64 {
    MILLIS.load(Relaxed)
}

pub fn advance(millis: u64) {
    MILLIS.fetch_add(millis, Relaxed);
}

pub fn running() -> Machine {
    RUNNING.load(Relaxed)
}

pub fn run_as(machine: Machine, work: impl FnOnce()) {
    RUNNING.store(machine, Relaxed);
    work();
    RUNNING.store(NOBODY, Relaxed);
}

pub fn record(event: fmt::Arguments<'_>) {
    let line = match running() {
        NOBODY => format!("{:>6} -- {event}\n", now()),
        machine => format!("{:>6} m{machine} {event}\n", now()),
    };
    TRACE.lock().extend_from_slice(line.as_bytes());
}

/// Adds a line to the trace, with the time and the machine that is running.
macro_rules! trace {
    ($($format:tt)*) => { $crate::world::record(format_args!($($format)*)) };
}
pub(crate) use trace;

/// Puts the nodes' own logs in the trace.
struct LogLine;

impl Write for LogLine {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        trace!("{}", String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[rand::random_range(0..choices.len())].clone()
}
