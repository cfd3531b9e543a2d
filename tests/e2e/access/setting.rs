//! Authentication is a setting of the cluster, whatever flags a node has.

use std::process::Command;

use serde_json::json;

use super::{Guarded, READING, guarded_node, mongo_refusal, password, with_input};
use crate::authority::Authority;
use crate::process::{Sonde, assert_refused, success, until};

/// With TLS and an admin's client commands, but no `--auth`. It has not been started.
fn lax_node(authority: &Authority, flags: &[&str]) -> Sonde {
    let mut node = guarded_node(authority, flags);
    drop_auth_flags(&mut node);
    node
}

fn drop_auth_flags(node: &mut Sonde) {
    assert_eq!(node.flags.drain(..3).next().unwrap(), "--auth");
}

fn as_stranger(node: &Sonde, words: &[&str]) -> Command {
    let mut command = node.command(words);
    command.env_remove("SONDE_USER");
    command
}

#[track_caller]
fn assert_guarded(node: &Sonde, authority: &Authority) {
    let refused = ["requires authentication"];
    for words in
        [&["export", "plant.readings"][..], &["collection", "drop", "plant.readings", "--yes"]]
    {
        assert_refused(&as_stranger(node, words).output().unwrap(), &refused);
    }
    assert_refused(
        &with_input(as_stranger(node, &["user", "add", "eve", "*=admin"]), "x"),
        &refused,
    );

    let ca = authority.path("ca.pem");
    let mut curl = Command::new("curl");
    curl.args(["-q", "-sSi", "--noproxy", "*", "--cacert", &ca]);
    let url = format!("https://{}/v1/collections", node.http_address());
    assert_eq!(&success(curl.arg(url).output().unwrap())[9..12], "401");
    let tls = format!("tls=true&tlsCAFile={ca}");
    assert_eq!(mongo_refusal(&node.mongo_address(), "", &tls), Some(13));
    assert_eq!(node.count("plant.readings"), 1);
}

#[test]
fn nodes_and_routers_without_the_flag_refuse_strangers_on_every_port() {
    let Guarded { sonde: first, authority } = Guarded::start(&[]);
    for flags in [&["--router-only"][..], &[]] {
        let mut node = lax_node(&authority, &[&["--join", &first.address], flags].concat());
        node.restart();
        assert_guarded(&node, &authority);
    }
}

#[test]
fn one_node_turns_it_on_for_those_that_run_and_for_a_restored_backup() {
    let authority = Authority::new();
    let mut first = lax_node(&authority, &[]);
    first.restart();
    success(first.import("plant.readings", READING, &[]));
    let is_open = || as_stranger(&first, &["status"]).output().unwrap().status.success();
    assert!(is_open());

    let mut router = guarded_node(&authority, &["--router-only", "--join", &first.address]);
    router.restart();
    until("the first node to hear of it", || (!is_open()).then_some(()));
    assert_guarded(&first, &authority);

    let mut restored = lax_node(&authority, &[]);
    first.ok(&["backup", "backup"]);
    first.ok(&["restore", "backup", "--data", restored.data().to_str().unwrap()]);
    restored.restart();
    assert_guarded(&restored, &authority);

    assert_refused(&router.run(&["user", "disable-auth"]), &["runs with --auth"]);
    router.kill();
    first.ok(&["user", "disable-auth"]);
    assert!(is_open());
}

#[test]
fn a_restart_without_the_flag_opens_nothing_and_the_folder_resets_a_lost_password() {
    let Guarded { sonde: mut node, authority } = Guarded::start(&[("ann", &["plant=read"])]);
    drop_auth_flags(&mut node);
    node.restart();
    assert_guarded(&node, &authority);

    let reset = |node: &Sonde, data: &str| {
        with_input(as_stranger(node, &["user", "reset-admin", "--data", data]), "found")
    };
    assert_refused(&reset(&node, "data"), &["running node", "run this again"]);
    assert_refused(&reset(&node, "missing"), &["no node's"]);
    assert!(!node.path("missing").exists());
    node.kill();
    success(reset(&node, "data"));
    node.restart();
    assert_refused(&node.run(&["user", "list"]), &["password is wrong"]);
    let with_found = |words: &[&str]| {
        let mut command = node.command(words);
        command.env("SONDE_PASSWORD", "found");
        command
    };
    success(with_input(with_found(&["user", "passwd", "admin"]), &password("admin")));

    // The reset is applied once, and touches no other user.
    node.restart();
    let users = [
        json!({"name": "admin", "rights": {"*": "admin"}}),
        json!({"name": "ann", "rights": {"plant": "read"}}),
    ];
    assert_eq!(node.json(&["user", "list"]), users);
    assert_guarded(&node, &authority);
}

#[test]
fn a_cluster_without_tls_is_not_cut_apart_by_one_nodes_flag() {
    let mut first = Sonde::start(&[]);
    let _second = Sonde::start(&["--join", &first.address]);
    first.stop("TERM");
    first.flags.push("--auth".into());
    first.launch("");
    assert!(!first.comes_up() && first.log().contains("--tls-ca"));
}
