//! Serving calls, and making them to a node or to a group's primary.

use std::sync::Arc;

use futures::{StreamExt, stream};

use super::Router;
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::rpc::{self, Method, NodeReport, Responses};
use crate::version;

impl Router {
    /// Has this node answer a method with one response, until it shuts down.
    pub fn serve<M: Method, F>(&self, handle: impl Fn(M, Self) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<M::Response>> + Send + 'static,
    {
        self.serve_stream(move |request, router| stream::once(handle(request, router)).boxed());
    }

    /// The same for any number of responses. The stream is dropped when the caller leaves.
    pub fn serve_stream<M: Method>(
        &self,
        handle: impl Fn(M, Self) -> Responses<M::Response> + Send + Sync + 'static,
    ) {
        let host = Arc::downgrade(&self.host);
        self.host.handlers.add(move |request| match host.upgrade() {
            Some(host) => handle(request, Self::new(host)),
            None => stream::empty().boxed(),
        });
    }

    /// Starts a call to any node, this one too.
    pub fn open<M: Method>(&self, node: NodeId, request: M) -> Result<Responses<M::Response>> {
        if M::SINCE > version::FIRST && M::SINCE > self.catalog().cluster_version {
            return Err(Error::Conflict(format!(
                "that needs cluster version {}; upgrade the nodes that `sonde status` names",
                M::SINCE
            )));
        }
        match Some(node) == self.node_id() {
            true => self.host.handlers.call(request),
            false => self.host.peers.open(node, &request),
        }
    }

    /// Makes one attempt at a call, and waits for its response until the deadline.
    pub async fn call<M: Method>(&self, node: NodeId, request: M) -> Result<M::Response> {
        let response = rpc::single(self.open(node, request)?);
        let Some(deadline) = self.deadline else { return response.await };
        let late = |_| Error::OutcomeUnknown("it gave no answer before the deadline".into());
        tokio::time::timeout_at(deadline, response).await.map_err(late)?
    }

    /// The node that leads a group, as far as this one has heard.
    pub fn primary(&self, group: GroupId) -> Result<NodeId> {
        let term = |report: &NodeReport| Some(report.leads.iter().find(|led| led.0 == group)?.1);
        let mut claims = self.host.peers.reports(term);
        if let Ok(own) = self.host.replicas.group(group) {
            claims.extend(own.leads().map(|term| (own.member.node(), term)));
            let followed = own.follows().map(|(term, primary)| (primary.node(), term));
            claims.extend(followed.filter(|claim| self.is_up(claim.0)));
        }
        let latest = claims.into_iter().max_by_key(|claim| claim.1);
        latest.map(|claim| claim.0).ok_or_else(|| without_primary(self, group))
    }

    /// Whether this node leads a group, or hears from a node that reports leading it. Followers'
    /// word does not count, since they cannot tell that their primary has lost its majority.
    pub fn hears_primary(&self, group: GroupId) -> bool {
        let leads = |it: &NodeReport| it.leads.iter().any(|led| led.0 == group).then_some(());
        self.host.replicas.leads(group) || !self.host.peers.reports(leads).is_empty()
    }

    /// Calls until some primary of the group answers, or the time is up.
    pub async fn call_primary<M: Method + Clone>(
        &self,
        group: GroupId,
        request: M,
    ) -> Result<M::Response> {
        let mut retries = self.retries();
        let mut is_in_doubt = false;
        loop {
            let attempt = async { self.call(self.primary(group)?, request.clone()).await };
            let error = match attempt.await {
                Err(error @ (Error::Unavailable(_) | Error::OutcomeUnknown(_))) => error,
                other => return other,
            };
            is_in_doubt |= M::IS_WRITE && matches!(error, Error::OutcomeUnknown(_));
            retries.after(error).await.map_err(|why| match (M::IS_WRITE, is_in_doubt) {
                (_, true) => Error::OutcomeUnknown(format!(
                    "outcome unknown: {group} did not confirm the write ({why}); see `sonde \
                     status`"
                )),
                (true, _) => {
                    Error::Unavailable(format!("not written: {}", unavailable(group, why)))
                }
                (false, _) => unavailable(group, why),
            })?;
        }
    }
}

fn without_primary(router: &Router, group: GroupId) -> Error {
    let catalog = router.catalog();
    let Some(placement) = catalog.placement(group) else {
        return Error::Stale(format!("{group} has been drained"));
    };
    let down = placement.all().filter_map(|member| catalog.node(member.node()));
    let down = down.filter(|node| !router.is_up(node.id));
    let mut causes: Vec<_> = down.map(|node| format!("{} is down", node.address)).collect();
    let faults = |report: &NodeReport| Some(report.stopped.clone());
    let stopped = router.host.peers.reports(faults).into_iter().flat_map(|(_, all)| all);
    let stopped = stopped.chain(router.host.replicas.stopped()).filter(|it| it.group == group);
    causes.extend(stopped.map(|it| format!("a replica has stopped: {}", it.why)));
    causes.insert(0, "it has no primary".into());
    Error::Unavailable(causes.join(", and "))
}

pub(super) fn unavailable(group: GroupId, why: Error) -> Error {
    if let Error::Stale(_) = why {
        return why;
    }
    Error::Unavailable(format!("{group} is not available ({why}); see `sonde status`"))
}
