//! Which nodes' disks are full, and what is refused while they are.

use serde::de::IgnoredAny;

use super::Router;
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::record;
use crate::room::Shortage;

impl Router {
    /// The nodes that are up, and take no more data.
    pub fn full_nodes(&self) -> Vec<NodeId> {
        self.shortages().into_iter().map(|(node, _)| node).collect()
    }

    fn shortages(&self) -> Vec<(NodeId, Shortage)> {
        let mut all = self.node.peers.reports(|report| report.shortage);
        all.extend(self.node_id().zip(self.node.members.shortage()));
        all
    }

    /// What is wrong with each full disk of the nodes that `matter`.
    pub(super) fn explain_full(&self, matter: impl Fn(NodeId) -> bool) -> Vec<String> {
        let catalog = self.catalog();
        let full = self.shortages().into_iter().filter(|(node, _)| matter(*node));
        full.filter_map(|(node, it)| Some(it.explain(&catalog.node(node)?.address))).collect()
    }

    /// Whether this primary may log a command. One with a payload adds data to every member, and
    /// a secondary cannot turn it down, so all must have room. Any other may be what frees some.
    pub(super) fn check_room(&self, group: GroupId, command: &[u8]) -> Result<()> {
        if let Some(disk) = &self.node.members.disk {
            disk.room.check_unexhausted(&self.node.address)?;
        }
        let catalog = self.catalog();
        let is_member = |node| catalog.placement(group).and_then(|at| at.member_on(node)).is_some();
        match self.explain_full(is_member).pop() {
            Some(why) if !record::decode::<IgnoredAny>(command)?.1.is_empty() => {
                Err(Error::DiskFull(why))
            }
            _ => Ok(()),
        }
    }
}
