//! What a process that hosts a node needs: logs, signals, and an end to it on a panic.

use std::backtrace::Backtrace;
use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use clap::{Args, ValueEnum};
use rustix::fs::Mode;
use sonde_cluster::panics;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use super::output;

/// Whether stderr is read as JSON, so that a failure must be written as JSON too.
static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Args, Default)]
pub struct Logs {
    /// What to log, like debug or warn,sonde_ingest=debug [default: RUST_LOG, or else info]
    #[arg(long, value_name = "LEVELS", value_parser = levels)]
    log: Option<String>,
    /// How logs are written to stderr
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Logs {
    /// At `default` levels, unless the flag, `SONDE_LOG` or `RUST_LOG` names others.
    pub fn start(&self, default: &str) {
        let variable = |name: &str| std::env::var(name).ok().filter(|levels| !levels.is_empty());
        let chosen = self.log.clone().or(variable("SONDE_LOG")).or(variable("RUST_LOG"));
        // openraft narrates every step, and what stops it is reported as the node's failure.
        let filter = format!("openraft=off,{}", chosen.as_deref().unwrap_or(default));
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::new(filter))
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => logs.init(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
        }
        IS_JSON.store(self.log_format == LogFormat::Json, Relaxed);
    }
}

/// A lone word that is no level would be taken for a module's name, and silence all the others.
fn levels(text: &str) -> Result<String, String> {
    let is_level = |word: &str| word.parse::<LevelFilter>().is_ok();
    let is_sound = |part: &str| is_level(part) || part.contains(['=', '_', ':']) || part == "sonde";
    match EnvFilter::try_new(text) {
        Ok(_) if text.split(',').any(is_sound) => Ok(text.into()),
        _ => Err("use error, warn, info, debug or trace, and then any MODULE=LEVEL".into()),
    }
}

fn logs_errors_as_json() -> bool {
    IS_JSON.load(Relaxed) && tracing::enabled!(Level::ERROR)
}

/// Says why the process is about to end.
pub fn report_failure(error: &anyhow::Error) {
    if logs_errors_as_json() {
        tracing::error!("{error:#}");
    } else {
        output::note(&format!("error: {error:#}"));
    }
}

/// Keeps quiet about the panics that become errors.
pub fn hide_contained_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panics::is_contained() {
            report(panic);
        }
    }));
}

/// A node that has lost a thread may hold half-changed state. Recovery from the logs is safe, and
/// carrying on is not. [`panics`] has the exceptions.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if logs_errors_as_json() {
            tracing::error!(backtrace = %Backtrace::capture(), "{panic}");
        } else {
            report(panic);
        }
        if !panics::is_contained() {
            std::process::abort();
        }
    }));
}

/// Lets only their owner read the files that the process makes from now on. RocksDB has no option
/// for that.
pub fn make_new_files_private() {
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
}

/// Ends the process without running C++'s static destructors, which would pull RocksDB's locks
/// from under any thread that is still using it.
pub fn exit(code: i32) -> ! {
    signal_hook::low_level::exit(code)
}

/// Resolves at SIGTERM or Ctrl-C, from this call on. A second one ends the process at once.
pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (request, requested) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        let mut next = async || {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        };
        next().await;
        let _ = request.send(());
        next().await;
        tracing::warn!("stopping at once; the next start recovers from the logs");
        exit(130);
    });
    Ok(async {
        let _ = requested.await;
    })
}
