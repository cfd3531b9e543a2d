//! The three forms of an update: operators, a replacement and a pipeline.

use bson::{Bson, Document};
use sonde_model::order::compare;

use super::operator::{OPERATORS, Operator};
use super::path::Path;
use super::positions::{Positions, refuse_expr};
use super::{Edit, check_names};
use crate::error::{Error, Result, code, malformed};
use crate::expression::{CancelCheck, Variables};
use crate::filter::{Comparison, Filter, Predicate};
use crate::stage::{Reshape, Stage, parse_pipeline};
use crate::value::{footprint, is_operator};

const STAGES: [&str; 6] =
    ["$set", "$addFields", "$unset", "$project", "$replaceRoot", "$replaceWith"];
/// Bounds the memory that operators may fill, which `$[]` and far positions multiply. No document
/// that fits in 16 MiB of BSON comes near it.
const MAX_GROWTH_BYTES: usize = 512 << 20;

pub enum Update {
    Operators(Vec<(Path, Operator)>, Positions),
    Replacement(Document),
    Pipeline(Vec<Reshape>),
}

impl Update {
    pub fn parse(
        source: &Bson,
        edit: &Edit,
        filter: &Filter,
        variables: &Variables,
    ) -> Result<Self> {
        match source {
            Bson::Document(fields) if fields.keys().next().is_some_and(|it| is_operator(it)) => {
                let operators = parse_operators(fields, variables)?;
                let paths = operators.iter().map(|it| &it.0);
                let positions = Positions::parse(paths, filter, &edit.array_filters, variables)?;
                Ok(Self::Operators(operators, positions))
            }
            _ if !edit.array_filters.is_empty() => {
                Err(malformed("arrayFilters go with update operators only; remove them"))
            }
            Bson::Document(_) if edit.multi => {
                Err(malformed("a replacement is for one document; use $set to change many"))
            }
            Bson::Document(fields) => Ok(Self::Replacement(fields.clone())),
            Bson::Array(stages) => reshapes(stages, variables).map(Self::Pipeline),
            _ => Err(malformed(format!("an update is an object or a pipeline, not {source}"))),
        }
    }

    /// What a document becomes. It `is_insert` if it is an upsert's [`Self::seed`].
    pub fn apply(
        &self,
        old: &Document,
        is_insert: bool,
        check_cancelled: CancelCheck<'_>,
    ) -> Result<Document> {
        let mut new = match self {
            Self::Operators(operators, positions) => {
                apply_operators(operators, positions, old, is_insert, check_cancelled)?
            }
            Self::Replacement(new) => check_names(new, "a replacement").map(|()| new.clone())?,
            Self::Pipeline(stages) => stages
                .iter()
                .try_fold(old.clone(), |document, stage| stage.apply(document, check_cancelled))?,
        };
        match (old.get("_id"), new.get("_id")) {
            (None, _) => {}
            (Some(id), Some(kept))
                if compare(id, kept).is_eq()
                    && (is_insert
                        || !matches!(self, Self::Operators(..))
                        || id.element_type() == kept.element_type()) => {}
            (Some(id), None) if !matches!(self, Self::Operators(..)) => {
                new.insert("_id", id.clone());
            }
            (Some(id), _) => {
                bail!(
                    code::IMMUTABLE_FIELD,
                    "the update would change the _id {id}, which is immutable; insert a new \
                     document and delete this one"
                );
            }
        }
        Ok(new)
    }

    /// What an upsert starts from: the fields that its filter sets equal to a value.
    pub fn seed(&self, filter: &Filter) -> Result<Document> {
        refuse_expr(filter, "the filter of an upsert")?;
        let mut fields = Vec::new();
        equalities(filter, &mut fields)?;
        if let Self::Replacement(_) = self {
            fields.retain(|(path, _)| path.0[0] == "_id");
            if let Some((part, _)) = fields.iter().find(|(path, _)| path.0.len() > 1) {
                bail!(111, "to upsert a replacement, filter on all of _id, not {part}");
            }
        }
        // The order of an `_id`'s fields is part of its value, so it is the filter's.
        if let Some((outer, inner)) = Path::sort(&mut fields.clone()) {
            bail!(54, "an upsert cannot take both {outer} and {inner} from its filter");
        }
        let mut root = Bson::Document(Document::new());
        for (path, value) in fields {
            path.set(&mut root, value.clone())?;
        }
        Ok(into_document(root))
    }
}

