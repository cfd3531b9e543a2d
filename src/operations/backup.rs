//! Backups.

use sonde_cluster::Backup;

use super::{Operations, Result};

impl Operations {
    /// It holds every collection, and the catalog with its secrets.
    pub async fn backup(&self) -> Result<Backup> {
        Ok(sonde_cluster::backup(&self.router).await?)
    }
}
