//! `serve --config`, its variables, and the tarball that ships them.

use std::fs::{self, File};
use std::process::{Child, Command};

use crate::process::{Sonde, assert_refused, binary, success, until};

/// A server whose command line is the test's own. It is killed when this is dropped.
struct Served(Child);

impl Served {
    /// It logs to `sonde`'s folder, and gives it its address.
    fn start(sonde: &mut Sonde, serve: &mut Command) -> Self {
        let log = File::create(sonde.path("log")).unwrap();
        let mut served = Self(serve.stderr(log).spawn().unwrap());
        sonde.address = until("the server to start", || {
            assert!(served.0.try_wait().unwrap().is_none());
            Some(sonde.log().split_once("serving gRPC on ")?.1.split_once(' ')?.0.into())
        });
        served
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_flag_overrides_its_variable_and_both_override_the_file() {
    let mut sonde = Sonde::new("", &[]);
    let file = "data = '-a b'\nlisten = '127.0.0.1:0'\nshards = 5\nreplicas = 1\nzone = 'file'\n\
                router-only = true\nchunk-size = 0x10_0000\njoin = []\n";
    fs::write(sonde.path("sonde.toml"), file).unwrap();
    let mut serve = sonde.command(&["--format", "json", "serve", "--shards=2"]);
    serve.envs([("SONDE_CONFIG", "sonde.toml"), ("SONDE_SHARDS", "3"), ("SONDE_ZONE", "variable")]);
    serve.envs([("SONDE_ROUTER_ONLY", "false"), ("SONDE_REPLICAS", ""), ("SONDE_PORT", "other")]);
    let _served = Served::start(&mut sonde, &mut serve);

    let status = sonde.status();
    assert_eq!(status["shards"].as_array().unwrap().len(), 2);
    assert!(status["nodes"][0]["zone"] == "variable" && status["replicas"] == 1, "{status}");
    assert_eq!(sonde.json(&["balancer", "status"])[0]["chunkSize"], 1 << 20);
    assert!(sonde.path("-a b").is_dir());
    // They mean nothing to a client.
    success(sonde.command(&["status"]).env("SONDE_CONFIG", "absent.toml").output().unwrap());
}

#[test]
fn a_mistake_in_a_setting_is_traced_to_its_origin() {
    let sonde = Sonde::new("", &[]);
    let serve = |file: &str| {
        fs::write(sonde.path("s.toml"), format!("data = 'data'\n{file}\n")).unwrap();
        sonde.command(&["serve", "--listen", "127.0.0.1:0", "--config", "s.toml"])
    };
    for (file, words) in [
        ("chunk_size = '1MiB'", [r#""chunk_size""#, "chunk-size"]),
        ("[serve]", [r#""serve""#, "heading"]),
        ("config = 's.toml'", [r#""config""#, "unknown"]),
        ("memory = '1MiB'", ["--memory", "at least"]),
        ("memory = 1GiB", ["s.toml", "1GiB"]),
        ("data = 'twice'", ["s.toml", "duplicate"]),
        ("shards = [1, 2]", ["shards", "whole number"]),
        ("join = ['127.0.0.1:0', 'nowhere']", ["nowhere", "a port"]),
        ("router-only = 'maybe'", ["maybe", "true or false"]),
        ("router-only = true", ["--join", "--router-only is set by"]),
        ("log = 'verbose'", ["verbose", "debug"]),
    ] {
        assert_refused(&serve(file).output().unwrap(), &[words[0], words[1], "line 2"]);
    }
    let variable = serve("").env("SONDE_SLOW_QUERY", "soon").output().unwrap();
    assert_refused(&variable, &["not a duration", "SONDE_SLOW_QUERY"]);
    assert_refused(&sonde.run(&["serve", "--config", "absent.toml"]), &["absent.toml"]);
    assert_refused(&sonde.run(&["serve"]), &["--data"]);
    assert!(!sonde.data().exists());
}

#[test]
fn the_tarball_holds_a_server_that_starts_with_its_example_settings() {
    let mut sonde = Sonde::new("", &[]);
    let mut dist = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/dist"));
    dist.arg(binary().get_program()).arg(sonde.path("out put")).env("GZIP_LEVEL", "1");
    let (tarball, prefix) = (success(dist.output().unwrap()), sonde.path(""));
    let mut tar = Command::new("tar");
    tar.args(["-xzf", tarball.trim_end(), "--strip-components=1", "-C"]).arg(&prefix);
    success(tar.output().unwrap());
    assert!(prefix.join("share/doc/sonde/LICENSE").is_file());

    let complete = "source share/bash-completion/completions/sonde; \
                    COMP_WORDS=(sonde serve --slow); COMP_CWORD=2; _sonde sonde --slow serve; \
                    echo $COMPREPLY";
    let completed = Command::new("bash").args(["-c", complete]).current_dir(&prefix).output();
    assert_eq!(success(completed.unwrap()), "--slow-query\n");

    let unit = fs::read_to_string(prefix.join("lib/systemd/system/sonde.service")).unwrap();
    let start = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/")).unwrap();
    let start = start.replace("/etc/", "share/");
    let (program, words) = start.split_once(' ').unwrap();
    let mut serve = Command::new(prefix.join(program));
    serve.args(words.split(' ')).current_dir(&prefix).env("SONDE_DATA", "data");
    serve.envs(["SONDE_LISTEN", "SONDE_HTTP", "SONDE_MONGO"].map(|name| (name, "127.0.0.1:0")));
    let _served = Served::start(&mut sonde, serve.env("SONDE_LOG", "info"));
    assert_eq!(sonde.status()["nodes"][0]["up"], true);
}
