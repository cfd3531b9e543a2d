//! A consumer's loop, from joining its group until it is stopped, paused or interrupted.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use sonde_cluster::clock::Instant;
use tokio::runtime::Handle;

use super::epochs::Epochs;
use super::partition::Partition;
use super::resume;
use super::writer::{BatchWriter, Checkpoint, check_topics};
use crate::kafka::client::{BROKER_TIMEOUT, Fetched, POLL_INTERVAL, Partitions, RecordQueue};
use crate::kafka::client::{Oidc, TokenRefresh, TopicPartition, list, native, polling, topics};
use crate::kafka::commits::Commits;
use crate::kafka::config::REFRESH;
use crate::kafka::watcher::TopicWatcher;
use crate::source::batcher::Batcher;
use crate::source::health::Component;
use crate::source::member::{Command, Member};
use crate::source::task::TaskSlot;
use crate::source::write::Interrupt;

/// How often the ids of all assigned topics are checked, also of those that send nothing.
const TOPIC_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The partitions that a rebalance assigns, or `None` if it revokes them all.
type Rebalance = Option<TopicPartitionList>;

/// A consumer that has subscribed to its source's topics. Dropping it closes the consumer.
pub struct Session<'a> {
    member: &'a Arc<Member>,
    watcher: &'a Arc<TopicWatcher>,
    consumer: BaseConsumer<Context>,
    /// All the partitions that the topics had when it subscribed.
    subscribed: Partitions,
    /// How often those are looked up again. `None` if the user has turned that off.
    refresh_interval: Option<Duration>,
    tokens: TokenRefresh,
}

/// The partitions that the consumer owns between two rebalances.
struct Assignment<'a> {
    /// In order of key.
    partitions: Vec<Partition<'a>>,
    batcher: Batcher<'a>,
    writer: BatchWriter<'a, Context>,
    topics_checked_at: Instant,
}

impl<'a> Session<'a> {
    pub fn join(
        member: &'a Arc<Member>,
        watcher: &'a Arc<TopicWatcher>,
        subscribed: Partitions,
    ) -> Result<Self, Interrupt> {
        let settings = &member.settings;
        // Half of a source's memory is for prefetching.
        let mut config = settings.config(member.memory_bytes() as u64 / 2);
        let instance = settings.instance_id(&member.label, member.node, &subscribed);
        config.set("group.id", &member.group).set("group.instance.id", instance);
        let context = Context { member: member.clone(), rebalances: Default::default() };
        let consumer: BaseConsumer<_> = config
            .create_with_context(context)
            .map_err(|it| Interrupt::other(settings.explain(it)))?;
        let refresh_millis = config.get(REFRESH).and_then(|it| it.parse().ok());
        Ok(Self {
            member,
            watcher,
            consumer,
            subscribed,
            refresh_interval: refresh_millis.filter(|&it| it > 0).map(Duration::from_millis),
            tokens: TokenRefresh::new(Oidc::new(settings).map_err(Interrupt::other)?),
        })
    }

    /// Consumes until the member is stopped or paused, or its settings are no longer of this `revision`.
    /// It returns when no write is in flight.
    pub fn run(&self, epochs: &mut Epochs, revision: u32) -> Result<(), Interrupt> {
        let mut assignment = None;
        let outcome = self.consume(&mut assignment, epochs, revision);
        if let Some(Assignment { mut writer, .. }) = assignment {
            while *self.member.command.lock() != Command::Shutdown && writer.is_writing() {
                writer.poll(POLL_INTERVAL).ok();
            }
            writer.flush().ok();
        }
        outcome
    }

