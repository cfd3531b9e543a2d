//! `sonde export`.

use crate::cluster::Cluster;
use crate::process::{assert_refused, success};

const READINGS: &str = r#"{"m":{"ts":{"$date":"1960-01-01T00:00:00.000000001Z"}},"id":"a","v":{"$numberLong":"7"}}
{"id":"a","m":{"ts":{"$date":"2024-06-15T12:00:00.000000001Z"},"x":[1,2.0,{"$numberLong":"3"}]},"v":-0.0}
{"id":"a","m":{"ts":{"$date":"2024-06-15T12:00:00.000000002Z"}},"v":{"$numberDouble":"NaN"},"e":{}}
{"id":"z","m":{"ts":{"$date":"2024-06-15T12:00:00Z"}},"v":"=1+1\n","a.b":null,"big":3000000000}
{"id":{"$numberLong":"5"},"m":{"ts":{"$date":"2261-01-01T00:00:00.5Z"}},"_id":{"$oid":"666d82400000000000000001"},"d":{"$numberDecimal":"1.10"},"at":{"$date":"2024-06-15T12:00:00.123Z"}}"#;

fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

#[test]
fn what_is_exported_imports_back_unchanged() {
    let mut cluster = Cluster::start(1, &["--shards", "2"]);
    let router = cluster.add_router();
    let (sonde, fields) = (&cluster[router], ["--device-field", "id", "--time-field", "m.ts"]);
    success(sonde.import("a.first", READINGS, &fields));
    assert_eq!(sorted(&sonde.ok(&["export", "a.first"])), sorted(READINGS));
    success(sonde.import("a.second", &sonde.ok(&["export", "a.first", "--canonical"]), &fields));
    assert_eq!(sorted(&sonde.ok(&["export", "a.second"])), sorted(READINGS));
    let filtered = sonde.ok(&["export", "a.first", "--filter", r#"{"id": "a"}"#]);
    assert_eq!(filtered.lines().count(), 3);

    let document = "{\"_id\":{\"$numberLong\":\"1\"},\"ts\":1718452800000000000}\n";
    success(sonde.import("a.plain", document, &["--plain"]));
    assert_eq!(sonde.ok(&["export", "a.plain"]), document);

    assert_refused(&sonde.run(&["export", "a.none"]), &["a.none"]);
    assert_refused(&sonde.run(&["export", "a.first", "--filter", "[]"]), &["filter"]);
    assert_refused(&sonde.run(&["export", "a.first", "--format", "csv"]), &["sonde query"]);
}
