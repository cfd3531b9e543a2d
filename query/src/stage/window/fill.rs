//! `$fill`, which is `$setWindowFields` for its methods and then `$set` for its values.

use bson::{Bson, Document, bson, doc};

use crate::error::Result;
use crate::expression::Variables;
use crate::stage::{Stage, parse_pipeline};
use crate::value::{Options, Signature};

const FILL: Signature =
    Signature::STAGE.accepts(&["output", "sortBy", "partitionBy", "partitionByFields"]);
const FIELD: Signature = Signature::STAGE.accepts(&["value", "method"]);

pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let options = FILL.check("$fill", operand)?;
    let order = options.optional("sortBy", "an object", Bson::as_document)?;
    let partition = parse_partition(&options)?;
    let outputs = options.required("output", "an object", Bson::as_document)?;
    if outputs.is_empty() {
        bail!(6050203, "the output of $fill needs at least one field");
    }
    let (mut methods, mut values) = (Document::new(), Document::new());
    for (name, source) in outputs {
        let usage = r#"a "value", or a "method" of "locf" or "linear""#;
        let refuse = |code| invalid!(code, "{name:?} in $fill needs either {usage}, not {source}");
        source.as_document().ok_or_else(|| refuse(6050200))?;
        let how = FIELD.check("a field of $fill", source)?;
        let field = format!("${name}");
        match (how.optional("method", "a string", Bson::as_str)?, how.get("value")) {
            (None, None) => None,
            (None, Some(value)) => values.insert(name, doc! { "$ifNull": [field, value] }),
            (Some("locf"), None) => methods.insert(name, doc! { "$locf": field }),
            (Some("linear"), None) => methods.insert(name, doc! { "$linearFill": field }),
            (Some(_), None) => return Err(refuse(6050202)),
            (Some(_), Some(_)) => return Err(refuse(6050201)),
        };
    }
    let mut pipeline = Vec::new();
    if !methods.is_empty() {
        let order = order.cloned().unwrap_or_default();
        let window = doc! { "partitionBy": partition, "sortBy": order, "output": methods };
        pipeline.push(bson!({ "$setWindowFields": window }));
    }
    if !values.is_empty() {
        pipeline.push(bson!({ "$set": values }));
    }
    parse_pipeline(&pipeline, variables).map(Stage::Sequence)
}

fn parse_partition(options: &Options<'_>) -> Result<Bson> {
    let expression = |by| matches!(by, &Bson::String(_) | &Bson::Document(_)).then_some(by);
    let by = options.optional("partitionBy", "a string or an object", expression)?;
    let fields = super::partition_fields(options)?;
    match (by, options.get("partitionByFields")) {
        (Some(_), Some(_)) => {
            bail!(6050204, "$fill takes partitionBy or partitionByFields, not both")
        }
        (Some(by), None) => Ok(by.clone()),
        (None, _) => {
            let paths = fields.iter().map(|path| Bson::from(format!("${}", path.as_str())));
            Ok((0..).map(|at: u32| at.to_string()).zip(paths).collect::<Document>().into())
        }
    }
}
