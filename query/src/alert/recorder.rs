//! Decides how an episode changes, and whether anybody is told.

use std::collections::BTreeMap;

use sonde_cluster::clock;

use super::episode::{Episode, State};
use super::rule::Condition;
use super::run::Run;
use crate::value::civil::MINUTE;

/// A new alert tells of a threshold that is open, and that a reading this recent still matches.
const STILL_OPEN_MILLIS: i64 = 10 * MINUTE;

/// Which episodes are news. The others are only recorded.
#[derive(Clone, Copy)]
pub(super) enum News {
    /// Those that a reading from this time on is evidence of.
    Since(i64),
    /// The readings came before the alert, which was made at this time.
    Backfill(i64),
}

/// What the recorder needs of an alert.
pub(super) struct Subject<'a> {
    pub id: u32,
    pub condition: &'a Condition,
    pub has_webhook: bool,
    /// The end of the last outage that was long enough to make devices seem silent, or else `i64::MIN`.
    pub listening_since: i64,
}

/// Collects changed episodes until they are stored.
pub(super) struct Recorder {
    pub news: News,
    /// Readings that were sent after this may still be in a broker.
    pub watermark: i64,
    /// Of the last event.
    pub sequence: i64,
    /// By the alert's id and the episode's.
    pub changed: BTreeMap<(u32, String), Episode>,
}

impl Recorder {
    /// Makes a device's episode `run`, or retracts it if that is `None`. It creates a missing one.
    pub fn record(
        &mut self,
        alert: &Subject<'_>,
        device: &[u8],
        episode: &mut Option<Episode>,
        run: Option<Run>,
    ) {
        let state = State::of(run.as_ref());
        let is_new = episode.is_none();
        let create = |run| Episode {
            id: clock::object_id().to_hex(),
            device: device.into(),
            state,
            run,
            events: Vec::new(),
        };
        if is_new {
            *episode = run.map(create);
        }
        let Some(episode) = episode else { return };
        let (old, known_events) = (episode.run, episode.events.len());
        let run = run.unwrap_or(old);
        let has_grown =
            episode.state == State::Firing && !alert.condition.is_silence() && run.last > old.last;
        if episode.events.is_empty()
            && (is_new || has_grown)
            && alert.has_webhook
            && self.is_news(alert, &run)
        {
            self.tell(episode, State::Firing);
        }
        if episode.events.last().is_some_and(|told| told.1 != state) {
            self.tell(episode, state);
        }
        // An open episode is not written again for each reading that prolongs it.
        let is_same = (episode.state, old.since, old.until) == (state, run.since, run.until)
            && (run.until.is_none() || old.last == run.last);
        if is_new || !is_same || episode.events.len() > known_events {
            (episode.state, episode.run) = (state, run);
            self.changed.insert((alert.id, episode.id.clone()), episode.clone());
        }
    }

    fn is_news(&self, alert: &Subject<'_>, run: &Run) -> bool {
        let Condition { millis, .. } = *alert.condition;
        // A gap that an outage or a lagging source may have made is not the device's.
        let due = run.since.max(alert.listening_since) + millis;
        let is_of_device = run.until.is_none_or(|until| due < until && due <= self.watermark);
        match (self.news, alert.condition.is_silence()) {
            (News::Since(time), false) => run.last >= time,
            (News::Backfill(time), false) => {
                run.until.is_none() && run.last >= time - STILL_OPEN_MILLIS
            }
            (News::Since(time) | News::Backfill(time), true) => {
                run.since + millis >= time && is_of_device
            }
        }
    }

    fn tell(&mut self, episode: &mut Episode, state: State) {
        self.sequence += 1;
        episode.events.push((self.sequence, state));
    }
}
