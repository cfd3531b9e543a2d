//! Users' records in the catalog.

use super::Router;
use crate::catalog::{Change, UserChange};
use crate::error::Result;

impl Router {
    pub async fn change_user(&self, change: UserChange) -> Result<()> {
        self.change(Change::User { change }).await
    }
}
