//! `sonde.v1.Admin`.

use std::time::Duration;

use sonde_ingest::SourceSettings;
use sonde_query::JobSettings;
use tonic::{Request, Response};

use super::messages::namespace;
use super::query::parse_pipeline;
use super::{Reply, Service};
use crate::v1::admin_server::Admin;
use crate::v1::*;

#[tonic::async_trait]
impl Admin for Service {
    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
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

    async fn list_nodes(&self, _: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let cluster = self.operations.roles().await;
        let (nodes, replicas) = (all(cluster.nodes), cluster.catalog.replicas);
        Ok(Response::new(ListNodesResponse { nodes, replicas }))
    }

    async fn remove_node(&self, request: Request<RemoveNodeRequest>) -> Reply<RemoveNodeResponse> {
        self.operations(&request).remove_node(&request.get_ref().node).await?;
        Ok(Response::new(RemoveNodeResponse {}))
    }

    async fn set_replicas(
        &self,
        request: Request<SetReplicasRequest>,
    ) -> Reply<SetReplicasResponse> {
        self.operations(&request).set_replicas(request.get_ref().replicas).await?;
        Ok(Response::new(SetReplicasResponse {}))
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

    async fn list_collections(
        &self,
        _: Request<ListCollectionsRequest>,
    ) -> Reply<ListCollectionsResponse> {
        let collections = all(self.operations.collections().await);
        Ok(Response::new(ListCollectionsResponse { collections }))
    }

    async fn drop_collection(
        &self,
        request: Request<DropCollectionRequest>,
    ) -> Reply<DropCollectionResponse> {
        self.operations(&request)
            .drop_collection(&namespace(&request.get_ref().collection)?)
            .await?;
        Ok(Response::new(DropCollectionResponse {}))
    }

    async fn add_source(&self, request: Request<AddSourceRequest>) -> Reply<AddSourceResponse> {
        let operations = self.operations(&request);
        let AddSourceRequest { name, collection, options, brokers, topic, properties } =
            request.into_inner();
        let (into, options) = (namespace(&collection)?, options.unwrap_or_default().try_into()?);
        let properties = properties.into_iter().map(|Property { key, value }| (key, value));
        let settings = SourceSettings { brokers, topic, properties: properties.collect() };
        let collection = operations.add_source(&name, &settings, &into, &options).await?;
        Ok(Response::new(AddSourceResponse { collection: Some(collection.as_ref().into()) }))
    }

    async fn list_sources(&self, _: Request<ListSourcesRequest>) -> Reply<ListSourcesResponse> {
        Ok(Response::new(ListSourcesResponse { sources: all(self.operations.sources().await) }))
    }

    async fn remove_source(
        &self,
        request: Request<RemoveSourceRequest>,
    ) -> Reply<RemoveSourceResponse> {
        self.operations.remove_source(&request.get_ref().name).await?;
        Ok(Response::new(RemoveSourceResponse {}))
    }

    async fn create_job(&self, request: Request<CreateJobRequest>) -> Reply<CreateJobResponse> {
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
        Ok(Response::new(CreateJobResponse {}))
    }

    async fn list_jobs(&self, _: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        Ok(Response::new(ListJobsResponse { jobs: all(self.operations.jobs().await?) }))
    }

    async fn run_job(&self, request: Request<RunJobRequest>) -> Reply<RunJobResponse> {
        let RunJobRequest { name, all } = request.into_inner();
        Ok(Response::new(RunJobResponse { windows: self.operations.run_job(&name, all).await? }))
    }

    async fn drop_job(&self, request: Request<DropJobRequest>) -> Reply<DropJobResponse> {
        self.operations.drop_job(&request.get_ref().name).await?;
        Ok(Response::new(DropJobResponse {}))
    }

    async fn compact(&self, _: Request<CompactRequest>) -> Reply<CompactResponse> {
        self.operations.compact().await?;
        Ok(Response::new(CompactResponse {}))
    }
}

fn all<T, Message: From<T>>(items: Vec<T>) -> Vec<Message> {
    items.into_iter().map(Message::from).collect()
}
