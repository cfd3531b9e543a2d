//! Writes batches to the shards, one at a time, and checkpoints them behind the writes.
//!
//! ```text
//! writes        | write 1 | write 2 | write 3 | write 4 |       each waits for its shards only
//! checkpoints             | checkpoint 1      | checkpoint 2 and 3 |
//! ```
//!
//! A checkpoint saves the progress of durable writes in the catalog, and then commits their
//! offsets. In that order, a lag of 0 means that the counters survive even the deletion of the
//! topic.
//!
//! A topic may be deleted and made again, and then its old offsets mean nothing. So the broker is
//! asked for the topic's id beside each write, and the write's checkpoint waits for the answer.
//! After a new id nothing more is counted or committed, and the next session reads the topic from
//! its start. Readings that were stored meanwhile come again, and change nothing. Plain documents
//! and dead letters have the topic's id in their `_id` and would be stored twice, so they wait for
//! the answer too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Epoch, Fence, Partition, Protocol};

use crate::kafka::client::{POLL_INTERVAL, TopicPartition};
use crate::kafka::commits::{self, Commits};
use crate::kafka::watcher::TopicWatcher;
use crate::source::health::Component;
use crate::source::member::Member;
use crate::source::task::TaskSlot;
use crate::source::write::{Interrupt, OriginCheck, Write};

/// How long a rebalance or a shutdown waits for the writer. The whole group waits with it, and
/// giving a write up costs only a replay, since it cannot overtake a later one.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts to compare the broker's topic ids with those `expected`, by name. A silent broker passes,
/// and nothing is lost by that: whenever a new id is heard, the topic is read from its start.
pub fn check_topics(
    watcher: Arc<TopicWatcher>,
    expected: BTreeMap<String, Option<String>>,
) -> OriginCheck {
    let check = tokio::task::spawn_blocking(move || {
        fail::fail_point!("source-before-topic-check");
        let ids = watcher.topic_ids(expected.keys().map(String::as_str));
        match expected
            .iter()
            .find(|(topic, id)| ids.contains_key(*topic) && ids.get(*topic) != id.as_ref())
        {
            Some((topic, _)) => Err(Interrupt::Other(format!(
                "the topic {topic:?} has a new id, as when it is deleted and made again"
            ))),
            None => Ok(()),
        }
    });
    check.map(|joined| joined.map_err(Interrupt::other)?).boxed().shared()
}

/// The offsets that a write covers, and the check that they are still of the same topics.
pub struct Checkpoint {
    pub commits: Commits,
    pub topic_check: OriginCheck,
}

/// Dropping it gives up the write and the checkpoint in flight.
pub struct BatchWriter<'a, C: ConsumerContext> {
    member: &'a Arc<Member>,
    consumer: &'a BaseConsumer<C>,
    epoch: Epoch,
    write: TaskSlot<Checkpoint, Interrupt>,
    /// Durable writes that wait for the checkpoint in flight, oldest first.
    durable: Vec<Checkpoint>,
    checkpoint: TaskSlot<Commits, Interrupt>,
    /// No checkpoint may follow a failed one, since its offsets would cover the gap.
    has_checkpoint_failed: bool,
}

impl<'a, C: ConsumerContext> BatchWriter<'a, C> {
    pub fn new(member: &'a Arc<Member>, consumer: &'a BaseConsumer<C>, epoch: Epoch) -> Self {
        Self {
            member,
            consumer,
            epoch,
            write: TaskSlot::new(),
            durable: Vec::new(),
            checkpoint: TaskSlot::new(),
            has_checkpoint_failed: false,
        }
    }

    pub fn is_writing(&self) -> bool {
        !self.write.is_idle()
    }

    /// Starts a write. The one before must be durable, or this one's offsets would cover a gap.
    pub fn submit(&mut self, write: Write, checkpoint: Checkpoint) {
        debug_assert!(!self.is_writing());
        let Member { router, source, settings, .. } = &**self.member;
        let fenced = |key: &TopicPartition| match settings.is_pattern() {
            true => Partition::Of(key.topic.clone(), key.partition),
            false => Partition::Number(key.partition),
        };
        let partitions = checkpoint.commits.keys().map(fenced).collect();
        let router = router.with_fence(Fence { source: source.id, epoch: self.epoch, partitions });
        self.write.spawn(async move {
            write.store(router, Protocol::Kafka, checkpoint.topic_check.clone()).await?;
            Ok(checkpoint)
        });
    }

    /// Waits up to `timeout` for the write in flight, and moves the checkpoints along. After an
    /// error, submit nothing more.
    pub fn poll(&mut self, timeout: Duration) -> Result<(), Interrupt> {
        self.durable.extend(self.write.poll(timeout)?);
        let saved = self.checkpoint.poll(Duration::ZERO);
        self.has_checkpoint_failed |= saved.is_err();
        if let Some(commits) = saved?.filter(|commits| !commits.is_empty()) {
            fail::fail_point!("source-before-commit");
            self.member.health.clear(&[Component::Consumer]);
            if let Err(error) = self.commit(&commits) {
                tracing::debug!(%error, "offsets not committed; their records will come again");
            }
        }
        if self.checkpoint.is_idle() && !self.durable.is_empty() {
            let checkpoints = std::mem::take(&mut self.durable);
            if !self.has_checkpoint_failed {
                self.checkpoint.spawn(save(self.member.clone(), checkpoints));
            }
        }
        Ok(())
    }

    fn commit(&self, commits: &Commits) -> rdkafka::error::KafkaResult<()> {
        self.consumer.store_offsets(&commits::to_list(commits, &self.member.label)?)?;
        self.consumer.commit_consumer_state(CommitMode::Async)
    }

    /// Waits briefly for the write in flight and all checkpoints, and gives up what is left.
    pub fn flush(mut self) -> Result<(), Interrupt> {
        let began = Instant::now();
        let mut outcome = Ok(());
        while (self.is_writing() || !self.checkpoint.is_idle() || !self.durable.is_empty())
            && began.elapsed() < FLUSH_TIMEOUT
        {
            std::thread::sleep(POLL_INTERVAL / 5);
            outcome = outcome.and(self.poll(Duration::ZERO));
        }
        outcome
    }
}

/// Saves the progress of durable writes, and returns the offsets to commit.
async fn save(member: Arc<Member>, checkpoints: Vec<Checkpoint>) -> Result<Commits, Interrupt> {
    let mut merged = Commits::new();
    for Checkpoint { commits, topic_check } in checkpoints {
        topic_check.await?;
        member.entry.add_progress(commits::progress(&commits));
        merged.extend(commits);
    }
    member.entry.save_progress().await;
    Ok(merged)
}
