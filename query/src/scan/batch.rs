//! Tests filters on readings that come from no scan.

use std::rc::Rc;

use sonde_engine::Blocks;
use sonde_model::{Batch, ReadingsSpec};

use super::summary_view::BlockSlice;
use super::table::{Table, TableContext};
use crate::error::Result;
use crate::filter::Filter;
use crate::plan::ScanSpec;
use crate::stage::StageContext;

/// One sorted batch. Each column is made a vector once, however many filters read it.
pub struct BatchFilter<'a>(Rc<Table<'a>>);

impl BatchFilter<'_> {
    pub fn with<T>(
        batch: Batch,
        spec: &ReadingsSpec,
        host: &dyn StageContext,
        work: impl FnOnce(&BatchFilter<'_>) -> T,
    ) -> T {
        let mut readings = ScanSpec::new(spec);
        readings.fields.add_everything();
        let context = TableContext::new(&readings, host);
        let blocks = Rc::new(Blocks::of_batch(batch));
        let whole = |at: usize| BlockSlice {
            block: at as u32,
            time: blocks.time(at),
            passes_filter: false,
        };
        work(&BatchFilter(Table::of_blocks(
            &context,
            &blocks,
            &Vec::from_iter((0..blocks.len()).map(whole)),
        )))
    }

    /// Whether each reading matches. One on which the filter fails does not.
    pub fn matches(&self, filter: &Filter) -> Result<Vec<bool>> {
        self.0.matches(filter)
    }
}
