//! Episodes, as they are kept in `DB.COLL.alerts` and sent to a webhook.
//!
//! The `_id` is `{alert, device, id}`, so an alert's episodes are one range, and so are a device's.

use std::collections::BTreeSet;

use bson::{Bson, DateTime, Document, bson, doc};
use serde_json::json;
use sonde_cluster::data;
use sonde_model::{Hour, MILLI_NANOS, Namespace, ReadingsSpec, key};

use super::record::Alert;
use super::run::Run;
use crate::Queries;
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::plan::OnExpired;
use crate::scan::device_document;
use crate::write::read_batch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Firing,
    Resolved,
    Retracted,
}

impl State {
    /// Of an episode that is now this run, or none.
    pub fn of(run: Option<&Run>) -> Self {
        run.map_or(
            Self::Retracted,
            |run| if run.until.is_some() { Self::Resolved } else { Self::Firing },
        )
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Firing => "firing",
            Self::Resolved => "resolved",
            Self::Retracted => "retracted",
        }
    }

    fn parse(name: &str) -> Option<Self> {
        [Self::Firing, Self::Resolved, Self::Retracted].into_iter().find(|it| it.name() == name)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Episode {
    pub id: String,
    /// Its key.
    pub device: Vec<u8>,
    pub state: State,
    pub run: Run,
    /// Each state that the webhook is told of, with a number that orders it among the alert's events.
    pub events: Vec<(i64, State)>,
}

/// A sequence number, and JSON.
pub(super) type Event = (i64, String);

/// The value of the only device field, or a document of several.
pub(super) fn device_value(spec: &ReadingsSpec, device: &[u8]) -> Bson {
    let mut values = key::values(device).unwrap_or_default();
    if spec.device_fields.len() > 1 {
        device_document(spec, values).into()
    } else {
        values.pop().unwrap_or(Bson::Null)
    }
}

/// One collection's episodes.
#[derive(Clone)]
pub(super) struct Store {
    pub queries: Queries,
    pub name: Namespace,
    /// Of the readings.
    pub spec: ReadingsSpec,
}

impl Store {
    pub fn encode(&self, alert: &str, episode: &Episode) -> Document {
        let Episode { id, state, run, .. } = episode;
        let (device, date) = (device_value(&self.spec, &episode.device), DateTime::from_millis);
        let events = episode
            .events
            .iter()
            .map(|(sequence, state)| doc! { "sequence": sequence, "state": state.name() });
        doc! {
            "_id": { "alert": alert, "device": &device, "id": id },
            "id": id,
            "alert": alert,
            "device": device,
            "state": state.name(),
            "since": date(run.since),
            "until": run.until.map(date),
            "confirmedAt": date(run.last),
            "events": Vec::from_iter(events),
        }
    }

    fn decode(&self, row: &Document, first_sequence: i64) -> Option<Episode> {
        let millis = |name| row.get_datetime(name).ok().map(|it| it.timestamp_millis());
        let state = |of: &Document| State::parse(of.get_str("state").ok()?);
        let event = |it: &Bson| {
            Some((it.as_document()?.get_i64("sequence").ok()?, state(it.as_document()?)?))
        };
        let device = row.get("device")?;
        let tuple = if self.spec.device_fields.len() > 1 {
            self.spec.device_tuple(device.as_document()?)
        } else {
            key::of(device)
        };
        Some(Episode {
            id: row.get_str("id").ok()?.into(),
            device: self.spec.shard_key.device_key(&tuple),
            state: state(row)?,
            run: Run {
                before: None,
                since: millis("since")?,
                last: millis("confirmedAt")?,
                until: millis("until"),
            },
            events: row
                .get_array("events")
                .ok()?
                .iter()
                .filter_map(event)
                .filter(|it| it.0 > first_sequence)
                .collect(),
        })
    }

    /// An episode's events after a sequence number.
    pub fn events<'a>(
        &'a self,
        alert: &'a str,
        episode: &'a Episode,
        after: i64,
    ) -> impl Iterator<Item = Event> + 'a {
        let text = |millis| DateTime::from_millis(millis).try_to_rfc3339_string().ok();
        episode.events.iter().filter(move |it| it.0 > after).map(move |&(sequence, state)| {
            let event = json!({
                "id": episode.id,
                "alert": alert,
                "device": device_value(&self.spec, &episode.device).into_relaxed_extjson(),
                "state": state.name(),
                "since": text(episode.run.since),
                "until": episode.run.until.filter(|_| state != State::Firing).and_then(text),
            });
            (sequence, event.to_string())
        })
    }

    pub async fn write(&self, epoch: u32, documents: Vec<Document>) -> Result<()> {
        let router = &self.queries.router;
        let collection = router.catalog().existing(&self.name)?.clone();
        Ok(data::write_output(router, &collection, epoch, documents).await?)
    }

    /// The first `limit` events after one sequence number, and through another.
    pub async fn read_events(
        &self,
        alert: &Alert,
        (after, through): (i64, i64),
        limit: usize,
    ) -> Result<Vec<Event>> {
        let within = doc! { "$gt": after, "$lte": through };
        let stages = vec![
            bson!({ "$match": { "events": { "$elemMatch": { "sequence": &within } } } }),
            bson!({ "$unwind": "$events" }),
            bson!({ "$match": { "events.sequence": within } }),
            bson!({ "$sort": { "events.sequence": 1 } }),
            bson!({ "$limit": limit as i64 }),
            bson!({ "$set": { "events": ["$events"] } }),
        ];
        let episodes = self.read_episodes(alert, None, stages).await?;
        Ok(episodes.iter().flat_map(|episode| self.events(&alert.name, episode, after)).collect())
    }

    /// The episodes, of some devices or all, that are not retracted and reach into a range of times.
    pub async fn read(
        &self,
        alert: &Alert,
        devices: Option<&[Vec<u8>]>,
        (from, last): (i64, i64),
    ) -> Result<Vec<Episode>> {
        let ends = bson!([{ "until": null }, { "until": { "$gte": DateTime::from_millis(from) } }]);
        let filter = bson!({ "$match": { "state": { "$ne": State::Retracted.name() }, "since": { "$lte": DateTime::from_millis(last) }, "$or": ends } });
        self.read_episodes(alert, devices, vec![filter]).await
    }

    /// The hours in which episodes begin.
    pub async fn hours(&self, alert: &Alert) -> Result<BTreeSet<Hour>> {
        let hour =
            bson!({ "$group": { "_id": { "$dateTrunc": { "date": "$since", "unit": "hour" } } } });
        let rows = self.rows(alert, None, vec![hour]).await?;
        Ok(rows
            .iter()
            .filter_map(|row| {
                Some(Hour::of(
                    row.get_datetime("_id").ok()?.timestamp_millis().saturating_mul(MILLI_NANOS),
                ))
            })
            .collect())
    }

    async fn read_episodes(
        &self,
        alert: &Alert,
        devices: Option<&[Vec<u8>]>,
        stages: Vec<Bson>,
    ) -> Result<Vec<Episode>> {
        let damaged = |row: &Document| {
            Error::internal(format!("{} has a document that is no episode: {row}", self.name))
        };
        let rows = self.rows(alert, devices, stages).await?;
        rows.iter()
            .map(|row| {
                self.decode(row, alert.progress.first_sequence.unwrap_or_default())
                    .ok_or_else(|| damaged(row))
            })
            .collect()
    }

    async fn rows(
        &self,
        alert: &Alert,
        devices: Option<&[Vec<u8>]>,
        mut stages: Vec<Bson>,
    ) -> Result<Vec<Document>> {
        let between = |low: Bson, high: Bson| {
            let id = |device, id| doc! { "alert": &alert.name, "device": device, "id": id };
            doc! { "_id": { "$gte": id(low, Bson::MinKey), "$lte": id(high, Bson::MaxKey) } }
        };
        let of_device = |device: &Vec<u8>| {
            between(device_value(&self.spec, device), device_value(&self.spec, device))
        };
        let ranges = devices.map_or_else(
            || vec![between(Bson::MinKey, Bson::MaxKey)],
            |it| it.iter().map(of_device).collect(),
        );
        stages.insert(0, bson!({ "$match": { "$or": ranges } }));
        let mut cursor =
            self.queries.open(&self.name, stages, &Variables::default(), OnExpired::Ignore).await?;
        Ok(read_batch(&mut cursor, usize::MAX).await?.unwrap_or_default())
    }
}
