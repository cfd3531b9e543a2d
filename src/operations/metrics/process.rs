//! The metrics that Prometheus expects of any process. All but the start time need Linux's /proc.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use super::page::Page;

/// The unit of times in /proc, whatever the kernel's own tick.
const TICKS_A_SECOND: f64 = 100.0;

pub fn describe(page: &mut Page, started: SystemTime) {
    let started = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    page.single("process_start_time_seconds", "When it started, in Unix time.", started);
    if let Some(seconds) = cpu_seconds() {
        page.single("process_cpu_seconds_total", "User and system time.", seconds);
    }
    if let Some(bytes) = crate::allocator::resident_bytes() {
        page.single("process_resident_memory_bytes", "Resident memory.", bytes);
    }
    if let Ok(open) = fs::read_dir("/proc/self/fd") {
        page.single("process_open_fds", "Open files and sockets.", open.count());
    }
    if let Some(limit) = number_after("/proc/self/limits", "Max open files") {
        page.single("process_max_fds", "The limit on open files and sockets.", limit);
    }
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The times are the 14th and 15th fields. The 2nd is the program's name, which may hold
    // anything.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: Option<f64> = times.map(|ticks| ticks.parse::<f64>().ok()).sum();
    Some(ticks? / TICKS_A_SECOND)
}

fn number_after(file: &str, words: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(words))?.split_whitespace().next()?.parse().ok()
}
