//! Follows each device through the readings as they are written, with no query.
//!
//! It knows each device's latest time, and its open runs. That decides what a newer reading means. An
//! older or repeated one changes nothing if it agrees with the state that the device has been in since
//! before its time. Any other makes the device *unsettled*, and a scan reads that range again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;
use sonde_model::{Batch, Hour, Kind, MILLI_NANOS, Mark, Projection, ReadingsSpec};

use super::episode::Episode;
use super::record::Alert;
use super::recorder::{Recorder, Subject};
use super::rule::{Condition, Threshold};
use super::run::Run;
use crate::error::Result;
use crate::scan::BatchFilter;
use crate::stage::StageContext;

pub(super) const NEVER: i64 = i64::MIN;
/// A device whose readings are arriving is not silent, however old they are.
const ARRIVAL_MILLIS: i64 = 3000;

pub(super) struct Device {
    /// No reading is later.
    pub latest: i64,
    /// None of its runs has ended after this.
    pub steady_since: i64,
    /// When a reading last came, by the wall clock.
    pub arrived_at: i64,
    pub may_have_open_runs: bool,
}

pub(super) struct OpenRun {
    pub run: Run,
    /// Once it has fired.
    pub episode: Option<Episode>,
}

/// One alert's state. A device is its place in [`Tracker::devices`].
pub(super) struct AlertState {
    pub alert: Alert,
    pub condition: Arc<Condition>,
    pub open: BTreeMap<usize, OpenRun>,
    /// For a silence, the time of each device's last reading.
    pub heard: Vec<i64>,
    pub listening_since: i64,
    /// Hours that are still to be scanned.
    pub backlog: BTreeSet<Hour>,
    /// Whether it has yet to look for silences, all of which are then older than the alert.
    pub is_new: bool,
}

#[derive(Default)]
pub(super) struct Tracker {
    /// By key.
    pub devices: IndexMap<Vec<u8>, Device, foldhash::fast::RandomState>,
    pub alerts: Vec<AlertState>,
    /// For each such device, the times to scan.
    pub unsettled: BTreeMap<usize, Range<i64>>,
}

/// One device's rows of a batch.
struct Block {
    device: usize,
    rows: Range<usize>,
    /// The device's latest time before them.
    latest: i64,
}

/// A batch, and what the alerts need to know of its blocks. Lists of blocks are ascending.
struct Readings {
    millis: Vec<i64>,
    blocks: Vec<Block>,
    with_open_runs: Vec<usize>,
    late: Vec<usize>,
}

impl AlertState {
    pub fn subject(&self) -> Subject<'_> {
        Subject {
            id: self.alert.id,
            condition: &self.condition,
            has_webhook: self.alert.webhook.is_some(),
            listening_since: self.listening_since,
        }
    }

    pub fn heard_mut(&mut self, device: usize) -> &mut i64 {
        self.heard.resize(self.heard.len().max(device + 1), NEVER);
        &mut self.heard[device]
    }
}

impl Tracker {
    /// It adds a device that is new.
    pub fn place_of(&mut self, key: &[u8]) -> usize {
        let new = Device {
            latest: NEVER,
            steady_since: NEVER,
            arrived_at: NEVER,
            may_have_open_runs: false,
        };
        self.devices
            .get_index_of(key)
            .unwrap_or_else(|| self.devices.insert_full(key.into(), new).0)
    }

    pub fn key_of(&self, device: usize) -> &[u8] {
        self.devices.get_index(device).map_or(&[], |it| it.0)
    }

    pub fn unsettle(&mut self, device: usize, times: Range<i64>) {
        let known = self.unsettled.entry(device).or_insert(times.clone());
        *known = known.start.min(times.start)..known.end.max(times.end);
    }

    /// Takes a batch as it was written.
    pub fn add(
        &mut self,
        batch: &Batch,
        spec: &ReadingsSpec,
        host: &dyn StageContext,
        recorder: &mut Recorder,
        now: i64,
    ) -> Result<()> {
        let batch = batch
            .take(&batch.sort_by_device(&batch.all_rows()).0, &Projection::All)
            .deduplicate(spec.on_conflict)
            .batch;
        let readings = self.locate(&batch, now);
        BatchFilter::with(batch, spec, host, |filter| {
            for at in 0..self.alerts.len() {
                match &self.alerts[at].condition.clone().threshold {
                    Some(threshold) => {
                        self.follow_threshold(at, threshold, &readings, filter, recorder)?
                    }
                    None => self.follow_silence(at, &readings, now, recorder),
                }
            }
            Ok(())
        })
    }

