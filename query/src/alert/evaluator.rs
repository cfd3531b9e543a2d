//! The loop that keeps one collection's episodes current.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_cluster::clock::{self, Instant};
use sonde_cluster::{Router, data};
use sonde_model::{CollectionId, Hour, MILLI_NANOS};
use tokio::task::{AbortHandle, JoinSet};

use super::Environment;
use super::episode::Store;
use super::feed::{Arrivals, Feed};
use super::outbox::{Outbox, Sender};
use super::record::{Alert, GroupProgress, RuleGroup};
use super::recorder::{News, Recorder};
use super::rule::{Condition, spec_of};
use super::run::END;
use super::scan::{LATEST, Scan};
use super::tracker::{AlertState, NEVER, Tracker};
use super::watermark::Watermark;
use crate::Queries;
use crate::error::{Error, ErrorKind, Result};
use crate::run::{ContextGuard, QueryOptions};
use crate::schedule::Worker;
use crate::value::civil::{DAY, HOUR};

/// A reading is a backfill if it is this much older than the time up to which all were in.
const LATE_MILLIS: i64 = HOUR;
/// Changes to the last so many hours are scanned at once, and older ones a slice at a time.
const RECENT_HOURS: i32 = 2;
const SLICE_HOURS: i32 = 32 * 24;
/// A scan holds a timeline for each of its alerts and devices.
const SCAN_ALERTS: usize = 16;
/// With more, scanning all devices is quicker than naming them.
const SCAN_DEVICES: usize = 200;
/// No shorter pause between polls is an outage.
const OUTAGE_MILLIS: i64 = 1000;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
const RESTART_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Health {
    pub node: String,
    pub error: Option<String>,
    /// Those that have started.
    pub alerts: Vec<AlertHealth>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct AlertHealth {
    id: u32,
    pub firing: u64,
    pub is_current: bool,
    pub webhook_error: Option<String>,
}

impl Health {
    pub fn of(&self, id: u32) -> Option<&AlertHealth> {
        self.alerts.iter().find(|it| it.id == id)
    }
}

pub(super) struct Evaluator {
    group: RuleGroup,
    queries: Queries,
    environment: Arc<dyn Environment>,
    feed: Feed,
    health: Mutex<Health>,
}

impl Worker for Evaluator {
    type Record = RuleGroup;

    fn record(&self) -> &RuleGroup {
        &self.group
    }

    fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let mut saved = self.group.progress.clone();
            let Err(error) = self.follow(&mut saved).await else { return };
            tracing::warn!("the alerts on {} start again: {error}", self.group.from);
            saved.last_error = Some(error.to_string());
            self.health.lock().error.clone_from(&saved.last_error);
            drop(self.group.record_progress(&self.queries.router, &saved).await);
            tokio::time::sleep(RESTART_PAUSE).await;
        })
    }
}

impl Evaluator {
    pub fn new(group: RuleGroup, queries: Queries, environment: Arc<dyn Environment>) -> Self {
        let catalog = queries.router.catalog();
        let node = catalog
            .nodes
            .iter()
            .find(|node| Some(node.id) == group.runner)
            .map(|node| node.address.clone());
        let health = Health {
            node: node.unwrap_or_default(),
            error: group.progress.last_error.clone(),
            alerts: Vec::new(),
        };
        Self { group, queries, environment, feed: Feed::default(), health: Mutex::new(health) }
    }

    pub fn health(&self) -> Health {
        let health = self.health.lock().clone();
        Health { error: health.error.or_else(|| self.feed.error.lock().clone()), ..health }
    }

