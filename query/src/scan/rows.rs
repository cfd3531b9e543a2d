//! A shard's matching readings as documents.

use bson::Bson;
use sonde_model::{Batch, Span};

use super::entry::Entry;
use super::vector::Vector;
use super::{Matches, Scan};
use crate::error::Result;
use crate::expression::Expr;
use crate::stage::{Row, Rows, Sort, SortKey, Sorter};

impl Scan<'_> {
    /// In no particular order. It decodes no further than its reader has come.
    pub fn rows(&self) -> Result<Rows<'_>> {
        let batches = self.blocks()?.filter_map(|blocks| {
            blocks.and_then(|blocks| self.read(&blocks, &self.candidates(&blocks)?)).transpose()
        });
        Ok(Box::new(batches.flat_map(move |matches| -> Rows<'_> {
            match matches {
                Ok(Matches { batch, rows, .. }) => {
                    Box::new(rows.into_iter().map(move |row| Ok(self.row(&batch, row))))
                }
                Err(error) => Box::new([Err(error)].into_iter()),
            }
        })))
    }

    /// The rows after a sort with a limit. Once it has enough, the first key alone rules out most
    /// blocks before they are decoded, and most readings before they become documents.
    pub fn top<'r>(&self, sort: &Sort) -> Result<Rows<'r>> {
        let mut sorter = Sorter::new(sort.limit, &self.context.budget);
        let (key, mut prefix) = (&sort.keys[0], Vec::new());
        let mut admits = |sorter: &Sorter, value: Option<&Bson>| {
            prefix.clear();
            key.append(value, &mut prefix);
            sorter.admits(&prefix)
        };
        let field = Expr::Field(key.path.clone());
        for blocks in self.blocks()? {
            let blocks = blocks?;
            let left = self.sift(&blocks, Span::Hour, &self.stretches(&blocks), |entry, _| {
                is_ruled_out(entry, key, |value| admits(&sorter, value))
            })?;
            let Some(Matches { batch, layouts, rows }) = self.read(&blocks, &left)? else {
                continue;
            };
            let values = Vector::of(&field, &batch, &layouts, &rows)?;
            let mut offer = |at: usize| {
                let value = values.get(at);
                // An array may have been gathered from several, which a sort reads differently.
                if matches!(value, Some(Bson::Array(_))) || admits(&sorter, value.as_ref()) {
                    let row = self.row(&batch, rows[at]);
                    sorter.push(Row { rank: sort.rank(&row), document: row.document })?;
                }
                Ok(())
            };
            match self.readings.newest_first {
                true => (0..rows.len()).rev().try_for_each::<_, Result<()>>(&mut offer)?,
                false => (0..rows.len()).try_for_each(&mut offer)?,
            }
        }
        Ok(sorter.into_rows())
    }

    fn row(&self, batch: &Batch, row: u32) -> Row {
        let ((device, time), mut rank) = (batch.identity(row as usize), Vec::new());
        self.identity.write_rank(None, device, time, &mut rank);
        Row { rank, document: batch.document(row as usize) }
    }
}

/// Whether even the entry's best value of each type is not admitted.
fn is_ruled_out(
    entry: &Entry<'_>,
    key: &SortKey,
    mut admits: impl FnMut(Option<&Bson>) -> bool,
) -> bool {
    let lacking = entry.parts(&key.path, |part| {
        let best = part.value(if key.descending { part.summary.max } else { part.summary.min })?;
        (!admits(Some(&best))).then_some(())
    });
    lacking.is_some_and(|lacking| lacking == 0 || !admits(None))
}
