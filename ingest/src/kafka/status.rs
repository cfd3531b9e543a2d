//! A source's status, put together from what each node's member says.

use std::collections::BTreeMap;
use std::sync::Weak;

use serde::{Deserialize, Serialize};
use sonde_cluster::Catalog;
use sonde_model::Namespace;

use super::SourceSettings;
use super::health::Trouble;
use super::lookout::Lag;
use super::member::Member;
use super::progress::{Counters, Furthest, Progress};
use super::stalls::{Skip, Stall, TopicOffset};
use super::topic::{Partitions, Unanswered};
use crate::Source;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceState {
    /// No node has joined its consumer group yet.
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
    /// Its address.
    pub node: String,
    /// Of all the source's topics, so with a pattern a number may repeat.
    pub partitions: Vec<i32>,
}

/// One that exists, or that the source has counted messages of.
#[derive(Clone, Debug)]
pub struct SourcePartition {
    pub topic: String,
    pub partition: i32,
    /// The address of the node that reads it.
    pub node: Option<String>,
    pub lag: Option<u64>,
    pub stored: u64,
    pub rejected: u64,
    pub skipped: u64,
    pub missed: u64,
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
    /// With its credentials masked.
    pub schema_registry: Option<String>,
    pub state: SourceState,
    /// What it is waiting for. An open transaction is named here too, though the source runs.
    pub error: Option<String>,
    /// The nodes that answered, and have joined the group.
    pub consumers: Vec<SourceConsumer>,
    /// Messages not yet durable. `None` if the broker did not say.
    pub lag: Option<u64>,
    /// Readings.
    pub stored: u64,
    /// Dead letters.
    pub rejected: u64,
    /// Messages with nothing in them, such as tombstones.
    pub skipped: u64,
    /// Messages that aged out before they were read.
    pub missed: u64,
    /// Messages in corrupt batches that the user skipped.
    pub corrupt: u64,
    pub device_from_key: u64,
    pub time_from_record: u64,
    pub partitions: Vec<SourcePartition>,
}

/// One member's view.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub source: u32,
    partitions: Option<Partitions>,
    error: Option<String>,
    stalls: Vec<Stall>,
    lags: Option<Vec<Lag>>,
    /// It includes the commits that the lag counts from, so it is whole whenever that is 0.
    progress: Furthest,
}

impl Report {
    /// It asks the broker, and blocks briefly.
    pub(super) fn of(member: &Member) -> Self {
        let Member { health, ledger, source, .. } = member;
        let (lookout, mut progress) =
            (member.lookout.get().and_then(Weak::upgrade), ledger.known());
        let (lags, error) = match lookout.map(|lookout| lookout.lags(&mut progress)) {
            Some(Ok(lags)) => {
                health.clear(&[Trouble::Broker]);
                (Some(lags), health.trouble())
            }
            Some(Err(missing @ (Unanswered::NoTopic(_) | Unanswered::NoMatch(_)))) => {
                (None, Some(missing.to_string()))
            }
            _ => (None, health.trouble()),
        };
        let (partitions, stalls) = (health.partitions(), health.stalls());
        Self { source: source.id, partitions, error, stalls, lags, progress }
    }

    pub(super) fn is_stalled(&self, at: &TopicOffset) -> bool {
        self.stalls.iter().any(|stall| stall.is_corrupt_at(at))
    }

    pub(super) fn has_done(&self, Skip { at, resume_at }: &Skip) -> bool {
        let progress = self.progress.get(&at.topic, at.partition);
        progress.is_some_and(|progress| progress.next() >= *resume_at)
    }
}

