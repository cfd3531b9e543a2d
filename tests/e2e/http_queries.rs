//! `POST /v1/query`.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::process::{Sonde, success};
use crate::web::post;

const NOON: i64 = 1_718_452_800_000;
const HOUR: i64 = 3_600_000;

/// The body of the Grafana recipe, with its variables filled in as Grafana documents them. Its
/// range starts inside a bucket.
fn panel() -> Value {
    let page = include_str!("../../docs/grafana.md");
    let recipe = page.split_once("## Infinity").unwrap().1.split_once("```json").unwrap().1;
    let body = (recipe.split_once("```").unwrap().0)
        .replace("${__from}", &(NOON + 90_000).to_string())
        .replace("${__to}", &(NOON + 2 * HOUR).to_string())
        .replace("${__interval_ms}", &HOUR.to_string())
        .replace("${device:json}", r#"["$a"]"#);
    serde_json::from_str(&body).unwrap()
}

#[test]
fn a_dashboard_gets_flat_rows_from_summaries() {
    let sonde = Sonde::start(&["--http", "127.0.0.1:0", "--shards", "3"]);
    let http = sonde.http_address();
    let ask = |rest: &str, body: &Value| {
        post(&http, &format!("/v1/query/a.readings{rest}"), body.to_string())
    };
    let reading = |n: i64| {
        let (device, minute) = (["$a", "=1+1", "c"][n as usize % 3], n / 3);
        let time = NOON + minute * 60_000;
        format!("{}\n", json!({"deviceId": device, "timestamp": time, "temperature": minute}))
    };
    success(sonde.import("a.readings", &String::from_iter((0..540).map(reading)), &[]));

    let row = |time, mean| json!({"time": time, "device": "$a", "temperature": mean});
    let rows = json!([row("2024-06-15T12:00:00Z", 29.5), row("2024-06-15T13:00:00Z", 89.5)]);
    assert_eq!(ask("", &panel()).json(), rows);
    let plan = ask("?explain", &panel()).json();
    assert_eq!((&plan["targeted"], plan["shards"].as_array().unwrap().len()), (&json!(true), 1));
    assert_eq!((&plan["summariesRead"], &plan["readingsRead"]), (&json!(2), &json!(0)), "{plan}");

    let range = "?from=2024-06-15T12:00:00Z&to=2024-06-15T14:00:00Z&interval=1h";
    let by_url = |rest: &str| ask(&format!("{range}{rest}"), &panel()["pipeline"]);
    assert_eq!(by_url("&devices=$a&devices=none").json(), rows);
    assert_eq!(by_url("&devices=none").json(), json!([]));
    let sheet = by_url("&devices=%3D1%2B1&format=csv&limit=1");
    assert_eq!(sheet.body, "time,device,temperature\n2024-06-15T12:00:00Z,'=1+1,29.5\n");
    assert!(sheet.head.contains("text/csv") && !sheet.head.contains("text/plain"), "{sheet:?}");

    let odd = json!({"a": {"b": 1}, "a.b": 2, "list": [1], "nan": {"$numberDouble": "NaN"}});
    let odd = json!([{"$limit": 1}, {"$replaceWith": {"$literal": odd}}]);
    assert_eq!(ask("", &odd).json(), json!([{"a.b": 1, "a.b_": 2, "list": "[1]", "nan": "NaN"}]));
    assert_eq!(ask("?format=canonical", &odd).json()[0]["a"], json!({"b": {"$numberInt": "1"}}));

    for (rest, body, word) in [
        ("", json!({}), "no pipeline"),
        ("", json!("text"), "neither"),
        ("?colour=red", json!([]), "colour"),
        ("?from=yesterday", json!([]), "not a time"),
        ("?from=2025-01-01&to=2024-01-01", json!([]), "later"),
        ("?interval=0", json!([]), "not a duration"),
        ("?limit=-1", json!([]), "not a count"),
        ("?format=csv", json!({"pipeline": [], "format": "json"}), "twice"),
        ("?interval=5m", json!({"pipeline": [], "let": {"interval": 1}}), "second time"),
        ("", json!([{"$nonesuch": 1}]), "$nonesuch"),
    ] {
        let refused = ask(rest, &body);
        assert!(refused.status == 400 && refused.body.contains(word), "{refused:?}");
    }

    // About 6 MB of rows, of which the last three divide by zero if the divisor is 179.
    let long = |divisor: i64| {
        let ratio = json!({"$divide": [1, {"$subtract": ["$temperature", divisor]}]});
        json!([
            {"$sort": {"timestamp": 1}},
            {"$set": {"copy": {"$range": [0, 10]}}},
            {"$unwind": "$copy"},
            {"$set": {"ratio": ratio, "padding": "x".repeat(1000)}},
        ])
    };
    assert_eq!(ask("", &long(-1)).json().as_array().unwrap().len(), 5400);
    assert_eq!(ask("?format=csv", &long(-1)).body.lines().count(), 5401);
    assert_eq!(ask("?format=csv", &long(179)).status, 400);
    let cut = ask("", &long(179));
    assert!(cut.status == 200 && serde_json::from_str::<Value>(&cut.body).is_err());

    let (mut stream, body) = (TcpStream::connect(&http).unwrap(), long(179).to_string());
    let head = format!("Host: {http}\r\nConnection: close\r\nContent-Length: {}", body.len());
    write!(stream, "POST /v1/query/a.readings HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
    let mut chunked = String::new();
    stream.read_to_string(&mut chunked).unwrap();
    assert!(chunked.starts_with("HTTP/1.1 200") && !chunked.ends_with("\r\n0\r\n\r\n"));
}