    /// Runs until something fails. `saved` stays what the catalog has.
    async fn follow(&self, saved: &mut GroupProgress) -> Result<()> {
        let Self { group, queries, .. } = self;
        let catalog = queries.router.catalog();
        let store = Store {
            queries: queries.clone(),
            name: group.into.clone(),
            spec: spec_of(&catalog, &group.from)?,
        };
        store.write(group.epoch, Vec::new()).await?;
        let collection = catalog.existing(&group.from)?.id;
        // A backup copies shards moments apart, so its episodes may be of readings that it lacks.
        let is_restored = saved.cluster_id.as_ref().is_some_and(|id| *id != catalog.cluster_id);
        let mut start = saved.clone();
        if start.cluster_id.is_none() || is_restored {
            start.seen.clear();
        }
        let sequence = i64::from(group.epoch) << 32;
        let mut pass = Pass {
            evaluator: self,
            collection,
            store,
            tracker: Tracker::default(),
            recorder: Recorder { news: News::Since(END), sequence, changed: BTreeMap::new() },
            stored_sequence: sequence,
            outboxes: BTreeMap::new(),
            senders: JoinSet::new(),
            progress: GroupProgress {
                cluster_id: Some(catalog.cluster_id.clone()),
                last_error: None,
                ..start.clone()
            },
            needs_rescan: is_restored,
        };
        let watermark = Watermark::new();
        tokio::select! {
            () = watermark.follow(&*self.environment, &group.from) => Ok(()),
            () = self.feed.follow(&queries.router, collection, start, &watermark) => Ok(()),
            outcome = Box::pin(pass.repeat(saved)) => outcome,
        }
    }
}

/// What an evaluator carries from one pass to the next.
struct Pass<'a> {
    evaluator: &'a Evaluator,
    collection: CollectionId,
    store: Store,
    tracker: Tracker,
    recorder: Recorder,
    /// Of the last event that is durable.
    stored_sequence: i64,
    /// By the alert's id.
    outboxes: BTreeMap<u32, (Arc<Outbox>, AbortHandle)>,
    senders: JoinSet<()>,
    progress: GroupProgress,
    /// Some changes are unknown, so all readings are to be scanned again.
    needs_rescan: bool,
}

