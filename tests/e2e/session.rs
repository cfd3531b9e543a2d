//! One gRPC connection that speaks BSON, for tests that ask many questions or care about types.

use bson::{Bson, Document};
use sonde::client::Client;
use sonde::v1::aggregate_request::Pipeline;
use sonde::v1::explain_response::Plan;
use sonde::v1::write_request::Documents;
use sonde::v1::{self, AggregateRequest, CollectionOptions, Encoding, WriteRequest};
use tokio::runtime::Runtime;
use tonic::{Code, Status};

use crate::answers::{Answer, Refusal};
use crate::process::Sonde;

pub struct Session {
    runtime: Runtime,
    client: Client,
}

impl Session {
    pub fn open(sonde: &Sonde) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let client = runtime.block_on(Client::connect(&sonde.address)).unwrap();
        Self { runtime, client }
    }

    #[track_caller]
    pub fn write_readings(&self, collection: &str, readings: &[Document]) {
        self.write(collection, readings, None);
    }

    #[track_caller]
    pub fn write_plain(&self, collection: &str, documents: &[Document]) {
        let plain = CollectionOptions { plain: true, ..Default::default() };
        self.write(collection, documents, Some(plain));
    }

    #[track_caller]
    fn write(&self, collection: &str, documents: &[Document], options: Option<CollectionOptions>) {
        let request = WriteRequest {
            collection: collection.into(),
            documents: Some(Documents::DocumentsBson(end_to_end(documents).into())),
            options,
            ..Default::default()
        };
        let written = self.runtime.block_on(self.client.ingest().write(request)).unwrap();
        assert_eq!(written.get_ref().rejections, []);
    }

    pub fn drop_collection(&self, collection: &str) {
        let request = v1::DropCollectionRequest { collection: collection.into() };
        if let Err(status) = self.runtime.block_on(self.client.admin().drop_collection(request)) {
            assert_eq!(status.code(), Code::NotFound, "{status}");
        }
    }

    pub fn aggregate(&self, collection: &str, pipeline: &[Document]) -> Answer {
        let rows = self.runtime.block_on(async {
            let results = self.client.query().aggregate(request(collection, pipeline)).await?;
            let (mut results, mut rows) = (results.into_inner(), Vec::new());
            while let Some(message) = results.message().await? {
                let documents = message.documents_bson.iter();
                rows.extend(documents.map(|bytes| Document::from_reader(&bytes[..]).unwrap()));
            }
            Ok(rows)
        });
        rows.map_err(|status: Status| {
            let code = status.metadata().get("sonde-code");
            let code = code.unwrap_or_else(|| panic!("{status} has no code, from {pipeline:?}"));
            Refusal {
                code: code.to_str().unwrap().parse().unwrap(),
                message: status.message().into(),
            }
        })
    }

    #[track_caller]
    pub fn readings_read(&self, collection: &str, pipeline: &[Document]) -> usize {
        let reply =
            self.runtime.block_on(self.client.query().explain(request(collection, pipeline)));
        let Some(Plan::PlanBson(plan)) = reply.unwrap().into_inner().plan else {
            panic!("no plan")
        };
        match Document::from_reader(&plan[..]).unwrap().get("readingsRead") {
            Some(&Bson::Int32(count)) => count as usize,
            Some(&Bson::Int64(count)) => count as usize,
            other => panic!("readingsRead is {other:?}"),
        }
    }
}

fn end_to_end(documents: &[Document]) -> Vec<u8> {
    documents.iter().flat_map(|document| document.to_vec().unwrap()).collect()
}

fn request(collection: &str, pipeline: &[Document]) -> AggregateRequest {
    AggregateRequest {
        collection: collection.into(),
        pipeline: Some(Pipeline::PipelineBson(end_to_end(pipeline).into())),
        encoding: Encoding::Bson.into(),
        ..Default::default()
    }
}
