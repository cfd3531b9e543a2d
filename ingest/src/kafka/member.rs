//! One member of a source's consumer group, on a thread of its own.
//!
//! It decodes the next write while the last is on its way to disk, and stores a write's offsets
//! for committing only when that write is durable. Whatever goes wrong, the remedy is the same:
//! forget what was gathered, and read on from the committed offsets. That is always safe, since
//! a reading that is stored twice counts once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use sonde_cluster::{Router, Source};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::events::{Events, InFlight};
use super::health::{Health, Trouble};
use super::intake::{Intake, Write};
use super::lookout::Lookout;
use super::progress::Progress;
use super::queue::{Fetched, RecordQueue};
use super::settings::SourceSettings;

/// The longest that the thread waits without looking at its group, its write and its stop flag.
const TICK: Duration = Duration::from_millis(25);
/// How often an idle member checks that its topic is still the same one.
const LOOK_EVERY: Duration = Duration::from_secs(1);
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

    /// The id of the topic that the group's commits belong to.
    pub(super) fn topic_id(&self, router: &Router) -> Option<String> {
        Progress::topic_id(&router.catalog().source(&self.source.name)?.progress).map(String::from)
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
        let lookout =
            Lookout::new(&self.settings).map_err(|e| self.settings.explain(e).to_string())?.into();
        Ok(Session { queue, consumer, lookout, write_bytes: (memory / 4).max(1 << 20) as usize })
    }

    fn consume(&self, session: &Session, router: &Router, runtime: &Handle) -> Result<(), String> {
        let Session { consumer, queue, .. } = session;
        let events = consumer.context();
        let mut intake = self.intake(session, router, &[])?;
        let (mut is_assigned, mut last_write) = (false, Instant::now());
        while !self.is_stopping() {
            events.serve(consumer)?;
            let reassigned = events.state.lock().reassigned.take();
            if let Some(partitions) = reassigned {
                is_assigned = !partitions.is_empty();
                if is_assigned && self.follow_topic(session, router, runtime)? {
                    // The next session starts from the rewound commits.
                    return Ok(());
                }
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
            let should_look = is_assigned && intake.is_empty() && last_write.elapsed() > LOOK_EVERY;
            if events.settle(consumer, patience) && (intake.is_due() || should_look) {
                last_write = Instant::now();
                let (write, offsets) = intake.take();
                let (sender, outcome) = mpsc::channel();
                let (router, id) = (router.clone(), self.source.id);
                let (lookout, known) =
                    (session.lookout.clone(), intake.topic_id().map(String::from));
                runtime.spawn(async move {
                    sender.send(store(write, lookout, known, &router, id).await)
                });
                events.state.lock().in_flight = Some(InFlight { outcome, offsets });
            }
        }
        Ok(())
    }

    /// Records the topic's id if it is new. Returns whether that took rewinding the group, which
    /// comes first so that a crash in between only repeats it.
    fn follow_topic(
        &self,
        session: &Session,
        router: &Router,
        runtime: &Handle,
    ) -> Result<bool, String> {
        let catalog = router.catalog();
        let progress = &catalog.source(&self.source.name).unwrap_or(&self.source).progress;
        let known = Progress::topic_id(progress);
        let Some(id) = session.lookout.new_id(known) else { return Ok(false) };
        if known.is_some() {
            session.lookout.rewind(&session.consumer).map_err(|why| why.to_string())?;
            tracing::warn!(
                source = self.source.name,
                "the topic is new, and is read from its start"
            );
        }
        let recorded = router.record_progress(self.source.id, Progress::for_topic(progress, &id));
        runtime.block_on(recorded).map_err(|error| error.to_string())?;
        Ok(known.is_some())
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

/// Makes a write durable, unless its records may come from another topic than the `known` one.
async fn store(
    write: Write,
    lookout: Arc<Lookout>,
    known: Option<String>,
    router: &Router,
    source: u32,
) -> Result<(), String> {
    let new_id = tokio::task::spawn_blocking(move || lookout.new_id(known.as_deref()));
    if let Ok(Some(_)) = new_id.await {
        return Err("the topic has a new id, as when it is deleted and made again".into());
    }
    let written = write.make_durable(router, source).await;
    written.map_err(|error| format!("a write failed, and will be retried: {error}"))
}

/// A consumer, from joining its group until it stops or fails.
struct Session {
    queue: Arc<RecordQueue<Events>>,
    consumer: Arc<BaseConsumer<Events>>,
    lookout: Arc<Lookout>,
    write_bytes: usize,
}
