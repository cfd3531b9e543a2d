//! Where other nodes' calls arrive, and the list of the methods that every node serves.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures::{StreamExt, stream};

use super::backup;
use crate::control::Ping;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::ids::GroupId;
use crate::raft::{AppendEntries, Group, InstallSnapshot, RequestVote, ToMember, TransferLeader};
use crate::router::{Router, propose, read, stats};
use crate::rpc::{Endpoint, Lane, Method, Request, Responses};
use crate::{admin, data};

/// The crates above add their own: parts of queries, jobs and sources.
pub(super) fn serve_methods(router: &Router) {
    router.serve(Ping::handle);
    router.serve(append_entries);
    serve_member(router, RequestVote::handle);
    serve_member(router, TransferLeader::handle);
    serve_member(router, InstallSnapshot::handle);
    router.serve(propose::Propose::handle);
    router.serve(propose::AwaitApplied::handle);
    router.serve(propose::FetchCatalog::handle);
    router.serve(read::HasSubMillisecondTimes::handle);
    router.serve(stats::FetchChunkStats::handle);
    router.serve(stats::FindSplitPoints::handle);
    router.serve(admin::collections::Compact::handle);
    router.serve(admin::expiry_time::ConfirmClock::handle);
    router.serve(admin::nodes::Join::handle);
    router.serve(admin::status::Describe::handle);
    router.serve(data::changes::Changes::handle);
    router.serve(data::changes::FetchLastWrite::handle);
    router.serve(data::corrections::Rewritable::handle);
    router.serve(data::sizes::PlainSize::handle);
    router.serve(data::sizes::AllDocuments::handle);
    router.serve(backup::Renew::handle);
    router.serve(backup::Checkpoint::handle);
    router.serve(backup::Verify::handle);
    router.serve(backup::ReadPiece::handle);
}

fn serve_member<M: Method, F>(router: &Router, handle: fn(M, Arc<Group>) -> F)
where
    F: Future<Output = Result<M::Response>> + Send + 'static,
{
    router.serve(move |call: ToMember<M>, router| async move {
        let group = addressee(&router, &call)?;
        handle(call.request, group).await
    });
}

fn addressee<M>(router: &Router, call: &ToMember<M>) -> Result<Arc<Group>> {
    let group = router.host.replicas.group(call.group)?;
    match group.member == call.member {
        true => Ok(group),
        false => Err(Error::Unavailable("that member is not here".into())),
    }
}

/// A secondary waits for room in its heads, as a primary does.
async fn append_entries(
    call: ToMember<AppendEntries>,
    router: Router,
) -> Result<<AppendEntries as Method>::Response> {
    let group = addressee(&router, &call)?;
    if call.group != GroupId::Catalog && !call.request.entries.is_empty() {
        router.host.flush_scheduler.admit().await?;
    }
    call.request.handle(group).await
}

impl Endpoint for Host {
    fn call(&self, _: Lane, request: Request) -> Responses<Bytes> {
        check_addressee(self, &request)
            .and_then(|()| self.handlers.call_encoded(&request.method, &request.body))
            .unwrap_or_else(|error| stream::iter([Err(error)]).boxed())
    }
}

/// Refuses a call that was meant for another cluster, another node or a later start of this one.
fn check_addressee(node: &Host, request: &Request) -> Result<()> {
    let refuse = |whose| Err(Error::Unavailable(format!("{} is {whose}", node.address)));
    if request.cluster != node.peers.cluster && request.method != admin::nodes::Join::NAME {
        if request.to != 0 && node.peers.own.is_some() && node.cache.get().nodes.len() == 1 {
            node.state.note_foreign_call();
        }
        refuse("a node of another cluster")
    } else if request.to != 0 && node.peers.own.is_none_or(|own| own.0 != request.to) {
        refuse("another node's address now")
    } else if let (Some(disk), false) = (&node.replicas.disk, request.incarnation.is_empty())
        && disk.incarnations.iter().rev().all(|id| id.bytes() != request.incarnation[..])
    {
        node.state.is_outdated.store(true, Ordering::Relaxed);
        refuse("running on an older copy of its folder")
    } else {
        Ok(())
    }
}
