//! What a node can say of itself at once, without asking another.

use crate::ids::GroupId;
use crate::router::Router;

/// Why clients had better use another node just now. Anyone may ask, so it names no address.
pub fn obstacles(router: &Router) -> Vec<String> {
    let (state, catalog) = (&router.host.state, router.catalog());
    let stopping = state.stopping_for().map(|_| "this node is stopping".to_owned());
    let wrong_cluster = state.check_own_cluster().err().map(|error| error.to_string());
    let shards = catalog.shards.iter().map(|shard| GroupId::Shard(shard.id));
    let unled =
        [GroupId::Catalog].into_iter().chain(shards).filter(|&it| !router.hears_primary(it));
    let unled = unled.map(|group| {
        format!("{group} has no primary that this node can reach; see `sonde status`")
    });
    stopping.into_iter().chain(wrong_cluster).chain(unled).collect()
}
