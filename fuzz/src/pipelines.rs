//! Pipelines and edits as JSON: `{aggregate, pipeline, let, explain}`, or an update's statement.

use anyhow::{Result, ensure};
use bson::{Bson, Document};
use rand::rngs::StdRng;
use sonde_model::Namespace;
use sonde_query::{Edit, Error, ErrorKind, Queries, Request, Version};
use tokio::runtime::Runtime;

use crate::Target;
use crate::mutation::Vocabulary;
use crate::plant::{self, PATIENCE, Plant};

pub struct Pipelines {
    examples: Vec<Document>,
    vocabulary: Vocabulary,
    edited: Vec<Document>,
    /// Before the plant, so that its tasks end before their folder goes.
    runtime: Runtime,
    plant: Plant,
}

impl Pipelines {
    pub fn open() -> Result<Self> {
        let (runtime, mut examples) = (Runtime::new()?, plant::aggregations());
        for (at, example) in examples.iter_mut().enumerate() {
            example.extend((at % 8 == 0).then(|| ("explain".to_owned(), Bson::from(true))));
        }
        let updates = plant::edits().filter_map(|command| command.get("updates").cloned());
        examples.extend(updates.flat_map(|statements| plant::documents(&statements)));
        let (vocabulary, plant) = (Vocabulary::of(&examples)?, runtime.block_on(Plant::open())?);
        Ok(Self { examples, vocabulary, edited: plant::edited(), runtime, plant })
    }

    async fn answer(&self, queries: &Queries, input: &Document) -> Option<Result<(), Error>> {
        let part = |name| input.get_document(name).cloned().unwrap_or_default();
        if let Some(update) = input.get("u") {
            let multi = input.contains_key("multi");
            let edit = Edit {
                filter: part("q"),
                update: Some(update.clone()),
                array_filters: input.get("arrayFilters").map(plant::documents).unwrap_or_default(),
                upsert: input.contains_key("upsert"),
                multi,
                sort: part("sort"),
                variables: part("let").into(),
                returns: (!multi).then_some(Version::After),
                fields: part("fields"),
                is_dry_run: false,
            };
            return Some(queries.evaluate_edit(edit, self.edited.clone(), PATIENCE).await);
        }
        let name: Namespace = format!("plant.{}", input.get_str("aggregate").ok()?).parse().ok()?;
        let mut request = Request::new(name, input.get_array("pipeline").ok()?.clone());
        (request.variables, request.timeout) = (part("let"), Some(PATIENCE));
        // Explaining stores nothing, so no input changes what the next one meets.
        let last = request.pipeline.last().and_then(Bson::as_document);
        let stores = last.is_some_and(|it| it.contains_key("$out") || it.contains_key("$merge"));
        Some(match stores || input.contains_key("explain") {
            true => queries.explain(request).await.map(|plan| drop(to_json(plan))),
            false => aggregate(queries, request).await,
        })
    }
}

impl Target for Pipelines {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self.examples.iter().cloned().map(to_json).collect())
    }

    fn run(&mut self, input: &[u8]) -> Result<bool> {
        let Some(input) = from_json(input) else { return Ok(false) };
        let outcome = self.runtime.block_on(async {
            let queries = Queries::new(self.plant.router());
            let outcome = self.answer(&queries, &input).await;
            queries.shutdown().await;
            outcome
        });
        if let Some(Err(error)) = &outcome {
            ensure!(error.kind() != ErrorKind::Internal, "an internal error: {error}");
        }
        Ok(matches!(outcome, Some(Ok(()))))
    }

    fn vary(&self, input: &[u8], rng: &mut StdRng) -> Option<Vec<u8>> {
        self.vocabulary.vary(from_json(input)?, rng).map(to_json)
    }
}

async fn aggregate(queries: &Queries, request: Request) -> Result<(), Error> {
    let mut cursor = queries.aggregate(request).await?;
    while let Some(batch) = cursor.next_batch().await? {
        batch.into_iter().map(to_json).for_each(drop);
    }
    Ok(())
}

fn from_json(input: &[u8]) -> Option<Document> {
    plant::parse(str::from_utf8(input).ok()?).ok()?.as_document().cloned()
}

fn to_json(document: Document) -> Vec<u8> {
    Bson::Document(document).into_relaxed_extjson().to_string().into_bytes()
}