    /// Leaves out the blocks that only a scan can judge.
    fn locate(&mut self, batch: &Batch, now: i64) -> Readings {
        let replaces = batch.columns.iter().any(|it| {
            matches!(it.field.kind, Kind::Mark(Mark::ReplacesAll | Mark::ReplacesOthers))
        });
        let millis = Vec::from_iter(batch.time.iter().map(|it| it.div_euclid(MILLI_NANOS)));
        let (mut blocks, mut with_open_runs, mut late) = (Vec::new(), Vec::new(), Vec::new());
        for rows in batch.blocks() {
            let place = self.place_of(batch.identity(rows.start).0);
            let (device, first, last) =
                (&mut self.devices[place], millis[rows.start], millis[rows.end - 1]);
            let latest = device.latest;
            (device.latest, device.arrived_at) = (latest.max(last), now);
            if first <= device.steady_since || (replaces && first <= latest) {
                self.unsettle(place, first..last + 1);
                continue;
            }
            with_open_runs
                .extend(std::mem::take(&mut device.may_have_open_runs).then_some(blocks.len()));
            late.extend(
                (first <= latest || millis[rows.clone()].windows(2).any(|it| it[0] == it[1]))
                    .then_some(blocks.len()),
            );
            blocks.push(Block { device: place, rows, latest });
        }
        Readings { millis, blocks, with_open_runs, late }
    }

    fn follow_threshold(
        &mut self,
        at: usize,
        threshold: &Threshold,
        readings: &Readings,
        filter: &BatchFilter<'_>,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let matches = filter.matches(&threshold.filter)?;
        let alert = &self.alerts[at];
        // Most readings match no alert, and are of devices with no open run.
        let mut visited = Vec::from_iter(
            readings
                .with_open_runs
                .iter()
                .copied()
                .filter(|&it| alert.open.contains_key(&readings.blocks[it].device)),
        );
        for (nth, chunk) in
            matches.chunks(64).enumerate().filter(|it| it.1.iter().fold(false, |any, &it| any | it))
        {
            let rows = (64 * nth..).zip(chunk).filter(|it| *it.1).map(|it| it.0);
            let block_of = |row: usize| {
                Some(readings.blocks.partition_point(|it| it.rows.end <= row))
                    .filter(|&it| readings.blocks.get(it).is_some_and(|it| it.rows.contains(&row)))
            };
            visited.extend(rows.filter_map(block_of));
        }
        visited.extend(readings.late.iter().filter(|_| threshold.has_all.is_some()));
        if visited.is_empty() {
            return Ok(());
        }
        visited.sort_unstable();
        visited.dedup();
        let has_any = filter.matches(&threshold.has_any.1)?;
        let has_all = threshold.has_all.as_ref().map(|it| filter.matches(it)).transpose()?;
        for block in visited.into_iter().map(|it| &readings.blocks[it]) {
            let steps = block.rows.clone().filter(|&row| has_any[row]).map(|row| {
                let time = readings.millis[row];
                let is_newest = time > block.latest
                    && (row == block.rows.start || time > readings.millis[row - 1]);
                let is_partial = !is_newest && has_all.as_ref().is_some_and(|it| !it[row]);
                (time, is_newest, (!is_partial).then_some(matches[row]))
            });
            if !self.step(at, block.device, steps, recorder) {
                self.unsettle(
                    block.device,
                    readings.millis[block.rows.start]..readings.millis[block.rows.end - 1] + 1,
                );
            }
        }
        Ok(())
    }

