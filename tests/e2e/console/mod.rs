//! The console, in a real browser.

mod chart;
mod health;
mod query;

use std::ops::Deref;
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

/// A server, and a browser that shows its console.
struct Console {
    browser: Browser,
    sonde: Sonde,
}

impl Deref for Console {
    type Target = Browser;

    fn deref(&self) -> &Browser {
        &self.browser
    }
}

impl Console {
    fn start(flags: &[&str]) -> Self {
        let sonde = Sonde::start(&[&["--http", "127.0.0.1:0"], flags].concat());
        let browser = Browser::start();
        browser.open(&format!("http://{}/", sonde.http_address()));
        Self { browser, sonde }
    }

    fn import(&self, collection: &str, readings: impl IntoIterator<Item = Value>) {
        let lines = String::from_iter(readings.into_iter().map(|it| format!("{it}\n")));
        success(self.sonde.import(collection, &lines, &[]));
    }

    #[track_caller]
    fn visit(&self, page: &str, words: &[&str]) {
        self.click(&format!("nav a[href='#{page}']"));
        self.shows(&format!("#{page}-page"), words);
        self.has_only_text();
    }

    /// Follows a link, and waits until the page that was shown has gone.
    fn go(&self, page: &str, parameters: &[(&str, &str)]) {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        self.evaluate(".page", &format!("$.remove(), location.hash = '#{page}?{query}'"));
    }

    #[track_caller]
    fn draws(&self, words: &[&str]) {
        self.shows("#chart-page:has(.plot[aria-busy=false])", words);
    }

    #[track_caller]
    fn has_only_text(&self) {
        assert_eq!(self.evaluate("main script, main img", "$"), Value::Null);
    }
}

