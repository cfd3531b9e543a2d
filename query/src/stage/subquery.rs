//! `$unionWith`, and the pipeline that it or `$lookup` runs on another collection or `$documents`.

use std::iter::once_with;
use std::sync::Arc;

use bson::{Bson, Document, doc};

use super::bindings::{Bindings, mentions};
use super::{Documents, Rows, Stage, StageContext, Transform, bounds, reshape};
use crate::error::Result;
use crate::error::code::{FAILED_TO_PARSE, TYPE_MISMATCH};
use crate::expression::{Expr, Variables};
use crate::spill::failed;
use crate::value::{Argument, FieldSet, Signature};

const UNION: Signature = Signature::STAGE.accepts(&["coll", "pipeline"]);

#[derive(Clone, Debug)]
pub(super) struct Subquery {
    source: Source,
    stages: Vec<Bson>,
}

#[derive(Clone, Debug)]
enum Source {
    Collection(String),
    /// The operand of `$documents`.
    Listed(Bson),
}

impl Subquery {
    /// `writes` is the stage's code for a pipeline that has `$out` or `$merge`.
    pub fn parse(
        stage: &str,
        writes: i32,
        collection: Option<&str>,
        pipeline: Option<&Bson>,
        bindings: &mut Bindings,
    ) -> Result<Self> {
        let codes = [TYPE_MISMATCH, TYPE_MISMATCH, writes];
        let mut stages = match Argument::new(stage, pipeline).given() {
            Some(pipeline) => bounds::sub_pipeline(pipeline, codes, &["$out", "$merge"])?,
            None => &[],
        };
        bindings.keep_read_by(stages);
        let first = stages.first().and_then(Bson::as_document).filter(|first| first.len() == 1);
        let source = match (collection, first.and_then(|first| first.get("$documents"))) {
            (Some(name), None) if !name.is_empty() => Source::Collection(name.into()),
            (None, Some(listed)) => {
                stages = &stages[1..];
                bindings.check(&[doc! { "$replaceWith": listed }.into()])?;
                Source::Listed(listed.clone())
            }
            _ => {
                let code = if collection.is_some() { 73 } else { FAILED_TO_PARSE };
                bail!(code, "{stage} needs either a collection's name or a first stage $documents");
            }
        };
        bindings.check(stages)?;
        Ok(Self { source, stages: stages.into() })
    }

    pub fn stages(&self) -> &[Bson] {
        &self.stages
    }

    /// Other stages on the same source.
    pub fn with_stages(&self, stages: Vec<Bson>) -> Self {
        Self { source: self.source.clone(), stages }
    }

    /// Whether its source is the same for every row, and nothing in it is random.
    pub fn has_fixed_source(&self, bindings: &Bindings) -> bool {
        !self.is_random()
            && !matches!(&self.source, Source::Listed(listed) if bindings.is_read_by(listed))
    }

    pub fn has_stages(&self) -> bool {
        !self.stages.is_empty() || matches!(self.source, Source::Listed(_))
    }

    /// Whether two runs are meant to differ.
    pub fn is_random(&self) -> bool {
        let mut is_random = |name: &str| matches!(name, "$sample" | "$sampleRate" | "$rand");
        let listed = if let Source::Listed(listed) = &self.source { Some(listed) } else { None };
        self.stages.iter().chain(listed).any(|part| mentions(part, &mut is_random))
    }

    /// Runs the stages on the documents that pass `filter`.
    pub fn run(
        &self,
        filter: Option<Bson>,
        variables: &Variables,
        host: &dyn StageContext,
    ) -> Result<Documents> {
        host.check()?;
        let filter = filter.map(|filter| doc! { "$match": filter }.into());
        let stages: Vec<Bson> = filter.into_iter().chain(self.stages.iter().cloned()).collect();
        match &self.source {
            Source::Collection(name) => host.subquery(name, &stages, variables),
            Source::Listed(listed) => run_on_listed(listed, &stages, variables, host),
        }
    }
}

fn run_on_listed(
    listed: &Bson,
    stages: &[Bson],
    variables: &Variables,
    host: &dyn StageContext,
) -> Result<Documents> {
    let variables = &variables.for_reparse();
    let value = variables.evaluate(&Expr::parse(listed, variables)?)?;
    let Some(Bson::Array(items)) = value else {
        bail!(5858203, "$documents needs an array of objects, not {listed}");
    };
    let input = super::ranked(items.into_iter().map(|item| reshape::new_root(Some(item))));
    let stages = super::parse_pipeline(stages, variables)?;
    let mut reservation = host.budget().reserve("$documents");
    let rows = super::collect(super::apply_all(&stages, input, host)?, &mut reservation)?;
    Ok(Box::new(reservation.hold_for(rows.into_iter()).map(|row| Ok(row.document))))
}

/// `$unionWith`: the input, and then the subquery's rows.
#[derive(Debug)]
struct Union {
    subquery: Subquery,
    variables: Variables,
}

pub(super) fn parse_union(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let (name, pipeline) = match operand {
        Bson::String(name) => (Some(name.as_str()), None),
        _ => {
            let options = UNION.check("$unionWith", operand)?;
            (options.optional("coll", "a string", Bson::as_str)?, options.get("pipeline"))
        }
    };
    let bindings = &mut Bindings::parse(&Document::new(), variables)?;
    let subquery = Subquery::parse("$unionWith", 31441, name, pipeline, bindings)?;
    Ok(Stage::Transform(Arc::new(Union { subquery, variables: variables.clone() })))
}

impl Transform for Union {
    fn apply<'a>(&'a self, mut input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>> {
        // The subquery starts only if its rows are wanted.
        let run = move || self.subquery.run(None, &self.variables, host).unwrap_or_else(failed);
        let mut others = super::ranked(once_with(run).flatten());
        let mut has_input = true;
        Ok(Box::new(std::iter::from_fn(move || {
            let own = if has_input { input.next() } else { None };
            has_input = own.is_some();
            let mut row = own.or_else(|| others.next());
            if let Some(Ok(row)) = &mut row {
                row.rank.insert(0, u8::from(!has_input));
            }
            row
        })))
    }

    fn add_fields_read(&self, _: &mut FieldSet) -> bool {
        true
    }
}
