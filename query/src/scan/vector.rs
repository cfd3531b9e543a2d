//! Evaluates an expression on decoded columns, for many rows at once.

use bson::DateTime;
use foldhash::HashMap;
use sonde_model::{Batch, Dictionary, Kind, TimeRange, key};

use super::bounds;
use super::layout::{Layouts, Paths, Role};
use crate::error::Result;
use crate::expression::{Arithmetic, Expr, Operator, Scope, Shortcut};
use crate::plan::whole_buckets;
use crate::stage::StageContext;
use crate::value::{FieldPath, Number, Scalar, Value, millis};

/// Neighbouring dates that are tried together: few enough to fall within one step, mostly.
const DATES_AT_ONCE: usize = 32;

/// How many rows to evaluate an expression for at once, so that their values take little memory.
pub(super) fn rows_at_once(expr: &Expr) -> usize {
    match expr {
        // These can build a large value from a small reading.
        Expr::Binding(_) | Expr::Call(Operator { name: "$range", .. }, _) => 8,
        _ => expr.children().into_iter().map(rows_at_once).min().unwrap_or(2_048),
    }
}

/// An expression's values for some rows of a batch.
pub(super) enum Vector<'a> {
    Constant(Value),
    /// Of one kind that needs no dictionary.
    Cells(Kind, Vec<i64>),
    /// Indexes into a column's dictionary, or for a device field into the batch's devices.
    Codes(Kind, Vec<i64>, &'a Dictionary),
    Mixed(Vec<Scalar>),
}

/// A decoded batch, with the layout of the paths that the query names.
pub(super) struct Columns<'a> {
    pub batch: Batch,
    pub layouts: Layouts<'a>,
    pub host: &'a dyn StageContext,
}

impl<'a> Columns<'a> {
    pub fn new(batch: Batch, paths: &Paths<'a>, host: &'a dyn StageContext) -> Self {
        let filled = batch.columns.iter().enumerate().filter(|(_, column)| column.is_summarised());
        let layouts = Layouts::new(paths, filled.map(|(at, column)| (at, &column.field)));
        Self { batch, layouts, host }
    }

