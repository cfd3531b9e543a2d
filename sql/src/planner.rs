//! Takes a parsed query to a logical plan whose leaves are pipelines.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::Optimizer;
use datafusion::sql::planner::SqlToRel;
use datafusion::sql::sqlparser::ast;
use sonde_cluster::clock;
use sonde_query::OnExpired;

use crate::analysis::{Analysis, merge_zeros};
use crate::database::Database;
use crate::error::{Result, refuse};
use crate::function::Clock;
use crate::pipeline::Pipeline;
use crate::provider::Provider;
use crate::pushdown::Pushdown;
use crate::session::Session;
use crate::statement::Query;
use crate::syntax::names::{self, Spellings};
use crate::syntax::parameters::{self, Parameter};
use crate::syntax::{operators, outputs, repairs, subqueries, tuples};
use crate::system::{self, Contents};
use crate::table::{Columns, Reader, Resample, Table};
use crate::value::{MILLI, Type};

pub struct Planner<'a> {
    pub state: &'static SessionState,
    pub session: &'a Session,
    pub database: Database,
    pub reader: Arc<Reader>,
}

/// A query as DataFusion first plans it.
pub struct Planned {
    pub plan: LogicalPlan,
    analysis: Analysis,
    reader: Arc<Reader>,
}

impl Planner<'_> {
    pub async fn plan(&self, query: &Query, given: &[Option<Parameter>]) -> Result<Planned> {
        let session = self.session;
        let all_tables = self.database.tables();
        let spellings = Spellings::from_iter(all_tables.iter().map(String::as_str));
        let mut tree = (*query.tree).clone();
        let mut relations = names::find_tables(&mut tree, &session.database, &spellings)?;
        let reads_catalog = relations.has_information_schema
            || relations.others.iter().any(|it| system::is_pg_table(it));
        if reads_catalog {
            tree = system::parse(&query.text, &query.tree)?;
            relations = names::find_tables(&mut tree, &session.database, &spellings)?;
        }
        let tables = Arc::new(self.database.columns(&relations.tables).await?);
        let column_names = || tables.values().flat_map(|it| &it.names).map(String::as_str);
        let columns = Spellings::from_iter(column_names());

        repairs::repair(&mut tree)?;
        outputs::name_all(&mut tree);
        outputs::spell_out_distinct_on(&mut tree);
        outputs::hide_outermost(&mut tree, |name| columns.contains(name));
        parameters::bind(&mut tree, given)?;
        parameters::bind_session(&mut tree, session)?;
        let mut catalog_tables = HashMap::new();
        if reads_catalog {
            system::simplify(&mut tree);
            let lists_columns =
                ["pg_attribute", "columns"].iter().any(|it| relations.others.contains(*it));
            let mut contents = self.contents(lists_columns).await?;
            // The crate would list views there too.
            contents.tables.retain(|name, _| {
                !(system::is_view(name) && relations.others.contains("pg_tables"))
            });
            session.catalog.show(contents);
            for name in relations.others {
                catalog_tables
                    .extend(session.catalog.table(&name).await?.map(|table| (name, table)));
            }
        }
        names::respell_columns(
            &mut tree,
            &column_names().chain(tables.keys().map(String::as_str)).collect(),
        )?;
        tuples::respell(&mut tree);
        subqueries::respell(&mut tree);
        operators::respell(&mut tree);

        let clock = Arc::new(Clock {
            zone: session.settings.zone.clone(),
            now: clock::now().timestamp_millis() * MILLI,
        });
        let analysis = Analysis { clock, state: self.state, is_strict: !reads_catalog };
        let resample = Resample {
            tables: tables.clone(),
            analysis: analysis.clone(),
            reader: self.reader.clone(),
        };
        let mut provider = Provider {
            analysis: &analysis,
            database: &session.database,
            tables: HashMap::new(),
            catalog_tables,
            resample: [Arc::new(resample)],
        };
        for (name, columns) in &*tables {
            provider.tables.insert(name.clone(), Arc::new(self.table(name, columns)?));
        }
        let plan = SqlToRel::new(&provider)
            .sql_statement_to_plan(ast::Statement::Query(Box::new(tree)))?;
        let on_expired = match (session.settings.ignores_expired, only_lists(&plan)?) {
            (true, _) => OnExpired::Ignore,
            (_, true) => OnExpired::ByStages,
            _ => OnExpired::NeededBy("the statement".into()),
        };
        self.reader.on_expired.get_or_init(|| on_expired);
        Ok(Planned { plan, analysis: analysis.clone(), reader: self.reader.clone() })
    }

    fn table(&self, name: &str, columns: &Columns) -> Result<Table> {
        let collection = self.database.collection_name(name)?;
        let pipeline = Pipeline {
            collection,
            stages: Vec::new(),
            columns: columns.terms.clone(),
            row_if_empty: None,
        };
        Ok(Table::new(pipeline, &columns.names, &self.reader))
    }

    async fn contents(&self, with_columns: bool) -> Result<Contents> {
        let Session { database, databases, .. } = self.session.clone();
        let names = self.database.tables();
        let known =
            if with_columns { self.database.listed_columns(&names).await? } else { HashMap::new() };
        let mut contents = Contents { database, databases, tables: Default::default() };
        contents.databases.extend(
            (!contents.databases.contains(&contents.database)).then(|| contents.database.clone()),
        );
        for name in names {
            let schema =
                self.table(&name, known.get(&name).unwrap_or(&Columns::default()))?.schema();
            contents.tables.insert(name, schema);
        }
        Ok(contents)
    }
}

