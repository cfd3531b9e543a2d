//! Decides which nodes should hold each group, and which of them should lead it.

use std::collections::BTreeSet;

use crate::catalog::{Catalog, Placement};
use crate::ids::{GroupId, MemberId, NodeId};

/// What the planner knows beyond the catalog.
#[derive(Default)]
pub(super) struct NodeFacts {
    pub up: BTreeSet<NodeId>,
    /// These take no new replica.
    pub full: Vec<NodeId>,
    /// Members whose files are gone.
    pub lost: Vec<(GroupId, MemberId)>,
}

/// It keeps what it can. A node that is merely down keeps its replicas: only an operator can tell
/// a restart from a loss, and copying a node's data for nothing is costly.
pub(super) fn plan(catalog: &Catalog, facts: &NodeFacts) -> Vec<Placement> {
    let mut plan = Plan { catalog, facts, groups: catalog.placements.clone() };
    let is_settled = plan.groups.iter().all(|group| group.retiring.is_empty())
        && catalog.nodes.iter().all(|node| facts.up.contains(&node.id) && !node.is_leaving);
    (0..plan.groups.len()).for_each(|at| plan.fill_members(at));
    if is_settled {
        (0..plan.groups.len()).for_each(|at| _ = plan.spread_over_racks(at));
    }
    while is_settled && plan.move_a_replica().is_some() {}
    while plan.move_a_primary().is_some() {}
    plan.groups
}

struct Plan<'a> {
    catalog: &'a Catalog,
    facts: &'a NodeFacts,
    groups: Vec<Placement>,
}

