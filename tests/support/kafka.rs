//! A real Apache Kafka broker for one test: a single KRaft node on loopback, in a temporary folder.

// Each test binary uses its own part of this module.
#![allow(dead_code)]

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use futures::executor::block_on;
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};
use tempfile::TempDir;

/// Only a failing test waits this long, so it is generous enough for a busy machine.
const PATIENCE: Duration = Duration::from_secs(180);
const PAUSE: Duration = Duration::from_millis(20);

/// What a secured broker accepts, by PLAIN and by SCRAM.
pub const USER: &str = "sonde";
pub const PASSWORD: &str = "correct-horse-7";
pub const KEYSTORE_PASSWORD: &str = "battery-staple-9";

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
    /// For TLS and for SASL, if it is secured.
    secure_ports: Option<[u16; 2]>,
    process: Option<Child>,
}

impl Kafka {
    /// Starts an empty broker and waits until it answers. It never creates a topic by itself.
    pub fn start() -> Kafka {
        Kafka::start_with(false)
    }

    /// The same, with listeners at [`Self::tls_brokers`] and [`Self::sasl_brokers`] too.
    pub fn secured() -> Kafka {
        Kafka::start_with(true)
    }

    fn start_with(is_secured: bool) -> Kafka {
        let mut attempts = 0;
        loop {
            let mut kafka = Kafka::format(is_secured);
            attempts += 1;
            match kafka.launch() {
                Ok(()) => return kafka,
                // Another test can take a free port before the broker binds it.
                Err(log) if log.contains("BindException") && attempts < 3 => {}
                Err(log) => panic!("Kafka did not start:\n{log}"),
            }
        }
    }

    /// Runs cases side by side on one broker, which is slow to start.
    pub fn share_among(cases: &[fn(&Kafka)]) {
        let kafka = &Self::start();
        std::thread::scope(|scope| {
            for case in cases {
                scope.spawn(move || case(kafka));
            }
        });
    }

    /// The value for `bootstrap.servers`.
    pub fn brokers(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// TLS, where a client must show the key in [`Self::keystore`].
    pub fn tls_brokers(&self) -> String {
        format!("127.0.0.1:{}", self.secure_ports.expect("a secured broker")[0])
    }

    /// SASL over TLS.
    pub fn sasl_brokers(&self) -> String {
        format!("127.0.0.1:{}", self.secure_ports.expect("a secured broker")[1])
    }

    /// The broker's own certificate, which signs itself, as PEM.
    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("broker.pem")
    }

    /// That certificate with its key, as PKCS #12.
    pub fn keystore(&self) -> PathBuf {
        self.folder.path().join("broker.p12")
    }

    /// Creates a topic and waits until every partition has a leader.
    pub fn create_topic(&self, name: &str, partitions: i32) {
        self.create_topic_with(name, partitions, &[]);
    }

    pub fn create_topic_with(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let admin: AdminClient<DefaultClientContext> =
            self.client().create().expect("an admin client");
        let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
        topic.config = settings.to_vec();
        let options = AdminOptions::new().request_timeout(Some(PATIENCE));
        for outcome in block_on(admin.create_topics([&topic], &options)).expect("Kafka's answer") {
            outcome.expect("a new topic");
        }
        self.await_leaders(name, partitions);
    }

    /// Raises a topic's count of partitions, and waits until each has a leader.
    pub fn raise_partitions(&self, name: &str, partitions: i32) {
        let admin: AdminClient<DefaultClientContext> =
            self.client().create().expect("an admin client");
        let raise = NewPartitions::new(name, partitions as usize);
        let options = AdminOptions::new().request_timeout(Some(PATIENCE));
        for outcome in block_on(admin.create_partitions([&raise], &options)).expect("an answer") {
            outcome.expect("more partitions");
        }
        self.await_leaders(name, partitions);
    }

    /// The file that holds a partition's first records. The broker serves whatever is in it.
    pub fn first_segment(&self, topic: &str, partition: i32) -> PathBuf {
        self.folder.path().join(format!("data/{topic}-{partition}/{:020}.log", 0))
    }

