//! Evaluates a filter on a table. A mask has a flag for each row.

use std::rc::Rc;

use super::table::Table;
use crate::error::{ErrorKind, Result};
use crate::filter::Filter;
use crate::vector::loops;

impl Table<'_> {
    /// Whether each row matches. One on which the filter fails does not.
    pub fn matches(self: &Rc<Self>, filter: &Filter) -> Result<Vec<bool>> {
        match evaluate(filter, self, vec![true; self.len()]) {
            Err(error) if error.kind() == ErrorKind::Invalid => {
                let documents = self.documents(&Vec::from_iter(0..self.len() as u32))?;
                (0..self.len())
                    .map(|row| Ok(filter.matches(&documents(row)?).unwrap_or(false)))
                    .collect()
            }
            outcome => outcome,
        }
    }

    /// Its rows that match.
    pub fn filter(self: &Rc<Self>, filter: &Filter) -> Result<Rc<Self>> {
        if filter.accepts_everything() {
            return Ok(self.clone());
        }
        let matches = evaluate(filter, self, vec![true; self.len()])?;
        Ok(if matches.contains(&false) { self.select(loops::rows(&matches)) } else { self.clone() })
    }
}

/// The `live` rows that match. An `$expr` sees just the rows that it would see row by row.
fn evaluate(filter: &Filter, table: &Rc<Table<'_>>, mut live: Vec<bool>) -> Result<Vec<bool>> {
    match filter {
        _ if !live.contains(&true) => {}
        Filter::And(filters) => {
            return filters.iter().try_fold(live, |live, filter| evaluate(filter, table, live));
        }
        Filter::Or(filters) => {
            let mut failed = live.clone();
            for filter in filters {
                let passed = evaluate(filter, table, failed.clone())?;
                remove(&mut failed, &passed);
            }
            remove(&mut live, &failed);
        }
        Filter::Not(filter) => {
            let passed = evaluate(filter, table, live.clone())?;
            remove(&mut live, &passed);
        }
        Filter::Field(path, predicate) => match table.field(path)? {
            Some(values) => {
                let passed = values.passes(predicate, table.len());
                live.iter_mut().zip(passed).for_each(|(live, passed)| *live &= passed);
            }
            None => {
                let rows = loops::rows(&live);
                let documents = table.documents(&rows)?;
                for (at, row) in rows.into_iter().enumerate() {
                    live[row as usize] = predicate.accepts_at(path, &documents(at)?);
                }
            }
        },
        Filter::Expr(expr) if !live.contains(&false) && table.len() <= table.rows_at_once(expr) => {
            live = table.evaluate(expr)?.truths(table.len());
        }
        Filter::Expr(expr) => {
            for rows in loops::rows(&live).chunks(table.rows_at_once(expr)) {
                table.context.host.check()?;
                let truths = table.select(rows.into()).evaluate(expr)?.truths(rows.len());
                rows.iter().zip(truths).for_each(|(&row, holds)| live[row as usize] = holds);
            }
        }
    }
    Ok(live)
}

fn remove(mask: &mut [bool], unwanted: &[bool]) {
    mask.iter_mut().zip(unwanted).for_each(|(flag, unwanted)| *flag &= !unwanted);
}
