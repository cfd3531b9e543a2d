//! Answers the other nodes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};

use crate::error::{Error, Result};
use crate::peers::Frames;
use crate::peers::wire::answer::Outcome;
use crate::peers::wire::peer_server::{Peer, PeerServer};
use crate::peers::wire::{Answer, Question};
use crate::raft::Message;
use crate::record;
use crate::router::{Call, Join, Router, dispatch};
use crate::steward::Ping;

/// A page of the log, and the largest entry after it.
const MAX_QUESTION_BYTES: usize = 256 << 20;

/// What a layer above storage offers to its own kind on other nodes, through [`Router::call`].
pub trait Service: Send + Sync {
    fn topic(&self) -> &'static str;

    /// The stream is dropped when the caller leaves.
    fn answer(&self, request: Bytes) -> Frames;
}

pub struct PeerService {
    router: Router,
    services: Vec<Arc<dyn Service>>,
}

impl PeerService {
    pub(crate) fn server(router: Router, services: Vec<Arc<dyn Service>>) -> PeerServer<Self> {
        PeerServer::new(Self { router, services }).max_decoding_message_size(MAX_QUESTION_BYTES)
    }

    fn check(&self, question: &Question) -> Result<()> {
        let node = &self.router.node;
        let refuse = |whose| Err(Error::Unavailable(format!("{} is {whose}", node.address)));
        if question.cluster != node.peers.cluster && question.topic != Join::TOPIC {
            if question.to != 0 && node.peers.own.is_some() && node.cache.get().nodes.len() == 1 {
                node.standing.note_claim();
            }
            refuse("a node of another cluster")
        } else if question.to != 0 && node.peers.own.is_none_or(|own| own.0 != question.to) {
            refuse("another node's address now")
        } else if let (Some(disk), false) = (&node.members.disk, question.run.is_empty())
            && disk.runs.iter().rev().all(|run| run.bytes() != question.run[..])
        {
            node.standing.is_outdated.store(true, Ordering::Relaxed);
            refuse("running on an older copy of its folder")
        } else {
            Ok(())
        }
    }

    async fn answer(&self, question: Question) -> Result<Bytes> {
        self.check(&question)?;
        let Question { topic, header, mut payloads, .. } = question;
        match topic.as_str() {
            Ping::TOPIC => record::wrap(&record::unwrap::<Ping>(&header)?.answer(&self.router)),
            Message::TOPIC => {
                let message: Message = record::unwrap(&header)?;
                let group = self.router.node.members.group(message.group)?;
                if group.member != message.to {
                    return Err(Error::Unavailable("that member is not here".into()));
                } else if message.is_for_head() && !payloads.is_empty() {
                    self.router.node.upkeep.admit().await?;
                }
                group.receive(message, payloads).await
            }
            _ => dispatch(&self.router, &topic, &header, payloads.pop().unwrap_or_default()).await,
        }
    }

    fn stream(&self, mut question: Question) -> Result<Frames> {
        self.check(&question)?;
        let service = self.services.iter().find(|service| service.topic() == question.topic);
        let unknown = || Error::Invalid(format!("this node offers no {:?}", question.topic));
        Ok(service.ok_or_else(unknown)?.answer(question.payloads.pop().unwrap_or_default()))
    }
}

fn envelop(outcome: Result<Bytes>) -> Answer {
    let outcome = match outcome {
        Ok(body) => Some(Outcome::Body(body)),
        Err(error) => record::wrap(&error).ok().map(Outcome::Error),
    };
    Answer { outcome }
}

type Reply<T> = std::result::Result<T, Status>;

#[tonic::async_trait]
impl Peer for PeerService {
    async fn call(&self, request: Request<Question>) -> Reply<Response<Answer>> {
        Ok(Response::new(envelop(self.answer(request.into_inner()).await)))
    }

    type OpenStream = BoxStream<'static, Reply<Answer>>;

    async fn open(&self, request: Request<Question>) -> Reply<Response<Self::OpenStream>> {
        let frames = self.stream(request.into_inner());
        let frames = frames.unwrap_or_else(|error| stream::iter([Err(error)]).boxed());
        Ok(Response::new(frames.map(|frame| Ok(envelop(frame))).boxed()))
    }
}
