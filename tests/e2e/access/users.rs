//! Users, and how far their rights reach.

use serde_json::{Value, json};
use sonde::client::{Client, Login};
use sonde::v1::WriteRequest;
use sonde::v1::write_request::Documents;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Code;

use super::{Guarded, READING, password};
use crate::process::{assert_refused, json_lines, success};

#[test]
fn rights_end_at_their_database() {
    let server = Guarded::start(&[
        ("reader", &["plant=read"]),
        ("writer", &["plant=write", "other=read"]),
        ("owner", &["plant=admin"]),
    ]);
    let query = |user, pipeline: Value| {
        server.run(user, &["query", "plant.readings", &pipeline.to_string(), "--format", "json"])
    };
    let elsewhere = json!({"db": "other", "coll": "copy"});
    for stage in [
        json!({"$out": "copy"}),
        json!({"$merge": "copy"}),
        json!({"$merge": {"into": {"coll": "copy"}}}),
    ] {
        assert_refused(&query("reader", json!([stage])), &["write on plant"]);
        success(query("writer", json!([stage])));
    }
    for stage in [json!({"$out": elsewhere}), json!({"$merge": {"into": elsewhere}})] {
        assert_refused(&query("writer", json!([stage])), &["write on other"]);
        let nested = json!({"coll": "readings", "pipeline": [stage]});
        assert_refused(&query("reader", json!([{"$unionWith": nested}])), &[]);
        assert_refused(&query("reader", json!([{"$facet": {"a": [stage]}}])), &[]);
    }
    // A subquery cannot name another database, and a dotted name is a collection in this one.
    let foreign = json!({"db": "other", "coll": "readings"});
    let lookup = json!({"$lookup": {"from": foreign, "pipeline": [], "as": "a"}});
    for stage in [lookup, json!({"$unionWith": foreign})] {
        assert_refused(&query("reader", json!([stage])), &[]);
    }
    let joined = success(query("reader", json!([{"$unionWith": "other.readings"}])));
    assert_eq!(json_lines(&joined).len(), 1);

    for (from, into) in [("plant.readings", "other.hourly"), ("other.readings", "plant.hourly")] {
        let create = ["job", "create", "across", "--from", from, "--into", into];
        assert_refused(&server.run("owner", &create), &["admin on other"]);
    }
    server.sonde.ok(&["job", "create", "j", "--from", "other.readings", "--into", "other.hourly"]);
    let cap = ["rejected", "cap", "plant.readings", "1MiB"];
    assert_refused(&server.run("writer", &cap), &["admin on plant"]);
    success(server.run("owner", &cap));
    for listing in ["collection", "job"] {
        let listed = |user| success(server.run(user, &[listing, "list"])).contains("other.");
        assert_eq!((listed("reader"), listed("writer")), (false, true));
    }
    server.pymongo("Rights", &Value::Null);
}

#[test]
fn changes_to_users_reach_open_streams_and_survive_a_crash() {
    let mut server = Guarded::start(&[("ann", &["plant=write"])]);
    let work = async {
        let authority = Some(server.authority.path("ca.pem").into());
        let login = Login { authority, user: Some(("ann".into(), password("ann"))) };
        let client = Client::connect_as(&server.sonde.address, login).await.unwrap();
        let (requests, stream) = tokio::sync::mpsc::unbounded_channel();
        let replies = client.ingest().write_stream(UnboundedReceiverStream::new(stream)).await;
        let mut replies = replies.unwrap().into_inner();
        let documents = Some(Documents::DocumentsJson(READING.into()));
        let write =
            WriteRequest { collection: "plant.readings".into(), documents, ..Default::default() };
        requests.send(write.clone()).unwrap();
        assert_eq!(replies.message().await.unwrap().unwrap().stored, 1);
        server.sonde.ok(&["user", "grant", "ann", "plant=read"]);
        requests.send(write).unwrap();
        assert_eq!(replies.message().await.unwrap_err().code(), Code::PermissionDenied);
    };
    tokio::runtime::Runtime::new().unwrap().block_on(work);

    for (words, cause) in [
        (&["user", "remove", "admin"][..], "nobody to manage"),
        (&["user", "grant", "admin", "*=read"], "nobody to manage"),
        (&["user", "grant", "ann", "plant.readings=read"], "not a database"),
        (&["user", "grant", "ann", "plant"], "plant=read"),
        (&["user", "revoke", "ann", "other"], "no right"),
        (&["user", "remove", "bob"], "no user"),
    ] {
        assert_refused(&server.sonde.run(words), &[cause]);
    }
    for (user, words, new, cause) in [
        ("admin", ["user", "add", "ann"], "x", "exists"),
        ("admin", ["user", "add", "a:b"], "x", "not a user name"),
        ("admin", ["user", "add", "bob"], "", "no password"),
        ("admin", ["user", "add", "bob"], "a\tb", "forbids"),
        ("ann", ["user", "passwd", "admin"], "x", "admin on *"),
    ] {
        assert_refused(&server.with_password(user, &words, new), &[cause]);
    }
    success(server.with_password("ann", &["user", "passwd", "ann"], "another"));
    assert_refused(&server.run("ann", &["collection", "list"]), &["password is wrong"]);
    assert_refused(&server.run("bob", &["collection", "list"]), &["password is wrong"]);

    // The first admin's file counts only while there are no users.
    std::fs::write(server.authority.path("password"), "ignored").unwrap();
    server.sonde.restart();
    let users = [
        json!({"name": "admin", "rights": {"*": "admin"}}),
        json!({"name": "ann", "rights": {"plant": "read"}}),
    ];
    assert_eq!(server.sonde.json(&["user", "list"]), users);
    let mut export = server.command("ann", &["export", "plant.readings"]);
    success(export.env("SONDE_PASSWORD", "another").output().unwrap());
}
