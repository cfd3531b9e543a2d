//! A consumer, from joining its group until it stops or fails.
//!
//! It decodes the next write while the last is on its way to disk, and stores a write's offsets
//! for committing only when that write is durable.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use sonde_cluster::{Epoch, Error};
use tokio::runtime::Handle;

use super::BROKER_PATIENCE;
use super::epochs::Epochs;
use super::events::{Assignment, Events, Failure, InFlight};
use super::health::Trouble;
use super::intake::Intake;
use super::lookout::Lookout;
use super::member::{Member, Order};
use super::membership::Membership;
use super::queue::{Fetched, RecordQueue};
use super::takeover::Takeover;

/// The longest that the thread waits without looking at its group, its write and its orders.
pub(super) const TICK: Duration = Duration::from_millis(25);
/// How often an idle member checks that its topic is still the same one.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Sources share this fraction of the node's memory. Half of a source's part is for prefetching,
/// and a quarter each for the write in flight and the next.
const MEMORY_SHARE: u64 = 10;

pub(super) struct Session<'a> {
    member: &'a Member,
    lookout: &'a Arc<Lookout>,
    runtime: &'a Handle,
    queue: Arc<RecordQueue<Events>>,
    consumer: Arc<BaseConsumer<Events>>,
    write_bytes: usize,
}

/// The partitions that it owns for now.
struct Turn {
    epoch: Epoch,
    intake: Intake,
    last_write: Instant,
}

impl<'a> Session<'a> {
    pub(super) fn join(
        member: &'a Member,
        lookout: &'a Arc<Lookout>,
        runtime: &'a Handle,
    ) -> Result<Self, Failure> {
        let Member { router, settings, source, .. } = member;
        let catalog = router.catalog();
        let memory = router.memory() / MEMORY_SHARE / catalog.sources.len().max(1) as u64;
        let mut config = settings.config(memory / 2);
        let instance = settings.instance(&catalog.cluster_id, source.id, member.node);
        config.set("group.id", member.group()).set("group.instance.id", instance);
        let events = Events {
            topic: settings.topic.clone(),
            commits: member.commits(),
            health: member.health.clone(),
            queue: OnceLock::new(),
            state: Mutex::default(),
        };
        let consumer: BaseConsumer<Events> =
            config.create_with_context(events).map_err(|e| settings.explain(e).to_string())?;
        let consumer = Arc::new(consumer);
        let queue = RecordQueue::new(consumer.clone());
        let queue = Arc::new(queue.ok_or_else(|| "cannot make a queue".to_owned())?);
        consumer.context().queue.get_or_init(|| Arc::downgrade(&queue));
        consumer.subscribe(&[&settings.topic]).map_err(|error| error.to_string())?;
        let write_bytes = (memory / 4).max(1 << 20) as usize;
        Ok(Self { member, lookout, runtime, queue, consumer, write_bytes })
    }

    /// Returns when the member is stopped, or needs a new session.
    pub(super) fn consume(&self, epochs: &mut Epochs) -> Result<(), Failure> {
        let (events, mut turn) = (self.consumer.context(), None);
        while !self.member.is_stopping() {
            self.lookout.drain();
            events.serve(&self.consumer)?;
            let reassigned = events.state.lock().reassigned.take();
            if let Some(assignment) = reassigned {
                turn = None;
                if !assignment.partitions.is_empty() {
                    let Some(next) = self.begin_turn(&assignment, epochs)? else { break };
                    turn = Some(next);
                }
            }
            let Some(turn) = &mut turn else {
                self.fetch(None);
                continue;
            };
            if !turn.intake.is_full() {
                self.fetch(Some(&mut turn.intake));
            }
            let patience = if turn.intake.is_full() { TICK } else { Duration::ZERO };
            let should_look = turn.intake.is_empty() && turn.last_write.elapsed() > LOOK_EVERY;
            if events.settle(&self.consumer, patience) && (turn.intake.is_due() || should_look) {
                events.state.lock().in_flight = Some(self.write(turn));
            }
        }
        Ok(())
    }

