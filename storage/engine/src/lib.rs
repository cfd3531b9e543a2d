//! One replica on RocksDB: head, segments, codecs and scans.
