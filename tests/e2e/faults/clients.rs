//! The gRPC writers and readers.

use std::error::Error;
use std::iter;
use std::sync::Arc;
use std::time::Duration;

use bson::Document;
use rand::Rng;
use rand::rngs::StdRng;
use sonde::client::{Client, request};
use sonde::v1::write_request::Documents;
use sonde::v1::{AggregateRequest, ReadFrom, WriteRequest};
use tokio::time::{sleep, timeout};
use tonic::{Code, Request, Status};

use super::history::{Door, Key, Outcome, Read, Version, Write};
use super::journal::Journal;
use super::readings::{self, LANES, RECENT};
use crate::workload::READINGS;

const PACE: Duration = Duration::from_millis(50);
/// Some end within an election, and some outlast one.
const DEADLINES: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_secs(1), Duration::from_secs(3)];

#[derive(Clone)]
pub struct Clients {
    pub nodes: Vec<Client>,
    pub journal: Arc<Journal>,
}

impl Clients {
    /// Keeps one write in flight. After a failure it may change nodes, and may give the write up.
    pub async fn keep_writing(self, lane: u32, mut rng: StdRng) {
        let mut node = lane as usize % self.nodes.len();
        while self.journal.is_open() {
            let slot = self.journal.advance(lane);
            let keys = readings::keys(&readings::some_devices(lane, &mut rng), slot, &mut rng);
            loop {
                let outcome = self.write(node, &keys, slot, deadline(&mut rng)).await;
                let has_failed = outcome != Outcome::Acknowledged;
                if rng.random_bool(if has_failed { 0.7 } else { 0.02 }) {
                    node = rng.random_range(0..self.nodes.len());
                }
                sleep(PACE).await;
                if !(self.journal.is_open() && rng.random_bool(if has_failed { 0.6 } else { 0.05 }))
                {
                    break;
                }
            }
        }
    }

    pub async fn write(
        &self,
        node: usize,
        keys: &[Key],
        version: Version,
        deadline: Duration,
    ) -> Outcome {
        let lines: Vec<_> = keys.iter().map(|&key| readings::document(key, version)).collect();
        let mut request = Request::new(WriteRequest {
            collection: READINGS.into(),
            documents: Some(Documents::DocumentsJson(lines.join("\n"))),
            ..Default::default()
        });
        request.set_timeout(deadline);
        let began = self.journal.now();
        let outcome = match self.nodes[node].ingest().write(request).await {
            Ok(reply) => {
                if reply.get_ref().stored as usize != keys.len() {
                    self.journal.history().errors.push(format!("{keys:?}: {reply:?}"));
                }
                Outcome::Acknowledged
            }
            Err(status) => self.failed(node, &status),
        };
        let (ended, door, keys) = (self.journal.now(), Door::Node(node), keys.to_vec());
        self.journal.history().writes.push(Write { began, ended, door, keys, version, outcome });
        outcome
    }

    /// Stays with one node, so that a primary which has been cut off is still asked.
    pub async fn keep_reading(self, node: usize, mut rng: StdRng) {
        while self.journal.is_open() {
            let lane = rng.random_range(0..LANES);
            let (devices, slot) = (readings::some_devices(lane, &mut rng), self.journal.slot(lane));
            let slots = slot.saturating_sub(RECENT)..slot + RECENT;
            let pipeline = readings::selection(&devices, &slots);
            let (began, deadline) = (self.journal.now(), deadline(&mut rng));
            match timeout(deadline, self.query(node, &pipeline, ReadFrom::Primary)).await {
                Ok(Ok(rows)) => {
                    let (ended, rows) = (self.journal.now(), rows.iter().map(readings::parse));
                    let read = Read { began, ended, node, devices, slots, rows: rows.collect() };
                    self.journal.history().reads.push(read);
                }
                Ok(Err(status)) => self.note_failure(node, &status),
                Err(_) => {}
            }
            sleep(PACE).await;
        }
    }

    pub async fn query(
        &self,
        node: usize,
        pipeline: &str,
        from: ReadFrom,
    ) -> Result<Vec<Document>, Status> {
        let request = AggregateRequest { read: from.into(), ..request(READINGS, pipeline) };
        let mut results = self.nodes[node].query().aggregate(request).await?.into_inner();
        let mut rows = Vec::new();
        while let Some(message) = results.message().await? {
            let documents = message.documents_bson.iter();
            rows.extend(documents.map(|bytes| Document::from_reader(&bytes[..]).unwrap()));
        }
        Ok(rows)
    }

    /// What became of a write that failed so.
    pub fn failed(&self, node: usize, status: &Status) -> Outcome {
        self.note_failure(node, status);
        let is_refused = is_from_sonde(status) && status.code() == Code::Unavailable;
        if is_refused || is_unsent(status) { Outcome::NotWritten } else { Outcome::Unknown }
    }

    /// Whatever a fault makes Sonde say must invite a retry.
    fn note_failure(&self, node: usize, status: &Status) {
        if status.metadata().get("sonde-retryable").is_some_and(|it| it != "true") {
            let error = format!("node {node} at {:?}: {status}", self.journal.now());
            self.journal.history().errors.push(error);
        }
    }
}

pub fn deadline(rng: &mut StdRng) -> Duration {
    DEADLINES[rng.random_range(0..DEADLINES.len())]
}

/// A broken connection is `UNAVAILABLE` too, and promises nothing.
fn is_from_sonde(status: &Status) -> bool {
    status.metadata().contains_key("sonde-code")
}

fn is_unsent(status: &Status) -> bool {
    iter::successors(status.source(), |&cause| cause.source())
        .any(|cause| cause.is::<tonic::ConnectError>())
}
