//! TLS, users and rights, through `sonde`, grpcurl, curl and pymongo.

mod console;
mod folders;
mod guessing;
mod nodes;
mod setting;
mod sql;
mod users;
mod walk;

use std::io::Write;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use mongodb::error::ErrorKind;
use serde_json::Value;

use crate::authority::Authority;
use crate::kafka::tools;
use crate::process::{Sonde, success};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const READING: &str = r#"{"deviceId": "a", "timestamp": "2024-06-15T00:00:00Z", "t": 1}"#;

/// With a colon, which ends the name in Basic credentials, and a letter beyond ASCII.
fn password(user: &str) -> String {
    format!("{user}: pässword")
}

fn with_input(mut command: Command, line: &str) -> Output {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "{line}").unwrap();
    child.wait_with_output().unwrap()
}

/// The code with which the MongoDB port refuses a query. `credentials` are like `ann:secret@`.
fn mongo_refusal(address: &str, credentials: &str, options: &str) -> Option<i32> {
    let query = async {
        let uri = format!("mongodb://{credentials}{address}/?{options}");
        let client = mongodb::Client::with_uri_str(uri).await?;
        client.database("plant").run_command(bson::doc! { "count": "readings" }).await
    };
    match *tokio::runtime::Runtime::new().unwrap().block_on(query).err()?.kind {
        ErrorKind::Command(error) => Some(error.code),
        ErrorKind::Authentication { .. } => Some(18),
        other => panic!("{other}"),
    }
}

/// Its client commands are `admin`'s. It has not been started.
fn guarded_node(authority: &Authority, flags: &[&str]) -> Sonde {
    let secret = authority.path("password");
    std::fs::write(&secret, password("admin") + "\n").unwrap();
    let own = ["--auth", "--admin-password-file", &secret];
    let ports = ["--http", "127.0.0.1:0", "--mongo", "127.0.0.1:0", "--postgres", "127.0.0.1:0"];
    let mut sonde = Sonde::new("127.0.0.1:0", &[&own[..], &ports, flags].concat());
    sonde.flags.extend(authority.flags("node"));
    sonde.environment = vec![
        ("SONDE_TLS_CA", authority.path("ca.pem")),
        ("SONDE_USER", "admin".into()),
        ("SONDE_PASSWORD", password("admin")),
    ];
    sonde
}

/// A node with TLS and `--auth`, and a reading in each of the databases `plant` and `other`.
struct Guarded {
    sonde: Sonde,
    authority: Authority,
}

impl Guarded {
    fn start(users: &[(&str, &[&str])]) -> Self {
        let authority = Authority::new();
        let mut sonde = guarded_node(&authority, &[]);
        sonde.restart();
        for collection in ["plant.readings", "other.readings"] {
            success(sonde.import(collection, READING, &[]));
        }
        let this = Self { sonde, authority };
        for &(name, grants) in users {
            let words = [&["user", "add", name], grants].concat();
            success(this.with_password("admin", &words, &password(name)));
        }
        this
    }

    fn command(&self, user: &str, words: &[&str]) -> Command {
        let mut command = self.sonde.command(words);
        command.env("SONDE_USER", user).env("SONDE_PASSWORD", password(user));
        command
    }

    fn run(&self, user: &str, words: &[&str]) -> Output {
        self.command(user, words).output().unwrap()
    }

    fn with_password(&self, user: &str, words: &[&str], new: &str) -> Output {
        with_input(self.command(user, words), new)
    }

    fn grpcurl(&self, flags: &[&str], rpc: &str) -> Output {
        let mut grpcurl = Command::new(tools().join("bin/grpcurl"));
        grpcurl.args(["-cacert", &self.authority.path("ca.pem")]).args(flags);
        grpcurl.args([&self.sonde.address, rpc]).output().unwrap()
    }

    /// The status and the whole answer. A POST sends a reading, or a pipeline to a query's route.
    fn curl(&self, user: Option<&str>, method: &str, path: &str) -> (u16, String) {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sSi", "--noproxy", "*", "--cacert", &self.authority.path("ca.pem")]);
        if let Some(user) = user {
            curl.args(["--user", &format!("{user}:{}", password(user))]);
        }
        if method == "POST" {
            let body = if path.starts_with("/v1/query") { r#"{"pipeline": []}"# } else { READING };
            curl.args(["--data-binary", body]);
        }
        let url = format!("https://{}{path}", self.sonde.http_address());
        let answer = success(curl.arg(url).output().unwrap());
        (answer[9..12].parse().unwrap(), answer)
    }

    fn pymongo(&self, case: &str, walk: &Value) {
        let mut python = Command::new(tools().join("pymongo/bin/python"));
        python.arg(Path::new(ROOT).join("tests/drivers/with_credentials.py")).arg(case);
        python.envs(self.sonde.environment.iter().cloned());
        python.env("SONDE_BIN", self.sonde.command(&[]).get_program());
        python.env("SONDE_SERVER", &self.sonde.address).env("WALK", walk.to_string());
        success(python.env("MONGO_ADDRESS", self.sonde.mongo_address()).output().unwrap());
    }
}
