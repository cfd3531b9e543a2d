//! A real Apache Kafka broker for one test: a single KRaft node on loopback, in a temporary folder.

// Each test binary uses its own part of this module.
#![allow(dead_code)]

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};
use tempfile::TempDir;

/// Only a failing test waits this long, so it is generous enough for a busy machine.
const PATIENCE: Duration = Duration::from_secs(180);
const PAUSE: Duration = Duration::from_millis(20);

/// The folder that `make test` fills with `bin/{java,grpcurl,mongod}` and `kafka/*.jar`.
pub fn tools() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let folder = variable("SONDE_TEST_TOOLS").unwrap_or_else(|| {
        let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        cache.unwrap_or_default().join("sonde/tools")
    });
    for tool in ["bin/java", "bin/grpcurl", "bin/mongod", "kafka", "java-driver", "pymongo"] {
        let path = folder.join(tool);
        assert!(path.exists(), "{} is missing: run `make test`, which installs it", path.display());
    }
    folder
}

/// The broker is killed, and its data removed, when this is dropped.
pub struct Kafka {
    folder: TempDir,
    port: u16,
    process: Option<Child>,
}

impl Kafka {
    /// Starts an empty broker and waits until it answers. It never creates a topic by itself.
    pub fn start() -> Kafka {
        let mut attempts = 0;
        loop {
            let mut kafka = Kafka::format();
            attempts += 1;
            match kafka.launch() {
                Ok(()) => return kafka,
                // Another test can take a free port before the broker binds it.
                Err(log) if log.contains("BindException") && attempts < 3 => {}
                Err(log) => panic!("Kafka did not start:\n{log}"),
            }
        }
    }

    /// The value for `bootstrap.servers`.
    pub fn brokers(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Creates a topic and waits until every partition has a leader.
    pub fn create_topic(&self, name: &str, partitions: i32) {
        let admin: AdminClient<DefaultClientContext> =
            self.client().create().expect("an admin client");
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
        let options = AdminOptions::new().request_timeout(Some(PATIENCE));
        for outcome in block_on(admin.create_topics([&topic], &options)).expect("Kafka's answer") {
            outcome.expect("a new topic");
        }
        let consumer: BaseConsumer = self.client().create().expect("a consumer");
        let deadline = Instant::now() + PATIENCE;
        for partition in 0..partitions {
            while let Err(error) = consumer.fetch_watermarks(name, partition, PATIENCE) {
                assert!(Instant::now() < deadline, "{name}/{partition} has no leader: {error}");
                thread::sleep(PAUSE);
            }
        }
    }

    /// Sends `(key, value)` messages, and returns once the broker has taken each exactly once.
    /// Messages with the same key keep their order.
    pub fn produce(
        &self,
        topic: &str,
        messages: impl IntoIterator<Item = (Option<Vec<u8>>, Option<Vec<u8>>)>,
    ) {
        let producer: BaseProducer<FirstFailure> = self
            .client()
            .set("enable.idempotence", "true")
            .set("compression.type", "lz4")
            .set("linger.ms", "20")
            .set("delivery.report.only.error", "true")
            .set("message.timeout.ms", PATIENCE.as_millis().to_string())
            .create_with_context(FirstFailure::default())
            .expect("a producer");
        let check = || {
            if let Some(error) = producer.context().0.get() {
                panic!("Kafka did not take a message for {topic}: {error}");
            }
        };
        for (key, value) in messages {
            let mut record = BaseRecord::<[u8], [u8]>::to(topic);
            record.key = key.as_deref();
            record.payload = value.as_deref();
            while let Err((error, unsent)) = producer.send(record) {
                let full = error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull);
                assert!(full, "cannot send to {topic}: {error}");
                producer.poll(PAUSE);
                check();
                record = unsent;
            }
        }
        producer.flush(PATIENCE).expect("Kafka to take every message");
        check();
    }

