//! Numbers a vector's distinct values, so that each is grouped or computed once.

use std::rc::Rc;

use foldhash::HashMap;
use sonde_model::{Kind, cell_to_f64};

use super::{Cells, Codes, Run, Runs, Vector, loops};
use crate::value::Scalar;

/// Adding this to a small double leaves it, rounded, in the low bits.
const SHIFTER: f64 = (3u64 << 51) as f64;

impl Vector {
    /// Its `len` values as codes.
    pub fn to_codes(&self, len: usize) -> Codes {
        match self {
            Self::Constant(value) => {
                Codes { values: vec![value.clone()].into(), codes: vec![0; len].into() }
            }
            Self::Cells(cells) => encode(cells),
            Self::Codes(codes) => codes.clone(),
            Self::Runs(Runs { values, runs }) => Codes {
                values: values.clone(),
                codes: Run::expand(runs, |code| code as i64).into(),
            },
        }
    }
}

impl Codes {
    pub fn to_runs(&self) -> Runs {
        let ends = loops::run_ends(&self.codes).into_iter();
        let runs =
            Vec::from_iter(ends.map(|end| Run { end, code: self.codes[end as usize - 1] as u32 }));
        Runs { values: self.values.clone(), runs: runs.into() }
    }
}

fn encode(Cells { kind, cells, exceptions }: &Cells) -> Codes {
    let (mut values, mut codes) = by_offset(*kind, cells).unwrap_or_else(|| by_hash(*kind, cells));
    let regular = values.len();
    for (row, value) in exceptions.iter() {
        // Exceptions are mostly the same few values: missing, null or zero.
        let mut recent = (regular..values.len()).rev().take(4);
        let code = recent.find(|&code| values[code].is_same(value)).unwrap_or_else(|| {
            values.push(value.clone());
            values.len() - 1
        });
        codes[*row as usize] = code as i64;
    }
    Codes { values: Rc::new(values), codes: Rc::new(codes) }
}

/// For whole numbers within a short range, whose code is their distance from the least.
fn by_offset(kind: Kind, cells: &[i64]) -> Option<(Vec<Scalar>, Vec<i64>)> {
    let is_short = |(least, most): &(i64, i64)| most.abs_diff(*least) <= cells.len() as u64 / 8 + 1;
    if kind != Kind::Double {
        let (least, most) = Some(loops::range(cells, |cell| cell)).filter(is_short)?;
        let values = (least..=most).map(|cell| Scalar::Cell(kind, cell)).collect();
        return Some((values, loops::map(cells, |cell| cell - least)));
    }
    let zero = SHIFTER.to_bits() as i64;
    let whole = move |cell| ((cell_to_f64(cell) + SHIFTER).to_bits() as i64).wrapping_sub(zero);
    let is_whole = |cell| (cell_to_f64(cell) + SHIFTER - SHIFTER).to_bits() as i64 == cell;
    // Any other double stretches the range too far.
    let checked = move |cell| {
        if is_whole(cell) & (cell_to_f64(cell).abs() < 1e15) { whole(cell) } else { i64::MIN }
    };
    let (least, most) =
        Some(loops::range(cells, checked)).filter(|it| is_short(it) && it.0 > i64::MIN)?;
    let values = (least..=most).map(|number| Scalar::double(number as f64)).collect();
    Some((values, loops::map(cells, |cell| whole(cell) - least)))
}

fn by_hash(kind: Kind, cells: &[i64]) -> (Vec<Scalar>, Vec<i64>) {
    let (mut values, mut known) = (Vec::new(), HashMap::default());
    let code = |&cell: &i64| {
        *known.entry(cell).or_insert_with(|| {
            values.push(Scalar::Cell(kind, cell));
            values.len() as i64 - 1
        })
    };
    let codes = cells.iter().map(code).collect();
    (values, codes)
}
