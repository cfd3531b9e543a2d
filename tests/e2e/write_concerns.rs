//! What a driver is told when a write is stored without the copies that it asked for.

use bson::{DateTime, Document, doc};
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::options::WriteConcern;

use crate::cluster::Cluster;
use crate::differential::mongod::Connection;

#[test]
fn a_write_concern_that_times_out_fails_no_write_and_stops_no_batch() {
    let mut cluster = Cluster::start(3, &["--shards", "1", "--mongo", "127.0.0.1:0"]);
    cluster[0].ok(&["collection", "create", "plant.readings"]);
    let primary = cluster.primary(0);
    let address = cluster[primary].mongo_address();
    let connection = Connection::open(&address);
    let run = |mut command: Document, wtimeout: i32| {
        command.insert("writeConcern", doc! { "w": 3, "wtimeout": wtimeout });
        connection.run(command).unwrap()
    };
    let counter = doc! { "insert": "counters", "documents": [{ "_id": 0, "n": 0 }] };
    assert_eq!(run(counter, 0), doc! { "n": 1, "ok": 1.0 });

    let others = cluster.others(primary);
    let catalog_primary = cluster.catalog_primary();
    cluster.kill(*others.iter().find(|&&node| node != catalog_primary).unwrap());
    let assert_times_out = |command: Document, mut expected: Document| {
        let mut reply = run(command, 500);
        let error = reply.remove("writeConcernError").unwrap_or_else(|| panic!("{reply}"));
        let error = error.as_document().unwrap();
        assert_eq!(error.get_i32("code").unwrap(), 64);
        assert_eq!(error.get_document("errInfo").unwrap(), &doc! { "wtimeout": true });
        expected.insert("ok", 1.0);
        assert_eq!(reply, expected);
    };
    let inc = doc! { "$inc": { "n": 1 } };
    let statement = doc! { "q": { "_id": 0 }, "u": &inc };
    assert_times_out(
        doc! { "update": "counters", "updates": vec![statement; 3] },
        doc! { "n": 3, "nModified": 3 },
    );
    assert_times_out(
        doc! { "findAndModify": "counters", "query": {}, "update": &inc, "new": true },
        doc! { "lastErrorObject": { "n": 1, "updatedExisting": true }, "value": { "_id": 0, "n": 4 } },
    );
    assert_times_out(doc! { "insert": "counters", "documents": [{ "_id": 1 }] }, doc! { "n": 1 });
    let delete = doc! { "q": { "_id": 1 }, "limit": 1 };
    assert_times_out(doc! { "delete": "counters", "deletes": [delete] }, doc! { "n": 1 });
    let reading = doc! { "deviceId": "a", "timestamp": DateTime::from_millis(0) };
    assert_times_out(doc! { "insert": "readings", "documents": [reading] }, doc! { "n": 1 });

    let through_driver = async {
        let client = mongodb::Client::with_uri_str(format!("mongodb://{address}")).await?;
        let mut concern = WriteConcern::nodes(3);
        concern.w_timeout = Some(std::time::Duration::from_millis(500));
        let counters = client.database("plant").collection::<Document>("counters");
        counters.update_one(doc! {}, inc).write_concern(concern).await
    };
    let error = tokio::runtime::Runtime::new().unwrap().block_on(through_driver).unwrap_err();
    assert!(matches!(*error.kind, ErrorKind::Write(WriteFailure::WriteConcernError(_))), "{error}");
    assert_eq!(connection.aggregate("counters", &[]).unwrap(), [doc! { "_id": 0, "n": 5 }]);
}