    /// Kills the broker, as a crash would. Its topics and committed offsets stay.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            // These fail only if it has already gone.
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Starts the broker again on the same port and data, stopping it first if it is running.
    pub fn restart(&mut self) {
        self.stop();
        if let Err(log) = self.launch() {
            panic!("Kafka did not restart:\n{log}");
        }
    }

    fn format() -> Kafka {
        let folder = tempfile::Builder::new().prefix("sonde-kafka-").tempdir().expect("a folder");
        let [port, controller] = free_ports();
        let settings = format!(
            "node.id=1
            process.roles=broker,controller
            listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}
            advertised.listeners=PLAINTEXT://127.0.0.1:{port}
            controller.listener.names=CONTROLLER
            controller.quorum.voters=1@127.0.0.1:{controller}
            log.dirs=data
            auto.create.topics.enable=false
            offsets.topic.num.partitions=1
            offsets.topic.replication.factor=1
            transaction.state.log.num.partitions=1
            transaction.state.log.replication.factor=1
            transaction.state.log.min.isr=1
            group.initial.rebalance.delay.ms=0
            group.min.session.timeout.ms=100
            # A killed broker cannot register again until its old session has expired.
            broker.session.timeout.ms=6000
            broker.heartbeat.interval.ms=250
            # The default, 128 MiB, would take a quarter of the heap.
            log.cleaner.dedupe.buffer.size=2097152
            num.network.threads=2
            num.io.threads=2"
        );
        fs::write(folder.path().join("server.properties"), settings).expect("a settings file");
        let kafka = Kafka { folder, port, process: None };
        let status = kafka
            .java("kafka.tools.StorageTool")
            .args(["format", "--config", "server.properties"])
            .args(["--cluster-id", "c29uZGUtdGVzdC1rYWZrYQ"])
            .status()
            .expect("java to run");
        assert!(status.success(), "cannot format Kafka's folder:\n{}", kafka.log());
        kafka
    }

    /// Runs the broker until it answers; the error is its log.
    fn launch(&mut self) -> Result<(), String> {
        let mut java = self.java("kafka.Kafka");
        self.process = Some(java.arg("server.properties").spawn().expect("java to run"));
        let deadline = Instant::now() + PATIENCE;
        // The log is asked first, since whoever listens on the port may not be this broker.
        while !(self.log().contains("Kafka Server started") && self.listens()) {
            let running = self.process.as_mut().is_some_and(|p| matches!(p.try_wait(), Ok(None)));
            if !running || Instant::now() > deadline {
                return Err(self.log());
            }
            thread::sleep(PAUSE);
        }
        Ok(())
    }

    fn listens(&self) -> bool {
        TcpStream::connect(self.brokers()).is_ok()
    }

    /// A JVM in the broker's folder, whose output replaces the log.
    fn java(&self, class: &str) -> Command {
        let tools = tools().canonicalize().expect("the tools' folder");
        let log = File::create(self.folder.path().join("kafka.log")).expect("a log file");
        let mut java = Command::new(tools.join("bin/java"));
        java.current_dir(self.folder.path())
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("a log file"))
            .stderr(log)
            // A short-lived JVM gains nothing from the optimizing compiler or a parallel collector.
            .args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"])
            .args(["-Djava.io.tmpdir=.", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"])
            .arg("-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info")
            .arg("-cp")
            .arg(tools.join("kafka/*"))
            .arg(class);
        java
    }

    fn log(&self) -> String {
        let log = fs::read(self.folder.path().join("kafka.log")).expect("Kafka's log");
        String::from_utf8_lossy(&log).into_owned()
    }

    fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.brokers());
        config
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Both are held at once, so they differ.
fn free_ports() -> [u16; 2] {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free port"));
    listeners.map(|listener| listener.local_addr().expect("a bound address").port())
}

/// Keeps a producer's first failed delivery.
#[derive(Default)]
struct FirstFailure(OnceLock<KafkaError>);

impl ClientContext for FirstFailure {}

impl ProducerContext for FirstFailure {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        if let Err((error, _)) = outcome {
            self.0.get_or_init(|| error.clone());
        }
    }
}
