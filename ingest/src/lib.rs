//! Bytes to batches: formats, the Kafka source and file import.
