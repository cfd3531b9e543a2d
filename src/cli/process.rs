//! What a process that hosts a node needs: logs, signals, and an end to it on a panic.

use std::io::{self, IsTerminal};

use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Logs to stderr at `default` levels, unless `SONDE_LOG` or `RUST_LOG` names others.
pub fn start_logs(default: &str) {
    let chosen = std::env::var("SONDE_LOG").or_else(|_| std::env::var("RUST_LOG"));
    // openraft narrates every step, and what stops it is reported as the node's failure.
    let filter = format!("openraft=off,{}", chosen.as_deref().unwrap_or(default));
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .log_internal_errors(false)
        .init();
}

/// A node that has lost a thread may hold half-changed state. Recovery from the logs is safe, and
/// carrying on is not.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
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
