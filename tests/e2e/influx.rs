//! InfluxDB's write API, through InfluxData's own clients and as Telegraf uses it.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use flate2::write::GzEncoder;
use serde_json::json;

use crate::kafka::tools;
use crate::process::{Sonde, success};
use crate::web::{get, post, request};

const HTTP: [&str; 2] = ["--http", "127.0.0.1:0"];

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn both_of_influxs_python_clients_sign_in_and_write() {
    let mut sonde = Sonde::new(
        "127.0.0.1:0",
        &[&HTTP[..], &["--auth", "--admin-password-file", "password"]].concat(),
    );
    std::fs::write(sonde.path("password"), "a: secret").unwrap();
    sonde.environment =
        vec![("SONDE_USER", "admin".into()), ("SONDE_PASSWORD", "a: secret".into())];
    sonde.restart();
    let mut python = Command::new(tools().join("senders/bin/python"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers/with_influx.py"));
    success(
        python
            .envs(sonde.environment.clone())
            .env("HTTP_ADDRESS", sonde.http_address())
            .output()
            .unwrap(),
    );
    let point = json!({"deviceId": r"cpu,host=a\ b", "timestamp": {"$date": "2024-06-15T12:00:00Z"},
        "measurement": "cpu", "tags": {"host": "a b"}, "idle": 97.5, "cores": 4, "state": "on"});
    assert_eq!(sonde.query("telegraf.cpu", &json!([])), [point]);
    assert_eq!([sonde.count("telegraf.mem"), sonde.count("telegraf.disk")], [5_000, 1]);

    let write = |query: &str| {
        post(&sonde.http_address(), &format!("/write?db=telegraf&{query}"), "up ok=true")
    };
    assert_eq!([write("u=admin&p=a:+secret").status, write("u=admin&p=wrong").status], [204, 401]);
    assert_eq!(get(&sonde.http_address(), "/v1/status?u=admin&p=a:+secret").status, 401);
}

#[test]
fn a_status_tells_a_client_whether_to_drop_divide_or_resend_its_batch() {
    let sonde = Sonde::start(&HTTP);
    let address = sonde.http_address();
    let ping = get(&address, "/ping");
    assert!(ping.status == 204 && ping.head.contains("x-influxdb-version"), "{ping:?}");
    let created = post(&address, "/query", "q=CREATE+DATABASE+%22plant%22");
    assert_eq!(created.json(), json!({"results": [{"statement_id": 0}]}));

    let lines = "a,k=1 t=1 28640880\r\n\n# note\nb t= 1\nb s=\"two\nlines\" 28640880\nx$ t=1 1\na.rejected t=1 1\na,k=1 u=2i 28640880";
    for _ in 0..2 {
        let headers = ["Content-Encoding: gzip"];
        let partial = request(
            &address,
            "POST /write?db=plant&precision=m",
            &headers,
            &gzip(lines.as_bytes()),
        );
        let error = partial.json()["error"].as_str().unwrap().to_owned();
        assert!(
            partial.status == 400
                && error.starts_with("partial write: unable to parse line 4")
                && error.ends_with("dropped=3"),
            "{error}"
        );
    }
    success(sonde.import("plant.a", "a,k=1 t=1,u=2i 1718452800000000000\n", &[]));
    let merged = sonde.query("plant.a", &json!([{"$project": {"timestamp": 1, "t": 1, "u": 1}}]));
    assert_eq!(merged, [json!({"timestamp": {"$date": "2024-06-15T12:00:00Z"}, "t": 1.0, "u": 2})]);
    assert_eq!(sonde.query("plant.b", &json!([]))[0]["s"], "two\nlines");
    assert_eq!(
        get(&address, "/query?q=show%20databases").json()["results"][0]["series"][0]["values"],
        json!([["plant"]])
    );

    let many = String::from_iter((0..130).map(|n| format!("m{n} t=1 1\n")));
    assert_eq!(post(&address, "/api/v2/write?org=x&bucket=many/autogen", many).status, 204);
    assert_eq!(sonde.count("many.m129"), 1);
    let huge = gzip(&vec![b'\n'; 49 << 20]);
    for (path, encoding, body, status) in [
        ("/api/v2/write", "identity", &b"a t=1"[..], 400),
        ("/api/v2/write?bucket=a.b", "identity", b"a t=1", 400),
        ("/api/v2/write?bucket=plant&precision=d", "identity", b"a t=1", 400),
        ("/api/v2/write?bucket=plant", "gzip", &huge[..100], 400),
        ("/api/v2/write?bucket=plant", "gzip", &huge, 413),
    ] {
        let refused = request(
            &address,
            &format!("POST {path}"),
            &[&format!("Content-Encoding: {encoding}")],
            body,
        );
        assert!(
            refused.status == status && refused.json()["message"].is_string(),
            "{path}: {refused:?}"
        );
    }
}

#[test]
fn a_write_with_no_majority_is_to_be_sent_again() {
    let mut cluster = crate::cluster::Cluster::start(3, &HTTP);
    let address = cluster[0].http_address();
    assert_eq!(post(&address, "/write?db=plant", "a t=1 1").status, 204);
    (1..3).for_each(|node| cluster.kill(node));
    let refused = post(&address, "/write?db=plant", "a t=2 2");
    assert!(refused.status == 503 && refused.head.contains("retry-after"), "{refused:?}");
}
