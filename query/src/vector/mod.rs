//! An expression's values for many rows, and operators on them.
//!
//! A [`Vector`] has one of four forms, and an operator does the least work that the form allows:
//!
//! | Form | Holds | An operator is applied |
//! |---|---|---|
//! | `Constant` | A constant, or a field that no row has | Once |
//! | `Runs` | A device field, or a calendar key | Once for each distinct value |
//! | `Codes` | Text | Once for each distinct value |
//! | `Cells` | Numbers, dates or booleans of one type | In a loop of vector instructions, if `kernel` has one |
//!
//! Rows of another type are *exceptions* to their cells, and the operator itself is applied to each
//! of them. So `{$multiply: ["$t", 2]}` goes as follows, and gives what it would row by row:
//!
//! ```text
//! t           21.5   null   22     23.5
//! cells       21.5   21.5   21.5   23.5     exceptions: row 1 is null, row 2 is the int 22
//! product     43.0   43.0   43.0   47.0     exceptions: row 1 is null, row 2 is the int 44
//! ```

mod call;
mod cells;
mod encode;
mod kernel;
pub mod loops;
mod predicate;

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use sonde_model::Kind;

pub use cells::{Cells, CellsBuilder};
pub use kernel::has_kernel;

use crate::value::{Scalar, is_true};

#[derive(Clone)]
pub enum Vector {
    Constant(Scalar),
    Cells(Cells),
    Codes(Codes),
    Runs(Runs),
}

/// An index into `values` for each row. Some of the values may be unused, or equal.
#[derive(Clone)]
pub struct Codes {
    pub values: Rc<Vec<Scalar>>,
    pub codes: Rc<Vec<i64>>,
}

/// The same with one index for each run of neighbouring rows.
#[derive(Clone)]
pub struct Runs {
    pub values: Rc<Vec<Scalar>>,
    pub runs: Rc<Vec<Run>>,
}

/// The rows from the end of the run before, up to `end`. There is at least one.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub end: u32,
    pub code: u32,
}

impl Run {
    /// Each run's code and rows.
    #[inline]
    pub fn ranges(runs: &[Self]) -> impl Iterator<Item = (usize, Range<usize>)> + '_ {
        let mut start = 0;
        runs.iter().map(move |run| {
            (run.code as usize, std::mem::replace(&mut start, run.end as usize)..run.end as usize)
        })
    }

    /// The code of the run that holds a row.
    #[inline]
    pub fn code_at(runs: &[Self], row: usize) -> u32 {
        runs[runs.partition_point(|run| run.end as usize <= row)].code
    }

    /// Adds rows up to `end`, to the last run if that has the same code.
    #[inline]
    pub fn push(runs: &mut Vec<Self>, end: usize, code: u32) {
        match runs.last_mut() {
            Some(last) if last.code == code => last.end = end as u32,
            _ => runs.push(Self { end: end as u32, code }),
        }
    }

    /// What is left of some runs among the ascending `rows`.
    pub fn select(runs: &[Self], rows: &[u32]) -> Vec<Self> {
        let (mut left, mut taken) = (Vec::new(), 0);
        for (run, (_, range)) in runs.iter().zip(Self::ranges(runs)) {
            let most = rows.len().min(taken + range.len());
            let count = rows[taken..most].partition_point(|&row| row < run.end);
            if count > 0 {
                taken += count;
                left.push(Self { end: taken as u32, code: run.code });
            }
        }
        left
    }

    /// A value for each row, given one for each code.
    pub fn expand<T: Copy>(runs: &[Self], value: impl Fn(usize) -> T) -> Vec<T> {
        let mut all = Vec::with_capacity(runs.last().map_or(0, |run| run.end as usize));
        runs.iter().for_each(|run| all.resize(run.end as usize, value(run.code as usize)));
        all
    }
}

impl Vector {
    pub fn of_cells(kind: Kind, cells: Vec<i64>) -> Self {
        Self::Cells(Cells { kind, cells: cells.into(), exceptions: Rc::default() })
    }

    pub fn of_codes(values: Vec<Scalar>, codes: Vec<i64>) -> Self {
        Self::Codes(Codes { values: values.into(), codes: codes.into() })
    }

    pub fn of_runs(values: Vec<Scalar>, runs: Vec<Run>) -> Self {
        Self::Runs(Runs { values: values.into(), runs: runs.into() })
    }

