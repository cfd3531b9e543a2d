//! Generated readings and queries, answered by Sonde and by a real PostgreSQL.
//!
//! `SONDE_TEST_SEED` picks other data and queries, and `SONDE_TEST_CASES` says how many.

use super::run_script;

#[test]
fn sonde_answers_as_postgresql_does() {
    run_script("differential.py", &[]);
}
