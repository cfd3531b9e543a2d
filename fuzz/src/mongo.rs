//! What a client sends on one connection to the MongoDB port.

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use rand::Rng;
use rand::rngs::StdRng;
use sonde::OfflineServer;
use sonde_model::value::parse_document;
use tokio::runtime::Runtime;

use crate::Target;
use crate::mutation::Vocabulary;
use crate::plant::{self, PATIENCE, Plant};

const OP_QUERY: u32 = 2004;
const OP_MSG: u32 = 2013;
/// Where the document begins in an `OP_MSG`, and in an `OP_REPLY`.
const BODY: usize = 21;
const LEGACY_BODY: usize = 36;
const INTERNAL_ERROR: i32 = 1;
/// Commands add and drop data, so a node is replaced after this many.
const COMMANDS_PER_NODE: usize = 1_000;

pub struct Mongo {
    commands: Vec<Document>,
    vocabulary: Vocabulary,
    /// Before the node, so that its tasks end before their folder goes.
    runtime: Runtime,
    node: Option<(Plant, OfflineServer)>,
    answered: usize,
}

impl Mongo {
    pub fn open() -> Result<Self> {
        let own = plant::lines(include_str!("../commands.jsonl"));
        let mut commands = plant::documents(&own.collect());
        commands.extend(plant::aggregations().into_iter().step_by(80));
        for fields in plant::edits().step_by(4) {
            let name = match fields.keys().next().map(String::as_str) {
                Some("documents") => "insert",
                Some("updates") => "update",
                Some("deletes") => "delete",
                _ => "findAndModify",
            };
            commands.push(doc! { name: "edited" }.into_iter().chain(fields).collect());
        }
        for command in commands.iter_mut().filter(|command| !command.contains_key("$db")) {
            command.insert("$db", "plant");
        }
        let vocabulary = Vocabulary::of(&commands)?;
        Ok(Self { commands, vocabulary, runtime: Runtime::new()?, node: None, answered: 0 })
    }
}

impl Target for Mongo {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        let hello = doc! { "$query": { "isMaster": 1 } }.to_vec()?;
        let mut seeds = vec![frame(OP_QUERY, &[&[0; 4], b"admin.$cmd\0", &[0; 8], &hello])];
        for command in &self.commands {
            seeds.push(message(command.clone(), false)?);
            seeds.push(message(command.clone(), true)?);
        }
        seeds.push(seeds[..2].concat());
        seeds.dedup();
        Ok(seeds)
    }

    fn run(&mut self, input: &[u8]) -> Result<bool> {
        let Self { runtime, node, answered, .. } = self;
        let replies = runtime.block_on(async {
            if let Some((plant, server)) = node.take_if(|_| *answered >= COMMANDS_PER_NODE) {
                server.shutdown().await;
                plant.close().await?;
            }
            let (_, server) = match node {
                Some(node) => node,
                None => {
                    let plant = Plant::open().await?;
                    let server = OfflineServer::start(plant.router());
                    *answered = 0;
                    node.insert((plant, server))
                }
            };
            anyhow::Ok(server.exchange(input.to_vec().into(), PATIENCE).await)
        })?;
        *answered += replies.len();
        let mut is_accepted = false;
        for reply in replies {
            ensure!(reply[..4] == (reply.len() as u32).to_le_bytes(), "a reply's length is wrong");
            let start = if reply[12..16] == OP_MSG.to_le_bytes() { BODY } else { LEGACY_BODY };
            let reply = Document::from_reader(&reply[start..]).context("a reply is not BSON")?;
            ensure!(reply.get_i32("code").ok() != Some(INTERNAL_ERROR), "{reply}");
            is_accepted |= reply.get_f64("ok")? == 1.0;
        }
        Ok(is_accepted)
    }

    fn vary(&self, input: &[u8], rng: &mut StdRng) -> Option<Vec<u8>> {
        let command = self.vocabulary.vary(parse_document(input.get(BODY..)?).ok()?, rng)?;
        message(command, rng.random_bool(0.2)).ok()
    }
}

/// With `has_sequence`, a write's documents or statements get a section of their own.
fn message(mut command: Document, has_sequence: bool) -> Result<Vec<u8>> {
    let mut sequences = Vec::new();
    for name in ["documents", "updates", "deletes"].into_iter().filter(|_| has_sequence) {
        let Some(items) = command.remove(name) else { continue };
        let mut section = [name.as_bytes(), &[0]].concat();
        for document in plant::documents(&items) {
            section.extend(document.to_vec()?);
        }
        sequences.extend([&[1], &(4 + section.len() as u32).to_le_bytes()[..], &section].concat());
    }
    Ok(frame(OP_MSG, &[&[0; 5], &command.to_vec()?, &sequences]))
}

fn frame(operation: u32, parts: &[&[u8]]) -> Vec<u8> {
    let rest = parts.concat();
    let header = [16 + rest.len() as u32, 1, 0, operation].map(u32::to_le_bytes);
    [header.as_flattened(), &rest].concat()
}
