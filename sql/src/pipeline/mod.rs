//! Translates as much of a plan as it can into a pipeline, which the shards then run.
//!
//! A [`Pipeline`] is some stages, and a [`Term`] for each column of the plan that it stands for. A
//! projection only rewrites the terms; other nodes add stages:
//!
//! ```text
//! scan readings               []                                      "$deviceId", "$t"
//! filter t <> 20              [{$match: {t: {$nin: [20, null]}}}]     "$deviceId", "$t"
//! group by deviceId, max(t)   [.., {$group: {_id: "$deviceId", a0: {$max: "$t"}}}]   "$_id", "$a0"
//! ```
//!
//! Each function here gives `None` unless the pipeline's answer would be SQL's, also for nulls, NaN
//! and large integers. DataFusion then computes that node from the rows of the one below.
//!
//! | File | Translates |
//! |---|---|
//! | `term`, `expression`, `time` | Values |
//! | `predicate` | Conditions, from three truth values to two |
//! | `group`, `window`, `lookup` | Aggregates, window functions, and `LATERAL` joins |
//! | `job` | What a job adds |

mod expression;
mod group;
mod job;
mod lookup;
mod predicate;
mod term;
mod time;
mod window;

use bson::{Bson, Document, doc};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, SkipType, SortExpr, TableScan};
use sonde_model::Namespace;

pub use self::expression::Scope;
pub use self::group::Accumulators;
pub use self::term::{Nulls, Term};
use crate::function::Clock;

/// MongoDB allows 32, and a key may need another for its nulls.
const MAX_SORT_KEYS: usize = 16;

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub collection: Namespace,
    pub stages: Vec<Document>,
    pub columns: Vec<Term>,
    /// The row that stands for none. An aggregate with no `GROUP BY` has one, and takes no more stages.
    pub row_if_empty: Option<Vec<Bson>>,
}

impl Pipeline {
    /// Its stages, and one that makes each column a field of the given name.
    pub fn stages_giving(&self, names: impl Iterator<Item = String>) -> Vec<Bson> {
        // The `_id` alone would be an exclusion, which keeps all other fields.
        let mut fields = if self.columns.is_empty() {
            doc! { "_id": 1 }
        } else {
            doc! { "_id": 0 }
        };
        fields.extend(names.zip(self.columns.iter().map(|term| term.expr.clone())));
        self.stages.iter().cloned().chain([doc! { "$project": fields }]).map(Bson::from).collect()
    }

    /// A name for a field that the next stage adds.
    fn new_field(&self, number: usize) -> String {
        format!("__sql{}_{number}", self.stages.len())
    }

    fn limit(&mut self, skip: usize, fetch: Option<usize>) -> Option<()> {
        if skip > 0 {
            self.stages.push(doc! { "$skip": i64::try_from(skip).ok()? });
        }
        if let Some(fetch) = fetch {
            let stage = doc! { "$limit": i64::try_from(fetch).ok().filter(|&it| it > 0)? };
            if self.stages.last() != Some(&stage) {
                self.stages.push(stage);
            }
        }
        Some(())
    }

    /// The operand of a `$sort`, after adding the fields that it needs. A pipeline sorts nulls as the
    /// least values, so the other order takes a key of its own.
    fn sort_keys(&mut self, keys: Vec<(Term, &SortExpr)>) -> Option<Document> {
        (keys.len() <= MAX_SORT_KEYS).then_some(())?;
        let (mut order, mut added) = (Document::new(), Document::new());
        for (term, key) in keys {
            let direction = if key.asc { 1 } else { -1 };
            let mut parts = Vec::new();
            if term.nulls != Nulls::Never && key.asc != key.nulls_first {
                parts.push((term.is_present(), None, -direction));
            }
            if term.may_be_nan {
                parts.push((doc! { "$eq": [&term.expr, f64::NAN] }.into(), None, direction));
            }
            parts.push((term.expr.clone(), term.path().map(String::from), direction));
            for (expr, path, direction) in parts {
                let name = path.unwrap_or_else(|| {
                    let name = self.new_field(added.len());
                    added.insert(&name, expr);
                    name
                });
                order.entry(name).or_insert(direction.into());
            }
        }
        self.stages.extend((!added.is_empty()).then(|| doc! { "$set": added }));
        Some(order)
    }
}

/// What a translation needs besides the plan.
#[derive(Clone, Copy)]
pub struct Translator<'a> {
    clock: &'a Clock,
    /// Gives the pipeline that a table stands for, if it is one of Sonde's.
    table: fn(&TableScan) -> Option<Pipeline>,
    /// The outer row's columns that a `LATERAL` subquery reads, each as a variable.
    outer: &'a [(Expr, Term)],
}

impl<'a> Translator<'a> {
    pub fn new(clock: &'a Clock, table: fn(&TableScan) -> Option<Pipeline>) -> Self {
        Self { clock, table, outer: &[] }
    }

    pub fn translate(self, plan: &LogicalPlan) -> Option<Pipeline> {
        let input = match plan {
            LogicalPlan::TableScan(scan) => return (self.table)(scan),
            LogicalPlan::Join(join) => return self.lateral_join(join),
            LogicalPlan::SubqueryAlias(alias) => return self.translate(&alias.input),
            _ => *plan.inputs().first().filter(|_| plan.inputs().len() == 1)?,
        };
        let mut pipeline = self.translate(input).filter(|it| it.row_if_empty.is_none())?;
        let columns = pipeline.columns.clone();
        let scope = self.scope(input, &columns);
        match plan {
            LogicalPlan::Projection(projection) => {
                pipeline.columns =
                    projection.expr.iter().map(|it| scope.column(it)).collect::<Option<_>>()?;
            }
            LogicalPlan::Filter(filter) => {
                for condition in split_conjunction(&filter.predicate) {
                    pipeline.stages.push(doc! { "$match": scope.filter(condition, true)? });
                    for at in scope.columns_required_by(condition) {
                        pipeline.columns[at].nulls = Nulls::Never;
                    }
                }
            }
            LogicalPlan::Aggregate(aggregate) => group::add(&mut pipeline, scope, aggregate)?,
            LogicalPlan::Window(window) => {
                window
                    .window_expr
                    .iter()
                    .try_for_each(|it| window::add(&mut pipeline, scope, it))?;
            }
            LogicalPlan::Sort(sort) => {
                let order = pipeline.sort_keys(scope.sort_terms(&sort.expr)?)?;
                pipeline.stages.push(doc! { "$sort": order });
                pipeline.limit(0, sort.fetch)?;
            }
            LogicalPlan::Limit(limit) => match (limit.get_skip_type(), limit.get_fetch_type()) {
                (Ok(SkipType::Literal(skip)), Ok(FetchType::Literal(fetch))) => {
                    pipeline.limit(skip, fetch)?;
                }
                _ => return None,
            },
            _ => return None,
        }
        Some(pipeline)
    }

    /// For expressions on the rows of a plan, whose pipeline has these columns.
    pub fn scope(self, input: &'a LogicalPlan, columns: &'a [Term]) -> Scope<'a> {
        Scope { schema: input.schema(), columns, outer: self.outer, clock: self.clock }
    }
}
