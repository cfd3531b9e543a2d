//! `$lookup`: gives each row the documents of another collection that belong to it.
//!
//! With no `pipeline`, one query with `$in` finds the matches of many rows. With one, it is planned
//! for each distinct value of `localField` and the variables, as constants, so an equality on `_id`
//! or the device reads only the matching rows. The latest matches are cached.

mod as_of;
mod equality;
mod index;
mod join;

use std::sync::Arc;

use bson::{Bson, Document};
use parking_lot::Mutex;

use super::bindings::Bindings;
use super::subquery::Subquery;
use super::{Row, Rows, StageContext, bounds, place};
use crate::error::code::FAILED_TO_PARSE;
use crate::error::{Error, Result};
use crate::expression::{Scope, Variables};
use crate::spill::failed;
use crate::value::{FieldPath, FieldSet, Signature};
use as_of::AsOf;
use equality::Equality;
use index::AsOfIndex;
use join::Join;

const LOOKUP: Signature =
    Signature::STAGE.accepts(&["from", "localField", "foreignField", "let", "pipeline", "as"]);

#[derive(Clone, Debug)]
pub struct Lookup {
    equality: Option<Equality>,
    bindings: Bindings,
    subquery: Subquery,
    output: FieldPath,
    as_of: Option<AsOf>,
    /// Filled by the first row that comes, with `None` if each row has to run a query after all.
    index: Arc<Mutex<Option<Option<Arc<AsOfIndex>>>>>,
}

impl Lookup {
    pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Self> {
        let options = LOOKUP.check("$lookup", operand)?;
        let from = options.arg("from").optional_string(FAILED_TO_PARSE)?;
        let pipeline = options.get("pipeline");
        let path = |name| options.optional(name, "a string", Bson::as_str);
        let equality = match (path("localField")?, path("foreignField")?) {
            (Some(local), Some(foreign)) if !local.is_empty() && !foreign.is_empty() => {
                Some(Equality {
                    local: FieldPath::parse(local)?,
                    foreign: FieldPath::parse(foreign)?,
                })
            }
            (None, None) if pipeline.is_some() => None,
            _ => bail!(
                FAILED_TO_PARSE,
                "$lookup needs both localField and foreignField, or a pipeline"
            ),
        };
        if options.get("let").is_some() && pipeline.is_none() {
            bail!(FAILED_TO_PARSE, "$lookup has let but no pipeline to read it");
        }
        let definitions = options.optional("let", "an object", Bson::as_document)?;
        let mut bindings = Bindings::parse(definitions.unwrap_or(&Document::new()), variables)?;
        let subquery = Subquery::parse("$lookup", 51047, from, pipeline, &mut bindings)?;
        let output = options.required("as", "the field for its matches", Bson::as_str)?;
        let output = bounds::output_path(output)?;
        let as_of = AsOf::recognise(subquery.stages(), equality.as_ref(), &bindings)
            .filter(|_| subquery.has_fixed_source(&bindings));
        Ok(Self { equality, bindings, subquery, output, as_of, index: Arc::default() })
    }

    pub fn is_as_of(&self) -> bool {
        self.as_of.is_some()
    }

    /// Whether it is an as-of join by fields, into a top-level field.
    pub fn runs_on_columns(&self) -> bool {
        let is_by_fields = |it: &AsOf| it.conditions.iter().all(|it| it.1.is_repeatable());
        self.as_of.as_ref().is_some_and(is_by_fields) && !self.output().contains('.')
    }

    pub fn output(&self) -> &str {
        self.output.as_str()
    }

    pub fn as_of_index(&self, host: &dyn StageContext) -> Result<Option<Arc<AsOfIndex>>> {
        let Some(as_of) = &self.as_of else { return Ok(None) };
        let mut index = self.index.lock();
        if index.is_none() {
            let variables = self.bindings.variables(&Document::new());
            *index = Some(AsOfIndex::load(as_of, &self.subquery, &variables, host)?.map(Arc::new));
        }
        Ok(index.clone().flatten())
    }

    /// Whether the top-level field comes out as it went in.
    pub fn keeps(&self, name: &str) -> bool {
        place::root(self.output.as_str()) != name
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        self.equality.iter().for_each(|equality| needs.add(&equality.local));
        self.bindings.add_fields_read(needs);
    }

    pub fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Rows<'a> {
        let mut input = input.peekable();
        let index = if input.peek().is_some() { self.as_of_index(host) } else { Ok(None) };
        match index {
            Err(error) => failed(error),
            Ok(None) => Box::new(Join::new(self, Box::new(input), host)),
            Ok(Some(index)) => Box::new(input.map(move |row| self.join_one(&index, row?, host))),
        }
    }

    fn join_one(&self, index: &AsOfIndex, mut row: Row, host: &dyn StageContext) -> Result<Row> {
        let check = || host.check();
        let scope = Scope::cancellable(&row.document, &check)?;
        let values =
            index.operands().map(|expr| expr.evaluate(&scope)).collect::<Result<Vec<_>>>()?;
        let Some(matches) = index.find(&values) else {
            let joined = Join::new(self, Box::new(std::iter::once(Ok(row))), host).next();
            return joined.unwrap_or_else(|| Err(Error::internal("a $lookup lost a row")));
        };
        place::put(&mut row.document, self.output(), matches.into());
        Ok(row)
    }
}
