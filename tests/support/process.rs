//! A real `sonde serve` process on loopback, in a temporary folder, and the commands that drive it.

// The tests and the benchmark each use their own part of this module.
#![allow(dead_code)]

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::Value;
use tempfile::TempDir;

/// Only a failing run waits this long, so it allows for a busy machine and a full-size workload.
/// `SONDE_TEST_PATIENCE` gives another number of seconds.
const PATIENCE: Duration = Duration::from_secs(600);

/// The `sonde` that was just built, or the one named by `SONDE_BIN`.
pub fn binary() -> Command {
    let path = env::var_os("SONDE_BIN").unwrap_or_else(|| env!("CARGO_BIN_EXE_sonde").into());
    let mut command = Command::new(std::path::absolute(path).expect("the binary's path"));
    for variable in ["SONDE_USER", "SONDE_PASSWORD", "SONDE_TLS_CA"] {
        command.env_remove(variable);
    }
    command.env_remove("SONDE_LOG").env_remove("RUST_LOG").stdin(Stdio::null());
    command
}

/// Returns the first value that `check` gives.
#[track_caller]
pub fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let seconds = env::var("SONDE_TEST_PATIENCE").ok().and_then(|text| text.parse().ok());
    let deadline = Instant::now() + seconds.map_or(PATIENCE, Duration::from_secs);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(25));
    }
}

/// The stdout of a command that must have succeeded.
#[track_caller]
pub fn success(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).expect("UTF-8")
}

/// Checks that a command failed without a panic, and said each of `words`.
#[track_caller]
pub fn assert_refused(output: &Output, words: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {message}", output.status);
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect("a line of JSON")).collect()
}

