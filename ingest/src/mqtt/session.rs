//! One connection's loop: decode what has come, write it, and acknowledge it.
//!
//! The next batch is decoded while the last is written, and a write starts as soon as the last is
//! durable. It waits for no more messages, since a broker sends only so many ahead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use sonde_cluster::Protocol;
use sonde_cluster::clock::Instant;
use sonde_cluster::memory::Reservation;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::connection::Connection;
use super::journal::{Journal, Receipt};
use super::packet::{Packet, Publish, Request};
use super::topic::TopicFilter;
use crate::source::batcher::{Batcher, Message};
use crate::source::health::Component;
use crate::source::member::{Command, Lag, LagProbe, Member, POLL_INTERVAL};
use crate::source::progress::{Counters, Progress, ProgressMap};
use crate::source::stall::{Cause, Stall, TopicOffset};
use crate::source::write::Interrupt;

/// How often an idle connection pings, and the counters go to the catalog.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A broker that has sent nothing for so long after a ping is gone.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long it is believed that the broker has no backlog.
const CAUGHT_UP_LIFETIME: Duration = Duration::from_secs(3);
/// A larger packet needs memory beyond the source's own.
const LARGE_PACKET_BYTES: usize = 1 << 20;
const OTHER_TOPIC: &str = "its topic is outside the source's --topic, and comes from an earlier \
                           subscription of this client.id; add the source with another client.id";

/// MQTT does not say how many messages a broker holds. But if it answers acknowledgements with fewer
/// new messages, it has no more, and the lag is what has been received and is not yet durable.
#[derive(Default)]
pub struct Backlog(Mutex<Option<(Instant, i64)>>);

impl Backlog {
    pub fn forget(&self) {
        *self.0.lock() = None;
    }
}

impl LagProbe for Backlog {
    fn lags(&self, _: &str, known: &mut ProgressMap) -> Result<Vec<Lag>, Option<String>> {
        let (_, end) =
            self.0.lock().filter(|(since, _)| since.elapsed() < CAUGHT_UP_LIFETIME).ok_or(None)?;
        let lags = known.0.iter().map(|(key, progress)| Lag {
            key: key.clone(),
            messages: (end - progress.next).max(0) as u64,
            open_transaction: None,
        });
        Ok(lags.collect())
    }
}

/// A ping that is not yet answered.
struct Ping {
    /// How many acknowledgements went just before it.
    acknowledged: usize,
    /// How many messages had been received by then.
    received: usize,
}

/// What a durable write settles: the packet ids to acknowledge, and the counters.
type Settled = (Vec<u16>, Progress);

pub struct Session<'a> {
    member: &'a Arc<Member>,
    connection: Connection,
    journal: &'a mut Journal,
    backlog: &'a Backlog,
    filter: TopicFilter,
    batcher: Batcher<'a>,
    /// The ids of the messages in the batch, and whether it has any message.
    ids: Vec<u16>,
    has_messages: bool,
    /// Whether the batch has anything that its receipt identifies.
    needs_receipts: bool,
    /// A message that waits for its schema, or for room for so many bytes of dead letters.
    held: Option<(Publish, Receipt, Option<u64>)>,
    write: JoinSet<Result<Settled, Interrupt>>,
    pings: VecDeque<Ping>,
    received: usize,
    heard_at: Instant,
    large_packet: Option<Reservation>,
}

impl<'a> Session<'a> {
    pub fn new(
        member: &'a Arc<Member>,
        connection: Connection,
        journal: &'a mut Journal,
        backlog: &'a Backlog,
    ) -> Result<Self, Interrupt> {
        if !journal.begin_connection(connection.has_session) {
            tracing::warn!(
                source = member.source.name,
                "the broker has lost the session, and any messages since; turn on its persistence"
            );
        }
        Ok(Self {
            member,
            connection,
            journal,
            backlog,
            filter: TopicFilter::of(&member.settings),
            batcher: Batcher::new(member)?,
            ids: Vec::new(),
            has_messages: false,
            needs_receipts: false,
            held: None,
            write: JoinSet::new(),
            pings: VecDeque::new(),
            received: 0,
            heard_at: Instant::now(),
            large_packet: None,
        })
    }

