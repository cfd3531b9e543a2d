//! Holds rows, and gives them back in order of rank.

use super::{Row, Rows};
use crate::error::Result;
use crate::memory::{Budget, Reservation};
use crate::spill::{self, ExternalSorter};

/// A sort with no limit packs its rows once they take this much. As BSON they take a tenth.
const FEW_BYTES: usize = 1 << 20;

/// With a limit of k, it gathers 2k rows and then keeps the best k, so each row costs O(1).
pub struct Sorter {
    rows: Vec<Row>,
    limit: usize,
    /// At least `limit` rows rank no later than this.
    cutoff: Option<Vec<u8>>,
    bytes: usize,
    reservation: Reservation,
    /// Takes over from `rows` when those grow too many.
    packed: ExternalSorter,
    is_packed: bool,
}

impl Sorter {
    pub fn new(limit: Option<usize>, budget: &Budget) -> Self {
        Self {
            rows: Vec::new(),
            limit: limit.unwrap_or(usize::MAX),
            cutoff: None,
            bytes: 0,
            reservation: budget.reserve("$sort"),
            packed: ExternalSorter::new("$sort", budget),
            is_packed: false,
        }
    }

    /// Whether a row whose rank starts this way could be kept.
    pub fn admits(&self, prefix: &[u8]) -> bool {
        self.cutoff.as_deref().is_none_or(|cutoff| prefix <= cutoff)
    }

    pub fn push(&mut self, row: Row) -> Result<()> {
        if !self.admits(&row.rank) {
            return Ok(());
        } else if self.is_packed {
            return self.packed.push(&row.rank, &spill::encode(&row.document)?);
        }
        self.bytes += row.footprint();
        self.rows.push(row);
        if self.rows.len() / 2 >= self.limit {
            self.trim();
        }
        let is_long = self.limit == usize::MAX && self.bytes > FEW_BYTES;
        if is_long || !self.reservation.has_room(self.bytes) {
            self.is_packed = true;
            self.reservation.release();
            std::mem::take(&mut self.rows).into_iter().try_for_each(|row| self.push(row))?;
        }
        Ok(())
    }

    /// Drops the rows beyond the limit, so that [`Self::admits`] is as strict as it can be.
    pub fn trim(&mut self) {
        if (1..=self.rows.len()).contains(&self.limit) {
            let by_rank = |a: &Row, b: &Row| a.rank.cmp(&b.rank);
            let (_, last, _) = self.rows.select_nth_unstable_by(self.limit - 1, by_rank);
            self.cutoff = Some(last.rank.clone());
            self.bytes -= self.rows.drain(self.limit..).map(|row| row.footprint()).sum::<usize>();
        }
    }

    pub fn into_rows<'a>(self) -> Rows<'a> {
        let Self { mut rows, limit, reservation, packed, is_packed, .. } = self;
        if is_packed {
            return Box::new(packed.into_sorted().take(limit).map(|record| {
                let (rank, bytes) = record?;
                Ok(Row { rank, document: spill::decode(&bytes)? })
            }));
        }
        rows.sort_unstable_by(|a, b| a.rank.cmp(&b.rank));
        rows.truncate(limit);
        Box::new(rows.into_iter().map(move |row| {
            let _held_until_the_last_row = &reservation;
            Ok(row)
        }))
    }
}
