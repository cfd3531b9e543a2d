//! One job's passes: find the windows that changed, and run each.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, DateTime, Document, doc};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use sonde_cluster::clock::{self, Instant};
use sonde_cluster::{Collection, Staging, data};
use sonde_model::{BUCKET_NANOS, Expiry, MILLI_NANOS, Namespace};

use super::inputs::{Inputs, volatile_message};
use super::progress::{PartialPass, Progress};
use super::resampling::Resampling;
use super::rows::window_starts;
use super::window::{Window, Windows};
use super::{Job, JobStatus};
use crate::Queries;
use crate::error::{Error, Result, bad, code};
use crate::output::Replacement;
use crate::plan::viewed;
use crate::schedule::{LogIndexes, Worker, index_of, is_transient};

/// A crash costs at most this much work.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(250);

/// The longest pause after a pass that could not reach a shard.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

const MAX_FUTURE_WINDOWS: i64 = 100;
const MAX_REACHED_WINDOWS: i64 = 200_000;

pub(super) struct Runner {
    pub job: Job,
    windows: Windows,
    inputs: Inputs,
    resampling: Option<Resampling>,
    queries: Queries,
    progress: Mutex<Progress>,
    pass_lock: tokio::sync::Mutex<()>,
}

impl Worker for Runner {
    type Record = Job;

    fn record(&self) -> &Job {
        &self.job
    }

    fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            loop {
                let mut pause = self.job.settings.refresh;
                if let Err(error) = self.pass(false, clock::now()).await {
                    tracing::warn!(job = self.job.name, "{error}");
                    if is_transient(&error) {
                        pause = pause.min(RETRY_INTERVAL);
                    }
                }
                tokio::time::sleep(pause).await;
            }
        })
    }
}

impl Runner {
    pub fn new(job: Job, queries: Queries) -> Result<Self> {
        let mut progress = job.progress.clone();
        progress.current_at.get_or_insert_with(clock::now);
        if progress.is_restored(&queries.router.catalog()) {
            progress.start_over();
        }
        let windows = job.settings.windows()?;
        let inputs = job.settings.inputs(&job.from);
        let progress = Mutex::new(progress);
        let resampling = job.settings.resampling()?;
        Ok(Self {
            job,
            windows,
            inputs,
            resampling,
            queries,
            progress,
            pass_lock: Default::default(),
        })
    }

    /// Whether its rows are out of date as soon as they are written. Only a job of format 2 can be
    /// so. It still follows its readings, but only a pass of all windows counts as catching up.
    pub fn is_volatile(&self) -> bool {
        self.inputs.volatile.is_some()
    }

