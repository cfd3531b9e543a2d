//! A source's status, put together from what each node's member says.

use std::collections::BTreeMap;
use std::sync::Weak;

use serde::{Deserialize, Serialize};
use sonde_cluster::Catalog;
use sonde_model::Namespace;

use crate::source::health::Component;
use crate::source::member::{BROKER_TIMEOUT, Lag, Member};
use crate::source::progress::{Counters, Partitions, Progress, ProgressMap, TopicPartition};
use crate::source::record::Source;
use crate::source::settings::SourceSettings;
use crate::source::stall::Stall;
use crate::source::web;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceState {
    /// No node has joined its consumer group, or subscribed, yet.
    Starting,
    Running,
    /// For the broker, the topic, the schema registry or storage, on some node; at a corrupt batch;
    /// or for room for dead letters.
    Waiting,
    /// By the user.
    Paused,
}

impl SourceState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Paused => "paused",
        }
    }
}

#[derive(Clone, Debug)]
pub struct SourceConsumer {
    /// The node's address.
    pub node: String,
    /// The numbers of its partitions. With a pattern, a number may repeat.
    pub partitions: Vec<i32>,
}

/// A partition that exists, or that the source has counted messages of.
#[derive(Clone, Debug)]
pub struct SourcePartition {
    pub topic: String,
    pub partition: i32,
    /// The address of the node that reads it.
    pub node: Option<String>,
    pub lag: Option<u64>,
    /// The first offset that is not yet stored.
    pub next: i64,
    pub counters: Counters,
}

#[derive(Clone, Debug)]
pub struct SourceStatus {
    pub name: String,
    pub collection: Namespace,
    pub brokers: String,
    pub topic: String,
    pub group: String,
    /// The `-X` settings, with secrets masked.
    pub properties: Vec<(String, String)>,
    pub start: Option<String>,
    /// As JSON.
    pub pipeline: Option<String>,
    /// With its credentials masked.
    pub schema_registry: Option<String>,
    pub state: SourceState,
    /// What it is waiting for. An open transaction or a slow broker is named here too, though the
    /// source runs.
    pub error: Option<String>,
    /// The nodes that answered, and have joined the group.
    pub consumers: Vec<SourceConsumer>,
    /// Messages not yet durable. `None` if the broker did not say.
    pub lag: Option<u64>,
    pub counters: Counters,
    pub partitions: Vec<SourcePartition>,
}

/// One member's view of its source.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub source: u32,
    partitions: Option<Partitions>,
    error: Option<String>,
    pub stalls: Vec<Stall>,
    lags: Option<Vec<Lag>>,
    /// Whether the broker was asked for them, and gave no answer.
    #[serde(default)]
    is_unanswered: bool,
    /// It includes the commits that the lag counts from, so it is complete whenever that is 0.
    pub progress: Vec<(TopicPartition, Progress)>,
}

impl Report {
    /// It asks the broker, and blocks briefly.
    pub(super) fn of(member: &Member) -> Self {
        let health = &member.health;
        let probe = member.lag_probe.get().and_then(Weak::upgrade);
        let mut progress = member.entry.progress();
        let answer = probe.map(|it| it.lags(&member.label, &mut progress));
        let is_unanswered = matches!(answer, Some(Err(None)));
        let (lags, error) = match answer {
            Some(Ok(lags)) => {
                health.clear(&[Component::Broker]);
                (Some(lags), health.error())
            }
            Some(Err(None)) | None => (None, health.error()),
            Some(Err(missing)) => (None, missing),
        };
        let partitions = health.partitions.lock().clone();
        let stalls = health.stalls.lock().clone();
        let progress = progress.0.into_iter().collect();
        Self { source: member.source.id, partitions, error, stalls, lags, is_unanswered, progress }
    }
}

