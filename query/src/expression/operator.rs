//! What an operator is: a name, a syntax for its arguments, and a function of their values.

use bson::{Bson, DateTime};

use super::{Expr, Variables};
use crate::error::Result;
use crate::value::{Argument, Signature, Value, present};

#[derive(Debug)]
pub struct Operator {
    pub name: &'static str,
    syntax: Syntax,
    body: Body,
    /// The result is null if one of the first so many arguments is null or missing.
    strict_arguments: usize,
    /// Refuses bad constant arguments before any document is read.
    check: fn(&[Expr]) -> Result<()>,
    is_constant: Option<ConstantOverDates>,
    pub shortcut: Shortcut,
}

/// How an operator's arguments are written. Each form is parsed into a list.
#[derive(Clone, Copy, Debug)]
pub(super) enum Syntax {
    Any,
    Exactly(usize),
    Between(usize, usize),
    /// An object: see [`parse_named`].
    Named(Signature),
    Custom(fn(&str, &Bson, &Variables) -> Result<Vec<Expr>>),
}

#[derive(Clone, Copy, Debug)]
enum Body {
    Eager(Eager),
    Lazy(Lazy),
}

/// Gets as many values as the syntax allows, and depends on nothing else.
pub(super) type Eager = fn(Call<'_>) -> Result<Value>;
/// Gets the number of arguments, and evaluates only those that it needs.
type Lazy = fn(usize, Evaluate<'_>) -> Result<Value>;
/// Evaluates the argument at a position.
pub(super) type Evaluate<'a> = &'a dyn Fn(usize) -> Result<Value>;
/// Whether the result stays the same while the first argument runs from one date to another.
type ConstantOverDates = fn(Call<'_>, i64, i64) -> Option<bool>;

/// What a scan may assume about an operator, to avoid applying it to every reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    None,
    /// If two values as its first argument give one result, so does every value between them.
    Stepwise,
}

/// One application of an operator to values.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub name: &'static str,
    pub values: &'a [Value],
}

impl<'a> Call<'a> {
    /// The argument at a position, which is missing if the call has too few.
    #[inline]
    pub fn arg(self, at: usize) -> Argument<'a> {
        Argument::new(self.name, self.values.get(at).and_then(Option::as_ref))
    }

    pub fn args(self) -> impl Iterator<Item = Argument<'a>> {
        self.values.iter().map(|value| Argument::new(self.name, value.as_ref()))
    }
}

pub(super) const NULL: Result<Value> = Ok(Some(Bson::Null));

pub(super) fn answer(value: impl Into<Bson>) -> Result<Value> {
    Ok(Some(value.into()))
}

impl Operator {
    pub(super) const fn new(name: &'static str, syntax: Syntax, function: Eager) -> Self {
        Self {
            name,
            syntax,
            body: Body::Eager(function),
            strict_arguments: 0,
            check: |_| Ok(()),
            is_constant: None,
            shortcut: Shortcut::None,
        }
    }

    /// Takes exactly `arity` arguments, and gives null if one is null or missing.
    pub(super) const fn strict(name: &'static str, arity: usize, function: Eager) -> Self {
        Self::new(name, Syntax::Exactly(arity), function).strict_in(arity)
    }

    pub(super) const fn short_circuit(name: &'static str, syntax: Syntax, function: Lazy) -> Self {
        Self { body: Body::Lazy(function), ..Self::new(name, syntax, |_| NULL) }
    }

    pub(super) const fn strict_in(self, strict_arguments: usize) -> Self {
        Self { strict_arguments, ..self }
    }

    pub(super) const fn with(self, shortcut: Shortcut) -> Self {
        Self { shortcut, ..self }
    }

    pub(super) const fn checked(self, check: fn(&[Expr]) -> Result<()>) -> Self {
        Self { check, ..self }
    }

    pub(super) const fn constant_if(self, test: ConstantOverDates) -> Self {
        Self { is_constant: Some(test), ..self }
    }

