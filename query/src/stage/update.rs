//! The pipeline that `$merge` may give as `whenMatched`.

use bson::{Bson, Document};

use super::bindings::Bindings;
use super::{Stage, bounds, reshape};
use crate::error::{Error, Result};
use crate::expression::{CancelCheck, Variables};

#[derive(Clone, Debug)]
pub struct Update {
    stages: Vec<Bson>,
    bindings: Bindings,
}

impl Update {
    /// `definitions` is the `let` of `$merge`. `$$new` is defined with or without it.
    pub fn parse(
        stages: &[Bson],
        definitions: Option<&Document>,
        variables: &Variables,
    ) -> Result<Self> {
        bounds::check_pipeline(stages)?;
        let mut definitions = definitions.cloned().unwrap_or_default();
        if definitions.insert("new", "$$ROOT").is_some_and(|new| new.as_str() != Some("$$ROOT")) {
            bail!(51273, "$merge defines $$new itself; use another name");
        }
        let mut bindings = Bindings::parse(&definitions, variables)?;
        bindings.keep_read_by(stages);
        bindings.check(stages)?;
        let allowed = Vec::from_iter(reshape::STAGES.iter().map(|known| known.0));
        if let Some(name) = bounds::names(stages).find(|name| !allowed.contains(name)) {
            bail!(72, "whenMatched takes {}, but not {name}", allowed.join(", "));
        }
        Ok(Self { stages: stages.into(), bindings })
    }

    /// What `stored` becomes when the row `new` matches it.
    pub fn apply(
        &self,
        stored: Document,
        new: &Document,
        check: CancelCheck<'_>,
    ) -> Result<Document> {
        let variables = self.bindings.variables(&self.bindings.values(new, check)?).for_reparse();
        self.stages.iter().try_fold(stored, |document, source| {
            match Stage::parse(source, &variables)? {
                Stage::Reshape(reshape) => reshape.apply(document, check),
                _ => Err(Error::internal("an update has a stage that does not reshape")),
            }
        })
    }
}