#[test]
fn the_console_shows_every_page_and_only_ever_text() {
    let console = Console::start(&["--shards", "3"]);
    let sonde = &console.sonde;
    assert!(get(&sonde.http_address(), "/").head.contains("default-src 'none'"));
    assert_eq!(get(&sonde.http_address(), "/console/tsconfig.json").status, 404);

    console.visit("overview", &["No source reads", "Nothing is stored", "1 of 1 node up"]);
    console.shows("#health", &["Healthy"]);
    console.visit("chart", &["no readings"]);
    console.visit("query", &["nothing to query"]);
    console.visit("import", &["Drop a CSV"]);
    console.visit("cluster", &[&sonde.address, "Catalog", "Shard 1", "primary"]);
    console.visit("chunks", &["no collections"]);
    console.visit("alerts", &["no alerts"]);
    console.visit("jobs", &["no jobs"]);
    console.visit("letters", &["no dead letters"]);
    console.visit("backups", &["No backups are scheduled"]);

    let broker = MockCluster::new(1).unwrap();
    broker.create_topic("air", 1, 1).unwrap();
    fill(sonde, &broker.bootstrap_servers());
    console.visit("overview", &["running", "dead letters", "plant.air", "1,514"]);
    console.visit("chunks", &[SCRIPT, "moved"]);
    console.shows(".lanes", &["Shard 0", "Shard 1", "Shard 2"]);
    console.visit("jobs", &["daily", "plant.daily", "30d"]);
    console.visit("letters", &["1 dead letter", IMAGE, "offset 0"]);
    console.visit("chart", &["from summaries", SCRIPT]);
    zoom(&console);
    assert_eq!(console.errors(), Vec::<Value>::new());

    for page in ["chart", "query", "chunks", "letters", "device"] {
        console.go(page, &[("collection", IMAGE)]);
        console.shows(&format!("#{page}-page .notice"), &["There is no collection", IMAGE]);
        console.has_only_text();
    }

    sonde.ok(&["collection", "set", "plant.air", "--keep-raw", "1d", "--yes"]);
    let ragged = [("from", "2024-06-13T13:01:00Z"), ("to", "2024-06-13T13:09:00Z")];
    console.go("chart", &[&ragged[..], &[("field", r#"["co2"]"#)]].concat());
    until("the readings to expire", || {
        sonde.query("plant.air", &json!([{"$limit": 1}])).is_empty().then_some(())
    });
    console.reload();
    console.draws(&[
        "per 5m, from summaries",
        "raw expired",
        "13:00:00 to 2024-06-13 13:10:00",
        "400",
        "60",
    ]);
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

    send(brokers, "air", IMAGE);
    let add = format!("source add air --brokers {brokers} --topic air --collection plant.air");
    sonde.ok(&Vec::from_iter(add.split(' ')));
}

fn send(brokers: &str, topic: &str, message: &str) {
    let producer: BaseProducer =
        ClientConfig::new().set("bootstrap.servers", brokers).create().unwrap();
    producer.send(BaseRecord::<(), _>::to(topic).payload(message)).unwrap();
    producer.flush(Duration::from_secs(60)).unwrap();
}

fn zoom(console: &Console) {
    let address = || console.evaluate("html", "location.hash");
    console.click("option[value*='pm2.5']");
    console.draws(&["7.25", "31.5"]);
    console.click(".chip:last-child button");
    console.write("input[name=device]", &format!("SCRI{ENTER}"));
    console.shows(".chips", &["512", SCRIPT]);
    console.click("button[name='1y']");
    console.draws(&["per 1d, from summaries", "1,513", "7.25"]);
    let year = address();

    // The year ends 180 days after noon, so its middle is half a day before the dense readings.
    console.drag("mouse", ".u-over", 12);
    console.draws(&["m, from summaries", "7.25"]);
    assert_ne!(address(), year);
    let close = "from=2024-06-13T13:00:00Z&to=2024-06-13T17:00:00Z";
    console.evaluate("html", &format!("location.hash = {year}.replace('span=1y', '{close}')"));
    console.draws(&["per 1m, from raw readings"]);
    console.drag("mouse", ".u-over", 40);
    console.draws(&["Raw readings", "2024-06-13 15:0", "7.25"]);
    console.back();
    console.shows(".caption", &["per 1m"]);
    console.has_only_text();
}

#[test]
fn a_dropped_file_is_previewed_imported_and_charted() {
    let console = Console::start(&[]);
    console.shows("#overview-page", &["Drop a CSV"]);
    let file = json!(format!("time;{IMAGE}\n2024-06-15 12:00;1,5\n2024-06-15 13:00;9,25\n"));
    console.evaluate(
        "html",
        &format!(
            "($.dropped = new DataTransfer()).items.add(new File([{file}], 'Boiler 7.csv')).kind"
        ),
    );
    console.evaluate("html", "dispatchEvent(new DragEvent('drop', {dataTransfer: $.dropped}))");
    console.shows(
        "#outcome",
        &["Import 2 readings", "Boiler 7", IMAGE, "9.25", "2024-06-15 12:00:00"],
    );
    console.write("input[name=timezone]", &format!("{SCRIPT}{ENTER}"));
    console.shows("#outcome .notice", &[SCRIPT]);
    console.write("input[name=timezone]", &format!("Europe/Rome{ENTER}"));
    console.shows("#outcome", &["2024-06-15 10:00:00"]);
    console.has_only_text();
    assert_eq!(console.sonde.status()["collections"], json!([]));

    console.click("#outcome button.primary");
    console.draws(&["Boiler 7", "9.25"]);
    assert_eq!(console.sonde.count("data.boiler_7"), 2);
}

#[test]
fn devices_alerts_and_backups_have_their_pages() {
    let console = Console::start(&[]);
    let readings = [
        json!({"deviceId": SCRIPT, "timestamp": NOON, IMAGE: "open"}),
        json!({"deviceId": SCRIPT, "timestamp": NOON + 60, "t": 71.5}),
        json!({"deviceId": "cold", "timestamp": NOON, "t": 3}),
    ];
    console.import("plant.air", readings);
    console.sonde.ok(&[
        "alert",
        "create",
        "hot",
        "--from",
        "plant.air",
        "--when",
        r#"{"t": {"$gt": 60}}"#,
    ]);
    console.visit("alerts", &["hot", "1 firing", SCRIPT, "2024-06-15 12:01:00"]);
    console.click("a[href^='#device']");
    console.shows(
        "#device-page",
        &[SCRIPT, "Last heard", "2024-06-15 12:01:00", IMAGE, "open", "71.5", "firing"],
    );
    console.has_only_text();
    console.click("#device-page a[href^='#chart']");
    console.draws(&["71.5"]);
    console.go("device", &[("collection", "plant.air"), ("device", r#"["cold"]"#)]);
    console.shows("#device-page", &["2024-06-15 12:00:00", "No alert has fired"]);

    let store = console.sonde.path("store").display().to_string();
    console.sonde.ok(&["backup", &store, "--every", "1d", "--keep", "7"]);
    let id =
        until("a backup", || Some(console.sonde.json(&["backups", &store]).pop()?["id"].take()));
    console.visit("backups", &[&store, "ago", "The newest 7", id.as_str().unwrap()]);
}
