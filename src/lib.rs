//! Sonde's front: the server process, its four protocols, and the command line.
//!
//! ```text
//! cli -> client ==gRPC==> grpc  -+-> operations -> sonde-query, sonde-ingest, sonde-cluster
//! MongoDB's drivers ====> mongo -+
//! psql, BI tools ==> postgres -+
//! curl, browsers =======> http  -+
//! ```
//!
//! `operations` is everything that a node can be asked to do. Its administrative functions take and
//! return the messages of `v1`, so each of their options has one definition and one reader. `grpc`
//! passes those messages through, and the other protocols translate to them. Queries and edits take
//! `sonde_query`'s types instead, and each protocol reads their options from its own spelling.
//!
//! `access` tells who is calling, and `server` starts and stops the whole. The commands reach a node
//! only over gRPC, so whatever the command line can ask of one, a program can.
//!
//! To add an operation: declare its RPC in `proto/sonde/v1`, write its function in `operations`,
//! and give it a row in `grpc/admin.rs` and one in `access/rules.rs`.
//!
//! The library exists for the benchmarks and the tests. It is not a stable interface.

// To prove that a future is Send, the compiler descends through every call that it awaits.
#![recursion_limit = "256"]

pub mod access;
mod allocator;
pub mod cli;
pub mod client;
mod documents;
mod error;
pub mod fleet;
mod grpc;
mod http;
mod listener;
mod mongo;
mod operations;
mod postgres;
mod rows;
mod server;
mod units;
pub mod v1;

pub use mongo::OfflineServer;
mod webhook;
