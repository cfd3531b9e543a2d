//! Aggregation pipelines: plans, shard parts and the merger.
