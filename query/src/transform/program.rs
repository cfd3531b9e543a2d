//! A transform, compiled for messages of one shape.
//!
//! The stages run once on a *symbolic* document, whose leaves are the numbers of registers. Moving and
//! dropping fields then costs nothing for each message, and only the operators are left:
//!
//! ```text
//! {id: r3, p: {t: r4, rssi: r5}}    [{$project: {deviceId: "$id", t: {$divide: ["$p.t", 10]}}}]
//!
//! steps   r6 = r4 / 10
//! output  deviceId: r3, t: r6
//! ```
//!
//! That holds while every register has a scalar. A program declines a message for which one does not,
//! or an operator fails, and [`Transform::apply`] decides.

use bson::{Bson, Document};
use sonde_model::Path;

use super::{Metadata, Transform, VARIABLES};
use crate::expression::{Expr, Scope, Variable};
use crate::filter::{Filter, Predicate};
use crate::stage::Stage;
use crate::value::{Value, is_true};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The output is in the registers.
    Kept,
    Dropped,
    Declined,
}

enum Step {
    /// Fills a register.
    Compute(usize, Expr),
    Match(Test),
}

/// A [`Filter`] on registers.
enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    Register(usize, Predicate),
    Expr(Expr),
}

pub struct Program {
    /// The metadata, the message's leaves in their order, and then constants and results.
    registers: Vec<Value>,
    /// By register.
    is_read: Vec<bool>,
    steps: Vec<Step>,
    output: Vec<(Path, usize)>,
    /// Expressions read no fields any more, but a scope needs a document.
    nothing: Document,
}

impl Program {
    /// For messages with the fields of `sample`, and arrays where it has them. `None` if the
    /// transform unwinds, looks into an array, or defines variables.
    pub fn new(transform: &Transform, sample: &Document) -> Option<Self> {
        let registers = vec![None; VARIABLES.len()];
        let (is_read, steps, output, nothing) = Default::default();
        let mut program = Self { registers, is_read, steps, output, nothing };
        let mut document = program.symbolic(sample);
        program.is_read = vec![false; program.registers.len()];
        for stage in &transform.stages {
            match stage {
                Stage::Match(filter) => {
                    let test = program.test(filter, &document)?;
                    program.steps.push(Step::Match(test));
                }
                Stage::Reshape(reshape) => {
                    let values =
                        reshape.expressions().iter().map(|it| program.value(it, &document));
                    let values = values.collect::<Option<_>>()?;
                    document = reshape.assemble(document, values).ok()?;
                }
                _ => return None,
            }
        }
        program.flatten(&document, &mut Vec::new())?;
        Some(program)
    }

    /// Whether the program needs the value of the message's leaf at this place.
    pub fn reads(&self, leaf: usize) -> bool {
        self.is_read.get(VARIABLES.len() + leaf) == Some(&true)
    }

    /// The register for the message's leaf at this place. It takes a scalar.
    #[inline]
    pub fn leaf(&mut self, leaf: usize) -> &mut Option<Bson> {
        &mut self.registers[VARIABLES.len() + leaf]
    }

    pub fn set_metadata(&mut self, metadata: Metadata) {
        self.registers.iter_mut().zip(metadata).for_each(|(register, value)| *register = value);
    }

    pub fn run(&mut self) -> Outcome {
        for step in &self.steps {
            let outermost = Scope::of(&self.nothing);
            let scope = outermost.with(0, &self.registers);
            match step {
                Step::Compute(register, expr) => match expr.evaluate(&scope) {
                    Ok(Some(Bson::Array(_) | Bson::Document(_)) | None) | Err(_) => {
                        return Outcome::Declined;
                    }
                    Ok(scalar) => self.registers[*register] = scalar,
                },
                Step::Match(test) => match test.passes(&self.registers, &scope) {
                    Some(true) => {}
                    Some(false) => return Outcome::Dropped,
                    None => return Outcome::Declined,
                },
            }
        }
        Outcome::Kept
    }

    /// The output's leaves in order, with their values from the last run.
    #[inline]
    pub fn output(&self) -> impl Iterator<Item = (&Path, Option<&Bson>)> {
        self.output.iter().map(|(path, register)| (path, self.registers[*register].as_ref()))
    }

    fn add_register(&mut self, value: Value) -> Bson {
        self.registers.push(value);
        Bson::Symbol((self.registers.len() - 1).to_string())
    }

    /// The register that a symbolic leaf stands for, which is then known to be read.
    fn read(&mut self, symbol: &Bson) -> Option<usize> {
        let register = symbol.as_symbol()?.parse().ok()?;
        self.is_read.get_mut(register).into_iter().for_each(|is_read| *is_read = true);
        Some(register)
    }