    /// Takes each reading's time, whether it is the device's newest, and whether it matches if that is
    /// known. Returns false at one that only a scan can judge.
    fn step(
        &mut self,
        at: usize,
        place: usize,
        steps: impl Iterator<Item = (i64, bool, Option<bool>)>,
        recorder: &mut Recorder,
    ) -> bool {
        let Some((key, device)) = self.devices.get_index_mut(place) else { return true };
        let alert = &mut self.alerts[at];
        let (mut open, mut is_settled) = (alert.open.remove(&place), true);
        let mut record = |open: &mut OpenRun| {
            if open.episode.is_some() || open.run.has_fired(&alert.condition, open.run.last) {
                recorder.record(&alert.subject(), key, &mut open.episode, Some(open.run));
            }
        };
        for (time, is_newest, matches) in steps {
            match (&mut open, matches) {
                (None, Some(false)) => {}
                (None, Some(true)) if is_newest => {
                    open = Some(OpenRun {
                        run: Run { before: None, since: time, last: time, until: None },
                        episode: None,
                    });
                }
                (Some(own), Some(true)) if time > own.run.since => {
                    own.run.last = own.run.last.max(time)
                }
                (Some(own), Some(false)) if time > own.run.last => {
                    own.run.until = Some(time);
                    record(own);
                    (open, device.steady_since) = (None, device.steady_since.max(time));
                }
                _ => {
                    is_settled = false;
                    break;
                }
            }
        }
        open.iter_mut().for_each(record);
        device.may_have_open_runs |= open.is_some();
        alert.open.extend(open.map(|it| (place, it)));
        is_settled
    }

    fn follow_silence(
        &mut self,
        at: usize,
        readings: &Readings,
        now: i64,
        recorder: &mut Recorder,
    ) {
        let alert = &mut self.alerts[at];
        for block in &readings.blocks {
            let Some((key, device)) = self.devices.get_index_mut(block.device) else { continue };
            let mut heard = *alert.heard_mut(block.device);
            for &time in &readings.millis[block.rows.clone()] {
                if heard == NEVER {
                    device.steady_since = device.steady_since.max(time);
                } else if time > heard {
                    let mut episode = alert.open.remove(&block.device).and_then(|it| it.episode);
                    let has_fired = |run: &Run| run.has_fired(&alert.condition, now);
                    let ended =
                        Some(Run::silence(heard, Some(time), &alert.condition)).filter(has_fired);
                    // After an old reading, an open silence may just begin later.
                    let moved = episode
                        .as_ref()
                        .map(|_| Run::silence(time, None, &alert.condition))
                        .filter(|it| ended.is_none() && has_fired(it));
                    if ended.is_some() || episode.is_some() {
                        recorder.record(&alert.subject(), key, &mut episode, ended.or(moved));
                        device.steady_since = device.steady_since.max(time);
                    }
                    alert.open.extend(moved.map(|run| (block.device, OpenRun { run, episode })));
                }
                heard = heard.max(time);
            }
            *alert.heard_mut(block.device) = heard;
        }
    }

    /// Opens an episode for each device that has been silent too long by the recorder's watermark.
    /// Returns the times at which those fell due whose silence is not yet certain.
    pub fn find_silent(&mut self, at: usize, now: i64, recorder: &mut Recorder) -> Vec<i64> {
        let (alert, mut deferred) = (&mut self.alerts[at], Vec::new());
        let millis = alert.condition.millis;
        let unread_until =
            alert.backlog.last().map_or(NEVER, |hour| Hour(hour.0 + 1).start() / MILLI_NANOS);
        for place in 0..alert.heard.len() {
            let heard = alert.heard[place];
            if heard == NEVER
                || heard + millis >= recorder.watermark
                || alert.open.contains_key(&place)
            {
                continue;
            }
            let Some((key, device)) = self.devices.get_index(place) else { continue };
            let is_arriving = device.arrived_at.abs_diff(now) < millis.min(ARRIVAL_MILLIS) as u64;
            if is_arriving
                || heard < unread_until
                || alert.listening_since + millis >= recorder.watermark
            {
                deferred.push(heard + millis);
                continue;
            }
            let mut open =
                OpenRun { run: Run::silence(heard, None, &alert.condition), episode: None };
            recorder.record(&alert.subject(), key, &mut open.episode, Some(open.run));
            alert.open.insert(place, open);
        }
        deferred
    }
}
