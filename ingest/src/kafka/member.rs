//! One member of a source's consumer group, on a thread of its own.
//!
//! It decodes the next write while the last is on its way to disk, and stores a write's offsets
//! for committing only when that write is durable. Whatever goes wrong, the remedy is the same:
//! forget what was gathered, and read on from the committed offsets. That is always safe, since
//! a reading that is stored twice counts once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use sonde_cluster::{Router, Source};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::health::{Health, Trouble};
use super::intake::Intake;
use super::queue::{Fetched, RecordQueue};
use super::settings::SourceSettings;

/// The longest that the thread waits without looking at its group, its write and its stop flag.
const TICK: Duration = Duration::from_millis(25);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Sources share this fraction of the node's memory. Half of a source's part is for prefetching,
/// and a quarter each for the write in flight and the next.
const MEMORY_SHARE: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Writing,
    /// It will write no more, and is saying goodbye to a broker that may not answer.
    Leaving,
}

/// What a member shares with the rest of the node.
pub(super) struct Member {
    pub source: Source,
    pub settings: SourceSettings,
    pub health: Arc<Health>,
    pub consumer: Mutex<Weak<BaseConsumer<Events>>>,
    pub should_stop: AtomicBool,
    /// Closed when the thread ends.
    pub phase: watch::Receiver<Phase>,
}

/// A new source gets a new group, and so reads its topic from the start.
pub(super) fn group(cluster: &str, source: &Source, settings: &SourceSettings) -> String {
    let default = || format!("sonde-{cluster}-{}", source.id);
    settings.property("group.id").map_or_else(default, String::from)
}

impl Member {
    pub(super) fn start(router: Router, source: Source) -> Arc<Self> {
        let (phase_sender, phase) = watch::channel(Phase::Writing);
        let member = Arc::new(Self {
            settings: SourceSettings::from_document(&source.settings),
            health: Arc::new(Health::new(&source.name)),
            source,
            consumer: Mutex::default(),
            should_stop: AtomicBool::new(false),
            phase,
        });
        let (this, runtime) = (member.clone(), Handle::current());
        let thread = std::thread::Builder::new().name("kafka-source".into());
        if let Err(error) = thread.spawn(move || this.run(&router, &runtime, &phase_sender)) {
            member.health.report(Trouble::Source, format!("cannot start a thread: {error}"));
        }
        member
    }

    fn is_stopping(&self) -> bool {
        self.should_stop.load(Ordering::Relaxed)
    }

    fn run(&self, router: &Router, runtime: &Handle, phase: &watch::Sender<Phase>) {
        while !self.is_stopping() {
            let session = self.join(router).and_then(|session| {
                let outcome = self.consume(&session, router, runtime);
                session.consumer.context().settle(&session.consumer, Duration::MAX);
                if self.is_stopping() {
                    phase.send_replace(Phase::Leaving);
                }
                outcome
            });
            if let (Err(why), false) = (session, self.is_stopping()) {
                self.health.report(Trouble::Source, why);
                let failed = Instant::now();
                while failed.elapsed() < RETRY_AFTER && !self.is_stopping() {
                    std::thread::sleep(TICK);
                }
            }
        }
    }

    fn join(&self, router: &Router) -> Result<Session, String> {
        let catalog = router.catalog();
        let memory = router.memory() / MEMORY_SHARE / catalog.sources.len().max(1) as u64;
        let mut config = self.settings.config(memory / 2);
        config.set("group.id", group(&catalog.cluster_id, &self.source, &self.settings));
        if self.settings.property("group.instance.id").is_none() {
            // Under the same name, a restarted node takes its old place in the group at once,
            // where a stranger would wait for that place to time out.
            config.set(
                "group.instance.id",
                format!("sonde-{}-{}", catalog.cluster_id, self.source.id),
            );
        }
        let events = Events {
            topic: self.settings.topic.clone(),
            health: self.health.clone(),
            queue: OnceLock::new(),
            state: Mutex::default(),
        };
        let consumer: BaseConsumer<Events> =
            config.create_with_context(events).map_err(|e| self.settings.explain(e).to_string())?;
        let consumer = Arc::new(consumer);
        let queue = Arc::new(RecordQueue::new(consumer.clone()).ok_or("cannot make a queue")?);
        consumer.context().queue.get_or_init(|| Arc::downgrade(&queue));
        consumer.subscribe(&[&self.settings.topic]).map_err(|error| error.to_string())?;
        *self.consumer.lock() = Arc::downgrade(&consumer);
        Ok(Session { queue, consumer, write_bytes: (memory / 4).max(1 << 20) as usize })
    }

    fn consume(&self, session: &Session, router: &Router, runtime: &Handle) -> Result<(), String> {
        let Session { consumer, queue, .. } = session;
        let events = consumer.context();
        let mut intake = self.intake(session, router, &[])?;
        while !self.is_stopping() {
            events.serve(consumer)?;
            let reassigned = events.state.lock().reassigned.take();
            if let Some(partitions) = reassigned {
                intake = self.intake(session, router, &partitions)?;
            }
            if !intake.is_full() {
                let mut error = None;
                let has_news = queue.take(TICK, |fetched| match fetched {
                    Fetched::Record(record) => intake.add(&record),
                    Fetched::End { partition, offset } => intake.reach(partition, offset),
                    Fetched::Error(why) => error = Some(why),
                });
                match error {
                    Some(why) => self.health.report(Trouble::Topic, why),
                    None if has_news => self.health.clear(&[Trouble::Broker, Trouble::Topic]),
                    None => {}
                }
            }
            let patience = if intake.is_full() { TICK } else { Duration::ZERO };
            if events.settle(consumer, patience) && intake.is_due() {
                let (write, offsets) = intake.take();
                let (sender, outcome) = mpsc::channel();
                let (router, id) = (router.clone(), self.source.id);
                runtime.spawn(async move { sender.send(write.make_durable(&router, id).await) });
                events.state.lock().in_flight = Some(InFlight { outcome, offsets });
            }
        }
        Ok(())
    }

