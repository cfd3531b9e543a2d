//! What a user chooses about a job.

use std::time::Duration;

use bson::{Bson, DateTime};
use serde::{Deserialize, Serialize};
use sonde_cluster::Catalog;
use sonde_model::Namespace;

use super::Job;
use super::inputs::{Inputs, volatile_message};
use super::resampling::{self, Resampling};
use super::window::{Window, Windows};
use crate::error::{Result, bad};
use crate::output::Output;
use crate::plan::viewed;
use crate::{OnExpired, Queries, Request};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSettings {
    /// Whole days, or a part of one that divides it evenly.
    pub window: Duration,
    /// Calendar months, in place of `window`.
    #[serde(default)]
    pub months: Option<u32>,
    /// The pause between passes.
    pub refresh: Duration,
    /// Whose midnight the windows start from. `None` is UTC.
    pub timezone: Option<String>,
    /// Windows that ended longer ago than this are deleted, and not run.
    pub keep: Option<Duration>,
    /// `None` summarises each device.
    #[serde(with = "as_bson")]
    pub pipeline: Option<Vec<Bson>>,
}

impl Default for JobSettings {
    fn default() -> Self {
        let window = Duration::from_secs(3600);
        let refresh = Duration::from_secs(60);
        Self { window, months: None, refresh, timezone: None, keep: None, pipeline: None }
    }
}

impl JobSettings {
    const MIN_REFRESH: Duration = Duration::from_millis(100);

    pub(super) fn windows(&self) -> Result<Windows> {
        Windows::new(self.window, self.months, self.timezone.as_deref())
    }

    pub(super) fn resampling(&self) -> Result<Option<Resampling>> {
        Resampling::of(self.pipeline.as_deref().unwrap_or_default(), self.timezone.as_deref())
    }

    /// The stages for the time from `$$windowStart` up to `$$windowEnd`, which are `start` and `end`.
    pub(super) fn stages(
        &self,
        time_field: &str,
        (start, end): (DateTime, DateTime),
    ) -> Option<Vec<Bson>> {
        let mut stages = self.pipeline.clone()?;
        if !resampling::confine(&mut stages, self.timezone.as_deref()) {
            stages.insert(
                0,
                bson::bson!({ "$match": { time_field: { "$gte": start, "$lt": end } } }),
            );
        }
        Some(stages)
    }

    pub(super) async fn check(&self, from: &Namespace, queries: &Queries) -> Result<()> {
        let refuse = |message: &str| Err(bad(message));
        let window = self.windows()?.containing(0)?;
        if self.refresh < Self::MIN_REFRESH {
            return refuse("--refresh must be at least 100ms");
        } else if self.keep.is_some_and(|keep| keep.is_zero()) {
            return refuse("--keep must be more than zero; leave it out to keep everything");
        } else if self.pipeline.iter().flatten().any(|stage| Output::stage(stage).is_some()) {
            return refuse(
                "a job writes to --into by itself; remove $merge or $out from its pipeline",
            );
        }
        if let Some(request) = self.request(from, "time", window) {
            // The trial's window is of no real time, so it may have expired.
            let on_expired =
                if self.resampling()?.is_some() { OnExpired::Ignore } else { OnExpired::Job };
            queries.check(Request { on_expired, ..request }).await?;
        }
        if let Some(resampling) = self.resampling()? {
            resampling.check_fit(&self.windows()?)?;
        }
        // A pipeline that is too deep to store must be refused before its output is created.
        bson::serialize_to_vec(self).map(drop).map_err(|why| bad(why.to_string()))
    }

    pub(super) fn inputs(&self, from: &Namespace) -> Inputs {
        Inputs::of(self.pipeline.as_deref().unwrap_or_default(), from)
    }

    /// The collections whose data the rows are made from.
    pub(super) fn sources(&self, from: &Namespace) -> Vec<Namespace> {
        let looked_up = self.inputs(from).collections.into_iter();
        looked_up.map(|name| viewed(&name).unwrap_or(name)).chain([from.clone()]).collect()
    }

    /// Refuses a job whose rows could never be current: each run would give others, or each would
    /// call for another.
    pub(super) fn check_inputs(
        &self,
        from: &Namespace,
        into: &Namespace,
        catalog: &Catalog,
    ) -> Result<()> {
        let Inputs { collections: mut seen, volatile } = self.inputs(from);
        if let Some(what) = volatile {
            return Err(bad(volatile_message(what)));
        }
        let mut unvisited = Vec::from_iter(seen.iter().cloned());
        while let Some(name) = unvisited.pop() {
            if name == *into {
                let message = format!(
                    "the pipeline looks up the job's own output {into}, directly or through \
                     another job, so each run would call for another; give it another --into"
                );
                return Err(bad(message));
            } else if let Some(job) = catalog.records::<Job>().find(|job| job.into == name) {
                let further = job.settings.inputs(&job.from).collections;
                unvisited.extend(further.into_iter().filter(|name| seen.insert(name.clone())));
            }
        }
        Ok(())
    }

    /// The query for one window, if the job has a pipeline.
    pub(super) fn request(
        &self,
        from: &Namespace,
        time_field: &str,
        window: Window,
    ) -> Option<Request> {
        let (start, end) = window.dates();
        let mut request = Request::new(from.clone(), self.stages(time_field, (start, end))?);
        request.variables = bson::doc! { "windowStart": start, "windowEnd": end };
        request.on_expired = OnExpired::Job;
        Some(request)
    }
}

/// A pipeline is kept as bytes, since serde would read an operator like `$regex` as Extended JSON.
mod as_bson {
    use bson::{Binary, Bson, spec::BinarySubtype};
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
    use sonde_model::value;

    pub fn serialize<S: Serializer>(stages: &Option<Vec<Bson>>, to: S) -> Result<S::Ok, S::Error> {
        let bytes = stages.clone().map(|stages| value::to_bytes(&Bson::Array(stages)));
        let bytes = bytes.transpose().map_err(ser::Error::custom)?;
        bytes.iter().try_for_each(|bytes| value::check(bytes)).map_err(ser::Error::custom)?;
        bytes.map(|bytes| Binary { subtype: BinarySubtype::Generic, bytes }).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<Bson>>, D::Error> {
        match Option::<Binary>::deserialize(from)?.map(|binary| value::from_bytes(&binary.bytes)) {
            None => Ok(None),
            Some(Some(Bson::Array(stages))) => Ok(Some(stages)),
            Some(_) => Err(de::Error::custom("a job's pipeline is damaged")),
        }
    }
}
