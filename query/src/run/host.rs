//! What a running query offers its stages.

use bson::Bson;
use tokio::runtime::Handle;

use super::{Context, Cursor};
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::memory::Budget;
use crate::plan::Work;
use crate::stage::{Documents, Host};

impl Host for Context {
    fn budget(&self) -> &Budget {
        &self.budget
    }

    fn check(&self) -> Result<()> {
        Self::check(self)
    }

    fn subquery(
        &self,
        collection: &str,
        pipeline: &[Bson],
        variables: &Variables,
    ) -> Result<Documents> {
        let name = format!("{}.{collection}", self.collection.database()).parse();
        let name = name.map_err(|why| Error::invalid(73, format!("{why}")))?;
        let work = Work::Pipeline(pipeline.into(), variables.clone());
        self.meter.subqueries.add(1);
        let runtime = Handle::current();
        let mut cursor = runtime.block_on(Cursor::open(self.within(name), work))?;
        let mut has_failed = false;
        let batches = std::iter::from_fn(move || {
            let batch = (!has_failed).then(|| runtime.block_on(cursor.next_batch()))?;
            has_failed = batch.is_err();
            batch.transpose()
        });
        Ok(Box::new(batches.flat_map(|batch| match batch {
            Ok(documents) => documents.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })))
    }
}