/// `answers` has each answering node's address and reports, in the order of the catalog.
pub(super) fn describe(
    catalog: &Catalog,
    source: &Source,
    answers: &[(&str, Vec<Report>)],
) -> SourceStatus {
    let reports = Vec::from_iter(answers.iter().filter_map(|(node, reports)| {
        Some((*node, reports.iter().find(|report| report.source == source.id)?))
    }));
    let joined = || reports.iter().filter_map(|(node, it)| Some((*node, it.partitions.as_ref()?)));
    let consumers = Vec::from_iter(joined().map(|(node, held)| SourceConsumer {
        node: node.into(),
        partitions: held.iter().map(|key| key.partition).collect(),
    }));
    let lags = reports.iter().find_map(|(_, report)| report.lags.as_ref());
    let mut progress = ProgressMap::from_document(&source.progress);
    progress.merge(reports.iter().flat_map(|(_, report)| report.progress.iter().cloned()));

    let mut lag_by_key = BTreeMap::from_iter(progress.0.keys().map(|key| (key, None)));
    lag_by_key.extend(lags.into_iter().flatten().map(|lag| (&lag.key, Some(lag.messages))));
    let partitions = lag_by_key.into_iter().map(|(key, lag)| SourcePartition {
        topic: key.topic.clone(),
        partition: key.partition,
        node: joined().rfind(|(_, held)| held.contains(key)).map(|(node, _)| node.into()),
        lag,
        next: progress.0.get(key).map_or(0, |it| it.next),
        counters: progress.0.get(key).map(|it| it.counters).unwrap_or_default(),
    });
    let mut counters = Counters::default();
    progress.0.values().for_each(|it| counters += it.counters);

    let error = reports.iter().find_map(|(node, report)| Some((node, report.error.as_ref()?)));
    let mut causes = match error {
        Some((_, why)) if catalog.nodes.len() == 1 => vec![why.clone()],
        Some((node, why)) => vec![format!("on {node}: {why}")],
        None if answers.is_empty() => {
            vec!["no node with data answers; see `sonde node list`".into()]
        }
        None => Vec::new(),
    };
    causes.extend(Stall::describe_all(reports.iter().flat_map(|(_, it)| &it.stalls), source));
    let state = match causes.first() {
        _ if source.is_paused => SourceState::Paused,
        Some(_) => SourceState::Waiting,
        None if consumers.is_empty() => SourceState::Starting,
        None => SourceState::Running,
    };
    // One slow answer is no state to alert on. The consumer reports a broker that stays silent.
    let is_unanswered = lags.is_none() && reports.iter().any(|(_, it)| it.is_unanswered);
    if is_unanswered && state == SourceState::Running {
        causes.push(format!(
            "the broker did not answer within {BROKER_TIMEOUT:?}; check that it runs"
        ));
    }
    // A healthy transactional producer nearly always has one open, so that is no state to alert on.
    causes.extend(lags.and_then(|lags| describe_transactions(lags)));

    let settings = SourceSettings::from_document(&source.settings);
    SourceStatus {
        name: source.name.clone(),
        collection: source.collection.clone(),
        group: settings.group(&catalog.cluster_id, source.id),
        properties: settings.masked_properties(),
        schema_registry: settings.schema_registry.as_deref().map(web::masked),
        start: settings.start,
        brokers: web::masked(&settings.brokers),
        pipeline: settings.pipeline,
        topic: settings.topic,
        state,
        error: (!causes.is_empty()).then(|| causes.join(". Also, ")),
        consumers,
        lag: lags.map(|lags| lags.iter().map(|it| it.messages).sum()),
        counters,
        partitions: partitions.collect(),
    }
}

/// Says how much of the lag is behind open transactions, if any is.
fn describe_transactions(lags: &[Lag]) -> Option<String> {
    let held = Vec::from_iter(lags.iter().filter_map(|lag| Some((lag, lag.open_transaction?))));
    let (Lag { key: TopicPartition { topic, partition }, .. }, offset) = held.first()?;
    let messages: u64 = held.iter().map(|(lag, _)| lag.messages).sum();
    let others = if held.len() > 1 { ", and in other partitions" } else { "" };
    Some(format!(
        "a lag of {messages} is behind an open transaction, at offset {offset} of partition \
         {partition} of {topic}{others}; it is read once the producer commits or aborts, and \
         `kafka-transactions.sh find-hanging` finds one that never will"
    ))
}
