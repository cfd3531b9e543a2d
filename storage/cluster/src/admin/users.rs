//! Users' records in the catalog.

use crate::catalog::{Change, UserChange};
use crate::error::Result;
use crate::router::Router;

pub async fn change_user(router: &Router, change: UserChange) -> Result<()> {
    router.change(Change::User { change }).await
}

/// Carries out the reset that [`crate::request_admin_reset`] left in this node's folder, if any.
pub async fn apply_admin_reset(router: &Router) -> Result<()> {
    let Some(disk) = &router.host.replicas.disk else { return Ok(()) };
    let Some(user) = disk.folder.admin_reset()? else { return Ok(()) };
    let name = user.name.clone();
    change_user(&router, UserChange::Put { user }).await?;
    tracing::warn!("the user {name:?} has a new password and every right, by `user reset-admin`");
    disk.folder.clear_admin_reset()
}
