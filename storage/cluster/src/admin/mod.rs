//! What an operator asks of the cluster: collections, retention, chunks, zones, nodes and status.
//!
//! Functions here report the cluster's state or change the catalog. Some then wait for the controller:
//! [`drain_shard`] marks the shard as draining, and returns once the balancer has moved its chunks
//! and removed it. So the work goes on if the caller leaves. A simple change can go straight to
//! [`crate::Router::change`].

pub(crate) mod chunks;
pub(crate) mod collections;
pub(crate) mod expiry_time;
mod health;
pub(crate) mod nodes;
pub(crate) mod retention;
pub(crate) mod status;
mod warnings;

pub use chunks::*;
pub use collections::*;
pub use expiry_time::*;
pub use health::*;
pub use nodes::*;
pub use retention::*;
pub use status::*;
