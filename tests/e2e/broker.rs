//! Kafka as it is in production: TLS, SASL, compression and transactions. The cases share one
//! broker and one server.

use std::fs::{self, File};
use std::process::{Child, Output};
use std::thread;
use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::kafka::{KEYSTORE_PASSWORD, Kafka, PASSWORD, USER};
use crate::process::{Sonde, assert_refused, binary, success, until};

const WRONG_PASSWORD: &str = "wrong-donkey-3";
const PATIENCE: Duration = Duration::from_secs(180);

#[test]
fn sources_read_a_secured_broker_and_only_what_it_has_committed() {
    let kafka = Kafka::secured();
    let (sonde, _server) = verbose_server();
    kafka.create_topic("secured", 1);
    produce(&kafka, "secured", 0..5);
    let cases = [
        tls_and_each_sasl_mechanism_work,
        a_refused_client_says_why,
        tokens_come_from_an_oidc_provider,
        each_codec_is_read,
        an_aborted_transaction_is_not_stored,
    ];
    thread::scope(|scope| {
        for case in cases {
            let (kafka, sonde) = (&kafka, &sonde);
            scope.spawn(move || case(kafka, sonde));
        }
    });

    let log = sonde.log();
    assert!(log.contains("SASL SCRAM client in state"), "librdkafka's debugging is not in the log");
    assert_no_secret(&log);
    for format in ["table", "json", "csv"] {
        for command in [&["status"][..], &["source", "list"]] {
            assert!(run(&sonde, &[command, &["--format", format]].concat()).status.success());
        }
    }
}

fn tls_and_each_sasl_mechanism_work(kafka: &Kafka, sonde: &Sonde) {
    let tls = [
        "security.protocol=ssl".into(),
        format!("ssl.ca.pem={}", fs::read_to_string(kafka.certificate()).unwrap()),
        format!("ssl.keystore.location={}", kafka.keystore().display()),
        format!("ssl.keystore.password={KEYSTORE_PASSWORD}"),
        "debug=all".into(),
    ];
    add(sonde, "tls", &kafka.tls_brokers(), "secured", &tls);
    let mechanisms = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
    for name in mechanisms {
        add(sonde, name, &kafka.sasl_brokers(), "secured", &sasl(kafka, name, PASSWORD));
    }
    for name in ["tls"].into_iter().chain(mechanisms) {
        assert_eq!(sonde.caught_up(name)["stored"], 5, "{name}");
    }

    let locked = [&tls[..3], &[format!("ssl.keystore.password={WRONG_PASSWORD}")]].concat();
    assert_refused(&try_add(sonde, "locked", &kafka.tls_brokers(), "secured", &locked), &["PKCS"]);
}

