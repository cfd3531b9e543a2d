//! What a node can say of itself at once, without asking another.

use crate::ids::GroupId;
use crate::router::Router;
use crate::rpc::NodeReport;

/// Why clients had better use another node just now. Anyone may ask, so it names no address.
pub fn obstacles(router: &Router) -> Vec<String> {
    let (state, catalog) = (&router.host.state, router.catalog());
    let stopping = state.stopping_for().map(|_| "this node is stopping".to_owned());
    let wrong_cluster = state.check_own_cluster().err().map(|error| error.to_string());
    let shards = catalog.shards.iter().map(|shard| GroupId::Shard(shard.id));
    let unled = [GroupId::Catalog].into_iter().chain(shards).filter(|&it| !is_led(router, it));
    let unled = unled.map(|group| {
        format!("{group} has no primary that this node can reach; see `sonde status`")
    });
    stopping.into_iter().chain(wrong_cluster).chain(unled).collect()
}

/// Asks whether a primary itself reports leading, since followers cannot tell that it has lost its majority.
fn is_led(router: &Router, group: GroupId) -> bool {
    let claim = |report: &NodeReport| report.leads.iter().any(|led| led.0 == group).then_some(());
    router.host.replicas.leads(group) || !router.host.peers.reports(claim).is_empty()
}
