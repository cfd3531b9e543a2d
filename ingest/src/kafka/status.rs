//! A source's status, put together from what each node's member says.

use std::sync::Weak;

use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Source};
use sonde_model::Namespace;

use super::SourceSettings;
use super::health::Trouble;
use super::member::Member;
use super::progress::Furthest;
use super::topic::Unanswered;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceState {
    /// No node has joined its consumer group yet.
    Starting,
    Running,
    /// For the broker, the topic or storage, on some node. It resumes by itself.
    Waiting,
}

impl SourceState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Waiting => "waiting",
        }
    }
}

#[derive(Clone, Debug)]
pub struct SourceConsumer {
    /// Its address.
    pub node: String,
    pub partitions: Vec<i32>,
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
    pub state: SourceState,
    /// What it is waiting for.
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
    pub device_from_key: u64,
    pub time_from_record: u64,
}

/// One member's view.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub source: u32,
    partitions: Option<Vec<i32>>,
    error: Option<String>,
    lag: Option<u64>,
    /// It includes the commits that the lag counts from, so it is whole whenever that is 0.
    progress: Furthest,
}

impl Report {
    /// It asks the broker, and blocks briefly.
    pub(super) fn of(member: &Member) -> Self {
        let Member { health, ledger, source, .. } = member;
        let (lookout, mut progress) =
            (member.lookout.get().and_then(Weak::upgrade), ledger.known());
        let (lag, error) = match lookout.map(|lookout| lookout.lag(&mut progress)) {
            Some(Ok(lag)) => {
                health.clear(&[Trouble::Broker]);
                (Some(lag), health.trouble())
            }
            Some(Err(missing @ Unanswered::NoTopic(_))) => (None, Some(missing.to_string())),
            _ => (None, health.trouble()),
        };
        Self { source: source.id, partitions: health.partitions(), error, lag, progress }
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
    let (mut progress, mut consumers) = (Furthest::load(&source.progress), Vec::new());
    let (mut lag, mut error) = (None, None);
    for (node, report) in reports {
        progress.merge(report.progress.clone());
        let consumer = |partitions| SourceConsumer { node: node.into(), partitions };
        consumers.extend(report.partitions.clone().map(consumer));
        lag = lag.or(report.lag);
        error = error.or(report.error.as_ref().map(|why| match catalog.nodes.len() {
            1 => why.clone(),
            _ => format!("on {node}: {why}"),
        }));
    }
    if answers.is_empty() {
        error = Some("no node with data answers; see `sonde node list`".into());
    }
    let state = match error {
        Some(_) => SourceState::Waiting,
        None if consumers.is_empty() => SourceState::Starting,
        None => SourceState::Running,
    };
    let (settings, counters) = (SourceSettings::from_document(&source.settings), progress.total());
    SourceStatus {
        name: source.name.clone(),
        collection: source.collection.clone(),
        group: settings.group(&catalog.cluster_id, source.id),
        properties: settings.masked_properties(),
        brokers: settings.brokers,
        topic: settings.topic,
        state,
        error,
        consumers,
        lag,
        stored: counters.stored,
        rejected: counters.rejected,
        skipped: counters.skipped,
        device_from_key: counters.device_from_key,
        time_from_record: counters.time_from_record,
    }
}
