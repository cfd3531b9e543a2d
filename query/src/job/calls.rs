//! Asking the jobs' host, from any node.

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Error as Cluster, Frames, GroupId, Service};

use super::Jobs;
use crate::error::Result;

const TOPIC: &str = "jobs";

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    /// Answered once its runners are those of the latest catalog.
    Follow,
    Status,
    Run {
        name: String,
        all: bool,
    },
}

/// BSON has only documents at its top.
#[derive(Serialize, Deserialize)]
struct Message<T> {
    value: T,
}

fn encode(value: impl Serialize) -> Result<Bytes, Cluster> {
    let bytes = bson::serialize_to_vec(&Message { value });
    bytes.map(Bytes::from).map_err(|why| Cluster::Invalid(why.to_string()))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Cluster> {
    let message = bson::deserialize_from_slice::<Message<T>>(bytes);
    message.map(|message| message.value).map_err(|why| Cluster::Invalid(why.to_string()))
}

impl Service for Jobs {
    fn topic(&self) -> &'static str {
        TOPIC
    }

    /// One frame, of a `Result<Option<_>>`. A node that is not the host answers `None`.
    fn answer(&self, question: Bytes) -> Frames {
        let host = self.host.clone();
        let answer = async move {
            match decode(&question)? {
                Question::Follow => encode(host.synced_runners().await.map(|it| it.map(|_| true))),
                Question::Status => encode(host.status().await),
                Question::Run { name, all } => encode(host.run(&name, all).await),
            }
        };
        stream::once(answer).boxed()
    }
}

impl Jobs {
    /// Asks again through elections, which is harmless for every question.
    pub(super) async fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<T> {
        let (question, mut retries) = (encode(question)?, self.host.queries.router.retries());
        loop {
            let why = match self.ask_once(question.clone()).await {
                Ok(answer) => return answer,
                Err(why) => why,
            };
            retries.after(why).await.map_err(|why| {
                Cluster::Unavailable(format!(
                    "the catalog, whose primary runs the jobs, is not available ({why}); see \
                     `sonde status`"
                ))
            })?;
        }
    }

    async fn ask_once<T: DeserializeOwned>(&self, question: Bytes) -> Result<Result<T>, Cluster> {
        let router = &self.host.queries.router;
        let host = router.primary(GroupId::Catalog)?;
        let mut frames = match Some(host) == router.node_id() {
            true => self.answer(question),
            false => router.call(host, TOPIC, question).await?,
        };
        let moved = || Cluster::Unavailable("its primary is changing".into());
        let answer: Result<Option<T>> = decode(&frames.next().await.ok_or_else(moved)??)?;
        answer.transpose().ok_or_else(moved)
    }
}
