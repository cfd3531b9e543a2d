//! The calls that differ by a source's kind of broker.

use std::sync::Arc;
use std::time::Duration;

use sonde_cluster::{NodeId, Router};

use crate::source::member::Member;
use crate::source::record::Source;
use crate::source::sample::Sample;
use crate::source::settings::SourceSettings;
use crate::{Result, kafka, mqtt};

impl SourceSettings {
    /// Refuses unknown properties and those that would break a promise. It contacts no broker.
    pub fn check(&self) -> Result<()> {
        self.check_decoding()?;
        if self.is_mqtt() { mqtt::Options::new(self).map(drop) } else { self.check_kafka() }
    }

    /// Whether the topic of that name is one of the source's.
    pub fn reads(&self, topic: &str) -> bool {
        if self.is_mqtt() {
            mqtt::TopicFilter::of(self).matches(topic)
        } else {
            self.reads_kafka(topic)
        }
    }

    /// Reads some of its messages, and leaves no trace in the broker. It blocks.
    pub fn sample(&self, timeout: Duration) -> Result<Sample> {
        self.check()?;
        let sample = if self.is_mqtt() { mqtt::sample } else { kafka::sample };
        Sample::new(self, sample(self, timeout)?)
    }
}

pub(super) fn start(router: Router, node: NodeId, source: Source) -> Arc<Member> {
    let is_mqtt = SourceSettings::from_document(&source.settings).is_mqtt();
    Member::start(router, node, source, if is_mqtt { mqtt::run } else { kafka::run })
}
