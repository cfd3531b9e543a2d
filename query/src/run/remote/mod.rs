//! Runs a shard part on another node.
//!
//! The call carries the plan's recipe, and the other node plans again. Its first frame says that
//! all its shards have accepted, or why not. Outputs follow as fast as they are read, and the last
//! frame says that it is the last. Hanging up cancels the work.

mod call;
mod service;
mod wire;

pub(super) use call::Call;

/// An encoded question. Each response is an encoded frame.
#[derive(serde::Serialize, serde::Deserialize)]
struct RunShardPart(bytes::Bytes);

impl sonde_cluster::rpc::Method for RunShardPart {
    const NAME: &str = "shard-part";
    type Response = bytes::Bytes;
}
