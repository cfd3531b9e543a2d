//! What a process has used.

// Each benchmark uses its own part of this module.
#![allow(dead_code)]

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

/// Linux reports CPU time in these on every architecture in use.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn cpu_seconds(pid: u32) -> Result<f64> {
    user_and_system_seconds(pid, 11)
}

/// Of this process's children that have ended.
pub fn children_cpu_seconds() -> Result<f64> {
    user_and_system_seconds(std::process::id(), 13)
}

/// `field` counts from the one after the command's name, which may hold spaces.
fn user_and_system_seconds(pid: u32, field: usize) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit_once(')').context("no command name in /proc")?.1.split_whitespace();
    let ticks = fields.skip(field).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / TICKS_PER_SECOND)
}

/// The highest resident set so far, in bytes.
pub fn peak_memory(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? << 10)
}

/// The blocks that a folder's files take up.
pub fn disk_bytes(folder: &Path) -> Result<u64> {
    let size = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if metadata.is_dir() { disk_bytes(&entry.path()) } else { Ok(metadata.blocks() * 512) }
    };
    fs::read_dir(folder)?.map(size).sum()
}
