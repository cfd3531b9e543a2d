//! Finds the tables that a query names, and respells its names as they are stored.
//!
//! An unquoted name matches in any letter case, if only one does. So `deviceid` finds `deviceId`,
//! which PostgreSQL would need quoted.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Expr, FunctionArg, FunctionArgExpr, Ident, JoinConstraint, JoinOperator, ObjectName,
    ObjectNamePart, SelectItem, SelectItemQualifiedWildcardKind, TableAlias, TableFactor, VisitMut,
    VisitorMut,
};

use super::{as_text, folded, function_name, quoted};
use crate::error::{Error, Result, state};

/// Names by their lower case.
#[derive(Default)]
pub struct Spellings(HashMap<String, BTreeSet<String>>);

impl<'a> FromIterator<&'a str> for Spellings {
    fn from_iter<T: IntoIterator<Item = &'a str>>(names: T) -> Self {
        let mut all = Self::default();
        for name in names {
            all.0.entry(name.to_lowercase()).or_default().insert(name.into());
        }
        all
    }
}

impl Spellings {
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(&name.to_lowercase())
    }

    /// The stored name that some parts make, when joined with dots.
    fn find(&self, parts: &[Ident]) -> Result<Option<&String>> {
        let typed = Vec::from_iter(parts.iter().map(|it| it.value.as_str())).join(".");
        let Some(all) = self.0.get(&typed.to_lowercase()) else { return Ok(None) };
        let exact =
            all.get(&Vec::from_iter(parts.iter().map(folded)).join(".")).or(all.get(&typed));
        if exact.is_some() || parts.iter().all(|it| it.quote_style.is_some()) {
            return Ok(exact);
        } else if all.len() > 1 {
            let why = format!(
                "{typed} could be any of {all:?}; write one of those, in its double quotes"
            );
            return Err(Error::new(state::AMBIGUOUS_COLUMN, why));
        }
        Ok(all.first())
    }
}

fn identifiers(name: &ObjectName) -> Vec<Ident> {
    name.0.iter().filter_map(|part| part.as_ident().cloned()).collect()
}

fn flow(outcome: Result<()>) -> ControlFlow<Error> {
    outcome.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

/// What a query reads.
#[derive(Default)]
pub struct Relations {
    pub tables: BTreeSet<String>,
    /// The names that are no table's and no `WITH` query's, without their schemas.
    pub others: BTreeSet<String>,
    pub has_information_schema: bool,
}

/// Respells each table as one quoted name. `tables` are those of the database.
pub fn find_tables(
    query: &mut ast::Query,
    database: &str,
    tables: &Spellings,
) -> Result<Relations> {
    let mut finder =
        TableFinder { database, tables, with: HashSet::new(), found: Relations::default() };
    query.visit(&mut finder).break_value().map_or(Ok(finder.found), Err)
}

struct TableFinder<'a> {
    database: &'a str,
    tables: &'a Spellings,
    with: HashSet<String>,
    found: Relations,
}

impl TableFinder<'_> {
    fn find(&mut self, parts: &[Ident]) -> Result<Option<String>> {
        let mut rest = parts;
        for prefix in [self.database, "public"] {
            if let [first, after @ ..] = rest
                && !after.is_empty()
                && first.value.eq_ignore_ascii_case(prefix)
                && self.tables.find(rest)?.is_none()
            {
                rest = after;
            }
        }
        let table = self.tables.find(rest)?.cloned();
        self.found.tables.extend(table.clone());
        Ok(table)
    }

    fn respell(&mut self, factor: &mut TableFactor) -> Result<()> {
        let TableFactor::Table { name, alias, args, .. } = factor else { return Ok(()) };
        if let Some(arguments) = args {
            if let Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(table))) =
                arguments.args.first_mut()
                && function_name(name) == "resample"
            {
                let parts = match &*table {
                    Expr::Identifier(only) => vec![only.clone()],
                    Expr::CompoundIdentifier(parts) => parts.clone(),
                    other => Vec::from_iter(as_text(other).map(Ident::new)),
                };
                self.find(&parts)?
                    .into_iter()
                    .for_each(|found| *table = Expr::Identifier(quoted(found)));
            }
            return Ok(());
        }
        let parts = identifiers(name);
        let is_with = matches!(&parts[..], [only] if self.with.contains(&folded(only)));
        match (self.find(&parts)?, parts.last()) {
            _ if is_with => {}
            (Some(table), Some(last)) => {
                if table.to_lowercase() != last.value.to_lowercase() && alias.is_none() {
                    *alias = Some(TableAlias {
                        explicit: true,
                        name: last.clone(),
                        columns: Vec::new(),
                        at: None,
                    });
                }
                *name = vec![quoted(table)].into();
            }
            (_, Some(word))
                if word.quote_style.is_none()
                    && ["where", "select", "from"].contains(&folded(word).as_str()) =>
            {
                return Err(Error::new(
                    state::SYNTAX_ERROR,
                    format!("syntax error at or near \"{word}\": a table must come before it"),
                ));
            }
            (_, last) => {
                self.found.others.extend(last.map(folded));
                self.found.has_information_schema |=
                    parts.iter().any(|it| folded(it) == "information_schema");
            }
        }
        Ok(())
    }
}

