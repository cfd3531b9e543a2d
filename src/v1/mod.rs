//! The messages and services of `proto/sonde/v1`, which every protocol translates to.
//!
//! `options` reads requests into the types of the crates below, and `reports` turns those crates'
//! types into responses. A message with no fields is `()`. Any message serializes as JSON, which is
//! how HTTP reports it.

mod options;
mod reports;

tonic::include_proto!("sonde.v1");
