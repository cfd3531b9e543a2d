//! Applies an operator to vectors.

use std::rc::Rc;

use sonde_model::Kind;

use super::kernel::{self, Operand};
use super::{Cells, CellsBuilder, Codes, Runs, Vector, loops};
use crate::error::Result;
use crate::expression::Operator;
use crate::value::{Scalar, Value};

impl Vector {
    /// What the operator gives for each of `len` rows. It fails if any row would.
    pub fn call(operator: &Operator, arguments: &[Self], len: usize) -> Result<Self> {
        if len == 0 {
            return Ok(Self::Constant(Scalar::Missing));
        }
        let mut call = RowCall::new(operator, arguments);
        match call.varying[..] {
            [] => return call.at(0).map(Self::Constant),
            [only] if !matches!(arguments[only], Self::Cells(_)) => {
                return call.for_distinct(&arguments[only], len);
            }
            _ => {}
        }
        let logical = match operator.name {
            "$and" | "$or" | "$not" => Some(combine_truths(operator.name, arguments, len)),
            "$cond" | "$switch" => choose(arguments, len),
            _ => None,
        };
        if let Some(results) = logical {
            return Ok(results);
        } else if let Some(results) = call.by_kernel(len)? {
            return Ok(results);
        }
        match call.varying[..] {
            [only] => call.for_distinct(&Self::Codes(arguments[only].to_codes(len)), len),
            _ => (0..len).map(|row| call.at(row)).collect::<Result<_>>().map(Self::of_scalars),
        }
    }
}

/// Applies an operator to one row after another.
struct RowCall<'a> {
    operator: &'a Operator,
    arguments: &'a [Vector],
    /// The positions of the arguments that are no constants.
    varying: Vec<usize>,
    values: Vec<Value>,
}

impl<'a> RowCall<'a> {
    fn new(operator: &'a Operator, arguments: &'a [Vector]) -> Self {
        let is_varying = |&at: &usize| !matches!(arguments[at], Vector::Constant(_));
        let varying = (0..arguments.len()).filter(is_varying).collect();
        let values = arguments.iter().map(|argument| argument.get(0).value()).collect();
        Self { operator, arguments, varying, values }
    }

    fn at(&mut self, row: usize) -> Result<Scalar> {
        self.varying.iter().for_each(|&at| self.values[at] = self.arguments[at].get(row).value());
        self.operator.apply(&self.values).map(Scalar::from)
    }

    /// For the one argument that varies, given as runs or codes.
    fn for_distinct(&mut self, argument: &Vector, len: usize) -> Result<Vector> {
        if let Vector::Runs(Runs { values, runs }) = argument {
            let values = self.map(values, runs.iter().map(|run| run.code as usize))?;
            return Ok(Vector::Runs(Runs { values, runs: runs.clone() }));
        }
        let Codes { values, codes } = argument.to_codes(len);
        let values = self.map(&values, codes.iter().map(|&code| code as usize))?;
        Ok(Vector::Codes(Codes { values, codes }))
    }

    /// The result for each value. One that is not among the `used` must not fail the call.
    fn map(
        &mut self,
        values: &[Scalar],
        used: impl Iterator<Item = usize>,
    ) -> Result<Rc<Vec<Scalar>>> {
        /// Finding which values are used takes longer than trying this many.
        const FEW: usize = 16;
        let mut apply = |value: &Scalar| {
            self.values[self.varying[0]] = value.value();
            self.operator.apply(&self.values).map(Scalar::from)
        };
        if values.len() <= FEW
            && let Ok(results) = values.iter().map(&mut apply).collect()
        {
            return Ok(Rc::new(results));
        }
        let mut results = vec![None; values.len()];
        for code in used {
            if results[code].is_none() {
                results[code] = Some(apply(&values[code])?);
            }
        }
        // A used result stands in for the rest, so that they bring in no other type.
        let stand_in = results.iter().flatten().find(|it| !matches!(it, Scalar::Boxed(_)));
        let stand_in = stand_in.cloned().unwrap_or_default();
        Ok(Rc::new(results.into_iter().map(|it| it.unwrap_or_else(|| stand_in.clone())).collect()))
    }

