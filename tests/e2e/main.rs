//! Sonde as its users meet it: real processes, a real Apache Kafka broker, and grpcurl.

#![allow(clippy::unwrap_used)]

#[path = "../support/kafka.rs"]
mod kafka;
#[path = "../support/process.rs"]
mod process;
mod workload;

mod collections;
mod crashes;
mod demo;
mod formats;
mod grpc;
mod imports;
mod output;
mod serving;
mod sharding;
mod sources;
