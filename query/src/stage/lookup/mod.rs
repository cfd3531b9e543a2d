//! `$lookup`: gives each row the documents of another collection that belong to it.

mod equality;
mod join;

use bson::{Bson, Document};

use super::bindings::Bindings;
use super::subquery::Subquery;
use super::{Rows, StageContext, bounds, place};
use crate::error::Result;
use crate::error::code::FAILED_TO_PARSE;
use crate::expression::Variables;
use crate::value::{FieldPath, FieldSet, Signature};
use equality::Equality;
use join::Join;

const LOOKUP: Signature =
    Signature::STAGE.accepts(&["from", "localField", "foreignField", "let", "pipeline", "as"]);

#[derive(Clone, Debug)]
pub struct Lookup {
    equality: Option<Equality>,
    bindings: Bindings,
    subquery: Subquery,
    output: FieldPath,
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
        Ok(Self { equality, bindings, subquery, output })
    }

    /// Whether the top-level field comes out as it went in.
    pub fn keeps(&self, name: &str) -> bool {
        place::root(self.output.as_str()) != name
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        self.equality.iter().for_each(|equality| needs.add(&equality.local));
        self.bindings.add_fields_read(needs);
    }

    pub(super) fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Rows<'a> {
        Box::new(Join::new(self, input, host))
    }
}