    /// Reads while it `should_continue`. Unless a write fails, it then stores all that it has decoded,
    /// since a message at QoS 0 does not come again.
    pub async fn run(mut self, should_continue: &dyn Fn() -> bool) -> Result<(), Interrupt> {
        let outcome = self.consume(should_continue).await;
        if let Ok(()) | Err(Interrupt::Other(_)) = outcome {
            self.flush().await?;
            self.member.entry.save_progress().await;
            self.connection.close().await;
        }
        outcome
    }

    async fn consume(&mut self, should_continue: &dyn Fn() -> bool) -> Result<(), Interrupt> {
        let filter = &self.member.settings.topic;
        self.connection.send([Request::Subscribe { filter, wants_retained: false }]).await?;
        self.acknowledge(&[]).await?;
        let mut ticks = tokio::time::interval(POLL_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut idle_at, mut saving) = (Instant::now(), JoinSet::new());
        loop {
            while self.has_room()
                && let Some(packet) = self.connection.buffered()?
            {
                self.accept(packet)?;
            }
            if self.submit() && self.held.is_none() {
                continue;
            }
            let may_read = self.has_room() && self.reserve_for_packet().await;
            tokio::select! {
                biased;
                Some(written) = self.write.join_next() => {
                    self.settle(written.map_err(Interrupt::other)??).await?;
                }
                _ = ticks.tick() => {
                    if !should_continue() {
                        return Ok(());
                    }
                    self.retry_held();
                    if !may_read {
                        self.heard_at = Instant::now();
                    } else if self.heard_at.elapsed() > SILENCE_TIMEOUT {
                        return Err(self.connection.failure("it has stopped answering").into());
                    }
                    if idle_at.elapsed() > IDLE_INTERVAL {
                        idle_at = Instant::now();
                        self.acknowledge(&[]).await?;
                        if saving.try_join_next().is_some() || saving.is_empty() {
                            let member = self.member.clone();
                            saving.spawn(async move { member.entry.save_progress().await });
                        }
                    }
                }
                filled = self.connection.fill(), if may_read => {
                    filled?;
                    self.heard_at = Instant::now();
                }
            }
        }
    }

    fn has_room(&self) -> bool {
        self.held.is_none() && !self.batcher.is_full()
    }

    /// Whether there is memory for the packet that is arriving.
    async fn reserve_for_packet(&mut self) -> bool {
        let bytes = self.connection.expected_bytes();
        if bytes <= LARGE_PACKET_BYTES {
            self.large_packet = None;
        } else if self.large_packet.is_none() {
            let reserve = self.member.router.host().memory.requests.reserve(bytes);
            self.large_packet =
                tokio::time::timeout(IDLE_INTERVAL, reserve).await.ok().and_then(Result::ok);
            return self.large_packet.is_some();
        }
        true
    }

    fn accept(&mut self, packet: Packet) -> Result<(), Interrupt> {
        match packet {
            Packet::Publish(message) => {
                let receipt = self.journal.receive(&message);
                self.received += 1;
                self.add(message, receipt);
            }
            Packet::Pong => {
                let Some(Ping { acknowledged, received }) = self.pings.pop_front() else {
                    return Ok(());
                };
                self.journal.confirm(acknowledged);
                if self.received - received < acknowledged.max(1) {
                    *self.backlog.0.lock() = Some((Instant::now(), self.journal.progress.next));
                }
            }
            Packet::Subscribed => {
                self.member.health.assigned(&[self.journal.key.clone()].into());
                if self.received == 0 {
                    self.member.health.clear(&[Component::Consumer]);
                    self.report(self.journal.progress.clone());
                }
            }
            Packet::Refused(why) => return Err(self.connection.failure(why).into()),
            Packet::Connected { .. } | Packet::UnsupportedVersion => {}
        }
        Ok(())
    }

