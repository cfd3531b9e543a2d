//! `sonde.v1.Admin`.

use std::time::Duration;

use sonde_ingest::SourceSettings;
use sonde_model::ShardId;
use sonde_query::JobSettings;
use tonic::{Request, Response};

use super::messages::{all, namespace};
use super::query::parse_pipeline;
use super::sharding::{bound, optional_bound};
use super::users::grant;
use super::{Reply, Service};
use crate::documents::to_json;
use crate::operations::Kind;
use crate::v1::admin_server::Admin;
use crate::v1::*;

#[tonic::async_trait]
impl Admin for Service {
    async fn status(&self, _: Request<()>) -> Reply<StatusResponse> {
        let status = self.operations.status().await;
        let cluster = status.cluster;
        Ok(Response::new(StatusResponse {
            cluster_id: cluster.catalog.cluster_id.clone(),
            replicas: cluster.catalog.replicas,
            nodes: all(cluster.nodes),
            catalog: Some(cluster.catalog_group.into()),
            shards: all(cluster.shards),
            collections: all(status.collections),
            sources: all(status.sources),
            warnings: cluster.warnings,
        }))
    }

    async fn list_nodes(&self, _: Request<()>) -> Reply<ListNodesResponse> {
        let cluster = self.operations.roles().await;
        let (nodes, replicas) = (all(cluster.nodes), cluster.catalog.replicas);
        Ok(Response::new(ListNodesResponse { nodes, replicas }))
    }

    async fn remove_node(&self, request: Request<RemoveNodeRequest>) -> Reply<()> {
        self.operations(&request).remove_node(&request.get_ref().node).await?;
        Ok(Response::new(()))
    }

    async fn set_replicas(&self, request: Request<SetReplicasRequest>) -> Reply<()> {
        self.operations(&request).set_replicas(request.get_ref().replicas).await?;
        Ok(Response::new(()))
    }

    async fn add_user(&self, request: Request<AddUserRequest>) -> Reply<()> {
        let AddUserRequest { name, password, grants } = request.into_inner();
        let rights = grants.into_iter().map(grant).collect::<Result<_, _>>()?;
        self.operations.add_user(name, password, rights).await?;
        Ok(Response::new(()))
    }

    async fn list_users(&self, _: Request<()>) -> Reply<ListUsersResponse> {
        Ok(Response::new(ListUsersResponse { users: all(self.operations.users().await?) }))
    }

    async fn remove_user(&self, request: Request<RemoveUserRequest>) -> Reply<()> {
        self.operations.remove_user(request.into_inner().name).await?;
        Ok(Response::new(()))
    }

    async fn grant_right(&self, request: Request<GrantRightRequest>) -> Reply<()> {
        let request = request.into_inner();
        let (database, right) = grant(request.grant.unwrap_or_default())?;
        self.operations.grant(request.name, database, Some(right)).await?;
        Ok(Response::new(()))
    }

    async fn revoke_right(&self, request: Request<RevokeRightRequest>) -> Reply<()> {
        let RevokeRightRequest { name, database } = request.into_inner();
        self.operations.grant(name, database, None).await?;
        Ok(Response::new(()))
    }

    async fn set_password(&self, request: Request<SetPasswordRequest>) -> Reply<()> {
        let SetPasswordRequest { name, password } = request.into_inner();
        self.operations.set_password(name, password).await?;
        Ok(Response::new(()))
    }

    async fn disable_auth(&self, _: Request<()>) -> Reply<()> {
        self.operations.disable_auth().await?;
        Ok(Response::new(()))
    }

    async fn create_collection(
        &self,
        request: Request<CreateCollectionRequest>,
    ) -> Reply<Collection> {
        let operations = self.operations(&request);
        let CreateCollectionRequest { collection, options, if_missing } = request.into_inner();
        let (name, options) = (namespace(&collection)?, options.unwrap_or_default().try_into()?);
        let collection = if if_missing {
            operations.ensure_collection(&name, &options).await?
        } else {
            operations.create_collection(&name, &options).await?
        };
        Ok(Response::new(collection.as_ref().into()))
    }

    async fn get_collection(&self, request: Request<GetCollectionRequest>) -> Reply<Collection> {
        let collection = self
            .operations(&request)
            .collection(&namespace(&request.get_ref().collection)?)
            .await?;
        Ok(Response::new(collection.as_ref().into()))
    }

