//! The cluster version: which formats and messages all nodes can read.
//!
//! A build can take part in clusters of a range of versions. The catalog records each node's newest,
//! and the cluster's own rises once every node has a higher one. Until then an upgraded node uses
//! nothing new, and can go back to the build that it had.
//!
//! To add a format or a message, raise [`NEWEST`]. Give a new method that as its
//! [`SINCE`](crate::rpc::Method::SINCE), and write anything else only if
//! [`Catalog::cluster_version`](crate::Catalog::cluster_version) has reached it.

use std::ops::RangeInclusive;

use crate::error::{Error, Result};

/// Format 2 had no cluster version, so the first is that of its successor.
pub(crate) const FIRST: u32 = 3;
const NEWEST: u32 = 3;

pub(crate) const STOP_FORMAT_2: &str = "nodes of format 2 cannot run beside later ones; stop every \
                                        node, and then start the new binary on each";

/// The cluster versions that this build can take part in.
pub fn supported() -> RangeInclusive<u32> {
    // Tests stand in for another release, as in `3-4`.
    fail::fail_point!("versions", |range: Option<String>| {
        let ends = range.iter().flat_map(|it| it.split('-')).filter_map(|it| it.parse().ok());
        let ends = Vec::from_iter(ends);
        ends[0]..=ends[1]
    });
    FIRST..=NEWEST
}

pub(crate) fn check(supported: &RangeInclusive<u32>, cluster: u32) -> Result<()> {
    let (oldest, newest) = (*supported.start(), *supported.end());
    let remedy = match cluster {
        _ if supported.contains(&cluster) => return Ok(()),
        _ if cluster > newest => format!("at most {newest}; upgrade this node"),
        _ => format!("at least {oldest}; first upgrade every node to a release that has both"),
    };
    Err(Error::Incompatible(format!(
        "the cluster is at version {cluster}, and this build of Sonde takes {remedy}"
    )))
}
