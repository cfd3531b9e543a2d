//! What in a cluster's state deserves the operator's attention, and the command that mends it.

use sonde_model::ShardKey;

use super::{ClusterStatus, GroupStatus, MemberStatus, Role};
use crate::catalog::Loss;

pub(super) fn of(status: &ClusterStatus) -> Vec<String> {
    let mut warnings = Vec::new();
    let replicas = status.catalog.replicas as usize;
    let staying = || status.nodes.iter().filter(|node| !node.record.is_leaving);
    let seed = staying().find(|node| node.is_up).map_or("ADDR", |node| &node.record.address);
    let join = format!("`sonde serve --data DIR --listen ADDR --join {seed}`");
    let is_any_down = staying().any(|node| !node.is_up);

    for node in status.nodes.iter().filter(|node| node.record.is_leaving) {
        warnings.push(format!(
            "node {} at {} is being removed. That waits until its shards have primaries, and \
             their new members have caught up",
            node.record.id, node.record.address
        ));
    }
    for node in staying() {
        let address = &node.record.address;
        if !node.is_up {
            warnings.push(format!(
                "{address} is down. Start it again or, if it is gone for good, run `sonde node \
                 remove {address}`"
            ));
        } else if node.replicas == 0 {
            let remedy = match is_any_down {
                true => "It takes a dead node's place after `sonde node remove ADDR`".into(),
                false => "Give it work with `sonde shard add`".to_owned(),
            };
            warnings.push(format!("{address} is idle: it holds no shard. {remedy}"));
        }
    }

    let mut warn = |applies: &dyn Fn(&GroupStatus) -> bool, what: &str| {
        warnings.extend(names(status, applies).map(|names| format!("{names}: {what}")));
    };
    warn(&|group| group.primary().is_none(), "no primary. Start a majority of the members");
    let sound =
        |group: &GroupStatus| group.voters().filter(|it| it.role <= Role::Secondary).count();
    let nodes = staying().count();
    let remedy = match () {
        () if is_any_down => "Start the node that is down, or run `sonde node remove ADDR`".into(),
        () if nodes < replicas => {
            format!("Add a node with {join}, or ask for fewer with `sonde replicas {nodes}`")
        }
        () if status.shards.iter().any(|shard| shard.zone.is_some()) => {
            format!("A shard with a zone needs nodes in it: add one with {join} and --zone")
        }
        () => "New members are catching up, unless one is named below".into(),
    };
    let what = format!("under-replicated, with fewer than {replicas} working replicas. {remedy}");
    // Whoever runs one node has chosen one replica.
    warn(&|group| status.nodes.len() > 1 && sound(group) < replicas, &what);
    let remedy = match (nodes, replicas) {
        (..3, ..3) => format!("Add a node with {join}, and run `sonde replicas 3`"),
        (..3, _) => format!("Add a node with {join}"),
        (_, ..3) => "Run `sonde replicas 3`".into(),
        _ => "A third joins as soon as a node can take it".into(),
    };
    let what = format!("two voters, so the loss of either stops writes. {remedy}");
    warn(&|group| group.voters().count() == 2, &what);

    let shards = status.shards.iter().map(|shard| (format!("shard {}", shard.id), &shard.group));
    for (name, group) in shards.chain([("the catalog".into(), &status.catalog_group)]) {
        let faults = group.members.iter().filter_map(|it| Some((&it.address, it.fault.as_ref()?)));
        warnings.extend(faults.map(|(at, why)| format!("{name} has stopped on {at}: {why}")));
        for member in &group.members {
            let cannot_read = |what| format!("{name} on {} cannot read {what}", member.address);
            warnings.extend(member.damage.iter().map(cannot_read));
        }
    }
    warnings.extend(status.catalog.records::<Loss>().map(|loss| loss.explanation.clone()));
    warnings.extend(of_racks(status).into_iter().chain(of_versions(status)));
    warnings
}

/// Names the groups that the loss of one rack would stop, though they have members elsewhere or could.
fn of_racks(status: &ClusterStatus) -> Option<String> {
    let rack = |it: &MemberStatus| status.catalog.node(it.node).and_then(|node| node.rack.as_ref());
    let depends_on_one = |group: &GroupStatus| {
        let mates = |member| {
            group.voters().filter(|it| rack(it).is_some() && rack(it) == rack(member)).count()
        };
        group
            .voters()
            .map(mates)
            .max()
            .is_some_and(|most| most > 1 && 2 * most >= group.voters().count())
    };
    let names = names(status, &depends_on_one)?;
    Some(format!("{names}: the loss of one rack would stop writes. Add nodes with another --rack"))
}

fn of_versions(status: &ClusterStatus) -> Option<String> {
    let (nodes, cluster) = (&status.catalog.nodes, status.catalog.cluster_version);
    let newest = nodes.iter().map(|node| node.version).max()?;
    let older = nodes.iter().filter(|node| node.version < newest).map(|node| node.address.as_str());
    let older = Vec::from_iter(older).join(", ");
    (newest > cluster && !older.is_empty()).then(|| {
        format!("an upgrade is under way. The cluster goes from version {cluster} to {newest} once {older} has it too")
    })
}

/// Names a shard that takes far more than its share of the writes.
pub(super) fn of_load(status: &ClusterStatus) -> Option<String> {
    /// Below this many readings a second, no shard is busy.
    const BUSY: f64 = 100.0;
    let hottest = status.shards.iter().max_by(|a, b| a.writes.total_cmp(&b.writes))?;
    let total: f64 = status.shards.iter().map(|shard| shard.writes).sum();
    let others = (total - hottest.writes) / (status.shards.len() - 1) as f64;
    let mut held =
        hottest.collections.iter().filter_map(|it| status.catalog.collection_with(it.0).ok());
    let by_time = held.find(|it| it.spec.as_ref().is_some_and(|it| it.shard_key == ShardKey::Time));
    let remedy = match by_time {
        Some(collection) => format!(
            "The shard key of {} only grows, so all its new readings go to one shard; copy it into \
             a collection whose key leads with the device",
            collection.name
        ),
        None if status.catalog.balancing.is_off => "Run `sonde balancer on`".into(),
        None => {
            "The balancer spreads them, unless they are one device's or pinned to a zone".into()
        }
    };
    (hottest.writes >= BUSY && hottest.writes > 3.0 * others).then(|| {
        let percent = 100.0 * hottest.writes / total;
        format!("shard {} is hot: it takes {percent:.0}% of the writes. {remedy}", hottest.id)
    })
}

/// The groups that something applies to, if any.
fn names(status: &ClusterStatus, applies: &dyn Fn(&GroupStatus) -> bool) -> Option<String> {
    let shards = status.shards.iter().filter(|shard| applies(&shard.group));
    let ids: Vec<_> = shards.map(|shard| shard.id.to_string()).collect();
    let shards = match ids.len() {
        0 => None,
        1 => Some(format!("shard {}", ids[0])),
        count if count == status.shards.len() => Some("every shard".into()),
        _ => Some(format!("shards {}", ids.join(", "))),
    };
    let catalog = applies(&status.catalog_group).then(|| "the catalog".to_owned());
    shards.into_iter().chain(catalog).reduce(|shards, catalog| format!("{shards} and {catalog}"))
}
