//! Alerts on the clients' readings, their webhook, and what both must show once the faults have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use bson::{Document, doc};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rand::{random_bool, random_range};
use serde_json::Value;
use sonde_cluster::ReadFrom;
use sonde_model::Namespace;
use sonde_query::{Environment, PartitionLag, Request, Rule};

use crate::checker::{HISTORY, Promise};
use crate::clients::{self, Server};
use crate::world::trace;

const LASTS_MILLIS: i64 = 2000;
/// It matches every reading, so a device has one episode however its readings arrive.
const ALWAYS: &str = "always";
const SOMETIMES: &str = "sometimes";

/// The last state that the webhook has taken of each episode.
static TOLD: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

pub struct Webhook;

impl Environment for Webhook {
    fn post(&self, _: &str, body: String) -> BoxFuture<'static, Result<(), String>> {
        Box::pin(async move {
            if random_bool(0.1) {
                return Err("it is down".into());
            }
            for event in serde_json::from_str::<Value>(&body).unwrap()["events"].as_array().unwrap()
            {
                let [id, state] =
                    ["id", "state"].map(|name| event[name].as_str().unwrap().to_owned());
                trace!("webhook: {} of {} is {state}", event["alert"], event["device"]);
                if TOLD.lock().insert(id, state.clone()).is_none() && state != "firing" {
                    Promise::EpisodesHold.fail(format!("the first event of an episode is {event}"));
                }
            }
            tokio::time::sleep(Duration::from_millis(random_range(0..200))).await;
            if random_bool(0.1) { Err("its answer was lost".into()) } else { Ok(()) }
        })
    }

    fn lags(&self, _: &Namespace) -> BoxFuture<'static, Option<Vec<PartitionLag>>> {
        Box::pin(async { Some(Vec::new()) })
    }
}

pub async fn create(server: &Server) {
    let sometimes =
        doc! { "$expr": { "$ne": [{ "$mod": [{ "$add": ["$id", "$value"] }, 4] }, 0] } };
    for (name, when, millis) in
        [(ALWAYS, doc! { "id": { "$gte": 0 } }, 0), (SOMETIMES, sometimes, LASTS_MILLIS)]
    {
        let rule = Rule::threshold(when, Duration::from_millis(millis as u64)).unwrap();
        server.alerts.create(name, &clients::readings(), rule, Some("hook".into())).await.unwrap();
    }
}

fn episodes() -> Namespace {
    format!("{}.alerts", clients::readings()).parse().unwrap()
}

pub async fn are_current(server: Server) -> Result<()> {
    let mut steps = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (id, value) in clients::read(&server, None, ReadFrom::Primary).await? {
        let reading = &HISTORY.lock().readings[id];
        steps.entry((ALWAYS, reading.device)).or_default().insert(reading.millis, true);
        steps
            .entry((SOMETIMES, reading.device))
            .or_default()
            .insert(reading.millis, (id as i64 + value) % 4 != 0);
    }
    let rows = clients::aggregate(&server, Request::new(episodes(), Vec::new())).await?;
    let text = |row: &Document, name| row.get_str(name).unwrap().to_owned();
    let told = rows.iter().filter(|row| !row.get_array("events").unwrap().is_empty());
    let stored = BTreeMap::from_iter(told.map(|row| (text(row, "id"), text(row, "state"))));
    ensure!(
        *TOLD.lock() == stored,
        "the webhook has {:?}, and not {stored:?}",
        TOLD.lock().clone()
    );

    // What has expired cannot be checked, nor can a run that may have begun there.
    let (expires_before, deletes) = {
        let history = HISTORY.lock();
        (
            history.expires_before,
            BTreeSet::from_iter(
                history.readings.iter().filter(|it| it.is_delete_begun).map(|it| it.device),
            ),
        )
    };
    let is_checked = |key: &(&str, i32), since: i64| {
        expires_before == i64::MIN
            || steps
                .get(key)
                .and_then(|it| it.iter().find(|step| !step.1))
                .is_some_and(|step| *step.0 < since)
    };
    let mut expected = Vec::new();
    for (key, steps) in &steps {
        let (steps, mut end) = (Vec::from_iter(steps), 0);
        for run in steps.chunk_by(|a, b| a.1 == b.1) {
            end += run.len();
            let (since, last) = (*run[0].0, *run[run.len() - 1].0);
            if *run[0].1
                && (key.0 == ALWAYS || last - since >= LASTS_MILLIS)
                && is_checked(key, since)
            {
                expected.push((key.0.to_owned(), key.1, since, steps.get(end).map(|it| *it.0)));
            }
        }
    }
    let (mut actual, mut seen) = (Vec::new(), BTreeSet::new());
    for row in &rows {
        let millis = |name| row.get_datetime(name).ok().map(|it| it.timestamp_millis());
        let (alert, device, since) =
            (text(row, "alert"), row.get_i32("device")?, millis("since").unwrap());
        if alert == ALWAYS && !deletes.contains(&device) && !seen.insert(device) {
            Promise::EpisodesHold.fail(format!("an episode of device {device} has two ids: {row}"));
        }
        let name = if alert == ALWAYS { ALWAYS } else { SOMETIMES };
        if text(row, "state") != "retracted" && is_checked(&(name, device), since) {
            actual.push((alert, device, since, millis("until")));
        }
    }
    actual.sort();
    ensure!(actual == expected, "the episodes are {actual:?}, and should be {expected:?}");
    Ok(())
}
