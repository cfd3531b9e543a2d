//! Streams that cross between threads, in batches of bounded size.
//!
//! A stream ends with a batch that says so. A sender that just goes away has failed, and its rows
//! must not pass for a whole answer.

use std::sync::Arc;

use itertools::Itertools;
use sonde_cluster::clock::Instant;
use tokio::sync::mpsc::{self, error::TrySendError};

use super::context::Context;
use super::threads;
use crate::error::{Error, ErrorKind, Result};

const CURSOR_NOT_FOUND: i32 = 43;
const MAX_ITEMS: usize = 1_000;
const MAX_BYTES: usize = 1 << 20;

struct Batch<T> {
    items: Vec<T>,
    is_last: bool,
}

pub struct Sender<T> {
    channel: mpsc::Sender<Batch<T>>,
    context: Arc<Context>,
    times_out: bool,
}

pub struct Receiver<T> {
    /// `None` once the stream has ended.
    channel: Option<mpsc::Receiver<Batch<T>>>,
    context: Arc<Context>,
}

/// If it `times_out`, the sender gives up on a receiver that is idle for [`Context::idle_timeout`].
pub fn channel<T>(context: &Arc<Context>, times_out: bool) -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = mpsc::channel(1);
    let sender = Sender { channel: sender, context: context.clone(), times_out };
    (sender, Receiver { channel: Some(receiver), context: context.clone() })
}

impl<T> Sender<T> {
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Sends a whole stream, waiting while the receiver is behind. Stops if the receiver goes away.
    pub fn send_all(
        &self,
        stream: impl Iterator<Item = Result<T>>,
        footprint: impl Fn(&T) -> usize,
    ) -> Result<()> {
        let (mut items, mut bytes) = (Vec::new(), 0);
        for item in stream {
            let item = item?;
            bytes += footprint(&item);
            items.push(item);
            if items.len() == MAX_ITEMS || bytes >= MAX_BYTES {
                bytes = 0;
                let next = Vec::with_capacity(items.len());
                let full = std::mem::replace(&mut items, next);
                if !self.send(Batch { items: full, is_last: false })? {
                    return Ok(());
                }
            }
        }
        self.send(Batch { items, is_last: true }).map(drop)
    }

    /// Ends the stream. The query's first failure is the one that its reader hears of.
    pub fn fail(&self, error: Error) {
        self.context.failure.get_or_init(|| error);
    }

    /// Returns whether the receiver is still there.
    fn send(&self, batch: Batch<T>) -> Result<bool> {
        let batch = match self.channel.try_send(batch) {
            Err(TrySendError::Full(batch)) => batch,
            outcome => return Ok(outcome.is_ok()),
        };
        let since = Instant::now();
        let check = || {
            self.context.check()?;
            let timeout = self.context.idle_timeout().filter(|_| self.times_out);
            let Some(timeout) = timeout.filter(|&it| since.elapsed() >= it) else { return Ok(()) };
            let message = format!(
                "the query was ended because nothing read its results for {timeout:?}; run it \
                 again, and read them sooner"
            );
            Err(Error::new(ErrorKind::Cancelled, CURSOR_NOT_FOUND, message))
        };
        Ok(threads::block_on_checked(self.channel.send(batch), check)?.is_ok())
    }
}

impl<T> Receiver<T> {
    /// The next items, of which there is at least one.
    pub async fn next(&mut self) -> Result<Option<Vec<T>>> {
        let Some(channel) = &mut self.channel else { return Ok(None) };
        let received = channel.recv().await;
        self.channel.take_if(|_| received.as_ref().is_none_or(|batch| batch.is_last));
        let failure = || self.context.failure.get().cloned().unwrap_or_else(threads::failed);
        Ok(Some(received.ok_or_else(failure)?.items).filter(|items| !items.is_empty()))
    }

    pub fn has_ended(&self) -> bool {
        self.channel.is_none()
    }

    /// The items one by one, for a thread that may block.
    pub fn into_items(mut self) -> impl Iterator<Item = Result<T>> {
        std::iter::from_fn(move || threads::block_on(self.next()).transpose()).flatten_ok()
    }
}
