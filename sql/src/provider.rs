//! The tables and functions that one statement can name. None of them touches a file or a URL.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{Result, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::planner::{
    ContextProvider, ExprPlanner, RelationPlanner, TypePlanner,
};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, ScalarUDF, TableSource, WindowUDF,
};

use crate::analysis::Analysis;
use crate::error::refuse;
use crate::function::{self, BORROWED, Function};
use crate::syntax::types::Types;
use crate::system;
use crate::table::generate_series;

pub struct Provider<'a> {
    pub analysis: &'a Analysis,
    pub database: &'a str,
    pub tables: HashMap<String, Arc<dyn TableProvider>>,
    pub catalog_tables: HashMap<String, Arc<dyn TableProvider>>,
    pub resample: [Arc<dyn RelationPlanner>; 1],
}

fn is_borrowed(name: &str) -> bool {
    BORROWED.split(' ').any(|it| it == name)
}

impl ContextProvider for Provider<'_> {
    fn get_table_source(&self, name: TableReference) -> Result<Arc<dyn TableSource>> {
        let own = self.tables.get(name.table()).filter(|_| name.schema().is_none());
        match own.or(self.catalog_tables.get(name.table())) {
            Some(table) => Ok(provider_as_source(table.clone())),
            None => refuse!(
                UNDEFINED_TABLE,
                "relation {:?} does not exist in the database {:?}; see `sonde collection list`, or \\dt in psql",
                name.to_string(),
                self.database
            ),
        }
    }

    fn get_table_function_source(
        &self,
        name: &str,
        arguments: Vec<Expr>,
    ) -> Result<Arc<dyn TableSource>> {
        if name != "generate_series" {
            refuse!(
                UNDEFINED_FUNCTION,
                "the table function {name} does not exist; there are generate_series and resample"
            );
        }
        Ok(provider_as_source(generate_series(arguments, self.analysis)?))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Result<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        self.analysis.state.expr_planners()
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.resample
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(Types { is_for_catalog: !self.analysis.is_strict }))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let own = Function::named(name, &self.analysis.clock).or_else(|| function::label(name));
        own.or_else(|| match is_borrowed(name) {
            true => self.analysis.state.scalar_functions().get(name).cloned(),
            false if self.analysis.is_strict => None,
            false => system::function(name),
        })
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        function::aggregate(name).or_else(|| {
            self.analysis
                .state
                .aggregate_functions()
                .get(name)
                .filter(|_| is_borrowed(name))
                .cloned()
        })
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.analysis.state.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        self.analysis.state.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        BORROWED.split(' ').chain(Function::names()).map(String::from).collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        ["sum", "avg", "count", "min", "max", "percentile_cont", "percentile_disc"]
            .map(String::from)
            .into()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.analysis.state.window_functions().keys().cloned().collect()
    }
}