/// `answers` has each answering node's address and reports, in the order of the catalog.
pub(super) fn describe(
    catalog: &Catalog,
    source: &Source,
    answers: &[(&str, Vec<Report>)],
) -> SourceStatus {
    let reports = answers.iter().filter_map(|(node, reports)| {
        Some((*node, reports.iter().find(|report| report.source == source.id)?))
    });
    let settings = SourceSettings::from_document(&source.settings);
    let mut progress = Furthest::load(&source.progress, &settings.topic);
    let (mut consumers, mut owners) = (Vec::new(), BTreeMap::new());
    let (mut lags, mut error, mut stalls) = (None, None, Vec::new());
    for (node, report) in reports {
        progress.merge(report.progress.clone());
        if let Some(held) = &report.partitions {
            let partitions = held.values().flatten().copied().collect();
            consumers.push(SourceConsumer { node: node.into(), partitions });
            for (topic, numbers) in held {
                owners.extend(numbers.iter().map(|&number| ((topic.as_str(), number), node)));
            }
        }
        stalls.extend(&report.stalls);
        lags = lags.or(report.lags.as_ref());
        error = error.or(report.error.as_ref().map(|why| match catalog.nodes.len() {
            1 => why.clone(),
            _ => format!("on {node}: {why}"),
        }));
    }
    if answers.is_empty() {
        error = Some("no node with data answers; see `sonde node list`".into());
    }
    let mut causes = Vec::from_iter(error);
    causes.extend(Stall::describe_all(stalls.into_iter(), source));
    let state = match causes.first() {
        _ if source.is_paused => SourceState::Paused,
        Some(_) => SourceState::Waiting,
        None if consumers.is_empty() => SourceState::Starting,
        None => SourceState::Running,
    };
    // A healthy transactional producer nearly always has one open, so that is no state to alert on.
    causes.extend(lags.and_then(|lags| describe_transactions(lags)));
    let mut partitions: BTreeMap<_, _> =
        progress.iter().map(|(topic, number, _)| ((topic, number), None)).collect();
    partitions.extend(
        lags.into_iter().flatten().map(|it| ((it.topic.as_str(), it.partition), Some(it.messages))),
    );
    let partition = |(key @ (topic, partition), lag): ((&str, i32), _)| {
        let Counters { stored, rejected, skipped, missed, .. } =
            progress.get(topic, partition).map(Progress::counters).unwrap_or_default();
        let (topic, node) = (topic.into(), owners.get(&key).map(|node| node.to_string()));
        SourcePartition { topic, partition, node, lag, stored, rejected, skipped, missed }
    };
    let counters = progress.total();
    SourceStatus {
        name: source.name.clone(),
        collection: source.collection.clone(),
        group: settings.group(&catalog.cluster_id, source.id),
        properties: settings.masked_properties(),
        schema_registry: settings.masked_registry(),
        start: settings.start,
        brokers: settings.brokers,
        topic: settings.topic,
        state,
        error: (!causes.is_empty()).then(|| causes.join(". Also, ")),
        consumers,
        lag: lags.map(|lags| lags.iter().map(|it| it.messages).sum()),
        stored: counters.stored,
        rejected: counters.rejected,
        skipped: counters.skipped,
        missed: counters.missed,
        corrupt: counters.corrupt,
        device_from_key: counters.device_from_key,
        time_from_record: counters.time_from_record,
        partitions: partitions.into_iter().map(partition).collect(),
    }
}

/// Says how much of the lag is behind open transactions, if any is.
fn describe_transactions(lags: &[Lag]) -> Option<String> {
    let held = Vec::from_iter(lags.iter().filter_map(|lag| Some((lag, lag.open_transaction?))));
    let (Lag { topic, partition, .. }, offset) = held.first()?;
    let messages: u64 = held.iter().map(|(lag, _)| lag.messages).sum();
    let others = if held.len() > 1 { ", and in other partitions" } else { "" };
    Some(format!(
        "a lag of {messages} is behind an open transaction, at offset {offset} of partition \
         {partition} of {topic}{others}; it is read once the producer commits or aborts, and \
         `kafka-transactions.sh find-hanging` finds one that never will"
    ))
}
