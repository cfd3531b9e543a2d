//! How widely some numbers lie about their mean.

use crate::batch::{Kind, cell_to_f64};

/// The mean is kept relative to the first number, so a small spread about a large mean, as in a
/// meter's total, loses no digits.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub first: f64,
    /// The mean, less `first`.
    pub offset: f64,
    /// The sum of the squared distances from the mean.
    pub squares: f64,
}

impl Spread {
    /// Of one or more cells of a numeric kind. It makes two passes, and so no division for each.
    pub fn of(cells: &[i64], kind: Kind) -> Self {
        match kind {
            Kind::Double => Self::of_numbers(cells, cell_to_f64),
            _ => Self::of_numbers(cells, |cell| cell as f64),
        }
    }

    #[inline(always)]
    fn of_numbers(cells: &[i64], number: impl Fn(i64) -> f64) -> Self {
        let first = number(cells[0]);
        let offset = sum_of(cells, |cell| number(cell) - first) / cells.len() as f64;
        let squares = sum_of(cells, |cell| (number(cell) - first - offset).powi(2));
        Self { first, offset, squares }
    }
}

/// Adds a term for each cell. Independent lanes let the processor overlap the additions.
#[inline(always)]
pub fn sum_of(cells: &[i64], term: impl Fn(i64) -> f64) -> f64 {
    let (chunks, rest) = cells.as_chunks::<8>();
    let rest = rest.iter().fold(0.0, |sum, &cell| sum + term(cell));
    if chunks.is_empty() {
        return rest;
    }
    let mut lanes = [0.0; 8];
    for chunk in chunks {
        for (lane, &cell) in lanes.iter_mut().zip(chunk) {
            *lane += term(cell);
        }
    }
    lanes.into_iter().fold(rest, |sum, lane| sum + lane)
}
