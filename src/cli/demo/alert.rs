//! An alert on the demo's fleet, and a sensor that sets it off.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use sonde_cluster::clock::Instant;

use super::{COLLECTION, STALL_TIMEOUT};
use crate::cli::output::{Output, heading};
use crate::client::{Answer, Client};
use crate::fleet::{Fleet, START_MILLIS, device_id};
use crate::v1::write_request::Documents;
use crate::v1::{CreateAlertRequest, WriteRequest};

const WHEN: &str = r#"{"temperature": {"$gt": 60}}"#;

pub async fn create(client: &Client) -> Result<()> {
    let (name, from, when_json) = ("overheated".into(), COLLECTION.into(), Some(WHEN.into()));
    let alert =
        CreateAlertRequest { name, from, when_json, for_millis: 60_000, ..Default::default() };
    client.admin().create_alert(alert).await.answer().map(drop)
}

pub async fn show(client: &Client, fleet: Fleet) -> Result<()> {
    let (device, end) =
        (device_id(0), START_MILLIS + i64::from(fleet.rounds * fleet.interval_millis));
    heading(&format!(
        "== The alert `--when '{WHEN}' --for 1m` has ignored the fleet's spikes. Now {device} stays hot =="
    ))?;
    let reading = |nth: i64| {
        format!(
            "{}\n",
            json!({"deviceId": device, "timestamp": end + nth * 30_000, "temperature": 70 + nth})
        )
    };
    let documents = Some(Documents::DocumentsJson((0..3).map(reading).collect()));
    client
        .ingest()
        .write(WriteRequest { collection: COLLECTION.into(), documents, ..Default::default() })
        .await
        .answer()?;
    let (written, episodes) = (Instant::now(), format!("{COLLECTION}.alerts"));
    let pipeline =
        json!([{"$project": {"_id": 0, "alert": 1, "device": 1, "state": 1, "since": 1}}])
            .to_string();
    loop {
        let rows = client.aggregate(&episodes, &pipeline).await?.all().await?;
        if !rows.is_empty() {
            return Output::default().print(rows);
        }
        ensure!(
            written.elapsed() < STALL_TIMEOUT,
            "the alert has not fired; see `sonde alert list`"
        );
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
