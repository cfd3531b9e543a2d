//! What a running query offers its stages.

use bson::Bson;
use tokio::runtime::Handle;

use super::Context;
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::memory::Budget;
use crate::plan::Plan;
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
        let plan = Plan::new(&name, pipeline, variables, &self.router)?;
        let context = self.within(name);
        self.meter.subqueries.add(1);
        let runtime = Handle::current();
        let mut cursor = runtime.block_on(super::start(plan, context))?;
        let batches = std::iter::from_fn(move || runtime.block_on(cursor.next_batch()).transpose());
        Ok(Box::new(batches.flat_map(|batch| match batch {
            Ok(documents) => documents.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })))
    }
}
