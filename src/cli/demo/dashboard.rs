//! The questions that a dashboard asks of the demo's fleet.

use anyhow::Result;
use bson::{Bson, Document};
use serde_json::{Value, json};
use sonde_cluster::clock::Instant;

use super::{COLLECTION, DATABASE};
use crate::cli::output::{Output, heading, line};
use crate::client::Client;
use crate::fleet::{Fleet, device_id};
use crate::v1::{Encoding, SqlRequest};

const SQL: &str = "SELECT time_bucket('15 min', timestamp), avg(temperature), count(*) FROM readings GROUP BY 1 ORDER BY 1";
const SENSORS_IN_A_BUILDING: u32 = 50;

pub async fn show(client: &Client, fleet: Fleet, is_explained: bool) -> Result<()> {
    let hour = json!({
        "$gte": {"$date": "2024-06-15T12:00:00Z"},
        "$lt": {"$date": "2024-06-15T13:00:00Z"},
    });
    let title = "The fleet's 10 hottest sensors from 12:00 to 13:00";
    panel(client, title, json!({"timestamp": hour}), is_explained).await?;

    let last = fleet.devices.min(SENSORS_IN_A_BUILDING) - 1;
    let (first, last) = (device_id(0), device_id(last));
    let title = format!("The same for one building, {first} to {last}");
    let building = json!({"$gte": first, "$lte": last});
    panel(client, &title, json!({"deviceId": building, "timestamp": hour}), is_explained).await?;
    sql_panel(client).await
}

async fn sql_panel(client: &Client) -> Result<()> {
    let request = SqlRequest {
        database: DATABASE.into(),
        sql: SQL.into(),
        encoding: Encoding::Bson.into(),
        ..SqlRequest::default()
    };
    let rows = client.sql(request).await?.1.all().await?;
    heading("== The fleet by quarter of an hour, in SQL ==")?;
    line(SQL)?;
    Output::default().print(rows.into_iter().map(rounded))
}

async fn panel(client: &Client, title: &str, filter: Value, is_explained: bool) -> Result<()> {
    let stages = [
        json!({"$match": filter}),
        json!({"$group": {
            "_id": "$deviceId",
            "avg": {"$avg": "$temperature"},
            "max": {"$max": "$temperature"},
            "readings": {"$sum": 1},
        }}),
        json!({"$sort": {"avg": -1, "_id": 1}}),
        json!({"$limit": 10}),
    ];
    let pipeline = json!(stages).to_string();
    let start = Instant::now();
    let rows = client.aggregate(COLLECTION, &pipeline).await?.all().await?;
    let millis = start.elapsed().as_secs_f64() * 1e3;

    heading(&format!("== {title} =="))?;
    Output::default().print(rows.into_iter().map(rounded))?;
    if !is_explained {
        return line(&format!("Answered in {millis:.1} ms."));
    }
    heading(&format!("Answered in {millis:.1} ms, by this plan:"))?;
    Output::default().describe(client.explain(COLLECTION, &pipeline).await?)
}

fn rounded(mut row: Document) -> Document {
    for (_, value) in row.iter_mut() {
        if let Bson::Double(degrees) = *value {
            *value = format!("{degrees:.2}").into();
        }
    }
    row
}
