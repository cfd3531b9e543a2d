//! `sonde.v1.Admin`: which operation answers each RPC.

use std::convert::identity;
use std::time::Duration;

use futures::TryStreamExt;
use sonde_cluster::backup::Piece;
use tonic::{Request, Response, Status};

use super::{Replies, Reply, ReplySender, Service, send};
use crate::error::{Error, Kind};
use crate::operations::{
    Context, alerts, backups, balancer, chunks, cluster, collections, jobs, letter_caps, replay,
    sources, users, zones,
};
use crate::v1::admin_server::Admin;
use crate::v1::backup_response::Part;
use crate::v1::*;

/// Until a backup ends, the nodes cannot delete the files that it has.
const BACKUP_READ_TIMEOUT: Duration = Duration::from_secs(600);

macro_rules! admin_service {
    ($($rpc:ident($($request:ty)?) -> $response:ty = $operation:path;)*) => {
        #[tonic::async_trait]
        #[allow(unused_parens)]
        impl Admin for Service {
            $(async fn $rpc(&self, request: Request<($($request)?)>) -> Reply<$response> {
                let cx = self.context(&request);
                let response = $operation(&cx $(, identity::<$request>(request.into_inner()))?);
                Ok(Response::new(response.await?))
            })*

            type BackupStream = Replies<BackupResponse>;

            async fn backup(&self, request: Request<BackupRequest>) -> Reply<Self::BackupStream> {
                self.stream(|sender| stream_backup(self.cx.clone(), request.into_inner(), sender))
            }
        }
    };
}

admin_service! {
    status() -> StatusResponse = cluster::status;
    list_nodes() -> ListNodesResponse = cluster::list_nodes;
    remove_node(RemoveNodeRequest) -> () = cluster::remove_node;
    set_replicas(SetReplicasRequest) -> () = cluster::set_replicas;
    add_shard(AddShardRequest) -> AddShardResponse = cluster::add_shard;
    drain_shard(DrainShardRequest) -> () = cluster::drain_shard;
    confirm_clock(ConfirmClockRequest) -> ConfirmClockResponse = cluster::confirm_clock;
    compact() -> () = cluster::compact;
    schedule_backups(ScheduleBackupsRequest) -> () = backups::schedule;
    restore_collection(RestoreCollectionRequest) -> RestoreCollectionResponse = backups::restore_collection;

    add_user(AddUserRequest) -> () = users::add;
    list_users() -> ListUsersResponse = users::list;
    remove_user(RemoveUserRequest) -> () = users::remove;
    grant_right(GrantRightRequest) -> () = users::grant;
    revoke_right(RevokeRightRequest) -> () = users::revoke;
    set_password(SetPasswordRequest) -> () = users::set_password;
    disable_auth() -> () = users::disable_auth;

    create_collection(CreateCollectionRequest) -> Collection = collections::create;
    get_collection(GetCollectionRequest) -> Collection = collections::get;
    list_collections() -> ListCollectionsResponse = collections::list;
    set_retention(SetRetentionRequest) -> Collection = collections::set_retention;
    drop_collection(DropCollectionRequest) -> () = collections::remove;
    accept_loss(AcceptLossRequest) -> AcceptLossResponse = collections::accept_loss;

    add_source(AddSourceRequest) -> AddSourceResponse = sources::add;
    list_sources() -> ListSourcesResponse = sources::list;
    set_source(SetSourceRequest) -> () = sources::set;
    pause_source(PauseSourceRequest) -> () = sources::pause;
    resume_source(ResumeSourceRequest) -> () = sources::resume;
    skip_batch(SkipBatchRequest) -> SkipBatchResponse = sources::skip;
    remove_source(RemoveSourceRequest) -> () = sources::remove;
    replay_dead_letters(ReplayDeadLettersRequest) -> ReplayDeadLettersResponse = replay::run;
    cap_dead_letters(CapDeadLettersRequest) -> CapDeadLettersResponse = letter_caps::set;

    create_job(CreateJobRequest) -> () = jobs::create;
    list_jobs() -> ListJobsResponse = jobs::list;
    run_job(RunJobRequest) -> RunJobResponse = jobs::run;
    drop_job(DropJobRequest) -> () = jobs::remove;

    create_alert(CreateAlertRequest) -> CreateAlertResponse = alerts::create;
    list_alerts() -> ListAlertsResponse = alerts::list;
    drop_alert(DropAlertRequest) -> () = alerts::remove;

    list_chunks(ListChunksRequest) -> ListChunksResponse = chunks::list;
    split_chunk(SplitChunkRequest) -> SplitChunkResponse = chunks::split;
    move_chunk(MoveChunkRequest) -> MoveChunkResponse = chunks::move_one;
    assign_zone(AssignZoneRequest) -> AssignZoneResponse = zones::assign;
    list_zones(ListZonesRequest) -> ListZonesResponse = zones::list;
    remove_zone(RemoveZoneRequest) -> () = zones::remove;
    get_balancer() -> Balancer = balancer::status;
    set_balancer(SetBalancerRequest) -> Balancer = balancer::set;
}

async fn stream_backup(
    cx: Context,
    request: BackupRequest,
    sender: ReplySender<BackupResponse>,
) -> Result<(), Status> {
    let mut backup = backups::take(&cx, request).await?;
    let mut next = Some(Part::Contents(backup.contents.clone().into()));
    while let Some(part) = next {
        let sent = send(&sender, BackupResponse { part: Some(part) });
        let stalled =
            |_| Kind::Deadline.error("the backup was not read for too long; take it again");
        tokio::time::timeout(BACKUP_READ_TIMEOUT, sent).await.map_err(stalled)??;
        next = match backup.pieces.try_next().await.map_err(Error::from)? {
            Some(Piece::New(part, data, crc32)) => {
                let description = part.encode().map_err(Error::from)?;
                Some(Part::Piece(BackupPiece { data, crc32, description }))
            }
            Some(Piece::Unchanged(at)) => Some(Part::Unchanged(at as u32)),
            None => None,
        };
    }
    Ok(())
}
