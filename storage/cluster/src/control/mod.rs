//! Keeps a node in step with the catalog, and the catalog in step with the nodes.
//!
//! Nothing here is an order to another node. The catalog's primary records where each group
//! should be. Every node starts the members placed on it, each group's primary changes its Raft
//! membership to match and reports who has been retired, and only then is their data deleted. Any
//! of them may crash at any point, and whoever comes next sees what is left to do.

pub mod balancer;
mod balancer_runner;
mod controller;
mod leader_tasks;
mod migration;
mod pings;
mod placement;
mod repair;
mod scrub;

pub(crate) use self::controller::{Controller, transfer_leadership};
pub(crate) use self::migration::FinishMigration;
pub(crate) use self::pings::{Ping, ping_all};
pub(crate) use self::repair::FetchReplica;
