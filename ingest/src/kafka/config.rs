//! The consumer configuration that a source's settings make.

use std::hash::{DefaultHasher, Hash, Hasher};

use rdkafka::ClientConfig;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;
use sonde_cluster::NodeId;

use super::client::{MetadataClient, Oidc, Partitions, Subscription};
use crate::source::settings::{SourceSettings, is_secret};
use crate::source::web::MASK;
use crate::{Error, Result};

/// How many times its size as sent a batch of like messages may take, with librdkafka's records.
const MAX_COMPRESSION: u64 = 256;
const MIN_FETCH_BYTES: u64 = 32 << 10;
const COMMITS: &str = "an offset is committed only after its readings are durable";
const REBALANCES: &str = "partitions change hands only between writes";
const BROKERS: &str = "the brokers are named by --brokers";
const CODE: &str = "a source may not load or run code on the server";

/// Properties that a user may not change: the value that Sonde gives each, if any, and why.
const FIXED: [(&str, Option<&str>, &str); 16] = [
    // The periodic commit sends only offsets that were stored, and so retries a failed one.
    ("enable.auto.commit", Some("true"), COMMITS),
    ("enable.auto.offset.store", Some("false"), COMMITS),
    ("auto.commit.enable", None, COMMITS),
    ("offset.store.method", None, COMMITS),
    ("enable.partition.eof", Some("true"), "the end of a partition is how lag reaches 0"),
    ("isolation.level", Some("read_committed"), "an aborted transaction must not be stored"),
    ("group.protocol", Some("classic"), REBALANCES),
    ("partition.assignment.strategy", Some("range"), REBALANCES),
    ("bootstrap.servers", None, BROKERS),
    ("metadata.broker.list", None, BROKERS),
    ("test.mock.num.brokers", None, BROKERS),
    ("plugin.library.paths", None, CODE),
    ("sasl.kerberos.kinit.cmd", None, CODE),
    ("ssl.engine.location", None, CODE),
    ("ssl.providers", None, CODE),
    ("internal.termination.signal", None, "a source may not signal the server"),
];

/// How soon a topic or a partition that was missing is noticed.
pub(crate) const REFRESH: &str = "topic.metadata.refresh.interval.ms";
/// A user's value only stands for `--start`, so that what has not aged out is never skipped.
pub(crate) const RESET: [&str; 2] = ["auto.offset.reset", "topic.auto.offset.reset"];

const DEFAULTS: [(&str, &str); 9] = [
    // A batch damaged on the broker's disk or on its way would otherwise be stored as readings.
    ("check.crcs", "true"),
    ("client.id", "sonde"),
    ("auto.commit.interval.ms", "1000"),
    // How long a dead node keeps its partitions. Brokers allow no less unless they are told to.
    ("session.timeout.ms", "6000"),
    ("heartbeat.interval.ms", "1000"),
    // A full prefetch queue would otherwise stop fetching for a second.
    ("fetch.queue.backoff.ms", "10"),
    // A question about offsets waits behind an idle fetch on the same connection.
    ("fetch.wait.max.ms", "100"),
    ("reconnect.backoff.max.ms", "2000"),
    (REFRESH, "3000"),
];

impl SourceSettings {
    /// Refuses unknown properties and those that would break a promise. It contacts no broker.
    pub(crate) fn check_kafka(&self) -> Result<()> {
        let refuse = |why: String| Err(Error::Invalid(why));
        if self.brokers.split(',').any(|broker| broker.trim().is_empty()) {
            return refuse(
                "a broker's address is empty; write --brokers like kafka1:9092,kafka2:9092".into(),
            );
        }
        if self.brokers.contains('@') {
            return refuse("Kafka takes no password in --brokers; give -X sasl.password, or begin the address with mqtt://".into());
        } else if self.device_level.is_some() {
            return refuse(
                "--device-level is for MQTT; take a part of $$topic with --pipeline".into(),
            );
        }
        Oidc::new(self)?;
        Subscription::parse(&self.topic)?;
        self.start()?;
        for (name, value) in &self.properties {
            let bare = name.strip_prefix("topic.").unwrap_or(name);
            let fixed = FIXED.iter().find(|fixed| fixed.0 == bare && fixed.1 != Some(value));
            if let Some((.., why)) = fixed {
                return refuse(format!("-X {name} cannot be set, because {why}; leave it out"));
            }
        }
        // Some mistakes show only when a client is made. This one has no broker to call.
        let mut config = self.config(0);
        config.remove("bootstrap.servers").remove("group.id").remove("group.instance.id");
        config.create::<BaseConsumer>().map(drop).map_err(|error| self.explain(error))
    }

    pub(crate) fn is_pattern(&self) -> bool {
        self.topic.starts_with('^')
    }