    /// Puts each leaf in a register. An array stays one, so that whatever reads it gives up.
    fn symbolic(&mut self, document: &Document) -> Document {
        let mut symbolic = |value: &Bson| match value {
            Bson::Document(inner) => self.symbolic(inner).into(),
            Bson::Array(_) => Bson::Array(vec![self.add_register(None)]),
            leaf => self.add_register(Some(leaf.clone())),
        };
        document.iter().map(|(name, value)| (name.clone(), symbolic(value))).collect()
    }

    /// What an expression gives on a symbolic document. The inner `None` is a missing value.
    fn value(&mut self, expr: &Expr, document: &Document) -> Option<Value> {
        Some(match expr {
            Expr::Field(path) => path.value(document),
            Expr::Variable(Variable::Root) => Some(document.clone().into()),
            Expr::Constant(None) => None,
            Expr::Constant(Some(Bson::Document(fields))) => Some(self.symbolic(fields).into()),
            Expr::Object(fields) => {
                let mut object = Document::new();
                for (name, field) in fields {
                    object.extend(self.value(field, document)?.map(|it| (name.clone(), it)));
                }
                Some(object.into())
            }
            Expr::Array(_) | Expr::Constant(Some(Bson::Array(_))) => return None,
            Expr::Constant(scalar) => Some(self.add_register(scalar.clone())),
            _ => {
                let expr = self.on_registers(expr, document)?;
                self.steps.push(Step::Compute(self.registers.len(), expr));
                Some(self.add_register(None))
            }
        })
    }

    /// The same expression, with registers in place of fields.
    fn on_registers(&mut self, expr: &Expr, document: &Document) -> Option<Expr> {
        let mut all = |items: &[Expr]| -> Option<Vec<Expr>> {
            items.iter().map(|item| self.on_registers(item, document)).collect()
        };
        Some(match expr {
            Expr::Call(operator, arguments) => Expr::Call(operator, all(arguments)?),
            Expr::Array(items) => Expr::Array(all(items)?),
            Expr::Field(path) => match path.value(document) {
                Some(symbol) => Expr::Variable(Variable::Local(self.read(&symbol)?, None)),
                None => Expr::Constant(None),
            },
            Expr::Constant(_) | Expr::Variable(Variable::Local(..)) => expr.clone(),
            _ => return None,
        })
    }

    fn test(&mut self, filter: &Filter, document: &Document) -> Option<Test> {
        let mut all = |filters: &[Filter]| -> Option<Vec<Test>> {
            filters.iter().map(|filter| self.test(filter, document)).collect()
        };
        Some(match filter {
            Filter::And(filters) => Test::All(all(filters)?),
            Filter::Or(filters) => Test::Any(all(filters)?),
            Filter::Not(filter) => Test::Not(self.test(filter, document)?.into()),
            Filter::Expr(expr) => Test::Expr(self.on_registers(expr, document)?),
            Filter::Field(path, predicate) => match path.value(document) {
                Some(Bson::Array(_)) => return None,
                Some(symbol @ Bson::Symbol(_)) => {
                    Test::Register(self.read(&symbol)?, predicate.clone())
                }
                Some(_) if !matches!(predicate, Predicate::Exists) => return None,
                // The shape alone decides.
                _ => Test::Expr(Expr::Constant(Some(predicate.accepts_at(path, document).into()))),
            },
        })
    }

    fn flatten<'d>(&mut self, document: &'d Document, names: &mut Vec<&'d str>) -> Option<()> {
        for (name, value) in document {
            names.push(name);
            match value {
                Bson::Document(inner) if !inner.is_empty() => self.flatten(inner, names)?,
                leaf => {
                    let empty = leaf.as_document().map(|_| self.add_register(Some(leaf.clone())));
                    let register = self.read(empty.as_ref().unwrap_or(leaf))?;
                    self.output.push((Path::from_names(names.iter().copied()), register));
                }
            }
            names.pop();
        }
        Some(())
    }
}

impl Test {
    /// `None` if an operator fails.
    fn passes(&self, registers: &[Value], scope: &Scope<'_>) -> Option<bool> {
        Some(match self {
            Self::All(tests) | Self::Any(tests) => {
                let decisive = matches!(self, Self::Any(_));
                for test in tests {
                    if test.passes(registers, scope)? == decisive {
                        return Some(decisive);
                    }
                }
                !decisive
            }
            Self::Not(test) => !test.passes(registers, scope)?,
            Self::Register(register, predicate) => predicate.accepts(registers[*register].as_ref()),
            Self::Expr(expr) => is_true(expr.evaluate(scope).ok()?.as_ref()),
        })
    }
}
