//! A database's collections as tables.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use sonde_cluster::{Catalog, Router, data};
use sonde_model::Namespace;
use tokio::runtime::Handle;

use crate::error::{Error, Result, refuse, state};
use crate::table::Columns;

const BUCKETS: &str = ".buckets";
/// How many collections are asked for their fields at once.
const CONCURRENCY: usize = 16;

pub struct Database {
    name: String,
    catalog: Arc<Catalog>,
    router: Router,
    /// The node's own, on which all calls to other nodes are made.
    runtime: Handle,
}

fn stopped(why: tokio::task::JoinError) -> Error {
    Error::new(state::CANNOT_CONNECT_NOW, format!("the server is stopping: {why}"))
}

impl Database {
    pub async fn open(name: &str, router: Router, runtime: Handle) -> Result<Self> {
        let asked = router.clone();
        let catalog = runtime
            .spawn(async move { asked.latest_or_cached_catalog().await })
            .await
            .map_err(stopped)?;
        Ok(Self { name: name.into(), catalog, router, runtime })
    }

    /// Its collections, and the view of each one's buckets.
    pub fn tables(&self) -> BTreeSet<String> {
        let mut tables = BTreeSet::new();
        for collection in
            self.catalog.collections.iter().filter(|it| it.name.database() == self.name)
        {
            let name = &collection.name.as_str()[self.name.len() + 1..];
            tables.extend(collection.spec.as_ref().map(|_| format!("{name}{BUCKETS}")));
            tables.insert(name.into());
        }
        tables
    }

    pub fn collection_name(&self, table: &str) -> Result<Namespace> {
        format!("{}.{table}", self.name)
            .parse()
            .map_err(|why| Error::new(state::UNDEFINED_TABLE, why))
    }

    /// Of tables that a statement reads.
    pub async fn columns(&self, tables: &BTreeSet<String>) -> Result<HashMap<String, Columns>> {
        self.fetch_all(tables, true).await
    }

    /// Of tables that the catalogs list, which may leave out some.
    pub async fn listed_columns(
        &self,
        tables: &BTreeSet<String>,
    ) -> Result<HashMap<String, Columns>> {
        self.fetch_all(tables, false).await
    }

    async fn fetch_all(
        &self,
        tables: &BTreeSet<String>,
        needs_all: bool,
    ) -> Result<HashMap<String, Columns>> {
        let fetches =
            Vec::from_iter(tables.iter().map(|table| self.fetch(table.clone(), needs_all)));
        futures::stream::iter(fetches).buffer_unordered(CONCURRENCY).try_collect().await
    }

    async fn fetch(&self, table: String, needs_all: bool) -> Result<(String, Columns)> {
        let viewed = table.strip_suffix(BUCKETS);
        let collection =
            self.catalog.existing(&self.collection_name(viewed.unwrap_or(&table))?)?.clone();
        let (router, asked) = (self.router.clone(), collection.clone());
        let types = self
            .runtime
            .spawn(async move { data::field_types(&router, &asked).await })
            .await
            .map_err(stopped)??;
        if needs_all && types.is_truncated() {
            refuse!(
                PROGRAM_LIMIT_EXCEEDED,
                "{} has had over 10,000 different fields, too many for columns; use a pipeline, or \
                 copy the fields that you need into another collection",
                collection.name
            );
        }
        let columns = match (&collection.spec, viewed) {
            (Some(spec), Some(_)) => Columns::of_buckets(&types, spec),
            (spec, _) => Columns::of_collection(&types, spec.as_ref()),
        };
        Ok((table, columns))
    }
}
