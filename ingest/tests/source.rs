//! Sources on a real node, against librdkafka's in-process broker.
#![allow(clippy::unwrap_used)]

use sonde_ingest::Source;
use std::time::Duration;

use bson::{Document, doc};
use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use sonde_cluster::admin;
use sonde_cluster::{Node, NodeOptions, Router};
use sonde_ingest::{SourceSettings, SourceState, SourceStatus, Sources};
use sonde_model::{KeyRange, Namespace, ReadingsSpec};

const TOPIC: &str = "telemetry";

struct Broker {
    producer: BaseProducer,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl Broker {
    fn start(partitions: i32) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic(TOPIC, partitions, 1).unwrap();
        let mut config = ClientConfig::new();
        Self {
            producer: config
                .set("bootstrap.servers", cluster.bootstrap_servers())
                .create()
                .unwrap(),
            cluster,
        }
    }

    fn settings(&self) -> SourceSettings {
        // This broker knows no static members, so a restart waits for the session to time out.
        let properties = vec![("session.timeout.ms".into(), "3000".into())];
        SourceSettings {
            brokers: self.cluster.bootstrap_servers(),
            topic: TOPIC.into(),
            properties,
            ..Default::default()
        }
    }

    fn send(&self, partition: i32, key: Option<&str>, value: Option<&[u8]>) {
        let mut record = BaseRecord::<str, [u8]>::to(TOPIC).partition(partition).timestamp(5);
        (record.key, record.payload) = (key, value);
        self.producer.send(record).map_err(|(error, _)| error).unwrap();
    }

