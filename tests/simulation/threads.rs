//! Each machine's wall clock, and its threads as coroutines.
//!
//! What a node would run on another thread gets a stack of its own, and a task of the node's runtime
//! resumes it. The task sleeps for a random time first, which stands for a slow disk or a busy core.
//! That is how a crash can come between a write to the log and its fsync.

#![expect(unsafe_code, reason = "a coroutine is suspended from deep within the node's code")]

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use bson::DateTime;
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use sonde_cluster::clock::Simulator;
use tokio::sync::Notify;

use crate::world::{self, MAX_MACHINES, Machine};

/// 2024-06-15T12:00:00Z, where a true wall clock begins.
pub const START_MILLIS: i64 = 1_718_452_800_000;
const STACK_BYTES: usize = 8 << 20;

static CLOCK_ERRORS: [AtomicI64; MAX_MACHINES] = [const { AtomicI64::new(0) }; MAX_MACHINES];
static IS_SLOW: [AtomicBool; MAX_MACHINES] = [const { AtomicBool::new(false) }; MAX_MACHINES];

thread_local! {
    /// Suspends the coroutine that is running, if one is.
    static YIELDER: Cell<*const Yielder<(), Arc<Wakeup>>> = const { Cell::new(ptr::null()) };
    static FREE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

pub fn set_clock_error(machine: Machine, millis: i64) {
    CLOCK_ERRORS[machine].store(millis, Relaxed);
}

pub fn set_slow(machine: Machine, is_slow: bool) {
    IS_SLOW[machine].store(is_slow, Relaxed);
}

/// Tells a suspended coroutine's task to resume it.
#[derive(Default)]
struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

struct Thread(Coroutine<(), Arc<Wakeup>, ()>);

// SAFETY: `tokio::spawn` asks for it, but every runtime here runs on the main thread.
unsafe impl Send for Thread {}

impl Thread {
    fn new(work: Box<dyn FnOnce() + Send>) -> Self {
        let stack = FREE_STACKS.with_borrow_mut(Vec::pop);
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).unwrap());
        Self(Coroutine::with_stack(stack, |yielder, ()| {
            YIELDER.set(yielder);
            work();
        }))
    }

    /// Runs until it blocks, and returns what will wake it. `None` if it has ended.
    fn resume(&mut self) -> Option<Arc<Wakeup>> {
        let outcome = self.0.resume(());
        YIELDER.set(ptr::null());
        match outcome {
            CoroutineResult::Yield(wakeup) => Some(wakeup),
            CoroutineResult::Return(()) => None,
        }
    }

    async fn run(mut self) {
        scheduling_delay().await;
        while let Some(wakeup) = self.resume() {
            wakeup.0.notified().await;
            scheduling_delay().await;
        }
        FREE_STACKS.with_borrow_mut(|stacks| stacks.push(self.0.into_stack()));
    }
}

async fn scheduling_delay() {
    let longest = match rand::random_range(0..100) {
        0..30 if IS_SLOW[world::running()].load(Relaxed) => 300,
        0 => 30,
        1..20 => 3,
        _ => return,
    };
    tokio::time::sleep(Duration::from_millis(rand::random_range(1..=longest))).await;
}

pub struct Machines;

impl Simulator for Machines {
    fn now(&self) -> DateTime {
        let error = CLOCK_ERRORS[world::running()].load(Relaxed);
        DateTime::from_millis(START_MILLIS + world::now() as i64 + error)
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::spawn(Thread::new(work).run());
    }

    fn block_on(&self, mut future: Pin<&mut dyn Future<Output = ()>>) {
        let yielder = YIELDER.get();
        assert!(!yielder.is_null(), "an async task has blocked its thread");
        let wakeup = Arc::<Wakeup>::default();
        let waker = Waker::from(wakeup.clone());
        while future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            // SAFETY: the yielder lies on the stack of the running coroutine, which called this.
            unsafe { &*yielder }.suspend(wakeup.clone());
            YIELDER.set(yielder);
        }
    }
}
