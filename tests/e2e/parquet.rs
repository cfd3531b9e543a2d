//! Parquet, as pyarrow, pandas and DuckDB write and read it.

use std::path::Path;
use std::process::Command;

use crate::kafka::tools;
use crate::process::{Sonde, binary, success};

fn python(cases: &str) {
    let mut sonde = Sonde::start(&["--shards", "2", "--http", "127.0.0.1:0"]);
    let mut python = Command::new(tools().join("sql-clients/bin/python"));
    python
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers/with_parquet.py"))
        .arg(cases)
        .env("SONDE_BINARY", binary().get_program())
        .env("SONDE_SERVER", &sonde.address)
        .env("HTTP_URL", format!("http://{}", sonde.http_address()));
    success(python.output().unwrap());
    assert!(sonde.is_running());
}

#[test]
fn what_other_tools_write_is_imported() {
    python("Imports");
}

#[test]
fn bad_files_are_refused_and_the_node_goes_on() {
    python("BadFiles");
}

#[test]
fn exports_and_results_open_in_other_tools() {
    python("Exports");
}
