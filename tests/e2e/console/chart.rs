//! What the chart draws, and what its legend says.

use serde_json::{Value, json};

use super::{Console, DAY, ENTER, IMAGE, NOON, SCRIPT};
use crate::process::until;

/// Opens a chart of the device `a`, and returns its lowest, its highest, and its count or total.
#[track_caller]
fn legend(console: &Console, field: &str, more: &[(&str, &str)]) -> Value {
    let field = json!([field]).to_string();
    let choice = [("collection", "plant.air"), ("devices", r#"[["a"]]"#), ("field", &field)];
    console.go("chart", &[&choice[..], more].concat());
    console.draws(&["Highest"]);
    console.evaluate(".legend tbody tr", "[...$.cells].slice(3).map((it) => it.innerText)")
}

/// How many of the plot's columns of pixels have the first series' colour.
fn inked_columns(console: &Console) -> u64 {
    let count = "new Set([...$.getContext('2d').getImageData(0, 0, $.width, $.height).data.entries()] \
        .filter(([at, value], _, all) => at % 4 == 0 && value == 13 && all[at + 1][1] == 148) \
        .map(([at]) => at / 4 % $.width)).size";
    until("ink", || console.evaluate(".plot canvas", count).as_u64().filter(|&it| it > 0))
}

/// Three days, each minute. `kwh` rises by 1, `t` has blanks, an array and a text beside its peak, and
/// `old.level` stops after an hour.
fn meter() -> impl Iterator<Item = Value> {
    (0..3 * 1440).map(|n| {
        let mut reading =
            json!({"deviceId": "a", "timestamp": NOON + n * 60, "row_id": n, "flat": 5, "kwh": n});
        reading["t"] = match n {
            1000 => json!(999),
            1001 => json!("ERR"),
            2001 => json!([3, 4]),
            _ if n % 2 == 1 => Value::Null,
            _ => json!(20),
        };
        reading["blank"] = if n % 4 == 0 { json!(n) } else { Value::Null };
        if n < 60 {
            reading["old.level"] = json!(n);
        }
        reading
    })
}

#[test]
fn the_legend_is_of_the_numbers_in_view() {
    let console = Console::start(&[]);
    console.import("plant.air", meter());
    console.visit("chart", &["Highest"]);
    let opened = console.evaluate("select[name=field]", "$.value");
    assert!(![r#"["row_id"]"#, r#"["flat"]"#].contains(&opened.as_str().unwrap()), "{opened}");

    assert_eq!(legend(&console, "t", &[]), json!(["20", "999", "2,160"]));
    assert_eq!(legend(&console, "blank", &[]), json!(["0", "4,316", "1,080"]));
    assert_eq!(legend(&console, "old.level", &[("span", "1h")]), json!(["0", "59", "60"]));
    // Both ends cut a step.
    let ragged = [("from", "2024-06-15T12:02:00Z"), ("to", "2024-06-17T12:03:00Z")];
    assert_eq!(legend(&console, "kwh", &ragged), json!(["2", "2,882", "2,881"]));
    let csv = String::from_utf8(console.download("button[name=csv]", "plant.air.csv")).unwrap();
    assert!(
        csv.starts_with("device,time,mean,min,max,readings,first,last\na,2024-06-15T12:00:00Z,8"),
        "{csv}"
    );
    assert!(console.download("button[name=parquet]", "plant.air.parquet").starts_with(b"PAR1"));

    // Days follow the zone: in Kolkata, the first has six and a half hours of readings.
    console.click("select[name=zone] option[value^='Asia/Calcutta'], select[name=zone] option[value='Asia/Kolkata']");
    let summer =
        [("show", "increase"), ("from", "2024-06-01T00:00:00Z"), ("to", "2024-08-15T00:00:00Z")];
    assert_eq!(legend(&console, "kwh", &summer), json!(["390", "1,440", "4,319"]));
    console.draws(&["Increase per 1d", "2024-06-18 00:00:00"]);
    assert_eq!(console.errors(), Vec::<Value>::new());

    // The summary of the text's bucket has no maximum among its numbers.
    console.sonde.ok(&["collection", "set", "plant.air", "--keep-raw", "1d", "--yes"]);
    until("the readings to expire", || {
        console.sonde.query("plant.air", &json!([{"$limit": 1}])).is_empty().then_some(())
    });
    assert_eq!(legend(&console, "t", &[]), json!(["20", "–", "–"]));
}

#[test]
fn a_lone_reading_is_a_dot_also_on_a_phone() {
    let console = Console::start(&[]);
    let times = (0..200).flat_map(|n| [n, 20 * DAY + n]).chain([10 * DAY + 3600]);
    let value = |time| if time == 10 * DAY + 3600 { 99 } else { 1 };
    console.import(
        "plant.air",
        times.map(|time| json!({"deviceId": "a", "timestamp": NOON + time, "t": value(time)})),
    );
    assert_eq!(legend(&console, "t", &[]), json!(["1", "99", "401"]));
    // Ramps would cross the whole plot, and the dense ends alone take a column or two.
    let inked = inked_columns(&console);
    assert!((3..30).contains(&inked), "{inked}");

    console.become_a_phone();
    for page in ["overview", "query", "import", "cluster", "chunks", "chart"] {
        console.visit(page, &[]);
        console.shows(".page:has(.card table, .editor, .empty input)", &[]);
        assert_eq!(console.evaluate("html", "$.scrollWidth"), 375, "{page}");
    }
    console.draws(&["401"]);
    console.drag("touch", ".u-over", 60);
    until("a zoom", || {
        (console.evaluate("html", "location.hash.includes('from=')") == true).then_some(())
    });
    console.draws(&["2024-06-25"]);
}

#[test]
fn the_finder_puts_an_exact_name_first_and_refuses_a_ninth_device() {
    let console = Console::start(&[]);
    let longer = (0..60).map(|n| format!("{n} ДОМ-1"));
    let names = longer.chain(["дом-1", IMAGE, SCRIPT].map(String::from));
    console.import(
        "plant.air",
        names.map(|name| json!({"deviceId": name, "timestamp": NOON, "t": 1})),
    );
    let seven = Value::from_iter((0..7).map(|n| json!([format!("{n} ДОМ-1")]))).to_string();
    console.go("chart", &[("collection", "plant.air"), ("devices", &seven)]);
    console.draws(&["6 ДОМ-1"]);
    console.write("input[name=device]", &format!("Дом-1{ENTER}"));
    console.shows(".chip:nth-child(8)", &["дом-1"]);
    console.write("input[name=device]", &format!("(1)>{ENTER}"));
    console.shows("#chart-page .notice", &["at most 8 devices", IMAGE]);
    console.shows(".chip:first-child", &["0 ДОМ-1"]);
    console.has_only_text();
}
