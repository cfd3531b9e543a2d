//! The `--pipeline` of a source or an import: stages that need one message only.
//!
//! [`Transform::apply`] defines what it means, on documents. Most pipelines only rename, scale, filter
//! and drop, and most messages have the fields of the last one. For those, `program` works out once
//! which values the output has, so that no document is built.

mod program;

use std::cell::Cell;

use bson::{Bson, Document};

pub use self::program::{Outcome, Program};
use crate::error::{Result, bad};
use crate::expression::{CancelCheck, Expr, Scope, Variables};
use crate::stage::{Stage, parse_pipeline};
use crate::value::{FieldPath, document_footprint};

const STAGES: [&str; 8] = [
    "$match",
    "$set",
    "$addFields",
    "$project",
    "$unset",
    "$unwind",
    "$replaceWith",
    "$replaceRoot",
];
/// What a broker says of a message, in the order of [`Metadata`].
const VARIABLES: [&str; 3] = ["topic", "key", "headers"];
/// These keep the recursion within the stack of any thread.
const MAX_STAGES: usize = 32;
const MAX_DEPTH: usize = 32;
/// The memory of the documents that one message becomes.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// A step is one stage on one document, or about a mebibyte of values that an expression makes.
/// Unlike a time limit, this ends a replay at the same point.
const MAX_STEPS: usize = 1_000_000;

/// A message's topic, key and headers. Each may be missing.
pub type Metadata = [Option<Bson>; VARIABLES.len()];

#[derive(Debug)]
pub struct Transform {
    stages: Vec<Stage>,
    reads_metadata: bool,
    /// The fields that `$set` and `$project` give an expression.
    assigned: Vec<String>,
}

/// What became of one message.
#[derive(Debug, Default)]
pub struct Transformed {
    pub documents: Vec<Document>,
    /// How many documents a `$match` dropped, or an `$unwind` found no item in.
    pub dropped: u64,
    /// Roughly the memory of `documents`.
    pub bytes: usize,
}

impl Transform {
    pub fn parse(pipeline: &[Bson]) -> Result<Self> {
        if pipeline.len() > MAX_STAGES {
            return Err(bad(format!("it has more than {MAX_STAGES} stages; join some of them")));
        }
        let mut names = pipeline.iter().filter_map(Bson::as_document).flat_map(Document::keys);
        if let Some(name) = names.find(|name| !STAGES.contains(&name.as_str())) {
            let allowed = STAGES.join(", ");
            return Err(bad(format!("{name} is not a stage for one message; use {allowed}")));
        }
        let mut reads_metadata = false;
        pipeline.iter().try_for_each(|stage| inspect(stage, MAX_DEPTH, &mut reads_metadata))?;
        let variables = VARIABLES.into_iter().fold(Variables::default(), Variables::with_local);
        let operands = pipeline.iter().filter_map(Bson::as_document).flatten();
        let assigned = operands
            .filter(|(name, _)| matches!(name.as_str(), "$set" | "$addFields" | "$project"))
            .flat_map(|(_, fields)| fields.as_document().into_iter().flatten())
            .filter(|(_, value)| matches!(value, Bson::String(_) | Bson::Document(_)))
            .map(|(name, _)| name.clone());
        let stages = parse_pipeline(pipeline, &variables)?;
        Ok(Self { stages, reads_metadata, assigned: assigned.collect() })
    }

    /// If not, the metadata may be left empty.
    pub fn reads_metadata(&self) -> bool {
        self.reads_metadata
    }

    /// Whether some stage assigns a top-level field.
    pub fn sets(&self, name: &str) -> bool {
        self.assigned.iter().any(|path| crate::stage::root(path) == name)
    }

    /// The input field that an output field is a copy of, if it is one.
    pub fn source_of(&self, dotted: &str) -> Option<String> {
        let source = |path: FieldPath, stage: &Stage| match stage {
            Stage::Reshape(reshape) => match &*reshape.source_of(&path)? {
                Expr::Field(source) => Some(source.clone()),
                _ => None,
            },
            _ => stage.keeps(crate::stage::root(path.as_str())).then_some(path),
        };
        let path = self.stages.iter().rev().try_fold(FieldPath::lenient(dotted), source)?;
        Some(path.as_str().into())
    }

    pub fn apply(&self, document: Document, metadata: &Metadata) -> Result<Transformed> {
        let steps = Cell::new(0);
        let check = || match steps.replace(steps.get() + 1) {
            MAX_STEPS.. => Err(bad("it does too much work on one message; send smaller ones")),
            _ => Ok(()),
        };
        let mut output = Transformed::default();
        run(&self.stages, document, metadata, &check, &mut output).map(|()| output)
    }
}

fn run(
    stages: &[Stage],
    mut document: Document,
    metadata: &Metadata,
    check: CancelCheck<'_>,
    output: &mut Transformed,
) -> Result<()> {
    for (at, stage) in stages.iter().enumerate() {
        let outermost = Scope::cancellable(&document, check)?;
        let scope = outermost.with(0, metadata);
        match stage {
            Stage::Match(filter) if !filter.matches_in(&scope)? => {
                output.dropped += 1;
                return Ok(());
            }
            Stage::Reshape(reshape) => {
                let values = reshape.evaluate(&scope)?;
                document = reshape.assemble(document, values)?;
            }
            Stage::Unwind(unwind) => {
                let mut items = unwind.documents_of(document).peekable();
                output.dropped += u64::from(items.peek().is_none());
                return items
                    .try_for_each(|it| run(&stages[at + 1..], it, metadata, check, output));
            }
            _ => {}
        }
    }
    output.bytes += document_footprint(&document);
    if output.bytes > MAX_OUTPUT_BYTES {
        let most = MAX_OUTPUT_BYTES >> 20;
        return Err(bad(format!(
            "it makes over {most} MiB of one message; $project before $unwind"
        )));
    }
    sonde_cluster::memory::charge(output.bytes);
    output.documents.push(document);
    Ok(())
}

/// Refuses what would differ on a replay, and notes whether the metadata is read.
fn inspect(source: &Bson, levels: usize, reads_metadata: &mut bool) -> Result<()> {
    let unrepeatable = |name: &str| {
        bad(format!(
            "{name} would give another result when a message comes again; leave it out. A source \
             gives a time to a message that has none"
        ))
    };
    let below = || {
        let too_deep = || bad(format!("it nests over {MAX_DEPTH} levels deep; use more stages"));
        levels.checked_sub(1).ok_or_else(too_deep)
    };
    match source {
        Bson::String(text) if let Some(path) = text.strip_prefix("$$") => {
            match crate::stage::root(path) {
                "NOW" | "CLUSTER_TIME" => return Err(unrepeatable(text)),
                name => *reads_metadata |= VARIABLES.contains(&name),
            }
        }
        Bson::Array(items) => {
            items.iter().try_for_each(|item| inspect(item, below()?, reads_metadata))?;
        }
        Bson::Document(fields) => {
            for (name, value) in fields {
                match name.as_str() {
                    "$rand" | "$sampleRate" => return Err(unrepeatable(name)),
                    "$literal" => {}
                    _ => inspect(value, below()?, reads_metadata)?,
                }
            }
        }
        _ => {}
    }
    Ok(())
}
