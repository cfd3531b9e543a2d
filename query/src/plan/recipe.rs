//! All that a plan is made from. Any node makes the same plan of it, whatever its own catalog says.

use std::sync::Arc;

use bson::Bson;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Collection};
use sonde_model::{Namespace, TimeRange};

use super::OnExpired;
use crate::expression::Variables;

#[derive(Clone)]
pub struct Recipe {
    pub subject: Subject,
    pub work: Arc<Work>,
}

pub enum Work {
    Pipeline(Vec<Bson>, Variables),
    /// The same, with the place in a broker of each reading that took its time from there.
    WithOrigins(Vec<Bson>, Variables),
    /// The same for a lone `$match`, with each reading's time too as an int64 of nanoseconds.
    Export(Vec<Bson>, Variables),
    /// A row for each device with readings in that time, in order of device:
    /// `{_id: device, count, <field>: {count, sum, min, max, avg}}`. With several device fields,
    /// `_id` is a document of them. A missing or plain collection gives no rows.
    SummaryByDevice(TimeRange),
}

/// What the name in a query stands for, and how much of it to read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    /// `None` if it does not exist.
    pub(super) collection: Option<Arc<Collection>>,
    /// The name is that of the collection's `.buckets` view.
    pub(super) is_view: bool,
    pub(super) is_job_output: bool,
    /// The time range is widened to whole buckets.
    #[serde(default)]
    pub snaps: bool,
    #[serde(default)]
    pub on_expired: OnExpired,
}

impl Subject {
    pub fn of(name: &Namespace, catalog: &Catalog) -> Self {
        let viewed = viewed(name);
        let collection = match &viewed {
            Some(viewed) => catalog.collection(viewed).filter(|found| found.spec.is_some()),
            None => catalog.collection(name),
        };
        Self {
            collection: collection.cloned(),
            is_view: viewed.is_some(),
            is_job_output: catalog.owner_of(name).is_some(),
            snaps: false,
            on_expired: OnExpired::default(),
        }
    }

    /// Whether shards will be asked, which refuse an old map. That a collection is missing or still
    /// uncut, only the catalog can confirm.
    pub fn has_chunks(&self) -> bool {
        self.collection.as_ref().is_some_and(|found| found.chunks.is_some())
    }
}

/// The collection that a name is the `.buckets` view of.
pub fn viewed(name: &Namespace) -> Option<Namespace> {
    name.as_str().strip_suffix(".buckets")?.parse().ok()
}