impl Plan<'_> {
    /// The catalog's own load is too small to count.
    fn shards(&self) -> impl Iterator<Item = (usize, &Placement)> {
        self.groups.iter().enumerate().filter(|(_, placement)| placement.group != GroupId::Catalog)
    }

    fn load(&self, node: NodeId) -> usize {
        self.shards().flat_map(|(_, shard)| &shard.members).filter(|it| it.node() == node).count()
    }

    fn primaries(&self, node: NodeId) -> usize {
        let firsts = self.shards().filter_map(|(_, shard)| shard.members.first());
        firsts.filter(|first| first.node() == node).count()
    }

    /// Whether a node is staying, and is in the group's zone if that has one.
    fn suits(&self, at: usize, node: NodeId) -> bool {
        let zone = match self.groups[at].group {
            GroupId::Shard(id) => self.catalog.shard(id).ok().and_then(|shard| shard.zone.as_ref()),
            GroupId::Catalog => None,
        };
        let node = self.catalog.node(node).filter(|node| !node.is_leaving);
        node.is_some_and(|node| zone.is_none() || node.zone.as_ref() == zone)
    }

    /// How many of a group's members are in a node's rack, not counting one that is `leaving`.
    fn rack_mates(&self, at: usize, node: NodeId, leaving: Option<MemberId>) -> usize {
        let rack = |node| self.catalog.node(node).and_then(|it| it.rack.as_ref());
        let others = self.groups[at].members.iter().filter(|&&it| Some(it) != leaving);
        others.filter(|it| rack(node).is_some() && rack(it.node()) == rack(node)).count()
    }

    /// The best node for another member of a group, perhaps in place of one that is `leaving`.
    fn best_free_node(&self, at: usize, leaving: Option<MemberId>) -> Option<NodeId> {
        let nodes =
            self.catalog.nodes.iter().map(|node| node.id).filter(|&node| self.suits(at, node));
        let is_free = |&node: &NodeId| self.groups[at].member_on(node).is_none();
        nodes
            .filter(|node| self.facts.up.contains(node) && !self.facts.full.contains(node))
            .filter(is_free)
            .min_by_key(|&node| (self.rack_mates(at, node, leaving), self.load(node)))
    }

    fn add(&mut self, at: usize, node: NodeId) {
        self.groups[at].members.push(MemberId::new(node, self.catalog.generation + 1));
    }

    fn retire(&mut self, at: usize, member: MemberId) {
        self.groups[at].members.retain(|kept| *kept != member);
        self.groups[at].retiring.push(member);
    }

    /// Gives a group as many members as it should have, on nodes that are staying.
    fn fill_members(&mut self, at: usize) {
        let (group, replicas) = (self.groups[at].group, self.catalog.replicas as usize);
        let must_go = |member: &MemberId| {
            !self.suits(at, member.node()) || self.facts.lost.contains(&(group, *member))
        };
        let going: Vec<_> = self.groups[at].members.iter().copied().filter(must_go).collect();
        // One that was on its way out may be needed after all, and has the data still.
        let is_fit = |it: &&MemberId| !must_go(it) && self.facts.up.contains(&it.node());
        let wanted = replicas.saturating_sub(self.groups[at].members.len() - going.len());
        let back: Vec<_> =
            self.groups[at].retiring.iter().filter(is_fit).take(wanted).copied().collect();
        self.groups[at].retiring.retain(|member| !back.contains(member));
        self.groups[at].members.extend(back);
        while self.groups[at].members.len() - going.len() < replicas
            && let Some(node) = self.best_free_node(at, going.first().copied())
        {
            self.add(at, node);
        }
        if going.len() < self.groups[at].members.len() {
            going.into_iter().for_each(|member| self.retire(at, member));
        }
        let burden = |plan: &Self, it: &MemberId| {
            (
                !plan.facts.up.contains(&it.node()),
                plan.rack_mates(at, it.node(), Some(*it)),
                plan.load(it.node()),
            )
        };
        while self.groups[at].members.len() > replicas
            && let Some(&member) = self.groups[at].members.iter().max_by_key(|it| burden(self, it))
        {
            self.retire(at, member);
        }
    }

    /// Moves one member to a rack that has fewer of its group's.
    fn spread_over_racks(&mut self, at: usize) -> Option<()> {
        let mates = |member: &MemberId| self.rack_mates(at, member.node(), Some(*member));
        let members =
            self.groups[at].members.iter().filter(|_| self.groups[at].retiring.is_empty());
        let from = *members.max_by_key(|member| (mates(member), self.load(member.node())))?;
        let to = self.best_free_node(at, Some(from))?;
        (self.rack_mates(at, to, Some(from)) < mates(&from)).then(|| {
            self.retire(at, from);
            self.add(at, to);
        })
    }

    fn move_a_replica(&mut self) -> Option<()> {
        let moves = self.shards().filter(|(_, shard)| shard.retiring.is_empty());
        let moves = moves.flat_map(|(at, shard)| shard.members.iter().map(move |&from| (at, from)));
        let moves = moves.filter_map(|(at, from)| {
            let mates = |node| self.rack_mates(at, node, Some(from));
            let to = self
                .best_free_node(at, Some(from))
                .filter(|&to| mates(to) <= mates(from.node()))?;
            Some((self.load(from.node()).checked_sub(self.load(to) + 2)?, at, from, to))
        });
        let (_, at, from, to) = moves.max()?;
        self.retire(at, from);
        self.add(at, to);
        Some(())
    }

    fn move_a_primary(&mut self) -> Option<()> {
        let moves = self.shards().filter_map(|(at, shard)| {
            let loads = shard.members.iter().map(|member| self.primaries(member.node()));
            let (least, to) = loads.clone().zip(0..).min()?;
            Some((loads.clone().next()?.checked_sub(least + 2)?, at, to))
        });
        let (_, at, to) = moves.max()?;
        self.groups[at].members.swap(0, to);
        Some(())
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::catalog::Change;

    fn cluster(shards: u32, replicas: u32, nodes: u32) -> Catalog {
        let mut catalog = Catalog::first("1".into(), None, shards, replicas).unwrap();
        for node in 2..=nodes {
            let (token, address) = (crate::clock::object_id(), node.to_string());
            catalog.apply(Change::Join { token, address, zone: None, rack: None }).unwrap();
            settle(&mut catalog, &[]);
        }
        catalog
    }

    /// Returns how many replicas had to be copied.
    fn settle(catalog: &mut Catalog, down: &[u32]) -> usize {
        let mut copies = 0;
        loop {
            let up = catalog.nodes.iter().map(|node| node.id).filter(|id| !down.contains(&id.0));
            let placements = plan(catalog, &NodeFacts { up: up.collect(), ..NodeFacts::default() });
            if placements == catalog.placements {
                return copies;
            }
            let members = placements.iter().flat_map(|group| &group.members);
            copies += members.filter(|member| member.stamp() > catalog.generation).count();
            let (generation, planned) = (catalog.generation, placements.clone());
            catalog.apply(Change::Place { generation, placements }).unwrap();
            for Placement { group, retiring: members, .. } in planned {
                catalog.apply(Change::Retired { group, members }).unwrap();
            }
        }
    }

    /// Each node's replicas and primaries.
    fn shares(catalog: &Catalog) -> Vec<(usize, usize)> {
        let facts = &NodeFacts::default();
        let plan = Plan { catalog, facts, groups: catalog.placements.clone() };
        catalog.nodes.iter().map(|node| (plan.load(node.id), plan.primaries(node.id))).collect()
    }

    #[test]
    fn replicas_move_into_different_racks_and_stay_there() {
        let mut catalog = cluster(6, 3, 6);
        for (node, rack) in catalog.nodes.iter_mut().zip(["a", "a", "a", "b", "b", "c"]) {
            node.rack = Some(rack.into());
        }
        settle(&mut catalog, &[]);
        for group in &catalog.placements {
            let racks = group.members.iter().map(|it| &catalog.node(it.node()).unwrap().rack);
            assert_eq!(BTreeSet::from_iter(racks).len(), 3, "{group:?}");
        }
        assert_eq!(Vec::from_iter(shares(&catalog).iter().map(|it| it.0)), [2, 2, 2, 3, 3, 6]);
    }

    #[test]
    fn replicas_and_primaries_spread_over_distinct_nodes() {
        assert_eq!(shares(&cluster(6, 3, 3)), [(6, 2); 3]);
        assert_eq!(shares(&cluster(16, 3, 4)), [(12, 4); 4]);
        assert_eq!(shares(&cluster(6, 1, 3)), [(2, 2); 3]);
        for group in cluster(10, 3, 5).placements {
            assert_eq!(BTreeSet::from_iter(group.members.iter().map(|it| it.node())).len(), 3);
        }
    }

    #[test]
    fn a_dead_node_keeps_its_replicas_until_it_is_removed_and_then_only_they_move() {
        let mut catalog = cluster(8, 3, 4);
        assert_eq!(settle(&mut catalog, &[2]), 0);
        catalog.apply(Change::RemoveNode { node: NodeId(2) }).unwrap();
        assert_eq!(settle(&mut catalog, &[2]), 6 + 1, "six shards and the catalog");
        assert!(shares(&catalog).iter().all(|share| share.0 == 8) && catalog.nodes.len() == 3);
    }

    #[test]
    fn a_replica_stays_where_it_is_if_the_node_that_it_was_moving_to_is_removed() {
        let mut catalog = cluster(2, 1, 1);
        catalog
            .apply(Change::Join {
                token: crate::clock::object_id(),
                address: "2".into(),
                zone: None,
                rack: None,
            })
            .unwrap();
        catalog.placements =
            plan(&catalog, &NodeFacts { up: [1, 2].map(NodeId).into(), ..NodeFacts::default() });
        assert_eq!(shares(&catalog), [(1, 1), (1, 1)]);
        catalog.apply(Change::RemoveNode { node: NodeId(2) }).unwrap();
        assert_eq!((settle(&mut catalog, &[2]), shares(&catalog)), (0, vec![(2, 2)]));
    }

    #[test]
    fn fewer_replicas_keep_the_nodes_that_are_up() {
        let mut catalog = cluster(4, 3, 3);
        catalog.apply(Change::SetReplicas { replicas: 1 }).unwrap();
        assert_eq!(settle(&mut catalog, &[1]), 0);
        assert_eq!(shares(&catalog), [(0, 0), (2, 2), (2, 2)]);
    }
}