    async fn list_collections(&self, _: Request<()>) -> Reply<ListCollectionsResponse> {
        let collections = all(self.operations.collections().await);
        Ok(Response::new(ListCollectionsResponse { collections }))
    }

    async fn set_retention(&self, request: Request<SetRetentionRequest>) -> Reply<Collection> {
        let SetRetentionRequest { collection, keep_raw_millis, keep_summaries_millis } =
            request.get_ref();
        let keep = sonde_model::RetentionChange {
            raw: *keep_raw_millis,
            summaries: *keep_summaries_millis,
        };
        let collection =
            self.operations(&request).set_retention(&namespace(collection)?, keep).await?;
        Ok(Response::new(collection.as_ref().into()))
    }

    async fn confirm_clock(
        &self,
        request: Request<ConfirmClockRequest>,
    ) -> Reply<ConfirmClockResponse> {
        let time = bson::DateTime::from_millis(request.get_ref().time_millis);
        let time_millis = self.operations.confirm_clock(time).await?.timestamp_millis();
        Ok(Response::new(ConfirmClockResponse { time_millis }))
    }

    async fn drop_collection(&self, request: Request<DropCollectionRequest>) -> Reply<()> {
        self.operations(&request)
            .drop_collection(&namespace(&request.get_ref().collection)?)
            .await?;
        Ok(Response::new(()))
    }

    async fn add_source(&self, request: Request<AddSourceRequest>) -> Reply<AddSourceResponse> {
        let operations = self.operations(&request);
        let source = request.into_inner();
        let settings = SourceSettings::try_from(&source)?;
        let into = namespace(&source.collection)?;
        let options = source.options.unwrap_or_default().try_into()?;
        let collection = operations.add_source(&source.name, settings, &into, &options).await?;
        Ok(Response::new(AddSourceResponse { collection: Some(collection.as_ref().into()) }))
    }

    async fn list_sources(&self, _: Request<()>) -> Reply<ListSourcesResponse> {
        Ok(Response::new(ListSourcesResponse { sources: all(self.operations.sources().await) }))
    }

    async fn pause_source(&self, request: Request<PauseSourceRequest>) -> Reply<()> {
        self.operations.pause_source(&request.get_ref().name).await?;
        Ok(Response::new(()))
    }

    async fn resume_source(&self, request: Request<ResumeSourceRequest>) -> Reply<()> {
        self.operations.resume_source(&request.get_ref().name).await?;
        Ok(Response::new(()))
    }

    async fn skip_batch(&self, request: Request<SkipBatchRequest>) -> Reply<SkipBatchResponse> {
        let SkipBatchRequest { source, topic, partition, offset } = request.into_inner();
        let at = sonde_ingest::TopicOffset { topic, partition, offset };
        let resumed_at = self.operations.skip_batch(&source, at).await?;
        Ok(Response::new(SkipBatchResponse { resumed_at }))
    }

    async fn remove_source(&self, request: Request<RemoveSourceRequest>) -> Reply<()> {
        self.operations.remove_source(&request.get_ref().name).await?;
        Ok(Response::new(()))
    }

    async fn create_job(&self, request: Request<CreateJobRequest>) -> Reply<()> {
        let job = request.into_inner();
        let usual = JobSettings::default();
        let or = |millis, usual| if millis == 0 { usual } else { Duration::from_millis(millis) };
        let settings = JobSettings {
            window: or(job.window_millis, usual.window),
            refresh: or(job.refresh_millis, usual.refresh),
            timezone: job.timezone,
            keep: job.keep_millis.map(Duration::from_millis),
            pipeline: job.pipeline_json.as_deref().map(parse_pipeline).transpose()?,
        };
        let (from, into) = (namespace(&job.from)?, namespace(&job.into)?);
        self.operations.create_job(&job.name, &from, &into, settings).await?;
        Ok(Response::new(()))
    }

    async fn list_jobs(&self, _: Request<()>) -> Reply<ListJobsResponse> {
        Ok(Response::new(ListJobsResponse { jobs: all(self.operations.jobs().await?) }))
    }

    async fn run_job(&self, request: Request<RunJobRequest>) -> Reply<RunJobResponse> {
        let RunJobRequest { name, all } = request.into_inner();
        Ok(Response::new(RunJobResponse { windows: self.operations.run_job(&name, all).await? }))
    }

    async fn drop_job(&self, request: Request<DropJobRequest>) -> Reply<()> {
        self.operations.drop_job(&request.get_ref().name).await?;
        Ok(Response::new(()))
    }

