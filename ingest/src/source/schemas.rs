//! Fetches schemas in the background, so that a slow registry cannot hold up the consumer's group.

use std::sync::Arc;
use std::time::Duration;

use super::health::{Component, Health};
use super::member::POLL_INTERVAL;
use super::registry::Registry;
use super::task::TaskSlot;
use crate::decode::{Decoder, Envelope, Schema, SchemaId};

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct SchemaFetcher {
    registry: Arc<Registry>,
    fetch: TaskSlot<(SchemaId, Arc<Schema>)>,
    /// How long the next fetch waits before it begins.
    delay: Duration,
    /// The decoder was given a placeholder for a schema that the registry does not have.
    pub has_given_placeholder: bool,
}

impl SchemaFetcher {
    pub fn new(registry: Arc<Registry>) -> Self {
        let fetch = TaskSlot::new();
        Self { registry, fetch, delay: Duration::ZERO, has_given_placeholder: false }
    }

    /// Gives the decoder the schemas that a record needs. Returns false if one has yet to come.
    pub fn supply(
        &mut self,
        decoder: &mut Decoder,
        value: &[u8],
        envelope: &Envelope<'_>,
        health: &Health,
    ) -> bool {
        while let Some(id) = decoder.wanted_schema(value, envelope) {
            if self.fetch.is_idle() {
                if let Some(schema) = self.registry.cached(id) {
                    decoder.add_schema(id, schema);
                    continue;
                }
                let registry = self.registry.clone();
                let delay = std::mem::take(&mut self.delay);
                self.fetch.spawn_blocking(move || {
                    std::thread::sleep(delay);
                    Ok((id, registry.schema(id)?))
                });
            }
            match self.fetch.poll(POLL_INTERVAL) {
                Ok(Some((id, schema))) => {
                    health.clear(&[Component::Registry]);
                    self.has_given_placeholder |= self.registry.cached(id).is_none();
                    decoder.add_schema(id, schema);
                }
                Ok(None) => return false,
                Err(why) => {
                    health.report(Component::Registry, why);
                    self.delay = RETRY_DELAY;
                    return false;
                }
            }
        }
        true
    }
}
