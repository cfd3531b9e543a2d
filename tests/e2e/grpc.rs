//! The gRPC interface, through grpcurl with no `.proto` at hand, and through a program.

use bson::{Document, doc};
use serde_json::json;
use sonde::client::Client;
use sonde::fleet::START_MILLIS;
use sonde::v1::aggregate_request::Pipeline;
use sonde::v1::write_request::Documents;
use sonde::v1::{AggregateRequest, Encoding, WriteBatchRequest, WriteRequest};
use tonic::Code;

use crate::process::{Sonde, success};
use crate::workload::{READINGS, call, grpcurl};

#[test]
fn grpcurl_finds_the_services_and_writes_with_rejections() {
    let sonde = Sonde::start(&[]);
    let services = success(grpcurl(&sonde, "", &["list"]));
    for service in ["sonde.v1.Admin", "sonde.v1.Ingest", "sonde.v1.Query", "grpc.health.v1.Health"]
    {
        assert!(services.contains(service), "{services}");
    }
    for service in ["", "sonde.v1.Query"] {
        let health = call(&sonde, "grpc.health.v1.Health/Check", &json!({"service": service}));
        assert_eq!(health, [json!({"status": "SERVING"})]);
    }

    let readings = json!([
        {"deviceId": "a", "timestamp": START_MILLIS, "t": 1},
        {"deviceId": "a", "timestamp": "soon"},
        {"deviceId": "b", "timestamp": START_MILLIS, "t": 2},
    ]);
    let request = json!({
        "collection": READINGS,
        "documents_json": readings.to_string(),
        "write_concern": "MAJORITY",
    });
    let written = call(&sonde, "sonde.v1.Ingest/Write", &request).remove(0);
    assert_eq!((&written["stored"], &written["rejected"]), (&json!(2), &json!(1)));
    assert_eq!(written["rejections"][0]["index"], 1);
    assert!(written["rejections"][0]["reason"].as_str().unwrap().contains("soon"));

    let count = json!({"collection": READINGS, "pipeline_json": r#"[{"$count": "n"}]"#});
    assert_eq!(
        call(&sonde, "sonde.v1.Query/Aggregate", &count)[0]["documentsJson"],
        json!([r#"{"n":2}"#])
    );
    let plan = call(&sonde, "sonde.v1.Query/Explain", &count).remove(0);
    assert!(plan["planJson"].as_str().unwrap().contains("readingsRead"));
}

fn write(documents: &[Document]) -> WriteRequest {
    let bytes: Vec<_> = documents.iter().flat_map(|document| document.to_vec().unwrap()).collect();
    let documents = Some(Documents::DocumentsBson(bytes.into()));
    WriteRequest { collection: READINGS.into(), documents, ..Default::default() }
}

fn aggregate(stages: Vec<u8>, encoding: Encoding) -> AggregateRequest {
    let pipeline = Some(Pipeline::PipelineBson(stages.into()));
    AggregateRequest {
        collection: READINGS.into(),
        pipeline,
        encoding: encoding.into(),
        ..Default::default()
    }
}

#[tokio::test]
async fn a_stream_of_bson_writes_applies_in_order_and_keeps_types() {
    let sonde = Sonde::start(&["--shards", "2"]);
    sonde.ok(&["collection", "create", READINGS, "--on-conflict", "merge"]);
    let client = Client::connect(&sonde.address).await.unwrap();
    let time = bson::DateTime::from_millis(START_MILLIS);
    let reading =
        move |t: i64| doc! { "deviceId": 7, "timestamp": time, "t": t, "at": { "x": [1.5] } };
    let requests = tokio_stream::iter((1..=20).map(move |t| write(&[reading(t)])));
    let mut replies = client.ingest().write_stream(requests).await.unwrap().into_inner();
    for _ in 1..=20 {
        assert_eq!(replies.message().await.unwrap().unwrap().stored, 1);
    }
    assert_eq!(replies.message().await.unwrap(), None);

    let request =
        aggregate(doc! { "$match": { "deviceId": 7.0 } }.to_vec().unwrap(), Encoding::Bson);
    let mut results = client.query().aggregate(request).await.unwrap().into_inner();
    assert_eq!(
        results.message().await.unwrap().unwrap().documents_bson,
        [reading(20).to_vec().unwrap()]
    );
}

#[tokio::test]
async fn a_large_result_comes_in_messages_that_any_client_accepts() {
    let sonde = Sonde::start(&[]);
    let client = Client::connect(&sonde.address).await.unwrap();
    let reading =
        |n: i64| doc! { "deviceId": n, "timestamp": START_MILLIS, "text": "x".repeat(60_000) };
    client.ingest().write(write(&(0..100).map(reading).collect::<Vec<_>>())).await.unwrap();
    let mut strict = client.query().max_decoding_message_size(4 << 20);
    let mut results =
        strict.aggregate(aggregate(vec![], Encoding::RelaxedJson)).await.unwrap().into_inner();
    let mut documents = 0;
    while let Some(message) = results.message().await.unwrap() {
        documents += message.documents_json.len();
    }
    assert_eq!(documents, 100);
}

#[tokio::test]
async fn errors_carry_a_status_a_mongodb_code_and_whether_to_retry() {
    let sonde = Sonde::start(&["--shards", "2"]);
    let client = Client::connect(&sonde.address).await.unwrap();
    let explain =
        async |stages| client.query().explain(aggregate(stages, Encoding::Bson)).await.unwrap_err();
    let unknown = explain(doc! { "$grup": {} }.to_vec().unwrap()).await;
    assert_eq!(unknown.code(), Code::InvalidArgument);
    assert_eq!(unknown.metadata().get("sonde-code").unwrap(), "40324");
    assert_eq!(unknown.metadata().get("sonde-retryable").unwrap(), "false");

    // {"a": {"a": ...}}, too deep to build or to drop as a `Document`.
    let depth = 100_000;
    let open = (1..=depth)
        .rev()
        .flat_map(|level: u32| [(5 + 8 * level).to_le_bytes().to_vec(), b"\x03a\0".to_vec()]);
    let deep = open.flatten().chain([5, 0, 0, 0, 0]).chain(vec![0; depth as usize]).collect();
    for bytes in [doc! { "$limit": -1 }.to_vec().unwrap(), deep, vec![9, 0, 0], vec![0; 8]] {
        assert_eq!(explain(bytes).await.code(), Code::InvalidArgument);
    }

    sonde.ok(&["collection", "create", READINGS]);
    let id = client.collection(READINGS).await.unwrap().unwrap().id;
    for (collection_id, code) in [(id, Code::InvalidArgument), (id + 1, Code::FailedPrecondition)] {
        let (collection, batch) = (READINGS.into(), vec![1; 64].into());
        let device_sample = vec![vec![].into(), vec![0xff; 3].into(), vec![0xff; 4].into()];
        let request =
            WriteBatchRequest { collection, collection_id, batch, device_sample, write_concern: 0 };
        assert_eq!(client.ingest().write_batch(request).await.unwrap_err().code(), code);
    }
    let reading = doc! { "deviceId": 1, "timestamp": START_MILLIS };
    assert_eq!(client.ingest().write(write(&[reading])).await.unwrap().get_ref().stored, 1);
    assert_eq!(sonde.count(READINGS), 1);
}
