//! Sends one alert's events to its webhook: in order, at least once, and many in a request.
//!
//! Every event is stored with its episode first. The queue here only saves reading them back, so when it
//! is full it is emptied, and a webhook that is down costs no memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Environment;
use super::episode::{Event, Store};
use super::record::{Alert, RuleGroup};
use crate::schedule::Assigned;

const MAX_QUEUED: usize = 20_000;
const REQUEST_EVENTS: usize = 5000;
/// After a request of so many events it waits, so that those that follow come together too.
const BURST: (usize, Duration) = (100, Duration::from_secs(2));
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

pub(super) struct Outbox {
    queue: Mutex<Queue>,
    has_events: Notify,
    /// Why the last request failed.
    pub error: Mutex<Option<String>>,
}

struct Queue {
    /// It has every unsent event after this sequence number.
    after: i64,
    events: VecDeque<Event>,
}

pub(super) struct Sender {
    pub outbox: Arc<Outbox>,
    pub alert: Alert,
    pub group: RuleGroup,
    pub store: Store,
    pub environment: Arc<dyn Environment>,
}

impl Outbox {
    /// Events up to `sequence` may be stored and unsent.
    pub fn new(sequence: i64) -> Self {
        Self {
            queue: Mutex::new(Queue { after: sequence, events: VecDeque::new() }),
            has_events: Notify::new(),
            error: Mutex::default(),
        }
    }

    /// Takes events that are stored, in order.
    pub fn push(&self, events: Vec<Event>) {
        let mut queue = self.queue.lock();
        queue.events.extend(events);
        if queue.events.len() > MAX_QUEUED {
            queue.after = std::mem::take(&mut queue.events).back().map_or(queue.after, |it| it.0);
        }
        self.has_events.notify_one();
    }
}

impl Sender {
    pub async fn run(mut self) {
        let (mut pause, mut limit) = (FIRST_RETRY, REQUEST_EVENTS);
        loop {
            let outcome = self.send_next(limit).await;
            let was_failing =
                std::mem::replace(&mut *self.outbox.error.lock(), outcome.clone().err()).is_some();
            match &outcome {
                Ok(None) => self.outbox.has_events.notified().await,
                Ok(Some(sent)) if (BURST.0..limit).contains(sent) => {
                    tokio::time::sleep(BURST.1).await
                }
                Ok(Some(_)) => {}
                Err(why) => {
                    if !was_failing {
                        tracing::warn!(
                            alert = self.alert.name,
                            "the webhook has not taken its events: {why}"
                        );
                    }
                    tokio::time::sleep(pause).await;
                }
            }
            pause = if outcome.is_ok() { FIRST_RETRY } else { LONGEST_RETRY.min(2 * pause) };
            // The request may have been too large for the receiver.
            limit = if outcome.is_ok() { REQUEST_EVENTS.min(4 * limit) } else { limit.div_ceil(2) };
        }
    }

    /// Returns how many events it sent, or `None` if none is waiting.
    async fn send_next(&mut self, limit: usize) -> Result<Option<usize>, String> {
        let (router, delivered) = (&self.store.queries.router, self.alert.progress.delivered);
        let (after, mut events) = {
            let mut queue = self.outbox.queue.lock();
            queue.events.retain(|event| event.0 > delivered);
            (queue.after, Vec::from_iter(queue.events.iter().take(limit).cloned()))
        };
        if delivered < after {
            let stored = self.store.read_events(&self.alert, (delivered, after), limit);
            events = stored.await.map_err(|why| why.to_string())?;
        }
        let Some(&(last, _)) = events.last() else {
            self.alert.progress.delivered = delivered.max(after);
            return Ok((delivered < after).then_some(0));
        };
        // A node that has been replaced could repeat an episode's old state after its new one.
        let catalog = router.latest_catalog().await.map_err(|why| why.to_string())?;
        if !self.group.is_current(&catalog)
            || catalog.record::<Alert>(&self.alert.name).is_none_or(|it| it.id != self.alert.id)
        {
            return Ok(None);
        }
        let body = format!(
            r#"{{"events":[{}]}}"#,
            Vec::from_iter(events.iter().map(|it| it.1.as_str())).join(",")
        );
        self.environment.post(self.alert.webhook.as_deref().unwrap_or_default(), body).await?;
        self.alert
            .advance(router, |progress| progress.delivered = progress.delivered.max(last))
            .await
            .map_err(|why| why.to_string())?;
        self.alert.progress.delivered = last;
        Ok(Some(events.len()))
    }
}
