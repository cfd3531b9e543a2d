//! Conversions between messages and what they describe.

use bson::Bson;
use sonde_cluster::{Collection, DataStats, GroupStatus, MemberStatus, NodeStatus, ShardStatus};
use sonde_ingest::{Counters, SourcePartition, SourceSettings, SourceStatus};
use sonde_model::{Expiry, Hour, MILLI_NANOS, Namespace, ReadingsSpec, RetentionChange};

use crate::documents::to_json;
use crate::operations::{
    CollectionOptions, CollectionStatus, Error, Kind, Result, shard_key_warning,
};
use crate::v1;

pub fn namespace(name: &str) -> Result<Namespace> {
    Ok(name.parse()?)
}

pub fn all<T, Message: From<T>>(items: Vec<T>) -> Vec<Message> {
    items.into_iter().map(Message::from).collect()
}

impl From<sonde_cluster::WriteConcern> for v1::WriteConcern {
    fn from(concern: sonde_cluster::WriteConcern) -> Self {
        match concern {
            sonde_cluster::WriteConcern::Majority => Self::Majority,
            sonde_cluster::WriteConcern::All => Self::All,
        }
    }
}

impl TryFrom<v1::CollectionOptions> for CollectionOptions {
    type Error = Error;

    fn try_from(options: v1::CollectionOptions) -> Result<Self> {
        let given = |text: String| Some(text).filter(|text| !text.is_empty());
        let shard_key = given(options.shard_key_json).map(|text| {
            let Ok(Bson::Document(key)) = sonde_ingest::parse_json(&text) else {
                return Err(Kind::Invalid.error(
                    r#"the shard key is not a JSON object; write it like {"deviceId": "hashed"}"#,
                ));
            };
            Ok(key)
        });
        let precision = given(options.precision).map(|unit| unit.parse());
        Ok(Self {
            plain: options.plain,
            device_fields: options.device_fields,
            time_field: given(options.time_field),
            shard_key: shard_key.transpose()?,
            precision: precision.transpose().map_err(|why: String| Kind::Invalid.error(why))?,
            on_conflict: given(options.on_conflict).map(|rule| rule.parse()).transpose()?,
            optional_device: options.optional_device,
            keep: RetentionChange {
                raw: Some(options.keep_raw_millis).filter(|&millis| millis > 0),
                summaries: Some(options.keep_summaries_millis).filter(|&millis| millis > 0),
            },
        })
    }
}

impl From<Option<&ReadingsSpec>> for v1::CollectionOptions {
    fn from(spec: Option<&ReadingsSpec>) -> Self {
        let Some(spec) = spec else { return Self { plain: true, ..Self::default() } };
        Self {
            plain: false,
            device_fields: spec.device_fields.clone(),
            time_field: spec.time_field.clone(),
            shard_key_json: to_json(spec.shard_key_document(), false),
            precision: spec.precision.name().into(),
            on_conflict: spec.on_conflict.name().into(),
            optional_device: spec.is_device_optional,
            keep_raw_millis: spec.retention.raw.unwrap_or_default(),
            keep_summaries_millis: spec.retention.summaries.unwrap_or_default(),
        }
    }
}

impl From<&Collection> for v1::Collection {
    fn from(collection: &Collection) -> Self {
        let Expiry { raw, summaries } = collection.retention().expiry;
        let millis = |hour: Hour| (hour != Expiry::NONE.raw).then(|| hour.start() / MILLI_NANOS);
        Self {
            name: collection.name.to_string(),
            id: collection.id.0,
            options: Some(collection.spec.as_ref().into()),
            chunks: collection.chunks.as_ref().map_or(0, |map| map.chunks().len() as u32),
            warning: collection.spec.as_ref().and_then(shard_key_warning),
            keeps_key_order: collection.spec.as_ref().is_some_and(|spec| spec.keeps_key_order),
            raw_from_millis: millis(raw),
            summaries_from_millis: millis(summaries),
        }
    }
}

impl From<DataStats> for v1::Tally {
    fn from(DataStats { readings, documents, bytes, disk_bytes, overwrites }: DataStats) -> Self {
        Self { readings, documents, bytes, disk_bytes, overwrites }
    }
}

impl From<CollectionStatus> for v1::CollectionStatus {
    fn from(CollectionStatus { collection, tally }: CollectionStatus) -> Self {
        Self { collection: Some(collection.as_ref().into()), tally: Some(tally.into()) }
    }
}

impl From<NodeStatus> for v1::NodeStatus {
    fn from(NodeStatus { record, is_up, version, replicas, primaries, .. }: NodeStatus) -> Self {
        Self {
            id: record.id.0,
            address: record.address,
            up: is_up,
            version,
            zone: record.zone,
            replicas: replicas as u32,
            primaries: primaries as u32,
            leaving: record.is_leaving,
        }
    }
}

