//! Where other nodes' calls arrive, and the list of the methods that every node serves.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures::{StreamExt, stream};

use super::backup;
use crate::control::{FetchReplica, FinishMigration, Ping};
use crate::error::{Error, Result};
use crate::host::{Disk, Host};
use crate::ids::GroupId;
use crate::raft::{AppendEntries, Group, InstallSnapshot, RequestVote, ToMember, TransferLeader};
use crate::router::{Router, propose, read, stats};
use crate::rpc::{Endpoint, Lane, LogMark, Method, Request, Responses};
use crate::{admin, data, record, version};

/// The crates above add their own: parts of queries, jobs and sources.
pub(super) fn serve_methods(router: &Router) {
    router.serve(Ping::handle);
    router.serve(append_entries);
    router.serve_stream(FetchReplica::handle);
    router.serve(FinishMigration::handle);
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
    router.serve(data::damage::LostSegments::handle);
    router.serve(data::damage::ReadExtent::handle);
    router.serve(admin::expiry_time::ConfirmClock::handle);
    router.serve(admin::nodes::Join::handle);
    router.serve(admin::status::Describe::handle);
    router.serve(data::changes::Changes::handle);
    router.serve(data::changes::FetchLastWrite::handle);
    router.serve(data::corrections::Rewritable::handle);
    router.serve(data::fields::FetchFields::handle);
    router.serve(data::sizes::PlainSize::handle);
    router.serve(data::sizes::AllDocuments::handle);
    router.serve(backup::Renew::handle);
    router.serve(backup::Checkpoint::handle);
    router.serve_stream(backup::Export::handle);
}

fn serve_member<M: Method, F>(router: &Router, handle: fn(M, Arc<Group>) -> F)
where
    F: Future<Output = Result<M::Response>> + Send + 'static,
{
    router.serve(move |call: ToMember<M>, router| async move {
        let group = addressee(&router, &call)?;
        Ok((handle(call.request, group).await?, router.host.peers.witness.own_mark()))
    });
}

fn addressee<M>(router: &Router, call: &ToMember<M>) -> Result<Arc<Group>> {
    call.from
        .into_iter()
        .for_each(|(node, mark)| router.host.peers.witness.note_call(node, Some(mark)));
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
) -> Result<<ToMember<AppendEntries> as Method>::Response> {
    let group = addressee(&router, &call)?;
    if call.group != GroupId::Catalog && !call.request.entries.is_empty() {
        check_room(&router.host, &group, &call.request)?;
        router.host.flush_scheduler.admit().await?;
    }
    Ok((call.request.handle(group).await?, router.host.peers.witness.own_mark()))
}

/// A full secondary takes no data, and catches up later. If its group has no majority without it, it
/// takes what was logged already, as far as its reserve goes, since no drop could be committed otherwise.
fn check_room(node: &Host, group: &Group, request: &AppendEntries) -> Result<()> {
    let Some(shortage) = node.replicas.shortage() else { return Ok(()) };
    node.disk()?.room.check_unexhausted(&node.address)?;
    let may_refuse = shortage.is_severe() || node.has_majority_with_room(group);
    match may_refuse && request.has_command(propose::has_payload) {
        true => Err(Error::DiskFull(shortage.explain(&node.address))),
        false => Ok(()),
    }
}

impl Endpoint for Host {
    fn call(&self, _: Lane, request: Request) -> Responses<Bytes> {
        check_addressee(self, &request)
            .and_then(|()| self.handlers.call_encoded(&request.method, &request.body))
            .unwrap_or_else(|error| stream::iter([Err(error)]).boxed())
    }
}

/// Refuses a call that was meant for another cluster, another node or a later state of this one, and
/// a caller that is too old for the cluster.
fn check_addressee(node: &Host, request: &Request) -> Result<()> {
    let refuse = |whose| Err(Error::Unavailable(format!("{} is {whose}", node.address)));
    let (catalog, is_join) = (node.cache.get(), request.method == admin::nodes::Join::NAME);
    if request.version == 0 {
        // Format 2 knows only this kind of error as final.
        Err(Error::Invalid(version::STOP_FORMAT_2.into()))
    } else if catalog.former_ids.contains(&request.cluster) {
        Err(Error::Superseded(format!(
            "`sonde recover` on {} has replaced this cluster",
            node.address
        )))
    } else if request.cluster != node.peers.cluster && !is_join {
        if request.to != 0 && node.peers.own.is_some() && catalog.nodes.len() == 1 {
            node.state.note_foreign_call();
        }
        refuse("a node of another cluster")
    } else if request.to != 0 && node.peers.own.is_none_or(|own| own.0 != request.to) {
        refuse("another node's address now")
    } else if request.version < catalog.cluster_version && !is_join && request.method != Ping::NAME
    {
        // The answer to its ping has the cluster version, at which it stops.
        refuse("at a newer cluster version")
    } else if let Some(disk) = &node.replicas.disk
        && is_outdated(disk, request)?
    {
        node.state.is_outdated.store(true, Ordering::Relaxed);
        refuse("running on an older copy of its folder")
    } else {
        Ok(())
    }
}

fn is_outdated(disk: &Disk, request: &Request) -> Result<bool> {
    let lacks = |start: &[u8]| disk.incarnations.iter().rev().all(|id| id.bytes() != start);
    if !request.incarnation.is_empty() && lacks(&request.incarnation) {
        return Ok(true);
    } else if request.witnessed.is_empty() {
        return Ok(false);
    }
    let LogMark { incarnation, syncs } = record::unwrap(&request.witnessed)?;
    Ok(lacks(&incarnation.bytes()) || disk.log.syncs(incarnation)? < syncs)
}
