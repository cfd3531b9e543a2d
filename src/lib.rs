//! Sonde's front: the server process, its three protocols, and the command line.
//!
//! ```text
//! cli -> client ==gRPC==> grpc  -+-> operations -> sonde-query, sonde-ingest, sonde-cluster
//! MongoDB's drivers ====> mongo -+
//! curl, browsers =======> http  -+
//! ```
//!
//! `operations` is everything that a node can be asked to do, in no protocol's terms. The three
//! adapters only translate to it, and `server` starts and stops the whole. The commands reach a
//! node only over gRPC, so whatever the command line can ask of one, a program can.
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
mod mongo;
mod operations;
mod rows;
mod server;
mod stopping;
mod units;

pub use mongo::Conversations;

/// The messages and services of `proto/sonde/v1`.
pub mod v1 {
    tonic::include_proto!("sonde.v1");
}
