//! Translates conditions. In SQL a comparison with null is neither true nor false, so each function
//! here is told which of the two it should find, and `NOT` only changes that.
//!
//! ```text
//! t > 20 is true     {t: {$gt: 20}}
//! t > 20 is false    {t: {$lte: 20}}        a reading without t matches neither
//! ```

use std::borrow::Cow;

use bson::{Bson, Document, Regex, doc};
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator, lit};

use super::expression::{Scope, constant};
use super::term::{Nulls, Term};
use crate::value::{MILLI, Type, Value};

/// A condition that has been reduced to "this is true".
enum Test<'a> {
    /// All or any of the parts have the truth value beside them.
    Join {
        operator: &'static str,
        parts: Vec<(Cow<'a, Expr>, bool)>,
    },
    /// A part does not have that truth value.
    Not(&'a Expr, bool),
    IsNull(Term, bool),
    /// With one of `$eq`, `$ne`, `$lt` and `$lte`.
    Compare(Term, &'static str, Term),
    /// Whether it is among some constants, none of which is null.
    In(Term, Vec<Bson>, bool),
    Matches(Term, Regex, bool),
    Always(bool),
}

impl Scope<'_> {
    /// A `$match` of the rows for which the condition is `wanted`. Only the plain forms of a filter
    /// narrow what is read.
    pub fn filter(self, condition: &Expr, wanted: bool) -> Option<Document> {
        let test = self.test(condition, wanted)?;
        let plain = match &test {
            Test::Join { operator, parts } => {
                let parts = parts.iter().map(|(part, wanted)| self.filter(part, *wanted));
                Some(doc! { *operator: parts.collect::<Option<Vec<_>>>()? })
            }
            Test::Not(part, wanted) => Some(doc! { "$nor": [self.filter(part, *wanted)?] }),
            Test::IsNull(term, true) => term.path().map(|path| doc! { path: null }),
            Test::IsNull(term, false) => term.path().map(|path| doc! { path: { "$ne": null } }),
            Test::Compare(left, operator, right) => plain_comparison(left, operator, right),
            Test::In(term, values, true) => {
                term.path().map(|path| doc! { path: { "$in": values } })
            }
            Test::In(term, values, false) => {
                let excluded = Vec::from_iter(values.iter().cloned().chain([Bson::Null]));
                term.path().map(|path| doc! { path: { "$nin": excluded } })
            }
            Test::Matches(term, regex, true) => {
                term.path().map(|path| doc! { path: regex.clone() })
            }
            Test::Matches(..) | Test::Always(_) => None,
        };
        plain.or_else(|| Some(doc! { "$expr": self.expression(test)?.expr }))
    }

    /// An expression that is true where the condition is `wanted`, and otherwise false.
    pub(super) fn truth(self, condition: &Expr, wanted: bool) -> Option<Term> {
        self.expression(self.test(condition, wanted)?)
    }

    /// The columns that are not null wherever the condition is true.
    pub(super) fn columns_required_by(self, condition: &Expr) -> Vec<usize> {
        let operands = match condition {
            Expr::IsNotNull(operand) => vec![operand],
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if comparison(*op).is_some() => {
                vec![left, right]
            }
            _ => Vec::new(),
        };
        let columns = operands.into_iter().filter_map(|it| it.try_as_col());
        columns.filter_map(|column| self.schema.maybe_index_of_column(column)).collect()
    }

    fn test(self, condition: &Expr, wanted: bool) -> Option<Test<'_>> {
        let join = |is_all: bool, parts| Test::Join {
            operator: if is_all { "$and" } else { "$or" },
            parts,
        };
        let has = |part, value: bool, is_asked: bool| match is_asked == wanted {
            true => self.test(part, value),
            false => Some(Test::Not(part, value)),
        };
        let is_null = |operand, is_asked: bool| {
            let term = self.term(operand)?;
            Some(Test::IsNull(term, is_asked == wanted))
        };
        match condition {
            Expr::Alias(alias) => self.test(&alias.expr, wanted),
            Expr::Not(part) => self.test(part, !wanted),
            Expr::IsTrue(part) => has(part, true, true),
            Expr::IsNotTrue(part) => has(part, true, false),
            Expr::IsFalse(part) => has(part, false, true),
            Expr::IsNotFalse(part) => has(part, false, false),
            Expr::IsNull(operand) | Expr::IsUnknown(operand) => is_null(operand, true),
            Expr::IsNotNull(operand) | Expr::IsNotUnknown(operand) => is_null(operand, false),
            Expr::Literal(..) => Some(Test::Always(constant(condition)? == Value::Bool(wanted))),
            Expr::BinaryExpr(BinaryExpr { op: op @ (Operator::And | Operator::Or), .. }) => {
                let mut parts = Vec::new();
                flatten(condition, *op, &mut |part| parts.push((Cow::Borrowed(part), wanted)));
                Some(join((*op == Operator::And) == wanted, parts))
            }
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::IsDistinctFrom | Operator::IsNotDistinctFrom),
                right,
            }) => {
                let (left, right) = ((**left).clone(), (**right).clone());
                let are_same = left
                    .clone()
                    .eq(right.clone())
                    .is_true()
                    .or(left.is_null().and(right.is_null()));
                let wants_same = (*op == Operator::IsNotDistinctFrom) == wanted;
                Some(join(true, vec![(Cow::Owned(are_same), wants_same)]))
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                self.compare(left, if wanted { *op } else { op.negate()? }, right)
            }
            Expr::InList(list) => {
                let is_member = list.negated != wanted;
                let items = self.terms(&list.list)?;
                let values = items.iter().map(|it| it.as_constant().cloned());
                let mut values = values.collect::<Option<Vec<_>>>()?;
                let has_null = values.contains(&Bson::Null);
                values.retain(|it| *it != Bson::Null);
                let test = Test::In(self.term(&list.expr)?, values, is_member);
                Some(if has_null && !is_member { Test::Always(false) } else { test })
            }
            Expr::Like(like) => {
                Some(Test::Matches(self.term(&like.expr)?, regex(like)?, like.negated != wanted))
            }
            Expr::Column(_) | Expr::Case(_) => self.compare(condition, Operator::Eq, &lit(wanted)),
            _ => None,
        }
    }

    fn compare(self, left: &Expr, operator: Operator, right: &Expr) -> Option<Test<'static>> {
        let (name, is_swapped) = comparison(operator)?;
        let (lesser, greater) = if is_swapped { (right, left) } else { (left, right) };
        // Stored times are whole milliseconds, so a finer constant can be rounded to one.
        let side = |expr: &Expr, rounds_up: bool| match constant(expr) {
            Some(Value::TimestampTz(micros)) if name.starts_with("$l") => {
                let micros = if rounds_up { micros.checked_add(MILLI - 1)? } else { micros };
                Term::constant(
                    &Value::TimestampTz(micros - micros.rem_euclid(MILLI)),
                    Type::TimestampTz,
                )
            }
            _ => self.term(expr),
        };
        Some(Test::Compare(side(lesser, name == "$lte")?, name, side(greater, name == "$lt")?))
    }

    fn expression(self, test: Test<'_>) -> Option<Term> {
        let of = |expr: Document, operands: &[&Term]| {
            Some(Term { nulls: Nulls::Never, ..Term::of(expr, Type::Bool, operands)? })
        };
        let if_present = |expr: Document, required: &[&Term], operands: &[&Term]| {
            let guards = required.iter().filter(|it| it.nulls != Nulls::Never);
            let all = Vec::from_iter(guards.map(|it| it.is_present()).chain([expr.clone().into()]));
            of(
                if all.len() > 1 {
                    doc! { "$and": all }
                } else {
                    expr
                },
                &[required, operands].concat(),
            )
        };
        let unless = |expr: Document, holds: bool| {
            if holds {
                expr
            } else {
                doc! { "$not": [expr] }
            }
        };
        match test {
            Test::Join { operator, parts } => {
                let parts = parts.iter().map(|(part, wanted)| self.truth(part, *wanted));
                Term::call(
                    operator,
                    Type::Bool,
                    &Vec::from_iter(&parts.collect::<Option<Vec<_>>>()?),
                )
            }
            Test::Not(part, wanted) => {
                Term::call("$not", Type::Bool, &[&self.truth(part, wanted)?])
            }
            Test::IsNull(term, true) => of(doc! { "$lte": [&term.expr, null] }, &[&term]),
            Test::IsNull(term, false) => of(doc! { "$gt": [&term.expr, null] }, &[&term]),
            Test::Compare(left, operator, right) => {
                let is_ordered = operator.starts_with("$l");
                (!is_ordered || !(left.may_be_nan || right.may_be_nan)).then_some(())?;
                // Null is less than any value, so the greater side is present if the lesser is.
                let required = match operator {
                    "$ne" => vec![&left, &right],
                    "$eq" if right.nulls == Nulls::Never => Vec::new(),
                    _ => vec![&left],
                };
                if_present(
                    doc! { operator: [&left.expr, &right.expr] },
                    &required,
                    &[&left, &right],
                )
            }
            Test::In(term, values, is_member) => {
                let found = doc! { "$in": [&term.expr, { "$literal": values }] };
                if_present(unless(found, is_member), &[&term], &[&term])
            }
            Test::Matches(term, regex, matches) => {
                let found = doc! { "$regexMatch": { "input": &term.expr, "regex": regex } };
                if_present(unless(found, matches), &[&term], &[&term])
            }
            Test::Always(truth) => Term::constant(&Value::Bool(truth), Type::Bool),
        }
    }
}