/// Stages that each make one document from one.
pub fn reshapes(stages: &[Bson], variables: &Variables) -> Result<Vec<Reshape>> {
    let mut names = stages.iter().filter_map(Bson::as_document).flat_map(Document::keys);
    if let Some(name) = names.find(|name| !STAGES.contains(&name.as_str())) {
        bail!(72, "an update takes {}, but not {name}", STAGES.join(", "));
    }
    let reshape = |stage| match stage {
        Stage::Reshape(reshape) => Ok(reshape),
        _ => Err(Error::internal("an update has a stage that does not reshape")),
    };
    parse_pipeline(stages, variables)?.into_iter().map(reshape).collect()
}

fn parse_operators(source: &Document, variables: &Variables) -> Result<Vec<(Path, Operator)>> {
    let mut operators = Vec::new();
    for (name, fields) in source {
        let Some((_, parse)) = OPERATORS.iter().find(|known| known.0 == name) else {
            let known = OPERATORS.map(|known| known.0);
            return Err(Error::unsupported(code::FAILED_TO_PARSE, "update operator", name, known));
        };
        let refuse = || malformed(format!("{name} needs an object of fields, not {fields}"));
        for (dotted, operand) in fields.as_document().ok_or_else(refuse)? {
            let (path, operator) = (Path::parse(dotted)?, parse(operand, variables)?);
            operators.extend(operator.counterpart(&path)?);
            operators.push((path, operator));
        }
    }
    sort(&mut operators).map(|()| operators)
}

fn sort<T>(operators: &mut [(Path, T)]) -> Result<()> {
    let Some((outer, inner)) = Path::sort(operators) else { return Ok(()) };
    bail!(40, "updating {inner} conflicts with updating {outer}; change each field once")
}

fn apply_operators(
    operators: &[(Path, Operator)],
    positions: &Positions,
    old: &Document,
    is_insert: bool,
    check_cancelled: CancelCheck<'_>,
) -> Result<Document> {
    let mut root = Bson::Document(old.clone());
    let mut steps = Vec::new();
    let mut growth = 0;
    let mut grow = |bytes: usize| {
        growth += bytes;
        if growth > MAX_GROWTH_BYTES {
            bail!(10334, "the update builds a document of over 16 MiB; divide it");
        }
        check_cancelled()
    };
    for (path, operator) in operators {
        let places = positions.expand(path, &root, !is_insert)?;
        grow(places.len() * path.0.len() * 2 * size_of::<String>())?;
        steps.extend(places.into_iter().map(|place| (place, operator)));
    }
    sort(&mut steps)?;
    for (path, operator) in steps {
        let Some(value) = operator.apply(&path, &mut root, is_insert)? else { continue };
        if is_operator(&path.0[0]) {
            bail!(code::DOLLAR_PREFIXED_NAME, "the field {path} starts with $; rename it");
        }
        grow(footprint(&value))?;
        grow(path.set(&mut root, value)? * size_of::<Bson>())?;
    }
    Ok(into_document(root))
}

fn equalities<'a>(filter: &'a Filter, found: &mut Vec<(Path, &'a Bson)>) -> Result<()> {
    match filter {
        Filter::And(all) => all.iter().try_for_each(|filter| equalities(filter, found))?,
        Filter::Or(any) if any.len() == 1 => equalities(&any[0], found)?,
        Filter::Field(path, Predicate::Compare(Comparison::Eq, value)) => {
            found.push((Path::parse(path.as_str())?, value));
        }
        Filter::Field(path, Predicate::In(values)) if values.len() == 1 => {
            found.push((Path::parse(path.as_str())?, &values[0]));
        }
        _ => {}
    }
    Ok(())
}

/// Paths change what is inside a root, and never its type.
fn into_document(root: Bson) -> Document {
    if let Bson::Document(fields) = root { fields } else { Document::new() }
}
