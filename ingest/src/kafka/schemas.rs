//! Gets a member its schemas without holding it up, however long the registry is away.

use sonde_cluster::clock::Instant;
use std::sync::Arc;

use super::errand::Errand;
use super::health::{Health, Trouble};
use super::member::RETRY_AFTER;
use super::registry::Registry;
use super::session::TICK;
use crate::decode::{Schema, SchemaId};

pub(super) struct Schemas {
    registry: Arc<Registry>,
    health: Arc<Health>,
    fetch: Option<(SchemaId, Errand<Arc<Schema>>)>,
    failed: Option<Instant>,
    has_given_unknown: bool,
}

impl Schemas {
    pub(super) fn new(registry: Arc<Registry>, health: Arc<Health>) -> Self {
        Self { registry, health, fetch: None, failed: None, has_given_unknown: false }
    }

    /// Waits a tick at most. After `None`, ask again.
    pub(super) fn get(&mut self, id: SchemaId) -> Option<Arc<Schema>> {
        if self.fetch.as_ref().is_none_or(|fetch| fetch.0 != id) {
            if let Some(schema) = self.registry.found(id) {
                return Some(schema);
            }
            if self.failed.is_some_and(|at| at.elapsed() < RETRY_AFTER) {
                std::thread::sleep(TICK);
                return None;
            }
            let registry = self.registry.clone();
            self.fetch = Some((id, Errand::start(move || registry.schema(id))));
        }
        let outcome = self.fetch.as_ref()?.1.outcome(TICK)?;
        self.fetch = None;
        match outcome {
            Ok(schema) => {
                self.health.clear(&[Trouble::Registry]);
                self.has_given_unknown |= self.registry.found(id).is_none();
                Some(schema)
            }
            Err(why) => {
                self.health.report(Trouble::Registry, why);
                self.failed = Some(Instant::now());
                None
            }
        }
    }

    /// Whether, since the last call, `get` has stood in for a schema that the registry lacks.
    pub(super) fn take_has_given_unknown(&mut self) -> bool {
        std::mem::take(&mut self.has_given_unknown)
    }
}