    /// From a value for each row.
    pub fn of_scalars(values: Vec<Scalar>) -> Self {
        let Some(kind) = cells::usual_kind(&values) else {
            let codes = (0..values.len() as i64).collect();
            return Self::of_codes(values, codes);
        };
        let mut cells = CellsBuilder::new(kind, values.len());
        values.into_iter().for_each(|value| cells.push(value));
        cells.finish()
    }

    #[inline]
    pub fn get(&self, row: usize) -> Cow<'_, Scalar> {
        Cow::Borrowed(match self {
            Self::Constant(value) => value,
            Self::Cells(cells) => return cells.get(row),
            Self::Codes(Codes { values, codes }) => &values[codes[row] as usize],
            Self::Runs(Runs { values, runs }) => &values[Run::code_at(runs, row) as usize],
        })
    }

    /// The values of the ascending `rows`.
    #[must_use]
    pub fn select(&self, rows: &[u32]) -> Self {
        match self {
            Self::Constant(_) => self.clone(),
            Self::Cells(cells) => Self::Cells(cells.select(rows)),
            Self::Codes(Codes { values, codes }) => Self::Codes(Codes {
                values: values.clone(),
                codes: loops::gather(codes, rows).into(),
            }),
            Self::Runs(Runs { values, runs }) => {
                Self::Runs(Runs { values: values.clone(), runs: Run::select(runs, rows).into() })
            }
        }
    }

    /// Moves each row to its place in `places`.
    #[must_use]
    pub fn permute(&self, places: &[u32]) -> Self {
        match self {
            Self::Constant(_) => self.clone(),
            Self::Cells(cells) => Self::Cells(cells.permute(places)),
            Self::Codes(_) | Self::Runs(_) => {
                let Codes { values, codes } = self.to_codes(places.len());
                Self::Codes(Codes { values, codes: loops::scatter(&codes, places).into() })
            }
        }
    }

    /// Ranges of some vectors, end to end. Each piece has the index of its vector.
    pub fn join(vectors: &[(Self, usize)], pieces: &[(usize, Range<usize>)]) -> Self {
        let len = pieces.iter().map(|piece| piece.1.len()).sum();
        let kind = vectors.iter().find_map(|(vector, _)| match vector {
            Self::Cells(cells) => Some(cells.kind),
            _ => None,
        });
        if let Some(kind) = kind {
            let parts =
                Vec::from_iter(vectors.iter().map(|(it, len)| it.cells_of_kind(kind, *len)));
            let mut joined = CellsBuilder::new(kind, len);
            pieces.iter().for_each(|(part, rows)| joined.extend(&parts[*part], rows.clone()));
            return joined.finish();
        }
        let (mut values, mut parts) = (Vec::new(), Vec::new());
        for (vector, len) in vectors {
            let part = vector.to_codes(*len);
            parts.push((values.len() as i64, part.codes));
            values.extend_from_slice(&part.values);
        }
        let mut codes = Vec::with_capacity(len);
        for (part, rows) in pieces {
            let (first, own) = &parts[*part];
            codes.extend(own[rows.clone()].iter().map(|code| first + code));
        }
        Self::of_codes(values, codes)
    }

    /// For each of `len` rows, what `test` says of its value. It is asked once for a repeated value.
    pub fn flags(&self, len: usize, test: impl Fn(&Scalar) -> bool) -> Vec<bool> {
        let each = |values: &[Scalar]| Vec::from_iter(values.iter().map(&test));
        match self {
            Self::Constant(value) => vec![test(value); len],
            Self::Runs(Runs { values, runs }) => {
                let passes = each(values);
                Run::expand(runs, |code| passes[code])
            }
            Self::Codes(_) | Self::Cells(_) => {
                let Codes { values, codes } = self.to_codes(len);
                loops::look_up(&each(&values), &codes)
            }
        }
    }

    /// Whether each of `len` rows counts as true.
    pub fn truths(&self, len: usize) -> Vec<bool> {
        let is_true = |value: &Scalar| value.with(is_true);
        match self {
            Self::Cells(cells) if matches!(cells.kind, Kind::Bool | Kind::Int32 | Kind::Int64) => {
                cells.flags(|cell| cell != 0, is_true)
            }
            _ => self.flags(len, is_true),
        }
    }
}
