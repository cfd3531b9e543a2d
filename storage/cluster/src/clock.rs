//! Time, randomness and blocking threads: what would make two runs of a node differ.
//!
//! In a server each function here is one call to the system. The deterministic simulation in
//! tests/simulation installs a [`Simulator`], and then runs whole nodes on one thread. clippy.toml
//! bans the system's clocks and random numbers everywhere else.

#![expect(clippy::disallowed_methods, reason = "this is the one place that may call them")]

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use bson::DateTime;
use bson::oid::ObjectId;
use rand::Rng;
use rand::distr::{Distribution, StandardUniform};
use tokio::task::JoinHandle;
/// Monotonic time, which a simulation pauses and advances.
pub use tokio::time::Instant;

/// Stands in for the wall clock and for threads.
pub trait Simulator: Sync {
    /// The wall clock of the node that is running.
    fn now(&self) -> DateTime;

    /// Runs `work` as if on a thread of that node.
    fn spawn(&self, work: Box<dyn FnOnce() + Send>);

    /// Suspends the calling `work` until `future` is ready.
    fn block_on(&self, future: Pin<&mut dyn Future<Output = ()>>);
}

static SIMULATOR: OnceLock<&dyn Simulator> = OnceLock::new();

/// Call it before any node starts. It holds for the rest of the process.
pub fn simulate(simulator: &'static dyn Simulator) {
    SIMULATOR.get_or_init(|| simulator);
}

pub fn is_simulated() -> bool {
    SIMULATOR.get().is_some()
}

/// The wall clock. It may step either way.
pub fn now() -> DateTime {
    SIMULATOR.get().map_or_else(DateTime::now, |simulator| simulator.now())
}

/// Not for secrets. A simulation fixes the seed that the system gives this generator.
pub fn rng() -> impl Rng {
    rand::rng()
}

/// One value from [`rng`].
pub fn random<T>() -> T
where
    StandardUniform: Distribution<T>,
{
    rng().random()
}

/// As `ObjectId::new`, which panics on a clock before 1970 or after 2106. Here the seconds wrap.
pub fn object_id() -> ObjectId {
    static PROCESS: LazyLock<[u8; 5]> = LazyLock::new(random);
    static COUNTER: AtomicU32 = AtomicU32::new(0);
    let [_, count @ ..] = COUNTER.fetch_add(1, Relaxed).to_be_bytes();
    ObjectId::from_parts((now().timestamp_millis() / 1000) as u32, *PROCESS, count)
}

/// How many threads can run at once. It is fixed in a simulation, so a seed replays on any machine.
pub fn cores() -> usize {
    if is_simulated() { 2 } else { std::thread::available_parallelism().map_or(1, usize::from) }
}

/// Runs `work` in tokio's blocking pool. It must wait for other tasks only with [`block_on`].
pub fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let Some(simulator) = SIMULATOR.get() else { return tokio::task::spawn_blocking(work) };
    let (sender, result) = tokio::sync::oneshot::channel();
    simulator.spawn(Box::new(move || drop(sender.send(work()))));
    join(result)
}

fn join<T: Send + 'static>(result: tokio::sync::oneshot::Receiver<T>) -> JoinHandle<T> {
    tokio::spawn(async { result.await.expect("a simulated thread panicked") })
}

/// The same on a thread of its own, for work that lasts as long as the node.
pub(crate) fn spawn_thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<()> {
    match SIMULATOR.get() {
        Some(simulator) => simulator.spawn(Box::new(work)),
        None => drop(std::thread::Builder::new().name(name.into()).spawn(work)?),
    }
    Ok(())
}

/// Blocks such a thread until `future` is ready.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let Some(simulator) = SIMULATOR.get() else { return futures::executor::block_on(future) };
    let mut output = None;
    simulator.block_on(pin!(async { output = Some(future.await) }));
    output.expect("the simulator returns only when the future is ready")
}
