//! `$unionWith`: the input, and then another pipeline's answer.

use std::iter::{once, once_with};

use bson::{Bson, Document};

use super::bindings::Bindings;
use super::subquery::Subquery;
use super::{Host, Row, Rows, Transform, options};
use crate::error::{Result, code};
use crate::expression::Variables;
use crate::value::FieldSet;

#[derive(Debug)]
pub(super) struct Union {
    subquery: Subquery,
    variables: Variables,
}

impl Union {
    pub fn parse(operand: &Bson, variables: &Variables) -> Result<Self> {
        let codes = [code::FAILED_TO_PARSE, 40415];
        let [name, pipeline] = match operand {
            Bson::String(_) => [Some(operand), None],
            _ => options::named("$unionWith", ["coll", "pipeline"], codes, operand)?,
        };
        let name = name.map(|name| options::string("$unionWith's coll", code::TYPE_MISMATCH, name));
        let bindings = &mut Bindings::parse(&Document::new(), variables)?;
        let subquery = Subquery::parse("$unionWith", 31441, name.transpose()?, pipeline, bindings)?;
        Ok(Self { subquery, variables: variables.clone() })
    }

    fn others<'a>(&self, host: &dyn Host) -> Rows<'a> {
        match self.subquery.run(None, &self.variables, host) {
            Ok(documents) => Box::new((0u64..).zip(documents).map(|(at, document)| {
                Ok(Row { rank: [&[1][..], &at.to_be_bytes()].concat(), document: document? })
            })),
            Err(error) => Box::new(once(Err(error))),
        }
    }
}

impl Transform for Union {
    fn apply<'a>(&'a self, mut input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>> {
        // The other pipeline starts only if its rows are wanted.
        let mut others = once_with(move || self.others(host)).flatten();
        let mut has_input = true;
        Ok(Box::new(std::iter::from_fn(move || {
            let mut row = if has_input { input.next() } else { None };
            has_input = row.is_some();
            if let Some(Ok(row)) = &mut row {
                row.rank.insert(0, 0);
            }
            row.or_else(|| others.next())
        })))
    }

    fn add_fields_read(&self, _: &mut FieldSet) -> bool {
        true
    }
}
