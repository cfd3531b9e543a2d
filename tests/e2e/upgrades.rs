//! Rolling upgrades. A fail point has a node stand in for another release.

use std::process::Command;

use bson::rawdoc;
use tonic::codegen::http::uri::PathAndQuery;

use crate::cluster::Cluster;
use crate::process::{Sonde, success, until};
use crate::traffic::{assert_all_have, await_warning, store, under_traffic};

const NEXT_RELEASE: &str = "versions=return(3-4)";

fn assert_refused_unchanged(sonde: &mut Sonde, fail_points: &str, remedy: &str) {
    let before = sonde.path("before");
    success(Command::new("cp").arg("-R").args([&sonde.data(), &before]).output().unwrap());
    sonde.launch(fail_points);
    assert!(!sonde.comes_up() && sonde.log().contains(remedy), "{}", sonde.log());
    success(Command::new("diff").arg("-r").args([&sonde.data(), &before]).output().unwrap());
    std::fs::remove_dir_all(before).unwrap();
}

#[test]
fn the_cluster_version_rises_only_once_every_node_is_upgraded() {
    let mut cluster = Cluster::start(3, &[]);
    store(&cluster[0], 0..10, "majority");
    cluster.stop(2);
    assert_refused_unchanged(&mut cluster[2], "versions=return(4-5)", "first upgrade every node");
    cluster.restart(2);
    let mut router = Sonde::new("127.0.0.1:0", &["--router-only", "--join", &cluster.address(0)]);
    router.launch(NEXT_RELEASE);
    assert!(router.comes_up());

    let end = under_traffic(&router.address, 10, || {
        // One goes back, which it may until the last is upgraded.
        for (node, release) in [(0, NEXT_RELEASE), (1, NEXT_RELEASE), (1, ""), (2, NEXT_RELEASE)] {
            cluster.stop(node);
            cluster.restart_with(node, release);
            cluster.converge();
        }
        await_warning(&router, &["from version 3 to 4", &cluster.address(1)]);
        assert_eq!(router.status()["clusterVersion"], 3);
        cluster.stop(1);
        cluster.restart_with(1, NEXT_RELEASE);
        until("the version to rise", || (router.status()["clusterVersion"] == 4).then_some(()));
    });
    assert_all_have(&mut cluster, &[0, 1, 2], end);

    cluster.stop(2);
    assert_refused_unchanged(&mut cluster[2], "", "upgrade this node");
    let mut newcomer = Sonde::new("127.0.0.1:0", &["--join", &cluster.address(0)]);
    newcomer.launch("");
    assert!(!newcomer.comes_up() && newcomer.log().contains("upgrade this node"));
    assert_eq!(router.status()["nodes"].as_array().unwrap().len(), 3);
}

/// Format 2's call between nodes, and its answer.
#[derive(prost::Message)]
struct Question {
    #[prost(string, tag = "3")]
    topic: String,
    #[prost(bytes, tag = "4")]
    header: Vec<u8>,
}

#[derive(prost::Message)]
struct Answer {
    #[prost(bytes, tag = "2")]
    error: Vec<u8>,
}

#[tokio::test]
async fn a_node_of_format_2_is_told_the_step_to_take() {
    let sonde = Sonde::start(&[]);
    let channel = tonic::transport::Endpoint::new(format!("http://{}", sonde.address)).unwrap();
    let mut client = tonic::client::Grpc::new(channel.connect().await.unwrap());
    client.ready().await.unwrap();
    let header = [&[1], rawdoc! { "value": { "address": "127.0.0.1:1" } }.as_bytes()].concat();
    let question = tonic::Request::new(Question { topic: "join".into(), header });
    let path = PathAndQuery::from_static("/sonde.peer.v1.Peer/Call");
    let answer: Answer = client
        .unary(question, path, tonic_prost::ProstCodec::default())
        .await
        .unwrap()
        .into_inner();
    let error = bson::Document::from_reader(&answer.error[1..]).unwrap();
    assert!(
        error
            .get_document("value")
            .unwrap()
            .get_str("Invalid")
            .unwrap()
            .contains("stop every node")
    );
}
