//! What a node can say of itself at once, without asking another.

use std::path::PathBuf;

use super::Router;
use crate::ids::GroupId;
use crate::peers::Report;

/// What its replicas have yet to flush.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unflushed {
    pub head_bytes: u64,
    pub log_bytes: u64,
}

impl Router {
    /// Why clients had better use another node just now. Anyone may ask, so it names no address.
    pub fn obstacles(&self) -> Vec<String> {
        let (standing, catalog) = (&self.node.standing, self.catalog());
        let stopping = standing.stopping_for().map(|_| "this node is stopping".to_owned());
        let claimed = standing.check_unclaimed().err().map(|error| error.to_string());
        let shards = catalog.shards.iter().map(|shard| GroupId::Shard(shard.id));
        let unled = [GroupId::Catalog].into_iter().chain(shards).filter(|&it| !self.is_led(it));
        let unled = unled.map(|group| {
            format!("{group} has no primary that this node can reach; see `sonde status`")
        });
        stopping.into_iter().chain(claimed).chain(unled).collect()
    }

    /// Only a primary's own word counts: its followers cannot tell that it has lost its majority.
    fn is_led(&self, group: GroupId) -> bool {
        let claim = |report: &Report| report.leads.iter().any(|led| led.0 == group).then_some(());
        self.node.members.leads(group) || !self.node.peers.reports(claim).is_empty()
    }

    pub fn unflushed(&self) -> Unflushed {
        let mut total = Unflushed::default();
        for group in self.node.members.groups() {
            let head = group.machine().replica().head_load();
            total.head_bytes += (head.active_bytes + head.frozen_bytes) as u64;
            total.log_bytes += group.unflushed_bytes();
        }
        total
    }

    /// A router keeps only temporary files there.
    pub fn data_folder(&self) -> PathBuf {
        self.node.scratch.parent().unwrap_or(&self.node.scratch).into()
    }
}
