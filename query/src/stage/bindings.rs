//! The `let` of `$lookup` and `$merge`: variables that take their values from each row.
//!
//! A pipeline that reads them is parsed again for each set of values, which are then constants.

use bson::{Bson, Document};
use foldhash::HashSet;

use super::Stage;
use super::bounds::OutputLimit;
use crate::error::{ErrorKind, Result};
use crate::expression::{CancelCheck, Expr, Scope, Variables};
use crate::value::FieldSet;

#[derive(Clone, Debug)]
pub(super) struct Bindings {
    definitions: Vec<(String, Expr)>,
    outer: Variables,
}

impl Bindings {
    pub fn parse(definitions: &Document, variables: &Variables) -> Result<Self> {
        Variables::check_count(definitions)?;
        let parse = |(name, source): (&String, &Bson)| {
            Variables::check_name(name)?;
            Ok((name.clone(), Expr::parse(source, variables)?))
        };
        let definitions = definitions.iter().map(parse).collect::<Result<_>>()?;
        Ok(Self { definitions, outer: variables.clone() })
    }

    /// Reports the errors that the stages would have whatever values the variables take.
    pub fn check(&self, stages: &[Bson]) -> Result<()> {
        let variables = self.variables(&Document::new());
        stages.iter().try_for_each(|stage| match Stage::parse(stage, &variables) {
            Err(error) if error.kind() == ErrorKind::Invalid && self.is_read_by(stage) => Ok(()),
            parsed => parsed.map(drop),
        })
    }

    pub fn definition(&self, name: &str) -> Option<&Expr> {
        self.definitions.iter().find(|it| it.0 == name).map(|it| &it.1)
    }

    pub fn is_read_by(&self, stage: &Bson) -> bool {
        let read = variables_in(std::slice::from_ref(stage));
        self.definitions.iter().any(|(name, _)| read.contains(name.as_str()))
    }

    /// Forgets the variables that the stages do not read.
    pub fn keep_read_by(&mut self, stages: &[Bson]) {
        let read = variables_in(stages);
        self.definitions.retain(|(name, _)| read.contains(name.as_str()));
    }

    /// The variables' values for a row, without those that are missing.
    pub fn values(&self, row: &Document, check: CancelCheck<'_>) -> Result<Document> {
        let scope = Scope::cancellable(row, check)?;
        let mut values = Document::new();
        let mut limit = OutputLimit::default();
        for (name, expr) in &self.definitions {
            values.extend(limit.admit(expr.evaluate(&scope)?)?.map(|value| (name.clone(), value)));
        }
        Ok(values)
    }

    pub fn variables(&self, values: &Document) -> Variables {
        self.definitions.iter().fold(self.outer.clone(), |variables, (name, _)| {
            variables.with_constant(name, values.get(name).cloned())
        })
    }

    pub fn add_fields_read(&self, needs: &mut FieldSet) {
        self.definitions.iter().for_each(|(_, expr)| expr.add_fields_read(needs));
    }
}

fn variables_in(stages: &[Bson]) -> HashSet<&str> {
    let mut names = HashSet::default();
    for stage in stages {
        mentions(stage, &mut |text| {
            names.extend(text.strip_prefix("$$").map(super::place::root));
            false
        });
    }
    names
}

/// Whether any string or field name in `source` passes the test.
pub(super) fn mentions<'a>(source: &'a Bson, test: &mut impl FnMut(&'a str) -> bool) -> bool {
    match source {
        Bson::String(text) => test(text),
        Bson::Array(items) => items.iter().any(|item| mentions(item, test)),
        Bson::Document(fields) => fields.iter().any(|(name, v)| test(name) || mentions(v, test)),
        _ => false,
    }
}
