//! The pipeline that `$lookup` or `$unionWith` runs on another collection, or on `$documents`.

use bson::{Bson, doc};

use super::bindings::{Bindings, mentions};
use super::{Documents, Host, Row, apply_all, options, parse, reshape};
use crate::error::{Error, Result, code};
use crate::expression::{Expr, Variables};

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
        let stages = pipeline.map(|p| parse::sub_pipeline(stage, [code::TYPE_MISMATCH; 2], p));
        let mut stages = stages.transpose()?.unwrap_or_default();
        parse::forbid(stage, writes, &["$out", "$merge"], stages)?;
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
                let message =
                    format!("{stage} needs either a collection's name or a first stage $documents");
                return Err(Error::invalid(
                    collection.map_or(code::FAILED_TO_PARSE, |_| 73),
                    message,
                ));
            }
        };
        bindings.check(stages)?;
        Ok(Self { source, stages: stages.into() })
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
        host: &dyn Host,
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
    host: &dyn Host,
) -> Result<Documents> {
    let variables = &variables.for_reparse();
    let value = variables.evaluate(&Expr::parse(listed, variables)?)?;
    let Some(Bson::Array(items)) = value else {
        return Err(options::needs("$documents", 5858203, "an array of objects", listed));
    };
    let input = items.into_iter().enumerate().map(|(at, item)| {
        Ok(Row { rank: at.to_be_bytes().into(), document: reshape::new_root(Some(item))? })
    });
    let stages = parse::parse_pipeline(stages, variables)?;
    let mut reservation = host.budget().reserve("$documents");
    let (mut documents, mut bytes) = (Vec::new(), 0);
    for row in apply_all(&stages, Box::new(input), host)? {
        let row = row?;
        bytes += row.footprint();
        reservation.grow_to(bytes)?;
        documents.push(row.document);
    }
    Ok(Box::new(documents.into_iter().map(move |document| {
        let _held_until_the_last = &reservation;
        Ok(document)
    })))
}