    pub async fn status(&self, now: DateTime) -> Result<JobStatus> {
        let mut progress = self.progress.lock().clone();
        self.check_lookups(&mut progress).await?;
        if let Some(what) = self.inputs.volatile {
            progress.start_over();
            progress.last_error.get_or_insert_with(|| volatile_message(what));
        }
        let pending = match self.pending(&progress, now).await {
            Err(error) if !is_transient(&error) => {
                progress.last_error = Some(error.to_string());
                1
            }
            outcome => outcome?.0.len() as u64,
        };
        let since = progress.current_at.filter(|_| pending > 0);
        let catalog = self.queries.router.catalog();
        let node = catalog.nodes.iter().find(|node| Some(node.id) == self.job.runner);
        Ok(JobStatus {
            name: self.job.name.clone(),
            from: self.job.from.clone(),
            into: self.job.into.clone(),
            settings: self.job.settings.clone(),
            node: node.map(|node| node.address.clone()).unwrap_or_default(),
            pending_windows: pending,
            stale: since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since)),
            windows_run: progress.windows_run,
            last_error: progress.last_error,
            frozen_before: (progress.frozen_before)
                .filter(|&end| Some(end) > progress.kept_from)
                .map(DateTime::from_millis),
        })
    }

    /// Runs the windows that are behind, or `all` of them, and returns how many that was. A window
    /// that fails holds no other back.
    pub async fn pass(&self, all: bool, now: DateTime) -> Result<u64> {
        let _only_pass = self.pass_lock.lock().await;
        let mut progress = self.progress.lock().clone();
        let before = progress.windows_run;
        if all {
            progress.start_over();
        }
        let outcome = self.catch_up(&mut progress, now).await;
        progress.last_error = outcome.as_ref().err().map(Error::to_string);
        // A pass that changed nothing else is not worth a log entry.
        let has_changed = *self.progress.lock()
            != Progress { current_at: progress.current_at, ..progress.clone() };
        if outcome.is_ok() && (all || !self.is_volatile()) {
            progress.current_at = Some(now);
        }
        if has_changed {
            self.save(&progress).await?;
        }
        let ran = progress.windows_run - before;
        *self.progress.lock() = progress;
        outcome.map(|()| ran)
    }

    async fn catch_up(&self, progress: &mut Progress, now: DateTime) -> Result<()> {
        let sources = self.job.settings.sources(&self.job.from);
        data::inherit_zone(&self.queries.router, &self.job.into, &sources).await?;
        // An earlier job's rows, for other windows or readings, would count beside this one's.
        // Those of expired readings stay, since they could never be made again.
        if progress.is_fresh() {
            let start = self.raw_from()?.unwrap_or(i64::MIN);
            self.delete(Window { start, end: i64::MAX }).await?;
        }
        self.expire(progress, now).await?;
        self.check_lookups(progress).await?;
        let (mut pending, goal) = self.pending(progress, now).await?;
        let open = self.windows.containing(now.timestamp_millis())?;
        let resampling = self.resampling.as_ref().filter(|_| goal.iter().any(|it| it.1 > 0));
        let is_holding = resampling.is_some_and(Resampling::holds);
        let closed_until = resampling.map(|_| open.start);
        progress.closed_until = progress.closed_until.or(closed_until);
        pending.extend(is_holding.then_some(open));
        let mut saved = Instant::now();
        let mut failure = None;
        progress.failed.retain(|start| pending.iter().any(|window| window.start == *start));
        let resumed_at = progress.unfinished.as_ref().map_or(i64::MAX, |pass| pass.reached);
        for window in pending.into_iter().rev() {
            let outcome = self.run_window(window).await;
            match &outcome {
                Err(error) if is_transient(error) => return outcome,
                _ => progress.failed.retain(|start| *start != window.start),
            }
            match outcome {
                Ok(()) => progress.windows_run += 1,
                // An expired window keeps its rows. An open one fails, since it is not complete.
                Err(error)
                    if error.code() == code::EXPIRED
                        && Some(window.start) < self.raw_from()?
                        && window.end <= now.timestamp_millis() =>
                {
                    progress.frozen_before = progress.frozen_before.max(Some(window.end));
                    if Some(window.end) > self.raw_from()? {
                        let job = &self.job.name;
                        let start = window.name();
                        tracing::warn!(
                            job,
                            "the window from {start} has partly expired, so it stays as it was"
                        );
                    }
                }
                Err(error) => {
                    progress.failed.push(window.start);
                    let message = format!("the window from {} failed: {error}", window.name());
                    failure.get_or_insert(Error::new(error.kind(), error.code(), message));
                }
            }
            // The record of an interrupted pass covers more, until this pass overtakes it.
            if window.start <= resumed_at {
                progress.unfinished =
                    Some(PartialPass { goal: goal.clone(), reached: window.start });
            }
            if saved.elapsed() >= CHECKPOINT_INTERVAL {
                self.save(progress).await?;
                saved = Instant::now();
            }
        }
        (progress.seen, progress.unfinished) = (goal, None);
        progress.closed_until = closed_until;
        progress.cluster_id = Some(self.queries.router.catalog().cluster_id.clone());
        failure.map_or(Ok(()), Err)
    }

    /// Starts over if a collection that the pipeline looks up has changed.
    async fn check_lookups(&self, progress: &mut Progress) -> Result<()> {
        let mut revisions = Vec::new();
        for name in &self.inputs.collections {
            revisions.push(data::revision(&self.queries.router, name).await?);
            if let Some(viewed) = viewed(name) {
                revisions.push(data::revision(&self.queries.router, &viewed).await?);
            }
        }
        if revisions != progress.looked_up {
            progress.start_over();
            progress.looked_up = revisions;
        }
        Ok(())
    }

    async fn save(&self, progress: &Progress) -> Result<()> {
        self.job.record_progress(&self.queries.router, progress).await?;
        self.progress.lock().clone_from(progress);
        Ok(())
    }

    fn collection(&self, name: &Namespace) -> Result<Arc<Collection>> {
        Ok(self.queries.router.catalog().existing(name)?.clone())
    }

    /// The millisecond before which the raw readings have expired, if any have.
    fn raw_from(&self) -> Result<Option<i64>> {
        let expiry = self.collection(&self.job.from)?.retention().expiry;
        Ok((expiry != Expiry::NONE).then(|| expiry.raw.start() / MILLI_NANOS))
    }

    /// The start of the oldest window to keep.
    fn cutoff(&self, now: DateTime) -> Option<i64> {
        let keep = i64::try_from(self.job.settings.keep?.as_millis()).ok()?;
        let now = now.min(self.queries.router.host().expiry_time());
        Some(self.windows.containing(now.timestamp_millis().checked_sub(keep)?).ok()?.start)
    }

    async fn expire(&self, progress: &mut Progress, now: DateTime) -> Result<()> {
        if let Some(end) = self.cutoff(now).filter(|&cutoff| Some(cutoff) > progress.kept_from) {
            self.delete(Window { start: i64::MIN, end }).await?;
            progress.kept_from = Some(end);
        }
        Ok(())
    }

    async fn delete(&self, windows: Window) -> Result<()> {
        let nothing = Staging::new(&self.queries.router, &*self.collection(&self.job.into)?)?;
        Ok(nothing.publish(windows.ids(), Some(self.job.epoch)).await?)
    }

    /// The windows that are behind, and the log indexes that running them will have read.
    async fn pending(
        &self,
        progress: &Progress,
        now: DateTime,
    ) -> Result<(BTreeSet<Window>, LogIndexes)> {
        let router = &self.queries.router;
        let from = self.collection(&self.job.from)?;
        let failed = progress.failed.iter().map(|&start| self.windows.containing(start));
        let mut pending = failed.collect::<Result<BTreeSet<_>>>()?;
        let (mut goal, mut has_removals) = (LogIndexes::new(), false);
        // The changed buckets that no pass has seen, and those that the unfinished one has.
        let mut changed = [BTreeSet::new(), BTreeSet::new()];
        for shard in router.catalog().shards.iter().map(|shard| shard.id) {
            let changes =
                data::changes(router, shard, from.id, index_of(&progress.seen, shard), false)
                    .await?;
            for &(start, index) in &changes.buckets {
                let (start, end) = (start / MILLI_NANOS, (start + BUCKET_NANOS) / MILLI_NANOS);
                let windows = self.windows.covering(start, end)?;
                pending.extend(
                    windows.into_iter().filter(|w| !progress.has_run(shard, index, w.start)),
                );
                let is_begun = progress.has_run(shard, index, i64::MAX);
                changed[usize::from(is_begun)]
                    .extend(self.resampling.is_some().then_some(Window { start, end }));
            }
            has_removals |= changes.has_removals;

            goal.push((shard, changes.latest));
        }
        if let Some(resampling) = &self.resampling {
            let reached = progress.unfinished.as_ref().map_or(i64::MAX, |pass| pass.reached);
            for (changed, before) in changed.into_iter().zip([i64::MAX, reached]) {
                for times in
                    Box::pin(resampling.reach(&self.queries, &from, changed, has_removals, now))
                        .await?
                {
                    pending.extend(
                        self.windows_reached(Window { end: times.end.min(before), ..times }, now)?,
                    );
                }
            }
        }
        if let Some(start) = progress.closed_until {
            pending.extend(
                self.windows
                    .covering(start, self.windows.containing(now.timestamp_millis())?.start)?,
            );
        }
        // A removed shard took along its record of deletions that left no reading to move.
        let has_lost_a_shard =
            progress.seen.iter().any(|seen| goal.iter().all(|now| now.0 != seen.0));
        if has_lost_a_shard || progress.is_restored(&router.catalog()) {
            for start in window_starts(&self.job.into, &self.queries).await? {
                pending.insert(self.windows.containing(start)?);
            }
        }
        let cutoff = self.cutoff(now).max(progress.kept_from);
        pending.retain(|window| cutoff.is_none_or(|cutoff| window.start >= cutoff));
        Ok((pending, goal))
    }

    /// A device with a wrong clock has neighbours that are decades apart. Windows far in the future wait
    /// for their time.
    fn windows_reached(&self, Window { start, end }: Window, now: DateTime) -> Result<Vec<Window>> {
        let open = self.windows.containing(now.timestamp_millis())?;
        let length = open.end - open.start;
        let start = start.max(self.cutoff(now).unwrap_or(i64::MIN));
        let end = end.min(open.end + MAX_FUTURE_WINDOWS * length);
        if end.saturating_sub(start) / length > MAX_REACHED_WINDOWS {
            let name = Window { start, end }.name();
            return Err(bad(format!(
                "$resample would run over {MAX_REACHED_WINDOWS} windows, from {name}; delete a reading whose time is wrong, or create the job with a --keep or a longer --window"
            )));
        }
        self.windows.covering(start, end)
    }

    async fn run_window(&self, window: Window) -> Result<()> {
        let from = self.collection(&self.job.from)?;
        let time_field = from.spec.as_ref().map_or("", |spec| &spec.time_field);
        let mut rows = match self.job.settings.request(&from.name, time_field, window) {
            Some(request) => self.queries.aggregate(request).await?,
            None => self.queries.summarise(&from.name, window.time()).await?,
        };
        let into = self.collection(&self.job.into)?;
        let first = rows.next_batch().await?;
        let replacement =
            Replacement { collection: &into, ids: window.ids(), epoch: Some(self.job.epoch) };
        replacement.write(first, &mut rows, |row, at| Ok(keyed(row, window, at))).await
    }
}

/// A row with no `_id` of its own is keyed by its position in the window.
fn keyed(mut row: Document, window: Window, position: i64) -> Document {
    let key = row.remove("_id").unwrap_or(Bson::Int64(position));
    let id = doc! { "window": window.dates().0, "key": key };
    [("_id".to_owned(), id.into())].into_iter().chain(row).collect()
}
