//! The pipeline that `$merge` may give as `whenMatched`.

use bson::{Bson, Document};

use super::bindings::Bindings;
use super::{Stage, bounds, parse, reshape};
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
            return Err(Error::invalid(51273, "$merge defines $$new itself; use another name"));
        }
        let mut bindings = Bindings::parse(&definitions, variables)?;
        bindings.keep_read_by(stages);
        bindings.check(stages)?;
        let allowed = || reshape::STAGES.iter().map(|known| known.0);
        if let Some(name) = parse::names(stages).find(|name| allowed().all(|known| known != *name))
        {
            let allowed = allowed().collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(72, format!("whenMatched takes {allowed}, but not {name}")));
        }
        Ok(Self { stages: stages.into(), bindings })
    }

    /// What `stored` becomes when the row `new` matches it.
    pub fn apply(
        &self,
        stored: Document,
        new: &Document,
        watch: CancelCheck<'_>,
    ) -> Result<Document> {
        let variables = self.bindings.variables(&self.bindings.values(new, watch)?).for_reparse();
        self.stages.iter().try_fold(stored, |document, source| {
            match parse::parse_stage(source, &variables)? {
                Stage::Reshape(reshape) => reshape.apply(document, watch),
                _ => Err(Error::internal("an update has a stage that does not reshape")),
            }
        })
    }
}