    pub fn evaluate(&self, expr: &Expr, rows: &[u32]) -> Result<Vector<'_>> {
        let row_wise = || {
            let evaluate = |&row: &u32| {
                let document = self.batch.document(row as usize);
                expr.evaluate(&Scope::cancellable(&document, &|| self.host.check())?)
                    .map(Scalar::from)
            };
            rows.iter().map(evaluate).collect::<Result<_>>().map(Vector::Mixed)
        };
        match expr {
            Expr::Constant(value) => Ok(Vector::Constant(value.clone())),
            Expr::Field(path) => Ok(self.field(path, rows)),
            Expr::Call(operator, arguments) => {
                if let Some(values) = self.by_bucket(expr, rows) {
                    return Ok(values);
                }
                let arguments = arguments.iter().map(|a| self.evaluate(a, rows));
                match arguments.collect::<Result<Vec<_>>>() {
                    // The argument may have failed only where the operator would not look at it.
                    Err(_) if operator.is_lazy() => row_wise(),
                    arguments => Vector::call(operator, &arguments?, rows.len()),
                }
            }
            _ => row_wise(),
        }
    }

    /// For an expression of the time alone that is constant over each of the rows' buckets.
    fn by_bucket(&self, expr: &Expr, rows: &[u32]) -> Option<Vector<'_>> {
        let batch = &self.batch;
        let is_time = |path: &FieldPath| self.layouts.get(path).role == Role::Time;
        let mut by_start = HashMap::default();
        let mut values = Vec::new();
        while let Some(&row) = rows.get(values.len()) {
            let first = batch.time[row as usize];
            let bucket = whole_buckets(TimeRange { first, last: first });
            let value = by_start.entry(bucket.first);
            let value =
                value.or_insert_with(|| bounds::throughout(expr, bucket, is_time)).as_ref()?;
            let is_within =
                |&&row: &&u32| (bucket.first..=bucket.last).contains(&batch.time[row as usize]);
            let count = rows[values.len()..].iter().take_while(is_within).count();
            values.resize(values.len() + count, value.clone());
        }
        Some(Vector::compact(values))
    }

    pub fn field(&self, path: &FieldPath, rows: &[u32]) -> Vector<'_> {
        let batch = &self.batch;
        let layout = self.layouts.get(path);
        let rows = rows.iter().map(|&row| row as usize);
        match (layout.role, &layout.exact[..], layout.nested.is_empty()) {
            (Role::Time, ..) => {
                return Vector::Cells(
                    Kind::Date,
                    rows.map(|row| millis(batch.time[row])).collect(),
                );
            }
            (Role::Device(index), [], true) => {
                let codes = rows.map(|row| batch.device[row].into()).collect();
                return Vector::Codes(Kind::Device(index), codes, &batch.devices);
            }
            (Role::Ordinary, [], true) => return Vector::Constant(None),
            (_, &[only], _) if batch.columns[only].cells.len() == batch.len() => {
                let column = &batch.columns[only];
                let (kind, cells) =
                    (column.field.kind, rows.map(|row| column.cells[row]).collect());
                return match kind.has_dictionary() {
                    _ if kind == Kind::Missing => Vector::Constant(None),
                    true => Vector::Codes(kind, cells, &column.dictionary),
                    false => Vector::Cells(kind, cells),
                };
            }
            _ => {}
        }
        let value = |row: usize| {
            let has = |&at: &usize| Some((&batch.columns[at], batch.columns[at].cell(row)?));
            let is_nested = || layout.nested.iter().find_map(has).is_some();
            match layout.exact.iter().find_map(has) {
                Some((column, _)) if column.field.kind.has_dictionary() => column.value(row).into(),
                Some((column, _)) if column.field.kind == Kind::Missing => Scalar::Missing,
                Some((column, cell)) => Scalar::Cell(column.field.kind, cell),
                None if layout.role == Role::Ordinary && !is_nested() => Scalar::Missing,
                None => path.value(&batch.document(row)).into(),
            }
        };
        Vector::compact(rows.map(value).collect())
    }
}

