//! `pg_catalog` and `information_schema`, by which clients list tables and columns.
//!
//! The tables of `pg_catalog` are those of the crate `datafusion-pg-catalog`. Clients' queries of them
//! use much that DataFusion lacks, nearly all of it about things that Sonde has none of, such as
//! indexes and constraints. `rewrite` removes those parts.

mod information_schema;
mod rewrite;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::DataFusionError;
use datafusion::datasource::TableType;
use datafusion::logical_expr::ScalarUDF;
use datafusion::prelude::SessionContext;
use datafusion_pg_catalog::pg_catalog::catalog_info::CatalogInfo;
use datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_pg_catalog::pg_catalog::{
    PG_CATALOG_TABLES, PgCatalogSchemaProvider, PgCatalogStaticTables, setup_pg_catalog,
};
use parking_lot::RwLock;

pub use self::rewrite::{parse, simplify};
use crate::error::{Error, Result, state};

type Outcome<T> = Result<T, DataFusionError>;

/// What the catalogs show.
#[derive(Debug, Default)]
pub struct Contents {
    pub database: String,
    pub databases: Vec<String>,
    pub tables: BTreeMap<String, SchemaRef>,
}

/// One session's. A client asks for a table's OID in one statement and uses it in the next.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    contents: SharedContents,
    tables: Arc<OnceLock<PgCatalogSchemaProvider<SharedContents, EmptyContextProvider>>>,
}

#[derive(Clone, Debug, Default)]
struct SharedContents(Arc<RwLock<Contents>>);

pub fn is_view(table: &str) -> bool {
    table.ends_with(".buckets")
}

pub fn is_pg_table(name: &str) -> bool {
    PG_CATALOG_TABLES.contains(&name) || rewrite::is_always_empty(name)
}

/// Those of DataFusion's functions, and of `pg_catalog`'s, that only a query of the catalogs may call.
pub fn function(name: &str) -> Option<Arc<ScalarUDF>> {
    static ALL: LazyLock<Option<SessionContext>> = LazyLock::new(|| {
        let context = SessionContext::new();
        setup_pg_catalog(&context, "datafusion", EmptyContextProvider).ok().map(|()| context)
    });
    ALL.as_ref()?.state_ref().read().scalar_functions().get(name).cloned()
}

impl Catalog {
    pub fn show(&self, contents: Contents) {
        *self.contents.0.write() = contents;
    }

    /// A table of either schema. Their names differ.
    pub async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        static FIXED: LazyLock<Option<Arc<PgCatalogStaticTables>>> =
            LazyLock::new(|| PgCatalogStaticTables::try_new().ok().map(Arc::new));
        if !is_pg_table(name) {
            return information_schema::table(name, &self.contents.0.read());
        }
        let fixed =
            FIXED.clone().ok_or(Error::new(state::INTERNAL_ERROR, "cannot load pg_catalog"))?;
        let new =
            PgCatalogSchemaProvider::try_new(self.contents.clone(), fixed, EmptyContextProvider)?;
        Ok(self.tables.get_or_init(|| new).table(name).await?)
    }
}

#[async_trait]
impl CatalogInfo for SharedContents {
    async fn catalog_names(&self) -> Outcome<Vec<String>> {
        Ok(self.0.read().databases.clone())
    }

    async fn schema_names(&self, database: &str) -> Outcome<Option<Vec<String>>> {
        Ok((database == self.0.read().database).then(|| vec!["public".into(), "pg_catalog".into()]))
    }

    async fn table_names(&self, _: &str, schema: &str) -> Outcome<Option<Vec<String>>> {
        Ok((schema == "public").then(|| self.0.read().tables.keys().cloned().collect()))
    }

    async fn table_schema(&self, _: &str, _: &str, table: &str) -> Outcome<Option<SchemaRef>> {
        Ok(self.0.read().tables.get(table).cloned())
    }

    async fn table_type(&self, _: &str, _: &str, table: &str) -> Outcome<Option<TableType>> {
        Ok(Some(if is_view(table) { TableType::View } else { TableType::Base }))
    }
}
