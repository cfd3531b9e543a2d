//! Keeps backups in a [`Store`], which is a folder or a prefix in S3.
//!
//! ```text
//! backups/ID.json   a manifest: every file that this backup needs, with its checksum. It is written last
//! data/ID/N         a piece that backup ID added. Later manifests list it too, while it is unchanged
//! pending/ID.json   a backup that is under way, and the files of earlier ones that it may list
//! ```
//!
//! No file is ever changed, so a backup that is killed harms no other, and each manifest restores alone.
//!
//! There are no locks. A backup first writes its pending file, and only then checks that the files it
//! builds on are still listed by a manifest. A prune first deletes manifests, and only then reads what
//! is pending. So one of the two sees the other.

mod manifest;
mod prune;
mod restore;
mod schedule;
mod store;
mod take;

pub use self::manifest::Manifest;
pub use self::prune::{Pruned, prune};
pub use self::restore::{newest_with, restore_cluster, restore_collection, verify};
pub use self::schedule::{Schedule, run_schedule};
pub use self::store::Store;
pub use self::take::take;
