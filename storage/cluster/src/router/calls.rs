//! Asking a node, or a group's primary, for something. This node is asked like any other.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Router, admin, jobs, nodes, propose, read, status, weights};
use crate::backup;
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::peers::{Frames, Lane, Report};
use crate::record;

pub(crate) trait Call: Clone + Serialize + DeserializeOwned + Send + Sync {
    const TOPIC: &str;
    /// Whether a lost answer leaves anything in doubt.
    const IS_WRITE: bool = false;
    type Answer: Serialize + DeserializeOwned + Send;

    fn answer(
        self,
        router: &Router,
        payload: Bytes,
    ) -> impl Future<Output = Result<Self::Answer>> + Send;
}

/// Answers another node's call.
pub(crate) async fn dispatch(
    router: &Router,
    topic: &str,
    header: &[u8],
    payload: Bytes,
) -> Result<Bytes> {
    macro_rules! one_of {
        ($($call:ty),*) => {
            $(if topic == <$call>::TOPIC {
                let answer = Box::pin(record::unwrap::<$call>(header)?.answer(router, payload));
                return record::wrap(&answer.await?);
            })*
        };
    }
    one_of!(super::corrections::Rewritable, super::clock::ConfirmClock);
    one_of!(propose::Propose, propose::AwaitApplied, propose::FetchCatalog, read::HasFineTimes);
    one_of!(jobs::Changes, jobs::FetchLastWrite, admin::Compact, nodes::Join, status::Describe);
    one_of!(backup::Renew, backup::Checkpoint, backup::Verify, backup::ReadPiece);
    one_of!(weights::Weigh, weights::FindCuts);
    one_of!(super::sizes::PlainSize, super::sizes::AllDocuments);
    Err(Error::Invalid(format!("this node does not know the call {topic:?}; upgrade it")))
}

impl Router {
    /// The node that leads a group, as far as this one has heard.
    pub fn primary(&self, group: GroupId) -> Result<NodeId> {
        let term = |report: &Report| Some(report.leads.iter().find(|led| led.0 == group)?.1);
        let mut claims = self.node.peers.reports(term);
        if let Ok(own) = self.node.members.group(group) {
            claims.extend(own.leads().map(|term| (own.member.node(), term)));
            let followed = own.follows().map(|(term, primary)| (primary.node(), term));
            claims.extend(followed.filter(|claim| self.is_up(claim.0)));
        }
        let latest = claims.into_iter().max_by_key(|claim| claim.1);
        latest.map(|claim| claim.0).ok_or_else(|| self.without_primary(group))
    }

    fn without_primary(&self, group: GroupId) -> Error {
        let catalog = self.catalog();
        let Some(placement) = catalog.placement(group) else {
            return Error::Stale(format!("{group} has been drained"));
        };
        let down = placement.all().filter_map(|member| catalog.node(member.node()));
        let down = down.filter(|node| !self.is_up(node.id));
        let mut causes: Vec<_> = down.map(|node| format!("{} is down", node.address)).collect();
        let faults = |report: &Report| Some(report.stopped.clone());
        let stopped = self.node.peers.reports(faults).into_iter().flat_map(|(_, all)| all);
        let stopped = stopped.chain(self.node.members.stopped()).filter(|it| it.group == group);
        causes.extend(stopped.map(|it| format!("a replica has stopped: {}", it.why)));
        causes.insert(0, "it has no primary".into());
        Error::Unavailable(causes.join(", and "))
    }

    pub(crate) async fn ask<C: Call>(
        &self,
        node: NodeId,
        call: C,
        payload: Bytes,
    ) -> Result<C::Answer> {
        let answer = async {
            match Some(node) == self.node_id() {
                true => Box::pin(call.answer(self, payload)).await,
                false => {
                    self.node.peers.call(node, Lane::Bulk, (C::TOPIC, &call), vec![payload]).await
                }
            }
        };
        let Some(deadline) = self.deadline else { return answer.await };
        let late = |_| Error::OutcomeUnknown("it gave no answer before the deadline".into());
        tokio::time::timeout_at(deadline.into(), answer).await.map_err(late)?
    }

    /// Asks until some primary answers, or the time is up.
    pub(crate) async fn ask_primary<C: Call>(
        &self,
        group: GroupId,
        call: C,
        payload: Bytes,
    ) -> Result<C::Answer> {
        let (mut retries, mut is_in_doubt) = (self.retries(), false);
        loop {
            let attempt =
                async { self.ask(self.primary(group)?, call.clone(), payload.clone()).await };
            let error = match attempt.await {
                Err(error @ (Error::Unavailable(_) | Error::OutcomeUnknown(_))) => error,
                other => return other,
            };
            is_in_doubt |= C::IS_WRITE && matches!(error, Error::OutcomeUnknown(_));
            retries.after(error).await.map_err(|why| match (C::IS_WRITE, is_in_doubt) {
                (_, true) => Error::OutcomeUnknown(format!(
                    "outcome unknown: {group} did not confirm the write ({why}); see `sonde \
                     status`. Sending readings again is harmless"
                )),
                (true, _) => {
                    Error::Unavailable(format!("not written: {}", unavailable(group, why)))
                }
                (false, _) => unavailable(group, why),
            })?;
        }
    }

    /// Calls another node's [`crate::Service`]. A node that falls silent ends the stream with an
    /// error, and dropping the stream cancels the call.
    pub async fn call(&self, node: NodeId, topic: &str, request: Bytes) -> Result<Frames> {
        Arc::clone(&self.node.peers).open(node, topic, request).await
    }
}

pub(super) fn unavailable(group: GroupId, why: Error) -> Error {
    if let Error::Stale(_) = why {
        return why;
    }
    Error::Unavailable(format!("{group} is not available ({why}); see `sonde status`"))
}