    /// Whether the topic of that name is one of the source's.
    pub(crate) fn reads_kafka(&self, topic: &str) -> bool {
        Subscription::parse(&self.topic).is_ok_and(|subscription| subscription.matches(topic))
    }

    /// The `group.instance.id` of a node. With it, a restarted node takes its old place in the
    /// group at once. That place keeps its old assignment even if a topic has grown since
    /// (KAFKA-13435), so the id includes a hash of all the source's `partitions`.
    pub(crate) fn instance_id(&self, label: &str, node: NodeId, partitions: &Partitions) -> String {
        let name = self.property("group.instance.id").unwrap_or(label);
        let mut hasher = DefaultHasher::new();
        partitions.hash(&mut hasher);
        format!("{name}-{node}-{:x}", hasher.finish())
    }

    /// Whether both may read one topic, as far as the brokers' addresses tell.
    pub(crate) fn shares_topic(&self, other: &Self) -> bool {
        let address = |broker: &str| {
            let broker = broker.rsplit("://").next().unwrap_or(broker).trim().to_lowercase();
            let (host, port) = broker.rsplit_once(':').unwrap_or((&broker, "9092"));
            format!("{}:{port}", if host == "localhost" { "127.0.0.1" } else { host })
        };
        let theirs: Vec<_> = other.brokers.split(',').map(address).collect();
        (self.topic == other.topic || self.is_pattern() || other.is_pattern())
            && self.brokers.split(',').any(|it| theirs.contains(&address(it)))
    }

    /// A client that asks about a group. With none, it can read partitions instead.
    pub(crate) fn client(&self, group: Option<&str>) -> Result<MetadataClient> {
        self.client_with_isolation(group, "read_committed")
    }

    pub(crate) fn client_with_isolation(
        &self,
        group: Option<&str>,
        level: &str,
    ) -> Result<MetadataClient> {
        let mut config = self.config(0);
        config.set("isolation.level", level).remove("group.id");
        config.extend(group.map(|group| ("group.id".into(), group.into())));
        config.set("enable.auto.commit", "false").remove("group.instance.id");
        let client =
            MetadataClient::new(&config, Subscription::parse(&self.topic)?, Oidc::new(self)?);
        client.map_err(|error| self.explain(error))
    }

    /// For a consumer that fetches about `prefetch` bytes ahead.
    pub(crate) fn config(&self, prefetch: u64) -> ClientConfig {
        let mut config = ClientConfig::new();
        for (name, value) in DEFAULTS {
            config.set(name, value);
        }
        // Half is for payloads. The other half is for librdkafka's record of each message, which
        // outweighs a small one.
        let half = (prefetch / 2).clamp(1 << 20, 32 << 20);
        config.set("queued.max.messages.kbytes", (half >> 10).to_string());
        config.set("queued.min.messages", (half / 512).to_string());
        if self.property("message.max.bytes").is_none() {
            // A fetch is inflated all at once, on top of a full queue. A broker still sends a
            // batch that is larger than this, alone. librdkafka wants the second to be no greater.
            let fetch = (prefetch / MAX_COMPRESSION).clamp(MIN_FETCH_BYTES, 8 << 20);
            config.set("fetch.max.bytes", fetch.to_string());
            config.set("message.max.bytes", MIN_FETCH_BYTES.to_string());
        }
        for (name, value) in self.properties.iter().filter(|it| !Oidc::PROPERTIES.contains(&&*it.0))
        {
            config.set(name, value);
        }
        for (name, value) in FIXED.iter().filter_map(|fixed| Some((fixed.0, fixed.1?))) {
            config.set(name, value);
        }
        config.set(RESET[0], "earliest").remove(RESET[1]);
        if self.is_pattern() {
            // By ranges, the first node would get every topic that has one partition.
            config.set("partition.assignment.strategy", "roundrobin");
        }
        config.set("bootstrap.servers", &self.brokers);
        config
    }

    /// Why a client could not be made. rdkafka's own message would show the value.
    pub(crate) fn explain(&self, error: KafkaError) -> Error {
        Error::Invalid(match error {
            KafkaError::ClientConfig(_, why, name, value)
                if is_secret(&name) && !value.is_empty() =>
            {
                format!("-X {name} cannot be used: {}", why.replace(&value, MASK))
            }
            KafkaError::ClientConfig(_, why, name, _) => format!("-X {name} cannot be used: {why}"),
            other => format!("the -X settings for {} cannot be used: {other}", self.brokers),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_are_checked_unless_the_user_says_otherwise() {
        let mut settings = SourceSettings::default();
        assert_eq!(settings.config(0).get("check.crcs"), Some("true"));
        settings.properties.push(("check.crcs".into(), "false".into()));
        assert_eq!(settings.config(0).get("check.crcs"), Some("false"));
    }
}
