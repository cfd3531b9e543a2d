//! What an evaluator reports of its alerts.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Health {
    pub node: String,
    pub error: Option<String>,
    /// Those that have started.
    pub alerts: Vec<AlertHealth>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct AlertHealth {
    pub id: u32,
    pub firing: u64,
    pub is_current: bool,
    pub error: Option<String>,
    pub webhook_error: Option<String>,
}

impl Health {
    pub fn of(&self, id: u32) -> Option<&AlertHealth> {
        self.alerts.iter().find(|it| it.id == id)
    }
}
