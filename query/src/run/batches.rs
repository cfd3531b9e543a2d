//! Streams that cross between threads, in batches of bounded size.
//!
//! A stream ends with a batch that says so. A sender that just goes away has failed, and its rows
//! must not pass for a whole answer.

use sonde_cluster::clock::Instant;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{self, error::TrySendError};

use super::{Context, threads};
use crate::error::{Error, ErrorKind, Result};

/// How often a sender that is kept waiting asks whether its query should go on.
pub const CHECK_EVERY: Duration = Duration::from_millis(100);
/// The patience for a reader while other queries are starved of the memory that its query holds.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);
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
    patience: Option<Duration>,
}

pub struct Receiver<T> {
    /// `None` once the stream has ended.
    channel: Option<mpsc::Receiver<Batch<T>>>,
    context: Arc<Context>,
}

/// The sender gives up on a receiver that takes nothing for as long as `patience`.
pub fn channel<T>(context: &Arc<Context>, patience: Option<Duration>) -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = mpsc::channel(1);
    let sender = Sender { channel: sender, context: context.clone(), patience };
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
                if !self
                    .send(Batch { items: std::mem::replace(&mut items, next), is_last: false })?
                {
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
        let (mut sending, since) = (std::pin::pin!(self.channel.send(batch)), Instant::now());
        loop {
            if let Some(outcome) = threads::wait(CHECK_EVERY, &mut sending)? {
                return Ok(outcome.is_ok());
            }
            self.context.check()?;
            let patience = self.patience.map(|usual| match self.context.is_in_the_way() {
                true => usual.min(SHORT_PATIENCE),
                false => usual,
            });
            if let Some(patience) = patience.filter(|&patience| since.elapsed() >= patience) {
                let message = format!(
                    "the query was ended because nothing read its results for {patience:?}; \
                     run it again, and read them sooner"
                );
                return Err(Error::new(ErrorKind::Cancelled, CURSOR_NOT_FOUND, message));
            }
        }
    }
}

impl<T> Receiver<T> {
    /// The next items, of which there is at least one.
    pub async fn next(&mut self) -> Result<Option<Vec<T>>> {
        let Some(channel) = &mut self.channel else { return Ok(None) };
        let received = channel.recv().await;
        self.unpack(received)
    }

    pub fn has_ended(&self) -> bool {
        self.channel.is_none()
    }

    /// The items one by one, for a thread that may block.
    pub fn into_items(mut self) -> impl Iterator<Item = Result<T>> {
        let mut items = Vec::new().into_iter();
        std::iter::from_fn(move || {
            if items.len() == 0 {
                let received = self.channel.as_mut()?.blocking_recv();
                match self.unpack(received) {
                    Ok(batch) => items = batch?.into_iter(),
                    Err(error) => return Some(Err(error)),
                }
            }
            items.next().map(Ok)
        })
    }

    fn unpack(&mut self, received: Option<Batch<T>>) -> Result<Option<Vec<T>>> {
        self.channel.take_if(|_| received.as_ref().is_none_or(|batch| batch.is_last));
        let failure = || {
            let known = self.context.failure.get().cloned();
            known.unwrap_or_else(|| Error::internal("a query thread failed"))
        };
        Ok(Some(received.ok_or_else(failure)?.items).filter(|items| !items.is_empty()))
    }
}
