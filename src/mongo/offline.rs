//! The protocol without a socket, for the fuzzer and its property test.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sonde_cluster::Router;
use sonde_ingest::Sources;
use sonde_query::{Alerts, Jobs, Queries};

use super::message::{self, Message};
use super::session::Session;
use super::{Service, dispatch};
use crate::operations::{Context, alerts};

/// Answers clients whose bytes are all known in advance.
pub struct OfflineServer {
    router: Router,
    sources: Sources,
    jobs: Jobs,
    alerts: Alerts,
}

impl OfflineServer {
    pub fn start(router: Router) -> Self {
        let (queries, sources) = (Queries::new(router.clone()), Sources::start(router.clone()));
        let alerts = Alerts::start(queries.clone(), Arc::new(alerts::Network(sources.clone())));
        Self { jobs: Jobs::start(queries), sources, alerts, router }
    }

    /// The reply to each message, up to one that would close the connection or takes longer than
    /// `timeout`. It returns once their queries have ended.
    pub async fn exchange(&self, mut sent: Bytes, timeout: Duration) -> Vec<Vec<u8>> {
        let Self { router, sources, jobs, alerts } = self;
        let queries = Queries::new(router.clone());
        let mut replies = Vec::new();
        let cx = Context::new(
            router.clone(),
            queries.clone(),
            sources.clone(),
            jobs.clone(),
            alerts.clone(),
            Default::default(),
        );
        let mut session = Session::new(Service::new(cx), Ipv4Addr::LOCALHOST.into());
        while let Some(message) = next_message(&mut sent) {
            let envelope = message.envelope;
            let answer = dispatch::answer(&mut session, message);
            let Ok(reply) = tokio::time::timeout(timeout, answer).await else { break };
            replies.push(envelope.reply(reply.as_bytes()));
        }
        drop(session);
        queries.shutdown().await;
        replies
    }

    pub async fn shutdown(&self) {
        tokio::join!(self.sources.shutdown(), self.jobs.shutdown(), self.alerts.shutdown());
    }
}

fn next_message(sent: &mut Bytes) -> Option<Message> {
    let length = message::length(*sent.first_chunk()?).ok().filter(|&it| it <= sent.len())?;
    Message::parse(&sent.split_to(length)).ok()
}