/// Whether no row of the result depends on readings other than its own.
fn only_lists(plan: &LogicalPlan) -> Result<bool> {
    use LogicalPlan::{Aggregate, Distinct, Join, Subquery, Window};
    let flow = plan.apply_with_subqueries(|node| match node {
        Aggregate(_) | Distinct(_) | Window(_) | Subquery(_) => Ok(TreeNodeRecursion::Stop),
        Join(join) if join.join_type != datafusion::logical_expr::JoinType::Inner => {
            Ok(TreeNodeRecursion::Stop)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(flow != TreeNodeRecursion::Stop)
}

impl Planned {
    fn pushdown(&self) -> Pushdown<'_> {
        Pushdown { clock: &self.analysis.clock, reader: &self.reader }
    }

    /// The plan with its final types, and the columns that a client is shown.
    pub fn analyse(&self) -> Result<(LogicalPlan, SchemaRef)> {
        let plan = self.analysis.fold(self.plan.clone())?;
        let shown = plan.schema().fields().iter().map(|field| {
            let kind = Type::of(field.data_type());
            let data_type = match kind {
                None if field.data_type().is_null() => Type::Text.arrow(),
                _ => kind.map_or(field.data_type().clone(), Type::arrow),
            };
            Field::new(outputs::shown(field.name()), data_type, true)
        });
        let schema = Arc::new(Schema::new(Vec::from_iter(shown)));
        if schema.fields().len() > i16::MAX as usize {
            refuse!(PROGRAM_LIMIT_EXCEEDED, "the result has over {} columns", i16::MAX);
        }
        Ok((plan, schema))
    }

    fn optimise(&self, analysed: LogicalPlan) -> Result<LogicalPlan> {
        let mut optimizer = Optimizer::new();
        // A pipeline has no use for shared subexpressions, and they would hide a join from its aggregate.
        optimizer.rules.retain(|rule| rule.name() != "common_sub_expression_eliminate");
        let plan = self.pushdown().lateral_joins(analysed)?;
        Ok(optimizer.optimize(plan, self.analysis.state, |_, _| {})?)
    }

    /// The plan to run.
    pub fn finish(&self, analysed: LogicalPlan) -> Result<LogicalPlan> {
        Ok(merge_zeros(self.pushdown().all(self.optimise(analysed)?)?)?)
    }

    /// One pipeline that gives all of the answer, if there is one, and that of the table at its start.
    pub fn as_pipeline(&self, analysed: LogicalPlan) -> Result<Option<(Pipeline, Pipeline)>> {
        let plan = self.optimise(analysed)?;
        let table = std::iter::successors(Some(&plan), |it| it.inputs().first().copied()).last();
        Ok(self.pushdown().translate(&plan).zip(table.and_then(|it| self.pushdown().translate(it))))
    }
}
