//! Reads a range of readings again, and makes the episodes and the tracker agree with them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bson::{Bson, DateTime, Document, bson, doc};
use sonde_cluster::clock;
use sonde_model::{MILLI_NANOS, Namespace, ReadingsSpec, key};

use super::episode::{Episode, Store};
use super::recorder::Recorder;
use super::rule::Condition;
use super::run::{END, Run, Scope, Timeline};
use super::tracker::{NEVER, OpenRun, Tracker};
use crate::Queries;
use crate::error::{Error, ErrorKind, Result, code};
use crate::expression::Variables;
use crate::plan::OnExpired;
use crate::stage::resample::INTERNAL;

/// No reading is in it, so scanning it finds just each device's open runs.
pub(super) const LATEST: Range<i64> = END - 1..END;

/// How often runs may begin or end in a range that could be divided. Its episodes are all in memory.
pub(super) const MAX_CHANGES: usize = 200_000;

/// For each device, a timeline for each of `conditions`, which all count the same readings.
pub(super) async fn timelines(
    queries: &Queries,
    (from, spec): (&Namespace, &ReadingsSpec),
    conditions: &[&Condition],
    devices: Option<&[Vec<u8>]>,
    range: &Range<i64>,
    max_changes: usize,
) -> Result<BTreeMap<Vec<u8>, Vec<Option<Timeline>>>> {
    let name = |at: usize| format!("_t{at}");
    let output =
        Document::from_iter(conditions.iter().enumerate().map(|(at, it)| (name(at), it.output())));
    let (start, end) = (DateTime::from_millis(range.start), DateTime::from_millis(range.end));
    let stages = vec![
        bson!({ "$match": devices.map(|it| device_filter(spec, it)).unwrap_or_default() }),
        bson!({ "$match": conditions.first().map(|it| it.counted()).unwrap_or_default() }),
        bson!({ "$resample": { "from": start, "to": end, "output": output } }),
    ];
    let variables = Variables::default().with_constant(INTERNAL, Some(true.into()));
    let mut cursor = queries.open(from, stages, &variables, OnExpired::Ignore).await?;
    let (mut found, mut changes) = (BTreeMap::new(), 0);
    while let Some(rows) = cursor.next_batch().await? {
        for row in rows {
            let each =
                (0..conditions.len()).map(|at| Timeline::parse(row.get_document(name(at)).ok()?));
            let each = Vec::from_iter(each);
            changes += each.iter().flatten().map(|it| it.changes_within(range)).sum::<usize>();
            found.insert(spec.shard_key.device_key(&spec.device_tuple(&row)), each);
        }
        if changes > max_changes {
            let message = format!(
                "the rule's result changes over {max_changes} times in that range; try it on fewer devices, or make it stricter"
            );
            return Err(Error::new(ErrorKind::MemoryLimit, code::MEMORY_LIMIT, message));
        }
    }
    if let Some(devices) = devices {
        found.retain(|device, _| devices.binary_search(device).is_ok());
    }
    Ok(found)
}

/// It may match other devices too.
fn device_filter(spec: &ReadingsSpec, devices: &[Vec<u8>]) -> Document {
    let values = |at: usize| Bson::from_iter(devices.iter().filter_map(|it| key::value_at(it, at)));
    spec.device_fields
        .iter()
        .enumerate()
        .map(|(at, field)| (field.clone(), doc! { "$in": values(at) }.into()))
        .collect()
}

pub(super) struct Scan {
    /// Places in the tracker. They all count the same readings.
    pub alerts: Vec<usize>,
    /// Sorted keys, or `None` for all.
    pub devices: Option<Vec<Vec<u8>>>,
    pub range: Range<i64>,
    /// Whether it may fail for being too large, so that its halves are scanned instead.
    pub is_divisible: bool,
}

/// What one scan has found of one alert and device.
struct Finding {
    timeline: Option<Timeline>,
    recorded: Vec<Episode>,
}

