//! What a plan is made from.

use bson::Bson;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Collection};
use sonde_model::{CollectionId, Namespace, ReadingsSpec, TimeRange};

use crate::expression::Variables;

/// A pipeline with its variables bound.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Query {
    /// Serde would take a user's `$date` key for Extended JSON, so these two travel as plain BSON.
    #[serde(skip)]
    pub stages: Vec<Bson>,
    #[serde(skip)]
    pub variables: Variables,
    pub kind: QueryKind,
    /// The time range is widened to whole buckets.
    pub snaps: bool,
    pub on_expired: OnExpired,
}

/// What the rows are that a query's stages start from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueryKind {
    /// The collection's documents.
    #[default]
    Pipeline,
    /// A reading that took its time from a broker also has its place there.
    WithOrigins,
    /// As `WithOrigins`, and each reading's time is an int64 of nanoseconds.
    Export,
    /// A row for each device with readings in that time, in order of device:
    /// `{_id: device, count, <field>: {count, sum, min, max, avg}}`. With several device fields,
    /// `_id` is a document of them. A missing or plain collection gives no rows.
    SummaryByDevice(TimeRange),
}

/// What a query does about readings that have expired.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum OnExpired {
    /// It leaves them out if it only lists readings. If it aggregates, it counts them or fails.
    #[default]
    ByStages,
    /// It leaves them out, even where their summaries could answer.
    Ignore,
    /// It counts them or fails, since its rows go on to this stage of an outer query.
    NeededBy(String),
    /// The same for a job, which has no flags to leave them out.
    Job,
    /// It finds their buckets for a delete, which needs only the key of each device.
    Delete,
}

impl Query {
    pub fn new(stages: Vec<Bson>, variables: Variables) -> Self {
        Self { stages, variables, ..Self::default() }
    }

    /// The collection that this query reads under `name`.
    pub fn find<'c>(&self, name: &Namespace, catalog: &'c Catalog) -> Option<&'c Collection> {
        let viewed = viewed(name);
        let found = catalog.collection(viewed.as_ref().unwrap_or(name))?;
        let is_of_summaries =
            viewed.is_some() || matches!(self.kind, QueryKind::SummaryByDevice(_));
        (found.spec.is_some() || !is_of_summaries).then_some(found)
    }
}

/// What the planner needs of the catalog, apart from the chunks.
#[derive(Clone, Serialize, Deserialize)]
pub struct CollectionInfo {
    /// As the query gives it, so it may be that of a view.
    pub name: Namespace,
    /// `None` if the collection does not exist.
    pub id: Option<CollectionId>,
    /// `None` unless it holds readings.
    pub(super) spec: Option<ReadingsSpec>,
    pub(super) is_job_output: bool,
}

impl CollectionInfo {
    pub fn new(name: Namespace, found: Option<&Collection>, catalog: &Catalog) -> Self {
        let is_job_output = catalog.owner_of(&name).is_some();
        let spec = found.and_then(|it| it.spec.clone());
        Self { name, id: found.map(|it| it.id), spec, is_job_output }
    }
}

/// The collection that a name is the `.buckets` view of.
pub fn viewed(name: &Namespace) -> Option<Namespace> {
    name.as_str().strip_suffix(".buckets")?.parse().ok()
}
