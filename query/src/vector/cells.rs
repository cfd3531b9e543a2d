//! Values that are nearly all of one type.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use sonde_model::Kind;

use super::{Codes, Run, Runs, Vector, loops};
use crate::value::Scalar;

#[derive(Clone)]
pub struct Cells {
    /// It needs no dictionary.
    pub kind: Kind,
    /// One for each row. That of an exception is a stand-in, like the cells around it.
    pub cells: Rc<Vec<i64>>,
    /// The rows that have a value of another type, or none, ascending.
    pub exceptions: Rc<Vec<(u32, Scalar)>>,
}

impl Cells {
    #[inline]
    pub fn get(&self, row: usize) -> Cow<'_, Scalar> {
        match self.exceptions.binary_search_by_key(&row, |it| it.0 as usize) {
            Ok(at) => Cow::Borrowed(&self.exceptions[at].1),
            Err(_) => Cow::Owned(Scalar::Cell(self.kind, self.cells[row])),
        }
    }

    pub fn exceptions_in(&self, rows: Range<usize>) -> &[(u32, Scalar)] {
        let reach = |row: usize| self.exceptions.partition_point(|it| (it.0 as usize) < row);
        &self.exceptions[reach(rows.start)..reach(rows.end)]
    }

    pub(super) fn select(&self, rows: &[u32]) -> Self {
        let (mut exceptions, mut at) = (Vec::new(), 0);
        for (row, value) in self.exceptions.iter() {
            at += rows[at..].iter().take_while(|&other| other < row).count();
            if rows.get(at) == Some(row) {
                exceptions.push((at as u32, value.clone()));
            }
        }
        let cells = loops::gather(&self.cells, rows).into();
        Self { kind: self.kind, cells, exceptions: exceptions.into() }
    }

    pub(super) fn permute(&self, places: &[u32]) -> Self {
        let moved = self.exceptions.iter().map(|(row, it)| (places[*row as usize], it.clone()));
        let mut exceptions = Vec::from_iter(moved);
        exceptions.sort_by_key(|it| it.0);
        let cells = loops::scatter(&self.cells, places).into();
        Self { kind: self.kind, cells, exceptions: exceptions.into() }
    }

    /// A flag for each row, from one test of cells and one of exceptions.
    pub fn flags(
        &self,
        of_cell: impl Fn(i64) -> bool,
        of_other: impl Fn(&Scalar) -> bool,
    ) -> Vec<bool> {
        let mut flags = loops::map(&self.cells, of_cell);
        self.exceptions.iter().for_each(|(row, value)| flags[*row as usize] = of_other(value));
        flags
    }

    /// The cells that are no exceptions, and what is left of `runs` among them.
    pub fn without_exceptions(&self, runs: &[Run]) -> (Vec<i64>, Vec<Run>) {
        let rows = loops::rows(&self.flags(|_| true, |_| false));
        (loops::gather(&self.cells, &rows), Run::select(runs, &rows))
    }

    /// The rows of each run that may be among its first `count` when sorted by these values.
    pub fn contenders(&self, runs: &[Run], count: usize, descending: bool) -> Vec<u32> {
        let mut keys = loops::sort_keys(&self.cells, self.kind, descending);
        // An exception may sort anywhere, so it is kept and displaces no other.
        self.exceptions.iter().for_each(|(row, _)| keys[*row as usize] = i64::MAX);
        let mut flags = Vec::with_capacity(keys.len());
        for (_, rows) in Run::ranges(runs) {
            let cutoff = loops::cutoff(&keys[rows.clone()], count);
            flags.extend(keys[rows].iter().map(|&key| key <= cutoff));
        }
        self.exceptions.iter().for_each(|(row, _)| flags[*row as usize] = true);
        loops::rows(&flags)
    }
}

/// Makes a vector a row at a time, given the type that most rows will have.
pub struct CellsBuilder {
    kind: Kind,
    cells: Vec<i64>,
    exceptions: Vec<(u32, Scalar)>,
}

impl CellsBuilder {
    pub fn new(kind: Kind, capacity: usize) -> Self {
        Self { kind, cells: Vec::with_capacity(capacity), exceptions: Vec::new() }
    }

    #[inline(always)]
    pub fn push(&mut self, value: Scalar) {
        match value {
            Scalar::Cell(kind, cell) if kind == self.kind => self.cells.push(cell),
            other => self.push_exception(other),
        }
    }