    #[inline]
    pub fn apply(&self, values: &[Value]) -> Result<Value> {
        let is_null = |value: &Value| present(value.as_ref()).is_none();
        match self.body {
            Body::Eager(_) if values.iter().take(self.strict_arguments).any(is_null) => NULL,
            Body::Eager(function) => function(Call { name: self.name, values }),
            Body::Lazy(function) => function(values.len(), &|at| Ok(values[at].clone())),
        }
    }

    /// The function of an operator that may leave arguments unevaluated, so that an argument's
    /// error need not be the call's. If none fails, [`Self::apply`] gives the same answer.
    pub fn lazy(&self) -> Option<Lazy> {
        if let Body::Lazy(function) = self.body { Some(function) } else { None }
    }

    /// Whether it is a date operator that gives one result for a range of dates.
    pub fn has_steps(&self) -> bool {
        self.is_constant.is_some()
    }

    pub fn is_lazy(&self) -> bool {
        self.lazy().is_some()
    }

    /// Whether every date from the first argument to `latest`, put in its place, gives one result.
    /// The answer is right for results that repeat, such as `$hour`, and when clocks change.
    pub fn is_constant_between(&self, values: &[Value], latest: DateTime) -> bool {
        let (Some(test), Some(Some(Bson::DateTime(first)))) = (self.is_constant, values.first())
        else {
            return false;
        };
        let call = Call { name: self.name, values };
        test(call, first.timestamp_millis(), latest.timestamp_millis()) == Some(true)
    }

    pub(super) fn parse_arguments(&self, operand: &Bson, outer: &Variables) -> Result<Vec<Expr>> {
        let name = self.name;
        let branch = self.is_lazy().then(|| outer.in_branch());
        let variables = branch.as_ref().unwrap_or(outer);
        let listed = crate::value::elements_or_self(operand);
        let given = listed.len();
        let arguments = match self.syntax {
            Syntax::Exactly(count) if given != count => {
                bail!(16020, "{name} takes exactly {count} arguments, not {given}")
            }
            Syntax::Between(least, most) if !(least..=most).contains(&given) => {
                bail!(28667, "{name} takes {least} to {most} arguments, not {given}")
            }
            Syntax::Named(signature) => parse_named(signature, name, operand, variables)?,
            Syntax::Custom(parse) => parse(name, operand, variables)?,
            _ => Expr::parse_all(listed, variables)?,
        };
        (self.check)(&arguments).map(|()| arguments)
    }
}

/// Parses an object of arguments into a list, in the signature's order.
///
/// An optional argument is missing only if it is left out: one that evaluates to missing becomes
/// null. The two fallbacks differ. `onNull` defaults to null, and `onError`, which comes last,
/// shortens the list if it is left out.
pub(super) fn parse_named(
    signature: Signature,
    name: &str,
    operand: &Bson,
    variables: &Variables,
) -> Result<Vec<Expr>> {
    let options = signature.check(name, operand)?;
    let null = || Expr::Constant(Some(Bson::Null));
    let mut arguments = Vec::new();
    for field in signature.names() {
        let argument = options.get(field).map(|source| Expr::parse(source, variables));
        arguments.push(match (argument.transpose()?, field) {
            (None, "onError") => break,
            (None, "onNull") => null(),
            (None, _) => Expr::Constant(None),
            (Some(fallback), "onError" | "onNull") => fallback,
            (Some(argument), _) if signature.is_required(field) => argument,
            (Some(Expr::Constant(None)), _) => null(),
            (Some(argument @ (Expr::Constant(_) | Expr::Array(_))), _) => argument,
            (Some(argument), _) => Expr::Call(&IF_NULL, vec![argument, null()]),
        });
    }
    Ok(arguments)
}

pub(super) const IF_NULL: Operator = Operator::short_circuit("$ifNull", Syntax::Any, if_null)
    .checked(|arguments| {
        ensure!(arguments.len() >= 2, 1257300, "$ifNull needs a value and its replacement");
        Ok(())
    });

fn if_null(count: usize, evaluate: Evaluate<'_>) -> Result<Value> {
    for at in 0..count - 1 {
        let value = evaluate(at)?;
        if present(value.as_ref()).is_some() {
            return Ok(value);
        }
    }
    evaluate(count - 1)
}
