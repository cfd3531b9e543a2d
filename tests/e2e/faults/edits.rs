//! `$merge`, updates and deletes, run against each other in a plain collection.
//!
//! Updates and merges each append their own number to the list of one document, so a write that
//! another undid is missing from it. Each merge also changes every other document, and those are
//! inserted and deleted meanwhile, so a delete that it undid leaves one behind.

use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use serde_json::json;
use sonde::client::request;
use sonde::v1::write_request::Documents;
use sonde::v1::{DeleteRequest, UpdateRequest, WriteRequest};
use tokio::time::sleep;
use tonic::{Request, Status};

use super::clients::{Clients, deadline};
use super::history::{Edit, EditKind, Outcome};

pub const DOCUMENTS: &str = "plant.documents";
/// The document that holds the list. The others have their delete's number as `_id`.
pub const LIST: &str = r#"{"_id": "list", "numbers": []}"#;
pub const KINDS: [EditKind; 3] = [EditKind::Merge, EditKind::Update, EditKind::Delete];

const PACE: Duration = Duration::from_millis(100);

/// Keeps one edit of a kind in flight, through any node. It repeats none.
pub async fn keep_editing(clients: Clients, kind: EditKind, mut rng: StdRng) {
    let mut numbers = (kind as u32..).step_by(KINDS.len());
    while clients.journal.is_open()
        && let Some(number) = numbers.next()
    {
        sleep(PACE).await;
        let node = rng.random_range(0..clients.nodes.len());
        let editor = Editor { clients: &clients, node, deadline: deadline(&mut rng) };
        let began = clients.journal.now();
        let reply = match kind {
            EditKind::Merge => editor.merge(number).await,
            EditKind::Update => editor.update(number).await,
            // An insert that is in doubt could land after its delete.
            EditKind::Delete if editor.insert(number).await.is_err() => continue,
            EditKind::Delete => editor.delete(number).await,
        };
        let outcome = match reply {
            Ok(()) => Outcome::Acknowledged,
            Err(status) => clients.failed(node, &status),
        };
        clients.journal.history().edits.push(Edit { began, node, kind, number, outcome });
    }
}

struct Editor<'a> {
    clients: &'a Clients,
    node: usize,
    deadline: Duration,
}

impl Editor<'_> {
    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.set_timeout(self.deadline);
        request
    }

    async fn merge(&self, number: u32) -> Result<(), Status> {
        let appended = json!({"$concatArrays": [{"$ifNull": ["$numbers", []]}, [number]]});
        let pipeline = json!([{"$project": {"_id": 1}}, {"$merge": {
            "into": "documents",
            "whenMatched": [{"$set": {"numbers": appended}}],
            "whenNotMatched": "discard",
        }}]);
        let request = self.request(request(DOCUMENTS, &pipeline.to_string()));
        let mut results = self.clients.nodes[self.node].query().aggregate(request).await?;
        while results.get_mut().message().await?.is_some() {}
        Ok(())
    }

    async fn update(&self, number: u32) -> Result<(), Status> {
        let request = self.request(UpdateRequest {
            collection: DOCUMENTS.into(),
            filter_json: json!({"_id": "list"}).to_string(),
            update_json: json!({"$push": {"numbers": number}}).to_string(),
            ..Default::default()
        });
        self.clients.nodes[self.node].ingest().update(request).await.map(drop)
    }

    async fn insert(&self, number: u32) -> Result<(), Status> {
        let request = self.request(WriteRequest {
            collection: DOCUMENTS.into(),
            documents: Some(Documents::DocumentsJson(json!({"_id": number}).to_string())),
            ..Default::default()
        });
        self.clients.nodes[self.node].ingest().write(request).await.map(drop)
    }

    async fn delete(&self, number: u32) -> Result<(), Status> {
        let request = self.request(DeleteRequest {
            collection: DOCUMENTS.into(),
            filter_json: json!({"_id": number}).to_string(),
            ..Default::default()
        });
        self.clients.nodes[self.node].ingest().delete(request).await.map(drop)
    }
}
