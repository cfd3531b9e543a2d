//! libFuzzer on the target that `SONDE_FUZZ_TARGET` names. `scripts/fuzz` builds and runs it.

#![no_main]

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock};
use std::{env, fs};

use anyhow::{Context, Result};
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use rand::prelude::*;
use sonde_fuzz::Target;

fn target() -> MutexGuard<'static, Box<dyn Target>> {
    static TARGET: LazyLock<Mutex<Box<dyn Target>>> = LazyLock::new(|| {
        let name = env::var("SONDE_FUZZ_TARGET").unwrap_or_default();
        Mutex::new(sonde_fuzz::open(&name).expect("SONDE_FUZZ_TARGET opens"))
    });
    TARGET.lock().expect("a panic ends the process")
}

fn write_seeds() -> Result<()> {
    let folder = PathBuf::from(env::var_os("SONDE_FUZZ_SEEDS").context("no SONDE_FUZZ_SEEDS")?);
    for (at, seed) in target().seeds()?.into_iter().enumerate() {
        fs::write(folder.join(at.to_string()), seed)?;
    }
    Ok(())
}

fuzz_target!(init: write_seeds().expect("the seeds are written"), |input: &[u8]| {
    target().run(input).expect("every promise holds");
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let rng = &mut StdRng::seed_from_u64(seed.into());
    let varied = rng.random_bool(0.7).then(|| target().vary(&data[..size], rng));
    match varied.flatten().filter(|varied| varied.len() <= max_size) {
        Some(varied) => {
            data[..varied.len()].copy_from_slice(&varied);
            varied.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});

type Hook = extern "C" fn(address: *const u8, bytes: usize);

static ON_ALLOCATION: OnceLock<Hook> = OnceLock::new();

/// libFuzzer enforces `-malloc_limit_mb` through a sanitizer's hook, and stable Rust has no
/// sanitizer. So this takes the hook, and the allocator calls it.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_install_malloc_and_free_hooks(hook: Hook, _on_free: *const u8) -> i32 {
    ON_ALLOCATION.set(hook).is_ok().into()
}

struct Reporting;

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

fn report(bytes: usize) {
    if bytes >= 1 << 20
        && let Some(hook) = ON_ALLOCATION.get()
    {
        hook(std::ptr::null(), bytes);
    }
}

// SAFETY: each method passes its arguments to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        report(layout.size());
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        report(bytes);
        unsafe { System.realloc(old, layout, bytes) }
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        unsafe { System.dealloc(old, layout) }
    }
}
