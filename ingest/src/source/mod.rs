//! What all sources share, whichever broker they read.
//!
//! A `Source` is a record in the catalog, with its `SourceSettings` and its progress. Every data node
//! has a `Member` for it, whose thread runs `kafka/` or `mqtt/`. Either one goes round this loop:
//!
//! ```text
//! broker -> Batcher::add -> Write::store -> commit the offsets, or acknowledge the messages
//! ```
//!
//! | Files | Job |
//! |---|---|
//! | `record`, `settings`, `catalog`, `progress` | What the catalog keeps of a source |
//! | `member`, `health`, `stall`, `task` | A node's thread for it, and what that waits for |
//! | `batcher`, `write`, `letter_quota` | From messages to a durable write |
//! | `registry`, `schemas`, `web` | The schema registry |
//! | `sample` | A few messages, for a dry run and to choose a new collection's fields |

pub mod batcher;
pub mod catalog;
pub mod health;
pub mod letter_quota;
pub mod member;
pub mod progress;
pub mod record;
pub mod registry;
pub mod sample;
mod schemas;
pub mod settings;
pub mod stall;
pub mod task;
pub mod web;
pub mod write;
