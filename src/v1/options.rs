//! Converts the options in `v1` messages to the other crates' types. An empty field is not given.
//!
//! A query's options are also read in `http/query.rs` and `mongo/reads.rs`.

use std::time::Duration;

use bson::{Bson, Document};
use sonde_cluster::{Collection, clock};
use sonde_ingest::{ImportOptions, ReplayOptions, SourceSettings};
use sonde_model::{
    Expiry, Hour, MILLI_NANOS, OnConflict, Precision, ReadingsSpec, Retention, RetentionChange,
};
use sonde_query::{JobSettings, OnExpired, Request, Rule};

use crate::documents::{from_bson, json_object};
use crate::error::{Error, Kind, Result, refuse};
use crate::v1;
use crate::v1::aggregate_request::Pipeline;

const PIPELINE: &str = r#"[{"$match": {"deviceId": "a"}}, {"$count": "n"}]"#;

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn time_unit(name: Option<&str>) -> Result<Option<Precision>> {
    name.map(str::parse).transpose().map_err(|why| Kind::Invalid.error(why))
}

fn pipeline(json: &str) -> Result<Vec<Bson>> {
    Request::check_text(json)?;
    let why = match sonde_ingest::parse_json(json) {
        Ok(Bson::Array(stages)) => return Ok(stages),
        Ok(_) => "the pipeline must be an array of stages".into(),
        Err(error) => format!("cannot read the pipeline: {error}"),
    };
    refuse!(Kind::Invalid, "{why}; write it like {PIPELINE}")
}

impl v1::CollectionOptions {
    pub(crate) fn plain() -> Self {
        Self { plain: true, ..Self::default() }
    }

    /// The spec of a new collection: `None` for a plain one.
    pub(crate) fn spec(&self) -> Result<Option<ReadingsSpec>> {
        if self.plain && self.describes_readings() {
            refuse!(
                Kind::Invalid,
                "a plain collection has no device field, time field, shard key, precision, conflict \
                 rule or retention; leave them out"
            );
        } else if self.plain {
            return Ok(None);
        }
        let new = match self.optional_device {
            true => ReadingsSpec::with_optional_device,
            false => ReadingsSpec::new,
        };
        let spec = new(
            self.device_fields.clone(),
            given(&self.time_field).map(String::from),
            self.shard_key()?.as_ref(),
            time_unit(given(&self.precision))?.unwrap_or_default(),
        )?;
        let retention = Retention::default().with(self.keep())?.at(clock::now());
        let on_conflict = self.conflict_rule()?.unwrap_or_default();
        Ok(Some(ReadingsSpec { retention, on_conflict, sorts_fields: self.sort_fields, ..spec }))
    }

    /// Refuses an existing collection that is not what the caller described.
    pub(crate) fn check(&self, collection: &Collection) -> Result<()> {
        let difference = match &collection.spec {
            Some(spec) => self.difference(spec)?,
            None => self.describes_readings().then(|| "is plain, with no device or time".into()),
        };
        let Some(difference) = difference else { return Ok(()) };
        let remedy = "leave that option out, or use another collection";
        refuse!(Kind::Conflict, "{} exists and {difference}; {remedy}", collection.name)
    }

    fn difference(&self, spec: &ReadingsSpec) -> Result<Option<String>> {
        let shard_key = spec.shard_key_document();
        let is_other_key = |key| sonde_model::order::compare_documents(&key, &shard_key).is_ne();
        Ok(Some(if self.plain {
            "holds readings, so it is not plain".into()
        } else if !self.device_fields.is_empty() && self.device_fields != spec.device_fields {
            format!("its device field is {}", spec.device_fields.join(", "))
        } else if given(&self.time_field).is_some_and(|field| field != spec.time_field) {
            format!("its time field is {}", spec.time_field)
        } else if self.shard_key()?.is_some_and(is_other_key) {
            format!("its shard key is {shard_key}")
        } else if time_unit(given(&self.precision))?.is_some_and(|unit| unit != spec.precision) {
            format!("its precision is {}", spec.precision.name())
        } else if self.conflict_rule()?.is_some_and(|rule| rule != spec.on_conflict) {
            format!("its conflict rule is {}", spec.on_conflict.name())
        } else if spec.retention.with(self.keep()).ok() != Some(spec.retention) {
            "has another retention, which `sonde collection set` changes".into()
        } else {
            return Ok(None);
        }))
    }

    fn describes_readings(&self) -> bool {
        *self != Self { plain: self.plain, ..Self::default() }
    }

    fn shard_key(&self) -> Result<Option<Document>> {
        let read = |json| json_object("the shard key", json, r#"{"deviceId": "hashed"}"#);
        given(&self.shard_key_json).map(read).transpose()
    }

    fn conflict_rule(&self) -> Result<Option<OnConflict>> {
        Ok(given(&self.on_conflict).map(str::parse).transpose()?)
    }

    fn keep(&self) -> RetentionChange {
        let given = |millis| Some(millis).filter(|&millis| millis > 0);
        RetentionChange {
            raw: given(self.keep_raw_millis),
            summaries: given(self.keep_summaries_millis),
        }
    }
}

impl v1::Collection {
    /// The collection's spec, with the server's expiry watermarks and not this machine's.
    pub(crate) fn spec(&self) -> Result<Option<ReadingsSpec>> {
        let Some(mut spec) = self.options.clone().unwrap_or_default().spec()? else {
            return Ok(None);
        };
        let hour = |millis: Option<i64>| {
            millis.map_or(Expiry::NONE.raw, |millis| Hour::of(millis.saturating_mul(MILLI_NANOS)))
        };
        spec.retention.expiry =
            Expiry { raw: hour(self.raw_from_millis), summaries: hour(self.summaries_from_millis) };
        spec.keeps_key_order = self.keeps_key_order;
        Ok(Some(spec))
    }
}

impl From<sonde_cluster::WriteConcern> for v1::WriteConcern {
    fn from(concern: sonde_cluster::WriteConcern) -> Self {
        match concern {
            sonde_cluster::WriteConcern::Majority => Self::Majority,
            sonde_cluster::WriteConcern::All => Self::All,
        }
    }
}

impl TryFrom<&v1::ImportRequest> for ImportOptions {
    type Error = Error;

