//! Streams that cross between threads, in batches of bounded size.
//!
//! A stream ends with a batch that says so. A sender that just goes away has failed, and its rows
//! must not pass for a whole answer.

use tokio::sync::mpsc;

use crate::error::{Error, Result};

const MAX_ITEMS: usize = 1_000;
const MAX_BYTES: usize = 1 << 20;

struct Batch<T> {
    items: Vec<T>,
    is_last: bool,
}

pub struct Sender<T>(mpsc::Sender<Result<Batch<T>>>);

/// `None` once the stream has ended or failed.
pub struct Receiver<T>(Option<mpsc::Receiver<Result<Batch<T>>>>);

pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = mpsc::channel(1);
    (Sender(sender), Receiver(Some(receiver)))
}

impl<T> Sender<T> {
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
                if !self.send(Ok(Batch { items: std::mem::take(&mut items), is_last: false })) {
                    return Ok(());
                }
            }
        }
        self.send(Ok(Batch { items, is_last: true }));
        Ok(())
    }

    pub fn fail(&self, error: Error) {
        self.send(Err(error));
    }

    fn send(&self, batch: Result<Batch<T>>) -> bool {
        self.0.blocking_send(batch).is_ok()
    }
}

impl<T> Receiver<T> {
    /// The next items, of which there is at least one.
    pub async fn next(&mut self) -> Result<Option<Vec<T>>> {
        let Some(channel) = &mut self.0 else { return Ok(None) };
        let received = channel.recv().await;
        self.unpack(received)
    }

    /// The items one by one, for a thread that may block.
    pub fn into_items(mut self) -> impl Iterator<Item = Result<T>> {
        let mut items = Vec::new().into_iter();
        std::iter::from_fn(move || {
            if items.len() == 0 {
                let received = self.0.as_mut()?.blocking_recv();
                match self.unpack(received) {
                    Ok(batch) => items = batch?.into_iter(),
                    Err(error) => return Some(Err(error)),
                }
            }
            items.next().map(Ok)
        })
    }

    fn unpack(&mut self, received: Option<Result<Batch<T>>>) -> Result<Option<Vec<T>>> {
        let batch = received.unwrap_or_else(|| Err(Error::internal("a query thread failed")));
        if !batch.as_ref().is_ok_and(|batch| !batch.is_last) {
            self.0 = None;
        }
        Ok(Some(batch?.items).filter(|items| !items.is_empty()))
    }
}