    fn intake(
        &self,
        session: &Session,
        router: &Router,
        partitions: &[i32],
    ) -> Result<Intake, String> {
        let catalog = router.catalog();
        let name = &self.source.collection;
        let collection =
            catalog.collection(name).ok_or_else(|| format!("{name} does not exist"))?;
        let source = catalog.source(&self.source.name).unwrap_or(&self.source);
        let will_cut =
            collection.spec.is_some() && collection.chunks.is_none() && catalog.shards.len() > 1;
        let mut intake = Intake::new(&self.settings.topic, collection.clone(), session.write_bytes);
        intake.assign(partitions, &source.progress, will_cut);
        Ok(intake)
    }
}

/// A consumer, from joining its group until it stops or fails.
struct Session {
    queue: Arc<RecordQueue<Events>>,
    consumer: Arc<BaseConsumer<Events>>,
    write_bytes: usize,
}

struct InFlight {
    outcome: Receiver<Result<(), sonde_cluster::Error>>,
    offsets: Vec<(i32, i64)>,
}

#[derive(Default)]
struct State {
    in_flight: Option<InFlight>,
    /// Why a write failed. No later one may start, or its offsets would cover the gap.
    failure: Option<String>,
    /// The partitions that a rebalance left, until the member has started afresh with them.
    reassigned: Option<Vec<i32>>,
}

/// Answers librdkafka's calls, which come on the member's thread while it polls.
pub(super) struct Events {
    topic: String,
    health: Arc<Health>,
    queue: OnceLock<Weak<RecordQueue<Self>>>,
    state: Mutex<State>,
}

impl Events {
    /// Serves the group's events, and fails if the session cannot go on.
    fn serve(&self, consumer: &BaseConsumer<Self>) -> Result<(), String> {
        while let Some(event) = consumer.poll(Duration::ZERO) {
            match event {
                Ok(_) | Err(KafkaError::PartitionEOF(_)) => {
                    return Err("a partition's records took the wrong queue".into());
                }
                Err(error @ KafkaError::MessageConsumptionFatal(_)) => {
                    let fatal = consumer.client().fatal_error();
                    return Err(fatal.map_or_else(|| error.to_string(), |(_, why)| why));
                }
                // It has been reported to `error`.
                Err(_) => {}
            }
        }
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Waits for the write in flight, and commits its offsets. Returns whether another may start.
    fn settle(&self, consumer: &BaseConsumer<Self>, patience: Duration) -> bool {
        let state = &mut *self.state.lock();
        if let Some(write) = &state.in_flight {
            match write.outcome.recv_timeout(patience) {
                Err(RecvTimeoutError::Timeout) => return false,
                Err(RecvTimeoutError::Disconnected) => {
                    state.failure = Some("a write was abandoned".into())
                }
                Ok(Err(error)) => {
                    state.failure = Some(format!("a write failed, and will be retried: {error}"))
                }
                Ok(Ok(())) => {
                    fail::fail_point!("source-before-commit");
                    self.health.clear(&[Trouble::Source]);
                    if let Err(error) = self.commit(consumer, &write.offsets) {
                        tracing::debug!(%error, "offsets not committed; their records will come again");
                    }
                }
            }
        }
        state.in_flight = None;
        state.failure.is_none()
    }

    fn commit(
        &self,
        consumer: &BaseConsumer<Self>,
        offsets: &[(i32, i64)],
    ) -> Result<(), KafkaError> {
        let mut list = TopicPartitionList::new();
        for &(partition, offset) in offsets {
            list.add_partition_offset(&self.topic, partition, Offset::Offset(offset))?;
        }
        consumer.store_offsets(&list)?;
        consumer.commit_consumer_state(CommitMode::Async)
    }
}

impl ClientContext for Events {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // A failed connection is also an error, which `Health` logs once instead of every time.
        if level as i32 <= RDKafkaLogLevel::Warning as i32 && facility != "FAIL" {
            tracing::warn!(topic = self.topic, facility, "{message}");
        } else {
            tracing::debug!(topic = self.topic, facility, "{message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.health.report_kafka(&error, reason);
    }
}

impl ConsumerContext for Events {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        // The next owner must not overtake a write of this one's, or a correction would be undone.
        self.settle(consumer, Duration::MAX);
        let mut partitions = Vec::new();
        if let (Rebalance::Assign(list), Some(queue)) =
            (rebalance, self.queue.get().and_then(Weak::upgrade))
        {
            partitions.extend(list.elements().iter().map(|element| element.partition()));
            partitions.iter().for_each(|&partition| queue.attract(&self.topic, partition));
            self.health.joined();
        }
        self.state.lock().reassigned = Some(partitions);
    }
}
