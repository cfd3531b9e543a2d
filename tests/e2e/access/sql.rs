//! TLS, SCRAM and rights on `--postgres`, through psql.

use std::process::{Command, Output};

use super::{Guarded, password};
use crate::kafka::tools;
use crate::process::success;

impl Guarded {
    fn psql(&self, user: &str, password: &str, database: &str, mode: &str, sql: &str) -> Output {
        let (address, authority) = (self.sonde.postgres_address(), self.authority.path("ca.pem"));
        let uri = format!(
            "postgresql://{user}@{address}/{database}?sslmode={mode}&sslrootcert={authority}"
        );
        let mut psql = Command::new(tools().join("bin/psql"));
        psql.args([
            "--no-psqlrc",
            "--no-password",
            "--tuples-only",
            "--no-align",
            "--command",
            sql,
            &uri,
        ]);
        psql.env("PGPASSWORD", password).output().unwrap()
    }
}

#[test]
fn sql_needs_tls_a_password_and_the_right_to_read() {
    let server = Guarded::start(&[("reader", &["plant=read"])]);
    let right = password("reader");
    let answer = |sql| success(server.psql("reader", &right, "plant", "verify-full", sql));
    assert_eq!(answer("SELECT t, current_user FROM readings"), "1|reader\n");
    assert_eq!(
        answer("SELECT datname FROM pg_database WHERE datname IN ('plant', 'other')"),
        "plant\n"
    );

    let refused = [
        ("reader", &*right, "plant", "disable", "SELECT 1", "requires TLS"),
        ("reader", "wrong", "plant", "verify-full", "SELECT 1", "authentication failed"),
        ("nobody", &right, "plant", "verify-full", "SELECT 1", "authentication failed"),
        ("reader", &right, "other", "verify-full", "SELECT 1", "not authorized"),
        (
            "reader",
            &right,
            "plant",
            "verify-full",
            "SELECT * FROM other.readings",
            "does not exist",
        ),
    ];
    for (user, password, database, mode, sql, cause) in refused {
        let output = server.psql(user, password, database, mode, sql);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(cause), "{cause}: {error}");
    }
}
