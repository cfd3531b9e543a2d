//! The state of collections, nodes, sources, jobs and backups, as messages.

use bson::Bson;
use sonde_backup::Schedule;
use sonde_cluster::backup::Contents;
use sonde_cluster::{Collection, DataStats, GroupStatus, MemberStatus, NodeStatus, ShardStatus};
use sonde_ingest::{Counters, SourcePartition, SourceStatus};
use sonde_model::{Expiry, Hour, KeyRange, MILLI_NANOS, ReadingsSpec, ShardKey};

use crate::documents::to_json;
use crate::v1;

impl v1::KeyRange {
    pub(crate) fn of(collection: &Collection, range: &KeyRange) -> Self {
        let json = |point| to_json(collection.bound(point), false);
        Self { min_json: json(&range.min), max_json: json(&range.max) }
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
            sort_fields: spec.sorts_fields,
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

/// Warns of a key that only grows.
fn shard_key_warning(spec: &ReadingsSpec) -> Option<String> {
    let spelled =
        |shard_key| to_json(ReadingsSpec { shard_key, ..spec.clone() }.shard_key_document(), false);
    (spec.shard_key == ShardKey::Time && !spec.device_fields.is_empty()).then(|| {
        format!(
            "the shard key {} only grows, so all new readings go to one shard however many there \
             are. Unless it is to keep old data in a zone, use {} (the default) or {}",
            spelled(ShardKey::Time),
            spelled(ShardKey::DeviceAndTime),
            spelled(ShardKey::HashedDevice)
        )
    })
}

impl From<DataStats> for v1::Tally {
    fn from(DataStats { readings, documents, bytes, disk_bytes, overwrites }: DataStats) -> Self {
        Self { readings, documents, bytes, disk_bytes, overwrites }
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
            rack: record.rack,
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
            uncounted: shard.uncounted,
        }
    }
}

impl From<SourcePartition> for v1::SourcePartition {
    fn from(status: SourcePartition) -> Self {
        let SourcePartition { topic, partition, node, lag, counters, .. } = status;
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
            partitions: source.partitions.into_iter().map(Into::into).collect(),
            start: source.start,
            pipeline_json: source.pipeline,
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
            window_millis: job.settings.months.map_or(millis(job.settings.window), |_| 0),
            window_months: job.settings.months,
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

impl From<sonde_query::AlertStatus> for v1::AlertStatus {
    fn from(status: sonde_query::AlertStatus) -> Self {
        let sonde_query::Alert { name, from, rule, webhook, .. } = status.alert;
        let (when, millis) = (rule.when(), rule.duration.as_millis() as u64);
        Self {
            name,
            from: from.to_string(),
            for_millis: (when.is_some() && millis > 0).then_some(millis),
            silent_millis: when.is_none().then_some(millis),
            when_json: when.map(|when| to_json(when, false)),
            webhook: webhook.as_deref().map(crate::webhook::masked),
            node: status.node,
            firing: status.firing,
            current: status.is_current,
            last_error: status.last_error,
            webhook_error: status.webhook_error,
        }
    }
}

impl From<Contents> for v1::BackupContents {
    fn from(Contents { format, cluster_id, taken_at }: Contents) -> Self {
        Self { format, cluster_id, taken_millis: taken_at.timestamp_millis() }
    }
}

impl From<v1::BackupContents> for Contents {
    fn from(v1::BackupContents { format, cluster_id, taken_millis }: v1::BackupContents) -> Self {
        Self { format, cluster_id, taken_at: bson::DateTime::from_millis(taken_millis) }
    }
}

impl From<&Schedule> for v1::BackupSchedule {
    fn from(schedule: &Schedule) -> Self {
        Self {
            store: schedule.store.clone(),
            every: schedule.every_millis as u64,
            keep_newest: schedule.keep.map(Into::into),
            last_good: schedule.progress.last_good.and_then(|it| it.try_to_rfc3339_string().ok()),
            age_seconds: schedule.age_millis().map(|millis| millis as u64 / 1000),
            error: schedule.progress.failure.clone().map(|failure| failure.1),
        }
    }
}