/// The server is killed, and its data removed, when this is dropped.
pub struct Sonde {
    /// Unless `listen` names a port, it changes at each start.
    pub address: String,
    /// These three are for the next start.
    pub listen: String,
    pub flags: Vec<String>,
    pub server_environment: Vec<(&'static str, String)>,
    /// For its client commands.
    pub environment: Vec<(&'static str, String)>,
    folder: TempDir,
    earlier_logs: String,
    process: Option<Child>,
}

impl Sonde {
    pub fn start(flags: &[&str]) -> Self {
        // A port that was let go may have been taken since, so each start finds its own.
        let mut sonde = Self::new("127.0.0.1:0", flags);
        sonde.restart();
        sonde
    }

    /// A server that has not been started.
    pub fn new(listen: &str, flags: &[&str]) -> Self {
        let folder = tempfile::Builder::new().prefix("sonde-").tempdir().expect("a folder");
        let flags = flags.iter().map(|&flag| flag.into()).collect();
        let (address, listen) = (listen.into(), listen.into());
        let (server_environment, environment, earlier_logs, process) = Default::default();
        Self {
            address,
            listen,
            flags,
            server_environment,
            environment,
            folder,
            earlier_logs,
            process,
        }
    }

    /// Kills the server if it runs, starts it on the same data, and waits until it serves.
    #[track_caller]
    pub fn restart(&mut self) {
        self.launch("");
        assert!(self.comes_up(), "the server did not start");
    }

    /// Like `restart`, with fail points armed, and without waiting.
    pub fn launch(&mut self, fail_points: &str) {
        self.kill();
        self.earlier_logs += &self.log();
        let log = File::create(self.path("log")).expect("a log file");
        let mut serve = binary();
        serve
            .args(["serve", "--listen", &self.listen, "--data"])
            .arg(self.data())
            .args(&self.flags);
        serve.current_dir(self.folder.path()).env("FAILPOINTS", fail_points).stderr(log);
        serve.envs(self.server_environment.iter().cloned());
        self.process = Some(serve.spawn().expect("sonde to run"));
    }

    /// Waits until the server serves, or has ended.
    pub fn comes_up(&mut self) -> bool {
        until("the server to start", || {
            let log = self.log();
            let rest = log.split_once("serving gRPC on ").map(|(_, rest)| rest);
            let Some((address, _)) = rest.and_then(|rest| rest.split_once(' ')) else {
                return self.ended().map(|_| false);
            };
            self.address = address.into();
            Some(true)
        })
    }

    /// For a server that was given `--postgres`.
    pub fn postgres_address(&self) -> String {
        self.logged_after("postgresql://")
    }

    /// For a server that was given `--mongo`.
    pub fn mongo_address(&self) -> String {
        self.logged_after("mongodb://")
    }

    /// For a server that was given `--http`.
    pub fn http_address(&self) -> String {
        self.logged_after("HTTP on http").trim_start_matches(['s', ':', '/']).into()
    }

    fn logged_after(&self, words: &str) -> String {
        let log = self.log();
        let (_, rest) = log.split_once(words).expect("a server with that port");
        rest.lines().next().unwrap_or_default().into()
    }

    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.process.as_mut().expect("a server").try_wait().expect("the server's status")
    }

    pub fn is_running(&mut self) -> bool {
        self.process.is_some() && self.ended().is_none()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            // These fail only if it has already gone.
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Sends `TERM` or `INT`, and checks that the server stops cleanly.
    #[track_caller]
    pub fn stop(&mut self, name: &str) {
        signal(self.pid(), name);
        let status = until("the server to stop", || self.ended());
        assert!(status.success(), "{status}");
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("a server").id()
    }

    pub fn data(&self) -> PathBuf {
        self.path("data")
    }

    /// A place for a scratch file.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// What the server has logged since it was last started.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    /// A client command, which runs in the scratch folder.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = binary();
        command.args(words).env("SONDE_SERVER", &self.address).current_dir(self.folder.path());
        command.envs(self.environment.iter().cloned());
        command
    }

    pub fn run(&self, words: &[&str]) -> Output {
        self.command(words).output().expect("sonde to run")
    }

    #[track_caller]
    pub fn ok(&self, words: &[&str]) -> String {
        success(self.run(words))
    }

    #[track_caller]
    pub fn json(&self, words: &[&str]) -> Vec<Value> {
        json_lines(&self.ok(&[words, &["--format", "json"]].concat()))
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.json(&["status"]).remove(0)
    }

    #[track_caller]
    pub fn query(&self, collection: &str, pipeline: &Value) -> Vec<Value> {
        self.json(&["query", collection, &pipeline.to_string()])
    }

    #[track_caller]
    pub fn explain(&self, collection: &str, pipeline: &Value) -> Value {
        self.json(&["query", collection, &pipeline.to_string(), "--explain"]).remove(0)
    }

    #[track_caller]
    pub fn count(&self, collection: &str) -> u64 {
        let rows = self.query(collection, &serde_json::json!([{"$count": "n"}]));
        rows.first().map_or(0, |row| row["n"].as_u64().expect("a count"))
    }

    /// Imports `text` through standard input.
    pub fn import(&self, collection: &str, text: &str, flags: &[&str]) -> Output {
        let mut import =
            self.command(&[&["import", "-", "--collection", collection], flags].concat());
        let import = import.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut import = import.spawn().expect("sonde to run");
        let mut stdin = import.stdin.take().expect("a pipe");
        thread::scope(|scope| {
            // An import that is refused stops reading.
            scope.spawn(move || stdin.write_all(text.as_bytes()).ok());
            import.wait_with_output().expect("the import's output")
        })
    }

    /// Waits until a source has no lag, and returns its status.
    #[track_caller]
    pub fn caught_up(&self, source: &str) -> Value {
        until("the source to catch up", || {
            let mut sources = self.json(&["source", "list"]).into_iter();
            sources.find(|each| each["name"] == source && each["lag"] == 0)
        })
    }
}

impl Drop for Sonde {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("The log of {}:\n{}{}", self.address, self.earlier_logs, self.log());
        }
    }
}

pub fn signal(pid: u32, name: &str) {
    // The shell's own `kill` is there even where procps is not.
    success(
        Command::new("sh").args(["-c", &format!("kill -s {name} {pid}")]).output().expect("sh"),
    );
}
