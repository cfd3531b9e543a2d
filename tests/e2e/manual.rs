//! Runs the commands of the tutorial and the cookbook in order, and checks the output shown.
//!
//! A page's fenced blocks are read by their labels:
//!
//! - `sh` is a script for bash, which must succeed. Only [`INSTALL`] is not run. The first script
//!   is the `sonde serve` line, which is run on a free port.
//! - `sh retry` is a read-only script whose output comes late, so it is run until that matches.
//! - `text` is the exact stdout and stderr of each script right above it, with no prose between.
//! - `json` is a message in [`TOPIC`], on a mock broker that takes the place of [`BROKERS`].

use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::process::{Sonde, binary, until};

const INSTALL: &str = "make demo-build\nexport PATH=\"$PWD/target/demo:$PATH\"\n";
/// What [`Sonde::start`] runs in its temporary folder, apart from `--listen`.
const SERVE: &str = "sonde serve --data ./data";
const BROKERS: &str = "localhost:9092";
const TOPIC: &str = "freezers";

#[test]
fn the_tutorial_prints_what_it_shows() {
    follow(include_str!("../../docs/tutorial.md"));
}

#[test]
fn the_cookbook_prints_what_it_shows() {
    follow(include_str!("../../docs/cookbook.md"));
}

#[test]
#[should_panic(expected = "the page has no commands")]
fn a_page_without_commands_fails() {
    follow("# A page of prose\n");
}

#[test]
#[should_panic(expected = "the output of echo 1")]
fn a_wrong_output_fails_even_if_the_next_script_prints_it() {
    let scripts = format!("```sh\n{SERVE}\n```\nThen:\n```sh\necho 1\n```\n```sh\necho 2\n```\n");
    follow(&format!("{scripts}```text\n2\n```\n"));
}

struct Block<'a> {
    label: &'a str,
    body: &'a str,
    /// The output that the page shows for it.
    shown: Option<&'a str>,
}

/// The blocks to run or send, each with its output.
fn blocks(page: &str) -> Vec<Block<'_>> {
    let mut blocks: Vec<Block> = Vec::new();
    // The blocks from this index on have neither prose nor an output after them yet.
    let mut adjacent = 0;
    let parts = Vec::from_iter(page.split("```"));
    for pair in parts.chunks(2) {
        let &[prose, fenced] = pair else { break };
        if !prose.trim().is_empty() {
            adjacent = blocks.len();
        }
        let (label, body) = fenced.split_once('\n').unwrap();
        if label == "text" {
            assert!(adjacent < blocks.len(), "no script is right above this output:\n{body}");
            for block in &mut blocks[adjacent..] {
                block.shown = Some(body);
            }
            adjacent = blocks.len();
        } else if body != INSTALL {
            blocks.push(Block { label, body, shown: None });
        }
    }
    blocks
}

fn follow(page: &str) {
    let blocks = blocks(page);
    assert!(blocks.iter().any(|block| block.shown.is_some()), "the page has no commands to check");

    let broker = MockCluster::new(1).unwrap();
    broker.create_topic(TOPIC, 1, 1).unwrap();
    let brokers = broker.bootstrap_servers();

    let flags = blocks[0].body.strip_prefix(SERVE).expect("a page that starts a server first");
    let sonde = Sonde::start(&Vec::from_iter(flags.split_whitespace()));
    fs::create_dir(sonde.path("bin")).unwrap();
    symlink(binary().get_program(), sonde.path("bin/sonde")).unwrap();

    for block in &blocks[1..] {
        let script = block.body.replace(BROKERS, &brokers);
        match (block.label, block.shown) {
            ("json", None) => produce(&brokers, block.body),
            ("sh", shown) => {
                let printed = bash(&sonde, &script).expect(block.body);
                if let Some(shown) = shown {
                    assert!(printed == shown, "the output of {script}is\n{printed}not\n{shown}");
                }
            }
            ("sh retry", Some(shown)) => until(&format!("{script}to print\n{shown}"), || {
                (bash(&sonde, &script).as_deref() == Ok(shown)).then_some(())
            }),
            (label, _) => panic!("cannot check this block, labelled {label:?}:\n{script}"),
        }
    }
}

/// What a script prints in the server's folder, as an error if any of its commands fails.
fn bash(sonde: &Sonde, script: &str) -> Result<String, String> {
    let path = format!("{}:{}", sonde.path("bin").display(), env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.args(["-e", "-o", "pipefail", "-c", &format!("exec 2>&1\n{script}")]);
    bash.current_dir(sonde.path(".")).env("PATH", path);
    for (name, value) in sonde.command(&[]).get_envs() {
        match value {
            Some(value) => bash.env(name, value),
            None => bash.env_remove(name),
        };
    }
    let output = bash.output().expect("bash to run");
    let printed = String::from_utf8(output.stdout).unwrap();
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

fn produce(brokers: &str, message: &str) {
    let producer: BaseProducer =
        ClientConfig::new().set("bootstrap.servers", brokers).create().unwrap();
    producer.send(BaseRecord::<(), _>::to(TOPIC).payload(message)).unwrap();
    producer.flush(Duration::from_secs(60)).unwrap();
}
