//! Asking the jobs' host, from any node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_cluster::rpc::Method;
use sonde_cluster::{Error as Cluster, GroupId};

use super::host::Host;
use super::{JobStatus, Jobs};
use crate::error::Result;

/// Answered once the host's runners are those of the latest catalog.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Follow;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    pub name: String,
    pub all: bool,
}

/// A node that is not the host answers `None`.
type Hosted<T> = Result<Option<T>>;

impl Method for Follow {
    const NAME: &str = "jobs-follow";
    type Response = Hosted<bool>;
}

impl Method for Status {
    const NAME: &str = "jobs-status";
    type Response = Hosted<Vec<JobStatus>>;
}

impl Method for Run {
    const NAME: &str = "jobs-run";
    type Response = Hosted<u64>;
}

pub(super) fn serve(host: &Arc<Host>) {
    let router = &host.queries.router;
    let [first, second, third] = [(); 3].map(|()| host.clone());
    router.serve(move |Follow, _| {
        let host = first.clone();
        async move { Ok(host.synced_runners().await.map(|it| it.map(|_| true))) }
    });
    router.serve(move |Status, _| {
        let host = second.clone();
        async move { Ok(host.status().await) }
    });
    router.serve(move |Run { name, all }, _| {
        let host = third.clone();
        async move { Ok(host.run(&name, all).await) }
    });
}

impl Jobs {
    /// Asks again through elections, which is harmless for every request.
    pub(super) async fn ask<T, M>(&self, request: M) -> Result<T>
    where
        M: Method<Response = Hosted<T>> + Clone,
    {
        let router = &self.host.queries.router;
        let mut retries = router.retries();
        loop {
            let call =
                async { router.call(router.primary(GroupId::Catalog)?, request.clone()).await };
            let why = match call.await.map(Result::transpose) {
                Ok(Some(answer)) => return answer,
                Ok(None) => Cluster::Unavailable("its primary is changing".into()),
                Err(why) => why,
            };
            retries.after(why).await.map_err(|why| {
                Cluster::Unavailable(format!(
                    "the catalog, whose primary runs the jobs, is not available ({why}); see \
                     `sonde status`"
                ))
            })?;
        }
    }
}
