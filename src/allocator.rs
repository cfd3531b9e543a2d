//! Has the allocator give freed memory back to the system whenever the process nears its budget.
//!
//! mimalloc keeps what is freed, since fresh pages cost a fault each. That is faster while there is
//! room, but under a load of large buffers it keeps several times what is in use.

use std::time::Duration;
use std::{fs, thread};

use mimalloc::sys::mi_option_purge_delay as PURGE_DELAY;

/// A busy process takes fresh pages at about a megabyte a millisecond.
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// Above this share of the budget, memory goes back as soon as it is freed.
const TIGHT_PERCENT: u64 = 50;

/// It watches for as long as the process lives, if it can learn its size.
pub fn keep_within(budget: u64) {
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
            thread::sleep(CHECK_EVERY);
        }
    });
}

/// `None` without Linux's /proc.
pub fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}
