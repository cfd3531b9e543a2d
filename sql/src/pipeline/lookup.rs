//! Translates a `LATERAL` join into a `$lookup`. The shards run the as-of form, which is ordered by
//! time and has `LIMIT 1`, as a search of an index.

use bson::{Document, doc};
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};

use super::expression::constant;
use super::{Pipeline, Translator};
use crate::value::Value;

impl Translator<'_> {
    pub(super) fn lateral_join(self, join: &Join) -> Option<Pipeline> {
        let mut right = &*join.right;
        while let LogicalPlan::SubqueryAlias(alias) = right {
            right = &alias.input;
        }
        let LogicalPlan::Subquery(subquery) = right else { return None };
        let is_unconditional =
            join.filter.as_ref().is_none_or(|it| constant(it) == Some(Value::Bool(true)));
        let keeps_unmatched = join.join_type == JoinType::Left;
        (is_unconditional && join.on.is_empty()).then_some(())?;
        (keeps_unmatched || join.join_type == JoinType::Inner).then_some(())?;

        let mut pipeline = self.translate(&join.left).filter(|it| it.row_if_empty.is_none())?;
        let scope = self.scope(&join.left, &pipeline.columns);
        let (mut variables, mut outer) = (Document::new(), Vec::new());
        for reference in &subquery.outer_ref_columns {
            let Expr::OuterReferenceColumn(_, column) = reference else { return None };
            let (term, name) =
                (scope.column(&Expr::Column(column.clone()))?, format!("v{}", outer.len()));
            outer.push((reference.clone(), term.moved_to(&format!("${name}"))));
            variables.insert(name, term.expr);
        }
        let inner = Translator { outer: &outer, ..self }.translate(&subquery.subquery)?;
        // The matches of one row are gathered in memory.
        let is_limited = inner.stages.iter().any(|stage| stage.contains_key("$limit"));
        (is_limited && inner.row_if_empty.is_none()).then_some(())?;

        let field = pipeline.new_field(0);
        let names = (0..inner.columns.len()).map(|at| format!("c{at}"));
        let moved = inner.columns.iter().zip(names.clone());
        pipeline
            .columns
            .extend(moved.map(|(term, name)| term.moved_to(&format!("{field}.{name}")).nullable()));
        pipeline.stages.extend([
            doc! { "$lookup": {
                "from": inner.collection.as_str().split_once('.')?.1,
                "let": variables,
                "pipeline": inner.stages_giving(names),
                "as": &field,
            } },
            doc! { "$unwind": { "path": format!("${field}"), "preserveNullAndEmptyArrays": keeps_unmatched } },
        ]);
        Some(pipeline)
    }
}