    /// Runs the operator's kernel on the cells, and the operator itself on their exceptions.
    fn by_kernel(&mut self, len: usize) -> Result<Option<Vector>> {
        let cells = self.varying.iter().map(|&at| self.arguments[at].to_cells(len));
        let Some(cells) = cells.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let mut varying = cells.iter();
        let operands = self.arguments.iter().filter_map(|argument| match argument {
            Vector::Constant(value) => Some(Operand::Constant(value)),
            _ => varying.next().map(|it| Operand::Cells(it.kind, &it.cells)),
        });
        let Some((kind, mut results)) =
            kernel::apply(self.operator, &Vec::from_iter(operands), len)
        else {
            return Ok(None);
        };
        let mut rows =
            Vec::from_iter(cells.iter().flat_map(|it| it.exceptions.iter().map(|it| it.0)));
        rows.sort();
        rows.dedup();
        let mut exceptions = Vec::new();
        let mut last: Option<(&Scalar, Scalar)> = None;
        for (nth, row) in rows.into_iter().enumerate() {
            // With one varying argument, the same exception gives the same result.
            let only = if let [only] = &cells[..] { Some(&only.exceptions[nth].1) } else { None };
            let result = match last.take().filter(|last| only.is_some_and(|it| it.is_same(last.0)))
            {
                Some((_, result)) => result,
                None => self.at(row as usize)?,
            };
            last = only.map(|value| (value, result.clone()));
            match result {
                Scalar::Cell(own, cell) if own == kind => results[row as usize] = cell,
                other => exceptions.push((row, other)),
            }
        }
        Ok(Some(Vector::Cells(Cells {
            kind,
            cells: results.into(),
            exceptions: exceptions.into(),
        })))
    }
}

fn combine_truths(operator: &str, arguments: &[Vector], len: usize) -> Vector {
    let mut all = vec![operator != "$or"; len];
    for argument in arguments {
        let pairs = all.iter_mut().zip(argument.truths(len));
        match operator {
            "$and" => pairs.for_each(|(all, one)| *all &= one),
            "$or" => pairs.for_each(|(any, one)| *any |= one),
            _ => pairs.for_each(|(opposite, one)| *opposite = !one),
        }
    }
    Vector::of_cells(Kind::Bool, all.into_iter().map(i64::from).collect())
}

/// For pairs of a condition and its result, and then a default. `None` if there is no default.
fn choose(arguments: &[Vector], len: usize) -> Option<Vector> {
    let (pairs, [default]) = arguments.as_chunks::<2>() else { return None };
    let mut chosen = vec![pairs.len() as i64; len];
    for (branch, [condition, _]) in pairs.iter().enumerate().rev() {
        for (choice, holds) in chosen.iter_mut().zip(condition.truths(len)) {
            *choice = if holds { branch as i64 } else { *choice };
        }
    }
    let results = Vec::from_iter(pairs.iter().map(|pair| &pair[1]).chain([default]));
    let Some(varying) = results.iter().find(|it| !matches!(it, Vector::Constant(_))) else {
        return Some(Vector::of_codes(
            results.iter().map(|it| it.get(0).into_owned()).collect(),
            chosen,
        ));
    };
    let kind = varying.to_cells(len)?.kind;
    let regular = |result: &&Vector| {
        let is_of_kind = |cells: &Cells| cells.kind == kind && cells.exceptions.is_empty();
        result.to_cells(len).filter(is_of_kind).map(|it| it.cells)
    };
    let regular = Vec::from_iter(results.iter().map(regular));
    if let [Some(first), Some(second)] = &regular[..] {
        let difference = loops::zip(first, second, |a, b| a ^ b);
        let changes = loops::zip(&difference, &chosen, |bits, choice| bits & -choice);
        return Some(Vector::of_cells(kind, loops::zip(first, &changes, |a, b| a ^ b)));
    }
    let mut cells = CellsBuilder::new(kind, len);
    for (row, choice) in chosen.into_iter().enumerate() {
        cells.push(match &regular[choice as usize] {
            Some(own) => Scalar::Cell(kind, own[row]),
            None => results[choice as usize].get(row).into_owned(),
        });
    }
    Some(cells.finish())
}