    fn await_leaders(&self, name: &str, partitions: i32) {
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
            .set("message.max.bytes", "67108864")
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

    fn format(is_secured: bool) -> Kafka {
        let folder = tempfile::Builder::new().prefix("sonde-kafka-").tempdir().expect("a folder");
        let [port, controller, tls, sasl] = free_ports();
        let (mut listeners, mut security) =
            (format!("PLAINTEXT://127.0.0.1:{port}"), String::new());
        if is_secured {
            listeners += &format!(",SSL://127.0.0.1:{tls},SASL_SSL://127.0.0.1:{sasl}");
            security = security_settings();
        }
        let settings = format!(
            "node.id=1
            process.roles=broker,controller
            listeners={listeners},CONTROLLER://127.0.0.1:{controller}
            advertised.listeners={listeners}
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
            num.io.threads=2
            {security}"
        );
        fs::write(folder.path().join("server.properties"), settings).expect("a settings file");
        let secure_ports = is_secured.then_some([tls, sasl]);
        let kafka = Kafka { folder, port, secure_ports, process: None };
        let mut format = "format --config server.properties".to_owned();
        format += " --cluster-id c29uZGUtdGVzdC1rYWZrYQ";
        if is_secured {
            kafka.make_certificate();
            for bits in [256, 512] {
                format +=
                    &format!(" --add-scram SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]");
            }
        }
        // Formatting starts a JVM, and gives the same few files each time.
        type Files = Vec<(OsString, Vec<u8>)>;
        static FORMATTED: [OnceLock<Files>; 2] = [const { OnceLock::new() }; 2];
        let data = kafka.folder.path().join("data");
        let files = FORMATTED[usize::from(is_secured)].get_or_init(|| {
            kafka.run_tool("kafka.tools.StorageTool", &format);
            let files = fs::read_dir(&data).expect("a formatted folder").flatten();
            files.map(|file| (file.file_name(), fs::read(file.path()).expect("a file"))).collect()
        });
        fs::create_dir_all(&data).expect("a folder");
        for (name, contents) in files {
            fs::write(data.join(name), contents).expect("a file");
        }
        kafka
    }

    fn make_certificate(&self) {
        // This is `keytool`, which every Java has.
        let keytool = "sun.security.tools.keytool.Main";
        let store = format!("-alias broker -keystore broker.p12 -storepass {KEYSTORE_PASSWORD}");
        let subject = "-dname CN=broker -ext san=ip:127.0.0.1";
        self.run_tool(keytool, &format!("-genkeypair -keyalg EC {subject} {store}"));
        self.run_tool(keytool, &format!("-exportcert -rfc -file broker.pem {store}"));
    }

    fn run_tool(&self, class: &str, words: &str) {
        let status = self.java(class).args(words.split(' ')).status().expect("java to run");
        assert!(status.success(), "{class} failed:\n{}", self.log());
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
            // Verifying the broker's classes only slows its start.
            .args(["-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"])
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

    pub fn client(&self) -> ClientConfig {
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

fn security_settings() -> String {
    let (prefix, modules) = ("listener.name.sasl_ssl", "org.apache.kafka.common.security");
    let plain = format!("{modules}.plain.PlainLoginModule required user_{USER}=\"{PASSWORD}\";");
    let scram = format!("{modules}.scram.ScramLoginModule required;");
    // With no key to check by, it takes unsigned tokens.
    let bearer = format!(
        "{modules}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";"
    );
    format!(
        "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL
        ssl.keystore.type=PKCS12
        ssl.keystore.location=broker.p12
        ssl.keystore.password={KEYSTORE_PASSWORD}
        ssl.truststore.type=PEM
        ssl.truststore.location=broker.pem
        listener.name.ssl.ssl.client.auth=required
        sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
        {prefix}.oauthbearer.sasl.jaas.config={bearer}
        {prefix}.plain.sasl.jaas.config={plain}
        {prefix}.scram-sha-256.sasl.jaas.config={scram}
        {prefix}.scram-sha-512.sasl.jaas.config={scram}"
    )
}

/// All are held at once, so they differ.
fn free_ports() -> [u16; 4] {
    let listeners = [(); 4].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free port"));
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
