//! Limits that keep a pipeline, and the documents that it builds, within the stack and memory.

use bson::Bson;
use sonde_model::value::MAX_DEPTH;

use crate::error::{Result, code};
use crate::value::{Argument, FieldPath, Value};

/// MongoDB's limit. It also bounds the stack, on which each stage calls the one before.
const MAX_STAGES: usize = 1000;
/// MongoDB's limit.
const MAX_SUB_PIPELINES: usize = 20;
/// Each stage may wrap or double what the one before made, so what they make is bounded too.
const MAX_BUILT_DEPTH: usize = 200;
const MAX_BUILT_BYTES: usize = 64 << 20;
/// About what a small field takes as BSON.
const VALUE_BYTES: usize = 16;

pub(super) fn check_pipeline(pipeline: &[Bson]) -> Result<()> {
    if count_stages(pipeline, 0)? > MAX_STAGES {
        bail!(
            7749501,
            "a pipeline has at most {MAX_STAGES} stages, sub-pipelines included; join stages of \
             one kind, or keep a part's results with $out"
        );
    } else if pipeline.iter().any(|stage| size(stage, MAX_DEPTH).is_none()) {
        bail!(code::OVERFLOW, "a stage nests more than {MAX_DEPTH} levels deep; flatten it");
    }
    Ok(())
}

fn count_stages(pipeline: &[Bson], depth: usize) -> Result<usize> {
    if depth > MAX_SUB_PIPELINES {
        bail!(
            232,
            "sub-pipelines nest more than {MAX_SUB_PIPELINES} deep; keep the inner results with $out"
        );
    }
    let mut count = pipeline.len().max(1);
    for (name, operand) in pipeline.iter().filter_map(Bson::as_document).flatten() {
        for (option, value) in operand.as_document().into_iter().flatten() {
            if let ("$facet", _, Bson::Array(inner))
            | ("$lookup" | "$unionWith", "pipeline", Bson::Array(inner)) =
                (name.as_str(), option.as_str(), value)
            {
                count += count_stages(inner, depth + 1)?;
            }
        }
    }
    Ok(count)
}

/// A path that a stage writes to.
pub(super) fn output_path(dotted: &str) -> Result<FieldPath> {
    if dotted.split('.').count() > MAX_DEPTH {
        bail!(code::OVERFLOW, "a field path has more than {MAX_DEPTH} names; flatten it");
    }
    FieldPath::parse(dotted)
}

/// Checks the values that a stage has made for one document.
pub(super) fn check<'a>(mut values: impl Iterator<Item = &'a Bson>) -> Result<()> {
    let mut limit = OutputLimit::default();
    values.try_for_each(|value| limit.add(value))
}

/// Checks the values of one document as a stage makes them.
#[derive(Default)]
pub(super) struct OutputLimit {
    bytes: usize,
}

impl OutputLimit {
    pub fn admit(&mut self, value: Value) -> Result<Value> {
        value.iter().try_for_each(|value| self.add(value)).map(|()| value)
    }

    fn add(&mut self, value: &Bson) -> Result<()> {
        self.bytes += size(value, MAX_BUILT_DEPTH).ok_or_else(|| {
            invalid!(code::OVERFLOW, "a stage built a value over {MAX_BUILT_DEPTH} levels deep")
        })?;
        check_built_bytes(self.bytes)
    }
}

/// Refuses a document under construction once it has so many bytes.
pub fn check_built_bytes(bytes: usize) -> Result<()> {
    let limit = MAX_BUILT_BYTES >> 20;
    ensure!(
        bytes <= MAX_BUILT_BYTES,
        10334,
        "a stage built a document of over {limit} MiB; keep less in it"
    );
    Ok(())
}

/// Roughly its size as BSON, unless it nests more than `levels` deep.
fn size(value: &Bson, levels: usize) -> Option<usize> {
    let below = |inner| size(inner, levels.checked_sub(1)?);
    let contents = match value {
        Bson::Document(fields) => fields.values().map(below).sum::<Option<_>>()?,
        Bson::Array(items) => items.iter().map(below).sum::<Option<_>>()?,
        Bson::String(text) => text.len(),
        Bson::Binary(binary) => binary.bytes.len(),
        _ => 0,
    };
    Some(VALUE_BYTES + contents)
}

/// The stages of a pipeline that is the operand of another stage, of which none is `forbidden`.
pub(super) fn sub_pipeline<'a>(
    source: Argument<'a>,
    [not_array, not_stage, is_forbidden]: [i32; 3],
    forbidden: &[&str],
) -> Result<&'a [Bson]> {
    let stages = source.array(not_array)?;
    if stages.iter().any(|stage| stage.as_document().is_none()) {
        return Err(source.malformed(not_stage, "an array of stages"));
    }
    match names(stages).find(|name| forbidden.contains(name)) {
        Some(name) => bail!(is_forbidden, "{name} cannot be used inside {}", source.subject()),
        None => Ok(stages),
    }
}

pub(super) fn names(stages: &[Bson]) -> impl Iterator<Item = &str> {
    stages.iter().filter_map(|stage| Some(stage.as_document()?.keys().next()?.as_str()))
}
