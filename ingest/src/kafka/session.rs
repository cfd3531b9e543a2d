//! A consumer, from joining its group until it stops or fails.
//!
//! It decodes the next write while the last is on its way to disk, and stores a write's offsets
//! for committing only when that write is durable.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use sonde_cluster::clock::Instant;
use sonde_cluster::{Epoch, Error, Fence, Partition};
use tokio::runtime::Handle;

use super::BROKER_PATIENCE;
use super::commits::Commit;
use super::epochs::Epochs;
use super::events::{Assignment, Events, Failure, InFlight};
use super::health::Trouble;
use super::intake::Intake;
use super::letter_quota::LetterQuota;
use super::lookout::Lookout;
use super::member::{Member, Order};
use super::membership::Membership;
use super::progress::Furthest;
use super::queue::{Fetched, Reader, RecordQueue};
use super::registry::Registry;
use super::schemas::Schemas;
use super::stalls::Stalls;
use super::subscription::Scout;
use super::takeover::Takeover;
use super::topic::Partitions;
use crate::Source;

/// The longest that the thread waits without looking at its group, its write and its orders.
pub(super) const TICK: Duration = Duration::from_millis(25);
/// How often a member checks that its idle topics are still the same ones.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Session<'a> {
    member: &'a Member,
    lookout: &'a Arc<Lookout>,
    runtime: &'a Handle,
    queue: Arc<RecordQueue<Events>>,
    consumer: Arc<BaseConsumer<Events>>,
    /// All that the source's topics had when it joined.
    partitions: Partitions,
    registry: Option<Arc<Registry>>,
    write_bytes: usize,
}

/// Why a session ended without a failure.
pub(super) enum Ending {
    /// The member is stopped or paused, or needs a new session for the same partitions.
    Done,
    /// A topic has gained partitions, or its pattern now matches other topics.
    NewPartitions,
}

/// The partitions that it owns for now.
struct Turn<'a> {
    epoch: Epoch,
    intake: Intake,
    reader: Reader<'a, Events>,
    stalls: Stalls<'a>,
    last_look: Instant,
}

impl<'a> Session<'a> {
    pub(super) fn join(
        member: &'a Member,
        lookout: &'a Arc<Lookout>,
        runtime: &'a Handle,
        partitions: Partitions,
    ) -> Result<Self, Failure> {
        let Member { router, settings, source, .. } = member;
        let catalog = router.catalog();
        // Half of a source's part is for prefetching, and a quarter each for the write in flight
        // and the next.
        let memory = router.host().memory.sources() as u64
            / catalog.records::<Source>().count().max(1) as u64;
        let mut config = settings.config(memory / 2);
        let instance = settings.instance(&catalog.cluster_id, source.id, member.node, &partitions);
        config.set("group.id", member.group()).set("group.instance.id", instance);
        let registry = settings.registry().map_err(|error| error.to_string())?.map(Arc::new);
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
        let names: Vec<_> = partitions.keys().map(String::as_str).collect();
        consumer.subscribe(&names).map_err(|error| error.to_string())?;
        let write_bytes = (memory / 4).max(1 << 20) as usize;
        Ok(Self { member, lookout, runtime, queue, consumer, partitions, registry, write_bytes })
    }

    pub(super) fn consume(&self, epochs: &mut Epochs) -> Result<Ending, Failure> {
        let (events, mut turn) = (self.consumer.context(), None);
        let mut scout = Scout::new(&self.member.settings, self.lookout);
        while self.member.should_consume() {
            if scout.as_mut().and_then(Scout::news).is_some_and(|now| now != self.partitions) {
                return Ok(Ending::NewPartitions);
            }
            self.lookout.drain();
            events.serve(&self.consumer)?;
            let reassigned = events.state.lock().reassigned.take();
            if let Some(assignment) = reassigned {
                turn = None;
                if !assignment.partitions.is_empty() {
                    let Some(next) = self.begin_turn(&assignment, epochs)? else { break };
                    turn = Some(next);
                    // The catalog has just been refreshed, and may show a pause.
                    continue;
                }
            }
            let Some(turn) = &mut turn else {
                self.fetch(&mut self.queue.reader(), None);
                continue;
            };
            if !turn.intake.is_full() {
                self.fetch(&mut turn.reader, Some((&mut turn.intake, &mut turn.stalls)));
                if turn.reader.is_drained() {
                    let attended = turn.stalls.attend(&mut turn.intake);
                    attended.map_err(|error| format!("cannot hold a partition: {error}"))?;
                }
                let earliest =
                    |topic: &str, partition| self.queue.watermarks(topic, partition).start;
                turn.intake.count_missed(&self.member.source.name, earliest);
            }
            let patience = if turn.intake.is_full() { TICK } else { Duration::ZERO };
            let should_look = turn.intake.is_empty() && turn.last_look.elapsed() > LOOK_EVERY;
            if events.settle(&self.consumer, patience) && (turn.intake.is_due() || should_look) {
                events.state.lock().in_flight = Some(self.write(turn));
            }
        }
        Ok(Ending::Done)
    }

