//! One round of an evaluator: take what has arrived, catch up with it, look for silences, and backfill.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sonde_cluster::clock::{self, Instant};
use sonde_cluster::{Router, data};
use sonde_model::{CollectionId, Hour, MILLI_NANOS};
use tokio::task::JoinSet;

use super::Environment;
use super::episode::Store;
use super::feed::{Arrivals, Feed};
use super::health::{AlertHealth, Health};
use super::outbox::{Outbox, Sender};
use super::reconciler::Reconciler;
use super::record::{Alert, AlertProgress, GroupProgress, Outage, RuleGroup};
use super::recorder::{News, Recorder};
use super::rule::Condition;
use super::run::END;
use super::scan::LATEST;
use super::tracker::{AlertState, NEVER, Tracker};
use crate::Queries;
use crate::error::Result;
use crate::value::civil::{DAY, HOUR};

/// A reading is a backfill if it is this much older than the time up to which all were in.
const LATE_MILLIS: i64 = HOUR;
/// No shorter pause between polls is an outage.
const OUTAGE_MILLIS: i64 = 1000;
/// A watermark that is further behind is reported.
const STALE_MILLIS: i64 = 60_000;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);

/// What the passes share with the evaluator's other tasks.
pub(super) struct Shared {
    pub group: RuleGroup,
    pub queries: Queries,
    pub environment: Arc<dyn Environment>,
    pub feed: Feed,
    pub health: Mutex<Health>,
}

/// What an evaluator carries from one pass to the next.
pub(super) struct Pass<'a> {
    shared: &'a Shared,
    collection: CollectionId,
    state: Reconciler<'a>,
    senders: JoinSet<()>,
    progress: GroupProgress,
    /// Some changes are unknown, so all readings are to be scanned again.
    needs_rescan: bool,
}

impl<'a> Pass<'a> {
    pub fn new(
        shared: &'a Shared,
        collection: CollectionId,
        store: Store,
        progress: GroupProgress,
        needs_rescan: bool,
    ) -> Self {
        let sequence = i64::from(shared.group.epoch) << 32;
        let watermark = progress.current_at.unwrap_or_else(|| clock::now().timestamp_millis());
        let recorder =
            Recorder { news: News::Since(END), watermark, sequence, changed: BTreeMap::new() };
        let state = Reconciler {
            group: &shared.group,
            store,
            tracker: Tracker::default(),
            recorder,
            stored_sequence: sequence,
            outboxes: BTreeMap::new(),
        };
        Self { shared, collection, state, senders: JoinSet::new(), progress, needs_rescan }
    }