    async fn list_chunks(&self, request: Request<ListChunksRequest>) -> Reply<ListChunksResponse> {
        let name = namespace(&request.get_ref().collection)?;
        let chunks = all(self.operations(&request).chunks(&name).await?);
        Ok(Response::new(ListChunksResponse { chunks }))
    }

    async fn split_chunk(&self, request: Request<SplitChunkRequest>) -> Reply<SplitChunkResponse> {
        let SplitChunkRequest { collection, at_json } = request.get_ref();
        let (name, at) = (namespace(collection)?, bound(at_json)?);
        let split = self.operations(&request).split_chunk(&name, &at).await?;
        let at_json = to_json(split.at, false);
        Ok(Response::new(SplitChunkResponse { at_json, split: split.is_new }))
    }

    async fn move_chunk(&self, request: Request<MoveChunkRequest>) -> Reply<MoveChunkResponse> {
        let MoveChunkRequest { collection, containing_json, to } = request.get_ref();
        let (name, within) = (namespace(collection)?, bound(containing_json)?);
        let (bounds, from) =
            self.operations(&request).move_chunk(&name, &within, ShardId(*to)).await?;
        Ok(Response::new(MoveChunkResponse { range: Some(bounds.into()), from: from.0 }))
    }

    async fn add_shard(&self, request: Request<AddShardRequest>) -> Reply<AddShardResponse> {
        let shard = self.operations(&request).add_shard(request.into_inner().zone).await?;
        Ok(Response::new(AddShardResponse { shard: shard.0 }))
    }

    async fn drain_shard(&self, request: Request<DrainShardRequest>) -> Reply<()> {
        let missing = || Kind::Invalid.error("`shard` is missing; set it to a shard's id");
        let shard = request.get_ref().shard.ok_or_else(missing)?;
        self.operations(&request).drain_shard(ShardId(shard)).await?;
        Ok(Response::new(()))
    }

    async fn assign_zone(&self, request: Request<AssignZoneRequest>) -> Reply<AssignZoneResponse> {
        let operations = self.operations(&request);
        let AssignZoneRequest { collection, zone, range } = request.into_inner();
        let KeyRange { min_json, max_json } = range.unwrap_or_default();
        let (min, max) = (optional_bound(&min_json)?, optional_bound(&max_json)?);
        let assigned = operations.assign_zone(&namespace(&collection)?, zone, min, max).await?;
        let (assigned, balancer_on) = (Some(assigned.into()), operations.is_balancer_on());
        Ok(Response::new(AssignZoneResponse { assigned, balancer_on }))
    }

    async fn list_zones(&self, request: Request<ListZonesRequest>) -> Reply<ListZonesResponse> {
        let name = &request.get_ref().collection;
        let name = (!name.is_empty()).then(|| namespace(name)).transpose()?;
        let zones = all(self.operations(&request).zones(name.as_ref()).await?);
        Ok(Response::new(ListZonesResponse { zones }))
    }

    async fn remove_zone(&self, request: Request<RemoveZoneRequest>) -> Reply<()> {
        let operations = self.operations(&request);
        let RemoveZoneRequest { collection, zone } = request.into_inner();
        operations.remove_zone(&namespace(&collection)?, zone).await?;
        Ok(Response::new(()))
    }

    async fn replay_dead_letters(
        &self,
        request: Request<ReplayDeadLettersRequest>,
    ) -> Reply<ReplayDeadLettersResponse> {
        super::letters::replay(self, request).await
    }

    async fn cap_dead_letters(
        &self,
        request: Request<CapDeadLettersRequest>,
    ) -> Reply<CapDeadLettersResponse> {
        super::letters::cap(self, request).await
    }

    async fn get_balancer(&self, _: Request<()>) -> Reply<Balancer> {
        Ok(Response::new(self.operations.balancer().await.into()))
    }

    async fn set_balancer(&self, request: Request<SetBalancerRequest>) -> Reply<Balancer> {
        let balancer = self.operations(&request).set_balancer(request.get_ref().on).await?;
        Ok(Response::new(balancer.into()))
    }

    async fn compact(&self, _: Request<()>) -> Reply<()> {
        self.operations.compact().await?;
        Ok(Response::new(()))
    }

    type BackupStream = super::Replies<BackupResponse>;

    async fn backup(&self, _: Request<()>) -> Reply<Self::BackupStream> {
        self.stream(|outbox| super::backup::stream(self.operations.clone(), outbox))
    }
}
