//! Polls a client for its next event, past any log lines.
//!
//! A poll with no timeout returns `None` after serving one log line, as if the queue were empty,
//! and log lines jump the queue. Under `-X debug`, no error or rebalance would ever be reached.

use std::cell::Cell;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;

thread_local! {
    /// A context is called on the thread that polls.
    static HAS_LOGGED: Cell<bool> = const { Cell::new(false) };
}

/// Every context's `log` must call this.
pub fn note_log_line() {
    HAS_LOGGED.set(true);
}

/// The next record or error, if one is waiting.
pub fn next<C: ConsumerContext>(
    client: &BaseConsumer<C>,
) -> Option<KafkaResult<BorrowedMessage<'_>>> {
    loop {
        HAS_LOGGED.set(false);
        let event = client.poll(Duration::ZERO);
        if event.is_some() || !HAS_LOGGED.get() {
            return event;
        }
    }
}
