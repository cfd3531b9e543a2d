//! Raft groups, the catalog and the router.
