//! Translates the expressions that give values.

use bson::{Bson, doc};
use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, SortExpr};

use super::term::{Nulls, Term};
use crate::function::Clock;
use crate::value::{Type, Value};

/// The columns that an expression may name.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub(super) schema: &'a DFSchema,
    pub(super) columns: &'a [Term],
    pub(super) outer: &'a [(Expr, Term)],
    pub(super) clock: &'a Clock,
}

pub(super) fn constant(expr: &Expr) -> Option<Value> {
    match expr {
        Expr::Literal(value, _) => Value::of_scalar(value),
        Expr::Alias(alias) => constant(&alias.expr),
        _ => None,
    }
}

impl Scope<'_> {
    /// A term that is only passed on, so its values may still need converting.
    pub fn column(self, expr: &Expr) -> Option<Term> {
        match expr {
            Expr::Alias(alias) => self.column(&alias.expr),
            Expr::Column(column) => {
                self.columns.get(self.schema.maybe_index_of_column(column)?).cloned()
            }
            Expr::OuterReferenceColumn(..) => {
                self.outer.iter().find(|it| it.0 == *expr).map(|it| it.1.clone())
            }
            _ => self.computed(expr),
        }
    }

    /// A term to compute with.
    pub fn term(self, expr: &Expr) -> Option<Term> {
        self.column(expr).filter(|term| !term.is_converted)
    }

    pub(super) fn terms(self, exprs: &[Expr]) -> Option<Vec<Term>> {
        exprs.iter().map(|it| self.term(it)).collect()
    }

    pub(super) fn sort_terms(self, keys: &[SortExpr]) -> Option<Vec<(Term, &SortExpr)>> {
        keys.iter().map(|key| Some((self.term(&key.expr)?, key))).collect()
    }

    fn computed(self, expr: &Expr) -> Option<Term> {
        let arrow = expr.get_type(self.schema).ok()?;
        let kind = Type::of(&arrow)?;
        match expr {
            Expr::Literal(..) => Term::constant(&constant(expr)?, kind),
            Expr::Cast(cast) => {
                let term = self.term(&cast.expr).filter(|_| arrow == kind.arrow())?;
                match (term.kind, kind) {
                    (from, to) if from == to => Some(term),
                    (Type::Integer, Type::Double) if term.fits_a_double() => {
                        Some(Term { kind, ..term })
                    }
                    (Type::Integer, Type::Double) => Term::call("$toDouble", kind, &[&term]),
                    _ => None,
                }
            }
            Expr::Negative(operand) if kind.is_number() => {
                let minus_one = Term::constant(&Value::Integer(-1), Type::Integer)?;
                Term::call("$multiply", kind, &[&self.term(operand)?, &minus_one])
            }
            Expr::Case(case) => self.case(case, kind),
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::StringConcat, right }) => {
                let both = [self.term(left)?, self.term(right)?];
                both.iter().all(|it| it.kind == Type::Text).then_some(())?;
                Term::call("$concat", kind, &[&both[0], &both[1]])
            }
            Expr::ScalarFunction(call) if kind != Type::Bool => self
                .time_function(call.name(), &call.args, kind)
                .or_else(|| function(call.name(), &self.terms(&call.args)?, kind)),
            _ if kind == Type::Bool => {
                let (holds, fails) = (self.truth(expr, true)?, self.truth(expr, false)?);
                let otherwise = doc! { "$cond": [&fails.expr, false, null] };
                let value = doc! { "$cond": [&holds.expr, true, otherwise] };
                Some(Term::of(value, kind, &[&holds, &fails])?.nullable())
            }
            _ => None,
        }
    }

    fn case(self, case: &Case, kind: Type) -> Option<Term> {
        let mut rest = match &case.else_expr {
            Some(otherwise) => self.term(otherwise)?,
            None => Term::constant(&Value::Null, kind)?,
        };
        for (when, then) in case.when_then_expr.iter().rev() {
            let condition = match &case.expr {
                Some(operand) => {
                    self.truth(&Expr::eq((**operand).clone(), (**when).clone()), true)?
                }
                None => self.truth(when, true)?,
            };
            rest = Term::call("$cond", kind, &[&condition, &self.term(then)?, &rest])?;
        }
        Some(rest)
    }
}

/// Operators that fail where PostgreSQL's do, and keep a null.
fn function(name: &str, operands: &[Term], kind: Type) -> Option<Term> {
    let all = Vec::from_iter(operands.iter());
    let call = |operator: &str| Term::call(operator, kind, &all);
    let with_bits = |term: Term, bits: u32| Term { bits: bits.min(u64::BITS), ..term };
    // An integer that overflows becomes a double, which `$toLong` refuses.
    let checked = |term: Term, bits: u32| match kind == Type::Integer && bits >= u64::BITS {
        true => Some(with_bits(Term::call("$toLong", kind, &[&term])?, bits)),
        false => Some(with_bits(term, bits)),
    };
    let are_numbers = operands.iter().all(|it| it.kind.is_number());
    let are_finite = operands.iter().all(|it| !it.may_be_nan);
    match (name, operands) {
        ("coalesce", [_, _, ..]) => call("$ifNull"),
        ("greatest", [_, _, ..]) if are_finite => Some(call("$max")?.nullable()),
        ("least", [_, _, ..]) if are_finite => Some(call("$min")?.nullable()),
        ("nullif", [value, other]) => {
            let unless_equal =
                doc! { "$cond": [{ "$eq": [&value.expr, &other.expr] }, null, &value.expr] };
            Some(Term::of(unless_equal, kind, &[value, value, other])?.nullable())
        }
        ("::int8", [truth]) if truth.kind == Type::Bool => call("$toInt"),
        _ if !are_numbers || !kind.is_number() => None,
        ("+", [a, b]) => checked(call("$add")?, a.bits.max(b.bits) + 1),
        ("-", [a, b]) => checked(call("$subtract")?, a.bits.max(b.bits) + 1),
        ("*", [a, b]) => checked(call("$multiply")?, a.bits + b.bits),
        ("/", [a, b]) if kind == Type::Integer => {
            (a.fits_a_double() && b.fits_a_double()).then_some(())?;
            Term::call("$toLong", kind, &[&call("$divide")?])
        }
        ("/", _) => call("$divide"),
        ("%" | "mod", _) => call("$mod"),
        ("as_numeric", [number]) => Some(number.clone()),
        ("abs", _) => call("$abs"),
        ("floor", _) => call("$floor"),
        ("ceil" | "ceiling", _) => call("$ceil"),
        ("round", [_]) => call("$round"),
        ("trunc", [_]) => call("$trunc"),
        ("sqrt", _) => call("$sqrt"),
        ("ln", _) => call("$ln"),
        ("log" | "log10", [_]) => call("$log10"),
        ("power" | "pow", [base, exponent]) => {
            let is_small = |it: &f64| it.fract() == 0.0 && (0.0..=8.0).contains(it);
            exponent.as_constant().and_then(Bson::as_f64).filter(is_small)?;
            Term::call("$pow", kind, &[&Term::call("$toDouble", kind, &[base])?, exponent])
        }
        ("::int8", [_]) => {
            Some(with_bits(Term::call("$toLong", kind, &[&call("$round")?])?, u64::BITS))
        }
        ("int4", [number]) if number.kind == Type::Integer => Some(with_bits(call("$toInt")?, 31)),
        _ => None,
    }
    .map(|term| match (name, operands.iter().any(|it| it.nulls == Nulls::Never)) {
        ("coalesce", true) => Term { nulls: Nulls::Never, ..term },
        _ => term,
    })
}
