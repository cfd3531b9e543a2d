//! Holds rows, and gives them back in order of rank.

use super::{Row, Rows};
use crate::error::Result;
use crate::memory::{Budget, Reservation};

/// With a limit of k, it gathers 2k rows and then keeps the best k, so each row costs O(1).
pub struct Sorter {
    rows: Vec<Row>,
    limit: usize,
    /// At least `limit` rows rank no later than this.
    cutoff: Option<Vec<u8>>,
    bytes: usize,
    reservation: Reservation,
}

impl Sorter {
    pub fn new(limit: Option<usize>, budget: &Budget) -> Self {
        let (limit, reservation) = (limit.unwrap_or(usize::MAX), budget.reserve("$sort"));
        Self { rows: Vec::new(), limit, cutoff: None, bytes: 0, reservation }
    }

    /// Whether a row whose rank starts this way could be kept.
    pub fn admits(&self, prefix: &[u8]) -> bool {
        self.cutoff.as_deref().is_none_or(|cutoff| prefix <= cutoff)
    }

    pub fn push(&mut self, row: Row) -> Result<()> {
        if !self.admits(&row.rank) {
            return Ok(());
        }
        self.bytes += row.footprint();
        self.rows.push(row);
        if self.rows.len() / 2 >= self.limit {
            let by_rank = |a: &Row, b: &Row| a.rank.cmp(&b.rank);
            let (_, last, _) = self.rows.select_nth_unstable_by(self.limit - 1, by_rank);
            self.cutoff = Some(last.rank.clone());
            self.bytes -= self.rows.drain(self.limit..).map(|row| row.footprint()).sum::<usize>();
        }
        self.reservation.cover(self.bytes)
    }

    pub fn into_rows<'a>(self) -> Rows<'a> {
        let Self { mut rows, limit, reservation, .. } = self;
        rows.sort_unstable_by(|a, b| a.rank.cmp(&b.rank));
        rows.truncate(limit);
        Box::new(rows.into_iter().map(move |row| {
            let _held_until_the_last_row = &reservation;
            Ok(row)
        }))
    }
}
