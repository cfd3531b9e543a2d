//! Polls a client past its log lines.
//!
//! A poll that may not wait gives nothing after one line, as if the queue were empty, and lines jump
//! the queue. Under `-X debug` they would pile up, and no error or rebalance would ever be reached.

use std::cell::Cell;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;

thread_local! {
    /// A context is called on the thread that polls.
    static HAS_LOGGED: Cell<bool> = const { Cell::new(false) };
}

/// For a context's `log`.
pub(super) fn note_line() {
    HAS_LOGGED.set(true);
}

/// The next record or error, if one is waiting.
pub(super) fn next<C: ConsumerContext>(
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