fn tokens_come_from_an_oidc_provider(kafka: &Kafka, sonde: &Sonde) {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
    let provider = crate::registry::Registry::start(
        BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")).leak(),
    );
    let claims = serde_json::json!({"sub": USER, "exp": jiff::Timestamp::now().as_second() + 3600});
    let token = [r#"{"alg":"none"}"#, &claims.to_string(), ""]
        .map(|it| BASE64_URL_SAFE_NO_PAD.encode(it))
        .join(".");
    provider.put("/token", serde_json::json!({"access_token": token, "expires_in": 20}));
    let oidc = |secret: &str| {
        let own = [
            "method=oidc".to_owned(),
            format!("token.endpoint.url=https://{}/token", provider.address),
            format!("client.id={USER}"),
            format!("client.secret={secret}"),
            "extensions=logicalCluster=a".into(),
        ];
        let mut all = sasl(kafka, "OAUTHBEARER", "")[..3].to_vec();
        all.push(format!("https.ca.location={}", provider.authority.path("ca.pem")));
        all.extend(own.map(|property| format!("sasl.oauthbearer.{property}")));
        all
    };
    add(sonde, "oidc", &kafka.sasl_brokers(), "secured", &oidc(PASSWORD));
    assert_eq!(sonde.caught_up("oidc")["stored"], 5);
    let first = provider.requests();
    until("the tokens to be renewed", || (provider.requests() > first).then_some(()));

    assert_refused(
        &try_add(sonde, "bare", &kafka.sasl_brokers(), "secured", &oidc("")[..3]),
        &["token.endpoint.url"],
    );
    add(sonde, "wrong-oidc", &kafka.sasl_brokers(), "secured", &oidc(WRONG_PASSWORD));
    let is_explained = |it: &serde_json::Value| {
        it["error"].as_str().is_some_and(|why| why.contains("OIDC provider: it answered 401"))
    };
    until("the source to say why it waits", || {
        sonde.json(&["source", "list"]).into_iter().find(is_explained)
    });
}

fn a_refused_client_says_why(kafka: &Kafka, sonde: &Sonde) {
    let mut stranger = sasl(kafka, "PLAIN", PASSWORD);
    stranger.retain(|property| !property.starts_with("ssl.ca."));
    let cases = [
        ("wrong-plain", sasl(kafka, "PLAIN", WRONG_PASSWORD), "Invalid username or password"),
        ("wrong-scram", sasl(kafka, "SCRAM-SHA-512", WRONG_PASSWORD), "invalid credentials"),
        ("stranger", stranger, "certificate"),
    ];
    for (name, properties, _) in &cases {
        add(sonde, name, &kafka.sasl_brokers(), "secured", properties);
    }
    for (name, _, words) in cases {
        let source = until("the source to say why it waits", || {
            let source = source(sonde, name);
            source["error"].as_str()?.contains(words).then_some(source)
        });
        assert_eq!((&source["state"], &source["stored"]), (&json!("waiting"), &json!(0)));
    }
}

/// The broker compresses these, with the framing that Java's producers use.
fn each_codec_is_read(kafka: &Kafka, sonde: &Sonde) {
    let codecs = ["gzip", "snappy", "lz4", "zstd"];
    for codec in codecs {
        kafka.create_topic_with(codec, 1, &[("compression.type", codec)]);
        produce(kafka, codec, 0..100);
        add(sonde, codec, &kafka.brokers(), codec, &[]);
    }
    for codec in codecs {
        sonde.caught_up(codec);
        assert_eq!(numbers(sonde, codec), Vec::from_iter(0..100), "{codec}");
    }
}

fn an_aborted_transaction_is_not_stored(kafka: &Kafka, sonde: &Sonde) {
    kafka.create_topic("atomic", 1);
    add(sonde, "atomic", &kafka.brokers(), "atomic", &[]);
    let producer: BaseProducer = kafka.client().set("transactional.id", "t").create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    // The topic ends with an abort, which the lag must get past.
    for (n, is_committed) in [(0, true), (1, false), (2, true), (3, false)] {
        producer.begin_transaction().unwrap();
        for value in [reading(n), "damaged".into()] {
            producer.send(BaseRecord::<(), str>::to("atomic").payload(&value)).unwrap();
        }
        // An abort would otherwise discard them before the broker had them.
        producer.flush(PATIENCE).unwrap();
        match is_committed {
            true => producer.commit_transaction(PATIENCE).unwrap(),
            false => producer.abort_transaction(PATIENCE).unwrap(),
        }
    }
    until("the commits to arrive", || (numbers(sonde, "atomic").len() >= 2).then_some(()));
    let source = sonde.caught_up("atomic");
    assert_eq!([&source["stored"], &source["rejected"]], [2, 2]);
    assert_eq!(numbers(sonde, "atomic"), [0, 2]);
}

/// It is killed when this is dropped.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // These fail only if it has already gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A server that logs all that its sources and librdkafka have to say.
fn verbose_server() -> (Sonde, Server) {
    let mut sonde = Sonde::new("127.0.0.1:0", &[]);
    let mut serve = binary();
    serve.args(["serve", "--listen", &sonde.listen, "--data"]).arg(sonde.data());
    serve.env("SONDE_LOG", "info,sonde=trace,rdkafka=debug,librdkafka=debug");
    let server = Server(serve.stderr(File::create(sonde.path("log")).unwrap()).spawn().unwrap());
    sonde.address = until("the server to start", || {
        Some(sonde.log().split_once("serving gRPC on ")?.1.split_once(' ')?.0.into())
    });
    (sonde, server)
}

fn sasl(kafka: &Kafka, mechanism: &str, password: &str) -> Vec<String> {
    vec![
        "security.protocol=sasl_ssl".into(),
        format!("ssl.ca.location={}", kafka.certificate().display()),
        format!("sasl.mechanism={mechanism}"),
        format!("sasl.username={USER}"),
        format!("sasl.password={password}"),
        "debug=all".into(),
    ]
}

#[track_caller]
fn assert_no_secret(text: &str) {
    for secret in [PASSWORD, KEYSTORE_PASSWORD, WRONG_PASSWORD] {
        let line = text.lines().find(|line| line.contains(secret));
        assert_eq!(line, None);
    }
}

/// Runs a command, which must show no secret.
fn run(sonde: &Sonde, words: &[&str]) -> Output {
    let output = sonde.run(words);
    assert_no_secret(&String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()));
    output
}

/// Its collection is `a.NAME`.
fn try_add(sonde: &Sonde, name: &str, brokers: &str, topic: &str, properties: &[String]) -> Output {
    let collection = format!("a.{name}");
    let mut words = vec!["source", "add", name, "--brokers", brokers, "--topic", topic];
    words.extend(["--collection", &collection]);
    words.extend(properties.iter().flat_map(|property| ["-X", property]));
    run(sonde, &words)
}

fn add(sonde: &Sonde, name: &str, brokers: &str, topic: &str, properties: &[String]) {
    success(try_add(sonde, name, brokers, topic, properties));
}

fn source(sonde: &Sonde, name: &str) -> Value {
    sonde.json(&["source", "list"]).into_iter().find(|source| source["name"] == name).unwrap()
}

fn reading(n: i64) -> String {
    json!({"deviceId": "d", "timestamp": 1718452800 + n, "n": n}).to_string()
}

fn produce(kafka: &Kafka, topic: &str, numbers: std::ops::Range<i64>) {
    kafka.produce(topic, numbers.map(|n| (None, Some(reading(n).into()))));
}

fn numbers(sonde: &Sonde, name: &str) -> Vec<i64> {
    let rows = sonde.query(&format!("a.{name}"), &json!([{"$sort": {"n": 1}}]));
    rows.iter().map(|row| row["n"].as_i64().unwrap()).collect()
}