impl VisitorMut for TableFinder<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        self.with.extend(
            query.with.iter().flat_map(|it| &it.cte_tables).map(|it| folded(&it.alias.name)),
        );
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        flow(self.respell(factor))
    }
}

/// Respells every unquoted name that a column or a table has, aliases too, so that all still match.
pub fn respell_columns(query: &mut ast::Query, stored: &Spellings) -> Result<()> {
    query.visit(&mut ColumnSpeller(stored)).break_value().map_or(Ok(()), Err)
}

struct ColumnSpeller<'a>(&'a Spellings);

impl ColumnSpeller<'_> {
    fn respell(&self, name: &mut Ident) -> Result<()> {
        if let Some(stored) = self.0.find(std::slice::from_ref(name))? {
            *name = quoted(stored);
        }
        Ok(())
    }

    fn respell_parts(&self, name: &mut ObjectName) -> Result<()> {
        name.0.iter_mut().try_for_each(|part| match part {
            ObjectNamePart::Identifier(name) => self.respell(name),
            ObjectNamePart::Function(_) => Ok(()),
        })
    }

    fn respell_alias(&self, alias: &mut TableAlias) -> Result<()> {
        let columns = alias.columns.iter_mut().map(|it| &mut it.name);
        columns.chain([&mut alias.name]).try_for_each(|name| self.respell(name))
    }

    fn respell_expr(&self, expr: &mut Expr) -> Result<()> {
        let parts = match expr {
            Expr::Identifier(name) => return self.respell(name),
            Expr::CompoundIdentifier(parts) => parts,
            _ => return Ok(()),
        };
        if parts.len() > 2 && folded(&parts[0]) == "public" {
            parts.remove(0);
        }
        for start in 0..2 {
            if let Some(column) = self.0.find(&parts[start..])? {
                parts.splice(start.., [quoted(column)]);
                break;
            }
        }
        match &mut parts[..] {
            [only] => *expr = Expr::Identifier(only.clone()),
            [table, ..] => self.respell(table)?,
            [] => {}
        }
        Ok(())
    }

    fn respell_select(&self, select: &mut ast::Select) -> Result<()> {
        for item in &mut select.projection {
            match item {
                SelectItem::ExprWithAlias { alias, .. } => self.respell(alias)?,
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(name),
                    _,
                ) => self.respell_parts(name)?,
                _ => {}
            }
        }
        for join in select.from.iter_mut().flat_map(|it| &mut it.joins) {
            use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
            if let Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on)
            | FullOuter(on) = &mut join.join_operator
                && let JoinConstraint::Using(columns) = on
            {
                columns.iter_mut().try_for_each(|name| self.respell_parts(name))?;
            }
        }
        Ok(())
    }
}

impl VisitorMut for ColumnSpeller<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        let mut with = query.with.iter_mut().flat_map(|it| &mut it.cte_tables);
        flow(with.try_for_each(|it| self.respell_alias(&mut it.alias)))
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        flow(self.respell_select(select))
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<Error> {
        flow(self.respell_parts(name))
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        match factor {
            TableFactor::Table { alias: Some(alias), .. }
            | TableFactor::Derived { alias: Some(alias), .. } => flow(self.respell_alias(alias)),
            _ => ControlFlow::Continue(()),
        }
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        flow(self.respell_expr(expr))
    }
}
