//! PostgreSQL's own clients, on `--postgres`.

use super::run_script;

#[test]
fn psql_describes_tables_and_runs_queries() {
    run_script("clients.py", &["Psql"]);
}

#[test]
fn psycopg_lists_tables_and_runs_queries() {
    run_script("clients.py", &["Psycopg", "Psycopg2"]);
}

#[test]
fn pandas_reads_through_sqlalchemy() {
    run_script("clients.py", &["Pandas", "PandasOnPsycopg2"]);
}

#[test]
fn the_jdbc_driver_lists_tables_and_runs_queries() {
    run_script("clients.py", &["Jdbc"]);
}