impl Scan {
    /// Returns the keys of the devices that need a wider range, each with that.
    pub async fn run(
        &self,
        from: &Namespace,
        store: &Store,
        tracker: &mut Tracker,
        recorder: &mut Recorder,
    ) -> Result<BTreeMap<Vec<u8>, Range<i64>>> {
        let devices = self.devices.as_deref();
        let conditions =
            Vec::from_iter(self.alerts.iter().map(|&at| &*tracker.alerts[at].condition));
        let max_changes = if self.is_divisible { MAX_CHANGES } else { usize::MAX };
        let mut found = timelines(
            &store.queries,
            (from, &store.spec),
            &conditions,
            devices,
            &self.range,
            max_changes,
        )
        .await?;
        let raw_from =
            store.queries.router.catalog().existing(from)?.retention().expiry.raw.start()
                / MILLI_NANOS;
        let mut wider = BTreeMap::<_, Range<i64>>::new();
        for (nth, &at) in self.alerts.iter().enumerate() {
            let alert = &tracker.alerts[at];
            let timelines = found.values().filter_map(|it| it[nth].as_ref());
            let scopes = timelines.map(|it| Scope::new(&self.range, &it.runs(&alert.condition)));
            let times = scopes.fold((self.range.start, self.range.end - 1), |(first, last), it| {
                (first.min(it.first), last.max(it.last))
            });
            let mut recorded = BTreeMap::<_, Vec<_>>::new();
            for episode in store.read(&alert.alert, devices, times).await? {
                recorded.entry(episode.device.clone()).or_default().push(episode);
            }
            // A device may have lost all its readings.
            let tracked = (0..alert.heard.len())
                .chain(alert.open.keys().copied())
                .map(|it| tracker.key_of(it));
            let mut keys = match devices {
                Some(devices) => BTreeSet::from_iter(devices.iter().cloned()),
                None => {
                    BTreeSet::from_iter(tracked.map(<[u8]>::to_vec).chain(found.keys().cloned()))
                }
            };
            keys.extend(recorded.keys().cloned());
            for key in keys {
                let timeline = found.get_mut(&key).and_then(|it| it[nth].take());
                let finding =
                    Finding { timeline, recorded: recorded.remove(&key).unwrap_or_default() };
                if let Some(range) = self.settle(tracker, (at, &key), finding, raw_from, recorder) {
                    let known = wider.entry(key).or_insert(range.clone());
                    *known = known.start.min(range.start)..known.end.max(range.end);
                }
            }
        }
        Ok(wider)
    }

    /// Returns a wider range, and changes nothing, if this one does not settle the device.
    fn settle(
        &self,
        tracker: &mut Tracker,
        (at, key): (usize, &[u8]),
        finding: Finding,
        raw_from: i64,
        recorder: &mut Recorder,
    ) -> Option<Range<i64>> {
        let Finding { mut timeline, mut recorded } = finding;
        let (place, now, range) =
            (tracker.place_of(key), clock::now().timestamp_millis(), &self.range);
        let (device, alert) = (&mut tracker.devices[place], &mut tracker.alerts[at]);
        let condition = alert.condition.clone();
        // What has expired can no longer change, so its episodes stay as they are.
        let visible_from = timeline.as_ref().map_or(raw_from, |it| it.first.min(raw_from));
        recorded.retain(|it| it.run.until.is_none_or(|until| until >= visible_from));
        recorded.sort_by_key(|it| (it.run.since, it.run.last));
        if let Some(oldest) =
            recorded.first().filter(|it| it.run.since < visible_from && range.start <= visible_from)
        {
            timeline = Some(Timeline::after_expired(timeline, &oldest.run, &condition));
        }
        let mut runs = timeline.as_ref().map(|it| it.runs(&condition)).unwrap_or_default();
        let scope = Scope::new(range, &runs);
        recorded.retain(|it| scope.covers(&it.run));
        if let Some(wider) = scope.widened(&runs, recorded.iter().map(|it| &it.run)) {
            return Some(wider);
        }
        runs.retain(|run| run.depends_on(range));
        if condition.is_silence() {
            let heard = alert.heard_mut(place);
            match runs.last().filter(|run| run.until.is_none()) {
                Some(open) => {
                    let has_arrived = open.since > *heard && *range != LATEST;
                    (*heard, device.arrived_at) =
                        (open.since, if has_arrived { now } else { device.arrived_at });
                }
                None if timeline.is_none() => *heard = NEVER,
                // It has readings after the range that the tracker knows nothing of.
                None if *heard < range.end => return Some(range.start..END),
                None => {}
            }
        }
        if let Some(timeline) = &timeline {
            device.latest = device.latest.max(timeline.last);
            device.steady_since = device.steady_since.max(timeline.steady_since());
        }
        if alert.open.get(&place).is_some_and(|open| open.run.since <= scope.last) {
            alert.open.remove(&place);
        }
        // The first run that overlaps an episode keeps its id.
        let mut recorded = recorded.into_iter().peekable();
        for run in runs {
            let is_same_silence = |it: &Episode| {
                condition.is_silence() && it.run.since == run.since && run.until.is_none()
            };
            let mut episode = recorded.next_if(is_same_silence);
            if episode.is_none() && run.has_fired(&condition, now) {
                while let Some(undone) = recorded.next_if(|it| it.run.last < run.since) {
                    recorder.record(&alert.subject(), key, &mut Some(undone), None);
                }
                episode = recorded.next_if(|it| it.run.overlaps(&run));
            }
            // Only the passing of time opens a silence.
            if episode.is_some()
                || (run.has_fired(&condition, now) && !is_open_silence(&run, &condition))
            {
                recorder.record(&alert.subject(), key, &mut episode, Some(run));
            }
            if run.until.is_none() && (episode.is_some() || !condition.is_silence()) {
                alert.open.insert(place, OpenRun { run, episode });
                device.may_have_open_runs = true;
            }
        }
        recorded.for_each(|undone| recorder.record(&alert.subject(), key, &mut Some(undone), None));
        None
    }
}

fn is_open_silence(run: &Run, condition: &Condition) -> bool {
    condition.is_silence() && run.until.is_none()
}
