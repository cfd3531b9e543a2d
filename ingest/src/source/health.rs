//! What a member holds and what it waits for, as `status` shows it.

use parking_lot::Mutex;

use super::progress::Partitions;
use super::stall::Stall;

/// What has failed. A member keeps the last error of each, until that one is seen to work again.
#[derive(Clone, Copy)]
pub enum Component {
    /// Storage or the consumer itself. Cleared by a durable write, or an empty assignment.
    Consumer,
    /// Cleared when a broker answers.
    Broker,
    /// The topic or the group. Cleared when records or partitions arrive.
    Topic,
    /// Cleared when a schema or a new assignment arrives.
    Registry,
}

#[derive(Default)]
pub struct Health {
    source: String,
    /// `None` while the member is outside its group, or does not hold the MQTT session.
    pub partitions: Mutex<Option<Partitions>>,
    pub stalls: Mutex<Vec<Stall>>,
    /// By [`Component`].
    errors: Mutex<[Option<String>; 4]>,
}

impl Health {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    pub fn error(&self) -> Option<String> {
        self.errors.lock().iter().flatten().next().cloned()
    }

    pub fn report(&self, failed: Component, why: String) {
        if self.errors.lock()[failed as usize].replace(why.clone()).is_none() {
            tracing::warn!(source = self.source, "the source is waiting: {why}");
        }
    }

    pub fn has_failed(&self, component: Component) -> bool {
        self.errors.lock()[component as usize].is_some()
    }

    pub fn clear(&self, working: &[Component]) {
        let mut errors = self.errors.lock();
        let cleared = working.iter().filter_map(|&it| errors[it as usize].take()).count();
        if cleared > 0 && errors.iter().all(Option::is_none) {
            tracing::info!(source = self.source, "the source has resumed");
        }
    }

    pub fn assigned(&self, partitions: &Partitions) {
        *self.partitions.lock() = Some(partitions.clone());
        self.clear(&[Component::Broker, Component::Topic, Component::Registry]);
        if partitions.is_empty() {
            self.clear(&[Component::Consumer]);
        }
    }

    pub fn revoked(&self) {
        self.partitions.lock().iter_mut().for_each(Partitions::clear);
        self.stalls.lock().clear();
    }

    pub fn paused(&self) {
        *self.partitions.lock() = None;
        *self.errors.lock() = Default::default();
    }
}
