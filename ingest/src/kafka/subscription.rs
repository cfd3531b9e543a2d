//! Which topics a source reads: one, or those that a pattern matches.
//!
//! Sonde matches a pattern itself and subscribes to the names, so that the consumer, the lag and a
//! dry run agree on what it means.

use sonde_cluster::clock::Instant;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use regex::Regex;

use super::errand::Errand;
use super::lookout::Lookout;
use super::settings::{REFRESH, SourceSettings};
use super::topic::{Partitions, Quiet, Unanswered};
use crate::{Error, Result};

/// How the names of the broker's own topics begin.
const INTERNAL: &str = "__";

pub(super) enum Subscription {
    Topic(String),
    Pattern(Regex),
}

impl SourceSettings {
    pub(super) fn is_pattern(&self) -> bool {
        self.topic.starts_with('^')
    }

    pub(super) fn subscription(&self) -> Result<Subscription> {
        let topic = &self.topic;
        if self.is_pattern() {
            let unsound = |why| Error::Invalid(format!("--topic is not a sound pattern: {why}"));
            return Regex::new(topic).map(Subscription::Pattern).map_err(unsound);
        }
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !(1..=249).contains(&topic.len()) || !topic.chars().all(is_legal) {
            return Err(Error::Invalid(format!(
                "{topic:?} is not a topic's name, which is up to 249 letters, digits, dots, dashes \
                 and underscores; for several, write a pattern that begins with ^, like '^(a|b)$'"
            )));
        }
        Ok(Subscription::Topic(topic.clone()))
    }

    /// Whether the topic of that name is one of the source's.
    pub fn reads(&self, topic: &str) -> bool {
        self.subscription().is_ok_and(|subscription| subscription.matches(topic))
    }
}

impl Subscription {
    fn matches(&self, topic: &str) -> bool {
        match self {
            Self::Topic(name) => name == topic,
            Self::Pattern(pattern) => pattern.is_match(topic) && !topic.starts_with(INTERNAL),
        }
    }

    /// Those that exist now, of which there is at least one. It blocks.
    pub(super) fn partitions(
        &self,
        client: &BaseConsumer<Quiet>,
        timeout: Duration,
    ) -> Result<Partitions, Unanswered> {
        let (name, none) = match self {
            Self::Topic(name) => (Some(name.as_str()), Unanswered::NoTopic(name.clone())),
            Self::Pattern(pattern) => (None, Unanswered::NoMatch(pattern.to_string())),
        };
        let (metadata, mut partitions) = (client.fetch_metadata(name, timeout)?, Partitions::new());
        for topic in metadata.topics().iter().filter(|topic| self.matches(topic.name())) {
            match topic.error().map(Code::from) {
                None | Some(Code::UnknownTopicOrPartition) => {}
                Some(code) => return Err(KafkaError::MetadataFetch(code).into()),
            }
            for partition in topic.partitions() {
                partitions.entry(topic.name().into()).or_default().push(partition.id());
            }
        }
        partitions.values_mut().for_each(|numbers| numbers.sort());
        if partitions.is_empty() { Err(none) } else { Ok(partitions) }
    }
}

/// Asks now and then which partitions a source's topics have.
pub(super) struct Scout {
    lookout: Arc<Lookout>,
    every: Duration,
    last: Instant,
    question: Option<Errand<Partitions>>,
}

impl Scout {
    /// `None` if the source has turned refreshes off.
    pub(super) fn new(settings: &SourceSettings, lookout: &Arc<Lookout>) -> Option<Self> {
        let every = Duration::from_millis(settings.config(0).get(REFRESH)?.parse().ok()?);
        let scout = Self { lookout: lookout.clone(), every, last: Instant::now(), question: None };
        (!every.is_zero()).then_some(scout)
    }

    /// The partitions, if the broker has just named any. It does not block.
    pub(super) fn news(&mut self) -> Option<Partitions> {
        if self.question.is_none() && self.last.elapsed() > self.every {
            let lookout = self.lookout.clone();
            self.question = Some(Errand::start(move || lookout.partitions()));
        }
        let answer = self.question.as_ref()?.outcome(Duration::ZERO)?;
        (self.question, self.last) = (None, Instant::now());
        answer.ok()
    }
}
