//! SQL on `--postgres`, beside a real PostgreSQL and through its real clients.
//!
//! For those, the scripts in `tests/sql` load the data and hold the assertions.

mod clients;
mod differential;
mod tables;
mod wire;

use std::path::Path;
use std::process::Command;

use crate::kafka::tools;
use crate::process::{Sonde, binary};

/// Runs a script against a new server with three shards.
#[track_caller]
fn run_script(script: &str, arguments: &[&str]) {
    let sonde = Sonde::start(&["--postgres", "127.0.0.1:0", "--shards", "3"]);
    let mut python = Command::new(tools().join("sql-clients/bin/python"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sql").join(script));
    python.arg(sonde.postgres_address()).args(arguments);
    python.env("SONDE_BIN", binary().get_program()).env("SONDE_SERVER", &sonde.address);
    for variable in ["SONDE_USER", "SONDE_PASSWORD", "SONDE_TLS_CA", "PGTZ"] {
        python.env_remove(variable);
    }
    let output = python.output().expect("the Python that `make test` installs");
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
