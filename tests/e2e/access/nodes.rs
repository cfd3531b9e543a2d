//! TLS on the ports, and between nodes.

use std::process::Command;

use super::{Guarded, READING, ROOT, guarded_node, mongo_refusal};
use crate::authority::Authority;
use crate::kafka::tools;
use crate::process::{Sonde, assert_refused, success, until};

#[test]
fn only_a_nodes_certificate_makes_a_node() {
    let server = Guarded::start(&[("ann", &["plant=read"])]);
    let (first, authority) = (&server.sonde, &server.authority);
    let others = [&[][..], &["--router-only"]].map(|flags| {
        let mut node = guarded_node(authority, &[&["--join", &first.address], flags].concat());
        node.restart();
        node
    });
    success(others[1].import("plant.more", READING, &[]));
    let count_as_ann = |node: &Sonde| {
        server
            .run("ann", &["query", "plant.more", "[]", "--server", &node.address])
            .status
            .success()
    };
    assert!(others.iter().all(count_as_ann));
    first.ok(&["user", "remove", "ann"]);
    until("all to refuse her", || (!others.iter().any(count_as_ann)).then_some(()));

    authority.sign("client", "subjectAltName=DNS:laptop");
    let (protos, admin) =
        (format!("{ROOT}/proto"), "authorization: Basic YWRtaW46YWRtaW46IHDDpHNzd29yZA==");
    let peer = ["-import-path", protos.as_str(), "-proto", "sonde/peer/v1/peer.proto", "-d", "{}"];
    let holding = |authority: &Authority, name: &str, flags: &[&str], rpc: &str| {
        let [certificate, key] = ["pem", "key"].map(|it| authority.path(&format!("{name}.{it}")));
        server.grpcurl(&[&["-cert", &certificate, "-key", &key], flags].concat(), rpc)
    };
    let denied = Some(64 + tonic::Code::PermissionDenied as i32);
    let foreign = Authority::new();
    let rpc = "sonde.peer.v1.Peer/Call";
    let as_admin = [&peer[..], &["-H", admin]].concat();
    assert_eq!(server.grpcurl(&peer, rpc).status.code(), denied);
    assert_eq!(holding(authority, "client", &as_admin, rpc).status.code(), denied);
    success(holding(authority, "node", &peer, rpc));
    let briefly = [&peer[..], &["-connect-timeout", "1"]].concat();
    assert!(!holding(&foreign, "node", &briefly, "sonde.peer.v1.Peer/Call").status.success());
    // Nor does it make a user.
    assert!(!holding(authority, "node", &[], "list").status.success());
    success(server.grpcurl(&["-H", admin], "grpc.health.v1.Health/Check"));

    let mut distrustful = first.command(&["status"]);
    distrustful.env("SONDE_TLS_CA", foreign.path("ca.pem"));
    assert_refused(&distrustful.output().unwrap(), &["no TLS connection", "--tls-ca"]);
    let plain = first.command(&["status"]).env_remove("SONDE_TLS_CA").output().unwrap();
    assert_refused(&plain, &["--tls-ca"]);

    // With no TLS there are no nodes' certificates, so the peer service answers nobody.
    let alone = Sonde::start(&["--auth"]);
    let mut grpcurl = Command::new(tools().join("bin/grpcurl"));
    grpcurl.arg("-plaintext").args(peer).args([&alone.address, "sonde.peer.v1.Peer/Call"]);
    assert_eq!(grpcurl.output().unwrap().status.code(), denied);
    assert_refused(&alone.run(&["status"]), &["requires authentication"]);
    let health = async {
        let endpoint =
            tonic::transport::Endpoint::new(format!("http://{}", alone.address)).unwrap();
        let mut health =
            tonic_health::pb::health_client::HealthClient::new(endpoint.connect_lazy());
        health.check(tonic_health::pb::HealthCheckRequest::default()).await.unwrap();
    };
    tokio::runtime::Runtime::new().unwrap().block_on(health);
}

#[test]
fn a_node_that_cannot_reach_the_catalog_stops_honouring_its_users() {
    let mut server = Guarded::start(&[]);
    success(server.with_password("admin", &["user", "add", "ann", "plant=read"], "hers"));
    let mut second = guarded_node(&server.authority, &["--join", &server.sonde.address]);
    second.launch("rights-lease=return(5)");
    assert!(second.comes_up());
    let read = |second: &Sonde| {
        let words = ["query", "plant.readings", "[]", "--read", "secondary", "--user", "ann"];
        second.command(&words).env("SONDE_PASSWORD", "hers").output().unwrap()
    };
    until("the second node to have its replicas", || {
        let status = second.status();
        let has_two_voters = |group: &serde_json::Value| {
            let members = group["replicas"].as_array().unwrap().iter();
            members.filter(|it| it["role"] == "primary" || it["role"] == "secondary").count() == 2
        };
        crate::cluster::groups(&status).all(has_two_voters).then_some(())
    });
    success(read(&second));

    server.sonde.kill();
    let refusal = until("a refusal", || Some(read(&second)).filter(|it| !it.status.success()));
    assert_refused(&refusal, &["cannot confirm your rights"]);
    let tls = format!("tls=true&retryReads=false&tlsCAFile={}", server.authority.path("ca.pem"));
    assert_eq!(mongo_refusal(&second.mongo_address(), "ann:hers@", &tls), Some(6));
    assert!(second.status()["nodes"].is_array());
    server.sonde.restart();
    until("her rights to be confirmed", || read(&second).status.success().then_some(()));

    // A start begins the period anew, and at its full length it outlasts this test.
    server.sonde.kill();
    second.restart();
    let missing = ["query", "plant.missing", "[]", "--user", "ann"];
    let answer = second.command(&missing).env("SONDE_PASSWORD", "hers").output().unwrap();
    assert!(!String::from_utf8_lossy(&answer.stderr).contains("your rights"), "{answer:?}");
}

#[test]
fn a_node_does_not_start_exposed_or_with_unfit_certificates() {
    let authority = Authority::new();
    authority.sign("client", "subjectAltName=DNS:laptop");
    let [node, client] = ["node", "client"].map(|name| authority.flags(name));
    let foreign = Authority::new();
    let foreign_ca = foreign.flags("node").remove(2);
    let (certificate, key, ca) = (node[0].as_str(), node[1].as_str(), node[2].as_str());
    let cases: [(&[&str], &str); 9] = [
        (&["--http=0.0.0.0:0"], "--insecure"),
        (&["--mongo=0.0.0.0:0", "--auth"], "--insecure"),
        (&["--mongo=0.0.0.0:0", certificate, key], "--auth"),
        (&[certificate], "--tls-key"),
        (&[certificate, &client[1]], "its own key"),
        (&[&client[0], &client[1], ca], "DNS:sonde-node"),
        (&[certificate, key, &foreign_ca], "signed by --tls-ca"),
        (&["--auth", "--join=127.0.0.1:0"], "--tls-ca"),
        (&["--auth", "--admin-password-file=missing"], "--admin-password-file"),
    ];
    for (flags, remedy) in cases {
        let mut sonde = Sonde::new("127.0.0.1:0", flags);
        sonde.launch("");
        assert!(!sonde.comes_up() && !sonde.data().exists(), "{flags:?}");
        assert!(sonde.log().contains(remedy), "{flags:?}");
    }
}