    /// Adds a message to the batch, or holds it. A retained one was sent before the subscription, or
    /// has come already.
    fn add(&mut self, publish: Publish, receipt: Receipt) {
        let names = self.filter.names(&publish.topic, &publish.payload);
        let message = Message {
            partition: 0,
            offset: receipt.offset,
            topic_id: Some(&self.member.label),
            value: &publish.payload,
            omitted_bytes: publish.omitted_bytes,
            refusal: (!self.filter.matches(&publish.topic)).then_some(OTHER_TOPIC),
            envelope: self.filter.envelope(&publish, &names, receipt.millis),
        };
        let added = match publish.is_retained {
            true => Some(Ok(Counters { skipped: 1, ..Counters::default() })),
            false => self.batcher.add(&message),
        };
        self.has_messages |= added.is_some();
        match added {
            Some(Ok(counters)) => {
                self.needs_receipts |= counters.time_from_record > 0;
                self.journal.progress.count(receipt.offset, Some(receipt.millis), counters);
                self.ids.extend(publish.id);
            }
            Some(Err(cause @ Cause::DeadLetters(bytes, _))) => {
                let at = TopicOffset {
                    topic: publish.topic.clone(),
                    partition: 0,
                    offset: receipt.offset,
                };
                self.member
                    .health
                    .report(Component::Topic, Stall { at, cause }.why(&self.member.source));
                self.needs_receipts = true;
                self.held = Some((publish, receipt, Some(bytes)));
            }
            _ => self.held = Some((publish, receipt, None)),
        }
    }

    fn retry_held(&mut self) {
        let quota = &mut self.batcher.quota;
        let ready =
            self.held.take_if(|(.., bytes)| bytes.is_none_or(|it| quota.has_room(it).is_ok()));
        if let Some((message, receipt, _)) = ready {
            self.member.health.clear(&[Component::Topic]);
            self.add(message, receipt);
        }
    }

    /// Starts to write the batch, if it has a message and the last write is durable.
    fn submit(&mut self) -> bool {
        if !self.write.is_empty() || !std::mem::take(&mut self.has_messages) {
            return false;
        }
        let saved = self.journal.save().map_err(Interrupt::from).boxed().shared();
        let store =
            self.batcher.take().store(self.journal.router.clone(), Protocol::Mqtt, saved.clone());
        let needs_receipts = std::mem::take(&mut self.needs_receipts);
        let settled = (std::mem::take(&mut self.ids), self.journal.progress.clone());
        self.write.spawn(async move {
            if needs_receipts {
                saved.clone().await?;
            }
            futures::try_join!(saved, store)?;
            fail::fail_point!("source-before-commit");
            Ok(settled)
        });
        true
    }

    async fn settle(&mut self, (ids, progress): Settled) -> Result<(), Interrupt> {
        self.batcher.quota.mark_durable();
        self.member.health.clear(&[Component::Consumer]);
        self.report(progress);
        self.acknowledge(&ids).await
    }

    fn report(&self, progress: Progress) {
        self.member.entry.add_progress([(self.journal.key.clone(), progress)]);
    }

    /// Sends acknowledgements, and a ping whose answer shows that they have arrived.
    async fn acknowledge(&mut self, ids: &[u16]) -> Result<(), Interrupt> {
        self.pings.push_back(Ping { acknowledged: ids.len(), received: self.received });
        let requests = ids.iter().map(|&id| Request::Acknowledge(id));
        Ok(self.connection.send(requests.chain([Request::Ping])).await?)
    }

    /// Finishes the writes. A node that is shutting down waits only briefly.
    async fn flush(&mut self) -> Result<(), Interrupt> {
        let began = Instant::now();
        while self.submit() || !self.write.is_empty() {
            match tokio::time::timeout(POLL_INTERVAL, self.write.join_next()).await {
                // The connection may be gone, and the messages then come again.
                Ok(Some(written)) => _ = self.settle(written.map_err(Interrupt::other)??).await,
                _ if *self.member.command.lock() == Command::Shutdown
                    && began.elapsed() > IDLE_INTERVAL =>
                {
                    break;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
