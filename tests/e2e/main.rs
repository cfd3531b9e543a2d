//! Sonde as its users meet it: real processes, a real Apache Kafka broker, grpcurl and mongod.

#![allow(clippy::disallowed_methods, clippy::unwrap_used)]

mod answers;
#[path = "../support/authority.rs"]
mod authority;
#[path = "../support/browser.rs"]
mod browser;
#[path = "../support/clock.rs"]
mod clock;
#[path = "../support/cluster.rs"]
mod cluster;
#[path = "../support/damage.rs"]
mod damage;
#[path = "../support/deployment.rs"]
mod deployment;
#[path = "../support/kafka.rs"]
mod kafka;
#[path = "../support/loads.rs"]
mod loads;
#[path = "../support/mosquitto.rs"]
mod mosquitto;
#[path = "../support/process.rs"]
mod process;
#[path = "../support/registry.rs"]
mod registry;
#[path = "../support/s3.rs"]
mod s3;
mod session;
mod traffic;
#[path = "../../benches/support/usage.rs"]
mod usage;
#[path = "../support/web.rs"]
mod web;
#[path = "../support/webhook.rs"]
mod webhook;
mod workload;

mod access;
mod alerts;
mod backup_stores;
mod backups;
mod balancing;
mod broker;
mod broker_events;
mod broker_identity;
mod chunks;
mod clocks;
mod cluster_queries;
mod cluster_sources;
mod collections;
mod conformance;
mod console;
mod crashes;
mod dead_letters;
mod demo;
mod differential;
mod drivers;
mod exactness;
mod exports;
mod faults;
mod formats;
mod full_disk;
mod grpc;
mod healing;
mod http_queries;
mod http_writes;
mod identity;
mod imports;
mod influx;
mod jobs;
mod limits;
mod manual;
mod merges;
mod migrate;
mod migrations;
mod monitoring;
mod mqtt;
mod output;
mod overload;
mod parquet;
mod pipeline_limits;
mod pipelines;
mod protobuf;
mod recipes;
mod recovery;
mod replication;
mod resample;
mod retention;
mod serving;
mod settings;
mod sharding;
mod source_options;
mod sources;
mod sql;
mod transforms;
mod upgrades;
mod wire;
mod write_concerns;