impl<'a> Pass<'a> {
    fn router(&self) -> &'a Router {
        &self.evaluator.queries.router
    }

    async fn repeat(&mut self, saved: &mut GroupProgress) -> Result<()> {
        let Evaluator { feed, group, .. } = self.evaluator;
        let (mut catalog, mut saved_at) = (self.router().watch_catalog(), None::<Instant>);
        // The first poll says from where the shards keep their batches.
        feed.has_polled.notified().await;
        loop {
            Box::pin(self.run(feed.take())).await?;
            let has_silences = self.tracker.alerts.iter().any(|it| it.condition.is_silence());
            let is_worth_saving =
                has_silences || saved.seen != self.progress.seen || saved.last_error.is_some();
            if is_worth_saving && saved_at.is_none_or(|it| it.elapsed() >= CHECKPOINT_INTERVAL) {
                group.record_progress(self.router(), &self.progress).await?;
                (*saved, saved_at) = (self.progress.clone(), Some(Instant::now()));
                Box::pin(data::inherit_zone(
                    self.router(),
                    &group.into,
                    std::slice::from_ref(&group.from),
                ))
                .await?;
            }
            if self.tracker.alerts.iter().all(|it| it.backlog.is_empty()) {
                tokio::select! { () = feed.has_polled.notified() => {}, _ = catalog.changed() => {} }
            }
        }
    }

    async fn run(&mut self, arrivals: Arrivals) -> Result<()> {
        let now = clock::now().timestamp_millis();
        let news =
            News::Since(self.progress.current_at.map_or(now, |it| it.min(now)) - LATE_MILLIS);
        self.needs_rescan |= arrivals.has_lost_a_shard;
        let starting = self.update_alerts(&arrivals, now).await?;
        let recent = Hour(Hour::of(now.saturating_mul(MILLI_NANOS)).0 - RECENT_HOURS);
        let (new, known): (Vec<_>, Vec<_>) = (0..self.tracker.alerts.len())
            .partition(|&at| self.tracker.alerts[at].alert.progress.started_at.is_none());
        for (alerts, news) in [(&known, news), (&new, News::Backfill(now))] {
            self.recorder.news = news;
            self.start(Vec::from_iter(alerts.iter().copied().filter(|it| starting.contains(it))))
                .await?;
            while self.scan_slice(alerts, recent).await? {}
        }
        for at in new {
            let (alert, sequence) =
                (&self.tracker.alerts[at].alert, self.tracker.alerts[at].alert.progress.started_at);
            alert
                .advance(self.router(), |progress| {
                    (progress.started_at, progress.delivered) =
                        (sequence, sequence.unwrap_or_default())
                })
                .await?;
        }
        self.recorder.news = news;
        self.track(arrivals.batches, now).await?;
        if let Some(watermark) = arrivals.watermark {
            for at in 0..self.tracker.alerts.len() {
                let alert = &mut self.tracker.alerts[at];
                let is_new = std::mem::take(&mut alert.is_new);
                self.recorder.news =
                    if is_new { News::Backfill(alert.alert.created_millis) } else { news };
                self.tracker.find_silent(at, watermark.min(now), now, &mut self.recorder);
            }
            self.store_changes().await?;
        }
        self.backfill(news, now).await?;
        let is_current = self
            .tracker
            .alerts
            .iter()
            .all(|it| it.backlog.is_empty() || !it.alert.progress.is_backfilled);
        if let Some((seen, polled_at)) = arrivals.polled {
            self.progress.polled_at = Some(polled_at);
            if is_current {
                (self.progress.seen, self.progress.current_at) =
                    (seen, arrivals.watermark.or(self.progress.current_at));
            }
        }
        self.report();
        Ok(())
    }

    /// Follows the catalog, and gives each alert the hours that it must scan. Returns the places of those
    /// that the tracker did not have.
    async fn update_alerts(&mut self, arrivals: &Arrivals, now: i64) -> Result<Vec<usize>> {
        let Evaluator { group, queries, .. } = self.evaluator;
        let catalog = self.router().catalog();
        let wanted = Vec::from_iter(catalog.records::<Alert>().filter(|it| it.from == group.from));
        let ids = BTreeSet::from_iter(wanted.iter().map(|it| it.id));
        self.tracker.alerts.retain(|it| ids.contains(&it.alert.id));
        self.outboxes
            .extract_if(.., |id, _| !ids.contains(id))
            .for_each(|(_, (_, task))| task.abort());
        while self.senders.try_join_next().is_some() {}
        let (known, tracked) = (
            self.tracker.alerts.len(),
            BTreeSet::from_iter(self.tracker.alerts.iter().map(|it| it.alert.id)),
        );
        for alert in wanted {
            if tracked.contains(&alert.id) {
                continue;
            }
            let condition = Arc::new(Condition::compile(queries, &group.from, &alert.rule).await?);
            let (open, heard, backlog) = Default::default();
            let is_new = alert.progress.started_at.is_none();
            self.tracker.alerts.push(AlertState {
                alert: alert.clone(),
                condition,
                open,
                heard,
                backlog,
                listening_since: NEVER,
                is_new,
            });
        }
        let (needs_rescan, mut history) = (std::mem::take(&mut self.needs_rescan), None);
        for at in 0..self.tracker.alerts.len() {
            let alert = &self.tracker.alerts[at].alert;
            let mut hours = arrivals.hours.clone();
            if needs_rescan || (at >= known && !alert.progress.is_backfilled) {
                hours.extend(self.store.hours(alert).await?);
                if history.is_none() {
                    history = Some(self.history().await?);
                }
                hours.extend(history.iter().flatten());
            }
            let alert = &mut self.tracker.alerts[at];
            alert.backlog.extend(hours);
            // Devices that write to Sonde directly could not while it was down.
            let was_down = arrivals.outage > OUTAGE_MILLIS.max(alert.condition.millis / 4);
            alert.listening_since = if was_down { now } else { alert.listening_since.min(now) };
        }
        Ok((known..self.tracker.alerts.len()).collect())
    }

    /// Every hour that has had readings.
    async fn history(&self) -> Result<BTreeSet<Hour>> {
        let mut hours = BTreeSet::new();
        for shard in Vec::from_iter(self.router().catalog().shards.iter().map(|it| it.id)) {
            let changed = data::changes(self.router(), shard, self.collection, 0, false).await?;
            hours.extend(changed.buckets.iter().map(|it| Hour::of(it.0)));
        }
        Ok(hours)
    }

    /// Starts some alerts' senders, and finds their open runs.
    async fn start(&mut self, alerts: Vec<usize>) -> Result<()> {
        let Evaluator { group, environment, .. } = self.evaluator;
        for &at in &alerts {
            let (alert, sequence) = (&mut self.tracker.alerts[at].alert, self.stored_sequence);
            if alert.progress.started_at.is_none() {
                (alert.progress.started_at, alert.progress.delivered) = (Some(sequence), sequence);
            }
            if alert.webhook.is_some() {
                let outbox = Arc::new(Outbox::new(sequence));
                let sender = Sender {
                    outbox: outbox.clone(),
                    alert: alert.clone(),
                    group: group.clone(),
                    store: self.store.clone(),
                    environment: environment.clone(),
                };
                self.outboxes.insert(alert.id, (outbox, self.senders.spawn(sender.run())));
            }
        }
        self.scan(&alerts, None, LATEST).await
    }

    /// Scans one slice of the old hours for the alerts that are new, and one for the others.
    async fn backfill(&mut self, news: News, now: i64) -> Result<()> {
        let (known, new): (Vec<_>, Vec<_>) = (0..self.tracker.alerts.len())
            .partition(|&at| self.tracker.alerts[at].alert.progress.is_backfilled);
        for (alerts, news) in [(&known, news), (&new, News::Backfill(now))] {
            self.recorder.news = news;
            self.scan_slice(alerts, Hour::ALL.0).await?;
        }
        for at in new {
            let router = self.router();
            let AlertState { alert, backlog, .. } = &mut self.tracker.alerts[at];
            if backlog.is_empty() {
                alert.advance(router, |progress| progress.is_backfilled = true).await?;
                alert.progress.is_backfilled = true;
            }
        }
        Ok(())
    }

    /// Scans the newest hours in some alerts' backlogs, from `oldest` on. Returns whether there were any.
    async fn scan_slice(&mut self, alerts: &[usize], oldest: Hour) -> Result<bool> {
        let backlogs = || alerts.iter().map(|&at| &self.tracker.alerts[at].backlog);
        let Some(&last) = backlogs().filter_map(BTreeSet::last).max().filter(|&&it| it >= oldest)
        else {
            return Ok(false);
        };
        let limit = oldest.max(Hour(last.0 - SLICE_HOURS));
        let first =
            backlogs().filter_map(|it| it.range(limit..).next()).min().copied().unwrap_or(last);
        let mut alerts = alerts.to_vec();
        alerts.retain(|&at| !self.tracker.alerts[at].backlog.split_off(&first).is_empty());
        let millis = |hour: Hour| hour.start() / MILLI_NANOS;
        self.scan(&alerts, None, millis(first)..millis(Hour(last.0 + 1))).await.map(|()| true)
    }

    /// Follows the batches, and scans for the devices that those leave unsettled.
    async fn track(&mut self, batches: Vec<Bytes>, now: i64) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        let Evaluator { group, queries, .. } = self.evaluator;
        let (context, spec) = (
            ContextGuard::new(queries, group.from.clone(), QueryOptions::default()),
            self.store.spec.clone(),
        );
        let mut tracker = std::mem::take(&mut self.tracker);
        let mut recorder = Recorder { changed: BTreeMap::new(), ..self.recorder };
        let follow = move || {
            for batch in batches {
                tracker.add(
                    &sonde_engine::decode_batch(&batch)?,
                    &spec,
                    &*context,
                    &mut recorder,
                    now,
                )?;
            }
            Ok::<_, Error>((tracker, recorder))
        };
        (self.tracker, self.recorder) = queries.threads.run(follow).await??;
        // What the tracker made of an unsettled device may be wrong, so the scan decides that too.
        for (id, episode) in std::mem::take(&mut self.recorder.changed) {
            let (device, run) = (self.tracker.place_of(&episode.device), episode.run);
            match self.tracker.unsettled.contains_key(&device) {
                true => self.tracker.unsettle(
                    device,
                    run.since..run.until.unwrap_or(run.last).saturating_add(1).min(END),
                ),
                false => drop(self.recorder.changed.insert(id, episode)),
            }
        }
        self.store_changes().await?;
        let unsettled = std::mem::take(&mut self.tracker.unsettled).into_iter();
        let unsettled = Vec::from_iter(
            unsettled.map(|(device, range)| (self.tracker.key_of(device).to_vec(), range)),
        );
        let all = Vec::from_iter(0..self.tracker.alerts.len());
        for (devices, range) in by_day(unsettled) {
            self.scan(&all, devices, range).await?;
        }
        Ok(())
    }

    /// Makes some alerts' episodes agree with the readings in a range.
    async fn scan(
        &mut self,
        alerts: &[usize],
        devices: Option<Vec<Vec<u8>>>,
        range: Range<i64>,
    ) -> Result<()> {
        let mut alike = BTreeMap::<_, Vec<usize>>::new();
        for &at in alerts {
            alike
                .entry(self.tracker.alerts[at].condition.counted().to_string())
                .or_default()
                .push(at);
        }
        let new = |alerts: &[usize]| Scan {
            alerts: alerts.into(),
            devices: devices.clone(),
            range: range.clone(),
        };
        let mut scans =
            Vec::from_iter(alike.values().flat_map(|it| it.chunks(SCAN_ALERTS)).map(new));
        while let Some(scan) = scans.pop() {
            let outcome = Box::pin(scan.run(
                &self.evaluator.group.from,
                &self.store,
                &mut self.tracker,
                &mut self.recorder,
            ))
            .await;
            self.store_changes().await?;
            let Range { start, end } = scan.range;
            let rest = match outcome {
                Err(error) if error.kind() == ErrorKind::MemoryLimit && end - start > HOUR => {
                    let middle = start.midpoint(end);
                    vec![(scan.devices.clone(), start..middle), (scan.devices, middle..end)]
                }
                outcome => by_day(outcome?.into_iter().collect()),
            };
            scans.extend(rest.into_iter().map(|(devices, range)| Scan {
                alerts: scan.alerts.clone(),
                devices,
                range,
            }));
        }
        Ok(())
    }

    /// Makes the changed episodes durable, and then gives their events to the senders.
    async fn store_changes(&mut self) -> Result<()> {
        let (mut documents, mut events) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for ((id, _), episode) in std::mem::take(&mut self.recorder.changed) {
            let Some(AlertState { alert, .. }) =
                self.tracker.alerts.iter().find(|it| it.alert.id == id)
            else {
                continue;
            };
            documents.push(self.store.encode(&alert.name, &episode));
            events.entry(id).or_default().extend(self.store.events(
                &alert.name,
                &episode,
                self.stored_sequence,
            ));
        }
        if !documents.is_empty() {
            self.store.write(self.evaluator.group.epoch, documents).await?;
        }
        self.stored_sequence = self.recorder.sequence;
        for (id, mut events) in events {
            events.sort_unstable_by_key(|event| event.0);
            self.outboxes
                .get(&id)
                .into_iter()
                .for_each(|(outbox, _)| outbox.push(std::mem::take(&mut events)));
        }
        Ok(())
    }

    fn report(&self) {
        let describe = |state: &AlertState| AlertHealth {
            id: state.alert.id,
            firing: state.open.values().filter(|it| it.episode.is_some()).count() as u64,
            is_current: state.backlog.is_empty(),
            webhook_error: self
                .outboxes
                .get(&state.alert.id)
                .and_then(|(outbox, _)| outbox.error.lock().clone()),
        };
        let mut health = self.evaluator.health.lock();
        (health.error, health.alerts) = (None, self.tracker.alerts.iter().map(describe).collect());
    }
}

/// Some sorted device keys or all devices, and a range.
type Selection = (Option<Vec<Vec<u8>>>, Range<i64>);

/// Joins the devices whose ranges begin on the same day, so that one scan serves them.
fn by_day(mut ranges: Vec<(Vec<u8>, Range<i64>)>) -> Vec<Selection> {
    let day = |range: &Range<i64>| range.start.div_euclid(DAY);
    ranges.sort_by(|a, b| (day(&a.1), &a.0).cmp(&(day(&b.1), &b.0)));
    let join = |same: &[(Vec<u8>, Range<i64>)]| {
        let range = same
            .iter()
            .fold(same[0].1.clone(), |all, (_, it)| all.start.min(it.start)..all.end.max(it.end));
        ((same.len() <= SCAN_DEVICES).then(|| same.iter().map(|it| it.0.clone()).collect()), range)
    };
    ranges.chunk_by(|a, b| day(&a.1) == day(&b.1)).map(join).collect()
}
