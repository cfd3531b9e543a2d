//! What reaches a terminal, a spreadsheet or a pipe.

use std::io::Read;
use std::process::Stdio;

use sonde::fleet::Fleet;

use crate::process::{Sonde, success};
use crate::workload::{READINGS, lines};

#[test]
fn stored_text_cannot_drive_a_terminal_or_a_spreadsheet() {
    let sonde = Sonde::start(&[]);
    let text = r#"{"_id": 1, "note": "=1+1", "at": {"x": -2.5}}
                  {"_id": 2, "note": "\u001b[2Ja,\nb", "@late": {"$numberLong": "7"}}"#;
    success(sonde.import("a.b", text, &["--plain"]));
    let query = |flags: &[&str]| {
        sonde.ok(&[&["query", "a.b", r#"[{"$sort": {"_id": 1}}]"#], flags].concat())
    };
    assert_eq!(
        query(&["--format", "csv"]),
        "_id,note,at.x,'@late\n1,'=1+1,-2.5,\n2,\"\u{1b}[2Ja,\nb\",,7\n"
    );
    let table = query(&[]);
    assert!(table.contains(r"\u{1b}[2Ja,\nb") && table.lines().count() == 3, "{table}");
    let canonical = query(&["--format", "json", "--canonical"]);
    assert!(canonical.contains(r#""_id":{"$numberInt":"2"}"#), "{canonical}");
    assert!(canonical.contains(r#"{"$numberLong":"7"}"#), "{canonical}");
}

#[test]
fn a_reader_that_has_had_enough_is_no_error() {
    let sonde = Sonde::start(&[]);
    success(sonde.import(
        READINGS,
        &lines(Fleet { devices: 50, rounds: 100, ..Fleet::default() }),
        &[],
    ));
    for format in ["table", "json", "csv"] {
        let mut query = sonde.command(&["query", READINGS, "[]", "--format", format]);
        let mut query = query.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        query.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
        let output = query.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{format}: {output:?}");
    }
}
