//! Makes the stored episodes agree with the readings, by the tracker where it can and else by a scan.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use sonde_model::{Hour, MILLI_NANOS};
use tokio::task::AbortHandle;

use super::episode::Store;
use super::outbox::Outbox;
use super::record::RuleGroup;
use super::recorder::Recorder;
use super::run::END;
use super::scan::Scan;
use super::tracker::{AlertState, Tracker};
use crate::error::{Error, ErrorKind, Result};
use crate::run::{ContextGuard, QueryOptions};
use crate::value::civil::{DAY, HOUR};

/// Hours that are too old to hold news are scanned so many at a time, between passes.
const SLICE_HOURS: i32 = 32 * 24;
/// A scan holds a timeline for each of its alerts and devices.
const SCAN_ALERTS: usize = 16;
/// With more, scanning all devices is quicker than naming them.
const SCAN_DEVICES: usize = 200;

pub(super) struct Reconciler<'a> {
    pub group: &'a RuleGroup,
    pub store: Store,
    pub tracker: Tracker,
    pub recorder: Recorder,
    /// Of the last event that is durable.
    pub stored_sequence: i64,
    /// By the alert's id, each with its sender's task.
    pub outboxes: BTreeMap<u32, (Arc<Outbox>, AbortHandle)>,
}

impl Reconciler<'_> {
    /// Scans the newest hours in some alerts' backlogs, from `oldest` on. Returns whether there were any.
    pub async fn scan_slice(&mut self, alerts: &[usize], oldest: Hour) -> Result<bool> {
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
    pub async fn track(&mut self, batches: Vec<Bytes>, now: i64) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        let (group, queries) = (self.group, self.store.queries.clone());
        let (context, spec) = (
            ContextGuard::new(&queries, group.from.clone(), QueryOptions::default()),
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
    pub async fn scan(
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
            is_divisible: range.end - range.start > HOUR,
        };
        let mut scans =
            Vec::from_iter(alike.values().flat_map(|it| it.chunks(SCAN_ALERTS)).map(new));
        while let Some(scan) = scans.pop() {
            let outcome = Box::pin(scan.run(
                &self.group.from,
                &self.store,
                &mut self.tracker,
                &mut self.recorder,
            ))
            .await;
            self.store_changes().await?;
            let Range { start, end } = scan.range;
            let another = |(devices, range): Selection, may_divide: bool| {
                let is_divisible = may_divide && range.end - range.start > HOUR;
                Scan { alerts: scan.alerts.clone(), devices, range, is_divisible }
            };
            match outcome {
                Err(error) if error.kind() == ErrorKind::MemoryLimit && scan.is_divisible => {
                    let middle = start.midpoint(end);
                    scans.extend(
                        [start..middle, middle..end]
                            .map(|half| another((scan.devices.clone(), half), true)),
                    );
                }
                // Halves of a range that was widened would only be widened again.
                outcome => scans.extend(
                    by_day(outcome?.into_iter().collect()).into_iter().map(|it| another(it, false)),
                ),
            }
        }
        Ok(())
    }

    /// Makes the changed episodes durable, and then gives their events to the senders.
    pub async fn store_changes(&mut self) -> Result<()> {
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
            self.store.write(self.group.epoch, documents).await?;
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