impl From<GroupStatus> for v1::ReplicaSet {
    fn from(group: GroupStatus) -> Self {
        let replica = |MemberStatus { address, role, lag, fault, .. }| v1::ReplicaStatus {
            address,
            role: role.name().into(),
            lag,
            error: fault,
        };
        Self {
            term: group.term,
            primary: group.primary().map(|primary| primary.address.clone()),
            members: group.voters().map(|voter| voter.address.clone()).collect(),
            replicas: group.members.into_iter().map(replica).collect(),
        }
    }
}

impl From<ShardStatus> for v1::ShardStatus {
    fn from(shard: ShardStatus) -> Self {
        let mut total = DataStats::default();
        shard.collections.into_iter().for_each(|(_, tally)| total += tally);
        Self {
            id: shard.id.0,
            zone: shard.zone,
            replica_set: Some(shard.group.into()),
            chunks: shard.chunks as u32,
            tally: Some(total.into()),
            writes: shard.writes,
            draining: shard.is_draining,
        }
    }
}

impl TryFrom<&v1::AddSourceRequest> for SourceSettings {
    type Error = Error;

    fn try_from(source: &v1::AddSourceRequest) -> Result<Self> {
        let properties = source.properties.iter().map(|it| (it.key.clone(), it.value.clone()));
        let time_unit = source.time_unit.as_deref().map(str::parse).transpose();
        Ok(Self {
            brokers: source.brokers.clone(),
            topic: source.topic.clone(),
            properties: properties.collect(),
            start: source.start.clone(),
            positions: Vec::new(),
            schema_registry: source.schema_registry.clone(),
            schema_registry_ca: source.schema_registry_ca.clone(),
            unwind: source.unwind.clone(),
            time_unit: time_unit.map_err(|why: String| Kind::Invalid.error(why))?,
            timezone: source.timezone.clone(),
        })
    }
}

impl From<SourcePartition> for v1::SourcePartition {
    fn from(status: SourcePartition) -> Self {
        let SourcePartition { topic, partition, node, lag, counters } = status;
        let Counters { stored, rejected, skipped, missed, .. } = counters;
        Self { topic, partition, node, lag, stored, rejected, skipped, missed }
    }
}

impl From<SourceStatus> for v1::SourceStatus {
    fn from(source: SourceStatus) -> Self {
        let properties = source.properties.into_iter();
        let consumers = source.consumers.into_iter();
        Self {
            name: source.name,
            collection: source.collection.to_string(),
            brokers: source.brokers,
            topic: source.topic,
            group: source.group,
            properties: properties.map(|(key, value)| v1::Property { key, value }).collect(),
            state: source.state.name().into(),
            error: source.error,
            consumers: consumers
                .map(|it| v1::SourceConsumer { node: it.node, partitions: it.partitions })
                .collect(),
            lag: source.lag,
            stored: source.counters.stored,
            rejected: source.counters.rejected,
            skipped: source.counters.skipped,
            device_from_key: source.counters.device_from_key,
            time_from_record: source.counters.time_from_record,
            missed: source.counters.missed,
            corrupt: source.counters.corrupt,
            partitions: all(source.partitions),
            start: source.start,
            schema_registry: source.schema_registry,
        }
    }
}

impl From<sonde_query::JobStatus> for v1::JobStatus {
    fn from(job: sonde_query::JobStatus) -> Self {
        let millis =
            |duration: std::time::Duration| duration.as_millis().min(i64::MAX as u128) as u64;
        let as_json = |stages| Bson::Array(stages).into_relaxed_extjson().to_string();
        Self {
            name: job.name,
            from: job.from.to_string(),
            into: job.into.to_string(),
            window_millis: millis(job.settings.window),
            refresh_millis: millis(job.settings.refresh),
            timezone: job.settings.timezone,
            keep_millis: job.settings.keep.map(millis),
            pipeline_json: job.settings.pipeline.map(as_json),
            pending_windows: job.pending_windows,
            stale_millis: millis(job.stale),
            windows_run: job.windows_run,
            last_error: job.last_error,
            frozen_before_millis: job.frozen_before.map(|time| time.timestamp_millis()),
            node: job.node,
        }
    }
}

impl v1::CollectionOptions {
    pub(crate) fn plain() -> Self {
        Self { plain: true, ..Self::default() }
    }

    /// The spec of a new collection: `None` for a plain one.
    pub(crate) fn spec(&self) -> Result<Option<ReadingsSpec>> {
        CollectionOptions::try_from(self.clone())?.spec()
    }
}

impl v1::Collection {
    /// Its spec, with the server's watermarks of expiry and not those of this machine's clock.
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