impl Vector<'_> {
    #[inline]
    pub fn get(&self, at: usize) -> Value {
        match self {
            Self::Constant(value) => value.clone(),
            Self::Cells(kind, cells) => Scalar::Cell(*kind, cells[at]).value(),
            Self::Codes(Kind::Device(index), codes, devices) => {
                key::value_at(devices.get(codes[at] as u32), (*index).into())
            }
            Self::Codes(kind, codes, dictionary) => kind.value(codes[at], dictionary),
            Self::Mixed(values) => values[at].value(),
        }
    }

    /// Flags the values that differ from the one before.
    pub fn mark_changes(&self, changed: &mut [bool]) {
        let flags = changed.iter_mut().skip(1);
        match self {
            Self::Constant(_) => {}
            Self::Cells(_, cells) | Self::Codes(_, cells, _) => {
                flags.zip(cells.windows(2)).for_each(|(flag, pair)| *flag |= pair[0] != pair[1]);
            }
            Self::Mixed(values) => {
                flags.zip(values.windows(2)).for_each(|(flag, p)| *flag |= !p[0].is_same(&p[1]));
            }
        }
    }

    fn compact(values: Vec<Scalar>) -> Self {
        let Some(&Scalar::Cell(kind, _)) = values.first() else { return Self::Mixed(values) };
        let cells = values.iter().map(|value| match *value {
            Scalar::Cell(same, cell) if same == kind => Some(cell),
            _ => None,
        });
        cells.collect::<Option<_>>().map_or(Self::Mixed(values), |cells| Self::Cells(kind, cells))
    }

    fn call(operator: &Operator, arguments: &[Self], len: usize) -> Result<Self> {
        let is_constant = |vector: &Self| matches!(vector, Self::Constant(_));
        match (operator.shortcut, arguments) {
            _ if len == 0 => return Ok(Self::Constant(None)),
            (Shortcut::Doubles(operation), _) => {
                if let Some(cells) = fold_doubles(operation, arguments, len) {
                    return Ok(Self::Cells(Kind::Double, cells));
                }
            }
            (_, [Self::Cells(Kind::Date, dates), rest @ ..]) if rest.iter().all(is_constant) => {
                return map_dates(operator, dates, arguments).map(Self::compact);
            }
            _ => {}
        }
        let mut values: Vec<Value> = arguments.iter().map(|argument| argument.get(0)).collect();
        let apply = |at| {
            let varying = values.iter_mut().zip(arguments).filter(|(_, a)| !is_constant(a));
            varying.for_each(|(value, argument)| *value = argument.get(at));
            operator.apply(&values).map(Scalar::from)
        };
        (0..len).map(apply).collect::<Result<_>>().map(Self::compact)
    }

    fn is_doubles(&self) -> bool {
        matches!(self, Self::Cells(Kind::Double, _) | Self::Constant(Some(bson::Bson::Double(_))))
    }

    /// `None` unless every value is an integer or a double.
    fn to_doubles(&self, len: usize) -> Option<Vec<f64>> {
        match self {
            Self::Constant(value) => match Number::of(value.as_ref()?)? {
                Number::Decimal(_) => None,
                number => Some(vec![number.to_double(); len]),
            },
            Self::Cells(Kind::Double, cells) => {
                Some(cells.iter().map(|&cell| f64::from_bits(cell as u64)).collect())
            }
            Self::Cells(Kind::Int32 | Kind::Int64, cells) => {
                Some(cells.iter().map(|&cell| cell as f64).collect())
            }
            Self::Mixed(values) => {
                let number = |value: &Scalar| match *value {
                    Scalar::Cell(Kind::Double, cell) => Some(f64::from_bits(cell as u64)),
                    Scalar::Cell(Kind::Int32 | Kind::Int64, cell) => Some(cell as f64),
                    _ => None,
                };
                values.iter().map(number).collect()
            }
            _ => None,
        }
    }
}

/// `None` if some step would not be in doubles, or would fail.
fn fold_doubles(operation: Arithmetic, arguments: &[Vector<'_>], len: usize) -> Option<Vec<i64>> {
    if operation != Arithmetic::Divide && !arguments.iter().take(2).any(Vector::is_doubles) {
        return None;
    }
    let (first, rest) = arguments.split_first()?;
    let mut results = first.to_doubles(len)?;
    for argument in rest {
        let operands = argument.to_doubles(len)?;
        let pairs = results.iter_mut().zip(&operands);
        match operation {
            Arithmetic::Add => pairs.for_each(|(a, b)| *a += b),
            Arithmetic::Subtract => pairs.for_each(|(a, b)| *a -= b),
            Arithmetic::Multiply => pairs.for_each(|(a, b)| *a *= b),
            Arithmetic::Divide if operands.contains(&0.0) => return None,
            Arithmetic::Divide => pairs.for_each(|(a, b)| *a /= b),
        }
    }
    Some(results.into_iter().map(|result| result.to_bits() as i64).collect())
}

/// Applies an operator to each date, but only once to neighbours between which it is constant.
fn map_dates(operator: &Operator, dates: &[i64], arguments: &[Vector<'_>]) -> Result<Vec<Scalar>> {
    let mut values: Vec<Value> = arguments.iter().map(|argument| argument.get(0)).collect();
    let date = |millis| Some(DateTime::from_millis(millis).into());
    let mut results = Vec::with_capacity(dates.len());
    for near in dates.chunks(DATES_AT_ONCE) {
        let (min, max) = near.iter().fold((i64::MAX, i64::MIN), |(a, b), &d| (a.min(d), b.max(d)));
        values[0] = date(min);
        if operator.is_constant_between(&values, DateTime::from_millis(max)) {
            results.resize(results.len() + near.len(), operator.apply(&values)?.into());
            continue;
        }
        for &millis in near {
            values[0] = date(millis);
            results.push(operator.apply(&values)?.into());
        }
    }
    Ok(results)
}
