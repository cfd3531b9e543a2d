//! The keys by which a client, on a second connection, cancels its running statement.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// What the protocol calls a process id, and a secret. Both are random here.
type Id = (i32, i32);

#[derive(Clone, Default)]
pub struct Keys(Arc<Mutex<HashMap<Id, Arc<Notify>>>>);

/// One connection's, until it is dropped.
pub struct Key {
    pub id: Id,
    pub cancelled: Arc<Notify>,
    all: Keys,
}

impl Keys {
    #[expect(clippy::disallowed_methods, reason = "`clock` promises nothing about secrecy")]
    pub fn issue(&self) -> Key {
        let (id, cancelled) =
            ((rand::random_range(1..i32::MAX), rand::random()), Arc::new(Notify::new()));
        self.0.lock().insert(id, cancelled.clone());
        Key { id, cancelled, all: self.clone() }
    }

    /// It has no effect on a connection that is idle.
    pub fn cancel(&self, id: Id) {
        self.0.lock().get(&id).into_iter().for_each(|it| it.notify_waiters());
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.all.0.lock().remove(&self.id);
    }
}
