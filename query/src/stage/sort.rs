//! `$sort` and `$sample`, which order rows by giving them new ranks.

use bson::Bson;

use super::{Row, Rows, StageContext};
use crate::error::Result;
use crate::memory::{Budget, Reservation};
use crate::spill::{self, ExternalSorter};
use crate::value::{FieldSet, Signature, SortKey};

const SAMPLE: Signature = Signature::new(28745, 28748).requires(&[("size", 28749)]);

#[derive(Clone, Debug)]
pub struct Sort {
    /// At least one.
    pub keys: Vec<SortKey>,
    /// How many rows later stages can use, if the planner knows.
    pub limit: Option<usize>,
}

impl Sort {
    pub fn parse(operand: &Bson) -> Result<Self> {
        Ok(Self { keys: SortKey::parse_all(operand)?, limit: None })
    }

    /// The row's rank after this sort. Its rank so far breaks ties.
    pub fn rank(&self, row: &Row) -> Vec<u8> {
        let mut rank = Vec::with_capacity(16 * self.keys.len() + row.rank.len());
        self.keys.iter().for_each(|key| key.append_from(&row.document, &mut rank));
        rank.extend(&row.rank);
        rank
    }

    pub(super) fn apply<'a>(&self, input: Rows<'a>, budget: &Budget) -> Result<Rows<'a>> {
        Sorter::new(self.limit, budget).sort(input, |row| Ok(self.rank(row)))
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        self.keys.iter().for_each(|key| needs.add(&key.path));
    }
}

pub(super) fn parse_sample(operand: &Bson) -> Result<usize> {
    let size = SAMPLE.check("$sample", operand)?.arg("size");
    let count = size.number(28746)?.truncated().and_then(|count| usize::try_from(count).ok());
    count.filter(|&count| count > 0).ok_or_else(|| size.mismatch(28747, "a positive number"))
}

/// Takes the first rows in a random order, so that the shards' samples merge as sorted rows do.
pub(super) fn sample<'a>(
    size: usize,
    input: Rows<'a>,
    host: &dyn StageContext,
) -> Result<Rows<'a>> {
    let mut sorter = Sorter::new(Some(size), host.budget());
    for row in input {
        let Row { rank, document } = row?;
        let random = sonde_cluster::clock::random::<[u8; 8]>();
        if sorter.admits(&random) {
            sorter.push(Row { rank: [&random[..], &rank].concat(), document })?;
        }
    }
    Ok(sorter.into_rows())
}

/// A sort with no limit packs its rows once they take this much. As BSON they take a tenth.
const MAX_UNPACKED_BYTES: usize = 1 << 20;

/// Holds rows, and gives them back in order of rank.
///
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

    /// Sorts a stream by the new rank that `rank` gives each row.
    pub(super) fn sort<'a>(
        mut self,
        input: Rows<'_>,
        mut rank: impl FnMut(&Row) -> Result<Vec<u8>>,
    ) -> Result<Rows<'a>> {
        for row in input {
            let row = row?;
            self.push(Row { rank: rank(&row)?, document: row.document })?;
        }
        Ok(self.into_rows())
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
        let is_long = self.limit == usize::MAX && self.bytes > MAX_UNPACKED_BYTES;
        if is_long || !self.reservation.try_grow_to(self.bytes) {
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
        Box::new(reservation.hold_for(rows.into_iter().map(Ok)))
    }
}
