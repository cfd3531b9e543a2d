//! `POST /v1/write`, and the same through gRPC.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::kafka::tools;
use crate::process::{Sonde, success};
use crate::web::{post, request};

const CSV: &str = "Device ID;time;t\r\na;15.06.2024 14:00:00;20,5\r\nb;15.06.2024 14:00:00;21\r\n";

fn gzip(text: &str) -> Vec<u8> {
    let gzip = Command::new("gzip").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut gzip = gzip.unwrap();
    gzip.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    gzip.wait_with_output().unwrap().stdout
}

#[test]
fn a_body_is_read_as_a_file_is() {
    let sonde = Sonde::start(&["--http", "127.0.0.1:0"]);
    let http = sonde.http_address();
    let all = |name| sonde.query(name, &json!([{"$sort": {"t": 1}}]));
    success(sonde.import("a.file", CSV, &["--timezone", "+02:00"]));
    assert_eq!(all("a.file")[0]["time"], json!({"$date": "2024-06-15T12:00:00Z"}));

    let written = post(&http, "/v1/write/a.http?timezone=%2B02:00", gzip(CSV));
    assert_eq!((written.status, &written.json()["stored"]), (200, &json!(2)), "{written:?}");
    assert!(written.body.contains("Device ID"), "{written:?}");
    assert_eq!(all("a.http"), all("a.file"));

    // "deviceId,ts,t\na,1718452800,3\n"
    let file = "ZGV2aWNlSWQsdHMsdAphLDE3MTg0NTI4MDAsMwo=";
    let import = json!({"collection": "a.grpc", "file": file}).to_string();
    let mut grpcurl = Command::new(tools().join("bin/grpcurl"));
    grpcurl.args(["-plaintext", "-d", &import, &sonde.address, "sonde.v1.Ingest/Import"]);
    success(grpcurl.output().unwrap());
    assert_eq!(all("a.grpc")[0]["t"], 3);

    let lines = "air,room=a t=1.5 1718452800000000000\nair,room=b t=\n";
    let partly = post(&http, "/v1/write/a.lines", lines);
    let report = partly.json();
    assert_eq!(
        (partly.status, &report["stored"], &report["rejected"]),
        (400, &json!(1), &json!(1))
    );
    assert_eq!((&report["rejections"][0]["line"], sonde.count("a.lines")), (&json!(2), 1));

    let metrics = "device,ts,metric,v\na,1718452800,t,1\na,1718452800,h,2\n";
    assert!(post(&http, "/v1/write/a.metrics", metrics).body.contains("differ in"));
    assert_eq!(sonde.count("a.metrics"), 2);

    post(&http, "/v1/write/a.ids", r#"{"device": "7", "ts": 1718452800}"#);
    post(&http, "/v1/write/a.ids", "device,ts\n7,1718452800\n");
    assert_eq!(sonde.count("a.ids"), 1);

    for (path, word) in [("a.none?colour=red", "colour"), ("none", "none"), ("a.none", "time")] {
        let refused = post(&http, &format!("/v1/write/{path}"), "x,y\n1,2\n");
        assert!(refused.status == 400 && refused.body.contains(word), "{refused:?}");
    }
    let send = |header: &str, body: &[u8]| request(&http, "POST /v1/write/a.file", &[header], body);
    let mut largest = format!("{}\n", " ".repeat(1023)).repeat(48 << 10).into_bytes();
    let line = br#"{"Device ID": "c", "time": 1718452800}"#;
    largest[..line.len()].copy_from_slice(line);
    assert_eq!(send("Accept: */*", &largest).json()["stored"], 1);
    assert_eq!(send(&format!("Content-Length: {}", largest.len() + 1), b"").status, 413);

    for foreign in ["Origin: https://example.com", "Origin: null", "Host: example.com"] {
        assert_eq!(send(foreign, CSV.as_bytes()).status, 403, "{foreign}");
    }
    assert_eq!(sonde.count("a.file"), 3);
    assert_eq!(send(&format!("Origin: http://{http}"), CSV.as_bytes()).status, 200);
}
