//! What in a cluster's state deserves the operator's attention, and the command that mends it.

use super::{ClusterStatus, GroupStatus, Role};

pub(super) fn of(status: &ClusterStatus) -> Vec<String> {
    let mut warnings = Vec::new();
    let replicas = status.catalog.replicas as usize;
    let staying = || status.nodes.iter().filter(|node| !node.record.is_leaving);
    let seed = staying().find(|node| node.is_up).map_or("ADDR", |node| &node.record.address);
    let join = format!("`sonde serve --data DIR --listen ADDR --join {seed}`");
    let is_any_down = staying().any(|node| !node.is_up);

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
                false => {
                    format!("Give the shards more replicas with `sonde replicas {}`", replicas + 1)
                }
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
        () => "New members are catching up, unless one is named below".into(),
    };
    let what = format!("under-replicated, with fewer than {replicas} working replicas. {remedy}");
    warn(&|group| sound(group) < replicas, &what);
    let remedy = match (nodes, replicas) {
        (..3, ..3) => format!("Add a node with {join}, and run `sonde replicas 3`"),
        (..3, _) => format!("Add a node with {join}"),
        (_, ..3) => "Run `sonde replicas 3`".into(),
        _ => "A third is on its way".into(),
    };
    let what = format!("two voters, so the loss of either stops writes. {remedy}");
    warn(&|group| group.voters().count() == 2, &what);

    let shards = status.shards.iter().map(|shard| (format!("shard {}", shard.id), &shard.group));
    for (name, group) in shards.chain([("the catalog".into(), &status.catalog_group)]) {
        let faults = group.members.iter().filter_map(|it| Some((&it.address, it.fault.as_ref()?)));
        warnings.extend(faults.map(|(at, why)| format!("{name} has stopped on {at}: {why}")));
    }
    warnings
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
