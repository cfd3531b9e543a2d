//! Asks the broker about a source's topics and its lag, from outside its group.

use rdkafka::Offset;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use sonde_cluster::clock::Instant;

use super::client::native::{self, TopicIds};
use super::client::{BROKER_TIMEOUT, MetadataClient, MetadataError, topics};
use super::commits;
use crate::Result;
use crate::source::member::{Lag, LagProbe};
use crate::source::progress::ProgressMap;
use crate::source::settings::SourceSettings;

/// Its calls block.
pub struct TopicWatcher {
    /// Apart from the consumer, on whose connection a request would wait behind a fetch or a join.
    pub client: MetadataClient,
    /// Sees the messages behind an open transaction, which the broker hides from `client`.
    uncommitted_client: MetadataClient,
    start: ProgressMap,
}

impl TopicWatcher {
    pub fn new(settings: &SourceSettings, group: &str) -> Result<Self> {
        Ok(Self {
            client: settings.client(Some(group))?,
            uncommitted_client: settings.client_with_isolation(Some(group), "read_uncommitted")?,
            start: settings.start_progress(),
        })
    }

    pub fn drain_events(&self) {
        self.client.drain_events();
        self.uncommitted_client.drain_events();
    }

    pub fn topic_ids<'a>(&self, topics: impl IntoIterator<Item = &'a str>) -> TopicIds {
        native::topic_ids(&self.client.consumer, topics, BROKER_TIMEOUT / 2)
    }

    /// How many offsets lie between the group's commits and the partitions' ends. A commit follows
    /// a durable write and the end is asked for last, so 0 means that all sent before the call is
    /// safe. The progress in the commits of the source with this `label` is merged into `known`.
    fn fetch_lags(&self, label: &str, known: &mut ProgressMap) -> Result<Vec<Lag>, MetadataError> {
        let deadline = Instant::now() + BROKER_TIMEOUT;
        let left = || deadline.saturating_duration_since(Instant::now());
        let partitions = self.client.partitions(left())?;
        let committed = commits::fetch(&self.client.consumer, &partitions, label, left())?;
        known.merge(commits::progress(&committed));
        let earliest = self.client.offsets(&partitions, Offset::Beginning, left())?;
        // In this order, only an open transaction can leave the stable end before the other.
        let ends = self.uncommitted_client.offsets(&partitions, Offset::End, left())?;
        let stable_ends = self.client.offsets(&partitions, Offset::End, left())?;
        let mut identified = topics(&partitions);
        identified.retain(|topic| known.has_id(topic));
        let ids = native::topic_ids(&self.client.consumer, identified.clone(), left());
        if ids.len() < identified.len() {
            return Err(KafkaError::MetadataFetch(Code::OperationTimedOut).into());
        }

        let lags = stable_ends.into_iter().map(|(key, stable_end)| {
            let id = ids.get(&key.topic).map(String::as_str);
            let commit = committed.get(&key).filter(|it| !it.is_stale(known.0.get(&key), id));
            let start = self.start.0.get(&key).filter(|it| !it.is_stale(id));
            let position = commit.map(|it| it.offset).or(start.map(|it| it.next));
            let end = ends.get(&key).map_or(stable_end, |&end| end.max(stable_end));
            let earliest = earliest.get(&key).copied().unwrap_or_default();
            // An offset outside the partition has aged out, or was for an earlier topic.
            let position = position.filter(|it| (earliest..=end).contains(it)).unwrap_or(earliest);
            let open_transaction = (stable_end..end).contains(&position).then_some(stable_end);
            Lag { key, messages: (end - position).max(0) as u64, open_transaction }
        });
        Ok(lags.collect())
    }
}

impl LagProbe for TopicWatcher {
    fn lags(&self, label: &str, known: &mut ProgressMap) -> Result<Vec<Lag>, Option<String>> {
        self.fetch_lags(label, known).map_err(|error| match error {
            MetadataError::Broker(_) => None,
            missing => Some(missing.to_string()),
        })
    }
}