    fn fetch(
        &self,
        reader: &mut Reader<'_, Events>,
        mut takers: Option<(&mut Intake, &mut Stalls<'_>)>,
    ) {
        let mut error = None;
        let has_news = reader.take(TICK, |fetched| match (fetched, &mut takers) {
            (Fetched::Error(why), _) => {
                error = Some(why);
                true
            }
            (fetched, Some((intake, stalls))) => {
                let is_done = !stalls.admit(&fetched, intake) || intake.accept(fetched);
                if let Some(refusal) = intake.refusal.take() {
                    stalls.hold(refusal);
                }
                is_done
            }
            (_, None) => true,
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
    ) -> Result<Option<Turn<'_>>, String> {
        let Member { router, settings, source, ledger, health, .. } = self.member;
        let Some(generation) = *generation else { return Ok(None) };
        let Some(epoch) = self.runtime.block_on(epochs.next(generation))? else { return Ok(None) };

        let (commits, known) = (&self.consumer.context().commits, ledger.known());
        let unanswered = |error: KafkaError| format!("cannot reach the group's commits: {error}");
        let committed = commits.fetch(&self.consumer, partitions, BROKER_PATIENCE);
        let (committed, mut furthest) = (committed.map_err(unanswered)?, known.clone());
        furthest.read_notes(&committed);
        let mut ids = self.lookout.topic_ids(partitions.keys());
        let (mut takeovers, mut moves, mut news) = (Vec::new(), Vec::new(), Furthest::default());
        for (topic, numbers) in partitions {
            let mut takeover =
                Takeover::plan(topic, numbers, &committed, &furthest, ids.remove(topic))
                    .ok_or_else(|| {
                        format!("the broker did not give the id of the topic {topic:?}")
                    })?;
            if takeover.moves.iter().any(|commit| commit.offset == 0) {
                let source = &source.name;
                tracing::warn!(source, topic, "the topic is new, and is read from its start");
            }
            takeover.partitions.iter().for_each(|it| news.offer(topic, it.0, it.2.clone()));
            moves.append(&mut takeover.moves);
            takeovers.push(takeover);
        }
        if !moves.is_empty() {
            // This comes before the record of it, so that a crash in between only repeats it.
            let moves = commits.list(&moves).map_err(unanswered)?;
            self.consumer.commit(&moves, CommitMode::Sync).map_err(unanswered)?;
        }
        news.subtract(&known);
        self.runtime.block_on(ledger.record(news));
        if !moves.is_empty() {
            return Ok(None);
        }

        let (catalog, name) = (router.catalog(), &source.collection);
        let collection =
            catalog.collection(name).ok_or_else(|| format!("{name} does not exist"))?;
        let will_cut =
            collection.spec.is_some() && collection.chunks.is_none() && catalog.shards.len() > 1;
        let decoding = settings.decoding().map_err(|error| error.to_string())?;
        let schemas = self.registry.clone().map(|registry| Schemas::new(registry, health.clone()));
        let quota = LetterQuota::new(router.clone(), self.runtime.clone(), name.clone());
        let mut intake = Intake::new(
            router.clone(),
            collection.clone(),
            decoding,
            schemas,
            quota,
            self.write_bytes,
        );
        intake.assign(takeovers, will_cut);
        let stalls = Stalls::new(self.member, &self.consumer);
        Ok(Some(Turn {
            epoch,
            intake,
            reader: self.queue.reader(),
            stalls,
            last_look: Instant::now(),
        }))
    }

    /// Starts to make what is gathered durable, unless it may come from a new topic. If the broker
    /// is silent on that, nothing is lost: whenever a new id is heard, the topic is read again.
    fn write(&self, turn: &mut Turn<'_>) -> InFlight {
        let (write, commits) = turn.intake.take();
        let mut topics: Vec<_> = turn.intake.topics().collect();
        if topics.len() == 1 || turn.last_look.elapsed() > LOOK_EVERY {
            turn.last_look = Instant::now();
        } else {
            topics.retain(|(topic, _)| commits.iter().any(|commit| commit.topic == *topic));
        }
        let Member { router, ledger, source, settings, .. } = self.member;
        let partition = |commit: &Commit| match settings.is_pattern() {
            true => Partition::Of(commit.topic.clone(), commit.partition),
            false => Partition::Number(commit.partition),
        };
        let partitions = commits.iter().map(partition).collect();
        let fence = Fence { source: source.id, epoch: turn.epoch, partitions };
        let (router, ledger, lookout) = (router.clone(), ledger.clone(), self.lookout.clone());
        let find_remade = move || {
            let ids = lookout.topic_ids(topics.iter().map(|(topic, _)| topic));
            topics
                .into_iter()
                .find(|(topic, id)| ids.get(topic).is_some_and(|it| Some(it) != id.as_ref()))
        };
        let store = async move {
            if let Ok(Some((topic, _))) = tokio::task::spawn_blocking(find_remade).await {
                return Err(Failure::Other(format!(
                    "the topic {topic:?} has a new id, as when it is deleted and made again"
                )));
            }
            let counted = write.make_durable(&router, fence).await;
            let counted = counted.map_err(|error| match error {
                Error::Fenced { epoch } => Failure::Fenced(epoch),
                Error::DiskFull(why) => Failure::DiskFull(format!("paused, because {why}")),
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
