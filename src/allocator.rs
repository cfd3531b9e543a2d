//! Watches the resident set. When it nears the budget, the allocator gives freed memory back to the
//! system, and the node backs off.
//!
//! mimalloc keeps what is freed, since fresh pages cost a fault each. That is faster while there is
//! room, but under a load of large buffers it keeps several times what is in use.

use std::time::Duration;
use std::{fs, thread};

use mimalloc::sys::mi_option_purge_delay as PURGE_DELAY;
use sonde_cluster::memory::Pressure;

/// A busy process takes fresh pages at about a megabyte a millisecond.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const POLL_INTERVAL_WHEN_TIGHT: Duration = Duration::from_millis(10);
/// Above this share of the budget, memory goes back as soon as it is freed.
const TIGHT_PERCENT: u64 = 50;

/// Starts a thread that watches for the life of the process. Without /proc it does nothing.
pub fn keep_within(budget: u64) -> Pressure {
    let pressure = Pressure::default();
    let returned = pressure.clone();
    let usual_delay = mimalloc::option_get(PURGE_DELAY);
    thread::spawn(move || {
        let mut was_tight = false;
        while let Some(resident) = resident_bytes() {
            let is_tight = resident >= budget / 100 * TIGHT_PERCENT;
            if is_tight != was_tight {
                // A collection frees nothing once the delay is zero, so it comes first.
                mimalloc::collect(is_tight);
                mimalloc::option_set(PURGE_DELAY, if is_tight { 0 } else { usual_delay });
            }
            was_tight = is_tight;
            pressure.report(resident as usize, budget as usize);
            thread::sleep(if is_tight { POLL_INTERVAL_WHEN_TIGHT } else { POLL_INTERVAL });
        }
    });
    returned
}

/// `None` without Linux's /proc.
pub fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}