    fn fetch(&self, mut intake: Option<&mut Intake>) {
        let mut error = None;
        let has_news = self.queue.take(TICK, |fetched| match (fetched, &mut intake) {
            (Fetched::Record(record), Some(intake)) => intake.add(&record),
            (Fetched::End { partition, offset }, Some(intake)) => intake.reach(partition, offset),
            (Fetched::Error(why), _) => error = Some(why),
            _ => {}
        });
        match error {
            Some(why) => self.member.health.report(Trouble::Topic, why),
            None if has_news => self.member.health.clear(&[Trouble::Broker, Trouble::Topic]),
            None => {}
        }
    }

    /// `None` if it takes a new session.
    fn begin_turn(
        &self,
        Assignment { partitions, generation }: &Assignment,
        epochs: &mut Epochs,
    ) -> Result<Option<Turn>, String> {
        let Member { router, settings, source, ledger, .. } = self.member;
        let Some(generation) = *generation else { return Ok(None) };
        let Some(epoch) = self.runtime.block_on(epochs.next(generation))? else { return Ok(None) };

        let (commits, known) = (&self.consumer.context().commits, ledger.known());
        let unanswered = |error: KafkaError| format!("cannot reach the group's commits: {error}");
        let committed = commits.fetch(&self.consumer, partitions.iter().copied(), BROKER_PATIENCE);
        let committed = committed.map_err(unanswered)?;
        let takeover = Takeover::plan(partitions, &committed, &known, self.lookout.topic_id())
            .ok_or("the broker did not give the topic's id")?;
        if !takeover.rewinds.is_empty() {
            // This comes before the record of it, so that a crash in between only repeats it.
            let rewinds = commits.list(&takeover.rewinds).map_err(unanswered)?;
            self.consumer.commit(&rewinds, CommitMode::Sync).map_err(unanswered)?;
            tracing::warn!(source = source.name, "the topic is new, and is read from its start");
        }
        self.runtime.block_on(ledger.record(takeover.news(&known)));
        if !takeover.rewinds.is_empty() {
            return Ok(None);
        }

        let (catalog, name) = (router.catalog(), &source.collection);
        let collection =
            catalog.collection(name).ok_or_else(|| format!("{name} does not exist"))?;
        let will_cut =
            collection.spec.is_some() && collection.chunks.is_none() && catalog.shards.len() > 1;
        let mut intake = Intake::new(&settings.topic, collection.clone(), self.write_bytes);
        intake.assign(takeover, will_cut);
        Ok(Some(Turn { epoch, intake, last_write: Instant::now() }))
    }

    /// Starts to make what is gathered durable, unless it may come from a new topic. If the broker
    /// is silent on that, nothing is lost: whenever a new id is heard, the topic is read again.
    fn write(&self, turn: &mut Turn) -> InFlight {
        turn.last_write = Instant::now();
        let ((write, commits), epoch) = (turn.intake.take(), turn.epoch);
        let (router, ledger) = (self.member.router.clone(), self.member.ledger.clone());
        let (source, lookout) = (self.member.source.id, self.lookout.clone());
        let known = turn.intake.topic_id().map(String::from);
        let store = async move {
            let id = tokio::task::spawn_blocking(move || lookout.topic_id()).await.ok().flatten();
            if id.is_some() && id != known {
                let why = "the topic has a new id, as when it is deleted and made again";
                return Err(Failure::Other(why.into()));
            }
            let counted = write.make_durable(&router, source, epoch).await;
            let counted = counted.map_err(|error| match error {
                Error::Fenced { epoch } => Failure::Fenced(epoch),
                error => Failure::Storage(format!("a write failed, and will be retried: {error}")),
            })?;
            ledger.record(counted).await;
            Ok(())
        };
        let (sender, outcome) = mpsc::channel();
        let task = self.runtime.spawn(async move { sender.send(store.await).ok() }).abort_handle();
        InFlight { task, outcome, commits }
    }

    /// Ends the write in flight.
    pub(super) fn finish(&self) {
        let events = self.consumer.context();
        while self.member.order() != Order::Close && events.state.lock().in_flight.is_some() {
            events.settle(&self.consumer, TICK);
        }
        events.finish(&self.consumer);
    }

    /// Gives up its place in the group, which a static member keeps when it merely closes.
    pub(super) fn leave(&self) {
        self.consumer.unsubscribe();
        let began = Instant::now();
        while Membership::of(&self.consumer).is_member && began.elapsed() < BROKER_PATIENCE {
            self.consumer.poll(TICK);
        }
    }
}
