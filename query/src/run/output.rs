//! What a shard sends to the merger.

use bson::{Document, doc};
use itertools::Itertools;

use crate::error::Result;
use crate::plan::Merge;
use crate::stage::{PartialGroup, Row};
use crate::value::footprint;

#[derive(Debug)]
pub enum ShardOutput {
    Row(Row),
    /// A result as BSON. It goes only to a merger on the same node that has nothing to do to it.
    Encoded {
        rank: Vec<u8>,
        bytes: Vec<u8>,
    },
    /// A group of the `$group` that is the shard part's last step.
    Group(PartialGroup),
    /// A split device's group, of a `$group` that the shard otherwise finishes.
    SplitGroup(PartialGroup),
}

pub type ShardOutputs<'a> = Box<dyn Iterator<Item = Result<ShardOutput>> + 'a>;

impl ShardOutput {
    /// Its size as BSON, with any rank.
    pub fn encoded_len(&self) -> usize {
        let len = |document: &Document| document.to_vec().map_or(0, |bytes| bytes.len());
        match self {
            Self::Row(row) => row.rank.len() + len(&row.document),
            Self::Encoded { rank, bytes } => rank.len() + bytes.len(),
            Self::Group(group) | Self::SplitGroup(group) => {
                len(&doc! { "_id": &group.id, "states": &group.states })
            }
        }
    }

    pub fn footprint(&self) -> usize {
        match self {
            Self::Row(row) => row.footprint(),
            Self::Encoded { bytes, .. } => size_of::<Self>() + bytes.len(),
            Self::Group(group) | Self::SplitGroup(group) => {
                group.states.iter().chain([&group.id]).map(footprint).sum()
            }
        }
    }
}

/// Makes one stream of several shards' outputs, such as one shard might have sent.
pub fn merge(merge: Merge, streams: Vec<ShardOutputs<'_>>) -> ShardOutputs<'_> {
    match merge {
        Merge::ByRank => merge_by_rank(streams),
        Merge::Concatenate | Merge::Groups => Box::new(streams.into_iter().flatten()),
    }
}

/// Merges sorted streams as a balanced tree of pairs. Errors and split groups go first.
pub fn merge_by_rank(mut streams: Vec<ShardOutputs<'_>>) -> ShardOutputs<'_> {
    fn rank(output: &Result<ShardOutput>) -> Option<&[u8]> {
        match output {
            Ok(ShardOutput::Row(Row { rank, .. }) | ShardOutput::Encoded { rank, .. }) => {
                Some(rank)
            }
            _ => None,
        }
    }
    if streams.len() <= 1 {
        return streams.pop().unwrap_or_else(|| Box::new(std::iter::empty()));
    }
    let right = merge_by_rank(streams.split_off(streams.len() / 2));
    Box::new(merge_by_rank(streams).merge_by(right, |a, b| rank(a) <= rank(b)))
}