/// A pipeline's name for it, and whether its operands must change places.
fn comparison(operator: Operator) -> Option<(&'static str, bool)> {
    Some(match operator {
        Operator::Eq => ("$eq", false),
        Operator::NotEq => ("$ne", false),
        Operator::Lt => ("$lt", false),
        Operator::LtEq => ("$lte", false),
        Operator::Gt => ("$lt", true),
        Operator::GtEq => ("$lte", true),
        _ => return None,
    })
}

fn flatten<'a>(expr: &'a Expr, operator: Operator, visit: &mut impl FnMut(&'a Expr)) {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if *op == operator => {
            flatten(left, operator, visit);
            flatten(right, operator, visit);
        }
        _ => visit(expr),
    }
}

/// For a field and a constant, or a field and a variable of an as-of join.
fn plain_comparison(left: &Term, operator: &str, right: &Term) -> Option<Document> {
    let (field, operator, other) = match left.path() {
        Some(_) => (left, operator.to_owned(), right),
        None => (right, operator.replace("$l", "$g"), left),
    };
    let path = field.path().filter(|_| !other.may_be_nan)?;
    let Some(value) = other.as_constant() else {
        let is_variable = other.expr.as_str().is_some_and(|it| it.starts_with("$$"));
        let refuses_null =
            other.nulls == Nulls::Never || operator == "$eq" || operator.starts_with("$l");
        let compared = doc! { "$expr": { operator: [&field.expr, &other.expr] } };
        let filter = doc! { "$and": [{ path: { "$ne": null } }, compared] };
        return (is_variable && refuses_null && !field.may_be_nan).then_some(filter);
    };
    (*value != Bson::Null).then(|| match operator.as_str() {
        "$ne" => doc! { path: { "$nin": [value, null] } },
        "$gt" | "$gte" if field.may_be_nan => {
            doc! { "$or": [{ path: { operator: value } }, { path: f64::NAN }] }
        }
        _ => doc! { path: { operator: value } },
    })
}

fn regex(like: &Like) -> Option<Regex> {
    let Value::Text(pattern) = constant(&like.pattern).filter(|_| like.escape_char.is_none())?
    else {
        return None;
    };
    (pattern.len() <= 1000).then_some(())?;
    let (mut regex, mut characters) = (String::from("^"), pattern.chars());
    while let Some(character) = characters.next() {
        match character {
            '%' => regex.push_str(".*"),
            '_' => regex.push('.'),
            _ => {
                let literal = if character == '\\' { characters.next()? } else { character };
                regex.extend(r"\.+*?()|[]{}^$".contains(literal).then_some('\\'));
                regex.push(literal);
            }
        }
    }
    let options = if like.case_insensitive { "is" } else { "s" };
    Some(Regex { pattern: (regex + r"\z").try_into().ok()?, options: options.try_into().ok()? })
}
