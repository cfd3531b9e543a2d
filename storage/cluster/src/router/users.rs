//! Users' records in the catalog.

use super::Router;
use crate::catalog::{Change, UserChange};
use crate::error::Result;

impl Router {
    pub async fn change_user(&self, change: UserChange) -> Result<()> {
        self.change(Change::User { change }).await
    }

    /// Carries out the reset that [`crate::request_admin_reset`] left in this node's folder, if any.
    pub async fn apply_admin_reset(&self) -> Result<()> {
        let Some(disk) = &self.node.members.disk else { return Ok(()) };
        let Some(user) = disk.folder.admin_reset()? else { return Ok(()) };
        let name = user.name.clone();
        self.change_user(UserChange::Put { user }).await?;
        tracing::warn!(
            "the user {name:?} has a new password and every right, by `user reset-admin`"
        );
        disk.folder.clear_admin_reset()
    }
}
