//! Fits a pipeline for a job. Its rows are stored as they are, and it outlives the columns' types.

use bson::{Document, doc};

use super::{Pipeline, Term};
use crate::error::{Result, refuse};
use crate::value::Type;

impl Pipeline {
    /// Gives dates and intervals the forms that they have in JSON.
    pub fn convert_outputs(&mut self) -> Result<()> {
        for term in &mut self.columns {
            let converted = match term.kind {
                Type::Date => {
                    doc! { "$dateToString": { "date": &term.expr, "format": "%Y-%m-%d" } }
                }
                Type::Interval => doc! { "$divide": [&term.expr, 1000] },
                Type::Timestamp => refuse!(
                    FEATURE_NOT_SUPPORTED,
                    "a job cannot store a timestamp without a zone; make it a timestamptz or a date"
                ),
                _ => continue,
            };
            term.expr = converted.into();
        }
        Ok(())
    }

    /// Makes it fail where a numeric column of `table` holds something else, such as `"ERR"`.
    ///
    /// Every other type sorts above the numbers, so a group's maximum shows it, also from summaries.
    pub fn check_numbers(&mut self, table: &Self) {
        let is_numeric = |term: &&Term| term.kind.is_number() && table.stages.is_empty();
        let mut values =
            Vec::from_iter(table.columns.iter().filter(is_numeric).map(|it| it.expr.clone()));
        let mut at = self.stages.iter().take_while(|it| it.contains_key("$match")).count();
        if let Some(group) =
            self.stages.get_mut(at).and_then(|it| it.get_document_mut("$group").ok())
        {
            for (number, value) in values.iter_mut().enumerate() {
                group.insert(format!("max{number}"), doc! { "$max": value.clone() });
                *value = format!("$max{number}").into();
            }
            at += 1;
        }
        // `$abs` fails on all but a number or a null.
        let check = |value| doc! { "$match": { "$expr": { "$gte": [{ "$abs": value }, null] } } };
        self.stages.splice(at..at, values.into_iter().map(check).collect::<Vec<Document>>());
    }
}
