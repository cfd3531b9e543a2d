//! Jobs that an earlier release stored, and that could not be created now.

use bson::{DateTime, bson, doc};
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::{NOON_MILLIS, Store};
use crate::Job;
use crate::{JobSettings, Jobs};

#[tokio::test(flavor = "multi_thread")]
async fn a_stored_job_that_uses_now_runs_but_is_never_listed_as_current() {
    let store = Store::open(1, Some(ReadingsSpec::default())).await;
    let reading = doc! { "deviceId": "a", "timestamp": DateTime::from_millis(NOON_MILLIS) };
    store.write(&[(NOON_MILLIS * MILLI_NANOS, reading)]).await;
    let pipeline = Some(vec![bson!({ "$set": { "at": "$$NOW" } })]);
    let settings = JobSettings { pipeline, ..JobSettings::default() };
    let (router, into) = (store.node.router(), "plant.output".parse().unwrap());
    Job::create(&router, "old", &store.name, &into, settings).await.unwrap();

    let jobs = Jobs::start(store.queries.clone());
    for _ in 0..2 {
        assert_eq!(jobs.run("old", false).await.unwrap(), 1);
        let status = jobs.status().await.unwrap().remove(0);
        assert_eq!(status.pending_windows, 1);
        assert!(status.last_error.unwrap().contains("$$NOW"));
    }
    jobs.shutdown().await;
    store.close().await;
}