    fn router(&self) -> &'a Router {
        &self.shared.queries.router
    }

    /// Runs until something fails. `saved` stays what the catalog has.
    pub async fn repeat(&mut self, saved: &mut GroupProgress) -> Result<()> {
        let Shared { feed, group, .. } = self.shared;
        let (mut catalog, mut saved_at) = (self.router().watch_catalog(), None::<Instant>);
        // The first poll says from where the shards keep their batches.
        feed.has_polled.notified().await;
        loop {
            Box::pin(self.run(feed.take())).await?;
            let has_silences = self.state.tracker.alerts.iter().any(|it| it.condition.is_silence());
            let is_worth_saving = has_silences
                || saved.outages != self.progress.outages
                || saved.seen != self.progress.seen
                || saved.last_error.is_some();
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
            if self.state.tracker.alerts.iter().all(|it| it.backlog.is_empty()) {
                tokio::select! { () = feed.has_polled.notified() => {}, _ = catalog.changed() => {} }
            }
        }
    }

    async fn run(&mut self, mut arrivals: Arrivals) -> Result<()> {
        let now = clock::now().timestamp_millis();
        let news_from = self.progress.current_at.map_or(now, |it| it.min(now)) - LATE_MILLIS;
        self.state.recorder.watermark =
            arrivals.watermark.unwrap_or(self.state.recorder.watermark).min(now);
        self.needs_rescan |= arrivals.has_lost_a_shard;
        if arrivals.has_removals {
            let batches = std::mem::take(&mut arrivals.batches);
            arrivals
                .hours
                .extend(self.shared.queries.threads.run(move || hours_of(&batches)).await??);
        }
        let added = self.update_alerts(&arrivals).await?;
        self.note_outage(arrivals.outage, now);
        self.catch_up(&added, news_from, now).await?;
        self.state.recorder.news = News::Since(news_from);
        self.state.track(arrivals.batches, now).await?;
        let current_at = match arrivals.watermark {
            Some(_) => Some(self.find_silent(news_from, now).await?),
            None => self.progress.current_at,
        };
        self.backfill(News::Since(news_from), now).await?;
        if let Some((seen, polled_at)) = arrivals.polled {
            self.progress.polled_at = Some(polled_at);
            if self
                .state
                .tracker
                .alerts
                .iter()
                .all(|it| it.backlog.is_empty() || !it.alert.progress.is_backfilled)
            {
                (self.progress.seen, self.progress.current_at) = (seen, current_at);
            }
        }
        self.report(now);
        Ok(())
    }

    /// Devices that write to Sonde directly could not while it was down.
    fn note_outage(&mut self, millis: i64, now: i64) {
        let outages = &mut self.progress.outages;
        outages.iter_mut().for_each(|it| it.end = it.end.min(now));
        if millis > OUTAGE_MILLIS {
            outages.retain(|it| it.millis > millis);
            outages.push(Outage { end: now, millis });
        }
        for state in &mut self.state.tracker.alerts {
            let counts = |it: &&Outage| {
                it.millis > state.condition.millis / 4
                    && it.end - it.millis >= state.alert.created_millis - OUTAGE_MILLIS
            };
            state.listening_since = outages.iter().rfind(counts).map_or(NEVER, |it| it.end);
        }
    }

    /// Starts the `added` alerts, and scans every changed hour that could hold news.
    async fn catch_up(&mut self, added: &[usize], news_from: i64, now: i64) -> Result<()> {
        let alerts = &self.state.tracker.alerts;
        let (started, unstarted): (Vec<_>, Vec<_>) =
            (0..alerts.len()).partition(|&at| alerts[at].alert.progress.has_started);
        let silences = alerts.iter().filter(|it| it.condition.is_silence());
        let longest_silence = silences.map(|it| it.condition.millis).max().unwrap_or(0);
        for (alerts, news, from) in [
            (&started, News::Since(news_from), news_from - longest_silence.min(DAY)),
            (&unstarted, News::Backfill(now), now - LATE_MILLIS),
        ] {
            self.state.recorder.news = news;
            self.start(Vec::from_iter(alerts.iter().copied().filter(|it| added.contains(it))))
                .await?;
            while self
                .state
                .scan_slice(alerts, Hour::of((from - HOUR).saturating_mul(MILLI_NANOS)))
                .await?
            {}
        }
        for at in unstarted {
            let (router, alert) = (self.router(), &mut self.state.tracker.alerts[at].alert);
            alert.advance(router, |progress| progress.has_started = true).await?;
            alert.progress.has_started = true;
        }
        Ok(())
    }

    /// Returns the time that the episodes are current at. It stays early enough for the silences that
    /// are not yet certain to be news when they are.
    async fn find_silent(&mut self, news_from: i64, now: i64) -> Result<i64> {
        let mut current_at = self.state.recorder.watermark;
        for at in 0..self.state.tracker.alerts.len() {
            let alert = &mut self.state.tracker.alerts[at];
            let is_first_time = std::mem::take(&mut alert.is_new);
            self.state.recorder.news = if is_first_time {
                News::Backfill(alert.alert.created_millis)
            } else {
                News::Since(news_from)
            };
            let deferred = self.state.tracker.find_silent(at, now, &mut self.state.recorder);
            current_at = deferred
                .into_iter()
                .filter(|&due| due >= news_from)
                .fold(current_at, |time, due| time.min(due + LATE_MILLIS));
        }
        self.state.store_changes().await.map(|()| current_at)
    }

    /// Follows the catalog, and gives each alert the hours that it must scan. Returns the places of those
    /// that the tracker did not have.
    async fn update_alerts(&mut self, arrivals: &Arrivals) -> Result<Vec<usize>> {
        let Shared { group, queries, .. } = self.shared;
        let catalog = self.router().catalog();
        let wanted = Vec::from_iter(catalog.records::<Alert>().filter(|it| it.from == group.from));
        let ids = BTreeSet::from_iter(wanted.iter().map(|it| it.id));
        self.state.tracker.alerts.retain(|it| ids.contains(&it.alert.id));
        self.state
            .outboxes
            .extract_if(.., |id, _| !ids.contains(id))
            .for_each(|(_, (_, task))| task.abort());
        while self.senders.try_join_next().is_some() {}
        let tracked = BTreeSet::from_iter(self.state.tracker.alerts.iter().map(|it| it.alert.id));
        for alert in wanted {
            if tracked.contains(&alert.id) {
                continue;
            }
            let condition = Arc::new(Condition::compile(queries, &group.from, &alert.rule).await?);
            let (open, heard, backlog) = Default::default();
            let is_new = !alert.progress.has_started;
            self.state.tracker.alerts.push(AlertState {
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
        for at in 0..self.state.tracker.alerts.len() {
            let alert = &self.state.tracker.alerts[at].alert;
            let mut hours = arrivals.hours.clone();
            if needs_rescan || (at >= tracked.len() && !alert.progress.is_backfilled) {
                hours.extend(self.state.store.hours(alert).await?);
                if history.is_none() {
                    history = Some(self.history().await?);
                }
                hours.extend(history.iter().flatten());
            }
            self.state.tracker.alerts[at].backlog.extend(hours);
        }
        Ok((tracked.len()..self.state.tracker.alerts.len()).collect())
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
        let Shared { group, environment, .. } = self.shared;
        for &at in &alerts {
            let (router, sequence, alert) = (
                self.router(),
                self.state.stored_sequence,
                &mut self.state.tracker.alerts[at].alert,
            );
            if alert.progress.first_sequence.is_none() {
                let begin = |it: &mut AlertProgress| {
                    (it.first_sequence, it.delivered) = (Some(sequence), sequence)
                };
                alert.advance(router, begin).await?;
                begin(&mut alert.progress);
            }
            if alert.webhook.is_some() {
                let outbox = Arc::new(Outbox::new(sequence));
                let sender = Sender {
                    outbox: outbox.clone(),
                    alert: alert.clone(),
                    group: group.clone(),
                    store: self.state.store.clone(),
                    environment: environment.clone(),
                };
                self.state.outboxes.insert(alert.id, (outbox, self.senders.spawn(sender.run())));
            }
        }
        self.state.scan(&alerts, None, LATEST).await
    }

    /// Scans one slice of the old hours for the alerts that are new, and one for the others.
    async fn backfill(&mut self, news: News, now: i64) -> Result<()> {
        let (backfilled, backfilling): (Vec<_>, Vec<_>) = (0..self.state.tracker.alerts.len())
            .partition(|&at| self.state.tracker.alerts[at].alert.progress.is_backfilled);
        for (alerts, news) in [(&backfilled, news), (&backfilling, News::Backfill(now))] {
            self.state.recorder.news = news;
            self.state.scan_slice(alerts, Hour::ALL.0).await?;
        }
        for at in backfilling {
            let router = self.router();
            let AlertState { alert, backlog, .. } = &mut self.state.tracker.alerts[at];
            if backlog.is_empty() {
                alert.advance(router, |progress| progress.is_backfilled = true).await?;
                alert.progress.is_backfilled = true;
            }
        }
        Ok(())
    }

    fn report(&self, now: i64) {
        let is_waiting = now - self.state.recorder.watermark > STALE_MILLIS;
        let why = "it finds no new silence while a source of the collection lags, is paused or cannot reach its broker; see `sonde source list`";
        let describe = |state: &AlertState| AlertHealth {
            id: state.alert.id,
            firing: state.open.values().filter(|it| it.episode.is_some()).count() as u64,
            is_current: state.backlog.is_empty(),
            error: (is_waiting && state.condition.is_silence()).then(|| why.into()),
            webhook_error: self
                .state
                .outboxes
                .get(&state.alert.id)
                .and_then(|(outbox, _)| outbox.error.lock().clone()),
        };
        let mut health = self.shared.health.lock();
        (health.error, health.alerts) =
            (None, self.state.tracker.alerts.iter().map(describe).collect());
    }
}

fn hours_of(batches: &[Bytes]) -> Result<BTreeSet<Hour>> {
    let mut hours = BTreeSet::new();
    for batch in batches {
        hours.extend(sonde_engine::decode_batch(batch)?.time.into_iter().map(Hour::of));
    }
    Ok(hours)
}