    fn push_exception(&mut self, value: Scalar) {
        self.exceptions.push((self.cells.len() as u32, value));
        // One suits a divisor and a square root alike.
        let one = if self.kind == Kind::Double { 1f64.to_bits() as i64 } else { 1 };
        self.cells.push(self.cells.last().copied().unwrap_or(one));
    }

    /// Adds some rows of cells of the same kind.
    pub fn extend(&mut self, other: &Cells, rows: Range<usize>) {
        let moved = |row: u32| (row as usize - rows.start + self.cells.len()) as u32;
        let exceptions = other.exceptions_in(rows.clone()).iter();
        self.exceptions.extend(exceptions.map(|(row, value)| (moved(*row), value.clone())));
        self.cells.extend_from_slice(&other.cells[rows]);
    }

    pub fn into_cells(self) -> Cells {
        Cells { kind: self.kind, cells: self.cells.into(), exceptions: self.exceptions.into() }
    }

    pub fn finish(self) -> Vector {
        Vector::Cells(self.into_cells())
    }
}

/// The kind of cell that is commonest in a sample of some values, apart from null.
pub(super) fn usual_kind(values: &[Scalar]) -> Option<Kind> {
    let count = |kind: &Kind| {
        let sample = values.iter().step_by((values.len() / 32) | 1);
        sample.filter(|it| matches!(it, Scalar::Cell(own, _) if own == kind)).count()
    };
    let kinds = [Kind::Bool, Kind::Date, Kind::Int64, Kind::Int32, Kind::Double];
    kinds.into_iter().max_by_key(count).filter(|kind| count(kind) > 0)
}

impl Vector {
    /// Its `len` values as cells. `None` if hardly any is one.
    pub fn to_cells(&self, len: usize) -> Option<Cells> {
        let kind = match self {
            Self::Cells(cells) => cells.kind,
            Self::Constant(value) => usual_kind(std::slice::from_ref(value))?,
            Self::Codes(Codes { values, .. }) | Self::Runs(Runs { values, .. }) => {
                usual_kind(values)?
            }
        };
        Some(self.cells_of_kind(kind, len))
    }

    /// Its `len` values as cells of one kind, with exceptions for the rest.
    pub(super) fn cells_of_kind(&self, kind: Kind, len: usize) -> Cells {
        let cell = |value: &Scalar| match *value {
            Scalar::Cell(own, cell) if own == kind => Some(cell),
            _ => None,
        };
        let table = |values: &[Scalar]| values.iter().map(cell).collect::<Option<Vec<_>>>();
        let cells = match self {
            Self::Cells(cells) if cells.kind == kind => return cells.clone(),
            Self::Cells(_) => None,
            Self::Constant(value) => cell(value).map(|cell| vec![cell; len]),
            Self::Codes(it) => table(&it.values).map(|table| loops::look_up(&table, &it.codes)),
            Self::Runs(it) => table(&it.values).map(|table| Run::expand(&it.runs, |at| table[at])),
        };
        if let Some(cells) = cells {
            return Cells { kind, cells: cells.into(), exceptions: Rc::default() };
        }
        let mut cells = CellsBuilder::new(kind, len);
        self.to_scalars(len).into_iter().for_each(|value| cells.push(value));
        cells.into_cells()
    }

    /// The memory that [`Self::to_scalars`] would take for text and other large values.
    pub fn boxed_bytes(&self, len: usize) -> usize {
        let Self::Cells(cells) = self else {
            let Codes { values, codes } = self.to_codes(len);
            let sizes = Vec::from_iter(values.iter().map(Scalar::heap_bytes));
            return codes.iter().map(|&code| sizes[code as usize]).sum();
        };
        cells.exceptions.iter().map(|it| it.1.heap_bytes()).sum()
    }

    /// The value of each of its `len` rows.
    pub fn to_scalars(&self, len: usize) -> Vec<Scalar> {
        let Self::Cells(Cells { kind, cells, exceptions }) = self else {
            let Codes { values, codes } = self.to_codes(len);
            return codes.iter().map(|&code| values[code as usize].clone()).collect();
        };
        let mut all = Vec::from_iter(cells.iter().map(|&cell| Scalar::Cell(*kind, cell)));
        exceptions.iter().for_each(|(row, value)| all[*row as usize] = value.clone());
        all
    }
}