    fn consume<'s>(
        &'s self,
        assignment: &mut Option<Assignment<'s>>,
        epochs: &mut Epochs,
        revision: u32,
    ) -> Result<(), Interrupt> {
        let mut queue = RecordQueue::new(&self.consumer).map_err(Interrupt::other)?;
        let (sender, rebalances) = mpsc::channel();
        self.consumer.context().rebalances.get_or_init(|| sender);
        let names = Vec::from_iter(topics(&self.subscribed));
        self.consumer.subscribe(&names).map_err(Interrupt::other)?;
        let mut refresh = TaskSlot::new();
        let mut refreshed_at = Instant::now();
        while self.member.should_continue(revision) {
            self.refresh_partitions(&mut refresh, &mut refreshed_at)?;
            self.serve_events()?;
            if let Ok(rebalance) = rebalances.try_recv() {
                *assignment = self.rebalance(assignment.take(), rebalance, &mut queue, epochs)?;
            } else if let Some(assignment) = assignment {
                if !assignment.batcher.is_full() {
                    self.fetch(&mut queue, assignment)?;
                }
                self.write(assignment)?;
            } else {
                self.poll_queue(&mut queue, |_| true);
            }
        }
        Ok(())
    }

    /// Decodes the next few hundred records into the batch.
    fn fetch(
        &self,
        queue: &mut RecordQueue<'_, Context>,
        Assignment { partitions, batcher, .. }: &mut Assignment<'_>,
    ) -> Result<(), Interrupt> {
        let mut current = None;
        self.poll_queue(queue, |fetched| {
            if let Fetched::Partition(topic, number) = fetched {
                let key = TopicPartition::new(topic, number);
                current = partitions.binary_search_by(|it| it.key.cmp(&key)).ok();
            }
            let Some(partition) = current.map(|index| &mut partitions[index]) else { return true };
            match fetched {
                Fetched::Record(record) if partition.admit() => {
                    return partition.add(&record, batcher);
                }
                Fetched::End(offset) if partition.admit() => partition.reach(offset),
                Fetched::Corrupt(batch) => partition.stall_at_batch(batch),
                _ => {}
            }
            true
        });
        if queue.is_drained() {
            let skips = std::mem::take(&mut *self.member.skips.lock());
            for partition in partitions.iter_mut() {
                let handled = partition.handle_stall(&self.consumer, &mut batcher.quota, &skips);
                handled.map_err(|error| format!("cannot hold a partition: {error}"))?;
            }
        }
        for partition in partitions.iter_mut() {
            partition.count_missed(|key| queue.watermarks(&key.topic, key.partition).start);
        }
        let stalls = partitions.iter().filter_map(|it| Some(it.stall.as_ref()?.0.clone()));
        *self.member.health.stalls.lock() = stalls.collect();
        Ok(())
    }

    /// Polls the queue, and reports its errors in place of offering them.
    fn poll_queue(
        &self,
        queue: &mut RecordQueue<'_, Context>,
        mut accept: impl FnMut(Fetched<'_>) -> bool,
    ) {
        let mut error = None;
        let has_any = queue.poll(|fetched| match fetched {
            Fetched::Error(why) => {
                error = Some(why);
                true
            }
            fetched => accept(fetched),
        });
        match error {
            Some(why) => self.member.health.report(Component::Topic, why),
            None if has_any => self.member.health.clear(&[Component::Broker, Component::Topic]),
            None => {}
        }
    }

    /// Submits the batch if it is due and the last write is durable. An idle consumer submits an
    /// empty one now and then, for the sake of its checkpoint.
    fn write(&self, assignment: &mut Assignment<'_>) -> Result<(), Interrupt> {
        let Assignment { partitions, batcher, writer, topics_checked_at } = assignment;
        writer.poll(if batcher.is_full() { POLL_INTERVAL } else { Duration::ZERO })?;
        if writer.is_writing() {
            return Ok(());
        }
        batcher.quota.mark_durable();
        let checks_all = topics_checked_at.elapsed() > TOPIC_CHECK_INTERVAL;
        let has_commit = partitions.iter().any(|it| it.has_advanced);
        if batcher.is_due(partitions.iter().all(|it| it.has_delivered))
            || batcher.is_empty() && (has_commit || checks_all)
        {
            if checks_all {
                *topics_checked_at = Instant::now();
            }
            let checked = partitions.iter().filter(|it| checks_all || it.has_advanced);
            let ids = checked.map(|it| (it.key.topic.clone(), it.topic_id.clone())).collect();
            let topic_check = check_topics(self.watcher.clone(), ids);
            let commits: Commits =
                partitions.iter_mut().filter_map(Partition::take_commit).collect();
            writer.submit(batcher.take(), Checkpoint { commits, topic_check });
        }
        Ok(())
    }

    /// Serves librdkafka's logs, errors and rebalances, and fails on a fatal error.
    fn serve_events(&self) -> Result<(), Interrupt> {
        self.watcher.drain_events();
        self.tokens.serve(&self.consumer);
        if let Some(why) = self.tokens.failure() {
            self.member.health.report(Component::Broker, why);
        }
        while let Some(event) = polling::next(&self.consumer) {
            match event {
                Ok(_) | Err(KafkaError::PartitionEOF(_)) => {
                    return Err(Interrupt::other("a partition's records took the wrong queue"));
                }
                Err(error @ KafkaError::MessageConsumptionFatal(_)) => {
                    let fatal = self.consumer.client().fatal_error();
                    return Err(fatal.map_or_else(|| error.to_string(), |(_, why)| why).into());
                }
                // `Context::error` has reported it.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Looks the topics' partitions up in the background, and interrupts if they have changed.
    fn refresh_partitions(
        &self,
        refresh: &mut TaskSlot<Option<Partitions>>,
        refreshed_at: &mut Instant,
    ) -> Result<(), Interrupt> {
        if refresh.is_idle() && self.refresh_interval.is_some_and(|it| refreshed_at.elapsed() > it)
        {
            *refreshed_at = Instant::now();
            let watcher = self.watcher.clone();
            refresh.spawn_blocking(move || Ok(watcher.client.partitions(BROKER_TIMEOUT).ok()));
        }
        match refresh.poll(Duration::ZERO) {
            Ok(Some(Some(now))) if now != self.subscribed => Err(Interrupt::Resubscribe),
            _ => Ok(()),
        }
    }

    /// Flushes the old assignment, answers the rebalance, and begins the new one.
    fn rebalance<'s>(
        &'s self,
        old: Option<Assignment<'s>>,
        rebalance: Rebalance,
        queue: &mut RecordQueue<'_, Context>,
        epochs: &mut Epochs,
    ) -> Result<Option<Assignment<'s>>, Interrupt> {
        let (flushed, revoked) = match old {
            Some(old) => (old.writer.flush(), old.partitions),
            None => (Ok(()), Vec::new()),
        };
        self.member.health.revoked();
        queue.clear();
        rebalance.iter().for_each(|assigned| queue.forward(assigned));
        // librdkafka joins no later generation until the rebalance is answered.
        let generation = native::membership(&self.consumer).generation;
        answer_rebalance(&self.consumer, &rebalance).map_err(Interrupt::other)?;
        // A pause outlives the assignment, and would hold the partition if it were assigned again.
        for stalled in revoked.iter().filter(|it| it.stall.is_some()) {
            list([&stalled.key], Offset::Invalid).and_then(|it| self.consumer.resume(&it)).ok();
        }
        flushed?;

        let Some(assigned) = rebalance else { return Ok(None) };
        let assigned = Partitions::from_iter(assigned.elements().iter().map(TopicPartition::of));
        self.member.health.assigned(&assigned);
        if assigned.is_empty() {
            return Ok(None);
        }
        let generation = generation.ok_or(Interrupt::Rejoin)?;
        let epoch = Handle::current().block_on(epochs.next(self.member, generation))?;
        Ok(Some(Assignment {
            partitions: resume::load(self.member, &self.consumer, self.watcher, assigned)?,
            batcher: Batcher::new(self.member)?,
            writer: BatchWriter::new(self.member, &self.consumer, epoch),
            topics_checked_at: Instant::now(),
        }))
    }

    /// Gives up its place in the group, which a static member keeps when it merely closes.
    pub fn leave(&self) {
        self.consumer.unsubscribe();
        let began = Instant::now();
        while native::membership(&self.consumer).is_member && began.elapsed() < BROKER_TIMEOUT {
            self.consumer.poll(POLL_INTERVAL);
        }
    }
}

fn answer_rebalance(consumer: &BaseConsumer<Context>, rebalance: &Rebalance) -> KafkaResult<()> {
    match rebalance {
        Some(assigned) => consumer.assign(assigned),
        None => consumer.unassign(),
    }
}

/// librdkafka's callbacks, which run on the consumer's thread while it polls.
struct Context {
    member: Arc<Member>,
    /// Hands rebalances to [`Session::consume`], for as long as that runs.
    rebalances: std::sync::OnceLock<mpsc::Sender<Rebalance>>,
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        polling::note_log_line();
        let topic = &self.member.settings.topic;
        // A failed connection is also an error, which `Health` logs once instead of every time.
        if level as i32 <= RDKafkaLogLevel::Warning as i32 && facility != "FAIL" {
            tracing::warn!(topic, facility, "{message}");
        } else {
            tracing::debug!(topic, facility, "{message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let health = &self.member.health;
        match error.rdkafka_error_code() {
            // This follows each broker's own error, which says more.
            Some(Code::AllBrokersDown) if health.has_failed(Component::Broker) => {}
            Some(
                Code::AllBrokersDown
                | Code::BrokerTransportFailure
                | Code::Resolve
                | Code::Authentication
                | Code::SSL
                | Code::OperationTimedOut,
            ) => health.report(Component::Broker, format!("cannot reach the broker: {reason}")),
            _ => health.report(Component::Topic, reason.into()),
        }
    }
}

impl ConsumerContext for Context {
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        code: RDKafkaRespErr,
        list: &mut TopicPartitionList,
    ) {
        let is_assignment = code == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        let rebalance = is_assignment.then(|| list.clone());
        // A consumer that is leaving or closing has to answer too.
        if let Some(Err(unsent)) = self.rebalances.get().map(|sender| sender.send(rebalance)) {
            answer_rebalance(consumer, &unsent.0).ok();
        }
    }
}