    fn send_readings(&self, partition: i32, devices: std::ops::Range<i32>) {
        for device in devices {
            self.send(
                partition,
                None,
                Some(format!(r#"{{"deviceId":{device},"timestamp":1}}"#).as_bytes()),
            );
        }
        self.producer.flush(Duration::from_secs(60)).unwrap();
    }
}

fn name() -> Namespace {
    "plant.readings".parse().unwrap()
}

async fn open(folder: &tempfile::TempDir, shards: u32) -> (Node, Sources) {
    let options = NodeOptions::alone(folder.path().into(), shards, 512 << 20);
    let node = Node::open(options).await.unwrap();
    let sources = Sources::start(node.router());
    (node, sources)
}

async fn add(router: &Router, settings: &SourceSettings, spec: Option<ReadingsSpec>) {
    settings.check().unwrap();
    admin::ensure_collection(router, &name(), spec).await.unwrap();
    Source::add(router, "plant", &name(), settings.to_document()).await.unwrap();
}

async fn until(sources: &Sources, is_reached: impl Fn(&SourceStatus) -> bool) -> SourceStatus {
    for _ in 0..1200 {
        let status = sources.status().await.remove(0);
        if is_reached(&status) {
            return status;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("stuck at {:?}", sources.status().await);
}

async fn drained(sources: &Sources) -> SourceStatus {
    until(sources, |status| status.lag == Some(0)).await
}

async fn readings_by_shard(router: &Router) -> Vec<u64> {
    let shards = admin::status(router).await.shards;
    shards
        .iter()
        .map(|shard| shard.collections.iter().map(|(_, tally)| tally.readings).sum())
        .collect()
}

async fn documents(router: &Router, name: &Namespace) -> Vec<Document> {
    let collection = router.catalog().collection(name).unwrap().clone();
    let targets = collection.target(&sonde_model::DeviceSet::all(), sonde_model::TimeRange::ALL);
    let (shard, ranges) = targets.into_iter().next().unwrap();
    let route = sonde_cluster::route(router, shard, Default::default(), 0).unwrap();
    let reader = sonde_cluster::read(router, route, collection.id, ranges).await.unwrap();
    let snapshot = reader.snapshot().unwrap();
    let all = KeyRange::all();
    snapshot
        .documents(&all)
        .map(|bytes| Document::from_reader(&bytes.unwrap()[..]).unwrap())
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_message_is_stored_or_accounted_for_and_a_replay_changes_nothing() {
    let (broker, folder) = (Broker::start(2), tempfile::tempdir().unwrap());
    broker.send(0, None, Some(&doc! { "deviceId": "b", "timestamp": 1 }.to_vec().unwrap()));
    broker.send(0, None, Some(br#"{"deviceId":"a","timest"#));
    broker.send(0, Some("gone"), None);
    broker.send(0, None, Some(b""));
    broker.send(0, Some("keyed"), Some(br#"{"v":1}"#));
    broker.send_readings(0, 0..10);
    let preview = broker.settings().sample(Duration::from_secs(60)).unwrap();
    let preview = preview.preview(Some(&ReadingsSpec::default()));
    let rejected = preview.iter().find(|it| !it.decoded.rejections.is_empty()).unwrap();
    assert_eq!(preview.iter().map(|it| it.decoded.rows.len()).sum::<usize>(), 9);
    assert_eq!(rejected.place, "offset 1");

    let (node, sources) = open(&folder, 1).await;
    let router = node.router();
    // The second source is in a group of its own, so it reads the topic again.
    for _ in 0..2 {
        add(&router, &broker.settings(), Some(ReadingsSpec::default())).await;
        let status = drained(&sources).await;
        assert_eq!(
            (status.counters.stored, status.counters.rejected, status.counters.skipped),
            (12, 1, 2)
        );
        assert_eq!((status.counters.device_from_key, status.counters.time_from_record), (1, 1));
        assert_eq!(readings_by_shard(&router).await, [12]);
        let [letter] = &documents(&router, &name().rejected()).await[..] else { panic!() };
        assert_eq!(letter.get_binary_generic("bytes").unwrap(), br#"{"deviceId":"a","timest"#);
        assert_eq!(
            (letter.get_i32("partition").unwrap(), letter.get_i64("offset").unwrap()),
            (0, 1)
        );
        sources.remove("plant").await.unwrap();
    }
    assert!(sources.status().await.is_empty());
    sources.shutdown().await;
    node.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_that_lost_its_commits_counts_nothing_twice() {
    use rdkafka::types::{RDKafkaApiKey::OffsetCommit, RDKafkaRespErr::*};

    let (broker, folder) = (Broker::start(4), tempfile::tempdir().unwrap());
    (0..4).for_each(|partition| {
        broker.send_readings(partition, partition * 1000..(partition + 1) * 1000)
    });
    broker
        .cluster
        .request_errors(OffsetCommit, &[RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE; 1000]);
    let (node, sources) = open(&folder, 4).await;
    add(&node.router(), &broker.settings(), Some(ReadingsSpec::default())).await;
    until(&sources, |status| status.counters.stored == 4000 && status.lag == Some(4000)).await;
    // Each partition has its own devices, so only a sample of them all cuts evenly.
    assert!(
        readings_by_shard(&node.router()).await.iter().all(|count| (900..1100).contains(count))
    );
    sources.shutdown().await;
    drop(sources);
    node.shutdown().await.unwrap();

    broker.cluster.clear_request_errors(OffsetCommit);
    broker.send_readings(0, 4000..4100);
    let (node, sources) = open(&folder, 4).await;
    assert_eq!(drained(&sources).await.counters.stored, 4100);
    assert_eq!(readings_by_shard(&node.router()).await.iter().sum::<u64>(), 4100);
    sources.shutdown().await;
    node.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_full_of_bad_items_makes_few_dead_letters_and_loses_no_bytes() {
    let (broker, folder) = (Broker::start(1), tempfile::tempdir().unwrap());
    let message = format!(r#"[{}{{"deviceId":"a"}}]"#, "1,".repeat(5000));
    broker.send(0, None, Some(message.as_bytes()));
    broker.send_readings(0, 0..1);
    let (node, sources) = open(&folder, 1).await;
    add(&node.router(), &broker.settings(), Some(ReadingsSpec::default())).await;
    let status = drained(&sources).await;
    assert_eq!((status.counters.stored, status.counters.rejected), (2, 5000));
    let letters = documents(&node.router(), &name().rejected()).await;
    assert_eq!(letters.len(), 100);
    assert_eq!(letters[99].get_binary_generic("bytes").unwrap(), message.as_bytes());
    sources.shutdown().await;
    node.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_waits_for_its_broker_and_its_topic() {
    use rdkafka::types::RDKafkaRespErr::*;

    let (broker, folder) = (Broker::start(1), tempfile::tempdir().unwrap());
    broker.send_readings(0, 0..5);
    broker.cluster.broker_down(1).unwrap();
    broker.cluster.topic_error(TOPIC, RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART).unwrap();
    let (node, sources) = open(&folder, 1).await;
    add(&node.router(), &broker.settings(), None).await;
    let says = |status: &SourceStatus, what| {
        status.error.as_ref().is_some_and(|error| error.contains(what))
    };
    let status = until(&sources, |status| says(status, "cannot reach the broker")).await;
    assert_eq!((status.state, status.lag), (SourceState::Waiting, None));

    broker.cluster.broker_up(1).unwrap();
    until(&sources, |status| says(status, "does not exist")).await;
    broker.cluster.topic_error(TOPIC, RD_KAFKA_RESP_ERR_NO_ERROR).unwrap();
    let status = drained(&sources).await;
    assert_eq!((status.state, status.counters.stored), (SourceState::Running, 5));
    let stored = documents(&node.router(), &name()).await;
    assert_eq!(stored[4].get_document("_id").unwrap().get_i64("offset").unwrap(), 4);
    sources.shutdown().await;
    node.shutdown().await.unwrap();
}

#[test]
fn settings_that_break_a_promise_are_refused_and_secrets_are_hidden() {
    let with = |name: &str, value: &str| SourceSettings {
        brokers: "127.0.0.1:1".into(),
        topic: TOPIC.into(),
        properties: vec![(name.into(), value.into())],
        ..Default::default()
    };
    for (name, value) in [
        ("enable.auto.offset.store", "true"),
        ("isolation.level", "read_uncommitted"),
        ("sasl.pasword", "hunter2"),
    ] {
        let error = with(name, value).check().unwrap_err().to_string();
        assert!(error.contains(name) && !error.contains("hunter2"), "{error}");
    }
    let secret = with("sasl.password", "hunter2");
    secret.check().unwrap();
    assert!(!format!("{secret:?}").contains("hunter2"));
}
