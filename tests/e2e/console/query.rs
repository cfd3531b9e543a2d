//! The editor, and its results.

use serde_json::{Value, json};

use super::{Console, IMAGE, NOON, SCRIPT};
use crate::process::until;

/// What an expression gives for a part of the editor, which it calls `part`.
fn in_editor(console: &Console, selector: &str, expression: &str) -> Value {
    let part = format!("$?.shadowRoot.querySelector('{selector}')");
    console.evaluate(".editor", &format!("((part) => {expression})({part})"))
}

#[track_caller]
fn editor_shows(console: &Console, selector: &str, text: &str) {
    until(&format!("{selector} to show {text}"), || {
        let shown = in_editor(console, selector, "part?.innerText");
        shown.as_str()?.contains(text).then_some(())
    });
}

/// Pastes some text over all that the editor holds.
fn paste(console: &Console, text: &str) {
    console.click(".editor");
    let all = "new KeyboardEvent('keydown', {key: 'a', ctrlKey: true})";
    in_editor(console, ".cm-content", &format!("part.dispatchEvent({all})"));
    console.evaluate(
        "html",
        &format!("($.copied = new DataTransfer()).setData('text/plain', {})", json!(text)),
    );
    let event = "new ClipboardEvent('paste', {clipboardData: document.documentElement.copied})";
    in_editor(console, ".cm-content", &format!("part.dispatchEvent({event})"));
}

#[track_caller]
fn run(console: &Console, text: &str, words: &[&str]) {
    paste(console, text);
    console.click("button.primary");
    console.shows("#results", words);
    console.has_only_text();
}

fn start() -> Console {
    let console = Console::start(&[]);
    let reading = |n: i64| {
        let device = [SCRIPT, "b"][n as usize % 2];
        json!({"deviceId": device, "timestamp": NOON + n * 60, "temperature": n})
    };
    console.import("plant.air", (0..1500).map(reading));
    console.visit("query", &["Run"]);
    console
}

#[test]
fn sql_is_completed_run_charted_saved_and_remembered() {
    let console = start();
    console.click("button.primary");
    console.shows("#results", &["2 rows", SCRIPT, "750"]);
    console.click("button[name=explain]");
    console.shows("#results", &["Summaries read", "$group", "not targeted"]);
    paste(&console, "SELECT ");
    console.press("temp");
    editor_shows(&console, ".cm-tooltip-autocomplete", "temperature");

    run(&console, "SELECT 1\nFROM air x y z", &["syntax error"]);
    editor_shows(&console, ".cm-line:has(.cm-lintRange-error)", "FROM air");
    run(&console, &format!("SELECT 1,\n\"{IMAGE}\" FROM air"), &[IMAGE, "does not exist"]);
    editor_shows(&console, ".cm-line:has(.cm-lintRange-error)", IMAGE);
    console.errors();

    run(&console, "SELECT * FROM air", &["The first 1,000 rows"]);
    let csv = console.download("button[name=csv]", "plant.air.csv");
    assert_eq!(String::from_utf8(csv).unwrap().lines().count(), 1501);

    console.click("select[name=zone] option[value='America/New_York']");
    let days = "SELECT date_trunc('day', timestamp) AS day, deviceId, count(*) FROM air GROUP BY 1, 2 ORDER BY 1, 2";
    run(&console, days, &["4 rows", "2024-06-16 00:00:00", "480"]);
    let saved: Value =
        serde_json::from_slice(&console.download("button[name=json]", "plant.air.json")).unwrap();
    assert_eq!(saved[1], json!({"day": "2024-06-15T04:00:00Z", "deviceId": "b", "count": 480}));
    console.click("button[name=Chart]");
    console.shows("#results:has(canvas)", &[&format!("{SCRIPT} · count"), "b · count"]);

    paste(&console, "SELECT 'half written");
    console.reload();
    editor_shows(&console, ".cm-content", "half written");
    console.shows("#results:has(canvas)", &["4 rows"]);
    console.click(".history button:nth-child(2)");
    editor_shows(&console, ".cm-content", "SELECT * FROM air");
    assert_eq!(console.errors(), Vec::<Value>::new());
}

#[test]
fn a_pipeline_shows_its_rows_its_faulty_stage_or_what_it_wrote() {
    let console = start();
    console.click("button[name=Pipeline]");
    editor_shows(&console, ".cm-content", "$group");
    paste(&console, "");
    console.press("[{\"$temp");
    editor_shows(&console, ".cm-tooltip-autocomplete", "$temperature");

    let odd =
        json!([{"$limit": 1}, {"$project": {IMAGE: {"$literal": 9_007_199_254_740_993_i64}}}]);
    run(&console, &odd.to_string(), &[IMAGE, "9007199254740993"]);
    let out = json!([{"$group": {"_id": "$deviceId", "n": {"$sum": 1}}}, {"$out": "totals"}]);
    run(
        &console,
        &out.to_string(),
        &["Wrote to plant.totals, which now has 2 rows", SCRIPT, "750"],
    );
    assert_eq!(console.errors(), Vec::<Value>::new());

    run(&console, "[{\"$limit\": 1},\n{\"$limit\": -1}]", &["limit"]);
    editor_shows(&console, ".cm-line:has(.cm-lintRange-error)", "-1");
}
