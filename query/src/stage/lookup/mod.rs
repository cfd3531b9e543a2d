//! `$lookup`: gives each row the documents of another collection that belong to it.

mod equality;
mod join;

use bson::{Bson, Document};

use super::bindings::Bindings;
use super::subquery::Subquery;
use super::{Host, Rows, bounds, options, place};
use crate::error::{Error, Result, code};
use crate::expression::Variables;
use crate::value::{FieldPath, FieldSet};
use equality::Equality;
use join::Join;

#[derive(Clone, Debug)]
pub struct Lookup {
    equality: Option<Equality>,
    bindings: Bindings,
    subquery: Subquery,
    output: FieldPath,
}

impl Lookup {
    pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Self> {
        let names = ["from", "localField", "foreignField", "let", "pipeline", "as"];
        let [from, local, foreign, definitions, pipeline, output] =
            options::named("$lookup", names, [code::FAILED_TO_PARSE, 40415], operand)?;
        let refuse = |why| Err(Error::invalid(code::FAILED_TO_PARSE, format!("$lookup {why}")));
        let text = |name: &str, code, value| {
            let string = |value| options::string(&format!("$lookup's {name}"), code, value);
            Option::map(value, string).transpose()
        };
        let from = text("from", code::FAILED_TO_PARSE, from)?;
        let path = |name, value| text(name, code::TYPE_MISMATCH, value);
        let equality = match (path("localField", local)?, path("foreignField", foreign)?) {
            (Some(local), Some(foreign)) if !local.is_empty() && !foreign.is_empty() => {
                let (local, foreign) = (FieldPath::parse(local)?, FieldPath::parse(foreign)?);
                Some(Equality { local, foreign })
            }
            (None, None) if pipeline.is_some() => None,
            _ => return refuse("needs both localField and foreignField, or a pipeline"),
        };
        let mut bindings = match definitions {
            None => Bindings::parse(&Document::new(), variables)?,
            Some(_) if pipeline.is_none() => return refuse("has let but no pipeline to read it"),
            Some(given) => {
                let given = options::object("$lookup's let", code::TYPE_MISMATCH, given)?;
                Bindings::parse(given, variables)?
            }
        };
        let subquery = Subquery::parse("$lookup", 51047, from, pipeline, &mut bindings)?;
        let unnamed = || Error::invalid(40414, "$lookup needs \"as\", the field for its matches");
        let output = bounds::output_path(path("as", output)?.ok_or_else(unnamed)?)?;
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

    pub(super) fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Rows<'a> {
        Box::new(Join::new(self, input, host))
    }
}
