//! One assigned partition: its position, its counters, and its stall if it has one.
//!
//! A partition stalls at a corrupt batch, which librdkafka would pass over or answer by reading the
//! partition again from its start, and at a record whose dead letters have no room. All that
//! follows is dropped, and the partition is paused. It is retried when the letters have room, or
//! every few seconds, since a batch may be damaged only in transit or on one replica.

use std::ops::Range;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use sonde_cluster::clock::Instant;

use crate::kafka::client::{BROKER_TIMEOUT, CorruptBatch, Record, TopicPartition, list};
use crate::kafka::commits::Commit;
use crate::source::batcher::{Batcher, Message};
use crate::source::letter_quota::LetterQuota;
use crate::source::progress::Progress;
use crate::source::record::Source;
use crate::source::stall::{Cause, Skip, Stall, TopicOffset};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum StallPhase {
    /// The stall has just begun, and the partition is still being fetched.
    New,
    Paused(Instant),
    Retrying,
}

pub struct Partition<'a> {
    source: &'a Source,
    pub key: TopicPartition,
    /// The topic's id when the partition was assigned.
    pub topic_id: Option<String>,
    pub progress: Progress,
    /// The offset that should come next, and is committed once all before it is durable. `None`
    /// until a partition with no commit has delivered something.
    position: Option<i64>,
    /// Whether the position was set since the last write, and since the assignment.
    pub has_advanced: bool,
    pub has_delivered: bool,
    /// Offsets that were never delivered: compacted away, a transaction's, or aged out.
    gaps: Vec<Range<i64>>,
    pub stall: Option<(Stall, StallPhase)>,
}

impl<'a> Partition<'a> {
    pub fn new(
        source: &'a Source,
        key: TopicPartition,
        topic_id: Option<String>,
        position: Option<i64>,
        progress: Progress,
    ) -> Self {
        Self {
            source,
            key,
            topic_id,
            progress,
            position,
            has_advanced: false,
            has_delivered: false,
            gaps: Vec::new(),
            stall: None,
        }
    }

    /// Adds a record to the batch, counts it and moves past it. Returns false if its schema has yet to
    /// come: offer it again, before any other.
    #[inline]
    pub fn add(&mut self, record: &Record<'_>, batcher: &mut Batcher<'_>) -> bool {
        let message = Message {
            partition: self.key.partition,
            offset: record.offset,
            topic_id: self.topic_id.as_deref(),
            value: record.value,
            omitted_bytes: 0,
            refusal: None,
            envelope: record.envelope(&self.key.topic),
        };
        let Some(added) = batcher.add(&message) else { return false };
        self.reach(record.offset);
        match added {
            Ok(counters) => {
                self.progress.count(record.offset, record.millis, counters);
                self.advance(record.offset + 1);
            }
            Err(cause) => self.stall_at(record.offset, cause),
        }
        true
    }

    /// Moves to the offset of a record or of the partition's end. Call it before counting a record.
    #[inline]
    pub fn reach(&mut self, offset: i64) {
        if let Some(position) = self.position.filter(|&position| position < offset) {
            // An earlier owner may have counted a part of the gap.
            self.gaps.push(position.max(self.progress.next)..offset);
        }
        self.advance(offset);
    }

    #[inline]
    pub fn advance(&mut self, position: i64) {
        self.position = Some(position);
        self.has_advanced = true;
        self.has_delivered = true;
    }

    /// The commit that the next write makes safe, if the position was set since the last.
    pub fn take_commit(&mut self) -> Option<(TopicPartition, Commit)> {
        let offset = self.position.filter(|_| std::mem::take(&mut self.has_advanced))?;
        Some((self.key.clone(), Commit { offset, progress: Some(self.progress.clone()) }))
    }

    /// Counts as missed what the gaps so far have below the partition's `earliest` offset.
    pub fn count_missed(&mut self, earliest: impl FnOnce(&TopicPartition) -> i64) {
        if self.gaps.is_empty() {
            return;
        }
        let earliest = earliest(&self.key);
        let gone = self.gaps.drain(..).map(|gap| gap.start..gap.end.min(earliest));
        for offsets in gone.filter(|offsets| !offsets.is_empty()) {
            tracing::warn!(
                source = self.source.name,
                topic = self.key.topic,
                partition = self.key.partition,
                "missed {} messages, which aged out before they were read; resuming at offset {}",
                offsets.end - offsets.start,
                offsets.end
            );
            self.progress.miss(offsets);
        }
    }

    /// Whether what the partition has just delivered may be taken. A delivery ends a retry.
    #[inline]
    pub fn admit(&mut self) -> bool {
        if let Some((stall, _)) = self.stall.take_if(|(_, phase)| *phase == StallPhase::Retrying) {
            tracing::info!(source = self.source.name, "{} is no longer stalled", stall.at);
        }
        self.stall.is_none()
    }

    pub fn stall_at_batch(&mut self, batch: CorruptBatch) {
        self.stall_at(self.position.unwrap_or(batch.offset), Cause::Corrupt(batch.cause));
    }

    pub fn stall_at(&mut self, offset: i64, cause: Cause) {
        let TopicPartition { topic, partition } = self.key.clone();
        let stall = Stall { at: TopicOffset { topic, partition, offset }, cause };
        match &self.stall {
            None => tracing::warn!(source = self.source.name, "{}", stall.describe(self.source)),
            Some((_, StallPhase::Retrying)) => {}
            Some(_) => return,
        }
        self.stall = Some((stall, StallPhase::New));
    }

    /// Pauses, retries or skips a stall. Call it only when all that was fetched has been accepted,
    /// since a seek discards only what librdkafka holds.
    pub fn handle_stall(
        &mut self,
        consumer: &BaseConsumer<impl ConsumerContext>,
        quota: &mut LetterQuota,
        skips: &[Skip],
    ) -> KafkaResult<()> {
        let Some((stall, phase)) = &mut self.stall else { return Ok(()) };
        let partition = list([&self.key], Offset::Invalid)?;
        let resume = |offset| {
            let offset = Offset::Offset(offset);
            consumer.seek(&self.key.topic, self.key.partition, offset, BROKER_TIMEOUT)?;
            consumer.resume(&partition)
        };
        if let Some(Skip { at, resume_at }) = skips.iter().find(|it| stall.is_corrupt_at(&it.at)) {
            resume(*resume_at)?;
            self.advance(*resume_at);
            self.progress.skip(at.offset..*resume_at);
            self.stall = None;
            let source = &self.source.name;
            tracing::warn!(source, "skipped a corrupt batch, from {at} up to offset {resume_at}");
            return Ok(());
        }
        let should_retry = match (*phase, &mut stall.cause) {
            (StallPhase::New, _) => {
                *phase = StallPhase::Paused(Instant::now());
                return consumer.pause(&partition);
            }
            (StallPhase::Paused(since), Cause::Corrupt(_)) => since.elapsed() > RETRY_INTERVAL,
            (StallPhase::Paused(_), Cause::DeadLetters(bytes, why)) => {
                quota.has_room(*bytes).map_err(|now| *why = now).is_ok()
            }
            (StallPhase::Retrying, _) => false,
        };
        if should_retry {
            resume(stall.at.offset)?;
            *phase = StallPhase::Retrying;
        }
        Ok(())
    }
}
