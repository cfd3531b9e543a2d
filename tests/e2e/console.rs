//! The console, in a real browser.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::process::{Sonde, success, until};
use crate::web::get;

const NOON: i64 = 1_718_452_800;
const DAY: i64 = 86_400;
const SCRIPT: &str = "<script>";
const IMAGE: &str = "<img src=x onerror=alert(1)>";
/// WebDriver's code for the key.
const ENTER: char = '\u{e007}';

#[test]
fn the_console_shows_every_page_and_only_ever_text() {
    let sonde = Sonde::start(&["--http", "127.0.0.1:0", "--shards", "2"]);
    let http = sonde.http_address();
    assert!(get(&http, "/").head.contains("default-src 'none'"));
    assert_eq!(get(&http, "/console/tsconfig.json").status, 404);
    let browser = Browser::start();
    browser.open(&format!("http://{http}/"));
    let visit = |page: &str, words: &[&str]| {
        browser.click(&format!("nav a[href='#{page}']"));
        browser.shows(&format!("#{page}-page"), words);
        assert_eq!(browser.evaluate("main script, main img", "$"), Value::Null);
    };

    visit("overview", &["No source reads", "Nothing is stored", "1 of 1 node up"]);
    visit("chart", &["no readings"]);
    visit("pipeline", &["nothing to query"]);
    visit("cluster", &[&sonde.address, "Catalog", "Shard 1", "primary"]);
    visit("chunks", &["no collections"]);
    visit("jobs", &["no jobs"]);
    visit("letters", &["no dead letters"]);

    let broker = MockCluster::new(1).unwrap();
    broker.create_topic("air", 1, 1).unwrap();
    fill(&sonde, &broker.bootstrap_servers());
    visit("overview", &["running", "dead letters", "plant.air", "1,514"]);
    visit("chunks", &["Key line", SCRIPT, "moved", "Shard 1"]);
    visit("jobs", &["daily", "plant.daily", "30d"]);
    visit("letters", &["1 dead letter", IMAGE, "offset 0"]);

    visit("chart", &["Raw readings", SCRIPT]);
    zoom(&browser);
    visit("pipeline", &["Run"]);
    run_pipelines(&browser);

    sonde.ok(&["collection", "set", "plant.air", "--keep-raw", "1d", "--yes"]);
    visit("chart", &["per 5m, from summaries", "raw expired", "400"]);

    drop(sonde);
    browser.shows("#health", &["No answer"]);
}

/// A year of one device, dense in its middle; a device that is a number; a move, a job and a dead
/// letter. No field has its usual name.
fn fill(sonde: &Sonde, brokers: &str) {
    let reading = |device: Value, time: i64, level: f64| {
        let fields = json!({"meta": {"id": device}, "at": time, "co2": 400, "pm2.5": level});
        format!("{fields}\n")
    };
    let months = (-6..=6).map(|month| NOON + month * 30 * DAY);
    let times = months.chain((1..=1500).map(|n| NOON - 2 * DAY + n * 10));
    let mut text = String::from_iter(times.map(|time| reading(json!(SCRIPT), time, 7.25)));
    text += &reading(json!(512), NOON + 180 * DAY, 31.5);
    let fields = ["--device-field", "meta.id", "--time-field", "at"];
    sonde.ok(&["balancer", "off"]);
    success(sonde.import("plant.air", &text, &fields));

    let at = json!({"meta.id": SCRIPT}).to_string();
    sonde.ok(&["chunk", "split", "plant.air", "--at", &at]);
    for shard in ["0", "1"] {
        sonde.ok(&["chunk", "move", "plant.air", "--containing", &at, "--to", shard]);
    }
    sonde.ok(&Vec::from_iter(
        "job create daily --from plant.air --into plant.daily --window 30d".split(' '),
    ));

    let producer: BaseProducer =
        ClientConfig::new().set("bootstrap.servers", brokers).create().unwrap();
    producer.send(BaseRecord::<(), _>::to("air").payload(IMAGE)).unwrap();
    producer.flush(Duration::from_secs(60)).unwrap();
    let add = format!("source add air --brokers {brokers} --topic air --collection plant.air");
    sonde.ok(&Vec::from_iter(add.split(' ')));
}

fn zoom(browser: &Browser) {
    let address = || browser.evaluate("html", "location.hash");
    let drawn = |words: &[&str]| {
        until("the chart", || (browser.evaluate(".plot", "$.ariaBusy") == "false").then_some(()));
        browser.shows("#chart-page", words);
    };
    browser.click("option[value*='pm2.5']");
    drawn(&["7.25", "31.5"]);
    browser.click(".chip:last-child button");
    browser.write("input[name=device]", &format!("SCRI{ENTER}"));
    browser.shows(".chips", &["512", SCRIPT]);
    browser.click(".toolbar .group button:nth-child(6)");
    drawn(&["per 1d, from summaries", "1,513", "7.25"]);
    let year = address();

    // The year ends 180 days after noon, so its middle is half a day before the dense readings.
    browser.drag(".u-over", 12);
    drawn(&["m, from summaries", "7.25"]);
    assert_ne!(address(), year);
    let close = "from=2024-06-13T13:00:00Z&to=2024-06-13T17:00:00Z";
    browser.evaluate("html", &format!("location.hash = {year}.replace('span=1y', '{close}')"));
    browser.shows(".caption", &["per 1m, from raw readings"]);
    browser.drag(".u-over", 40);
    drawn(&["Raw readings", "2024-06-13 15:0", "7.25"]);
    let is_drawn = "$.getContext('2d').getImageData(0, 0, $.width, $.height).data.some(Boolean)";
    assert_eq!(browser.evaluate(".plot canvas", is_drawn), true);
    browser.back();
    browser.shows(".caption", &["per 1m"]);
    assert_eq!(browser.evaluate("main script", "$"), Value::Null);
}

fn run_pipelines(browser: &Browser) {
    browser.click("button.primary");
    browser.shows("#results", &["2 rows", SCRIPT, "1513"]);
    browser.shows("#plan", &["Summaries read", "$group", "not targeted"]);

    let odd =
        json!([{"$limit": 1}, {"$project": {IMAGE: {"$literal": 9_007_199_254_740_993_i64}}}]);
    browser.write("textarea", &odd.to_string());
    browser.click("button.primary");
    browser.shows("#results", &[IMAGE, "9007199254740993"]);
    browser.shows("#plan", &[IMAGE]);
    assert_eq!(browser.evaluate("main script, main img", "$"), Value::Null);
    assert_eq!(browser.errors(), Vec::<Value>::new());

    browser.write("textarea", r#"[{"$nonesuch": 1}]"#);
    browser.click("button.primary");
    browser.shows("#results .notice", &["$nonesuch"]);
}