    fn try_from(import: &v1::ImportRequest) -> Result<Self> {
        let mut options = Self::default();
        import.options.iter().try_for_each(|flag| options.set(&flag.key, &flag.value))?;
        Ok(options)
    }
}

impl TryFrom<&v1::AddSourceRequest> for SourceSettings {
    type Error = Error;

    fn try_from(source: &v1::AddSourceRequest) -> Result<Self> {
        let properties = source.properties.iter().map(|it| (it.key.clone(), it.value.clone()));
        Ok(Self {
            brokers: source.brokers.clone(),
            topic: source.topic.clone(),
            properties: properties.collect(),
            start: source.start.clone(),
            positions: Vec::new(),
            schema_registry: source.schema_registry.clone(),
            schema_registry_ca: source.schema_registry_ca.clone(),
            unwind: source.unwind.clone(),
            time_unit: time_unit(source.time_unit.as_deref())?,
            timezone: source.timezone.clone(),
            pipeline: source.pipeline_json.clone(),
            proto: source.proto.as_deref().map(Vec::from),
            proto_message: source.proto_message.clone(),
            device_level: source.device_level,
        })
    }
}

impl TryFrom<v1::ReplayDeadLettersRequest> for ReplayOptions {
    type Error = Error;

    fn try_from(replay: v1::ReplayDeadLettersRequest) -> Result<Self> {
        Ok(Self {
            device_fields: replay.device_fields,
            time_field: replay.time_field,
            timezone: replay.timezone,
            time_unit: time_unit(replay.time_unit.as_deref())?,
            unwind: replay.unwind,
            keeps_id: replay.keep_id,
            is_partial: replay.partial,
        })
    }
}

impl TryFrom<&v1::CreateJobRequest> for JobSettings {
    type Error = Error;

    fn try_from(job: &v1::CreateJobRequest) -> Result<Self> {
        let usual = Self::default();
        Ok(Self {
            window: duration(job.window_millis).unwrap_or(usual.window),
            months: job.window_months,
            refresh: duration(job.refresh_millis).unwrap_or(usual.refresh),
            timezone: job.timezone.clone(),
            keep: job.keep_millis.map(Duration::from_millis),
            pipeline: job.pipeline_json.as_deref().map(pipeline).transpose()?,
        })
    }
}

impl TryFrom<&v1::CreateAlertRequest> for Rule {
    type Error = Error;

    fn try_from(alert: &v1::CreateAlertRequest) -> Result<Self> {
        match (&alert.when_json, alert.for_millis, alert.silent_millis) {
            (Some(when), millis, None) => {
                let when = json_object("--when", when, r#"{"temperature": {"$gt": -15}}"#)?;
                Ok(Self::threshold(when, Duration::from_millis(millis))?)
            }
            (None, 0, Some(millis)) => Ok(Self::silence(Duration::from_millis(millis))),
            _ => refuse!(
                Kind::Invalid,
                "an alert has either --when, perhaps with --for, or --silent"
            ),
        }
    }
}

impl TryFrom<v1::AggregateRequest> for Request {
    type Error = Error;

    fn try_from(request: v1::AggregateRequest) -> Result<Self> {
        let stages = match request.pipeline {
            Some(Pipeline::PipelineJson(json)) => pipeline(&json)?,
            Some(Pipeline::PipelineBson(bytes)) => {
                let stages = from_bson(&bytes).map_err(|why| {
                    let remedy = "send the stages as BSON documents, one after another";
                    Kind::Invalid.error(format!("cannot read the pipeline: {why}; {remedy}"))
                })?;
                stages.into_iter().map(Bson::Document).collect()
            }
            None => {
                refuse!(Kind::Invalid, "the request has no pipeline_json; write it like {PIPELINE}")
            }
        };
        let mut query = Self::new(request.collection.parse()?, stages);
        query.variables = json_object("let", &request.let_json, r#"{"limit": 60}"#)?;
        query.timeout = duration(request.timeout_millis);
        query.snaps = request.snap;
        if request.ignore_expired {
            query.on_expired = OnExpired::Ignore;
        }
        query.encodes = request.encoding == i32::from(v1::Encoding::Bson);
        query.read_from = match v1::ReadFrom::try_from(request.read) {
            Ok(v1::ReadFrom::Secondary) => sonde_cluster::ReadFrom::Secondary,
            Ok(_) => sonde_cluster::ReadFrom::Primary,
            Err(_) => refuse!(Kind::Invalid, "read is unknown; use PRIMARY or SECONDARY"),
        };
        Ok(query)
    }
}

fn duration(millis: u64) -> Option<Duration> {
    (millis > 0).then(|| Duration::from_millis(millis))
}
