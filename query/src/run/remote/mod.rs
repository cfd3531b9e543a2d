//! Runs a shard part on another node.
//!
//! The `client` sends one [`wire::RunShardPart`] to each node, with that node's ranges only. The
//! `server` plans the query again, and answers with frames:
//!
//! ```text
//! Ok(empty)   Ok(outputs)   Ok(outputs)   ...   Ok(outputs, is_last)
//! ```
//!
//! The first says that all the node's shards have accepted. The rest follow as fast as they are
//! read. An `Err` in any place ends the answer, and hanging up cancels the work.

mod client;
mod server;
mod wire;

pub(super) use client::RemoteShards;
